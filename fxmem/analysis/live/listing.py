"""A listing of storages as plain data, which displays itself and can be subtracted."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxmem._utils import display
from fxmem._utils.units import format_bytes

_ROWS = 40  # for each device
_INDEX = re.compile(r"\[\d+\]")


@dataclass(frozen=True, slots=True)
class LiveStorage:
    """One storage. In a difference, `nbytes` is negative for one that has gone."""

    owner: str
    holder: str  # the variable behind a model, an optimizer or a graph; the scope of any other variable
    kind: str
    device: str
    shape: tuple[int, ...]  # of the owner's tensor, which may be a view of part of the storage
    dtype: torch.dtype
    nbytes: int
    _serial: int = field(repr=False, compare=False)


class LiveTensors(Sequence[LiveStorage]):
    """Storages by device, largest first. `after - before` lists those that came and those that went."""

    def __init__(
        self, storages: Iterable[LiveStorage], *, notes: Sequence[str] = (), is_change: bool = False
    ) -> None:
        self._storages = sorted(storages, key=lambda s: (s.device, -abs(s.nbytes), s.owner, s.holder))
        self._notes, self._is_change = notes, is_change

    @property
    def total_bytes(self) -> int:
        return sum(storage.nbytes for storage in self)

    @property
    def by_device(self) -> dict[str, int]:
        """Bytes for each device, such as "cpu" or "cuda:0"."""
        return {device: _bytes(group) for device, group in _grouped(self, lambda s: s.device).items()}

    def __len__(self) -> int:
        return len(self._storages)

    def __getitem__(self, index: Any) -> Any:
        return self._storages[index]

    def __sub__(self, before: LiveTensors) -> LiveTensors:
        if not isinstance(before, LiveTensors):
            return NotImplemented
        came, went = list(self), list(before)
        # The same storage under any name, then one that took its like's place, as each step's gradients do.
        for key in (lambda s: (s._serial, s.device, s.nbytes), lambda s: s):
            came, went = _without(came, went, key), _without(went, came, key)
        return LiveTensors([*came, *(replace(s, nbytes=-s.nbytes) for s in went)], is_change=True)

    def __repr__(self) -> str:
        return display.as_text(self._sections())

    def _repr_html_(self) -> str:
        return display.as_html(self._sections())

    def _sections(self) -> list[display.Section]:
        sections: list[display.Section] = []
        for device, storages in _grouped(self, lambda s: s.device).items():
            what = "Change" if self._is_change else "Live"
            title = f"{what} on {device}: {self._size(storages)} ({_bytes(storages):,} bytes)"
            kinds = _largest_first(_grouped(storages, lambda s: s.kind).values())
            rows = [[group[0].kind, self._size(group), str(len(group))] for group in kinds]
            sections.append(display.Table(title, ["Kind", "Size", "Storages"], rows, "lrr"))
            sections.append(self._owners(f"Owners on {device}", storages))
        if not sections:
            sections.append(display.Notes("No change." if self._is_change else "No live tensors.", []))
        return [*sections, display.Notes("Notes", self._notes)] if self._notes else sections

    def _owners(self, title: str, storages: Sequence[LiveStorage]) -> display.Table:
        """A graph, or the elements of one list, take one row."""
        groups = _largest_first(
            _grouped(storages, lambda s: (_INDEX.sub("", f"{s.owner} {s.holder}"), s.nbytes > 0)).values()
        )
        rows = [
            [_common(s.owner for s in g), self._size(g), _shape(g), _common(s.holder for s in g)]
            for g in groups[:_ROWS]
        ]
        if rest := [storage for group in groups[_ROWS:] for storage in group]:
            rows.append(["others", self._size(rest), _shape(rest), ""])
        return display.Table(title, ["Owner", "Size", "Shape", "Held by"], rows, "lrll")

    def _size(self, storages: Sequence[LiveStorage]) -> str:
        nbytes = _bytes(storages)
        return ("+" if self._is_change and nbytes > 0 else "") + format_bytes(nbytes)


def _bytes(storages: Iterable[LiveStorage]) -> int:
    return sum(storage.nbytes for storage in storages)


def _grouped(storages: Iterable[LiveStorage], key: Callable[[LiveStorage], Any]) -> dict[Any, Any]:
    groups = defaultdict(list)
    for storage in storages:
        groups[key(storage)].append(storage)
    return groups


def _largest_first(groups: Iterable[list[LiveStorage]]) -> list[list[LiveStorage]]:
    return sorted(groups, key=lambda group: -abs(_bytes(group)))


def _without(
    storages: list[LiveStorage], others: list[LiveStorage], key: Callable[[LiveStorage], Hashable]
) -> list[LiveStorage]:
    left, kept = Counter(map(key, others)), []
    for storage in storages:
        left[key(storage)] -= 1
        if left[key(storage)] < 0:
            kept.append(storage)
    return kept


def _common(texts: Iterable[str]) -> str:
    first, *others = set(texts)
    return _INDEX.sub("[*]", first) if others else first


def _shape(storages: Sequence[LiveStorage]) -> str:
    first = storages[0]
    if any((storage.shape, storage.dtype) != (first.shape, first.dtype) for storage in storages):
        return f"{len(storages)} storages"
    text = f"{list(first.shape)} {str(first.dtype).removeprefix('torch.')}"
    if math.prod(first.shape) * first.dtype.itemsize < abs(first.nbytes):
        text += ", a view"
    return text if len(storages) == 1 else f"{len(storages)} of {text}"
