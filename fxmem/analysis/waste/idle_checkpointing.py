"""Activation checkpointing that is turned on and saves nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from fxmem.analysis import Lifetime, Timeline
from fxmem.analysis.waste.suspect import Suspect, line_of
from fxmem.graph import Category, Phase, is_within

_NEARLY_ALL = 0.8  # of the activations that there would be with no checkpoint


def idle_checkpointing(timeline: Timeline, smallest: float) -> Iterator[Suspect]:
    """`smallest` is the least size that is worth a finding."""
    operations = timeline.operations
    saved = [
        life
        for life in timeline.lifetimes
        if life.storage.category is Category.ACTIVATIONS and life.born >= timeline.step.placeholders
        if operations[life.last_used].phase is Phase.BACKWARD and not operations[life.last_used].recomputed
    ]
    found = (*_never_recomputed(timeline, saved), *_recomputed_at_once(timeline, saved))
    return (suspect for suspect in found if suspect.size >= smallest)


def _never_recomputed(timeline: Timeline, saved: list[Lifetime]) -> Iterator[Suspect]:
    switches, operations = timeline.recording.checkpointing, timeline.operations
    recomputed = {op.site.module for op in operations if op.recomputed}
    idle = [path for path in switches if not any(is_within(module, path) for module in recomputed)]
    # A block that is left out on purpose, as when every second one is checkpointed, is inside one that works.
    tops = [path for path in idle if not any(is_within(path, other) for other in switches.keys() - {path})]
    kept = [life for life in saved if any(is_within(life.storage.site.module, path) for path in tops)]
    if not kept:
        return
    path = next(path for path in tops if is_within(kept[0].storage.site.module, path))
    name = f"`{path}`" if path else "the model"
    if any(not training for other, training in switches.items() if is_within(other, path)):
        fix = "It acts only in training mode, and from_pretrained leaves a model in eval mode. Call train()."
    else:
        fix = "Turn it on through the model's own method, and run the forward in training mode."
    message = (
        f"Checkpointing is enabled on {name} but does nothing: backward recomputes none of its ",
        f" of saved activations. {fix}",
    )
    site = line_of(operations[kept[0].born])
    yield Suspect("idle_checkpointing", site, message, size=_most_at_once(timeline, kept))


def _most_at_once(timeline: Timeline, lives: list[Lifetime]) -> int:
    changes = [0] * (len(timeline.operations) + 1)
    for life in lives:
        changes[life.born] += life.storage.nbytes
        changes[life.last_used + 1] -= life.storage.nbytes
    return max(accumulate(changes))


def _recomputed_at_once(timeline: Timeline, saved: list[Lifetime]) -> Iterator[Suspect]:
    """Yield a checkpoint around so much that its recomputation holds what the forward would have held."""
    operations = timeline.operations
    is_forward = (op.target is not None and op.phase is not Phase.BACKWARD for op in operations)
    forward_end = list(accumulate((at * forward for at, forward in enumerate(is_forward)), max))
    again = [
        life
        for life in saved
        if operations[life.born].recomputed and forward_end[life.born] == forward_end[life.last_used]
    ]
    # With create_graph=True a backward runs with gradients on too, but no forward has run its operations.
    ran = {op.target for op in operations if op.phase is not Phase.BACKWARD}
    if not again or any(op.recomputed and op.allocates and op.target not in ran for op in operations):
        return
    spared: Counter[int] = Counter()
    for life in again:
        spared[forward_end[life.born]] += life.storage.nbytes
    without = max(timeline.activation_bytes_at[end] + size for end, size in spared.items())
    size = _most_at_once(timeline, again)
    if size >= _NEARLY_ALL * without:
        ran_first = (op for op in operations if op.allocates and op.site == again[0].storage.site)
        message = (
            "Checkpointing does next to nothing: one checkpoint spans nearly all of the forward, so "
            "backward recomputes ",
            " of activations at once. Checkpoint each block on its own.",
        )
        site = line_of(next(ran_first, operations[again[0].born]))
        yield Suspect("idle_checkpointing", site, message, size=size)
