"""Pinned host memory for offloaded tensors, in pages of one size.

torch's pinned allocator (ATen/core/CachingHostAllocator.h) rounds each request up to a power of two, and
keeps a freed block for requests of that size only. A block for each tensor could take twice the tensors'
bytes, and as much again for each other batch size. Pages of one power of two are never rounded, and serve
any later step.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxmem.capture.tensors.standin import StandIn
from fxmem.rewrite.techniques.transfers import Transfer, has_streams, side_stream

PAGE_BYTES = 2**22  # about 0.1 ms on the fastest PCIe link, so that starting a copy takes less than it runs
_ALIGNMENT = 512
# Beside the pages, regions pin the checksums and samples that they compare, and torch the scalars that it
# reads. A sample takes at most 256 bytes, so this is room for four thousand.
SMALL_COPIES_BYTES = 2**20


@dataclass(slots=True)
class Usage:
    """The bytes of the pages that stand-ins would be in."""

    now: int = 0
    peak: int = 0

    @property
    def host_bytes(self) -> int:
        return self.peak + SMALL_COPIES_BYTES if self.peak else 0


_USAGE: contextvars.ContextVar[Usage | None] = contextvars.ContextVar("pinned usage", default=None)


@contextlib.contextmanager
def counting() -> Iterator[Usage]:
    """Count the pages of the captures in this block."""
    token = _USAGE.set(usage := Usage())
    try:
        yield usage
    finally:
        _USAGE.reset(token)


def pinned_bytes(sizes: Iterable[int]) -> int:
    """Return what one call takes for storages of these sizes."""
    return _rounded(sum(_rounded(size, _ALIGNMENT) for size in sizes), PAGE_BYTES)


# The GPUs whose copies may still run on pages that have gone back to torch's cache.
_RETURNED: set[torch.device] = set()


class _Page:
    """It goes back to torch's cache with the last tensor that has a piece of it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._gpu = tensor.device if has_streams(tensor) else None
        self._usage = (_USAGE.get() if isinstance(tensor, StandIn) else None) or Usage()
        self._usage.now += PAGE_BYTES
        self._usage.peak = max(self._usage.peak, self._usage.now)
        self._returned = _RETURNED  # a page may outlive this module's globals
        if not isinstance(tensor, StandIn):
            self.memory = torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda)

    def __del__(self) -> None:
        self._usage.now -= PAGE_BYTES
        if self._gpu is not None:
            self._returned.add(self._gpu)


class _Piece(NamedTuple):
    page: _Page
    start: int
    nbytes: int


class Pages:
    """Hands out the pages of one call, end to end."""

    def __init__(self) -> None:
        self._last: _Page | None = None
        self._used = 0

    def take(self, tensor: torch.Tensor) -> list[_Piece]:
        left, pieces = tensor.nbytes, []
        if (
            has_streams(tensor)
            and tensor.device in _RETURNED
            and not torch.cuda.is_current_stream_capturing()
        ):
            # torch reuses a page once its copies have run. A host that is a step ahead of the device would
            # otherwise pin a second set.
            _RETURNED.discard(tensor.device)
            side_stream(tensor.device).synchronize()
        while left:
            if self._last is None or self._used == PAGE_BYTES:
                self._last, self._used = _Page(tensor), 0
            pieces.append(_Piece(self._last, self._used, min(left, PAGE_BYTES - self._used)))
            left -= pieces[-1].nbytes
            self._used += _rounded(pieces[-1].nbytes, _ALIGNMENT)
        return pieces

    def close(self) -> None:
        self._last = None


class HostCopy:
    """The place of a flat tensor's contents."""

    def __init__(self, flat: torch.Tensor, pages: Pages) -> None:
        self._count, self._dtype, self._device = len(flat), flat.dtype, flat.device
        self._pieces = pages.take(flat)
        # One copy has the same effect on the device's memory as thousands, and is recorded faster.
        is_real = not isinstance(flat, StandIn)
        self._whole = None if is_real else torch.empty(len(flat), dtype=flat.dtype, device="cpu")

    def send(self, flat: torch.Tensor) -> Transfer:
        return Transfer(flat, self._beside(flat))

    def fetch(self) -> Transfer:
        if self._whole is not None:
            return Transfer(self._whole.to(self._device), ())
        flat = torch.empty(self._count, dtype=self._dtype, device=self._device)
        return Transfer(flat, [(on_device, on_host) for on_host, on_device in self._beside(flat)])

    def _beside(self, flat: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if self._whole is not None:
            return [(self._whole, flat)]
        parts = flat.view(torch.uint8).split([piece.nbytes for piece in self._pieces])
        places = (page.memory.narrow(0, start, nbytes) for page, start, nbytes in self._pieces)
        return list(zip(places, parts, strict=True))


def _rounded(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit
