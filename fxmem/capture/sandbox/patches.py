"""Replace a function for some threads alone."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxmem._utils.bytecode import mark_as_patch


def for_this_thread(
    owner: Any, name: str, replacement: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Make this thread's calls of `owner.name` go to `replacement(original, *args, **kwargs)`."""
    thread = threading.get_ident()
    return where(lambda: threading.get_ident() == thread, owner, name, replacement)


@contextlib.contextmanager
def where(
    applies: Callable[[], bool], owner: Any, name: str, replacement: Callable[..., Any]
) -> Iterator[None]:
    """Make calls of `owner.name` go to `replacement(original, *args, **kwargs)` whenever `applies()`.

    Captures run one at a time, so patches are undone in the reverse of their order.
    """
    original = getattr(owner, name)
    own = vars(owner).get(name)  # a static method stays one
    active = True

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and active and applies():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    mark_as_patch(patched)
    try:
        setattr(owner, name, patched)
        yield
    finally:
        active = False  # a module imported meanwhile may have kept `patched` under its own name
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
