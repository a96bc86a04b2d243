"""Tensor, sequence, loss and expert parallelism: plans applied with torch's and transformers' own styles."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem._torch import distributed as private
from fxmem.capture.blocks import find_blocks
from fxmem.parallel import Mesh

# transformers' names for torch's styles. The second of each pair leaves the features whole on its open side.
COLWISE = ("colwise", "colwise_gather_output", "colwise_rep", "embedding_colwise")
ROWWISE = ("rowwise", "rowwise_split_input", "rowwise_rep", "embedding_rowwise")
WHOLE = ("replicate", "replicated_with_grad_allreduce")
TORCH_STYLES = (*COLWISE, *ROWWISE, *WHOLE, "sequence_parallel")


def planner_of(model: nn.Module, plan: str) -> tuple[str, Any]:
    """Return the path of the outermost module that has a plan of transformers', and the module."""
    found = ((path, each) for path, each in model.named_modules() if vars(each).get(f"_{plan}"))
    return next(found, ("", None))


def own_plan(model: nn.Module, plan: str) -> dict[str, Any]:
    path, owner = planner_of(model, plan)
    return {f"{path}.{key}".lstrip("."): style for key, style in getattr(owner, plan, {}).items()}


def expand(model: nn.Module, plan: Mapping[str, Any]) -> dict[str, Any]:
    """Return the style of each module and parameter that a plan's patterns name."""
    paths = [name for name, _ in (*model.named_parameters(), *model.named_modules())]
    exact = {path: plan[path] for path in paths if path in plan}
    patterns = [(key, key.count("."), style) for key, style in plan.items() if "*" in key]
    return {
        path: style
        for path in paths
        for key, depth, style in patterns
        if path.count(".") == depth and fnmatchcase(path, key)
    } | exact


def tensor_plan(model: nn.Module, mesh: Mesh) -> dict[str, Any]:
    """Return the style by path. Experts that have a dimension of their own are left out."""
    styles = expand(model, own_plan(model, "tp_plan") if mesh.tp_plan is None else mesh.tp_plan)
    spread = expand(model, own_plan(model, "ep_plan")) if mesh.expert > 1 else {}
    return {path: style for path, style in styles.items() if path not in spread}


def parallelize(model: nn.Module, ranks: Any, mesh: Mesh) -> None:
    """Spread the model's meta parameters over `ranks`. Its others are those of other pipeline stages."""
    if mesh.parallelize is not None:
        mesh.parallelize(model, ranks)
        return
    modules, blocks, styles = dict(model.named_modules()), find_blocks(model), tensor_plan(model, mesh)
    head = head_of(model, styles)
    gathers = _gatherers(styles, blocks) if mesh.sequence_parallel else set()
    for path, style in styles.items():
        weights = modules[path].parameters() if path in modules else [model.get_parameter(path)]
        if not all(weight.is_meta for weight in weights):
            continue
        if isinstance(style, str) and style not in TORCH_STYLES:
            _as_transformers_does(model, path, style, ranks)
            continue
        inside = path.startswith(tuple(f"{block}." for block in blocks))
        is_split = mesh.sequence_parallel and (inside or path == head)
        is_split &= style in ROWWISE or path.rpartition(".")[0] not in gathers
        for part in _parts(modules[path], style):
            made = _style(style, part, is_split, mesh.loss_parallel and path == head)
            if made is not None:
                private.module("tensor.parallel").parallelize_module(part, ranks, made, src_data_rank=None)
    if mesh.sequence_parallel:
        _split_sequence(modules, gathers, blocks, ranks, head)


def head_of(model: nn.Module, styles: Mapping[str, Any]) -> str | None:
    """Return the last linear layer outside the blocks that is split by its outputs."""
    inner = tuple(f"{block}." for block in find_blocks(model))
    order = [path for path, _ in model.named_modules() if styles.get(path) in COLWISE[:3]]
    return next((path for path in reversed(order) if not path.startswith(inner)), None)


def _parts(module: Any, style: Any) -> list[nn.Module]:
    """A LoRA layer is split as peft does it: the base, and the adapters' matrix on the same side."""
    if not (isinstance(style, str) and hasattr(module, "base_layer")):
        return [module]
    return [module.base_layer, *(module.lora_B if style in COLWISE else module.lora_A).values()]


