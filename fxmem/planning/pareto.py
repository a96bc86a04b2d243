"""The curve of memory against time: sets of regions, from none to the one with the lowest peak.

It does not depend on the budget, which only picks a point on it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import itemgetter

from fxmem.analysis.roofline import REGION_SECONDS
from fxmem.devices.catalogue import Card
from fxmem.graph import Phase
from fxmem.planning.candidates import Chain, Limits, span_of
from fxmem.planning.saved_tensors import ModuleCall, Point, SavedTensorTrace
from fxmem.planning.simulator import Effect, Simulator, Span
from fxmem.recipes import Region
from fxmem.rewrite import LegalRegions

_GAIN_PER_SLOWDOWN = 1e-3  # a tenth more time must save more than a ten-thousandth of the peak
_LEAST_GAIN_ON_A_CARD = 1e-3  # of the peak; a smaller one can be lost in the allocator's rounding
# A region in one call: its rank among others, and its effects by the ids of those inside it.
_Place = tuple[tuple[int, ...], Region, Span, dict[tuple[int, ...], Effect]]


@dataclass(frozen=True, slots=True)
class Estimate:
    """A set of regions as the simulator sees it. Extra work is a share of the plain step's."""

    regions: tuple[Region, ...]
    peak: int
    extra_flops: float
    slowdown: float
    host_bytes: int
    frontier: ParetoFrontier = field(compare=False, repr=False)  # whose techniques go with the regions


