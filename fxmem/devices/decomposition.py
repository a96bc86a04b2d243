"""The temporaries of operations that torch writes in terms of other operations, such as `logsumexp`.

Their source is the same for every device, so running it on meta tensors shows what it allocates.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from fxmem._torch.operators import Intercept, shared_kernel
from fxmem.devices.registry import Kernels, OpCall, scratch
from fxmem.devices.sizes import nbytes, tensors_in
from fxmem.graph import NO_SCRATCH, Scratch

# These fill or copy straight into their output. Their kernels ask for the device, or read data.
_DIRECT = frozenset(
    {
        *("_to_copy", "_unsafe_view", "clone", "copy_", "lift_fresh_copy", "resize_as_"),
        *("_local_scalar_dense", "arange", "linspace", "scalar_tensor"),
        *("rand", "randint", "randn", "randperm", "full", "ones", "zeros"),
        *(f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")),
        *(f"new_{name}" for name in ("empty", "empty_strided", "full", "ones", "zeros")),
    }
)
# Only torch's own kernels are run: another library's may do anything with its arguments.
_NAMESPACES = ("aten", "torch_nn")


def temporaries(kernels: Kernels, call: OpCall) -> Scratch:
    """Return what the operation holds beyond its outputs at its own peak, if it is such an operation."""
    op, inputs = call.op, tensors_in([call.args, *call.kwargs.values()])
    if op.namespace not in _NAMESPACES or op.is_view or op.overloadpacket.__name__ in _DIRECT:
        return NO_SCRATCH
    kernel = shared_kernel(op)
    if kernel is None or torch.Tag.inplace_view in op.tags:  # the second has reshaped its argument already
        return NO_SCRATCH

    alive = weakref.WeakKeyDictionary[Any, int]()  # storage to its index in `sizes`
    known = weakref.WeakSet(tensor.untyped_storage() for tensor in inputs)
    sizes: list[int] = []
    moments: list[tuple[int, dict[int, int], Scratch]] = []  # the total, its storages' sizes, and the rest

    def handle(inner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        result = kernels.outputs(inner, args, kwargs)
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if storage not in known:
                if alive.setdefault(storage, len(sizes)) == len(sizes):
                    sizes.append(0)
                sizes[alive[storage]] = storage.nbytes()  # an `out=` argument may have grown
        held = {index: sizes[index] for index in alive.values()}
        inside = kernels.scratch(inner, args, kwargs, result)
        moments.append((sum(held.values()) + sum(inside.blocks), held, inside))
        return result

    try:
        result = Intercept(handle).run(kernel, call.args, call.kwargs)
    except RuntimeError:
        # The kernel reads a value. Such kernels work on copies of their arguments, if on anything.
        reason = f"what {op} allocates inside depends on its arguments' values"
        return scratch(unknown=sum(map(nbytes, inputs)), reason=reason)
    if not moments:
        return NO_SCRATCH

    returned = {alive[s] for s in (tensor.untyped_storage() for tensor in tensors_in(result)) if s in alive}
    peak, held, inside = max(moments, key=lambda moment: moment[0])
    blocks = [*(held[index] for index in sorted(held.keys() - returned)), *inside.blocks]
    if any(held.get(index) != sizes[index] for index in returned):
        blocks = [peak - sum(sizes[index] for index in returned)]  # later outputs take the temporaries' place
    level, _, doubt = max(moments, key=lambda moment: moment[0] + moment[2].unknown)
    libraries = tuple(sorted({name for *_, found in moments for name in found.workspaces}))
    return scratch(*blocks, unknown=level + doubt.unknown - peak, reason=doubt.reason, workspaces=libraries)
