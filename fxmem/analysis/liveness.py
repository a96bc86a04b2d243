"""When each storage of a step graph occupies memory."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxmem.graph import Operation, Storage, operations_of


@dataclass(frozen=True, slots=True)
class Lifetime:
    """When one storage occupies memory, in node indices of the step graph, both ends included."""

    storage: Storage
    born: int  # 0 for what is alive when the step starts
    last_used: int
    released: int | None  # None: it outlives the step

    def covers(self, index: int) -> bool:
        return self.born <= index and (self.released is None or index <= self.released)


@dataclass(frozen=True, slots=True)
class Schedule:
    """A step graph's operations by node index, the first `placeholders` of which are its placeholders."""

    operations: list[Operation]
    placeholders: int
    requests: dict[Hashable, Any] = field(default_factory=dict, compare=False)  # that replays have worked out

    @classmethod
    def of(cls, graph: fx.Graph) -> Schedule:
        return cls(*operations_of(graph))

    def residents(self) -> list[Storage]:
        """Return what is on the device when the step starts."""
        return [s for op in self.operations[: self.placeholders] for s in op.allocates if on_device(s)]

    def lifetimes(self) -> list[Lifetime]:
        born: dict[Storage, int] = {}
        used: dict[Storage, int] = {}
        released: dict[Storage, int] = {}
        for index, op in enumerate(self.operations):
            for storage in op.allocates:
                born[storage] = index if index >= self.placeholders else 0
            for storage in op.reads:
                used[storage] = index
            for storage in op.writes:
                used[storage] = index
            for storage in op.releases:
                released[storage] = index
        return [Lifetime(s, at, used.get(s, at), released.get(s)) for s, at in born.items() if on_device(s)]


@dataclass(frozen=True, slots=True)
class Handover:
    """How what one step leaves behind becomes what the next step finds and releases."""

    pairs: list[tuple[Storage, Storage]]  # left behind, and the resident whose place it takes
    unclaimed: list[Storage]  # left behind in no resident's place
    unreplaced: list[Storage]  # released residents whose place nothing takes

    @property
    def growth(self) -> int:
        """The bytes that the step adds to what is resident."""
        return sum(s.nbytes for s in self.unclaimed) - sum(s.nbytes for s in self.unreplaced)


def on_device(storage: Storage) -> bool:
    return storage.counted and storage.nbytes > 0


def lifetimes(graph: fx.Graph) -> list[Lifetime]:
    """Return the lifetime of every storage on the device, in the order of allocation."""
    return Schedule.of(graph).lifetimes()


_LIKENESSES: tuple[Callable[[Storage], Hashable], ...] = (lambda s: (s.nbytes, s.site), lambda s: s.nbytes)


def handover(step: Schedule) -> Handover:
    """Match what the step leaves behind with the residents that it releases: by size, site and order."""
    released = {storage for op in step.operations for storage in op.releases}
    made = step.operations[step.placeholders :]
    left = [s for op in made for s in op.allocates if s not in released and on_device(s)]
    vacated = [storage for storage in step.residents() if storage in released]
    successors: dict[Storage, Storage] = {}
    for likeness in _LIKENESSES:
        waiting: dict[Hashable, deque[Storage]] = defaultdict(deque)
        for storage in vacated:
            waiting[likeness(storage)].append(storage)
        for storage in left:
            if queue := waiting[likeness(storage)]:
                successors[storage] = queue.popleft()
        taken = set(successors.values())
        left = [storage for storage in left if storage not in successors]
        vacated = [storage for storage in vacated if storage not in taken]
    return Handover(list(successors.items()), left, vacated)