def _style(style: Any, module: nn.Module, splits_sequence: bool, splits_loss: bool) -> Any:
    if not isinstance(style, str):
        return style
    styles, tensor = private.module("tensor.parallel"), private.module("tensor")
    whole, features = tensor.Replicate(), tensor.Shard(-1)
    stream = tensor.Shard(1) if splits_sequence else whole
    if style in COLWISE:
        output = features if style == "colwise" or splits_loss else whole
        return styles.ColwiseParallel(
            input_layouts=stream, output_layouts=output, use_local_output=not splits_loss
        )
    if style in ROWWISE:
        given = features if style == "rowwise" and not isinstance(module, nn.Embedding) else whole
        return styles.RowwiseParallel(input_layouts=given, output_layouts=stream)
    return None if style in WHOLE else styles.SequenceParallel(use_local_output=True)


def _as_transformers_does(model: nn.Module, path: str, name: str, ranks: Any) -> None:
    style = transformers_styles()[name]
    config = getattr(planner_of(model, "tp_plan")[1], "config", None)
    owner, _, last = path.rpartition(".")
    if last in dispatch.own_tensors(model.get_submodule(owner))[0]:
        style.shard_param(model.get_submodule(owner), last, ranks, config=config)
        return
    module = model.get_submodule(path)
    for each, parameter in list(module.named_parameters(recurse=False)):
        if not private.is_dtensor(parameter):
            style.shard_param(module, each, ranks, config=config)
    style.install_forward(module, ranks, config=config)


def transformers_styles() -> Any:
    try:
        return importlib.import_module("transformers.distributed.tensor_parallel").ALL_PARALLEL_STYLES
    except (ImportError, AttributeError):
        return {}


def _gatherers(styles: Mapping[str, Any], blocks: list[str]) -> set[str]:
    """Return the parts of blocks, such as attention, that gather the sequence once for all their layers."""
    parents = {path.rpartition(".")[0] for path, style in styles.items() if style in COLWISE}
    return {path for path in parents if path.startswith(tuple(f"{block}." for block in blocks))}


def unsplit_in_blocks(model: nn.Module, styles: Mapping[str, Any]) -> str | None:
    """Return a linear layer that would see a part of the sequence, and so might its attention."""
    modules, blocks = dict(model.named_modules()), find_blocks(model)
    experts = [path.rpartition(".")[0] for path in expand(model, own_plan(model, "ep_plan"))]
    covered = tuple(f"{path}." for path in (*styles, *experts, *_gatherers(styles, blocks)))
    inside = tuple(f"{block}." for block in blocks)
    layers = (f"{path}." for path, module in modules.items() if isinstance(module, nn.Linear))
    return next(
        (path[:-1] for path in layers if path.startswith(inside) and not path.startswith(covered)), None
    )


def _split_sequence(
    modules: Mapping[str, nn.Module],
    gathers: set[str],
    blocks: list[str],
    ranks: Any,
    head: str | None,
) -> None:
    """From the first block to the head, each rank holds a part of the sequence between the split layers."""
    tensor = private.module("tensor")
    whole, part = [tensor.Replicate()], [tensor.Shard(1)]

    def move(source: Any, target: Any, local: bool, hidden: torch.Tensor) -> torch.Tensor:
        moved = tensor.DTensor.from_local(hidden, ranks, source, run_check=False).redistribute(ranks, target)
        return moved.to_local() if local else moved

    for path in gathers:
        matrices = (name for name, p in modules[path].named_parameters() if p.dim() > 1)
        local = not all(private.is_dtensor(modules[path].get_parameter(name)) for name in matrices)
        on_hidden_states(modules[path], functools.partial(move, part, whole, local))
    on_hidden_states(modules[blocks[0]], functools.partial(move, whole, part, True), first=True)
    if head is None:
        modules[blocks[-1]].register_forward_hook(
            lambda _, __, out: (
                move(part, whole, True, out)
                if isinstance(out, torch.Tensor)
                else (move(part, whole, True, out[0]), *out[1:])
            )
        )


def on_hidden_states(module: nn.Module, change: Callable[[Any], Any], *, first: bool = False) -> Any:
    """Change the first floating tensor that a module is called with."""

    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves, rebuilt = private.flatten((args, kwargs))
        index = next(i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.is_floating_point())
        leaves[index] = change(leaves[index])
        return rebuilt(leaves)

    return module.register_forward_pre_hook(hook, with_kwargs=True, prepend=first)


def spread_experts(model: nn.Module, experts: Any, tensor: Any) -> list[nn.Module]:
    """Apply the model's own `ep_plan`, and return the modules that hold experts."""
    plan = expand(model, own_plan(model, "ep_plan"))
    library = importlib.import_module("transformers.distributed.expert_parallel")
    library.apply_expert_parallelism(model, experts, tensor, plan)
    return [module for path, module in model.named_modules() if path in plan]
