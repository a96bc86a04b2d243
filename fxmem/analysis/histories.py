"""The ways in which a real process can come to the recorded step. Each leaves other free blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from fxmem._torch.allocator import TIES_GO_TO_OLDEST_SEGMENT
from fxmem.devices.allocator import CachingAllocator, ExpandableAllocator, falling, rising
from fxmem.devices.catalogue import Card
from fxmem.graph import Category, Operation, Phase, Site, Storage


class Emptying(str, Enum):
    """When a replay calls `empty_cache()`."""

    NEVER = "never"
    AS_WRITTEN = "as written"
    AFTER_EACH_STEP = "after each step"


class Loading(Enum):
    """How the weights come to the GPU."""

    MOVED = auto()  # one by one, as by `model.to(device)`
    ONE_SEGMENT = auto()  # into one block that is reserved first, as by `from_pretrained(device_map=)`
    WITH_A_COPY = auto()  # a copy of the largest is freed: a head that was tied, or a converted weight


@dataclass(frozen=True, slots=True)
class History:
    """What a replay assumes. The defaults give the estimate."""

    worst: bool = False  # every unknown size is taken in full
    oldest_first: bool = TIES_GO_TO_OLDEST_SEGMENT  # of two equal free blocks; else the newer segment's
    loading: Loading = Loading.MOVED
    new_batches: bool = False  # each step's batch is allocated while the one before it is still held
    withheld: int = 0  # bytes of the GPU that the allocator cannot use
    emptying: Emptying = Emptying.AS_WRITTEN

    def allocator(self, card: Card, expandable_segments: bool) -> CachingAllocator:
        """Return the empty allocator of a new process on `card`."""
        capacity = card.memory_bytes - card.context_bytes - self.withheld
        if expandable_segments:
            return ExpandableAllocator(capacity)
        return CachingAllocator(capacity, rising() if self.oldest_first else falling())

    def warmup(self, recorded: list[Operation], peak: Callable[[], int]) -> list[Operation]:
        """Return the operations up to the steady step. Loading takes no more than the step's `peak()`."""
        weights = [] if self.loading is Loading.MOVED else _weights(recorded)
        if not weights:
            return recorded
        total, largest = sum(s.nbytes for s in weights), max(weights, key=lambda s: s.nbytes)
        if self.loading is Loading.ONE_SEGMENT:
            return [_passing(replace(largest, nbytes=total)), *recorded]
        spare = max(0, peak() - sum(s.nbytes for s in recorded[0].allocates if s.counted))
        return [recorded[0], _passing(replace(largest, nbytes=min(largest.nbytes, spare))), *recorded[1:]]


ESTIMATE = History()


def histories(has_unknowns: bool, expandable_segments: bool) -> list[History]:
    """Return the histories whose worst is the reserve's bound, the estimate's first."""
    orders = [ESTIMATE.oldest_first] if expandable_segments else [True, False]
    others = (
        History(has_unknowns, oldest_first, loading, new_batches=loading is not Loading.MOVED)
        for loading in Loading
        for oldest_first in orders
    )
    return list(dict.fromkeys([ESTIMATE, *others]))


def left_by_quantizing(warmup: list[Operation]) -> int:
    """Return the cache that loading a quantized model may leave beside its weights.

    Its other weights arrive in 16 bits and are converted on the GPU, amid the quantizer's temporaries, in
    an order that threads decide. The largest one's original is taken to stay unused.
    """
    weights = [s.value for s in _weights(warmup) if s.category is Category.PARAMETERS]
    plain = [value.numel() for value in weights if value.is_floating_point()]
    return 2 * max(plain, default=0) if len(plain) < len(weights) else 0


def _weights(warmup: list[Operation]) -> list[Storage]:
    """Return the parameters and buffers that are loaded and stay, unlike those that FSDP goes on to shard."""
    gone = {storage for op in warmup for storage in op.releases}
    kinds = Category.PARAMETERS, Category.BUFFERS
    return [
        s for op in warmup[:1] for s in op.allocates if s.counted and s.category in kinds and s not in gone
    ]


def _passing(storage: Storage) -> Operation:
    return Operation(None, Phase.FORWARD, Site(), allocates=(storage,), releases=(storage,))
