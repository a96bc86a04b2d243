"""The states of random number generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from fxmem._torch.cuda import no_function_modes
from fxmem._torch.rewrite import without_dispatch


class Source(NamedTuple):
    """How to read and set one generator."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


def source_of(value: Any) -> Source | None:
    """Return the source behind one of torch's, Python's or NumPy's generators, or None for anything else."""
    if isinstance(value, torch.Generator):
        return Source(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Source(value.getstate, value.setstate)
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        if isinstance(value, numpy_random.RandomState):
            return Source(value.get_state, value.set_state)
        if isinstance(value, (numpy_random.Generator, numpy_random.BitGenerator)):
            bits = getattr(value, "bit_generator", value)
            return Source(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    return None


def global_sources(devices: Iterable[torch.device], beyond_torch: bool) -> list[Source]:
    """Return the generators that code draws from when it names none."""
    sources = [Source(torch.get_rng_state, torch.set_rng_state)]
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            sources.append(
                Source(partial(backend.get_rng_state, device), partial(backend.set_rng_state, device=device))
            )
    if beyond_torch:
        sources.append(Source(random.getstate, random.setstate))
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random is not None:
            sources.append(Source(numpy_random.get_state, numpy_random.set_state))
    return sources


class Draws:
    """Where some generators stood at one moment."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.states = [(source, source.get()) for source in sources]

    def now(self) -> Draws:
        return Draws(source for source, _ in self.states)

    def moved(self) -> list[tuple[Source, Any]]:
        """Return the states of the generators that were drawn from since."""
        return [(source, state) for source, state in self.states if not _same(source.get(), state)]

    def rewind(self) -> None:
        for source, state in self.states:
            source.set(state)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        with no_function_modes(), without_dispatch():  # bookkeeping, which is no part of the step
            return torch.equal(first, second)
    if isinstance(first, dict):
        return all(_same(value, second[key]) for key, value in first.items())
    if isinstance(first, tuple) and isinstance(first[0], str):  # NumPy's legacy state holds an array
        return all(map(_same, first, second))
    equal = first == second
    return equal if isinstance(equal, bool) else bool(equal.all())
