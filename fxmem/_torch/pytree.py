"""The types that libraries have registered with torch's pytree."""

from __future__ import annotations

from typing import Any

from torch.utils import _pytree


def registered_children(value: Any) -> list[Any] | None:
    node = _pytree.SUPPORTED_NODES.get(type(value))
    return None if node is None else list(node.flatten_fn(value)[0])


def with_children(value: Any, children: list[Any]) -> Any:
    node = _pytree.SUPPORTED_NODES[type(value)]
    return node.unflatten_fn(children, node.flatten_fn(value)[1])
