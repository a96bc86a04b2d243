"""Stand-ins: tensors that autograd and user code take for real ones, and that hold no data."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem.capture.tensors.lazy_values import Value
from fxmem.capture.tensors.op_schema import map_arguments
from fxmem.capture.tensors.strides import Layout
from fxmem.errors import CaptureError
from fxmem.graph import Phase, Storage

HOST = torch.device("cpu")
# The simulated GPU, as C++ sees it. A CUDA device would make autograd look for a driver. The index is
# enough for `options()` to carry the placement along, and for `.cpu()` to copy.
GPU = torch.device("cpu", 0)
_SCALAR = 8  # bytes


class Allocation:
    """What all stand-ins of one storage hold. The storage is released when this object dies."""

    __slots__ = ("__weakref__", "device", "most_set", "origin", "recorder", "storage", "value")

    def __init__(self, recorder: Any, storage: Storage, device: torch.device, value: Value | None) -> None:
        self.recorder = recorder
        self.storage = storage
        self.device = device
        self.value = value
        self.most_set: int | None = None  # no more of its elements than this are other than zero
        self.origin: Any = None  # the `call_stack.OpContext` that made it


class Handle:
    """What the recorder knows of one tensor."""

    __slots__ = ("allocation", "layout", "meta", "node")

    def __init__(self, allocation: Allocation, layout: Layout) -> None:
        self.allocation = allocation
        self.layout = layout
        self.meta = layout.meta
        self.node: Any = None  # the `graph_builder.Entry` that gave it last


class StandIn(torch.Tensor):
    """A tensor with a shape, strides and a dtype, and a `Handle` in place of data."""

    _fxmem: Handle
    __torch_function__ = dispatch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # The recorder takes every call during a capture, so this one outlived it, in a global cache say.
        args, kwargs = map_arguments(args, kwargs or {}, _left_behind)
        return op(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        return dispatch.get_data(self)

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        source = source.detach()
        dispatch.set_data(self, source)
        self._fxmem = source._fxmem  # type: ignore[attr-defined]

    def _contents(self) -> torch.Tensor:
        recorder = self._fxmem.allocation.recorder
        if not recorder.active:
            return _left_behind(self)
        try:
            recorder.busy = True
            return recorder.guesser.read(self._fxmem)
        finally:
            recorder.busy = False

    def item(self) -> Any:
        """Adam reads each parameter's count twice a step. That allocates nothing, and is not recorded."""
        allocation = self._fxmem.allocation
        recorder, value = allocation.recorder, allocation.value
        is_count = (
            value and not value.doubt and allocation.storage.nbytes <= _SCALAR and value.cost <= _SCALAR
        )
        if value and is_count and allocation.device is HOST and not self._fxmem.layout.shape:
            calls = recorder.call_stack
            if calls.outside is Phase.OPTIMIZER and not calls.stack and dispatch.count_modes() == 1:
                recorder.guesser.asked += 1
                return value.number(self._fxmem.layout)
        return super().item()

    def tolist(self) -> Any:
        contents = self._contents()
        with dispatch.untraced():
            return contents.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        contents = self._contents()
        with dispatch.untraced():
            return contents.clone().numpy()

    def _as_number(self, name: str) -> Any:
        with dispatch.python_dispatch_on():
            return getattr(super(), name)()

    __bool__ = functools.partialmethod(_as_number, "__bool__")  # type: ignore[assignment]
    __complex__ = functools.partialmethod(_as_number, "__complex__")  # type: ignore[assignment]
    __float__ = functools.partialmethod(_as_number, "__float__")  # type: ignore[assignment]
    __index__ = functools.partialmethod(_as_number, "__index__")  # type: ignore[assignment]
    __int__ = functools.partialmethod(_as_number, "__int__")  # type: ignore[assignment]

    def __format__(self, spec: str) -> str:
        # An integer may become a key. A bare float is only printed, and reading it would be a guess.
        is_read = self.dim() == 0 and (spec or not self.is_floating_point())
        return format(self.item(), spec) if is_read else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StandIn(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __coerce_same_metadata_as_tangent__(self, *_: Any) -> torch.Tensor:
        return self  # a compiled backward expects a plain tensor

    def __copy__(self) -> torch.Tensor:
        return self._dressed(self.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._dressed(self.detach().clone())

    def _dressed(self, copy: torch.Tensor) -> torch.Tensor:
        copy.requires_grad_(self.requires_grad)
        vars(copy).update({name: item for name, item in vars(self).items() if name != "_fxmem"})
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise CaptureError("A tensor under analysis has no data to save. Leave saving out of the step.")


def stand_in(allocation: Allocation, meta: torch.Tensor) -> StandIn:
    """Return a new stand-in for the part of `allocation` that `meta` describes."""
    with dispatch.untraced():
        layout = Layout(meta)
    return laid_out(allocation, layout)


def laid_out(allocation: Allocation, layout: Layout) -> StandIn:
    tensor = dispatch.make_wrapper(
        StandIn, layout.shape, layout.stride, layout.offset, layout.dtype, allocation.device
    )
    tensor._fxmem = Handle(allocation, layout)
    return tensor


def alias_of(base: torch.Tensor, allocation: Allocation, layout: Layout) -> StandIn:
    """Return a stand-in for a view of `base`, whose storage `allocation` is."""
    if torch.is_inference_mode_enabled() and not base.is_inference():
        with torch.inference_mode(False):  # a view of a normal tensor is a normal tensor
            view = laid_out(allocation, layout)
    else:
        view = laid_out(allocation, layout)
    if type(base) is StandIn:
        dispatch.share_storage(view, base)
    if layout.is_conj:
        dispatch.set_conjugate(view, True)
    return view


def _left_behind(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, StandIn):
        return tensor
    value = tensor._fxmem.allocation.value
    if value is None or value.doubt:
        raise CaptureError(
            "This tensor was made while fxmem analysed a step, and has no data. A hook, a global cache or "
            "another thread took it from there: drop it."
        )
    return value.read(tensor._fxmem.meta)
