"""The tensors inside a batch or an output, whatever holds them."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch.nn.utils.rnn import PackedSequence

from fxmem._torch.pytree import registered_children, with_children

IsLeaf = Callable[[Any], bool]
_ATOMS = (torch.Tensor, str, int, float, type(None), torch.Size)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_OBJECT_DEPTH = 4  # objects within objects; beyond that lie trainers, datasets and loggers


class Container(Protocol):
    """One kind of value that holds others."""

    def children(self, value: Any) -> Iterable[tuple[str, Any]] | None:
        """Return each child after the source that selects it, such as `[0]`; None for another kind."""

    def rebuild(self, value: Any, children: list[Any]) -> Any:
        """Return a copy with other children, and leave `value` as it is."""


class _Packed:
    """Its `batch_sizes` is no child: it stays on the host, where kernels read it through its pointer."""

    names = ("data", "sorted_indices", "unsorted_indices")

    def children(self, value: Any) -> Iterable[tuple[str, Any]] | None:
        return [(f".{n}", getattr(value, n)) for n in self.names] if type(value) is PackedSequence else None

    def rebuild(self, value: Any, children: list[Any]) -> Any:
        return tuple.__new__(PackedSequence, (children[0], value.batch_sizes, *children[1:]))


class _Sequence:
    def children(self, value: Any) -> Iterable[tuple[str, Any]] | None:
        if not isinstance(value, (tuple, list, deque, UserList)):
            return None
        return [(f"[{index}]", child) for index, child in enumerate(value)]

    def rebuild(self, value: Any, children: list[Any]) -> Any:
        if isinstance(value, tuple) or type(value) is list:
            return type(value)._make(children) if hasattr(value, "_make") else type(value)(children)  # type: ignore[union-attr]
        result = copy.copy(value)
        result.clear()
        result.extend(children)
        return result


class _Mapping:
    """Other mappings are objects: a shallow copy of one would share its table with the original."""

    def children(self, value: Any) -> Iterable[tuple[str, Any]] | None:
        if not isinstance(value, (dict, UserDict, types.MappingProxyType)):
            return None
        return [(f"[{key!r}]", child) for key, child in value.items()]

    def rebuild(self, value: Any, children: list[Any]) -> Any:
        entries = dict(zip(value.keys(), children, strict=True))
        if type(value) in (dict, types.MappingProxyType):
            return entries
        if dataclasses.is_dataclass(value) and torch.compiler.is_compiling():  # dynamo cannot copy these
            return type(value)(**entries)  # type: ignore[misc]
        result = copy.copy(value)
        for key, child in entries.items():
            result[key] = child
        if isinstance(result, dict) and getattr(value, "__dict__", None) is value:  # keys as attributes
            result.__dict__ = result
        return result


class _Registered:
    def children(self, value: Any) -> Iterable[tuple[str, Any]] | None:
        found = None if dataclasses.is_dataclass(value) else registered_children(value)
        return None if found is None else [(f"[{index}]", child) for index, child in enumerate(found)]

    def rebuild(self, value: Any, children: list[Any]) -> Any:
        return with_children(value, children)


class _Object:
    """A dataclass, a namespace, or any other object that is data, with a `__dict__` or with slots."""

    def children(self, value: Any) -> Iterable[tuple[str, Any]] | None:
        kind = type(value)
        if isinstance(value, (type, torch.nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset)):
            return None
        if not (dataclasses.is_dataclass(value) or isinstance(value, _NAMESPACES)) and (
            callable(value) or kind.__module__.partition(".")[0] in sys.stdlib_module_names
        ):
            return None
        return [(f".{name}", getattr(value, name)) for name in self._names(value)]

    def rebuild(self, value: Any, children: list[Any]) -> Any:
        result = copy.copy(value)
        for name, child in zip(self._names(value), children, strict=True):
            if child is not getattr(value, name):
                object.__setattr__(result, name, child)  # it may be frozen
        return result

    def _names(self, value: Any) -> list[str]:
        if dataclasses.is_dataclass(value) and torch.compiler.is_compiling():
            return [field.name for field in dataclasses.fields(value)]
        classes = [base for base in type(value).__mro__ if "__slots__" in vars(base)]
        members = [pair for base in classes for pair in vars(base).items()]
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        return [name for name in slots if hasattr(value, name)] + list(getattr(value, "__dict__", ()))


class _Graph(_Object):
    """The stores of a PyTorch Geometric graph point back at it, which its own `__copy__` sees to."""

    def children(self, value: Any) -> Iterable[tuple[str, Any]] | None:
        return [(f".{name}", item) for name, item in vars(value).items()] if is_graph(value) else None

    def rebuild(self, value: Any, children: list[Any]) -> Any:
        return copy.copy(super().rebuild(value, children))


CONTAINERS: tuple[Container, ...] = (_Packed(), _Sequence(), _Mapping(), _Registered(), _Graph(), _Object())


def opened(value: Any) -> tuple[Container, list[tuple[str, Any]]] | None:
    """Return the kind of container that `value` is and its children, or None for a leaf."""
    for container in () if isinstance(value, _ATOMS) else CONTAINERS:
        if (children := container.children(value)) is not None:
            return container, list(children)
    return None


def map_leaves(
    function: Callable[[Any, str], Any], value: Any, name: str = "", is_leaf: IsLeaf | None = None
) -> Any:
    """Put `function(leaf, its name)` in place of each leaf. Only what holds a changed leaf is copied."""
    return _mapped(function, value, name, is_leaf, [], 0)


def _mapped(function: Any, item: Any, name: str, is_leaf: IsLeaf | None, outer: list[Any], depth: int) -> Any:
    found = None if is_leaf is not None and is_leaf(item) else opened(item)
    if found is None:
        return function(item, name)
    container, children = found
    depth += isinstance(container, _Object)
    if depth > _OBJECT_DEPTH or (not torch.compiler.is_compiling() and any(item is each for each in outer)):
        return item
    inside = [*outer, item]
    mapped = [_mapped(function, child, name + key, is_leaf, inside, depth) for key, child in children]
    if all(new is old for new, (_, old) in zip(mapped, children, strict=True)):
        return item
    return container.rebuild(item, mapped)


def map_tensors(function: Callable[[Any], Any], value: Any, is_leaf: IsLeaf | None = None) -> Any:
    """Put `function(tensor)` in place of each tensor. One that occurs twice stays one tensor.

    >>> map_tensors(torch.neg, types.SimpleNamespace(x=[torch.ones(1), "text"]))
    namespace(x=[tensor([-1.]), 'text'])
    """
    done: list[tuple[torch.Tensor, Any]] = []

    def once(leaf: Any, _: str) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        for before, after in done:
            if before is leaf:
                return after
        done.append((leaf, function(leaf)))
        return done[-1][1]

    return map_leaves(once, value, "", is_leaf)


def named_leaves(value: Any, name: str = "", is_leaf: IsLeaf | None = None) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(leaf: Any, path: str) -> Any:
        found.append((path, leaf))
        return leaf

    map_leaves(note, value, name, is_leaf)
    return found


def named_tensors(value: Any, name: str = "", is_leaf: IsLeaf | None = None) -> dict[str, torch.Tensor]:
    """Return each tensor by the source that selects it from `name`.

    >>> list(named_tensors({"ids": torch.ones(1), "more": (3, torch.ones(1))}, "batch"))
    ["batch['ids']", "batch['more'][1]"]
    """
    leaves = named_leaves(value, name, is_leaf)
    return {path: leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def is_kv_cache(value: Any) -> bool:
    """transformers returns its key-value cache beside the results, but it is the model's state."""
    library = sys.modules.get("transformers.cache_utils")
    return library is not None and isinstance(value, library.Cache)


def is_graph(value: Any) -> bool:
    """Is this a graph of PyTorch Geometric's, or a batch of them?"""
    library = sys.modules.get("torch_geometric.data.data")
    return library is not None and isinstance(value, library.BaseData)


def taking_gradients(output: Any) -> list[torch.Tensor]:
    """Return the results in `output` that require a gradient."""
    return [tensor for tensor in named_tensors(output, "", is_kv_cache).values() if tensor.requires_grad]
