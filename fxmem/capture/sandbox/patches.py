"""Replace a function for the capturing thread alone."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def for_this_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Make this thread's calls of `owner.name` go to `replacement(original, *args, **kwargs)`.

    Captures run one at a time, so patches are undone in the reverse of their order.
    """
    original = getattr(owner, name)
    inherited = name not in vars(owner)
    thread: int | None = threading.get_ident()

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    try:
        setattr(owner, name, patched)
        yield
    finally:
        thread = None  # a module imported meanwhile may have kept `patched` under its own name
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
