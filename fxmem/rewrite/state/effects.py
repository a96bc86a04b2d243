"""Effects that recomputation can neither undo nor have again: files, clocks, entropy, queues.

Log records and `print` are the exception. They give the forward nothing back, so recomputation drops them.
"""

from __future__ import annotations

import builtins
import functools
import logging
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fxmem._torch.compiler import never_a_frame
from fxmem.rewrite.state.bytecode_refs import is_trusted

# The parts of the standard library that reach outside the process, or hold state that cannot be copied.
OUTSIDE = frozenset(
    {
        *("os", "posix", "nt", "io", "pathlib", "shutil", "tempfile", "mmap", "fcntl", "csv", "dbm"),
        *("time", "datetime", "secrets", "uuid", "socket", "ssl", "select", "sqlite3", "subprocess", "queue"),
        *("multiprocessing", "ctypes", "gzip", "bz2", "lzma", "codecs", "urllib", "http", "syslog", "shelve"),
    }
)
_HARMLESS = frozenset({"fspath", "getpid", "cpu_count", "sleep", "isatty", "fileno", "_path_normpath"})
# Built-in functions with such effects, in modules whose others have none.
_BUILTINS = frozenset(
    {
        *(("builtins", "input"), ("builtins", "print"), ("numpy", "tofile"), ("numpy", "fromfile")),
        *(("torch", "seed"), ("torch", "_to_dlpack"), ("torch", "_to_dlpack_versioned")),
        *(("pickle", "dump"), ("pickle", "load"), ("marshal", "dump"), ("marshal", "load")),
    }
)
# Python code that has such effects through C++, through another thread or through `ctypes`.
_PYTHON = ("queue", "multiprocessing.queues", "torch.serialization", "torch.utils.tensorboard")
# What these run gives the forward nothing back, or is a compiler filling its cache.
_ASIDES = (
    *("logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib", "linecache", "weakref"),
    *("triton", "numba", "torch._inductor", "torch._dynamo.convert_frame", "torch.utils.cpp_extension"),
    "fxmem.capture.recorder",
    "fxmem.rewrite.state.hooks",  # a hook is not called again
)
_OTHER, _LIBRARY, _EFFECT = range(3)


def effect_of(function: Any) -> str | None:
    """Name a built-in function or method if its call has an effect."""
    owner = function.__self__
    home = function.__module__ or _home_of_method(owner if isinstance(owner, type) else type(owner))
    return f"`{function.__name__}`" if _is_effect(home, function.__name__) else None


@functools.lru_cache(maxsize=1024)
def _home_of_method(cls: type) -> str:
    homes = [base.__module__ for base in cls.__mro__]
    return next((home for home in homes if _package(home) in OUTSIDE), homes[0])


@functools.lru_cache(maxsize=4096)
def _is_effect(home: str, name: str) -> bool:
    package = _package(home)
    if package == "datetime":
        return name in ("now", "utcnow", "today")
    return (package, name) in _BUILTINS or (package in OUTSIDE - {"codecs"} and name not in _HARMLESS)


def _package(home: str) -> str:
    return home.partition(".")[0].lstrip("_")


