"""Stand before the autograd engine: nothing else sees the root of a backward, and so its whole graph."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fxmem._torch import autograd as private

Layer = Callable[..., Any]  # takes the function that runs backward, then that function's arguments


class _Entry:
    """Replaces the engine's entry for as long as it has layers."""

    def __init__(self) -> None:
        self._layers: list[Layer] = []
        self._lock = threading.Lock()
        self._original: Any = None
        self._is_set = False

    def add(self, layer: Layer) -> None:
        with self._lock:
            if not self._is_set:
                self._original, self._is_set = getattr(*private.RUN_BACKWARD), True
                setattr(*private.RUN_BACKWARD, self)
            self._layers = [*(other for other in self._layers if other is not layer), layer]

    def remove(self, layer: Layer) -> None:
        with self._lock:
            self._layers = [other for other in self._layers if other is not layer]
            if not self._layers and getattr(*private.RUN_BACKWARD) is self:
                setattr(*private.RUN_BACKWARD, self._original)
                self._is_set = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self._original
        for layer in self._layers:
            run = functools.partial(layer, run)
        return run(*args, **kwargs)


ENTRY = _Entry()


def root_nodes(roots: Sequence[Any]) -> list[Any]:
    edge_of = torch.autograd.graph.get_gradient_edge
    edges = (r for r in roots if not isinstance(r, torch.Tensor) or r.requires_grad)
    return [(edge_of(root) if isinstance(root, torch.Tensor) else root).node for root in edges]


def walk(roots: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each node of a backward graph once, with the nodes that it passes gradients to."""
    seen = set(root_nodes(roots))
    pending = list(seen)
    while pending:
        node = pending.pop()
        following = [other for other, _ in node.next_functions if other is not None]
        yield node, following
        for other in following:
            if other not in seen:
                seen.add(other)
                pending.append(other)
