"""The best trades of memory for time along a chain, on plain numbers.

Forward walks the chain's positions upwards and backward walks them down again. So what a stretch keeps
for backward weighs on every later stretch, and on no earlier one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
_Way = tuple[
    int, float, int, Any
]  # its peak and cost, the number of its first option, and the way from there
_PEAK = itemgetter(0)


@dataclass(frozen=True, slots=True)
class Option(Generic[T]):
    """One way to run the stretch between two positions."""

    start: int
    stop: int
    peak: int  # during the stretch's own forward and backward, if nothing before it changed
    kept: int  # the change in what stays allocated while later stretches run
    cost: float
    choice: T | None = None


class Solution(NamedTuple):
    peak: int
    cost: float
    way: _Way
    offered: list[Any]  # each option's choice

    def choices(self) -> list[Any]:
        result, (_, _, number, rest) = [], self.way
        while rest is not None:
            if (choice := self.offered[number]) is not None:
                result.append(choice)
            _, _, number, rest = rest
        return result


def solve(options: Iterable[Option[T]], start: int, stop: int, tail: int, most: int = 256) -> list[Solution]:
    """Return the ways from `start` to `stop` that no other beats in both peak and cost, lowest peak first.

    `tail` is the peak of what runs between the chain's forward and its backward. The result is exact as
    long as no position has more than `most` such ways; the lowest peak is exact in any case.
    """
    leaving: dict[int, list[tuple[int, Option[T]]]] = defaultdict(list)
    offered: list[T | None] = []
    for option in options:
        leaving[option.start].append((len(offered), option))
        offered.append(option.choice)
    best: dict[int, list[_Way]] = {stop: [(tail, 0.0, 0, None)]}
    for position in sorted(leaving, reverse=True):
        found: list[_Way] = []
        for number, option in leaving[position]:
            kept, cost, later = option.kept, option.cost, best.get(option.stop, [])
            # Once this stretch sets the peak, paying more later gains nothing.
            if below := bisect_right(later, option.peak - kept, key=_PEAK):
                found.append((option.peak, later[below - 1][1] + cost, number, later[below - 1]))
            found += [(way[0] + kept, way[1] + cost, number, way) for way in later[below:]]
        if found:
            best[position] = _thinned(_unbeaten(found), most)
    return [Solution(way[0], way[1], way, offered) for way in best[start]]


def _unbeaten(found: list[_Way]) -> list[_Way]:
    found.sort()
    result, cheapest = [], float("inf")
    for way in found:
        if way[1] < cheapest:
            cheapest = way[1]
            result.append(way)
    return result


def _thinned(ways: list[_Way], most: int) -> list[_Way]:
    """Keep the lowest way, and the cheapest in each of equal bands of peak."""
    if len(ways) <= most:
        return ways
    lowest, span = ways[0][0], ways[-1][0] - ways[0][0]
    bands = {(way[0] - lowest) * (most - 1) // (span + 1): way for way in ways[1:]} if most > 1 else {}
    return [ways[0], *bands.values()]
