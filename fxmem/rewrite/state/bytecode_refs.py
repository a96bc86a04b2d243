"""What a forward's code can reach besides its module and its arguments, read from its bytecode."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn

from fxmem._utils.bytecode import MISSING, Mentions, Variable, codes_in, imported_by, instructions, mentions
from fxmem.capture.stack_trace import is_installed
from fxmem.rewrite.state.arg_spec import is_constant

_MOST_FUNCTIONS = 100  # followed from one forward, nearest first
_NOT_RUN = frozenset(
    {
        *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slots__", "__qualname__"),
        *("__dataclass_fields__", "__dataclass_params__", "__match_args__", "__abstractmethods__"),
        *("__static_attributes__", "__firstlineno__", "__orig_bases__", "__parameters__", "__slotnames__"),
        "__repr__",
    }
)
_LOOKUPS = frozenset({"vars", "__dict__", "attrgetter", "methodcaller"})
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

    read: set[str] = field(default_factory=set)  # the names that it does more with than append to
    looks_up: bool = False  # the user's code reads attributes by names that it computes
    codes: set[int] = field(default_factory=set)  # of the functions that were followed
    known: list[Any] = field(default_factory=list)  # what each of the callees held then
    unread: list[Any] = field(default_factory=list)  # the classes, modules and methods that it names
    is_partial: bool = False  # some of the user's functions were not followed

    def __bool__(self) -> bool:
        return bool(self.names or self.variables or self.callees or self.values)

    def add(self, said: Mentions) -> None:
        self.names |= said.attributes | said.globals
        self.tests_identity |= said.tests_identity
        self.tests_dtype_identity |= said.tests_dtype_identity


@lru_cache(maxsize=4096)
def is_library(module_name: str | None) -> bool:
    """Is this torch, Lightning, fxmem or Python itself? Their state is not a model's."""
    package = (module_name or "").partition(".")[0]
    return (
        package in ("torch", "fxmem", "lightning", "pytorch_lightning") or package in sys.stdlib_module_names
    )


@lru_cache(maxsize=4096)
def is_trusted(module_name: str | None) -> bool:
    """Is this code whose own globals are no settings of a model?"""
    return is_library(module_name) or (module_name or "").partition(".")[0] == "numpy"


@lru_cache(maxsize=4096)
def is_users(module_name: str | None) -> bool:
    """Is this neither Python's own code nor an installed package's?"""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return not is_trusted(module_name) and not is_installed(file or "")


def home_of(namespace: Any) -> str:
    return namespace.__name__ if isinstance(namespace, types.ModuleType) else namespace.__module__


@lru_cache(maxsize=1024)
def class_references(cls: type) -> References:
    """Return the references of a call to an instance of this class."""
    return _references([base for base in cls.__mro__ if not is_library(base.__module__)], [])


def function_references(function: types.FunctionType, most: int = _MOST_FUNCTIONS) -> References:
    """Not cached: that would keep alive whatever the function's closure holds."""
    return _references([], [function], most=most)


def members_of(namespace: Any) -> Iterable[str]:
    """Return the attributes and methods of one of the user's classes or Python modules."""
    if isinstance(namespace, type):
        return [name for base in _users_bases(namespace) for name in vars(base) if name not in _NOT_RUN]
    return [name for name in vars(namespace) if name[:2] != "__"] if is_users(namespace.__name__) else ()


@lru_cache(maxsize=1024)
def _users_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if is_users(base.__module__)]


@lru_cache(maxsize=4096)
def member_references(namespace: Any, name: str) -> References:
    """Return the references of code that uses one attribute of a class or a Python module."""
    if not isinstance(namespace, type):
        return _references([vars(namespace)], [], [name])
    return _references(_users_bases(namespace), [], [name])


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


def _references(
    own: list[Any],
    queue: list[Any],
    entries: Iterable[str] = ("forward", "__call__"),
    most: int = _MOST_FUNCTIONS,
) -> References:
    result = References()
    seen: set[tuple[int, str]] = set()
    namespaces: list[Any] = []  # the classes and modules that are named, such as a `class Config`

    def follow(owner: Any, name: str, may_be_missing: bool = False) -> None:
        if (id(owner), name) in seen:
            return
        seen.add((id(owner), name))
        variable = Variable(owner, name)
        value = held = variable.get()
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
                result.known.append(held)
            is_followed = isinstance(value, types.FunctionType) and not is_trusted(value.__module__)
            has_state = is_followed and vars(value) and is_users(value.__module__)
            if has_state or not (is_followed or _is_torchs(value)):
                result.unread.append(value)
        elif value is not MISSING or may_be_missing or name in stored:
            result.variables.append(variable)

    def follow_attribute(name: str) -> None:
        for base in own:
            if name in (base if type(base) is dict else vars(base)):
                follow(base, name)

    stored: set[str] = set()
    for entry in entries:
        follow_attribute(entry)
    for position, function in enumerate(queue):
        if position == most:
            result.is_partial = any(is_users(other.__module__) for other in queue[most:])
            break
        if is_library(function.__globals__.get("__name__")):
            if hasattr(function, "__wrapped__"):  # a decorator of torch's around the user's code
                follow(vars(function), "__wrapped__")
            continue
        said = mentions(function.__code__)
        stored = said.stored
        result.add(said)
        read, looks_up = _reads(function.__code__)
        result.read |= read
        result.looks_up |= looks_up and is_users(function.__globals__.get("__name__"))
        result.codes.update(map(id, codes_in(function.__code__)))
        result.unread += (module for module in imported_by(function) if not _is_torchs(module))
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


def _is_torchs(value: Any) -> bool:
    """Is this one of torch's functions, classes or modules? A bound method has an object besides."""
    home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(home).partition(".")[0] == "torch" and not isinstance(value, types.MethodType)


@lru_cache(maxsize=4096)
def _reads(code: types.CodeType) -> tuple[set[str], bool]:
    """Return the names that code does more with than append to, and whether it computes further ones."""
    names, looks_up = set(), False
    for part in codes_in(code):
        steps = [s for s in instructions(part) if s.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
        for index, step in enumerate(steps[:-1]):
            is_read = "FAST" not in step.opname and "STORE" not in step.opname
            if not is_read or not isinstance(step.argval, str) or steps[index + 1].argval == "append":
                continue
            names.add(step.argval)
            if step.argval == "getattr":
                rest = [later.opname for later in steps[index + 2 :] if later.opname != "LOAD_ATTR"]
                looks_up |= rest[0] != "LOAD_CONST" or not rest[1].startswith(
                    ("LOAD_CONST", "PRECALL", "CALL")
                )
    return names, looks_up or not _LOOKUPS.isdisjoint(names)


class ForwardNames(NamedTuple):
    named: set[str]
    stored: set[str]


@lru_cache(maxsize=1024)
def forward_names(cls: type[nn.Module]) -> ForwardNames:
    """Return the attributes that a forward, or a method that it leads to, names and may set."""
    names, stored = ["forward"], set()
    for name in names:
        for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
            if inspect.isfunction(method := vars(base).get(name)):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                said = mentions(code)
                stored |= said.stored
                if "register_buffer" in said.attributes or "setattr" in said.globals:
                    stored |= said.attributes | {text for text in code.co_consts if type(text) is str}
                names += sorted(said.attributes.difference(names, ("__init__",)))
    return ForwardNames(set(names), stored)
