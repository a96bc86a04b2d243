"""This machine: how much memory it has, and what decides how its kernels allocate."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from fxmem._torch.cpu import onednn_supports

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_USUAL_L2_BYTES = 1 << 20  # for builds of torch that do not report the cache


@dataclass(frozen=True, slots=True)
class Machine:
    """A CPU, and the settings of torch that choose among its kernels."""

    threads: int
    lanes: int  # floats in one of oneDNN's vectors: 16 with AVX-512, else 8
    l2_bytes: int
    onednn: frozenset[torch.dtype]  # the dtypes that ATen hands to oneDNN
    emulates_bf16: bool  # AVX-512 without instructions for it: only the older kernels take it
    amx: bool
    x86: bool  # with AVX2 at least; the rules for oneDNN describe no other kernels

    @classmethod
    def current(cls) -> Machine:
        features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        capability = torch.backends.cpu.get_cpu_capability()
        limit = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL").upper()
        unlimited = limit in ("ALL", "DEFAULT")
        avx512 = features.get("avx512_bw", capability == "AVX512")
        avx2 = features.get("avx2", capability in ("AVX2", "AVX512"))
        wide = avx512 and (unlimited or limit.startswith(("AVX512", "AVX10")))
        return cls(
            threads=torch.get_num_threads(),
            lanes=16 if wide else 8,
            l2_bytes=features.get("l2_cache_size") or _USUAL_L2_BYTES,
            onednn=frozenset(filter(onednn_supports, _FLOATS)),
            emulates_bf16=wide
            and (not features.get("avx512_bf16") or limit in ("AVX512_CORE", "AVX512_CORE_VNNI")),
            amx=bool(features.get("amx_bf16")) and (unlimited or "AMX" in limit),
            x86=bool(avx2)
            and limit not in ("SSE41", "AVX")
            and platform.machine().lower() in ("x86_64", "amd64"),
        )


_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory_bytes() -> int:
    """Return the physical memory, or the container's limit where that is lower."""
    if sys.platform == "win32":
        kib = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kib))
        return kib.value * 1024
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
