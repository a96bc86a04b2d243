"""Which batches and weights a plan holds for, and how far ahead to plan when a larger one comes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator

from torch import nn

from fxmem.training.example_inputs import Shapes

_GROWTH = 1.5  # of the elements, so batches that keep growing are planned for a logarithmic number of times
_ALIGNMENT = 32  # strided networks need multiples of a power of two, and none common needs more


class Coverage:
    """With a limit to keep, the batches for which the plan is proven. With none, a number of elements."""

    def __init__(self, has_limit: bool) -> None:
        self._has_limit = has_limit
        self._proven: list[Shapes] = []
        self._refused: list[Shapes] = []
        self.last: Shapes | None = None  # the last real batch that was planned for
        self.elements = -1

    def holds_for(self, shapes: Shapes) -> bool:
        if not self._has_limit:
            return elements_of(shapes) <= self.elements
        return any(is_within(shapes, proven) for proven in self._proven)

    def add(self, shapes: Shapes, roomy: Shapes, same_plan: bool) -> None:
        """Note that a real batch was planned for, with a proof for `roomy`, which is nowhere smaller."""
        if self._has_limit:
            self._proven = [roomy, *(p for p in self._proven if same_plan and not is_within(p, roomy))]
            self.elements = max(map(elements_of, self._proven))
        else:
            self.elements = int(elements_of(shapes) * (1 if self.last is None else _GROWTH))
        self.last = shapes

    def refuse(self, roomy: Shapes) -> None:
        self._refused.append(roomy)

    def ahead_of(self, shapes: Shapes) -> Iterator[Shapes]:
        """Yield batches that go on growing where this one has grown, each half as far as the one before."""
        if not self._has_limit or self.last is None or [*map(len, self.last)] != [*map(len, shapes)]:
            return
        growth = _GROWTH
        while True:
            roomy = tuple(_grown(old, new, growth) for old, new in zip(self.last, shapes, strict=True))
            if roomy == shapes:
                return
            if not any(is_within(refused, roomy) for refused in self._refused):
                yield roomy
            growth = (1 + growth) / 2

    def rows(self) -> list[tuple[str, str]]:
        rows = [] if self.last is None else [("Figures for", _text(self.last))]
        if self._proven and self._proven[0] != self.last:
            rows.append(("Within the limit up to", _text(self._proven[0])))
        return rows


class Weights:
    """A model's parameters as they were when it was planned, to be looked at in each call."""

    def __init__(self, model: nn.Module) -> None:
        self._references = [weakref.ref(parameter) for parameter in model.parameters()]
        self._device = next(model.parameters()).device
        self._trained = self._count_trained()

    def have_moved(self) -> bool:
        first = self._references[0]()
        return first is not None and first.device != self._device

    def are_more_trained(self) -> bool:
        return self._count_trained() > self._trained

    def have_gradients(self) -> bool:
        first = next((p for p in self._alive() if p.requires_grad), None)
        return first is not None and first.grad is not None

    def _alive(self) -> Iterator[nn.Parameter]:
        return (parameter for reference in self._references if (parameter := reference()) is not None)

    def _count_trained(self) -> int:
        return sum(parameter.requires_grad for parameter in self._alive())


def elements_of(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def is_within(shapes: Shapes, planned: Shapes) -> bool:
    """Say whether each tensor of a batch has one of its own in `planned` that is nowhere smaller."""
    free = sorted(planned, key=math.prod)
    for shape in sorted(shapes, key=math.prod, reverse=True):
        fits = (o for o in free if len(o) == len(shape) and all(map(int.__le__, shape, o)))
        if (match := next(fits, None)) is None:
            return False
        free.remove(match)
    return True


def _grown(old: tuple[int, ...], new: tuple[int, ...], growth: float) -> tuple[int, ...]:
    """Share the growth among the dimensions that have grown, in steps that both of their sizes allow."""
    factor = growth ** (1 / max(sum(map(int.__lt__, old, new)), 1))
    steps = (math.gcd(before, size, _ALIGNMENT) for before, size in zip(old, new, strict=True))
    return tuple(
        round(size * factor / step) * step if before < size else size
        for before, size, step in zip(old, new, steps, strict=True)
    )


def _text(shapes: Shapes) -> str:
    distinct = [str(list(shape)) for shape in dict.fromkeys(shapes) if shape]
    return ", ".join(distinct[:4] + ["..."] * (len(distinct) > 4)) or "a batch with no tensor"
