"""The fused attention kernels. Those of SDPA take (batch, heads, positions, head size)."""

from __future__ import annotations

from typing import Any

import torch

from fxmem.devices.catalogue import Card
from fxmem.devices.cuda.attention_choice import is_deterministic
from fxmem.devices.registry import CUDA, OpCall, scratch
from fxmem.devices.sizes import FLOAT, HALVES, ceil_div, copied, nbytes, round_up
from fxmem.graph import Scratch

_CUDNN_ENGINE_BYTES = 256


def _by_position(*tensors: torch.Tensor) -> list[int]:
    """Return the copies that a kernel makes which wants (batch, positions, heads, head size) contiguous."""
    return [copied(tensor.transpose(1, 2)) for tensor in tensors]


def _ungrouped(call: OpCall) -> list[int]:
    """With grouped queries, key and value gradients are made for each query head, then summed."""
    groups = call.query.size(1) // call.key.size(1)
    return [nbytes(call.key) * groups, nbytes(call.value) * groups] if groups > 1 else []


def _flash_head_size(size: int) -> int:
    return round_up(size, 32 if size <= 128 else 64)


def _split_keys(call: OpCall, query: torch.Tensor, key: torch.Tensor) -> Scratch:
    """Too few queries to fill the GPU: the keys are split, and each split has an fp32 result."""
    batch, heads, queries, size = query.shape
    tiles, slots = batch * heads * ceil_div(queries, 64), 2 * call.card.multiprocessors
    if call.dropout_p or tiles >= 0.8 * slots:
        return scratch()
    key_tiles = ceil_div(key.size(2), 256 if size <= 64 else 128 if size <= 128 else 64)
    use = {
        splits: tiles * splits / round_up(tiles * splits, slots)
        for splits in range(1, min(128, slots, key_tiles) + 1)
        if splits == 1 or ceil_div(key_tiles, splits) != ceil_div(key_tiles, splits - 1)
    }
    splits = min(splits for splits in use if use[splits] >= 0.85 * max(use.values()))
    rows = splits * batch * heads * queries if splits > 1 else 0
    return scratch(rows * FLOAT, rows * _flash_head_size(size) * FLOAT)


def _flash_sums(
    call: OpCall, query: torch.Tensor, key: torch.Tensor, starts: Any, ordered: bool
) -> list[int]:
    """Return backward's sum for each row, its fp32 query gradient, and gradients for grouped keys and values.

    The tensors are (batch, positions, heads, head size), or with `starts` of sequences lack the batch.
    """
    heads, size = query.shape[-2:]
    batch = len(query) if starts is None else len(starts) - 1
    rows = heads * (batch * round_up(query.size(1), 128) if starts is None else len(query) + 128 * batch)
    splits = ceil_div(call.card.multiprocessors, batch * heads) if ordered else 1
    groups = heads // key.size(-2)
    ungrouped = [nbytes(key) * groups] * 2 * (groups > 1)
    return [rows * FLOAT, splits * rows * _flash_head_size(size) * FLOAT, *ungrouped]


# native/transformers/cuda/attention_backward.cu, and FlashAttention 2's flash_api.cpp
@CUDA.scratch_of("_scaled_dot_product_flash_attention")
def _flash(call: OpCall) -> Scratch:
    return _split_keys(call, call.query, call.key)


@CUDA.scratch_of("_scaled_dot_product_flash_attention_backward")
def _flash_backward(call: OpCall) -> Scratch:
    sums = _flash_sums(call, call.query.transpose(1, 2), call.key.transpose(1, 2), None, is_deterministic())
    return scratch(*_by_position(call.grad_out, call.out), *sums)


@CUDA.scratch_of("_flash_attention_forward")
@CUDA.scratch_of("flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_varlen_forward")
def _flash_by_position(call: OpCall) -> Scratch:
    query, key = call.args[:2]
    return _split_keys(call, query.transpose(1, 2), key.transpose(1, 2)) if query.dim() == 4 else scratch()


