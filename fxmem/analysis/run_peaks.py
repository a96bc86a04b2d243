"""The memory of each part of a run, simulated where it falls among the training steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from fxmem._utils.units import format_bytes
from fxmem.analysis.allocator_replay import play, requests
from fxmem.analysis.histories import ESTIMATE, Emptying
from fxmem.analysis.timeline import Timeline, simulate
from fxmem.capture.stages import StageRecording
from fxmem.graph import Category, Operation, Phase, Site, Storage

ORDER = ("load", "first step", "step", "evaluation", "generation", "save", "resume")


@dataclass(frozen=True)
class Part:
    """A part of the run other than the steady step."""

    name: str
    peak_bytes: int
    run: Timeline  # of the steady step, in a process that has been through this part
    remedy: str = ""
    beside_bytes: int = 0  # held all along, and taken out of the room that `run` has

    @property
    def reserved_bytes(self) -> int:
        return max(self.peak_bytes, self.run.reserved_bytes + self.beside_bytes)

    @property
    def reserved_upper_bound_bytes(self) -> int:
        return max(self.peak_bytes, self.run.reserved_upper_bound_bytes + self.beside_bytes)


@dataclass(frozen=True)
class Run:
    """The parts of a run beside its steady step."""

    parts: Sequence[Part] = ()
    unfollowed: Sequence[str] = ()  # parts that take place and have no figure
    notes: Sequence[str] = ()


def simulate_run(stages: Sequence[StageRecording], timeline: Timeline) -> Run:
    """Return the first step, and the recorded stages, around a steady step."""
    parts = [Part("first step", timeline.first_step_bytes, timeline)]
    notes = [note for stage in stages for note in stage.notes]
    for stage in stages:
        parts += _parts(stage, stage.operations, timeline) if stage.operations else ()
        if stage.gathered_bytes > timeline.peak_bytes:
            notes.append(
                f"compute_metrics is given {format_bytes(stage.gathered_bytes)} of predictions in the "
                "host's memory, which host_bytes leaves out."
            )
        if stage.name == "resume" and not stage.kept and (paged := timeline.recording.paged_bytes):
            notes.append(
                f"After resuming, the paged state's {format_bytes(paged)} stay on the GPU. Pass resume=True "
                "to count that."
            )
    return Run(parts, [stage.name for stage in stages if stage.is_missed], notes)


def _parts(stage: StageRecording, own: list[Operation], timeline: Timeline) -> list[Part]:
    warmup, card = timeline.recording.warmup, timeline.card
    if stage.is_first:
        before, after = [], [Operation(None, Phase.FORWARD, Site(), empties_cache=True), *warmup]
    else:
        before, after = [*warmup, *[_without_gradients(warmup)] * stage.frees_gradients], []
    levels = _levels([*before, *own], timeline)[len(before) :]
    peak = max(levels)
    run = timeline
    if peak > (timeline.peak_bytes if stage.is_first else levels[0]):  # or it has no bearing on the reserve
        recording = replace(timeline.recording, warmup=[*before, *own, *after])
        run = simulate(recording, card, expandable_segments=timeline.expandable_segments)
    parts = [Part(stage.name, peak, run, stage.remedy)]
    if stage.kept:
        parts.append(_beside(stage, timeline))
    inside = [level for span in stage.generation for level in levels[span]]
    if inside and stage.name != "generation":
        parts.append(Part("generation", max(inside), run if max(inside) == peak else timeline, stage.remedy))
    return parts


def _beside(stage: StageRecording, timeline: Timeline) -> Part:
    """Return training beside what the stage never lets go of."""
    nbytes = _levels([Operation(None, Phase.FORWARD, Site(), allocates=stage.kept)], timeline)[0]
    card = timeline.card
    if card is not None:
        card = replace(card, context_bytes=min(card.context_bytes + nbytes, card.memory_bytes - 1))
    run = simulate(timeline.recording, card, expandable_segments=timeline.expandable_segments)
    return Part(stage.name, timeline.peak_bytes + nbytes, run, stage.remedy, nbytes if card else 0)


def _without_gradients(warmup: Sequence[Operation]) -> Operation:
    released = {storage for op in warmup for storage in op.releases}
    left = (storage for op in warmup for storage in op.allocates if storage not in released)
    gradients = tuple(storage for storage in left if storage.category is Category.GRADIENTS)
    return Operation(None, Phase.FORWARD, Site(), releases=gradients)


def offloaded_bytes(timeline: Timeline) -> int:
    """Return the most that the step has on the host of what it copies there and fetches back."""
    sent: set[Storage] = set()
    fetched: set[Storage] = set()
    for op in timeline.operations if timeline.card else ():
        results = (*op.allocates, *op.writes)
        if any(storage.counted for storage in results):
            fetched.update(sent.intersection(op.reads))
        elif any(storage.counted for storage in op.reads):
            sent.update(results)
    changes = (
        sign * sum(storage.nbytes for storage in storages if storage in fetched)
        for op in (timeline.operations if fetched else ())
        for sign, storages in ((1, op.allocates), (-1, op.releases))
    )
    return max(accumulate(changes, initial=0))


def resident_host_bytes(timeline: Timeline) -> int:
    """Return the weights, gradients and optimizer state that a parallel layout keeps on the host."""
    kinds = Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER
    changes = (
        sign * sum(s.nbytes for s in storages if not s.counted and s.category in kinds and s.value.dim())
        for op in timeline.operations
        for sign, storages in ((1, op.allocates), (-1, op.releases))
    )
    return max(accumulate(changes, initial=0))


def _levels(operations: Sequence[Operation], timeline: Timeline) -> list[int]:
    """Return the allocated bytes during each operation, from an empty device on."""
    asked = requests(operations, timeline.card, worst=False)
    if timeline.card is None:
        levels = list(accumulate(asked.sizes, initial=0))
    else:
        allocator = ESTIMATE.allocator(timeline.card, timeline.expandable_segments)
        levels = play(allocator, {}, asked, Emptying.AS_WRITTEN)
    return [levels[mark] for mark in asked.marks]
