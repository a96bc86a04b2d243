"""Find, among a step's operations, the projections whose results go into a cross-entropy."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from fxmem._utils.units import format_bytes
from fxmem.analysis.timeline import Timeline
from fxmem.graph import Category, Operation, Phase, Storage

_WORTH_A_HINT = 0.1  # of the peak
_PRODUCTS = frozenset({"mm", "addmm", "bmm"})
_LOSSES = frozenset({"nll_loss_forward", "nll_loss2d_forward", "gather"})
_COPIES = frozenset({"_to_copy", "clone", "index"})


ARE_WHOLE = ContextVar("fxmem_whole_logits", default=False)


@contextlib.contextmanager
def whole_logits() -> Iterator[None]:
    """Defer no logits, for an analysis of what a step computes: a chunk cuts across the samples."""
    token = ARE_WHOLE.set(True)
    try:
        yield
    finally:
        ARE_WHOLE.reset(token)


@dataclass(frozen=True, slots=True)
class Projection:
    """Matmuls, element-wise operations and copies, then log_softmax and a likelihood loss or a gather."""

    matmuls: tuple[int, ...]  # positions among the operations
    loss: int
    classes: int
    logits: tuple[Storage, ...]  # every tensor on the way


def find_projections(operations: Sequence[Operation]) -> list[Projection]:
    makers: dict[Storage, int] = {}
    found = []
    for index, operation in enumerate(operations):
        if operation.target is None or operation.phase not in (Phase.FORWARD, Phase.LOSS):
            continue
        makers.update(dict.fromkeys(operation.allocates, index))
        if _name(operation) in _LOSSES and (projection := _trace_back(operations, makers, index)):
            found.append(projection)
    return found


def _trace_back(operations: Sequence[Operation], makers: dict[Storage, int], loss: int) -> Projection | None:
    logits, matmuls, normalized = [operations[loss].reads[0]], [], False
    for storage in logits:
        if storage not in makers:
            continue
        maker = operations[makers[storage]]
        name = _name(maker)
        if name in _PRODUCTS:
            matmuls.append(makers[storage])
        elif name == "_log_softmax" or name in _COPIES or torch.Tag.pointwise in maker.target.tags:
            normalized |= name == "_log_softmax"
            size = storage.value.numel()
            logits += [
                read
                for read in dict.fromkeys(maker.reads)
                if read not in logits and read.value.is_floating_point() and read.value.numel() >= size
            ]
    if not (matmuls and normalized):
        return None
    classes = operations[matmuls[0]].allocates[0].value.shape[-1]
    return Projection(tuple(sorted(matmuls)), loss, classes, tuple(logits))


def uses_of_logits(operations: Sequence[Operation], heads: Collection[str], classes: int) -> list[Projection]:
    """Return each forward operation that makes or reads the logits of these heads, whatever the loss is."""
    logits, found = set[Storage](), []
    for index, operation in enumerate(operations):
        if operation.target is None or operation.phase not in (Phase.FORWARD, Phase.LOSS):
            continue
        made = [each for each in operation.allocates if 2 * max(each.value.shape, default=0) > classes]
        is_head = _name(operation) in _PRODUCTS and operation.site.module in heads
        if (is_head and made and made[0].value.shape[-1] == classes) or not logits.isdisjoint(
            operation.reads
        ):
            logits.update(made)
            found.append(Projection((index,), index, classes, tuple(made)))
    return found


def _name(operation: Operation) -> str:
    return getattr(getattr(operation.target, "overloadpacket", None), "__name__", "")


def logits_hints(timeline: Timeline) -> list[str]:
    """Say how to get a chunked loss, if logits and their gradients are a large part of the peak."""
    operations = timeline.operations
    projections = find_projections(operations)
    if not projections or not any(operation.phase is Phase.BACKWARD for operation in operations):
        return []
    found = max(projections, key=lambda projection: projection.logits[0].nbytes)
    sizes = {storage.value.numel() for storage in found.logits}

    def is_logits(storage: Storage) -> bool:
        alike = storage.value.numel() in sizes and found.classes in storage.value.shape
        return storage in found.logits or (alike and storage.category is Category.TEMPORARIES)

    alive = (life.storage for life in timeline.lifetimes if life.covers(timeline.peak_index))
    held = sum(storage.nbytes for storage in alive if is_logits(storage))
    if held < _WORTH_A_HINT * timeline.peak_bytes:
        return []
    return [
        f"Logits that go into the loss, and their gradients, take {format_bytes(held)} at the peak. To hold "
        "only a few rows of them at a time, pass Config(use_chunked_loss=True) to transform or optimize."
    ]
