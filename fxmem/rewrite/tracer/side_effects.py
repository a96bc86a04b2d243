"""Watch which functions run while a forward is traced, and object to those that a graph would leave out."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fxmem._torch import rewrite as private
from fxmem._utils.bytecode import unpatched
from fxmem._utils.garbage import collector_paused
from fxmem.rewrite.state.bytecode_refs import is_library, is_trusted
from fxmem.rewrite.tracer import huggingface
from fxmem.rewrite.tracer.graph_builder import GraphBuilder
from fxmem.rewrite.tracer.proxy import Untraceable
from fxmem.rewrite.tracer.reachable_values import Reach

# Code that calls these built-in functions does, or depends on, what no node or guard would show.
_UNSEEN = frozenset(
    {
        *("print", "open", "input", "globals", "eval", "exec", "__import__", "now", "today", "initial_seed"),
        *("is_autocast_enabled", "get_autocast_dtype", "get_autocast_gpu_dtype", "get_default_dtype"),
    }
)
# The parts of the standard library whose results follow from their arguments.
_PURE = frozenset(
    {
        *("abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum"),
        *("fractions", "functools", "heapq", "inspect", "itertools", "keyword", "math", "numbers"),
        *("operator", "re", "statistics", "string", "types", "typing", "warnings", "weakref", "weakrefset"),
    }
)
# What these run, such as a user's log handler, gives the forward nothing back.
_ASIDES = frozenset({"logging", "warnings", "_py_warnings", "importlib._bootstrap"})
_PATCHES = "fxmem.capture.sandbox.patches"  # in a capture, its wrappers stand for `open` and the like
_ENVIRONMENT = {
    method.__code__: name for name, method in vars(type(os.environ)).items() if hasattr(method, "__code__")
}


class Watcher:
    """A profiler. It notes its objection for later, since Python drops a profiler that raises."""

    def __init__(self, builder: GraphBuilder, reach: Reach) -> None:
        self.objection: str | None = None
        self._builder, self._reach = builder, reach
        self._aside: types.FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.getprofile()
        with collector_paused():  # the finalizers of unrelated objects would pass for the forward's code
            self._builder.watch = self._watch
            sys.setprofile(self._builder.watch)
            try:
                yield
            finally:
                self._builder.watch = None
                sys.setprofile(previous if callable(previous) else None)
                if hasattr(previous, "enable"):  # cProfile, before Python 3.12
                    previous.enable()  # type: ignore[union-attr]

    def _watch(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._builder.busy or self.objection is not None:
            return
        try:
            if self._aside is not None:
                self._aside = None if event == "return" and frame is self._aside else self._aside
            elif event == "call":
                self._on_call(frame)
            elif event == "c_call":
                self._on_builtin(frame, function)
        except (Untraceable, Exception) as error:
            self.objection = str(error) or type(error).__name__

    def _on_call(self, frame: types.FrameType) -> None:
        home = _home(frame)
        if home in _ASIDES or (self._builder.coarse and huggingface.is_bookkeeping(frame)):
            self._aside = frame
        elif not is_trusted(home):
            self._reach.enter(frame.f_code)
        elif home == _PATCHES and frame.f_back is not None:
            if isinstance(original := unpatched(frame.f_locals.get("original")), types.BuiltinFunctionType):
                self._on_builtin(frame.f_back, original)
        elif home == "os" and frame.f_code in _ENVIRONMENT:
            if _ENVIRONMENT[frame.f_code] != "__getitem__":
                raise Untraceable("it lists or changes the environment")
            name = frame.f_locals[frame.f_code.co_varnames[1]]
            self._reach.ambient.environment[name] = os.environ.get(name)
        elif frame.f_code is os.getenv.__code__:
            return
        elif _has_state(home) and frame.f_back is not None and not is_trusted(_home(frame.f_back)):
            raise Untraceable(f"it calls `{frame.f_code.co_name}` of `{home}`")

    def _on_builtin(self, frame: types.FrameType, function: Any) -> None:
        home = function.__module__  # None for a method
        has_state = bool(home) and (_has_state(home) or not is_trusted(home))
        is_unseen = function.__name__ in _UNSEEN and not is_library(_home(frame))  # NumPy opens files too
        is_unseen = is_unseen or (has_state and not is_trusted(_home(frame)))
        if is_unseen or private.sets_a_switch(function):
            raise Untraceable(f"it calls `{function.__name__}`")


def _home(frame: types.FrameType) -> str:
    name = frame.f_globals.get("__name__") or ""
    return "collections" if name.startswith("namedtuple_") else name


@functools.lru_cache(maxsize=4096)
def _has_state(module_name: str) -> bool:
    """May this library answer the same call differently later?"""
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return package.lstrip("_") not in _PURE
    return module_name.startswith(("torch.distributed.distributed_c10d", "torch.random"))
