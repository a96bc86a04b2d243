"""What fxmem asks of a parallel layout, and of one of its ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from fxmem.capture.tensors.standin import HOST
from fxmem.graph import Category, Phase, Site, Storage
from fxmem.parallel import Parallel

GATHER_STREAM, REDUCE_STREAM = 1, 2


class ParallelLayout(Protocol):
    """What the settings in `parallel=` mean for a capture, a plan and advice."""

    syncs_micro_batches: ClassVar[bool]  # under `accumulate`; otherwise only the last reduces gradients
    shards_weights: ClassVar[bool]  # into new parameters, which need a new optimizer

    def __init__(self, settings: Any) -> None: ...

    @staticmethod
    def of_live(model: nn.Module) -> Parallel | None:
        """Return the settings of a model that is in training under this layout."""

    def boundaries(self, model: nn.Module) -> set[str]:
        """Return the modules that a checkpoint region may lie in, but never around."""

    def compute_dtype(self) -> torch.dtype | None:
        """Return the dtype in which forward sees the weights, if the layout changes it."""

    def apply(self, model: nn.Module, recorder: Any, warnings: list[str]) -> Rank:
        """Make a model of stand-ins the first rank's, which holds the largest shards."""

    def setup_lines(self, model: nn.Module) -> list[str]:
        """Return the source with which a user puts `model` under this layout's default settings."""


class Rank:
    """One process of a parallel run."""

    def __init__(self, recorder: Any, warnings: list[str]) -> None:
        self.recorder = recorder
        self.warnings = warnings
        self.on_cpu = recorder.device is HOST
        self.syncs = True  # backward reduces the gradients over the ranks
        self.schedule: Callable[[], Any] | None = None  # runs a `Loop`'s forward and backward instead

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before

    def methods(self) -> dict[str, Any]:
        """Return what the parallel model offers to a user's own step, by name."""
        return {}

    def set_up(self, loop: Any) -> None:
        """Do what needs the `Loop`, such as its batch. No optimizer has been built yet."""

    def adopt(self, optimizer: Any) -> None:
        """Make an optimizer as if it had been built for the parallel model."""

    def end_step(self) -> None:
        """Do what the first real step leaves to the second, so that the second is steady."""

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        return self.recorder.handle_of(tensor).allocation.storage

    def label(
        self, tensor: torch.Tensor, category: Category, name: str, module: str | None, stream: int = 0
    ) -> torch.Tensor:
        """Say what the storage of `tensor` is for, and return `tensor`."""
        storage = self.storage_of(tensor)
        storage.category, storage.name, storage.site, storage.stream = category, name, Site(module), stream
        return tensor

    @contextlib.contextmanager
    def allocations(self) -> Iterator[list[Storage]]:
        """Yield a list that has, once the block has ended, the storages that were made in it."""
        operations, made = self.recorder.tracker.operations, list[Storage]()
        first = len(operations)
        yield made
        made += [storage for op in operations[first:] for storage in op.allocates]

    def label_unit(
        self, storages: list[Storage], category: Category, what: str, path: str, stream: int = 0
    ) -> None:
        """Say what these storages are for in the unit at `path`."""
        for storage in storages:
            storage.category, storage.name = category, f"{what} of {path or 'the root'}"
            storage.site, storage.stream = Site(path), stream

    def as_backward(self, function: Callable[..., Any], *args: Any) -> None:
        """Count as a part of backward a call that ends it, when no autograd node is running."""
        call_stack = self.recorder.call_stack
        phase, call_stack.outside = call_stack.outside, Phase.BACKWARD
        function(*args)
        call_stack.outside = phase

    def never_loaded(self, tensor: torch.Tensor) -> None:
        """Count a stand-in as if it had never been on the device."""
        storage, tracker = self.storage_of(tensor), self.recorder.tracker
        tracker.settle()
        tracker.alive.pop(storage, None)
        storage.nbytes = 0
