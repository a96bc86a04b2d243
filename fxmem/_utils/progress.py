"""Show that a long task is still at work."""

from __future__ import annotations

import logging
import sys
import time

logger = logging.getLogger("fxmem")
_QUIET_SECONDS = 2.0


class Progress:
    """Logs each stage. On a terminal or in a notebook it also keeps one status line, once time passes."""

    def __init__(self, wanted: bool | None, task: str = "planning") -> None:
        self._task = task
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._shown = watched if wanted is None else wanted
        self._delay = 0.0 if wanted else _QUIET_SECONDS
        self._start = time.monotonic()
        self._width = 0

    def __call__(self, stage: str) -> None:
        logger.info("%s: %s", self._task.capitalize(), stage)
        elapsed = time.monotonic() - self._start
        if self._shown and elapsed >= self._delay:
            self._write(f"fxmem is {self._task} ({elapsed:.0f} s): {stage}")

    def close(self) -> None:
        if self._width:
            self._write("")

    def _write(self, line: str) -> None:
        print(f"\r{line:{self._width}}\r", end="", file=sys.stderr, flush=True)
        self._width = len(line)
