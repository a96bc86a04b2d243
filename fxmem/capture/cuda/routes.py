"""The composite operations that ask `is_cuda()` in C++, sent the way that a CUDA tensor would go.

Source paths are relative to PyTorch's aten/src/ATen/native.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fxmem._torch import cuda as private
from fxmem._torch.dispatch import routes_all, untraced
from fxmem.capture.cuda.device_names import on_gpu
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.devices.catalogue import Card
from fxmem.devices.cuda.attention_choice import CUDNN, EFFICIENT, FLASH, MATH, Attention, choose_attention
from fxmem.devices.cuda.recurrent import MODES

aten = torch.ops.aten

Resume = Callable[..., Any]  # carries on with the call as the CPU would
Kernel = Callable[..., Any]  # takes a `Resume`, then the call's arguments

_BENCHMARKED = (
    "cudnn.benchmark is on, so cuDNN times its convolution engines, and may pick one whose workspace is "
    "above the upper bound."
)


def is_routed(item: Any) -> bool:
    """Say whether `item` is on the simulated GPU, or is the compiler's for a tensor there."""
    return on_gpu(item) or (isinstance(item, Tensor) and routes_all())


def _dropout(resume: Resume, input: Tensor, p: float, train: bool) -> Tensor:
    fused = train and 0 < p < 1 and input.numel() > 0
    return torch.native_dropout(input, p, train)[0] if fused else resume(input, p, train)


def _softmax(
    kernel: Any, resume: Resume, input: Tensor, dim: int, dtype: torch.dtype | None = None
) -> Tensor:
    widens = input.dtype == torch.float16 and dtype == torch.float32  # with no fp32 copy of the input
    return kernel(input, dim, True) if widens else resume(input, dim, dtype)


def _batch_norm(resume: Resume, *args: Any) -> Tensor:
    input, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled = args
    if (
        cudnn_enabled
        and weight is not None
        and bias is not None
        and (input.dtype, weight.dtype) in _CUDNN_NORM_DTYPES
        and (mean is None) == (variance is None)
        and (training or mean is not None)
        and input.dim() >= 3
        and input.size(0) <= (880_801 if training else 65_535)
        and 0 < input.numel() < 2**31 - 1
    ):
        dense = input.contiguous(memory_format=private.suggest_memory_format(input))
        return torch.cudnn_batch_norm(dense, weight, bias, mean, variance, training, momentum, eps)[0]
    return resume(*args)


_CUDNN_NORM_DTYPES = {(torch.float16, torch.float32), (torch.float32, torch.float32), (torch.float64,) * 2}


def _group_norm(resume: Resume, input: Tensor, *rest: Any) -> Tensor:
    takes_channels_last = private.TORCH_VERSION >= (2, 14)  # as the CPU's kernel always has
    return resume(input if takes_channels_last else input.contiguous(), *rest)


