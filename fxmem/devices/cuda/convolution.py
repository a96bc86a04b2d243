"""Convolutions (native/Convolution.cpp), and the workspace that cuDNN picks for them.

cuDNN has no formula. The estimate is what its usual engines need; benchmarks/cudnn_workspace.py holds it,
and the bound, against the answers of cuDNN's own heuristics.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from fxmem._torch.cuda import suggest_memory_format
from fxmem.devices.catalogue import Card
from fxmem.devices.cuda.reductions import staging
from fxmem.devices.registry import CUDA, OpCall, scratch
from fxmem.devices.sizes import FLOAT, ceil_div, copied, empty, like, nbytes, round_up
from fxmem.graph import Scratch

_REASON = "cuDNN picks each convolution's workspace when it runs"

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "input gradient", "weight gradient"


@dataclass(frozen=True, slots=True)
class Convolution:
    """An ordinary convolution. A transposed one is the input gradient of one of these."""

    input: torch.Tensor
    weight: torch.Tensor
    output: torch.Tensor
    strided: bool
    channels_last: bool


def cudnn_workspace(card: Card, conv: Convolution, product: str) -> tuple[int, int]:
    """Return the estimate and the bound, in bytes, for one of a convolution's three products."""
    dtype, major = conv.input.dtype, card.capability[0]
    tf32 = dtype == torch.float32 and major >= 8 and _allows_tf32()
    tensor_cores = tf32 or (dtype == torch.float16 and major >= 7) or (dtype == torch.bfloat16 and major >= 8)
    operands = {FORWARD: conv.output, INPUT_GRADIENT: conv.input, WEIGHT_GRADIENT: conv.weight}
    padded = {name: _padded(tensor) for name, tensor in operands.items()}
    copies = sum(padded.values())
    depthwise = conv.weight.size(1) == 1 and conv.input.size(1) > 1
    winograd = conv.weight.shape[2:] == (3, 3) and not conv.strided and not depthwise
    # The engine 1X1_AS_GEMM makes a weight gradient for each sample, in one batched product, and sums them.
    pointwise = (
        conv.weight.shape[1:].numel() == conv.input.size(1) == conv.weight.size(1) and not conv.strided
    )
    by_sample = pointwise and product == WEIGHT_GRADIENT and not conv.channels_last
    per_sample = conv.input.size(0) * nbytes(conv.weight) if by_sample else 0

    if depthwise:
        estimate = 0
    elif not tensor_cores and winograd and product != WEIGHT_GRADIENT:
        # Winograd's F(2x2, 3x3) holds the filters twice, once with 16 values for 9. It takes channels first.
        estimate = nbytes(conv.weight) * (9 + 16) // 9 + (copies if conv.channels_last else 0)
    elif not tensor_cores:
        estimate = per_sample
    elif tf32 and major == 8 and (product == FORWARD or (product == INPUT_GRADIENT and conv.channels_last)):
        estimate = copies - padded[product]  # the operands, rounded to TF32
    elif not conv.channels_last or (tf32 and major == 8):
        estimate = copies  # tensor cores take channels last: both operands and the result are transposed
    else:
        estimate = sum(padded[name] for name, tensor in operands.items() if padded[name] != nbytes(tensor))

    # At worst an engine copies all three, then sums the result in fp32 tiles, several to a multiprocessor.
    sums = padded[product] // dtype.itemsize * FLOAT + card.multiprocessors * 4 * 256 * 128 * FLOAT
    bound = max(max(estimate, copies) + max(copies, sums), per_sample)
    if winograd:  # F(4x4, 3x3), unfused, holds 36 values for each filter and each 4 x 4 tile
        tiles = conv.output.size(0) * math.prod(ceil_div(size, 4) for size in conv.output.shape[2:])
        transformed = tiles * (conv.input.size(1) + conv.output.size(1)) + conv.weight.shape[:2].numel()
        bound = max(bound, 36 * transformed * dtype.itemsize)
    return estimate, bound


