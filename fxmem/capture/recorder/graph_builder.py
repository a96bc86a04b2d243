"""Note the recorded operations with their arguments, and make a `torch.fx.Graph` of them on demand."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxmem._torch.dispatch import add_call, untraced
from fxmem._torch.fx_names import spell_out_keywords, variable
from fxmem.capture.tensors.op_schema import Invocation
from fxmem.capture.tensors.standin import GPU, Handle
from fxmem.capture.tensors.strides import Layout
from fxmem.graph import META_KEY, LazyGraph, Operation, Phase, Site, Storage

_TENSOR = object()  # in place of an argument


@dataclass(eq=False, slots=True)
class Entry:
    """What becomes one node."""

    operation: Operation
    form: tuple[str, Any, Any]  # its name, and its arguments without their tensors
    sources: tuple[Entry, ...]  # of those tensors
    step: object  # tells the entries of one graph from another's
    storage: Storage | None = None
    result: Any = None  # a tensor's `Layout` (None for a resident's own), a sequence's `range`, or a number


class GraphBuilder:
    """Builds the step graph, starting from the storages that are alive."""

    def __init__(self, alive: Iterable[Storage], handle_of: Callable[[Any], Handle]) -> None:
        self.entries: list[Entry] = []
        self.first: dict[Storage, Entry] = {}  # the first with a tensor of each storage
        self.start = Operation(None, Phase.FORWARD, Site())  # takes the releases before the first call
        self.step = object()
        self._handle_of = handle_of
        self.placeholders: list[Entry] = []
        for storage in alive:
            self.declare(storage)

    def declare(self, storage: Storage) -> None:
        """Add a storage that was alive before the step."""
        self.first[storage] = self.placeholder(storage, None, (storage,))

    def call(self, invocation: Invocation, result: Any) -> Entry:
        """Add one operation, and make it the source of the stand-ins in `result`."""
        sources: list[Entry] = []
        args = tuple(self._blanked(invocation.args, sources))
        kwargs = invocation.kwargs
        kwargs = dict(zip(kwargs, self._blanked(kwargs.values(), sources), strict=True)) if kwargs else {}
        form = invocation.operator.name, args, kwargs
        return self._add(Entry(invocation.operation, form, tuple(sources), self.step), result)

    def known_source(self, handle: Handle) -> Entry | None:
        """Return the entry that stands for a tensor, if there is one yet."""
        if handle.node is None or handle.node.step is not self.step:
            storage = handle.allocation.storage
            is_whole = handle.meta is storage.value or Layout(storage.value).exact == handle.layout.exact
            handle.node = self.first.get(storage) if is_whole else None
        return handle.node

    def take_over(
        self, other: GraphBuilder, operations: dict[Operation, Operation], storages: dict[Any, Storage]
    ) -> None:
        """Begin with the calls of an earlier step, some of whose operations and storages are replaced."""
        declared = {entry.storage: entry for entry in other.placeholders if entry.operation.allocates}
        for index, entry in enumerate(self.placeholders):
            kept = self.placeholders[index] = declared.get(entry.storage, entry)
            kept.operation, kept.form, kept.step = entry.operation, entry.form, other.step
        self.placeholders += [entry for entry in other.placeholders if not entry.operation.allocates]
        self.first |= {storages.get(storage, storage): entry for storage, entry in other.first.items()}
        for entry in other.entries:
            if entry.operation in operations:
                entry.operation = operations[entry.operation]
            if entry.storage in storages:
                entry.storage = storages[entry.storage]
        self.entries, self.step = other.entries, other.step

    def finish(self, alive: Iterable[Storage]) -> fx.Graph:
        """End the graph with what the step made and leaves alive."""
        given = set(self.placeholders)
        if given:
            self.placeholders[-1].operation.releases = self.start.releases
        left = [entry for entry in map(self.first.get, alive) if entry and entry not in given]
        entries = [*self.placeholders, *self.entries]
        end = Operation(None, entries[-1].operation.phase if entries else Phase.FORWARD, Site())
        fill = functools.partial(_fill, entries, len(given), left, end)
        return LazyGraph([*(entry.operation for entry in entries), end], len(given), fill)

    def _blanked(self, items: Iterable[Any], sources: list[Entry]) -> list[Any]:
        blanked = []
        for item in items:
            if type(item) is int:
                pass
            elif isinstance(item, torch.Tensor):
                handle = self._handle_of(item)
                if self.known_source(handle) is None:
                    handle.node = self.placeholder(handle.allocation.storage, handle.layout, ())
                sources.append(handle.node)
                item = _TENSOR
            elif isinstance(item, (list, tuple)):
                inner = self._blanked(item, sources)
                item = inner if isinstance(item, list) else tuple(inner)
            blanked.append(item)
        return blanked

    def _add(self, entry: Entry, result: Any) -> Entry:
        self.entries.append(entry)
        if isinstance(result, torch.Tensor):
            handle = self._handle_of(result)
            handle.node, entry.storage, entry.result = entry, handle.allocation.storage, handle.layout
            self.first.setdefault(entry.storage, entry)
        elif isinstance(result, (list, tuple)):
            entry.result, of = range(len(result)), entry.operation
            for index, part in enumerate(result):
                if part is not None:
                    picking = Operation(None, of.phase, of.site, recomputed=of.recomputed)
                    self._add(Entry(picking, ("getitem", (_TENSOR, index), {}), (entry,), self.step), part)
        else:
            entry.result = result
        return entry

    def placeholder(self, storage: Storage, layout: Layout | None, allocates: tuple[Storage, ...]) -> Entry:
        operation = Operation(None, Phase.FORWARD, storage.site, allocates=allocates)
        entry = Entry(operation, (storage.name, (), {}), (), self.step, storage, layout)
        self.placeholders.append(entry)
        return entry


def entries_of(graph: fx.Graph) -> list[Entry] | None:
    """Return the entries of a builder's graph, unless they have become its nodes."""
    *_, fill = vars(graph).get("unmade", [None])
    return fill.args[0] if isinstance(fill, functools.partial) and fill.func is _fill else None


