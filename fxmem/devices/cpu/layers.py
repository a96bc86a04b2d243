"""Kernels that work in one layout and copy what comes in another: pools, resizing, padding, softmax."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from math import prod

import torch
from torch import Tensor

from fxmem.devices.cpu.elementwise import iterated
from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import channels_last, copied, empty, nbytes, suggested_layout, tensors_in

_CONTIGUOUS = torch.contiguous_format
_POOLS = ("avg_pool2d", "_adaptive_avg_pool2d")
_MAX_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices")
_PADS = tuple(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3))
_SAMPLERS = ("upsample_nearest", "_upsample_nearest_exact")
_RESIZES_2D = (*(f"{name}2d" for name in _SAMPLERS), "upsample_bilinear2d")
_RESIZES_3D = (*(f"{name}3d" for name in _SAMPLERS), "upsample_trilinear3d")
_RESIZES_1D = (*(f"{name}1d" for name in _SAMPLERS), "upsample_linear1d")
_ANTIALIASED = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
_SMALL_IMAGE = 128  # an output whose height and width add up to no more is resized with channels last


def _backward_of(*names: str) -> list[str]:
    return [f"{name}_backward" for name in names]


def _in_layout(call: OpCall, layout: torch.memory_format, *inputs: Tensor | None) -> int:
    return copied(*inputs, *tensors_in(call.result), layout=layout)


@CPU.scratch_of(*_POOLS, *_MAX_POOLS, *_PADS, "adaptive_max_pool2d")
@CPU.scratch_of("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "max_unpool2d")
@CPU.scratch_of(*_backward_of(*_POOLS, *_MAX_POOLS))
def _in_layout_of_first(call: OpCall) -> int:
    return _in_layout(call, suggested_layout(call.first), call.first, call.arguments.get("indices"))


@CPU.scratch_of(*_backward_of("adaptive_max_pool2d", "adaptive_max_pool3d"))
def _gradient_in_layout_of_result(call: OpCall) -> int:
    return copied(call.first, layout=suggested_layout(call.result))


@CPU.scratch_of(*_backward_of(*_PADS))
def _pad_backward(call: OpCall) -> int:
    return _in_layout(call, suggested_layout(call.first), call.first)


@CPU.outputs_of(*_PADS, "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "max_unpool2d")
def _like_first(call: OpCall) -> Tensor:
    result = call.meta()
    return empty(result.shape, result.dtype, suggested_layout(call.first))


@CPU.outputs_of(*_backward_of(*_PADS))
def _like_input(call: OpCall) -> Tensor:
    return empty(call.self.shape, call.self.dtype, suggested_layout(call.self))


@CPU.scratch_of("avg_pool3d", "_softmax", "_log_softmax", "log_sigmoid_forward")
@CPU.scratch_of(*_backward_of("avg_pool3d", "_adaptive_avg_pool3d", "upsample_bicubic2d", "grid_sampler_2d"))
@CPU.scratch_of(*_backward_of(*_RESIZES_1D, *_ANTIALIASED))
def _first_contiguous(call: OpCall) -> int:
    return _in_layout(call, _CONTIGUOUS, call.first)


@CPU.scratch_of("_softmax_backward_data", "_log_softmax_backward_data", "_cdist_forward", "_cdist_backward")
@CPU.scratch_of("_weight_norm_interface", "_pdist_forward")
def _all_contiguous(call: OpCall) -> int:
    return copied(*tensors_in(call.args))


@CPU.outputs_of("_log_softmax_backward_data", "glu_backward")
def _contiguous_gradient(call: OpCall) -> Tensor:
    like = call.arguments.get("self", call.first)
    return empty(like.shape, like.dtype)


@CPU.outputs_of("log_sigmoid_forward")
def _result_and_buffer(call: OpCall) -> tuple[Tensor, Tensor]:
    return empty(call.first.shape, call.first.dtype), empty(call.first.shape, call.first.dtype)


def _many_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=channels_last(tensor.dim())) and tensor.size(1) > 3


@CPU.scratch_of(*_RESIZES_2D, *_RESIZES_3D)
def _resize(call: OpCall) -> int:
    """cpu/UpSampleKernel.cpp: the general kernel takes any strides, the vectorised one only channels last."""
    x = call.first
    small = x.dim() == 4 and sum(call.result.shape[2:]) <= _SMALL_IMAGE
    return _in_layout(call, channels_last(x.dim()), x) if small or _many_channels_last(x) else 0


@CPU.scratch_of(*_backward_of(*_RESIZES_2D, *_RESIZES_3D))
def _resize_backward(call: OpCall) -> int:
    last = channels_last(call.first.dim())
    return _in_layout(call, last if call.first.is_contiguous(memory_format=last) else _CONTIGUOUS, call.first)


@CPU.scratch_of("upsample_bicubic2d")
def _cubic_tables(call: OpCall) -> int:
    """Four indices and weights for each row and each column."""
    return 4 * (8 + call.first.itemsize) * sum(call.result.shape[2:])


@CPU.scratch_of(*_ANTIALIASED)
def _separable_resize(call: OpCall) -> int:
    """Rows are resized first, into an image of the input's height."""
    x, result = call.first, call.result
    both = x.size(2) != result.size(2) and x.size(3) != result.size(3)
    return both * prod(x.shape[:3]) * result.size(3) * x.itemsize