def _home(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in(home: str, packages: tuple[str, ...]) -> bool:
    return any(home == package or home.startswith(f"{package}.") for package in packages)


@functools.lru_cache(maxsize=4096)
def _kind(home: str | None) -> int:
    if home is None or home.startswith("namedtuple_"):
        return _LIBRARY
    return _EFFECT if _is_in(home, _PYTHON) else _LIBRARY if is_trusted(home) else _OTHER


class EffectWatch:
    """A profiler that notes the first effect, and reports each function outside torch before it runs."""

    def __init__(self, on_code: Callable[[types.FrameType], None] | None = None) -> None:
        self.effect: str | None = None
        self._on_code = on_code
        self._met: dict[int, types.CodeType] = {}
        self._printing = False
        self._outer: Any = None
        self._top: types.FrameType | None = None

    @staticmethod
    def is_possible() -> bool:
        """A profiler written in C, such as that of `torch.profiler`'s stacks, could not be put back."""
        previous = sys.getprofile()
        return previous is None or callable(previous) or hasattr(previous, "enable")

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        previous = sys.getprofile()
        self._outer = previous if callable(previous) else None
        self._top = sys._getframe()
        sys.setprofile(self.see)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(self._outer)
            if hasattr(previous, "enable"):  # cProfile, before Python 3.12
                previous.enable()  # type: ignore[union-attr]
            self._top = self._outer = self._on_code = None

    def see(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._outer is not None:
            self._outer(frame, event, argument)
        if self._printing:
            self._printing = argument is not _PRINT
        elif event == "call":
            kind = _kind(frame.f_globals.get("__name__"))
            if kind == _OTHER:
                self._enter(frame)
            elif kind == _EFFECT:
                self._blame(frame.f_back, f"`{_home(frame)}`")
            elif frame.f_code is _SEED and frame.f_locals["a"] is None:
                self._blame(frame, "an unseeded generator")
        elif event == "c_call" and (effect := effect_of(argument)):
            names = frame.f_code.co_names
            self._printing = argument is _PRINT and ("print" in names or frame.f_globals is globals())
            if not self._printing:
                self._blame(frame, effect)

    def note(self, effect: str) -> None:
        self.effect = self.effect or effect

    def is_aside(self, frame: types.FrameType | None) -> bool:
        while frame is not None and frame is not self._top:
            if frame.f_code.co_name in ("__del__", "__torch_dispatch__") or _is_aside(_home(frame)):
                return True
            frame = frame.f_back
        return False

    def _enter(self, frame: types.FrameType) -> None:
        if self._on_code is not None and id(frame.f_code) not in self._met and not self.is_aside(frame):
            self._met[id(frame.f_code)] = frame.f_code
            self._on_code(frame)

    def _blame(self, frame: types.FrameType | None, effect: str) -> None:
        """What torch and fxmem do for themselves, such as timing a collective, does not count."""
        caller = frame
        while caller is not None and _relays(_home(caller)):
            caller = caller.f_back
        if caller is not None and not is_trusted(_home(caller)) and not self.is_aside(frame):
            self.note(f"{effect} in `{caller.f_code.co_name}`")


@functools.lru_cache(maxsize=4096)
def _is_aside(home: str) -> bool:
    return _is_in(home, _ASIDES)


@functools.lru_cache(maxsize=4096)
def _relays(home: str) -> bool:
    """Does this code only pass on what its caller asks for?"""
    is_ours = _package(home) in ("torch", "fxmem")
    return is_trusted(home) and (not is_ours or _is_in(home, ("torch.random", "fxmem.capture.sandbox")))


never_a_frame(EffectWatch.see, with_callees=True)  # it also runs inside a compiled layer
_PRINT, _SEED = builtins.print, random.Random.seed.__code__
_OUTPUTS = ((logging.Logger, "handle"), (builtins, "print"))
_lock = threading.Lock()  # each device's backward has its own thread
_silent: list[int] = []
_originals: list[Any] = []


@contextmanager
def without_output() -> Iterator[None]:
    """Drop this thread's log records and prints."""
    with _lock:
        if not _silent:
            _originals[:] = [getattr(*place) for place in _OUTPUTS]
            for place, original in zip(_OUTPUTS, _originals, strict=True):
                setattr(*place, _unless_silent(original))
        _silent.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _silent.remove(threading.get_ident())
            for place, original in zip(_OUTPUTS, () if _silent else _originals, strict=False):
                setattr(*place, original)


def _unless_silent(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: None if threading.get_ident() in _silent else original(*args, **kwargs)


RECURRENT_NAMES = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
CUDNN_DROPOUT = (
    "it runs a multi-layer RNN with dropout on CUDA, whose masks cuDNN draws from a state of its own"
)
_RECURRENT = {getattr(home, name) for name in RECURRENT_NAMES for home in (torch, torch.ops.aten)}


def draws_in_cudnn(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Is this a call of an RNN whose dropout no generator's state decides (ATen's cudnn/RNN.cpp)?"""
    if getattr(function, "overloadpacket", function) not in _RECURRENT:
        return False
    is_packed = "batch_sizes" in kwargs or (len(args) > 3 and not isinstance(args[3], bool))
    names = ["input", *["batch_sizes"] * is_packed, "hx", "params", "has_biases", "num_layers", "dropout"]
    given = {**dict(zip([*names, "train"], args, strict=False)), **kwargs}
    return bool(
        given["train"] and given["dropout"] and given["num_layers"] > 1 and given["params"][0].is_cuda
    )
