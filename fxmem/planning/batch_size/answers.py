"""What `fit` is asked, and what it answers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fxmem._utils import display
from fxmem._utils.privacy import Redactor
from fxmem._utils.units import format_bytes
from fxmem.capture.stages import StageRecording
from fxmem.capture.stages.plain import RunOptions
from fxmem.config import Config
from fxmem.devices.catalogue import Card
from fxmem.planning.batch_size.search import Goal
from fxmem.plans import Plan

_NOT_SEARCHED = "More may fit with the transform: pass config=fxmem.Config(), or --transform."


@dataclass(frozen=True)
class Size:
    """A batch that fits. With several ranks it is each rank's."""

    batch_size: int
    accumulation: int
    length: int | None  # only where it was what varied
    peak_bytes: int
    plan: Plan | None = dataclasses.field(repr=False)  # the cheapest that makes it fit
    shape: tuple[int, ...] | None  # the input's, only where its size varied
    rank: int = dataclasses.field(repr=False)  # its place among the sizes of the search


@dataclass(frozen=True)
class Question:
    goal: Goal
    card: Card | None
    config: Config
    effective_batch: int | None
    vary: str
    batch_dim: int
    max_size: int | None
    resize: Callable[[int], Any] | None
    progress: bool | None
    run: RunOptions
    stages: Sequence[StageRecording]  # those that are the same for any size


class Fit:
    """What `fit` returns. Its own figures are those of `transformed` if it got a config, else of `plain`."""

    def __init__(
        self,
        title: str,
        question: Question,
        plain: Size | None,
        transformed: Size | Callable[[], tuple[Size | None, list[str]]] | None,
        notes: list[str],
        redactor: Redactor,
    ) -> None:
        self._redactor = redactor
        self._title, self._question, self._notes, self._transformed = title, question, notes, transformed
        answer = transformed if isinstance(transformed, Size) else plain
        assert answer is not None
        self.plain = plain
        self.batch_size, self.accumulation, self.length = (
            answer.batch_size,
            answer.accumulation,
            answer.length,
        )
        self.shape, self.peak_bytes, self.plan = answer.shape, answer.peak_bytes, answer.plan

    @cached_property
    def transformed(self) -> Size | None:
        """The answer with the transform. With no config it is searched when this is first read."""
        if callable(self._transformed):
            self._transformed, notes = self._transformed()
            self._notes = self._notes + notes
        return self._transformed

    @property
    def warnings(self) -> list[str]:
        """What was assumed, and what other than memory limits the answer."""
        return self._redactor.each(dict.fromkeys(self._notes), quotes_errors=True)

    def to_dict(self) -> dict[str, Any]:
        """Return both answers as JSON-ready data. Later releases only ever add keys."""
        question = self._question
        sizes = {"plain": self.plain, "transformed": self.transformed}
        return {
            "device": question.card.name if question.card else "cpu",
            "budget_bytes": question.goal.limit,
            "effective_batch": question.effective_batch,
            **_figures(self),
            **{name: size and _figures(size) for name, size in sizes.items()},
            "warnings": self.warnings,
        }

    def _sections(self) -> list[display.Section]:
        columns: dict[str, Callable[[Size], str]] = {
            "Batch": lambda size: str(size.batch_size),
            "Length": lambda size: str(size.length),
            "Input": lambda size: " x ".join(map(str, size.shape or ())),
            "Accumulation": lambda size: str(size.accumulation),
            "Predicted peak": lambda size: format_bytes(size.peak_bytes),
            "Extra FLOPs": lambda size: f"{size.plan.extra_flops:.0%}" if size.plan else "-",
        }
        if self.length is None:
            del columns["Length"]
        if self.shape is None:
            del columns["Input"]
        answers = {"As it is": self.plain}
        if not callable(self._transformed):
            answers["Transformed"] = self._transformed
        rows = [
            (name, *(cell(size) if size else "-" for cell in columns.values()))
            for name, size in answers.items()
        ]
        table = display.Table(self._title, ("", *columns), rows, "l" + "r" * len(columns))
        notes = {"Warnings": self.warnings, "Not searched": [_NOT_SEARCHED] * callable(self._transformed)}
        return [table, *(display.Notes(title, lines) for title, lines in notes.items() if lines)]

    def __repr__(self) -> str:
        return display.as_text(self._sections())

    def _repr_html_(self) -> str:
        return display.as_html(self._sections())


def _figures(size: Size | Fit) -> dict[str, Any]:
    names = ("batch_size", "accumulation", "length", "peak_bytes")
    extra_flops = size.plan.extra_flops if size.plan else 0.0
    shape = size.shape and list(size.shape)
    return {**{name: getattr(size, name) for name in names}, "shape": shape, "extra_flops": extra_flops}