@CUDA.scratch_of("_flash_attention_backward")
def _flash_by_position_backward(call: OpCall) -> Scratch:
    sums = _flash_sums(call, call.query, call.key, call.cum_seq_q, is_deterministic())
    return scratch(copied(call.grad_out), copied(call.out), *sums)


@CUDA.scratch_of("flash_attn::_flash_attn_backward", "flash_attn::_flash_attn_varlen_backward")
def _flash_package_backward(call: OpCall) -> Scratch:
    """The sum for each row is its output (flash-attn 2.8)."""
    sums = _flash_sums(call, call.q, call.k, call.arguments.get("cu_seqlens_q"), call.deterministic)
    return scratch(nbytes(call.dout) * (call.dout.stride(-1) != 1), *sums[1:])


# native/transformers/cuda/mem_eff_attention/kernel_forward.h and kernel_backward.h
@CUDA.scratch_of("_scaled_dot_product_efficient_attention")
def _efficient(call: OpCall) -> Scratch:
    """A 16-bit result that is too wide for the registers is summed in fp32."""
    spills = call.query.dtype in HALVES and max(call.query.size(3), call.value.size(3)) > 128
    return scratch(call.result[0].numel() * FLOAT * spills)


@CUDA.scratch_of("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(call: OpCall) -> Scratch:
    batch, heads, queries, size = call.query.shape
    keys, value_size = call.value.shape[2:]
    half, widest = call.query.dtype in HALVES, max(size, value_size)
    rows, columns = _efficient_tile(call.card, half, widest)

    floats = ceil_div(queries, rows) * ceil_div(size, columns) * (4 + rows * columns)  # 4: a tile's lock
    in_registers = half and widest <= rows
    if half and not in_registers:
        splits = 1 if is_deterministic() else max(1, min(ceil_div(keys, columns), 200 // (batch * heads)))
        floats += splits * columns * (round_up(size, rows) + round_up(value_size, rows))
    delta = batch * heads * queries * FLOAT
    held = [delta, batch * heads * floats * FLOAT]
    if not half or (call.card.capability == (7, 0) and not in_registers):
        # Before the workspace exists, delta is computed outside the kernel from an fp32 product.
        product = [call.out.numel() * FLOAT] * (3 if half else 1)
        held = max(held, [*product, delta, delta], key=sum)
    return scratch(*_by_position(call.grad_out_), *_ungrouped(call), *held)


def _efficient_tile(card: Card, half: bool, head_size: int) -> tuple[int, int]:
    """Return the tile of the first backward kernel in kernels/cutlassB.h that fits in shared memory."""
    roomy = card.capability in ((8, 0), (8, 7)) or card.capability[0] in (9, 10)
    if head_size <= 64:
        return 64, 64
    if half and roomy:
        return (128, 128) if head_size <= 128 else (128, 64)
    if half and (card.capability == (7, 0) or (card.capability in ((8, 6), (8, 9)) and head_size <= 96)):
        return 128, 64
    return (128, 64) if roomy else (64, 64)


@CUDA.scratch_of("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(call: OpCall) -> Scratch:
    """cuDNN's frontend takes the flash algorithm's sums (scaled_dot_product_flash_attention.h).

    The rest is its engine's. `benchmarks/cudnn_attention.py` asks cuDNN for that.
    """
    batch, heads, queries, size = call.query.shape
    keys, value_size = call.value.shape[2:]
    relaid = nbytes(call.grad_out) if call.grad_out.stride() != call.out.stride() else 0
    workspace = batch * heads * queries * (1 + size) * FLOAT + sum(_ungrouped(call)) + _CUDNN_ENGINE_BYTES
    if call.card.capability == (9, 0):
        return scratch(relaid, workspace)
    if call.card.capability[0] == 10 and call.dropout_p:  # a bit for each score
        workspace += batch * heads * round_up(queries, 128) * round_up(keys, 128) // 8
    for_each_head = round_up(queries, 128) * (1 + round_up(size, 64)), keys * (size + value_size)
    return scratch(
        relaid,
        workspace,
        unknown=batch * heads * max(for_each_head) * FLOAT,
        reason="cuDNN may keep further fp32 sums of attention's gradients",
    )
