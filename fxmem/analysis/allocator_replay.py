"""A recording as requests to an allocator, replayed until the allocator's reserve settles."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxmem._torch.allocator import workspaces
from fxmem.analysis.histories import Emptying, History
from fxmem.analysis.liveness import Handover, Schedule
from fxmem.devices.allocator import LARGEST_SMALL_BLOCK, Block, CachingAllocator
from fxmem.devices.catalogue import Card
from fxmem.graph import NO_SCRATCH, Category, Operation, Phase, Storage

# The replay ends when a step starts exactly as an earlier one did, since nothing new can follow. Blocks
# that are handed from step to step can wander for long, so it also ends after so many steps with no growth.
_QUIET_STEPS = 4
_CHEAP_REQUESTS = 20_000  # some milliseconds: a step this short is given more of them
_MOST_STEPS = 24
_MOST_ROUNDS = 3  # of a sequence that is too long for that


@dataclass(slots=True)
class Requests:
    """What a run of operations asks of an allocator, in order."""

    keys: list[Hashable] = field(default_factory=list)  # whose block it is
    sizes: list[int] = field(default_factory=list)  # above 0 allocates, below 0 frees, 0 empties the cache
    streams: dict[Hashable, int] = field(default_factory=dict)  # of those that are not the default one's
    marks: list[int] = field(default_factory=list)  # by operation: the requests made when it holds most
    workspaces: dict[Hashable, int] = field(default_factory=dict)  # kept for ever once allocated

    def keep(self, key: Hashable, size: int, allocate: bool) -> None:
        if allocate and key not in self.workspaces:
            self.keys.append(key)
            self.sizes.append(size)
        self.workspaces[key] = size


def requests(
    operations: Iterable[Operation],
    card: Card | None,
    *,
    worst: bool,
    placeholders: int | None = None,
) -> Requests:
    """Return the requests of `operations`; with `worst`, every unknown size is taken in full.

    With `placeholders` they are a steady step, whose placeholders and workspaces are already in memory.
    """
    result = Requests()
    keys, sizes, marks = result.keys, result.sizes, result.marks
    called: set[tuple[str, bool]] = set()
    first = placeholders or 0
    for index, op in enumerate(operations):
        if index >= first:
            for storage in op.allocates:
                if storage.counted and storage.nbytes:
                    keys.append(storage)
                    sizes.append(storage.nbytes)
                    if storage.stream:
                        result.streams[storage] = storage.stream
        scratch = op.scratch
        if scratch is NO_SCRATCH:
            marks.append(len(sizes))
        else:
            for library in scratch.workspaces:
                in_autograd_thread = op.phase is Phase.BACKWARD or op.recomputed
                if card is not None and (library, in_autograd_thread) not in called:
                    called.add((library, in_autograd_thread))
                    for owner, size in workspaces(library, card.capability).items():
                        result.keep((owner, in_autograd_thread), size, allocate=placeholders is None)
            blocks = [size for size in (*scratch.blocks, scratch.unknown if worst else 0) if size]
            keys.extend(range(len(blocks)))
            sizes.extend(blocks)
            marks.append(len(sizes))
            keys.extend(range(len(blocks)))
            sizes.extend([-size for size in blocks])
        for storage in op.releases:
            if storage.counted and storage.nbytes:
                keys.append(storage)
                sizes.append(-storage.nbytes)
        if op.empties_cache:
            keys.append(None)
            sizes.append(0)
    return result


def requests_in(
    step: Schedule, card: Card | None, *, worst: bool, warmup: Sequence[Operation] | None = None
) -> Requests:
    """Return the requests of a steady step, or of a `warmup` before it. All its histories share them."""
    worst = worst and any(op.scratch.unknown for op in (step.operations if warmup is None else warmup))
    key = card and card.capability, worst, warmup if warmup is None else tuple(warmup)
    if key not in step.requests:
        operations, placeholders = (step.operations, step.placeholders) if warmup is None else (warmup, None)
        step.requests[key] = requests(operations, card, worst=worst, placeholders=placeholders)
    return step.requests[key]


@dataclass(frozen=True, slots=True)
class Replay:
    """What the allocator's counters showed."""

    bytes_at: list[int]  # allocated during each operation, in the steady step that went highest
    reserved_bytes: int  # the most at any time, from loading on
    out_of_memory: bool
    retries: int  # how often the cache had to be released to stay within the GPU
    steps: int
    reserved_after_bytes: int  # when the step last ended
    driver_calls: int  # how often the reserve grew when the step last ran
    warmup_bytes: int  # the most that was allocated before the first steady step


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    """One steady step in a sequence of them."""

    step: Schedule
    carried: Handover
    names: Mapping[Storage, Hashable]  # of its residents: one takes over the block of the same name


