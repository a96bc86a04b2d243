"""What a heatmap shows, apart from how it is drawn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import networkx as nx

from fxmem.graph import Category
from fxmem.report.heatmap.region_marks import Marks


@dataclass(eq=False)
class Box:
    """A module, a run of identical blocks, or one operation."""

    name: str
    kind: str  # what stands beside the name
    path: str  # the full name, for the tooltip
    held: Counter[Category] = field(default_factory=Counter)  # bytes at the peak
    marks: Marks = field(default_factory=Marks)

    @property
    def bytes(self) -> int:
        return sum(self.held.values())


@dataclass(eq=False)
class Frame:
    """An opened module."""

    name: str
    path: str
    parts: list[Box | Frame] = field(default_factory=list)
    bytes: int = 0
    marks: Marks = field(default_factory=Marks)


@dataclass
class Scene:
    parts: list[Box | Frame]
    flow: nx.DiGraph  # between boxes, which are in the order of their first operation
    peak: Box | None  # None if the peak is outside a zoom
    subject: str = ""  # the module that is zoomed into

    def walk(self) -> Iterator[Box | Frame]:
        pending = self.parts[::-1]
        while pending:
            part = pending.pop()
            yield part
            if isinstance(part, Frame):
                pending += part.parts[::-1]

    @property
    def boxes(self) -> list[Box]:
        return [part for part in self.walk() if isinstance(part, Box)]
