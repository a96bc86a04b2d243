"""Sparse gradients: a stand-in for the row numbers, and one for the rows.

Each operation is written as dense ones that allocate what its kernels do (ATen/native/sparse). How many ids
of a batch differ is the batch's luck, so all are taken to differ, as far as the table has rows for them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxmem._torch import dispatch
from fxmem.capture.tensors.standin import HOST
from fxmem.errors import CaptureError

aten = torch.ops.aten
_MEAN = 1  # a mode of an embedding bag


class SparseStandIn(Tensor):
    """A COO tensor with one sparse dimension."""

    __torch_function__ = dispatch.no_torch_function
    ids: Any
    rows: Any
    coalesced: bool

    def __new__(cls, ids: Any, rows: Any, shape: Any, coalesced: bool = False) -> SparseStandIn:
        tensor = dispatch.make_sparse_wrapper(cls, shape, rows.dtype, rows._fxmem.allocation.device)
        tensor.ids, tensor.rows, tensor.coalesced = ids, rows, coalesced
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return ["ids", "rows"], self.coalesced

    @staticmethod
    def __tensor_unflatten__(inner: Any, coalesced: bool, shape: Any, _: Any) -> SparseStandIn:
        return SparseStandIn(inner["ids"], inner["rows"], shape, coalesced)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SparseStandIn(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in _RULES and "out" not in kwargs:
            return _RULES[name](*args, **kwargs)
        if name.startswith("_foreach_") and hasattr(aten, single := name.removeprefix("_foreach_")):
            lists = [arg if isinstance(arg, (list, tuple)) else [arg] * len(args[0]) for arg in args]
            results = [getattr(aten, single)(*each, **kwargs) for each in zip(*lists, strict=True)]
            return None if name.endswith("_") else results
        first, *rest = args
        is_scaled = all(not isinstance(each, Tensor) or not each.dim() for each in rest)
        if name.rstrip("_") in _ON_THE_ROWS and is_scaled and "out" not in kwargs:
            rows = op(first.rows, *rest, **kwargs)
            return first if name.endswith("_") else _like(first, first.ids.clone(), rows)
        if dispatch.is_composite(op):  # in inference mode
            return dispatch.decompose(op, args, kwargs)
        raise refusal(op)


def refusal(op: Any) -> CaptureError:
    return CaptureError(
        f"{op} makes or takes a sparse tensor. Of those, fxmem follows only the gradients of embeddings, "
        "through what optimizers do with them. Use measure."
    )


def made_by(op: Any, args: Any) -> Callable[..., Tensor] | None:
    """Return the rule for a call that makes a sparse tensor of dense ones."""
    if op is aten._sparse_coo_tensor_with_dims_and_tensors.default and args[0] == 1:
        return _of_parts
    return _bag_backward if op is aten._embedding_bag_backward.default and args[9] else None


def _of_parts(_: int, __: int, shape: Any, ids: Tensor, rows: Tensor, **options: Any) -> Tensor:
    return SparseStandIn(ids.detach(), rows.detach(), shape, bool(options.get("is_coalesced")))


def _bag_backward(
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    bags: Tensor,
    bag_sizes: Tensor,
    _: Tensor,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    bags = bags if bags.numel() else torch.zeros_like(ids)
    rows = grad.index_select(0, bags)
    if mode == _MEAN:
        rows *= bag_sizes.to(rows.dtype).unsqueeze(1).index_select(0, bags)
    if weights is not None:
        rows *= weights.unsqueeze(1)
    if padding != -1:
        rows, ids = unpadded(rows, ids)
    return SparseStandIn(ids.reshape(1, -1).long(), rows, (count, rows.shape[1]))


def unpadded(grad: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the copies that leave the padding out, for a batch that has none."""
    mask = torch.ones_like(ids, dtype=torch.bool)
    kept = mask.nonzero().unbind(1)
    ids = ids[kept]
    return grad[kept], ids


