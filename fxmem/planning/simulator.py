"""The memory and the extra work of a step under a set of regions, without another capture.

A region holds its inputs in place of what it saves. When backward first asks for one of those tensors,
the region runs again up to its last save. An inner region's inputs count as saves of the outer one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from operator import sub

from fxmem.analysis.roofline import REGION_SECONDS
from fxmem.graph import Category, Operation, Phase, Storage
from fxmem.planning.saved_tensors import Point, Save, SavedTensorTrace
from fxmem.recipes import Region
from fxmem.rewrite.techniques.offload import SMALLEST_OFFLOAD
from fxmem.rewrite.techniques.pinned_pages import pinned_bytes

Span = tuple[
    Point, Point, Sequence[Storage]
]  # where a region starts and stops in one call, and what it reads


@dataclass(frozen=True, slots=True)
class Effect:
    """What one call of a region, with the regions inside it, does to the step."""

    start: Point
    stop: Point
    inputs: tuple[Storage, ...]
    recomputed_at: int | None  # None: backward never asks for what it saves
    held_until: int
    copies: tuple[tuple[int, int, int], ...]  # of recomputed tensors: first operation, last operation, bytes
    spikes: tuple[tuple[int, int], ...]  # before an operation, a recomputation holds so many bytes more
    flops: int
    seconds: float
    host_bytes: int = 0
    loads: tuple[
        tuple[int, int], ...
    ] = ()  # of an offload, in forward's order: when backward asks, and bytes
    in_flight: tuple[tuple[Storage, int], ...] = ()  # until which operation a copy to the host holds each


def _is_out_of_reach(storage: Storage, maker: Operation) -> bool:
    """Gathered weights and their buffers come and go around a module's forward, whatever regions it has."""
    in_forward = maker.phase is Phase.FORWARD and storage.category is Category.TEMPORARIES
    return in_forward or storage.category is Category.PARAMETERS


def _travels(storage: Storage) -> bool:
    is_weight = storage.category in (Category.PARAMETERS, Category.BUFFERS)
    return storage.counted and storage.nbytes >= SMALLEST_OFFLOAD and not is_weight


def _recomputations(saves: Sequence[Save], when: int) -> Iterator[tuple[int, list[int]]]:
    """For each backward through a region, yield when it runs again and until when each save then lives."""
    count = max(len(save.uses) for save in saves)
    for index in range(max(count, 1)):
        now = min(save.uses[index][0] for save in saves if len(save.uses) > index) if index else when
        yield now, [s.uses[index][1] if index + 1 < len(s.uses) else s.dropped for s in saves]


