"""What a compiled step takes on a GPU by choices that Inductor makes there, with a clock."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from fxmem._utils.units import MIB
from fxmem.capture.recorder.graph_builder import Entry
from fxmem.graph import Category, Operation, Recording, Scratch, Storage, operations_of

SETTINGS = "shape_padding", "max_autotune", "max_autotune_gemm", "triton.cudagraphs"
# Between two timings the L2 cache is overwritten with at most this (torch/_inductor/runtime/benchmarking.py).
_FLUSH_BYTES = 256 * MIB
_TUNING = (
    "autotuning times a kernel's variants at its first call, with a cache flush and copies of its tensors"
)
_PADDING = "Inductor pads this matmul's operands to aligned sizes if it times that as faster"
_POOL = "CUDA graphs keep their own pool of memory, and copies of their inputs, between calls"
_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm")


def of_tuning(copied: int) -> Scratch:
    return Scratch(unknown=_FLUSH_BYTES + copied, reason=_TUNING)


def allow_for_matmuls(entries: Iterable[Entry], settings: Collection[str]) -> None:
    """Raise the upper bound of generated code that has just run, under those of `SETTINGS` that are on."""
    for entry in entries:
        op = entry.operation
        if op.target is None or op.target.name().partition(".")[0] not in _MATMULS:
            continue
        given: Any = dict.fromkeys(entry.sources)
        tensors = [each.result.meta if each.result else each.storage.value for each in given]
        nbytes = sum(tensor.nbytes for tensor in tensors)
        if "max_autotune" in settings or "max_autotune_gemm" in settings:
            _allow(op, _FLUSH_BYTES + nbytes, _TUNING)
        elif "shape_padding" in settings and any(
            size * tensor.itemsize % 16 for tensor in tensors for size in tensor.shape[-2:] if size > 1
        ):
            _allow(op, nbytes, _PADDING)


def allow_for_pool(recording: Recording, generated: Collection[Operation]) -> None:
    """Raise the upper bound of a step of which `generated` ran in CUDA graphs."""
    step = operations_of(recording.graph)[0]
    pool = _pool_bytes(step, generated)
    for op in step:
        if op.target is not None:
            _allow(op, pool, _POOL)


def _pool_bytes(step: Sequence[Operation], generated: Collection[Operation]) -> int:
    """Return the most that generated code holds at once, and all that it copies in."""
    made, given, level, most = set[Storage](), set[Storage](), 0, 0
    for op in step:
        if op in generated:
            given.update(op.reads)
            made.update(op.allocates)
            level += sum(storage.nbytes for storage in op.allocates)
            most = max(most, level)
        level -= sum(storage.nbytes for storage in op.releases if storage in made)
    static = Category.PARAMETERS, Category.BUFFERS
    return most + sum(storage.nbytes for storage in given - made if storage.category not in static)


def _allow(op: Operation, nbytes: int, reason: str) -> None:
    old = op.scratch
    reason = f"{reason}; {old.reason}" if old.unknown else reason
    op.scratch = dataclasses.replace(old, unknown=old.unknown + nbytes, reason=reason)
