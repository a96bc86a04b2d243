"""The state that forward code can read and change, as it was at one moment."""

from __future__ import annotations

import argparse
import array
import functools
import io
import sys
import threading
import types
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem._utils.bytecode import unpatched
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES, tensors_in
from fxmem.rewrite.state.bytecode_refs import (
    References,
    Variable,
    class_references,
    function_references,
    is_library,
)
from fxmem.rewrite.state.rng import Draws, Source, global_sources, source_of

SMALL_BYTES = 64 * 1024
_DEPTH = 5  # of containers and helper objects below a module
_WIDTH = 256  # a longer container is a log or a table: it is restored, but its items are not looked into
_REWINDS = frozenset(
    {"fork_rng", "set_rng_state", "set_state", "setstate", "manual_seed", "manual_seed_all", "seed"}
)
_ADVANCES = frozenset({"next", "__next__", "send"})
_COLLECTIVES = frozenset({"distributed", "dist", "all_reduce", "all_gather", "all_to_all", "broadcast"})
# bitsandbytes' holders of scales. No forward writes to those vectors, and they are too long to copy.
_SCALES = ("QuantState", "MatmulLtState")
CONTAINERS = (dict, list, set, deque)
# The library classes whose instances hold nothing but what their user puts there.
HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)


def is_small(tensor: torch.Tensor) -> bool:
    """Is this tensor cheap enough to copy on every call? Batch norm's kernels write to their statistics
    without counting it, so only a copy protects those, and all vectors pass."""
    return tensor.dim() <= 1 or tensor.numel() * tensor.element_size() <= SMALL_BYTES


