"""FlashAttention for transformers, with or without the flash-attn package.

transformers' own code removes the padding and finds packed sequences. Its calls of flash-attn go to torch's
copy of the same kernels, which saves the same tensors.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxmem.capture.cuda.device_names import on_gpu
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.devices.catalogue import Card


def _attend(
    card: Card | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: Any = 0,
    max_seqlen_k: Any = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),  # transformers looks for these three; they change no size
    softcap: float = 0.0,
    deterministic: bool = False,
) -> Tensor:
    """`flash_attn_func` and `flash_attn_varlen_func` (flash-attn 2.8, flash_attn_interface.py)."""
    if card is None or not all(map(on_gpu, (q, k, v))):
        raise RuntimeError('FlashAttention needs a GPU. Use attn_implementation="sdpa".')
    if card.capability < (8, 0):
        raise RuntimeError(f'FlashAttention does not run on the {card.name}. Use attn_implementation="sdpa".')
    if {k.dtype, v.dtype} != {q.dtype} or q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError(f"FlashAttention takes fp16 or bf16 only, not {q.dtype}. Set dtype or autocast.")
    size = q.size(-1)
    if size > 256:
        raise RuntimeError(f"FlashAttention takes heads of up to 256, not {size}.")
    if size % 8:
        q, k, v = (torch.nn.functional.pad(tensor, (0, -size % 8)) for tensor in (q, k, v))
    longest = (q.size(1), k.size(1)) if cu_seqlens_q is None else (int(max_seqlen_q), int(max_seqlen_k))
    return torch.ops.aten._flash_attention_forward.default(
        q, k, v, cu_seqlens_q, cu_seqlens_k, *longest, dropout_p, causal, False, scale=softmax_scale
    )[0][..., :size]


@contextlib.contextmanager
def flash_attention(recorder: Recorder, card: Card | None) -> Iterator[None]:
    """Answer this thread when transformers loads a flash implementation, and leave its globals alone."""
    module: Any = sys.modules.get("transformers.modeling_flash_attention_utils")
    if not hasattr(module, "_lazy_imports"):
        yield
        return
    attend = functools.partial(_attend, card)

    def imports(name: str, *_: Any, **__: Any) -> tuple[Any, ...]:
        if not name.endswith(("flash_attention_2", "flash-attn2")):
            recorder.warnings.append(
                f"{name} was counted as FlashAttention 2, whose scratch space may differ."
            )
        paged = [None] * hasattr(module, "_flash_with_kvcache_fn")
        return attend, attend, *paged, module._pad_input, module._unpad_input

    real = module.lazy_import_flash_attention
    names = {**vars(module), "_lazy_imports": imports, "_loaded_implementation": None}
    twin = types.FunctionType(real.__code__, names, argdefs=real.__defaults__)

    def load(original: Any, implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        return twin(implementation or "flash_attention_2", *args, **kwargs)

    with for_this_thread(module, "lazy_import_flash_attention", load):
        yield
