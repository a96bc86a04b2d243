"""A loop that meets batches of several sizes: the worst of them, and the reserve that their order leaves."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxmem._utils import display
from fxmem._utils.display import Notes, Section, Table
from fxmem._utils.pytree import named_tensors
from fxmem._utils.units import format_bytes
from fxmem.analysis import Prediction, Timeline, predict
from fxmem.analysis.allocator_replay import Replay, Turn, replay_turns, requests
from fxmem.analysis.histories import ESTIMATE, History
from fxmem.devices.allocator import Block, CachingAllocator
from fxmem.errors import CaptureError, InputError
from fxmem.graph import Storage
from fxmem.step import Step

_MOST_BATCHES = 1000  # each costs a capture, and an iterator may have no end
_ROWS = 8


@dataclass(frozen=True, repr=False)
class Batches:
    """The loop over `example_input` and then `batches`, in that order. On the CPU the reserves are peaks."""

    worst: int | None  # an index into `batches`; None if the example input is worse than all of them
    peak_bytes: tuple[int, ...]  # of a loop over each of `batches` alone
    shapes: tuple[str, ...]
    reserved_alone_bytes: int  # if every batch were the worst
    reserved_bytes: int
    reserved_worst_first_bytes: int  # if the worst batch ran before all others
    reserved_expandable_bytes: int
    on_card: bool

    @property
    def fragmentation_bytes(self) -> int:
        """What the changing sizes add to the reserve of the worst batch."""
        return max(0, self.reserved_bytes - self.reserved_alone_bytes) if self.on_card else 0

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        del data["on_card"]
        lists = {"peak_bytes": list(self.peak_bytes), "shapes": list(self.shapes)}
        return {**data, **lists, "fragmentation_bytes": self.fragmentation_bytes}

    def sections(self) -> list[Section]:
        order = sorted(range(len(self.shapes)), key=lambda at: (at != self.worst, -self.peak_bytes[at]))
        rows = [(str(at), self.shapes[at], format_bytes(self.peak_bytes[at])) for at in order[:_ROWS]]
        worst = "the example input" if self.worst is None else f"batches[{self.worst}]"
        hidden = f" ({len(order) - _ROWS} smaller ones are in to_dict())" if len(order) > _ROWS else ""
        table = Table(f"The worst batch is {worst}{hidden}", ("Batch", "Shapes", "Peak"), rows, "rlr")
        if not self.on_card:
            return [table]
        if not self.fragmentation_bytes:
            return [table, Notes("Fragmentation", ["In this order the sizes add nothing to the reserve."])]
        reserves = {
            "The worst batch alone": self.reserved_alone_bytes,
            "The batches in this order": self.reserved_bytes,
            "With the worst batch first": self.reserved_worst_first_bytes,
            "With expandable segments": self.reserved_expandable_bytes,
        }
        title = f"Fragmentation: changing sizes add {format_bytes(self.fragmentation_bytes)} to the reserve"
        return [table, Table(title, (), [(way, format_bytes(n)) for way, n in reserves.items()], "lr")]

    def __repr__(self) -> str:
        return display.as_text(self.sections())

    def _repr_html_(self) -> str:
        return display.as_html(self.sections())


class _Uncached(CachingAllocator):
    """The CPU's memory, where a block is its size and nothing is kept."""

    def allocate(self, nbytes: int, stream: int = 0) -> Block:
        self.allocated += nbytes
        self.peak_reserved = max(self.peak_reserved, self.allocated)
        return nbytes

    def free(self, block: Block) -> None:
        self.allocated -= block


def _turn(timeline: Timeline) -> Turn:
    """Name the residents so that another batch's step finds its own among them, whatever their sizes."""
    carried = {resident for _, resident in timeline.handover.pairs}
    seen: Counter[Hashable] = Counter()
    names: dict[Storage, Hashable] = {}
    for storage in timeline.step.residents():
        # The last output keeps the size that its own batch gave it. An input of another size is a new block.
        likeness = (storage.name, storage.site, None if storage in carried else storage.nbytes)
        seen[likeness] += 1
        names[storage] = (likeness, seen[likeness])
    return Turn(timeline.step, timeline.handover, names)


class _Sequence:
    """Steps in the order of their batches. The same step may come more than once."""

    def __init__(self, steps: Sequence[Timeline]) -> None:
        self.steps = steps
        self._turns = {timeline: _turn(timeline) for timeline in dict.fromkeys(steps)}

    def replay(self, expandable: bool, history: History = ESTIMATE) -> dict[Timeline, Replay]:
        first = self.steps[0]
        allocator = history.allocator(first.card, expandable) if first.card else _Uncached()
        turns = [self._turns[timeline] for timeline in self.steps]
        warmup = history.warmup(first.recording.warmup, lambda: first.peak_bytes)
        runs = replay_turns(warmup, turns, first.card, allocator, history)
        return {timeline: runs[turn] for timeline, turn in self._turns.items()}


