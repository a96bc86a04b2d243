"""PyTorch's CUDA caching allocator with default settings, on plain numbers.

The sizes are those of c10/core/AllocatorConfig.h and the rules those of c10/cuda/CUDACachingAllocator.cpp.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable

from fxmem._utils.units import MIB

MIN_BLOCK = 512
LARGEST_SMALL_BLOCK = MIB
SMALL_SEGMENT = 2 * MIB
SHARED_SEGMENT = 20 * MIB  # for large requests under OWN_SEGMENT_FROM
OWN_SEGMENT_FROM = 10 * MIB
SEGMENT_ROUNDING = 2 * MIB
STREAMS = 3  # the default one, and FSDP's two; a free block serves only the stream of its segment

# A block is one integer, its size above its address. A sorted list of them is then in best-fit order,
# and a step of tens of thousands of requests makes no objects for the garbage collector to visit.
Block = int
_SHIFT = 64
_ADDRESS = (1 << _SHIFT) - 1
_MIDDLE = 1 << 62

Placement = Callable[[int], int]
"""Gives a new segment of some size its address. Of two equally good free blocks the lower one is used."""


def address_of(block: Block) -> int:
    return block & _ADDRESS


def size_of(block: Block) -> int:
    return block >> _SHIFT


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def rising() -> Placement:
    """Place each segment above the last, so that ties go to the oldest segment."""
    end = _MIDDLE

    def place(size: int) -> int:
        nonlocal end
        end += size
        return end - size

    return place


def falling() -> Placement:
    """Place each segment below the last, as the driver mostly does on Linux."""
    start = _MIDDLE

    def place(size: int) -> int:
        nonlocal start
        start -= size
        return start

    return place


class CachingAllocator:
    """Hands out blocks of segments that it keeps until `empty_cache`, or until `capacity` is reached.

    A request that fails after releasing the cache sets `out_of_memory` and lifts the limit, so that
    the counters go on to say what a large enough GPU would need.

    >>> allocator = CachingAllocator()
    >>> block = allocator.allocate(1000)
    >>> allocator.allocated, allocator.reserved
    (1024, 2097152)
    """

    _largest_unsplit_rest = LARGEST_SMALL_BLOCK  # of a large block; a small one always splits

    def __init__(self, capacity: float = math.inf, place: Placement | None = None) -> None:
        self.capacity = capacity
        self.allocated = 0
        self.reserved = 0
        self.peak_reserved = 0
        self.retries = 0
        self.driver_calls = 0  # for more memory
        self.out_of_memory = False
        self.segments: dict[int, int] = {}  # address to size
        self._place = place or rising()
        self._pools: list[list[Block]] = [[] for _ in range(2 * STREAMS)]  # small, then large, by stream
        self._streams: dict[int, int] = {}  # by address, for blocks in use on a side stream
        self._free_from: dict[int, int] = {}  # a free block's address to its size
        self._free_until: dict[int, int] = {}  # a free block's end to its address

    def allocate(self, nbytes: int, stream: int = 0) -> Block:
        """Return a block for a request of at least one byte."""
        size = (nbytes + MIN_BLOCK - 1) & -MIN_BLOCK
        small = size <= LARGEST_SMALL_BLOCK
        pool = self._pools[2 * stream if small else 2 * stream + 1]
        index = bisect_left(pool, size << _SHIFT)
        block = self._grow(pool, size) if index == len(pool) else self._take(pool, index)
        whole, address = block >> _SHIFT, block & _ADDRESS
        if stream:
            self._streams[address] = stream
        del self._free_from[address]
        rest = whole - size
        if rest > (0 if small else self._largest_unsplit_rest):
            split = address + size
            self._free_from[split] = rest
            self._free_until[address + whole] = split
            insort(pool, rest << _SHIFT | split)
            self.allocated += size
            return size << _SHIFT | address
        del self._free_until[address + whole]
        self.allocated += whole
        return block

    def free(self, block: Block) -> None:
        size, address = block >> _SHIFT, block & _ADDRESS
        self.allocated -= size
        first = 2 * self._streams.pop(address, 0) if self._streams else 0
        self._cache(self._pools[first + 1 if size > LARGEST_SMALL_BLOCK else first], address, size)

    def empty_cache(self) -> None:
        """Give back every segment that is wholly free."""
        for pool in self._pools:
            for block in [block for block in pool if self.segments.get(address_of(block)) == size_of(block)]:
                self._uncache(pool, block)
                self.reserved -= self.segments.pop(address_of(block))

    def free_blocks(self) -> list[Block]:
        return [block for pool in self._pools for block in pool]

    def _number(self, pool: list[Block]) -> int:
        """Return the place of a pool, which is even for a small one."""
        number = 0
        while self._pools[number] is not pool:
            number += 1
        return number

    _take: Callable[[list[Block], int], Block] = staticmethod(list.pop)

    def _cache(self, pool: list[Block], start: int, size: int) -> Block:
        """Put a range in its pool, merged with its free neighbours in the same segment."""
        end = start + size
        free_from, free_until = self._free_from, self._free_until
        if end in free_from and end not in self.segments:
            after = free_from.pop(end)
            del pool[bisect_left(pool, after << _SHIFT | end)]
            end += after
        if start in free_until and start not in self.segments:
            before = free_until.pop(start)
            del pool[bisect_left(pool, (start - before) << _SHIFT | before)]
            start = before
        free_from[start] = size = end - start
        free_until[end] = start
        block = size << _SHIFT | start
        insort(pool, block)
        return block

    def _uncache(self, pool: list[Block], block: Block) -> None:
        del pool[bisect_left(pool, block)]
        del self._free_from[address_of(block)]
        del self._free_until[address_of(block) + size_of(block)]

    def _grow(self, pool: list[Block], size: int) -> Block:
        """Get memory from the driver, and return a free block of at least `size` that is in no pool."""
        if self.reserved + (growth := self._growth(pool, size)) > self.capacity:
            self.retries += 1
            self.empty_cache()
            if self.reserved + (growth := self._growth(pool, size)) > self.capacity:
                self.out_of_memory = True
                self.capacity = math.inf
        self.driver_calls += 1
        self.reserved += growth
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return pool.pop(bisect_left(pool, self._reserve(pool, size)))

    def _growth(self, pool: list[Block], size: int) -> int:
        if self._number(pool) % 2 == 0:
            return SMALL_SEGMENT
        return SHARED_SEGMENT if size < OWN_SEGMENT_FROM else round_up(size, SEGMENT_ROUNDING)

    def _reserve(self, pool: list[Block], size: int) -> Block:
        size = self._growth(pool, size)
        address = self._place(size)
        self.segments[address] = size
        return self._cache(pool, address, size)


class ExpandableAllocator(CachingAllocator):
    """The allocator with `expandable_segments:True`: one range of addresses a pool, mapped page by page."""

    _largest_unsplit_rest = 0
    _SPAN = SHARED_SEGMENT << 36  # of each pool's addresses, a multiple of both page sizes

    def __init__(self, capacity: float = math.inf) -> None:
        super().__init__(capacity)
        self.segments = {number * self._SPAN: self._SPAN for number in range(len(self._pools))}
        self._unmapped = dict(self.segments)  # address to size

    def empty_cache(self) -> None:
        """Unmap every page that is wholly free."""
        for pool in self._pools:
            page = self._page(pool)
            for block in list(pool):
                start, end = address_of(block), address_of(block) + size_of(block)
                first, last = round_up(start, page), end // page * page
                if first >= last:
                    continue
                self._uncache(pool, block)
                for left, right in ((start, first), (last, end)):
                    if left < right:
                        self._cache(pool, left, right - left)
                self._unmapped[first] = last - first
                self.reserved -= last - first
        for start in sorted(self._unmapped, reverse=True):
            end = start + self._unmapped[start]
            if end not in self.segments:
                self._unmapped[start] += self._unmapped.pop(end, 0)

    def _take(self, pool: list[Block], index: int) -> Block:  # type: ignore[override]
        # A block that borders on unmapped pages counts as the size that it could grow to.
        while index + 1 < len(pool) and self._reach(pool[index + 1]) < self._reach(pool[index]):
            index += 1
        return pool.pop(index)

    def _reach(self, block: Block) -> int:
        size = block >> _SHIFT
        return size + self._unmapped.get((block & _ADDRESS) + size, 0)

    def _page(self, pool: list[Block]) -> int:
        return SHARED_SEGMENT if self._number(pool) % 2 else SMALL_SEGMENT

    def _pages_to_map(self, pool: list[Block], size: int) -> list[tuple[int, int]]:
        """Return the ranges to map so that the lowest run of free and unmapped memory holds `size`."""
        base = self._number(pool) * self._SPAN
        for hole in sorted(start for start in self._unmapped if base <= start < base + self._SPAN):
            at = self._free_until.get(hole, hole)
            goal, ranges = at + size, []
            while at < goal and (at in self._free_from or at in self._unmapped):
                if at in self._unmapped:
                    ranges.append((at, min(self._unmapped[at], round_up(goal - at, self._page(pool)))))
                    at += ranges[-1][1]
                else:
                    at += self._free_from[at]
            if at >= goal:
                return ranges
        raise OverflowError(f"No address space holds {size} bytes.")

    def _growth(self, pool: list[Block], size: int) -> int:
        return sum(length for _, length in self._pages_to_map(pool, size))

    def _reserve(self, pool: list[Block], size: int) -> Block:
        for start, length in self._pages_to_map(pool, size):
            if rest := self._unmapped.pop(start) - length:
                self._unmapped[start + length] = rest
            block = self._cache(pool, start, length)
        return block
