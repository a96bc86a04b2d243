"""A round: the calls and backwards from one moment at which no graph is alive to the next."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from fxmem.training.example_inputs import Shapes, grown_like
from fxmem.training.loop.calls import Sketch
from fxmem.training.replan import elements_of, is_covered


class Link(NamedTuple):
    """The loop's own code between earlier results and a tensor, as the autograd graph shows it."""

    sources: tuple[tuple[int, str], ...] = ()  # how many events ago, and the name in that event's result
    kinds: frozenset[type] = frozenset()  # of its nodes
    nodes: int = 0
    saved_bytes: int = 0
    largest_bytes: int = 0  # of its results
    held_bytes: int = 0  # results that the loop's variables keep through backward, such as logits
    temporary_bytes: int = 0  # what its backward takes at once, with the gradients that it returns
    paired_bytes: int = 0  # its largest result with an entry for each pair of samples
    data_bytes: int = 0  # the rest of the data that its targets are cut from
    is_chunked_cross_entropy: bool = False  # and it chunks nothing else

    def scaled(self, factor: float, batch_factor: float) -> Link:
        """Return it for inputs of `factor` times the elements, in `batch_factor` times the samples."""
        share, square = self.paired_bytes / max(self.largest_bytes, 1), max(batch_factor**2, factor)
        factor += share * (square - factor)
        return self._replace(
            saved_bytes=math.ceil(self.saved_bytes * factor),
            largest_bytes=math.ceil(self.largest_bytes * factor),
            held_bytes=math.ceil(self.held_bytes * factor),
            temporary_bytes=math.ceil(self.temporary_bytes * factor),
            paired_bytes=int(self.paired_bytes * square),
        )

    def is_within(self, other: Link) -> bool:
        return self.kinds <= other.kinds and all(map(int.__le__, self[2:7], other[2:7]))


@dataclass(frozen=True, slots=True)
class Call:
    """An outermost call of one of the loop's modules."""

    module: weakref.ref[nn.Module]
    has_graph: bool
    autocast: torch.dtype | None
    kind: Hashable
    shapes: Shapes
    links: tuple[Link | None, ...] = ()  # for each tensor
    dropped: tuple[int, ...] = ()  # the events, counted back, whose graphs have died since the last one
    arguments: Sketch | None = None
    trained: tuple[bool, ...] = ()  # for each of the module's parameters; a GAN's loop may switch them

    def is_like(self, other: Event) -> bool:
        return type(other) is Call and (self.module, self.has_graph) == (other.module, other.has_graph)

    def is_within(self, other: Event, resizes: bool) -> bool:
        return (
            self.is_like(other)
            and type(other) is Call
            and (self.kind, self.autocast) == (other.kind, other.autocast)
            and is_covered(self.shapes, other.shapes, resizes)
        )


@dataclass(frozen=True, slots=True)
class Backward:
    """A call of `backward` or of `torch.autograd.grad`."""

    loss: Link
    keeps_graph: bool
    creates_graph: bool
    accumulates: bool
    dropped: tuple[int, ...] = ()

    def is_like(self, other: Event) -> bool:
        return type(other) is Backward and self._flags() == other._flags()

    def is_within(self, other: Event, resizes: bool) -> bool:
        return self.is_like(other) and type(other) is Backward and self.loss.is_within(other.loss)

    def _flags(self) -> tuple[bool, ...]:
        return self.keeps_graph, self.creates_graph, self.accumulates


Event = Call | Backward
Round = tuple[Event, ...]


def place_of(event: Event, known: Round, start: int, resizes: bool) -> int | None:
    """Return where, from `start` on, a known round has an event that takes as much. Calls may be left out."""
    for at in range(start, len(known)):
        if event.is_within(known[at], resizes):
            return at
        if type(known[at]) is Backward:
            break
    return None


def is_part_of(events: Round, known: Round, resizes: bool) -> bool:
    start = 0
    for event in events:
        if (at := place_of(event, known, start, resizes)) is None:
            return False
        start = at + 1
    return True


def continued(events: Round, known: Round, grows: bool) -> Round | None:
    """Return `events` with the rest of a round that starts alike. That `grows` as the last call did."""
    if len(known) <= len(events) or not all(e.is_like(k) for e, k in zip(events, known, strict=False)):
        return None
    now, then, rest = events[-1], known[len(events) - 1], known[len(events) :]
    assert type(now) is Call and type(then) is Call
    return (*events, *(resized(rest, then.shapes, now.shapes) if grows else rest))


def resized(events: Round, before: Shapes, now: Shapes) -> Round:
    """Return the events for a batch of other shapes."""
    batches = [next((shape[0] for shape in shapes if shape), 1) for shapes in (now, before)]
    factors = elements_of(now) / max(elements_of(before), 1), batches[0] / max(batches[1], 1)

    def grown(event: Event) -> Event:
        if isinstance(event, Backward):
            return replace(event, loss=event.loss.scaled(*factors))
        links = tuple(link and link.scaled(*factors) for link in event.links)
        return replace(event, shapes=grown_like(event.shapes, before, now), links=links)

    return tuple(map(grown, events))
