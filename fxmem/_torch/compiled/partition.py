"""Recomputation by the compiler that gives right gradients.

Left alone, it reads buffers that forward has changed since, and under a budget draws random numbers anew.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from fxmem._torch.compiled.frames import Backend, replaced


def recomputing_safely(backend: Backend, **budget: float) -> Backend:
    @functools.wraps(backend)
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        settings: Any = torch.compiler.config
        with (
            torch._functorch.config.patch(budget),
            settings.patch(cache_key_tag=f"{settings.cache_key_tag} fxmem"),
            replaced(partitioners, "choose_saved_values_set", _choose),
        ):
            return backend(*args, **kwargs)

    return compile_graph


def _choose(original: Any, graph: fx.Graph, *args: Any, **kwargs: Any) -> Any:
    changed = [node.args[0] for node in graph.nodes if node.target is torch.ops.aten.copy_.default]
    draws = [node for node in graph.nodes if _draws(node) and not partitioners.must_recompute(node)]
    for node in (*draws, *(each for given in changed for each in _readers(given))):
        if "batch_norm" not in str(node.target):  # where it updates its statistics, it does not use them
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return original(graph, *args, **kwargs)


def _draws(node: fx.Node) -> bool:
    target: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    for at, argument in enumerate(target._schema.arguments):
        if argument.name == "dropout_p":  # attention
            return bool((*node.args[at:], node.kwargs.get(argument.name))[0])
    return True


def _readers(node: Any) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if getattr(user.target, "is_view", False) else [user]
