"""Quantized weights and states: tensor subclasses around plain tensors, and kernels written in Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem.capture.tensors.op_schema import tensors_in
from fxmem.capture.tensors.standin import StandIn

# Their CPU kernels are Python that dequantizes a whole state; their CUDA kernels allocate nothing.
# Source: bitsandbytes 0.50, backends/cpu/ops.py and backends/cuda/ops.py.
PYTHON_ON_THE_CPU = frozenset(
    {"bitsandbytes::optimizer_update_8bit_blockwise", "bitsandbytes::optimizer_update_32bit"}
)
# These choose the dtypes of their states whatever the weights' are.
QUANTIZING_LIBRARIES = ("bitsandbytes.", "torchao.")


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Return the plain tensors that hold a tensor's data: itself, unless it is a wrapper."""
    if not dispatch.is_wrapper_subclass(tensor):
        return [tensor]
    return [t for name in tensor.__tensor_flatten__()[0] for t in inner_tensors(getattr(tensor, name))]


def rewrapped(tensor: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return a wrapper like `tensor` around its converted inner tensors."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: convert(getattr(tensor, name)) for name in names}
    if isinstance(context, dict):
        with dispatch.untraced():
            device = inner[names[0]].device
        context = {key: _on(device, item) for key, item in context.items()}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def _on(device: torch.device, item: Any) -> Any:
    """torchao's NF4 tensor takes its device from a record in its context, not from its inner tensors."""
    is_record = dataclasses.is_dataclass(item) and isinstance(getattr(item, "device", None), torch.device)
    return dataclasses.replace(item, device=device) if is_record else item


def wrapper_of_stand_ins(args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the class of the first argument that wraps stand-ins, and so knows what the call does."""
    for tensor in tensors_in([*args, *kwargs.values()]):
        if dispatch.is_wrapper_subclass(tensor) and any(type(t) is StandIn for t in inner_tensors(tensor)):
            return type(tensor)
    return None