def _allows_tf32() -> bool:
    settings: Any = torch.backends.cudnn
    return settings.conv.fp32_precision == "tf32"


def _padded(tensor: torch.Tensor) -> int:
    """Return the bytes of a copy whose channels fill whole 16-byte vectors."""
    channels = round_up(tensor.size(1), max(1, 16 // tensor.element_size()))
    return tensor.size(0) * channels * math.prod(tensor.shape[2:]) * tensor.element_size()


def _layout(call: OpCall) -> torch.memory_format:
    if torch.backends.cudnn.enabled and call.input.dtype != torch.float64 and call.weight.dim() in (4, 5):
        for tensor in (call.input, call.weight):
            if (layout := suggest_memory_format(tensor)) != torch.contiguous_format:
                return layout
    return torch.contiguous_format


def _workspace(card: Card, call: OpCall, output: torch.Tensor, products: list[str]) -> tuple[int, int]:
    """Return the largest estimate and bound of `products`, which run one after the other."""
    channels_last = _layout(call) != torch.contiguous_format
    depthwise = not call.transposed and 1 < call.groups == call.input.size(1)
    narrow, wide = (call.input, output) if call.transposed else (output, call.input)
    if not products or not output.numel():
        return 0, 0
    if (
        depthwise
        and not channels_last
        and (call.input.dtype != torch.float16 or not torch.backends.cudnn.enabled)
    ):
        return 0, 0  # torch's own kernel
    if not torch.backends.cudnn.enabled:
        columns = math.prod(call.weight.shape[1:]) * math.prod(narrow.shape[2:]) * output.element_size()
        return columns, columns  # one sample at a time is unfolded for a matrix product
    if call.transposed:
        swap = {FORWARD: INPUT_GRADIENT, INPUT_GRADIENT: FORWARD}
        products = [swap.get(product, product) for product in products]
    conv = Convolution(wide, call.weight, narrow, any(step > 1 for step in call.stride), channels_last)
    estimates, bounds = zip(*(cudnn_workspace(card, conv, product) for product in products), strict=True)
    return max(estimates), max(bounds)


@CUDA.outputs_of("convolution")
def _forward_outputs(call: OpCall) -> torch.Tensor:
    for other, what in ((call.weight, "weight"), (call.bias, "bias")):
        if other is not None and other.dtype != call.input.dtype:
            raise RuntimeError(
                f"Input type ({call.input.dtype}) and {what} type ({other.dtype}) should be the same"
            )
    return like(call.meta(), _layout(call))


@CUDA.scratch_of("convolution")
def _forward(call: OpCall) -> Scratch:
    estimate, bound = _workspace(call.card, call, call.result, [FORWARD])
    copies = (copied(tensor, layout=_layout(call)) for tensor in (call.input, call.weight))
    return scratch(*copies, estimate, unknown=bound - estimate, reason=_REASON)


@CUDA.outputs_of("convolution_backward")
def _backward_outputs(call: OpCall) -> Any:
    wants_input, wants_weight, wants_bias = call.output_mask
    return (
        like(call.input, _layout(call)) if wants_input else None,
        like(call.weight, _layout(call)) if wants_weight else None,
        empty((call.grad_output.size(1),), call.grad_output.dtype) if wants_bias else None,
    )


@CUDA.scratch_of("convolution_backward")
def _backward(call: OpCall) -> Scratch:
    grad = call.grad_output
    wanted = [
        name for name, on in zip((INPUT_GRADIENT, WEIGHT_GRADIENT), call.output_mask, strict=False) if on
    ]
    estimate, bound = _workspace(call.card, call, grad, wanted)
    blocks = [*(copied(tensor, layout=_layout(call)) for tensor in (call.input, call.weight, grad)), estimate]
    if call.output_mask[2]:
        blocks = max(blocks, staging(call.card, grad, [0, *range(2, grad.dim())]), key=sum)
    return scratch(*blocks, unknown=bound - estimate, reason=_REASON)
