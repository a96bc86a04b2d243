"""The autograd graphs that a user's step builds and does not need, read from its step graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby

from fxmem.graph import Category, Operation, Phase, Site, Storage


def _results(op: Operation) -> tuple[Storage, ...]:
    return op.allocates + op.writes


def unused_operations(operations: Sequence[Operation]) -> list[Operation]:
    """Return the operations that autograd tracks and no backward reaches, in order."""
    needed: set[Storage] = set()
    unused = []
    for op in reversed(operations):
        if op.tracks and op.phase is not Phase.BACKWARD:
            if op.differentiated or not needed.isdisjoint(_results(op)):
                needed.update(op.tracks)
            else:
                unused.append(op)
    return unused[::-1]


def unused_graphs(operations: Sequence[Operation]) -> dict[Storage, Site]:
    """Return what forwards that no backward follows keep inside, each with the line that began it.

    What a line hands on is left out: a variable would hold that under `no_grad` too.
    """
    makers = [op for op in operations if op.allocates]
    made_at = {storage: op.caller for op in makers for storage in op.allocates}
    handed_on = {s for op in operations for s in op.reads if made_at.get(s) != op.caller}
    handed_on |= {list(line)[-1].allocates[0] for _, line in groupby(makers, lambda op: op.caller)}
    began: dict[Storage, Site] = {}
    for op in unused_operations(operations):
        origin = next((began[storage] for storage in op.tracks if storage in began), None)
        if origin is None and any(storage.category is Category.PARAMETERS for storage in op.tracks):
            origin = op.caller
        if origin is not None:
            for storage in (*op.allocates, *(s for s in op.reads if made_at.get(s) == op.caller)):
                began.setdefault(storage, origin)
    return {storage: origin for storage, origin in began.items() if storage not in handed_on}


def lineage(operations: Sequence[Operation], result: Storage) -> set[Storage]:
    """Return `result` and all that the tracked operations which led to it made or read."""
    followed, touched = {result}, {result}
    for op in reversed(operations):
        if op.tracks and not followed.isdisjoint(_results(op)):
            followed.update(op.tracks)
            touched.update(op.reads, op.allocates)
    return touched


def running_sums(warmup: Iterable[Operation], operations: Iterable[Operation]) -> dict[Storage, Operation]:
    """Return the numbers left alive whose graph goes on from the last step's, and what last made each."""
    earlier = {storage for op in warmup if op.tracks for storage in _results(op)}
    chained: dict[Storage, Operation] = {}
    for op in operations:
        if any(storage in earlier or storage in chained for storage in op.tracks):
            chained.update(dict.fromkeys(filter(is_number, _results(op)), op))
    return {storage: op for storage, op in chained.items() if storage.has_graph}


def is_number(storage: Storage) -> bool:
    return storage.value.numel() == 1
