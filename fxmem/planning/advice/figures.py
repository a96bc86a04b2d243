"""What is kept of a variant's capture: its verdict, and the floors that it sets for variants like it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fxmem.analysis import Prediction, Timeline
from fxmem.graph import Category, Phase, Storage, is_within

OPTIMIZERS = frozenset({"fused_optimizer", "8bit_optimizer"})
WEIGHTS = frozenset({"lora", "quantization", "float16", "16bit_weights", "mixed_precision"})
_INSIDE_BLOCKS = frozenset({"attention", "checkpointing", "compile"})
_KEPT = (Category.PARAMETERS, Category.OPTIMIZER)
_STATE = (*_KEPT, Category.GRADIENTS)


@dataclass(frozen=True)
class Figures:
    """All but the peak are sums of tensors that are alive at one time, with nothing of the allocator's."""

    peak_bytes: int
    fits: bool
    optimizer_bytes: int
    state_bytes: int  # weights, gradients and the optimizer's
    update_bytes: int  # those, and what the optimizer computes from them
    output_bytes: int  # alive beside that, and made by layers beside the blocks
    passes_bytes: int  # at the highest point of forward and backward
    unrecomputed_bytes: int  # weights, the optimizer's, and all that the blocks recompute for backward

    @classmethod
    def of(cls, prediction: Prediction, fits: bool, blocks: Sequence[str]) -> Figures:
        """`blocks` are the paths of the layers that a transformers model's own switch checkpoints, if any."""
        timeline = prediction.timeline
        operations, level = timeline.operations, timeline.bytes_at.__getitem__
        ran = [at for at, op in enumerate(operations) if op.target is not None]
        updating = [at for at in ran if operations[at].phase is Phase.OPTIMIZER]
        passing = [at for at in ran if operations[at].phase is not Phase.OPTIMIZER]
        update, passes = (timeline.live_at(max(at, key=level, default=0)) for at in (updating, passing))
        derived: set[Storage] = set()
        for op in map(operations.__getitem__, updating):
            if op.reads and all(each.category in _STATE or each in derived for each in op.reads):
                derived.update(each for each in op.allocates if each.category is Category.TEMPORARIES)
        returned = timeline.recording.returned  # a step's last gradients may be among it
        state = _bytes((s for s in update if s.site.module is not None and s not in returned), *_STATE)
        outputs = (each for each in update if blocks and _is_beside(each.site.module, blocks))
        return cls(
            prediction.peak_bytes,
            fits,
            optimizer_bytes=_bytes(passes, Category.OPTIMIZER),
            state_bytes=state,
            update_bytes=state + _bytes(derived.intersection(update), Category.TEMPORARIES),
            output_bytes=_bytes(outputs, Category.ACTIVATIONS),
            passes_bytes=_bytes(passes, *Category),
            unrecomputed_bytes=_bytes(timeline.step.residents(), *_KEPT) + _recomputed(timeline, blocks),
        )


def floor_of(kinds: Iterable[str], known: Mapping[frozenset[str], Figures], keeps_all: bool) -> int:
    """Return what these remedies together cannot bring the peak below, by the sets that were captured.

    `keeps_all` says that without checkpointing the step keeps on the device what backward needs.
    """
    floors = [0]
    for theirs, figures in known.items():
        changed = theirs.symmetric_difference(kinds) - {"expandable_segments"}
        if changed & WEIGHTS:
            continue
        others, spared = changed - OPTIMIZERS, figures.optimizer_bytes * ("8bit_optimizer" in changed)
        update = figures.state_bytes if changed & OPTIMIZERS else figures.update_bytes
        floors.append(update + figures.output_bytes * (others <= _INSIDE_BLOCKS) - spared)
        if not others:
            floors.append(figures.passes_bytes - spared)
        elif keeps_all and others == {"checkpointing"} <= theirs:
            floors.append(figures.unrecomputed_bytes - spared)
    return max(floors)


def _bytes(storages: Iterable[Storage], *categories: Category) -> int:
    return sum(each.nbytes for each in storages if each.counted and each.category in categories)


def _is_beside(module: str | None, blocks: Sequence[str]) -> bool:
    return module is not None and not any(is_within(module, b) or is_within(b, module) for b in blocks)


def _recomputed(timeline: Timeline, blocks: Sequence[str]) -> int:
    """Return the most that one backward reads of what the blocks recompute, but for casts of weights."""
    inner, unread, total, most = tuple(f"{block}." for block in blocks), set[Storage](), 0, 0
    for op in timeline.operations:
        if op.recomputed:
            is_cast = all(each.category is Category.PARAMETERS for each in op.reads)
            unread.update(op.allocates if not is_cast and f"{op.site.module}.".startswith(inner) else ())
        elif op.phase is not Phase.BACKWARD:
            total = 0
        elif read := unread.intersection(op.reads):
            unread -= read
            total += _bytes(read, Category.ACTIVATIONS)
            most = max(most, total)
    return most
