"""Matrix products (native/cuda/Blas.cpp, native/GroupedMMUtils.h)."""

from __future__ import annotations

import torch

from fxmem._torch.cuda import is_dense
from fxmem.devices.registry import CUDA, OpCall, ScratchRule, scratch
from fxmem.devices.sizes import empty, nbytes, round_up
from fxmem.graph import Scratch

_CUBLAS = ("cublas",)


def _blas_copy(matrix: torch.Tensor) -> int:
    """cuBLAS needs contiguous rows or columns that do not overlap, which an expanded gradient lacks."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    usable = (across == 1 and down >= max(1, columns)) or (down == 1 and across >= max(1, rows))
    return (
        0 if usable or matrix.is_contiguous() or (matrix.dim() == 2 and is_dense(matrix)) else nbytes(matrix)
    )


def _product(*names: str) -> ScratchRule:
    def rule(call: OpCall) -> Scratch:
        return scratch(*(_blas_copy(getattr(call, name)) for name in names), workspaces=_CUBLAS)

    return rule


@CUDA.scratch_of("addmm", "addmm_", "_addmm_activation")
def _addmm(call: OpCall) -> Scratch:
    """A linear layer's bias is fused by cuBLASLt."""
    fused = call.self.dim() == 1 and call.beta == 1 and min(call.mat2.shape) > 1
    libraries = (*_CUBLAS, "cublaslt") if fused else _CUBLAS
    return scratch(_blas_copy(call.mat1), _blas_copy(call.mat2), workspaces=libraries)


@CUDA.outputs_of("_grouped_mm")
def _grouped_outputs(call: OpCall) -> torch.Tensor:
    """Rows are padded to 16 bytes. The meta kernel takes bf16 only; CUDA's takes any float."""
    left, right = call.self, call.mat2
    if left.dtype != right.dtype:
        raise RuntimeError(f"_grouped_mm needs operands of one dtype, not {left.dtype} and {right.dtype}")
    if (left.dim() == 3 or right.dim() == 3) and left.size(-1) != right.size(-2):
        raise RuntimeError(f"_grouped_mm cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    groups = () if left.dim() != right.dim() else (left.size(0) if left.dim() == 3 else call.offs.size(0),)
    dtype, columns = call.out_dtype or left.dtype, right.size(-1)
    return empty((*groups, left.size(-2), round_up(columns, 16 // dtype.itemsize)), dtype)[..., :columns]


@CUDA.scratch_of("_fft_r2c", "_fft_c2r", "_fft_c2c")
def _fft(call: OpCall) -> Scratch:
    """A copy of the signal with its transformed dimensions last, and a work area that is about as large."""
    signal = max(nbytes(call.self), nbytes(call.result))
    return scratch(
        nbytes(call.self), signal, unknown=7 * signal, reason="cuFFT picks its work area when it runs"
    )


CUDA.scratch_of("mm", "bmm")(_product("self", "mat2"))
CUDA.scratch_of("baddbmm", "baddbmm_", "addbmm", "addbmm_")(_product("batch1", "batch2"))
CUDA.scratch_of("addmv", "addmv_")(_product("mat"))
CUDA.scratch_of("mv")(_product("self"))
CUDA.scratch_of("dot", "vdot", "_grouped_mm", "_scaled_mm", "_int_mm")(_product())
