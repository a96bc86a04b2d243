"""Guards: what a trace read from its modules and from the process, and whether that still holds."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import gc
import inspect
import logging
import os
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxmem.recipes import Recipe
from fxmem.rewrite.state.bytecode_refs import MISSING, is_library, is_trusted
from fxmem.rewrite.state.snapshots import CONTAINERS, HOLDERS
from fxmem.rewrite.tracer import huggingface

_OPEN_BASES = (object, frozenset, collections.OrderedDict, collections.defaultdict, *CONTAINERS, *HOLDERS)
_FIXED = (str, bytes, int, float, complex, slice, re.Pattern, types.GenericAlias, types.UnionType)


def special_methods(cls: type) -> Iterator[Any]:
    """Python calls these where no code names them."""
    for base in cls.__mro__:
        if not is_trusted(base.__module__):
            yield from (
                item for name, item in vars(base).items() if name[:2] == "__" and inspect.isroutine(item)
            )


def parts_of(value: Any) -> tuple[Any, ...] | None:
    """Return what a wrapper of a function holds; None for any other value."""
    kind = type(value)
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
        return () if getattr(value, "__module__", None) else (value.__self__,)  # a function, or a method
    if kind is staticmethod or kind is classmethod:
        return (value.__func__,)
    if issubclass(kind, property):
        return kind, value.fget
    if kind is functools.cached_property:
        return (value.func,)
    if kind is functools.partial or kind is functools.partialmethod:
        return value.func, value.args, value.keywords
    return None


def is_fixed(value: Any) -> bool:
    """Is this a value that never changes, or whose changes no forward's result shows?"""
    kind = type(value)
    if value is os.environ:  # the watcher sees which of its variables are read
        return True
    if value is MISSING or kind is object or issubclass(kind, (*_FIXED, enum.Enum, logging.Logger)):
        return True
    if huggingface.is_registry(value):
        return True
    package = kind.__module__.partition(".")[0]
    if package == "numpy":
        return callable(value) or any(base.__name__ in ("number", "dtype") for base in kind.__mro__)
    if package == "torch":
        is_operation = callable(value) and not isinstance(value, (nn.Module, torch.jit.ScriptFunction))
        return is_operation or kind in (torch.finfo, torch.iinfo)
    is_descriptor = is_library(package) and hasattr(kind, "__get__")
    return is_descriptor or package in ("typing", "operator", "dataclasses", "inspect")


def is_open(kind: type) -> bool:
    """Does Python see all the state of an instance?"""
    if issubclass(kind, tuple):
        return True
    if is_trusted(kind.__module__) and kind not in _OPEN_BASES and not issubclass(kind, nn.Module):
        return False
    return all(
        base in _OPEN_BASES or type(vars(base).get("__new__")) is not types.BuiltinFunctionType
        for base in kind.__mro__
    )


def runs_own_code(module: nn.Module) -> bool:
    """Is a module's forward that of its class, or one that only turns off a cache before it runs that?"""
    forward: Any = module.__dict__.get("forward")
    if forward is None:
        return True
    recipe = getattr(forward, "recipe", None)
    is_plain = type(recipe) is Recipe and not (recipe.regions or recipe.traces)
    return is_plain and forward.is_bare and forward.own is type(module).forward


ROOT = "self"


class Guards:
    """Collects conditions over the traced module, in the order in which they can be evaluated."""

    def __init__(self) -> None:
        self._lines: dict[str, bool] = {}  # to whether it may differ while the graph stays the same
        self._names: dict[str, str] = {}
        self._constants: dict[str, Any] = {}
        # While set, conditions only forestall a runtime assert. A graph with no fallback runs without them.
        self.precaution = False

    def name(self, expression: str) -> str:
        """Return a variable that holds the value of an expression."""
        if expression not in self._names:
            self._names[expression] = f"v{len(self._names)}"
            self._lines[f"{self._names[expression]} = {expression}"] = False
        return self._names[expression]

    def constant(self, value: Any) -> str:
        for name, other in self._constants.items():
            if other is value:
                return name
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def require(self, condition: str, passing: bool = False) -> None:
        """Add a condition; a `passing` one, such as a training flag, says nothing about the model's code."""
        self._lines[f"if {'cautious and ' * self.precaution}not ({condition}): return False"] = passing

    def compile(self, with_passing: bool) -> Callable[..., bool]:
        lines = [line for line, passing in self._lines.items() if with_passing or not passing]
        source = "\n    ".join([f"def guard({ROOT}, cautious=True):", *lines, "return True"])
        namespace = dict(self._constants)
        exec(compile(source, "<fxmem guard>", "exec"), namespace)
        return namespace["guard"]


@dataclass(eq=False, slots=True)
class Ambient:
    """Context variables, environment variables and functions under `lru_cache`, each with what it held."""

    context: dict[contextvars.ContextVar[Any], Any] = field(default_factory=dict)
    environment: dict[str, str | None] = field(default_factory=dict)
    caches: dict[Any, list[Any]] = field(default_factory=dict)

    def changed(self) -> bool:
        return (
            any(context_value(variable) is not value for variable, value in self.context.items())
            or any(os.environ.get(name) != text for name, text in self.environment.items())
            or any({*map(id, held)} - {*map(id, held_by(cache))} for cache, held in self.caches.items())
        )


def context_value(variable: contextvars.ContextVar[Any]) -> Any:
    value = variable.get(MISSING)
    return MISSING if huggingface.is_idle(variable, value) else value


def held_by(cache: Any) -> list[Any]:
    """`lru_cache` shows what it holds only to the garbage collector."""
    held = [item for item in gc.get_referents(cache) if item is not vars(cache)]
    if cache.cache_parameters()["maxsize"] is None:
        return [result for table in held if type(table) is dict for result in table.values()]

    def is_index(item: Any) -> bool:
        return type(item) is dict and any(type(link).__name__ == "_lru_list_elem" for link in item.values())

    return [item for item in held if not is_index(item)] if cache.cache_info().currsize else []
