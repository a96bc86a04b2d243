"""How a loss makes its labels and counts from the batch, so that they can be made for other micro-batches."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxmem._utils.pytree import map_leaves, named_tensors

_SUMS = frozenset({"sum", "count_nonzero"})
_CASTS = frozenset({"to", "type_as"})
# Cheap, and the same each time.
_REPEATABLE = """float double long int bool type contiguous clone detach view reshape flatten squeeze
    unsqueeze transpose getitem pad where masked_fill eq ne gt ge lt le and or invert logical_and logical_or
    logical_not add radd sub rsub mul rmul clamp clamp_min isnan isfinite"""
_KNOWN = _SUMS | _CASTS | frozenset(_REPEATABLE.split())


@dataclass(frozen=True, eq=False)
class Formula:
    """A call on tensors of the batch. With no `function`, it is the tensor that `arguments` names."""

    function: Callable[..., Any] | None
    arguments: Any
    is_sum: bool = False  # it adds up all of a tensor

    def of(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return batch[self.arguments] if self.function is None else self._call(lambda inner: inner.of(batch))

    def of_sums(self, total: Callable[[Formula], torch.Tensor]) -> torch.Tensor:
        """Return a number for a batch of which only the `total` of each sum is known."""
        return total(self) if self.is_sum else self._call(lambda inner: inner.of_sums(total))

    def _call(self, value_of: Callable[[Formula], torch.Tensor]) -> torch.Tensor:
        assert self.function is not None
        args, kwargs = map_leaves(
            lambda leaf, _: value_of(leaf) if isinstance(leaf, Formula) else leaf,
            self.arguments,
            is_leaf=lambda leaf: isinstance(leaf, Formula),
        )
        return self.function(*args, **kwargs)


class Formulas:
    """The formula of each live tensor that has one. It keeps none of them alive."""

    def __init__(self, batch: Mapping[str, torch.Tensor]) -> None:
        self._known = {id(t): (weakref.ref(t), Formula(None, name)) for name, t in batch.items() if t.dim()}

    def get(self, item: Any) -> Formula | None:
        reference, formula = self._known.get(id(item), (None, None))
        return formula if reference is not None and reference() is item else None

    def note(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not any(id(item) in self._known for item in args):
            return
        name = getattr(function, "__name__", "")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            self._known.pop(id(args[0]), None)
            return
        name = name.strip("_")
        if not isinstance(result, torch.Tensor) or result.requires_grad or name not in _KNOWN:
            return
        if name in _CASTS:
            function, args, kwargs = torch.Tensor.to, (args[0], result.device, result.dtype), {}
        tensors = named_tensors((args, kwargs)).values()
        is_sum = not result.dim() and any(tensor.dim() for tensor in tensors)
        if all(map(self.get, tensors)) and (name in _SUMS or not is_sum):
            arguments = map_leaves(lambda leaf, _: self.get(leaf) or leaf, (args, kwargs))
            self._known[id(result)] = weakref.ref(result), Formula(function, arguments, is_sum)
