"""How many elements of a tensor can be set, whatever the weights.

Samplers mark a limited number of positions in a tensor of zeros, and later select by that mask. Which
positions is unknown, but not how many at most.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fxmem.capture.tensors.op_schema import MASKS, Invocation
from fxmem.capture.tensors.standin import Handle


def most_set(handle: Handle) -> int:
    """Return an upper bound on the number of a tensor's elements that are not zero."""
    bound, layout = handle.allocation.most_set, handle.layout
    count = math.prod(layout.shape)
    if bound is None or layout.dtype != handle.allocation.storage.value.dtype or _may_overlap(handle):
        return count
    return min(bound, count)


def _may_overlap(handle: Handle) -> bool:
    reach = 1
    for stride, size in sorted(zip(handle.layout.stride, handle.layout.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _each(invocation: Invocation) -> list[int]:
    """Return the bound of each tensor argument once it is broadcast to the result."""
    count = torch.broadcast_shapes(*(handle.layout.shape for handle in invocation.handles)).numel()
    return [most_set(h) * (count // max(math.prod(h.layout.shape), 1)) for h in invocation.handles]


def _either(invocation: Invocation) -> int | None:
    return sum(_each(invocation)) if len(invocation.handles) == 2 else None


def _put(invocation: Invocation) -> int | None:
    tensor, indices = invocation.args[:2]
    given = [index for index in indices if index is not None]
    if any(index.dtype in MASKS for index in given):
        return None
    whole = [size for dim, size in enumerate(tensor.shape) if dim >= len(indices) or indices[dim] is None]
    return torch.broadcast_shapes(*(index.shape for index in given)).numel() * math.prod(whole)


def _filled(invocation: Invocation) -> int:
    tensor, dim, index = invocation.args[:3]
    return index.numel() * tensor.numel() // max(tensor.size(dim) if tensor.dim() else 1, 1)


def _against_zero(invocation: Invocation) -> int | None:
    other = invocation.args[1]
    return None if isinstance(other, torch.Tensor) or other != 0 else most_set(invocation.handles[0])


_Rule = Callable[[Invocation], Any]
# The bound of the result.
_MAKES: dict[str, _Rule] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda _: 0),
    **dict.fromkeys(("clone", "_to_copy", "cat", "stack"), lambda call: sum(map(most_set, call.handles))),
    **dict.fromkeys(("bitwise_or", "logical_or"), _either),
    **dict.fromkeys(("bitwise_and", "logical_and"), lambda call: min(_each(call))),
    **dict.fromkeys(("ne", "gt"), _against_zero),
}
# How many more elements of the first argument may be set.
_MARKS: dict[str, _Rule] = {
    "index_put": _put,
    "index_fill": _filled,
    "scatter": lambda call: call.args[2].numel(),
}
NAMES = frozenset({*_MAKES, *_MARKS, *(f"{name}_" for name in _MARKS)})


def bound_after(invocation: Invocation) -> int | None:
    """Return the bound for the storage that a call in `NAMES` makes or changes."""
    name, handles = invocation.operator.name, invocation.handles
    if invocation.operator.has_out or (
        handles and not name.startswith(("zeros", "new_")) and _dense(handles)
    ):
        return None
    if name in _MAKES:
        return _MAKES[name](invocation)
    before = handles[0].allocation.most_set if name.endswith("_") else most_set(handles[0])
    more = _MARKS[name.rstrip("_")](invocation)
    return None if before is None or more is None else before + more


def _dense(handles: list[Handle]) -> bool:
    return all(handle.allocation.most_set is None for handle in handles)
