"""Remember the state of Python objects, and put it back."""

from __future__ import annotations

import array
import ast
import collections.abc
import contextlib
import contextvars
import functools
import io
import itertools
import mmap
import random
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem._torch import sandbox as private
from fxmem._utils.bytecode import MISSING, Variable
from fxmem._utils.units import MIB
from fxmem.capture.sandbox import threads
from fxmem.capture.sandbox.reachable import BASES, CONTAINERS, Slot, base_of

_MOST_COPIED = 64 * MIB  # of NumPy arrays; further ones are read-only during the step


class Snapshot:
    """Each object is remembered as it was when first added, without the objects that it holds."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._undo: list[Callable[[], Any]] = []
        self._copied = 0
        self.empty: list[Any] = []  # built-in containers, which are emptied again; a module has a dozen

    def add(self, item: Any) -> None:
        if id(item) not in self._seen:
            self._seen[id(item)] = item
            if (undo := self._undoing(item)) is not None:
                self._undo.append(undo)

    def add_variable(self, variable: Variable | Slot) -> None:
        self._undo.append(functools.partial(_rebind, variable, variable.get()))

    def restore(self) -> None:
        """Put back all that can be, even if one object fails."""
        undo, self._undo = self._undo, []
        self._seen.clear()
        for container in filter(None, self.empty):
            container.clear()
        self.empty.clear()
        failure = None
        for function in reversed(undo):
            try:
                function()
            except Exception as error:
                failure = error
        if failure is not None:
            raise failure

    def _undoing(self, item: Any) -> Callable[[], Any] | None:
        kind = type(item)
        if kind in BASES and not item:
            return item.clear
        if issubclass(kind, CONTAINERS):
            return functools.partial(_refill, item, [list(part) for part in _parts(item)])
        if issubclass(kind, torch.Tensor):
            return _undoing_tensor(item)
        if issubclass(kind, type):
            is_python = "__module__" in vars(item)
            return functools.partial(_reset_class, item, dict(vars(item))) if is_python else None
        if issubclass(kind, torch.Generator):
            saved = item.clone_state()  # its state as a tensor would count in a measurement
            return lambda: item.set_state(saved.get_state())
        if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            return functools.partial(item.setstate, item.getstate())
        if kind is contextvars.ContextVar:
            with contextlib.suppress(LookupError):  # it has no value, and none can be taken away
                return functools.partial(item.set, item.get())
        if kind in (bytearray, array.array):
            return functools.partial(item.__setitem__, slice(None), item[:])
        if issubclass(kind, io.IOBase):
            return _undoing_file(item)
        if kind is mmap.mmap and not item.closed and len(item) <= _MOST_COPIED:
            contents = None if memoryview(item).readonly else item[:]
            return functools.partial(_refill_map, item, contents, item.tell())
        if kind.__module__ == "sqlite3" and kind.__name__ in ("Connection", "Cursor"):
            return _read_only_database(getattr(item, "connection", item))
        return self._undoing_numpy(item) if "numpy" in sys.modules else None

    def _undoing_numpy(self, item: Any) -> Callable[[], Any] | None:
        numpy, kind = sys.modules["numpy"], type(item)
        if issubclass(kind, numpy.ndarray) and item.flags.writeable:
            if not _is_mapped(item) and self._copied + item.nbytes <= _MOST_COPIED:
                self._copied += item.nbytes
                return functools.partial(numpy.copyto, item, item.copy())
            item.flags.writeable = False
            # A view can be made writable only after its base, so this goes last, and bases first.
            self._undo.insert(0, functools.partial(_make_writable, item))
        elif (generators := sys.modules.get("numpy.random")) is not None:
            if issubclass(kind, generators.RandomState):
                return functools.partial(item.set_state, item.get_state(legacy=False))
            if issubclass(kind, (generators.Generator, generators.BitGenerator)):
                bits = getattr(item, "bit_generator", item)
                return functools.partial(setattr, bits, "state", bits.state)
        return None


def _refill_map(mapped: mmap.mmap, contents: bytes | None, position: int) -> None:
    if not mapped.closed:
        mapped.seek(position)
        if contents is not None and mapped[:] != contents:
            mapped[:] = contents


def _is_mapped(item: Any) -> bool:
    while hasattr(item, "base"):
        item = item.base
    return isinstance(item, mmap.mmap)


def _make_writable(item: Any) -> None:
    base = item.base
    if hasattr(base, "flags") and not base.flags.writeable:
        _make_writable(base)
    item.flags.writeable = True


def _rebind(variable: Variable | Slot, item: Any) -> None:
    if variable.get() is not item:
        variable.set(item)


def _reset_class(cls: type, attributes: dict[str, Any]) -> None:
    for name in attributes.keys() | vars(cls).keys():
        if not name.startswith("_abc") and not name.startswith("__"):
            _rebind(Variable(cls, name), attributes.get(name, MISSING))


def _parts(container: Any) -> tuple[Any, ...]:
    if issubclass(type(container), dict):
        base: Any = OrderedDict if issubclass(type(container), OrderedDict) else dict
        return base.keys(container), base.values(container)
    return (base_of(container).__iter__(container),)


def _refill(container: Any, parts: list[list[Any]]) -> None:
    base = base_of(container)
    if base.__len__(container) == len(parts[0]) and all(
        all(map(is_, now, before)) for now, before in zip(_parts(container), parts, strict=True)
    ):
        return
    if not issubclass(base, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, parts[0])
        return
    # Another thread may be reading an object's attributes, so keep the keys if their order allows it.
    keys = list(base.keys(container))
    is_prefix = len(keys) >= len(parts[0]) and all(map(is_, keys, parts[0]))
    for key in keys[len(parts[0]) if is_prefix else 0 :]:
        base.__delitem__(container, key)
    for key, entry in zip(*parts, strict=True):
        base.__setitem__(container, key, entry)


def _undoing_tensor(tensor: torch.Tensor) -> Callable[[], None] | None:
    """Cover what no operation changes: the gradient, `requires_grad` and `tensor.data = other`."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_leaf:
        return None
    with dispatch.untraced():
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        data, grad, requires_grad = tensor.data if is_dense else None, tensor.grad, tensor.requires_grad

    def undo() -> None:
        with dispatch.untraced():
            if not tensor.is_leaf and not dispatch.is_view(tensor):  # `total += loss` tied it to the step
                tensor.detach_()
            if data is not None and dispatch.storage_id(tensor) != dispatch.storage_id(data):
                tensor.data = data
            if tensor.is_leaf and (tensor.requires_grad != requires_grad or tensor.grad is not grad):
                tensor.requires_grad_(requires_grad).grad = grad

    return undo


