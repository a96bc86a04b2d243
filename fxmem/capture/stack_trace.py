"""Which phase, module and source line an operation comes from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.resources
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from fxmem._torch import dispatch
from fxmem.errors import BudgetError, FxmemError
from fxmem.graph import Phase, Site, is_within

GENERATED = "<fxmem"  # how the file name of generated code starts
ORIGIN = "origin"  # key of `node.meta` in a traced graph
ORIGINS = "__fxmem_origins__"  # among a generated function's globals: the result of `origins_by_line`
_ASSIGNED = re.compile(r"\s+(\w+) = ")
PACKAGE = str(importlib.resources.files("fxmem")) + os.sep
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    PACKAGE,
    GENERATED,
    "<eval_with_key",
    "<frozen",
)
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = tuple(f"{os.sep}{folder}{os.sep}" for folder in ("site-packages", "dist-packages"))
_RELAYS = (
    os.path.join(PACKAGE, "capture", "cuda", ""),
    os.path.join(_LIBRARIES[0], "_ops.py"),
    dispatch.__file__,
)


class OpContext(NamedTuple):
    """The circumstances of one operation."""

    op: Any
    phase: Phase
    site: Site
    recomputed: bool
    instruction: tuple[Any, int]  # the Python instruction that led to it; one call may run many operations
    autograd_node: int | None  # its sequence number, if the engine or a C++ formula made this call


@functools.cache
def is_users(filename: str) -> bool:
    """Say whether a file is the model's or the caller's, not Python's, torch's or fxmem's."""
    return not filename.startswith(_LIBRARIES) and (
        is_installed(filename) or not filename.startswith(_STANDARD)
    )


def runs_the_step(frame: FrameType) -> bool:
    """Say whether a frame is the training loop's, so that all frames further in are the step's."""
    return "FXMEM_RUNS_THE_STEP" in frame.f_globals


def is_installed(filename: str) -> bool:
    """Say whether a file belongs to an installed package."""
    return any(folder in filename for folder in _INSTALLED)


@functools.cache
def _relays(filename: str) -> bool:
    """Say whether a file only stands in for C++ between a call and its operations."""
    return filename.startswith(_RELAYS)


@functools.cache
def _has_sites(filename: str) -> bool:
    return is_users(filename) or filename.startswith(GENERATED)


def _runs_itself(frame: FrameType, inner: Any) -> bool:
    """Say whether no module is called between a frame and one further in."""
    while inner is not frame and inner.f_code.co_name != "watched_call":
        inner = inner.f_back
    return inner is frame


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _innermost(frame: FrameType | None, in_file: Callable[[str], bool]) -> FrameType | None:
    while frame is not None and not in_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _backward_caller() -> FrameType | None:
    """On one of autograd's device threads, return the user's frame that waits for the backward pass."""
    waiting: list[FrameType] = []
    for frame in sys._current_frames().values() if dispatch.current_autograd_node() else ():
        inner: FrameType | None = frame
        while inner is not None and inner.f_code is not dispatch.ENGINE_CODE:
            inner = inner.f_back
        waiting += filter(None, [_innermost(inner, is_users)])
    lines = {(frame.f_code, frame.f_lineno) for frame in waiting}
    return waiting[0] if len(lines) == 1 else None  # nothing tells whose pass it is among several


def user_line(frame: FrameType | None = None) -> str:
    """Return "file:line" of the innermost user code at or above `frame`, by default the caller's."""
    found = _innermost(frame or sys._getframe(), is_users) or _backward_caller()
    return f"{found.f_code.co_filename}:{found.f_lineno}" if found else "an unknown line"


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    """End each error that names no source line with the line of the call."""
    try:
        yield
    except FxmemError as error:
        text = str(error)
        if not isinstance(error, BudgetError) and not re.search(r"\bat \S[^\n]*:\d+", text):
            error.args = (f"{text} (at {user_line()})", *error.args[1:])
        raise


