"""Which storages are alive, and the operation after which each was released."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from fxmem.capture.recorder.graph_builder import Entry
from fxmem.capture.tensors.standin import Allocation, Handle
from fxmem.graph import Category, Operation, Phase, Site, Storage, is_within


class _Watch(weakref.ref):
    __slots__ = ("storage",)
    storage: Storage


class Reuse(NamedTuple):
    """A call that is in place in a real run, provided that its operand dies at once."""

    operand: Storage
    result: Handle
    target: Any
    node: Entry | None


class StorageTracker:
    """The recorded operations, in order."""

    def __init__(self) -> None:
        self.loading = Operation(None, Phase.FORWARD, Site())  # allocates what exists before any step
        self.operations = [self.loading]
        self.last = self.loading
        self.alive: dict[Storage, _Watch] = {}
        self.reuse: Reuse | None = None
        self.readings = 0  # how often the step has asked what is alive
        # The callback is a builtin. A Python one would swallow a Ctrl-C that arrived while it ran.
        self._dead: list[_Watch] = []

    def track(self, allocation: Allocation) -> None:
        watch = _Watch(allocation, self._dead.append)
        watch.storage = allocation.storage
        self.alive[allocation.storage] = watch

    def release(self, storage: Storage) -> None:
        """Free a storage that tensors still refer to, as resizing it to nothing does."""
        self.settle()
        if self.alive.pop(storage, None) is not None:
            self.last.releases += (storage,)

    def forget(self, first: int) -> None:
        """Drop the operations from `first` on. What they made and left alive counts as loaded."""
        self.settle()
        dropped, self.operations[first:] = self.operations[first:], []
        made, self.last = dict.fromkeys(s for op in dropped for s in op.allocates), self.operations[-1]
        self.loading.allocates += tuple(storage for storage in made if storage in self.alive)
        self.last.releases += tuple(s for op in dropped for s in op.releases if s not in made)

    def _load_as_moved(self) -> None:
        """Load the model before all else, and as `Module.to` does: each module after its children."""
        loaded, kinds = self.loading.allocates, (Category.PARAMETERS, Category.BUFFERS)
        owners = {s: s.site.module for s in loaded if s.category in kinds and s.site.module is not None}
        finished: list[str] = []
        entered: list[str] = []
        for path in dict.fromkeys(owners.values()):  # parents first
            while entered and not is_within(path, entered[-1]):
                finished.append(entered.pop())
            entered.append(path)
        ranks: dict[str | None, int] = {path: rank for rank, path in enumerate(finished + entered[::-1])}
        self.loading.allocates = tuple(sorted(loaded, key=lambda s: ranks.get(owners.get(s), len(ranks))))

    def append(self, operation: Operation) -> None:
        if self.last is self.loading:
            self._load_as_moved()
        self.operations.append(operation)
        self.last = operation

    def settle(self) -> None:
        """Charge the storages that have died to the last operation."""
        reuse, self.reuse = self.reuse, None
        if not self._dead:
            return
        dead = [watch.storage for watch in self._dead]
        del self._dead[: len(dead)]
        for storage in dead:
            del self.alive[storage]
        if reuse is not None and reuse.operand in dead:
            dead.remove(reuse.operand)
            self._merge(reuse)
        self.last.releases += tuple(dead)

    def _merge(self, reuse: Reuse) -> None:
        """Make the last operation write into its operand, which the result stands for from now on."""
        allocation, operation = reuse.result.allocation, self.last
        watch = self.alive[reuse.operand] = self.alive.pop(allocation.storage)
        allocation.storage = watch.storage = reuse.operand
        operation.target, operation.allocates, operation.writes = reuse.target, (), (reuse.operand,)
        if reuse.node is not None:
            reuse.node.storage = reuse.operand
