"""How PyTorch's CUDA kernels allocate. Source paths are relative to PyTorch's aten/src/ATen."""

from __future__ import annotations

from fxmem._torch.operators import name_of
from fxmem.devices.catalogue import Card
from fxmem.devices.cuda import (  # noqa: F401 - importing them enters their rules
    attention,
    bitsandbytes,
    convolution,
    indexing,
    layers,
    matmul,
    optimizers,
    recurrent,
    reductions,
    torchvision,
)
from fxmem.devices.decomposition import temporaries
from fxmem.devices.registry import CUDA, Kernels, OpCall
from fxmem.graph import NO_SCRATCH, Scratch

__all__ = ["cuda_kernels"]


def cuda_kernels(card: Card) -> Kernels:
    """Return the rules for the kernels that `card` runs under the installed version of torch."""
    return Kernels(CUDA, card, _otherwise)


def _otherwise(kernels: Kernels, call: OpCall) -> Scratch:
    fused = name_of(call.op).startswith("aten::_foreach_")  # only the CPU runs them a tensor at a time
    return NO_SCRATCH if fused else temporaries(kernels, call)
