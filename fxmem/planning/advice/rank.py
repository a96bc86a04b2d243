"""Try each remedy on a step, and rank those that help."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from fxmem.analysis import Prediction
from fxmem.analysis.logits import MOVE_THE_LOSS, logits_hints
from fxmem.errors import FxmemError
from fxmem.planning.advice import remedies
from fxmem.planning.advice.dataloader import inspect_loader
from fxmem.planning.advice.gpu_count import cards_of, more_cards
from fxmem.planning.advice.smaller_model import smaller_model
from fxmem.planning.advice.suggestions import Advice, Suggestion
from fxmem.planning.advice.variants import Variant, habits_of
from fxmem.planning.progress import Progress
from fxmem.planning.weightless_copy import Kept
from fxmem.step import Step

_Remedy = Callable[[Variant], Variant | None]
_WORTH_SAYING = 0.01  # of the peak

# These leave the batch, the model and the hardware as they are, and are ranked by the peak that they give.
_RANKED: dict[str, _Remedy] = {
    "drop_output": remedies.drop_output,
    "fused_optimizer": remedies.fused_optimizer,
    "mixed_precision": remedies.mixed_precision,
    "chunked_loss": remedies.chunked_loss,
    "checkpointing": remedies.checkpointing,
    "accumulation": remedies.accumulation,
    "8bit_optimizer": remedies.eight_bit_optimizer,
}
_LAST: dict[str, _Remedy] = {
    "more_cards": more_cards,
    "smaller_batch": remedies.smaller_batch,
    "smaller_model": smaller_model,
}
_EXACT = (remedies.drop_output, remedies.every_block, remedies.accumulation)
_COMBINED = (
    (remedies.fused_optimizer, *_EXACT),
    (remedies.fused_optimizer, remedies.mixed_precision, *_EXACT),
    (remedies.eight_bit_optimizer, remedies.mixed_precision, *_EXACT),
)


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
        self._kept = Kept(step)
        self._card, self._peak_bytes = step.card, prediction.peak_bytes

    def __call__(self) -> Advice:
        try:
            subject = self._kept.again(self._peak_bytes)
            base = Variant(
                subject.step, habits_of(subject.step), outer_steps=subject.step.options.accumulation
            )
        except FxmemError as error:
            return Advice(notes=(f"Nothing was simulated. {error}",), loader=self._loader)
        with contextlib.closing(Progress(None)) as progress:
            trials = _Trials(base.known_to_give(subject.prediction), progress)
            found = sorted(trials.helpful(_RANKED), key=lambda pair: pair[1].prediction.peak_bytes)
            if not base.prediction.fits and not any(variant.prediction.fits for _, variant in found):
                found = [*trials.helpful({"combined": _combined}), *found]
            found += trials.helpful(_LAST)
        spread = base if base.prediction.fits else dict(found).get("more_cards")
        return Advice(
            items=tuple(_suggestion(kind, variant, base) for kind, variant in found),
            notes=(*subject.notes, *_card_notes(base), *trials.notes()),
            cards=cards_of(spread) if spread and self._card else None,
            loader=self._loader,
        )


class _Trials:
    def __init__(self, base: Variant, progress: Progress) -> None:
        self._base, self._progress = base, progress
        self._useless: list[str] = []
        self._failed: list[str] = []

    def helpful(self, candidates: dict[str, _Remedy]) -> list[tuple[str, Variant]]:
        found = []
        for kind, remedy in candidates.items():
            words = kind.replace("_", " ").replace("8bit", "8-bit")
            self._progress(f"advice on {words}")
            try:
                variant = remedy(self._base)
                if variant is not None and _helps(variant, self._base):
                    found.append((kind, variant))
                elif variant is not None:
                    self._useless.append(words)
            except FxmemError as error:
                self._failed.append(f"{words.capitalize()}: {error}")
        return found

    def notes(self) -> list[str]:
        useless = [f"Simulated, and saves less than {_WORTH_SAYING:.0%}: {', '.join(self._useless)}."]
        hints = [hint for hint in logits_hints(self._base.prediction.timeline) if MOVE_THE_LOSS in hint]
        return [*hints, *useless * bool(self._useless), *self._failed]


def _helps(variant: Variant, base: Variant) -> bool:
    now, before = variant.prediction, base.prediction
    return now.peak_bytes <= (1 - _WORTH_SAYING) * before.peak_bytes or now.fits > before.fits


def _combined(base: Variant) -> Variant | None:
    """Add one remedy to another until the step fits, with those that round only as a last resort."""
    best = None
    for sequence in _COMBINED:
        steps: list[Variant] = []
        for remedy in sequence:
            last = steps[-1] if steps else base
            with contextlib.suppress(FxmemError):
                variant = remedy(last)
                # One that leaves the peak where it is may lower the next one, once that is the highest.
                if variant is not None and _lowers_a_phase(variant, last):
                    steps.append(variant)
            if steps and steps[-1].prediction.fits:
                break
        if len(steps) > 1 and (best is None or _helps(steps[-1], best)):
            cost = " ".join(f"{step.title}: {step.cost}" for step in steps)
            best = (
                steps[-1].changed(f"{len(steps)} changes together", cost).known_to_give(steps[-1].prediction)
            )
        if best is not None and best.prediction.fits:
            break
    return best


def _lowers_a_phase(variant: Variant, base: Variant) -> bool:
    now, before = variant.prediction, base.prediction
    gains = (
        level - now.timeline.phase_peaks.get(phase, 0) for phase, level in before.timeline.phase_peaks.items()
    )
    least = _WORTH_SAYING * before.peak_bytes  # a fused optimizer's step counters raise the peak a little
    return now.peak_bytes < before.peak_bytes + least and max(gains) >= least


def _card_notes(base: Variant) -> list[str]:
    if base.step.card is None or not base.prediction.fits:
        return []
    return [f"The step fits {cards_of(base)} x {base.step.card.name} as it is."]


def _suggestion(kind: str, variant: Variant, base: Variant) -> Suggestion:
    peak = variant.prediction.peak_bytes
    saved = base.prediction.peak_bytes - peak
    return Suggestion(
        kind, variant.title, peak, saved, variant.prediction.fits, variant.cost, variant.snippet()
    )
