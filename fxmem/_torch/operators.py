"""Private APIs that tell what an operation is and reach its kernels."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxmem._torch.dispatch import Mode, python_dispatch_on

_C: Any = torch._C
_EXPLICIT = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# How the dispatcher lists a kernel that is a Python function. It knows no file for one.
_IN_PYTHON = re.compile(r"^(\w+)(?:\[alias\])?: registered at (?:/dev/null|.*\.py):\d+ :: \(none\)", re.M)

forbid_data_pointer = _C._set_throw_on_mutable_data_ptr


def name_of(op: Any) -> str:
    """Return "aten::add_" for `aten.add_.Tensor`."""
    return op._schema.name


def is_mutating(op: Any) -> bool:
    """Whether the operation writes to an argument, in place or through `out=`."""
    return op._schema.is_mutable


def has_own_dispatch(kind: type[torch.Tensor]) -> bool:
    """Whether a tensor class answers operations itself, as wrappers and proxies do."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unwrapped_triton() -> contextlib.AbstractContextManager[None]:
    """Make `wrap_triton` launch its kernel directly in this thread, not through a higher-order operator."""
    return torch._library.triton.set_wrap_triton_enabled(False)


def overloads_of(op: object) -> list[Any]:
    """Return the overloads that an overload, a packet, a custom operation or "namespace::name" stands for."""
    if isinstance(op, torch._library.custom_ops.CustomOpDef):
        op = op._opoverload
    elif isinstance(op, str) and (match := re.fullmatch(r"(\w+)::(\w+)(?:\.(\w+))?", op.strip())):
        op = torch.ops
        for part in filter(None, match.groups()):
            op = getattr(op, part, None)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, torch._ops.OpOverload) else []


def _first_key(op: Any, *keys: str) -> str | None:
    known = _C._dispatch_has_kernel(op.name())
    return next(
        (key for key in keys if known and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)), None
    )


def shared_kernel(op: Any) -> Callable[..., Any] | None:
    """Return the kernel of an operation that is written once, in other operations, for every device."""
    key = _first_key(op, "CPU", *_EXPLICIT, "CompositeImplicitAutograd")
    return None if key is None or key == "CPU" else functools.partial(op._op_dk, _C._dispatch_key_parse(key))


def python_kernel(op: Any, device_type: str) -> Callable[..., Any] | None:
    """Return the operation's kernel for "cpu" or "cuda", if it is written in Python."""
    key = _first_key(op, device_type.upper(), *_EXPLICIT)
    if key is None or key not in _IN_PYTHON.findall(_C._dispatch_dump(op.name())):
        return None
    backend = _C._dispatch_key_parse(device_type.upper())
    return functools.partial(torch.library.get_kernel(op, backend).call_boxed, _C.DispatchKeySet(backend))


class Intercept(Mode):
    """Hands each operation to `handle(op, args, kwargs)`, also inside another mode's handler."""

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], Mapping[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(op, args, kwargs or {})

    def run(self, kernel: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        with python_dispatch_on(), self:
            return kernel(*args, **kwargs)


def gradient_types(node: Any) -> list[tuple[list[int], torch.dtype]]:
    """Return the shape and dtype of each gradient that an autograd node takes."""
    return [(each.shape, each.dtype) for each in node._input_metadata]
