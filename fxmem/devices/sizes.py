"""The arithmetic that rules are written in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
FLOAT = 4  # bytes
INDEX = 8
GRAIN = 32768  # at::internal::GRAIN_SIZE: the fewest elements that ATen splits among the CPU's threads


class Allocations:
    """Follows a kernel's allocations in their order."""

    def __init__(self) -> None:
        self.live = 0
        self.peak = 0
        self.bound = 0  # the peak if every unknown size turns out badly

    def keep(self, *sizes: int) -> None:
        self.live += sum(sizes)
        self.borrow()

    def free(self, *sizes: int) -> None:
        self.live -= sum(sizes)

    def borrow(self, *sizes: int, unknown: int = 0) -> None:
        """Allocate and free again."""
        self.peak = max(self.peak, self.live + sum(sizes))
        self.bound = max(self.bound, self.live + sum(sizes) + unknown)


def tensors_in(item: Any) -> list[Tensor]:
    """Return the tensors in an operation's arguments or results, in order."""
    if isinstance(item, Tensor):
        return [item]
    if isinstance(item, (list, tuple)):
        return [tensor for entry in item for tensor in tensors_in(entry)]
    return []


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def nbytes(tensor: Tensor | None, dtype: torch.dtype | None = None) -> int:
    """The size of a dense copy."""
    return 0 if tensor is None else tensor.numel() * (dtype or tensor.dtype).itemsize


def copied(*tensors: Tensor | None, layout: torch.memory_format = torch.contiguous_format) -> int:
    """What `.contiguous(layout)` allocates for these tensors."""
    return sum(nbytes(t) for t in tensors if t is not None and not t.is_contiguous(memory_format=layout))


def converted(tensor: Tensor | None, dtype: torch.dtype) -> int:
    """What `.to(dtype)` allocates."""
    return 0 if tensor is None or tensor.dtype == dtype else nbytes(tensor, dtype)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """ATen's `opmath_type`."""
    return torch.float32 if dtype in HALVES else dtype


def empty(
    shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format
) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=layout)


def like(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    return empty(tensor.shape, tensor.dtype, layout)


def channels_last(rank: int) -> torch.memory_format:
    return torch.channels_last_3d if rank == 5 else torch.channels_last


def suggested_layout(tensor: Tensor) -> torch.memory_format:
    """ATen's `suggest_memory_format`: strides in doubt count as contiguous (c10/core/MemoryFormat.h)."""
    rank = tensor.dim()
    if rank not in (4, 5) or tensor.stride(1) == 0:
        return torch.contiguous_format
    least = 0
    for dim in (1, *range(rank - 1, 1, -1), 0):
        size, stride = tensor.size(dim), tensor.stride(dim)
        if size == 0 or stride < least or (dim == 0 and least == tensor.stride(1)):
            return torch.contiguous_format
        least = stride * size
    return channels_last(rank)
