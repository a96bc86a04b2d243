"""Capture on other cores, in forked processes. Whatever those do not deliver is computed in this one."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Generic, NoReturn, TypeVar

import torch

from fxmem.capture.repeats.likeness import hides_state
from fxmem.capture.sandbox.reachable import Reachable
from fxmem.errors import InputError
from fxmem.step import Step

_K = TypeVar("_K", bound=Hashable)
_T = TypeVar("_T")
_MOST_PROCESSES = 4  # each holds a capture, and a search seldom uses more that were made ahead
_FEWEST_WEIGHTS = 100  # a smaller model is captured in the time that a process takes to warm up


def cores_for(step: Step) -> int:
    """Return how many processes may capture this step at one time."""
    asked = os.environ.get("FXMEM_PROCESSES", "").strip() or str(_MOST_PROCESSES)
    if not asked.isdecimal():
        raise InputError(f"FXMEM_PROCESSES={asked!r} must be a whole number.")
    # A fork loses the other threads and the process group. Beside a GPU, CUDA and autograd refuse it.
    is_forkable = sys.platform == "linux" and threading.active_count() == 1 + len(_bar_classes())
    if not is_forkable or torch.accelerator.is_available() or step.trainer is not None:
        return 1
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return 1
    if sum(1 for _ in step.model.parameters()) < _FEWEST_WEIGHTS:
        return 1
    options = step.options
    roots = step.model, step.example_input, options.target, options.loss, options.step, options.optimizer
    # Among these are open files, whose position a fork shares.
    kinds = {kind for kind in map(type, Reachable(roots).objects) if not kind.__module__.startswith("fxmem.")}
    return 1 if any(map(hides_state, kinds)) else max(min(int(asked), len(os.sched_getaffinity(0))), 1)


def _bar_classes() -> list[Any]:
    """Every tqdm bar leaves its class a thread, which works only while it holds that class's lock."""
    return [vars(thread)["tqdm_cls"] for thread in threading.enumerate() if "tqdm_cls" in vars(thread)]


class Workers(Generic[_K, _T]):
    """Calls `function` on `cores` cores, here and in forks of this process. Its results are pickled."""

    def __init__(self, function: Callable[[_K], _T], cores: int) -> None:
        self._function, self._cores = function, cores
        self._running: dict[_K, tuple[Connection, int]] = {}
        self._results: dict[_K, list[_T]] = {}  # empty where a worker has failed

    def start(self, keys: Iterable[_K], *, is_idle: bool = False) -> None:
        """Work on the first keys that have no result, and on no others. An idle parent lends its core."""
        wanted = [key for key in dict.fromkeys(keys) if key not in self._results][: self._cores - 1 + is_idle]
        for key in [key for key in self._running if key not in wanted]:
            self._end(key)
        for key in [key for key in wanted if key not in self._running]:
            with contextlib.suppress(OSError):  # no memory for it
                self._fork(key)

    def result(self, key: _K, likely_next: Sequence[_K] = ()) -> _T:
        """What no worker has begun is computed here, so that later forks find the libraries' caches warm."""
        while key in self._running:
            self.start([key, *likely_next], is_idle=True)
            pipes: dict[Any, _K] = {pipe: each for each, (pipe, _) in self._running.items()}
            pipe: Any = wait(pipes)[0]
            self._results[pipes[pipe]] = []
            with contextlib.suppress(EOFError, OSError):
                self._results[pipes[pipe]].append(pipe.recv())
            self._end(pipes[pipe])
        if found := self._results.get(key):
            return found[0]
        self.start(likely_next)
        return self._function(key)

    def close(self) -> None:
        self.start(())

    def _fork(self, key: _K) -> None:
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            for kind in _bar_classes():
                stack.enter_context(kind.get_lock())
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
            warnings.simplefilter("ignore", DeprecationWarning)  # Python counts OpenMP's idle threads
            ours, theirs = Pipe()
            with theirs:
                if not (process := os.fork()):
                    _work(functools.partial(self._function, key), theirs)
            self._running[key] = ours, process

    def _end(self, key: _K) -> None:
        pipe, process = self._running.pop(key)
        pipe.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program has reaped it itself
            os.kill(process, signal.SIGINT)  # its sandbox cleans up as after Ctrl-C
            os.waitpid(process, 0)


def _work(function: Callable[[], Any], parent: Connection) -> NoReturn:
    """No error is sent back. The parent tries for itself, since the fork may be the cause."""
    try:
        gc.freeze()  # the parent's garbage may delete files
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):  # the user's may save a checkpoint
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        logging.disable()  # a handler may open its file late
        _write_nowhere(but=parent.fileno())
        torch.set_num_threads(1)
        # This raises if the parent's autograd has threads.
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()
        parent.send(function())
    finally:
        os._exit(0)


def _write_nowhere(but: int) -> None:
    """The buffers of inherited files hold data that the parent is still to write."""
    import fcntl

    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it was the listing's own
            if descriptor != but and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                os.dup2(nowhere, descriptor)
