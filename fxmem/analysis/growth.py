"""When a loop that keeps more after each step fills its device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate

from fxmem.analysis.liveness import Handover, Schedule
from fxmem.devices.allocator import round_up
from fxmem.graph import Operation, Storage


def outgrown(step: Schedule, handover: Handover) -> dict[Storage, Storage]:
    """Return each tensor that is left in place of a smaller one, as by `torch.cat`, with that one."""
    waiting, pairs = list(handover.unreplaced), {}
    left = set(handover.unclaimed)
    for op in step.operations if waiting else ():
        for new in left.intersection(op.allocates):
            smaller = [old for old in waiting if old.nbytes < new.nbytes]
            if fitting := [old for old in smaller if old in op.reads or old.site == new.site]:
                pairs[new] = max(fitting, key=lambda old: (old in op.reads, old.nbytes))
                waiting.remove(pairs[new])
    return pairs


def _by_maker(operations: Iterable[Operation]) -> dict[Hashable, list[Storage]]:
    made: dict[Hashable, list[Storage]] = defaultdict(list)
    for op in operations:
        if op.target is not None:
            made[op.target, op.phase, op.site, op.caller] += op.allocates
    return made


def _rates(warmup: Sequence[Operation], step: Schedule, handover: Handover) -> dict[Storage, int]:
    """Return by how much each storage is larger than its like in the step before."""
    rates = {}
    before = _by_maker(warmup)
    for maker, storages in _by_maker(step.operations).items():
        if len(before[maker]) == len(storages):
            rates.update({s: s.nbytes - old.nbytes for s, old in zip(storages, before[maker], strict=True)})
    for storage in handover.unclaimed:
        rates.pop(storage, None)
    for new, old in outgrown(step, handover).items():
        rates[new] = rates[old] = new.nbytes - old.nbytes
    return {storage: rate for storage, rate in rates.items() if rate > 0}


def steps_that_fit(
    warmup: Sequence[Operation], step: Schedule, handover: Handover, room_at: Sequence[int], unit: int
) -> int:
    """Return how many more steps there is room for, at the most. `unit` is the allocator's smallest block.

    A list adds the same at every operation. A concatenation adds twice while the old and the new tensor are
    both alive, and so does whatever is computed from all that was kept.
    """
    rates, pairs = _rates(warmup, step, handover), outgrown(step, handover)
    replaced = set(pairs.values())
    listed = sum(round_up(s.nbytes, unit) for s in handover.unclaimed if s not in pairs)
    listed -= sum(round_up(s.nbytes, unit) for s in handover.unreplaced if s not in replaced)
    changes = [max(listed, handover.growth - sum(rates[new] for new in pairs))] + [0] * len(room_at)
    for life in step.lifetimes():
        if rate := rates.get(life.storage):
            changes[life.born] += rate
            changes[-1 if life.released is None else life.released + 1] -= rate
    slopes = zip(room_at, accumulate(changes), strict=False)
    return 0 if min(room_at) < 0 else min(room // slope for room, slope in slopes if slope > 0)
