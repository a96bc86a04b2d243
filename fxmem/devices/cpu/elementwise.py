"""Elementwise operations. On the CPU, TensorIterator casts by copying whole operands (TensorIterator.cpp)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxmem._torch.operators import is_mutating, shared_kernel
from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import converted, copied, empty, nbytes, tensors_in

_SELECTORS = ("condition", "mask")  # read as they are


def applies_to(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags and shared_kernel(op) is None


def promotion(call: OpCall) -> int:
    """Copies of the operands in the common dtype, and of an output that has another."""
    if not isinstance(call.result, Tensor):
        return 0
    operands = [
        value
        for name, value in call.arguments.items()
        if isinstance(value, Tensor)
        and name not in _SELECTORS
        and not (name in call.kwargs and value is call.result)
    ]
    if not operands:
        return 0
    common = call.result.dtype
    if common == torch.bool or is_mutating(call.op):
        common = _common_dtype(operands, call.arguments.get("other"))
    copies = sum(converted(tensor, common) for tensor in tensors_in(operands))
    return copies + (0 if call.result.dtype == torch.bool else converted(call.result, common))


def iterated(dtype: torch.dtype, *operands: Tensor) -> Tensor:
    """TensorIterator's output: dense, in the order of the first operand whose strides decide."""
    shape = torch.broadcast_shapes(*(operand.shape for operand in operands))
    if all(operand.shape == shape and operand.is_contiguous() for operand in operands):
        return empty(shape, dtype)
    layouts = [operand.expand(shape).stride() for operand in operands]

    def outer(a: int, b: int) -> int:
        for strides in layouts:
            if strides[a] and strides[b] and (strides[a] != strides[b] or shape[a] > shape[b]):
                return -1 if strides[a] < strides[b] else 1
        return 0

    order = list(reversed(range(len(shape))))  # innermost first, by `reorder_dimensions`' insertion sort
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            comparison = outer(order[other], order[moving])
            if comparison < 0:
                break
            if comparison > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return torch.empty_permuted(shape, order[::-1], dtype=dtype, device="meta")


@CPU.outputs_of(
    "elu_backward", "hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "softplus_backward"
)
def _like_the_gradient(call: OpCall) -> Tensor:
    """Their meta kernels follow the input's strides instead."""
    gradient, other = tensors_in(call.args)
    return iterated(torch.result_type(gradient, other), gradient, other)


@CPU.outputs_of("pow", "xlogy")
def _power(call: OpCall) -> Tensor:
    result, operands = call.meta(), list(tensors_in(call.args))
    if not isinstance(call.first, Tensor):
        return empty(result.shape, result.dtype)
    return iterated(result.dtype, *operands) if len(operands) == 2 else result


@CPU.scratch_of("gelu_backward")
def _gelu_backward(call: OpCall) -> int:
    """oneDNN takes the exact form on a contiguous input, and wants its tensors in one layout."""
    in_onednn = (
        call.approximate == "none" and call.self.dtype in call.machine.onednn and call.self.is_contiguous()
    )
    return copied(call.first, call.result) if in_onednn else 0


@CPU.scratch_of("cat")
def _concatenation(call: OpCall) -> int:
    """An input of another dtype gets to its place through a copy, one input at a time."""
    return max((nbytes(t) for t in call.tensors if t.dtype != call.result.dtype), default=0)


def _common_dtype(operands: list[Tensor], other: Any) -> torch.dtype:
    leader = operands[0]
    for operand in [*operands[1:], *([other] if isinstance(other, (int, float, complex)) else [])]:
        dimensioned = leader.dim() > 0 or (isinstance(operand, Tensor) and operand.dim() > 0)
        leader = torch.empty((1,) * dimensioned, dtype=torch.result_type(leader, operand), device="meta")
    return leader.dtype
