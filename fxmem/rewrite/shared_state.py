"""Keep a transformed model and its original one model, apart from training flags and hooks.

Parameters, buffers and the user's containers are shared outright. A module's `__dict__` and its table of
children cannot be, since the two models hold different forwards and flags there, and Python offers no way to
watch them. So they are compared with what they last held whenever the transformed model is used, and each
change is repeated on the other side.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from fxmem._torch import rewrite as private
from fxmem._torch.compiler import Compilation, ask
from fxmem._torch.dispatch import current_autograd_node
from fxmem.capture.sandbox.wrapped_models import is_on_other_tensors
from fxmem.errors import RewriteError
from fxmem.rewrite.forwards import PATCH
from fxmem.rewrite.state.bytecode_refs import class_references
from fxmem.rewrite.structural_copy import STATE, Copier, InPlacePatch, is_parallel, own_attributes, parts_of

_ABSENT: Any = object()
_END = (object(),)  # follows each container's items, so that one comparison notices a change of length too
_NOT_SHARED = (private.MODULE_KEYS - {private.CHILDREN, *private.TENSOR_TABLES}) | {"forward", PATCH, STATE}
_CONTAINERS = (dict, list, set, deque)
_ORIGINAL, _TRANSFORMED = _SIDES = (0, 1)
_linked: weakref.WeakKeyDictionary[Link, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


class _Pair:
    """A module, container or helper object in both models, with what each held when last compared."""

    __slots__ = ("classes", "code", "objects", "seen")

    def __init__(self, original: Any, transformed: Any) -> None:
        self.objects = [original, transformed]
        self.code = [_code_of(item) for item in self.objects] if isinstance(original, nn.Module) else None
        self.remember()

    def remember(self) -> None:
        self.seen = [_contents(item) for item in self.objects]
        self.classes = [type(item) for item in self.objects]

    def changes(self, side: int) -> list[Any]:
        """Return the keys that have another value. A list or a set counts as one value."""
        now, then = _contents(self.objects[side]), self.seen[side]
        if not isinstance(now, dict):
            return [] if len(now) == len(then) and all(map(is_, now, then)) else [None]
        changed = [key for key in {**then, **now} if now.get(key, _ABSENT) is not then.get(key, _ABSENT)]
        is_reordered = isinstance(self.objects[side], dict) and list(now) != list(then)
        return changed or ([_ABSENT] if is_reordered else [])


class Link:
    """Repeats on one model what was changed on the other. It holds the transformed root weakly."""

    def __init__(self, transformed: nn.Module, copier: Copier) -> None:
        self._pairs = [_Pair(*objects) for objects in copier.made]  # the roots come first
        self._problem: str | None = None
        self._busy = 0  # the transformed model is running, or being compared
        self._remember()
        _linked[self] = weakref.ref(transformed)

    def run(self, model: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call of the transformed model."""
        if torch.compiler.is_compiling():
            if problem := ask(_sync_when_compiled, self):
                raise RewriteError(problem)
            return function(model, args, kwargs)
        self.sync(model)
        if self._problem is not None:
            raise RewriteError(self._problem)
        result = self.paused(function, model, args, kwargs)
        if pulled := self.sync(model):
            read = set().union(*(class_references(cls).names for cls in set(map(type, model.modules()))))  # type: ignore[arg-type]
            if late := sorted(read.intersection(pulled)):
                raise RewriteError(
                    f"`{late[0]}` of the original model was set during a call of the transformed one, which "
                    "may have read the old value. Let the hook write to the module that it is given, or to "
                    "a dict."
                )
        return result

    def paused(self, function: Callable[..., Any], /, *args: Any) -> Any:
        self._busy += 1
        try:
            return function(*args)
        finally:
            self._busy -= 1

    @private.uncompiled
    def sync(self, model: nn.Module) -> list[Any]:
        """Bring both models up to date, and return the keys that had changed in the original."""
        # A capture and a recomputation put other values into the modules for a while.
        if self._busy or not self._pairs or is_on_other_tensors() or current_autograd_node() is not None:
            return []
        root = self._pairs[0]
        sync(root.objects[_ORIGINAL])  # it may be a transformed model itself
        root.objects[_TRANSFORMED] = model
        try:
            return [] if self._is_unchanged() else self.paused(self._repeat_changes)
        finally:
            root.objects[_TRANSFORMED] = None

    def keep_apart(self, model: nn.Module, change: Callable[[], Any]) -> Any:
        """Make a change to the transformed model's children that the original is not to get."""
        self.sync(model)
        result = self.paused(change)
        for pair in self._pairs:
            if isinstance(pair.objects[_ORIGINAL], dict):
                pair.remember()
        self._watch()
        return result

    def _is_unchanged(self) -> bool:
        root = self._pairs[0]
        return (
            all(map(is_, itertools.chain.from_iterable(self._views), self._items))
            and all(map(is_, map(type, self._modules), self._classes))
            and not root.changes(_TRANSFORMED)
            and type(root.objects[_TRANSFORMED]) is root.classes[_TRANSFORMED]
        )

    def _remember(self) -> None:
        for pair in self._pairs:
            pair.remember()
        self._pairs[0].objects[_TRANSFORMED] = None
        self._watch()

    def _watch(self) -> None:
        objects = [item for pair in self._pairs for item in pair.objects if item is not None]
        self._views = [view for item in objects for view in (*_live_views(item), _END)]
        self._items = list(itertools.chain.from_iterable(self._views))
        self._modules = [item for item in objects if isinstance(item, nn.Module)]
        self._classes = list(map(type, self._modules))

    def _repeat_changes(self) -> list[Any]:
        pairs, roots = self._pairs, self._pairs[0].objects
        changed = [(pair, keys) for pair in pairs if any(keys := [pair.changes(side) for side in _SIDES])]
        is_rebuilt = any(
            isinstance(pair.objects[0], dict) or private.CHILDREN in {*keys[0], *keys[1]}
            for pair, keys in changed
        )
        has_new_class = any(
            type(pair.objects[_TRANSFORMED]) is not pair.classes[_TRANSFORMED] for pair in pairs
        )
        if (is_rebuilt or has_new_class) and any(map(is_parallel, roots[_TRANSFORMED].modules())):
            # The weights are now shards, with which the original cannot run.
            self._pairs, self._views, self._items, self._modules = [], [], [], []
            return []
        copiers = [Copier((pair.objects[side], pair.objects[1 - side]) for pair in pairs) for side in _SIDES]
        hooks_differ = functools.cache(lambda: any(map(_hooks_differ, pairs)))
        for side in _SIDES if is_rebuilt else ():
            copiers[side].copy_modules(roots[side])
        for pair, keys in changed:
            for side in _SIDES:
                _repeat(pair, side, keys[side], keys[1 - side], copiers[side], hooks_differ)
        for pair in pairs[1:]:
            _repeat_parametrization(pair)
        made = [*copiers[_ORIGINAL].made, *(objects[::-1] for objects in copiers[_TRANSFORMED].made)]
        pairs += [_Pair(*objects) for objects in made]
        if made or is_rebuilt:
            self._pairs = _still_held(pairs)
        self._problem = next(filter(None, map(_other_code, self._pairs)), None)
        self._remember()
        return [key for _, keys in changed for key in keys[_ORIGINAL]]


