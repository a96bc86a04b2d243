"""A batch of PyTorch Geometric's, whose samples are graphs that lie end to end in each of its tensors."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from fxmem._utils.pytree import is_graph, map_leaves, named_leaves, named_tensors
from fxmem.errors import InputError


class Graphs:
    """An input and a target with batches of graphs, and tensors with a row for each graph, node or edge."""

    def __init__(self, inputs: Any, target: Any, batches: list[Any]) -> None:
        self._inputs, self._target, self._batches = inputs, target, batches
        self.count: int = batches[0].num_graphs
        if any(batch.num_graphs != self.count for batch in batches):
            raise InputError("The batches of graphs differ in their number of graphs.")

    @classmethod
    def among(cls, inputs: Any, target: Any) -> Graphs | None:
        found = graphs_in((inputs, target))
        if not all(isinstance(each, sys.modules["torch_geometric.data"].Batch) for each in found):
            raise InputError("The input is one graph, which fxmem cannot cut into samples as it can a Batch.")
        return cls(inputs, target, found) if found else None

    @property
    def mean_size(self) -> str:
        batch = self._batches[0]
        return f"{batch.num_nodes / self.count:.0f} nodes and {batch.num_edges / self.count:.0f} edges"

    @property
    def unchanged(self) -> list[str]:
        """The names of the tensors that all graphs share."""
        whole, twice = _named(self._inputs, self._target), _named(*self.picked([*range(self.count)] * 2))
        return [name for name, tensor in whole.items() if tensor.dim() and twice.get(name) is tensor]

    def owners(self) -> dict[str, tuple[int, int]]:
        """For graphs of one size: each tensor's dimension that runs over them, and a graph's run in it."""
        whole, one = _named(self._inputs, self._target), _named(*self.picked([0]))
        return {
            name: (dim, run)
            for name, tensor in one.items()
            for dim, run in enumerate(tensor.shape)
            if whole[name].shape[dim] == run * self.count > 0 and whole[name] is not tensor
            if "_inc_dict" not in name
        }

    def picked(self, indices: Sequence[int]) -> tuple[Any, Any]:
        """Return the input and the target of these graphs."""
        made: dict[int, Any] = {}
        for batch, graphs in zip(self._batches, self._graphs, strict=True):
            followed = [key.removesuffix("_batch") for key in batch.keys() if key.endswith("_batch")]  # noqa: SIM118
            made[id(batch)] = part = type(batch).from_data_list([graphs[i] for i in indices], followed)
            for old, new in zip(batch.stores, part.stores, strict=True):
                for key, item in old.items():
                    if key not in new:  # set on the batch, after it was collated
                        new[key] = self._rows(item, key, indices)
                    if isinstance(item, torch.Tensor):
                        made[id(item)] = new[key]

        def pick(item: Any, name: str) -> Any:
            return made[id(item)] if id(item) in made else self._rows(item, name, indices)

        def is_leaf(item: Any) -> bool:
            return is_graph(item) or self._is_listed(item)

        inputs = map_leaves(pick, self._inputs, "inputs", is_leaf)
        return inputs, map_leaves(pick, self._target, "target", is_leaf)

    def alike(self, size: int) -> tuple[Any, Any]:
        """Return `size` copies of the graph with the fewest edges, of those that have more than a few."""
        edges = [graph.num_edges for graph in self._graphs[0]]
        index = min(range(self.count), key=lambda index: (edges[index] < 4, edges[index]))
        with torch.no_grad():
            return self.picked([index] * size)

    def repeated(self, size: int, largest_real: int) -> tuple[Any, Any]:
        """Return `size` graphs that repeat the example's. Features over `largest_real` bytes have no data.

        Collating takes long for many graphs, so what a second round of them adds is continued.
        """
        rounds, rest = divmod(size, self.count)
        every = [*range(self.count)]
        with torch.no_grad():
            if rounds < 2:
                return self.picked((every * 2)[:size])
            once, twice = (dict(named_leaves(self.picked(every * n), "", _is_list)) for n in (1, 2))

            def continued(last: Any, name: str) -> Any:
                return _continued(once[name], twice[name], last, rounds - 1, largest_real)

            return map_leaves(continued, self.picked(every + every[:rest]), "", _is_list)

    @functools.cached_property
    def _graphs(self) -> list[list[Any]]:
        try:
            return [batch.to_data_list() for batch in self._batches]
        except (RuntimeError, KeyError) as error:
            raise InputError(f"The batch cannot be cut into its graphs: {error!r}") from None

    @functools.cached_property
    def _runs(self) -> set[tuple[int, ...]]:
        """The ways in which rows may belong to graphs: how many each graph has."""
        runs = {(1,) * self.count}
        for graphs in self._graphs:
            for stores, count in (("node_stores", "num_nodes"), ("edge_stores", "num_edges")):
                kinds = zip(*(getattr(graph, stores) for graph in graphs), strict=True)
                runs.update(tuple(getattr(store, count) or 0 for store in kind) for kind in kinds)
        return runs

    def _is_listed(self, item: Any) -> bool:
        is_listed = _is_list(item) and len(item) == self.count
        return is_listed and not any(isinstance(entry, torch.Tensor) or is_graph(entry) for entry in item)

    def _rows(self, item: Any, name: str, indices: Sequence[int]) -> Any:
        if self._is_listed(item):
            return [item[index] for index in indices]
        if not isinstance(item, torch.Tensor) or not item.dim():
            return item
        runs = [run for run in self._runs if sum(run) == len(item)]
        if len(runs) > 1:
            raise InputError(f"{name} may have a row for each node or each edge. Make it part of the graphs.")
        if not runs:
            return item
        starts = [0, *itertools.accumulate(runs[0])]
        return torch.cat([item[starts[index] : starts[index + 1]] for index in indices])


def graphs_in(value: Any) -> list[Any]:
    if "torch_geometric" not in sys.modules:
        return []
    return [leaf for _, leaf in named_leaves(value, "", is_graph) if is_graph(leaf)]


def _is_list(item: Any) -> bool:
    return type(item) is list and not any(
        is_graph(entry) or isinstance(entry, torch.Tensor) for entry in item
    )


def _named(inputs: Any, target: Any) -> dict[str, torch.Tensor]:
    return named_tensors(inputs, "inputs") | named_tensors(target, "target")


def _continued(once: Any, twice: Any, last: Any, more: int, largest_real: int) -> Any:
    """Return `last`, which is one round and a rest, with `more` rounds in it. Indices go on counting."""
    if type(once) is int:
        return last + more * (twice - once)
    if type(once) is list:
        return twice[len(once) :] * more + last
    if not isinstance(once, torch.Tensor) or once.shape == twice.shape:
        return last
    dim = next(dim for dim in range(once.dim()) if once.shape[dim] != twice.shape[dim])
    each = twice.shape[dim] - once.shape[dim]
    shape = [*last.shape[:dim], last.shape[dim] + more * each, *last.shape[dim + 1 :]]
    if once.is_meta or (once.is_floating_point() and math.prod(shape) * once.element_size() > largest_real):
        return torch.empty(shape, dtype=once.dtype, device="meta")
    first, second = once.movedim(dim, 0), twice.movedim(dim, 0)[-each:]
    rounds = second.expand(more + 1, *second.shape)
    if once.dtype in (torch.int32, torch.int64):
        turns = torch.arange(more + 1, dtype=once.dtype, device=once.device).view(-1, *[1] * once.dim())
        rounds = rounds + turns * (second - first[-each:])
    rows = rounds.flatten(0, 1)[: shape[dim] - len(first)]
    return torch.cat([once, rows.movedim(0, dim)], dim)
