"""Predict figures that others measured on real GPUs, and print the errors as a Markdown table.

    python -m benchmarks.published [WORD ...]

Words select the cases whose names contain one. published.json has each figure's source. Grade A sources
specify their step fully; grade B ones leave something to infer.
"""

from __future__ import annotations

import json
import statistics
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import fxmem
from benchmarks import published_cases
from fxmem.analysis.histories import History

CASES: list[dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_text())


@dataclass(frozen=True)
class Comparison:
    """One published figure beside its prediction, in bytes."""

    case: dict[str, Any]
    quantity: str  # "peak", "between_steps" or "reserved"
    published: int
    predicted: int
    bound: int | None  # of a peak or a reserve
    by_address: int | None = None  # a reserve, if the lower of two equal free blocks is taken

    @property
    def error(self) -> float:
        return self.predicted / self.published - 1

    @property
    def target(self) -> float:
        if self.case["grade"] == "B":
            return 0.10
        return 0.05 if self.case.get("convolutions") or self.quantity == "reserved" else 0.01

    @property
    def holds(self) -> bool:
        is_excused = self.quantity == "peak" and self.case["grade"] == "B"
        bounded = self.bound is None or is_excused or self.published <= self.bound
        predicted = self.by_address or self.predicted  # every published reserve shows that order
        return bounded and abs(predicted / self.published - 1) <= self.target


def compare(case: dict[str, Any]) -> list[Comparison]:
    with torch.device("meta"):
        model, example_input, step = getattr(published_cases, case["builder"])(**case["arguments"])
    report = fxmem.analyze(model, example_input, device=case["card"], **step)
    predicted = {
        "peak": lambda: (report.peak_bytes, report.upper_bound_bytes),
        "reserved": lambda: (
            report.reserved_bytes,
            report.reserved_upper_bound_bytes,
            report._timeline.replayed(History(oldest_first=False)).reserved_bytes,
        ),
        "between_steps": lambda: (report.between_steps_bytes, None),
    }
    return [Comparison(case, name, figure, *predicted[name]()) for name, figure in case["figures"].items()]


def _lacking(case: dict[str, Any]) -> str:
    """Return the release that a figure holds for, if the installed one is another."""
    wanted = case.get("release", {}).items()
    return " ".join(f"{name}=={release}" for name, release in wanted if metadata.version(name) != release)


def _row(found: Comparison) -> list[str]:
    def gap(nbytes: int | None) -> str:
        return (
            ""
            if nbytes is None
            else "exact"
            if nbytes == found.published
            else f"{nbytes / found.published - 1:+.3%}"
        )

    return [
        found.case["name"],
        found.case["grade"],
        found.quantity.replace("_", " "),
        f"{found.published:,}",
        f"{found.predicted:,}",
        *map(gap, (found.predicted, found.by_address, found.bound)),
        "" if found.holds else "missed",
    ]


def main(words: list[str]) -> int:
    cases = [
        case for case in CASES if not words or any(word.lower() in case["name"].lower() for word in words)
    ]
    if not cases:
        raise SystemExit(f"No case's name contains any of {words}.")
    for case in cases:
        if lacking := _lacking(case):
            print(f"Left out: {case['name']}, which needs {lacking}")
    results = [found for case in cases if not _lacking(case) for found in compare(case)]
    if not results:
        return 1
    headers = ["Case", "Grade", "Figure", "Published", "Predicted", "Error", "By address", "Bound", "Target"]
    print(f"torch {torch.__version__}\n")
    print(tabulate(map(_row, results), headers, "pipe", colalign=["left"] * 3 + ["right"] * 6))
    margins = [found.bound / found.published - 1 for found in results if found.quantity == "reserved"]
    margin = statistics.median(margins or [0])
    print(f"\nThe bounds of {len(margins)} reserves lie a median of {margin:.2%} above them.")
    return 0 if (words or margin <= 0.08) and all(found.holds for found in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
