"""Everything that a report says, as JSON-ready data."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from fxmem._utils.units import format_bytes
from fxmem.analysis import Prediction, Timeline
from fxmem.analysis.logits import logits_hints
from fxmem.devices.catalogue import DEFAULT_CARD
from fxmem.diagnose.saved_report import FORMAT, FORMAT_VERSION
from fxmem.graph import Category, Operation
from fxmem.report.module_tree import Group, ModuleTree

_LARGEST_TENSORS = 10


def guesses(timeline: Timeline, alternatives: Sequence[Timeline]) -> list[str]:
    """Return the guesses that put the upper bound above the peak."""
    reasons = []
    for unknown in timeline.unknowns:
        place = ", ".join(filter(None, (unknown.site.module, unknown.site.source)))
        reasons.append(
            f"Up to {format_bytes(unknown.extra_bytes)} above the peak{f' ({place})' if place else ''}: "
            f"{unknown.reason.rstrip('.')}."
        )
    guessed = (other.replayed_bound_bytes for other in alternatives if not other.recording.premise)
    extra = max(guessed, default=0) - timeline.peak_bytes
    if extra > timeline.replayed_bound_bytes - timeline.peak_bytes:
        reasons.append(
            f"Up to {format_bytes(extra)} above the peak if the values that had to be assumed turn out badly."
        )
    return reasons


def bound_reasons(timeline: Timeline, alternatives: Sequence[Timeline]) -> list[str]:
    """Return why the upper bound is above the peak."""
    reasons = guesses(timeline, alternatives)
    worst = max((timeline, *alternatives), key=lambda each: each.upper_bound_bytes)
    guessed = max(each.replayed_bound_bytes for each in (timeline, *alternatives))
    if worst.recording.premise and guessed > timeline.replayed_bound_bytes:
        reasons.append(
            f"Up to {format_bytes(guessed - timeline.peak_bytes)} above the peak {worst.recording.premise}."
        )
    if extra := worst.upper_bound_bytes - (guessed if reasons else timeline.peak_bytes):
        reasons.append(
            f"Up to {format_bytes(extra)} {'more' if reasons else 'above the peak'} if earlier allocations "
            f"leave other cached blocks: each live block above 1 MiB ({worst.large_blocks} here) may "
            "carry a remainder of up to 1 MiB that the allocator does not split off."
        )
    return reasons


def would_settle(prediction: Prediction) -> list[str]:
    """Return what would turn "may not fit" into an answer."""
    if prediction.verdict != "may not fit":
        return []
    timeline = prediction.timeline
    if prediction.run.unfollowed:
        return [f"Measure the {prediction.run.unfollowed[0]} on the device: it has no figure here."]
    over = format_bytes(prediction.reserved_upper_bound_bytes - timeline.room_bytes)
    ways = [
        f"Use less memory: the bound is {over} over. fxmem.fit and fxmem.transform keep to the bound.",
        "Run a few steps on the device: fxmem.measure.",
    ]
    if timeline.card and not timeline.expandable_segments and prediction.fits_with_expandable_segments():
        setting = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        ways.insert(0, f"It fits with expandable segments (simulated): train with {setting}.")
    return ways


def operation_name(op: Operation) -> str:
    """Return "aten.mm" for `torch.ops.aten.mm.default`."""
    if op.target is None:
        return "the start of the step"
    return str(getattr(op.target, "overloadpacket", None) or getattr(op.target, "__name__", op.target))


def summarize(timeline: Timeline, tree: ModuleTree, figures: dict[str, Any], remedy: str) -> dict[str, Any]:
    """Return the report's data; `figures` are those that its alternatives have a say in."""
    recording, op = timeline.recording, timeline.operations[timeline.peak_index]
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "torch": str(torch.__version__),
        "model": tree.root.class_name,
        "loss": recording.loss,
        "optimizer": recording.optimizer,
        "device": _device(timeline),
        "peak_bytes": timeline.peak_bytes,
        "peak_activation_bytes": timeline.peak_activation_bytes,
        "between_steps_bytes": timeline.between_steps_bytes,
        "reserved_bytes": timeline.reserved_bytes,
        "device_bytes": timeline.device_bytes,
        "compiled": recording.is_compiled,
        "paged_bytes": recording.paged_bytes,
        **figures,
        "hints": [*filter(None, [remedy]), *logits_hints(timeline)],
        "breakdown": dict(timeline.breakdown),
        "phase_peaks": dict(timeline.phase_peaks),
        "peak_operation": {
            "index": timeline.peak_index,
            "name": operation_name(op),
            "phase": op.phase.value,
            "recomputed": op.recomputed,
            "module": op.site.module,
            "source": op.site.source,
        },
        "largest_tensors": _largest_tensors(timeline, tree),
        "modules": [_group(group) for group in tree.root.walk()],
        "outside_model": [_group(group) for group in tree.outside],
    }


def _device(timeline: Timeline) -> dict[str, Any]:
    card = timeline.card
    return {
        "name": card.name if card else "cpu",
        "type": "cuda" if card else "cpu",
        "is_default": card is DEFAULT_CARD,
        "memory_bytes": timeline.capacity_bytes,
        "context_bytes": card.context_bytes if card else 0,
        "capability": list(card.capability) if card else None,
        "expandable_segments": bool(card and timeline.expandable_segments),
    }


def _largest_tensors(timeline: Timeline, tree: ModuleTree) -> list[dict[str, Any]]:
    """Return the largest storages at the peak. Those that repeated blocks hold alike are one entry."""
    live = [lifetime for lifetime in timeline.lifetimes if lifetime.covers(timeline.peak_index)]
    entries: dict[Hashable, dict[str, Any]] = {}
    for lifetime in sorted(live, key=lambda lifetime: -lifetime.storage.nbytes):
        storage, group = lifetime.storage, tree.of_lifetime(lifetime)
        site, value = storage.site, storage.value
        name = storage.name.replace(f"{site.module}.", "", 1) if site.module else storage.name
        key = (group, name, site.source, storage.category, storage.nbytes, value.shape, value.dtype)
        if key in entries:
            entry = entries[key]
            entry["count"] += 1
            if entry["module"] != site.module:
                entry["module"] = group.label
        elif len(entries) < _LARGEST_TENSORS:
            entries[key] = {
                "name": name,
                "bytes": storage.nbytes,
                "count": 1,
                "category": storage.category.value,
                "shape": list(value.shape),
                "dtype": str(value.dtype).removeprefix("torch."),
                "module": site.module,
                "source": site.source,
            }
    return list(entries.values())


def _group(group: Group) -> dict[str, Any]:
    return {
        "path": group.label if group.parent else "",
        "name": group.name,
        "class": group.class_name,
        "depth": group.depth,
        "count": len(group.paths),
        "bytes": group.bytes,
        "breakdown": {c.value: group.held[c] for c in Category if c is not Category.OVERHEAD},
        "peak_activation_bytes": group.most_activations,
    }
