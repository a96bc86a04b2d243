"""A weight whose kernels fxmem cannot run: its stored bytes, and the matrix that they stand for."""

from __future__ import annotations

from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem.capture.tensors.op_schema import map_arguments, tensors_in
from fxmem.capture.tensors.strides import META
from fxmem.errors import CaptureError


class PackedWeight(torch.Tensor):
    """Its views and casts stay packed, so autograd saves no more. Any other operation gets a dense copy."""

    packed: torch.Tensor
    __torch_function__ = dispatch.no_torch_function

    def __new__(cls, packed: torch.Tensor, like: torch.Tensor) -> PackedWeight:
        return dispatch.make_wrapper(cls, like.shape, like.stride(), 0, like.dtype, packed.device)

    def __init__(self, packed: torch.Tensor, like: torch.Tensor) -> None:
        self.packed = packed

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["packed"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], dtype: torch.dtype, shape: Any, stride: Any) -> Any:
        return PackedWeight(inner["packed"], _outline(shape, stride, dtype))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], dict(kwargs or {})
        if type(first) is cls and dispatch.schema(op).is_mutable:
            raise CaptureError("A quantized weight cannot be trained or changed. Train adapters, with lora=.")
        if type(first) is not cls or not (op.is_view or op is torch.ops.aten._to_copy.default):
            others = (t for t in tensors_in(args) if type(t) is not cls and t.is_floating_point())
            dtype = next((other.dtype for other in others), None)  # kernels compute in their input's
            args, kwargs = map_arguments(args, kwargs, lambda tensor: _dense(tensor, dtype))
            return op(*args, **kwargs)
        kwargs.pop("device", None)
        with dispatch.untraced():
            made = op(_outline(first.shape, first.stride(), first.dtype), *args[1:], **kwargs)
        if isinstance(made, torch.Tensor):
            return cls(first.packed, made)
        return [cls(first.packed, part) for part in made]


def _outline(shape: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    with dispatch.untraced():
        return torch.empty_strided(shape, stride, dtype=dtype, device=META)


def _dense(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if type(tensor) is not PackedWeight:
        return tensor
    with dispatch.untraced():
        stride = torch.empty_like(_outline(tensor.shape, tensor.stride(), tensor.dtype)).stride()
    return torch.ops.aten.new_empty_strided(tensor.packed, tensor.shape, stride, dtype=dtype or tensor.dtype)
