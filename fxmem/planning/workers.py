"""Capture on other cores, in forked processes. Whatever those do not deliver is computed in this one."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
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
    """Calls `function` in `count` copies of this process, made at first use. Keys and results are pickled."""

    def __init__(self, function: Callable[[_K], _T], count: int) -> None:
        self._function, self._count = function, count
        self._processes: dict[Connection, int] = {}
        self._idle: list[Connection] = []
        self._busy: dict[Connection, _K] = {}
        self._results: dict[_K, list[_T]] = {}  # empty where a worker has failed

    def _fork(self) -> None:
        count, self._count = self._count, 0
        with contextlib.suppress(OSError), warnings.catch_warnings(), contextlib.ExitStack() as stack:
            for kind in _bar_classes():
                stack.enter_context(kind.get_lock())
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
            warnings.simplefilter("ignore", DeprecationWarning)  # Python counts OpenMP's idle threads
            for _ in range(count):
                ours, theirs = Pipe()
                if not (process := os.fork()):
                    _serve(self._function, theirs, [ours, *self._processes])
                theirs.close()
                self._processes[ours] = process
                self._idle.append(ours)

    def start(self, keys: Iterable[_K]) -> None:
        """Give each idle worker the first of these keys that none has had."""
        if self._count:
            self._fork()
        for key in keys:
            if self._idle and key not in self._results and key not in self._busy.values():
                with contextlib.suppress(OSError):  # the worker has ended
                    (worker := self._idle.pop()).send(key)
                    self._busy[worker] = key

    def result(self, key: _K, likely_next: Iterable[_K] = ()) -> _T:
        keys = [key, *likely_next]
        self.start(keys)
        while key not in self._results and self._busy:
            worker: Any = wait(self._busy)[0]
            done = self._busy.pop(worker)
            self._results[done] = []
            with contextlib.suppress(EOFError, OSError):
                self._results[done] = worker.recv()
                self._idle.append(worker)
            self.start(keys)
        return found[0] if (found := self._results.get(key)) else self._function(key)

    def close(self) -> None:
        for worker, process in self._processes.items():
            worker.close()
            if worker in self._busy:
                os.kill(process, signal.SIGINT)  # its sandbox cleans up as after Ctrl-C
        for process in self._processes.values():
            with contextlib.suppress(ChildProcessError):  # the program reaps its children itself
                os.waitpid(process, 0)


def _serve(function: Callable[[Any], Any], parent: Connection, others: list[Connection]) -> NoReturn:
    """No error is sent back. The parent tries for itself, since the fork may be the cause."""
    try:
        gc.freeze()  # the parent's garbage may delete files
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):  # the user's may save a checkpoint
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for other in others:
            other.close()
        logging.disable()  # a handler may open its file late
        _write_nowhere(but=parent.fileno())
        torch.set_num_threads(1)
        # This raises if the parent's autograd has threads.
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()
        while True:
            key, found = parent.recv(), []
            with contextlib.suppress(Exception):
                found.append(function(key))
            parent.send(found)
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
