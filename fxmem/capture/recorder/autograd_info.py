"""What only a user's own step needs on record: its lines, and what autograd does with each operation."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem.capture.stack_trace import CallStack, is_installed, is_users, runs_the_step
from fxmem.capture.tensors.op_schema import Invocation, tensors_in
from fxmem.capture.tensors.standin import Handle
from fxmem.graph import Operation, Site

_MODULE_CALL = torch.nn.modules.module.__file__


@functools.cache
def _is_own(filename: str) -> bool:
    return is_users(filename) and not is_installed(filename)


def _loop_line(frame: FrameType | None) -> Site | None:
    """Return the innermost line of the user's that is inside the step and outside every module's call."""
    found = None
    while frame is not None and not runs_the_step(frame):
        filename = frame.f_code.co_filename
        if filename == _MODULE_CALL:
            found = None
        elif found is None or (_is_own(filename) and not _is_own(found.f_code.co_filename)):
            found = frame if is_users(filename) else found
        frame = frame.f_back
    return Site(None, found.f_code.co_filename, found.f_lineno) if found else None


class AutogradInfo:
    """Fills in `caller`, `tracks` and `differentiated` of operations, and `has_graph` of storages."""

    def __init__(self, call_stack: CallStack) -> None:
        self._call_stack = call_stack
        self._model_call: tuple[int, Site | None] = (-1, None)
        self._makers: dict[int, Operation] = {}  # by the sequence number of their autograd node
        self._results: list[weakref.ref[torch.Tensor]] = []

    def note(self, invocation: Invocation, result: Any) -> None:
        operation, call_stack = invocation.operation, self._call_stack
        if not call_stack.stack:
            operation.caller = _loop_line(sys._getframe())
        else:
            if self._model_call[0] != call_stack.calls:
                self._model_call = call_stack.calls, _loop_line(sys._getframe())
            operation.caller = self._model_call[1]
        node = dispatch.current_autograd_node()
        if node is not None and (maker := self._makers.get(dispatch.sequence_number(node))):
            maker.differentiated = True
        if not torch.is_grad_enabled():
            return
        pairs = zip(invocation.tensors, invocation.handles, strict=False)
        operation.tracks = tuple([h.allocation.storage for tensor, h in pairs if tensor.requires_grad])
        if operation.tracks:
            self._makers.setdefault(dispatch.next_sequence_number() - 1, operation)
            self._results += map(weakref.ref, tensors_in([result]))

    def finish(self, handle_of: Callable[[Any], Handle]) -> None:
        """Mark the storages of the tensors that are still alive and still tied to a graph."""
        for reference in self._results:
            tensor = reference()
            if tensor is not None and tensor.requires_grad:
                handle_of(tensor).allocation.storage.has_graph = True
