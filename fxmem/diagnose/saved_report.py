"""The JSON form of a report: what every file has, and what stands in for the keys that came later."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fxmem._utils.files import read_json
from fxmem.errors import InputError

Data = dict[str, Any]

FORMAT = "fxmem.report"
# Saved reports outlive releases: keys may be added, but none is removed or changes its meaning.
FORMAT_VERSION = 1

# A type is itself, and `int` a size; [x] is a list of x; {str: x} maps any names to x.
_GROUP = {"path": str, "name": str, "class": str, "depth": int, "count": int, "bytes": int}
_VERSION_1: Data = {
    "model": str,
    "device": {"name": str, "type": str, "memory_bytes": int},
    "peak_bytes": int,
    "upper_bound_bytes": int,
    "peak_activation_bytes": int,
    "between_steps_bytes": int,
    "reserved_bytes": int,
    "device_bytes": int,
    "fits": bool,
    "estimate_fits": bool,
    "warnings": [str],
    "breakdown": {str: int},
    "phase_peaks": {str: int},
    "modules": [_GROUP],
    "outside_model": [_GROUP],
}

# A key that came later: its form, and its value for a file without it. None says that it is not known.
_ADDED: dict[str, tuple[Any, Callable[[Data], Any]]] = {
    "parallel": ({"kind": str, "world_size": int}, lambda data: None),
    "compiled": (bool, lambda data: False),
    "ranks": ([{"rank": int, "role": str, "peak_bytes": int, "reserved_bytes": int}], lambda data: []),
    "paged_bytes": (int, lambda data: 0),
    "reserved_upper_bound_bytes": (int, lambda data: None),
    "verdict": (
        str,
        lambda data: "fits" if data["fits"] else "may not fit" if data["estimate_fits"] else "does not fit",
    ),
    "would_settle": ([str], lambda data: []),
    "run_peaks": ({str: int}, lambda data: {"step": data["peak_bytes"]}),
    "binding_part": (str, lambda data: "step"),
    "host_bytes": (int, lambda data: None),
    "step_seconds": (float, lambda data: None),
}


def read_report(file: Path) -> Data:
    """Return a saved report's data as the file has it."""
    data, name = read_json(file, InputError), repr(str(file))
    found = data.get("format") if isinstance(data, dict) else None
    if found != FORMAT:
        other = f" but {found!r}" if isinstance(found, str) and found.startswith("fxmem.") else ""
        raise InputError(f"{name} is no fxmem report{other}. Write one with `fxmem analyze -o report.json`.")
    if type(version := data.get("version")) not in (int, float) or not version >= 1:
        raise InputError(f"{name} is a damaged report: its version is no whole number.")
    if version > FORMAT_VERSION:
        raise InputError(f"{name} is a report of version {version}. Upgrade fxmem to read it.")
    added = {key: form for key, (form, _) in _ADDED.items() if data.get(key) is not None}
    try:
        return _checked(data, _VERSION_1 | added, "")
    except ValueError as error:
        raise InputError(f"{name} is a damaged report: {error}.") from None


def completed(data: Data) -> Data:
    """Return a report's data with every key of today's."""
    return {key: value(data) for key, (_, value) in _ADDED.items()} | data


def _checked(value: Any, form: Any, where: str) -> Any:
    kind: Any = form if isinstance(form, type) else type(form)
    if kind in (int, float) and type(value) in (int, float):
        if not abs(value) < 2**63 or kind(value) != value:
            raise ValueError(f"{where} is no possible size")
        return kind(value)  # some tools write 1024 as 1024.0
    if kind is not type(value):
        words = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}
        raise ValueError(f"{where} must be {words.get(kind, 'an object')}")
    if isinstance(form, list):
        return [_checked(item, form[0], f"{where}[{at}]") for at, item in enumerate(value)]
    if isinstance(form, dict):
        for key, inner in (dict.fromkeys(value, form[str]) if str in form else form).items():
            path = f"{where}.{key}" if where else key
            if key not in value:
                raise ValueError(f"it lacks {path}")
            value[key] = _checked(value[key], inner, path)
    return value
