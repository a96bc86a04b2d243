"""A round: the calls and backwards from one moment at which no graph is alive to the next."""

from __future__ import annotations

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
    nodes: int = 0
    saved_bytes: int = 0
    largest_bytes: int = 0  # of its results
    held_bytes: int = 0  # results that the loop's variables keep through backward, such as logits
    temporary_bytes: int = 0  # what its backward takes at once, with the gradients that it returns

    def scaled(self, factor: float) -> Link:
        sizes = self.saved_bytes, self.largest_bytes, self.held_bytes, self.temporary_bytes
        return Link(self.sources, self.nodes, *(int(size * factor) for size in sizes))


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
        return (
            self.is_like(other)
            and type(other) is Backward
            and all(map(int.__le__, self.loss[1:], other.loss[1:]))
        )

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
    factor = elements_of(now.shapes) / max(elements_of(then.shapes), 1)

    def grown(event: Event) -> Event:
        if isinstance(event, Backward):
            return replace(event, loss=event.loss.scaled(factor))
        links = tuple(link and link.scaled(factor) for link in event.links)
        return replace(event, shapes=grown_like(event.shapes, then.shapes, now.shapes), links=links)

    return (*events, *(map(grown, rest) if grows else rest))
