"""Operations of other libraries that have no memory rule: count what their Python shows, and say so."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from fxmem._torch import operators
from fxmem.capture.recorder.data_dependent import Guesser
from fxmem.capture.tensors.op_schema import Invocation, map_arguments, tensors_in
from fxmem.capture.tensors.standin import HOST, StandIn, laid_out
from fxmem.devices.sizes import nbytes
from fxmem.graph import Scratch

# Operations that torch itself defines, or fxmem.
_OWN = frozenset({"aten", "prim", "prims", "torch_nn", "mkldnn", "quantized", "inductor", "fsdp", "fxmem"})


def lacks_rule(recorder: Any, op: Any) -> bool:
    namespace = op.namespace
    return not (namespace in _OWN or "c10d" in namespace or recorder.shapes.kernels.has_rule(op))


class _NoReading(Guesser):
    """Ends a kernel that looks at values: what it does with guessed ones could take any time."""

    def read(self, *_: Any) -> Any:
        raise RuntimeError("The kernel reads values.")

    answer = read


def try_kernel(recorder: Any, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Record as much of a kernel that is written in Python as runs on stand-ins, and drop what it makes."""
    kernel = operators.python_kernel(op, "cpu" if recorder.device is HOST else "cuda")
    if kernel is None:
        return

    def sealed(result: Any) -> Any:
        """A stand-in's address is null, so the kernel must end before it hands one to native code."""
        for tensor in tensors_in(result):
            if type(tensor) is StandIn:
                operators.forbid_data_pointer(tensor)
        return result

    def twin(tensor: Any) -> Any:
        handle = recorder.handle_of(tensor)
        values.setdefault(handle.allocation, handle.allocation.value)
        result = laid_out(handle.allocation, handle.layout)
        result._fxmem.node = handle.node
        return sealed(result)

    values: dict[Any, Any] = {}
    guesser, recorder.guesser = recorder.guesser, _NoReading(recorder.guesser.scenario, False)
    sealing = operators.Intercept(lambda inner, args, kwargs: sealed(inner(*args, **kwargs)))
    try:
        with recorder, recorder.device_names(), torch.no_grad(), contextlib.suppress(Exception):
            sealing.run(kernel, *map_arguments(args, kwargs, twin))
    finally:
        recorder.guesser = guesser
        for allocation, value in values.items():  # the operation itself comes next, and writes them
            allocation.value = value


def allow_for_scratch(recorder: Any, invocation: Invocation, result: Any) -> None:
    """Warn, and put a copy of the operation's tensors in the upper bound."""
    name = operators.name_of(invocation.operator.op)
    size = sum(map(nbytes, [*invocation.tensors, *tensors_in(result)]))
    invocation.operation.scratch = Scratch(unknown=size, reason=f"{name} has no memory rule; this is a guess")
    if not any(f"calls {name}, " in warning for warning in recorder.warnings):
        recorder.warn(
            f"calls {name}, which has no memory rule. What it allocates in native code is not counted, and "
            f'may exceed the upper bound. Say how many bytes with fxmem.register_memory_rule("{name}", rule).'
        )
