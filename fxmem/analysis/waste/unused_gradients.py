"""Parameters that take gradients although no optimizer holds them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fxmem.analysis import Timeline
from fxmem.analysis.waste.suspect import Idle, Suspect, line_of
from fxmem.graph import Category, Phase, Storage

_NAMED = 3


def unused_gradients(timeline: Timeline) -> Iterator[Suspect]:
    """Yield the gradients that update nothing, with all that autograd saves and computes only for them."""
    operations, lives = timeline.operations, timeline.lifetimes
    weights = [life for life in lives if life.storage.category is Category.PARAMETERS]
    written = {storage for op in operations for storage in op.writes}
    updated = {w.storage.name for w in weights if w.storage in written or w.released is not None}
    read = {storage for op in operations for storage in op.reads}
    idle_names = {f"gradient of {w.storage.name}": w.storage.name for w in weights if w.storage in read}
    trained = updated | timeline.recording.optimized
    unused = {
        life.storage
        for life in lives
        if life.storage.category is Category.GRADIENTS and life.storage.name in idle_names
        if idle_names[life.storage.name] not in trained
    }
    if not unused or not updated:
        return
    needed = {life.storage for life in lives if life.storage.category is Category.GRADIENTS} - unused
    last_needed: dict[Storage, int] = {}
    dropped: set[Storage] = set()  # what the operations that would not run make or read
    for index, op in reversed(list(enumerate(operations))):
        results = {*op.allocates, *op.writes}
        if op.phase is Phase.BACKWARD and op.target is not None and needed.isdisjoint(results):
            dropped.update(op.reads, results)
        else:
            needed.update(s for s in (*op.reads, *op.writes) if s not in unused)
            for storage in (*op.reads, *results):
                last_needed.setdefault(storage, index)
    idle = []
    for life in lives:
        storage, last = life.storage, len(operations) - 1 if life.released is None else life.released
        if storage in unused:
            idle.append(Idle(storage, life.born, last))
        elif storage in dropped and life.released is not None and operations[last].phase is Phase.BACKWARD:
            idle.append(Idle(storage, last_needed.get(storage, life.born - 1) + 1, last))
    names = {idle_names[storage.name] for storage in unused}
    first = next(op for op in operations if any(storage.name in names for storage in op.reads))
    message = (
        f"Parameters that take gradients are not in the optimizer ({_named(names, trained)}): ",
        " goes to gradients that update nothing, and to what autograd saves for them. Freeze them with "
        "requires_grad_(False) or, if they are meant to train, give them to the optimizer.",
    )
    site = line_of(first)
    yield Suspect("no_optimizer", site, message, [each for each in idle if each.first <= each.last])


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _named(names: Iterable[str], trained: Iterable[str]) -> str:
    """Name the largest modules that hold none of the trained parameters."""
    mixed = {prefix for name in trained for prefix in _prefixes(name)}
    tops = sorted({next((each for each in _prefixes(name) if each not in mixed), name) for name in names})
    more = f" and {len(tops) - _NAMED} more" if len(tops) > _NAMED else ""
    return ", ".join(f"`{top}`" for top in tops[:_NAMED]) + more
