"""How far another history of the allocator can raise the allocated bytes.

A large block is split only if more than 1 MiB would remain; otherwise all of it counts as allocated. Which
requests meet such a block depends on all that the process did before. Nothing else in the count does.
"""

from __future__ import annotations

import math
from itertools import accumulate
from typing import NamedTuple

from fxmem.analysis.allocator_replay import requests, requests_in
from fxmem.analysis.liveness import Schedule
from fxmem.devices.allocator import LARGEST_SMALL_BLOCK, MIN_BLOCK, round_up
from fxmem.devices.catalogue import Card
from fxmem.graph import Operation

LARGEST_REMAINDER = LARGEST_SMALL_BLOCK
_RISK = 1e-6  # that another history passes the allowance, were its remainders independent


class Demand(NamedTuple):
    """What is alive during one operation of the steady step, with every unknown size taken in full."""

    asked_bytes: int  # rounded as the allocator rounds them
    large_blocks: int

    @property
    def most_bytes(self) -> int:
        """What no history can pass: every large block has the largest remainder."""
        return self.asked_bytes + self.large_blocks * LARGEST_REMAINDER

    def bound(self, replayed_bytes: int) -> int:
        """Return what another history stays under, given what the replayed one allocated.

        Two histories differ by the difference of two sums of n remainders, each from 0 to 1 MiB. By
        Hoeffding's inequality that passes t MiB with a chance of at most exp(-t * t / n).
        """
        spread = math.sqrt(self.large_blocks * -math.log(_RISK)) * LARGEST_REMAINDER
        return min(self.most_bytes, replayed_bytes + round_up(math.ceil(spread), MIN_BLOCK))


def demands(warmup: list[Operation], step: Schedule, card: Card) -> list[Demand]:
    """Return the demand of each operation of `step`."""
    steady = requests_in(step, card, worst=True)
    loading = requests((op for op in warmup if op.scratch.workspaces), card, worst=False)
    held = [*(s.nbytes for s in step.residents()), *(loading.workspaces | steady.workspaces).values()]
    sizes = [*held, *steady.sizes]
    rounded = {
        size: round_up(size, MIN_BLOCK) if size > 0 else -round_up(-size, MIN_BLOCK) for size in {*sizes}
    }
    large = {size: (size > LARGEST_SMALL_BLOCK) - (size < -LARGEST_SMALL_BLOCK) for size in rounded}
    asked, counts = (
        list(accumulate(map(change.__getitem__, sizes), initial=0))[len(held) :]
        for change in (rounded, large)
    )
    found = {mark: Demand(asked[mark], counts[mark]) for mark in {*steady.marks}}
    return [*map(found.__getitem__, steady.marks)]
