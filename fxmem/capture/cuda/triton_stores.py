"""Which of its arguments a Triton kernel may write to, read from its source.

Every branch counts as taken. An argument is written if a pointer that derives from it reaches a store, an
atomic operation, or a call that cannot be followed.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from fxmem.devices.registry import triton_function

_STORES = re.compile(r".*store.*|atomic_.*|.*scatter.*")  # through their first argument, or their receiver
_OPAQUE = re.compile(r".*asm.*|.*async.*|.*copy.*|extern.*|map_elementwise")
_LOADS = ("load", "gather", "load_tensor_descriptor")  # what they return is data, and points at nothing
_FACTS = ("dtype", "type", "shape")
_UNRESOLVED = object()


@functools.lru_cache(maxsize=1024)
def written_arguments(function: Callable[..., Any], callers: frozenset[Any] = frozenset()) -> frozenset[str]:
    names = frozenset(inspect.signature(function).parameters)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return names
    if function in callers:
        return names
    (definition,) = tree.body
    nodes = [node for statement in getattr(definition, "body") for node in ast.walk(statement)]  # noqa: B009
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    assignments = list(_assignments(nodes))
    for name in names.union(*(targets for targets, _ in assignments)):
        scope.pop(name, None)

    reached: set[str] = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        for pointer in _stored_through(call, scope, callers | {function}):
            reached |= _sources(pointer)
    while more := {s for targets, sources in assignments if targets & reached for s in sources} - reached:
        reached |= more
    return names & reached


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[set[str], set[str]]]:
    """Yield the names that each statement binds, and those that their values may point into."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield set().union(*map(_sources, node.targets)), _sources(node.value)
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            yield _sources(node.target), _sources(node.value)
        elif isinstance(node, (ast.For, ast.comprehension)):
            yield _sources(node.target), _sources(node.iter)


def _sources(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Attribute) and node.attr in _FACTS:
        return set()
    if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in _LOADS:
        return set()
    return set().union(*map(_sources, ast.iter_child_nodes(node)))


def _resolve(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, scope)
        return owner if owner is _UNRESOLVED else getattr(owner, node.attr, _UNRESOLVED)
    if isinstance(node, ast.Name):
        return scope.get(node.id, getattr(builtins, node.id, _UNRESOLVED))
    return _UNRESOLVED


def _stored_through(call: ast.Call, scope: dict[str, Any], callers: frozenset[Any]) -> list[ast.AST]:
    """Return the parts of a call that it may write through."""
    callee = _resolve(call.func, scope)
    everything: list[ast.AST] = [*call.args, *(keyword.value for keyword in call.keywords)]
    if callee is _UNRESOLVED:
        if not isinstance(call.func, ast.Attribute):  # a function that the kernel is given
            return everything
        return [call.func.value] if _STORES.fullmatch(call.func.attr) else []  # a tensor's or descriptor's
    function = triton_function(callee)
    if function is None or function.__module__.startswith("triton."):
        name = getattr(callee, "__name__", "")
        if _STORES.fullmatch(name):
            return everything[:1] if call.args else everything
        return everything if _OPAQUE.fullmatch(name) else []
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return everything
    written = written_arguments(function, callers)
    names = [*inspect.signature(function).parameters][: len(call.args)]
    names += [keyword.arg or "" for keyword in call.keywords]
    return [node for name, node in zip(names, everything, strict=False) if name in written or not name]