def value_of(entry: Entry) -> Any:
    """Return an entry's number, or a meta tensor like its tensor, which must not be changed."""
    if entry.storage is None:
        return entry.result
    return entry.storage.value if entry.result is None else entry.result.meta


def call_at(entries: list[Entry], position: int) -> tuple[Any, Any, Any]:
    """Return the arguments, the keywords and the result of an operation, with meta tensors."""
    entry = entries[position]
    values, sources = {source: value_of(source) for source in entry.sources}, iter(entry.sources)
    args, result = _filled(entry.form[1], sources, values), value_of(entry)
    if type(result) is range:
        following = entries[position + 1 : position + 1 + len(result)]
        parts = {e.form[1][1]: value_of(e) for e in following if e.sources == (entry,)}
        result = tuple(map(parts.get, result))
    return args, {key: _filled(item, sources, values) for key, item in entry.form[2].items()}, result


def _fill(entries: list[Entry], given: int, left: list[Entry], end: Operation, graph: fx.Graph) -> None:
    graph.on_generate_code(lambda _: spell_out_keywords)
    nodes: dict[Entry, fx.Node] = {}
    wholes: dict[Storage, tuple[str, torch.Tensor]] = {}
    parts: dict[Entry, list[fx.Node | None]] = {}

    def meta(storage: Storage, layout: Layout) -> torch.Tensor:
        """Return a meta tensor for a node. Two share a storage exactly if their stand-ins do."""
        if storage not in wholes:
            storage.value = layout.fresh()
            wholes[storage] = layout.exact, storage.value
        exact, whole = wholes[storage]
        return whole if exact == layout.exact else layout.view_of(whole)

    with untraced(), torch.inference_mode(False):
        for index, entry in enumerate(entries):
            node = nodes[entry] = _placeholder(graph, entry) if index < given else _call(graph, entry, nodes)
            node.meta[META_KEY] = entry.operation
            if node.target is operator.getitem:
                parts[entry.sources[0]][entry.form[1][1]] = node
            if entry.storage is not None:
                node.meta["val"] = meta(entry.storage, entry.result or Layout(entry.storage.value))
            elif type(entry.result) is range:
                parts[entry] = [None] * len(entry.result)
            else:
                node.meta["val"] = entry.result
    for entry, picked in reversed(parts.items()):
        nodes[entry].meta["val"] = tuple(node and node.meta["val"] for node in picked)
    graph.output(tuple(nodes[entry] for entry in left)).meta[META_KEY] = end


def _placeholder(graph: fx.Graph, entry: Entry) -> fx.Node:
    name = variable(re.sub(r"\W+", "_", entry.form[0], flags=re.ASCII).strip("_") or "tensor")
    node = graph.create_node("placeholder", name, name=name)
    node.target = node.name
    return node


def _call(graph: fx.Graph, entry: Entry, nodes: dict[Entry, fx.Node]) -> fx.Node:
    name, args, kwargs = entry.form
    sources = iter(entry.sources)
    args = _filled(args, sources, nodes)
    kwargs = {key: _filled(item, sources, nodes) for key, item in kwargs.items()}
    if kwargs and kwargs.get("device") == GPU:
        kwargs["device"] = torch.device("cuda", 0)
    return add_call(graph, entry.operation.target or operator.getitem, name, args, kwargs)


def _filled(item: Any, sources: Any, nodes: dict[Entry, Any]) -> Any:
    if type(item) in (list, tuple):
        return type(item)([part if type(part) is int else _filled(part, sources, nodes) for part in item])
    return nodes[next(sources)] if item is _TENSOR else item
