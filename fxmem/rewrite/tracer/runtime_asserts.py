"""The runtime asserts of generated code: what a trace assumed about values that only exist while it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import fx

from fxmem.errors import RewriteError
from fxmem.rewrite.state.arg_spec import Layout, layout_of
from fxmem.rewrite.tracer.records import fields_of, name_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
NODE_TARGETS: dict[str, Callable[..., Any]] = {}  # saved graphs hold these names


class Unexpected(RewriteError):
    """Generated code met a value for which the module's own forward might do something else."""


def node_target(function: _Function) -> _Function:
    """Give a function a short name in generated code, and keep dead-code elimination from it."""
    function.__module__, NODE_TARGETS[function.__name__] = "fxmem", function
    return fx.node.has_side_effect(function)  # type: ignore[return-value]


@node_target
def expect(value: Any, expected: Any) -> None:
    if value != expected:
        raise Unexpected(f"{value!r} where the example gave {expected!r}")


@node_target
def sizes(tensor: torch.Tensor, rank: int) -> torch.Size:
    shape = tensor.shape
    if len(shape) != rank:
        raise Unexpected(f"a tensor of rank {len(shape)} where the example gave rank {rank}")
    return shape


@node_target
def fields(record: Any, class_name: str) -> dict[str, Any]:
    """Return the fields of a dataclass, a named tuple or a ModelOutput."""
    if name_of(type(record)) != class_name:
        raise Unexpected(f"a {name_of(type(record))} where the example gave a {class_name}")
    return fields_of(record)


@node_target
def unpack(value: Any, layout: Layout) -> list[torch.Tensor]:
    """Return the distinct tensors of a pytree."""
    tensors: list[torch.Tensor] = []
    if layout_of(value, tensors) != layout:
        raise Unexpected(f"a result laid out as {layout_of(value, [])} where the example gave {layout}")
    return tensors
