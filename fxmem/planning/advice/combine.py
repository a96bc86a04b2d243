"""Which remedies a step has, what each gives up, and the least costly set of them that fits."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping

from fxmem.errors import FxmemError
from fxmem.planning.advice import fine_tuning, remedies
from fxmem.planning.advice.suggestions import Suggestion
from fxmem.planning.advice.variants import Variant

Remedy = Callable[[Variant], Variant | None]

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
    "checkpointing": lambda base: None if remedies.has_own_switch(base) else remedies.every_block(base),
    "chunked_loss": remedies.chunked_loss,
    "mixed_precision": remedies.mixed_precision,
}


class Combiner:
    """Simulates sets of remedies, each set once, and keeps nothing of them but the suggestion."""

    def __init__(self, base: Variant, progress: Callable[[str], None]) -> None:
        self._base, self._progress = base, progress
        self._known: dict[tuple[str, ...], Suggestion] = {}

    def suggest(self, kind: str, *kinds: str) -> Suggestion | None:
        """Return the suggestion of these remedies together, if all of them apply."""
        base = self._base
        if kind == _SEGMENTS and (base.facts.fits or base.facts.peak_bytes > base.facts.room_bytes):
            return None
        if kind == "checkpointing" and base.step.trainer is None and not remedies.has_own_switch(base):
            planned = remedies.checkpointing(base)
            return planned.suggestion(kind, GIVES_UP[kind]) if planned else None
        if len(kinds) > 1 and self._edited(kinds)[1].keys() != set(kinds):
            return None
        variant, parts = self._applied(kinds, least=False)
        if not parts:
            return None
        found = _described(variant, parts, kind)
        if kind != "accumulation":  # whose trials take the least micro-batch
            self._known[tuple(parts)] = dataclasses.replace(found, kind="combined")
        return found

    def fitting(self, alone: Mapping[str, Suggestion], failed: Collection[str]) -> Suggestion | None:
        """Return remedies that fit together and give up less than any that fits alone, or else all."""
        enough = {"quantization" if kind == "qlora" else kind for kind, item in alone.items() if item.fits}
        facts = self._base.facts
        kinds: list[str] = []
        found = None
        for loss, row in _ROWS:
            if not enough.isdisjoint((_SEGMENTS, *row)):
                return None
            added = [kind for kind in row if kind not in failed]
            if loss in LOSSES[:2] and facts.between_steps_bytes > facts.room_bytes:
                kinds += added  # these leave weights and state as they are
                continue
            with contextlib.suppress(FxmemError):
                found = self._trial([*kinds, *added]) or found
                kinds += added
                if found and not found[1].fits and found[1].peak_bytes <= facts.room_bytes:
                    roomier = self._trial([*kinds, _SEGMENTS])
                    found = roomier if roomier and roomier[1].fits else found
            if found and found[1].fits:
                return self._pruned(*found, keep=alone.keys() & set(_ROWS[0][1]))
        return found[1] if found and len(found[0]) > 1 else None

    def _pruned(self, kinds: tuple[str, ...], best: Suggestion, keep: Collection[str]) -> Suggestion:
        for kind in reversed(GIVES_UP):
            if kind in kinds and kind not in keep:
                fewer = [other for other in kinds if other != kind]
                fewer += [old for old, new in _REPLACED_BY.items() if new == kind]
                keeps_state = all(GIVES_UP[other] in LOSSES[:2] for other in fewer)
                if keeps_state and self._base.facts.state_bytes > self._base.facts.room_bytes:
                    continue
                with contextlib.suppress(FxmemError):
                    if (found := self._trial(fewer)) and found[1].fits:
                        kinds, best = found
        if "accumulation" in kinds:
            self._progress("advice on the largest micro-batch")
            best = _described(*self._applied(kinds, least=False), "combined")
        return best

    def _trial(self, kinds: Collection[str]) -> tuple[tuple[str, ...], Suggestion] | None:
        self._progress("advice on remedies together")
        variant, parts = self._applied(kinds, least=True)
        if not parts:
            return None
        if (key := tuple(parts)) not in self._known:
            self._known[key] = _described(variant, parts, "combined")
        return key, self._known[key]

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
