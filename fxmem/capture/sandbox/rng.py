"""Keep a captured step away from the real generators, and count the states that it saves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxmem._torch.dispatch import untraced
from fxmem.capture.sandbox.patches import for_this_thread

Count = Callable[[torch.Tensor], torch.Tensor]

# Checkpointing and seeding write the global generator, which real training in another thread draws from.
_SETTERS = [
    *((owner, name) for owner in (torch, torch.random) for name in ("set_rng_state", "manual_seed", "seed")),
    *((torch.cuda, name) for name in ("set_rng_state", "manual_seed", "manual_seed_all")),
]


class _CountedGenerator(torch.Generator):
    count: Count

    def get_state(self) -> torch.Tensor:
        return self.count(super().get_state())


def advanced(state: torch.Tensor, draws: int) -> torch.Tensor:
    """Return a valid state that differs for each number of draws, since code may keep one only if it moved.

    A CPU generator's state starts with its seed, which is only reported and never drawn from.
    """
    with untraced():
        state[:8] = torch.tensor(list(draws.to_bytes(8, "little")), dtype=torch.uint8, device="cpu")
    return state


def counted_copy(generator: torch.Generator, count: Count) -> torch.Generator:
    """Return a generator in the same state, whose saved states pass through `count`."""
    copy = _CountedGenerator(generator.device)
    copy.set_state(generator.get_state())
    copy.count = count
    return copy


@contextlib.contextmanager
def global_generator(count: Count) -> Iterator[None]:
    """Ignore this thread's writes to the global generators, and pass the states it saves through `count`.

    C++ allocates a state (5,056 bytes) without the dispatcher, so no mode sees it.
    """

    def ignore(*_: Any, **__: Any) -> torch.Generator:
        return torch.Generator()

    with contextlib.ExitStack() as stack:
        for owner, name in _SETTERS:
            stack.enter_context(for_this_thread(owner, name, ignore))
        for owner in (torch, torch.random):
            stack.enter_context(for_this_thread(owner, "get_rng_state", lambda original: count(original())))
        yield
