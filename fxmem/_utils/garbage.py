"""Pause the garbage collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def collecting_after() -> Iterator[None]:
    """Free the cycles of the predictions that the block makes and lets go: a large model's takes 100 MB.

    With the collector paused they stay young. A full collection would visit all of torch and transformers.
    """
    with collector_paused():
        try:
            yield
        finally:
            gc.collect(1)
