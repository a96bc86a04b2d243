"""From a model and a step to its memory, under each way that unknown values may fall."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from fxmem._utils.units import GIB, format_bytes
from fxmem.analysis.run_peaks import ORDER, Part, Run, simulate_run
from fxmem.analysis.timeline import Timeline, simulate
from fxmem.capture import record_all
from fxmem.capture.stages import StageRecording
from fxmem.devices.catalogue import Card
from fxmem.errors import InputError
from fxmem.parallel import Parallel
from fxmem.step import Step, StepOptions

# On the CPU, kernels wrap Python numbers in tensors of a few bytes, which no capture sees.
_UNSEEN_CPU_BYTES = 512
# A guess at what one communicator holds outside the allocator. Users report 0.5 to 1.6 GB, by GPU and
# topology (github.com/NVIDIA/nccl, issues 864 and 964).
_NCCL_BYTES = GIB
_NOTABLE = 1.01  # times the step's peak: the first step often differs from it by the allocator's rounding

_P = TypeVar("_P", bound="Prediction")


@dataclass(frozen=True)
class Prediction:
    """The figures behind a report, or behind the proof of a plan."""

    timeline: Timeline
    alternatives: Sequence[Timeline] = ()  # under other guesses about values
    parallel: Parallel | None = None  # if given, the figures are those of one rank
    run: Run = field(default_factory=Run)  # empty, unless `with_run` has added it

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
            or (part.reserved_upper_bound_bytes > room and step.fits)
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
        return (
            "fits" if self.reserved_upper_bound_bytes <= room and not self.run.unfollowed else "may not fit"
        )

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
    if card is None or options.parallel is None:
        return card
    if card.memory_bytes <= card.context_bytes + _NCCL_BYTES:
        raise InputError(
            f"The {card.name} has no room beside its context and the {format_bytes(_NCCL_BYTES)} that NCCL "
            "is taken to hold."
        )
    return replace(card, context_bytes=card.context_bytes + _NCCL_BYTES)


def predict(step: Step) -> Prediction:
    """Capture the step and simulate it on its device."""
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
