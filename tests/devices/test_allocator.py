import random
from itertools import pairwise

import pytest

from fxmem._utils.units import MIB
from fxmem.devices.allocator import (
    CachingAllocator,
    ExpandableAllocator,
    address_of,
    falling,
    rising,
    round_up,
    size_of,
)


@pytest.mark.parametrize(
    ("asked", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (513, 1024, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_a_request_is_rounded_and_gets_a_segment_by_its_size(asked, allocated, reserved):
    allocator = CachingAllocator()
    allocator.allocate(asked)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


@pytest.mark.parametrize(("placement", "winner"), [(rising, 0), (falling, 1)])
def test_a_tie_goes_to_the_segment_that_the_placement_puts_lower(placement, winner):
    allocator = CachingAllocator(place=placement())
    blocks = [allocator.allocate(12 * MIB) for _ in range(2)]
    for block in blocks:
        allocator.free(block)
    assert allocator.allocate(12 * MIB) == blocks[winner]


def test_neighbouring_segments_never_merge():
    allocator = CachingAllocator()
    for block in [allocator.allocate(12 * MIB) for _ in range(2)]:
        allocator.free(block)
    allocator.allocate(24 * MIB)
    assert allocator.reserved == 48 * MIB


def test_one_live_block_pins_its_segment_unless_segments_are_expandable():
    for allocator, fits in ((CachingAllocator(140 * MIB), False), (ExpandableAllocator(140 * MIB), True)):
        allocator.free(allocator.allocate(100 * MIB))
        allocator.allocate(2 * MIB)
        allocator.allocate(110 * MIB)
        assert allocator.out_of_memory is not fits


def test_expandable_segments_unmap_whole_pages_and_map_the_lowest_hole_first():
    allocator = ExpandableAllocator()
    _, middle, _ = (allocator.allocate(size * MIB) for size in (10, 60, 10))
    allocator.free(middle)
    allocator.empty_cache()
    assert allocator.reserved == 40 * MIB
    assert allocator.allocate(60 * MIB) == middle
    assert allocator.reserved == 80 * MIB


def test_expandable_segments_keep_the_growing_end_for_last():
    allocator = ExpandableAllocator()
    hole, _ = allocator.allocate(10 * MIB), allocator.allocate(6 * MIB)
    allocator.free(hole)
    assert address_of(allocator.allocate(3 * MIB)) == address_of(hole)


def check_invariants(allocator, live):
    free = allocator.free_blocks()
    assert allocator.allocated == sum(map(size_of, live))
    assert allocator.reserved == allocator.allocated + sum(map(size_of, free))
    assert allocator.reserved <= min(allocator.peak_reserved, allocator.capacity)
    for low, high in pairwise(sorted([*live, *free], key=address_of)):
        end = address_of(low) + size_of(low)
        assert end <= address_of(high)
        if end == address_of(high) and end not in allocator.segments:
            assert low in live or high in live, "free neighbours must have merged"
    for block, asked in live.items():
        assert address_of(block) % 512 == 0
        unsplit = MIB if asked > MIB and not isinstance(allocator, ExpandableAllocator) else 0
        assert 0 <= size_of(block) - round_up(asked, 512) <= unsplit


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "make",
    [CachingAllocator, ExpandableAllocator, lambda capacity: CachingAllocator(capacity, falling())],
    ids=["oldest first", "expandable", "newest first"],
)
def test_random_requests_keep_the_invariants(make, seed):
    rng = random.Random(seed)
    allocator, live = make(rng.choice([300, 600, 10_000]) * MIB), {}
    for _ in range(400):
        draw = rng.random()
        if draw < 0.03:
            allocator.empty_cache()
        elif draw < 0.5 and live:
            block = rng.choice(list(live))
            del live[block]
            allocator.free(block)
        else:
            asked = int(2 ** rng.uniform(*rng.choice([(0, 21), (19, 26.5)])))
            fitting = [
                size_of(block)
                for block in allocator.free_blocks()
                if size_of(block) >= asked and same_pool(allocator, block, asked)
            ]
            before = allocator.reserved
            live[allocator.allocate(asked)] = asked
            assert not fitting or allocator.reserved == before, "a cached block must be reused"
        check_invariants(allocator, live)
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved, allocator.free_blocks()) == (0, 0, [])


def same_pool(allocator, block, asked):
    start = max(start for start in allocator.segments if start <= address_of(block))
    small = start == 0 if isinstance(allocator, ExpandableAllocator) else allocator.segments[start] == 2 * MIB
    return small == (asked <= MIB)
