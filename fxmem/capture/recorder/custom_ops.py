"""Operations of other libraries that have no memory rule: count what their Python shows, and say so."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fxmem._torch import operators
from fxmem._torch.dispatch import untraced
from fxmem.capture.recorder.data_dependent import Guesser
from fxmem.capture.tensors.op_schema import Invocation, map_arguments, map_tensors, tensors_in
from fxmem.capture.tensors.standin import HOST, StandIn, laid_out
from fxmem.devices.sizes import nbytes
from fxmem.errors import InputError
from fxmem.graph import NO_SCRATCH, Scratch

# Operations that torch itself defines, or fxmem.
_OWN = frozenset(
    {"aten", "prim", "prims", "torch_nn", "mkldnn", "quantized", "inductor", "fsdp", "_dtensor", "fxmem"}
)


def lacks_rule(recorder: Any, op: Any) -> bool:
    namespace = op.namespace
    return not (namespace in _OWN or "c10d" in namespace or recorder.shapes.kernels.has_rule(op))


class _NoGuessing(Guesser):
    """Ends a kernel that looks at unknown values: what it does with guessed ones could take any time."""

    def _guess(self, text: str) -> None:
        raise RuntimeError(text)


def try_kernel(recorder: Any, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Record as much of a kernel that is written in Python as runs on stand-ins.

    One that launches Triton kernels and runs to its end is known in full, as torch's own attention is, and
    its result is returned. Otherwise what it made is dropped, and the answer is NotImplemented.
    """
    kernel = operators.python_kernel(op, "cpu" if recorder.device is HOST else "cuda")
    if kernel is None:
        return NotImplemented
    values: dict[Any, Any] = {}
    originals: dict[int, Any] = {}
    namespaces: set[str] = set()

    def twin(tensor: Any) -> Any:
        handle = recorder.handle_of(tensor)
        result = laid_out(handle.allocation, handle.layout)
        result._fxmem.node = handle.node
        return result

    def sealed(result: Any) -> Any:
        """A stand-in's address is null, so the kernel must end before it hands one to native code."""
        for tensor in tensors_in(result):
            if type(tensor) is StandIn:
                operators.forbid_data_pointer(tensor)
        return result

    def argument(tensor: Any) -> Any:
        result = sealed(twin(tensor))
        values[result._fxmem.allocation], originals[id(result)] = result._fxmem.allocation.value, tensor
        return result

    def run(inner: Any, args: Any, kwargs: Any) -> Any:
        namespaces.add(inner.namespace)
        return sealed(inner(*args, **kwargs))

    arguments = map_arguments(args, kwargs, argument)
    guesser, recorder.guesser = recorder.guesser, _NoGuessing(recorder.guesser.scenario, False)
    try:
        with recorder, recorder.device_names(), torch.no_grad():
            result = operators.Intercept(run).run(kernel, *arguments)
    except InputError:  # of a user's rule
        raise
    except Exception:
        result = NotImplemented
    finally:
        recorder.guesser = guesser
    if result is not NotImplemented and ("fxmem" in namespaces or op.namespace == "torch_attn"):
        return map_tensors(result, lambda t: originals[id(t)] if id(t) in originals else twin(t))
    for allocation, value in values.items():  # the operation itself comes next, and writes them
        allocation.value = value
    return NotImplemented


def ruled_scratch(recorder: Any, invocation: Invocation) -> Scratch:
    """Return the scratch space of an operation that reads values. Its rule gets no outputs."""
    op, kernels = invocation.operator.op, recorder.shapes.kernels
    if not kernels.has_rule(op) or recorder.device_of(invocation) is not recorder.device:
        return NO_SCRATCH
    with untraced():
        metas = map_arguments(
            invocation.args, invocation.kwargs, lambda t: recorder.handle_of(t).layout.fresh()
        )
        return kernels.scratch(op, *metas, None)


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
