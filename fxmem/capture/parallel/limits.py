"""Why a model cannot be laid out on a mesh, told from its modules alone."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxmem._utils.pytree import named_tensors
from fxmem.capture.blocks import find_blocks
from fxmem.capture.parallel import tensor
from fxmem.capture.tensors import quantized
from fxmem.parallel import Mesh

_HEADS = {
    "attention heads": ("num_attention_heads", "num_heads", "n_heads", "n_head"),
    "key-value heads": ("num_key_value_heads", "num_kv_heads", "n_kv_heads"),
}


def why_impossible(model: nn.Module, mesh: Mesh, example_input: Any = None) -> str | None:
    """Return one line that says why `mesh` cannot hold this model and batch, or None. Nothing is run.

    >>> why_impossible(nn.Sequential(nn.Linear(4, 4)), Mesh(pipeline=2))
    'pipeline=2 needs a block for each stage, and the model has 0.'
    """
    reasons = _of_batch(mesh, example_input), _of_stages(model, mesh), _of_experts(model, mesh)
    return next((line for each in (*reasons, _of_tensor(model, mesh)) for line in each), None)


def sequence_length(data: Any) -> int | None:
    """Return the second dimension of a batch's first tensor that has one."""
    return next((each.shape[1] for each in named_tensors(data).values() if each.dim() > 1), None)


def batch_size(data: Any) -> int | None:
    return next((len(each) for each in named_tensors(data).values() if each.dim()), None)


def _of_batch(mesh: Mesh, example: Any) -> Iterator[str]:
    size, length = batch_size(example), sequence_length(example)
    count = mesh.micro_batches or mesh.pipeline
    if mesh.pipeline > 1 and size is not None and size % count:
        yield f"A batch of {size} cannot be cut into the pipeline's {count} equal micro-batches."
    if mesh.context > 1 and size is not None and (length is None or length % (2 * mesh.context)):
        yield f"context={mesh.context} needs a sequence length that {2 * mesh.context} divides, not {length}."
    parts = mesh.tensor * mesh.context
    if mesh.sequence_parallel and mesh.tensor > 1 and length is not None and length % parts:
        yield f"sequence_parallel needs a sequence length that {parts} divides, not {length}."


def _of_stages(model: nn.Module, mesh: Mesh) -> Iterator[str]:
    if mesh.pipeline == 1:
        return
    blocks = find_blocks(model)
    stacks = list(dict.fromkeys(path.rpartition(".")[0] for path in blocks))
    if len(blocks) < mesh.pipeline:
        yield f"pipeline={mesh.pipeline} needs a block for each stage, and the model has {len(blocks)}."
    elif len(stacks) > 1:
        yield f"A pipeline cuts one stack of blocks, and the model has {stacks[0]} and {stacks[1]}."
    elif not isinstance(model.get_submodule(stacks[0]), nn.Sequential | nn.ModuleList | nn.ModuleDict):
        yield f"A pipeline cuts a ModuleList, ModuleDict or Sequential of blocks, and {blocks[0]} is in none."


def _of_experts(model: nn.Module, mesh: Mesh) -> Iterator[str]:
    if mesh.expert == 1:
        return
    plan = tensor.expand(model, tensor.own_plan(model, "ep_plan"))
    if "ep_dispatch_experts" not in plan.values():
        yield f"expert={mesh.expert} needs a transformers model with experts and an ep_plan that dispatches."
    for name, weight in model.named_parameters():
        if name in plan and len(weight) % mesh.expert:
            yield f"expert={mesh.expert} does not divide the {len(weight)} experts of {name}."


def _of_tensor(model: nn.Module, mesh: Mesh) -> Iterator[str]:
    ranks = mesh.tensor
    if ranks == 1 or mesh.parallelize is not None:
        return
    if type(mesh.reshard_after_forward) is int and 1 < mesh.reshard_after_forward < mesh.shard * mesh.context:
        yield "fully_shard takes no number as reshard_after_forward for weights that tensor= has split."
    modules, styles = dict(model.named_modules()), tensor.tensor_plan(model, mesh)
    for key in mesh.tp_plan or ():
        if key not in styles and not tensor.expand(model, {key: None}):
            close = difflib.get_close_matches(key, modules, n=1)
            yield f"tp_plan names {key!r}, and the model has no such module." + "".join(
                f" Did you mean {name!r}?" for name in close
            )
    if not styles:
        yield f"tensor={ranks} needs tp_plan= or parallelize=, since the model has no tp_plan of its own."
    if mesh.sequence_parallel and not find_blocks(model):
        yield "sequence_parallel needs repeated blocks, and the model has none. Pass parallelize=."
    if mesh.sequence_parallel and (left := tensor.unsplit_in_blocks(model, styles)):
        yield f"sequence_parallel needs a plan for all layers of a block, and it has none for {left}."
    if mesh.loss_parallel and tensor.head_of(model, styles) is None:
        yield 'loss_parallel needs a head that the plan splits, as with {"lm_head": "colwise"}.'
    for path, style in styles.items():
        if not isinstance(style, str):
            if not hasattr(style, "_apply"):
                yield f"tp_plan gives {path} a {type(style).__name__}, not a ParallelStyle or a style's name."
        elif style not in tensor.TORCH_STYLES:
            if style not in tensor.transformers_styles():
                yield f"tp_plan gives {path} the style {style!r}; known are {', '.join(tensor.TORCH_STYLES)}."
            elif mesh.sequence_parallel:
                yield f"sequence_parallel cannot go with the style {style!r} of {path}, which needs it whole."
        elif style in (*tensor.COLWISE, *tensor.ROWWISE):
            layer = getattr(modules.get(path), "base_layer", modules.get(path))
            if not isinstance(layer, nn.Linear | nn.Embedding):
                yield f"The style {style!r} splits a Linear or an Embedding, and {path} is neither."
            elif quantized.is_quantized(layer.weight):
                yield f"tensor={ranks} cannot split {path}, whose weight is quantized."
            elif style == "colwise" and isinstance(layer, nn.Linear):
                yield from _of_heads(modules[path.rpartition(".")[0]], path, ranks)
            elif style == "rowwise" and isinstance(layer, nn.Linear) and layer.in_features % ranks:
                yield f"tensor={ranks} does not divide the {layer.in_features} input features of {path}."


def _of_heads(parent: nn.Module, path: str, ranks: int) -> Iterator[str]:
    own = [vars(parent)]
    if "head_dim" in own[0] and hasattr(parent, "config"):  # an MLP has the config too
        own.append({name: getattr(parent.config, name, None) for names in _HEADS.values() for name in names})
    for what, names in _HEADS.items():
        counts = (source[name] for source in own for name in names if type(source.get(name)) is int)
        if (count := next(counts, ranks)) % ranks:
            yield f"tensor={ranks} does not divide the {count} {what} of {path.rpartition('.')[0]}."