class CallStack:
    """Follows the module stack and the autograd engine through one capture."""

    def __init__(self) -> None:
        self.stack: list[str] = []
        self.calls = 0  # of a module from outside the model
        self._failed_in: tuple[int, str] | None = None  # an exception's id, and the module that raised it
        self.outside = Phase.FORWARD  # the phase of an operation outside the model and outside backward
        self._depth = 0  # of the module stack where backward was called
        # By module, code and instruction. Code objects hash slowly, so they go by id, and are kept alive.
        self._sites: dict[tuple[str | None, int, int], tuple[Site, Any]] = {}
        self._forward_sites: dict[int, Site] = {}
        self._sequence_number = -1
        self._owners: dict[int, set[str]] = {}  # the modules that have run a generated function, by its code
        self.refine: Callable[[Site], Site] | None = None  # in compiled code, which calls no module
        self._floor: tuple[FrameType | None, FrameType | None] = None, None

    @contextlib.contextmanager
    def above(self, frame: FrameType) -> Iterator[None]:
        """Spare the operations that `frame` leads to the search for a site among its callers."""
        self._floor = frame, _innermost(frame, _has_sites)
        try:
            yield
        finally:
            self._floor = None, None

    def watched(self, module: torch.nn.Module, path: str, compiled: Any = None) -> Callable[..., Any]:
        """Return a replacement for calling `module` that keeps `path` on the stack meanwhile."""
        call, stack = compiled or dispatch.call_module(module), self.stack

        def watched_call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return call(*args, **kwargs)
            self.calls += not stack
            stack.append(path)
            try:
                return call(*args, **kwargs)
            except Exception as error:
                if self._failed_in is None or self._failed_in[0] != id(error):
                    self._failed_in = (id(error), path)
                raise
            finally:
                stack.pop()

        return watched_call

    def module_of(self, error: BaseException) -> str | None:
        """Return the path of the innermost module that `error` came out of."""
        return self._failed_in[1] if self._failed_in and self._failed_in[0] == id(error) else None

    def site(self, caller: FrameType | None, module: str | None) -> Site:
        frame, floor = caller, self._floor
        while frame is not None and not _has_sites(frame.f_code.co_filename):
            frame = floor[1] if frame is floor[0] else frame.f_back
        if frame is None:
            return Site(module)
        code = frame.f_code
        if not is_users(code.co_filename):
            origin = origin_of(frame)
            if origin and module is not None and _runs_itself(frame, caller):
                self._owners.setdefault(id(code), set()).add(module)
                module = ".".join(filter(None, (module, origin.scope)))
            if origin and origin.file:
                return Site(module, origin.file, origin.line)
            return dataclasses.replace(self.site(frame.f_back, None), module=module)
        key = (module, id(code), frame.f_lasti)
        found = self._sites.get(key)
        if found is None:
            found = self._sites[key] = Site(module, code.co_filename, frame.f_lineno), code
        return found[0]

    def locate(self, op: Any, frame: FrameType) -> OpContext:
        """Return the circumstances of the operation that `frame` has just called."""
        found = self._locate(op, frame)
        return found if self.refine is None else found._replace(site=self.refine(found.site))

    def _locate(self, op: Any, frame: FrameType) -> OpContext:
        while _relays(frame.f_code.co_filename) and frame.f_back is not None:
            frame = frame.f_back
        stack, instruction = self.stack, (frame.f_code, frame.f_lasti)
        node = dispatch.current_autograd_node()
        if node is None:
            self._depth = len(stack)
            phase = Phase.FORWARD if stack else self.outside
            if stack:
                self.outside = Phase.LOSS
            site = self.site(frame, stack[-1] if stack else None)
            self.remember(site)
            return OpContext(op, phase, site, False, instruction, None)

        self.outside = Phase.LOSS if self._depth else Phase.OPTIMIZER
        number = dispatch.sequence_number(node)
        site = self._forward_sites.get(number) or self.site(frame, None)
        if frame.f_code is dispatch.ENGINE_CODE:
            return OpContext(op, Phase.BACKWARD, site, False, instruction, number)
        in_module = len(stack) > self._depth
        recomputed = in_module or torch.is_grad_enabled()
        if in_module:
            site = self.site(frame, stack[-1])
        elif recomputed and self._owners:
            site = self._recomputed_site(frame, site)
        if recomputed:
            self.remember(site)
        return OpContext(op, Phase.BACKWARD, site, recomputed, instruction, None)

    def _recomputed_site(self, caller: FrameType, asker: Site) -> Site:
        """A recomputed run of nodes is no module's call. It is of the module whose backward asks for it."""
        frame = _innermost(caller, _has_sites)
        owners = self._owners.get(id(frame.f_code), ()) if frame else ()
        owner = max((path for path in owners if is_within(asker.module, path)), key=len, default=None)
        return asker if owner is None else self.site(caller, owner)

    def site_of(self, node: Any) -> Site | None:
        """Return the site of the operation that made an autograd node."""
        return self._forward_sites.get(dispatch.sequence_number(node))

    def remember(self, site: Site) -> None:
        # Autograd numbers a node just before its forward operation runs.
        number = dispatch.next_sequence_number() - 1
        if number != self._sequence_number:
            self._sequence_number = number
            self._forward_sites[number] = site


class Origin(NamedTuple):
    scope: str  # the inlined descendant whose code it is; "" for the module's own, and for calling a child
    file: str  # "" if that code is torch's
    line: int


def origins_by_line(graph: fx.Graph, source: str) -> dict[int, Origin]:
    """Return the origin of each line of `source`, which is the code of `graph`."""
    known = {node.name: node.meta[ORIGIN] for node in graph.nodes if ORIGIN in node.meta}
    matches = enumerate(map(_ASSIGNED.match, source.splitlines()), 1)
    return {number: known[match[1]] for number, match in matches if match and match[1] in known}


def origin_of(frame: FrameType) -> Origin | None:
    """Return the origin of the line that a frame runs, if it is generated."""
    origins = frame.f_globals.get(ORIGINS)
    return origins and origins.get(frame.f_lineno)
