"""All the state that a region's code can reach, at any depth, or the reason why that cannot be copied.

Code gets a value only from one that it has, by a name that it contains. So an attribute of a helper object is
followed once some code names it: a block that holds its trainer does not bring in the data set.
"""

from __future__ import annotations

import array
import functools
import io
import logging
import os
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fxmem._torch.switches import PARAMETRIZE_CACHE
from fxmem._utils.bytecode import MISSING, Variable
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES
from fxmem.rewrite.state.bytecode_refs import (
    References,
    function_references,
    is_library,
    is_users,
    member_references,
    members_of,
)
from fxmem.rewrite.state.effects import OUTSIDE, RECURRENT_NAMES, effect_of
from fxmem.rewrite.state.rng import source_of
from fxmem.rewrite.state.snapshots import CONTAINERS, HOLDERS, SMALL_BYTES, Snapshot, slots_of
from fxmem.rewrite.state.uncounted import BYPASS_NAMES, Original

_ANY_DEPTH = 2**30
_MOST_VALUES = 100_000  # each call looks at them all
_LARGEST_ARRAY = 2**24  # bytes
_EFFECT_NAMES = frozenset({"open", "input", "save", "load", "seed", "tofile", "to_dlpack", "eval", "exec"})
_HAVE_EFFECTS = OUTSIDE | {"random", "numpy", "sys", "importlib"}
_TORCH_HELPERS = ("torch.quasirandom", "torch.distributions", "torch.optim")
_BUILDERS = ("__new__", "__init__", "__post_init__")  # run only where code names the class
_BUILT_IN = (types.BuiltinFunctionType, types.MethodWrapperType)
_CACHED = type(functools.cache(len))


