"""Let Ctrl-C stop a step, but never the code that sets it up or puts things back."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class Interrupts:
    """Holds SIGINT back, except in frames that `allowed` accepts. One that is held is delivered on exit."""

    def __init__(self) -> None:
        self.pending = False
        self._thread = threading.get_ident()
        self._previous: Any = None  # the handler that ours stands in front of
        self._is_safe: Callable[[str], bool] | None = None
        self._error: type[BaseException] | None = None

    def __enter__(self) -> Interrupts:
        # Only the main thread gets signals. A shell's background job ignores SIGINT, but `throw` needs it.
        handler = signal.getsignal(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and (callable(handler) or handler is signal.SIG_IGN):
            self._previous = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)
        if self.pending:
            self.deliver()

    @contextlib.contextmanager
    def allowed(self, is_safe: Callable[[str], bool]) -> Iterator[None]:
        """Deliver at once in files that `is_safe` accepts, and a second Ctrl-C anywhere."""
        if self.pending:
            self.deliver()
        try:
            self._is_safe = is_safe
            yield
        finally:
            self._is_safe = None

    def deliver(self, frame: FrameType | None = None) -> None:
        self.pending = False
        self._previous(signal.SIGINT, frame)

    def throw(self, error: type[BaseException]) -> None:
        """From another thread, raise `error` in the one that runs the step."""
        if self._previous is not None and hasattr(signal, "pthread_kill"):  # this also ends a blocking call
            self._error = error
            signal.pthread_kill(self._thread, signal.SIGINT)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(error))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        error, self._error = self._error, None
        if error is not None:
            if self._is_safe is not None:
                raise error
        elif self._previous is signal.SIG_IGN:
            return
        elif self._is_safe is not None and (
            self.pending or frame is None or self._is_safe(frame.f_code.co_filename)
        ):
            self.deliver(frame)
        else:
            self.pending = True
