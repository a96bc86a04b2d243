"""What forward code gets in place of its module while it is traced.

A module proxy reads from the real object and notes each reading as a guard. It never writes, so tracing
leaves the model as it is and patches nothing.
"""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem.graph import is_within
from fxmem.rewrite.state.arg_spec import is_constant
from fxmem.rewrite.state.bytecode_refs import (
    MISSING,
    forward_names,
    function_references,
    is_library,
    namespace_references,
)
from fxmem.rewrite.tracer import huggingface
from fxmem.rewrite.tracer.graph_builder import GraphBuilder
from fxmem.rewrite.tracer.guards import Guards
from fxmem.rewrite.tracer.helper_functions import intercepting, is_helper
from fxmem.rewrite.tracer.proxy import Untraceable
from fxmem.rewrite.tracer.reachable_values import Reach

_TABLES = (private.PARAMETERS, private.BUFFERS, private.CHILDREN)
_NAMESPACES = ("SimpleNamespace", "Namespace")


@dataclass(eq=False)
class Proxied:
    """The object behind a module proxy."""

    reader: Reader
    real: Any
    variable: str  # its name in the guard
    path: str | None  # of a module, from the traced one
    read: dict[str, Any] = field(default_factory=dict)
    target: str | None = None  # of a `get_attr` node, for an object that a module's attribute holds


def subject_of(module_proxy: Any) -> Proxied:
    return object.__getattribute__(module_proxy, "subject")


class ModuleProxy:
    """Passes for an instance of the real object's class, to `isinstance` and `super` too."""

    def __getattribute__(self, name: str) -> Any:
        subject = subject_of(self)
        if name == "__class__":
            return subject.reader.class_of(subject)
        subject.reader.check_settled(subject, name)
        if name not in subject.read:
            declared = inspect.getattr_static(type(subject.real), name, None)
            if isinstance(declared, (property, types.FunctionType)):
                subject.reader.class_of(subject)
                subject.reader.reach.admit(declared)
            if isinstance(declared, property) and subject.path is not None:
                return subject.reader.intercepted(declared.__get__(self))
            with subject.reader.builder.running():
                subject.read[name] = subject.reader.attribute(self, name, declared)
        if subject.read[name] is MISSING:
            raise AttributeError(name)
        return subject.read[name]

    def __setattr__(self, name: str, value: Any) -> None:
        subject = subject_of(self)
        subject.reader.store(subject, name, value)

    def __delattr__(self, name: str) -> NoReturn:
        raise Untraceable(f"it deletes the attribute `{name}`")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        subject = subject_of(self)
        if subject.path is None:
            return _special(self, "__call__")(*args, **kwargs)
        return subject.reader.call_module(self, args, kwargs)

    def __bool__(self) -> bool:
        kind = type(subject_of(self).real)
        if hasattr(kind, "__bool__"):
            return _special(self, "__bool__")()
        return not hasattr(kind, "__len__") or len(self) > 0

    def __len__(self) -> int:
        return _special(self, "__len__")()

    def __iter__(self) -> Any:
        return _special(self, "__iter__")()

    def __getitem__(self, key: Any) -> Any:
        return _special(self, "__getitem__")(key)

    def __contains__(self, key: Any) -> bool:
        return _special(self, "__contains__")(key)

    def __eq__(self, other: object) -> bool:
        if type(subject_of(self).real).__eq__ is not object.__eq__:
            raise Untraceable("it compares a helper object")
        return self is other

    __hash__ = object.__hash__


def _special(module_proxy: ModuleProxy, name: str) -> Any:
    return types.MethodType(getattr(module_proxy.__class__, name), module_proxy)


@functools.lru_cache(maxsize=1024)
def _proxy_type(cls: type) -> type:
    """`type(self)` cannot be faked; this gives it the name and the `forward` that wrappers look for."""
    return type(cls.__name__, (ModuleProxy,), {"forward": getattr(cls, "forward", None)})


