"""One call of a block: run and taken down, or written out from what another call did."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxmem._torch import dispatch
from fxmem._torch.cuda import no_function_modes
from fxmem._torch.distributed import new_dtensor, spread_of
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.recorder.graph_builder import Entry
from fxmem.capture.repeats.likeness import (
    Incomparable,
    Labels,
    Likeness,
    Unlike,
    generators,
    handle_of,
    trains_plainly,
)
from fxmem.capture.repeats.script import Mark, Script, Table
from fxmem.capture.sandbox.reachable import ATOMS
from fxmem.capture.tensors.standin import Allocation, StandIn, laid_out
from fxmem.capture.tensors.strides import Layout
from fxmem.graph import Operation, Storage


class Result(NamedTuple):
    """A tensor that a pass leaves, by its positions in the call's tables."""

    storage: int
    entry: int | None
    layout: Layout
    is_view: bool
    spread: Any  # if it is a DTensor


@dataclass(eq=False)
class Backward:
    """The backward pass of a call that was run."""

    script: Script
    arrives: Any  # the form of the gradients that it starts from
    leaves: Result  # the input's
    gradients: dict[int, Result]  # by the position of their parameter
    outlived: list[int]  # of the edges: whether the block held them cannot be told
    forward: Script


@dataclass(eq=False)
class Group:
    """Calls that are alike. The first was run."""

    key: Any
    forward: Script | None = None  # None if they cannot be copied
    output: Any = None  # a `Result`, and what the block wraps it in
    cached: dict[str, Any] = field(
        default_factory=dict
    )  # its layer of a KV cache, with `Result`s for tensors
    learns: list[dict[Any, Any]] = field(default_factory=list)
    backward: Backward | None = None
    run: list[Call] = field(default_factory=list)
    copied: list[Call] = field(default_factory=list)
    has_copies: bool = False  # the two lists are emptied when the turn ends
    is_open: bool = True  # its first call still holds the arguments that all share


@dataclass(eq=False)
class Books:
    """What the calls of one turn of the loop share."""

    recorder: Recorder
    moved: dict[Storage, Operation] = field(default_factory=dict)  # released there, and nowhere before


def _positions(output: Result, cached: dict[str, Any]) -> list[int]:
    return [each.storage for each in (output, *cached.values()) if type(each) is Result]


