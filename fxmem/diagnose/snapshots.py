"""A file of `torch.cuda.memory._dump_snapshot`, read as the state of each GPU at its last failure."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fxmem.diagnose.failure import Failure, Holder
from fxmem.diagnose.plain_pickle import load_plain
from fxmem.diagnose.wording import PLACES

_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_LIBRARY = re.compile(r"(?:site|dist)-packages|/lib/python|/torch/|^<frozen")
_CALLED_BY_THE_LOOP = re.compile(r"/torch/(?:nn|optim|autograd|_dynamo)/")
_SETTING_UP = re.compile(r"__init__|_apply|_init_group|from_pretrained|_?load(?:_state_dict\w*)?")
_FEWEST_ROUNDS = 4


@dataclass(frozen=True, eq=False)
class _Stack:
    """One for each distinct Python stack."""

    source: str = ""  # the innermost line of the user's
    loop: int = -1  # which line of the loop it came from: a model's call or an optimizer's step is one
    place: str = ""
    sets_up: bool = False  # it builds or loads something, which is no leak however long it goes on


_NO_STACK = _Stack()


class _Reader:
    """Checked access. It goes no deeper than the format, so a cycle is only a value of the wrong kind."""

    def __init__(self, size: int) -> None:
        self._left = size  # an item takes a byte of the file at least, unless lists are shared
        self._by_list: dict[int, _Stack] = {}
        self._by_lines: dict[tuple[tuple[str, int, str], ...], _Stack] = {(): _NO_STACK}
        self._frames: dict[int, tuple[str, int, str] | None] = {}
        self._loops: dict[object, int] = {}

    def entries(self, value: Any, what: str) -> list[dict[str, Any]]:
        if type(value) is not list or any(type(item) is not dict for item in value):
            raise ValueError(f"its {what} are not a list of dicts")
        self._left -= len(value)
        if self._left < 0:
            raise ValueError(f"its {what} refer to the same lists over and over")
        return value

    def stack(self, entry: dict[str, Any]) -> _Stack:
        if history := entry.get("history"):  # a block of torch 2.0
            entry = self.entries(history, "histories")[0]
        if not (frames := entry.get("frames")):
            return _NO_STACK
        if id(frames) not in self._by_list:
            lines = tuple(filter(None, map(self._frame, self.entries(frames, "frames"))))
            if lines not in self._by_lines:
                self._by_lines[lines] = self._new_stack(lines)
            self._by_list[id(frames)] = self._by_lines[lines]
        return self._by_list[id(frames)]

    def _frame(self, frame: dict[str, Any]) -> tuple[str, int, str] | None:
        """Return a frame of Python, and None for one of C++."""
        if id(frame) not in self._frames:
            file, name = frame.get("filename", ""), frame.get("name", "")
            if type(file) is not str or type(name) is not str:
                raise ValueError("a frame's filename or name is not text")
            file = file[-300:].replace("\\", "/")
            is_python = file.endswith((".py", ".ipynb")) or (file.startswith("<") and file != "<invalid>")
            self._frames[id(frame)] = (file, _number(frame, "line", 0), name[:100]) if is_python else None
        return self._frames[id(frame)]

    def _new_stack(self, lines: tuple[tuple[str, int, str], ...]) -> _Stack:
        """`lines` start with the innermost."""
        own = [each for each in lines if not _LIBRARY.search(each[0])]
        outside_torch = [each for each in lines if "/torch/" not in each[0]]
        in_forward = [each for each in outside_torch if each[2] == "forward"]
        file, line, name = next(each for each in lines if each in (*own[:1], *in_forward[:1], lines[-1]))
        called = [at for at, (f, _, n) in enumerate(lines) if n == "forward" or _CALLED_BY_THE_LOOP.search(f)]
        loop = (bool(called), lines[called[-1] + 1 :] if called else lines)
        text = " ".join(f"{each[0]} {each[2]}" for each in lines).lower()
        return _Stack(
            f"{file.rpartition('/')[2]}:{line} in {name}",
            self._loops.setdefault(loop, len(self._loops)),
            next((place for place, (frames, _) in PLACES.items() if re.search(frames, text)), ""),
            any(_SETTING_UP.fullmatch(each[2]) for each in lines),
        )


def _number(entry: dict[str, Any], key: str, default: int | None = None) -> int:
    value = entry.get(key, default)
    if type(value) is not int or value < -(key == "line"):
        raise ValueError(f"an entry's {key!r} is missing, or is not a whole number")
    return value


def read_snapshot(content: bytes) -> list[Failure]:
    """Return the GPUs that ran out of memory or, if none did, all that are in use. Raises ValueError."""
    data, reader = load_plain(content), _Reader(len(content))
    data = {"segments": data} if type(data) is list else data  # what `memory_snapshot()` returns
    if type(data) is not dict or "segments" not in data:
        raise ValueError("it has no 'segments'")
    traces = data.get("device_traces") or []
    if type(traces) is not list:
        raise ValueError("its device_traces are not a list")
    events = {gpu: reader.entries(trace, "trace entries") for gpu, trace in enumerate(traces) if trace}
    segments = defaultdict(list)
    for segment in reader.entries(data["segments"], "segments"):
        segments[_number(segment, "device", 0)].append(segment)
    states = [_state(reader, gpu, segments[gpu], events.get(gpu, [])) for gpu in sorted({*segments, *events})]
    if not states:
        raise ValueError("it holds no memory and no history")
    return [state for state in states if state.requested is not None] or states


def _state(
    reader: _Reader, gpu: int, segments: list[dict[str, Any]], events: list[dict[str, Any]]
) -> Failure:
    """The segments are of the time of the dump, so what happened after the failure is undone."""
    live: dict[int, tuple[int, _Stack]] = {}
    for segment in segments:
        address = _number(segment, "address", 0)
        for block in reader.entries(segment.get("blocks"), "blocks"):
            size = _number(block, "size")
            if block.get("state") != "inactive":
                live[_number(block, "address", address)] = size, reader.stack(block)
            address += size
    if any(type(event.get("action")) is not str for event in events):
        raise ValueError("a trace entry has no action")
    end = max((at for at, event in enumerate(events) if event["action"] == "oom"), default=len(events))
    made, changes = {}, []  # for each event, the block that it takes or gives back
    for event in events:
        change = None
        if event["action"] == "alloc":
            change = made[_number(event, "addr")] = _number(event, "size"), reader.stack(event)
        elif event["action"] in ("free_completed", "free"):
            size, stack = made.pop(_number(event, "addr"), (_number(event, "size"), _NO_STACK))
            change = -size, stack
        changes.append(change)

    held: Counter[_Stack] = Counter()
    counts: Counter[_Stack] = Counter()
    for size, stack in (*(made.get(at, block) for at, block in live.items()), *_undone(changes[end:])):
        held[stack] += size
        counts[stack] += 1 if size > 0 else -1
    reserved = sum(_number(segment, "total_size") for segment in segments)
    reserved -= sum(
        _RESERVING[e["action"]] * _number(e, "size") for e in events[end:] if e["action"] in _RESERVING
    )
    allocated = max(0, sum(size for size, _ in (*live.values(), *_undone(changes[end:]))))
    failure = Failure(gpu=gpu, allocated=allocated, cached=max(0, reserved - allocated), is_snapshot=True)
    failure.is_expandable = any(segment.get("is_expandable") is True for segment in segments)
    failure.holders = _holders(held, counts, _growing([change for change in changes[:end] if change]))
    if end < len(events):
        stack = reader.stack(events[end])
        failure.requested, failure.source, failure.place = (
            _number(events[end], "size"),
            stack.source,
            stack.place,
        )
        failure.free = _number(events[end], "device_free") if "device_free" in events[end] else None
    return failure


def _undone(changes: list[tuple[int, _Stack] | None]) -> list[tuple[int, _Stack]]:
    return [(-size, stack) for size, stack in filter(None, changes)]


def _growing(changes: list[tuple[int, _Stack]]) -> dict[_Stack, int]:
    """Return the stacks that hold more each time that the loop comes back to them, and how often it did.

    The layers of one forward pile up tensors from one stack too, but within one visit to a line of the loop.
    """
    level: Counter[_Stack] = Counter()
    levels: dict[_Stack, dict[int, int]] = defaultdict(dict)  # before its first allocation in each visit
    visit, loop = 0, None
    for size, stack in changes:
        if size > 0:
            visit, loop = visit + (stack.loop != loop), stack.loop
            levels[stack].setdefault(visit, level[stack])
        level[stack] += size
    growing = {}
    for stack, by_visit in levels.items():
        steps = [after - before for before, after in pairwise(by_visit.values())]
        rises, falls = sum(step > 0 for step in steps), sum(step < 0 for step in steps)
        goes_on = sum(steps[-max(1, len(steps) // 4) :]) > 0
        if rises + 1 >= _FEWEST_ROUNDS and falls <= rises // 8 and goes_on and not stack.sets_up:
            growing[stack] = len(by_visit)
    growing.pop(_NO_STACK, None)
    return growing


def _holders(held: Counter[_Stack], counts: Counter[_Stack], growing: dict[_Stack, int]) -> list[Holder]:
    """Return the lines by what they hold. What grows is kept apart from what does not."""
    stacks = defaultdict(list)
    for stack in +held:
        stacks[stack.source, stack in growing].append(stack)
    holders = [
        Holder(
            source,
            sum(held[s] for s in own),
            sum(counts[s] for s in own),
            max(growing.get(s, 0) for s in own),
        )
        for (source, _), own in stacks.items()
    ]
    return sorted(holders, key=lambda holder: -holder.bytes)
