"""What `report.advice` is."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxmem._utils import display
from fxmem._utils.privacy import Redactor
from fxmem._utils.units import format_bytes
from fxmem.planning.advice.dataloader import LoaderFacts


class _Shown:
    def sections(self) -> list[display.Section]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return display.as_text(self.sections())

    def _repr_html_(self) -> str:
        return display.as_html(self.sections())


@dataclass(frozen=True, repr=False)
class Suggestion(_Shown):
    """One change to the step, and the peak that it was simulated to give."""

    kind: str
    title: str
    peak_bytes: int
    saved_bytes: int
    fits: bool
    cost: str
    snippet: str
    gives_up: str = ""

    def sections(self) -> list[display.Section]:
        title = f"{self.title}: predicted peak {format_bytes(self.peak_bytes)}"
        return [display.Notes(title, [self.cost]), display.Code("Code", self.snippet)]


@dataclass(frozen=True, repr=False)
class Advice(_Shown, Sequence[Suggestion]):
    """Suggestions, best first. Index it by position or by kind."""

    items: tuple[Suggestion, ...] = ()
    notes: tuple[str, ...] = ()  # what was tried in vain, and what was assumed
    cards: int | None = None  # how many of the step's GPUs it takes
    loader: LoaderFacts | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self.items[key]
        by_kind = {item.kind: item for item in self.items}
        if key not in by_kind:
            raise KeyError(
                f"{key!r} is not among this advice's kinds: {', '.join(by_kind) or 'it has none'}."
            )
        return by_kind[key]

    def __contains__(self, key: object) -> bool:
        return any(key in (item, item.kind) for item in self.items)

    def redacted(self, redactor: Redactor) -> Advice:
        """Return the advice with no text from the batch, and no folders."""
        items = [dataclasses.replace(item, snippet=redactor.text(item.snippet)) for item in self.items]
        notes = redactor.each(self.notes, quotes_errors=True)
        return dataclasses.replace(self, items=tuple(items), notes=tuple(notes))

    def to_dict(self) -> dict[str, Any]:
        """Return the advice as JSON-ready data. Later releases only ever add keys."""
        return {
            "items": [dataclasses.asdict(item) for item in self.items],
            "notes": list(self.notes),
            "cards": self.cards,
            "loader": self.loader and {**dataclasses.asdict(self.loader), "notes": self.loader.notes},
        }

    def sections(self) -> list[display.Section]:
        rows = [
            (
                f"{rank}. {item.title}",
                format_bytes(item.peak_bytes),
                f"{item.saved_bytes / (item.peak_bytes + item.saved_bytes):.0%}",
                "yes" if item.fits else "no",
                item.gives_up,
            )
            for rank, item in enumerate(self.items, 1)
        ]
        sections: list[display.Section] = []
        if rows:
            headers = ("", "Predicted peak", "Saves", "Fits", "Gives up")
            sections.append(display.Table("What would lower the peak", headers, rows, "lrrll"))
            costs = [f"{rank}. {item.cost}" for rank, item in enumerate(self.items, 1)]
            sections.append(display.Notes("What each costs", costs))
        notes = list(self.notes) if rows else ["There is nothing to suggest.", *self.notes]
        sections += [display.Notes("Notes on the advice", notes)] if notes else []
        sections += [display.Notes("The DataLoader", self.loader.notes)] if self.loader else []
        return sections + [display.Code(row[0], item.snippet) for row, item in zip(rows, self, strict=True)]
