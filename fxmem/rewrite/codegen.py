"""Turn a program graph and its regions into Python."""

from __future__ import annotations

import functools
import itertools
import linecache
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from fxmem._torch import rewrite as private
from fxmem._torch.fx_names import copy_node
from fxmem.capture.stack_trace import ORIGINS, origins_by_line
from fxmem.rewrite.checkpoint.regions import Site, checkpoint
from fxmem.rewrite.tracer.graph_builder import PROLOGUE, STEP
from fxmem.rewrite.tracer.runtime_asserts import expect, sizes
from fxmem.rewrite.tracer.trace import Traced

Span = tuple[int, int]
# fx clears each variable after its last use as an argument, but attributes of `self` are read to the end.
_DROPS_SELF = re.compile(r";  self = None$|(?<= )self = (?=(\w+ = )*None$)", re.MULTILINE)


@dataclass(eq=False, slots=True)
class Generated:
    """The functions that all modules with one program and the same regions share."""

    traced: Traced
    graph: fx.Graph
    run: Callable[..., Any]  # of the module, its marker if it has one, and its tensor arguments
    admit: Callable[..., Any] | None  # the checks that need only the arguments; raises `Unexpected`
    listing: str
    is_optional: bool  # it has neither regions nor marks, so the module's own forward does as well


def generate(traced: Traced, spans: Sequence[Span], where: str, marked: bool = False) -> Generated:
    """Return the program with each span as a region; spans are in order and outermost first."""
    writer = _Writer(traced, where, marked)
    graph = writer.function((PROLOGUE, len(traced.texts) + 1), list(spans), writer.placeholders, None)
    run = writer.compile(graph, "forward")
    admit = writer.admission()
    return Generated(traced, graph, run, admit, "\n\n".join(reversed(writer.sources)), not (spans or marked))


def mark(marker: Callable[..., None], index: int, values: tuple[Any, ...]) -> None:
    marker(index, values)


class _Writer:
    def __init__(self, traced: Traced, where: str, marked: bool) -> None:
        self._traced, self._where, self._marked = traced, where, marked
        self.placeholders = list(traced.graph.find_nodes(op="placeholder"))
        self.sources: list[str] = []
        self._steps: dict[int, list[fx.Node]] = {step: [] for step in range(PROLOGUE, len(traced.texts) + 1)}
        for node in traced.graph.nodes:
            if node.op not in ("placeholder", "get_attr"):
                self._steps[node.meta[STEP]].append(node)

    def function(
        self, span: Span, spans: list[Span], inputs: list[fx.Node], outputs: list[fx.Node] | None
    ) -> fx.Graph:
        """Return the graph of some steps; it takes the regions inside them off the front of `spans`."""
        graph = fx.Graph()
        module = graph.placeholder("self")
        marker = graph.placeholder("marker") if self._marked else None
        values = {node: graph.placeholder(node.name) for node in inputs}
        step = span[0]
        while step < span[1]:
            if spans and spans[0][0] == step:
                inner = spans.pop(0)
                taken, given = self._boundary(inner)
                region = self._region(inner, self.function(inner, spans, taken, given))
                results = graph.call_function(region, (module, *(values[node] for node in taken)))
                for index, node in enumerate(given):
                    values[node] = graph.create_node(
                        "call_function", operator.getitem, (results, index), name=node.name
                    )
                step = inner[1]
                continue
            if marker is not None and step != PROLOGUE:
                first = self._steps[step][0]
                read = [] if first.op == "output" else [n for n in first.all_input_nodes if n in values]
                tensors = tuple(values[node] for node in read if node.meta.get("tensor"))
                graph.call_function(mark, (marker, step, tensors))
            for node in self._steps[step]:
                if step != PROLOGUE or (node.target is not expect and node.users):
                    _copy(node, graph, values)
            step += 1
        if outputs is not None:
            graph.output(tuple(values[node] for node in outputs))
        return graph

    def admission(self) -> Callable[..., Any] | None:
        if not any(node.target in (expect, sizes) for node in self._steps[PROLOGUE]):
            return None
        graph = fx.Graph()
        graph.placeholder("self")
        values = {node: graph.placeholder(node.name) for node in self.placeholders}
        for node in self._steps[PROLOGUE]:
            _copy(node, graph, values)
        graph.output(None)
        return self.compile(graph, "admit")

    def compile(self, graph: fx.Graph, name: str) -> Callable[..., Any]:
        code = graph.python_code("self")
        source = code.src[code.src.index("def forward(") :].replace("def forward(", f"def {name}(", 1).strip()
        source = _DROPS_SELF.sub("", source)
        self.sources.append(source)
        filename = f"<fxmem {name} {hash(source):x}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        namespace = {**code.globals, ORIGINS: origins_by_line(graph, source)}
        exec(compile(source, filename, "exec"), namespace)
        return namespace[name]

    def _nodes(self, span: Span) -> list[fx.Node]:
        return list(itertools.chain.from_iterable(self._steps[step] for step in range(*span)))

    def _boundary(self, span: Span) -> tuple[list[fx.Node], list[fx.Node]]:
        nodes = self._nodes(span)
        inside = set(nodes)
        read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        taken = [node for node in read if node not in inside and node.op != "get_attr"]
        return taken, [node for node in nodes if not inside.issuperset(node.users)]

    def _region(self, span: Span, graph: fx.Graph) -> Callable[..., Any]:
        name = f"checkpoint_{span[0]}_{span[1]}"
        body = self.compile(graph, name)
        nodes, texts = self._nodes(span), self._traced.texts
        called = [str(node.target).split(".") for node in nodes if node.op == "call_module"]
        read = {str(n.target) for node in nodes for n in node.all_input_nodes if n.op == "get_attr"}
        owners = [target.split(".")[:-1] for target in sorted(read)]
        site = Site(
            f"from `{texts[span[0]]}` to `{texts[span[1] - 1]}` in {self._where}",
            proven=self._traced.assumptions.shapes is not None,
        )

        def region(module: nn.Module, *inputs: Any) -> Any:
            state = [_child(module, path) for path in called], [_child(module, path) for path in owners]
            return checkpoint(site, state, functools.partial(body, module), *inputs)

        region.__name__ = region.__qualname__ = name
        region.__module__ = "fxmem"
        return region


def _copy(node: fx.Node, graph: fx.Graph, values: dict[fx.Node, fx.Node]) -> None:
    """Parameters and buffers are read where they are used, so that a repeated region reads its copies."""
    values[node] = copy_node(graph, node, lambda n: copy_node(graph, n) if n.op == "get_attr" else values[n])


def _child(module: nn.Module, path: list[str]) -> nn.Module:
    for name in path:
        module = private.children(module)[name]
    return module
