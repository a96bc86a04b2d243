"""The runtime asserts of generated code: what a trace assumed about values that only exist while it runs."""

from __future__ import annotations

from typing import Any

import torch

from fxmem.errors import RewriteError
from fxmem.rewrite.state.arg_spec import Layout, layout_of
from fxmem.rewrite.tracer.records import fields_of, name_of


class Unexpected(RewriteError):
    """Generated code met a value for which the module's own forward might do something else."""


def expect(value: Any, expected: Any) -> None:
    if value != expected:
        raise Unexpected(f"{value!r} where the example gave {expected!r}")


def sizes(tensor: torch.Tensor, rank: int) -> torch.Size:
    shape = tensor.shape
    if len(shape) != rank:
        raise Unexpected(f"a tensor of rank {len(shape)} where the example gave rank {rank}")
    return shape


def fields(record: Any, class_name: str) -> dict[str, Any]:
    """Return the fields of a dataclass, a named tuple or a ModelOutput."""
    if name_of(type(record)) != class_name:
        raise Unexpected(f"a {name_of(type(record))} where the example gave a {class_name}")
    return fields_of(record)


def unpack(value: Any, layout: Layout) -> list[torch.Tensor]:
    """Return the distinct tensors of a pytree."""
    tensors: list[torch.Tensor] = []
    if layout_of(value, tensors) != layout:
        raise Unexpected(f"a result laid out as {layout_of(value, [])} where the example gave {layout}")
    return tensors
