"""Know which threads work for the step, and let none of that work outlive it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import functools
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from fxmem._torch import sandbox as private
from fxmem.capture.sandbox.patches import where
from fxmem.capture.stack_trace import PACKAGE, is_installed, is_users, user_line
from fxmem.errors import CaptureError

_WAIT_SECONDS = 2
_local = threading.local()


def refuse(action: str, /, *_: Any, **__: Any) -> NoReturn:
    raise CaptureError(
        f"The step {action} at {user_line()}, which fxmem could not undo, so it was stopped before that. "
        "Leave it out of the step that you pass to fxmem."
    )


@contextlib.contextmanager
def unconfined(on: bool = True) -> Iterator[None]:
    """Let this thread reach the real file system, as fxmem does on the step's behalf."""
    before, _local.unconfined = is_unconfined(), on
    try:
        yield
    finally:
        _local.unconfined = before


def is_unconfined() -> bool:
    return getattr(_local, "unconfined", False)


def current_step() -> Any:
    """Return the mark of the step that this thread works for, if any."""
    return getattr(_local, "step", None) or private.current_mark()


@contextlib.contextmanager
def following(step: object, applies: Callable[[], bool]) -> Iterator[None]:
    """Pass the mark `step` on to the threads and tasks that this thread starts, and end them on exit.

    One that has not ended after a short wait gets `SystemExit`. It keeps its mark meanwhile.
    """
    running: dict[object, int] = {}  # the thread of each piece of work
    threads: list[threading.Thread] = []
    futures: list[concurrent.futures.Future[Any]] = []
    queues: weakref.WeakSet[Any] = weakref.WeakSet()
    is_alone = threading.active_count() == 1

    def for_step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        work, _local.step = object(), step
        running[work] = threading.get_ident()
        try:
            return function(*args, **kwargs)
        finally:
            del running[work]
            _local.step = None

    def start(original: Any, thread: Any) -> None:
        if _in_pool() or _is_service(thread):
            return original(thread)
        thread.run = functools.partial(for_step, thread.run)
        original(thread)
        threads.append(thread)

    def submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _local.in_pool = True  # its threads also serve others, so the task is marked instead
        try:
            futures.append(original(pool, for_step, function, *args, **kwargs))
        finally:
            _local.in_pool = False
        return futures[-1]

    def new_queue(original: Any, made: Any, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        queues.add(made)

    def use_queue(original: Any, used: Any, *args: Any, **kwargs: Any) -> Any:
        if used not in queues and not is_alone:
            refuse("uses a queue that it shares with another thread")
        return original(used, *args, **kwargs)

    with (
        private.marked(step),
        where(applies, threading.Thread, "start", start),
        where(applies, concurrent.futures.ThreadPoolExecutor, "submit", submit),
        where(applies, queue.Queue, "__init__", new_queue),
        where(applies, queue.Queue, "put", use_queue),
        where(applies, queue.Queue, "get", use_queue),
    ):
        try:
            yield
        finally:
            deadline = time.monotonic() + _WAIT_SECONDS
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
            concurrent.futures.wait(futures, max(0, deadline - time.monotonic()))
            for future in futures:
                future.cancel()
            for ident in list(running.values()):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(ident), ctypes.py_object(SystemExit)
                )


def _in_pool() -> bool:
    return getattr(_local, "in_pool", False)


def _is_service(thread: threading.Thread) -> bool:
    """Say whether a library starts this thread to serve the whole process, as tqdm does its monitor."""
    starter: Any = sys._getframe(3)  # past `start` and its patch
    file = starter.f_code.co_filename
    return thread.daemon and (file.startswith(PACKAGE) or (is_users(file) and is_installed(file)))
