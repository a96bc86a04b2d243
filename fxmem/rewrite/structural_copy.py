"""The structural copy of a model: new modules around the same parameters and buffers."""

from __future__ import annotations

import copy
import enum
import functools
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem._torch.compiler import settings_of
from fxmem._torch.dispatch import CALL_OVERRIDE
from fxmem.capture.sandbox.wrapped_models import is_compiled_in_place
from fxmem.capture.stack_trace import is_installed
from fxmem.errors import InputError, RewriteError
from fxmem.rewrite.forwards import PATCH, Forward
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES
from fxmem.rewrite.state.bytecode_refs import is_library

STATE = "_fxmem"  # the attribute of a rewritten root
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule")
_MUTABLE = (dict, list, set, deque)
_CALLABLES = (types.MethodType, types.FunctionType, functools.partial)


class InPlacePatch:
    """Something that `optimize` sets on the user's own module, and that a copy must not inherit."""

    __slots__ = ()


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise RewriteError("The model is a TorchScript module. Transform the eager one.")
    for path, module in model.named_modules():
        if is_parallel(module):
            raise RewriteError(
                f"{path or 'The model'} is already set up for parallel training. Transform first, then wrap "
                "or shard the result."
            )
        if not path and "OptimizedModule" in _torch_classes(module):
            raise RewriteError("The model is compiled. Transform first, then compile the result.")
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if nn.parameter.is_lazy(tensor):
                full_name = f"{path}.{name}".lstrip(".")
                raise InputError(f"{full_name} is lazy and has no shape yet. Run the model once first.")


def plain_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that a module had before it was rewritten."""
    state = vars(module).get(STATE)
    return type(module) if state is None else state.cls


def is_edited(module: nn.Module) -> bool:
    state, forward = vars(module).get(STATE), vars(module).get("forward")
    if state is not None:
        return state.graphs.edited is not None or state.forward.is_edited
    return isinstance(forward, Forward) and forward.is_edited


def is_parallel(module: nn.Module) -> bool:
    return not _torch_classes(module).isdisjoint(_WRAPPERS)


def _torch_classes(module: nn.Module) -> set[str]:
    return {base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.")}


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes as they would be if fxmem had never changed it."""
    attributes = {key: value for key, value in vars(module).items() if not isinstance(value, InPlacePatch)}
    if type(attributes.get("forward")).__module__.startswith("fxmem."):
        del attributes["forward"]
    if PATCH in attributes:
        attributes["forward"] = attributes.pop(PATCH)
    if attributes.pop(STATE, None) is not None:
        attributes.pop("plan", None)
    attributes.pop(CALL_OVERRIDE, None)
    return attributes


def structural_copy(
    model: nn.Module, root_class: type | None = None, copier: Copier | None = None
) -> tuple[Any, list[str]]:
    """Return a copy without any earlier rewrite, and warnings.

    Each module shares its very tables of parameters and buffers with its original. So both see a buffer that
    is replaced, as `.to()` and many forwards do. Flags and hooks are the copy's own.
    """
    copier, warnings = copier or Copier(), []
    for path, module in model.named_modules():
        where = path or "The model"
        if is_edited(module):
            raise RewriteError(
                "A graph of this model has been edited, and planning or rewriting it again would lose the "
                "edit. Use the original model, which has the same weights."
            )
        if isinstance(module, torch.jit.ScriptModule):
            warnings.append(f"{where} is a TorchScript module, so the original shares its training flag.")
        if STATE in vars(module):
            warnings.append(f"{where} was transformed before. That rewrite is replaced, its casts included.")
    copier.copy_modules(model, root_class)
    for module in filter(is_compiled_in_place, model.modules()):
        copier.copy(module).compile(**settings_of(vars(module)[CALL_OVERRIDE]))
    return copier.copy(model), warnings


