"""Write recorded operations into a `torch.fx.Graph`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from fxmem._torch.dispatch import add_call
from fxmem._torch.fx_names import spell_out_keywords, variable
from fxmem.capture.tensors.op_schema import Invocation, map_tensors
from fxmem.capture.tensors.standin import GPU, Handle
from fxmem.capture.tensors.strides import Layout
from fxmem.graph import META_KEY, Operation, Phase, Site, Storage


class GraphBuilder:
    """Builds the step graph, starting from the storages that are alive."""

    def __init__(self, alive: Iterable[Storage], handle_of: Callable[[Any], Handle]) -> None:
        self.graph = fx.Graph()
        self.graph.on_generate_code(lambda _: spell_out_keywords)
        self._handle_of = handle_of
        self._nodes: dict[Storage, fx.Node] = {}
        self._whole: dict[Storage, str] = {}  # the exact layout of each storage's own meta tensor
        self._last_placeholder: fx.Node | None = None
        self.start = Operation(None, Phase.FORWARD, Site())  # takes the releases before the first call
        for storage in alive:
            self.declare(storage)

    def declare(self, storage: Storage) -> None:
        """Add a storage that was alive before the step."""
        self._nodes[storage] = self._placeholder(
            storage, self._meta(storage, Layout(storage.value)), (storage,)
        )

    def call(self, invocation: Invocation, result: Any) -> fx.Node:
        """Add one operation, and make it the source of the stand-ins in `result`."""
        operation = invocation.operation
        args = map_tensors(invocation.args, self._node_of)
        kwargs = {name: map_tensors(item, self._node_of) for name, item in invocation.kwargs.items()}
        if kwargs and kwargs.get("device") == GPU:
            kwargs["device"] = torch.device("cuda", 0)
        node = add_call(self.graph, operation.target, invocation.operator.name, args, kwargs)
        node.meta[META_KEY] = operation
        self._bind(node, result, operation)
        return node

    def finish(self, alive: Iterable[Storage]) -> fx.Graph:
        """End the graph with what the step made and leaves alive."""
        last = self._last_placeholder
        if last is not None:
            last.meta[META_KEY].releases = self.start.releases
        nodes = (self._nodes.get(storage) for storage in alive)
        output = self.graph.output(tuple(node for node in nodes if node and node.op != "placeholder"))
        before = output.prev.meta.get(META_KEY, self.start)
        output.meta[META_KEY] = Operation(None, before.phase, Site())
        return self.graph

    def _meta(self, storage: Storage, layout: Layout) -> torch.Tensor:
        """Return a meta tensor for a node. Two share a storage exactly if their stand-ins do."""
        whole = self._whole.get(storage)
        if whole is None:
            storage.value, self._whole[storage] = layout.fresh(), layout.exact
        elif whole != layout.exact:
            return layout.view_of(storage.value)
        return storage.value

    def _bind(self, node: fx.Node, result: Any, operation: Operation) -> Any:
        if isinstance(result, torch.Tensor):
            handle = self._handle_of(result)
            handle.node = node
            self._nodes.setdefault(handle.allocation.storage, node)
            value: Any = self._meta(handle.allocation.storage, handle.layout)
        elif isinstance(result, (list, tuple)):
            value = tuple(
                None if entry is None else self._bind(self._pick(node, index, operation), entry, operation)
                for index, entry in enumerate(result)
            )
        else:
            value = result
        node.meta["val"] = value
        return value

    def _pick(self, node: fx.Node, index: int, operation: Operation) -> fx.Node:
        picked = add_call(self.graph, operator.getitem, "getitem", (node, index), {})
        picked.meta[META_KEY] = Operation(
            None, operation.phase, operation.site, recomputed=operation.recomputed
        )
        return picked

    def _node_of(self, tensor: torch.Tensor) -> fx.Node:
        handle = self._handle_of(tensor)
        if handle.node is None or handle.node.graph is not self.graph:
            storage = handle.allocation.storage
            meta = self._meta(storage, handle.layout)
            whole = meta is storage.value and storage in self._nodes
            handle.node = self._nodes[storage] if whole else self._placeholder(storage, meta, ())
        return handle.node

    def _placeholder(self, storage: Storage, meta: torch.Tensor, allocates: tuple[Storage, ...]) -> fx.Node:
        name = variable(re.sub(r"\W+", "_", storage.name, flags=re.ASCII).strip("_") or "tensor")
        last = self._last_placeholder
        with self.graph.inserting_after(last) if last is not None else self.graph.inserting_before(None):
            node = self.graph.create_node("placeholder", name, name=name)
        if node.name != name:
            node.target = node.name
        node.meta[META_KEY] = Operation(None, Phase.FORWARD, storage.site, allocates=allocates)
        node.meta["val"] = meta
        self._last_placeholder = node
        return node
