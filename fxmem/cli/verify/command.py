"""`fxmem verify`: run the suite and print its table."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from fxmem._utils.display import as_path, printable
from fxmem._utils.units import MIB
from fxmem.cli import verify
from fxmem.cli.exit_status import Status, writable
from fxmem.errors import InputError


def main(options: argparse.Namespace) -> Status:
    cases = verify.select(options.words)
    if options.list:
        print("\n".join(case.name for case in cases))
        return Status.DONE
    if options.check is not None:
        if options.words or options.device or options.output:
            raise InputError("--check takes the cases and the device from its file, and writes nothing.")
        run, path = verify.Run.load(as_path(options.check)), None
        results = verify.recheck(run)
    else:
        run = verify.start(options.device)
        path = writable(_new_file(run) if options.output is None else as_path(options.output))
        results = verify.verify(run, cases)
    print(
        printable(f"{run.card.name if run.card else 'CPU'}, torch {run.versions.get('torch')}; sizes in MiB")
    )
    print(_line("Case", "Measured", "Predicted", "Error", "Bound", "Reserve", "Error", ""), flush=True)
    for result in results:
        if path is not None:
            run.save(path)  # after each case, so that a run that is cut short keeps what it has
        print(_row(result), flush=True)
    skipped = sum(bool(result.skipped) for result in run.results)
    failed = sum(bool(result.problems) for result in run.results)
    print(f"{len(run.results) - skipped - failed} passed, {failed} failed, {skipped} skipped")
    if path is not None:
        print(printable(f"Wrote {path}"))
    return Status.DONE if run.passed else Status.CHECK_FAILED


def _new_file(run: verify.Run) -> Path:
    device = re.sub(r"[^a-z0-9]+", "-", run.card.name.lower()).strip("-") if run.card else "cpu"
    release = run.versions["torch"].partition("+")[0]
    return Path(f"verify-{device}-torch{release}-{re.sub('[^0-9T]', '', run.started)}.json")


def _line(name: str, *cells: str) -> str:
    *figures, verdict = cells
    return printable(f"{name:28}{''.join(f'{figure:>10}' for figure in figures)}  {verdict}".rstrip())


def _row(result: verify.Result) -> str:
    def size(nbytes: int | None) -> str:
        return "-" if nbytes is None else f"{nbytes / MIB:.2f}"

    def error(fraction: float | None) -> str:
        return "-" if fraction is None else f"{fraction:+.2%}"

    if result.skipped:
        return _line(result.name, f"skipped: {result.skipped}")
    return _line(
        result.name,
        size(result.measured_peak_bytes),
        size(result.peak_bytes),
        error(result.peak_error),
        size(result.upper_bound_bytes),
        size(result.measured_reserved_bytes),
        error(result.reserve_error),
        f"FAILED: {'; '.join(result.problems)}" if result.problems else "ok",
    )
