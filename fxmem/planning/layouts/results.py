"""What `layouts` answers."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fxmem._utils import display
from fxmem._utils.units import format_bytes
from fxmem.parallel import DEGREES, Mesh
from fxmem.plans import Plan

_FIGURES = ("peak_bytes", "step_seconds", "communication_seconds", "global_batch", "samples_per_second")


def name_of(mesh: Mesh) -> str:
    """Return a mesh's sizes as `--mesh` takes them.

    >>> name_of(Mesh(shard=8, tensor=2))
    'shard=8,tensor=2'
    """
    sizes = {name: getattr(mesh, name) or 1 for name in (*DEGREES, "micro_batches")}
    return ",".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "one GPU"


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """A layout that a capture has shown to fit. The peak is the worst rank's, and times are estimates."""

    parallel: Mesh
    checkpointing: bool  # the figures are those of `transform(model)`, which checkpoints every block
    peak_bytes: int
    step_seconds: float
    communication_seconds: float  # the part of the step in which computation waits for it
    global_batch: int  # the samples of all ranks in one step
    find_plan: Callable[[], Plan] = field(repr=False)
    find_micro_batch: Callable[[], int] = field(repr=False)
    find_settings: Callable[[], dict[str, str]] = field(repr=False)

    @property
    def samples_per_second(self) -> float:
        return self.global_batch / self.step_seconds

    @cached_property
    def plan(self) -> Plan | None:
        """The cheapest plan with which this layout fits, made when first read. A pipeline has none."""
        return self.find_plan() if self.parallel.pipeline == 1 else None

    @cached_property
    def micro_batch(self) -> int:
        """The most samples that fit one forward pass. It is searched when this is first read."""
        return self.find_micro_batch()

    @cached_property
    def settings(self) -> dict[str, str]:
        """Text to paste, for "torchrun", "accelerate" and "torchtitan"."""
        return self.find_settings()

    def to_dict(self) -> dict[str, Any]:
        return {
            "mesh": {name: getattr(self.parallel, name) for name in (*DEGREES, "micro_batches")},
            **{name: getattr(self, name) for name in ("checkpointing", *_FIGURES, "settings")},
        }


def _label(layout: Layout) -> str:
    return name_of(layout.parallel) + ", checkpointed" * layout.checkpointing


class Layouts(list[Layout]):
    """What `layouts` returns: those that fit, by samples a second. It is empty if none does."""

    def __init__(
        self, found: list[Layout], cards: int | None, device: str, gpus: str, notes: list[str]
    ) -> None:
        super().__init__(found)
        self.cards, self.notes, self._device = cards, notes, device
        self.title = f"Layouts that fit {gpus}, best first" if found else f"No layout was found to fit {gpus}"

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-ready data. Later releases only ever add keys."""
        layouts = [each.to_dict() for each in self]
        return {"device": self._device, "cards": self.cards, "layouts": layouts, "notes": self.notes}

    def _sections(self) -> list[display.Section]:
        if not self:
            return [display.Notes(self.title, self.notes)]
        headers = ("Mesh", "Predicted peak", "Batch", "Step (s)", "Communication", "Samples/s")
        rows = [
            (
                _label(each),
                format_bytes(each.peak_bytes),
                f"{each.global_batch:,}",
                f"{each.step_seconds:.3g}",
                f"{each.communication_seconds / each.step_seconds:.0%}",
                f"{each.samples_per_second:,.1f}",
            )
            for each in self
        ]
        return [
            display.Table(self.title, headers, rows, "lrrrrr"),
            display.Notes("Notes", self.notes),
            *map(self._pasted, self[0].settings),
        ]

    def _pasted(self, launcher: str) -> display.Section:
        """The settings of a layout that the launcher cannot run are only comments."""
        texts = ((each, each.settings[launcher]) for each in self)
        first = next((each for each, text in texts if re.search("^[^#]", text, re.MULTILINE)), self[0])
        title = (
            f"The first, for {launcher}" if first is self[0] else f"The first for {launcher}: {_label(first)}"
        )
        return display.Code(title, first.settings[launcher])

    def __repr__(self) -> str:
        return display.as_text(self._sections())

    def _repr_html_(self) -> str:
        return display.as_html(self._sections())

    def _repr_pretty_(self, printer: Any, _: bool) -> None:  # or IPython prints it as a list
        printer.text(repr(self))
