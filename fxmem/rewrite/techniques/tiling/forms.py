"""All that a proof depends on, as hashable values: a call without its data, and a module's settings."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem.capture.tensors.standin import StandIn
from fxmem.rewrite.state.arg_spec import Layout, build, is_constant, layout_of
from fxmem.rewrite.state.bytecode_refs import is_trusted
from fxmem.rewrite.state.hooks import has_global_hooks
from fxmem.rewrite.state.region_state import RegionState
from fxmem.rewrite.state.snapshots import HOLDERS

_FEWEST_ROWS = 128  # of a tile. Each reads all the weights, and adds to all their gradients.


class NotTiled(Exception):
    """Says why, as a clause about the module."""


class Form(NamedTuple):
    """A call whose tensors all have the tokens along `dim`, and agree in the dimensions before it."""

    layout: Layout
    tensors: tuple[tuple[tuple[int, ...], torch.dtype, bool], ...]  # shape, dtype and `requires_grad`
    dim: int
    autocast: torch.dtype | None

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> tuple[Form, list[torch.Tensor]]:
        """Return the form and the distinct tensors. The tokens are the longest dimension but the last."""
        tensors: list[torch.Tensor] = []
        layout = layout_of((tuple(args), dict(kwargs)), tensors)
        try:
            build(layout, lambda: None)
        except ValueError as error:
            raise NotTiled(f"it is given {error}") from None
        if not tensors or not all(map(_is_plain, tensors)) or tensors[0].dim() < 2:
            raise NotTiled("it is not given plain tensors of tokens")
        shape, kind = tensors[0].shape, tensors[0].device.type
        dim = max(range(len(shape) - 1), key=lambda each: (shape[each], each))
        if any(tensor.shape[: dim + 1] != shape[: dim + 1] for tensor in tensors):
            raise NotTiled("its arguments do not all have the same tokens")
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        described = tuple((tuple(tensor.shape), tensor.dtype, tensor.requires_grad) for tensor in tensors)
        return cls(layout, described, dim, autocast), tensors

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[0][0]

    @property
    def length(self) -> int:
        return self.shape[self.dim]

    @property
    def sequences(self) -> int:
        return math.prod(self.shape[: self.dim])

    def lengths(self, most: int) -> list[int]:
        """Return the lengths of at most so many tiles.

        >>> Form.of([torch.empty(2, 385, 8)], {})[0].lengths(4)
        [97, 96, 96, 96]
        """
        count = max(min(most, math.prod(self.shape[:-1]) // _FEWEST_ROWS, self.length // 2), 1)
        short, longer = divmod(self.length, count)
        return [short + (index < longer) for index in range(count)]

    def arguments(self, tensors: Any) -> tuple[Any, Any]:
        return build(self.layout, iter(tensors).__next__)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return type(tensor) in (torch.Tensor, StandIn) and is_dense


def state_of(module: nn.Module) -> tuple[Any, Any]:
    """Return what a region reads that is the module's forward. Its own hooks lie outside."""
    return private.children(module).values(), (module,)


def settings_of(module: nn.Module) -> tuple[Hashable, ...]:
    """Return all that the module's code can reach, but for the values of tensors. Like layers share it."""
    parts = list(module.named_modules())
    if has_global_hooks() or any(private.has_hooks(part) for name, part in parts if name):
        raise NotTiled("a hook inside it must see all tokens at once")
    if any(_has_forward_set(part) for _, part in parts):
        raise NotTiled("a forward in it has been replaced")
    state = RegionState(*state_of(module), copy_small=False)
    if state.obstacle is not None:
        raise NotTiled(state.obstacle)
    containers, variables, _ = state.mark()
    values = [*((name, type(part)) for name, part in parts), *(value for _, value in variables)]
    # A LoRA layer keeps its own path among keywords that nothing reads, so each would need its own proofs.
    lora = (part for _, part in parts if type(part).__module__.startswith("peft.tuners.lora."))
    unread = {id(vars(part).get("kwargs")) for part in lora}
    for held in (held for live, held in containers if id(live) not in unread):
        values += held.items() if type(held) is dict else held if type(held) is list else [bytes(held)]
    return tuple(map(_summary, values))


def _has_forward_set(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and getattr(forward, "own", None) is not type(module).forward


def _summary(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return type(value), value.shape, value.dtype, value.requires_grad
    if isinstance(value, tuple):
        return tuple(map(_summary, value))
    if is_constant(value) or isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)):
        return value
    if isinstance(value, (dict, list, set)):  # its items are listed by themselves
        return type(value), len(value)
    if isinstance(value, functools.partial):
        return _summary((value.func, value.args, *value.keywords.items()))
    if isinstance(value, (types.FunctionType, types.MethodType)):
        named = getattr(value, "__kwdefaults__", None) or {}
        defaults = (getattr(value, "__defaults__", None), *named.items())
        return getattr(value, "__code__", None), _summary(defaults)
    return type(value), repr(value) if _shows_itself(value) else None


def _shows_itself(value: Any) -> bool:
    """Is this a library's value whose parts no snapshot lists, such as a slice, an operator or NumPy's 1?"""
    kind = type(value)
    is_listed = isinstance(value, (nn.Module, *HOLDERS)) or hasattr(kind, "__setitem__")
    has_text = kind.__repr__ is not object.__repr__ and not hasattr(kind, "__next__")
    return (
        has_text and not is_listed and is_trusted(kind.__module__) and not kind.__module__.startswith("fxmem")
    )
