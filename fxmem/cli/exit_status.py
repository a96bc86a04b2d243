"""How the command ends: its status, its messages, and where it may write."""

from __future__ import annotations

import argparse
import difflib
import enum
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from fxmem._utils.display import printable
from fxmem.errors import InputError


class Status(enum.IntEnum):
    DONE = 0
    CHECK_FAILED = 1  # `verify` found a prediction out of bounds, or `diff` a peak that grew
    ERROR = 2
    DOES_NOT_FIT = 3
    INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords, allow_abbrev=False)  # a later flag would break a script's abbreviation

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse an unknown flag in the command that got it, whose flags and help are the ones to name."""
        self._words = list(args or ())
        options, rest = super().parse_known_args(args, namespace)
        self._refuse_unknown(rest)
        return options, rest

    def _refuse_unknown(self, words: Iterable[str]) -> None:
        for flag in (word.partition("=")[0] for word in words if word.startswith("--") and word != "--"):
            if flag not in (known := self._option_string_actions):
                close = difflib.get_close_matches(flag, known, 1, 0.75)
                self.error(f"unknown flag {flag}" + (f" (did you mean {close[0]}?)" if close else ""))

    def error(self, message: str) -> NoReturn:
        if message.startswith("the following arguments are required"):  # --help and --version need none
            self._refuse_unknown(self._words)
        raise InputError(f"{message}. See `{self.prog} --help`.")


def show(text: str) -> None:
    """Write the result to standard output, whatever its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))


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
