"""Run forward and backward once for both steps of a capture, if the first step leaves the model as it was.

The second step then has the first one's operations and storages, but for the output, which outlives its step.
The optimizer runs in both.
"""

from __future__ import annotations

import gc
import itertools
import operator
import types
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem._torch.cuda import no_function_modes
from fxmem.capture.context import CaptureContext
from fxmem.capture.recorder.graph_builder import GraphBuilder
from fxmem.capture.repeats.likeness import (
    Incomparable,
    UnlikeAtFirst,
    generators,
    hides_state,
    modes_and_switches,
)
from fxmem.capture.sandbox.reachable import CONTAINERS, Reachable, addresses_in
from fxmem.capture.tensors.standin import HOST, StandIn, laid_out
from fxmem.graph import Category, Operation, Site, Storage

_PASSING = (Category.ACTIVATIONS, Category.TEMPORARIES)
_NOTHING = torch.empty(0, device="meta")


class Passes:
    """Takes the place of the built-in loop's passes in its first two steps."""

    def __init__(self, run: CaptureContext) -> None:
        self._recorder, self._loop = run.recorder, run.loop

    @classmethod
    def install(cls, run: CaptureContext) -> bool:
        """Say whether the step is of a kind that may be copied. A model that reaches its optimizer is not."""
        loop, options = run.loop, run.loop.options
        is_built_in = options.step is None and options.parallel is None and options.training
        has_optimizer = isinstance(loop.optimizer, torch.optim.Optimizer)
        if is_built_in and has_optimizer and not _holds_an_optimizer(loop.sandbox.reachable):
            loop.next_passes = cls(run)._first
        return loop.next_passes is not None

    def _state(self) -> Any:
        """Return all that the passes can depend on, beside values. It holds no tensor."""
        recorder, sandbox = self._recorder, self._loop.sandbox
        theirs = {id(part) for optimizer in sandbox.optimizers for part in _parts_of(optimizer)}
        objects = sandbox.reachable.objects
        objects = [each for each in objects if id(each) not in theirs] if theirs else objects
        kinds = {*map(type, objects)}
        ours = {kind for kind in kinds if hasattr(kind, "likeness") and kind.__module__.startswith("fxmem.")}
        found = [each.likeness() for each in objects if type(each) in ours]
        if None in found or any(map(hides_state, kinds - ours)):
            raise Incomparable
        notes = [(settings, [*map(dict, learnt)]) for settings, learnt in found]
        containers = [*sandbox.reachable.unused_tables, *_among(objects, kinds, CONTAINERS)]
        classes = gc.get_referents(*map(vars, _among(objects, kinds, type)))
        keys = [*itertools.chain.from_iterable(map(dict.keys, _among(objects, kinds, dict)))]
        variables = [variable.get() for variable in sandbox.reachable.variables]
        with no_function_modes():
            tensors = [_facts(each) for each in sandbox.replacements if type(each) is StandIn]
        # The sandbox holds what was there at first, so nothing else gets one of these addresses.
        addresses = addresses_in([*containers, *classes, keys, variables])
        if any(object.__hash__(each.state) in addresses for each in sandbox.optimizers):
            raise Incomparable
        unrepeated = len(recorder.tracker.loading.allocates), recorder.first_uses, recorder.tracker.readings
        return addresses, tensors, notes, unrepeated, generators(), modes_and_switches()

    def _values(self) -> list[Any]:
        return [
            each._fxmem.allocation.value for each in self._loop.sandbox.replacements if type(each) is StandIn
        ]

    def _first(self) -> None:
        recorder, loop, tracker = self._recorder, self._loop, self._recorder.tracker
        try:
            self._before = self._state()
        except Incomparable:
            loop.passes()
            return
        tracker.settle()
        residents, first, asked = set(tracker.alive), len(tracker.operations), recorder.guesser.asked
        values = self._values()
        self._take_down(first)
        with no_function_modes():
            trained = [p for group in loop.optimizer.param_groups for p in group["params"]]
            gradients: list[Any] = [(p, p.grad) for p in trained if p.grad is not None]
        if any(type(gradient) is not StandIn for _, gradient in gradients):
            return
        handles = [(parameter, gradient._fxmem) for parameter, gradient in gradients]
        self._gradients = [
            (p, h.allocation.storage, h.allocation.value, h.layout, h.node) for p, h in handles
        ]
        self._made = [storage for storage in tracker.alive if storage not in residents]
        self._read, self._phase = values * (recorder.guesser.asked != asked), recorder.call_stack.outside
        if residents <= tracker.alive.keys() and not tracker.operations[first - 1].empties_cache:
            loop.next_passes = self._second

    def _take_down(self, first: int) -> None:
        """Run the passes. Two probes show where the loop lets go of its last output and its last loss."""
        recorder, tracker = self._recorder, self._recorder.tracker
        self._builder = recorder.builder = GraphBuilder(tracker.alive, recorder.handle_of)
        probes = [Storage(0, Category.INPUTS, _NOTHING, Site(), name) for name in ("output", "loss")]
        for probe in probes:
            setattr(self._loop, probe.name, recorder.allocate(probe, HOST, None))
        try:
            self._loop.passes()
        finally:
            recorder.builder = None
            tracker.settle()
            self._operations, is_apart = tracker.operations[first:], set(probes).isdisjoint
            self._ends: dict[Operation, list[str]] = {}
            for op in [op for op in self._operations if not is_apart(op.releases)]:
                self._ends[op] = [probe.name for probe in probes if probe in op.releases]
                op.releases = tuple([each for each in op.releases if each not in probes])

    def _second(self) -> None:
        loop, tracker = self._loop, self._recorder.tracker
        last = self._operations[-1]
        gradients = {storage for _, storage, *_ in self._gradients}
        left = [storage for storage in self._made if storage not in gradients]
        try:
            is_same = self._state() == self._before and all(map(operator.is_, self._read, self._values()))
        except Incomparable:
            is_same = False
        is_same = is_same and gradients.isdisjoint(tracker.alive) and loop.assumed_loss.labels is None
        is_same = is_same and not self._recorder.guesser.draws.lines and gradients.isdisjoint(last.releases)
        if is_same and all(each.category in _PASSING and each in tracker.alive for each in left):
            self._write({storage: replace(storage) for storage in left})
        else:
            loop.passes()

    def _write(self, twins: dict[Storage, Storage]) -> None:
        recorder, loop, tracker = self._recorder, self._loop, self._recorder.tracker
        is_apart, changed = twins.keys().isdisjoint, {*self._ends, self._operations[-1]}
        copies = {
            op: replace(op, reads=_with(twins, op.reads), writes=_with(twins, op.writes),
                        allocates=_with(twins, op.allocates))
            for op in self._operations
            if op in changed or not (is_apart(op.reads) and is_apart(op.allocates))
        }  # fmt: skip
        kept = {}
        for op, names in self._ends.items():
            for name in names:
                tracker.last, had = copies[op], len(copies[op].releases)
                setattr(loop, name, None)
                tracker.settle()
                kept[name] = tracker.last.releases[had:]
        if {*itertools.chain(*kept.values())} != twins.keys():
            raise UnlikeAtFirst("something beside the loop keeps a tensor of the step")
        tracker.operations += map(copies.get, self._operations, self._operations)
        tracker.last, recorder.call_stack.outside = tracker.operations[-1], self._phase
        assert recorder.builder is not None
        recorder.builder.take_over(self._builder, copies, twins)
        made = (twins.get(storage, storage) for storage in self._made)
        allocations = {
            each: recorder.allocate(each, recorder.device if each.counted else HOST, None) for each in made
        }
        for name, storages in kept.items():
            setattr(loop, name, [allocations[twins[storage]] for storage in storages])
        with no_function_modes():
            for parameter, storage, value, layout, node in self._gradients:
                parameter.grad = gradient = laid_out(allocations[storage], layout)
                gradient._fxmem.node, allocations[storage].value = node, value


