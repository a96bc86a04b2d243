"""A saved report's findings and advice as the objects that they were."""

from __future__ import annotations

import dataclasses
from typing import Any

from fxmem.analysis.mixed_batches import Batches
from fxmem.analysis.reserved_memory import Cache, Counters
from fxmem.analysis.waste import Finding, Waste
from fxmem.diagnose.saved_report import Data
from fxmem.planning.advice.dataloader import LoaderFacts
from fxmem.planning.advice.suggestions import Advice, Suggestion


def _built(kind: Any, data: Data | None, **given: Any) -> Any:
    """Build a dataclass from the keys that it knows. A field that is newer than the file needs a default."""
    if data is None:
        return None
    known = {field.name: data[field.name] for field in dataclasses.fields(kind) if field.name in data}
    return kind(
        **{key: tuple(value) if type(value) is list else value for key, value in known.items()} | given
    )


def waste_of(report: Data) -> Waste:
    data = report.get("waste") or {}
    ways = {way: _built(Counters, counters) for way, counters in (data.get("cache") or {}).items()}
    return _built(
        Waste,
        data,
        findings=tuple(_built(Finding, each) for each in data.get("findings", ())),
        cache=_built(Cache, ways or None),
        batches=_built(Batches, data.get("batches"), on_card=report["device"]["type"] != "cpu"),
        own_step=data.get("own_step", report["loss"] == "computed by your step"),
    )


def advice_of(report: Data) -> Advice:
    """Return the advice that `fxmem analyze --advice` saved."""
    data = report.get("advice") or {"notes": ["The file holds no advice. `fxmem analyze --advice` saves it."]}
    items = tuple(_built(Suggestion, each) for each in data.get("items", ()))
    return _built(Advice, data, items=items, loader=_built(LoaderFacts, data.get("loader")))
