"""Turn a traced graph and its checkpoint regions into Python."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import linecache
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from torch import fx, nn

from fxmem._torch import rewrite as private
from fxmem._torch.fx_names import codegen_of, copy_node
from fxmem.capture.stack_trace import ORIGINS, origins_by_line
from fxmem.rewrite.checkpoint.regions import Site, checkpoint
from fxmem.rewrite.state.bytecode_refs import is_library
from fxmem.rewrite.tracer.graph_builder import PROLOGUE, STEP
from fxmem.rewrite.tracer.runtime_asserts import expect, sizes
from fxmem.rewrite.tracer.trace import Traced

Span = tuple[int, int]
# fx clears each variable after its last use as an argument, but attributes of `self` are read to the end.
_DROPS_SELF = re.compile(r";  self = None$|(?<= )self = (?=(\w+ = )*None$)", re.MULTILINE)
_NO_STACK = re.compile(r" *# No stacktrace found for following nodes\n")


@dataclass(eq=False, slots=True)
class Generated:
    """The functions that all modules with one graph and the same regions share."""

    traced: Traced
    graph: fx.Graph
    run: Callable[..., Any]  # of the module, its marker if it has one, and its tensor arguments
    admit: Callable[..., Any] | None  # the checks that need only the arguments; raises `Unexpected`
    listing: str
    is_optional: bool  # it has neither regions nor marks, so the module's own forward does as well
    sites: tuple[Site, ...]  # of its regions
    is_edited: bool = False  # by the user, so the module's own forward does something else

    def edited(self, graph: fx.Graph) -> Generated:
        frozen = fx.Graph()
        copy_graph(graph, frozen)
        run = compile_graph(frozen, "forward")
        return replace(
            self, graph=frozen, run=run, listing=listing(frozen), sites=_sites(frozen), is_edited=True
        )


def generate(traced: Traced, spans: Sequence[Span], where: str, marked: bool = False) -> Generated:
    """Return the graph with each span as a region; spans are in order and outermost first."""
    writer = _Writer(traced, where, marked)
    graph = writer.function((PROLOGUE, len(traced.texts) + 1), list(spans), writer.placeholders, None)
    run = compile_graph(graph, "forward")
    return Generated(
        traced, graph, run, writer.admission(), listing(graph), not (spans or marked), _sites(graph)
    )


def mark(marker: Callable[..., None], index: int, values: tuple[Any, ...]) -> None:
    marker(index, values)


class _Writer:
    def __init__(self, traced: Traced, where: str, marked: bool) -> None:
        self._traced, self._where, self._marked = traced, where, marked
        self.placeholders = list(traced.graph.find_nodes(op="placeholder"))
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
        return compile_graph(graph, "admit")

    def _nodes(self, span: Span) -> list[fx.Node]:
        return list(itertools.chain.from_iterable(self._steps[step] for step in range(*span)))

    def _boundary(self, span: Span) -> tuple[list[fx.Node], list[fx.Node]]:
        nodes = self._nodes(span)
        inside = set(nodes)
        read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        taken = [node for node in read if node not in inside and node.op != "get_attr"]
        return taken, [node for node in nodes if not inside.issuperset(node.users)]

    def _region(self, span: Span, graph: fx.Graph) -> Callable[..., Any]:
        texts = self._traced.texts
        site = Site(
            f"from `{texts[span[0]]}` to `{texts[span[1] - 1]}` in {self._where}",
            proven=self._traced.assumptions.shapes is not None,
        )
        return region_of(f"checkpoint_{span[0]}_{span[1]}", graph, site)


def region_of(name: str, graph: fx.Graph, site: Site) -> Callable[..., Any]:
    """Return the target of a region's node. It runs the graph as it is now."""
    body, nodes = compile_graph(graph, name), list(nodes_in(graph))
    called = [str(node.target).split(".") for node in nodes if node.op == "call_module"]
    read = [target.split(".") for target in sorted({str(n.target) for n in nodes if n.op == "get_attr"})]
    added = [n.target for n in nodes if inspect.isfunction(n.target) and not is_library(n.target.__module__)]

    def region(module: nn.Module, *inputs: Any) -> Any:
        owners = [_child(module, path[:-1]) for path in read]
        parts = [_child(module, path) for path in called]
        for owner, path in zip(owners, read, strict=False):
            if path[-1] in private.children(owner):
                parts.append(_child(owner, path[-1:]))
        return checkpoint(site, (parts + added, owners), functools.partial(body, module), *inputs)

    region.__name__ = region.__qualname__ = name
    region.__module__ = "fxmem"
    vars(region).update(graph=graph, place=site.name, site=site)
    return region


def is_region(target: object) -> TypeGuard[Any]:
    return inspect.isfunction(target) and target.__module__ == "fxmem" and hasattr(target, "graph")


def nodes_in(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yield the nodes of a graph and of the regions in it, however deep."""
    for node in graph.nodes:
        yield node
        if is_region(node.target):
            yield from nodes_in(node.target.graph)


def _sites(graph: fx.Graph) -> tuple[Site, ...]:
    return tuple(node.target.site for node in nodes_in(graph) if is_region(node.target))


def graphs_in(graph: fx.Graph) -> list[fx.Graph]:
    return [graph, *(node.target.graph for node in nodes_in(graph) if is_region(node.target))]


def copy_graph(graph: fx.Graph, into: fx.Graph, known: Mapping[fx.Node, fx.Node] | None = None) -> Any:
    """Copy a graph with its regions. Given values for its placeholders, inline it and return its result."""
    values = dict(known or {})
    for node in graph.nodes:
        if node.op == "output" and known is not None:
            return fx.map_arg(node.args[0], values.__getitem__)
        if node.op == "placeholder":
            values[node] = values.get(node) or into.node_copy(node)
            continue
        values[node] = copy_node(into, node, values.__getitem__)
        if is_region(node.target):
            body = type(into)()
            copy_graph(node.target.graph, body)
            values[node].target = region_of(node.target.__name__, body, Site(node.target.place))
    into.set_codegen(copy.copy(codegen_of(graph)))
    return None


def recompile_regions(graph: fx.Graph) -> None:
    """Make each region's target run its graph as it is now, for those who interpret the graph."""
    for node in graph.nodes:
        if is_region(node.target):
            recompile_regions(node.target.graph)
            node.target = region_of(node.target.__name__, node.target.graph, Site(node.target.place))


def compile_graph(graph: fx.Graph, name: str) -> Callable[..., Any]:
    code = graph.python_code("self")
    source = _source(code.src, name)
    filename = f"<fxmem {name} {hash(source):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {**code.globals, ORIGINS: origins_by_line(graph, source)}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def listing(graph: fx.Graph, **options: Any) -> str:
    """Return the code of a forward, and then that of each region in it."""
    names = ["forward", *(node.target.__name__ for node in nodes_in(graph) if is_region(node.target))]
    sources = (part.python_code("self", **options).src for part in graphs_in(graph))
    return "\n\n".join(_NO_STACK.sub("", _source(*pair)) for pair in zip(sources, names, strict=True))


def _source(code: str, name: str) -> str:
    return _DROPS_SELF.sub("", f"def {name}({code.partition('def forward(')[2]}".strip())


def _copy(node: fx.Node, graph: fx.Graph, values: dict[fx.Node, fx.Node]) -> None:
    """Parameters and buffers are read where they are used, so that a repeated region reads its copies."""
    values[node] = copy_node(graph, node, lambda n: copy_node(graph, n) if n.op == "get_attr" else values[n])


def _child(module: nn.Module, path: list[str]) -> nn.Module:
    for name in path:
        module = private.children(module)[name]
    return module
