"""Predict figures that others measured on real GPUs, and print the errors as a Markdown table.

    python -m benchmarks.published [WORD ...]

Words select the cases whose names contain one. published.json has each figure's source. Grade A sources
specify their step fully; grade B ones leave something to infer.
"""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import fxmem
from benchmarks import published_cases

CASES: list[dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_text())


@dataclass(frozen=True)
class Comparison:
    """One published figure beside its prediction, in bytes."""

    case: dict[str, Any]
    quantity: str  # "peak", "between_steps" or "reserved"
    published: int
    predicted: int
    bound: int | None  # of a peak

    @property
    def error(self) -> float:
        return self.predicted / self.published - 1

    @property
    def target(self) -> float:
        if self.case["grade"] == "B" or self.quantity == "reserved":
            return 0.10
        return 0.05 if self.case.get("convolutions") else 0.01

    @property
    def holds(self) -> bool:
        bounded = self.bound is None or self.case["grade"] == "B" or self.published <= self.bound
        return bounded and abs(self.error) <= self.target


def compare(case: dict[str, Any]) -> list[Comparison]:
    with torch.device("meta"):
        model, example_input, step = getattr(published_cases, case["builder"])(**case["arguments"])
    report = fxmem.analyze(model, example_input, device=case["card"], **step)
    predicted = {
        "peak": report.peak_bytes,
        "reserved": report.reserved_bytes,
        "between_steps": report.between_steps_bytes,
    }
    return [
        Comparison(case, name, figure, predicted[name], report.upper_bound_bytes if name == "peak" else None)
        for name, figure in case["figures"].items()
    ]


def _lacking(case: dict[str, Any]) -> str:
    """Return the release that a figure holds for, if the installed one is another."""
    wanted = case.get("release", {}).items()
    return " ".join(f"{name}=={release}" for name, release in wanted if metadata.version(name) != release)


def _row(found: Comparison) -> list[str]:
    return [
        found.case["name"],
        found.case["grade"],
        found.quantity.replace("_", " "),
        f"{found.published:,}",
        f"{found.predicted:,}",
        "exact" if found.predicted == found.published else f"{found.error:+.3%}",
        "" if found.bound in (None, found.predicted) else f"{found.bound:,}",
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
    headers = ["Case", "Grade", "Figure", "Published", "Predicted", "Error", "Upper bound", "Target"]
    print(f"torch {torch.__version__}\n")
    print(tabulate(map(_row, results), headers, "pipe", colalign=["left"] * 3 + ["right"] * 5))
    return 0 if all(found.holds for found in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
