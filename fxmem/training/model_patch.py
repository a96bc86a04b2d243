"""Put a recipe's forwards on the user's own model, and take them off again.

The objects here have slots, so that no sandbox or snapshot looks inside, and refer to modules weakly, so that
dropping a wrapped model frees its memory at once.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fxmem._torch.autograd import call_without_override
from fxmem._torch.dispatch import CALL_OVERRIDE
from fxmem._torch.rewrite import REPLICATE, uncompiled
from fxmem.errors import InputError, RewriteError
from fxmem.recipes import Recipe
from fxmem.rewrite.forwards import PATCH, Forward
from fxmem.rewrite.install import install
from fxmem.rewrite.structural_copy import STATE, InPlacePatch
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.step import Networks
from fxmem.training.adapters import adapter_for
from fxmem.training.method_root import MethodRoot, in_its_mode
from fxmem.training.scope.compiled_calls import Planned, is_planned

FAILED: Any = object()  # in place of a call's result
_ABSENT: Any = object()
_MOST_KEPT = 8  # recipes whose forwards are ready to be put back
_GET_STATE = "__getstate__"  # copy and pickle look for it on the instance
_OWNER = "_fxmem_patch"


class _Running(threading.local):
    scope: Any = None  # the one whose outermost call this thread is in


RUNNING = _Running()


class Outdated(Exception):
    """The plan does not hold for a call, of which nothing has run yet."""


class Watcher(InPlacePatch):
    """`begin` sees a call first, and may change the recipe. If it returns True, `end` gets the result."""

    __slots__ = ("begin", "end", "sees_compiled")

    def __init__(self, begin: Callable[..., bool], end: Callable[[Any], None], sees_compiled: bool) -> None:
        self.sees_compiled = sees_compiled  # at the price of graph breaks around each call
        self.begin, self.end = uncompiled(lambda *call: begin(*call)), uncompiled(lambda result: end(result))


class _Part(InPlacePatch):
    """The call of a module inside the model, which the loop may make itself. No guard looks here."""

    __slots__ = ("_module", "_watcher")

    def __init__(self, module: nn.Module, watcher: Watcher) -> None:
        self._module, self._watcher = weakref.ref(module), watcher

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        is_inner = torch.compiler.is_compiling() or RUNNING.scope is not None
        if is_inner or not self._watcher.begin(self._module, None, args, kwargs, False):
            return call_without_override(module, args, kwargs)
        result = FAILED
        try:
            result = call_without_override(module, args, kwargs)
            return result
        finally:
            self._watcher.end(result)

    def __reduce__(self) -> tuple[Any, ...]:
        """`nn.Module` leaves this attribute out of copies and files, but `nn.LSTM` does not."""
        return type(None), ()


class Front(InPlacePatch):
    """A method of the model that stays the same object while recipes change, so other code may wrap it."""

    __slots__ = (
        *("__weakref__", "_function", "_model", "_name", "_own"),
        *("expect", "run", "unwatched", "watcher"),
    )

    def __init__(self, model: nn.Module, name: str) -> None:
        self._model, self._name = weakref.ref(model), name
        self._own = vars(model).get(name)
        self._function: Any = None
        self.expect: Callable[..., None] = _nothing  # a capture calls it first
        self.run: Callable[..., Any] | None = None  # in place of the plain method
        self.watcher: Watcher | None = None
        self.unwatched = Planned()  # to watch a compiled call is a graph break

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        watcher = self.watcher
        if watcher is not None and not watcher.sees_compiled and torch.compiler.is_compiling():
            if not is_planned((args, kwargs), self.unwatched):
                watcher.begin(self._model, self._name, args, kwargs, True)
        elif watcher is not None and watcher.begin(self._model, self._name, args, kwargs, False):
            result = FAILED
            try:
                result = (self.__wrapped__ if self.run is None else self.run)(*args, **kwargs)
                return result
            except Outdated:
                pass
            finally:
                watcher.end(result)
            return self(*args, **kwargs)
        return (self.__wrapped__ if self.run is None else self.run)(*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """The plain method. Libraries read its signature to choose what to pass."""
        model = self._model()
        if model is None:
            raise RewriteError(f"This {self._name} has outlived its model. Keep the model itself.")
        return types.MethodType(getattr(type(model), self._name), model) if self._own is None else self._own

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    @property
    def __func__(self) -> Any:
        """Accelerate wraps this and binds the result. A copy of the model then runs its own plain method."""
        plain, model, front = self.__wrapped__.__func__, self._model, weakref.ref(self)
        if self._function is None:

            def function(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                ours = front() if module is model() else None
                return plain(module, *args, **kwargs) if ours is None else ours(*args, **kwargs)

            vars(function)["__signature__"] = inspect.signature(plain)
            self._function = function
        return self._function

    def is_(self, value: Any) -> bool:
        """Say whether a value is this, or this as Accelerate leaves it when it takes its wrapper off."""
        return value is self or (type(value) is types.MethodType and value.__func__ is self._function)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._model(), self._name)


class _WithCasts(InPlacePatch):
    __slots__ = ("_cache", "_casts", "_forward")

    def __init__(self, forward: Forward, casts: Casts, cache: bool) -> None:
        self._forward, self._casts, self._cache = forward, casts, cache

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._forward.module()
        return self._casts.run(self._cache, model, self._forward, args, kwargs)


class _Change(InPlacePatch):
    """What was set on one module. As its `__getstate__`, it gives copies and files the plain module."""

    __slots__ = ("_before", "_module", "_set")

    def __init__(self, module: nn.Module, then: dict[str, Any]) -> None:
        now = vars(module)
        now[_GET_STATE] = self
        self._module = weakref.ref(module)
        self._set = {key: value for key, value in now.items() if then.get(key, _ABSENT) is not value}
        self._before = {key: then.get(key, _ABSENT) for key in self._set}

    def __call__(self) -> Any:
        module: Any = self._module()
        cls: Any = type(module)
        state = cls.__getstate__(module)
        return self.restore(dict(state)) if isinstance(state, dict) else state

    def redo(self) -> bool:
        """Set it again, unless other code has changed the module's forward since."""
        attributes = getattr(self._module(), "__dict__", {})
        if attributes.get("forward", _ABSENT) is not self._before["forward"]:
            return False
        attributes.update(self._set)
        return True

    def undo(self) -> None:
        module, forward = self._module(), self._set.get("forward")
        if module is None:
            return
        self.restore(vars(module))
        if (
            isinstance(forward, Forward)
            and vars(module).get("forward", _ABSENT) is not self._before["forward"]
        ):
            # Other code has wrapped it, and will go on calling it.
            own = self._before["forward"]
            plain = type(module).forward if own is _ABSENT else lambda _, /, *a, **k: own(*a, **k)
            vars(forward).update(vars(Forward(module, "", plain, Recipe())))

    def restore(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Put back what was there before, except where other code has set something since."""
        for key, ours in self._set.items():
            now = attributes.get(key, _ABSENT)
            if not (ours.is_(now) if isinstance(ours, Front) else now is ours):
                continue
            if self._before[key] is _ABSENT:
                del attributes[key]
            else:
                attributes[key] = self._before[key]
        for key, value in list(attributes.items()):  # other code's notes of the method that it wrapped
            if (
                isinstance(value, Front)
                and value in self._set.values()
                and attributes is vars(self._module())
            ):
                attributes[key] = value.__wrapped__
        return attributes


class _NoReplicas(InPlacePatch):
    __slots__ = ()

    def __call__(self) -> None:
        raise RewriteError("A wrapped model does not support nn.DataParallel. Use DistributedDataParallel.")


class ModelPatch(InPlacePatch):
    """All that is set on a model's modules. Of its `scopes`, the last is in force."""

    __slots__ = ("_applied", "_changes", "_kept", "_model", "_own", "_parts", "_step", "fronts", "scopes")

    def __init__(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            if STATE in vars(module) or patch_of(module) is not None:
                raise InputError(
                    f"{path or 'The model'} is already rewritten, by transform(), wrap() or optimize(). Pass "
                    "a model with no such part."
                )
        self.scopes: list[Any] = []
        self._model = weakref.ref(model)
        self._applied: Any = None
        self._kept: dict[Any, tuple[list[_Change], dict[str, Any]]] = {}
        self._parts: Watcher | None = None
        self._changes: list[_Change] = []
        entry = adapter_for(model).entry(model)
        self._step = None if entry is None else MethodRoot(model, entry)
        names = ("forward",) if entry is None else ("forward", entry)
        self.fronts = {name: Front(model, name) for name in names}
        attributes, then = vars(model), dict(vars(model))
        if "forward" in then:
            attributes[PATCH] = then["forward"]
        attributes.update({**self.fronts, _OWNER: self, REPLICATE: _NoReplicas()})
        self._own = _Change(model, then)

    def watch_parts(self, watcher: Watcher | None) -> None:
        model = self._model()
        if watcher is self._parts or model is None:
            return
        self._parts = watcher
        for module in model.modules():
            attributes = vars(module)
            if type(attributes.get(CALL_OVERRIDE)) is _Part:
                del attributes[CALL_OVERRIDE]
            if watcher and module is not model and not isinstance(module, torch.jit.ScriptModule):
                attributes.setdefault(CALL_OVERRIDE, _Part(module, watcher))

    def forget(self) -> None:
        """Have the next `apply` trace the modules again."""
        self._applied = None
        self._kept.clear()

    def close(self) -> None:
        self._undo()
        for front in self.fronts.values():
            front.watcher, front.expect = None, _nothing
        self.watch_parts(None)
        self._own.undo()

    def is_wrapped_by_others(self) -> bool:
        return not self.fronts["forward"].is_(vars(self._model()).get("forward"))

    def _undo(self) -> None:
        for change in self._changes:
            change.undo()
        for front in self.fronts.values():
            front.run = None
        self._changes, self._applied = [], None

    def _redo(self, key: Any) -> bool:
        if key not in self._kept:
            return False
        self._changes, runs = self._kept[key]
        self._applied = key
        for name, run in runs.items():
            self.fronts[name].run = run
        return all(change.redo() for change in self._changes)

    @contextlib.contextmanager
    def _changing(self, key: Any) -> Iterator[nn.Module]:
        model: Any = self._model()
        attributes = vars(model)
        saved = [(module, dict(vars(module))) for module in model.modules() if module is not model]
        outermost = attributes.get("forward", _ABSENT)
        attributes["forward"] = self.fronts["forward"]  # or what has wrapped it would be taken for plain
        try:
            yield model
            self._applied, runs = key, {name: front.run for name, front in self.fronts.items()}
            self._kept = dict([*self._kept.items(), (key, (self._changes, runs))][-_MOST_KEPT:])
        finally:
            attributes["forward"] = outermost
            if outermost is _ABSENT:
                del attributes["forward"]
            for module, then in saved:
                if vars(module).get("forward") is not then.get("forward"):
                    self._changes.append(_Change(module, then))


def apply(patches: Sequence[ModelPatch], recipe: Recipe, entry: str, casts: tuple[Casts | None, ...]) -> None:
    """Replace the present recipe by one for the method `entry`. If that fails, the present one stays.

    A recipe for `Networks` has no casts, which are in `casts` for each network.
    """
    key, previous = (recipe, entry, casts, *map(id, patches)), [patch._applied for patch in patches]
    if all(key == each for each in previous):
        return
    if _put_back(patches, [key] * len(patches)):
        return
    try:
        with contextlib.ExitStack() as stack:
            models = [stack.enter_context(patch._changing(key)) for patch in patches]
            step = None if entry == "forward" else patches[0]._step
            root = install(Networks(models) if casts else step or models[0], recipe)
            for patch, model, its in zip(patches, models, casts or [Casts.of(recipe)], strict=True):
                own = vars(model).get("forward")
                own = patch.fronts["forward"].run = own if isinstance(own, Forward) else None
                if casts:
                    root = own or install(model, Recipe())
                run = root if its is None else _WithCasts(root, its, not (casts or recipe.regions))
                patch.fronts[entry].run = run if step is None else in_its_mode(root, run)
    except BaseException:
        _put_back(patches, previous)
        raise


def _put_back(patches: Sequence[ModelPatch], keys: Sequence[Any]) -> bool:
    for patch in reversed(patches):
        patch._undo()
    if all(patch._redo(key) for patch, key in zip(patches, keys, strict=True)):
        return True
    for patch in reversed(patches):
        patch._undo()
    return False


def patch_of(model: nn.Module) -> ModelPatch | None:
    return vars(model).get(_OWNER)


def _nothing(*_: Any) -> None:
    pass
