"""Users' names in fx's generated code. fx writes a name as it is, so `class` or a quote breaks the code."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable
from typing import Any

from torch import fx

KEYWORD = "fxmem_keyword"  # key of a placeholder's `meta`: the name by which a call passes it


def is_plain(name: str) -> bool:
    """Python normalises other letters in an identifier, which then names something else."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


class _Atom(str):
    """One name of a path. fx writes it as `getattr(owner, "{name}")` if it is no identifier."""

    def isidentifier(self) -> bool:
        return is_plain(str(self))

    def __format__(self, _: str) -> str:
        return re.sub(r'["\\#]|[^ -~]', lambda match: f"\\U{ord(match[0]):08x}", self)


class _Path(str):
    """A target that stays printable in every graph that a pass copies it to."""

    def split(self, *args: Any, **kwargs: Any) -> list[str]:
        return [_Atom(name) for name in super().split(*args, **kwargs)]


def path(target: str) -> str:
    return target if all(is_plain(name) or name.isdecimal() for name in target.split(".")) else _Path(target)


def placeholder(graph: fx.Graph, name: str, default: Any = inspect.Parameter.empty) -> fx.Node:
    """Add an argument of any name. It keeps that name, unless the code could not use it."""
    node = graph.placeholder(variable(name), default_value=default)
    if name != "input":  # hides a built-in function that no graph calls
        node.target = node.name
    node.meta[KEYWORD] = name
    return node


def copy_node(graph: fx.Graph, node: fx.Node, transform: Callable[[fx.Node], Any] = lambda n: n) -> fx.Node:
    """Like `Graph.node_copy`, for targets and keywords of any name."""
    op, target = node.op, path(node.target) if isinstance(node.target, str) else node.target
    args: Any = fx.map_arg(node.args, transform)
    kwargs: Any = fx.map_arg(node.kwargs, transform)
    if not all(map(is_plain, kwargs)):
        if op == "call_module":
            args, target = (graph.create_node("get_attr", target, name="module"), *args), "__call__"
        op, target, args, kwargs = "call_function", with_keywords(target), (args, kwargs), {}
    twin = graph.create_node(op, target, args, kwargs, variable(node.name), node.type)
    twin.meta = dict(node.meta)
    return twin


def codegen_of(graph: fx.Graph) -> fx.CodeGen:
    """It holds what `on_generate_code` has set."""
    return graph._codegen


def variable(name: str) -> str:
    """Return a name for a node. fx itself avoids the other keywords, and the built-in names."""
    return re.sub(r"^(?=\d|$|(self|None|True|False|__debug__)$)|\W", "_", name, flags=re.ASCII)


def spell_out_keywords(lines: list[str]) -> list[str]:
    """For `Graph.on_generate_code`: ATen has overloads such as `random_.from`."""
    return [re.sub(r"(torch\.ops\.\w+\.\w+)\.from\(", r'getattr(\1, "from")(', line) for line in lines]


def with_keywords(target: Any) -> Callable[..., Any]:
    def call_with_keywords(args: Any, kwargs: Any) -> Any:
        if isinstance(target, str):
            return getattr(args[0], target)(*args[1:], **kwargs)
        return target(*args, **kwargs)

    call_with_keywords.__module__, vars(call_with_keywords)["target"] = "fxmem", target
    return call_with_keywords
