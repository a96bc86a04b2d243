"""Allocated against reserved memory, and what `empty_cache()` does to each."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from fxmem._utils import display
from fxmem._utils.display import Notes, Section, Table
from fxmem._utils.units import format_bytes
from fxmem.analysis import Timeline
from fxmem.analysis.histories import Emptying, History


@dataclass(frozen=True)
class Counters:
    """What `torch.cuda` would say of one way to run the loop."""

    peak_bytes: int
    reserved_bytes: int
    allocated_between_steps_bytes: int
    reserved_between_steps_bytes: int
    driver_calls: int  # for more memory, in each step
    out_of_memory: bool


@dataclass(frozen=True, repr=False)
class Cache:
    """The loop replayed as it is written, with no `empty_cache()`, and with one after each step only."""

    as_written: Counters
    never_emptied: Counters
    emptied_each_step: Counters

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def sections(self) -> list[Section]:
        ways = {"never": self.never_emptied, "after each step": self.emptied_each_step}
        if self.as_written not in ways.values():
            ways["as written"] = self.as_written
        rows = [
            (
                name + (" (as written)" if way == self.as_written and name != "as written" else ""),
                *map(format_bytes, dataclasses.astuple(way)[:4]),
                str(way.driver_calls),
            )
            for name, way in ways.items()
        ]
        headers = ("empty_cache()", "Peak allocated", "reserved", "Between steps", "reserved", "Driver calls")
        return [
            Table("Allocated and reserved", headers, rows, "lrrrrr"),
            Notes("What empty_cache() changes", self._notes()),
        ]

    def _notes(self) -> list[str]:
        never, each = self.never_emptied, self.emptied_each_step
        given_back = max(0, never.reserved_between_steps_bytes - each.reserved_between_steps_bytes)
        stuck = each.reserved_between_steps_bytes - each.allocated_between_steps_bytes
        change = each.reserved_bytes - never.reserved_bytes
        reserve = (
            f"{'raises' if change > 0 else 'lowers'} the peak reserve by {format_bytes(abs(change))}"
            if change
            else "leaves the peak reserve as it is"
        )
        notes = [
            "It frees no tensor. Allocated memory is what tensors hold; reserved memory, which nvidia-smi "
            "shows with the context, adds the free blocks that PyTorch keeps for the next step.",
            f"After each step it gives {format_bytes(given_back)} back to other programs, and {reserve}. "
            f"Calls to the driver, which are slow, go from {never.driver_calls:,} to "
            f"{each.driver_calls:,} a step. "
            f"{format_bytes(stuck)} stays reserved and unused, in segments that live tensors share.",
        ]
        if each.peak_bytes != never.peak_bytes:
            notes.append("The allocated peaks differ only in the remainders of blocks that are not split.")
        if each.out_of_memory != never.out_of_memory:
            notes.append(
                f"Here the loop runs out of memory only with{'' if each.out_of_memory else 'out'} it."
            )
        elif never.out_of_memory:
            notes.append(
                "The loop runs out of memory with it too: PyTorch empties the cache before it fails."
            )
        return notes

    def __repr__(self) -> str:
        return display.as_text(self.sections())

    def _repr_html_(self) -> str:
        return display.as_html(self.sections())


def simulate_cache(timeline: Timeline) -> Cache:
    def counters(emptying: Emptying) -> Counters:
        run = timeline.replayed(History(emptying=emptying))
        sizes = max(run.bytes_at), run.reserved_bytes, run.bytes_at[-1], run.reserved_after_bytes
        return Counters(*sizes, run.driver_calls, run.out_of_memory)

    as_written = counters(Emptying.AS_WRITTEN)
    empties = any(op.empties_cache for op in (*timeline.recording.warmup, *timeline.operations))
    never = counters(Emptying.NEVER) if empties else as_written
    return Cache(as_written, never, counters(Emptying.AFTER_EACH_STEP))