def play(
    allocator: CachingAllocator, held: dict[Hashable, Block], asked: Requests, emptying: Emptying
) -> list[int]:
    """Make the requests, and return the allocated bytes before the first and after each."""
    allocate, free, streams = allocator.allocate, allocator.free, asked.streams
    levels = [allocator.allocated]
    note = levels.append
    for key, size in zip(asked.keys, asked.sizes, strict=True):
        if size > 0:
            held[key] = allocate(size, streams.get(key, 0)) if streams else allocate(size)
        elif size:
            free(held.pop(key))
        elif emptying is Emptying.AS_WRITTEN:
            allocator.empty_cache()
        note(allocator.allocated)
    if emptying is Emptying.AFTER_EACH_STEP:
        allocator.empty_cache()
    return levels


def replay(
    warmup: list[Operation],
    step: Schedule,
    carried: Handover,
    card: Card,
    allocator: CachingAllocator,
    history: History,
) -> Replay:
    """Run `warmup`, then `step` again and again, through an empty `allocator` on `card`."""
    turn = Turn(step, carried, {storage: storage for storage in step.residents()})
    return replay_turns(warmup, [turn], card, allocator, history)[turn]


def replay_turns(
    warmup: list[Operation],
    turns: Sequence[Turn],
    card: Card | None,
    allocator: CachingAllocator,
    history: History,
) -> dict[Turn, Replay]:
    """Run `warmup`, which leads up to the first of `turns`, then all of them round after round."""
    worst, emptying = history.worst, history.emptying
    loaded = next((index for index, op in enumerate(warmup) if op.target is not None), len(warmup))
    loading = requests(warmup[:loaded], card, worst=worst)  # in which histories differ
    first = requests_in(turns[0].step, card, worst=worst, warmup=warmup[loaded:])
    asked = {turn: requests_in(turn.step, card, worst=worst) for turn in dict.fromkeys(turns)}
    kept = {key: size for each in (first, *asked.values()) for key, size in each.workspaces.items()}
    residents: dict[Turn, dict[Hashable, tuple[Hashable, int]]] = {
        turn: {
            **{name: (storage, storage.nbytes) for storage, name in turn.names.items()},
            **{key: (key, size) for key, size in kept.items()},
        }
        for turn in asked
    }

    held: dict[Hashable, Block] = {}
    while_loading = Emptying.NEVER if emptying is Emptying.AFTER_EACH_STEP else emptying
    warmup_bytes = max(play(allocator, held, loading, while_loading) + play(allocator, held, first, emptying))
    highest: dict[Turn, list[int]] = {}
    endings: dict[Turn, tuple[int, int]] = {}
    starts: set[Hashable] = set()
    names: Mapping[Any, Hashable] = turns[0].names
    quiet = steps = 0
    longest = max(len(each.sizes) for each in asked.values())
    patience = max(_QUIET_STEPS, len(turns), _CHEAP_REQUESTS // (longest + 1))
    while quiet < patience and steps < max(_MOST_STEPS, _MOST_ROUNDS * len(turns)):
        position = steps % len(turns)
        turn = turns[position]
        held = _take_over(
            allocator, {names.get(key, key): block for key, block in held.items()}, residents[turn]
        )
        names = turn.names
        if position == 0:
            start = (tuple(allocator.free_blocks()), tuple(held.values()))
            if start in starts:
                break
            starts.add(start)
        reserve, calls = allocator.peak_reserved, allocator.driver_calls
        if history.new_batches:
            _next_batch(allocator, held, turn)
        levels = play(allocator, held, asked[turn], emptying)
        if turn not in highest or max(levels) > max(highest[turn]):
            highest[turn] = levels
        endings[turn] = allocator.reserved, allocator.driver_calls - calls
        for left, resident in turn.carried.pairs:
            held[resident] = held.pop(left)
        quiet = quiet + 1 if allocator.peak_reserved == reserve else 0
        steps += 1
    counters = allocator.peak_reserved, allocator.out_of_memory, allocator.retries, steps
    return {
        turn: Replay([*map(levels.__getitem__, asked[turn].marks)], *counters, *endings[turn], warmup_bytes)
        for turn, levels in highest.items()
    }


def _next_batch(allocator: CachingAllocator, held: dict[Hashable, Block], turn: Turn) -> None:
    """Allocate the batch anew before the last one is freed, unless two would outgrow the step itself.

    Small tensors stay: moving them costs replays, and shifts no more than a small segment.
    """
    batch = [s for s in turn.names if s.category is Category.INPUTS and s.nbytes > LARGEST_SMALL_BLOCK]
    if allocator.allocated + sum(s.nbytes for s in batch) <= allocator.peak_reserved:
        for storage, block in [(s, allocator.allocate(s.nbytes, s.stream)) for s in batch]:
            allocator.free(held[storage])
            held[storage] = block


def _take_over(
    allocator: CachingAllocator, found: dict[Hashable, Block], residents: dict[Hashable, tuple[Hashable, int]]
) -> dict[Hashable, Block]:
    """Return a block for each resident, by its key, and free the other blocks of the step before.

    Every turn so starts with exactly its graph's residents, and a loop that grows is shown at the step that
    was recorded.
    """
    for name, block in found.items():
        if name not in residents:
            allocator.free(block)
    return {
        key: found[name] if name in found else allocator.allocate(size, getattr(key, "stream", 0))
        for name, (key, size) in residents.items()
    }