class RegionState(Snapshot):
    """With `every_attribute`, helper objects are taken whole, whatever code names."""

    def __init__(
        self,
        roots: Iterable[Any],
        owners: Iterable[nn.Module] = (),
        every_attribute: bool = False,
        **copying: bool,
    ) -> None:
        self.obstacle: str | None = None
        self.may_have_effects = False  # or may run code that was not read
        self.may_run_an_rnn = False
        self.codes: set[int] = set()  # of the functions that were read
        self._arrays: list[Any] = []
        self._cached: list[Any] = []  # functions under `lru_cache`
        self._every_attribute = every_attribute
        self._names: set[str] = set()
        self._queue: list[Any] = []
        self._unnamed: dict[str, list[Any]] = {}
        self._namespaces: dict[Any, set[str]] = {}  # the user's classes and modules, with what is unnamed
        self._unread: list[tuple[Any, Callable[[], None]]] = []  # with what to do once code reads it
        self.owners: list[Any] = []  # of the attributes that were copied
        self._room = _MOST_VALUES
        super().__init__(roots, owners, **copying)
        self._follow()

    def extend(self, code: References) -> None:
        """Take in what some code names, before it runs."""
        self._visit_code(code)
        self._follow()

    @contextmanager
    def rolled_back(self) -> Iterator[dict[int, torch.Tensor]]:
        """Also drop what is cached meanwhile: it was computed from the earlier state."""
        misses = [function.cache_info().misses for function in self._cached]
        try:
            with super().rolled_back() as fresh:
                yield fresh
        finally:
            for function, before in zip(self._cached, misses, strict=True):
                if function.cache_info().misses > before:  # so it was cleared, or is full, since the forward
                    function.cache_clear()

    def changed_shared_memory(self, originals: list[Original]) -> bool:
        """Was memory changed that has several names? Copies of those would not share it."""
        changed = [
            original for original in originals if id(original.tensor) in self.copies and original.differs()
        ]
        spans: list[tuple[Original | None, range]] = [(original, original.addresses) for original in changed]
        spans += [(None, _addresses(live)) for live, saved in self._arrays if live.tobytes() != saved]
        return any(
            other is not owner and span.start < other.addresses.stop and other.addresses.start < span.stop
            for owner, span in spans
            for other in originals
        )

    def _follow(self) -> None:
        while self.obstacle is None:
            while self._queue and self._room > 0:
                self._room -= 1
                self._open(self._queue.pop())
            if self._room <= 0:
                self.obstacle = f"it can reach more than {_MOST_VALUES:,} objects"
            elif not self._follow_names():
                return

    def _follow_names(self) -> bool:
        """Go on from what has been named since. Say whether there was any."""
        found = False
        for name in list(self._unnamed) if self._every_attribute else self._unnamed.keys() & self._names:
            for value in self._unnamed.pop(name):
                self._visit(value, replaceable=True)
                found = True
        for owner, unnamed in list(self._namespaces.items()):
            for name in sorted(
                n for n in unnamed if self._every_attribute or n in self._names or _is_implied(n)
            ):
                unnamed.remove(name)
                self._visit_code(member_references(owner, name))
                found = True
        unread, self._unread = self._unread, []
        for live, take in unread:
            if self._is_read(live):
                take()
                found = True
            else:
                self._unread.append((live, take))
        return found or bool(self._queue)

    def _is_read(self, live: Any) -> bool:
        """A log that is only appended to need not be looked into, nor what only other methods use."""
        names = [variable.name for variable, value in self._variables if value is live]
        for attributes in map(vars, self.owners):
            names += [name for name, value in attributes.items() if value is live]
        return self._every_attribute or not names or not self._names.isdisjoint(names)

    def _visit(self, value: Any, depth: int = _ANY_DEPTH, replaceable: bool = False) -> None:
        if isinstance(value, torch.Tensor):
            self._visit_tensor(value, replaceable)
        elif id(value) in self._seen or type(value) in CONSTANT_TYPES:
            return
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        else:
            self._queue.append(value)

    def _visit_wide(self, live: Any, items: Any) -> None:
        self._unread.append((live, functools.partial(self._visit_items, items)))

    def _visit_items(self, items: Any) -> None:
        if not CONSTANT_TYPES.issuperset(map(type, items)):
            self._room -= len(items)
            for item in items if self._room > 0 else ():
                self._visit(item)

    def _refuse(self, obstacle: str) -> None:
        self.obstacle = obstacle

    def _visit_own(self, module: nn.Module) -> None:
        super()._visit_own(module)
        self.owners.append(module)
        self._add_namespace(type(module))
        self.may_run_an_rnn |= isinstance(module, nn.RNNBase)
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            namespace, *names = PARAMETRIZE_CACHE
            if id(cache := namespace[names[-1]]) not in self._seen:
                self._seen.add(id(cache))
                self._containers.append((cache, cache.copy()))
                self._variables += [(Variable(namespace, name), namespace[name]) for name in names]

    def _visit_code(self, code: References) -> None:
        if code in self._code:
            return
        super()._visit_code(code)
        self._code.add(code)
        self._names |= code.read
        self.codes |= code.codes
        self._every_attribute |= code.looks_up
        self.may_bypass_autograd |= not BYPASS_NAMES.isdisjoint(code.names)
        self.may_run_an_rnn |= not RECURRENT_NAMES.isdisjoint(code.names)
        self.may_have_effects |= code.is_partial or not _EFFECT_NAMES.isdisjoint(code.names)
        if not code.names.isdisjoint(("environ", "getenv")):
            self._visit(vars(os.environ)["_data"])  # what Python reads; a write to it is an effect
        for variable, known in zip(code.callees, code.known, strict=False):
            if (value := variable.get()) is not known:
                self._visit(value)
        for value in code.unread:
            self._visit(value)

    def _add_namespace(self, owner: Any) -> None:
        if owner not in self._namespaces and (members := members_of(owner)):
            is_module = isinstance(owner, type) and issubclass(owner, nn.Module)  # whose call is read already
            self._namespaces[owner] = set(members).difference(_BUILDERS, ("forward", "__call__") * is_module)

    def _open(self, value: Any) -> None:
        if id(value) in self._seen or value is MISSING:
            return
        kind, numpy = type(value), sys.modules.get("numpy")
        if isinstance(value, (*CONTAINERS, tuple, frozenset, *HOLDERS)):
            self._add_namespace(kind)
        elif isinstance(value, (type, types.ModuleType)):
            self._open_namespace(value)
            return
        elif isinstance(value, _BUILT_IN):
            if isinstance(value, types.BuiltinFunctionType) and effect_of(value):
                self.may_have_effects = True
            if not isinstance(value.__self__, types.ModuleType):
                self._visit(value.__self__)
            return
        elif kind is functools.partial:
            if isinstance(value.func, types.BuiltinFunctionType) and (effect := effect_of(value.func)):
                self.obstacle = f"it holds {effect} in a partial function"  # no profiler sees that call
        elif kind is _CACHED:
            self._cached.append(value)
            self._visit(value.__wrapped__)
        elif kind is types.FunctionType:
            self._visit(vars(value) if vars(value) and is_users(value.__module__) else None)
            self.may_have_effects |= value.__module__ in OUTSIDE
        elif isinstance(value, (bytearray, array.array)) or (numpy and isinstance(value, numpy.ndarray)):
            self._seen.add(id(value))
            self._unread.append((value, functools.partial(self._open_array, value)))
            return
        elif isinstance(value, (io.IOBase, random.SystemRandom)):
            self.may_have_effects = True
            return
        elif hasattr(kind, "__next__") and not is_users(kind.__module__):
            self._unread.append((value, functools.partial(self._refuse, "it takes values from an iterator")))
        elif source_of(value) is not None:
            pass
        elif kind.__module__.startswith(_TORCH_HELPERS) or not (
            is_library(kind.__module__) or kind is References
        ):
            self._open_helper(value)
            return
        elif (
            kind.__module__.partition(".")[0].lstrip("_") in OUTSIDE
            or "tensorboard" in kind.__module__
            or isinstance(value, logging.Handler)
        ):
            self.may_have_effects = True
        super()._visit(value, _ANY_DEPTH)

    def _open_namespace(self, value: Any) -> None:
        self._seen.add(id(value))
        self._add_namespace(value)
        if isinstance(value, type) and issubclass(value, nn.Module):  # as `super()` names it
            return
        for name in _BUILDERS if isinstance(value, type) else ():
            self._visit_code(member_references(value, name))
        home = value.__module__ if isinstance(value, type) else value.__name__
        package = home.partition(".")[0].lstrip("_")
        self.may_have_effects |= package in _HAVE_EFFECTS or is_users(home)

    def _open_array(self, value: Any) -> None:
        if getattr(getattr(value, "dtype", None), "hasobject", False):
            self.obstacle = "it can reach a NumPy array of objects"
        elif isinstance(value, (bytearray, array.array)):
            self._containers.append((value, value[:]))
        elif value.flags.writeable and value.nbytes > _LARGEST_ARRAY:
            self.obstacle = "it can reach a writeable NumPy array that is too large to copy in every call"
        elif value.flags.writeable:
            self._containers.append((value, value.tobytes()))
            self._arrays.append(self._containers[-1])

    def _open_helper(self, helper: Any) -> None:
        kind = type(helper)
        is_own = is_users(kind.__module__)
        self._seen.add(id(helper))
        self._add_namespace(kind)
        self.may_have_effects |= is_own or callable(helper)
        attributes = getattr(helper, "__dict__", None)
        members = [(variable.name, variable.get()) for variable in _slots(helper)]
        self._variables += [(variable, variable.get()) for variable in _slots(helper)]
        if type(attributes) is dict and id(attributes) not in self._seen:
            self._seen.add(id(attributes))
            self._holders.append(len(self._containers))
            self._containers.append((attributes, attributes.copy()))
            self.owners.append(helper)
            members += attributes.items()
        for name, item in members:
            if type(item) in CONSTANT_TYPES:
                continue
            # A library's methods are read only once they run, which may be in a later call.
            is_own_data = not is_own and isinstance(item, (*CONTAINERS, torch.Tensor))
            if is_own_data and not isinstance(helper, torch.optim.Optimizer):
                # A long vector here is a quantized weight's scales, which are only watched.
                is_long = isinstance(item, torch.Tensor) and item.numel() * item.element_size() > SMALL_BYTES
                self._visit(item, replaceable=self._copy_large or not is_long)
                continue
            self._unnamed.setdefault(name, []).append(item)
            if hasattr(type(item), "append") and isinstance(item, CONTAINERS):
                self._containers.append((item, list(item)))


def _addresses(values: Any) -> range:
    start = values.__array_interface__["data"][0]
    return range(start, start + values.nbytes)


def _is_implied(name: str) -> bool:
    """Is this a special method, which runs without being named?"""
    return name.startswith("__")


def _slots(helper: Any) -> list[Variable]:
    return [Variable(helper, name) for name in slots_of(type(helper))]  # type: ignore[arg-type]


def running_references(frame: types.FrameType) -> References:
    """Return the globals that a function names, which nothing led to before it was called."""
    code = frame.f_code
    cells = tuple(types.CellType() for _ in code.co_freevars)
    found = function_references(types.FunctionType(code, frame.f_globals, closure=cells), most=1)
    if is_users(frame.f_globals.get("__name__")):
        found.is_partial = True
        return found
    return References(variables=found.variables, read=found.read, codes=found.codes)
