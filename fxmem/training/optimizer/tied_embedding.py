"""Add a tied embedding's gradient to the head's row by row, where autograd would make a second whole one."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch

from fxmem._torch import autograd as private
from fxmem._torch import dispatch
from fxmem.training.optimizer.backward_roots import walk


class Rows(NamedTuple):
    """The gradient of one lookup."""

    indices: torch.Tensor
    gradient: torch.Tensor
    padding: int

    def add_to(self, total: torch.Tensor) -> None:
        indices, rows = self.indices.flatten(), self.gradient.reshape(-1, total.shape[1])
        if 0 <= self.padding < len(total):
            rows = rows.masked_fill((indices == self.padding).unsqueeze(1), 0)
        if total.is_cuda:  # on each device, the one of the two that adds in a fixed order
            total.index_put_((indices,), rows, accumulate=True)
        else:
            total.index_add_(0, indices, rows)


def tied_lookups(roots: Sequence[Any], weights: Container[int]) -> list[tuple[Any, torch.Tensor]]:
    """Return the lookups' nodes, with their weights, where some other node gives a whole gradient."""
    lookups, others = [], set()
    for node, following in walk(roots):
        if private.is_plain_lookup(node):
            lookups += [(node, target) for target in following]
        else:
            others.update(following)
    tied = [(node, getattr(target, "variable", None)) for node, target in lookups if target in others]
    return [
        (node, weight)
        for node, weight in tied
        # Adding row after row in 16 bits would round more than the kernel does.
        if weight is not None
        and id(weight) in weights
        and weight.dtype in (torch.float32, torch.float64)
        and not dispatch.has_gradient_hooks(weight)
        and not dispatch.is_wrapper_subclass(weight)
    ]
