"""Why a run ran out of GPU memory, from its message or its snapshot."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxmem._utils.display import Notes, Section, Table
from fxmem._utils.units import GIB, MIB, format_bytes
from fxmem.diagnose import wording
from fxmem.diagnose.cases import Cause, causes
from fxmem.diagnose.failure import Failure
from fxmem.diagnose.messages import read_messages, streams
from fxmem.diagnose.plain_pickle import is_pickle
from fxmem.diagnose.snapshots import read_snapshot
from fxmem.errors import InputError

MOST_SNAPSHOT_BYTES, MOST_TEXT_BYTES = GIB, 16 * MIB
_HOLDERS, _WRITERS = 5, 8
_ROWS = {
    "requested": "Asked for",
    "capacity": "The GPU",
    "free": "Free",
    "allowed": "Allowed to PyTorch",
    "process": "This process",
    "allocated": "Live tensors",
    "in_private_pools": "  in CUDA graphs' pools",
    "cached": "Reserved and unused",
}
_PACKED = {b"PK\x03\x04": "a zip archive, such as torch.save writes", b"\x1f\x8b": "compressed with gzip"}


@dataclass(frozen=True)
class Explanation:
    """One case, with the figures of the last failure that shows it."""

    causes: Sequence[Cause]
    failure: Failure
    seen_on: Sequence[str] = ()  # the ranks and GPUs that failed in this way

    @property
    def case(self) -> str:
        return self.causes[0].case

    def remedies(self) -> list[str]:
        failure = self.failure
        found = [text for cause in self.causes for text in wording.CASES[cause.case][1]]
        if failure.is_expandable:
            found = [text for text in found if "expandable_segments" not in text]
        if failure.place and self.case in ("too big", "huge tensor", "unknown"):
            found.insert(0, f"It failed in {failure.place}. {wording.PLACES[failure.place][1]}")
        if failure.is_snapshot and failure.capacity is None and failure.free is not None:
            found.append("A snapshot does not show other processes. Pass --capacity with the GPU's size.")
        elif self.case == "too big" and not failure.is_snapshot:
            found.append(f"To rule out growth: {wording.SNAPSHOT}")
        return list(dict.fromkeys(found))

    def to_dict(self) -> dict[str, Any]:
        return {
            "case": self.case,
            "causes": [{"case": cause.case, "evidence": cause.evidence} for cause in self.causes],
            "seen_on": list(self.seen_on),
            "figures": {f"{name}_bytes": getattr(self.failure, name) for name in _ROWS},
            "source": self.failure.source,
            "holders": [dataclasses.asdict(holder) for holder in self.failure.holders[:_HOLDERS]],
            "remedies": self.remedies(),
        }

    def sections(self) -> list[Section]:
        failure, (main, *further) = self.failure, self.causes
        more = f" and {len(self.seen_on) - _WRITERS} more" if len(self.seen_on) > _WRITERS else ""
        where = f" ({'; '.join(self.seen_on[:_WRITERS])}{more})" if self.seen_on else ""
        why = [main.evidence, *(f"Also {wording.CASES[each.case][0]}. {each.evidence}" for each in further)]
        why += [f"It failed at {failure.source}."] if failure.source else []
        figures = [
            (title, format_bytes(n))
            for name, title in _ROWS.items()
            if (n := getattr(failure, name)) is not None
        ]
        holders = [
            (format_bytes(h.bytes), f"x{h.count:,}", h.source or "no Python stack", "grows" * bool(h.rounds))
            for h in failure.holders[:_HOLDERS]
        ]
        tables = Table("Figures", (), figures, "lr"), Table("Live tensors, by line", (), holders, "rrll")
        return [
            Notes(f"Diagnosis: {wording.CASES[self.case][0]}{where}", why),
            *(table for table in tables if table.rows),
            Notes("What to try", self.remedies()),
        ]


def explain(content: bytes, name: str, capacity: int | None = None) -> list[Explanation]:
    """Return each case that a snapshot or a text shows. `capacity` is the GPU's, if they lack it."""
    for start, kind in _PACKED.items():
        if content.startswith(start):
            raise InputError(f"{name} is {kind}. Pass a log or a file of _dump_snapshot, unpacked.")
    if not content.strip():
        raise InputError(f"{name} is empty.")
    if is_pickle(content):
        return _by_case(_snapshot(content, name), capacity)
    if len(content) > MOST_TEXT_BYTES:
        raise InputError(f"{name} is over {format_bytes(MOST_TEXT_BYTES)} of text. Pass its end, with tail.")
    by_writer = streams(content.decode(errors="ignore"))  # of UTF-16, this leaves the ASCII and NULs
    if failures := read_messages(by_writer):
        return _by_case(failures, capacity)
    for pattern, case, evidence in wording.BARE_ERRORS:
        if any(re.search(pattern, text) for text in by_writer.values()):
            return [Explanation([Cause(case, evidence)], Failure())]
    raise InputError(
        f"{name} has no out-of-memory message. Pass the error's text, a log, or a file of "
        "torch.cuda.memory._dump_snapshot."
    )


def _snapshot(content: bytes, name: str) -> list[Failure]:
    if len(content) > MOST_SNAPSHOT_BYTES:
        raise InputError(
            f"{name} is over {format_bytes(MOST_SNAPSHOT_BYTES)}. Record less, as with "
            "_record_memory_history(stacks='python', max_entries=100_000)."
        )
    try:
        return read_snapshot(content)
    except ValueError as error:
        raise InputError(f"{name} cannot be read as a memory snapshot: {error}.") from None


def _by_case(failures: Sequence[Failure], capacity: int | None) -> list[Explanation]:
    last: dict[str, tuple[list[Cause], Failure]] = {}
    seen_on: dict[str, dict[str, None]] = {}
    for failure in failures:
        if failure.capacity is None and capacity is not None:
            if capacity < (known := (failure.reserved or 0) + (failure.free or 0)):
                raise InputError(
                    f"The GPU cannot be {format_bytes(capacity)}: {format_bytes(known)} of it is on record."
                )
            failure.capacity = capacity
        found = causes(failure)
        last[found[0].case] = found, failure
        gpu = "" if failure.gpu is None else f"GPU {failure.gpu}"
        seen_on.setdefault(found[0].case, {})[", ".join(filter(None, (failure.rank, gpu)))] = None
    if len(last) > 1:  # a message that was cut short adds nothing to a whole one
        last.pop("unknown", None)
    order = sorted(last, key=lambda case: case != "leak")
    return [Explanation(*last[case], list(filter(None, seen_on[case]))) for case in order]