class Snapshot:
    """The attributes, buffers, helper objects, generators and variables that some objects lead to.

    `owners` are modules taken without their children and hooks. Small tensors that need no gradient are
    copied; the others are watched for writes.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        owners: Iterable[nn.Module] = (),
        *,
        copy_small: bool = True,
        copy_large: bool = False,
    ) -> None:
        self.modules: list[nn.Module] = []
        self.hooked: list[nn.Module] = []
        self.generators: list[Source] = []  # other than the global ones
        self.watched: dict[int, tuple[torch.Tensor, int]] = {}
        self.watches_buffers = False
        self.may_bypass_autograd = False  # some code names `.data`
        self.may_rewind_generators = False  # so one may be drawn from and end where it began
        self.may_communicate = False
        self._may_draw_beyond_torch = False
        self._has_iterator = self._names_next = False
        self._trained: dict[int, tuple[nn.Parameter, bool]] = {}  # decides what an operation saves
        self._copy_small, self._copy_large = copy_small, copy_large
        self._containers: list[tuple[Any, Any]] = []
        self._holders: list[int] = []  # positions of the containers with tensors that are not parameters
        self._variables: list[tuple[Variable, Any]] = []
        self.copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._seen: set[int] = set()
        self._code: set[References] = set()
        for root in roots:
            self._visit(root, _DEPTH)
        for owner in owners:
            if id(owner) not in self._seen:
                self._visit_own(owner)

    @property
    def may_advance_an_iterator(self) -> bool:
        """An iterator cannot be put back."""
        return self._has_iterator and self._names_next

    def draws(self, tensors: Iterable[torch.Tensor]) -> Draws:
        """Return the state of each generator that code could draw from, given these further tensors."""
        devices = {tensor.device for tensor in tensors}
        devices.update(tensor.device for tensor, _ in self.watched.values())
        return Draws(global_sources(devices, self._may_draw_beyond_torch) + self.generators)

    def written(self) -> bool:
        """Was a tensor that has no copy written to since?"""
        return any(private.version(tensor) != version for tensor, version in self.watched.values())

    def mark(self) -> tuple[Any, ...]:
        """Return what `changed` compares with."""
        tensors = [pair[0] for pair in (*self.watched.values(), *self.copies.values())]
        return (*self._contents(), [(tensor, private.version(tensor)) for tensor in tensors])

    def changed(self, mark: tuple[Any, ...] | None = None) -> bool:
        """Was anything changed since the mark, or since the snapshot?"""
        containers, variables, versions = mark or (self._containers, self._variables, self.watched.values())
        return (
            not all(_same(live, saved) for live, saved in containers)
            or any(
                (now := v.get()) is not was and unpatched(now) is not unpatched(was) for v, was in variables
            )
            or any(private.version(tensor) != version for tensor, version in versions)
        )

    def has_gained_a_graph(self) -> bool:
        """Was a tensor that leads back to weights put anywhere since?"""
        new = [_copy(live) for live, saved in self._containers if not _same(live, saved)]
        new += [now for variable, was in self._data if (now := variable.get()) is not was]
        return bool(new) and any(tensor.requires_grad for tensor in tensors_in(new))

    @functools.cached_property
    def _data(self) -> list[tuple[Variable, Any]]:
        """The few variables in which a loss could be gathered."""
        return [(v, was) for v, was in self._variables if was is None or type(was) in (int, float)]

    def restore(self) -> None:
        """Undo for good what was changed since."""
        _write(self._containers, self._variables)
        for tensor, copy in self.copies.values():
            tensor.data.copy_(copy)  # uncounted, as backward may already have saved the tensor

    def release_graphs(self) -> None:
        """Let go of earlier steps' graphs, which would otherwise keep one another alive without end."""
        for position in self._holders:
            live, saved = self._containers[position]
            self._containers[position] = (live, _map(_without_graph, saved))
        self.watched = {
            key: (_without_graph(tensor), version) for key, (tensor, version) in self.watched.items()
        }

    @contextmanager
    def rolled_back(self) -> Iterator[dict[int, torch.Tensor]]:
        """Bring the state back for a while, with fresh copies of the copied tensors; then undo it all.

        Yield those copies, by the id of the tensor that each replaces.
        """
        fresh = {key: copy.clone() for key, (_, copy) in self.copies.items()}
        containers = self._containers.copy()
        for position in self._holders:
            live, saved = containers[position]
            containers[position] = (live, _map(lambda item: fresh.get(id(item), item), saved))
        present = self._contents()
        toggled = [(weight, was) for weight, was in self._trained.values() if weight.requires_grad != was]
        try:
            for weight, was in toggled:
                weight.requires_grad = was
            _write(containers, [(variable, fresh.get(id(v), v)) for variable, v in self._variables])
            yield fresh
        finally:
            _write(*present)
            for weight, was in toggled:
                weight.requires_grad = not was

    def _contents(self) -> tuple[Any, Any]:
        return (
            [(live, _copy(live)) for live, _ in self._containers],
            [(variable, variable.get()) for variable, _ in self._variables],
        )

    def _visit(self, value: Any, depth: int, replaceable: bool = False) -> None:
        if isinstance(value, torch.Tensor):
            self._visit_tensor(value, replaceable)
            return
        if id(value) in self._seen or type(value) in CONSTANT_TYPES:
            return
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif depth == 0:
            return
        elif isinstance(value, (tuple, frozenset)):
            if len(value) > _WIDTH:
                self._visit_wide(value, value)
                return
            for item in value:
                self._visit(item, depth - 1)
        elif isinstance(value, CONTAINERS):
            self._visit_container(value, depth)
            if (attributes := getattr(value, "__dict__", None)) and id(attributes) not in self._seen:
                self._visit_container(attributes, depth)
        elif isinstance(value, threading.local):  # by name, as an accelerator's backward has its own thread
            self._visit_attributes(value, vars(value), depth)
        elif type(value) is weakref.ref:
            if not isinstance(target := value(), (nn.Module, torch.Tensor)):  # often the whole model
                self._visit(target, depth)
        elif isinstance(value, types.MethodType):
            self._visit(value.__self__, depth - 1)
            self._visit(value.__func__, depth)
        elif isinstance(value, types.FunctionType):
            self._seen.add(id(value))
            self._visit_code(function_references(value))
        elif isinstance(value, References):
            self._visit_code(value)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, tuple(value.keywords.values())), depth)
        elif (source := source_of(value)) is not None:
            self._seen.add(id(value))
            self.generators.append(source)
        elif is_library(type(value).__module__) and hasattr(type(value), "__next__"):
            self._has_iterator |= not isinstance(value, io.IOBase)
        elif _is_array(value):
            self._seen.add(id(value))
            if is_small_array(value):
                self._containers.append((value, _copy(value)))
        elif type(value).__name__ in _SCALES:
            self._seen.add(id(value))
            self._containers.append((vars(value), _copy(vars(value))))
        elif isinstance(value, HOLDERS) or not (
            isinstance(value, type) or is_library(type(value).__module__)
        ):
            self._seen.add(id(value))
            if type(attributes := getattr(value, "__dict__", None)) is dict:
                self._visit_container(attributes, depth)
            self._visit_attributes(value, slots_of(type(value)), depth)  # type: ignore[arg-type]

    def _visit_wide(self, live: Any, items: Any) -> None:
        """Meet a container that is too long to look into."""

    def _visit_attributes(self, owner: Any, names: Iterable[str], depth: int) -> None:
        self._seen.add(id(owner))
        for name in names:
            variable = Variable(owner, name)
            self._variables.append((variable, item := variable.get()))
            self._visit(item, depth - 1, True)

    def _visit_tensor(self, tensor: torch.Tensor, replaceable: bool) -> None:
        key = id(tensor)
        if isinstance(tensor, nn.Parameter):
            self._trained[key] = (tensor, tensor.requires_grad)
            attributes = vars(tensor)  # a quantized layer keeps state there
            names = [name for name in attributes if not name.startswith("_fxmem")] if attributes else ()
            self._variables += [(Variable(attributes, name), attributes[name]) for name in names]
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):
            self.watched[key] = (tensor, private.version(tensor))
        elif replaceable and (self._copy_large or (self._copy_small and is_small(tensor))):
            if key not in self.copies:
                self.copies[key] = (tensor, tensor.clone())
        else:
            self.watched[key] = (tensor, private.version(tensor))
            self.watches_buffers = True

    def _visit_container(self, live: Any, depth: int, skip: frozenset[str] = frozenset()) -> None:
        self._seen.add(id(live))
        position = len(self._containers)
        saved = _copy(live)
        self._containers.append((live, saved))
        if skip:
            items = [saved[key] for key in saved.keys() - skip]
        elif len(saved) > _WIDTH:
            self._visit_wide(live, saved.values() if type(saved) is dict else saved)
            return
        else:
            items = list(saved.values()) if type(saved) is dict else saved
        holds = False
        for item in items:
            if type(item) not in CONSTANT_TYPES:
                holds = holds or (isinstance(item, torch.Tensor) and not isinstance(item, nn.Parameter))
                self._visit(item, depth - 1, True)
        if holds:
            self._holders.append(position)

    def _visit_module(self, module: nn.Module) -> None:
        self._seen.add(id(module))
        attributes = vars(module)
        if isinstance(module, torch.jit.ScriptModule):  # its state lives in C++, so it can only be watched
            for tensor in (*module.parameters(), *module.buffers()):
                self._visit_tensor(tensor, False)
            return
        self.modules.append(module)
        self.may_communicate |= isinstance(module, nn.SyncBatchNorm)
        if attributes[private.FORWARD_HOOKS[0]] or attributes[private.FORWARD_HOOKS[1]]:
            self.hooked.append(module)
        self._visit_own(module)
        for child in attributes[private.CHILDREN].values():
            self._visit(child, _DEPTH)

    def _visit_own(self, module: nn.Module) -> None:
        self._seen.add(id(module))
        attributes = vars(module)
        self._visit_container(attributes, _DEPTH, private.MODULE_KEYS)
        for key in (private.PARAMETERS, private.BUFFERS):
            if id(attributes[key]) not in self._seen:
                self._visit_container(attributes[key], 1)
        self._visit_code(class_references(type(module)))  # type: ignore[arg-type]

    def _visit_code(self, code: References) -> None:
        if not code or code in self._code:
            return
        self._code.add(code)
        self.may_bypass_autograd |= "data" in code.names
        self.may_rewind_generators |= not _REWINDS.isdisjoint(code.names)
        self.may_communicate |= not _COLLECTIVES.isdisjoint(code.names)
        self._names_next |= not _ADVANCES.isdisjoint(code.names)
        self._may_draw_beyond_torch = True
        self._variables += [(variable, variable.get()) for variable in code.callees]
        for variable in code.variables:
            value = variable.get()
            self._variables.append((variable, value))
            self._visit(value, _DEPTH - 2, True)
        for value in code.values:
            self._visit(value, _DEPTH - 2)