class Copier:
    """Copies modules, and whatever leads to one: containers, helper objects, methods and closures.

    All else is shared, so that what a hook or the training loop writes there is seen by both models.
    """

    def __init__(self, pairs: Iterable[tuple[Any, Any]] = ()) -> None:
        self._copies = {id(source): target for source, target in pairs}
        self._to_copy: dict[int, Any] = {}
        self.made: list[tuple[Any, Any]] = []  # the modules, containers and helpers, each with its copy

    def copy_modules(self, model: nn.Module, root_class: type | None = None) -> None:
        """Copy those of a model's modules that have no copy yet."""
        new = [
            (module, own_attributes(module))
            for module in model.modules()
            if id(module) not in self._copies and not isinstance(module, torch.jit.ScriptModule)
        ]
        for module, _ in new:
            self._made(module, object.__new__((module is model and root_class) or plain_class(module)))
        items = [item for _, attributes in new for item in attributes.items()]
        tables = [value for key, value in items if key in private.HOOK_TABLES]
        self.look_into(
            [value for key, value in items if key not in private.MODULE_KEYS],
            [hook for table in tables for hook in table.values() if isinstance(hook, _CALLABLES)],
        )
        for module, attributes in new:
            vars(self.copy(module)).update((key, self.attribute(key, v)) for key, v in attributes.items())

    def attribute(self, name: str, value: Any) -> Any:
        """Return what a module's copy holds for one of its attributes."""
        if name in private.HOOK_TABLES:
            return type(value)(
                (key, private.rebind_hook(self.copy(v), self._copies)) for key, v in value.items()
            )
        if name == private.CHILDREN:
            self._to_copy[id(value)] = value
        return self.copy(value)

    def look_into(self, *groups: Iterable[Any]) -> None:
        """Find out what must be copied of some values. Call this before `copy`."""
        holders: dict[int, list[Any]] = defaultdict(list)
        queue, seen = [(value, False) for group in groups for value in group], set()
        for value, in_helper in queue:
            if type(value) in CONSTANT_TYPES or id(value) in seen or id(value) in self._copies:
                continue
            is_helper = _is_helper(value)
            if is_helper and in_helper and _is_installed(type(value)):  # a library's machinery stays whole
                continue
            seen.add(id(value))
            for part in parts_of(value):
                if type(part) not in CONSTANT_TYPES:
                    holders[id(part)].append(value)
                    # What only a closure holds is its caller's: a hook still appends to the caller's list.
                    if isinstance(part, _CALLABLES) or not isinstance(value, (*_CALLABLES, weakref.ref)):
                        queue.append((part, in_helper or is_helper))
        reached = [key for key in holders if key in self._copies or key in self._to_copy]
        for key in reached:
            for holder in holders.pop(key, ()):
                self._to_copy[id(holder)] = holder
                reached.append(id(holder))

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if id(value) not in self._to_copy:
            return value
        kind = type(value)
        if isinstance(value, _MUTABLE):
            result = self._made(value, copy.copy(value))
            self.refill(result, value)
        elif isinstance(value, (tuple, frozenset)):
            base: Any = tuple if isinstance(value, tuple) else frozenset
            result = base.__new__(kind, map(self.copy, value))
        elif kind is types.MethodType:
            result = types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        elif kind is weakref.ref:
            result = weakref.ref(self.copy(value()))
        elif isinstance(value, functools.partial):
            keywords = {key: self.copy(item) for key, item in value.keywords.items()}
            result = functools.partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
            vars(result).update(vars(value))
        elif kind is types.FunctionType:
            result = self._copy_function(value)
        else:
            result = self._made(value, copy.copy(value))
            vars(result).update({name: self.copy(item) for name, item in vars(value).items()})
        return result

    def refill(self, target: Any, source: Any) -> None:
        """Make one container hold the copies of what another holds."""
        target.clear()
        if isinstance(source, dict):
            for key, item in source.items():
                target[self.copy(key)] = self.copy(item)
        else:
            (target.update if isinstance(target, set) else target.extend)(map(self.copy, source))

    def _made(self, source: Any, target: Any) -> Any:
        self._copies[id(source)] = target
        self.made.append((source, target))
        return target

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        def is_copied(value: Any) -> bool:
            return id(value) in self._copies or id(value) in self._to_copy

        old = function.__closure__ or ()
        cells = tuple(types.CellType() if is_copied(_content(cell)) else cell for cell in old)
        result = types.FunctionType(function.__code__, function.__globals__, None, None, cells or None)
        self._copies[id(function)] = result
        for cell, before in zip(cells, old, strict=True):
            if cell is not before:
                cell.cell_contents = self.copy(before.cell_contents)
        result.__defaults__ = function.__defaults__ and tuple(map(self.copy, function.__defaults__))
        result.__kwdefaults__ = function.__kwdefaults__
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(result, name, getattr(function, name))
        vars(result).update(vars(function))
        return result


def parts_of(value: Any) -> Iterable[Any]:
    """Return what a container, a callable or a helper object holds."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, (*_MUTABLE, tuple, frozenset)):
        return value
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.FunctionType):
        return *map(_content, value.__closure__ or ()), *(value.__defaults__ or ())
    if type(value) is weakref.ref:
        return (value(),)
    return vars(value).values() if _is_helper(value) else ()


def _is_helper(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (nn.Module, torch.Tensor, type, enum.Enum, *_MUTABLE, tuple)):
        return False
    return hasattr(value, "__dict__") and (kind is types.SimpleNamespace or not is_library(kind.__module__))


def _is_installed(cls: type) -> bool:
    return is_installed(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
