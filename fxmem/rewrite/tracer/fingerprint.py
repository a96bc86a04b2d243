"""A digest of what a traced graph does, which plans store."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from typing import Any

from torch import fx

from fxmem.rewrite.tracer.graph_builder import STEP


def fingerprint(graph: fx.Graph, as_none: Collection[fx.Node] = ()) -> str:
    """Digest a graph with none of the names that fx gives its nodes, and None for the values of `as_none`."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def text(item: Any) -> str:
        if isinstance(item, fx.Node):
            return "None" if item in as_none else f"%{numbers[item]}"
        if isinstance(item, slice):
            return f"slice{text((item.start, item.stop, item.step))}"
        if isinstance(item, dict):
            return f"{{{','.join(f'{key}={text(entry)}' for key, entry in sorted(item.items()))}}}"
        if isinstance(item, (tuple, list)):
            return f"({','.join(map(text, item))})"
        return repr(item)

    def line(node: fx.Node) -> str:
        if node.op == "call_function":  # torch's Python functions pass on defaults, which releases add to
            given = {key: value for key, value in node.kwargs.items() if text(value) != "None"}
            return f"{node.meta[STEP]} {node.target.__name__} {text(node.args)} {text(given)}"  # type: ignore[union-attr]
        return f"{node.meta[STEP]} {node.op} {node.target} {text(node.args)} {text(node.kwargs)}"

    return hashlib.sha256("\n".join(map(line, graph.nodes)).encode()).hexdigest()[:16]
