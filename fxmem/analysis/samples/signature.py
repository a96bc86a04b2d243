"""What can change the way that a step takes through its code, so that a proof has to be made again."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from fxmem._torch.autograd import tensor_hooks
from fxmem._utils.pytree import map_leaves

_DEPTH = 3
_MOST_ENTRIES = 256


def signature(model: nn.Module, loss: Any, sample: Any) -> Hashable:
    """Numbers count only as zero or not, so that a weight on a schedule needs no new proof in each step."""
    leaves: list[Any] = []

    def note(leaf: Any, name: str) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        leaves.append((name, (leaf.dim(), leaf.dtype) if is_tensor else leaf is None or leaf is False))
        return leaf

    def note_type(item: Any) -> bool:
        leaves.append(type(item))  # a tuple is spread over the arguments, and a list is not
        return False

    map_leaves(note, sample, is_leaf=note_type)
    seen: set[int] = set()
    leaves += (len(tensor_hooks(weight)) for weight in model.parameters())
    return tuple(leaves), _switches(model, _DEPTH, seen), _switches(loss, _DEPTH, seen)


def _switches(item: Any, depth: int, seen: set[int]) -> Any:
    if item is None or isinstance(item, (int, float)):
        return item and True
    if isinstance(item, (str, type, types.BuiltinFunctionType)):
        return item
    if not depth or isinstance(item, (torch.Tensor, types.ModuleType, set)) or id(item) in seen:
        return item.__code__ if isinstance(item, types.FunctionType) else type(item)
    if isinstance(item, list):  # most are logs, which grow in each step
        return frozenset(_switches(entry, depth, seen) for entry in item[:_MOST_ENTRIES] if callable(entry))
    if isinstance(item, (tuple, dict)):
        entries = item.values() if isinstance(item, dict) else item
        return (
            tuple(_switches(entry, depth - 1, seen) for entry in entries)
            if len(item) < _MOST_ENTRIES
            else None
        )
    if isinstance(item, types.MethodType):
        return _switches((item.__func__, item.__self__), depth + 1, seen)
    if isinstance(item, functools.partial):
        return _switches((item.func, *item.args, *item.keywords.values()), depth + 1, seen)
    seen.add(id(item))
    if isinstance(item, nn.Module):
        own = (item for module in item.modules() for item in vars(module).values() if not _is_empty(item))
        return tuple(map(type, item.modules())), tuple(_switches(each, 2, seen) for each in own)
    if isinstance(item, types.FunctionType):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                named.append(cell.cell_contents)
        return item.__code__, _switches((*named, *(item.__defaults__ or ())), depth, seen)
    return type(item), _switches(getattr(item, "__dict__", None), depth, seen)


def _is_empty(item: Any) -> bool:
    return isinstance(item, (dict, set)) and not item
