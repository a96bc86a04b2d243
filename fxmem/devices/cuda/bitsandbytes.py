"""bitsandbytes' operations. Source: bitsandbytes 0.51, backends/cuda/ops.py and backends/default/ops.py."""

from __future__ import annotations

from typing import Any

import torch

from fxmem.devices.registry import CPU, CUDA, OpCall, scratch
from fxmem.devices.sizes import FLOAT, converted, copied, empty, nbytes
from fxmem.graph import Scratch


def _named(*names: str) -> list[str]:
    return [f"bitsandbytes::{name}" for name in names]


@CPU.scratch_of(*_named("dequantize_4bit", "dequantize_blockwise"))
@CUDA.scratch_of(*_named("dequantize_4bit", "dequantize_blockwise", "quantize_4bit", "quantize_blockwise"))
@CUDA.scratch_of(*_named("gemv_4bit", "gemm_4bit"))  # only the fused kernel: capture takes the other apart
def _one_launch(call: OpCall) -> int:
    return copied(call.A)


@CPU.scratch_of(*_named("int8_vectorwise_dequant"))
@CUDA.scratch_of(*_named("int8_vectorwise_dequant"))
def _two_products(call: OpCall) -> int:
    return nbytes(call.result)


# How many columns hold outliers depends on the values. They are few, and count as none.
@CPU.outputs_of(*_named("int8_vectorwise_quant"))
@CUDA.outputs_of(*_named("int8_vectorwise_quant"))
def _quantized_rows(call: OpCall) -> Any:
    outliers = empty([0], torch.int64) if call.threshold else None
    return empty(call.A.shape, torch.int8), empty([call.A.shape[:-1].numel()], torch.float32), outliers


@CUDA.scratch_of(*_named("int8_vectorwise_quant"))
def _finding_outliers(call: OpCall) -> Scratch:
    search = (nbytes(call.A), nbytes(call.A, torch.bool)) if call.threshold else ()
    return scratch(copied(call.A), *search)


@CPU.outputs_of(*_named("int8_mixed_scaled_mm"))
@CUDA.outputs_of(*_named("int8_mixed_scaled_mm"))
def _product_and_outliers(call: OpCall) -> Any:
    return empty([*call.CA.shape[:-1], call.CB.shape[0]], call.A.dtype), empty([0], call.A.dtype)


@CUDA.scratch_of(*_named("int8_scaled_mm", "int8_mixed_scaled_mm"))
def _int8_matmul(call: OpCall) -> Scratch:
    """The product in int32, then in float16. Adding the outliers' part comes later and takes less."""
    output = call.result[0] if isinstance(call.result, tuple) else call.result
    return scratch(output.numel() * FLOAT, converted(output, torch.float16))


CUDA.scratch_of(*_named("optimizer_update_8bit_blockwise", "optimizer_update_32bit"))(lambda call: 0)
