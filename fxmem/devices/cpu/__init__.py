"""How PyTorch's CPU kernels allocate.

Each module enters rules for one family of operations in the tables of `rules`. They follow the sources of
ATen (aten/src/ATen/native), ideep and oneDNN, and the tests hold them to the allocator's own events.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fxmem._torch.cpu import is_mutating, name_of
from fxmem.devices.cpu import (  # noqa: F401 - importing them fills the tables
    attention,
    composite,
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
from fxmem.devices.cpu.rules import OUTPUTS, SCRATCH, Call
from fxmem.devices.kernels import Kernels
from fxmem.graph import NO_SCRATCH, Scratch

__all__ = ["cpu_kernels"]


def cpu_kernels() -> Kernels:
    """Return the rules for this machine's CPU, at its present number of threads."""
    machine = Machine.current()

    def outputs(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        rule = OUTPUTS.get(name_of(op))
        if rule is None or is_mutating(op):
            return op(*args, **kwargs)
        return rule(Call(machine, op, args, kwargs))

    def scratch(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> Scratch:
        rule = SCRATCH.get(name_of(op))
        if rule is None and elementwise.applies_to(op):
            rule = elementwise.promotion
        if rule is not None:
            found = rule(Call(machine, op, args, kwargs, result))
        else:
            found = composite.temporaries(kernels, op, args, kwargs)
        if isinstance(found, Scratch):
            return found
        return Scratch(blocks=(found,)) if found > 0 else NO_SCRATCH

    kernels = Kernels(outputs, scratch)
    return kernels
