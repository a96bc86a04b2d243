"""Find the graphs of a model, and prove each against the example."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from fxmem.capture.blocks import is_layer
from fxmem.capture.repeats.likeness import Unlike
from fxmem.rewrite.legality.call_tree import Event, LoopScope, Observer, Transcript, flatten
from fxmem.rewrite.legality.hazards import Hazards
from fxmem.rewrite.state.arg_spec import layout_of, leaves, tensors_in
from fxmem.rewrite.state.bytecode_refs import forward_names
from fxmem.rewrite.tracer import records
from fxmem.rewrite.tracer.graph_builder import STEP, Fragility
from fxmem.rewrite.tracer.proxy import is_proxy
from fxmem.rewrite.tracer.reorder_gated import swapped_limits
from fxmem.rewrite.tracer.text_guards import fits
from fxmem.rewrite.tracer.trace import Refusal, Traced, trace, without_text

logger = logging.getLogger("fxmem")


@dataclass(frozen=True, slots=True)
class Node:
    """One tensor operation of a graph, or one call of a module."""

    text: str  # for people: "attn.qkv", "gelu", or "mlp: mul" for an operation of an inlined module
    module: str | None = None  # the path, from the model, of the module that it calls


@dataclass(frozen=True, slots=True)
class ForwardGraph:
    """A module's forward as a list of nodes."""

    nodes: tuple[Node, ...]
    key: str  # equal for graphs that run the same code on the same classes, whatever the sizes
    limits: tuple[int, ...] = field(repr=False)  # for each start, the largest stop of a region
    traced: Traced = field(repr=False, compare=False)

    def allows(self, start: int, stop: int) -> bool:
        """May `nodes[start:stop]` be a region?"""
        return 0 <= start < len(self.limits) and start < stop <= self.limits[start]


def forward_graph_of(path: str, module: nn.Module, traced: Traced, limits: Collection[int]) -> ForwardGraph:
    prefix = f"{path}." if path else ""
    called = {node.meta[STEP]: str(node.target) for node in traced.graph.find_nodes(op="call_module")}
    nodes = tuple(
        Node(text, prefix + called[index] if index in called else None)
        for index, text in enumerate(traced.texts)
    )
    classes = dict.fromkeys(type(module.get_submodule(target)).__name__ for target in called.values())
    return ForwardGraph(nodes, ":".join([traced.fingerprint, *classes]), tuple(limits), traced)


@dataclass(slots=True)
class _Proof:
    """A trace that ran just what the example's call did."""

    traced: Traced
    lines: list[object]
    steps: list[tuple[int, list[int]]]  # each one's end in the lines, and the numbers of its tensors


