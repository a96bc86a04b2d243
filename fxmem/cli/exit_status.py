"""How the command ends: its status, its messages, and where it may write."""

from __future__ import annotations

import enum
import sys
from pathlib import Path

from fxmem._utils.display import printable
from fxmem.errors import InputError


class Status(enum.IntEnum):
    DONE = 0
    PREDICTION_MISSED = 1
    ERROR = 2
    DOES_NOT_FIT = 3
    INTERRUPTED = 130


def tell(message: str) -> None:
    """Write one line to standard error."""
    print(f"fxmem: {printable(' '.join(message.split()))}", file=sys.stderr)


def writable(path: Path) -> Path:
    """Return `path`, or refuse it before any work is done."""
    if path.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: it is a folder.")
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {str(path)!r}: it is no ordinary file.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: its folder does not exist.")
    return path