class ParetoFrontier:
    """Estimates sets of regions for one step."""

    def __init__(
        self, saved: SavedTensorTrace, legal: LegalRegions, card: Card | None, plain: Simulator | None = None
    ) -> None:
        """If the techniques recompute, `plain` is the step without those."""
        self.simulator = Simulator(saved, card.link_bandwidth if card else None)
        self._least_gain = 0 if card is None else _LEAST_GAIN_ON_A_CARD
        self._saved, self.legal, self._plain = saved, legal, plain or self.simulator
        self._calls: dict[str, list[tuple[int, ModuleCall]]] = defaultdict(list)
        for order, call in enumerate(saved.calls):
            self._calls[call.path].append((order, call))
        self._places: dict[Region, list[_Place]] = {}

    def curve(self, limits: Limits, known: Iterable[Estimate]) -> list[Estimate]:
        """Return ever lower peaks at ever higher cost. The curve is nowhere worse than those `known`."""
        estimates = self._estimates([(), *self._solved(limits)], limits)
        if any(estimate.host_bytes > limits.host_bytes for estimate in estimates):
            lowest = min(estimates, key=lambda estimate: estimate.peak)
            # To send a block's input alone is slower than to send all that it saves, but needs far less room.
            blocks = [path for path in self.legal.blocks if path in self.legal.offloads]
            inputs = [Region(path) for path in blocks if path in self.legal.wholes]
            rations = lowest.regions, (*inputs, *(Region(path, offload=True) for path in blocks))
            for allowed in dict.fromkeys(self._first_offloads(each, limits.host_bytes) for each in rations):
                estimates += map(self.estimate, self._solved(replace(limits, offloads=allowed)))
            estimates = [estimate for estimate in estimates if estimate.host_bytes <= limits.host_bytes]
        estimates = sorted([*known, *estimates], key=lambda estimate: (estimate.slowdown, estimate.peak))
        curve = estimates[:1]
        for estimate in estimates:
            gain = 1 - estimate.peak / max(curve[-1].peak, 1)
            worth_it = gain > self._least_gain + _GAIN_PER_SLOWDOWN * (estimate.slowdown - curve[-1].slowdown)
            if worth_it and (limits.matmuls or not estimate.extra_flops):
                curve.append(estimate)
        return curve

    def _estimates(self, sets: list[tuple[Region, ...]], limits: Limits) -> list[Estimate]:
        """Leave out the sets that are slower than one whose peak none can beat."""
        found = [(regions, self.effects(regions)) for regions in dict.fromkeys(sets)]
        if limits.host_bytes:
            return [self._estimate(*each) for each in found]
        estimates = []
        for each in sorted(found, key=lambda each: self._slowdown(each[1])):
            estimates.append(last := self._estimate(*each))
            if last.peak <= self.simulator.floor and (limits.matmuls or not last.extra_flops):
                break
        return estimates

    def _solved(self, limits: Limits) -> list[tuple[Region, ...]]:
        chains = (Chain(self.simulator, self.legal, calls, turn, limits) for calls, turn in self._passes())
        passes = [chain.solutions() for chain in chains]
        sets = []
        for peak in sorted({solution.peak for solutions in passes for solution in solutions}):
            picks = [next((way for way in reversed(ways) if way.peak <= peak), ways[0]) for ways in passes]
            sets.append(_uncrossed(r for pick in picks for choice in pick.choices() for r in choice.regions))
        return sets

    def _first_offloads(self, regions: tuple[Region, ...], room: int) -> frozenset[tuple[str, bool]]:
        """Return the offloads that the host has room for. The earliest free their memory for longest."""
        allowed = set()
        for region in regions:
            if region.offload:
                inner = [other for other in regions if other == Region(region.module)]
                size = sum(effect.host_bytes for effect in self.effects([region, *inner]))
                if size <= room:
                    room -= size
                    allowed.add((region.module, bool(inner)))
        return frozenset(allowed)

    def estimate(self, regions: Iterable[Region]) -> Estimate:
        regions = tuple(regions)
        return self._estimate(regions, self.effects(regions))

    def _estimate(self, regions: tuple[Region, ...], effects: list[Effect]) -> Estimate:
        simulator, plain_flops = self.simulator, self._plain.flops[-1]
        peak = simulator.peak(effects, simulator.changes(effects), [(0, simulator.end)])
        flops = sum(effect.flops for effect in effects) + max(simulator.flops[-1] - plain_flops, 0)
        host_bytes = sum(effect.host_bytes for effect in effects)
        return Estimate(regions, peak, flops / max(plain_flops, 1), self._slowdown(effects), host_bytes, self)

    def _slowdown(self, effects: list[Effect]) -> float:
        plain = self._plain.seconds[-1]
        seconds = sum(effect.seconds for effect in effects) + max(self.simulator.seconds[-1] - plain, 0)
        return (seconds + REGION_SECONDS * sum(self.legal.tiles.values())) / plain

    def spare_bytes(self, estimate: Estimate, shape: tuple[int, ...]) -> int | None:
        """Return the room below the estimate's peak while tensors of a shape are made; None if none is."""
        simulator = self.simulator
        times = [time for storage, time in simulator.born.items() if storage.value.shape == shape]
        if not times:
            return None
        effects = self.effects(estimate.regions)
        return estimate.peak - simulator.peak(
            effects, simulator.changes(effects), [(min(times), max(times) + 1)]
        )

    def worth(self, region: Region) -> tuple[int, float]:
        """Return the bytes that a region by itself frees at most, and its share of FLOPs."""
        simulator, effects = self.simulator, self.effects([region])
        changes = simulator.changes(effects)
        lowest = min(accumulate(changes[time] for time in sorted(changes)), default=0)
        return max(-lowest, 0), sum(effect.flops for effect in effects) / max(simulator.flops[-1], 1)

    def effects(self, regions: Iterable[Region]) -> list[Effect]:
        """Return the effects of the outermost regions, over all calls of their modules."""
        spans = [entry for region in regions for entry in self._places_of(region)]
        spans.sort(key=itemgetter(0))
        return self._nested(spans[::-1], None)

    def _places_of(self, region: Region) -> list[_Place]:
        if (places := self._places.get(region)) is not None:
            return places
        places = self._places[region] = []
        for order, call in self._calls.get(region.module, ()):
            if (span := span_of(call, region)) is not None and span[0].saves < span[1].saves:
                width = region.nodes[1] - region.nodes[0] if region.nodes else len(call.cuts) + 1
                width += region.offload  # it goes around the same call's region
                places.append(((*span[0], -span[1].time, -span[1].saves, -order, -width), region, span, {}))
        return places

    def _nested(self, pending: list[_Place], stop: Point | None) -> list[Effect]:
        effects = []
        while pending and (stop is None or pending[-1][2][1] <= stop):
            _, region, span, known = pending.pop()
            inner = self._nested(pending, span[1])
            if (key := (*map(id, inner),)) not in known:
                known[key] = self.simulator.of(region, span, inner)
            effects.append(known[key])
        return effects

    def _passes(self) -> Iterator[tuple[list[ModuleCall], int]]:
        """Yield each forward's calls and the start of its backward, the highest pass first.

        A module that runs in several passes, as with micro-batches, gets its regions from the highest.
        """
        operations, levels = self._saved.operations, self.simulator.levels
        turns = [
            time
            for time, op in enumerate(operations)
            if op.phase is Phase.BACKWARD and time and operations[time - 1].phase is not Phase.BACKWARD
        ]
        calls: dict[int, list[ModuleCall]] = defaultdict(list)
        for call in self._saved.calls:
            index = bisect_left(turns, call.stop.time)
            if index < len(turns) and (index == 0 or call.start.time >= turns[index - 1]):
                calls[turns[index]].append(call)
        planned: set[str] = set()
        for turn in sorted(calls, key=lambda turn: -levels[turn]):
            new = [call for call in calls[turn] if call.path not in planned]
            planned.update(call.path for call in new if call.start.saves < call.stop.saves)
            if new:
                yield new, turn


def _uncrossed(regions: Iterable[Region]) -> tuple[Region, ...]:
    """Drop regions that cross an earlier one, as those chosen for different calls of one module may."""
    kept: dict[Region, None] = {}
    ranges: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for region in regions:
        if region.nodes is not None and region not in kept:
            a, b = region.nodes
            if any(a < c < b < d or c < a < d < b for c, d in ranges[region.module]):
                continue
            ranges[region.module].append(region.nodes)
        kept[region] = None
    return tuple(kept)
