"""What a DataLoader holds, from its settings and its dataset's attributes. No sample is read."""

from __future__ import annotations

import contextlib
import re
import sys
import types
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from fxmem._utils.pytree import named_tensors
from fxmem._utils.units import format_bytes
from fxmem.capture.batch import Batch
from fxmem.errors import InputError

_DEPTH = 10  # datasets within datasets, then containers
_SAMPLED = 64  # entries of a long list that stand for the rest
# Samples are often kept smaller than they are batched: bytes for floats, or text for ids. Labels alone are
# smaller still.
_COMPACTION = 16
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w{1,4}|\S*[/\\]\S*")


@dataclass(frozen=True)
class LoaderFacts:
    """Sizes are bytes on the host, but for `device_bytes`."""

    preloaded: bool
    dataset_bytes: int
    device_bytes: int  # of the dataset, on a GPU
    pinned: bool
    workers: int
    prefetched_batches: int
    prefetch_bytes: int
    feeds_a_card: bool

    @property
    def notes(self) -> list[str]:
        held = format_bytes(self.dataset_bytes)
        notes = [f"The dataset reads its samples on demand; it holds {held} of arrays and text."]
        if self.preloaded:
            notes = [
                f"The dataset is preloaded: it holds {held} of host memory, which the peak does not count. "
                "A dataset that reads each sample in __getitem__ would hold only the batches."
            ]
            if self.workers:
                notes[0] += " Workers can each come to hold a copy of its Python objects and NumPy arrays."
        if self.device_bytes:
            notes.append(
                f"The dataset holds {format_bytes(self.device_bytes)} on the GPU, on top of the peak. Keep "
                "it on the host, and move each batch."
            )
        if self.pinned:
            use = (
                "which speeds their copy to the GPU" if self.feeds_a_card else "which does nothing for a CPU"
            )
            notes.append(f"Batches are pinned, {use}. Pinned memory is the host's, and is cached once freed.")
        else:
            use = " pin_memory=True speeds their copy, and takes none of the GPU." * self.feeds_a_card
            notes.append(f"Batches are not pinned.{use}")
        if not self.prefetched_batches:
            return [*notes, "Nothing is prefetched: there are no workers."]
        return [
            *notes,
            f"Prefetching holds up to {self.prefetched_batches} batches like the example, "
            f"{format_bytes(self.prefetch_bytes)} of host memory: num_workers times prefetch_factor.",
        ]


def inspect_loader(loader: Any, inputs: Any, target: Any, feeds_a_card: bool) -> LoaderFacts:
    if not isinstance(loader, DataLoader):
        raise InputError(f"loader= must be a torch.utils.data.DataLoader, not {type(loader).__name__}.")
    tensors = {id(t): t for t in named_tensors((inputs, target), "").values()}
    batch_bytes = sample_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    with contextlib.suppress(InputError):
        sample_bytes //= Batch(inputs, target).size
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        batch_bytes = sample_bytes * size if size else batch_bytes

    dataset, counter = loader.dataset, _Counter()
    counter.visit(dataset, 1.0, _DEPTH)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    samples = counter.longest
    with contextlib.suppress(TypeError, NotImplementedError):  # a stream
        samples = len(dataset) if isinstance(dataset, Sized) else samples
    held = counter.host + counter.device
    batches = loader.num_workers * (loader.prefetch_factor or 0)
    return LoaderFacts(
        preloaded=held > 0 and held * _COMPACTION >= max(samples * sample_bytes, batch_bytes * _COMPACTION),
        dataset_bytes=round(counter.host),
        device_bytes=round(counter.device),
        pinned=bool(loader.pin_memory),
        workers=loader.num_workers,
        prefetched_batches=batches,
        prefetch_bytes=batches * batch_bytes,
        feeds_a_card=feeds_a_card,
    )


class _Counter:
    """Adds up the data that an object holds. File names and mapped files are not data in memory."""

    def __init__(self) -> None:
        self.host = self.device = 0.0
        self.longest = 0
        self._seen: dict[int, Any] = {}  # holds each object, so that no other takes its id
        self._blocks: set[int] = set()
        self._mapped = _mapped_files()

    def visit(self, item: Any, weight: float, depth: int) -> None:
        """`weight` is how many entries this one stands for."""
        if isinstance(item, (int, float)):
            self.host += 8 * weight
            return
        if id(item) in self._seen or not depth or isinstance(item, (type, types.ModuleType, nn.Module)):
            return
        self._seen[id(item)] = item
        numpy, pillow = sys.modules.get("numpy"), sys.modules.get("PIL.Image")
        if isinstance(item, torch.Tensor):
            self._tensor(item, weight)
        elif numpy and isinstance(item, numpy.ndarray):
            if item.dtype.hasobject:
                self._entries(item.ravel(), weight, depth)
            elif item.dtype.kind not in "US" or not (item.size and _FILE_NAME.fullmatch(str(item.flat[0]))):
                self._block(item.ctypes.data, 0 if isinstance(item, numpy.memmap) else item.nbytes, weight)
        elif pillow and isinstance(item, pillow.Image):
            self.host += item.width * item.height * len(item.getbands()) * weight
        elif isinstance(item, (str, bytes, bytearray)):
            self.host += 0 if isinstance(item, str) and _FILE_NAME.fullmatch(item) else len(item) * weight
        elif type(item).__module__.startswith("pandas") and hasattr(item, "memory_usage"):
            self.visit([column.to_numpy() for column in _columns(item)], weight, depth - 1)
        elif type(item).__module__.startswith("pyarrow") and hasattr(item, "columns"):
            for chunk in (chunk for column in item.columns for chunk in column.chunks):
                for buffer in filter(None, chunk.buffers()):
                    self._block(buffer.address, buffer.size, weight)
        elif isinstance(item, (list, tuple)):
            self._entries(item, weight, depth)
        elif isinstance(item, dict):
            self._entries(list(item.values()), weight, depth)
        elif isinstance(getattr(item, "__dict__", None), Mapping) and not isinstance(
            item, types.FunctionType
        ):
            for entry in vars(item).values():
                self.visit(entry, weight, depth - 1)

    def _entries(self, entries: Any, weight: float, depth: int) -> None:
        self.longest = max(self.longest, len(entries))
        picked = entries[:: max(len(entries) // _SAMPLED, 1)]
        for entry in picked:
            self.visit(entry, weight * len(entries) / len(picked), depth - 1)

    def _tensor(self, tensor: torch.Tensor, weight: float) -> None:
        if tensor.is_meta or tensor.layout is not torch.strided:
            return
        if not tensor.is_cpu:
            self.device += tensor.nbytes * weight
        else:
            self._block(tensor.data_ptr(), min(tensor.nbytes, tensor.untyped_storage().nbytes()), weight)

    def _block(self, address: int, nbytes: int, weight: float) -> None:
        if address not in self._blocks and not any(address in span for span in self._mapped):
            self._blocks.add(address)
            self.host += nbytes * weight


def _columns(table: Any) -> list[Any]:
    return [table] if table.ndim == 1 else [column for _, column in table.items()]


def _mapped_files() -> list[range]:
    """Return the addresses at which Linux maps files other than libraries and shared memory."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return []
    found = (re.match(r"(\w+)-(\w+) [^/]* /(?!dev/|memfd:)(?!.*\.so\b)", line) for line in lines)
    return [range(int(match[1], 16), int(match[2], 16)) for match in found if match]