class Prover:
    """Traces each distinct call once. Another call with the same transcript needs only the guard."""

    def __init__(self, observer: Observer, hazards: Hazards, blocks: Collection[nn.Module]) -> None:
        self._observer, self._hazards = observer, hazards
        self._blocks = set(map(id, blocks))
        self._proofs: dict[type, list[_Proof]] = {}
        self._verdicts: dict[Event, tuple[Traced, list[int]] | str] = {}

    def graph(self, path: str, module: nn.Module) -> ForwardGraph | None:
        """Return the module's graph, if one graph does all that its calls in training did."""
        calls = [call for call in self._observer.calls.get(id(module), []) if call.settings.grad]  # type: ignore[union-attr]
        if not calls or is_layer(module) or "forward" in vars(module):
            return None
        first, limits = None, []
        for call in calls:
            try:
                traced, call_limits = self._verdict(module, call)
            except Refusal as refusal:
                logger.debug("%s keeps its own forward: %s.", path or "The model", refusal)
                return None
            first = first or traced
            if (traced.fingerprint, traced.assumptions.layout) != (
                first.fingerprint,
                first.assumptions.layout,
            ):
                return None
            limits.append(call_limits)
        assert first is not None
        return forward_graph_of(path, module, first, [min(stops) for stops in zip(*limits, strict=True)])

    def _verdict(self, module: nn.Module, call: Event) -> tuple[Traced, list[int]]:
        """The call may be a twin's. The trace's guard must then hold for the module itself as well."""
        if call not in self._verdicts:
            try:
                self._verdicts[call] = self._match(call.target, call) or self._prove(call.target, call)
            except Refusal as refusal:
                self._verdicts[call] = str(refusal)
        if isinstance(found := self._verdicts[call], str):
            raise Refusal(found, None)
        if call.target is not module:
            inlined = (id(module.get_submodule(path)) for path in found[0].inlined)
            if not (found[0].guard(module) and self._blocks.isdisjoint(inlined)):
                raise Unlike("a block does not pass the guard of its twin's graph")
        return found

    def _match(self, module: nn.Module, call: Event) -> tuple[Traced, list[int]] | None:
        inputs: list[torch.Tensor] = []
        layout = layout_of(call.arguments, inputs)
        for proof in self._proofs.get(type(module), []):
            traced = proof.traced
            if not fits(layout, traced.assumptions.layout) or not traced.guard(module):
                continue
            inlined = {id(module.get_submodule(path)) for path in traced.inlined}
            events = flatten(call, inlined)
            transcript = Transcript(inputs, events, call.result, call)
            if transcript.lines != proof.lines or inlined & self._blocks:
                continue
            if traced.fragility >= Fragility.SIZES and any(event.guesses for event in events):
                raise Refusal("it branches on sizes that may depend on values", None)
            ends = [0, *(position + 1 for position in transcript.positions)]
            steps, start = [], 0
            for stop, numbers in proof.steps:
                steps.append((events[ends[start] : ends[stop]], [transcript.tensors[n] for n in numbers]))
                start = stop
            return traced, swapped_limits(self._hazards.limits(call.start, steps), traced.swaps)
        return None

    def _prove(self, module: nn.Module, call: Event) -> tuple[Traced, list[int]]:
        called = set(self._blocks)
        descendants = [child for child in module.modules() if child is not module]
        while True:
            try:
                self._proofs.setdefault(type(module), []).append(
                    checked_trace(self._observer, module, call, called)
                )
                break
            except Refusal as refusal:
                if refusal.culprit is None:
                    raise
                # A failed proof blames the module itself, and then nothing is inlined.
                logger.debug("A %s stays a call: %s.", type(refusal.culprit).__name__, refusal)
                alike = type(refusal.culprit) is not nn.Sequential
                called.update(
                    id(child)
                    for child in descendants
                    if refusal.culprit in (module, child) or (alike and type(child) is type(refusal.culprit))
                )
        found = self._match(module, call)
        if found is None:
            raise Refusal("its guard does not hold on the example", None)
        return found


def _may_have_filled_a_cache(module: nn.Module) -> bool:
    """The graph of such a module holds only once it has run, and a plan must apply to a new one."""
    held = {**vars(module), **dict(module.named_buffers(recurse=False))}
    cls: Any = type(module)
    values = (held.get(name) for name in forward_names(cls).stored)
    return any(value is True or tensors_in(value) for value in values)


def checked_trace(
    observer: Observer, module: nn.Module, call: Event, called: set[int], coarse: bool = False
) -> _Proof:
    """Trace one call, and refuse a graph that runs other ATen operations than that call did."""
    inputs: list[torch.Tensor] = []
    layout = layout_of(call.arguments, inputs)
    scope = LoopScope(observer, call, inputs)
    with call.settings.applied(), observer:  # type: ignore[union-attr]
        traced = trace(module, layout, called, scope, coarse)
    inlined = {id(module.get_submodule(path)) for path in traced.inlined}
    for part in () if coarse else (module, *map(module.get_submodule, sorted(traced.inlined))):
        if _may_have_filled_a_cache(part):
            raise Refusal("a new instance may first fill a cache", None if part is module else part)
    if any(map(is_proxy, leaves([event.arguments for event in scope.events]))):
        raise Refusal("it hands a tensor to compiled code", module if inlined else None)
    results = [call.result, scope.result]
    results = list(map(records.tensors_of, results)) if coarse else results
    real = Transcript(inputs, flatten(call, inlined), results[0], call)
    run = Transcript(inputs, scope.events, results[1], call)
    if run.lines != real.lines or run.outside != real.outside:
        pairs = zip_longest(run.lines, real.lines)
        ran, wanted = next((pair for pair in pairs if pair[0] != pair[1]), ("other tensors", "its own"))
        raise Refusal(f"its trace runs {ran} for {wanted}", module if inlined else None)
    with call.settings.applied():  # type: ignore[union-attr]
        traced = without_text(module, traced)
    steps = [
        (
            bisect_left(run.positions, stop),
            [run.numbers[id(tensor)] for tensor in tensors if id(tensor) in run.numbers],
        )
        for stop, tensors in scope.steps
    ]
    return _Proof(traced, real.lines, steps)
