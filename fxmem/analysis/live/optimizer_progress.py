"""Put back what an optimizer's steps change outside `optimizer.state`: in its groups, and on itself.

Such entries sit beside the user's settings and a scheduler's, and no interface tells them apart. So the
optimizer's source is read: what its `step` writes gets the value that its constructor gives. Neither is run,
since either may talk to other ranks.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import random
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

_GROUP, _SELF, _STATE = "group", "self", "state"
_CHANGING_METHODS = frozenset({"append", "appendleft", "extend", "add", "update", "pop"})
_GENERATORS = (random.Random, torch.Generator)
_UNKNOWN = object()

Place = tuple[str, str]  # one of the three owners above, and a key or an attribute


class _Expression(NamedTuple):
    tree: ast.expr
    namespace: dict[str, Any]


@dataclass(slots=True)
class _Effects:
    """What some methods, and those that they call, do to groups, attributes and parameters' states."""

    assigned: dict[Place, list[_Expression]] = field(default_factory=dict)
    changed: set[Place] = field(default_factory=set)  # assigned, or changed in place
    read: set[Place] = field(default_factory=set)
    optional: set[str] = field(default_factory=set)  # names that it asks for in a way that allows for none
    arguments: set[str] = field(default_factory=set)


def restart(optimizer: Optimizer) -> None:
    """Call this once `optimizer.state` is empty. The learning rate and other settings stay."""
    stepping, making = _effects(optimizer, "step"), _effects(optimizer, "__init__", "add_param_group")
    defaults, own = getattr(optimizer, "defaults", {}), vars(optimizer)
    generators = {p for p in stepping.read if p[0] == _SELF and isinstance(own.get(p[1]), _GENERATORS)}
    for owner, name in stepping.changed | generators | {(_GROUP, "step")}:
        if owner == _STATE or name in ("lr", "params", "state", "param_groups", *making.arguments):
            continue
        has_fallback = name == "step" if owner == _GROUP else hasattr(type(optimizer), name)
        for entries in optimizer.param_groups if owner == _GROUP else [own]:
            if name not in entries:
                continue
            if owner == _GROUP and name in defaults:
                entries[name] = copy.deepcopy(defaults[name])
            elif (owner, name) in making.changed or (owner, name) in making.assigned:
                value = _first_value(making.assigned.get((owner, name), []), entries[name], optimizer)
                entries[name] = entries[name] if value is _UNKNOWN else value
            elif has_fallback or name in stepping.optional:
                del entries[name]
    for (owner, name), expressions in making.assigned.items():
        if owner == _STATE and (value := _first_value(expressions, _UNKNOWN, optimizer)) is not _UNKNOWN:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                optimizer.state[parameter][name] = copy.deepcopy(value)


def _first_value(expressions: list[_Expression], present: Any, optimizer: Optimizer) -> Any:
    """Make a literal, a counter or a generator again. Larger things may be shared with the weights."""
    if len({ast.dump(expression.tree) for expression in expressions}) != 1:
        return _UNKNOWN
    tree, namespace = expressions[0]
    with contextlib.suppress(ValueError):
        return ast.literal_eval(tree)
    is_counter = isinstance(present, torch.Tensor) and present.numel() == 1
    calls_itself = any(isinstance(node, ast.Call) and _is_own(node.func) for node in ast.walk(tree))
    if calls_itself or not (is_counter or isinstance(present, (int, float, *_GENERATORS))):
        return _UNKNOWN
    # A constructor's arguments are kept among the defaults, or as attributes.
    known = {**namespace, **vars(optimizer), **getattr(optimizer, "defaults", {}), "self": optimizer}
    try:
        value = eval(compile(ast.Expression(tree), "<constructor>", "eval"), known)
    except NameError:
        return _UNKNOWN
    return value.to(present.device) if is_counter and isinstance(value, torch.Tensor) else value


def _effects(optimizer: Optimizer, *methods: str) -> _Effects:
    found, names = _Effects(), list(methods)
    for name in names:
        for function, tree in _definitions(type(optimizer), name):
            found.arguments.update(
                argument.arg for argument in (*tree.args.args, *tree.args.kwonlyargs) if name in methods
            )
            groups = set(_group_variables(tree))
            for node in ast.walk(tree):
                _note(node, groups, function.__globals__, found)
        names += sorted({attribute for owner, attribute in found.read if owner == _SELF} - set(names))
    return found


def _definitions(cls: type, name: str) -> Iterator[tuple[Any, ast.FunctionDef]]:
    for base in cls.__mro__:
        if base is not Optimizer and inspect.isfunction(function := vars(base).get(name)):
            function = inspect.unwrap(function)
            with contextlib.suppress(OSError, TypeError, SyntaxError):  # it has no source
                tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
                if isinstance(tree, ast.FunctionDef):
                    yield function, tree


def _group_variables(function: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(function):
        if isinstance(node, ast.arg) and "group" in node.arg:
            yield node.arg
        elif isinstance(node, ast.For):
            sources = node.iter.args if isinstance(node.iter, ast.Call) else [node.iter]  # enumerate, zip
            targets = (
                node.target.elts[-len(sources) :] if isinstance(node.target, ast.Tuple) else [node.target]
            )
            pairs = zip(targets, sources, strict=False)
            yield from (t.id for t, s in pairs if isinstance(t, ast.Name) and _is_named(s, "param_groups"))
        elif isinstance(node, ast.Assign) and _is_item_of(node.value, "param_groups"):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def _note(node: ast.AST, groups: set[str], namespace: dict[str, Any], found: _Effects) -> None:
    def place_of(target: ast.AST) -> Place | None:
        if isinstance(target, ast.Attribute) and _is_own(target):
            return _SELF, target.attr
        if isinstance(target, ast.Subscript) and (key := _text(target.slice)) is not None:
            if getattr(target.value, "id", None) in groups or _is_item_of(target.value, "param_groups"):
                return _GROUP, key
            if _is_item_of(target.value, "state"):
                return _STATE, key
        return None

    def assign(target: ast.AST, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                assign(*pair)
        elif place := place_of(target):
            found.assigned.setdefault(place, []).append(_Expression(value, namespace))

    is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
    if place := place_of(node):
        (found.changed if is_stored else found.read).add(place)
    elif is_stored and isinstance(node, ast.Subscript) and (place := place_of(node.value)):
        found.changed.add(place)
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            assign(target, node.value)
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
        found.optional.add(_text(node.left) or "")
    elif isinstance(node, ast.Call):
        function = getattr(node.func, "attr", getattr(node.func, "id", ""))
        receiver = getattr(node.func, "value", node)
        if function in ("get", "setdefault", "hasattr", "getattr"):
            found.optional.update(filter(None, map(_text, node.args)))
            if function == "setdefault" and len(node.args) == 2:
                assign(ast.Subscript(receiver, node.args[0]), node.args[1])
        elif (function.endswith("_") or function in _CHANGING_METHODS) and (place := place_of(receiver)):
            found.changed.add(place)


def _text(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _is_own(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"


def _is_named(node: ast.AST, attribute: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == attribute


def _is_item_of(node: ast.AST, attribute: str) -> bool:
    return isinstance(node, ast.Subscript) and _is_named(node.value, attribute)
