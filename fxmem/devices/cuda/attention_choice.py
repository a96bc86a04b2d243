"""Which kernel `scaled_dot_product_attention` gets on a GPU (native/transformers/cuda/sdp_utils.cpp)."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch
from torch.backends import cuda as flags

from fxmem._torch.cuda import TORCH_VERSION, attention_priority
from fxmem.devices.catalogue import Card
from fxmem.devices.sizes import HALVES

FLASH, EFFICIENT, CUDNN, MATH = "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"

_DEFAULT_ORDER = [FLASH, EFFICIENT, MATH, CUDNN]
_CUDNN_FIRST = [CUDNN, FLASH, EFFICIENT, MATH]


@dataclass(frozen=True, slots=True)
class Attention:
    """The arguments that the choice depends on."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None = None
    dropout: float = 0.0
    causal: bool = False
    grouped: bool = False

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in (self.query, self.key, self.value))


def choose_attention(card: Card, call: Attention) -> str | None:
    """Return the name of the `SDPBackend` that runs, or None if the user's flags allow none that can."""
    fusable = _is_fusable(call)
    for name in _order(card):
        if name == MATH and flags.math_sdp_enabled():
            return name
        if fusable and name in _FUSED:
            enabled, accepts = _FUSED[name]
            if enabled() and accepts(card, call):
                return name
    return None


def _order(card: Card) -> list[str]:
    order = [name for name in attention_priority() if name in _DEFAULT_ORDER]
    present = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    # Torch moves cuDNN to the front by itself, for a GPU of this process and not for the one analysed.
    if order == _CUDNN_FIRST and any(_prefers_cudnn(torch.cuda.get_device_capability(i)) for i in present):
        order = _DEFAULT_ORDER
    return _CUDNN_FIRST if order == _DEFAULT_ORDER and _prefers_cudnn(card.capability) else order


def _prefers_cudnn(capability: tuple[int, int]) -> bool:
    return capability[0] in (9, 10) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"


def _is_fusable(call: Attention) -> bool:
    query, key, value = tensors = call.query, call.key, call.value
    return (
        all(t.dim() == 4 and t.dtype == query.dtype and t.stride(-1) == 1 and t.numel() for t in tensors)
        and query.size(0) == key.size(0) == value.size(0)
        and query.size(3) == key.size(3)
        and key.size(2) == value.size(2)
        and (call.mask is None or (call.mask.dim() > 0 and call.mask.stride(-1) == 1))
    )


def _heads_match(call: Attention, takes_groups: bool = True) -> bool:
    heads, key_heads, value_heads = call.query.size(1), call.key.size(1), call.value.size(1)
    if key_heads != value_heads:
        return False
    if call.grouped and takes_groups:
        return heads % key_heads == 0
    return heads == key_heads or (key_heads == 1 and TORCH_VERSION >= (2, 14))


def _flash_accepts(card: Card, call: Attention) -> bool:
    size = call.query.size(3)
    little_shared_memory = (8, 6) <= card.capability <= (8, 9) or card.capability[0] == 12
    if little_shared_memory and call.needs_gradient and size > 192 and (size <= 224 or call.dropout > 0):
        return False
    return (
        card.capability >= (8, 0)
        and call.query.dtype in HALVES
        and call.mask is None
        and size == call.value.size(3) <= 256
        and not (call.causal and call.query.size(2) != call.key.size(2))
        and _heads_match(call)
    )


def _efficient_accepts(card: Card, call: Attention) -> bool:
    dtype, major = call.query.dtype, card.capability[0]
    tensor_cores = major >= 8 or (major == 7 and dtype in HALVES)
    alignment = 16 // dtype.itemsize if tensor_cores else 1
    return (
        (dtype in (torch.float32, torch.float16) or (dtype == torch.bfloat16 and major >= 8))
        and call.query.size(3) % alignment == 0
        and call.value.size(3) % alignment == 0
        and _heads_match(call, takes_groups=TORCH_VERSION >= (2, 14))
    )


def _cudnn_accepts(card: Card, call: Attention) -> bool:
    batch, heads, queries, size = call.query.shape
    keys, value_size = call.value.shape[2:]
    sizes_fit = max(size, value_size) <= 128
    if card.capability[0] in (9, 10) and TORCH_VERSION >= (2, 14):  # whose wheels have cuDNN above 9.22
        wide = (size, value_size) in ((192, 128), (256, 256))
        sizes_fit = sizes_fit or (wide if call.needs_gradient else max(size, value_size) <= 256)
    return (
        card.capability >= (8, 0)
        and call.query.dtype in HALVES
        and sizes_fit
        and size % 8 == value_size % 8 == 0
        and max(batch, heads) <= 65535
        and keys > 1
        and (queries > 1 or call.dropout == 0)
        and (TORCH_VERSION < (2, 12) or float(call.dropout * 16).is_integer())
        and (call.mask is None or (call.mask.dim() in (2, 4) and not call.mask.requires_grad))
        and not is_deterministic()
        and _heads_match(call)
    )


def is_deterministic() -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


_FUSED = {
    FLASH: (flags.flash_sdp_enabled, _flash_accepts),
    EFFICIENT: (flags.mem_efficient_sdp_enabled, _efficient_accepts),
    CUDNN: (flags.cudnn_sdp_enabled, _cudnn_accepts),
}
