"""Stop a step that never ends."""

from __future__ import annotations

import ast
import contextlib
import linecache
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from fxmem.capture.stack_trace import frames_from, is_users, runs_the_step, user_line
from fxmem.errors import InputError

# With no tensor operation, a step may compute this long in CPU time, or wait this long, as for a disk.
BUSY_SECONDS, WAITING_SECONDS = 5, 30
_TICK_SECONDS = 1.0
_LEAST_SHARE = 0.02  # of a core: a process that gets more is running, however loaded the machine is
# A transformer's step takes about 80 operations for each parameter tensor.
_BASE_OPERATIONS, _OPERATIONS_PER_PARAMETER = 200_000, 300
MOST_PARAMETERS = 20_000  # tensors; their step is then a few million operations
_CHECK_EVERY, _STALLED_OPERATIONS = 500, 20_000
_PATIENCE = ("importlib", "bdb.py", "pydevd")  # an import or a debugger may take any time
_ADVICE = "If it really is that long, pass"


class Endless(BaseException):
    """Ends a capture. It is no `Exception`, so that the step's own handlers let it pass."""


def _frames(frame: FrameType | None) -> list[FrameType]:
    """Return a stack, outermost frame first."""
    return list(frames_from(frame))[::-1]


class Limits:
    """How long one step may go on. With `max_operations` from the user, that is the only limit."""

    def __init__(self, max_operations: int | None, parameters: int) -> None:
        self._chosen = max_operations is not None
        if parameters > MOST_PARAMETERS and not self._chosen:
            raise InputError(
                f"The model has {parameters:,} parameter tensors; past {MOST_PARAMETERS:,} a capture takes "
                "minutes and gigabytes. Analyse fewer layers, or pass max_operations to go ahead."
            )
        self._most = max_operations or _BASE_OPERATIONS + _OPERATIONS_PER_PARAMETER * parameters
        # The frames of the user's that are running now are the caller's, not the step's.
        users = [is_users(frame.f_code.co_filename) for frame in _frames(sys._getframe())]
        self._callers = max((index for index, user in enumerate(users) if user), default=0)
        self._loops: dict[str, list[ast.For | ast.While]] = {}
        self.start_step(0)

    def start_step(self, operations: int) -> None:
        self._end = operations + self._most
        self._grew_at, self._highest = operations, (0, 0)
        self.next_check = min(self._end, operations + _CHECK_EVERY)

    def check(self, operations: int, reach: tuple[int, int]) -> None:
        """Raise `Endless` if the step has gone on too long. `reach`: live storages, distinct layouts."""
        self.next_check = min(self._end, operations + _CHECK_EVERY)
        if operations >= self._end:
            raise Endless(
                f"The step does not end: it is still at {user_line()} after {self._most:,} operations. "
                f"{_ADVICE} a larger max_operations."
            )
        highest = max(reach[0], self._highest[0]), reach[1]
        if highest != self._highest:
            self._grew_at, self._highest = operations, highest
        elif operations - self._grew_at >= _STALLED_OPERATIONS and not self._chosen:
            self._grew_at = operations
            if line := self._outermost_while():
                raise Endless(
                    f"The step does not end: the while loop at {line} has run {_STALLED_OPERATIONS:,} "
                    f"operations with no new shape and no more memory. {_ADVICE} max_operations."
                )

    def _outermost_while(self) -> str | None:
        """Return the line of the step's outermost running loop, unless a `for` says how long it goes on."""
        # From the caller: a frame that holds itself would keep the whole stack and its tensors alive.
        for frame in _frames(sys._getframe(1))[self._callers + 1 :]:
            file, first = frame.f_code.co_filename, frame.f_code.co_firstlineno
            for node in self._loops_in(file) if is_users(file) else ():
                if first <= node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
                    return f"{file}:{node.lineno}" if isinstance(node, ast.While) else None
        return None

    def _loops_in(self, file: str) -> list[ast.For | ast.While]:
        if file not in self._loops:
            try:
                nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))  # outer ones first
            except (SyntaxError, ValueError):
                nodes = []
            self._loops[file] = [node for node in nodes if isinstance(node, (ast.For, ast.While))]
        return self._loops[file]

    @contextlib.contextmanager
    def watching(self, progress: Callable[[], int | None], stop: Callable[[], None]) -> Iterator[None]:
        """Call `stop` from another thread if `progress()` stands still. None means that fxmem is busy."""
        target, done = threading.get_ident(), threading.Event()

        def waits_with_reason() -> bool:
            frames = _frames(sys._current_frames().get(target))[self._callers + 1 :]
            files = [frame.f_code.co_filename for frame in frames]
            in_step = any(map(runs_the_step, frames))  # else fxmem has work of its own, such as tracing
            return not in_step or any(word in file for file in files for word in _PATIENCE)

        def patrol() -> None:
            seen, clock, busy, waiting = progress(), time.process_time(), 0.0, 0.0
            while not done.wait(_TICK_SECONDS):
                before, seen, started, clock = seen, progress(), clock, time.process_time()
                if seen is None or seen != before or self._chosen or waits_with_reason():
                    busy = waiting = 0.0
                    continue
                # Many threads, or a garbage collection that holds this one up, still count as one tick.
                used = min(clock - started, _TICK_SECONDS)
                busy += used
                waiting += _TICK_SECONDS if used < _LEAST_SHARE * _TICK_SECONDS else 0.0
                if busy >= BUSY_SECONDS or waiting >= WAITING_SECONDS:
                    return stop()

        guard = threading.Thread(target=patrol, name="fxmem-watchdog", daemon=True)
        guard.start()
        try:
            yield
        finally:
            done.set()
            guard.join()
