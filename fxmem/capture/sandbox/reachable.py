"""Find what a step can reach: through objects, containers, classes, closures and globals."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import io
import itertools
import logging
import queue
import socket
import sys
import threading
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fxmem._torch import sandbox as private
from fxmem._torch.rewrite import MODULE_KEYS
from fxmem._utils.bytecode import MISSING, Variable, imported_by, mentions
from fxmem.capture.stack_trace import is_installed, is_users

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
CONTAINERS = (dict, list, deque, set)
BASES = (OrderedDict, *CONTAINERS)
RECORDS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_TRAINED = (nn.Module, torch.optim.Optimizer)
_STATEFUL = (*_TRAINED, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_SERVICES = (threading.Thread, socket.socket)  # a library's object that holds one cannot go back in time
_TORCH_HOLDERS = ("torch.utils.data", "torch.optim", "torch.ao", "torch.nn.utils")
_LIBRARY_DEPTH = 4  # installed libraries' objects within each other; beyond that lie their internals
_LONG = 64  # entries; what a longer container holds is probably data, and is searched last
_MOST_DATA = 10_000  # objects searched within all long containers
_APART = [object()]  # shows where one container ends
_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller"})


class Entry(NamedTuple):
    """A key of a dict, or a position in a list or a deque."""

    owner: Any
    key: Any

    def set(self, value: Any) -> None:
        base_of(self.owner).__setitem__(self.owner, self.key, value)


class Slot(NamedTuple):
    """An attribute that a descriptor keeps: a slot, or a function's defaults."""

    owner: Any
    descriptor: Any

    def get(self) -> Any:
        try:
            return self.descriptor.__get__(self.owner)
        except AttributeError:
            return MISSING

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.descriptor.__delete__(self.owner)
        else:
            self.descriptor.__set__(self.owner, value)


class _Way(NamedTuple):
    """How an object was reached."""

    depth: int = _LIBRARY_DEPTH
    is_data: bool = False
    is_ours: bool = False  # held by fxmem's or torch's own code, whose notes must outlast the step


def base_of(container: Any) -> Any:
    """Return the built-in class of a container, whose methods bypass a subclass's checks."""
    kind = type(container)
    return kind if kind in BASES else next(base for base in BASES if issubclass(kind, base))


def addresses_in(containers: list[Any]) -> list[int]:
    """Return what is equal at two times if the containers hold the same. It keeps nothing alive."""
    held = gc.get_referents(*itertools.chain.from_iterable(zip(containers, itertools.repeat(_APART))))
    return [*map(object.__hash__, held)]  # `id` would call the audit hooks


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


