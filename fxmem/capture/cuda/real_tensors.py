"""Stand-ins for the tensors on a real GPU that a step reaches by itself, through a closure or a global.

A host tensor can stay in a call until the recorder meets it. One on a GPU cannot: on the way it would get
the real GPU's autocast and kernels, and autograd would refuse a stand-in as its gradient.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxmem._torch import cuda as private
from fxmem.capture.recorder.to_standins import Loader
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.sandbox.swap import Role
from fxmem.capture.tensors.standin import StandIn
from fxmem.graph import Category

_ROLE = Role(Category.INPUTS, "tensor from outside the model")
# Looking at a tensor does not make it a part of the step.
_LOOKS = frozenset(
    {
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.element_size, Tensor.__len__),
        *(Tensor.is_floating_point, Tensor.is_contiguous, Tensor.get_device, Tensor.untyped_storage),
        *(
            attribute.__get__
            for name, attribute in vars(private.TensorBase).items()
            if isinstance(attribute, types.GetSetDescriptorType)
            and name not in ("T", "mT", "H", "mH", "real", "imag", "data")  # these are views
        ),
    }
)
# Python chose these methods by the real tensor's class.
_OVERRIDDEN: dict[Any, Any] = {
    vars(private.TensorBase)["data"].__set__: vars(StandIn)["data"].__set__,
    **{
        getattr(Tensor, name): getattr(StandIn, name)
        for name, member in vars(StandIn).items()
        if isinstance(member, types.FunctionType) and hasattr(Tensor, name)
    },
}


class RealTensors:
    """The step keeps holding the real tensors, and each call gets their stand-ins."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._stand_ins: dict[int, Tensor] = {}  # by id of the real tensor
        self._originals: dict[int, Tensor] = {}  # by id of the stand-in

    def call(self, run: Callable[..., Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return `run(function, args, kwargs)` with stand-ins among the arguments."""
        if function in _LOOKS and id(args[0]) not in self._stand_ins:
            return run(function, args, kwargs)
        with private.no_function_modes():
            swapped = self._swapped(args)
            kwargs = {name: self._swapped(item) for name, item in kwargs.items()}
        if function in _OVERRIDDEN and swapped[0] is not args[0]:
            function = _OVERRIDDEN[function]
        result = run(function, swapped, kwargs)
        return self._originals.get(id(result), result)  # `owner.total += 1` assigns the result

    def _swapped(self, item: Any) -> Any:
        kind = type(item)
        if kind is tuple or kind is list:
            return kind(map(self._swapped, item))
        if (kind is not Tensor and kind is not nn.Parameter) or not item.is_cuda:
            return item
        if id(item) not in self._stand_ins:
            self._loader.foreign(item)  # refuses one that is part of a real graph
            with torch.inference_mode(False):  # it outlives the block that first uses it
                stand_in = self._loader.load(item, _ROLE, None)
            self._stand_ins[id(item)], self._originals[id(stand_in)] = stand_in, item
        return self._stand_ins[id(item)]

    @contextlib.contextmanager
    def in_custom_functions(self) -> Iterator[None]:
        """Swap the arguments of `autograd.Function.apply` too, which no function mode sees."""
        owner: Any = torch.autograd.Function
        apply = vars(owner)["apply"]
        calls = types.SimpleNamespace(
            apply=lambda cls, args, kwargs: apply.__get__(None, cls)(*args, **kwargs)
        )
        try:
            # An `apply` that was bound beforehand still ties a real tensor to the graph, and autograd would
            # then go on in that GPU's thread, which has none of this thread's patches.
            with for_this_thread(calls, "apply", self.call), torch.autograd.set_multithreading_enabled(False):
                owner.apply = classmethod(lambda cls, *args, **kwargs: calls.apply(cls, args, kwargs))
                yield
        finally:
            owner.apply = apply
            self._stand_ins.clear()
            self._originals.clear()
