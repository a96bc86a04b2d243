"""Which remedies a step has, what each gives up, and the least costly set of them that fits."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping

from fxmem.errors import FxmemError
from fxmem.planning.advice import fine_tuning, remedies
from fxmem.planning.advice.figures import OPTIMIZERS, WEIGHTS, floor_of
from fxmem.planning.advice.suggestions import Suggestion
from fxmem.planning.advice.variants import Variant

Remedy = Callable[[Variant], Variant | None]
Found = tuple[frozenset[str], Suggestion]  # the remedies that applied

LOSSES = ("nothing", "time", "precision", "what is trained")
# Remedies are added a row at a time, and taken away again from the end.
_ROWS = (
    ("nothing", ("attention", "drop_output", "fused_optimizer", "liger", "chunked_loss")),
    ("time", ("accumulation", "checkpointing")),
    ("precision", ("float16", "mixed_precision", "16bit_weights", "8bit_optimizer")),
    ("what is trained", ("lora",)),
    ("precision", ("quantization",)),  # last, since only frozen weights can be quantized
)
_SEGMENTS = "expandable_segments"  # tried wherever the peak fits and the reserve does not
GIVES_UP = {_SEGMENTS: "nothing"} | {kind: loss for loss, kinds in _ROWS for kind in kinds}
GIVES_UP["compile"] = "time"  # tried alone, since each set with it would be compiled anew
_REPLACED_BY = {"fused_optimizer": "8bit_optimizer", "chunked_loss": "liger", "16bit_weights": "float16"}
_SMALL_STATE = 0.05  # of the room; a set with such an optimizer is first tried with no remedy for it

# Each table is in the order of application. The first two edit a script, which is then built.
_MODEL: dict[str, Remedy] = {
    "attention": fine_tuning.attention,
    "lora": fine_tuning.lora,
    "float16": fine_tuning.float16,
    "16bit_weights": fine_tuning.half_weights,
    "quantization": fine_tuning.quantization,
    "liger": fine_tuning.liger,
    "checkpointing": fine_tuning.checkpointing,
}
_TRAINER: dict[str, Remedy] = {
    "8bit_optimizer": fine_tuning.eight_bit_optimizer,
    "fused_optimizer": fine_tuning.fused_optimizer,
    "mixed_precision": fine_tuning.mixed_precision,
}
_LOOP: dict[str, Remedy] = {
    "8bit_optimizer": remedies.eight_bit_optimizer,
    "fused_optimizer": remedies.fused_optimizer,
    "drop_output": remedies.drop_output,
    "checkpointing": lambda base: None if base.has_own_switch else remedies.every_block(base),
    "chunked_loss": remedies.chunked_loss,
    "mixed_precision": remedies.mixed_precision,
}


class Combiner:
    """Simulates sets of remedies, each set once, and keeps nothing of them but figures and the suggestion."""

    takes_shortcuts = True  # if not, every set that is considered is captured

    def __init__(self, base: Variant, progress: Callable[[str], None]) -> None:
        self._base, self._progress = base, progress
        self._known: dict[frozenset[str], Found] = {}
        self._figures = {frozenset[str](): base.figures}

    def floor(self, kinds: Collection[str]) -> int:
        """Return what the peak with these remedies cannot be below. Nothing is captured for it."""
        return floor_of(kinds, self._figures, self._base.facts.keeps_all) if self.takes_shortcuts else 0

    def applies(self, kind: str, *kinds: str) -> bool:
        """Say whether `suggest` has something to simulate."""
        if self._is_planned(kind):
            return self._base.step.options.training
        if kind == "8bit_optimizer" and self._base.step.trainer is None:  # its library takes seconds to load
            return self._base.facts.optimizer in remedies.ADAMS
        return not self._is_ruled_out(kind, kinds) and bool(self._applied(kinds, least=True)[1])

    def suggest(self, kind: str, *kinds: str) -> Suggestion | None:
        """Return the suggestion of these remedies together, if all of them apply."""
        if self._is_planned(kind):
            planned = remedies.checkpointing(self._base)
            return planned.suggestion(kind, GIVES_UP[kind]) if planned else None
        if self._is_ruled_out(kind, kinds):
            return None
        variant, parts = self._applied(kinds, least=False)
        if parts and kind != "accumulation":  # whose trials take the least micro-batch
            self._note(frozenset(kinds), variant, parts)
        return _described(variant, parts, kind) if parts else None

    def _is_planned(self, kind: str) -> bool:
        return kind == "checkpointing" and self._base.step.trainer is None and not self._base.has_own_switch

    def _is_ruled_out(self, kind: str, kinds: Collection[str]) -> bool:
        facts = self._base.facts
        if kind == _SEGMENTS:
            return facts.fits or facts.peak_bytes > facts.room_bytes
        return len(kinds) > 1 and self._edited(kinds)[1].keys() != set(kinds)

    def fitting(self, alone: Mapping[str, Suggestion], failed: Collection[str]) -> Suggestion | None:
        """Return remedies that fit together and give up less than any that fits alone, or else all."""
        if self.takes_shortcuts:
            with contextlib.suppress(FxmemError):
                return self._fitting(alone, failed)
            self.takes_shortcuts = False  # a remedy that was not captured alone may be what fails
            failed = [kind for _, row in _ROWS for kind in row if kind in failed or not self._works(kind)]
        return self._fitting(alone, failed)

    def _works(self, kind: str) -> bool:
        with contextlib.suppress(FxmemError):
            self._trial(frozenset([kind]))
            return True
        return False

    def _fitting(self, alone: Mapping[str, Suggestion], failed: Collection[str]) -> Suggestion | None:
        enough = {"quantization" if kind == "qlora" else kind for kind, item in alone.items() if item.fits}
        keep, room = alone.keys() & set(_ROWS[0][1]), self._base.facts.room_bytes
        kinds: list[str] = []
        for _, row in _ROWS:
            if not enough.isdisjoint((_SEGMENTS, *row)):
                return None
            more = [*kinds, *(kind for kind in row if kind not in failed)]
            with contextlib.suppress(*[FxmemError] * (not self.takes_shortcuts)):
                found, kinds = self._attempt(more, keep), more
                if found and not found[1].fits and found[1].peak_bytes <= room:
                    found = self._attempt([*kinds, _SEGMENTS], keep)
                if found and found[1].fits:
                    return self._pruned(*found, keep)
        found = self._trial(self._listed(kinds))
        return found[1] if found and len(found[0]) > 1 else None

    def _pruned(self, kinds: frozenset[str], best: Suggestion, keep: Collection[str]) -> Suggestion:
        for kind in reversed(GIVES_UP):
            if kind in kinds and kind not in keep:
                fewer = [other for other in kinds if other != kind]
                fewer += [old for old, new in _REPLACED_BY.items() if new == kind]
                with contextlib.suppress(FxmemError):
                    if (found := self._attempt(fewer, keep)) and found[1].fits:
                        kinds, best = found
        if "accumulation" in kinds:
            self._progress("advice on the largest micro-batch")
            best = _described(*self._applied(kinds, least=False), "combined")
        return best

    def _attempt(self, kinds: Collection[str], keep: Collection[str]) -> Found | None:
        """Return what these remedies give, unless that is sure not to fit.

        If they fit with no remedy for the optimizer, the suggestion is that one: pruning would end there.
        """
        room, listed = self._base.facts.room_bytes, self._listed(kinds)
        spare = OPTIMIZERS.difference(keep)
        alone = self._figures.get(listed & WEIGHTS)
        if self.takes_shortcuts and listed & spare and alone and alone.optimizer_bytes < _SMALL_STATE * room:
            found = self._attempt(
                [kind for kind in (*kinds, *OPTIMIZERS & {*keep}) if kind not in spare], keep
            )
            if found and found[1].fits:
                return found[0] - OPTIMIZERS | listed & OPTIMIZERS, found[1]
        return None if self.floor(listed) > room else self._trial(listed)

    def _listed(self, kinds: Collection[str]) -> frozenset[str]:
        """Leave out the remedies that are seen not to apply, with no model built and no capture."""
        variant, parts = self._edited(kinds)
        quick = {} if self._base.step.trainer else {kind: _LOOP[kind] for kind in _TRAINER}
        _through(quick, variant, kinds, parts)
        seen = {*_MODEL, *_TRAINER} - {"checkpointing"}
        return frozenset(parts).union(k for k in kinds if k not in seen and _REPLACED_BY.get(k) not in parts)

    def _trial(self, kinds: frozenset[str]) -> Found | None:
        if kinds not in self._known:
            self._progress("advice on remedies together")
            variant, parts = self._applied(kinds, least=True)
            if parts:
                self._note(kinds, variant, parts)
        return self._known.get(kinds)

    def _note(self, asked: frozenset[str], variant: Variant, parts: Mapping[str, tuple[str, str]]) -> None:
        if (key := frozenset(parts)) not in self._known:
            self._known[key] = key, _described(variant, parts, "combined")
            self._figures[key] = variant.figures
        self._known[asked], self._figures[asked] = self._known[key], self._figures[key]

    def _edited(self, kinds: Collection[str]) -> tuple[Variant, dict[str, tuple[str, str]]]:
        parts: dict[str, tuple[str, str]] = {}
        table = _MODEL | (_TRAINER if self._base.step.trainer else {})
        return _through(table, self._base, kinds, parts), parts

    def _applied(self, kinds: Collection[str], least: bool) -> tuple[Variant, dict[str, tuple[str, str]]]:
        """Return the variant, and the title and the cost of each remedy that applied."""
        variant, parts = self._edited(kinds)
        home, table = (fine_tuning, {}) if self._base.step.trainer else (remedies, _LOOP)
        table = {_SEGMENTS: remedies.expandable_segments, "compile": remedies.compiled_blocks, **table}
        table["accumulation"] = lambda base: home.accumulation(base, least)
        return _through(table, fine_tuning.built(variant), kinds, parts), parts


def _through(
    table: Mapping[str, Remedy], variant: Variant, kinds: Collection[str], parts: dict[str, tuple[str, str]]
) -> Variant:
    for kind, remedy in table.items():
        is_open = kind in kinds and kind not in parts and _REPLACED_BY.get(kind) not in parts
        if is_open and (changed := remedy(variant)) is not None:
            variant, parts[kind] = changed, (changed.title, changed.cost)
    return variant


def _described(variant: Variant, parts: Mapping[str, tuple[str, str]], kind: str) -> Suggestion:
    loss = max((GIVES_UP[part] for part in parts), key=LOSSES.index)
    if len(parts) == 1:
        return variant.suggestion(kind, loss)
    ordered = sorted(parts, key=lambda part: LOSSES.index(GIVES_UP[part]))
    title = "QLoRA: LoRA on 4-bit weights" if kind == "qlora" else f"{len(parts)} changes together"
    cost = " ".join("{}: {}".format(*parts[part]) for part in ordered)
    return dataclasses.replace(variant.suggestion(kind, loss), title=title, cost=cost)
