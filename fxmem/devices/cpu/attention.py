"""The CPU's flash attention (cpu/FlashAttentionKernel.cpp, transformers/attention.cpp)."""

from __future__ import annotations

import torch
from torch import Tensor

from fxmem.devices.cpu.matmul import with_emulated_sums, with_products
from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import HALVES, accumulator, converted, copied, empty, nbytes
from fxmem.graph import Scratch

_KEYS_AT_ONCE = 512
_QUERIES_AT_ONCE = ((768, 256), (192, 64), (0, 32))  # from this many queries on, take so many


def _tile(call: OpCall) -> tuple[int, int]:
    queries = call.query.size(2)
    rows = next(rows for least, rows in _QUERIES_AT_ONCE if queries >= least)
    return min(rows, queries), min(_KEYS_AT_ONCE, call.key.size(2))


def _with_tile_products(call: OpCall, extra: int) -> int | Scratch:
    longest = max(*_tile(call), call.query.size(3))
    return with_products(call, call.query.dtype, extra, (longest, longest, longest))


def _tokens_first(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return empty((shape[0], shape[2], shape[1], *shape[3:]), dtype).transpose(1, 2)


@CPU.outputs_of("_scaled_dot_product_flash_attention_for_cpu")
def _forward_outputs(call: OpCall) -> tuple[Tensor, Tensor]:
    query = call.query
    return torch.empty_like(query), _tokens_first(query.shape[:3], accumulator(query.dtype))


@CPU.scratch_of("_scaled_dot_product_flash_attention_for_cpu")
def _forward(call: OpCall) -> int | Scratch:
    query, (rows, columns) = call.query, _tile(call)
    each = rows * (columns + 2 + query.size(3)) * accumulator(query.dtype).itemsize
    packed = 0
    if query.dtype in HALVES:
        each += rows * columns * query.itemsize
        if call.machine.amx and min(query.size(2), call.key.size(2)) >= 64:
            packed = nbytes(call.key) + nbytes(call.value)
    return _with_tile_products(call, call.machine.threads * each + packed + _mask_copy(call.attn_mask))


def _mask_copy(mask: Tensor | None) -> int:
    return copied(mask) if mask is not None and mask.stride(-1) > 1 else 0


@CPU.outputs_of("_scaled_dot_product_flash_attention_for_cpu_backward")
def _backward_outputs(call: OpCall) -> tuple[Tensor, ...]:
    return tuple(_tokens_first(t.shape, t.dtype) for t in (call.query, call.key, call.value))


@CPU.scratch_of("_scaled_dot_product_flash_attention_for_cpu_backward")
def _backward(call: OpCall) -> int | Scratch:
    query, (rows, columns) = call.query, _tile(call)
    itemsize = accumulator(query.dtype).itemsize + query.itemsize * (query.dtype in HALVES)
    tiles = call.machine.threads * 2 * rows * columns * itemsize
    return _with_tile_products(call, tiles + copied(call.grad_out.transpose(1, 2)))


# In inference, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` are one operation each.


def _fused_attention_peak(query: Tensor, heads: int, mask: Tensor | None, keeps_scores: bool) -> int:
    """The projections are copied once to add their bias. All scores exist at once, and twice under a mask."""
    size = nbytes(query)
    scores = query.size(0) * heads * query.size(1) ** 2 * query.itemsize
    softmax = scores if mask is None else 2 * scores + converted(mask, torch.bool)
    return 3 * size + max(3 * size, softmax, 2 * size + keeps_scores * scores)


@CPU.outputs_of("_native_multi_head_attention")
def _fused_attention_outputs(call: OpCall) -> tuple[Tensor, Tensor | None]:
    query = call.query
    batch, length, _ = query.shape
    weights = (batch, *[call.num_head] * (not call.average_attn_weights), length, length)
    return empty(query.shape, query.dtype), empty(weights, query.dtype) if call.need_weights else None


@CPU.scratch_of("_native_multi_head_attention")
def _fused_attention(call: OpCall) -> int | Scratch:
    peak = _fused_attention_peak(call.query, call.num_head, call.mask, call.need_weights)
    if call.need_weights and call.average_attn_weights:
        peak = max(peak, 4 * nbytes(call.query) + (call.num_head + 1) * nbytes(call.result[1]))
    return with_emulated_sums(call, call.query.dtype, call.beyond_result(peak), peak // call.query.itemsize)


@CPU.outputs_of("_transformer_encoder_layer_fwd")
def _encoder_layer_outputs(call: OpCall) -> Tensor:
    """torch 2.11 has no meta kernel for it."""
    return empty(call.src.shape, call.src.dtype)


@CPU.scratch_of("_transformer_encoder_layer_fwd")
def _encoder_layer(call: OpCall) -> int | Scratch:
    size = nbytes(call.src)
    attention = _fused_attention_peak(call.src, call.num_heads, call.mask, keeps_scores=False)
    feed_forward = 2 * size + size // call.embed_dim * call.ffn_weight_1.size(0)
    peak = call.norm_first * size + max(attention, feed_forward)
    return with_emulated_sums(call, call.src.dtype, call.beyond_result(peak), peak // call.src.itemsize)
