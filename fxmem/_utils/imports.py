"""Import other libraries without what they say about themselves."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """Show no warning. `catch_warnings` would also undo the filters that a library sets as it loads."""
    level, show = logging.root.manager.disable, warnings.showwarning
    logging.disable(max(level, logging.WARNING))
    warnings.showwarning = lambda *_, **__: None
    try:
        yield
    finally:
        logging.disable(level)
        warnings.showwarning = show
