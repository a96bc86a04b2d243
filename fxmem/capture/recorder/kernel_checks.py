"""Mistakes that real kernels refuse and meta kernels let pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fxmem._torch.dispatch import untraced
from fxmem.capture.tensors.op_schema import Invocation, Operator

_LARGEST_CHECKED = 2**24  # bytes; indices that take more to compute are not worth it

# Operations whose tensor arguments must all have one dtype, on the CPU and on CUDA.
_ONE_DTYPE = {"mm", "bmm", "mv", "dot", "addmm", "addbmm", "baddbmm", "addmv", "_trilinear", "convolution"}
_ONE_DTYPE |= {"binary_cross_entropy", "grid_sampler_2d", "grid_sampler_3d", "_prelu_kernel"}
# Norms take weights of the input's dtype, or float32 weights with a 16-bit input.
_NORMS = {"native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm"}
_CLASS_LOSSES = {"nll_loss_forward", "nll_loss2d_forward"}


def check_layouts(operator: Operator, args: tuple[Any, ...], metas: list[torch.Tensor]) -> None:
    """Raise as a real kernel would for these arguments, whose tensors are `metas`."""
    name, dtypes = operator.name, [meta.dtype for meta in metas]
    if name in _CLASS_LOSSES and dtypes[1] not in (torch.int64, torch.uint8):
        raise RuntimeError("class targets must have dtype int64")
    # Overloads with a dtype or an output of their own may mix.
    if (name in _ONE_DTYPE or name in _NORMS) and operator.op is operator.op.overloadpacket.default:
        widens = name in _NORMS and dtypes[0] in (torch.float16, torch.bfloat16)
        if not set(dtypes) <= {dtypes[0], torch.float32 if widens else dtypes[0]}:
            raise RuntimeError("the tensors must have the same dtype")
    if name == "convolution":
        image, weight, transposed, groups = args[0], args[1], args[6], args[8]
        channels = weight.size(0) if transposed else weight.size(1) * groups
        if image.dim() == weight.dim() and image.size(1) != channels:
            raise RuntimeError(f"expected an input with {channels} channels, not {image.size(1)}")


class _Indices(NamedTuple):
    count: Callable[[Any], int]  # from the arguments: how many entries they choose from
    entries: str
    ignored: int | None = None  # position of an argument that names an index to skip


def _along_dim(args: Any) -> int:
    return args[0].size(args[1]) if args[0].dim() else 1


_ROWS = _Indices(lambda args: args[0].size(0), "rows of the embedding")
_CLASSES = _Indices(lambda args: args[0].size(min(1, args[0].dim() - 1)), "classes", ignored=4)
_ALONG = _Indices(_along_dim, "entries")
INDICES = {
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only"), _ROWS),
    **dict.fromkeys(_CLASS_LOSSES, _CLASSES),
    **dict.fromkeys(("gather", "index_select", "scatter", "scatter_"), _ALONG),
}


def check_indices(invocation: Invocation) -> None:
    """Raise if the indices of a call are known, and one is out of range."""
    args, rule = invocation.args, INDICES[invocation.operator.name]
    handle = invocation.handles[1]  # in each of these calls the indices are the second tensor
    value = handle.allocation.value
    if value is None or value.doubt or value.cost > _LARGEST_CHECKED:
        return
    count = rule.count(args)
    try:
        indices = value.read(handle.meta)
    except NotImplementedError:  # they come from an operation that the CPU lacks
        return
    with untraced():
        wrong = (indices.long() < 0) | (indices.long() >= count)
        if rule.ignored is not None:
            wrong &= indices != args[rule.ignored]
        if wrong.any():
            raise IndexError(f"index {int(indices[wrong][0])} is out of range for the {count} {rule.entries}")