@CPU.scratch_of("im2col")
def _unfold(call: OpCall) -> int:
    # The output starts as a tensor like the input, and the two blocks overlap while it grows.
    return copied(call.first) + nbytes(call.first) * (nbytes(call.result) > nbytes(call.first))


@CPU.outputs_of("col2im")
def _fold_outputs(call: OpCall) -> Tensor:
    # The output starts as a tensor like the input, and a storage never shrinks.
    return empty(call.first.shape, call.first.dtype).resize_(call.meta().shape)


CPU.scratch_of("col2im")(_all_contiguous)


@CPU.outputs_of("roll")
def _roll_outputs(call: OpCall) -> Tensor:
    layout = suggested_layout(call.first) if call.dims else _CONTIGUOUS  # as `cat` would choose
    return empty(call.meta().shape, call.first.dtype, layout)


@CPU.scratch_of("roll")
def _roll(call: OpCall) -> int:
    """One dimension at a time; with none given, a flattened copy."""
    if not call.dims:
        return copied(call.first)
    return nbytes(call.result) * (len(call.dims) > 1)


@CPU.scratch_of("tril", "triu")
def _triangle(call: OpCall) -> int:
    """The batch dimensions have to merge into one."""
    x = call.first
    batch = [(x.size(dim), x.stride(dim)) for dim in range(x.dim() - 2)]
    expected = x.size(-1) * x.size(-2)
    for size, stride in reversed(batch if x.dim() > 3 else []):
        if stride != expected and size > 1:
            return copied(x)
        expected *= size
    return 0


def _outermost_first(x: Tensor, dims: Iterable[int]) -> list[int]:
    return sorted(dims, key=x.stride, reverse=True)


@CPU.outputs_of("_fft_c2c")
def _fourier_outputs(call: OpCall) -> Tensor:
    x = call.first
    order = _outermost_first(x, (d for d in range(x.dim()) if d not in call.dim)) + _outermost_first(
        x, call.dim
    )
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device="meta")


@CPU.scratch_of("_fft_r2c", "_fft_c2c", "_fft_c2r")
def _fourier(call: OpCall) -> int:
    """MKL takes one batch stride, and destroys the input of a real inverse (mkl/SpectralOps.cpp)."""
    x, dims = call.first, call.dim
    batch = _outermost_first(x, (dim for dim in range(x.dim()) if dim not in dims))
    kept = [dim for dim in batch if x.size(dim) > 1]
    merges = all(x.stride(a) == x.stride(b) * x.size(b) for a, b in pairwise(kept))
    if x.is_complex() and not call.result.is_complex() and len(dims) > 1:
        return 2 * nbytes(x)
    return 0 if merges and 0 not in x.stride() else nbytes(x)


@CPU.scratch_of("native_dropout")
def _dropout(call: OpCall) -> int:
    return nbytes(call.first) * (call.train is not False)  # the mask, converted for the product


@CPU.outputs_of("native_dropout_backward")
def _dropout_backward_outputs(call: OpCall) -> Tensor:
    return iterated(call.first.dtype, call.first, call.mask)


@CPU.scratch_of("native_dropout_backward")
def _dropout_backward(call: OpCall) -> int:
    return nbytes(call.result)
