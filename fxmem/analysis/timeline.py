"""The memory of a recorded step, operation by operation, on one device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from fxmem._torch.allocator import allocator_settings
from fxmem._utils.units import format_bytes
from fxmem.analysis.allocator_replay import Replay, replay, requests, requests_in
from fxmem.analysis.growth import steps_that_fit
from fxmem.analysis.histories import ESTIMATE, History, Loading, histories, left_by_quantizing
from fxmem.analysis.liveness import Lifetime, Schedule, handover, on_device
from fxmem.analysis.unsplit_blocks import LARGEST_REMAINDER, Demand, demands
from fxmem.devices.allocator import MIN_BLOCK
from fxmem.devices.catalogue import Card
from fxmem.devices.cpu.machine import host_memory_bytes
from fxmem.graph import Category, Phase, Recording, Site, Storage

# Options of PYTORCH_CUDA_ALLOC_CONF that change which blocks the device's allocator hands out.
_UNSIMULATED_SETTINGS = (
    "backend",
    "garbage_collection_threshold",
    "large_segment_size_mb",
    "max_split_size_mb",
    "per_process_memory_fraction",
    "roundup_power2_divisions",
)


@dataclass(frozen=True, slots=True)
class Unknown:
    """A kind of size that cannot be known, at the operation where it would raise the peak most."""

    reason: str
    site: Site
    extra_bytes: int  # above the peak


class Timeline:
    """What `simulate` returns. Indices are node indices of the step graph; sizes are bytes.

    Only the estimate is computed at once. The rest, such as the upper bound, waits until it is read.
    """

    def __init__(self, recording: Recording, card: Card | None, expandable_segments: bool) -> None:
        self.recording = recording
        self.card = card
        self.expandable_segments = expandable_segments
        self.step = Schedule.of(recording.graph)
        self.handover = handover(self.step)
        self._replays: dict[History, Replay] = {}
        self._estimate = self.replayed(ESTIMATE)
        self.operations = self.step.operations
        self.bytes_at = self._estimate.bytes_at
        self.peak_bytes = max(self.bytes_at, default=0)
        self.reserved_bytes = self._estimate.reserved_bytes
        self.device_bytes = self.reserved_bytes + (card.context_bytes if card else 0)

    def replayed(self, history: History) -> Replay:
        """Return what the allocator's counters show in one history."""
        if history not in self._replays:
            self._replays[history] = self._replay(history)
        return self._replays[history]

    def _replay(self, history: History) -> Replay:
        step, card, worst = self.step, self.card, history.worst
        if card is not None:
            allocator = history.allocator(card, self.expandable_segments)
            warmup = history.warmup(self.recording.warmup, lambda: self.peak_bytes)
            return replay(warmup, step, self.handover, card, allocator, history)
        asked = requests_in(step, None, worst=worst)
        levels = list(accumulate(asked.sizes, initial=sum(storage.nbytes for storage in step.residents())))
        return Replay([levels[mark] for mark in asked.marks], max(levels), False, 0, 1, levels[-1], 0, 0)

    @cached_property
    def first_step_bytes(self) -> int:
        """The peak up to the steady step."""
        if self.card is not None:
            return self._estimate.warmup_bytes
        return max(accumulate(requests(self.recording.warmup, None, worst=False).sizes, initial=0))

    @cached_property
    def _histories(self) -> list[History]:
        unknown = any(
            op.scratch.unknown for op in self.operations + (self.recording.warmup if self.card else [])
        )
        return histories(unknown, self.expandable_segments) if self.card else [ESTIMATE, History(unknown)]

    @cached_property
    def _worst_at(self) -> list[int]:
        replays = (self.replayed(each) for each in self._histories if each.loading is Loading.MOVED)
        return [*map(max, zip(*(each.bytes_at for each in replays), strict=True))]

    @cached_property
    def replayed_bound_bytes(self) -> int:
        """The peak if every unknown size turns out badly, in a process that ran nothing before the loop."""
        return max(self._worst_at, default=0)

    @cached_property
    def _demands(self) -> list[Demand]:
        if self.card is None or self.expandable_segments:  # every block is the size that was asked for
            return []
        return demands(self.recording.warmup, self.step, self.card)

    @cached_property
    def _bound(self) -> tuple[int, Demand | None]:
        if not self._demands:
            return self.replayed_bound_bytes, None
        at_peak = self._demands[self._worst_at.index(self.replayed_bound_bytes)].bound(
            self.replayed_bound_bytes
        )
        pairs = dict.fromkeys(zip(self._demands, self._worst_at, strict=True))
        near = ((demand.bound(level), demand) for demand, level in pairs if demand.most_bytes >= at_peak)
        return max(near, key=lambda pair: pair[0])

    @property
    def upper_bound_bytes(self) -> int:
        """The peak if every unknown size turns out badly, with an allowance for the allocator's history."""
        return self._bound[0]

    @property
    def large_blocks(self) -> int:
        """How many blocks can have an unsplit remainder at the upper bound."""
        demand = self._bound[1]
        return demand.large_blocks if demand else 0

    @property
    def between_steps_bytes(self) -> int:
        return self.bytes_at[-1]

    @cached_property
    def capacity_bytes(self) -> int:
        return self.card.memory_bytes if self.card else host_memory_bytes()

    @property
    def room_bytes(self) -> int:
        """What the allocator can reserve."""
        return self.capacity_bytes - (self.card.context_bytes if self.card else 0)

    @cached_property
    def reserved_upper_bound_bytes(self) -> int:
        """The reserve in the worst history, with an allowance for those that were not tried.

        It passes `room_bytes` only if the allocator runs out of memory after releasing its cache.
        """
        if self.card is None:
            return self.upper_bound_bytes
        most, room = max(self._reserves()), self.room_bytes
        # Segments that no request may fit. A full GPU releases them, so they do not decide whether it fits.
        workspace = max((op.scratch.unknown for op in self.operations), default=0)
        return max(most, min(most + workspace + left_by_quantizing(self.recording.warmup), room))

    def _reserves(self) -> Iterator[int]:
        """Yield what the bound is the most of. Each costs a replay."""
        yield self.reserved_bytes
        yield self.upper_bound_bytes
        room = self.room_bytes
        stranded = LARGEST_REMAINDER * max((demand.large_blocks for demand in self._demands), default=0)
        for history in self._histories if self.card else ():
            if room - stranded < self.replayed(history).reserved_bytes <= room:
                history = replace(history, withheld=stranded)
            yield self.replayed(history).reserved_bytes + stranded

    @property
    def estimate_fits(self) -> bool:
        """Whether the step fits if no unknown adds anything."""
        return self.reserved_bytes <= self.room_bytes

    @cached_property
    def fits(self) -> bool:
        """Whether the step fits even if every unknown turns out badly."""
        return all(reserve <= self.room_bytes for reserve in self._reserves())

    @cached_property
    def peak_index(self) -> int:
        """The first operation at the peak; a placeholder only if the step never gets back up to its start."""
        try:
            return self.bytes_at.index(self.peak_bytes, self.step.placeholders)
        except ValueError:
            return 0

    @cached_property
    def lifetimes(self) -> list[Lifetime]:
        return self.step.lifetimes()

    def live_at(self, index: int) -> list[Storage]:
        """Return the storages on the device during one operation, in the order of allocation."""
        made = self.operations[: max(index + 1, self.step.placeholders)]
        gone = {storage for op in self.operations[:index] for storage in op.releases}
        return [s for op in made for s in op.allocates if s not in gone and on_device(s)]

    @cached_property
    def breakdown(self) -> dict[str, int]:
        """Category to bytes at the peak. What no storage or kernel asked for is overhead."""
        sizes = dict.fromkeys(Category, 0)
        for storage in self.live_at(self.peak_index):
            sizes[storage.category] += storage.nbytes
        if self.operations:
            sizes[Category.TEMPORARIES] += sum(self.operations[self.peak_index].scratch.blocks)
        sizes[Category.OVERHEAD] += self.peak_bytes - sum(sizes.values())
        return {category.value: size for category, size in sizes.items()}

    @cached_property
    def activation_bytes_at(self) -> list[int]:
        changes = [0] * (len(self.operations) + 1)
        for lifetime in self.lifetimes:
            if lifetime.storage.category is Category.ACTIVATIONS:
                changes[lifetime.born] += lifetime.storage.nbytes
                if lifetime.released is not None:
                    changes[lifetime.released + 1] -= lifetime.storage.nbytes
        return list(accumulate(changes[:-1]))

    @property
    def peak_activation_bytes(self) -> int:
        """The most activation memory alive at one time, which need not be at the peak."""
        return max(self.activation_bytes_at, default=0)

    @cached_property
    def phase_peaks(self) -> dict[str, int]:
        """Phase to its own peak, for the phases that the step has, in the order of their start."""
        peaks: dict[Phase, int] = {}
        for op, level in zip(self.operations, self.bytes_at, strict=True):
            if op.target is not None and level > peaks.get(op.phase, -1):
                peaks[op.phase] = level
        return {phase.value: level for phase, level in peaks.items()}

    @cached_property
    def unknowns(self) -> list[Unknown]:
        """The unknown sizes that can raise the peak, the weightiest first."""
        worst: dict[str, Unknown] = {}
        for index, op in enumerate(self.operations):
            if op.scratch.unknown:
                reason = op.scratch.reason
                extra = self._worst_at[index] - self.peak_bytes
                if extra > (worst[reason].extra_bytes if reason in worst else 0):
                    worst[reason] = Unknown(reason, op.site, extra)
        return sorted(worst.values(), key=lambda unknown: -unknown.extra_bytes)

    @cached_property
    def warnings(self) -> list[str]:
        """The recording's warnings, and the simulation's own."""
        return [*self.recording.warnings, *self._growth_warnings(), *self._allocator_warnings()]

    @cached_property
    def steps_until_full(self) -> int | None:
        """How many more steps the device has room for, at the most, if the loop grows."""
        if self.handover.growth <= 0:
            return None
        room_at = [self.room_bytes - level for level in self.bytes_at]
        return steps_that_fit(
            self.recording.warmup, self.step, self.handover, room_at, MIN_BLOCK if self.card else 1
        )

    def _growth_warnings(self) -> list[str]:
        if self.steps_until_full is None:
            return []
        largest = max(self.handover.unclaimed, key=lambda storage: storage.nbytes)
        maker = next(op for op in self.operations if largest in op.allocates)
        source = (maker.caller or largest.site).source
        return [
            f"The loop keeps {format_bytes(self.handover.growth)} more after each step, the largest part "
            f"made by {largest.name}{f' ({source})' if source else ''}. The figures are for an early step; "
            f"if that goes on, the memory is full within {self.steps_until_full + 1:,} steps."
        ]

    def _allocator_warnings(self) -> list[str]:
        if self.card is None:
            return []
        warnings = []
        if self._estimate.retries and self.estimate_fits:
            warnings.append(
                f"The reserve reaches the limit of the {self.card.name}. The step fits only because the "
                "allocator then releases its cache and tries again, which leaves no room for anything else."
            )
        fragmented = self.peak_bytes + self.card.context_bytes <= self.card.memory_bytes
        if fragmented and not self.estimate_fits and not self.expandable_segments:
            warnings.append(
                "The steady step's tensors would fit, but the allocator's segments do not. "
                "Try expandable_segments=True."
            )
        settings = allocator_settings()
        ignored = [key for key in _UNSIMULATED_SETTINGS if settings.get(key, "native") != "native"]
        if settings.get("expandable_segments") == "True" and not self.expandable_segments:
            ignored.append("expandable_segments")
        if ignored:
            warnings.append(
                f"The environment sets the allocator's {', '.join(ignored)}, which is not simulated here."
            )
        return warnings


def simulate(recording: Recording, card: Card | None, *, expandable_segments: bool = False) -> Timeline:
    """Return the memory of a recorded step on `card`, or on the CPU for None."""
    return Timeline(recording, card, expandable_segments)
