"""Put a gated layer's two projections before its activation.

`down(act(gate(x)) * up(x))` runs `up` between the activation and the product that uses it, so a region that
drops the activation's result would have to repeat `up`. With the two swapped it repeats no projection.
Neither reads what the other writes, and gradients reach `x` in the same order, so no bit changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import fx, nn

from fxmem.rewrite.tracer.graph_builder import STEP

_FUNCTIONS = (F.silu, F.gelu, F.relu, F.mish, torch.relu, torch.sigmoid, torch.tanh)
_MODULES = (nn.SiLU, nn.GELU, nn.ReLU, nn.Mish, nn.Sigmoid, nn.Tanh)


def delay_activations(module: nn.Module, graph: fx.Graph, texts: list[str]) -> tuple[int, ...]:
    """Renumber the steps in place. Return each step that has changed places with the next."""
    steps: dict[int, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op not in ("placeholder", "get_attr"):
            steps[node.meta[STEP]].append(node)

    def calls(node: fx.Node, classes: tuple[type, ...]) -> bool:
        return node.op == "call_module" and type(module.get_submodule(str(node.target))) in classes

    swaps: list[int] = []
    for index in range(1, len(texts) - 1):
        if any(len(steps[step]) != 1 for step in range(index - 1, index + 2)) or index - 2 in swaps:
            continue
        (gate,), (activation,), (up,) = (steps[step] for step in range(index - 1, index + 2))
        is_activation = activation.target in _FUNCTIONS or calls(activation, _MODULES)
        are_projections = calls(gate, (nn.Linear,)) and calls(up, (nn.Linear,))
        in_parallel = activation.all_input_nodes == [gate] and up.all_input_nodes == gate.all_input_nodes
        if is_activation and are_projections and in_parallel:
            activation.meta[STEP], up.meta[STEP] = index + 1, index
            texts[index], texts[index + 1] = texts[index + 1], texts[index]
            swaps.append(index)
    return tuple(swaps)


def swapped_limits(limits: Sequence[int], swaps: Sequence[int]) -> list[int]:
    """Return the largest stop of a region for each start, given those for the steps in their old order."""
    result = list(limits)
    for index in swaps:
        # A region that starts at the activation takes its input and, like one that starts after both, `up`'s.
        both = min(result[index : index + 2])
        result[index : index + 2] = both, max(min([both, *result[index + 2 : index + 3]]), index + 1)
        result[: index + 1] = [index if stop == index + 1 else stop for stop in result[: index + 1]]
    return result