class MixedTimeline(Timeline):
    """The worst batch's step, both repeated and among the others: each figure is the higher of the two."""

    def __init__(self, steps: Sequence[Timeline], shapes: Sequence[str]) -> None:
        self._sequence, self._shapes = _Sequence(steps), tuple(shapes)
        expandable = steps[0].expandable_segments
        self._runs = self._sequence.replay(expandable)
        self.alone = max(self._runs, key=lambda step: max(step.peak_bytes, *self._runs[step].bytes_at))
        super().__init__(self.alone.recording, self.alone.card, expandable)

    def _replay(self, history: History) -> Replay:
        runs = self._runs if history == ESTIMATE else self._sequence.replay(self.expandable_segments, history)
        mixed, alone = runs[self.alone], self.alone.replayed(history)
        return dataclasses.replace(
            mixed,
            bytes_at=list(map(max, alone.bytes_at, mixed.bytes_at)),
            reserved_bytes=max(alone.reserved_bytes, mixed.reserved_bytes),
            out_of_memory=alone.out_of_memory or mixed.out_of_memory,
            retries=max(alone.retries, mixed.retries),
            warmup_bytes=alone.warmup_bytes,
        )

    @property
    def upper_bound_bytes(self) -> int:
        """The worst batch's own, raised by what the step before it may leave behind."""
        return self.alone.upper_bound_bytes + self.replayed_bound_bytes - self.alone.replayed_bound_bytes

    def batches(self) -> Batches:
        alone, steps = self.alone, self._sequence.steps
        given = steps[1:]

        def reserve(sequence: _Sequence, expandable: bool) -> int:
            return sequence.replay(expandable)[alone].reserved_bytes if self.card else self.reserved_bytes

        return Batches(
            worst=given.index(alone) if alone in given else None,
            peak_bytes=tuple(step.peak_bytes for step in given),
            shapes=self._shapes,
            reserved_alone_bytes=alone.reserved_bytes,
            reserved_bytes=self._runs[alone].reserved_bytes,
            reserved_worst_first_bytes=reserve(_Sequence([alone, *steps]), self.expandable_segments),
            reserved_expandable_bytes=reserve(self._sequence, True),
            on_card=self.card is not None,
        )


def predict_batches(step: Step, batches: Any) -> tuple[Prediction, Step]:
    """Return the prediction for a loop over all these batches, and the worst one's step."""
    cases = [step, *_cases(batches, step)]
    by_identity: dict[Hashable, Timeline] = {}
    by_requests: dict[Hashable, Timeline] = {}
    origins: dict[Timeline, tuple[Prediction, Step]] = {}
    steps = []
    for index, case in enumerate(cases):
        identity = id(case.example_input), id(case.options.target)
        if identity not in by_identity:
            try:
                found = predict(case)
            except CaptureError as error:
                if index:
                    error.args = (f"With batches[{index - 1}]: {error}{_hint(case, step)}",)
                raise
            # Equal shapes can cost more with other values, so all are captured. Equal steps are kept once.
            by_identity[identity] = by_requests.setdefault(_fingerprint(found), found.timeline)
            origins.setdefault(by_identity[identity], (found, case))
        steps.append(by_identity[identity])

    timeline = MixedTimeline(steps, [_shapes(case.example_input) or "-" for case in cases[1:]])
    found, worst = origins[timeline.alone]
    warnings = timeline.recording.warnings
    warnings[:] = dict.fromkeys(itertools.chain(warnings, *(each.recording.warnings for each in origins)))
    others = [each for other, _ in origins.values() for each in (other.timeline, *other.alternatives)]
    rivals = [
        each
        for each in others
        if each in found.alternatives
        or each.upper_bound_bytes > timeline.upper_bound_bytes
        or (timeline.fits and not each.fits)
    ]
    return dataclasses.replace(found, timeline=timeline, alternatives=rivals), worst


def _fingerprint(prediction: Prediction) -> Hashable:
    """Return what two predictions share if they ask the same of an allocator."""
    steps = [(each.step, each.card) for each in (prediction.timeline, *prediction.alternatives)]
    return tuple(tuple(requests(step.operations, card, worst=True).sizes) for step, card in steps)


def _cases(batches: Any, step: Step) -> list[Step]:
    example_input, options = step.example_input, step.options
    if isinstance(batches, torch.Tensor | Mapping | str | bytes) or not isinstance(batches, Iterable):
        raise InputError(f"batches= must be a list of batches, not {type(batches).__name__}.")
    given = list(itertools.islice(batches, _MOST_BATCHES + 1))
    if not given:
        raise InputError("batches= is empty.")
    if len(given) > _MOST_BATCHES:
        raise InputError(
            f"batches= has more than {_MOST_BATCHES:,} batches, and each costs one analysis. "
            "Pass a sample that holds the largest."
        )
    cases = []
    for index, batch in enumerate(given):
        target, pair = options.target, isinstance(batch, tuple | list) and len(batch) == 2
        if options.target is not None and pair and _form(batch[0]) == _form(example_input):
            batch, target = batch
        if _form(batch) != _form(example_input):
            alike = (
                "or be an (input, target) pair" if options.target is not None else "or pass target= for pairs"
            )
            raise InputError(
                f"batches[{index}] is {_form(batch)}, and the example input is {_form(example_input)}. "
                f"Each batch must have its form, {alike}."
            )
        if isinstance(batch, list) and isinstance(example_input, tuple):  # as a DataLoader gives it
            batch = tuple(batch)
        cases.append(step.replace(example_input=batch, target=target))
    return cases


def _form(batch: Any) -> str:
    forms: dict[Any, str] = {torch.Tensor: "a tensor", Mapping: "a mapping", tuple | list: "a sequence"}
    return next((form for kind, form in forms.items() if isinstance(batch, kind)), type(batch).__name__)


def _hint(case: Step, step: Step) -> str:
    shares_the_target = step.options.target is not None and case.options.target is step.options.target
    return "\nIt ran with target=; give it its own, as an (input, target) pair." if shares_the_target else ""


def _shapes(batch: Any) -> str:
    """Return the distinct shapes of a batch's tensors, as in "8x512, 8"."""
    shapes = ("x".join(map(str, tensor.shape)) for tensor in named_tensors(batch).values())
    return ", ".join(dict.fromkeys(filter(None, shapes)))
