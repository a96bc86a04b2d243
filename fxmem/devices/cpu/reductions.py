"""Reductions, scans and sorts (ReduceOps.cpp, TensorIteratorReduce.cpp, Sorting.cpp)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import HALVES, converted, copied, nbytes


def _dims(call: OpCall) -> Sequence[int]:
    dim = call.arguments.get("dim")
    return [dim] if isinstance(dim, int) else dim or range(call.first.dim())


def widened_for_sum(tensor: Tensor, dims: Sequence[int]) -> int:
    """A 16-bit sum takes an fp32 copy unless its dimensions merge into one (`should_use_acc_buffer`)."""
    if tensor.dtype not in HALVES or tensor.dim() < 2:
        return 0
    runs = sorted((tensor.stride(dim), tensor.size(dim)) for dim in dims if tensor.size(dim) > 1)
    merges = all(stride * size == following for (stride, size), (following, _) in pairwise(runs))
    return 0 if merges else nbytes(tensor, torch.float32)


@CPU.scratch_of("sum", "nansum")
def _sum(call: OpCall) -> int:
    cast = converted(call.first, call.result.dtype)
    wide = widened_for_sum(call.first, _dims(call)) if call.result.dtype in HALVES else 0
    return cast + wide + (nbytes(call.result, torch.float32) if wide else 0)


@CPU.scratch_of("mean")
def _mean(call: OpCall) -> int:
    dtype = torch.float32 if call.result.dtype in HALVES else call.result.dtype
    return converted(call.first, dtype) + converted(call.result, dtype)


@CPU.scratch_of("prod", "cumsum", "cumprod", "linalg_vector_norm")
def _in_result_dtype(call: OpCall) -> int:
    return 0 if call.first.is_complex() else converted(call.first, call.result.dtype)


@CPU.scratch_of("any", "all")
def _as_booleans(call: OpCall) -> int:
    return converted(call.first, call.result.dtype)


@CPU.scratch_of("max", "min")
def _extreme(call: OpCall) -> int:
    return 0 if "dim" in call.arguments or "other" in call.arguments else copied(call.first)


@CPU.scratch_of("median", "nanmedian")
def _median(call: OpCall) -> int:
    dim = call.arguments.get("dim")
    return nbytes(call.first) if dim is None or call.first.stride(dim) > 1 else 0


@CPU.scratch_of("kthvalue")
def _selection(call: OpCall) -> int:
    return nbytes(call.first) + nbytes(call.first, torch.int64)


@CPU.scratch_of("histc")
def _histogram(call: OpCall) -> int:
    return copied(call.first) * 2


@CPU.scratch_of("sort")
def _sort(call: OpCall) -> int:
    # The indices start as a copy of one broadcast range.
    return 8 * call.first.size(call.dim) if call.first.dim() else 0
