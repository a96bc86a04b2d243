"""A report's data as the tables and notes that a person reads."""

from __future__ import annotations

import re
from typing import Any

from fxmem._utils.display import Bar, Notes, Section, Table
from fxmem._utils.units import GIB, KIB, MIB, format_bytes

_MODULE_ROWS = 24
_SMALLEST_SHARE = 0.01
_BAR = 30
_UNITS = (("GiB", GIB), ("MiB", MIB), ("KiB", KIB))

_MODULE_COLUMNS = {
    "Weights": ("parameters", "buffers"),
    "Gradients": ("gradients",),
    "Optimizer": ("optimizer",),
    "Activations": ("activations", "inputs"),
    "Temporaries": ("temporaries",),
}

Data = dict[str, Any]


def share(nbytes: int, whole: int) -> str:
    fraction = nbytes / whole if whole else 0
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def verdict(data: Data) -> str:
    """Return whether the run fits in words, with the part that binds unless that is the step."""
    device = "this machine" if data["device"]["type"] == "cpu" else f"the {data['device']['name']}"
    part = data["binding_part"]
    why = "" if part == "step" else f" ({part} takes {format_bytes(data['run_peaks'][part])})"
    return f"{data['verdict']} {device}{why}"


def title(data: Data) -> str:
    model = f"{data['model']}, compiled" if data["compiled"] else data["model"]
    return f"{model}: predicted peak {format_bytes(data['peak_bytes'])}{_ranks(data)}, {verdict(data)}"


def _ranks(data: Data) -> str:
    parallel = data["parallel"]
    if parallel is None:
        return ""
    count = parallel["world_size"]
    if data["ranks"]:
        return f" on the worst of {count} {parallel['kind']} ranks"
    return f" on {f'each of {count}' if count > 1 else 'one'} {parallel['kind']} rank{'s' * (count > 1)}"


def change(before: Data, after: Data) -> str:
    """Return the title of two steps side by side."""
    old, new = before["peak_bytes"], after["peak_bytes"]
    percent = f" ({new / old - 1:+.0%})" if old else ""
    return f"{after['model']}: predicted peak from {format_bytes(old)} to {format_bytes(new)}{percent}"


def unit_for(nbytes: int) -> tuple[str, int]:
    """Return the name and the size of the largest unit that `nbytes` fills."""
    return next((unit for unit in _UNITS if nbytes >= unit[1]), ("B", 1))


def sections(data: Data) -> list[Section]:
    reasons = data["upper_bound_reasons"]
    notes = {
        "Why the upper bound is higher": reasons,
        "To save memory": data["hints"],
        "Warnings": [warning for warning in data["warnings"] if warning not in reasons],
    }
    tables = [
        _headline(data),
        _kinds(data),
        _run(data),
        _breakdown(data),
        _phases(data),
        _tensors(data),
        _modules(data),
    ]
    return [
        *(table for table in tables if table.rows),
        *(Notes(title, items) for title, items in notes.items() if items),
    ]


def _size(nbytes: int) -> str:
    return format_bytes(nbytes) if nbytes else "-"


def _headline(data: Data) -> Table:
    device, op = data["device"], data["peak_operation"]
    capacity = format_bytes(device["memory_bytes"])
    bound = format_bytes(data["upper_bound_bytes"])
    if any("has no memory rule" in warning for warning in data["warnings"]):
        bound += " (a guess: an operation has no memory rule)"
    elif data["upper_bound_bytes"] == data["peak_bytes"]:
        bound += " (no unknown size can raise the peak)"
    rows = [("Peak", format_bytes(data["peak_bytes"])), ("Upper bound", bound)]
    if device["type"] == "cuda":
        context = (
            f"{format_bytes(device['context_bytes'])} of context{' and NCCL' if data['parallel'] else ''}"
        )
        reserved = format_bytes(data["reserved_bytes"])
        if most := data["reserved_upper_bound_bytes"]:
            reserved += f", at most {format_bytes(most)}"
        rows += [
            ("Reserved", reserved),
            ("On the GPU", f"{format_bytes(data['device_bytes'])} of {capacity}, with {context}"),
        ]
    if paged := data.get("paged_bytes"):
        rows.append(("Paged", f"{format_bytes(paged)} more of optimizer state, which can move to the host"))
    if (data["host_bytes"] or 0) > (paged or 0):
        rows.append(
            ("On the host", f"{format_bytes(data['host_bytes'])} offloaded{' or paged' * bool(paged)}")
        )
    rows += [("" if at else "To settle it", way) for at, way in enumerate(data["would_settle"])]
    phase = f"{op['phase']}, recomputing" if op["recomputed"] else op["phase"]
    place = ", ".join(filter(None, (phase, op["module"], op["source"])))
    name = device["name"] if device["type"] == "cuda" else f"cpu, {capacity}"
    if device["expandable_segments"]:
        name += ", expandable segments"
    if device["is_default"]:
        name += " (the default with no GPU present; name yours with device=)"
    rows += [
        ("Peak at", f"{op['name']} ({place})"),
        ("Activations", f"{format_bytes(data['peak_activation_bytes'])} at their most"),
        *(
            [("Time", f"{_time(data['step_seconds'])} a step (a roofline estimate)")]
            if data["step_seconds"]
            else []
        ),
        ("Device", name),
        ("Loss", data["loss"]),
        ("Optimizer", data["optimizer"]),
    ]
    return Table(title(data), (), rows, "ll")