def _with(twins: dict[Storage, Storage], storages: tuple[Storage, ...]) -> tuple[Storage, ...]:
    return tuple(map(twins.get, storages, storages))


def _among(objects: list[Any], kinds: set[type], classes: Any) -> list[Any]:
    wanted = {kind for kind in kinds if issubclass(kind, classes)}
    return [each for each in objects if type(each) in wanted]


def _holds_an_optimizer(reachable: Reachable) -> bool:
    """Look at what is held now, since the function that made the optimizer may have kept it."""
    objects = reachable.objects
    holders = _among(objects, {*map(type, objects)}, (*CONTAINERS, tuple, types.MethodType))
    held = *gc.get_referents(*holders), *(variable.get() for variable in reachable.variables)
    return any(issubclass(kind, torch.optim.Optimizer) for kind in {*map(type, held)})


def _parts_of(optimizer: torch.optim.Optimizer) -> Iterable[Any]:
    return vars(optimizer), optimizer.state, *optimizer.state.values(), *optimizer.param_groups


def _facts(tensor: StandIn) -> tuple[Any, ...]:
    handle = tensor._fxmem
    storage = handle.allocation.storage
    attributes = [item for item in vars(tensor).values() if item is not handle]
    containers = [item for item in attributes if issubclass(type(item), CONTAINERS)]
    return (
        storage,
        storage.counted,
        handle.layout.exact,
        tensor.requires_grad,
        dispatch.gradient_hooks(tensor),
        [*map(object.__hash__, attributes)],
        containers and addresses_in(containers),
    )
