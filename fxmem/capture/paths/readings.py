"""Make counters of the counts that are kept in an iterator, a list's length or a tensor.

Nothing of the user's is moved on. Each place that reads such a count has a number of its own, which changes
as the count does, and is what the step gets.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from fxmem._torch.dispatch import untraced
from fxmem._utils.bytecode import MISSING, Variable, mark_as_patch, mentions
from fxmem.capture.paths import counters
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.sandbox.reachable import Entry, Reachable
from fxmem.capture.stack_trace import is_installed, is_users
from fxmem.capture.tensors.standin import StandIn

_TAPE, _MOST_KINDS = 5040, 8  # of a cycle's items; the first is a multiple of the usual lengths
_ITERATORS = (itertools.count, itertools.cycle, enumerate, type(iter(range(0))))
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")


class _Reading:
    def __init__(self, among: counters.Counters, first: int) -> None:
        self.number = self.last = first
        among.add(Variable(self, "number"))

    def of(self, count: int) -> Any:
        self.number, self.last = self.number + (count - self.last), count
        return self.number


class _Counting:
    """Stands for an iterator of numbers, or for a cycle of settings."""

    def __init__(self, iterator: Any, among: counters.Counters) -> None:
        self._iterator, self._among = iterator, among
        self._reading: _Reading | None = None
        self._tape: list[Any] = []

    def __iter__(self) -> _Counting:
        return self

    def __next__(self) -> Any:
        kind, item = type(self._iterator), next(self._iterator)
        if not self._tape and kind is itertools.cycle and type(item) in (bool, int, float, str):
            self._tape = [item, *itertools.islice(self._iterator, _TAPE - 1)]
            self._reading = _Reading(self._among, -1)
        if self._reading is not None and self._tape:
            return counters.item_of(
                self._tape, self._reading.of(self._reading.last + 1), _MOST_KINDS, sys._getframe(1)
            )
        count = item[0] if kind is enumerate else item
        if type(count) is not int or kind is itertools.cycle:
            return item
        self._reading = self._reading or _Reading(self._among, count)
        count = self._reading.of(count)
        return (count, item[1]) if kind is enumerate else count


class Readings:
    def __init__(self, reachable: Reachable, among: counters.Counters) -> None:
        self._reachable, self._among, self._thread = reachable, among, threading.get_ident()
        self._lists = {id(item): (item, len(item)) for item in reachable.objects if type(item) is list}
        self._grown: set[int] = set()
        self._exits = contextlib.ExitStack()
        self._sites: dict[Any, _Reading] = {}
        self._remainder: tuple[Any, Any] = None, None  # the last `count % n`, weakly, and its number

    def _read(self, frame: types.FrameType, count: int, source: Any = None) -> Any:
        site = frame.f_code, frame.f_lasti, source
        if site not in self._sites:
            self._sites[site] = _Reading(self._among, count)
        return self._sites[site].of(count)

    def end_call(self) -> None:
        """Once a list has grown, take over `len` in the user's own code."""
        grown = {key for key, (item, length) in self._lists.items() if len(item) > length} - self._grown
        self._grown |= grown

        def length(item: Any, /) -> int:
            if id(item) not in self._grown or threading.get_ident() != self._thread:
                return len(item)
            return self._read(sys._getframe(1), len(item), id(item))

        length.__wrapped__ = MISSING  # type: ignore[attr-defined]
        mark_as_patch(length)
        for function in self._reachable.objects if grown else ():
            is_own = type(function) is types.FunctionType and _is_own(function.__code__)
            if is_own and "len" in mentions(function.__code__).globals - function.__globals__.keys():
                function.__globals__["len"], self._among.may_have_more = length, True
                self._exits.callback(function.__globals__.pop, "len", None)

    def _of_tensor(self, name: str, original: Any, tensor: StandIn, *args: Any) -> Any:
        frame, (last, number) = sys._getframe(2), self._remainder
        self._remainder = None, None
        if not _is_own(frame.f_code) or any(type(other) not in (int, float) for other in args):
            return original(tensor, *args)
        if last is None or last() is not tensor:
            if (count := _count_in(tensor)) is None:
                return original(tensor, *args)
            number = self._read(frame, count)
            if ahead := counters.plain(number) - count:
                tensor = tensor + ahead  # type: ignore[assignment]
        result = original(tensor, *args)
        if name == "__mod__":
            self._remainder = weakref.ref(result), number % args[0]
        elif name == "item":
            return number * type(result)(1) if type(result) in (int, float) else result
        elif name in ("__int__", "__float__"):
            counters.lose_sight_of(number, frame)
        else:
            compare = operator.ne if name == "__bool__" else getattr(operator, name)
            counters.compared(compare, number, args[0] if args else 0, frame)
        return result

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        twins: dict[int, _Counting] = {}
        for place, item in self._reachable.places:
            if type(item) in _ITERATORS:
                copy = place.owner[place.key] if isinstance(place, Entry) else place.get()
                place.set(twins.setdefault(id(item), _Counting(copy, self._among)))
        with self._exits as stack:
            for name in ("item", *(f"__{each}__" for each in ("mod", "bool", "int", "float", *_TESTS))):
                stack.enter_context(for_this_thread(StandIn, name, functools.partial(self._of_tensor, name)))
            yield


def _is_own(code: types.CodeType) -> bool:
    return is_users(code.co_filename) and not is_installed(code.co_filename)


def _count_in(tensor: StandIn) -> int | None:
    """Return the whole number in a tensor, if it is known and was not worked out from larger ones."""
    value, meta = tensor._fxmem.allocation.value, tensor._fxmem.meta
    if value is None or value.doubt or value.cost > 8 or meta.numel() != 1 or meta.dtype is torch.bool:
        return None
    with untraced():
        return counters.whole(value.read(meta).item())
