"""Batch, layer and group normalisation (Normalization.cpp, layer_norm.cpp, group_norm.cpp, and cpu/)."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from fxmem.devices.cpu.reductions import widened_for_sum
from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import HALVES, accumulator, channels_last, copied, empty, nbytes, suggested_layout


def _statistics_dtype(call: OpCall) -> torch.dtype:
    """The parameters' dtype, which may be fp32 for a 16-bit input; with none, the input's."""
    given = (call.arguments.get(name) for name in ("weight", "bias", "running_mean", "running_var"))
    return next((tensor.dtype for tensor in given if tensor is not None), call.input.dtype)


def _dense_layout(tensor: Tensor) -> torch.memory_format | None:
    layouts = [torch.contiguous_format] + [channels_last(tensor.dim())] * (tensor.dim() in (4, 5))
    return next((layout for layout in layouts if tensor.is_contiguous(memory_format=layout)), None)


def _gradients(call: OpCall, layout: torch.memory_format, shape: list[int]) -> tuple[Tensor | None, ...]:
    for_input, *for_parameters = call.output_mask
    return (
        empty(call.input.shape, call.input.dtype, layout) if for_input else None,
        *(empty(shape, _statistics_dtype(call)) if wanted else None for wanted in for_parameters),
    )


@CPU.outputs_of("native_batch_norm")
def _batch_outputs(call: OpCall) -> tuple[Tensor, ...]:
    x = call.input
    shape = (x.size(1) if call.training else 0,)
    result = empty(x.shape, x.dtype, _dense_layout(x) or suggested_layout(x))
    return result, empty(shape, _statistics_dtype(call)), empty(shape, _statistics_dtype(call))


def _per_thread_channels(call: OpCall) -> int:
    """With channels innermost, each thread sums into its own row."""
    x = call.input
    innermost = not x.is_contiguous() or prod(x.shape[2:]) == 1
    return call.machine.threads * x.size(1) * accumulator(x.dtype).itemsize * innermost


@CPU.scratch_of("native_batch_norm")
def _batch(call: OpCall) -> int:
    x = call.input
    if _dense_layout(x) is None:
        return nbytes(x, torch.float32) if call.training and x.dtype in HALVES else 0
    rows = 2 * x.size(1) * accumulator(x.dtype).itemsize
    return max(rows, call.training * _per_thread_channels(call))


def _batch_backward_is_fast(call: OpCall) -> bool:
    dense = _dense_layout(call.input) is not None and _dense_layout(call.grad_out) is not None
    return dense and suggested_layout(call.input) == suggested_layout(call.grad_out)


@CPU.outputs_of("native_batch_norm_backward")
def _batch_backward_outputs(call: OpCall) -> tuple[Tensor | None, ...]:
    layout = _dense_layout(call.input) if _batch_backward_is_fast(call) else None
    return _gradients(call, layout or suggested_layout(call.input), [call.input.size(1)])


@CPU.scratch_of("native_batch_norm_backward")
def _batch_backward(call: OpCall) -> int:
    if not _batch_backward_is_fast(call):
        return widened_for_sum(call.grad_out, [0, *range(2, call.input.dim())])
    # The input's gradient is allocated twice, and the second comes before the first is let go.
    return max(nbytes(call.result[0]), 2 * _per_thread_channels(call))


@CPU.outputs_of("native_layer_norm")
def _layer_outputs(call: OpCall) -> tuple[Tensor, ...]:
    x, normalized = call.input, tuple(call.normalized_shape)
    rows = x.dim() - len(normalized)
    if rows < 0 or tuple(x.shape[rows:]) != normalized:
        raise RuntimeError(f"Given normalized_shape={list(normalized)}, got an input of size {list(x.shape)}")
    shape = (*x.shape[:rows], *[1] * len(normalized))
    return (
        empty(x.shape, x.dtype),
        empty(shape, _statistics_dtype(call)),
        empty(shape, _statistics_dtype(call)),
    )


@CPU.scratch_of("native_layer_norm")
def _layer(call: OpCall) -> int:
    return copied(call.input, call.weight, call.bias)


@CPU.outputs_of("native_layer_norm_backward")
def _layer_backward_outputs(call: OpCall) -> tuple[Tensor | None, ...]:
    return _gradients(call, torch.contiguous_format, call.normalized_shape)


@CPU.scratch_of("native_layer_norm_backward")
def _layer_backward(call: OpCall) -> int:
    partial_sums = 2 * call.machine.threads * prod(call.normalized_shape) * call.input.itemsize
    return copied(call.input, call.grad_out) + any(call.output_mask[1:]) * partial_sums


@CPU.outputs_of("native_group_norm")
def _group_outputs(call: OpCall) -> tuple[Tensor, ...]:
    x, shape, dtype = call.input, (call.N, call.group), _statistics_dtype(call)
    return empty(x.shape, x.dtype, suggested_layout(x)), empty(shape, dtype), empty(shape, dtype)


@CPU.scratch_of("native_group_norm")
def _group(call: OpCall) -> int:
    x, layout = call.input, suggested_layout(call.input)
    sums = 2 * call.N * call.C * accumulator(x.dtype).itemsize
    copies = 0 if layout == torch.contiguous_format else call.machine.threads if call.HxW >= 1024 else 1
    return copied(x, layout=layout) + copies * sums


@CPU.outputs_of("native_group_norm_backward")
def _group_backward_outputs(call: OpCall) -> tuple[Tensor | None, ...]:
    return _gradients(call, suggested_layout(call.input), [call.C])


@CPU.scratch_of("native_group_norm_backward")
def _group_backward(call: OpCall) -> int:
    x, layout = call.input, suggested_layout(call.input)
    sums = 2 * call.N * call.C * accumulator(x.dtype).itemsize
    threaded = layout != torch.contiguous_format and call.HxW >= 2048
    return copied(x, call.grad_out, layout=layout) + sums * (1 + threaded * call.machine.threads)
