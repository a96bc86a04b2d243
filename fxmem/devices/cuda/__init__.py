"""How PyTorch's CUDA kernels allocate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fxmem._torch.cuda import named_arguments
from fxmem.devices.catalogue import Card
from fxmem.devices.cuda import (
    attention,
    convolution,
    indexing,
    layers,
    matmul,
    optimizers,
    recurrent,
    reductions,
)
from fxmem.devices.cuda.composed import composed_scratch
from fxmem.devices.kernels import Kernels
from fxmem.graph import NO_SCRATCH, Scratch

__all__ = ["cuda_kernels"]

_FAMILIES = (attention, convolution, indexing, layers, matmul, recurrent, reductions, optimizers)
_OUTPUTS = {name: rule for family in _FAMILIES for name, rule in family.OUTPUTS.items()}
_SCRATCH = {name: rule for family in _FAMILIES for name, rule in family.SCRATCH.items()}


def cuda_kernels(card: Card) -> Kernels:
    """Return the rules for the kernels that `card` runs under the installed version of torch."""

    def outputs(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        rule = _OUTPUTS.get(_name(op))
        if rule is None or "out" in kwargs or "out0" in kwargs:
            return op(*args, **kwargs)
        call = named_arguments(op, args, kwargs)
        call.meta_kernel = lambda: op(*args, **kwargs)
        return rule(call)

    def scratch(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], results: Any) -> Scratch:
        name = _name(op)
        if name in _SCRATCH:
            return _SCRATCH[name](card, named_arguments(op, args, kwargs), results)
        if not name or name.startswith("_foreach_"):  # the second have CUDA kernels with no temporaries
            return NO_SCRATCH
        return composed_scratch(kernels, op, args, kwargs)

    kernels = Kernels(outputs, scratch)
    return kernels


def _name(op: Any) -> str:
    return op.overloadpacket.__name__ if op.namespace == "aten" else ""
