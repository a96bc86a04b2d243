"""Move a step to just before its first use, where a region then has fewer matmuls to repeat.

`down(act(gate(x)) * up(x))` runs `up` between the activation and the product that uses it, so a region that
drops the activation's result would have to repeat `up`. `base(x) + b(a(x))` runs `base` before `a` saves `x`,
so a region that drops `x` would have to repeat `base`. No step reads what another that it passes writes, and
no sum of three gradients changes its order, so no bit changes.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import fx, nn

from fxmem._torch import rewrite as private
from fxmem.rewrite.tracer.graph_builder import STEP

Move = tuple[int, int]  # the first of these steps now runs last; the range is half open

_FUNCTIONS = (F.silu, F.gelu, F.relu, F.mish, torch.relu, torch.sigmoid, torch.tanh)
_MODULES = (nn.SiLU, nn.GELU, nn.ReLU, nn.Mish, nn.Sigmoid, nn.Tanh)
_IN_ADAPTERS = (nn.Linear, nn.Dropout, nn.Identity, operator.add, operator.mul, "to")


def are_plain(module: nn.Module, layers: Iterable[tuple[str, type]]) -> bool:
    """Does each layer have this class, and do nothing but return its result?"""
    found = ((module.get_submodule(path), cls) for path, cls in layers)
    return not any(
        type(layer) is not cls or private.has_hooks(layer) or vars(layer).get("inplace")
        for layer, cls in found
    )


class Reordering:
    """Renumbers the steps of a graph in place."""

    def __init__(self, module: nn.Module, graph: fx.Graph, texts: list[str]) -> None:
        self.moves: list[Move] = []
        self.layers: dict[str, type] = {}  # those that the moves around adapters take to be plain
        self._module, self._texts = module, texts
        self._steps: list[list[fx.Node]] = [[] for _ in texts]
        for node in graph.nodes:
            if 0 <= node.meta[STEP] < len(texts):
                self._steps[node.meta[STEP]].append(node)

    def delay_activations(self) -> None:
        """Put a gated layer's two projections before its activation."""
        for index in range(1, len(self._steps) - 1):
            steps = self._steps[index - 1 : index + 2]
            if any(len(step) != 1 for step in steps) or (index - 2, index) in self.moves:
                continue
            (gate,), (activation,), (up,) = steps
            are_projections = self._kind(gate) is self._kind(up) is nn.Linear
            in_parallel = activation.all_input_nodes == [gate] and up.all_input_nodes == gate.all_input_nodes
            if self._kind(activation) in (*_FUNCTIONS, *_MODULES) and are_projections and in_parallel:
                self._move(index, index + 2)

    def delay_past_adapters(self) -> None:
        """Put an adapter before the layer that it adapts, and before an activation that waits for it."""
        for index in reversed(range(len(self._steps))):
            moved, kind = self._steps[index][0], self._kind(self._steps[index][0])
            if kind not in (nn.Linear, *_FUNCTIONS, *_MODULES) or len(moved.all_input_nodes) != 1:
                continue
            uses = {user.meta[STEP] for node in self._steps[index] for user in node.users} - {index}
            stop = min(uses, default=index)
            passed = [step[0] for step in self._steps[index + 1 : stop]]
            kinds = list(map(self._kind, passed))
            if kinds.count(nn.Linear) < 2 or not all(each in _IN_ADAPTERS for each in kinds):
                continue
            (source,) = moved.all_input_nodes
            readers = {user for user in source.users if user.meta.get("runs") or user.op == "output"}
            is_local = source.op not in ("placeholder", "get_attr")
            layers = {str(n.target): self._kind(n) for n in (moved, *passed) if n.op == "call_module"}
            settings = [moved.kwargs, *(vars(self._module.get_submodule(path)) for path in layers)]
            is_in_place = len(moved.args) > 1 or any(each.get("inplace") for each in settings)
            if is_local and not is_in_place and readers == {moved, *passed[: kind is nn.Linear]}:
                self.layers |= layers
                self._move(index, stop)

    def _kind(self, node: fx.Node) -> type:
        is_layer = node.op == "call_module"
        return type(self._module.get_submodule(str(node.target))) if is_layer else node.target  # type: ignore[return-value]

    def _move(self, start: int, stop: int) -> None:
        self._steps.insert(stop - 1, self._steps.pop(start))
        self._texts.insert(stop - 1, self._texts.pop(start))
        for index in range(start, stop):
            for node in self._steps[index]:
                node.meta[STEP] = index
        self.moves.append((start, stop))


def swapped_limits(limits: Sequence[int], moves: Sequence[Move]) -> list[int]:
    """Return the largest stop of a region for each start, given those for the steps in their old order."""
    result = list(limits)
    for start, stop in moves:
        # A region that starts among these steps may take the input or the result of any of them.
        least = min(result[start : stop + 1])
        result[start:stop] = [least if least >= stop else index for index in range(start, stop)]
        result[:start] = [start if start < limit < stop else limit for limit in result[:start]]
    return result
