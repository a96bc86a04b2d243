"""Matrix products (native/cuda/Blas.cpp, native/GroupedMMUtils.h)."""

from __future__ import annotations

from typing import Any

import torch

from fxmem._torch.cuda import is_dense
from fxmem.devices.catalogue import Card
from fxmem.devices.cuda.rules import Call, OutputRule, ScratchRule, empty, round_up, scratch, size_of
from fxmem.graph import Scratch

_CUBLAS = ("cublas",)


def _blas_copy(matrix: torch.Tensor) -> int:
    """cuBLAS needs contiguous rows or columns that do not overlap, which an expanded gradient lacks."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    usable = (across == 1 and down >= max(1, columns)) or (down == 1 and across >= max(1, rows))
    return (
        0 if usable or matrix.is_contiguous() or (matrix.dim() == 2 and is_dense(matrix)) else size_of(matrix)
    )


def _product(*names: str) -> ScratchRule:
    def rule(card: Card, call: Call, output: Any) -> Scratch:
        return scratch(*(_blas_copy(getattr(call, name)) for name in names), workspaces=_CUBLAS)

    return rule


def _addmm(card: Card, call: Call, output: torch.Tensor) -> Scratch:
    """A linear layer's bias is fused by cuBLASLt."""
    fused = call.self.dim() == 1 and call.beta == 1 and min(call.mat2.shape) > 1
    libraries = (*_CUBLAS, "cublaslt") if fused else _CUBLAS
    return scratch(_blas_copy(call.mat1), _blas_copy(call.mat2), workspaces=libraries)


def _grouped_outputs(call: Call) -> torch.Tensor:
    """Rows are padded to 16 bytes. The meta kernel takes bf16 only; CUDA's takes any float."""
    left, right = call.self, call.mat2
    if left.dtype != right.dtype:
        raise RuntimeError(f"_grouped_mm needs operands of one dtype, not {left.dtype} and {right.dtype}")
    if (left.dim() == 3 or right.dim() == 3) and left.size(-1) != right.size(-2):
        raise RuntimeError(f"_grouped_mm cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    groups = () if left.dim() != right.dim() else (left.size(0) if left.dim() == 3 else call.offs.size(0),)
    dtype, columns = call.out_dtype or left.dtype, right.size(-1)
    return empty((*groups, left.size(-2), round_up(columns, 16 // dtype.itemsize)), dtype)[..., :columns]


def _fft(card: Card, call: Call, output: torch.Tensor) -> Scratch:
    """A copy of the signal with its transformed dimensions last, and a work area that is about as large."""
    signal = max(size_of(call.self), size_of(output))
    return scratch(
        size_of(call.self), signal, unknown=7 * signal, reason="cuFFT picks its work area when it runs"
    )


OUTPUTS: dict[str, OutputRule] = {"_grouped_mm": _grouped_outputs}

SCRATCH: dict[str, ScratchRule] = {
    **dict.fromkeys(("mm", "bmm"), _product("self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), _addmm),
    **dict.fromkeys(("baddbmm", "baddbmm_", "addbmm", "addbmm_"), _product("batch1", "batch2")),
    **dict.fromkeys(("addmv", "addmv_"), _product("mat")),
    "mv": _product("self"),
    **dict.fromkeys(("dot", "vdot", "_grouped_mm", "_scaled_mm", "_int_mm"), _product()),
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), _fft),
}
