"""Two saved reports, by figure, category and module."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fxmem._utils.display import Notes, Section, Table
from fxmem._utils.units import format_bytes
from fxmem.diagnose.saved_report import Data

_MODULE_ROWS = 20
_REPEATS = re.compile(r"\[[^\]]*\]")  # as in "layers.[0-31]", which another depth would change

Pairs = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Diff:
    """Each table maps a name to its bytes before and after."""

    figures: Pairs
    run_peaks: Pairs
    categories: Pairs
    modules: Pairs  # those that changed, the largest change first
    notes: list[str]
    failures: list[str]

    def to_dict(self) -> dict[str, Any]:
        tables = {
            table: {
                name: {"before": old, "after": new, "change": new - old}
                for name, (old, new) in getattr(self, table).items()
            }
            for table in ("figures", "run_peaks", "categories", "modules")
        }
        return {**tables, "notes": self.notes, "failures": self.failures}

    def sections(self) -> list[Section]:
        hidden = len(self.modules) - _MODULE_ROWS
        modules = "Modules at the peak" + (f" ({hidden} smaller changes are in --json)" if hidden > 0 else "")
        figures = {name.removesuffix("_bytes").replace("_", " "): pair for name, pair in self.figures.items()}
        tables = {
            f"Predicted peak {_from_to(*self.figures['peak_bytes'])}": figures,
            "Peak of each part of the run": self.run_peaks,
            "Categories at the peak": {name: pair for name, pair in self.categories.items() if any(pair)},
            modules: dict(list(self.modules.items())[:_MODULE_ROWS]),
        }
        sections: list[Section] = [
            Table(title, ("", "Before", "After", "Change"), [_row(*row) for row in pairs.items()], "lrrr")
            for title, pairs in tables.items()
            if pairs
        ]
        return sections + ([Notes("What else differs", self.notes)] if self.notes else [])


def _change(old: int, new: int) -> str:
    share = f" ({new / old - 1:+.1%})" if old else ""
    return f"{'+' * (new > old)}{format_bytes(new - old)}{share}" if new != old else "-"


def _from_to(old: int, new: int) -> str:
    if new == old:
        return f"stays at {format_bytes(old)}"
    return f"goes from {format_bytes(old)} to {format_bytes(new)}, {_change(old, new)}"


def _row(name: str, pair: tuple[int, int]) -> tuple[str, ...]:
    return name, *map(format_bytes, pair), _change(*pair)


def _paired(before: Mapping[str, int], after: Mapping[str, int]) -> Pairs:
    return {name: (before.get(name, 0), after.get(name, 0)) for name in {**after, **before}}


def _modules(data: Data) -> Counter[str]:
    held: Counter[str] = Counter()
    for group in data["modules"]:
        path = _REPEATS.sub("*", group["path"])
        held[f"{path} ({group['class']})" if path else "the whole model"] += group["bytes"]
    held.update({group["name"]: group["bytes"] for group in data["outside_model"]})
    return held


def _setting(data: Data) -> dict[str, Any]:
    parallel, op = data.get("parallel"), data.get("peak_operation")
    return {
        "model": data["model"],
        "device": data["device"]["name"],
        "layout": f"{parallel['kind']}({parallel['world_size']})" if parallel else "one device",
        "peak's phase": op.get("phase") if isinstance(op, dict) else None,
        **{key: data.get(key) for key in ("optimizer", "loss")},
        "version of torch": data.get("torch"),
    }


def compare(before: Data, after: Data, allowance: Callable[[int], int]) -> Diff:
    """`allowance` says by how many bytes a peak of a given size may grow."""
    sizes = [
        key for key in after if key.endswith("_bytes") and type(after[key]) is type(before.get(key)) is int
    ]
    figures = {
        key: (before[key], after[key]) for key in sizes if before[key] or after[key] or key == "peak_bytes"
    }
    old_parts, new_parts = (data.get("run_peaks") or {} for data in (before, after))
    parts = {name: (old_parts[name], new) for name, new in new_parts.items() if name in old_parts}
    changed = [row for row in _paired(_modules(before), _modules(after)).items() if row[1][0] != row[1][1]]
    peaks = {"The peak": figures["peak_bytes"]}
    peaks |= {f"The peak of {name!r}": pair for name, pair in parts.items() if pair != figures["peak_bytes"]}
    highest = max(old_parts.values(), default=None)
    for name in sorted(new_parts.keys() - old_parts.keys()) if highest else ():
        peaks[f"With {name!r}, the run's peak"] = highest, new_parts[name]
    failures = [
        f"{name} {_from_to(old, new)}." for name, (old, new) in peaks.items() if new - old > allowance(old)
    ]
    if before["fits"] and not after["fits"]:
        failures.append(f"It no longer fits the {after['device']['name']}.")
    settings = zip(_setting(before).items(), _setting(after).values(), strict=True)
    return Diff(
        figures,
        _paired(old_parts, new_parts) if old_parts and new_parts else {},
        _paired(before["breakdown"], after["breakdown"]),
        dict(sorted(changed, key=lambda row: -abs(row[1][1] - row[1][0]))),
        [f"The {name} was {old}, and is {new}." for (name, old), new in settings if old != new],
        failures,
    )
