"""Which sample each element of a tensor belongs to.

It is kept for each storage, as a function of the offset in bytes, so that views, also those of another dtype,
and writes through them need no rules.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

_MOST_LISTED = 2**22  # entries of an irregular dimension


@dataclass(frozen=True, slots=True)
class Shared:
    """Depends on no sample, as a weight does."""

    is_uniform: bool = False  # all elements are alike, as zeros or noise are


@dataclass(frozen=True, slots=True)
class Owned:
    """Entry `i` along `dim` depends on sample `ids[i // run % len(ids)]` alone. With no `dim`, all do."""

    dim: int | None
    run: int
    ids: tuple[int, ...]
    is_selected: bool = False  # the data decides how many entries each sample has
    is_position: bool = False  # holds places in the batch, which are good only for indexing it
    is_divided: bool = False  # by a count over the batch, so only sums and products may follow

    def at(self, index: int) -> int:
        return self.ids[index // self.run % len(self.ids)]

    def listed(self, size: int) -> list[int]:
        return [self.at(index) for index in range(size)]


@dataclass(frozen=True, slots=True)
class Total:
    """A sum of parts, each of which depends on one sample."""

    ids: frozenset[int]
    degree: int | None  # 1 grows with the batch, as a sum does; 0 is a mean; None is neither
    cause: str  # where samples were added up
    is_divided: bool = False


@dataclass(frozen=True, slots=True)
class Mixed:
    """Depends on several samples in some other way."""

    cause: str


State = Shared | Owned | Total | Mixed


def owned(dim: int, ids: Sequence[int], run: int = 1) -> Owned:
    """Return the one shortest form of a dimension's owners, so that equal ones compare equal.

    >>> form = owned(0, [0, 0, 1, 1, 0, 0, 1, 1])
    >>> form.run, form.ids
    (2, (0, 1))
    """
    step = math.gcd(*(len(list(group)) for _, group in itertools.groupby(ids)))
    short = tuple(ids[::step])
    count = len(short)
    period = next(n for n in range(1, count + 1) if not count % n and short[n:] == short[:-n])
    return Owned(None, 1, short[:1]) if period == 1 else Owned(dim, run * step, short[:period])


def moved(state: Owned, place: Owned) -> Owned:
    return replace(state, dim=place.dim, run=place.run, ids=place.ids)


def stored(state: Owned, strides: Sequence[int]) -> Owned:
    """Return the owners along the storage of a tensor that fills it."""
    return state if state.dim is None else replace(state, dim=0, run=state.run * max(strides[state.dim], 1))


@functools.lru_cache(maxsize=512)
def viewed(storage: Owned, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Owned | None:
    """Return the owners in a view of a storage, or None if they change along several dimensions.

    >>> viewed(Owned(0, 6, (0, 1)), (3, 2, 2), (2, 6, 1), 0).dim
    1
    """
    if storage.dim is None:
        return storage
    block, period = storage.run, storage.run * len(storage.ids)
    moving = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim] % period]
    dim = max(moving, key=strides.__getitem__, default=0)
    reach = sum((shape[other] - 1) * strides[other] for other in moving if other != dim)
    size, stride = (shape[dim], strides[dim]) if moving else (1, 1)
    if offset % block + reach + (size - 1) * stride < block:
        return moved(storage, Owned(None, 1, (storage.at(offset),)))
    if not block % stride and not size * stride % block and offset % block + reach < stride:
        count = size * stride // block
        count = count if count % len(storage.ids) else len(storage.ids)
        return moved(
            storage, owned(dim, [storage.at(offset + k * block) for k in range(count)], block // stride)
        )
    if size > _MOST_LISTED:
        return None
    row = (*shape[:dim], 1, *shape[dim + 1 :])
    starts = range(offset, offset + size * stride, stride)
    first = viewed(storage, row, strides, offset)
    if first is None or first.dim is not None:  # then every row must have the same owners
        return first if all(viewed(storage, row, strides, start) == first for start in starts) else None
    for start in starts:
        crossed = range(start // block + 1, (start + reach) // block + 1)
        if any(storage.at(k * block) != storage.at(start) for k in crossed):
            return None
    return moved(storage, owned(dim, [storage.at(start) for start in starts]))
