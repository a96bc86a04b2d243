"""Try each remedy on a step, and rank those that help by what they give up."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from fxmem._utils.garbage import collecting_after
from fxmem._utils.progress import Progress
from fxmem.analysis import Prediction, Timeline
from fxmem.errors import FxmemError
from fxmem.planning.advice import remedies
from fxmem.planning.advice.combine import GIVES_UP, LOSSES, Combiner, Remedy
from fxmem.planning.advice.dataloader import inspect_loader
from fxmem.planning.advice.gpu_count import cards_of, more_cards
from fxmem.planning.advice.smaller_model import is_pretrained, smaller_model
from fxmem.planning.advice.suggestions import Advice, Suggestion
from fxmem.planning.advice.variants import WORTH_SAYING, Variant, starting_point
from fxmem.planning.weightless_copy import Kept
from fxmem.planning.workers import Workers, cores_for
from fxmem.step import Step

_WORDS = {"lora": "LoRA", "qlora": "QLoRA", "liger": "Liger", "more_cards": "more GPUs"}


class Adviser:
    """Made with the report, at little cost and with no hold on the weights. Calling it does the work."""

    def __init__(
        self,
        step: Step,
        prediction: Prediction,
        loader: Any = None,
    ) -> None:
        self._loader = None
        if loader is not None:
            self._loader = inspect_loader(
                loader, step.example_input, step.options.target, step.card is not None
            )
        self._kept, self._is_pretrained = Kept(step), is_pretrained(step.model)
        self._card, self._prediction = step.card, prediction

    @collecting_after()
    def __call__(self) -> Advice:
        try:
            with collecting_after():
                base, notes = self._start()
        except FxmemError as error:
            return Advice(notes=(f"Nothing was simulated. {error}",), loader=self._loader)
        # The search for more GPUs is long, and needs nothing of the other remedies.
        is_wanted = base.step.card is not None and base.step.options.training and not base.facts.fits
        workers = Workers[None, Any](lambda _: _spread(base), cores_for(base.step) if is_wanted else 1)
        with contextlib.closing(workers), contextlib.closing(Progress(None)) as progress:
            workers.start([None])
            trials = _Trials(base, progress)
            items = trials.ranked()
            if base.step.trainer is None:
                is_solved = any(item.fits for item in items)
                if not (is_solved and base.script and base.script.adapters):
                    items += trials.more_cards(lambda: workers.result(None))
                items += trials.last_resort("smaller_batch", "the batch size", remedies.smaller_batch)
                is_last = base.script is None or not any(item.fits for item in items)
                if is_last and not self._is_pretrained:
                    items += trials.last_resort("smaller_model", "the model", smaller_model)
        return Advice(
            items=tuple(items),
            notes=(*notes, *_verdict(base, items), *trials.notes()),
            cards=trials.cards if self._card else None,
            loader=self._loader,
        )

    def _start(self) -> tuple[Variant, tuple[str, ...]]:
        """The report's prediction may have its verdict already. It serves if it is of this very step."""
        subject = self._kept.again(self._prediction.peak_bytes)
        is_same = not subject.notes and type(self._prediction.timeline) is Timeline  # and not of many batches
        prediction = self._prediction if is_same else subject.prediction
        return starting_point(subject.step, prediction, self._is_pretrained), subject.notes


class _Trials:
    def __init__(self, base: Variant, progress: Progress) -> None:
        self._base, self._progress = base, progress
        self._useless: list[str] = []
        self._failed: dict[str, str] = {}
        self.cards = cards_of(base) if base.facts.fits else None

    def ranked(self) -> list[Suggestion]:
        combiner, alone = Combiner(self._base, self._progress), {}
        for kind, kinds in {**{kind: [kind] for kind in GIVES_UP}, "qlora": ["lora", "quantization"]}.items():
            for item in self._tried(kind, functools.partial(self._alone, combiner, kind, kinds)):
                alone[kind] = item
        items = sorted(alone.values(), key=lambda item: (LOSSES.index(item.gives_up), item.peak_bytes))
        if self._base.facts.fits:
            return items
        return [*self._tried("combined", lambda: combiner.fitting(alone, self._failed)), *items]

    def _alone(self, combiner: Combiner, kind: str, kinds: list[str]) -> Suggestion | None:
        facts, floor = self._base.facts, combiner.floor(kinds)
        if facts.is_worth_saying(floor) or not (facts.fits or floor > facts.room_bytes):
            return combiner.suggest(kind, *kinds)
        self._useless += [_words(kind)] * combiner.applies(kind, *kinds)
        return None

    def more_cards(self, spread: Callable[[], tuple[Suggestion, int] | None]) -> list[Suggestion]:
        def suggest() -> Suggestion | None:
            item, self.cards = spread() or (None, self.cards)
            return item

        return self._tried("more_cards", suggest)

    def last_resort(self, kind: str, gives_up: str, remedy: Remedy) -> list[Suggestion]:
        def suggest() -> Suggestion | None:
            variant = remedy(self._base)
            return variant.suggestion(kind, gives_up) if variant else None

        return self._tried(kind, suggest)

    def _tried(self, kind: str, suggest: Callable[[], Suggestion | None]) -> list[Suggestion]:
        words, facts = _words(kind), self._base.facts
        self._progress(f"advice on {words}")
        try:
            item = suggest()
        except FxmemError as error:
            self._failed[kind] = f"{words[0].upper()}{words[1:]}: {error}"
            return []
        if item and (facts.is_worth_saying(item.peak_bytes) or item.fits > facts.fits):
            return [item]
        self._useless += [words] * bool(item)
        return []

    def notes(self) -> list[str]:
        useless = [f"Saves less than {WORTH_SAYING:.0%}: {', '.join(self._useless)}."]
        return [*useless * bool(self._useless), *self._failed.values()]


def _spread(base: Variant) -> tuple[Suggestion, int] | None:
    variant = more_cards(base)
    return (variant.suggestion("more_cards", "more GPUs"), cards_of(variant)) if variant else None


def _words(kind: str) -> str:
    return _WORDS.get(kind, kind.replace("_", " ").replace("bit", "-bit"))


def _verdict(base: Variant, items: list[Suggestion]) -> list[str]:
    card = base.step.card
    if card is None:
        return []
    notes = []
    if base.facts.fits:
        notes.append(f"The step fits {cards_of(base)} x {card.name} as it is.")
    elif first := next((rank for rank, item in enumerate(items, 1) if item.fits), None):
        notes.append(f"Suggestion {first} gives up the least of those that fit the {card.name}.")
    if base.facts.lacks_bfloat16:
        notes.append(
            f"The {card.name} has no fused attention kernel for bfloat16. PyTorch falls back to its math "
            "kernel, whose memory grows with the square of the length. float16 has a fused one."
        )
    return notes
