"""One capture from which the memory under any set of regions can be worked out.

In an ordinary capture a tensor dies when both Python and autograd have let go of it. Here autograd is
given a token in its place, so that the two times are recorded apart. Times count the step's operations.
What is heard goes into the record as operations of its own, so a block that is copied brings it along.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxmem._torch import dispatch
from fxmem.analysis.roofline import Cost, costs_of_entries
from fxmem.capture import CaptureContext, Guesser, capture_context, past_checks
from fxmem.capture.repeats.likeness import UnlikeAtFirst
from fxmem.capture.repeats.parts import copying_parts
from fxmem.capture.repeats.passes import Passes
from fxmem.capture.repeats.stacks import Install, repeating
from fxmem.capture.tensors.standin import Allocation, StandIn, laid_out
from fxmem.graph import Category, Operation, Phase, Site, Storage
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


class _Note(NamedTuple):
    """The target of an operation that stands for something that the listener has heard."""

    kind: str
    node: int = 0  # of a mark


_START, _STOP, _SAVE, _USE = map(_Note, ("start", "stop", "save", "use"))


class _Listener:
    """Takes down saves, calls and marks during the steady step."""

    fxmem_only_observes = True  # unpacking recomputes nothing

    def __init__(self) -> None:
        self.run: CaptureContext | None = None
        self.may_start_early = True  # in the first step, so that the second can be a copy of it

    @contextlib.contextmanager
    def listening(self, run: CaptureContext) -> Iterator[None]:
        self.run = run
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
                yield
        finally:
            self.run = None

    def _note(
        self, note: _Note, path: str | None, values: Iterable[Any] = (), token: Allocation | None = None
    ) -> None:
        assert self.run is not None
        recorder = self.run.recorder
        recorder.tracker.settle()
        held = (recorder.handle_of(v).allocation if isinstance(v, StandIn) else v for v in values)
        reads = tuple([each.storage for each in held if type(each) is Allocation])
        made = (token.storage,) if token else ()
        recorder.tracker.append(Operation(note, Phase.FORWARD, Site(path), reads, allocates=made))

    def mark(self, path: str, index: int, values: Iterable[Any]) -> None:
        if self.run is not None and dispatch.current_autograd_node() is None:
            self._note(_Note("mark", index), path, values)

    def around(self, path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.run is None or dispatch.current_autograd_node():  # as under the model's own checkpoint
                return call(*args, **kwargs)
            self._note(_START, path, leaves((args, kwargs)))
            try:
                return call(*args, **kwargs)
            finally:
                self._note(_STOP, path)

        return watched

    def pack(self, tensor: torch.Tensor) -> Any:
        assert self.run is not None
        if not isinstance(tensor, StandIn):
            return tensor
        self.run.recorder.tracker.settle()
        handle = self.run.recorder.handle_of(tensor)
        held = handle.allocation
        return self._token(_SAVE, held), handle.layout, held if held.storage.name == _USE.kind else None

    def unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        return laid_out(self._token(_USE, packed[0]), packed[1])

    def _token(self, note: _Note, held: Allocation) -> Allocation:
        assert self.run is not None
        storage = Storage(0, Category.ACTIVATIONS, held.storage.value, Site(), note.kind)
        token = self.run.recorder.allocate(storage, held.device, held.value)
        self._note(note, None, [held], token)
        return token


def record_saved_tensors(step: Step, legal: LegalRegions) -> SavedTensorTrace:
    """Capture the model with a mark before every graph node. The step must be known to end."""
    step = step.replace(max_operations=sys.maxsize)  # the notes would count
    attempt = functools.partial(_record, step, legal)
    return copying_parts(lambda: past_checks(attempt, step))


def _record(step: Step, legal: LegalRegions, guesser: Guesser) -> SavedTensorTrace:
    listener = _Listener()
    marked = step.replace(model=legal.marked(listener.mark))
    return repeating(functools.partial(_listen, marked, legal, listener, guesser), marked, guesser)


def _listen(
    step: Step, legal: LegalRegions, listener: _Listener, guesser: Guesser, install: Install
) -> SavedTensorTrace:
    with capture_context(step, guesser) as run, run.driver() as driver:
        recorder = run.recorder
        run.loop.build_optimizer()
        run.turn = install(recorder, None)
        for path in legal.wholes | legal.offloads | legal.graphs.keys():
            attributes = vars(step.model.get_submodule(path))
            attributes[dispatch.CALL_OVERRIDE] = listener.around(path, attributes[dispatch.CALL_OVERRIDE])
        is_early = listener.may_start_early and run.turn is not contextlib.nullcontext
        with listener.listening(run) if is_early and Passes.install(run) else contextlib.nullcontext():
            driver.step()
        recorder.start_step(build_graph=True)
        assert recorder.builder is not None
        residents, first = list(recorder.tracker.alive), len(run.operations)
        if any(storage.name in (_SAVE.kind, _USE.kind) for storage in residents):
            listener.may_start_early = False
            raise UnlikeAtFirst("what is saved outlives the step")
        with listener.listening(run):
            while driver.advance():
                driver.step()
        recorder.tracker.settle()
        entries, trace = recorder.builder.entries, SavedTensorTrace([], [], [], [], [])
        gone = _read_notes([recorder.builder.start, *run.operations[first:]], trace)
    trace.costs = costs_of_entries(entries, step.card)
    trace.residents = [storage for storage in residents if storage not in gone]
    return trace


def _read_notes(record: list[Operation], trace: SavedTensorTrace) -> set[Storage]:
    """Sort a record into the trace's operations, saves and calls. Return what is released before them all."""
    operations, saves = trace.operations, trace.saves
    tokens: dict[Storage, Save] = {}
    uses: dict[Storage, list[int]] = {}
    running: list[ModuleCall] = []
    for op in record[1:]:
        note, time = op.target, len(operations)
        if type(note) is not _Note:
            operations.append(op)
            continue
        (operations[-1] if operations else record[0]).releases += op.releases
        now, path = Point(time, len(saves)), op.site.module or ""
        if note is _SAVE:
            saves.append(tokens.setdefault(op.allocates[0], Save(op.reads[0], time)))
        elif note is _USE:
            save = tokens[op.reads[0]]
            save.unpacked = time if save.unpacked is None else save.unpacked
            save.uses.append(uses.setdefault(op.allocates[0], [time, time]))
        elif note is _START:
            running.append(ModuleCall(path, now, now, op.reads))
        elif note is _STOP:
            running[-1].stop = now
            trace.calls.append(running.pop())
        elif running and running[-1].path == path and note.node == len(running[-1].cuts):
            running[-1].cuts.append(now)
            running[-1].reads.append(op.reads)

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
    return set(record[0].releases)
