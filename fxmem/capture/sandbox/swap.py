"""Swap the tensors of a model, a batch and an optimizer for others, and afterwards put everything back.

The swap is in place, so hooks, patched forwards and closures that name the user's objects see it too.
Every container and helper object that can be reached is remembered, whether or not it holds a tensor.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import dis
import functools
import random
import sys
import types
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from fxmem._torch import dispatch
from fxmem._utils.units import MIB
from fxmem.capture.stack_trace import is_users
from fxmem.capture.tensors import subclasses
from fxmem.errors import InputError
from fxmem.graph import Category

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_CONTAINERS = (dict, list, deque, set)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
_STATEFUL = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_HELPER_DEPTH = 4  # objects within objects; beyond that lie trainers, datasets and loggers
_MOST_SEARCHED = 1000  # entries; a longer container that a step names is data, with no running totals in it


@dataclass(frozen=True)
class Role:
    """What a tensor is to the step."""

    category: Category
    name: str
    module: str | None = None
    on_host: bool = False
    quantized: bool = False

    @property
    def takes_dtype(self) -> bool:
        return not (self.on_host or self.quantized)


@dataclass(frozen=True)
class _Variable:
    """A name in a module's globals or, with no name, a closure's cell."""

    holder: Any
    name: str | None = None

    def get(self) -> Any:
        with contextlib.suppress(KeyError, ValueError):  # a builtin, or not assigned yet
            return self.holder.cell_contents if self.name is None else self.holder[self.name]

    def set(self, item: Any) -> None:
        if self.name is None:
            self.holder.cell_contents = item
        else:
            self.holder[self.name] = item


class Sandbox:
    """Remembers what it visits, and replaces the tensors in it by `convert(tensor, role)`."""

    def __init__(
        self,
        convert: Callable[[torch.Tensor, Role], torch.Tensor],
        convert_generator: Callable[[torch.Generator], torch.Generator] = lambda generator: generator,
    ) -> None:
        self._convert = convert
        self._convert_generator = convert_generator
        self._generators: dict[int, tuple[Any, Callable[[], Any]]] = {}  # by id: replacement, rewinding
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor, Any]] = {}  # original, stand-in, its grad
        self._seen: dict[int, Any] = {}
        self._saved: list[tuple[Any, list[Any]]] = []
        self._variables: list[_Variable] = []
        self._named: list[tuple[_Variable, Any]] = []  # with what each held
        self._named_containers: dict[int, tuple[Any, list[Any]]] = {}
        self._rebound: list[tuple[_Variable, torch.Tensor]] = []
        self.roles: dict[int, Role] = {}  # by id of the replacement
        self.optimizers: list[torch.optim.Optimizer] = []

    def take_module(self, root: nn.Module, *, is_model: bool = False) -> None:
        modules = [(path, module) for path, module in root.named_modules() if id(module) not in self._seen]
        for path, module in modules:
            if isinstance(module, torch.jit.ScriptModule):
                raise InputError(f"{path or 'The model'} is a TorchScript module. Pass the eager one.")
            self._seen[id(module)] = module
        # Registered tensors go first, so that a plain attribute that repeats one does not name it.
        for path, module in modules:
            prefix = (f"{path}." if path else "") if is_model else f"{type(module).__name__}."
            for tensors, category in zip(
                dispatch.own_tensors(module), (Category.PARAMETERS, Category.BUFFERS), strict=True
            ):
                if self._remember(tensors):
                    for name, tensor in tensors.items():
                        if tensor is not None:
                            tensors[name] = self._tensor(
                                tensor, Role(category, prefix + name, path if is_model else None)
                            )
        for path, module in modules:
            self._visit(vars(module), Role(Category.BUFFERS, path, path if is_model else None), _HELPER_DEPTH)

    def take_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) in self._seen:
            return
        self._seen[id(optimizer)] = optimizer
        self.optimizers.append(optimizer)
        kind = type(optimizer).__name__
        quantized = any(
            c.__module__.startswith(subclasses.QUANTIZING_LIBRARIES) for c in type(optimizer).__mro__
        )
        state = list(optimizer.state.items())
        self._remember(optimizer.state)
        optimizer.state.clear()
        on_device: set[int] = set()
        for group in optimizer.param_groups:
            self._visit(group["params"], Role(Category.PARAMETERS, f"parameter of {kind}"), 1)
            if group.get("fused") or group.get("capturable"):
                on_device.update(map(id, group["params"]))
        for key, entry in state:
            owner = self._tensors[id(key)][1] if id(key) in self._tensors else key
            optimizer.state[owner] = entry
            if isinstance(entry, dict) and self._remember(entry):
                for name, item in entry.items():
                    counter = isinstance(item, torch.Tensor) and name == "step" and id(owner) not in on_device
                    entry[name] = self._visit(
                        item,
                        Role(Category.OPTIMIZER, f"{kind} {name}", on_host=counter, quantized=quantized),
                        1,
                    )
        self._visit(vars(optimizer), None, 2)

    def take_data(self, data: Any, name: str) -> Any:
        """Return a batch, or a target, with its tensors replaced."""
        return self._visit(data, Role(Category.INPUTS, name), _HELPER_DEPTH)

    def take_function(self, function: Any, depth: int = 2) -> None:
        """Take the modules, optimizers, schedulers and scalers that a loss or a step names."""
        if isinstance(function, _STATEFUL) or _rewinding(function):
            self._visit(function, None, 2)
        elif isinstance(function, functools.partial):
            for item in (function.func, *function.args, *function.keywords.values()):
                self.take_function(item, depth)
        elif isinstance(function, types.MethodType):
            self._visit(function.__self__, None, 2)
            self.take_function(function.__func__, depth)
        elif isinstance(function, types.FunctionType) and depth:
            variables = [_Variable(function.__globals__, name) for name in _globals_of(function.__code__)]
            variables += map(_Variable, function.__closure__ or ())
            self._variables += variables
            for item in (*(variable.get() for variable in variables), *(function.__defaults__ or ())):
                self.take_function(item, depth - 1)
            for variable in variables if is_users(function.__code__.co_filename) else ():
                self._watch_variable(variable)
        elif depth == 2 and callable(function):
            self._visit(function, None, 2)

    def take_named_tensors(self) -> None:
        """Also replace the tensors that the functions taken so far name as globals or in closures."""
        for variable in self._variables:
            tensor = variable.get()
            if isinstance(tensor, torch.Tensor):
                self._rebind(variable, tensor)

    def restore(self) -> None:
        """Undo every change."""
        for container, contents in self._named_containers.values():
            before = set(map(id, contents))
            if any(id(entry) not in before and _holds_tensor(entry) for entry in _contents(container)):
                _refill(container, contents)
        for variable, item in reversed(self._named):
            if variable.get() is not item and _holds_tensor(variable.get()):
                variable.set(item)
        for container, contents in reversed(self._saved):
            _refill(container, contents)
        for variable, tensor in reversed(self._rebound):
            variable.set(tensor)
        for original, _, grad in self._tensors.values():
            if original.is_leaf and original.grad is not grad:
                original.grad = grad
        for _, rewind in self._generators.values():
            rewind()
        for held in (self._saved, self._tensors, self._generators, self._seen, self.optimizers):
            held.clear()
        self._variables, self._rebound, self._named, self._named_containers = [], [], [], {}

    def _watch_variable(self, variable: _Variable) -> None:
        """Be ready to take back the tensors that a step leaves in a variable, or in what it holds."""
        item = variable.get()
        self._named.append((variable, item))
        if _is_total(item):
            self._rebind(variable, item)
        self._watch(item, 3)

    def _watch(self, item: Any, depth: int) -> None:
        if type(item) in _ATOMS or isinstance(item, torch.Tensor) or callable(item) or not depth:
            return
        container = vars(item) if _is_helper(item) and not isinstance(item, _CONTAINERS) else item
        known = id(container) in self._seen or id(container) in self._named_containers
        if known or not isinstance(container, _CONTAINERS):
            return
        contents = _contents(container)
        self._named_containers[id(container)] = container, contents
        if len(contents) > _MOST_SEARCHED or isinstance(container, set):
            return
        base = _base(container)
        for key, entry in list(
            base.items(container) if isinstance(container, dict) else enumerate(container)
        ):
            if _is_total(entry):
                base.__setitem__(container, key, self._outsider(entry))
            self._watch(entry, depth - 1)

    def _outsider(self, tensor: torch.Tensor) -> torch.Tensor:
        role = Role(Category.INPUTS, "tensor from outside the model", on_host=tensor.is_cpu)
        return self._tensor(tensor, role)

    def _rebind(self, variable: _Variable, tensor: torch.Tensor) -> None:
        self._rebound.append((variable, tensor))
        variable.set(self._outsider(tensor))

    def _tensor(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        if id(tensor) in self.roles:
            return tensor
        if id(tensor) not in self._tensors:
            if nn.parameter.is_lazy(tensor):
                raise InputError(f"{role.name} is lazy and has no shape yet. Run the model once first.")
            if role.quantized and dispatch.is_wrapper_subclass(tensor):
                replacement = subclasses.rewrapped(tensor, lambda inner: self._tensor(inner, role))
            else:
                replacement = self._convert(tensor, role)
            self._tensors[id(tensor)] = (tensor, replacement, tensor.grad if tensor.is_leaf else None)
            self.roles[id(replacement)] = role
        return self._tensors[id(tensor)][1]

    def _remember(self, container: Any) -> bool:
        if id(container) in self._seen:
            return False
        self._seen[id(container)] = container
        self._saved.append((container, _contents(container)))
        return True

    def _visit(self, item: Any, role: Role | None, depth: int) -> Any:
        """Return `item` or its replacement. With no `role`, only tensors already replaced are swapped."""
        if type(item) in _ATOMS:
            return item
        if isinstance(item, torch.Tensor):
            if role is None:
                return self._tensors[id(item)][1] if id(item) in self._tensors else item
            return self._tensor(item, role)
        if isinstance(item, tuple):
            entries = [self._visit(entry, role, depth) for entry in item]
            if isinstance(item, PackedSequence):
                entries[1] = item.batch_sizes  # kernels read it through its data pointer
            if all(new is old for new, old in zip(entries, item, strict=True)):
                return item
            return tuple.__new__(type(item), entries) if hasattr(item, "_fields") else type(item)(entries)
        if id(item) in self._seen:
            return item
        if isinstance(item, nn.Module):
            self.take_module(item)
        elif isinstance(item, torch.optim.Optimizer):
            self.take_optimizer(item)
        elif isinstance(item, _CONTAINERS):
            self._remember(item)
            self._visit_entries(item, role, depth)
            if type(item) not in (dict, list, OrderedDict) and hasattr(item, "__dict__"):
                self._visit(vars(item), role, depth)
        elif isinstance(item, types.MethodType):
            self._visit(item.__self__, None, depth)
        elif depth and isinstance(item, functools.partial):
            self._visit((item.func, *item.args, *item.keywords.values()), None, depth - 1)
        elif (rewind := _rewinding(item)) is not None:
            if id(item) not in self._generators:
                is_torchs = isinstance(item, torch.Generator)
                self._generators[id(item)] = self._convert_generator(item) if is_torchs else item, rewind
            return self._generators[id(item)][0]
        elif depth and _is_helper(item):
            self._seen[id(item)] = item
            is_batch = role is not None and role.category is Category.INPUTS
            self._visit(vars(item), role if is_batch else None, depth - 1)
        return item

    def _visit_entries(self, container: Any, role: Role | None, depth: int) -> None:
        if isinstance(container, set) or not _contents(container):
            return
        base = _base(container)
        for key, entry in list(
            base.items(container) if isinstance(container, dict) else enumerate(container)
        ):
            if type(entry) in _ATOMS:
                continue
            named = role
            if role is not None and (isinstance(entry, torch.Tensor) or role.category is Category.INPUTS):
                named = replace(role, name=f"{role.name}.{key}" if role.name else str(key))
            new = self._visit(entry, named, depth)
            if new is not entry:
                base.__setitem__(container, key, new)


def _is_total(item: Any) -> bool:
    """Say whether `total += loss` could tie this real tensor to the step's graph."""
    return (
        type(item) is torch.Tensor and item.dim() == 0 and item.is_floating_point() and not item.requires_grad
    )