def _shares(title: str, sizes: dict[str, int], peak: int) -> Table:
    rows = [
        (name, _size(size), share(size, peak), Bar("#" * round(_BAR * size / (peak or 1))))
        for name, size in sizes.items()
    ]
    return Table(title, (), rows, "lrrl")


def _time(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _kinds(data: Data) -> Table:
    rows = [(f"rank {each['rank']}", each["role"], _size(each["peak_bytes"])) for each in data["ranks"]]
    return Table("Peak of each kind of rank", (), rows, "llr")


def _run(data: Data) -> Table:
    peaks, binding = data["run_peaks"], data["binding_part"]
    is_news = binding != "step" or peaks.keys() - {"first step", "step"}
    rows = [(name, _size(size), "binds" * (name == binding)) for name, size in peaks.items() if is_news]
    return Table("Peak of each part of the run", (), rows, "lrl")


def _breakdown(data: Data) -> Table:
    return _shares("At the peak", data["breakdown"], data["peak_bytes"])


def _phases(data: Data) -> Table:
    return _shares("Peak of each phase", data["phase_peaks"], data["peak_bytes"])


def _tensors(data: Data) -> Table:
    rows = [
        (
            format_bytes(tensor["bytes"]),
            f"x{tensor['count']}" if tensor["count"] > 1 else "",
            tensor["category"],
            f"{tensor['dtype']}{tensor['shape']}".replace(" ", ""),
            tensor["name"],
            data["model"] if tensor["module"] == "" else tensor["module"] or "-",
            re.split(r"[/\\]", tensor["source"])[-1] or "-",
        )
        for tensor in data["largest_tensors"]
    ]
    headers = ("Size", "", "Category", "Shape", "Tensor", "Module", "Source")
    return Table("Largest tensors at the peak", headers, rows, "rllllll")


def _modules(data: Data) -> Table:
    peak, most = data["peak_bytes"], data["peak_activation_bytes"]
    # A peak in the optimizer or late in backward says little about where the activations come from.
    activations_apart = 2 * data["breakdown"]["activations"] < most

    def weight(group: Data) -> int:
        return max(group["bytes"], group["peak_activation_bytes"] if activations_apart else 0)

    # A parent weighs at least as much as its child and comes before it, so it is never the one left out.
    groups = [group for group in data["modules"] + data["outside_model"] if weight(group)]
    heavy = [at for at, group in enumerate(groups) if weight(group) >= _SMALLEST_SHARE * peak]
    chosen = sorted(heavy, key=lambda at: -weight(groups[at]))[:_MODULE_ROWS]
    shown = [groups[at] for at in sorted(chosen)]
    columns = {
        header: sizes
        for header, keys in _MODULE_COLUMNS.items()
        if any(sizes := [sum(group["breakdown"][key] for key in keys) for group in shown])
    }
    if activations_apart:
        columns["Most activations"] = [group["peak_activation_bytes"] for group in shown]
    rows = [
        (
            "  " * group["depth"] + group["name"] + (f" x{group['count']}" if group["count"] > 1 else ""),
            group["class"] if group["depth"] else "",
            _size(group["bytes"]),
            share(group["bytes"], peak),
            *(_size(sizes[at]) for sizes in columns.values()),
        )
        for at, group in enumerate(shown)
    ]
    hidden = len(groups) - len(shown)
    title = "Modules at the peak" + (f" ({hidden} smaller ones are in to_dict())" if hidden else "")
    return Table(title, ("Module", "Class", "Held", "", *columns), rows, "llrr" + "r" * len(columns))