class Reachable:
    """Everything that some objects lead to. No code of the user's runs meanwhile.

    With `by_name`, an attribute of the user's own classes counts only if some code on the way names it,
    and the search ends at modules and optimizers.
    """

    def __init__(self, roots: Iterable[Any], *, by_name: bool = False) -> None:
        self.objects: list[Any] = []
        self.unused_tables: list[Any] = []  # a module's empty ones, as of hooks; they are not among `objects`
        self.variables: list[Variable | Slot] = []
        self.places: list[tuple[Variable | Slot | Entry, Any]] = []  # with what each holds, unless an atom
        self._by_name = by_name
        self._seen: dict[tuple[int, bool], Any] = {}
        self._names = {"forward"}
        self._waiting: dict[str, list[tuple[Any, Any, _Way]]] = defaultdict(list)  # until code names them
        self._namespaces: list[tuple[dict[str, Any], _Way]] = []
        self._queues: tuple[deque[Any], deque[Any]] = deque(), deque()
        self._data_left = _MOST_DATA
        roots = list(roots)
        # The project that a step or a loss comes from is the user's, even if it is installed.
        functions = [root for root in roots if type(root) in (types.MethodType, types.FunctionType)]
        self._projects = {_package(f.__module__) for f in functions if is_users(_file_of(f.__module__))}
        for root in roots:
            self._add(root, _Way())
        first, last = self._queues
        while first or last:
            self._visit(*(first or last).popleft())

    def _add(self, item: Any, way: _Way, place: Any = None) -> None:
        if type(item) in ATOMS or item is MISSING:
            return
        if way.is_data and issubclass(type(item), _TRAINED):
            way = way._replace(is_data=False)
        elif way.is_data:
            self._data_left -= 1
            if self._data_left < 0:
                return
        if place is not None and not way.is_ours:
            self.places.append((place, item))
        if (id(item), way.is_ours) not in self._seen:
            self._seen[id(item), way.is_ours] = item
            if type(item) not in BASES or item:
                self._queues[way.is_data].append((item, way))
            elif not way.is_ours:
                self.objects.append(item)

    def _add_variable(self, variable: Variable | Slot, way: _Way) -> None:
        if not way.is_ours:
            self.variables.append(variable)
        self._add(variable.get(), way, variable)

    def _add_attribute(self, name: str, item: Any, way: _Way, place: Any, is_own: bool) -> None:
        if is_own and self._by_name and name not in self._names and not self._names & _ANY_NAME:
            self._waiting[name].append((item, way, place))
        else:
            self._add(item, way, place)

    def _name(self, names: set[str]) -> None:
        new = names - self._names
        self._names |= new
        for name in sorted(self._waiting if new & _ANY_NAME else new):
            for arguments in self._waiting.pop(name, ()):
                self._add(*arguments)
        for namespace, way in self._namespaces:
            for name in sorted(new):
                self._add_variable(Variable(namespace, name), way)

    def is_own_module(self, module: Any) -> bool:
        """Say whether the module of this name is the user's."""
        file = _file_of(module)
        return _package(module) in self._projects or (is_users(file) and not is_installed(file))

    def _visit(self, item: Any, way: _Way) -> None:
        kind = type(item)
        if _package(kind.__module__) == "triton":
            return  # a kernel holds its module's globals, and the binaries and choices that it has cached
        if not way.is_ours:
            self.objects.append(item)
        if issubclass(kind, (*CONTAINERS, tuple)):
            self._visit_entries(item, way)
            if kind in (dict, list, tuple, set, OrderedDict):
                return
        if kind is types.FunctionType:
            self._visit_function(item, way)
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            self._add(item.__self__, way)
            self._add(getattr(item, "__func__", None), way)
        elif issubclass(kind, (functools.partial, functools.partialmethod)):
            for part in (item.func, item.args, item.keywords):
                self._add(part, way)
        elif kind in (staticmethod, classmethod, property, functools.cached_property):
            for name in ("__func__", "fget", "fset", "func"):
                self._add(getattr(item, name, None), way)
        elif issubclass(kind, types.ModuleType):
            self._visit_namespace(vars(item), way)
        elif issubclass(kind, type):
            self._visit_class(item, way)
        elif issubclass(kind, threading.local):
            self._add(threading.local.__getattribute__(item, "__dict__"), way)
            self._add(kind, way)
        elif issubclass(kind, queue.Queue) and threading.active_count() == 1:
            self._add(vars(item), way)
        elif _package(kind.__module__) in sys.stdlib_module_names and not issubclass(kind, RECORDS):
            if kind.__module__ in ("itertools", "functools") or kind in (map, filter, zip, enumerate):
                for part in gc.get_referents(item):  # the loader in a `cycle`, the function under a cache
                    if not issubclass(type(part), (*CONTAINERS, tuple)):
                        self._add(part, way)
                self._add(getattr(item, "__wrapped__", None), way)
        elif not issubclass(kind, (torch.Tensor, io.IOBase, logging.Handler)) and not private.has_workers(
            item
        ):
            self._visit_object(item, way)

    def _visit_entries(self, container: Any, way: _Way) -> None:
        base: Any = tuple if issubclass(type(container), tuple) else base_of(container)
        if not (size := base.__len__(container)):
            return
        is_dict = issubclass(base, dict)
        pairs: Iterator[Any] = iter(base.items(container)) if is_dict else enumerate(base.__iter__(container))
        if size > _LONG:
            kinds = set(map(type, base.values(container) if is_dict else base.__iter__(container))) - ATOMS
            if not any(issubclass(kind, _TRAINED) for kind in kinds):
                pairs = itertools.islice(pairs, max(self._data_left, 0) // 2 if kinds else 0)
            way = way._replace(is_data=True)
        for key, entry in list(pairs):
            if type(entry) not in ATOMS:
                self._add(entry, way, None if base in (tuple, set) else Entry(container, key))

    def _visit_function(self, function: types.FunctionType, way: _Way) -> None:
        module = function.__globals__.get("__name__")
        is_own = self.is_own_module(module)
        way = way._replace(is_ours=not is_users(function.__code__.co_filename))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add_variable(Variable(cell, name), way)
        if not is_own:
            return
        way = _Way(is_data=way.is_data)
        said = mentions(function.__code__)
        self._name(said.attributes | (said.globals & _ANY_NAME))
        for name in sorted(said.globals):
            self._add_variable(Variable(function.__globals__, name), way)
        for name in ("__defaults__", "__kwdefaults__"):
            self._add_variable(Slot(function, vars(types.FunctionType)[name]), way)
        for part in (vars(function), *imported_by(function)):
            self._add(part, way)
        if "globals" in said.globals:
            self._add(function.__globals__, way)

    def _visit_namespace(self, namespace: dict[str, Any], way: _Way) -> None:
        if self.is_own_module(namespace.get("__name__")):
            way = _Way(is_data=way.is_data)
            self._namespaces.append((namespace, way))
            for name in sorted(self._names):
                self._add_variable(Variable(namespace, name), way)

    def _visit_class(self, cls: type, way: _Way) -> None:
        if not self.is_own_module(cls.__module__):
            return
        way = _Way(is_data=way.is_data)
        for base in cls.__bases__:
            self._add(base, way)
        for name, item in list(vars(cls).items()):
            if not name.startswith("__"):
                self._add_attribute(name, item, way, Variable(cls, name), True)
            elif type(item) is types.FunctionType and name not in ("__init__", "__post_init__"):
                self._add(item, way)

    def _visit_object(self, item: Any, way: _Way) -> None:
        kind = type(item)
        module, is_own = str(kind.__module__), self.is_own_module(kind.__module__)
        is_stateful = issubclass(kind, _STATEFUL)
        attributes: Any = {}
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(item, "__dict__")
        if type(attributes) is not dict:
            attributes = {}
        if is_own or is_stateful or issubclass(kind, RECORDS):
            way = _Way(is_data=way.is_data)
            self._add(kind, way)
        elif _package(module) == "fxmem" and callable(item):
            way = way._replace(is_ours=True)
        elif (
            (_package(module) in ("fxmem", "torch") and not module.startswith(_TORCH_HOLDERS))
            or not way.depth
            or any(issubclass(type(part), _SERVICES) for part in attributes.values())
        ):
            return
        else:
            way = way._replace(depth=way.depth - 1)
        if self._by_name and issubclass(kind, _TRAINED):
            return
        if not way.is_ours:
            self.objects.append(attributes)
        # A library's base class may read any attribute.
        is_own = is_own and all(
            self.is_own_module(base.__module__) or base is object for base in kind.__mro__
        )
        tables = MODULE_KEYS if issubclass(kind, nn.Module) else ()
        for name, entry in list(attributes.items()):
            if name in tables and type(entry) in BASES and not entry:
                self.unused_tables.append(entry)
            elif type(entry) not in ATOMS:
                self._add_attribute(name, entry, way, Entry(attributes, name), is_own)
        for descriptor in _slots(kind):
            slot = Slot(item, descriptor)
            if not way.is_ours:
                self.variables.append(slot)
            self._add_attribute(descriptor.__name__, slot.get(), way, slot, is_own)


def _file_of(module: Any) -> str:
    """Return a module's file. A notebook's or an `exec`'s has none, and neither has a built-in one."""
    if _package(module) in sys.stdlib_module_names:
        return "<frozen>"
    for name in (module, _package(module)):
        if isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
            return file
    return "<unknown>"


def _slots(kind: type) -> list[Any]:
    owners = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [item for owner in owners for item in owner.values() if type(item) is types.MemberDescriptorType]