def _holds_tensor(item: Any, depth: int = 3) -> bool:
    if isinstance(item, torch.Tensor):
        return True
    if not depth or not isinstance(item, (tuple, *_CONTAINERS)):
        return False
    return any(_holds_tensor(entry, depth - 1) for entry in _contents(item))


def _globals_of(code: types.CodeType) -> list[str]:
    """Return the global names that a function, or one defined inside it, reads or sets."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return list(dict.fromkeys(names + [name for item in inner for name in _globals_of(item)]))


def _rewinding(item: Any) -> Callable[[], Any] | None:
    """For a generator, a small NumPy array or a dataclass with slots, return what puts it back as it is."""
    if isinstance(item, torch.Generator):
        saved = item.clone_state()  # its state as a tensor would count in a measurement
        return lambda: item.set_state(saved.get_state())
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return functools.partial(item.setstate, item.getstate())
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None and isinstance(item, numpy_random.RandomState):
        return functools.partial(item.set_state, item.get_state(legacy=False))
    if numpy_random is not None and isinstance(item, numpy_random.Generator):
        return functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    numpy = sys.modules.get("numpy")
    if numpy is not None and type(item) is numpy.ndarray and item.flags.writeable and item.nbytes <= MIB:
        return functools.partial(numpy.copyto, item, item.copy())
    if dataclasses.is_dataclass(item) and not hasattr(item, "__dict__"):
        held = [(f.name, getattr(item, f.name)) for f in dataclasses.fields(item) if hasattr(item, f.name)]
        return functools.partial(_set_fields, item, held)
    return None


def _set_fields(item: Any, fields: list[tuple[str, Any]]) -> None:
    for name, value in fields:
        object.__setattr__(item, name, value)  # it may be frozen


def _is_helper(item: Any) -> bool:
    """Say whether an object holds plain state. The standard library's locks, queues and loggers do not."""
    if isinstance(item, (type, types.ModuleType)) or not isinstance(getattr(item, "__dict__", None), dict):
        return False
    return (
        isinstance(item, _RECORDS)
        or str(type(item).__module__).partition(".")[0] not in sys.stdlib_module_names
    )


def _base(container: Any) -> Any:
    """Return the built-in class of a container, whose methods bypass a subclass's checks."""
    return next(base for base in (OrderedDict, dict, list, deque, set) if isinstance(container, base))


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        items = OrderedDict.items(container) if isinstance(container, OrderedDict) else dict.items(container)
        return [part for pair in items for part in pair]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(a is b for a, b in zip(now, contents, strict=True)):
        return
    base = _base(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, entry in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, entry)
    else:
        (base.update if base is set else base.extend)(container, contents)
