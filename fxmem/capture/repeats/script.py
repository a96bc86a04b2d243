"""One pass through a block, forward or backward, in a form that can be written out for another block."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.recorder.graph_builder import Entry
from fxmem.capture.repeats.likeness import Incomparable
from fxmem.graph import Operation, Site, Storage, is_within

_T = TypeVar("_T")
_site = functools.lru_cache(maxsize=2**14)(Site)  # each pass through a block names the same


class Table(Generic[_T]):
    """The storages, or the entries, that a block's call deals with. A script names them by position."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.positions: dict[_T, int] = {}

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.positions.setdefault(item, len(self.items))
            self.items.append(item)

    def find(self, items: Iterable[_T]) -> tuple[int, ...]:
        try:
            return tuple([self.positions[item] for item in items])
        except KeyError:
            raise Incomparable from None  # it came neither from the block nor from its arguments

    def among(self, items: Iterable[_T]) -> tuple[int, ...]:
        return tuple([self.positions[item] for item in items if item in self.positions])


class Mark:
    """Where the record stood when a pass began."""

    def __init__(self, recorder: Recorder) -> None:
        tracker = recorder.tracker
        tracker.settle()
        self.operations, self.entries = len(tracker.operations), len(_entries(recorder))
        self.placeholders = len(_placeholders(recorder))
        self.before, self.draws = tracker.last, recorder.draws
        self.releases, self.empties_cache = len(tracker.last.releases), tracker.last.empties_cache


def _entries(recorder: Recorder) -> list[Entry]:
    return recorder.builder.entries if recorder.builder else []


def _placeholders(recorder: Recorder) -> list[Entry]:
    return recorder.builder.placeholders if recorder.builder else []


class Script:
    """What was recorded since `mark`. It adds what was made to the tables.

    The releases of the storages at the positions in `shared` are left out: a call that is run holds those
    for longest.
    """

    def __init__(
        self,
        recorder: Recorder,
        mark: Mark,
        path: str,
        tables: tuple[Table[Storage], Table[Entry]],
        shared: set[int],
    ) -> None:
        recorder.tracker.settle()
        storages, entries = tables
        self.operations = operations = recorder.tracker.operations[mark.operations :]
        self.draws = recorder.draws - mark.draws
        self._sites: dict[tuple[Any, ...], int] = {}

        def site(found: Site) -> int:
            module = found.module
            inner = module[len(path) :] if module and is_within(module, path) else None
            return self._sites.setdefault(
                (inner, None if inner is not None else found, *_line(found)), len(self._sites)
            )

        def released(items: Iterable[Storage]) -> tuple[int, ...]:
            return tuple([position for position in storages.among(items) if position not in shared])

        made = [storage for op in operations for storage in op.allocates]
        self.made = range(len(storages.items), len(storages.items) + len(made))
        storages.extend(made)
        self._storages = [(s.nbytes, s.category, site(s.site), s.name, s.counted, s.stream) for s in made]
        self._values = [storage.value for storage in made]
        before, find = mark.before, storages.find
        self._lead = released(before.releases[mark.releases :]), before.empties_cache != mark.empties_cache
        self._rows: list[tuple[Any, ...]] = [
            (
                *(op.target, op.phase, site(op.site), find(op.reads), find(op.writes), find(op.allocates)),
                *(
                    op.scratch,
                    released(op.releases),
                    op.empties_cache,
                    op.recomputed,
                    find(op.tracks),
                    op.collective,
                ),
            )
            for op in operations
        ]
        self.written = {position for row in self._rows for position in row[4]}
        self.released = dict.fromkeys(self._lead[0], -1)  # by which operation
        self.released |= {position: index for index, row in enumerate(self._rows) for position in row[7]}
        self._entries = _entries(recorder)[mark.entries :]
        views = _placeholders(recorder)[mark.placeholders :]  # of storages that were there before the pass
        self._views = [(find([view.storage])[0], view.result) for view in views if view.storage]
        entries.extend((*views, *self._entries))
        index_of = {op: index for index, op in enumerate(operations)}
        self._links = [
            (index_of.get(e.operation), entries.find(e.sources), find([e.storage])[0] if e.storage else None)
            for e in self._entries
        ]
        if not operations or any(view.operation.allocates for view in views):
            raise Incomparable

    def is_like(self, other: Script) -> bool:
        names = "_rows", "_storages", "_sites", "_lead", "_links", "draws"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def write(
        self, recorder: Recorder, path: str, storages: list[Any], entries: list[Any]
    ) -> Sequence[Operation]:
        """Record the pass for the block at `path`, and add what it makes to that block's two lists."""
        tracker, builder, get = recorder.tracker, recorder.builder, storages.__getitem__
        sites = [other or _site(path + inner, file, line) for inner, other, file, line in self._sites]
        storages += [
            Storage(nbytes, category, value, sites[site], name, counted, False, stream)
            for (nbytes, category, site, name, counted, stream), value in zip(
                self._storages, self._values, strict=True
            )
        ]
        before = tracker.last
        before.releases += tuple(map(get, self._lead[0]))
        before.empties_cache |= self._lead[1]
        operations = [
            Operation(
                target, phase, sites[site], (*map(get, reads),), writes and (*map(get, writes),),
                made and (*map(get, made),), scratch, freed and (*map(get, freed),), empties, again, sent,
                before.caller, tracks and (*map(get, tracks),),
            )
            for (
                target, phase, site, reads, writes, made, scratch, freed, empties, again, tracks, sent
            ) in self._rows
        ]  # fmt: skip
        tracker.operations += operations
        tracker.last = operations[-1]
        recorder.draws += self.draws
        if generated := recorder.generated:
            generated.update(
                new for new, op in zip(operations, self.operations, strict=True) if op in generated
            )
        if builder is not None:
            entries += [builder.placeholder(storages[at], layout, ()) for at, layout in self._views]
            start, source = len(entries), entries.__getitem__
            for like, (index, sources, storage) in zip(self._entries, self._links, strict=True):
                if index is None:  # it picks one of several results
                    of = entries[sources[0]].operation
                    operation = Operation(None, of.phase, of.site, recomputed=of.recomputed)
                else:
                    operation = operations[index]
                made = None if storage is None else storages[storage]
                entries.append(
                    Entry(operation, like.form, (*map(source, sources),), like.step, made, like.result)
                )
            builder.entries += itertools.islice(entries, start, None)
        return operations


def _line(site: Site) -> tuple[str, int]:
    return site.file, site.line
