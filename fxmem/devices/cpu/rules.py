"""The tables of rules, and the words that rules are written in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxmem._torch.cpu import named_arguments
from fxmem.devices.cpu.machine import Machine
from fxmem.graph import Scratch

REDUCED = (torch.bfloat16, torch.float16)
GRAIN = 32768  # at::internal::GRAIN_SIZE: the fewest elements that ATen splits among threads


class Call:
    """One call of an operation. Its arguments are attributes, under their names in the schema."""

    def __init__(
        self, machine: Machine, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any = None
    ) -> None:
        self.machine = machine
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.arguments = named_arguments(op, args, kwargs)
        self.result = result

    def __getattr__(self, name: str) -> Any:
        try:
            return self.arguments[name]
        except KeyError:
            raise AttributeError(f"{self.op} has no argument {name!r}") from None

    @property
    def first(self) -> Any:
        """The first argument, whatever its name."""
        return next(iter(self.arguments.values()))

    def meta(self) -> Any:
        """Return what the meta kernel returns."""
        return self.op(*self.args, **self.kwargs)

    def beyond_result(self, peak: int) -> int:
        """Return how far `peak`, which counts the outputs too, lies above the outputs."""
        return max(0, peak - sum(t.untyped_storage().nbytes() for t in tensors_in(self.result)))


Rule = TypeVar("Rule", bound=Callable[[Call], Any])

OUTPUTS: dict[str, Callable[[Call], Any]] = {}
"""By operation name: the outputs, where the meta kernel's are not the CPU's. Not asked about `out=` calls."""

SCRATCH: dict[str, Callable[[Call], int | Scratch]] = {}
"""By operation name: the most bytes that the kernel holds, less those of its new outputs."""


def _entering(table: dict[str, Any], names: tuple[str, ...]) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        table.update(dict.fromkeys(names, rule))
        return rule

    return enter


def outputs_of(*names: str) -> Callable[[Rule], Rule]:
    return _entering(OUTPUTS, names)


def scratch_of(*names: str) -> Callable[[Rule], Rule]:
    return _entering(SCRATCH, names)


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


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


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
    return torch.float32 if dtype in REDUCED else dtype


def empty(
    shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format
) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=layout)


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
