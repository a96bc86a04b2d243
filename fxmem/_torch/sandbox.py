"""Private APIs by which a step is kept from harming the user's run."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch.utils.data import dataloader

_C: Any = torch._C
_KEY = "fxmem_step"

# The functions by which `torch.save` opens its destination, and by which safetensors reads tensors.
ZIP_WRITER = ("torch.serialization", "_open_zipfile_writer")
SAFETENSORS_READERS = ("_flatten", "_flatten_as_ptr", "_find_shared_tensors")
# What every import of a module that is not loaded yet goes through.
IMPORTER = (sys.modules["_frozen_importlib"], "_find_and_load")


@contextlib.contextmanager
def marked(mark: object) -> Iterator[None]:
    """Mark this thread, and autograd's device threads while they run a backward call of this one."""
    before = current_mark()
    _stash(mark)
    try:
        yield
    finally:
        if before is None and hasattr(_C, "_remove_obj_from_tls"):
            _C._remove_obj_from_tls(_KEY)
        else:
            _stash(before)


def _stash(mark: object) -> None:
    box = [mark]
    references = sys.getrefcount(box)
    _C._stash_obj_in_tls(_KEY, box)
    if sys.getrefcount(box) == references:  # torch 2.11 gives up a reference that it never took
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))


def current_mark() -> Any:
    return _C._get_obj_in_tls(_KEY)[0] if _C._is_key_in_tls(_KEY) else None


def is_importing(code: CodeType) -> bool:
    """Say whether this code loads a module, or writes its bytecode."""
    return code.co_name == IMPORTER[1] or code.co_filename == "<frozen importlib._bootstrap_external>"


def has_workers(item: object) -> bool:
    """Say whether this is a data loader's iterator whose batches come from other processes."""
    return issubclass(type(item), dataloader._MultiProcessingDataLoaderIter)


def start_another_epoch(item: Any) -> None:
    """Let a data loader, or its iterator, draw from new passes over its sampler."""

    def indices(sampler: Any) -> Iterator[Any]:
        while len(sampler):
            yield from sampler

    if issubclass(type(item), dataloader.DataLoader):
        item._iterator = None  # that of persistent workers, which the next loop over it would reset
    elif type(item) is dataloader._SingleProcessDataLoaderIter and item._dataset_kind == 0:  # map-style
        sampler = item._index_sampler
        item._sampler_iter = indices(sampler) if hasattr(sampler, "__len__") else iter(sampler)