def _undoing_file(file: Any) -> Callable[[], Any] | None:
    """Rewind a file that is read, and one in memory. `files` protects those that are written."""
    if type(file) in (io.StringIO, io.BytesIO):
        if file.closed or file in (sys.stdout, sys.stderr):
            return None
        state = file.__getstate__()
        return lambda: file.closed or file.__getstate__() == state or file.__setstate__(state)
    with contextlib.suppress(OSError, ValueError):
        if not file.writable():
            position = file.tell()
            return lambda: file.closed or file.seek(position)
    return None


def _read_only_database(connection: Any) -> Callable[[], None] | None:
    try:
        was_pending = connection.in_transaction
        (was_read_only,) = connection.execute("PRAGMA query_only").fetchall()[:1] or [None]
    except sys.modules["sqlite3"].ProgrammingError:  # closed, or another thread's: the step cannot use it
        return None
    connection.execute("PRAGMA query_only = ON")

    def undo() -> None:
        if not was_pending:
            connection.rollback()
        if not next(iter(was_read_only.values() if isinstance(was_read_only, dict) else was_read_only)):
            connection.execute("PRAGMA query_only = OFF")

    return undo


class _Unrepeatable:
    """Takes the place of an iterator that cannot be rewound. Other threads still draw from that."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __getattr__(self, name: str) -> Any:
        if name in ("send", "throw", "close", "readline", "read"):
            self._check()
        return getattr(self._iterator, name)

    def __iter__(self) -> _Unrepeatable:
        return self

    def __next__(self) -> Any:
        self._check()
        return next(self._iterator)

    def _check(self) -> None:
        if threads.current_step() is not None:
            threads.refuse(f"advances an iterator that cannot be rewound ({type(self._iterator).__name__})")


class Iterators:
    """Gives a step copies of built-in iterators, which keep their position where nobody can set it."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}

    def replaced(self, item: Any) -> Any:
        """Return `item`, or the like of it around copies of the iterators that it holds for good."""
        kind = type(item)
        if kind is tuple and len(item) < 100:
            entries = tuple(map(self.replaced, item))
            return item if all(map(is_, entries, item)) else entries
        if kind is functools.partial:
            function, args, values = parts = self.replaced(
                old := (item.func, item.args, (*item.keywords.values(),))
            )
            return (
                item
                if parts is old
                else kind(function, *args, **dict(zip(item.keywords, values, strict=True)))
            )
        if kind in (types.MethodWrapperType, types.BuiltinMethodType) and item.__name__ in (
            "__next__",
            "send",
        ):
            owner = self.replaced(item.__self__)
            return item if owner is item.__self__ else getattr(owner, item.__name__)
        if not _keeps_position_inside(item):
            return item
        if id(item) not in self._copies:
            self._copies[id(item)] = item, self._copy(item)
        return self._copies[id(item)][1]

    def _copy(self, iterator: Any) -> Iterator[Any]:
        if private.has_workers(iterator) or isinstance(iterator, io.IOBase):
            return _Unrepeatable(iterator)
        try:
            if type(iterator) is itertools.count:  # Python 3.14 copies no iterator of itertools
                return itertools.count(*ast.literal_eval(f"[{repr(iterator)[len('count(') : -1]}]"))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                make, args, *state = iterator.__reduce__()
            copy = make(*self.replaced(args))
            for part in map(self.replaced, state):
                copy.__setstate__((list(part[0]), part[1]) if make is itertools.cycle else part)
        except (TypeError, ValueError, AttributeError, RuntimeError):
            return _Unrepeatable(iterator)
        return copy


def _keeps_position_inside(item: Any) -> bool:
    kind = type(item)
    if not hasattr(kind, "__next__") or not issubclass(kind, collections.abc.Iterator):
        return False
    if issubclass(kind, io.IOBase):
        try:
            item.writable() or item.tell()
        except OSError:  # a pipe, or a text file in the middle of a loop over it
            return True
        except ValueError:
            pass
        return False
    return kind.__module__ in ("builtins", "itertools", "_csv", "numpy") or private.has_workers(item)
