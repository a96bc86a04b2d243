"""Let Python code name the simulated GPU "cuda", while C++ knows it as `standin.GPU`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxmem._torch import cuda as private
from fxmem._torch.autograd import RUN_BACKWARD
from fxmem._torch.distributed import local_part
from fxmem.capture.cuda.optimizer_state import Factories
from fxmem.capture.cuda.real_tensors import RealTensors
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.tensors.standin import GPU, HOST, StandIn

_Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_Tensor: Any = Tensor  # for its descriptors
_DEVICE = _Tensor.device.__get__
_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Bool": torch.bool,
}


def on_gpu(item: Any) -> bool:
    """Say whether `item` is a stand-in on the simulated GPU, or a DTensor of one."""
    if type(item) is not StandIn:
        item = local_part(item)
    return type(item) is StandIn and item._fxmem.allocation.device is GPU


def names_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return device.partition(":")[0] == "cuda" if isinstance(device, str) else type(device) is int


def _answering(answer: Any) -> _Handler:
    return lambda function, args, kwargs: answer if on_gpu(args[0]) else function(*args, **kwargs)


class Placement(TorchFunctionMode):
    """Translates devices on their way into torch, and on their way out.

    A mode is off inside the calls that it handles. Code there sees `GPU` and passes it on, which C++ accepts.
    """

    def __init__(self, recorder: Recorder, device: torch.device, real: RealTensors | None) -> None:
        super().__init__()
        self._recorder = recorder
        self._cuda_device = device
        self._real = real
        self._pass_on = Factories(recorder).call
        self._handlers: dict[Any, _Handler] = {
            _DEVICE: _answering(device),
            _Tensor.is_cuda.__get__: _answering(True),
            _Tensor.is_cpu.__get__: _answering(False),
            Tensor.get_device: _answering(device.index),
            torch.get_device: _answering(device.index),
            Tensor.to: self._to,
            Tensor.cuda: self._cuda,
            Tensor.type: self._type,
            Tensor.pin_memory: lambda function, args, kwargs: args[0],  # host memory is not counted
            Tensor.is_pinned: lambda function, args, kwargs: False,
            torch.device: _named_device,
            private.PARSE_TO: lambda function, args, kwargs: function(*args, **kwargs),
            **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), self._from_data),
            **dict.fromkeys((Tensor.new_tensor, Tensor.new), self._from_data_like),
        }
        if hasattr(torch.nn.functional, "linear_cross_entropy"):  # it chooses its chunks by the device
            self._handlers[torch.nn.functional.linear_cross_entropy] = self._from_inside
        self._special = {*self._handlers, *private.factories()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and self._real is None and func not in self._special:
            return func(*args)
        # Checkpointing must get the answer that it gets inside an operation, where this mode is off.
        if func == _DEVICE and sys._getframe(1).f_code is private.CHECKPOINT_CHECK:
            return func(*args)
        if self._real is None:
            return self._call(func, args, kwargs or {})
        return self._real.call(self._call, func, args, kwargs or {})

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handler = self._handlers.get(func)
        if handler is not None:
            return handler(func, args, kwargs)
        if not kwargs:
            return func(*args, device=GPU) if names_cuda(private.default_device(func)) else func(*args)
        device = kwargs.get("device")
        if self._wants_gpu(private.default_device(func) if device is None else device):
            kwargs = {**kwargs, "device": GPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return self._pass_on(func, args, kwargs)

    def _wants_gpu(self, device: Any) -> bool:
        if device is not self._cuda_device and names_cuda(device):
            index = device if type(device) is int else torch.device(device).index
            if index not in (None, self._cuda_device.index):
                self._recorder.warn(f"uses cuda:{index}; everything was counted on one GPU.")
            return True
        return device is self._cuda_device or device == GPU

    def _from_inside(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self:
            return torch.overrides.redispatch_function(function, (), args, kwargs)

    def _to(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, *rest = args
        if not tensor.is_cuda:  # one that really is on a GPU stays there, with no copy
            if rest and self._wants_gpu(rest[0]):
                rest[0] = GPU
            elif self._wants_gpu(kwargs.get("device")):
                kwargs = {**kwargs, "device": GPU}
        return function(tensor, *rest, **kwargs)

    def _cuda(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = args[1] if len(args) > 1 else kwargs.get("device")
        if device is not None and not self._wants_gpu(device):
            raise RuntimeError("Invalid device, must be cuda device")
        layout = kwargs.get("memory_format", torch.preserve_format)
        return args[0].to(args[0].device if args[0].is_cuda else GPU, memory_format=layout)

    def _type(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`Tensor.type` names a device together with a dtype: "torch.cuda.FloatTensor"."""
        tensor, kind = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
        if kind is None:
            return function(tensor).replace("torch.", "torch.cuda.") if on_gpu(tensor) else function(tensor)
        name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
        module, _, short = name.removesuffix("Tensor").rpartition(".")
        if short not in _DTYPES or tensor.is_cuda:
            return function(*args, **kwargs)
        return tensor.to(GPU if module == "torch.cuda" else HOST, _DTYPES[short])

    def _from_data(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Python data becomes a tensor on the host, where the recorder first sees it, and is then moved."""
        device = kwargs.get("device")
        kwargs = {name: item for name, item in kwargs.items() if name != "pin_memory"}
        if not self._wants_gpu(private.default_device(function) if device is None else device):
            return self._pass_on(function, args, kwargs)
        if any(isinstance(item, Tensor) for item in (*args[-1:], kwargs.get("data"), kwargs.get("obj"))):
            return function(*args, **{**kwargs, "device": GPU})
        needs_gradient = kwargs.pop("requires_grad", False)
        return function(*args, **{**kwargs, "device": HOST}).to(GPU).requires_grad_(bool(needs_gradient))

    def _from_data_like(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not on_gpu(args[0]) or kwargs.get("device") is not None:
            return self._from_data(function, args, kwargs)
        if function is Tensor.new_tensor:
            return self._from_data(function, args, {**kwargs, "device": GPU})
        return function(*args, **kwargs).to(GPU)


@contextlib.contextmanager
def cuda_placement(recorder: Recorder, device: torch.device, has_real: bool) -> Iterator[None]:
    """Turn the translation on for this thread, and let optimizers and clipping take stand-ins as lists.

    `has_real` says that the process may hold tensors on a real GPU.
    """
    real = RealTensors(recorder.loader) if has_real else None
    mode = Placement(recorder, device, real)

    def in_mode() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if private.is_active(mode) else mode

    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        # `backward` is itself a call that the mode handles, and hooks and recomputation run inside it.
        with in_mode():
            return original(*args, **kwargs)

    def run_inside(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with in_mode(), torch.no_grad():
            return private.python_kernel(op)(*args, **kwargs)

    def make_wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **({**kwargs, "device": GPU} if names_cuda(kwargs.get("device")) else kwargs))

    recorder.device_names = in_mode
    recorder.opened["torch_nn"] = run_inside  # the chunked loss, which is Python with branches for CUDA

    with contextlib.ExitStack() as stack:
        for classes in private.foreach_classes():
            if StandIn not in classes:
                classes.append(StandIn)
                stack.callback(classes.remove, StandIn)
        stack.enter_context(for_this_thread(*RUN_BACKWARD, run_backward))
        stack.enter_context(for_this_thread(*private.MAKE_WRAPPER, make_wrapper))
        if real is not None:
            stack.enter_context(real.in_custom_functions())
        stack.enter_context(mode)
        yield


def _named_device(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A bare index is a GPU's, also where torch was built without CUDA."""
    return function("cuda", *args) if len(args) == 1 and type(args[0]) is int else function(*args, **kwargs)
