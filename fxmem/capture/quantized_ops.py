"""Run bitsandbytes on stand-ins. Source: bitsandbytes 0.51, backends/cuda/ops.py and optim/optimizer.py."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from fxmem._torch import dispatch
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.tensors.quantized import code_cache_kept, is_quantized
from fxmem.capture.tensors.standin import HOST, StandIn

# Up to here every GPU multiplies by the packed weight. Some do so up to 1,536 rows, by tables that each
# release tunes anew. Those calls count as dequantizing, which backward does in any case.
_FUSED_ROWS = 4
_PEFTS = "dequantize_module_weight"


@contextlib.contextmanager
def bitsandbytes_ops(*, on_gpu: bool) -> Iterator[None]:
    """Show the inside of the 4-bit matmul, and keep paged optimizer state on the host."""
    bitsandbytes = sys.modules.get("bitsandbytes")
    with contextlib.ExitStack() as stack:
        if bitsandbytes is not None:
            if hasattr(torch.ops.bitsandbytes, "gemm_4bit"):  # earlier releases dequantize in Python
                gemm = functools.partial(_gemm_4bit, on_gpu)
                stack.enter_context(dispatch.routes({torch.ops.bitsandbytes.gemm_4bit.default: gemm}))
            stack.enter_context(code_cache_kept())
            functional = bitsandbytes.functional
            stack.enter_context(for_this_thread(functional, "get_paged", _paged))
            for name in ("fill", "prefetch_tensor"):
                stack.enter_context(for_this_thread(functional, name, lambda *_, **__: None))
            for name, module in list(sys.modules.items()):
                if name.startswith("peft.tuners.") and _PEFTS in vars(module):
                    stack.enter_context(for_this_thread(module, _PEFTS, _dequantized))
            # Optimizers leave their paged tensors, and the ids of their parameters, in these two.
            pages = functional.GlobalPageManager.get_instance()
            overrides = bitsandbytes.optim.GlobalOptimManager.get_instance()
            for manager in (pages, overrides):
                stack.callback(vars(manager).update, dict(vars(manager)))
                vars(manager).update({k: v.copy() for k, v in vars(manager).items() if hasattr(v, "copy")})
        yield


def _gemm_4bit(
    on_gpu: bool,
    resume: Callable[..., torch.Tensor],
    x: torch.Tensor,
    weight: torch.Tensor,
    shape: Any,
    absmax: torch.Tensor,
    blocksize: int,
    kind: str,
    bias: torch.Tensor | None = None,
    absmax_8bit: torch.Tensor | None = None,
    code: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
) -> torch.Tensor:
    """As calls of their own, the parts have their FLOPs and workspaces, and autocast applies as it does."""
    width, ops = x.shape[-1], torch.ops.bitsandbytes
    if on_gpu and x.numel() <= _FUSED_ROWS * width and width % blocksize == 0:
        return resume(x, weight, shape, absmax, blocksize, kind, bias, absmax_8bit, code, offset)
    if absmax_8bit is not None:
        centred = ops.dequantize_blockwise.default(absmax_8bit, absmax, code, 256, torch.float32)
        absmax = centred + offset
        if not on_gpu:
            del centred
    return F.linear(x, ops.dequantize_4bit.default(weight, absmax, blocksize, kind, shape, x.dtype), bias)


def _dequantized(original: Any, layer: Any) -> torch.Tensor:
    """DoRA needs the whole weight, and peft knows a quantized one by its class, which a stand-in lacks."""
    weight, functional = getattr(layer, "weight", None), sys.modules["bitsandbytes"].functional
    if type(weight) is not StandIn or not is_quantized(weight):
        return original(layer)
    if hasattr(weight, "quant_state"):
        return functional.dequantize_4bit(weight.data, weight.quant_state)
    scales = vars(weight)["SCB"] if layer.state.SCB is None else layer.state.SCB
    return functional.int8_vectorwise_dequant(weight.data, scales)


def _paged(original: Any, *shape: int, dtype: torch.dtype = torch.float32, device: Any = None) -> Any:
    """Managed memory is outside torch's allocator, and torch takes it for a host tensor."""
    tensor = torch.empty(shape, dtype=dtype, device=HOST)
    vars(tensor).update(is_paged=True, page_deviceid=getattr(device, "index", 0))
    return tensor