class Reader:
    """Hands out module proxies for one trace."""

    def __init__(
        self,
        builder: GraphBuilder,
        guards: Guards,
        reach: Reach,
        call_module: Callable[..., Any],
        call_helper: Callable[..., Any],
    ) -> None:
        self.builder, self.reach, self.call_module = builder, reach, call_module
        self._call_helper = call_helper
        self.called: list[str] = []  # the children that a new trace has called without looking inside
        self._unset: set[tuple[Proxied, str]] = set()  # inferred settings that were shown as None
        self._guards, self._meet = guards, reach.meet
        self._tensors: dict[str, Any] = {}
        self._proxies: dict[str, ModuleProxy] = {}
        self._lent: list[tuple[Any, list[Any]]] = []

    def module_proxy(self, real: Any, variable: str, path: str | None) -> ModuleProxy:
        if variable not in self._proxies:
            module_proxy: ModuleProxy = object.__new__(_proxy_type(type(real)))  # type: ignore[arg-type]
            object.__setattr__(module_proxy, "subject", Proxied(self, real, variable, path))
            self._proxies[variable] = module_proxy
            self.reach.admit(type(real))
        return self._proxies[variable]

    def class_of(self, subject: Proxied) -> type:
        """A child that is only called may be replaced by any other; one whose class matters may not."""
        if subject.path:
            self._guards.require(
                f"isinstance({subject.variable}, {self._guards.constant(type(subject.real))})"
            )
        return type(subject.real)

    def check_settled(self, subject: Proxied, name: str) -> None:
        """Guards are read before the call, so they miss what a child leaves behind, such as a loss."""
        if subject.path is None or not self.called:
            return
        cls: Any = type(subject.real)
        names, value = forward_names(cls), vars(subject.real).get(name)
        is_set = name in names.stored and any(is_within(subject.path, path) for path in self.called)
        is_collector = "clear" in names.named and type(value) in (list, dict, OrderedDict, set) and not value
        if is_set or is_collector:
            raise Untraceable(f"it reads `{name}`, which a child's call may change")

    def intercepted(self, value: Any) -> Any:
        """Return what traced code gets for a value: in a coarse trace, the tracer sees calls of helpers."""
        is_seen = self.builder.coarse and is_helper(value)
        return functools.partial(self._call_helper, value) if is_seen else value

    def method(self, function: Any) -> Any:
        """Return what runs in place of a method."""
        if not self.builder.coarse:
            return function
        with self.builder.running():
            return intercepting(function, self._call_helper)

    def argument(self, value: Any) -> Any:
        """Return what a leaf function gets for an object that a module holds, such as its config."""
        if not issubclass(type(value), ModuleProxy) or (target := subject_of(value).target) is None:
            return value
        return self.builder.attribute(target, subject_of(value).real)

    def store(self, subject: Proxied, name: str, value: Any) -> None:
        """Let code store a setting that its first call infers. The graph infers it in every call, so it
        holds both before that call and after it."""
        if (subject, name) not in self._unset or type(value) is not str:
            raise Untraceable(f"it sets the attribute `{name}`")
        assert subject.target is not None
        self._unset.remove((subject, name))
        self._guards.require(f"{subject.variable}.{name} in (None, {value!r})")
        self.builder.effect(setattr, self.builder.attribute(subject.target, subject.real), name, value)
        subject.read[name] = value

    def finish(self) -> None:
        for subject, name in self._unset:
            self._guards.require(f"{subject.variable}.{name} is None")

    def check_containers(self) -> None:
        """Code gets copies of a module's containers, so a change to one would be lost."""
        for container, contents in self._lent:
            now = _contents(container)
            if len(now) != len(contents) or any(a is not b for a, b in zip(now, contents, strict=False)):
                raise Untraceable(f"it changes a {type(container).__name__} that the module holds")

    def attribute(self, module_proxy: ModuleProxy, name: str, declared: Any) -> Any:
        subject, guards = subject_of(module_proxy), self._guards
        real, owner, path = subject.real, subject.variable, subject.path
        if name == "__dict__" or (name == "forward" and path):
            raise Untraceable(f"it uses `{name}` of a module directly")
        if isinstance(declared, types.FunctionType) and name not in getattr(real, "__dict__", ()):
            if path is not None and name != "forward":
                guards.require(f"{name!r} not in {owner}.__dict__")
            if path is not None and self.builder.coarse and huggingface.is_leaf(declared):
                bound = self.builder.attribute(f"{path}.{name}".lstrip("."), getattr(real, name))
                return lambda *args, **kwargs: self.builder.operation("__call__", (bound, *args), kwargs)
            if (path is None or path) and not self.builder.coarse:
                self._meet(function_references(declared))
            return types.MethodType(self.method(declared), module_proxy)
        if self.builder.coarse and subject.target is not None and huggingface.is_inferred(real, name):
            self._unset.add((subject, name))
            return None
        if path is not None:
            prefix = f"{path}." if path else ""
            if name == "training":
                training = self.builder.ask(lambda: real.training, True, example_needed=False)
                guards.require(f"{owner}.training == {bool(training)}", passing=True)
                return training
            if name in _TABLES:
                guards.require(f"tuple({owner}.{name}) == {guards.constant(tuple(vars(real)[name]))}")
                return self._lend({key: getattr(module_proxy, key) for key in vars(real)[name]})
            for table in _TABLES:
                if name in vars(real)[table]:
                    expression = f"{owner}.{table}.get({name!r}, {guards.constant(MISSING)})"
                    return self._wrap(vars(real)[table][name], expression, prefix + name)
        expression = f"getattr({owner}, {name!r}, {guards.constant(MISSING)})"
        value = getattr(real, name, MISSING)
        is_own_tensor = path is not None and isinstance(value, torch.Tensor) and name in vars(real)
        wrapped = self._wrap(value, expression, prefix + name if is_own_tensor else None)
        if path is not None and issubclass(type(wrapped), ModuleProxy) and name in vars(real):
            subject_of(wrapped).target = prefix + name
        return wrapped

    def _wrap(self, value: Any, expression: str, path: str | None = None) -> Any:
        guards, kind = self._guards, type(value)
        name = guards.name(expression)
        if isinstance(value, (type, types.ModuleType, enum.Enum)) or inspect.isroutine(value):
            self.reach.admit(value, named=True)
        if isinstance(value, nn.Module) and path is None:  # no child, so it is traced through like a helper
            guards.require(f"type({name}) is {guards.constant(kind)}")
            return self.module_proxy(value, name, None)
        if isinstance(value, (torch.Tensor, nn.Module)):
            if path is None or '"' in path or "\\" in path:
                raise Untraceable(f"it uses a {kind.__name__} that no attribute of the module names")
            if isinstance(value, nn.Module):
                guards.require(f"isinstance({name}, {guards.constant(nn.Module)})")
                return self.module_proxy(value, name, path)
            guards.require(f"isinstance({name}, {guards.constant(torch.Tensor)})")
            if path not in self._tensors:
                self._tensors[path] = self.builder.source("get_attr", path, value)
            return self._tensors[path]
        if value is None or value is MISSING or kind is bool or isinstance(value, (type, types.ModuleType)):
            if isinstance(value, (type, types.ModuleType)):
                self._meet(namespace_references(value))
            guards.require(f"{name} is {guards.constant(value)}")
            return value
        if inspect.isroutine(value):
            if not isinstance(getattr(value, "__self__", None), (type(None), type, types.ModuleType)) or (
                kind is types.MethodType
            ):
                raise Untraceable("it calls a bound method that an attribute holds")
            if isinstance(value, types.FunctionType):
                self._meet(function_references(value))
            guards.require(f"{name} is {guards.constant(value)}")
            return value
        guards.require(f"type({name}) is {guards.constant(kind)}")
        if is_constant(value) or (kind.__module__ == "numpy" and isinstance(value, float)):
            guards.require(f"{name} == {guards.constant(value)}")
            return value if is_constant(value) else float(value)
        if kind in (list, tuple):
            guards.require(f"len({name}) == {len(value)}")
            return self._lend(kind(self._wrap(item, f"{name}[{i}]") for i, item in enumerate(value)))
        if kind in (dict, OrderedDict) and all(type(key) in (str, int) for key in value):
            guards.require(f"tuple({name}) == {guards.constant(tuple(value))}")
            return self._lend(
                kind((key, self._wrap(item, f"{name}[{key!r}]")) for key, item in value.items())
            )
        if kind is set and all(map(is_constant, value)):
            guards.require(f"{name} == {guards.constant(frozenset(value))}")
            return self._lend(set(value))
        if kind is functools.partial:
            function, args, keywords = (
                self._wrap(getattr(value, part), f"{name}.{part}") for part in ("func", "args", "keywords")
            )
            return functools.partial(function, *args, **keywords)
        if is_library(kind.__module__) and kind.__name__ not in _NAMESPACES:
            raise Untraceable(f"it uses a {kind.__name__}")
        return self.module_proxy(value, name, None)

    def _lend(self, container: Any) -> Any:
        self._lent.append((container, _contents(container)))
        return container


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
