"""Lookups and scatters (TensorAdvancedIndexing.cpp, cpu/ScatterGatherKernel.cpp, Embedding*.cpp)."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import GRAIN, HALVES, converted, copied, empty, nbytes, tensors_in
from fxmem.graph import Scratch

_WIDE_ROW = 16  # the fewest elements in a row for which an expanded index has a kernel of its own
_SUM, _MAX = 0, 2  # the modes of an embedding bag


def _takes_whole_rows(call: OpCall, source: Tensor) -> bool:
    """`can_use_expanded_index_fast_path`."""
    x, index = call.first, call.index
    if x.dim() < 2 or call.dim % x.dim() != 0 or index.numel() == 0 or index.shape[1:] != x.shape[1:]:
        return False
    expanded = all(index.stride(dim) == 0 or index.size(dim) == 1 for dim in range(1, x.dim()))
    return expanded and prod(x.shape[1:]) >= _WIDE_ROW and x.is_contiguous() and source.is_contiguous()


def _accumulated(call: OpCall) -> int:
    """The general kernel works on an fp32 copy of a 16-bit output."""
    return nbytes(call.result, torch.float32) * (call.result.dtype in HALVES)


@CPU.scratch_of("gather")
def _gather(call: OpCall) -> int:
    return 0 if _takes_whole_rows(call, call.result) else _accumulated(call)


CPU.scratch_of("scatter", "scatter_")(_accumulated)


@CPU.scratch_of("scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_")
def _scatter_sum(call: OpCall) -> int:
    x = call.first
    if _takes_whole_rows(call, call.src):
        return 4 * call.machine.threads * prod(x.shape[1:]) * (x.dtype in HALVES)
    if call.arguments.get("reduce") == "mean":
        return nbytes(x) + nbytes(call.src) + _accumulated(call) + x.numel() * (x.dtype not in HALVES)
    return _accumulated(call)


@CPU.scratch_of("index_add", "index_add_")
def _index_add(call: OpCall) -> int:
    """Along the first or last dimension, this is a scatter with an expanded index."""
    x = call.first
    if x.dtype not in HALVES or x.dim() < 2 or call.dim % x.dim() not in (0, x.dim() - 1) or call.alpha != 1:
        return 0
    rows = call.dim % x.dim() == 0 and call.result.is_contiguous() and call.source.is_contiguous()
    if rows and prod(x.shape[1:]) >= _WIDE_ROW:
        return 4 * call.machine.threads * prod(x.shape[1:])
    return _accumulated(call)


@CPU.scratch_of("index_select")
def _index_select(call: OpCall) -> int:
    x = call.first
    return copied(call.index) + (copied(x) if x.dim() > 1 and call.dim % x.dim() == 1 else 0)


@CPU.scratch_of("index", "index_put", "index_put_", "_index_put_impl_")
def _advanced_index(call: OpCall) -> int | Scratch:
    indices = list(tensors_in(call.indices))
    widened = sum(nbytes(index, torch.int64) for index in indices if index.dtype == torch.int32)
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    values = call.arguments.get("values")
    fills = values is not None and values.numel() == 1 and len(indices) == 1 and not call.accumulate
    if not masks or fills:  # one value under one mask is `masked_fill_`
        return widened
    positions = sum(mask.dim() * nbytes(mask, torch.int64) for mask in masks)
    return Scratch((widened,), positions, "a mask becomes the positions of its true elements")


@CPU.scratch_of("masked_select", "masked_scatter_backward")
def _masked_select(call: OpCall) -> int:
    """The mask is summed as integers. In parallel, it and its running sum say where each element goes."""
    x, mask = torch.broadcast_tensors(call.first, call.mask)
    small = x.numel() < GRAIN or call.machine.threads == 1
    if small and x.is_contiguous() and mask.is_contiguous():
        return call.beyond_result(nbytes(mask, torch.int64))
    return 2 * nbytes(mask, torch.int64)


@CPU.scratch_of("masked_scatter", "masked_scatter_")
def _masked_scatter(call: OpCall) -> int:
    return copied(call.source)


@CPU.scratch_of("bucketize", "searchsorted")
def _search(call: OpCall) -> int:
    values, boundaries = call.self, call.arguments.get("boundaries", call.first)
    if not isinstance(values, Tensor):
        return 0
    common = torch.result_type(values, boundaries)
    return sum(copied(t) + converted(t, common) for t in (values, boundaries))


@CPU.scratch_of("embedding_dense_backward")
def _embedding_backward(call: OpCall) -> int:
    return copied(call.indices, call.grad_output)


@CPU.outputs_of("_embedding_bag")
def _bag_outputs(call: OpCall) -> tuple[Tensor, ...]:
    weight, indices = call.weight, call.indices
    bags = call.offsets.size(0) - call.include_last_offset
    # A plain sum has a kernel that needs no map from indices to bags; backward then makes it.
    summed = (
        call.mode == _SUM and weight.stride(1) == 1 and weight.dtype != torch.float64 and call.padding_idx < 0
    )
    owners = empty((0 if summed else indices.size(0) + 1,), indices.dtype)
    return (
        empty((bags, weight.size(1)), weight.dtype),
        owners[: indices.size(0)],
        empty((bags,), indices.dtype),
        empty((bags, weight.size(1)) if call.mode == _MAX else (bags,), indices.dtype),
    )


@CPU.scratch_of("_embedding_bag")
def _bag(call: OpCall) -> int:
    return call.beyond_result(nbytes(call.result[0]) + 2 * nbytes(call.result[1]))  # the map is a running sum


@CPU.scratch_of("_embedding_bag_backward")
def _bag_backward(call: OpCall) -> int:
    """The indices are sorted, and the map from indices to bags is put in their order."""
    if call.mode == _MAX:
        return 0
    return nbytes(call.indices) * (3 + (call.offset2bag.numel() == 0)) + copied(call.grad)
