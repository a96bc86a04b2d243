"""The private parts of PyTorch that the CPU's rules need."""

from __future__ import annotations

import torch


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether ATen may hand tensors of this dtype to oneDNN on this machine, as it is set now."""
    if not (torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype == torch.float32
