"""What a region receives from other ranks is kept, so that its recomputation need not communicate.

Ranks may run different regions, since plans and guards follow each one's batch. A collective that only some
of them recompute would never return.
"""

from __future__ import annotations

from typing import Any

import torch

from fxmem._torch import distributed
from fxmem._torch.rewrite import DispatchMode
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import RewriteError
from fxmem.rewrite.state.arg_spec import map_leaves, tensors_in


class _Exchanges(DispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(distributed.is_distributed_tensor, types)):
            return NotImplemented  # the call comes back as collectives and operations on plain tensors
        return self.handle(op, args, kwargs or {})

    def handle(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Listening(_Exchanges):
    """Copies each collective's result as late as can be, since it may arrive well after the call."""

    def __init__(self) -> None:
        super().__init__()
        self.received: list[tuple[Any, Any]] = []  # each collective, with its result
        self.needed = 0  # the first so many came before a saved tensor; a recomputation uses no later one
        self._due: dict[int, list[range]] = {}  # where the results lie that are not copied yet
        self._filled: list[range] = []

    def handle(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not distributed.communicates(op):
            if self._due and distributed.writes(op):
                self._copy_from((args, kwargs))
            return op(*args, **kwargs)
        filled = distributed.filled_by(op, args, kwargs)
        self._copy_from(filled)
        result = op(*args, **kwargs)
        arrived = result if filled is None else filled
        self._due[len(self.received)] = _addresses(arrived)
        self._filled += _addresses(filled)
        self.received.append((op, arrived))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for index, (op, arrived) in enumerate(self.received[self.needed :], self.needed):
            self.received[index] = op, map_leaves(_outline, arrived)
            self._due.pop(index, None)
        self._copy(list(self._due))

    def filled_any(self, tensors: list[torch.Tensor]) -> bool:
        """Autograd does not count a collective's writes."""
        return bool(self._filled) and _overlap(self._filled, _addresses(tensors))

    def _copy_from(self, overwritten: Any) -> None:
        addresses = _addresses(overwritten)
        self._copy([index for index, due in self._due.items() if _overlap(due, addresses)])

    def _copy(self, indices: list[int]) -> None:
        for index in indices:
            op, arrived = self.received[index]
            self.received[index] = op, map_leaves(_copied, arrived)
            del self._due[index]


class Replaying(_Exchanges):
    """Answers each collective with what it gave in forward."""

    def __init__(self, heard: Listening) -> None:
        super().__init__()
        self._received = iter(heard.received)

    def handle(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not distributed.communicates(op):
            return op(*args, **kwargs)
        expected, arrived = next(self._received, (None, None))
        if expected is not op:
            raise RewriteError(
                f"A region calls {op} when backward recomputes it, which it did not in forward."
            )
        filled = distributed.filled_by(op, args, kwargs)
        if filled is None:
            return map_leaves(_copied, arrived)
        for tensor, value in zip(tensors_in(filled), tensors_in(arrived), strict=True):
            tensor.data.copy_(value)
        return distributed.finished(op, filled)


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _outline(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)


def _address(tensor: torch.Tensor) -> int:
    if type(tensor) is not StandIn:
        return tensor.data_ptr()
    return (id(tensor._fxmem.allocation) << 64) + int(tensor.storage_offset()) * tensor.element_size()


def _addresses(tree: Any) -> list[range]:
    found = []
    for tensor in map(distributed.local_part, tensors_in(tree)):
        if tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            found.append(range(_address(tensor), _address(tensor) + (last + 1) * tensor.element_size()))
    return found


def _overlap(first: list[range], second: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in first for b in second)
