"""All that traced code can get hold of besides its module and its arguments.

A graph holds what its trace read as constants, so each such value needs a guard. Code can get a value only
from one that it has, by a name that it contains. So following the names of the functions that run finds them
all, and a value that cannot be guarded, or a function that nothing leads to, ends the trace.
"""

from __future__ import annotations

import contextvars
import functools
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from fxmem._utils.bytecode import codes_in
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES
from fxmem.rewrite.state.bytecode_refs import (
    References,
    Variable,
    home_of,
    imported_by,
    is_data,
    is_trusted,
    mentions,
    namespace_references,
)
from fxmem.rewrite.state.rng import source_of
from fxmem.rewrite.state.snapshots import CONTAINERS, HOLDERS, is_small_array, slots_of
from fxmem.rewrite.tracer.graph_builder import GraphBuilder
from fxmem.rewrite.tracer.guards import (
    Ambient,
    context_value,
    held_by,
    is_fixed,
    is_open,
    parts_of,
    special_methods,
)
from fxmem.rewrite.tracer.proxy import Untraceable

_MOST_VALUES = 4096  # each call of the graph compares them
_CACHED = type(functools.cache(len))
_LOOKUPS = frozenset({"getattr", "hasattr", "vars", "attrgetter", "__dict__"})


class Reach:
    """Grows as functions are entered, and hands what it finds to `meet`, which guards it."""

    def __init__(self, builder: GraphBuilder, meet: Callable[[References], None]) -> None:
        self.meet, self._builder = meet, builder
        self.ambient, self._context = Ambient(), contextvars.copy_context()
        self._found = References()  # since the last report
        self._queue: list[Any] = []
        self._values: dict[int, Any] = {}
        self._variables: set[tuple[int, str]] = set()
        self._names = {"forward"}
        self._namespaces: list[Any] = []  # classes, Python modules and functions
        self._named: dict[int, Any] = {}  # the classes and modules that a variable holds
        self._looks_up = False  # some code reads attributes by names that it is given
        self._texts: set[str] = set()  # the names that such code spells out
        self._waiting: dict[int, list[types.FunctionType]] = {}  # by their code, which has not run yet
        self._running: set[int] = set()  # code objects, which `_values` keeps alive

    def admit(self, value: Any, named: bool = False) -> None:
        """Take note of what code is given: `named` in an attribute, or else as the class of an object."""
        if named and isinstance(value, (type, types.ModuleType)):
            self._named[id(value)] = value
        self._queue.append(value)
        self._follow()

    def enter(self, code: types.CodeType) -> None:
        """Take note of code that starts to run."""
        if id(code) in self._running:
            return
        if id(code) not in self._waiting:
            raise Untraceable(f"it calls `{code.co_name}`, which no guard can follow")
        with self._builder.running():
            for part in codes_in(code):
                self._running.add(id(part))
                for function in self._waiting.pop(id(part), ()):
                    self._open(function)
        self._follow()

    def reads(self, variable: Variable) -> bool:
        return (id(variable.owner), variable.name) in self._variables

    def finish(self) -> None:
        """Take note of what the trace has put into caches, and of attributes that it may have looked up."""
        with self._builder.running():
            for namespace in self._named.values() if self._looks_up else ():
                if not is_trusted(home_of(namespace)):
                    self.meet(namespace_references(namespace))
                    owner = namespace if isinstance(namespace, type) else vars(namespace)
                    self._found.callees += [Variable(owner, name) for name in self._texts]
        for cache in self.ambient.caches:
            self._add_cache(cache)
        self._follow()

    def _follow(self) -> None:
        with self._builder.running():
            while self._queue:
                value = self._queue.pop()
                if type(value) not in CONSTANT_TYPES and id(value) not in self._values:
                    self._values[id(value)] = value
                    if len(self._values) > _MOST_VALUES:
                        raise Untraceable(f"it can reach more than {_MOST_VALUES} objects outside the module")
                    self._visit(value)
            found, self._found = self._found, References()
            self.meet(found)

    def _open(self, function: Any) -> None:
        code = function.__code__
        said = mentions(code)
        self._found.add(said)
        if not _LOOKUPS.isdisjoint(said.globals | said.attributes):
            self._looks_up = True
            constants = (item for part in codes_in(code) for item in part.co_consts)
            self._texts.update(item for item in constants if type(item) is str and item.isidentifier())
        new = (said.attributes | self._texts) - self._names
        self._names |= new
        for namespace in self._namespaces if new else ():
            self._read(namespace, new)
        for name in said.globals:
            is_builtin = name not in function.__globals__ and name in function.__builtins__
            self._guard(function.__builtins__ if is_builtin else function.__globals__, name, is_builtin)
        for cell, name in zip(function.__closure__ or (), code.co_freevars, strict=True):
            self._guard(cell, name)
        for module in imported_by(function):
            self._named[id(module)] = module
            self._queue.append(module)
        self._found.callees.append(Variable(function, "__code__"))  # IPython's autoreload replaces it
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._guard(function, name)

    def _guard(self, owner: Any, name: str, in_library: bool = False) -> None:
        if (id(owner), name) in self._variables:
            return
        self._variables.add((id(owner), name))
        variable = Variable(owner, name)
        value = variable.get()
        self._queue.append(value)
        if isinstance(value, (type, types.ModuleType)) and name != "__class__":
            self._named[id(value)] = value
        if is_data(value) or not in_library:
            self._found.callees.append(variable)

    def _read(self, namespace: Any, names: set[str]) -> None:
        """Guard some attributes of a namespace, and the places where a subclass could override them."""
        if not isinstance(namespace, type):
            for name in vars(namespace).keys() & names:
                self._guard(vars(namespace), name, is_trusted(home_of(namespace)))
            return
        bases = namespace.__mro__
        for index, base in enumerate(bases):
            for name in (vars(base).keys() & names) - {"__dict__", "__class__"}:
                for owner in (base,) if is_trusted(base.__module__) else bases[: index + 1]:
                    self._guard(owner, name, is_trusted(owner.__module__))

    def _add_namespace(self, namespace: Any, more_names: set[str] | None = None) -> None:
        self._namespaces.append(namespace)
        self._read(namespace, self._names | (more_names or set()))

    def _add_cache(self, cache: Any) -> None:
        held = self.ambient.caches[cache] = held_by(cache)
        self._queue += (cache.__wrapped__, *held)

    def _visit(self, value: Any) -> None:
        kind, queue = type(value), self._queue
        if kind is types.FunctionType:
            if vars(value):
                self._add_namespace(value, {"__wrapped__"})
            if id(value.__code__) in self._running:
                self._open(value)
            else:
                self._waiting.setdefault(id(value.__code__), []).append(value)
        elif issubclass(kind, type):
            self._add_namespace(value)
            queue += special_methods(value)
            queue.append(kind)
        elif issubclass(kind, types.ModuleType):
            self._add_namespace(value, {"__getattr__"})
            queue.append(kind)
        elif kind is _CACHED:
            self._add_cache(value)
        elif kind is contextvars.ContextVar:
            self.ambient.context[value] = self._context.run(context_value, value)
            with suppress(LookupError):
                queue.append(self._context.run(value.get))
        elif (parts := parts_of(value)) is not None:
            queue += parts
        elif is_fixed(value):
            queue.append(kind)
        elif is_small_array(value) or source_of(value) is not None:
            self._found.values.append(value)
        elif is_open(kind):
            self._visit_contents(value)
        else:
            raise Untraceable(f"it can reach a {kind.__name__} outside the module, which no guard can follow")

    def _visit_contents(self, value: Any) -> None:
        kind, queue = type(value), self._queue
        queue.append(kind)
        if isinstance(value, CONTAINERS):
            self._found.values.append(value)
        if isinstance(value, dict):
            queue += (*dict.keys(value), *dict.values(value))
        elif isinstance(value, (tuple, frozenset, *CONTAINERS)):
            queue += value
        if not is_trusted(kind.__module__) or isinstance(value, (*HOLDERS, nn.Module)):
            self._named[id(kind)] = kind
            queue.append(getattr(value, "__dict__", None))
        for name in slots_of(kind):  # type: ignore[arg-type]
            self._guard(value, name)
