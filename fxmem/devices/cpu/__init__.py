"""How PyTorch's CPU kernels allocate.

Each module enters the rules for one family of operations in `registry.CPU`. They follow the sources of
ATen (aten/src/ATen/native), ideep and oneDNN, and the tests hold them to the allocator's own events.
"""

from __future__ import annotations

from fxmem.devices.cpu import (  # noqa: F401 - importing them enters their rules
    attention,
    convolution,
    elementwise,
    indexing,
    layers,
    losses,
    matmul,
    norms,
    recurrent,
    reductions,
)
from fxmem.devices.cpu.machine import Machine
from fxmem.devices.decomposition import temporaries
from fxmem.devices.registry import CPU, Kernels, OpCall
from fxmem.graph import Scratch

__all__ = ["cpu_kernels"]


def cpu_kernels() -> Kernels:
    """Return the rules for this machine's CPU, at its present number of threads."""
    return Kernels(CPU, Machine.current(), _otherwise)


def _otherwise(kernels: Kernels, call: OpCall) -> int | Scratch:
    return elementwise.promotion(call) if elementwise.applies_to(call.op) else temporaries(kernels, call)