def _like(tensor: SparseStandIn, ids: Tensor, rows: Tensor) -> SparseStandIn:
    return SparseStandIn(ids, rows, tensor.shape, tensor.coalesced)


def _clone(tensor: SparseStandIn, **_: Any) -> Tensor:
    # A leaf takes over a gradient that nothing else holds. Under a dispatch mode, Python always holds it.
    is_taken = type(dispatch.current_autograd_node()).__name__ == "AccumulateGrad"
    if is_taken and tensor.ids.is_contiguous() and tensor.rows.is_contiguous():
        return _like(tensor, tensor.ids, tensor.rows)
    return _like(tensor, tensor.ids.clone(), tensor.rows.clone(memory_format=torch.contiguous_format))


def _coalesce(tensor: SparseStandIn) -> Tensor:
    rows, distinct = tensor.rows.contiguous(), min(len(tensor.rows), len(tensor))
    ids, order = tensor.ids[0].sort()
    # The CPU makes room for every row before it has counted.
    room = len(rows) if rows._fxmem.allocation.device is HOST else distinct
    summed = rows.index_select(0, order[:room])[:distinct]
    return SparseStandIn(ids.clone()[None, :distinct], summed, tensor.shape, True)


def _sparse_mask(dense: Tensor, mask: SparseStandIn) -> Tensor:
    if dense.is_sparse:
        raise refusal(aten.sparse_mask)
    return _like(mask, mask.ids.clone(), dense.index_select(0, mask.ids[0]) * 1)


def _add_(tensor: Any, other: Any, alpha: Any = 1) -> Tensor:
    if not isinstance(other, SparseStandIn):
        raise RuntimeError("add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    if not tensor.is_sparse:
        return tensor.index_add_(0, other.ids[0], other.rows.to(tensor.dtype))
    rows = other.rows if alpha == 1 else other.rows * alpha
    tensor.ids, tensor.rows = torch.cat([tensor.ids, other.ids], 1), torch.cat([tensor.rows, rows])
    tensor.coalesced = False
    return tensor


def _add(tensor: Any, other: Any, alpha: Any = 1) -> Tensor:
    return _add_(_like(tensor, tensor.ids, tensor.rows) if tensor.is_sparse else tensor.clone(), other, alpha)


def _zero_(tensor: SparseStandIn) -> Tensor:
    tensor.ids, tensor.rows = tensor.ids.new_empty(1, 0), tensor.rows.new_empty(0, *tensor.shape[1:])
    return tensor


def _set_coalesced(tensor: SparseStandIn, coalesced: bool) -> Tensor:
    tensor.coalesced = coalesced
    return tensor


def _to_copy(tensor: SparseStandIn, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return _like(tensor, tensor.ids.to(device, copy=True), tensor.rows.to(device, dtype, copy=True))


_ON_THE_ROWS = frozenset({"mul", "div", "neg", "pow", "sqrt", "abs", "nan_to_num"})
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_indices", "indices"), lambda tensor: tensor.ids.detach()),
    **dict.fromkeys(("_values", "values"), lambda tensor: tensor.rows.detach()),
    **dict.fromkeys(("detach", "alias"), lambda tensor: _like(tensor, tensor.ids, tensor.rows)),
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("add_", "sub_"), _add_),
    **dict.fromkeys(("norm", "native_norm"), lambda tensor, *_, **__: _coalesce(tensor).rows.norm()),  # type: ignore[attr-defined]
    "_nnz": lambda tensor: len(tensor.rows),
    "sparse_dim": lambda tensor: 1,
    "dense_dim": lambda tensor: tensor.dim() - 1,
    "is_coalesced": lambda tensor: tensor.coalesced,
    "_coalesced_": _set_coalesced,
    "_coalesce": _coalesce,
    "_to_copy": _to_copy,
    "_to_dense": lambda tensor, *_, **__: _add_(tensor.rows.new_zeros(tensor.shape), tensor),
    "clone": _clone,
    "sparse_mask": _sparse_mask,
    "zero_": _zero_,
}
