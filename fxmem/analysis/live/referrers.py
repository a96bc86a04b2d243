"""The shortest way from a variable to each object, spelled as an expression."""

from __future__ import annotations

import gc
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fxmem._torch import live as private
from fxmem.analysis.live.introspect import (
    attributes,
    class_name,
    entries,
    is_a,
    key_text,
    local_variables,
    namespace,
)

_TABLES = tuple(f".{name}" for name in (private.PARAMETERS, private.BUFFERS, private.CHILDREN))
_DICT = ".__dict__"


class Path(NamedTuple):
    """`expression` gives an object in `scope`: a function such as "train()", or a module."""

    expression: str
    scope: str
    through_graph: bool = False  # the object is somewhere in the autograd graph of `expression`

    def __str__(self) -> str:
        return f"{self.expression} in {self.scope}" if self.scope else self.expression


Root = tuple[Path, Any]


def variables(caller: types.FrameType | None) -> list[Root]:
    """Return the variables of the running code in every thread, with the globals of the caller's module."""
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    roots: list[Root] = [(Path("sys.last_traceback", ""), getattr(sys, "last_traceback", None))]
    for frame in (caller, *others):
        while frame is not None:
            roots += _roots(local_variables(frame), f"{frame.f_code.co_name}()")
            if frame is caller or _module_name(frame.f_globals) == "__main__":
                roots += _roots(frame.f_globals, _module_name(frame.f_globals))
            frame = frame.f_back
    return roots + _roots(namespace(sys.modules.get("__main__")), "__main__")


def _module_name(space: dict[str, Any]) -> str:
    name = dict.get(space, "__name__")
    return name if type(name) is str else "globals"


def _roots(space: dict[str, Any], scope: str) -> list[Root]:
    named = [(name, item) for name, item in entries(space) if type(name) is str and gc.is_tracked(item)]
    # A notebook repeats its results under more names than `Out[7]`.
    results = {id(result) for _, result in entries(dict.get(space, "Out"))}
    named = [(name, item) for name, item in named if not (name.startswith("_") and id(item) in results)]
    return [(Path(name, scope), item) for name, item in sorted(named, key=lambda n: n[0].startswith("_"))]


class Paths:
    """A breadth-first search over references. Only the ways that are asked for get spelled out."""

    def __init__(self) -> None:
        # Modules are never entered, since their globals are roots. Autograd's nodes have their own walk.
        self._modules = list(sys.modules.values())
        self._spaces = [namespace(module) for module in self._modules]
        self._parents: dict[int, Any] = dict.fromkeys(map(id, (sys.modules, *self._modules, *self._spaces)))
        self._roots: dict[int, Path] = {}
        self._steps: dict[int, dict[int, str]] = {}
        self._classes: list[Any] = []  # reached and not entered: through them lies most of the process
        self._kept: list[Any] = []  # so that no id is used again

    def __contains__(self, item: Any) -> bool:
        return id(item) in self._parents

    def spread(self, roots: Iterable[Root]) -> list[Any]:
        """Return what these hold and no earlier root does, nearest first."""
        reached = self._start(roots)
        for item in reached:
            if issubclass(type(item), type):
                self._classes.append(item)
            else:
                self._enter(item, reached)
        return reached

    def search(self, wanted: Iterable[Any]) -> None:
        """Go on through all classes and the globals of all modules, until these are reached."""
        missing = set(map(id, wanted))
        roots = (root for space in self._spaces for root in _roots(space, _module_name(space)))
        reached = self._start(roots)
        reached += self._classes
        for item in reached:
            missing.discard(id(item))
            if not missing:
                return
            self._enter(item, reached)

    def _start(self, roots: Iterable[Root]) -> list[Any]:
        reached: list[Any] = []
        self._kept.append(reached)
        for path, item in roots:
            if item not in self:
                self._parents[id(item)], self._roots[id(item)] = None, path
                reached.append(item)
        return reached

    def _enter(self, item: Any, reached: list[Any]) -> None:
        parents = self._parents
        for child in filter(gc.is_tracked, gc.get_referents(item)):
            if id(child) not in parents and not issubclass(type(child), private.CustomNode):
                parents[id(child)] = item
                reached.append(child)

    def to(self, item: Any) -> Path | None:
        chain = [item]
        while (parent := self._parents.get(id(chain[-1]))) is not None:
            chain.append(parent)
        root = self._roots.get(id(chain[-1]))
        if root is None or root.through_graph:
            return root
        expression, scope, _ = root
        for parent, child in zip(chain[:0:-1], chain[-2::-1], strict=True):
            step = self._step(parent, child)
            if type(parent) is types.FrameType and step.startswith("."):
                if type(child) is not types.FrameType:
                    expression, scope = step[1:], f"{parent.f_code.co_name}(), which {root} keeps"
            else:
                expression = _joined(expression, step)
        return Path(expression, scope)

    def _step(self, parent: Any, child: Any) -> str:
        if id(parent) not in self._steps:
            self._steps[id(parent)] = {id(item): step for step, item in reversed(list(_steps_from(parent)))}
        return self._steps[id(parent)].get(id(child), f".<{class_name(child)}>")


def _steps_from(item: Any) -> Iterator[tuple[str, Any]]:
    if type(item) is types.FrameType:
        yield from ((f".{name}", value) for name, value in local_variables(item).items())
        return
    if type(item) is types.CellType:
        yield from ((".cell_contents", value) for value in gc.get_referents(item))
    if type(item) is types.TracebackType:
        yield ".tb_next", item.tb_next
    if is_a(item, type):
        yield from ((_DICT, value) for value in gc.get_referents(item) if type(value) is dict)
    for key, value in entries(item):
        if gc.is_tracked(value):
            yield f"[{key_text(key)}]", value
    yield _DICT, namespace(item)
    yield from ((f".{name}", value) for name, value in attributes(item).items())
    yield ".__class__", type(item)


def _joined(expression: str, step: str) -> str:
    """Spell `x.__dict__['a']` and `x._modules['a']` as `x.a`."""
    table = next((table for table in (_DICT, *_TABLES) if expression.endswith(table)), None)
    if table and step.startswith("['"):
        return f"{expression.removesuffix(table)}.{step[2:-2]}"
    return expression + step
