"""The predicted step as a snapshot for PyTorch's memory visualiser.

`torch.cuda.memory._snapshot` documents the format.
"""

from __future__ import annotations

import pickle
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from fxmem._torch.allocator import TIES_GO_TO_OLDEST_SEGMENT
from fxmem._utils.privacy import without_folders
from fxmem.analysis import Timeline
from fxmem.analysis.allocator_replay import Requests, requests
from fxmem.analysis.liveness import Schedule
from fxmem.devices import allocator as blocks
from fxmem.graph import Category, Operation, Storage
from fxmem.report.json_data import operation_name

_PROTOCOL = 4  # the newest that the visualiser reads

Json = dict[str, Any]


class _Held(NamedTuple):
    address: int
    size: int
    block: blocks.Block  # 0 on the CPU
    requested: int
    about: Json  # its category and frames


def _exact(address: int) -> int:
    """Close the simulated address space's gaps, so that JavaScript's 53-bit integers hold any address."""
    return (address >> 56 << 46) | (address & (1 << 46) - 1)


def _about(key: Hashable, op: Operation | None) -> Json:
    """Return what the visualiser says of a block: its colour, and lines in the form of a stack."""
    if isinstance(key, Storage):
        dtype = str(key.value.dtype).removeprefix("torch.")
        category, site, what = key.category, key.site, f"{key.name} {dtype}{list(key.value.shape)}"
    elif isinstance(key, int) and op is not None:
        category, site, what = Category.TEMPORARIES, op.site, f"scratch space of {operation_name(op)}"
    else:
        return {
            "category": Category.OVERHEAD.value,
            "frames": [_frame("overhead", 0, "a library's workspace")],
        }
    frames = [_frame(without_folders(site.file) or category.value, site.line, what)]
    if site.module:
        frames.append(_frame("module", 0, site.module))
    if op is not None:
        frames.append(_frame("phase", 0, "recomputation" if op.recomputed else op.phase.value))
    return {"category": category.value, "frames": frames}


def _frame(filename: str, line: int, name: str) -> Json:
    return {"filename": filename, "line": line, "name": name}


