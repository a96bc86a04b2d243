"""Put a recipe's forwards on the user's own model, and take them off again.

The objects here have slots, so that no sandbox or snapshot looks inside, and refer to modules weakly, so that
dropping a wrapped model frees its memory at once.
"""

from __future__ import annotations

import copy
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxmem._torch.rewrite import REPLICATE
from fxmem.errors import InputError, RewriteError
from fxmem.recipes import Recipe
from fxmem.rewrite.forwards import PATCH, Forward
from fxmem.rewrite.install import install
from fxmem.rewrite.state.arg_spec import leaves
from fxmem.rewrite.structural_copy import STATE, InPlacePatch
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.training.adapters import adapter_for
from fxmem.training.method_root import MethodRoot, in_its_mode

_ABSENT: Any = object()
_GET_STATE = "__getstate__"  # copy and pickle look for it on the instance
_OWNER = "_fxmem_patch"


class Front(InPlacePatch):
    """A method of the model that stays the same object while recipes change, so other code may wrap it."""

    __slots__ = (
        *("__weakref__", "_function", "_model", "_name", "_own"),
        *("expect", "run", "unwatched", "watch"),
    )

    def __init__(self, model: nn.Module, name: str) -> None:
        self._model, self._name = weakref.ref(model), name
        self._own = vars(model).get(name)
        self._function: Any = None
        self.expect: Callable[..., None] = _nothing  # a capture calls it first
        self.run: Callable[..., Any] | None = None  # in place of the plain method
        self.watch: Callable[..., None] | None = None  # sees each call first, and may change the recipe
        self.unwatched: float = -1  # a compiled call of no more elements skips `watch`, a graph break

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.watch is not None and (
            not torch.compiler.is_compiling() or _elements((args, kwargs)) > self.unwatched
        ):
            self.watch(self._name, args, kwargs)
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

    __slots__ = ("_applied", "_changes", "_model", "_own", "_step", "fronts", "scopes")

    def __init__(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            if STATE in vars(module) or patch_of(module) is not None:
                raise InputError(
                    f"{path or 'The model'} is already rewritten, by transform(), wrap() or optimize(). Pass "
                    "a model with no such part."
                )
        self.scopes: list[Any] = []
        self._model = weakref.ref(model)
        self._applied: tuple[Recipe, str] | None = None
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

    def apply(self, recipe: Recipe, entry: str = "forward") -> None:
        """Replace the present recipe by one for the method `entry`. If that fails, the present one stays."""
        previous = self._applied
        if (recipe, entry) == previous:
            return
        self._undo()
        try:
            self._install(recipe, entry)
        except BaseException:
            self._undo()
            if previous is not None:
                self._install(*previous)
            raise

    def close(self) -> None:
        self._undo()
        for front in self.fronts.values():
            front.watch, front.expect = None, _nothing
        self._own.undo()

    def is_wrapped_by_others(self) -> bool:
        return not self.fronts["forward"].is_(vars(self._model()).get("forward"))

    def _undo(self) -> None:
        for change in self._changes:
            change.undo()
        for front in self.fronts.values():
            front.run = None
        self._changes, self._applied = [], None

    def _install(self, recipe: Recipe, entry: str) -> None:
        model: Any = self._model()
        attributes, front = vars(model), self.fronts["forward"]
        saved = [(module, dict(vars(module))) for module in model.modules() if module is not model]
        outermost = attributes.get("forward", _ABSENT)
        attributes["forward"] = front  # or `install` would take what has wrapped it for the plain forward
        try:
            root = install(model if entry == "forward" or self._step is None else self._step, recipe)
            front.run = attributes["forward"] if isinstance(attributes.get("forward"), Forward) else None
            casts = Casts.of(recipe)
            run = root if casts is None else _WithCasts(root, casts, not recipe.regions)
            self.fronts[entry].run = run if entry == "forward" else in_its_mode(root, run)
            self._applied = recipe, entry
        finally:
            attributes["forward"] = outermost
            if outermost is _ABSENT:
                del attributes["forward"]
            for module, then in saved:
                if vars(module).get("forward") is not then.get("forward"):
                    self._changes.append(_Change(module, then))


def patch_of(model: nn.Module) -> ModelPatch | None:
    return vars(model).get(_OWNER)


def _elements(call: Any) -> int:
    return sum([leaf.numel() for leaf in leaves(call) if isinstance(leaf, torch.Tensor)])


def _nothing(*_: Any) -> None:
    pass
