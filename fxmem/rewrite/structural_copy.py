"""The structural copy of a model: new modules around the same parameters and buffers."""

from __future__ import annotations

import copy
import functools
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem.errors import InputError, RewriteError
from fxmem.rewrite.forwards import PATCH
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES, leaves
from fxmem.rewrite.state.bytecode_refs import is_library

STATE = "_fxmem"  # the attribute of a rewritten root
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule")


class InPlacePatch:
    """Something that `optimize` sets on the user's own module, and that a copy must not inherit."""

    __slots__ = ()


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise RewriteError("The model is a TorchScript module. Transform the eager one.")
    for path, module in model.named_modules():
        names = {base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.")}
        if names.intersection(_WRAPPERS):
            raise RewriteError(
                f"{path or 'The model'} is already set up for parallel training. Transform first, then wrap "
                "or shard the result."
            )
        if "OptimizedModule" in names and not path:
            raise RewriteError("The model is compiled. Transform first, then compile the result.")
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if nn.parameter.is_lazy(tensor):
                full_name = f"{path}.{name}".lstrip(".")
                raise InputError(f"{full_name} is lazy and has no shape yet. Run the model once first.")


def plain_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that a module had before it was rewritten."""
    state = vars(module).get(STATE)
    return type(module) if state is None else state.cls


def structural_copy(model: nn.Module, root_class: type | None = None) -> tuple[Any, list[str]]:
    """Return a copy without any earlier rewrite, and warnings.

    Each module shares its very tables of parameters and buffers with its original. So both see a buffer that
    is replaced, as `.to()` and many forwards do. Flags, hooks and containers are the copy's own.
    """
    originals = dict(model.named_modules())
    copies: dict[int, Any] = {
        id(module): object.__new__(root_class or plain_class(model) if not path else plain_class(module))
        for path, module in originals.items()
        if not isinstance(module, torch.jit.ScriptModule)
    }
    helpers = {
        id(value): value
        for module in originals.values()
        for value in vars(module).values()
        if _holds_module(value, copies)
    }
    copies.update((key, copy.copy(helper)) for key, helper in helpers.items())
    rebinder, warnings = _Rebinder(copies), []
    for key, helper in helpers.items():
        vars(copies[key]).update((name, rebinder.rebind(item)) for name, item in vars(helper).items())
    for path, module in originals.items():
        where = path or "The model"
        if id(module) not in copies:
            warnings.append(f"{where} is a TorchScript module, so the original shares its training flag.")
            continue
        attributes = {k: v for k, v in vars(module).items() if not isinstance(v, InPlacePatch)}
        if type(attributes.get("forward")).__module__.startswith("fxmem."):
            del attributes["forward"]
        if PATCH in attributes:
            attributes["forward"] = attributes.pop(PATCH)
        if attributes.pop(STATE, None) is not None:
            attributes.pop("plan", None)
            warnings.append(f"{where} was transformed before. That rewrite is replaced, its casts included.")
        if attributes.pop(private.COMPILED_CALL, None) is not None:
            warnings.append(f"{where} was compiled in place. Its copy is not: compile the result.")
        vars(copies[id(module)]).update(
            (key, value if key in private.TENSOR_TABLES else rebinder.rebind(value))
            for key, value in attributes.items()
        )
    return copies[id(model)], warnings


def _holds_module(value: Any, modules: dict[int, Any]) -> bool:
    """Is this a helper object through which a forward could call the original's modules?"""
    if type(value) in CONSTANT_TYPES or isinstance(value, (nn.Module, torch.Tensor, type)):
        return False
    if is_library(type(value).__module__) and not isinstance(value, types.SimpleNamespace):
        return False
    return any(id(leaf) in modules for leaf in leaves(dict(getattr(value, "__dict__", {}))))


class _Rebinder:
    """Copies containers and callables so that they name the new modules. Other objects are shared."""

    def __init__(self, modules: dict[int, Any]) -> None:
        self._modules = modules
        self._done: dict[int, Any] = {}

    def rebind(self, value: Any) -> Any:
        kind = type(value)
        if kind in CONSTANT_TYPES:
            return value
        if id(value) in self._modules:
            return self._modules[id(value)]
        if id(value) in self._done:
            return self._done[id(value)]
        if kind in (dict, OrderedDict, defaultdict):
            result = self._done[id(value)] = value.copy()
            for key, item in value.items():
                result[key] = self.rebind(item)
            return result
        if kind in (list, set, deque):
            result = self._done[id(value)] = copy.copy(value)
            result.clear()
            (result.update if kind is set else result.extend)(map(self.rebind, value))
            return result
        if kind is tuple:
            return tuple(map(self.rebind, value))
        if kind is types.MethodType and id(value.__self__) in self._modules:
            return types.MethodType(self.rebind(value.__func__), self._modules[id(value.__self__)])
        if kind is functools.partial and self._names_module(value):
            result = functools.partial(
                self.rebind(value.func), *self.rebind(value.args), **self.rebind(value.keywords)
            )
            vars(result).update(vars(value))
            return result
        if kind is types.FunctionType and self._names_module(value):
            return self._rebind_function(value)
        return private.rebind_hook(value, self._modules)

    def _names_module(self, value: Any, depth: int = 3) -> bool:
        if isinstance(value, types.MethodType):
            return id(value.__self__) in self._modules
        if isinstance(value, functools.partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, types.FunctionType):
            parts = [*map(_content, value.__closure__ or ()), *(value.__defaults__ or ())]
        else:
            return id(value) in self._modules
        return depth > 0 and any(self._names_module(part, depth - 1) for part in parts)

    def _rebind_function(self, function: types.FunctionType) -> types.FunctionType:
        """Only the cells that name a module are new: a hook still appends to its caller's list."""
        old = function.__closure__ or ()
        cells = tuple(types.CellType() if self._names_module(_content(cell)) else cell for cell in old)
        result = types.FunctionType(function.__code__, function.__globals__, None, None, cells or None)
        self._done[id(function)] = result
        for cell, before in zip(cells, old, strict=True):
            if cell is not before:
                cell.cell_contents = self.rebind(before.cell_contents)
        result.__defaults__ = function.__defaults__ and tuple(
            self.rebind(item) if self._names_module(item) else item for item in function.__defaults__
        )
        result.__kwdefaults__ = function.__kwdefaults__
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(result, name, getattr(function, name))
        vars(result).update(vars(function))
        return result


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