class Simulator:
    """Sizes are those that the step asks for; an allocator's rounding is left to the proof."""

    def __init__(self, saved: SavedTensorTrace, link_bandwidth: float | None) -> None:
        self.saved = saved
        self._link_bandwidth = link_bandwidth
        self.end = end = len(saved.operations)
        self.flops = list(accumulate((cost.flops for cost in saved.costs), initial=0))
        self.seconds = list(accumulate((cost.seconds for cost in saved.costs), initial=0.0))
        made = [(time, op, s) for time, op in enumerate(saved.operations) for s in op.allocates if s.counted]
        fixed = {s: time for time, op, s in made if _is_out_of_reach(s, op)}
        self._made = [
            [s for s in op.allocates if s.counted and s.nbytes and s not in fixed] for op in saved.operations
        ]
        self._made_bytes = [sum(storage.nbytes for storage in made) for made in self._made]
        self._scratch = [sum(op.scratch.blocks) for op in saved.operations]
        self.born = {storage: time for time, made in enumerate(self._made) for storage in made}
        self._released = {s: time for time, op in enumerate(saved.operations) for s in op.releases}
        self._savers: dict[Storage, list[int]] = defaultdict(list)
        for index, save in enumerate(saved.saves):
            if save.storage in self.born:
                self._savers[save.storage].append(index)

        self._last: dict[Storage, int] = {}
        changes, for_backward = [0] * (end + 1), [0] * (end + 1)
        for storage in (*(s for s in saved.residents if s.counted), *fixed, *self.born):
            drops = (saved.saves[index].dropped for index in self._savers.get(storage, ()))
            self._last[storage] = max(self._released.get(storage, end - 1), max(drops, default=0))
            changes[self.born.get(storage, fixed.get(storage, 0))] += storage.nbytes
            changes[self._last[storage] + 1] -= storage.nbytes
            for_backward[self._released.get(storage, end - 1) + 1] += storage.nbytes
            for_backward[self._last[storage] + 1] -= storage.nbytes
        self._alive = list(accumulate(changes[:-1]))
        self.levels = [alive + scratch for alive, scratch in zip(self._alive, self._scratch, strict=True)]
        # No regions give a lower peak, since all that they can free is what autograd alone holds.
        self.floor = max(map(sub, self.levels, accumulate(for_backward)), default=0)

    def effect(
        self, start: Point, stop: Point, reads: Iterable[Storage], inner: Sequence[Effect] = ()
    ) -> Effect:
        """Return the effect of a region around the disjoint regions `inner`, which are in order."""
        saves = self._saves(start, stop, inner)
        inputs = tuple(s for s in dict.fromkeys(reads) if self.born.get(s, self.end) < start.time)
        asked = [save.unpacked for save in saves if save.unpacked is not None]
        asked += [region.recomputed_at for region in inner if region.recomputed_at is not None]
        when = min(asked, default=None)
        held_until = max((save.dropped for save in saves), default=stop.time - 1)
        copies = [copy for region in inner for copy in region.copies]
        spikes = [spike for region in inner for spike in region.spikes]
        flops = sum(region.flops for region in inner)
        seconds = REGION_SECONDS + sum(region.seconds for region in inner)
        if when is not None and saves and when < self.end:
            last = saves[-1].packed
            for now, ends in _recomputations(saves, when):
                kept: dict[Storage, int] = {}
                for save, end in zip(saves, ends, strict=True):
                    if end >= now and self.born.get(save.storage, -1) >= start.time:
                        kept[save.storage] = max(end, kept.get(save.storage, 0))
                later = sum(size for first, _, size in copies if first == now)  # inner ones come after this
                copies += [(now, end, storage.nbytes) for storage, end in kept.items()]
                rise = self._recomputation_peak(start.time, last, kept) - sum(s.nbytes for s in kept)
                spikes.append((now, rise - later))
                flops += self.flops[last] - self.flops[start.time]
                seconds += self.seconds[last] - self.seconds[start.time]
        return Effect(start, stop, inputs, when, held_until, tuple(copies), tuple(spikes), flops, seconds)

    def of(self, region: Region, span: Span, inner: Sequence[Effect]) -> Effect:
        return self._offload(span[0], span[1], inner) if region.offload else self.effect(*span, inner)

    def _offload(self, start: Point, stop: Point, inner: Sequence[Effect]) -> Effect:
        """Return the effect of sending to the host what a call saves, its regions' inputs included."""
        saves = self._saves(start, stop, inner)
        travelling = [save for save in saves if _travels(save.storage)]
        sent = [list(load) for _, load in groupby(travelling, key=lambda save: save.packed)]
        ends = [*(load[0].packed for load in sent[1:]), stop.time][: len(sent)]
        in_flight: dict[Storage, int] = {}
        asked: dict[Storage, int] = {}
        outward = []
        for load, end in zip(sent, ends, strict=True):
            new = {save.storage for save in load} - in_flight.keys()
            in_flight.update(dict.fromkeys(new, end - 1))
            outward.append((sum(s.nbytes for s in new), self.seconds[end] - self.seconds[load[0].packed]))
            for save in load:
                if save.unpacked is not None:
                    asked[save.storage] = min(save.unpacked, asked.get(save.storage, self.end))
        # A fetched tensor goes after its last use. A region's input stays if the recomputation saves it.
        used = dict(asked)
        for save in self.saved.saves[start.saves : stop.saves]:
            if save.storage in used and save.uses:
                used[save.storage] = max(used[save.storage], save.uses[-1][1])
        back: dict[int, int] = defaultdict(int)
        for storage, time in asked.items():
            back[time] += storage.nbytes
        loads = sorted(back.items(), reverse=True)
        held_until = max((save.dropped for save in saves), default=0)
        recomputing = sum(region.seconds for region in inner)
        times = [*(time for time, _ in loads[:1]), *(time for time, _ in loads)]
        # A load comes during the backward of the next. The call's last is taken to have one like its first.
        windows = [self.seconds[a] - self.seconds[b] for a, b in pairwise(times)]
        if loads:
            windows[0] = recomputing + self.seconds[min(held_until + 1, self.end)] - self.seconds[times[0]]
        inward = [
            (size, window) for (_, size), window in zip(loads, [*windows[1:], *windows[:1]], strict=True)
        ]
        return Effect(
            start,
            stop,
            inputs=tuple(dict.fromkeys(save.storage for save in saves if save.storage not in in_flight)),
            recomputed_at=None,
            held_until=held_until,
            copies=(
                *(copy for region in inner for copy in region.copies),
                *((asked[storage], used[storage], storage.nbytes) for storage in asked),
            ),
            spikes=tuple(spike for region in inner for spike in region.spikes),
            flops=sum(region.flops for region in inner),
            seconds=REGION_SECONDS + recomputing + self._stalls([*outward, *inward]),
            host_bytes=pinned_bytes(storage.nbytes for storage in in_flight),
            loads=tuple(loads),
            in_flight=tuple(in_flight.items()),
        )

    def _stalls(self, copies: Iterable[tuple[int, float]]) -> float:
        """Return how long computation waits for copies, given the bytes of each and the work beside it."""
        assert self._link_bandwidth is not None
        return sum(max(size / self._link_bandwidth - beside, 0.0) for size, beside in copies)

    def _saves(self, start: Point, stop: Point, inner: Sequence[Effect]) -> list[Save]:
        saves, position = [], start.saves
        for region in inner:
            saves += self.saved.saves[position : region.start.saves]
            saves += [
                Save(s, region.start.time, region.recomputed_at, region.held_until) for s in region.inputs
            ]
            position = region.stop.saves
        saves += self.saved.saves[position : stop.saves]
        return saves

    def _recomputation_peak(self, first: int, last: int, kept: dict[Storage, int]) -> int:
        level = peak = 0
        for time in range(first, last):
            level += self._made_bytes[time]
            peak = max(peak, level + self._scratch[time])
            for storage in self.saved.operations[time].releases:
                if storage not in kept and self.born.get(storage, -1) >= first:
                    level -= storage.nbytes
        return peak

    def changes(self, effects: Sequence[Effect]) -> dict[int, int]:
        """Return by how many bytes disjoint regions change the level, from each operation on."""
        saves = self.saved.saves
        inside = {index for effect in effects for index in range(effect.start.saves, effect.stop.saves)}
        last: dict[Storage, int] = {saves[index].storage: 0 for index in inside}
        changes: dict[int, int] = defaultdict(int)
        for effect in effects:
            for storage in effect.inputs:
                last[storage] = max(last.get(storage, 0), effect.held_until)
            for storage, time in effect.in_flight:
                last[storage] = max(last.get(storage, 0), time)
            for first, final, size in effect.copies:
                changes[first] += size
                changes[final + 1] -= size
        for (due, size), (early, _) in pairwise(load for effect in effects for load in effect.loads):
            if early < due:  # it is fetched when backward comes to the load after it
                changes[early] += size
                changes[due] -= size
        for storage, held in last.items():
            if storage in self.born:
                drops = [
                    saves[index].dropped for index in self._savers.get(storage, ()) if index not in inside
                ]
                changes[max(held, self._released.get(storage, self.end - 1), *drops) + 1] -= storage.nbytes
                changes[self._last[storage] + 1] += storage.nbytes
        return changes

    def peak(
        self, effects: Sequence[Effect], changes: dict[int, int], windows: Iterable[tuple[int, int]]
    ) -> int:
        """Return the highest level in the half-open `windows` of operations."""
        spikes: dict[int, int] = {}
        for effect in effects:
            for time, rise in effect.spikes:
                spikes[time] = max(rise, spikes.get(time, rise))
        times = sorted({0, *changes, *spikes})
        steps = list(
            zip(times, [*times[1:], self.end], accumulate(changes.get(t, 0) for t in times), strict=True)
        )
        peak = 0
        for low, high in windows:
            for first, after, change in steps:
                if first < high and after > low and first < after and low < high:
                    peak = max(peak, max(self.levels[max(first, low) : min(after, high)]) + change)
                    if first >= low and first in spikes:
                        peak = max(
                            peak, self._alive[first] - self._made_bytes[first] + change + spikes[first]
                        )
        return peak
