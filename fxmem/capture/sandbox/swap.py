"""Swap the tensors of a model, a batch and an optimizer for others, and afterwards put everything back.

The swap is in place, so hooks, patched forwards and closures that name the user's objects see it too.
Everything that the step can reach is remembered, whether or not it holds a tensor.
"""

from __future__ import annotations

import contextlib
import functools
import io
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from fxmem._torch import dispatch
from fxmem._torch import sandbox as private
from fxmem._utils.bytecode import Variable
from fxmem._utils.pytree import map_leaves, named_tensors
from fxmem.capture.sandbox import files
from fxmem.capture.sandbox.reachable import ATOMS, BASES, CONTAINERS, RECORDS, Entry, Reachable, base_of
from fxmem.capture.sandbox.snapshot import Iterators, Snapshot
from fxmem.capture.tensors import quantized, subclasses
from fxmem.errors import InputError
from fxmem.graph import Category

_HELPER_DEPTH = 4  # objects within a module's objects; a tensor further away is not the model's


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


class Sandbox:
    """Remembers what it visits, and replaces the tensors in it by `convert(tensor, role)`."""

    def __init__(
        self,
        convert: Callable[[torch.Tensor, Role], torch.Tensor],
        convert_generator: Callable[[torch.Generator], torch.Generator] = lambda generator: generator,
    ) -> None:
        self._convert = convert
        self._convert_generator = convert_generator
        self._generators: dict[int, torch.Generator] = {}  # the replacements, by id of the original
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # original and replacement
        self._seen: dict[int, Any] = {}
        self._snapshot = Snapshot()
        self._exits = contextlib.ExitStack()
        self.reachable = Reachable(())
        self.functions: list[types.FunctionType] = []  # that the loss or the step leads to
        self._named: list[tuple[Any, Any]] = []  # the places that the loss or the step names
        self.roles: dict[int, Role] = {}  # by id of the replacement
        self.optimizers: list[torch.optim.Optimizer] = []

    def protect(self, *roots: Any) -> tuple[Any, ...]:
        """Keep files, and all that `roots` lead to, as they are. Return the roots to use in their place.

        This comes before any tensor is swapped.
        """
        self.reachable = reachable = Reachable(roots)
        self._snapshot.empty += reachable.unused_tables
        for variable in reachable.variables:
            self._snapshot.add_variable(variable)
        for item in reachable.objects:
            self._snapshot.add(item)
        iterators = Iterators()
        for place, item in reachable.places:
            if (other := iterators.replaced(item)) is not item:
                place.set(other)
        for item in reachable.objects:
            private.start_another_epoch(item)
        opened = [item for item in reachable.objects if issubclass(type(item), io.IOBase)]
        self._exits.enter_context(files.unchanged(opened))
        return tuple(map(iterators.replaced, roots))

    @property
    def replacements(self) -> list[torch.Tensor]:
        return [replacement for _, replacement in self._tensors.values()]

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
            for state in quantized.states_of(module):
                role = Role(
                    Category.PARAMETERS, f"{prefix}weight", path if is_model else None, quantized=True
                )
                self._visit(state, role, 1)
        for path, module in modules:
            self._visit(vars(module), Role(Category.BUFFERS, path, path if is_model else None), _HELPER_DEPTH)

    def take_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) in self._seen:
            return
        self._seen[id(optimizer)] = optimizer
        self.optimizers.append(optimizer)
        kind = type(optimizer).__name__
        is_quantized = any(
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
                    if isinstance(item, torch.Tensor) and getattr(key, "is_cuda", False):
                        counter = item.is_cpu and item.dim() == 0  # the optimizer has placed it itself
                    entry[name] = self._visit(
                        item,
                        Role(Category.OPTIMIZER, f"{kind} {name}", on_host=counter, quantized=is_quantized),
                        1,
                    )
        self._visit(vars(optimizer), None, 2)

    def take_data(self, data: Any, name: str) -> Any:
        """Return a batch, or a target, with its tensors replaced."""

        def replaced(leaf: Any, path: str) -> Any:
            return self._tensor(leaf, Role(Category.INPUTS, path)) if isinstance(leaf, torch.Tensor) else leaf

        tensors = named_tensors(data, name)
        if any(tensor.is_cuda for tensor in tensors.values()):  # the rest was left on the host on purpose
            for path, tensor in tensors.items():
                if tensor.is_cpu:
                    self._tensor(tensor, Role(Category.INPUTS, path, on_host=True))
        # What cannot be swapped in place, such as an object with slots, is copied.
        return map_leaves(replaced, self._visit(data, Role(Category.INPUTS, name), _HELPER_DEPTH), name)

    def take_functions(self, *functions: Any) -> None:
        """Take the modules, optimizers and running totals that the code of a loss or a step leads to."""
        named = Reachable(functions, by_name=True)
        self._named = named.places
        self.functions = [item for item in named.objects if type(item) is types.FunctionType]
        for item in named.objects:
            if issubclass(type(item), nn.Module) and _is_eager(item):
                self.take_module(item)
        for item in named.objects:
            if issubclass(type(item), torch.optim.Optimizer):
                self.take_optimizer(item)
        for place, item in named.places:
            if _is_total(item):
                self._set(place, self._outsider(item))

    def take_named_tensors(self) -> None:
        """Also replace the tensors that those functions name as globals or in closures."""
        for place, item in self._named:
            if type(place) is Variable and issubclass(type(item), torch.Tensor):
                self._set(place, self._outsider(item))

    def take_references(self) -> None:
        """Put the replacements wherever else their tensors are held, as in a list of parameters."""
        for place, item in self.reachable.places:
            if id(item) in self._tensors:
                place.set(self._tensors[id(item)][1])

    def restore(self) -> None:
        """Undo every change."""
        try:
            self._exits.close()
        finally:
            self.reachable, self._named, self.functions = Reachable(()), [], []
            for held in (self._tensors, self._generators, self._seen, self.optimizers):
                held.clear()
            self._snapshot.restore()

    def _set(self, place: Any, item: Any) -> None:
        if isinstance(place, Entry):
            self._snapshot.add(place.owner)
        else:
            self._snapshot.add_variable(place)
        place.set(item)

    def _outsider(self, tensor: torch.Tensor) -> torch.Tensor:
        role = Role(Category.INPUTS, "tensor from outside the model", on_host=tensor.is_cpu)
        return self._tensor(tensor, role)

    def _tensor(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        if id(tensor) in self.roles:
            return tensor
        if id(tensor) not in self._tensors:
            if nn.parameter.is_lazy(tensor):
                raise InputError(f"{role.name} is lazy and has no shape yet. Run the model once first.")
            if quantized.is_quantized(tensor) or (role.quantized and dispatch.is_wrapper_subclass(tensor)):
                replacement = self._quantized(tensor, replace(role, quantized=True))
            elif getattr(tensor, "is_paged", False):
                replacement = self._convert(tensor, replace(role, on_host=True))
            else:
                replacement = self._convert(tensor, role)
            self._tensors[id(tensor)] = tensor, replacement
            self._snapshot.add(tensor)
            self.roles[id(replacement)] = role
        return self._tensors[id(tensor)][1]

    def _quantized(self, tensor: torch.Tensor, role: Role) -> torch.Tensor:
        """The scales have the role of the tensor that they belong to."""
        if dispatch.is_wrapper_subclass(tensor):
            wrapper = subclasses.rewrapped(tensor, lambda inner: self._tensor(inner, role))
            if isinstance(tensor, nn.Parameter):
                setattr(wrapper, dispatch.PARAMETER_FLAG, True)
            return wrapper

        def scales(inner: torch.Tensor, name: str) -> torch.Tensor:
            return self._tensor(inner, replace(role, name=f"{role.name}.{name}"))

        loaded = quantized.as_loaded(tensor)
        replacement = self._convert(loaded, role)
        if type(replacement) is nn.Parameter:  # a real copy; peft knows a quantized weight by its class
            replacement.__class__ = type(loaded)
        vars(replacement).update(quantized.converted_attributes(loaded, scales))
        return replacement

    def _remember(self, container: Any) -> bool:
        if id(container) in self._seen:
            return False
        self._seen[id(container)] = container
        self._snapshot.add(container)
        return True

    def _visit(self, item: Any, role: Role | None, depth: int) -> Any:
        """Return `item` or its replacement. With no `role`, only tensors already replaced are swapped."""
        if type(item) in ATOMS:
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
        elif isinstance(item, CONTAINERS):
            self._remember(item)
            self._visit_entries(item, role, depth)
            if type(item) not in (dict, list, OrderedDict) and hasattr(item, "__dict__"):
                self._visit(vars(item), role, depth)
        elif isinstance(item, types.MethodType):
            self._visit(item.__self__, None, depth)
        elif depth and isinstance(item, functools.partial):
            self._visit((item.func, *item.args, *item.keywords.values()), None, depth - 1)
        elif isinstance(item, torch.Generator):
            if id(item) not in self._generators:
                self._snapshot.add(item)
                self._generators[id(item)] = self._convert_generator(item)
            return self._generators[id(item)]
        elif depth and _is_helper(item):
            self._seen[id(item)] = item
            is_batch = role is not None and role.category is Category.INPUTS
            self._visit(vars(item), role if is_batch else None, depth - 1)
        return item

    def _visit_entries(self, container: Any, role: Role | None, depth: int) -> None:
        if isinstance(container, set) or not base_of(container).__len__(container):
            return
        base = base_of(container)
        for key, entry in list(
            base.items(container) if isinstance(container, dict) else enumerate(container)
        ):
            if type(entry) in ATOMS:
                continue
            if type(entry) in BASES and not entry:  # most of a module's containers
                self._snapshot.empty.append(entry)
                continue
            named = role
            if role is not None and (isinstance(entry, torch.Tensor) or role.category is Category.INPUTS):
                named = replace(role, name=f"{role.name}.{key}" if role.name else str(key))
            new = self._visit(entry, named, depth)
            if new is not entry:
                base.__setitem__(container, key, new)


def _is_eager(module: nn.Module) -> bool:
    return not any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())


def _is_total(item: Any) -> bool:
    """Say whether `total += loss` could tie this real tensor to the step's graph, or it may count calls."""
    return type(item) is torch.Tensor and item.shape in ((), (1,)) and not item.requires_grad


def _is_helper(item: Any) -> bool:
    """Say whether an object holds plain state. The standard library's locks, queues and loggers do not."""
    if isinstance(item, (type, types.ModuleType)) or not isinstance(getattr(item, "__dict__", None), dict):
        return False
    return (
        isinstance(item, RECORDS)
        or str(type(item).__module__).partition(".")[0] not in sys.stdlib_module_names
    )
