"""How logits follow from hidden states, in a form that can be run and differentiated on a few rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

aten = torch.ops.aten

_MOST_TILES = 16  # a tile is then 1/32 of the float32 total, and smaller ones only add calls


class Kind(Enum):
    """What a step does to the stack of values."""

    PRODUCT = "product"  # pushes rows @ weight.T + bias
    ADD = "add"  # the two on top
    CAST = "cast"
    SCALE = "scale"  # by a number
    OFFSET = "offset"  # by a number
    GAIN = "gain"  # times a tensor with no dimensions
    SHIFT = "shift"  # plus a tensor with one element for each class
    TANH = "tanh"
    SIGMOID = "sigmoid"


class Step(NamedTuple):
    kind: Kind
    dtype: torch.dtype  # of its result
    number: float = 0.0


_OPERANDS = {Kind.PRODUCT: 3, Kind.GAIN: 1, Kind.SHIFT: 1}


class Formula(NamedTuple):
    """Steps in postfix order, and the tensors that they take. The classes are the last dimension."""

    steps: tuple[Step, ...]
    tensors: tuple[Any, ...]  # None for a product without a bias

    @property
    def dtype(self) -> torch.dtype:
        return self.steps[-1].dtype

    @property
    def classes(self) -> int:
        return self.tensors[1].shape[0]

    def then(self, step: Step, *tensors: torch.Tensor) -> Formula:
        return Formula((*self.steps, step), (*self.tensors, *tensors))

    def plus(self, other: Formula) -> Formula:
        step = Step(Kind.ADD, torch.promote_types(self.dtype, other.dtype))
        return Formula((*self.steps, *other.steps, step), (*self.tensors, *other.tensors))

    def placed(self) -> list[tuple[Step, int]]:
        """Return each step with the position of its first tensor."""
        found, position = [], 0
        for step in self.steps:
            found.append((step, position))
            position += _OPERANDS.get(step.kind, 0)
        return found

    def row_positions(self) -> list[int]:
        return [at for step, at in self.placed() if step.kind is Kind.PRODUCT]

    def with_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Formula:
        """Rearranging the rows of the logits is rearranging those of the hidden states."""
        return self._changed(self.row_positions(), change)

    def with_classes(self, part: slice) -> Formula:
        positions = [at for step, at in self.placed() if step.kind is Kind.SHIFT]
        positions += [at + offset for at in self.row_positions() for offset in (1, 2)]
        return self._changed(positions, lambda tensor: tensor[part])

    def with_tensors(self, tensors: Sequence[Any]) -> Formula:
        return Formula(self.steps, tuple(tensors))

    def dense(self) -> torch.Tensor:
        return evaluate(self.with_cast_weights(), self.dtype)[0]

    def with_cast_weights(self) -> Formula:
        """Make once the casts that autocast would make for every chunk."""
        formula = self
        for step, at in self.placed():
            if step.kind is Kind.PRODUCT:
                formula = formula._changed((at + 1, at + 2), lambda t, dtype=step.dtype: t.to(dtype))  # type: ignore[misc]
        return formula

    def _changed(self, positions: Sequence[int], change: Callable[[torch.Tensor], torch.Tensor]) -> Formula:
        tensors = [change(t) if at in positions and t is not None else t for at, t in enumerate(self.tensors)]
        return Formula(self.steps, tuple(tensors))


def evaluate(formula: Formula, dtype: torch.dtype) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return the logits in `dtype`, free to be overwritten, and what `Gradients.add` needs.

    Autocast must be off and the weights cast. Autograd can follow this too.
    """
    stack: list[torch.Tensor] = []
    saved: list[torch.Tensor] = []

    def writable(dtype: torch.dtype) -> torch.Tensor:
        top = stack.pop()
        return top.to(dtype, copy=any(top is tensor for tensor in saved))

    for step, at in formula.placed():
        if step.kind is Kind.PRODUCT:
            rows, weight, bias = formula.tensors[at : at + 3]
            stack.append(F.linear(rows.to(step.dtype), weight, bias))
        elif step.kind is Kind.ADD:
            stack.append(writable(step.dtype).add_(stack.pop()))
        elif step.kind is Kind.CAST:
            stack.append(writable(step.dtype))
        elif step.kind is Kind.SCALE:
            stack.append(writable(step.dtype).mul_(step.number))
        elif step.kind is Kind.OFFSET:
            stack.append(writable(step.dtype).add_(step.number))
        elif step.kind is Kind.SHIFT:
            stack.append(writable(step.dtype).add_(formula.tensors[at]))
        elif step.kind is Kind.GAIN:
            saved.append(stack[-1])
            stack.append(stack.pop() * formula.tensors[at])
        else:
            squash = torch.tanh_ if step.kind is Kind.TANH else torch.sigmoid_
            stack.append(squash(writable(step.dtype)))
            saved.append(stack[-1])
    return writable(dtype), saved


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are summed."""
    return torch.promote_types(dtype, torch.float32)


class Gradients:
    """The gradients of a formula's tensors, summed over chunks in at least float32."""

    def __init__(self, formula: Formula, wanted: Sequence[bool]) -> None:
        self.totals: list[Any] = [
            torch.zeros_like(tensor, dtype=wide(tensor.dtype)) if is_wanted else None
            for tensor, is_wanted in zip(formula.tensors, wanted, strict=True)
        ]

    def add(self, chunk: Formula, rows: slice, saved: list[torch.Tensor], stack: list[torch.Tensor]) -> None:
        """Take the gradient of a chunk's logits off `stack`, so that it is freed as early as can be."""
        for step, at in reversed(chunk.placed()):
            if step.kind is Kind.PRODUCT:
                for_hidden, *others = self.totals[at : at + 3]
                totals = [None if for_hidden is None else for_hidden[rows], *others]
                add_product(totals, chunk.tensors[at], chunk.tensors[at + 1], stack.pop().to(step.dtype))
            elif step.kind is Kind.ADD:
                stack.append(stack[-1].clone())
            elif step.kind is Kind.SCALE:
                stack[-1].mul_(step.number)
            elif step.kind is Kind.SHIFT and self.totals[at] is not None:
                self.totals[at].add_(stack[-1].sum(0))
            elif step.kind is Kind.GAIN:
                if self.totals[at] is not None:
                    self.totals[at].add_((stack[-1] * saved[-1]).sum())
                saved.pop()
                stack[-1].mul_(chunk.tensors[at])
            elif step.kind in (Kind.TANH, Kind.SIGMOID):
                derive = aten.tanh_backward if step.kind is Kind.TANH else aten.sigmoid_backward
                stack.append(stack.pop().to(step.dtype))
                derive.grad_input(stack[-1], saved.pop(), grad_input=stack[-1])


def add_product(
    totals: Sequence[Any], hidden: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor
) -> None:
    """Add a chunk's part to the gradients of its rows, the weight and the bias, each if it is wanted."""
    for_hidden, for_weight, for_bias = (*totals, None)[:3]
    if for_hidden is not None:
        for_hidden.add_(gradient @ weight)
    if for_bias is not None:
        for_bias.add_(gradient.sum(0))
    if for_weight is None:
        return
    hidden = hidden.to(gradient.dtype)
    if for_weight.dtype == gradient.dtype:
        torch.addmm(for_weight, gradient.t(), hidden, out=for_weight)  # FLOP counters miss `addmm_`
        return
    # A 16-bit product cannot be added into float32 by its kernel. Tiles keep it near a chunk's size.
    tiles = min(-(-hidden.shape[1] // hidden.shape[0]), _MOST_TILES)
    for total, part in zip(for_weight.chunk(tiles), gradient.t().chunk(tiles), strict=True):
        total.add_(part @ hidden)