def _repeat(
    pair: _Pair,
    side: int,
    keys: list[Any],
    theirs: list[Any],
    copier: Copier,
    hooks_differ: Callable[[], bool],
) -> None:
    """Repeat one side's changes on the other. Where both have set a value, each keeps its own."""
    source, target = pair.objects[side], pair.objects[1 - side]
    if not keys or (theirs and isinstance(source, _CONTAINERS[1:])):
        return
    if isinstance(source, _CONTAINERS[1:]):
        copier.look_into(source)
        copier.refill(target, source)
        return
    now, table = _contents(source), target if isinstance(target, dict) else vars(target)
    is_module = isinstance(source, nn.Module)
    copier.look_into(
        now[key] for key in keys if key in now and not (is_module and key in private.MODULE_KEYS)
    )
    for key in keys:
        if copier.copy(key) in theirs:
            continue
        if key not in now:
            table.pop(copier.copy(key), None)
        elif not is_module:
            table[copier.copy(key)] = copier.copy(now[key])
        # Libraries note in a new private attribute that they have hooked a model, and hooks are not shared.
        elif key in table or not key.startswith("_") or not hooks_differ():
            table[key] = copier.attribute(key, now[key])
    if isinstance(source, dict) and not theirs:
        for key in map(copier.copy, now):  # a Sequential runs its children in this order
            if key in table:
                table[key] = table.pop(key)
    for name in private.HOOK_TABLES if is_module else ():
        ours, hooks = (_reparametrizing(vars(module)[name]) for module in (source, target))
        if ours.keys() != hooks.keys():
            for handle in hooks:
                del table[name][handle]
            table[name].update(copier.attribute(name, ours))


def _reparametrizing(hooks: dict[int, Any]) -> dict[int, Any]:
    """Pruning and weight norm rearrange the shared parameters, so both models need their hooks."""
    return {
        h: hook
        for h, hook in hooks.items()
        if str(getattr(hook, "__module__", "")).startswith("torch.nn.utils.")
    }


def _repeat_parametrization(pair: _Pair) -> None:
    """`parametrize` gives a module a class of its own, with a property for each tensor."""
    for side in _SIDES:
        old, new = pair.classes[side], type(pair.objects[side])
        if new is not old and _unparametrized(new) is _unparametrized(old):
            pair.objects[1 - side].__class__ = new


