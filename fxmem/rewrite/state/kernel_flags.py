"""The switches that decide which kernels a piece of forward code runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from fxmem._torch import rewrite as private
from fxmem._torch.switches import read_switches, write_switches


@cache
def _device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = dict.fromkeys(["cpu", "cuda", *([accelerator.type] if accelerator else [])])
    return tuple(kind for kind in kinds if torch.amp.is_autocast_available(kind))


class Settings(NamedTuple):
    """Grad mode, autocast, the switches of `torch.backends` and the function modes at one moment."""

    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]
    weight_cache: bool
    switches: tuple[Any, ...]
    modes: list[Any]

    @classmethod
    def now(cls) -> Settings:
        return cls(
            torch.is_grad_enabled(),
            tuple([(torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in _device_types()]),
            torch.is_autocast_cache_enabled(),
            read_switches(),
            private.function_modes(),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put these settings in force for a while."""
        before = Settings.now()
        nested = torch.autocast_increment_nesting() > 1
        # Inside the user's autocast, the cache would hold on to casts until that ends.
        inside = self._replace(weight_cache=self.weight_cache and not nested)
        try:
            inside._set(before)
            with private.function_modes_added(self.modes):
                yield
        finally:
            before._set(inside)
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    def _set(self, current: Settings) -> None:
        torch.set_grad_enabled(self.grad)
        torch.set_autocast_cache_enabled(self.weight_cache)
        if self.autocast != current.autocast:
            for kind, (enabled, dtype) in zip(_device_types(), self.autocast, strict=True):
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, dtype)
        if self.switches != current.switches:  # these are the whole process's, so touch them sparingly
            write_switches(self.switches)
