"""List the storages that are alive."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from dataclasses import replace
from typing import Any

import torch

from fxmem._torch import live as private
from fxmem._torch.dispatch import untraced
from fxmem._utils.units import format_bytes
from fxmem.analysis.live.introspect import is_a, storages_of
from fxmem.analysis.live.listing import LiveStorage, LiveTensors
from fxmem.analysis.live.owners import Owner, claims
from fxmem.analysis.live.referrers import variables

# Addresses are used again, so a storage is known by a number that it keeps for life.
_SERIALS: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_NEXT_SERIAL = itertools.count()


def live_tensors() -> LiveTensors:
    """List every live storage of this process, with its device, shape, size and owner.

    The listing holds no tensor. Subtract an earlier one to see what has changed.

    >>> before = live_tensors()
    >>> layer = torch.nn.Linear(256, 256, bias=False)
    >>> [(storage.owner, storage.nbytes) for storage in live_tensors() - before]
    [('weight', 262144)]
    """
    return scan(sys._getframe(1))


def scan(caller: Any) -> LiveTensors:
    """List the storages, with names from the frame `caller` outwards."""
    variables(caller)  # drops the frames' old snapshots of their variables, which may hold cycles
    gc.collect()
    found: dict[int, tuple[int, LiveStorage]] = {}
    with untraced():
        for item, owner in claims(variables(caller)):
            for storage, tensor in storages_of(item) if is_a(item, torch.Tensor) else [(item, None)]:
                if (address := private.address(storage)) and serial(storage) not in found:
                    found[serial(storage)] = address, _describe(storage, tensor, owner)
    storages = _without_overlaps(list(found.values()))
    return LiveTensors(storages, notes=_beyond_tensors(storages))


def serial(storage: Any) -> int:
    return _SERIALS.setdefault(storage, next(_NEXT_SERIAL))


def _describe(storage: Any, tensor: torch.Tensor | None, owner: Owner) -> LiveStorage:
    nbytes = storage.nbytes()
    shape = None if tensor is None else private.read(tensor, "shape")
    dtype = torch.uint8 if tensor is None else private.read(tensor, "dtype")
    sizes = (nbytes // dtype.itemsize,) if shape is None else tuple(shape)
    return LiveStorage(
        owner.name, owner.holder, owner.kind, str(storage.device), sizes, dtype, nbytes, serial(storage)
    )


def _without_overlaps(placed: list[tuple[int, LiveStorage]]) -> list[LiveStorage]:
    """Count memory once where storages share it, as those made through NumPy or DLPack do."""
    kept, ends = [], dict[str, int]()
    for start, storage in sorted(placed, key=lambda pair: (pair[0], -pair[1].nbytes)):
        end, counted = start + storage.nbytes, max(start, ends.get(storage.device, 0))
        if end > counted:
            kept.append(replace(storage, nbytes=end - counted))
            ends[storage.device] = end
    return kept


def _beyond_tensors(storages: list[LiveStorage]) -> list[str]:
    notes = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        allocated, reserved = torch.cuda.memory_allocated(index), torch.cuda.memory_reserved(index)
        listed = sum(storage.nbytes for storage in storages if storage.device == f"cuda:{index}")
        if reserved:
            notes.append(
                f"cuda:{index} has {format_bytes(allocated)} allocated and {format_bytes(reserved)} "
                f"reserved. {format_bytes(max(allocated - listed, 0))} of the allocated memory is not "
                "listed: rounding, library workspaces and tensors that only C++ code knows."
            )
    return notes
