"""What each storage of a capture depends on, and how reads and writes of its parts see and change that."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem.analysis.samples.owners import Mixed, Owned, Shared, State, Total, moved, owned, stored, viewed
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.stack_trace import user_line
from fxmem.graph import Storage

PLACE = "treats a sample by its place in the batch"
MIXES = "mixes samples"


class SampleStates:
    def __init__(self, recorder: Recorder, size: int) -> None:
        super().__init__()
        self.everyone = tuple(range(size))
        self.written: set[Storage] = set()  # or made, since this was last cleared
        self._recorder, self._size = recorder, size
        self._states: dict[Storage, State] = {}
        self._blank: set[Storage] = set()  # filled with one value
        self._changed: dict[Storage, set[int]] = {}  # the samples that were written to, until all are
        self._is_packed = False  # then each time step writes to the samples that are long enough
        self._name = ""  # of the current operation

    def state_of(self, tensor: torch.Tensor) -> State:
        state = self._states.get(self.storage_of(tensor), Shared())
        if not tensor.numel():
            return state if isinstance(state, Mixed) else Shared(is_uniform=True)
        if isinstance(state, Owned):
            offset = int(tensor.storage_offset()) * tensor.element_size()
            found = viewed(state, tuple(tensor.shape), _byte_strides(tensor), offset)
            changed = self._changed.get(self.storage_of(tensor))
            if found and changed and 0 < len(changed.intersection(found.ids)) < len(set(found.ids)):
                return self._mixed(PLACE)
            return found or self._mixed("reads samples that a view has spread over several dimensions")
        if isinstance(state, Shared) and not state.is_uniform:
            for dim, size in enumerate(tensor.shape):
                if size == self._size and not tensor.stride(dim):  # expanded to the batch
                    return Owned(dim, 1, self.everyone)
        return state

    def depends_on_samples(self, tensor: torch.Tensor) -> bool:
        return not isinstance(self._states.get(self.storage_of(tensor), Shared()), Shared)

    def was_written(self, tensor: torch.Tensor) -> bool:
        return self.storage_of(tensor) in self.written

    def assign(self, tensor: torch.Tensor, state: State) -> None:
        """Set the state of a tensor that fills its storage."""
        self._states[self.storage_of(tensor)] = (
            stored(state, _byte_strides(tensor)) if isinstance(state, Owned) else state
        )

    def order_like(self, start: torch.Tensor, packed: torch.Tensor) -> None:
        """An RNN does not sort the zeros that it starts from as it sorts a packed batch."""
        rows = self.state_of(packed)
        if self.storage_of(start) in self._blank and isinstance(rows, Owned):
            self.assign(start, owned(1, rows.listed(start.shape[1])))

    def _write(self, tensor: torch.Tensor, state: State) -> None:
        storage = self.storage_of(tensor)
        old, before = self._states.get(storage, Shared()), self.state_of(tensor)
        if not tensor.numel():
            return
        if tensor.numel() * tensor.element_size() == storage.nbytes or isinstance(state, Mixed):
            self.assign(tensor, state)
            return
        if isinstance(before, Owned) and not self._is_packed and not getattr(state, "is_selected", False):
            self._note_change(tensor, before)
        if storage in self._blank and isinstance(state, Owned) and len(state.ids) == self._size:
            old = Shared(is_uniform=True)
        if isinstance(state, Shared):
            if isinstance(old, Shared):
                self._states[storage] = Shared(old.is_uniform and tensor.numel() % self._size == 0)
        elif isinstance(state, Total) and isinstance(old, (Shared, Total)):
            self._states[storage] = (
                state if old in (state, Shared(), Shared(True)) else replace(state, degree=None)
            )
        elif isinstance(state, Owned) and old == Shared(is_uniform=True):
            self.assign(tensor, state)
            if self.state_of(tensor) != state:
                self._states[storage] = self._mixed(MIXES)
        elif isinstance(state, Owned) and isinstance(before, Owned) and moved(state, before) == state:
            if state.is_position or state.is_divided:
                self._states[storage] = self._mixed(MIXES)
        elif not isinstance(old, Mixed):
            self._states[storage] = self._mixed(MIXES)

    def _note_change(self, tensor: torch.Tensor, part: Owned) -> None:
        if len(set(part.ids)) < self._size:
            changed = self._changed.setdefault(self.storage_of(tensor), set())
            changed.update(part.ids)
            if len(changed) == self._size:
                changed.clear()

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        return self._recorder.handle_of(tensor).allocation.storage

    def values_of(self, tensor: torch.Tensor, part: Any = ...) -> list[Any]:
        contents = self._recorder.guesser.read(self._recorder.handle_of(tensor))
        with dispatch.untraced():
            return contents[part].flatten().tolist()

    def _place(self) -> str:
        modules = self._recorder.call_stack.stack
        module = f" in the module {modules[-1]}" if modules and modules[-1] else ""
        return f"`{self._name.lstrip('_')}`{module} at {user_line()}"

    def _mixed(self, how: str) -> Mixed:
        return Mixed(f"{self._place()} {how}")


def _byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(stride * tensor.element_size() for stride in tensor.stride())
