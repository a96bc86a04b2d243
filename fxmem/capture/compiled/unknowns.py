"""What a compiled step takes on a GPU by choices that Inductor makes there, with a clock."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from fxmem._utils.units import MIB
from fxmem.graph import Category, Operation, Recording, Scratch, Storage, operation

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


def add_to(recording: Recording, generated: Collection[Operation], settings: Collection[str]) -> None:
    """Raise the upper bound of a step of which `generated` ran, under those of `SETTINGS` that are on."""
    if not generated:
        return
    nodes = [node for node in recording.graph.nodes if operation(node) in generated]
    for node in nodes:
        op = operation(node)
        if op.target.name().partition(".")[0] not in _MATMULS:
            continue
        tensors = [each.meta["val"] for each in node.all_input_nodes]
        nbytes = sum(tensor.nbytes for tensor in tensors)
        if "max_autotune" in settings or "max_autotune_gemm" in settings:
            _allow(op, _FLUSH_BYTES + nbytes, _TUNING)
        elif "shape_padding" in settings and any(
            size * tensor.itemsize % 16 for tensor in tensors for size in tensor.shape[-2:] if size > 1
        ):
            _allow(op, nbytes, _PADDING)
    if "triton.cudagraphs" in settings:
        pool = _pool_bytes([operation(node) for node in recording.graph.nodes], generated)
        for node in recording.graph.nodes:
            if operation(node).target is not None:
                _allow(operation(node), pool, _POOL)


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
