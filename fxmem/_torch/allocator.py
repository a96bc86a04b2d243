"""What the installed torch's CUDA allocator and cuBLAS set-up would do, which no public API tells."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping

import torch

_VERSION = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
_CHUNK = re.compile(r":(\d+):(\d+)")  # KiB and count

# libc10_cuda orders free blocks by BlockComparatorSize (size, address) in 2.11, and by
# BlockComparatorSizeCounterAddress (size, age of the segment, address) in 2.14.
TIES_GO_TO_OLDEST_SEGMENT = _VERSION >= (2, 14)


def workspaces(library: str, capability: tuple[int, int]) -> dict[str, int]:
    """Return the blocks that a thread keeps from its first call of "cublas" or "cublaslt", by owner.

    The sizes and variables are those of aten/src/ATen/cuda/CublasHandlePool.cpp. cuBLASLt works through
    cuBLAS's handle, and since 2.11 at the latest shares its workspace unless told otherwise.
    """
    if library not in ("cublas", "cublaslt"):
        raise KeyError(library)
    sizes = {"cublas": _chosen("cublas_workspace_size", _cublas_default, capability)}
    if library == "cublaslt" and os.environ.get("TORCH_CUBLASLT_UNIFIED_WORKSPACE") == "0":
        sizes["cublaslt"] = _chosen("cublaslt_workspace_size", _cublaslt_default, capability)
    return {owner: size for owner, size in sizes.items() if size}


def _cublas_default(capability: tuple[int, int], environment: Mapping[str, str]) -> int:
    default = ":4096:8" if 9 <= capability[0] <= 12 else ":4096:2:16:8"
    chunks = _CHUNK.findall(environment.get("CUBLAS_WORKSPACE_CONFIG", "")) or _CHUNK.findall(default)
    return sum(int(kib) * 1024 * int(count) for kib, count in chunks)


def _cublaslt_default(capability: tuple[int, int], environment: Mapping[str, str]) -> int:
    kib = environment.get("CUBLASLT_WORKSPACE_SIZE", "")
    return 1024 * (int(kib) if kib.isdecimal() else 1024)


def _chosen(function: str, default: Callable[..., int], capability: tuple[int, int]) -> int:
    """Return the size that was set through this function of `torch.backends.cuda`, else the default."""
    try:
        size = getattr(torch.backends.cuda, function)()
    except (AttributeError, RuntimeError):  # a torch without it, or none was set and there is no GPU to ask
        return default(capability, os.environ)
    # With none set, torch answers for a GPU of this machine, which need not be the one analysed.
    present = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return default(capability, os.environ) if size in {default(each, {}) for each in present} else size


def allocator_settings() -> dict[str, str]:
    """Return the allocator's options that this process's environment sets."""
    text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    return dict(re.findall(r"(\w+):(\[[^\]]*\]|[^,]*)", "".join(text.split())))
