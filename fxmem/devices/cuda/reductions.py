"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from fxmem._torch.cuda import is_dense
from fxmem.devices.catalogue import Card
from fxmem.devices.registry import CUDA, OpCall, ScratchRule, scratch
from fxmem.devices.sizes import HALVES, INDEX, accumulator, ceil_div, copied, nbytes
from fxmem.graph import Scratch

# Resident threads of a multiprocessor, by compute capability; 2048 on the others.
_THREADS = {(7, 5): 1024, (8, 6): 1536, (8, 7): 1536, (8, 9): 1536, (12, 0): 1536, (12, 1): 1536}
_BLOCK_THREADS = 512
_WARP = 32
_SHORT_SORT = 4096  # rows up to this length are sorted in place


def resident_threads(card: Card) -> int:
    return _THREADS.get(card.capability, 2048)


def staging(card: Card, tensor: torch.Tensor, dims: Iterable[int], partial_bytes: int = 0) -> list[int]:
    """Return the buffers through which thread blocks pass partial results (native/cuda/Reduce.cuh).

    A sum over rows, such as a bias gradient, can take more than its whole input this way.
    """
    partial_bytes = partial_bytes or accumulator(tensor.dtype).itemsize
    axes = [
        [size, stride, dim in dims]
        for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True))
        if size > 1
    ]
    if not tensor.numel() or not any(axis[2] for axis in axes):
        return []
    while sum((size - 1) * stride for size, stride, _ in axes) * tensor.element_size() >= 2**31:
        longest = max(axes, key=lambda axis: (axis[0] - 1) * axis[1])
        longest[0] = ceil_div(longest[0], 2)  # the kernel runs on pieces that 32-bit offsets can reach
    reduced = _coalesce(
        sorted(((size, stride) for size, stride, gone in axes if gone), key=lambda axis: axis[1])
    )
    kept = _coalesce((size, stride) for size, stride, gone in reversed(axes) if not gone)
    if not reduced:
        return []
    inputs, results = (math.prod(size for size, _ in group) for group in (reduced, kept))

    along_rows = not kept or reduced[0][1] < kept[0][1]
    vector = 1
    if along_rows:
        vectorized = len(reduced) == 1 and reduced[0][1] == 1 and inputs >= 128
        across, down = inputs // 4 if vectorized else inputs, results
    else:
        if kept[0][1] == 1:
            vector = math.gcd(4, kept[0][0], *(stride for _, stride in reduced + kept[1:]))
        across, down = results // vector, inputs
    limit = _BLOCK_THREADS // vector
    across, down = (min(limit, 1 << (count.bit_length() - 1)) for count in (across, down))
    height = min(down, limit // min(across, _WARP))
    width = min(across, limit // height)

    per_thread = ceil_div(inputs, height * (width if along_rows else 1))
    grid = results if along_rows else ceil_div(results // vector, width)
    full_grid = card.multiprocessors * (resident_threads(card) // (width * height))
    if per_thread < 256 or grid > full_grid:
        return []
    blocks = max(min(ceil_div(full_grid, grid), ceil_div(per_thread, 16)), ceil_div(per_thread, 256))
    if blocks == 1:
        return []
    return [partial_bytes * results * blocks * (1 if along_rows else width * vector), 4 * grid]


def _coalesce(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, stride))
    return merged


def _dims(call: OpCall) -> list[int]:
    dims, rank = getattr(call, "dim", None), call.self.dim()
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % max(rank, 1) for dim in dims]


@CUDA.scratch_of("sum", "nansum", "mean", "prod", "linalg_vector_norm")
def _sum(call: OpCall) -> Scratch:
    """Only 16-bit inputs are widened on the fly. Others, such as a mask, are converted first."""
    source, dtype = call.self, call.result.dtype
    as_it_is = (
        source.dtype == dtype or (source.dtype in HALVES and dtype == torch.float32) or source.is_complex()
    )
    converted = 0 if as_it_is else source.numel() * dtype.itemsize
    return scratch(converted, *staging(call.card, source, _dims(call), accumulator(dtype).itemsize))


def _reduction(partial_bytes: int = 0) -> ScratchRule:
    def rule(call: OpCall) -> Scratch:
        if hasattr(call, "other"):  # the elementwise overloads of max and min
            return scratch()
        return scratch(*staging(call.card, call.self, _dims(call), partial_bytes))

    return rule


@CUDA.scratch_of("cumsum", "cumprod")
def _scan(call: OpCall) -> Scratch:
    return scratch(copied(call.self) if call.self.dtype == call.result.dtype else nbytes(call.result))


def _sort_space(rows: int, length: int, item: int) -> list[int]:
    """native/cuda/SortStable.cu. A radix sort holds a second copy of its keys and values."""
    count = rows * length
    if length <= _SHORT_SORT:
        return [length * INDEX]
    if rows == 1 or length >= 1_000_000:
        return [length * INDEX, length * (item + INDEX)]
    if rows < 128:
        return [count * INDEX, count * INDEX, count * item, count * (item + INDEX)]
    return [count * INDEX, count * (item + INDEX)]


@CUDA.scratch_of("sort")  # native/cuda/Sort.cpp
def _sort(call: OpCall) -> Scratch:
    source = call.self
    if source.numel() <= 1:
        return scratch()
    length = source.size(call.dim)
    copies = []
    if length > _SHORT_SORT and not (is_dense(source) and source.stride(call.dim) == 1):
        copies = [nbytes(source)]
        if source.stride(call.dim) != 1:  # then the results are made in another layout too
            copies += [nbytes(source), source.numel() * INDEX]
    return scratch(*copies, *_sort_space(source.numel() // length, length, source.element_size()))


@CUDA.scratch_of("topk")
def _topk(call: OpCall) -> Scratch:
    values, indices = call.result
    if not call.sorted or call.k <= _SHORT_SORT:
        return scratch(copied(call.self))
    space = _sort_space(values.numel() // call.k, call.k, values.element_size())
    return scratch(*max([copied(call.self)], [nbytes(values), nbytes(indices), *space], key=sum))


CUDA.scratch_of("amax", "amin", "any", "all")(_reduction())
CUDA.scratch_of("max", "min", "argmax", "argmin")(_reduction(16))  # a value and its index
CUDA.scratch_of("var", "std", "var_mean", "std_mean")(_reduction(16))  # Welford's four numbers