def _unparametrized(cls: type) -> type:
    return cls.__bases__[0] if cls.__module__ == parametrize.__name__ else cls


def _code_of(module: nn.Module) -> tuple[Any, ...]:
    attributes = vars(module)
    patch = attributes.get(PATCH, attributes.get("forward"))
    is_plain = type(patch) is types.MethodType and patch.__func__ is type(module).forward
    is_ours = type(patch).__module__.startswith("fxmem.")
    cls = _unparametrized(type(module))
    return cls, None if is_plain or is_ours else patch, attributes.get(private.GRAPH_MODULE_CODE)


def _other_code(pair: _Pair) -> str | None:
    """Say so if the original now runs code that the transformed model does not."""
    if pair.code is None:
        return None
    original, transformed = pair.objects
    same = [
        all(map(is_, _code_of(module), code)) for module, code in zip(pair.objects, pair.code, strict=True)
    ]
    lacks_a_class = type(original).__module__ == parametrize.__name__ != type(transformed).__module__
    if (same[_ORIGINAL] or not same[_TRANSFORMED]) and not lacks_a_class:
        return None
    return (
        f"A {pair.code[0][0].__name__} in the original model has got another forward or class since it was "
        "transformed. Transform it again."
    )


def _hooks_differ(pair: _Pair) -> bool:
    if pair.code is None:
        return False
    one, other = map(vars, pair.objects)
    is_patched = [_code_of(module)[1] is not None for module in pair.objects]
    return is_patched[0] != is_patched[1] or any(one[k].keys() != other[k].keys() for k in private.CALL_HOOKS)


def _still_held(pairs: list[_Pair]) -> list[_Pair]:
    """Leave out what has been dropped, such as a replaced head, so that its memory is freed."""
    paired = {id(item) for pair in pairs for item in pair.objects}
    sides = []
    for root in pairs[0].objects:
        queue, held = [root], {id(root)}
        for value in queue:
            for part in own_attributes(value).values() if isinstance(value, nn.Module) else parts_of(value):
                if id(part) not in held and (id(part) in paired or isinstance(part, tuple)):
                    held.add(id(part))
                    queue.append(part)
        sides.append(held)
    return [pair for pair in pairs if all(id(pair.objects[side]) in sides[side] for side in _SIDES)]


def _contents(item: Any) -> Any:
    if isinstance(item, _CONTAINERS):
        return dict(item) if isinstance(item, dict) else list(item)
    if not isinstance(item, nn.Module):
        return dict(vars(item))
    left_out = _NOT_SHARED | {"plan"} if STATE in vars(item) else _NOT_SHARED
    return {k: v for k, v in vars(item).items() if k not in left_out and not isinstance(v, InPlacePatch)}


def _live_views(item: Any) -> tuple[Iterable[Any], ...]:
    if isinstance(item, dict):
        return item.keys(), item.values()
    return (item if isinstance(item, _CONTAINERS) else vars(item).values(),)


def link_of(model: nn.Module) -> Link | None:
    return None if torch.compiler.is_compiling() else getattr(vars(model).get(STATE), "link", None)


def sync(model: nn.Module) -> None:
    if (link := link_of(model)) is not None:
        link.sync(model)


def _sync_when_compiled(compilation: Compilation, link: Link) -> str | None:
    """Compiled code runs no Python but its guards, and those do not know which model they are for."""

    def sync_all() -> list[Any]:
        models = [(link, model()) for link, model in list(_linked.items())]
        return [key for link, model in models if model is not None for key in link.sync(model)]

    def problems() -> int:
        return sum(link._problem is not None for link in _linked)

    sync_all()
    known = problems()
    compilation.require(lambda: not sync_all() and problems() == known, "the original model's attributes")
    return link._problem


def _after_sync(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        sync(self)
        return getattr(super(Linked, self), name)(*args, **kwargs)

    method.__name__ = name
    vars(method)["__signature__"] = inspect.signature(getattr(nn.Module, name))
    return method


class Linked(nn.Module):
    """The ways into a transformed model besides a call. Each first brings it up to date."""

    __getattr__ = _after_sync("__getattr__")  # every child is reached through it
    named_modules = _after_sync("named_modules")  # and so `parameters` and `buffers`
    named_children = _after_sync("named_children")  # and so `train` and `to`
    state_dict = _after_sync("state_dict")
    load_state_dict = _after_sync("load_state_dict")

    def __setattr__(self, name: str, value: Any) -> None:
        sync(self)
        super().__setattr__(name, value)
        sync(self)

    def __delattr__(self, name: str) -> None:
        sync(self)
        super().__delattr__(name)
        sync(self)

    def get_submodule(self, target: str) -> nn.Module:
        """Libraries call this for each module that they have just listed, so it compares nothing."""
        link, get = link_of(self), super().get_submodule
        return get(target) if link is None else link.paused(get, target)
