"""Normalization, softmax, dropout, pooling and losses."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import torch

from fxmem._torch.cuda import suggest_memory_format
from fxmem.devices.registry import CUDA, OpCall, ScratchRule, scratch
from fxmem.devices.sizes import accumulator, ceil_div, copied, empty, like, nbytes
from fxmem.graph import Scratch


def _per_channel(call: OpCall, dtype: torch.dtype) -> torch.Tensor:
    for name in ("weight", "running_mean"):
        given = getattr(call, name)
        if given is not None and given.numel() != call.input.size(1):
            raise RuntimeError(f"{name} should contain {call.input.size(1)} elements not {given.numel()}")
    return empty((call.input.size(1),), dtype)


@CUDA.outputs_of("cudnn_batch_norm")  # native/cudnn/BatchNorm.cpp
def _cudnn_batch_norm_outputs(call: OpCall) -> Any:
    mean = _per_channel(call, call.weight.dtype)
    mean = mean if call.training else empty((0,), mean.dtype)
    return like(call.input, suggest_memory_format(call.input)), mean, like(mean), empty((0,), torch.uint8)


@CUDA.outputs_of("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward_outputs(call: OpCall) -> Any:
    return like(call.input, suggest_memory_format(call.input)), like(call.weight), like(call.weight)


@CUDA.outputs_of("native_batch_norm")
def _batch_norm_outputs(call: OpCall) -> Any:
    mean = _per_channel(call, accumulator(call.input.dtype))
    return torch.empty_like(call.input), mean, like(mean)


@CUDA.outputs_of("native_batch_norm_backward")
def _batch_norm_backward_outputs(call: OpCall) -> Any:
    dtype = accumulator(call.input.dtype) if call.weight is None else call.weight.dtype
    made = (
        like(call.input, suggest_memory_format(call.input)),
        _per_channel(call, dtype),
        _per_channel(call, dtype),
    )
    return tuple(tensor if wanted else None for tensor, wanted in zip(made, call.output_mask, strict=True))


@CUDA.scratch_of("native_batch_norm_backward")
def _batch_norm_backward(call: OpCall) -> Scratch:
    """Each tensor is reshaped to (batch, channels, the rest), a copy unless the rest can be merged."""

    def reshaped(tensor: torch.Tensor) -> int:
        rest = [
            (size, step) for size, step in zip(tensor.shape[2:], tensor.stride()[2:], strict=True) if size > 1
        ]
        merges = all(outer == size * step for (_, outer), (size, step) in pairwise(rest))
        return 0 if merges else nbytes(tensor)

    return scratch(reshaped(call.input), reshaped(call.grad_out))


def _row_statistic(call: OpCall) -> torch.Tensor:
    shape, rank = call.input.shape, len(call.normalized_shape)
    if list(shape[len(shape) - rank :]) != list(call.normalized_shape):
        raise RuntimeError(f"Given normalized_shape={call.normalized_shape}, got input of size {list(shape)}")
    if call.weight is not None and call.weight.dtype != call.input.dtype:
        raise RuntimeError(f"expected scalar type {call.input.dtype} but found {call.weight.dtype}")
    return empty((*shape[:-rank], *[1] * rank), accumulator(call.input.dtype))


@CUDA.outputs_of("native_layer_norm_backward", "_fused_rms_norm_backward")
def _row_norm_backward_outputs(call: OpCall) -> Any:
    sources = (call.input, call.weight, getattr(call, "bias", None))
    return tuple(
        like(source) if wanted and source is not None else None
        for source, wanted in zip(sources, call.output_mask, strict=False)
    )


@CUDA.scratch_of("native_layer_norm_backward", "_fused_rms_norm_backward")
def _row_norm_backward(call: OpCall) -> Scratch:
    """Very many short rows: two passes sum the weight's gradient (native/cuda/layer_norm_kernel.cu)."""
    width = max(1, math.prod(call.normalized_shape))
    rows, partial = call.input.numel() // width, 0
    if rows > 64 * 1024 and width // 32 < call.card.multiprocessors // 2:
        partial = (
            min(32 * 1024 // ceil_div(width, 32), ceil_div(rows, 32)) * width * call.input.element_size()
        )
    return scratch(copied(call.input), copied(call.grad_out), *[partial] * sum(call.output_mask[1:]))


@CUDA.outputs_of("native_group_norm", "native_group_norm_backward")
def _group_norm_outputs(call: OpCall) -> Any:
    """Since torch 2.14 channels last reaches the kernel, and is kept."""
    first, *rest = call.meta()
    return None if first is None else like(first, suggest_memory_format(call.input)), *rest


def _group_norm(per_channel: int, *operands: str) -> ScratchRule:
    """Dense operands, and factors or sums for each sample and channel."""

    def rule(call: OpCall) -> Scratch:
        copies = _in_layout_of("input", *operands)(call).blocks
        return scratch(*copies, *[call.N * call.C * accumulator(call.input.dtype).itemsize] * per_channel)

    return rule


@CUDA.outputs_of("_softmax", "_log_softmax")
def _softmax_outputs(call: OpCall) -> torch.Tensor:
    return empty(call.self.shape, torch.float32 if call.half_to_float else call.self.dtype)


@CUDA.scratch_of("_softmax_backward_data")  # native/cuda/SoftMax.cu
def _softmax_backward(call: OpCall) -> Scratch:
    """`grad * output` is a tensor of its own, laid out like `grad`, and the kernel wants it contiguous."""
    grad = call.grad_output
    permuted = 0 not in grad.stride() and not torch.empty_like(grad).is_contiguous()
    return scratch(nbytes(grad), nbytes(grad) * permuted, copied(call.output))


def _contiguous(*names: str) -> ScratchRule:
    """Return the rule of a kernel whose only scratch space is contiguous copies of these arguments."""
    return lambda call: scratch(*(copied(getattr(call, name)) for name in names))


def _in_layout_of(leader: str, *names: str) -> ScratchRule:
    def rule(call: OpCall) -> Scratch:
        layout = suggest_memory_format(getattr(call, leader))
        return scratch(*(copied(getattr(call, name), layout=layout) for name in names))

    return rule


@CUDA.outputs_of("mse_loss", "smooth_l1_loss", "binary_cross_entropy")
def _loss_outputs(call: OpCall) -> torch.Tensor:
    """A reduced loss is a scalar on a storage that was sized for every element's loss."""
    result = call.meta()
    if not call.reduction or not call.self.numel():
        return result
    return empty(torch.broadcast_shapes(call.self.shape, call.target.shape), result.dtype).as_strided((), ())


@CUDA.scratch_of("mse_loss", "smooth_l1_loss", "huber_loss")
def _unreduced(call: OpCall) -> Scratch:
    return scratch(nbytes(call.self) if call.reduction else 0)


@CUDA.outputs_of("_ctc_loss")
def _ctc_outputs(call: OpCall) -> Any:
    steps, batch, _ = call.log_probs.shape
    known = not isinstance(call.target_lengths, torch.Tensor)
    longest = max(call.target_lengths, default=0) if known else call.targets.size(-1)
    return empty((batch,), call.log_probs.dtype), empty((batch, steps, 2 * longest + 1), call.log_probs.dtype)


CUDA.outputs_of("native_layer_norm")(
    lambda call: (like(call.input), _row_statistic(call), _row_statistic(call))
)
CUDA.outputs_of("_fused_rms_norm")(lambda call: (like(call.input), _row_statistic(call)))
CUDA.outputs_of("native_dropout")(
    lambda call: (
        torch.empty_like(call.input),
        torch.empty_like(call.input, dtype=torch.bool),
    )
)
CUDA.outputs_of("_softmax_backward_data", "_log_softmax_backward_data")(
    lambda call: empty(call.grad_output.shape, call.input_dtype)
)
CUDA.outputs_of("_ctc_loss_backward")(lambda call: like(call.log_probs))
CUDA.scratch_of("native_layer_norm", "_fused_rms_norm")(_contiguous("input"))
CUDA.scratch_of("native_group_norm")(_group_norm(2, "input"))
CUDA.scratch_of("native_group_norm_backward")(_group_norm(3, "input", "grad_out"))
CUDA.scratch_of("_softmax", "_log_softmax", "nll_loss_forward", "nll_loss2d_forward")(_contiguous("self"))
CUDA.scratch_of("_log_softmax_backward_data")(_contiguous("grad_output", "output"))
CUDA.scratch_of("max_pool2d_with_indices", "avg_pool2d")(_in_layout_of("self", "self"))
CUDA.scratch_of("max_pool2d_with_indices_backward", "avg_pool2d_backward", "_adaptive_avg_pool2d_backward")(
    _in_layout_of("self", "self", "grad_output")
)
CUDA.scratch_of("upsample_nearest2d_backward", "upsample_bilinear2d_backward")(
    _in_layout_of("grad_output", "grad_output")
)
CUDA.scratch_of("_ctc_loss_backward")(lambda call: scratch(nbytes(call.log_alpha)))
