"""The regions worth offering to the solver, for one forward pass and its backward."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fxmem.planning.saved_tensors import ModuleCall
from fxmem.planning.simulator import Effect, Simulator, Span
from fxmem.planning.solver import Option, Solution, solve
from fxmem.recipes import Region
from fxmem.rewrite import LegalRegions

_MOST_WORK = 150_000  # operations to simulate for the ranges of one graph; beyond it, long ones thin out
_BLOCK_WAYS = 48  # solutions to look at when finding which of a repeated block's regions are ever of use


@dataclass(frozen=True, slots=True)
class Limits:
    """What regions may do."""

    matmuls: bool  # recompute matmuls, convolutions and attention
    host_bytes: int  # offload so much to the host
    offloads: frozenset[tuple[str, bool]] | None = None  # only from these modules, as regions or not


class _Kind(NamedTuple):
    nodes: tuple[int, int] | None
    nested: bool
    offload: bool = False


@dataclass(frozen=True, slots=True)
class Choice:
    """A region, and all regions nested in it."""

    regions: tuple[Region, ...]
    effect: Effect


def span_of(call: ModuleCall, region: Region) -> Span | None:
    """Return where a region lies in one call of its module, and what it reads."""
    if region.nodes is None:
        return call.start, call.stop, call.inputs
    first, after = region.nodes
    if after >= len(call.cuts):  # this call failed a guard, and ran the module's own forward
        return None
    return call.cuts[first], call.cuts[after], [s for reads in call.reads[first:after] for s in reads]


class Chain:
    """One pass as the solver sees it: positions where a region may start or stop, and options between."""

    def __init__(
        self, simulator: Simulator, legal: LegalRegions, calls: list[ModuleCall], turn: int, limits: Limits
    ) -> None:
        """`turn` is the first operation of backward."""
        self._simulator, self._legal, self._turn, self._limits = simulator, legal, turn, limits
        # What a first backward has saved anew, as for a gradient penalty, weighs on the second.
        is_twice = any(len(save.uses) > 1 for save in simulator.saved.saves if save.packed <= turn)
        self._crest = max(range(turn, simulator.end), key=simulator.levels.__getitem__) if is_twice else turn
        self._points = sorted({point for call in calls for point in (call.start, *call.cuts, call.stop)})
        self._position = {point: index for index, point in enumerate(self._points)}
        self._finished = self._backward_times()
        self._options: list[Option[Choice]] = []  # in the order of their calls' ends, so inner ones first
        signatures = [self._signature(call) for call in calls]
        # The root's own forward may hold their inputs. Else it is left out: compiled, it would be one region.
        has_checkpoints = any(operation.recomputed for operation in simulator.saved.operations)
        twins = Counter(signatures)
        useful: dict[Hashable, list[_Kind]] = {}
        for call, signature in zip(calls, signatures, strict=True):
            if call.start.saves == call.stop.saves:
                continue
            before = len(self._options)
            self._offer(call, useful[signature] if signature in useful else self._kinds(call))
            if twins[signature] > 1 and signature not in useful:
                self._options[before:] = self._ever_chosen(call, self._options[before:])
                own = [option.choice.regions for option in self._options[before:] if option.choice]
                useful[signature] = [_Kind(outer.nodes, bool(rest)) for outer, *rest in own]
            if limits.host_bytes and call.path in legal.offloads and (call.path or has_checkpoints):
                kinds = [_Kind(None, nested, offload=True) for nested in (False, call.path in legal.wholes)]
                rationed = limits.offloads
                self._offer(
                    call,
                    [
                        k
                        for k in dict.fromkeys(kinds)
                        if rationed is None or (call.path, k.nested) in rationed
                    ],
                )

    def solutions(self) -> list[Solution]:
        """Return the pass's best trades, lowest peak first."""
        last = len(self._points) - 1
        middle = self._simulator.levels[self._points[last].time : self._finished[last]]
        return self._solve(self._options, 0, last, max(middle, default=0))

    def _backward_times(self) -> list[int]:
        """Return, for each position, the operation at which backward is done with all that lies after it."""
        saves, times = self._simulator.saved.saves, []
        index = bisect_left(saves, self._turn + 1, key=lambda save: save.packed)
        time = self._turn
        for point in reversed(self._points):
            for save in saves[point.saves : index]:
                if save.unpacked is not None:
                    retained = save.dropped + 1 == self._simulator.end  # held long after its use
                    time = max(time, save.unpacked if retained else save.dropped + 1)
            index = point.saves
            times.append(time)
        return times[::-1]

    def _windows(self, start: int, stop: int) -> tuple[tuple[int, int], ...]:
        forward = self._points[start].time, self._points[stop].time
        return forward, (self._finished[stop], self._finished[start])

    def _signature(self, call: ModuleCall) -> Hashable:
        graph = self._legal.graphs.get(call.path)
        operations = self._simulator.saved.operations[call.start.time : call.stop.time]
        work = tuple((id(op.target), *(s.nbytes for s in op.allocates)) for op in operations)
        allowed = (graph.key, graph.limits) if graph else None
        return allowed, call.path in self._legal.wholes, call.stop.saves - call.start.saves, work

    def _ranges(self, call: ModuleCall) -> Iterator[tuple[int, int] | None]:
        """Yield the call's candidate regions, shorter ones first."""
        graph = self._legal.graphs.get(call.path)
        if graph is not None and len(call.cuts) == len(graph.nodes) + 1:
            cuts, operations = call.cuts, self._simulator.saved.operations
            nodes = range(len(graph.nodes))
            # A region that starts at a view, or goes on past its last save, does no more than a shorter one.
            starts = [
                i for i in nodes if any(op.allocates for op in operations[cuts[i].time : cuts[i + 1].time])
            ]
            stops = [i + 1 for i in nodes if cuts[i + 1].saves > cuts[i].saves]
            for fineness in (64, 16, 8, 4, 2, 1):
                ranges = [pair for pair in _pairs(starts, stops, fineness) if graph.allows(*pair)]
                if sum(cuts[stop].time - cuts[start].time for start, stop in ranges) <= _MOST_WORK:
                    break
            yield from sorted(ranges, key=lambda pair: pair[1] - pair[0])
        if call.path in self._legal.wholes:
            yield None

    def _kinds(self, call: ModuleCall) -> Iterator[_Kind]:
        """Tiles do what nested regions would, and recompute nothing twice."""
        for nodes in self._ranges(call):
            yield from (_Kind(nodes, nested) for nested in dict.fromkeys((False, not self._legal.tiles)))

    def _offer(self, call: ModuleCall, kinds: Iterable[_Kind]) -> None:
        known = len(self._options)
        while known and self._options[known - 1].start >= self._position[call.start]:
            known -= 1
        has_inner_calls = known < len(self._options)
        for nodes, nested, offload in kinds:
            region = Region(call.path, nodes, offload)
            span = span_of(call, region)
            if span is None or span[0] == span[1] or (nested and nodes is not None and not has_inner_calls):
                continue
            start, stop = self._position[span[0]], self._position[span[1]]
            inner: list[Choice] = []
            if nested and offload:  # only the region's inputs travel
                inner = [Choice((Region(call.path),), self._simulator.effect(*span))]
            elif nested and not (inner := self._lowest_within(self._options[known:], start, stop)):
                continue
            effect = self._simulator.of(region, span, [choice.effect for choice in inner])
            if (effect.flops and not self._limits.matmuls) or effect.host_bytes > self._limits.host_bytes:
                continue
            changes = self._simulator.changes([effect])
            kept = sum(change for time, change in changes.items() if time <= self._crest)
            if kept < 0:
                peak = self._simulator.peak([effect], changes, self._windows(start, stop))
                peak += sum(size for _, size in effect.loads[-1:])  # on its way for a like call before it
                regions = (region, *(other for choice in inner for other in choice.regions))
                self._options.append(Option(start, stop, peak, kept, effect.seconds, Choice(regions, effect)))

    def _lowest_within(self, options: list[Option[Choice]], start: int, stop: int) -> list[Choice]:
        """Return the inner regions that make a recomputation of the stretch need the least."""
        within = [
            option
            for option in options
            if start <= option.start and option.stop <= stop and option.stop - option.start < stop - start
            if option.choice and not option.choice.regions[0].offload
        ]
        return self._solve(within, start, stop, 0, most=1)[0].choices() if within else []

    def _ever_chosen(self, call: ModuleCall, own: list[Option[Choice]]) -> list[Option[Choice]]:
        """Solve one block under light to heavy pressure from later ones, and return the options used."""
        start, stop = self._position[call.start], self._position[call.stop]
        options = [option for option in self._options if start <= option.start and option.stop <= stop]
        top = self._simulator.peak([], {}, self._windows(start, stop))
        reach = -min((option.kept for option in options), default=0)
        used = {
            id(choice)
            for tail in (0, top - reach // 2, top, top + reach // 2, top + 4 * reach)
            for solution in self._solve(options, start, stop, tail, _BLOCK_WAYS)
            for choice in solution.choices()
        }
        return [option for option in own if id(option.choice) in used]

    def _solve(
        self, options: list[Option[Choice]], start: int, stop: int, tail: int, most: int = 256
    ) -> list[Solution]:
        ends = sorted(
            {start, stop, *(option.start for option in options), *(option.stop for option in options)}
        )
        levels = self._simulator.levels
        plain: list[Option[Choice]] = [
            Option(a, b, max(max(levels[low:high], default=0) for low, high in self._windows(a, b)), 0, 0.0)
            for a, b in itertools.pairwise(ends)
        ]
        return solve([*plain, *options], start, stop, tail, most)


def _pairs(starts: list[int], stops: list[int], fineness: int) -> Iterator[tuple[int, int]]:
    """Yield ranges. Those longer than `fineness` starts lie on a grid that widens with their length."""
    for i, start in enumerate(starts):
        for stop in stops[bisect_left(stops, start + 1) :]:
            j = bisect_left(starts, stop)
            grid = 2 ** max(((j - i) // fineness).bit_length() - 1, 0)
            if i % grid == 0 and (j % grid == 0 or stop == stops[-1]):
                yield start, stop
