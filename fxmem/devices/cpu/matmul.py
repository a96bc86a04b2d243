"""Matrix products (LinearAlgebra.cpp, GroupedMMUtils.h). BLAS keeps its own buffers out of the allocator."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from fxmem.devices.cpu.machine import Machine
from fxmem.devices.cpu.onednn.scratchpads import PAGE
from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import HALVES, ceil_div, copied, round_up
from fxmem.graph import Scratch

_SMALL_BATCHED = 400  # multiplications in one product below which `bmm` loops over any strides
_ROWS, _DEPTH, _COLUMNS = 256, 1024, 64  # the largest block of a 16-bit product with AVX-512
_COLUMN_BLOCKS = 16  # the most that share one packed block of the left operand
_ANY_SHAPE = (_ROWS, _DEPTH, _COLUMNS * _COLUMN_BLOCKS)
_SPLIT_DEPTH = 2048  # from here on, threads may share a depth that is a power of two


def _matrix_copy(matrix: Tensor) -> int:
    """Bytes of one matrix, if BLAS cannot read it with a leading dimension."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    readable = (across == 1 and down >= max(1, columns)) or (down == 1 and across >= max(1, rows))
    return 0 if readable else rows * columns * matrix.itemsize


def _panels(machine: Machine, rows: int, depth: int, columns: int) -> int:
    """The most that the threads hold in packed operands and fp32 sums (brgemm_matmul_utils.cpp)."""
    depth = round_up(min(depth, _DEPTH), 32)

    def held(height: int, width: int) -> int:
        height, width = min(height, _ROWS), min(round_up(width, _COLUMNS), _COLUMNS * _COLUMN_BLOCKS)
        return 2 * height * (depth + 32) + 2 * depth * _COLUMNS + 4 * height * width + PAGE

    # ATen may hand over the transposed product.
    return machine.threads * max(held(rows, columns), held(columns, rows), machine.amx * machine.l2_bytes)


def _whole_sums(machine: Machine, left: Tensor, right: Tensor) -> int:
    """A deep, narrow product, as for a weight's gradient, may give every thread a whole result in fp32."""
    (rows, depth), columns = left.shape[-2:], right.size(-1)
    deep = left.stride(-1) != 1 and depth >= _SPLIT_DEPTH and depth.bit_count() == 1
    narrow = machine.threads > ceil_div(columns, _COLUMNS)
    return deep * narrow * machine.threads * 4 * rows * columns


def _in_onednn(machine: Machine, dtype: torch.dtype) -> bool:
    return dtype in HALVES and dtype in machine.onednn


def with_products(
    call: OpCall, dtype: torch.dtype, extra: int, shape: tuple[int, int, int] = _ANY_SHAPE, sums: int = 0
) -> int | Scratch:
    """Add the bound for oneDNN's buffers, where it takes 16-bit products.

    `shape` is the rows, depth and columns of the largest product, and `sums` a bound for whole fp32 results.
    """
    if not _in_onednn(call.machine, dtype):
        return extra
    unknown = _panels(call.machine, *shape) + sums
    return Scratch((extra,), unknown, f"oneDNN's cost model sizes the buffers of {dtype} matrix products")


def with_emulated_sums(call: OpCall, dtype: torch.dtype, extra: int, elements: int) -> int | Scratch:
    """For an operation made of products, none with more than `elements` in its result."""
    return with_products(call, dtype, extra, sums=call.machine.emulates_bf16 * 4 * elements)


def _multiplied(call: OpCall, left: Tensor, right: Tensor, copies: int) -> int | Scratch:
    machine, batch = call.machine, prod(left.shape[:-2])
    (rows, depth), columns = left.shape[-2:], right.size(-1)
    sums = _whole_sums(machine, left, right) if batch == 1 else 0
    if machine.emulates_bf16 and _in_onednn(machine, left.dtype):
        # Each thread sums one matrix of the batch in fp32, or one call sums them all (gemm_bf16_matmul.cpp).
        at_once = min(batch, machine.threads)
        copies += at_once * 4 * rows * columns
        sums = (batch - at_once) * 4 * rows * columns
    # oneDNN may take a batch as more rows.
    return with_products(call, left.dtype, copies, (batch * rows, depth, columns), sums)


@CPU.scratch_of("mm", "addmm", "addmm_", "_addmm_activation", "addbmm")
def _product(call: OpCall) -> int | Scratch:
    left, right = [value for value in call.args if isinstance(value, Tensor)][-2:]
    return _multiplied(call, left, right, _matrix_copy(left) + _matrix_copy(right))


@CPU.scratch_of("bmm", "baddbmm", "baddbmm_")
def _batched_product(call: OpCall) -> int | Scratch:
    left, right = [value for value in call.args if isinstance(value, Tensor)][-2:]
    if _in_onednn(call.machine, left.dtype):
        copies = sum(copied(t) for t in (left, right) if not t.transpose(1, 2).is_contiguous())
        return _multiplied(call, left, right, copies)
    if left.size(1) * left.size(2) * right.size(2) < _SMALL_BATCHED:
        return 0
    return _matrix_copy(left) + _matrix_copy(right)


@CPU.scratch_of("mv", "addmv", "addmv_")
def _matrix_vector(call: OpCall) -> int | Scratch:
    matrix = call.arguments.get("mat", call.first)
    copy = 0 if matrix.is_contiguous() else _matrix_copy(matrix)
    rows, depth = matrix.shape
    return with_products(call, matrix.dtype, copy, (rows, depth, 1), call.machine.threads * 4 * rows)


@CPU.scratch_of("_grouped_mm")
def _grouped_product(call: OpCall) -> int | Scratch:
    return with_emulated_sums(call, call.first.dtype, 0, call.result.numel())


@CPU.outputs_of("_grouped_mm")
def _grouped(call: OpCall) -> Tensor:
    """The meta kernel takes only what CUDA's does. The CPU multiplies the groups in turn, in any dtype."""
    left, right, offsets = call.first, call.mat2, call.offs
    ranks = (left.dim(), right.dim())
    if not set(ranks) <= {2, 3} or (offsets is None) != (ranks == (3, 3)):
        raise RuntimeError("A grouped product takes 2-D or 3-D operands, and offsets unless both are 3-D")
    if left.dtype != right.dtype or (ranks != (2, 2) and left.size(-1) != right.size(-2)):
        raise RuntimeError("The operands of a grouped product differ in dtype or in the contracted dimension")
    groups = {(2, 2): lambda: [offsets.size(0)], (3, 3): lambda: [left.size(0)]}.get(ranks, list)()
    rows, columns = left.size(-2), right.size(-1)
    dtype = call.out_dtype or left.dtype
    row = round_up(columns, 16 // dtype.itemsize)
    strides = [rows * row] * len(groups) + [row, 1]
    return torch.empty_strided([*groups, rows, columns], strides, dtype=dtype, device="meta")
