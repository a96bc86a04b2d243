"""One capture from which the memory under any set of regions can be worked out.

In an ordinary capture a tensor dies when both Python and autograd have let go of it. Here autograd is
given a token in its place, so that the two times are recorded apart. Times count the step's operations.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxmem._torch import dispatch
from fxmem.analysis.roofline import Cost, costs
from fxmem.capture import CaptureContext, Guesser, capture_context, past_checks
from fxmem.capture.repeats.parts import copying_parts
from fxmem.capture.repeats.stacks import Install, repeating
from fxmem.capture.tensors.standin import Allocation, StandIn, laid_out
from fxmem.graph import Category, Operation, Site, Storage
from fxmem.rewrite import LegalRegions
from fxmem.rewrite.state.arg_spec import leaves
from fxmem.step import Step


class Point(NamedTuple):
    """A place in forward. A tensor can be saved on either side of the gap between two operations."""

    time: int
    saves: int


@dataclass(slots=True)
class Save:
    """One tensor that autograd keeps for backward."""

    storage: Storage
    packed: int  # the operation that comes next
    unpacked: int | None = None  # the operation that comes after backward first asks for it
    dropped: int = 0  # the last operation during which autograd holds it
    # The first and last operation of each use. `create_graph=True` saves it anew, and asks for it again.
    uses: list[list[int]] = field(default_factory=list)


@dataclass(slots=True)
class ModuleCall:
    """One call of a module that may be a region, or that has a graph."""

    path: str
    start: Point
    stop: Point
    inputs: tuple[Storage, ...]
    cuts: list[Point] = field(default_factory=list)  # before each node of its graph, and after the last
    reads: list[tuple[Storage, ...]] = field(default_factory=list)  # by node


@dataclass(slots=True)
class SavedTensorTrace:
    """A steady step of each kind, with what autograd saves and where each module call and graph node lies."""

    operations: list[Operation]
    costs: list[Cost]
    residents: list[Storage]
    saves: list[Save]
    calls: list[ModuleCall]  # inner ones first


class _Listener:
    """Takes down saves, calls and marks during the steady step."""

    fxmem_only_observes = True  # unpacking recomputes nothing

    def __init__(self) -> None:
        self.run: CaptureContext | None = None
        self.first = 0
        self.saves: list[Save] = []
        self.tokens: dict[Storage, Save] = {}
        self.uses: dict[Storage, list[int]] = {}
        self.calls: list[ModuleCall] = []
        self.open: list[ModuleCall] = []

    def now(self) -> Point:
        assert self.run is not None
        return Point(len(self.run.operations) - self.first, len(self.saves))

    def storages(self, values: Iterable[Any]) -> tuple[Storage, ...]:
        assert self.run is not None
        return tuple(self.run.storage_of(value) for value in values if isinstance(value, StandIn))

    def mark(self, path: str, index: int, values: Iterable[Any]) -> None:
        if self.open and self.open[-1].path == path and index == len(self.open[-1].cuts):
            self.open[-1].cuts.append(self.now())
            self.open[-1].reads.append(self.storages(values))

    def around(self, path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if dispatch.current_autograd_node() is not None:  # the model's own checkpoint recomputes it
                return call(*args, **kwargs)
            record = ModuleCall(path, self.now(), self.now(), self.storages(leaves((args, kwargs))))
            self.open.append(record)
            try:
                return call(*args, **kwargs)
            finally:
                self.open.pop().stop = self.now()
                self.calls.append(record)

        return watched

    def pack(self, tensor: torch.Tensor) -> Any:
        assert self.run is not None
        if not isinstance(tensor, StandIn):
            return tensor
        save = Save(self.run.storage_of(tensor), self.now().time)
        handle = self.run.recorder.handle_of(tensor)
        held, token = handle.allocation, self._token(handle.allocation)
        self.saves.append(save)
        self.tokens[token.storage] = save
        return save, token, handle.layout, held if held.storage in self.uses else None

    def unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        save, allocation, layout, _ = packed
        now, token = self.now().time, self._token(allocation)
        save.unpacked = now if save.unpacked is None else save.unpacked
        save.uses.append(self.uses.setdefault(token.storage, [now, now]))
        return laid_out(token, layout)

    def _token(self, held: Allocation) -> Allocation:
        assert self.run is not None
        storage = Storage(0, Category.ACTIVATIONS, held.storage.value, Site(), "saved")
        return self.run.recorder.allocate(storage, held.device, held.value)


def record_saved_tensors(step: Step, legal: LegalRegions) -> SavedTensorTrace:
    """Capture the model with a mark before every graph node."""
    attempt = functools.partial(_record, step, legal)
    return copying_parts(lambda: past_checks(attempt, step))


def _record(step: Step, legal: LegalRegions, guesser: Guesser) -> SavedTensorTrace:
    listener = _Listener()
    marked = step.replace(model=legal.marked(listener.mark))
    return repeating(functools.partial(_listen, marked, legal, listener, guesser), marked, guesser)


def _listen(
    step: Step, legal: LegalRegions, listener: _Listener, guesser: Guesser, install: Install
) -> SavedTensorTrace:
    model = step.model
    with capture_context(step, guesser) as run, run.driver() as driver:
        recorder = run.recorder
        run.loop.build_optimizer()
        run.turn = install(recorder, None)
        driver.step()
        run.turn = contextlib.nullcontext  # the listener has to hear every block

        recorder.start_step(build_graph=True)
        assert recorder.builder is not None
        listener.run, listener.first = run, len(run.operations)
        residents = list(recorder.tracker.alive)
        for path in legal.wholes | legal.offloads | legal.graphs.keys():
            attributes = vars(model.get_submodule(path))
            attributes[dispatch.CALL_OVERRIDE] = listener.around(path, attributes[dispatch.CALL_OVERRIDE])
        with torch.autograd.graph.saved_tensors_hooks(listener.pack, listener.unpack):
            while driver.advance():
                driver.step()
        recorder.tracker.settle()
        operations = run.operations[listener.first :]
        gone = set(recorder.builder.start.releases)
        graph = recorder.builder.finish(())
        # The model refers to the listener, so leaving the capture context resets that too.
        saves, tokens, calls = list(listener.saves), dict(listener.tokens), list(listener.calls)
        uses = dict(listener.uses)

    for save in saves:
        save.dropped = len(operations) - 1
    for time, operation in enumerate(operations):
        for storage in operation.releases:
            if storage in tokens:
                tokens[storage].dropped = time
            elif storage in uses:
                uses[storage][1] = time
    for save in saves:
        save.dropped = max([save.dropped, *(last for _, last in save.uses)])
    residents = [storage for storage in residents if storage not in gone]
    return SavedTensorTrace(operations, costs(graph, step.card), residents, saves, calls)
