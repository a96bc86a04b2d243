"""Copy the calls with which an optimizer's first step makes its state. They differ only in the parameter."""

from __future__ import annotations

import sys
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem._torch.rewrite import function_modes
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.tensors.standin import StandIn, laid_out
from fxmem.graph import Category, Operation, Phase, Storage

_FACTORIES = (torch.zeros_like, torch.tensor)


class Factories:
    """Makes the calls that a function mode passes on."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._known: dict[Any, tuple[Any, ...]] = {}

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, tracker = self._recorder, self._recorder.tracker
        if (key := self._key(function, args, kwargs)) is None:
            return function(*args, **kwargs)
        if key not in self._known:
            first, result = len(tracker.operations), function(*args, **kwargs)
            if type(result) is StandIn and not result.requires_grad and len(tracker.operations) == first + 1:
                made = result._fxmem.allocation
                if tracker.last.allocates == (made.storage,):
                    facts = made.device, made.value, made.most_set, made.origin, made.storage.name
                    self._known[key] = tracker.last, result._fxmem.layout, *facts
            return result
        op, layout, device, value, most_set, origin, name = self._known[key]
        tracker.settle()
        storage = Storage(layout.nbytes, Category.TEMPORARIES, layout.meta, op.site, name)
        allocation = recorder.allocate(storage, device, value)
        allocation.most_set, allocation.origin = most_set, origin
        reads = op.reads and (args[0]._fxmem.allocation.storage,)
        tracker.append(Operation(op.target, op.phase, op.site, reads, (), (storage,), op.scratch))
        return laid_out(allocation, layout)

    def _key(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, calls = self._recorder, self._recorder.call_stack
        if calls.outside is not Phase.OPTIMIZER or recorder.builder or function not in _FACTORIES:
            return None
        if calls.stack or len(args) != 1 or dispatch.count_modes() != 1 or function_modes():
            return None
        if torch.is_grad_enabled() or dispatch.current_autograd_node() or recorder.autograd_info:
            return None
        (given,) = args
        if type(given) is StandIn and function is torch.zeros_like:
            given = given._fxmem.layout.exact, given._fxmem.allocation.storage.counted
        elif type(given) is not float or given:
            return None
        site = calls.site(sys._getframe(2), None)
        return function, given, *kwargs.items(), site.file, site.line, torch.get_default_dtype()
