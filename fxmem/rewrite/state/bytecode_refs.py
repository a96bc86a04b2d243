"""What a forward's code can reach besides its module and its arguments, read from its bytecode."""

from __future__ import annotations

import inspect
import sys
import types
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from fxmem._utils.bytecode import MISSING, Mentions, Variable, imported_by, mentions
from fxmem.rewrite.state.arg_spec import is_constant

_MOST_FUNCTIONS = 100  # followed from one forward, nearest first
_OF_INSTANCES = (types.FunctionType, property)


@dataclass(eq=False, slots=True)
class References:
    """What a function and those that it names may touch. Whether they do is not known."""

    names: set[str] = field(default_factory=set)  # of attributes and globals
    variables: list[Variable] = field(default_factory=list)  # those that hold data
    callees: list[Variable] = field(default_factory=list)  # those of which only the identity counts
    values: list[Any] = field(default_factory=list)  # what no variable holds, such as a default argument
    tests_identity: bool = False  # has `is`
    tests_dtype_identity: bool = False  # has the like of `x.dtype is torch.float16`

    def __bool__(self) -> bool:
        return bool(self.names or self.variables or self.callees or self.values)

    def add(self, said: Mentions) -> None:
        self.names |= said.attributes | said.globals
        self.tests_identity |= said.tests_identity
        self.tests_dtype_identity |= said.tests_dtype_identity


def is_library(module_name: str | None) -> bool:
    """Is this torch, Lightning, fxmem or Python itself? Their state is not a model's."""
    package = (module_name or "").partition(".")[0]
    return (
        package in ("torch", "fxmem", "lightning", "pytorch_lightning") or package in sys.stdlib_module_names
    )


def is_trusted(module_name: str | None) -> bool:
    """Is this code whose own globals are no settings of a model?"""
    return is_library(module_name) or (module_name or "").partition(".")[0] == "numpy"


def home_of(namespace: Any) -> str:
    return namespace.__name__ if isinstance(namespace, types.ModuleType) else namespace.__module__


@lru_cache(maxsize=1024)
def class_references(cls: type) -> References:
    """Return the references of a call to an instance of this class."""
    return _references([base for base in cls.__mro__ if not is_library(base.__module__)], [])


def function_references(function: types.FunctionType) -> References:
    """Not cached: that would keep alive whatever the function's closure holds."""
    return _references([], [function])


def namespace_references(namespace: type | types.ModuleType) -> References:
    """Return the references of code that may read any setting in a class or a Python module."""
    result = References()
    queue = [namespace]
    for owner in queue:
        for variable in _attributes(owner):
            value = variable.get()
            if isinstance(value, type) and isinstance(owner, type) and value not in queue:
                queue.append(value)
            if is_data(value):
                result.variables.append(variable)
    return result


def _attributes(namespace: Any, names: set[str] | None = None) -> list[Variable]:
    """Return where these attributes of a class or a module are kept, or could be overridden."""
    is_class = isinstance(namespace, type)
    if is_trusted(home_of(namespace)):
        return []
    bases = (
        [base for base in namespace.__mro__ if not is_library(base.__module__)] if is_class else [namespace]
    )
    found = []
    for index, base in enumerate(bases):
        for name in sorted(vars(base).keys() if names is None else vars(base).keys() & names):
            if name.startswith("__") or (is_class and isinstance(vars(base)[name], _OF_INSTANCES)):
                continue
            found += [Variable(owner if is_class else vars(owner), name) for owner in bases[: index + 1]]
    return found


def is_data(value: Any) -> bool:
    return not (isinstance(value, (type, types.ModuleType)) or inspect.isroutine(value))


def _defaults_of(function: types.FunctionType) -> list[Any]:
    """Return the default arguments that can change."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return [value for value in defaults if not is_constant(value)]


def _references(own: list[type], queue: list[Any]) -> References:
    result = References()
    seen: set[tuple[int, str]] = set()
    namespaces: list[Any] = []  # the classes and modules that are named, such as a `class Config`

    def follow(owner: Any, name: str, may_be_missing: bool = False) -> None:
        if (id(owner), name) in seen:
            return
        seen.add((id(owner), name))
        variable = Variable(owner, name)
        value = variable.get()
        value = value.fget if isinstance(value, property) else value
        value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        if isinstance(value, types.FunctionType):
            if value not in queue:
                queue.append(value)
            if not is_library(value.__module__):
                for attribute in sorted(vars(value).keys() & result.names):
                    follow(vars(value), attribute)
        elif isinstance(value, (type, types.ModuleType)) and value not in namespaces:
            namespaces.append(value)
        if not is_data(value):
            if not isinstance(value, types.ModuleType):
                result.callees.append(variable)
        elif value is not MISSING or may_be_missing or name in stored:
            result.variables.append(variable)

    def follow_attribute(name: str) -> None:
        for base in own:
            if name in vars(base):
                follow(base, name)

    stored: set[str] = set()
    follow_attribute("forward")
    follow_attribute("__call__")
    for position, function in enumerate(queue):
        if position == _MOST_FUNCTIONS:
            break
        if is_library(function.__globals__.get("__name__")):
            if hasattr(function, "__wrapped__"):  # a decorator of torch's around the user's code
                follow(vars(function), "__wrapped__")
            continue
        said = mentions(function.__code__)
        stored = said.stored
        result.add(said)
        result.values += filter(is_data, _defaults_of(function))
        namespaces += [module for module in imported_by(function) if module not in namespaces]
        for name in sorted(said.globals):
            if name in function.__globals__ or name not in function.__builtins__:
                follow(function.__globals__, name)
        for name in sorted(said.attributes):
            follow_attribute(name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            follow(cell, name)
        for namespace in namespaces:  # one may be passed on, and read by another function
            for variable in _attributes(namespace, said.attributes):
                follow(variable.owner, variable.name, may_be_missing=True)
    return result
