"""Undo what a step that really runs does to tensors that existed before it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem._utils.units import MIB
from fxmem.capture.sandbox.snapshot import Snapshot
from fxmem.capture.tensors.op_schema import operator_of, tensors_in


def _has_bytes(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested) and tensor.numel() > 0


class Backup(dispatch.Mode):
    """Copies to the host what is about to be overwritten in any storage that it did not see being made.

    A dispatch mode changes what autograd allocates, so it watches a run that is not measured.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int] = set()
        self._spans: dict[tuple[int, int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._met: dict[int, torch.Tensor] = {}
        self._autograd = Snapshot()

    def leave_out(self, tensors: Iterable[torch.Tensor]) -> None:
        self._made.update(dispatch.storage_id(tensor) for tensor in tensors if _has_bytes(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(op, "overloadpacket"):
            return op(*args, **kwargs)
        written = set(map(id, operator_of(op).written_tensors(args, kwargs)))
        older = set()
        for tensor in filter(_has_bytes, tensors_in([*args, *kwargs.values()])):
            if (storage := dispatch.storage_id(tensor)) not in self._made:
                older.add(storage)
                self._met[id(tensor)] = tensor
                self._autograd.add(tensor)
                self._keep(tensor, id(tensor) in written)
        result = op(*args, **kwargs)
        self._made |= {dispatch.storage_id(t) for t in tensors_in([result]) if _has_bytes(t)} - older
        return result

    def _keep(self, tensor: torch.Tensor, is_written: bool) -> None:
        start, end = 0, tensor.untyped_storage().nbytes()
        if end > MIB:  # a smaller one is kept even if only read, since NumPy's writes are not dispatched
            if not is_written:
                return
            last = sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            start = int(tensor.storage_offset()) * tensor.element_size()
            end = start + (last + 1) * tensor.element_size()
        key = dispatch.storage_id(tensor), start, end
        if key not in self._spans:
            with dispatch.untraced():
                whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                self._spans[key] = whole[start:end], whole[start:end].to("cpu", copy=True)

    def restore(self) -> None:
        """Put it all back, and stay ready to do so again after a run that does the same unwatched."""
        for span, before in reversed(self._spans.values()):
            if not torch.equal(span.cpu(), before):
                span.copy_(before)
        self._autograd.restore()
        for tensor in self._met.values():
            self._autograd.add(tensor)