class Call:
    """It holds none of the tensors that a step may release."""

    def __init__(self, books: Books, group: Group, path: str, like: Likeness, chained: int) -> None:
        self._books, self._recorder, self.group, self._path = books, books.recorder, group, path
        self.storages: list[Storage] = like.storages()
        self._entries: list[Any] = [self._source(tensor) for tensor in like.tensors]
        self._input, self._given = chained, len(self.storages)
        own = list(enumerate(like.tensors))[like.arguments :]
        with no_function_modes():
            self._parameters = {position: tensor for position, tensor in own if tensor.requires_grad}
        self._own = {position: weakref.ref(handle_of(tensor).allocation) for position, tensor in own}
        self.weights = [self.storages[position] for position in self._parameters]
        self.labels = Labels(like.labels)
        self._attributes, self._shared, self._state = like.attributes, like.shared, like.state
        self._had = self._identities()
        self.operations: list[Operation] = []
        self.released: Collection[int] = ()  # by the backward of a copy
        self.edges = [chained]  # the positions of the storages that others may hold too
        self.owes_backward = False
        self._mark: Mark | None = None
        self._passing: Any = None
        self.ending = -1  # an operation with the site of the output's autograd node

    def _source(self, tensor: Any) -> Entry | None:
        builder = self._recorder.builder
        return builder.known_source(handle_of(tensor)) if builder else None

    def _identities(self) -> list[list[int]]:
        address = object.__hash__  # `id` would call the audit hooks
        return [[*map(address, attributes.values())] for attributes in self._attributes]

    def _surroundings(self) -> Any:
        """Return what the backward of a call that is run must leave as it is."""
        return self._recorder.guesser.asked, generators(), self._state(), self._identities()

    def _receive(self, gradient: Any) -> list[Any]:
        """Return what backward starts from: the output's gradient, and those that the parameters have."""
        if torch.is_grad_enabled() or not self.owes_backward or type(gradient) is not StandIn:
            raise Incomparable
        with no_function_modes():
            is_same = self._had == self._identities() and all(map(trains_plainly, self._parameters.values()))
        if not is_same or dispatch.backward_names_inputs():
            raise Incomparable
        self.owes_backward = self.group.is_open = False
        for position, reference in self._own.items():  # FSDP has gathered the weights anew
            if (allocation := reference()) is not None:
                self.storages[position] = allocation.storage
        return [gradient, *(p.grad for p in self._parameters.values() if p.grad is not None)]

    def _form(self, tensors: list[Any]) -> Any:
        layouts = [(handle_of(tensor).layout.exact, self._source(tensor) is None) for tensor in tensors]
        return dispatch.is_view(tensors[0]), layouts, self._shared()

    # A call that is run.

    def take_down(
        self, mark: Mark, given: Any, output: Any, layer: dict[str, Any]
    ) -> tuple[Script, Result, dict[str, Any]]:
        """Return the forward pass that has just ended, its output and what it cached. Follow its backward."""
        self._tables = storages, entries = Table[Storage](), Table[Entry]()
        storages.extend(self.storages)
        entries.extend(self._entries)
        self.storages = storages.items
        script = Script(self._recorder, mark, self._path, self._tables, set(range(self._given)))
        self.operations += script.operations
        result = self._result(output)
        differentiates = given.requires_grad and torch.is_grad_enabled()
        cached = {name: item if type(item) in ATOMS else self._result(item) for name, item in layer.items()}
        self.edges += _positions(result, cached)
        if not {*script.written, *self.edges[1:]} <= set(script.made):
            raise Incomparable
        if output.requires_grad != differentiates or result.spread:
            raise Incomparable
        self._forward, self.owes_backward = script, differentiates
        if differentiates:
            site = self._recorder.call_stack.site_of(output.grad_fn)
            self.ending = next((at for at, op in enumerate(script.operations) if op.site == site), -1)
            output.grad_fn.register_prehook(functools.partial(self._begin, output.output_nr))
            self._has_end = given.grad_fn is not None
            if given.grad_fn is not None:
                self._origin = self._recorder.call_stack.site_of(given.grad_fn)
                given.grad_fn.register_prehook(functools.partial(self._end, given.output_nr))
        return script, result, cached

    def _result(self, tensor: Any) -> Result:
        handle, (storages, entries) = handle_of(tensor), self._tables
        allocation, source = handle.allocation, self._source(tensor)
        if allocation.value is not None or allocation.most_set is not None or not allocation.storage.counted:
            raise Incomparable
        entry = entries.find([source])[0] if source else None
        return Result(
            storages.find([allocation.storage])[0],
            entry,
            handle.layout,
            dispatch.is_view(tensor),
            spread_of(tensor),
        )

    def _begin(self, position: int, gradients: Any) -> None:
        try:
            tensors = self._receive(gradients[position])
            self._arrives, self._first = self._form(tensors), len(self.storages)
            self._before = self._surroundings()
        except Incomparable:
            self.group.backward = self._mark = None
            return
        if self._has_end and self.group.copied:
            self.labels.hide()
        self._mark = Mark(self._recorder)
        for position in self._own:
            self._tables[0].positions.setdefault(self.storages[position], position)
        self._tables[0].extend(handle_of(tensor).allocation.storage for tensor in tensors)
        self._tables[1].extend(map(self._source, tensors))

    def _end(self, position: int, gradients: Any) -> None:
        mark, self._mark = self._mark, None
        self.labels.show()
        if mark is None:
            return
        try:
            backward = self._backward(mark, gradients[position])
        except Incomparable:
            self.group.backward = None
            return
        script, leaves = backward.script, backward.leaves
        is_used_up = self._first in script.released or leaves.storage == self._first
        self.group.backward = backward if is_used_up else None

    def _backward(self, mark: Mark, gradient: Any) -> Backward:
        recorder, first, kept = self._recorder, self._first, range(self._first + 1, len(self.storages))
        shared = set(range(self._given)) - {self._input}
        self.operations += recorder.tracker.operations[mark.operations :]
        script = Script(recorder, mark, self._path, self._tables, shared)
        leaves = self._result(gradient)
        idle = {self.storages[at] for at in kept if at not in script.written}
        gradients = {
            at: self._result(p.grad)
            for at, p in self._parameters.items()
            if p.grad is not None and handle_of(p.grad).allocation.storage not in idle
        }
        left = {result.storage for result in gradients.values()}
        if (
            self._surroundings() != self._before
            or script.operations[-1].site == self._origin  # a hook on the input has run
            or leaves.spread
            or not (leaves.storage in script.made or (leaves.storage == first and first in script.written))
            or not left <= {*script.made, *kept} - {leaves.storage}
            or not set(script.made) <= {*script.released, *left, leaves.storage}
            or not script.released.keys().isdisjoint(kept)
            or not script.written.isdisjoint((*range(self._given), *self.edges))
        ):
            raise Incomparable
        outlived = [at for at in self.edges if self.storages[at] in recorder.tracker.alive]
        return Backward(script, self._arrives, leaves, gradients, outlived, self._forward)

    # A call that is copied.

    def copy(self, tensors: list[Any], layer: dict[str, Any], backward: Any = None) -> Any:
        """Record the forward pass of the group's first call, fill a cache's layer, and return the output."""
        given, forward = tensors[self._input], functools.partial(self._copy_forward, tensors, layer)
        self.owes_backward = given.requires_grad and torch.is_grad_enabled()
        if not self.owes_backward:
            return forward()
        given.grad_fn.register_prehook(functools.partial(self._check_passing, given.output_nr))
        return _Copied.apply(forward, backward or self._copy_backward, given)

    def _check_passing(self, position: int, gradients: Any) -> None:
        """The copy used up its output's gradient, and gave all of its input's, so nobody may share either."""
        if self._passing is not None:
            (arrived, left, last), self._passing = self._passing, None
            is_intact = (
                type(gradients[position]) is StandIn and gradients[position]._fxmem.allocation is left()
            )
            if arrived() is not None or not is_intact or self._recorder.tracker.last is not last:
                raise Unlike("a block's input or output has a further use")

    def _write(self, script: Script, tensors: list[Any]) -> Sequence[Operation]:
        recorder = self._recorder
        handles = [handle_of(each) for each in tensors if recorder.builder and self._source(each) is None]
        first = len(recorder.builder.placeholders) if recorder.builder else 0
        operations = script.write(recorder, self._path, self.storages, self._entries)
        self.operations += operations
        views = recorder.builder.placeholders[first:] if recorder.builder else ()
        made = {(view.storage, view.result.exact): view for view in views}
        for handle in handles:
            handle.node = made.get((handle.allocation.storage, handle.layout.exact))
        return operations

    def _copy_forward(self, tensors: list[Any], layer: dict[str, Any]) -> StandIn:
        script, (output, _) = self.group.forward, self.group.output
        assert script is not None
        self._recorder.tracker.settle()
        operations = self._write(script, tensors)
        if self.owes_backward:  # what hooks do in the node of its output has that node's site
            self._recorder.call_stack.remember(operations[self.group.run[0].ending].site)
        self.edges += _positions(output, self.group.cached)
        allocations: dict[int, Allocation] = {}
        for name, item in self.group.cached.items():
            layer[name] = self._tensor(item, allocations) if type(item) is Result else item
        return self._tensor(output, allocations)

    def _copy_backward(self, gradient: Any) -> StandIn:
        recorder, books, backward = self._recorder, self._books, self.group.backward
        tracker, first = recorder.tracker, len(self.storages)
        tracker.settle()
        try:
            tensors = self._receive(gradient)
            form = self._form(tensors)
        except Incomparable:
            raise Unlike("backward is of another kind") from None
        if backward is None or backward.arrives != form:
            raise Unlike("no block that was run has shown this backward")
        script = backward.script
        allocations = {first + index: handle_of(tensor).allocation for index, tensor in enumerate(tensors)}
        if any(self.storages[at] not in tracker.alive for at in backward.outlived):
            raise Unlike("something else holds only some blocks' tensors")
        for copy, op in zip(self.operations, backward.forward.operations, strict=True):
            copy.differentiated = op.differentiated
        self.storages += [allocation.storage for allocation in allocations.values()]
        self._entries += map(self._source, tensors)
        before = tracker.last
        operations = self._write(script, tensors)
        for copy, op in zip(operations, script.operations, strict=True):
            copy.differentiated = op.differentiated
        # The copy held none of these, so they were seen to go too early, if at all.
        for at in script.released.keys() & self.edges:
            op, storage = (*operations, before)[script.released[at]], self.storages[at]
            if storage in tracker.alive:
                op.releases = tuple([other for other in op.releases if other is not storage])
            else:
                books.moved[storage] = op
        del tracker.alive[self.storages[first]]  # the engine holds it until this function returns
        arrived = weakref.ref(allocations.pop(first))
        for at, result in sorted(backward.gradients.items(), key=lambda pair: pair[1].storage):
            parameter: Any = self._parameters[at]
            if result.storage in script.made:
                local = self._tensor(result, allocations)
                parameter.grad = (
                    new_dtensor(result.spread[0], local, result.spread[1]) if result.spread else local
                )
            else:
                handle = handle_of(parameter.grad)
                handle.node = None if result.entry is None else self._entries[result.entry]
                handle.allocation.value = handle.allocation.most_set = None
            dispatch.run_gradient_hooks(parameter)
        leaves = self._tensor(backward.leaves, allocations)
        self._passing, self.released = (
            (arrived, weakref.ref(leaves._fxmem.allocation), tracker.last),
            script.released,
        )
        return self._view_of(leaves) if backward.leaves.is_view else leaves

    def _view_of(self, tensor: StandIn) -> Any:
        """The engine sums gradients in place, unless the first is a view."""
        recorder, tracker = self._recorder, self._recorder.tracker
        tracker.settle()
        builder, recorder.builder = recorder.builder, None
        view: Any = torch.ops.aten.alias.default(tensor)
        tracker.operations.pop()
        recorder.builder, tracker.last, view._fxmem = builder, tracker.operations[-1], tensor._fxmem
        return view

    def _tensor(self, result: Result, allocations: dict[int, Allocation]) -> StandIn:
        recorder, storage = self._recorder, self.storages[result.storage]
        if result.storage not in allocations:
            allocations[result.storage] = recorder.allocate(storage, recorder.device, None)
        tensor = laid_out(allocations[result.storage], result.layout)
        if recorder.builder is not None and result.entry is not None:
            entry = tensor._fxmem.node = self._entries[result.entry]
            while (earlier := next((e for e in entry.sources if e.storage is storage), None)) is not None:
                entry = earlier
            recorder.builder.first.setdefault(storage, entry)
        return tensor


class _Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, given: torch.Tensor) -> torch.Tensor:
        ctx.copy = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        with no_function_modes():
            return None, None, ctx.copy(gradient)