@functools.lru_cache(maxsize=1024)
def slots_of(cls: Any) -> tuple[str, ...]:
    own = (base for base in cls.__mro__ if "__slots__" in vars(base) and not is_library(base.__module__))
    members = (pair for base in own for pair in vars(base).items())
    return tuple(name for name, member in members if type(member) is types.MemberDescriptorType)


def is_small_array(item: Any) -> bool:
    """Is this a NumPy array that a snapshot copies?"""
    return (
        _is_array(item) and item.nbytes <= SMALL_BYTES and item.flags.writeable and not item.dtype.hasobject
    )


def _is_array(item: Any) -> bool:
    return type(item) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _without_graph(item: Any) -> Any:
    if isinstance(item, torch.Tensor) and item.grad_fn is not None:
        return item.detach().requires_grad_()
    return item


def _copy(live: Any) -> Any:
    if type(live) is dict:
        return live.copy()
    if isinstance(live, (bytearray, array.array)):
        return live[:]
    if hasattr(live, "tobytes"):
        return live.tobytes()
    return dict(_stored(live).items(live)) if isinstance(live, dict) else list(live)


def _stored(live: Any) -> Any:
    """A subclass's own methods may compute entries: a registry of transformers imports every model."""
    return OrderedDict if isinstance(live, OrderedDict) else dict


def _map(function: Any, saved: Any) -> Any:
    if type(saved) is dict:
        return {key: function(item) for key, item in saved.items()}
    return [function(item) for item in saved]


def _same(live: Any, saved: Any) -> bool:
    if type(saved) is bytes:
        return live.tobytes() == saved
    if isinstance(saved, (bytearray, array.array)):
        return live == saved
    if type(saved) is not dict:
        return len(live) == len(saved) and all(map(is_, live, saved))
    base = _stored(live)
    if dict.__len__(live) != len(saved):
        return False
    return all(map(is_, base.values(live), saved.values())) and all(map(is_, base.keys(live), saved))


def _write(containers: Iterable[tuple[Any, Any]], variables: Iterable[tuple[Variable, Any]]) -> None:
    for live, saved in containers:
        if _same(live, saved):
            continue
        if type(saved) is bytes:
            live.flat = sys.modules["numpy"].frombuffer(saved, live.dtype)
            continue
        if isinstance(saved, (bytearray, array.array)):
            live[:] = saved
            continue
        if type(saved) is not dict:
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(saved)
            continue
        if list(live) != list(saved):
            live.clear()
        for key, item in saved.items():
            live[key] = item
    for variable, value in variables:
        if variable.get() is not value:
            variable.set(value)
