"""The chunked loss as a technique: its settings, and how many rows of logits it makes at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn

from fxmem.analysis.logits import Projection, find_projections
from fxmem.graph import Operation
from fxmem.recipes import Recipe, all_of, require
from fxmem.rewrite.techniques.base import Context, Label, Technique, Wrapper, label
from fxmem.rewrite.techniques.chunked_loss import propose
from fxmem.rewrite.techniques.chunked_loss.heads import Head, LossSite

# Each chunk reads the head's weight and updates its gradient, so few rows are slow. Past the upper figure
# that traffic no longer shows beside the matmuls on any GPU in the catalogue.
_FEWEST_ROWS, _MOST_ROWS = 128, 2048
_MOST_CHUNKS = 64
_BYTES_PER_LOGIT = 12  # the logits, and what a cast and soft-capping keep of them, at worst in float32


@label
def chunked_loss_in(model: nn.Module, path: str, chunk_rows: int) -> None:
    """A label: the logits of the head at `path` exist only `chunk_rows` rows at a time."""


@dataclass(frozen=True)
class ChunkedLoss(Technique):
    """Logits that go into a cross-entropy are made, and dropped, a few rows at a time."""

    key = "loss"

    heads: tuple[str, ...]  # the modules in whose own code a projection runs
    classes: int  # tells the projection from the other matmuls of a head that is not an `nn.Linear`
    chunk_rows: int = 256  # how many rows of logits exist at once

    def __post_init__(self) -> None:
        require(all_of(self.heads, str) and bool(self.heads), f"the loss's heads are {self.heads!r}")
        for name in ("classes", "chunk_rows"):
            count = getattr(self, name)
            require(type(count) is int and count > 0, f"the loss's {name} is {count!r}")

    @classmethod
    def propose(cls, context: Context) -> ChunkedLoss | None:
        step = context.step
        if not context.config.chunks_loss or (step.example_input is not None and not step.options.training):
            return None

        def with_techniques(*more: Technique) -> nn.Module:
            return context.apply(step.model, Recipe(techniques=(*context.techniques, *more)))

        try:
            if step.example_input is None:
                return cls(*propose.heads_by_structure(step.model, context.blocks))
            heads, classes, guesser = propose.heads_in_example(step.replace(model=with_techniques()))
            rows = propose.rows_of_logits(step.replace(model=with_techniques(cls(heads, classes))), guesser)
        except propose.NoChunkedLoss as reason:
            context.warnings.append(str(reason))
            return None
        size = _FEWEST_ROWS
        while size < _MOST_ROWS and size * _MOST_CHUNKS < rows:
            size *= 2
        return cls(heads, classes, size)

    def tune(self, spare_bytes: Callable[[tuple[int, ...]], int | None]) -> ChunkedLoss:
        size = self.chunk_rows
        spare_rows = (spare_bytes((size, self.classes)) or 0) // (_BYTES_PER_LOGIT * self.classes)
        while size < _MOST_ROWS and 2 * size <= self.chunk_rows + spare_rows:
            size *= 2
        return replace(self, chunk_rows=size)

    @property
    def modules(self) -> tuple[str, ...]:
        return self.heads

    def wrappers(self, model: nn.Module) -> Iterator[tuple[str, Wrapper]]:
        yield "", LossSite(self.heads, self.classes, self.chunk_rows)
        yield from ((path, Head(is_model=not path)) for path in self.heads)

    def replaces(self, operations: Sequence[Operation]) -> list[Projection]:
        return [
            found
            for found in find_projections(operations)
            if found.classes == self.classes and operations[found.matmuls[0]].site.module in self.heads
        ]

    def labels(self) -> list[Label]:
        return [(chunked_loss_in, (head,), {"chunk_rows": self.chunk_rows}) for head in self.heads]

    def describe(self) -> list[tuple[str, str]]:
        return [("Loss", f"in chunks of {self.chunk_rows} rows")]

    def warnings(self) -> list[str]:
        return ["The loss is chunked: a training call that computes it returns None for its logits."]