class _Device:
    """An allocator, and the events that PyTorch's would record of it."""

    def __init__(self, timeline: Timeline) -> None:
        self.allocator: blocks.CachingAllocator | None = None
        if card := timeline.card:
            room = card.memory_bytes - card.context_bytes
            place = blocks.rising() if TIES_GO_TO_OLDEST_SEGMENT else blocks.falling()
            expands = timeline.expandable_segments
            self.allocator = (
                blocks.ExpandableAllocator(room) if expands else blocks.CachingAllocator(room, place)
            )
        self.held: dict[Hashable, _Held] = {}
        self.segments: dict[int, int] = {}  # address to size, as the events have told them
        self.events: list[Json] | None = None  # None: nothing is recorded yet
        self._end = 1 << 32

    def play(self, asked: Requests, operations: Sequence[Operation]) -> None:
        for at, (key, size) in enumerate(zip(asked.keys, asked.sizes, strict=True)):
            if size > 0:
                self.allocate(key, size, operations[bisect_right(asked.marks, at)])
            elif size:
                self.free(key)
            elif self.allocator:
                self.allocator.empty_cache()
                self._tell_segments()

    def allocate(self, key: Hashable, size: int, op: Operation | None) -> None:
        about = {} if self.events is None else _about(key, op)
        if self.allocator is None:  # the CPU has no cache, so each block is a segment of its own
            self.held[key] = _Held(self._end, size, 0, size, about)
            self._tell_segment("segment_alloc", self._end, size)
            self._end += size
        else:
            before = self.allocator.reserved, self.allocator.retries
            block = self.allocator.allocate(size)
            self.held[key] = _Held(blocks.address_of(block), blocks.size_of(block), block, size, about)
            if (self.allocator.reserved, self.allocator.retries) != before:
                self._tell_segments()
        self._tell("alloc", self.held[key].address, size, about)

    def free(self, key: Hashable) -> None:
        address, _, block, size, about = self.held.pop(key)
        # Once any event has a category, the visualiser needs this one to occur too.
        about = {**about, "category": "unknown"}
        for action in ("free_requested", "free_completed"):
            self._tell(action, address, size, about)
        if self.allocator is None:
            self._tell_segment("segment_free", address, size)
        else:
            self.allocator.free(block)

    def start_recording(self) -> None:
        """Tell what is already there as if it were allocated now, so that it has names and colours."""
        self.events = []
        self._tell_segments()
        order = [Category.PARAMETERS, Category.BUFFERS, Category.OPTIMIZER, Category.OVERHEAD]
        ranks = {category.value: rank for rank, category in enumerate(order)}
        self.held = {key: held._replace(about=_about(key, None)) for key, held in self.held.items()}
        for held in sorted(
            self.held.values(), key=lambda held: ranks.get(held.about["category"], len(ranks))
        ):
            self._tell("alloc", held.address, held.requested, held.about)

    def finish(self) -> Json:
        self._tell("snapshot", 0, 0, {"category": "unknown", "frames": []})
        starts = sorted(self.segments)
        contents: dict[int, list[Json]] = {start: [] for start in starts}
        for address, size, held in self._blocks():
            contents[starts[bisect_right(starts, address) - 1]].append(
                {
                    "address": _exact(address),
                    "size": size,
                    "requested_size": held.requested if held else 0,
                    "state": "active_allocated" if held else "inactive",
                    **(held.about if held else {"frames": []}),
                }
            )
        segments = [self._segment(start, inside) for start, inside in contents.items()]
        return {"segments": segments, "device_traces": [self.events], "allocator_settings": {}}

    def _segment(self, start: int, inside: list[Json]) -> Json:
        active = [block for block in inside if block["state"] != "inactive"]
        used = sum(block["size"] for block in active)
        is_small = all(block["size"] <= blocks.LARGEST_SMALL_BLOCK for block in active) and (
            bool(active) or self.segments[start] <= blocks.SMALL_SEGMENT
        )
        return {
            "device": 0,
            "address": _exact(start),
            "total_size": self.segments[start],
            "allocated_size": used,
            "active_size": used,
            "requested_size": sum(block["requested_size"] for block in active),
            "stream": 0,
            "segment_type": "small" if is_small else "large",
            "segment_pool_id": (0, 0),
            "is_expandable": isinstance(self.allocator, blocks.ExpandableAllocator),
            "frames": [],
            "blocks": inside,
        }

    def _blocks(self) -> list[tuple[int, int, _Held | None]]:
        """Return every block, used or cached, in the order of their addresses."""
        cached = self.allocator.free_blocks() if self.allocator else []
        found: list[tuple[int, int, _Held | None]] = [(h.address, h.size, h) for h in self.held.values()]
        found += [(blocks.address_of(block), blocks.size_of(block), None) for block in cached]
        return sorted(found, key=lambda block: block[0])

    def _reserved(self) -> dict[int, int]:
        if self.allocator is None:
            return {address: size for address, size, _ in self._blocks()}
        if not isinstance(self.allocator, blocks.ExpandableAllocator):
            return self.allocator.segments
        starts: dict[int, int] = {}  # of each run of mapped pages, by its end
        for address, size, _ in self._blocks():
            starts[address + size] = starts.pop(address, address)
        return {start: end - start for end, start in starts.items()}

    def _tell_segments(self) -> None:
        if self.events is not None:
            told, now = self.segments.items(), self._reserved().items()
            for action, segments in (("segment_free", told - now), ("segment_alloc", now - told)):
                for address, size in sorted(segments):
                    self._tell_segment(action, address, size)

    def _tell_segment(self, action: str, address: int, size: int) -> None:
        if self.events is not None:
            self._tell(action, address, size, {"frames": []})
            if action == "segment_alloc":
                self.segments[address] = size
            else:
                del self.segments[address]

    def _tell(self, action: str, address: int, size: int, about: Json) -> None:
        if self.events is not None:
            event = {"action": action, "addr": _exact(address), "size": size, "stream": 0}
            self.events.append({**event, "time_us": len(self.events), **about})


def snapshot(timeline: Timeline) -> bytes:
    """Return the steady step's allocations, pickled. Loading and the first step are played, not shown."""
    step, card, warmup = Schedule.of(timeline.recording.graph), timeline.card, timeline.recording.warmup
    device = _Device(timeline)
    steady = requests(step.operations, card, worst=False, placeholders=step.placeholders)
    residents: dict[Hashable, int] = {storage: storage.nbytes for storage in step.residents()}
    if card is not None:
        loading = requests(warmup, card, worst=False)
        device.play(loading, warmup)
        residents |= loading.workspaces | steady.workspaces
    for key in [key for key in device.held if key not in residents]:
        device.free(key)
    for key, size in residents.items():
        if key not in device.held:
            device.allocate(key, size, None)
    device.start_recording()
    device.play(steady, step.operations)
    return pickle.dumps(device.finish(), protocol=_PROTOCOL)
