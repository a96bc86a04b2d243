"""How a region holds its inputs, and what autograd holds in place of its saved tensors."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from fxmem._torch import rewrite as private
from fxmem.rewrite.checkpoint.recompute_check import Values
from fxmem.rewrite.state.uncounted import Original

_MOST_CHANNELS = 16384


class Slot:
    """What autograd holds in place of one saved tensor."""

    __slots__ = ("__weakref__", "dtype", "original", "sample", "shape", "source", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = () if tensor.is_nested else tensor.shape, tensor.dtype
        self.tensor: torch.Tensor | None = None
        self.sample: Values | None = None
        self.original: Original | None = None  # of an output, which code after the region may write to
        self.source: weakref.ref[torch.Tensor] | None = None  # that eager would save, and not an alias
        self.version = 0

    def fill(self, tensor: torch.Tensor) -> torch.Tensor:
        self.tensor = tensor.detach() if tensor.requires_grad else tensor  # or it would own itself
        self.version = private.version(self.tensor)
        return self.tensor


class Input:
    """One tensor argument, held the way that autograd would hold it, so that regions nest."""

    __slots__ = ("copied", "packed", "requires_grad", "unpack", "version")

    def __init__(self, tensor: torch.Tensor, copied: bool, hooks: Any) -> None:
        self.requires_grad, self.copied = tensor.requires_grad, copied
        held = tensor.detach() if self.requires_grad else tensor
        held = held.clone() if copied else held
        self.version = private.version(held)
        self.packed: Any = hooks[0](held) if hooks else held
        self.unpack: Any = hooks[1] if hooks else None

    def is_overwritten(self) -> bool:
        return self.unpack is None and private.version(self.packed) != self.version

    def get(self) -> torch.Tensor:
        """Return the tensor as it was, apart from its graph."""
        tensor = self.packed if self.unpack is None else self.unpack(self.packed)
        tensor = tensor.detach().requires_grad_() if self.requires_grad else tensor
        return tensor.clone() if self.copied else tensor


def may_be_statistics(tensor: torch.Tensor) -> bool:
    """Batch norm's kernels write to their running statistics without counting it."""
    is_vector = not tensor.requires_grad and tensor.dim() == 1 and tensor.is_floating_point()
    return is_vector and tensor.numel() <= _MOST_CHANNELS
