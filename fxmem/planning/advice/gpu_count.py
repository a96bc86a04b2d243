"""How many GPUs a step needs."""

from __future__ import annotations

import contextlib
import dataclasses

from fxmem.analysis.prediction import rank_card
from fxmem.capture.blocks import find_blocks
from fxmem.capture.parallel import parallel_layout
from fxmem.errors import CaptureError, FxmemError, InputError
from fxmem.parallel import DDP, FSDP, Mesh, Parallel
from fxmem.planning.advice.remedies import every_block, rebuilt_optimizer, with_batch
from fxmem.planning.advice.source import START
from fxmem.planning.advice.variants import Variant
from fxmem.planning.batch_size.search import steps_of
from fxmem.planning.layouts.meshes import fewest, gpu_counts

_COUNTS = gpu_counts()[1:]
_GUIDED_TRIALS = 4
_USABLE = 0.93  # of the room, by a peak whose reserve is still to fit; it only chooses what to capture first


def more_cards(base: Variant) -> Variant | None:
    """Return the fewest GPUs that the batch fits when they share it, with checkpointing only if none do."""
    if base.step.card is None or base.facts.fits or not base.step.options.training:
        return None
    if isinstance(base.step.options.parallel, Mesh):  # no one number says how to grow it
        return None
    for lean in (False, True):
        start = every_block(base) if lean else base
        assert start is not None
        given = base.step.options.parallel
        best = None
        for kind in dict.fromkeys((FSDP, type(given) if given else DDP)):
            counts = [n for n in _COUNTS if best is None or n <= cards_of(best)]  # DDP wins a tie
            best = _fewest(start, kind, counts, base.figures.update_bytes) or best
        if best is not None:
            return best
    raise InputError(f"Not even {_COUNTS[-1]} of them would do, with FSDP and every block checkpointed.")


def cards_of(variant: Variant) -> int:
    return variant.step.options.parallel.world_size if variant.step.options.parallel else 1


def _fewest(base: Variant, kind: type[Parallel], counts: list[int], update_bytes: int) -> Variant | None:
    tried: dict[int, Variant | None] = {}

    def fits(count: int) -> bool:
        if count not in tried:
            try:
                variant = _spread(base, kind, count)
                peaks[count] = variant.figures.peak_bytes
                tried[count] = variant if variant.figures.fits else None
            except (CaptureError, InputError) as error:  # too few samples for a rank, or settings forbid it
                tried[count], errors[count] = None, error
        return tried[count] is not None

    errors: dict[int, FxmemError] = {}
    peaks: dict[int, int] = {}
    card, offset = rank_card(base.step.card, base.step.replace(parallel=DDP(2)).options), 0.0
    assert card is not None
    room = card.memory_bytes - card.context_bytes
    if base.step.options.parallel is None:
        counts = [n for n in counts if update_bytes <= room * (n if kind is FSDP else 1)]
        offset = _gathered_bytes(base) * (kind is FSDP)
    for _ in range(_GUIDED_TRIALS):  # each tries where the last one's peak points, and narrows the range
        if errors or not (untried := [n for n in counts if n not in tried]):
            break
        likely = (n for n in untried if _rough_peak(base, kind, n) + offset <= _USABLE * room)
        passes = fits(count := next(likely, untried[-1]))
        if count in peaks:
            counts = [n for n in counts if (n <= count) == passes]
            offset = peaks[count] - _rough_peak(base, kind, count)
    if not counts or (not fits(counts[-1]) and not errors):
        return None
    least = fewest(counts, fits)
    if least is None and kind is FSDP and len(errors) == len(tried):
        raise errors[min(errors)]
    return tried[least] if least else None


def _gathered_bytes(base: Variant) -> int:
    """FSDP holds the weights outside the blocks whole, and those of the block at work."""
    model, dtype = base.step.model, base.step.options.dtype
    whole, *blocks = (
        sum(p.numel() * (dtype or p.dtype).itemsize for p in model.get_submodule(path).parameters())
        for path in ("", *find_blocks(model))
    )
    return whole - sum(blocks) + max(blocks, default=0)


def _rough_peak(base: Variant, kind: type[Parallel], count: int) -> float:
    """Ranks share the state, unless they are DDP's, and the rest as far as the batch divides."""
    facts, now, share = base.facts, cards_of(base), 1.0
    with contextlib.suppress(InputError):
        share = steps_of(base.batch.size * now, count) / base.batch.size
    state = facts.state_bytes * (1 if kind is DDP else now / count)
    return state + (facts.peak_bytes - facts.state_bytes) * min(share, 1)


def _spread(base: Variant, kind: type[Parallel], count: int) -> Variant:
    given, card = base.step.options.parallel, base.step.card
    assert card is not None
    parallel = dataclasses.replace(given, world_size=count) if type(given) is kind else kind(count)  # type: ignore[arg-type]
    title = f"{count} x {card.name} with {kind.__name__}" + (f"; {base.title.lower()}" if base.title else "")
    cost = f"{count} cards, and the traffic between them. The peak is each rank's. {base.cost}".strip()
    variant = base
    try:
        samples = base.batch.size
    except InputError:
        cost += " Each rank has a batch like the example."
    else:
        total = samples * cards_of(base)
        size = min(steps_of(total, count), samples)
        cost += f" Each has a batch of {size}, {size * count} in all."
        variant = (
            with_batch(base, size, "", "", f"Set batch_size={size} and a DistributedSampler in")
            if size < samples
            else base
        )
    lines = [f"# Start {count} processes with torchrun."]
    if type(given) is not kind:
        layout = parallel_layout(parallel)
        lines += [*START, *layout.setup_lines(base.step.model)]
        lines += rebuilt_optimizer(base) if layout.shards_weights else []
    return variant.changed(title, cost, *lines, step={"parallel": parallel})
