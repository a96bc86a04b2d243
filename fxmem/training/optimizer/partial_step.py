"""Run an optimizer's own update on a few parameters, or on a slice of one, at a time."""

from __future__ import annotations

import contextlib
import enum
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from fxmem._torch import autograd as private
from fxmem.analysis.live.optimizer_state import before_update
from fxmem.devices.sizes import nbytes

Group = dict[str, Any]

# An update's temporaries are one or two copies of what it is given, so this keeps them near 3% to 6% of the
# weights. Below the floor a piece saves less than it costs; above the ceiling its kernels are long enough.
_PIECES, _FEWEST_BYTES, _MOST_BYTES = 32, 2**18, 2**27


class Independence(enum.Enum):
    """The smallest part of the weights whose update depends on no other part."""

    ELEMENT = enum.auto()
    PARAMETER = enum.auto()


# By the class that defines `step`. Source: that method, in torch 2.11 to 2.14, torchao 0.18 and
# bitsandbytes 0.50. The quantized states are laid out in blocks, so they are not sliced.
_INDEPENDENCE = {
    **{
        f"torch.optim.{name.lower()}.{name}": Independence.ELEMENT
        for name in "SGD Adam Adamax NAdam RAdam RMSprop Rprop Adagrad Adadelta ASGD".split()  # noqa: SIM905
    },
    "torch.optim._adafactor.Adafactor": Independence.PARAMETER,
    "torch.optim._muon.Muon": Independence.PARAMETER,
    "torch.optim.sparse_adam.SparseAdam": Independence.PARAMETER,
    "torchao.optim.adam._AdamBase": Independence.PARAMETER,
    "bitsandbytes.optim.optimizer.Optimizer8bit": Independence.PARAMETER,
}


def independence_of(optimizer: Optimizer) -> Independence | None:
    step = inspect.unwrap(type(optimizer).step)
    owner = getattr(step, "__qualname__", "").removesuffix(".step")
    return _INDEPENDENCE.get(f"{step.__module__}.{owner}")


def obstacle_to_pieces(optimizer: Optimizer) -> str | None:
    """Say why the optimizer's update cannot be taken a few parameters at a time."""
    name = type(optimizer).__name__
    if independence_of(optimizer) is None:
        return f"{name}.step is not known to update each parameter by itself"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"this {name} is differentiable"
    manager = getattr(optimizer, "mng", None)  # bitsandbytes finds its overrides by a parameter's position
    if getattr(manager, "index2config", None) or getattr(manager, "module_weight_config_triple", None):
        return f"this {name} has settings for single parameters"
    return None


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Updater:
    """Gives the optimizer's `step`, without its hooks, a bounded number of bytes at a time."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._step = private.step_without_hooks(type(optimizer))
        self._slices = independence_of(optimizer) is Independence.ELEMENT
        total = sum(nbytes(p) for p in parameters_of(optimizer) if p.requires_grad)
        self._limit = min(max(total // _PIECES, _FEWEST_BYTES), _MOST_BYTES)

    def update_all(self) -> None:
        for group in self._optimizer.param_groups:
            self.update(group, [parameter for parameter in group["params"] if parameter.grad is not None])

    def update(self, group: Group, parameters: Iterable[torch.Tensor]) -> None:
        before_update(self._optimizer)
        batch: list[torch.Tensor] = []
        room = self._limit
        for parameter in parameters:
            size = 0 if group.get("fused") else nbytes(parameter)  # fused kernels have no temporaries
            if size > self._limit and self._slices and _is_sliceable(parameter):
                self._in_slices(group, parameter)
                continue
            if size > room:
                self._run(group, batch)
                batch, room = [], self._limit
            batch.append(parameter)
            room -= size
        self._run(group, batch)

    def _run(self, group: Group, parameters: list[torch.Tensor]) -> None:
        if parameters:
            with self._only(group, parameters):
                self._step(self._optimizer)

    @contextlib.contextmanager
    def _only(self, group: Group, parameters: list[torch.Tensor]) -> Iterator[None]:
        groups = self._optimizer.param_groups
        try:
            self._optimizer.param_groups = [{**group, "params": parameters}]
            yield
        finally:
            self._optimizer.param_groups = groups

    @torch.no_grad()
    def _in_slices(self, group: Group, parameter: torch.Tensor) -> None:
        """Each slice starts from views of the state and copies of its counters, and ends with equal ones."""
        states, gradient = self._optimizer.state, parameter.grad
        assert gradient is not None
        dim = next(index for index, size in enumerate(parameter.shape) if size > 1)
        length = parameter.shape[dim]
        count = max(1, self._limit * length // nbytes(parameter))
        before, after = dict(states.get(parameter, {})), {}
        for start in range(0, length, count):
            span = dim, start, min(count, length - start)
            piece = parameter.detach().narrow(*span)
            piece.grad = gradient.narrow(*span)
            given = {key: _part(value, span) for key, value in before.items()}
            try:
                states[piece] = dict(given)
                self._run(group, [piece])
            finally:
                state = states.pop(piece, {})
            for key, value in state.items():
                if not _has_elements(value):
                    after[key] = value
                elif value is not given.get(key):  # the first step has made it
                    if key not in after:
                        after[key] = torch.empty_like(parameter, dtype=value.dtype)
                    after[key].narrow(*span).copy_(value)
            keys = list(state)
            del state, given
        for key in keys:
            if _is_scalar(before.get(key)):
                before[key].copy_(after[key])  # in place, as a captured CUDA graph needs
            elif key in after:
                states[parameter][key] = after[key]


def _is_sliceable(parameter: Any) -> bool:
    is_wrapper = hasattr(parameter, "__tensor_flatten__")  # sharded or quantized
    return parameter.grad.layout is torch.strided and not is_wrapper


def _has_elements(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 0


def _part(value: Any, span: tuple[int, int, int]) -> Any:
    if _has_elements(value):
        return value.narrow(*span)
    return value.clone() if _is_scalar(value) else value
