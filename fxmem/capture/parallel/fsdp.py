"""When FSDP2 gathers, frees and reduces each unit.

Sources: _fsdp_state.py and _fsdp_param_group.py in torch/distributed/fsdp/_fully_shard.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem._torch import distributed as private
from fxmem._utils.pytree import taking_gradients
from fxmem.capture.parallel.fsdp_groups import Group
from fxmem.capture.parallel.fsdp_params import Weight, cut_to_shard
from fxmem.capture.parallel.fsdp_units import describe_units, find_units, unit_of
from fxmem.capture.parallel.rank import Rank
from fxmem.graph import Phase
from fxmem.parallel import FSDP

# These combine elements from different shards.
_NOT_ELEMENT_WISE = ("Adafactor", "LBFGS", "Muon")


class FSDPLayout:
    syncs_micro_batches: ClassVar[bool] = True  # or every rank would hold whole gradients
    shards_weights: ClassVar[bool] = True

    def __init__(self, settings: FSDP) -> None:
        self._settings = settings

    @staticmethod
    def of_live(model: nn.Module) -> FSDP | None:
        return FSDP(**settings) if (settings := private.fsdp_settings(model)) else None

    def boundaries(self, model: nn.Module) -> set[str]:
        return set(find_units(model, self._settings))

    def compute_dtype(self) -> torch.dtype | None:
        policy = self._settings.mp_policy
        return None if policy is None else policy.param_dtype

    def apply(self, model: nn.Module, recorder: Any, warnings: list[str]) -> Rank:
        return ShardedRank(model, self._settings, recorder, warnings)

    def setup_lines(self, model: nn.Module) -> list[str]:
        paths = list(find_units(model, self._settings))
        parents = list(dict.fromkeys(re.sub(r"\.?[^.]+$", "", path) for path in paths))
        members = [
            f"{p}.{name}".lstrip(".") for p in parents for name, _ in model.get_submodule(p).named_children()
        ]
        lines = [f"for path in {paths!r}:", "    fsdp.fully_shard(model.get_submodule(path))"] * bool(paths)
        if len(parents) == 1 and members == paths:
            lines = [
                f"for block in model.get_submodule({parents[0]!r}).children():",
                "    fsdp.fully_shard(block)",
            ]
        return [*lines, "fsdp.fully_shard(model)"]


@dataclass(eq=False)
class _Unit:
    """One call of `fully_shard`."""

    group: Group | None  # None: it has no parameters of its own
    reshards_to: int | None  # the ranks that share a weight until backward; None: it stays whole
    modules: set[nn.Module] = field(default_factory=set)
    to_run: set[nn.Module] = field(default_factory=set)  # those that its current forward has not finished
    in_backward: bool = False  # from its first gradient to the end of that backward
    prepared: bool = False  # gathered for backward, and not yet reduced
    reduced: bool = False
    turns: list[int] = field(default_factory=list)  # its places in the order of finished forwards


class ShardedRank(Rank):
    """Holds a shard of each weight, and the whole weights of the units that are at work."""

    def __init__(self, model: nn.Module, options: FSDP, recorder: Any, warnings: list[str]) -> None:
        super().__init__(recorder, warnings)
        self._ranks, self._policy = options.world_size, options.mp_policy
        self._finished: list[_Unit] = []
        self._outermost: _Unit | None = None
        self._waits_for_end = False
        self._gathered: torch.Tensor | None = None  # the last all-gather's buffer, held until the next one
        self._sent: torch.Tensor | None = None  # the same for a reduce-scatter
        self._shapes: dict[torch.Tensor, torch.Size] = {}  # of each sharded parameter's whole

        paths = find_units(model, options)
        how = "" if options.units is not None else " Pass units= if you shard other modules."
        warnings.append(f"fully_shard is taken to be called on {describe_units(model, paths)}.{how}")
        weights = self._shard(model, paths)
        reduce_dtype = self._policy.reduce_dtype if self._policy else None
        self._units: dict[str, _Unit] = {}
        for path, name in {"": "", **paths}.items():
            if name not in self._units:
                group = Group(self, name, weights[name], self._ranks, reduce_dtype) if weights[name] else None
                self._units[name] = _Unit(group, _ranks_after_forward(options, is_root=not name))
            unit, module = self._units[name], model.get_submodule(path)
            unit.modules.add(module)
            module.register_forward_pre_hook(
                _hook(self._before_forward, unit), prepend=True, with_kwargs=True
            )
            module.register_forward_hook(_hook(self._after_forward, unit))

    def methods(self) -> dict[str, Any]:
        def set_requires_gradient_sync(requires_gradient_sync: bool) -> None:
            self.syncs = requires_gradient_sync

        return {"set_requires_gradient_sync": set_requires_gradient_sync}

    def adopt(self, optimizer: Any) -> None:
        kind = type(optimizer)
        if kind.__name__ in _NOT_ELEMENT_WISE or not kind.__module__.startswith("torch.optim."):
            self.warnings.append(
                f"{kind.__name__} is counted as updating each shard by itself. What it gathers from other "
                "ranks comes on top."
            )
        for parameter, entry in list(getattr(optimizer, "state", {}).items()):
            if self._shapes.get(parameter, parameter.shape) == parameter.shape or not isinstance(entry, dict):
                continue
            for item in entry.values():
                if isinstance(item, torch.Tensor) and item.dim() and len(item) == self._shapes[parameter][0]:
                    cut_to_shard(self, item, self._ranks)

    def _shard(self, model: nn.Module, paths: dict[str, str]) -> dict[str, list[Weight]]:
        places: dict[Any, list[tuple[str, nn.Module, str]]] = defaultdict(list)
        for path, module in model.named_modules():
            for name, parameter in dispatch.own_tensors(module)[0].items():
                if parameter is not None:
                    places[parameter].append((path, module, name))
        weights: dict[str, list[Weight]] = defaultdict(list)
        refused: dict[str, str] = {}
        dtype = self._policy.param_dtype if self._policy else None
        for parameter, uses in places.items():
            path, _, name = uses[0]
            if not parameter.dim():
                refused.setdefault("is a scalar", f"{path}.{name}")
                continue
            if not parameter.is_contiguous():
                refused.setdefault("is not contiguous", f"{path}.{name}")
            self._shapes[parameter] = parameter.shape
            weights[unit_of(path, paths)].append(Weight(self, parameter, uses, self._ranks, dtype))
        for fault, name in refused.items():
            self.warnings.append(
                f"{name.lstrip('.')} {fault}, which fully_shard refuses. The figures are for a model in "
                "which each parameter has a dimension and is contiguous."
            )
        return weights

    def _before_forward(self, unit: _Unit, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if unit.in_backward:  # a checkpoint recomputes it
            if unit.group:
                unit.group.start_gathering()
                unit.group.finish_gathering()
            return self._cast_inputs(args, kwargs)
        self._outermost = self._outermost or unit
        args, kwargs = self._cast_inputs(args, kwargs)
        under_way, unit.to_run = bool(unit.to_run), unit.to_run or set(unit.modules)
        if unit.group is None or under_way:
            return args, kwargs
        unit.prepared = unit.reduced = False
        if not unit.group.is_whole:
            unit.group.start_gathering()
            self._gathered = None
            self._gathered = unit.group.finish_gathering()
        leaves, rebuilt = private.flatten((args, kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        if not (places and torch.is_grad_enabled()):
            return args, kwargs
        marked = _Entry.apply(functools.partial(self._after_backward, unit), *[leaves[i] for i in places])
        for place, tensor in zip(places, marked, strict=True):
            leaves[place] = tensor
        return rebuilt(leaves)

    def _after_forward(self, unit: _Unit, module: nn.Module, args: Any, output: Any) -> Any:
        unit.to_run.discard(module)
        if not (unit.in_backward or unit.to_run):
            if unit.group and not private.in_backward():
                if unit.reshards_to:
                    unit.group.reshard(None if unit.reshards_to == self._ranks else unit.reshards_to)
                unit.turns.append(len(self._finished))
                self._finished.append(unit)
            for tensor in taking_gradients(output) if torch.is_grad_enabled() else ():
                tensor.register_hook(_hook(self._before_backward, unit))
            if self._outermost is unit:
                self._outermost = self._gathered = None
        return _cast(output, self._policy.output_dtype if self._policy else None)

    def _cast_inputs(self, args: Any, kwargs: Any) -> Any:
        policy = self._policy
        return _cast((args, kwargs), policy.param_dtype if policy and policy.cast_forward_inputs else None)

    def _before_backward(self, unit: _Unit, gradient: torch.Tensor) -> None:
        unit.in_backward = True
        if not self._waits_for_end:
            self._waits_for_end = True
            private.after_backward(self._end_backward)
        if unit.group is None or unit.prepared:
            return
        unit.prepared, unit.reduced = True, False
        unit.group.start_gathering()
        unit.group.finish_gathering()
        if unit.turns and (turn := unit.turns.pop()):
            following = self._finished[turn - 1].group
            assert following is not None
            following.start_gathering()

    def _after_backward(self, unit: _Unit) -> None:
        assert unit.group is not None
        unit.prepared, unit.reduced = False, True
        unit.group.add_to_accumulated()
        unit.group.reshard()
        if self.syncs:
            self._sent = None
            self._sent = unit.group.reduce()
        else:
            unit.group.keep_gradients()

    def _end_backward(self) -> None:
        call_stack = self.recorder.call_stack
        phase, call_stack.outside = call_stack.outside, Phase.BACKWARD  # no autograd node is running
        for unit in self._units.values():
            if unit.group:
                if not unit.reduced:
                    self._after_backward(unit)
                unit.group.arrived = None
            unit.in_backward = unit.reduced = False
            unit.turns.clear()
            unit.to_run.clear()
        call_stack.outside = phase
        self._finished.clear()
        self._outermost = self._sent = None
        self._waits_for_end = False


class _Entry(torch.autograd.Function):
    """Marks the inputs of a unit: once their gradients are there, its backward is done."""

    @staticmethod
    def forward(ctx: Any, done: Callable[[], None], *inputs: torch.Tensor) -> Any:
        ctx.done = done
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        ctx.done()
        return None, *gradients


def _ranks_after_forward(options: FSDP, is_root: bool) -> int | None:
    asked = not is_root if options.reshard_after_forward is None else options.reshard_after_forward
    return options.world_size if asked is True else asked if asked > 1 else None


def _hook(method: Callable[..., Any], unit: _Unit) -> Callable[..., Any]:
    def hook(*given: Any) -> Any:
        return method(unit, *given)

    hook.__module__ = "torch.distributed.fsdp"  # so a rewritten model treats it as it will the real one
    return hook


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return private.map_tensors(
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree
    )
