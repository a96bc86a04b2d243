"""Tensors nested in tuples, lists and dictionaries."""

from __future__ import annotations

import enum
import pathlib
from collections.abc import Callable
from typing import Any

import torch

CONSTANT_TYPES = frozenset(
    {
        *(type(None), type(...), bool, int, float, complex, str, bytes, range),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    }
)
_LITERALS = {type(None): "none", bool: "bool", int: "int", float: "float", str: "str"}
_TENSOR = ("tensor",)
_OTHER = ("other",)
_TEXTS = ("bytes", "path", "text", "keyed", "literal")  # see tracer/text_guards.py

Layout = tuple[Any, ...]


def is_constant(value: Any) -> bool:
    """Is this a value that nothing can change?"""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    return kind in CONSTANT_TYPES or issubclass(kind, enum.Enum)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of a pytree with `function` applied to all that is not a plain container."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in value])
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if issubclass(kind, tuple):
        if hasattr(kind, "_make"):
            return kind._make([map_leaves(function, item) for item in value])
        if kind.__module__ == "torch.return_types":
            return kind([map_leaves(function, item) for item in value])
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def layout_of(value: Any, tensors: list[torch.Tensor]) -> Layout:
    """Describe a pytree as JSON-ready tuples, and add each distinct tensor in it to `tensors`."""
    if isinstance(value, torch.Tensor):
        for index, other in enumerate(tensors):
            if other is value:
                return ("same", index)
        tensors.append(value)
        return _TENSOR
    kind = type(value)
    if kind in _LITERALS:
        return (_LITERALS[kind], value)
    if kind is tuple or kind is list:
        return ("tuple" if kind is tuple else "list", *[layout_of(item, tensors) for item in value])
    if kind is dict and all(type(key) is str for key in value):
        return ("dict", tuple(value), *[layout_of(item, tensors) for item in value.values()])
    if kind.__module__ == "torch.return_types":
        return ("returns", kind.__name__, *[layout_of(item, tensors) for item in value])
    if kind is bytes:
        return ("bytes",)
    return ("path",) if issubclass(kind, pathlib.Path) else _OTHER


def build(layout: Layout, make_tensor: Callable[[], Any], make_text: Callable[..., Any] | None = None) -> Any:
    """Return a pytree with this layout; raise ValueError if it had objects that a layout cannot describe."""
    tensors: list[Any] = []

    def visit(layout: Layout) -> Any:
        tag, *parts = layout
        if tag == "tensor":
            tensors.append(make_tensor())
            return tensors[-1]
        if tag == "same":
            return tensors[parts[0]]
        if tag in _LITERALS.values():
            return parts[0]
        if tag in ("tuple", "list"):
            return (tuple if tag == "tuple" else list)(map(visit, parts))
        if tag == "dict":
            return dict(zip(parts[0], map(visit, parts[1:]), strict=True))
        if tag == "returns":
            return getattr(torch.return_types, parts[0])([visit(part) for part in parts[1:]])
        if make_text is not None and tag in _TEXTS:
            return make_text(layout, visit)
        raise ValueError("an object other than a tensor, a number, a string or a plain container")

    try:
        return visit(layout)
    finally:
        visit = make_tensor  # type: ignore[assignment]  # ends its cycle, which would hold the tensors
