"""From a model and a step to its memory, under each way that unknown values may fall."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar

from fxmem._utils.units import GIB, format_bytes
from fxmem.analysis.run_peaks import ORDER, Part, Run, simulate_run
from fxmem.analysis.timeline import Timeline, simulate
from fxmem.capture import record_all
from fxmem.capture.parallel.kinds import has_uneven_shards, stage_ranks
from fxmem.capture.stages import StageRecording
from fxmem.devices.catalogue import Card
from fxmem.errors import InputError
from fxmem.parallel import FSDP, Mesh, Parallel
from fxmem.step import Step, StepOptions

# On the CPU, kernels wrap Python numbers in tensors of a few bytes, which no capture sees.
_UNSEEN_CPU_BYTES = 512
# A guess at what one communicator holds outside the allocator. Users report 0.5 to 1.6 GB, by GPU and
# topology (github.com/NVIDIA/nccl, issues 864 and 964).
_NCCL_BYTES = GIB
_NOTABLE = 1.01  # times the step's peak: the first step often differs from it by the allocator's rounding

_P = TypeVar("_P", bound="Prediction")


class RankPeak(NamedTuple):
    """The steady step of one kind of rank."""

    rank: int
    role: str
    peak_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class Prediction:
    """The figures behind a report, or behind the proof of a plan."""

    timeline: Timeline
    alternatives: Sequence[Timeline] = ()  # under other guesses about values
    parallel: Parallel | None = None  # if given, the figures are those of one rank
    run: Run = field(default_factory=Run)  # empty, unless `with_run` has added it
    ranks: Sequence[RankPeak] = ()  # if they differ; the figures are then those of the worst

    def with_run(self: _P, stages: Sequence[StageRecording]) -> _P:
        """Return the prediction of the whole run: the first step and these stages too."""
        return replace(self, run=simulate_run(stages, self.timeline))

    @property
    def run_peaks(self) -> dict[str, int]:
        peaks = [("step", self.peak_bytes), *((part.name, part.peak_bytes) for part in self.run.parts)]
        return dict(sorted(peaks, key=lambda pair: (ORDER.index(pair[0]), pair[1])))

    @property
    def binding(self) -> Part | None:
        """The part that runs out of memory first as memory shrinks, or None for the steady step."""
        step, room = self.timeline, self.timeline.room_bytes
        parts = [
            part
            for part in self.run.parts
            if part.peak_bytes > _NOTABLE * step.peak_bytes
            or (step.fits and part.reserved_upper_bound_bytes > room)
        ]
        return max(parts, key=lambda part: part.peak_bytes, default=None)

    @property
    def peak_bytes(self) -> int:
        return self.timeline.peak_bytes

    @property
    def upper_bound_bytes(self) -> int:
        return max(timeline.upper_bound_bytes for timeline in (self.timeline, *self.alternatives))

    @property
    def reserved_upper_bound_bytes(self) -> int:
        ways: tuple[Timeline | Part, ...] = (self.timeline, *self.alternatives, *self.run.parts)
        return max(each.reserved_upper_bound_bytes for each in ways)

    @property
    def verdict(self) -> Literal["fits", "may not fit", "does not fit"]:
        room = self.timeline.room_bytes
        if not self.timeline.estimate_fits or any(part.reserved_bytes > room for part in self.run.parts):
            return "does not fit"
        is_sure = self.timeline.fits and not self.run.unfollowed and self.reserved_upper_bound_bytes <= room
        return "fits" if is_sure else "may not fit"

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"

    @property
    def safe_bytes(self) -> int:
        """The budget that the step keeps to however its values fall.

        On a GPU this leaves out unknown workspaces: cuDNN takes a smaller one when memory is short.
        """
        if self.timeline.card is None:
            return self.upper_bound_bytes + _UNSEEN_CPU_BYTES
        return max(timeline.peak_bytes for timeline in (self.timeline, *self.alternatives))

    def fits_with_expandable_segments(self) -> bool:
        return all(
            simulate(timeline.recording, timeline.card, expandable_segments=True).fits
            for timeline in dict.fromkeys(
                (self.timeline, *self.alternatives, *(p.run for p in self.run.parts))
            )
        )


def rank_card(card: Card | None, options: StepOptions) -> Card | None:
    """Return `card` as the step's process finds it: in a parallel run, its context includes NCCL's share."""
    if card is None or options.parallel in (None, Mesh()):
        return card
    if card.memory_bytes <= card.context_bytes + _NCCL_BYTES:
        raise InputError(
            f"The {card.name} has no room beside its context and the {format_bytes(_NCCL_BYTES)} that NCCL "
            "is taken to hold."
        )
    return replace(card, context_bytes=card.context_bytes + _NCCL_BYTES)


def predict(step: Step) -> Prediction:
    """Capture the step and simulate it on its device. Of a pipeline's stages, it is the worst's."""
    mesh = step.options.parallel
    if not (isinstance(mesh, Mesh) and mesh.pipeline > 1 and mesh.rank is None):
        return _of_one_rank(step)
    found = {
        r: _of_one_rank(step.replace(parallel=replace(mesh, rank=r))) for r in stage_ranks(step.model, mesh)
    }
    worst, *others = sorted(found.values(), key=lambda each: -each.peak_bytes)
    ways = [*worst.alternatives, *(way for each in others for way in (each.timeline, *each.alternatives))]
    ranks = [_peak(rank, f"stage {replace(mesh, rank=rank).stage}", each) for rank, each in found.items()]
    return replace(worst, alternatives=ways, ranks=ranks)


def with_smallest_shards(found: Prediction, step: Step) -> Prediction:
    """Add the rank that uneven shards leave least to. It is never the worst, so plans need not ask."""
    given, worst = (
        each.mesh if isinstance(each, FSDP) else each for each in (step.options.parallel, found.parallel)
    )
    if not (isinstance(given, Mesh) and given.rank is None and has_uneven_shards(step.model, given)):
        return found
    assert isinstance(worst, Mesh)
    last = (worst.rank or 0) + given.world_size // given.pipeline - 1
    role = f"stage {worst.stage}, " * (given.pipeline > 1) + "smallest shards"
    other = _peak(last, role, _of_one_rank(step.replace(parallel=replace(given, rank=last))))
    return replace(found, ranks=sorted([*(found.ranks or [_peak(0, "largest shards", found)]), other]))


def _peak(rank: int, role: str, found: Prediction) -> RankPeak:
    return RankPeak(rank, role, found.peak_bytes, found.timeline.reserved_bytes)


def _of_one_rank(step: Step) -> Prediction:
    options = step.options
    card = rank_card(step.card, options)
    captures = record_all(step.replace(card=card))
    if card is not None and options.parallel is not None:
        for recording in captures.branches:
            recording.warnings.append(
                f"NCCL's memory outside the allocator is a guess: {format_bytes(_NCCL_BYTES)}, counted with "
                "the context. It depends on the GPUs and their links."
            )
    ways, worse = (
        [simulate(each, card, expandable_segments=options.expandable_segments) for each in recordings]
        for recordings in (captures.branches, captures.worse)
    )
    ways.sort(key=lambda timeline: -timeline.peak_bytes)
    return Prediction(ways[0], [*ways[1:], *worse], options.parallel)
