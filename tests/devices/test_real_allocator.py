"""Hold the simulated allocators to torch's own, request by request, on seeded random traces."""

import contextlib
import ctypes
import random
from collections import Counter

import pytest
import torch

from fxmem._torch.allocator import TIES_GO_TO_OLDEST_SEGMENT
from fxmem._utils.units import MIB
from fxmem.devices.allocator import STREAMS, CachingAllocator, ExpandableAllocator, falling

pytestmark = pytest.mark.host_cuda

GPU = torch.device("cuda:1")
TRACES, LENGTH = 1000, 100
EDGES = [size * MIB + offset for size in (1, 2, 9, 10, 11, 19, 20) for offset in (-512, 0, 1)]


def counters():
    stats = torch.cuda.memory_stats_as_nested_dict(GPU)
    sizes = (stats[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes"))
    return *sizes, stats["num_alloc_retries"]


@contextlib.contextmanager
def room_for(nbytes):
    """Take the rest of the device past torch's back, as another process would."""
    runtime, pointer = ctypes.CDLL(None), ctypes.c_void_p()
    torch.cuda.empty_cache()
    assert not runtime.cudaMalloc(
        ctypes.byref(pointer), ctypes.c_size_t(torch.cuda.mem_get_info()[0] - nbytes)
    )
    try:
        yield
    finally:
        runtime.cudaFree(pointer)


def any_size(rng):
    return (
        rng.choice(EDGES) if rng.random() < 0.2 else int(2 ** rng.uniform(*rng.choice([(0, 21), (19, 27)])))
    )


class Pair:
    """Gives torch and the simulation the same requests."""

    def __init__(self, expandable, capacity, streams):
        self._capacity, self._streams, self.live, self._tensor = capacity, streams, [], None
        self._unused = falling()
        if expandable:
            self.model = ExpandableAllocator(capacity)
        else:  # where ties go by address, that is the driver's choice and the simulation must be told
            self.model = CachingAllocator(capacity, None if TIES_GO_TO_OLDEST_SEGMENT else self._address)

    def _address(self, size):
        return self._unused(size) if self._tensor is None else self._tensor.data_ptr()

    def allocate(self, nbytes, stream):
        """Say whether there was room."""
        with torch.cuda.stream(self._streams[stream]), contextlib.suppress(torch.OutOfMemoryError):
            self._tensor = torch.empty(nbytes, dtype=torch.uint8, device=GPU)
        block = self.model.allocate(nbytes, stream)
        tensor, self._tensor = self._tensor, None
        assert self.model.out_of_memory == (tensor is None)
        if tensor is None:  # the simulation went on without its limit
            self.model.free(block)
            self.model.capacity, self.model.out_of_memory = self._capacity, False
            self.empty_cache()
        else:
            self.live.append((tensor, block))
        return tensor is not None

    def free(self, rng, used_on):
        tensor, block = self.live.pop(rng.randrange(len(self.live)))
        for stream in used_on:
            tensor.record_stream(self._streams[stream])
        self.model.free(block)

    def empty_cache(self):
        torch.cuda.empty_cache()
        self.model.empty_cache()


def run_trace(seed, expandable, streams):
    """Compare the counters after each request, and return how often each kind of request came."""
    rng, seen = random.Random(seed), Counter()
    capacity, count = rng.choice([64, 150, 300, 600, 4000]) * MIB, rng.randint(1, STREAMS)
    repeated, frees = [any_size(rng) for _ in range(4)], rng.uniform(0.3, 0.5)  # equal sizes make ties
    with room_for(capacity):
        pair, start = Pair(expandable, capacity, streams), counters()
        model = pair.model
        for index in range(LENGTH):
            draw, retries = rng.random(), model.retries
            if draw < 0.02:
                pair.empty_cache()
            elif draw < frees and model.allocated:
                used_on = rng.sample(range(count), rng.randint(1, count)) if rng.random() < 0.3 else []
                pair.free(rng, used_on)
                seen["record_stream"] += bool(used_on)
            else:
                stream = rng.randrange(count)
                fitted = pair.allocate(rng.choice(repeated) if rng.random() < 0.5 else any_size(rng), stream)
                seen["side stream"] += stream > 0
                seen["saved by a retry" if fitted else "out of memory"] += model.retries - retries
            real = tuple(now - before for now, before in zip(counters(), start, strict=True))
            assert (model.allocated, model.reserved, model.retries) == real, f"seed {seed}, request {index}"
        pair.live.clear()
    return seen


@pytest.mark.parametrize("expandable", [False, True], ids=["default", "expandable"])
def test_allocated_and_reserved_bytes_are_torchs_after_every_request(expandable):
    # No other test uses streams of high priority, so their pools are empty.
    streams = [torch.cuda.Stream(GPU, priority=-1) for _ in range(STREAMS)]
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    try:
        with torch.cuda.device(GPU):
            seen = sum((run_trace(seed, expandable, streams) for seed in range(TRACES)), Counter())
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        torch.cuda.empty_cache()
    assert len(seen) == 4 and min(seen.values()) > TRACES / 2
