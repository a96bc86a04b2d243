"""A step at a size that was not captured, from captures at other sizes.

While no kernel or branch changes, the step is the same operations, and each of its storages has a size that
is a polynomial in the batch or the length.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from itertools import islice

from fxmem.analysis import Prediction, Timeline
from fxmem.analysis.timeline import simulate
from fxmem.graph import NO_SCRATCH, LazyGraph, Operation, Scratch, Storage

_MOST_UNMATCHED = 0.01  # of the bytes; a batch of one does without some small copies

Outline = dict[tuple[Hashable, ...], list[int]]
"""The bytes that a prediction asks of an allocator, by the place in the program that asks."""
_STORAGES, _SCRATCH = 0, 1  # how a place starts


def _timelines(prediction: Prediction) -> Iterator[tuple[int, Timeline]]:
    return enumerate((prediction.timeline, *prediction.alternatives))


def _place(kind: int, way: int, op: Operation) -> tuple[Hashable, ...]:
    site = op.site
    return kind, way, id(op.target), op.phase, site.module, site.file, site.line  # overloads hash slowly


def outline_of(prediction: Prediction) -> Outline:
    outline: Outline = defaultdict(list)
    for way, timeline in _timelines(prediction):
        seen: set[Storage] = set()
        for op in (*timeline.recording.warmup, *timeline.operations):
            if op.allocates:
                outline[_place(_STORAGES, way, op)] += [s.nbytes for s in op.allocates if s not in seen]
                seen.update(op.allocates)
            if op.scratch is not NO_SCRATCH:
                outline[_place(_SCRATCH, way, op)] += *op.scratch.blocks, op.scratch.unknown
    return dict(outline)


def outline_at(size: int, known: Mapping[int, Outline]) -> Outline | None:
    """Follow the polynomials through two or three outlines, the nearest first. Give None for unlike steps."""
    sizes, (first, *others) = list(known), known.values()

    @functools.cache
    def through(*values: int) -> int:
        slope = Fraction(values[1] - values[0], sizes[1] - sizes[0])
        value = values[0] + slope * (size - sizes[0])
        if len(values) > 2:
            bend = (Fraction(values[2] - values[1], sizes[2] - sizes[1]) - slope) / (sizes[2] - sizes[0])
            if bend.denominator == 1:  # else a rule changes between the sizes
                value += bend * (size - sizes[0]) * (size - sizes[1])
        return max(round(value), 0)

    outline, unmatched = {}, 0
    for place, nbytes in first.items():
        rows = [nbytes]
        for other in others:
            if place not in other or len(other[place]) != len(nbytes):
                break
            rows.append(other[place])
        outline[place] = [*map(through, *rows)] if len(rows) > 1 else nbytes
        unmatched += sum(nbytes) if len(rows) == 1 and place[0] == _STORAGES else 0
    return outline if unmatched <= _MOST_UNMATCHED * sum(map(sum, first.values())) else None


def resized(prediction: Prediction, outline: Outline) -> Prediction:
    """Return the steady step of `prediction` with the bytes of `outline`. It has no step graph."""
    left = {place: iter(nbytes) for place, nbytes in outline.items()}
    first, *others = [_resized(way, timeline, left) for way, timeline in _timelines(prediction)]
    return Prediction(first, others, prediction.parallel)


def _resized(way: int, timeline: Timeline, left: Mapping[tuple[Hashable, ...], Iterator[int]]) -> Timeline:
    twins: dict[Storage, Storage] = {}

    def operation(op: Operation) -> Operation:
        if (scratch := op.scratch) is not NO_SCRATCH:
            *blocks, unknown = islice(left[_place(_SCRATCH, way, op)], len(scratch.blocks) + 1)
            scratch = Scratch(tuple(blocks), unknown, scratch.reason, scratch.workspaces)
        elif not op.allocates and not op.releases:
            return op
        for s in op.allocates:
            if s not in twins:
                nbytes = next(left[_place(_STORAGES, way, op)])
                twins[s] = Storage(nbytes, s.category, s.value, s.site, s.name, s.counted, False, s.stream)
        made, freed = (tuple(map(twins.get, each, each)) for each in (op.allocates, op.releases))
        return Operation(
            op.target, op.phase, op.site, (), (), made, scratch, freed, op.empties_cache, op.recomputed
        )

    recording = timeline.recording
    warmup, steady = [*map(operation, recording.warmup)], [*map(operation, timeline.operations)]
    graph = LazyGraph(steady, timeline.step.placeholders, lambda _: None)
    recording = replace(recording, graph=graph, warmup=warmup)
    return simulate(recording, timeline.card, expandable_segments=timeline.expandable_segments)
