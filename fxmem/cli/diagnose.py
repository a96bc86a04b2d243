"""`fxmem explain` and `fxmem diff`, which start at once since they import no torch."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from fxmem._utils import display
from fxmem.budgets import Budget, parse_budget
from fxmem.cli.exit_status import Status, show, tell
from fxmem.diagnose.diff import compare
from fxmem.diagnose.explain import MOST_SNAPSHOT_BYTES, explain
from fxmem.diagnose.saved_report import read_report
from fxmem.errors import InputError

COMMANDS = ("explain", "diff")


def add_commands(commands: Any) -> None:
    summary = "say why a run ran out of GPU memory, and what to try"
    add = commands.add_parser("explain", help=summary, description=f"S{summary[1:]}.").add_argument
    add(
        "source",
        nargs="*",
        metavar="TEXT|FILE",
        help="the error, logs or snapshots (default: standard input)",
    )
    add("--capacity", type=_size, metavar="SIZE", help="of the GPU, such as 24GiB, which a snapshot lacks")
    add("--json", action="store_true", help="print JSON")

    summary = "compare two JSON reports, by category and module"
    status = "Exit status: 0 within the threshold, 1 a peak grew by more or it no longer fits, 2 an error."
    add = commands.add_parser(
        "diff", help=summary, description=f"C{summary[1:]}.", epilog=status
    ).add_argument
    add("before", metavar="BEFORE", help="a report from `fxmem analyze -o FILE.json` or report.save")
    add("after", metavar="AFTER")
    add(
        "--threshold",
        type=_growth,
        default="0",
        metavar="SIZE",
        help="the growth allowed: 2%% or 100MiB (default: 0)",
    )
    add("--json", action="store_true", help="print JSON")


def _parsed(text: str) -> Budget:
    try:
        return parse_budget(text)
    except InputError:
        return Budget()


def _size(text: str) -> int:
    binary = re.sub(r"(?i)([kmgt])b?\s*$", r"\1iB", text)  # a GPU that is sold as 24 GB has 24 GiB
    if not (nbytes := _parsed(binary).nbytes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GiB")
    return nbytes


def _growth(text: str) -> Budget:
    found = Budget(nbytes=0) if re.fullmatch(r"0+(\.0*)? ?(%|[kmgt]?i?b)?", text.lower()) else _parsed(text)
    if found == Budget():
        raise argparse.ArgumentTypeError(f"{text!r} is not a growth such as 2% or 100MiB")
    return found


def main(options: argparse.Namespace) -> Status:
    if options.command == "explain":
        found = [
            each
            for name, content in _read(options.source)
            for each in explain(content, name, options.capacity)
        ]
        sections = [section for each in found for section in each.sections()]
        _show({"explanations": [each.to_dict() for each in found]} if options.json else sections)
        return Status.DONE
    reports = (read_report(display.as_path(name)) for name in (options.before, options.after))
    diff = compare(next(reports), next(reports), options.threshold.limit)
    _show(diff.to_dict() if options.json else diff.sections())
    for failure in diff.failures:
        tell(failure)
    return Status.CHECK_FAILED if diff.failures else Status.DONE


def _show(result: dict[str, Any] | Sequence[display.Section]) -> None:
    show(f"{json.dumps(result, indent=1) if isinstance(result, dict) else display.as_text(result)}\n")


def _read(words: Sequence[str]) -> list[tuple[str, bytes]]:
    """Return the name and the content of each input. Words that are not all files are the message itself."""
    if list(words) in ([], ["-"]):
        if sys.stdin.isatty():
            tell("Paste the error, then press Ctrl-D on a new line (Ctrl-Z and Enter on Windows).")
        return [("The input", sys.stdin.buffer.read(MOST_SNAPSHOT_BYTES + 1))]
    paths = [display.as_path(word) for word in words]
    if not all(
        os.path.exists(path) or re.fullmatch(r"[^\n]*\.(log|txt|out|err|pickle|pkl)", str(path))
        for path in paths
    ):
        return [("The text", os.fsencode(" ".join(words)))]
    found = []
    for path in paths:
        try:
            with path.open("rb") as file:
                found.append((repr(str(path)), file.read(MOST_SNAPSHOT_BYTES + 1)))
        except OSError as error:
            raise InputError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    return found
