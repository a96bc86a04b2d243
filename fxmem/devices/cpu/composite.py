"""Operations whose kernel only calls other operations: run it on meta tensors, and watch."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from fxmem._torch.cpu import is_composite, name_of, run_composite
from fxmem.devices.cpu.rules import Allocations, tensors_in
from fxmem.devices.kernels import Kernels
from fxmem.graph import Scratch

# These fill or copy straight into their output. Their kernels ask for the device, or read data.
_DIRECT = frozenset(
    {
        *(
            "_to_copy",
            "_unsafe_view",
            "clone",
            "copy_",
            "lift_fresh_copy",
            "resize_as_",
            "_local_scalar_dense",
        ),
        *(
            "arange",
            "linspace",
            "scalar_tensor",
            "rand",
            "randint",
            "randn",
            "randperm",
            "full",
            "ones",
            "zeros",
        ),
        *(f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")),
        *(f"new_{name}" for name in ("empty", "empty_strided", "full", "ones", "zeros")),
    }
)
# Only torch's own kernels are run: another library's may do anything with its arguments.
_NAMESPACES = ("aten", "torch_nn")


def temporaries(kernels: Kernels, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int | Scratch:
    """Return what the kernel holds beyond its outputs; nothing if the CPU has a kernel of its own."""
    if op.namespace not in _NAMESPACES or op.is_view or name_of(op) in _DIRECT or not is_composite(op):
        return 0
    if torch.Tag.inplace_view in op.tags:
        return 0  # it has already reshaped its argument, and would do so again
    allocations = Allocations()
    sizes = {
        id(t.untyped_storage()): t.untyped_storage().nbytes() for t in tensors_in([args, *kwargs.values()])
    }
    watchers = []
    reasons: list[str] = []

    def release(key: int) -> None:
        allocations.free(sizes.pop(key))

    def handle(inner: Any, inner_args: tuple[Any, ...], inner_kwargs: Mapping[str, Any]) -> Any:
        result = kernels.outputs(inner, inner_args, inner_kwargs)
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            key = id(storage)
            if key not in sizes:
                watchers.append(weakref.ref(storage, lambda _, key=key: release(key)))  # type: ignore[misc]
            allocations.keep(storage.nbytes() - sizes.get(key, 0))  # an `out=` call may have resized it
            sizes[key] = storage.nbytes()
        scratch = kernels.scratch(inner, inner_args, inner_kwargs, result)
        allocations.borrow(*scratch.blocks, unknown=scratch.unknown)
        reasons.extend([scratch.reason] * bool(scratch.unknown))
        return result

    try:
        result = run_composite(op, args, kwargs, handle)
    except RuntimeError:
        # The kernel reads a value. Such kernels work on copies of their arguments, if on anything.
        unknown = sum(t.numel() * t.itemsize for t in tensors_in([args, *kwargs.values()]))
        return Scratch(unknown=unknown, reason=f"what {op} allocates inside depends on its arguments' values")
    extra = allocations.peak - allocations.live
    del result  # it had to outlive the line above
    return (
        Scratch((extra,), allocations.bound - allocations.peak, reasons[0])
        if allocations.bound > allocations.peak
        else extra
    )
