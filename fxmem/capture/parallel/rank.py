"""What the imitations of DDP and FSDP2 have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fxmem.capture.tensors.standin import HOST
from fxmem.graph import Category, Site, Storage


class Rank:
    """One process of a parallel run."""

    def __init__(self, recorder: Any, warnings: list[str]) -> None:
        self.recorder = recorder
        self.warnings = warnings
        self.on_cpu = recorder.device is HOST
        self.syncs = True  # backward reduces the gradients over the ranks

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before

    def methods(self) -> dict[str, Any]:
        """Return what the parallel model offers to a user's own step, by name."""
        raise NotImplementedError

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