class _FusedRmsNorm(torch.autograd.Function):
    """The derivative that CUDA tensors get. Autograd on the CPU would take the operation apart."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
    ) -> Tensor:
        with private.below_autograd():
            output, scale = aten._fused_rms_norm.default(input, shape, weight, eps)
        ctx.save_for_backward(input, weight, scale)
        ctx.shape, ctx.eps = shape, eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight, scale = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        if torch.is_grad_enabled():  # a second derivative, for which CUDA uses plain operations too
            output = aten._fused_rms_norm.default(input, ctx.shape, weight, ctx.eps)[0]
            sources = [tensor for tensor, needed in zip((input, weight), wanted, strict=True) if needed]
            found = iter(torch.autograd.grad(output, sources, grad, create_graph=True))
            grads = [next(found) if needed else None for needed in wanted]
        else:
            grads = aten._fused_rms_norm_backward.default(grad, input, ctx.shape, scale, weight, wanted)
        return grads[0], None, grads[1], None


def _rms_norm(
    resume: Resume, input: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if (
        input.is_floating_point()
        and (weight is None or weight.dtype == input.dtype)
        and private.suggest_memory_format(input) == torch.contiguous_format
        and not private.is_transformed()
    ):
        return _FusedRmsNorm.apply(input, shape, weight, eps)
    return resume(input, shape, weight, eps)


def _attention(
    card: Card,
    resume: Resume,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    call = Attention(query, key, value, mask, dropout, causal, enable_gqa)
    mask_dtypes = (torch.bool, torch.float32, query.dtype)
    if not (query.dtype == key.dtype == value.dtype and (mask is None or mask.dtype in mask_dtypes)):
        return resume(
            query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
        )  # to raise
    kernel = choose_attention(card, call)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device))

    if kernel == FLASH:
        size = query.size(-1)
        padded = [pad(tensor, (0, -size % 8)) if size % 8 else tensor for tensor in (query, key, value)]
        scale = size**-0.5 if scale is None else scale
        output = aten._scaled_dot_product_flash_attention.default(*padded, dropout, causal, scale=scale)[0]
        return output[..., :size] if size % 8 else output
    if kernel == MATH:
        return aten._scaled_dot_product_attention_math.default(
            query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if kernel not in (EFFICIENT, CUDNN):
        raise RuntimeError(
            f"No available kernel: on {card.name}, no enabled attention kernel takes these inputs."
        )
    if mask is not None:
        keys = key.size(2)
        if kernel == EFFICIENT and (any(step % 8 for step in mask.stride()[:-1]) or mask.stride(-1) != 1):
            mask = pad(mask, (0, 8 - mask.size(-1) % 8))[..., : mask.size(-1)]
        expanded = mask.expand(*query.shape[:3], keys)  # which also checks its shape
        mask = expanded if kernel == EFFICIENT else mask
    fused = (
        aten._scaled_dot_product_cudnn_attention
        if kernel == CUDNN
        else aten._scaled_dot_product_efficient_attention
    )
    return fused.default(query, key, value, mask, call.needs_gradient, dropout, causal, scale=scale)[0]


def _recurrent(recorder: Recorder, name: str, packed: bool, resume: Resume, input: Tensor, *args: Any) -> Any:
    if not torch.backends.cudnn.enabled:
        recorder.warn("runs a recurrent network with cuDNN turned off; counted cuDNN's buffers all the same.")
    if packed:
        lengths, state, weights, has_biases, layers, dropout, train, bidirectional = args
        with untraced():
            batch_first, batch_sizes = False, lengths.tolist()
    else:
        state, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
        batch_sizes = []
    hidden, cell = state if name == "lstm" else (state, None)
    if torch.is_autocast_enabled("cuda") and input.dtype != torch.float64:
        # ../cudnn/AutocastRNN.cpp: the weights are copied at each call, past the cache.
        dtype = torch.get_autocast_dtype("cuda")
        weights = [weight.to(dtype) for weight in weights]
        input, hidden, cell = input.to(dtype), hidden.to(dtype), None if cell is None else cell.to(dtype)
    if input.dtype != weights[0].dtype:
        raise RuntimeError(
            f"Input and parameter tensors are not the same dtype: {input.dtype}, {weights[0].dtype}"
        )
    size = hidden.size(2) if cell is None else cell.size(2)
    projection = hidden.size(2) if hidden.size(2) != size else 0
    per_layer = (4 if has_biases else 2) + bool(projection)
    with private.without_autocast():
        results = aten._cudnn_rnn.default(
            input, weights, per_layer, None, hidden, cell, MODES[name], size, projection, layers,
            batch_first, dropout, train, bidirectional, batch_sizes, None,
        )  # fmt: skip
    return results[: 2 if cell is None else 3]


def _lstm_cell(
    resume: Resume, input: Tensor, state: list[Tensor], w_ih: Tensor, w_hh: Tensor, *biases: Any
) -> Any:
    return aten._thnn_fused_lstm_cell.default(input @ w_ih.t(), state[0] @ w_hh.t(), state[1], *biases)[:2]


def _gru_cell(
    resume: Resume, input: Tensor, state: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Any
) -> Tensor:
    return aten._thnn_fused_gru_cell.default(input @ w_ih.t(), state @ w_hh.t(), state, *biases)[0]


def _benchmarked(recorder: Recorder, resume: Resume, *args: Any) -> Tensor:
    if _BENCHMARKED not in recorder.warnings:
        recorder.warnings.append(_BENCHMARKED)
    return resume(*args)


def _if_on_gpu(kernel: Kernel) -> Kernel:
    def chosen(resume: Resume, *args: Any, **kwargs: Any) -> Any:
        return kernel(resume, *args, **kwargs) if any(map(is_routed, args)) else resume(*args, **kwargs)

    return chosen


def cuda_routes(recorder: Recorder, card: Card) -> dict[Any, Kernel]:
    """Return the kernels by ATen overload. Host tensors pass through them."""
    kernels: dict[Any, Kernel] = {
        aten.dropout.default: _dropout,  # Dropout.cpp
        aten.softmax.int: functools.partial(_softmax, aten._softmax.default),  # SoftMax.cpp
        aten.log_softmax.int: functools.partial(_softmax, aten._log_softmax.default),
        aten.batch_norm.default: _batch_norm,  # Normalization.cpp
        aten.group_norm.default: _group_norm,  # group_norm.cpp
        aten.rms_norm.default: _rms_norm,  # layer_norm.cpp
        aten.scaled_dot_product_attention.default: functools.partial(
            _attention, card
        ),  # transformers/attention.cpp
        aten.lstm_cell.default: _lstm_cell,  # RNN.cpp
        aten.gru_cell.default: _gru_cell,
    }
    if torch.backends.cudnn.benchmark:
        kernels[aten.convolution.default] = functools.partial(_benchmarked, recorder)
    for name in MODES:  # cudnn/RNN.cpp
        kernels[getattr(aten, name).input] = functools.partial(_recurrent, recorder, name, False)
        kernels[getattr(aten, name).data] = functools.partial(_recurrent, recorder, name, True)
    return {op: _if_on_gpu(kernel) for op, kernel in kernels.items()}
