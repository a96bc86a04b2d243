"""What a run of the suite found, how it is judged, and its file."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fxmem._utils.display import write_file
from fxmem._utils.files import read_json
from fxmem._utils.privacy import data_without_folders
from fxmem._utils.units import KIB, format_bytes
from fxmem.cli.verify.suite import CASES
from fxmem.devices.catalogue import Card
from fxmem.errors import InputError

# Contributed files outlive releases: keys may be added, but none is removed or changes its meaning.
FORMAT, VERSION = "fxmem.verify", 1

PEAK_TOLERANCE, CONVOLUTION_TOLERANCE, RESERVE_TOLERANCE = 0.01, 0.05, 0.10
# The CPU's figures leave out the scalars and small tables inside kernels.
CPU_RESOLUTION = KIB


@dataclass
class Result:
    """One case. Sizes are bytes; a figure is None if it could not be had."""

    name: str
    measured_peak_bytes: int | None = None
    measured_reserved_bytes: int | None = None  # None on the CPU
    outside_allocator_bytes: int | None = None  # in use on the GPU afterwards: the context, other processes
    peak_bytes: int | None = None
    upper_bound_bytes: int | None = None
    reserved_bytes: int | None = None
    skipped: str | None = None
    error: str | None = None
    plan: dict[str, Any] | None = None  # of a transformed model, so that another planner changes nothing

    @property
    def peak_error(self) -> float | None:
        return _relative(self.peak_bytes, self.measured_peak_bytes)

    @property
    def reserve_error(self) -> float | None:
        return _relative(self.reserved_bytes, self.measured_reserved_bytes)

    @property
    def problems(self) -> list[str]:
        """Why the case fails; empty if it passes or was skipped."""
        if self.skipped:
            return []
        if self.error or not self.measured_peak_bytes or self.upper_bound_bytes is None:
            return [self.error or "a figure is missing"]
        found = []
        above = self.measured_peak_bytes - self.upper_bound_bytes
        if above > (CPU_RESOLUTION if self.measured_reserved_bytes is None else 0):
            found.append(f"{format_bytes(above)} above the upper bound")
        allowed = CONVOLUTION_TOLERANCE if CASES[self.name].convolutions else PEAK_TOLERANCE
        for figure, error, limit in (
            ("peak", self.peak_error, allowed),
            ("reserve", self.reserve_error, RESERVE_TOLERANCE),
        ):
            if error is not None and abs(error) > limit:
                found.append(f"{figure} off by more than {limit:.0%}")
        return found


def _relative(predicted: int | None, measured: int | None) -> float | None:
    return predicted / measured - 1 if predicted is not None and measured else None


@dataclass
class Run:
    """The suite on one device."""

    device: str  # "cpu" or "cuda:0"
    card: Card | None
    properties: dict[str, Any]  # more about the device, which no prediction reads
    versions: dict[str, Any]
    started: str
    results: list[Result] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether something was measured, and no case fails."""
        measured = any(not result.skipped for result in self.results)
        return measured and not any(result.problems for result in self.results)

    def save(self, path: Path) -> None:
        data = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        write_file(path, (json.dumps(data_without_folders(data), indent=1) + "\n").encode())

    @classmethod
    def load(cls, path: Path) -> Run:
        data = read_json(path, InputError)
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise InputError(f"{str(path)!r} was not written by `fxmem verify`.")
        if data.get("version") != VERSION:
            raise InputError(
                f"{str(path)!r} has version {data.get('version')!r}; this fxmem reads {VERSION}."
            )
        try:
            run = _made_from(cls, data)
            run.card = None if data["card"] is None else _made_from(Card, data["card"])
            run.results = [_checked(_made_from(Result, entry)) for entry in data["results"]]
            if not isinstance(run.versions, dict):
                raise TypeError("versions is no object")
        except KeyError as error:
            raise InputError(f"Cannot use {str(path)!r}: it has no {error}.") from error
        except (TypeError, ValueError) as error:
            raise InputError(f"Cannot use {str(path)!r}: {str(error).rstrip('.')}.") from error
        return run


def _made_from(kind: Any, data: Any) -> Any:
    """Return the dataclass `kind`, leaving out the keys that a later release added."""
    if not isinstance(data, dict):
        raise TypeError(f"a {kind.__name__.lower()} is no object")
    return kind(**{each.name: data[each.name] for each in dataclasses.fields(kind) if each.name in data})


def _checked(result: Result) -> Result:
    if result.name not in CASES:
        raise ValueError(f"this fxmem has no case {result.name!r}")
    for key, value in vars(result).items():
        kind = int if key.endswith("_bytes") else dict if key == "plan" else str
        if value is not None and type(value) is not kind:
            raise TypeError(f"{key} of {result.name} is {value!r}")
    return result
