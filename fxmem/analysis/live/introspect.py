"""Look inside objects, frames and tensors without running a property, `__getattr__` or `__repr__`."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from fxmem._torch import live as private

_MRO, _NAMESPACE, _NAME = (vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__name__"))
_BUILT_IN = (types.GetSetDescriptorType, types.MemberDescriptorType)
_LONGEST_KEY = 40


def is_a(item: object, cls: type) -> bool:
    """`isinstance`, which would read the `__class__` of proxies and lazy objects."""
    return type.__subclasscheck__(cls, type(item))


def class_name(item: object) -> str:
    return _NAME(type(item))


def namespace(item: object) -> dict[Any, Any]:
    """Return an object's own `__dict__`, or an empty one."""
    for cls in _MRO(type(item)):
        descriptor = _NAMESPACE(cls).get("__dict__")
        if any(type(descriptor) is kind for kind in _BUILT_IN):
            with contextlib.suppress(AttributeError, TypeError):
                found = descriptor.__get__(item)
                return found if type(found) is dict else {}
    return {}


def attributes(item: object) -> dict[str, Any]:
    """Return what an object has in its `__dict__` and its slots."""
    found = {name: value for name, value in entries(namespace(item)) if type(name) is str}
    for cls in _MRO(type(item)):
        for name, descriptor in list(_NAMESPACE(cls).items()):
            if type(descriptor) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError, TypeError):  # an empty slot
                    found.setdefault(name, descriptor.__get__(item))
    return found


def entries(item: Any) -> list[tuple[Any, Any]]:
    """Return the keys and values of a dict, or the indices and elements of a list, tuple or deque."""
    if is_a(item, dict):
        return list(dict.items(item))
    sequences: tuple[Any, ...] = (list, tuple, deque)
    return next((list(enumerate(list(cls.__iter__(item)))) for cls in sequences if is_a(item, cls)), [])


def key_text(key: object) -> str:
    if type(key) is tuple:
        return f"({', '.join(map(key_text, key))})"
    if type(key) is str:
        return repr(key if len(key) <= _LONGEST_KEY else key[:_LONGEST_KEY] + "...")
    if key is None or any(type(key) is cls for cls in (bool, int, float)):
        return repr(key)
    return f"<{class_name(key)}>"


def local_variables(frame: types.FrameType) -> dict[str, Any]:
    """Return the variables of a function's frame. Other frames have none but their namespace's."""
    code, snapshot = frame.f_code, frame.f_locals
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(entries(snapshot)) if snapshot is not frame.f_globals and is_a(snapshot, dict) else {}
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and with it every tensor that is deleted later.
    # It has to stay for a debugger, which writes it back, and for code that holds `locals()`.
    ours = 3  # the frame, `snapshot` and the argument
    watched = frame.f_trace is not None or sys.getprofile() is not None
    if type(snapshot) is dict and not watched and sys.getrefcount(snapshot) <= ours:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def storages_of(tensor: torch.Tensor, depth: int = 4) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yield each storage with the plain tensor on it: a sparse tensor's parts, a wrapper's contents."""
    storage = private.storage(tensor)
    if storage is not None and private.address(storage):
        yield storage, tensor
    elif depth:
        parts = private.sparse_parts(tensor)
        if storage is not None and storage.nbytes():  # a wrapper claims a size, and has no memory
            parts += [item for item in attributes(tensor).values() if is_a(item, torch.Tensor)]
        for part in parts:
            yield from storages_of(part, depth - 1)


def tensors_within(item: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    """Yield the tensors of an entry of optimizer state, which may be a list or a dict."""
    if is_a(item, torch.Tensor):
        yield item
    elif depth:
        for _, value in entries(item):
            yield from tensors_within(value, depth - 1)
