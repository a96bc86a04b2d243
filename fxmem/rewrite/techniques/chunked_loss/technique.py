"""The chunked loss as a technique: its settings, and how many rows of logits it makes at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import nn

from fxmem.analysis.logits import Projection, find_projections, uses_of_logits
from fxmem.graph import Operation
from fxmem.recipes import Recipe, all_of, require
from fxmem.rewrite.techniques.base import Context, Label, Technique, Wrapper, label
from fxmem.rewrite.techniques.chunked_loss import propose
from fxmem.rewrite.techniques.chunked_loss.compile_pass import NOT_CHUNKED
from fxmem.rewrite.techniques.chunked_loss.heads import FEWEST_ROWS, Head, LossSite
from fxmem.step import Networks, Step

# Past this, reading the head's weight for each chunk no longer shows beside the matmuls on any GPU in the
# catalogue.
_MOST_ROWS = 2048
_MOST_CHUNKS = 64


@label
def chunked_loss_in(model: nn.Module, path: str, chunk_rows: int) -> None:
    """A label: the logits of the head at `path` exist only `chunk_rows` rows at a time."""


@dataclass(frozen=True)
class ChunkedLoss(Technique):
    """Logits that go into a cross-entropy are made, and dropped, a few rows at a time."""

    key = "loss"
    # The logits, and what a cast and soft-capping keep of them, at worst in float32.
    bytes_per_logit: ClassVar[int] = 12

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

        try:
            return _by_structure(context) if step.example_input is None else _by_trial(context)
        except propose.NoChunkedLoss as reason:
            context.warnings.append(str(reason))
            return None

    def tune(self, spare_bytes: Callable[[tuple[int, ...]], int | None]) -> ChunkedLoss:
        size = self.chunk_rows
        spare_rows = (spare_bytes((size, self.classes)) or 0) // (self.bytes_per_logit * self.classes)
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


@dataclass(frozen=True)
class DeferredLoss(ChunkedLoss):
    """The logits may leave the model deferred, and any row-wise loss of them is chunked."""

    key = "logits"
    bytes_per_logit = 24  # two models' logits in float32, and sixteen results on a part of the chunk

    teachers: tuple[str, ...] = ()  # the networks whose logits are deferred in eval mode too
    beside_loss: bool = False  # a call that computes the loss returns them too

    def __post_init__(self) -> None:
        super().__post_init__()
        require(all_of(self.teachers, str), f"the teachers are {self.teachers!r}")
        require(type(self.beside_loss) is bool, f"the logits' beside_loss is {self.beside_loss!r}")

    @classmethod
    def propose(cls, context: Context) -> None:
        """`ChunkedLoss` chooses between the two."""

    def wrappers(self, model: nn.Module) -> Iterator[tuple[str, Wrapper]]:
        for root in propose.networks_in(model):
            paths = [path for path in self.heads if not root or path.partition(".")[0] == root]
            heads = tuple(path.removeprefix(root).lstrip(".") for path in paths)
            if heads:
                is_teacher = root in self.teachers
                yield root, LossSite(heads, self.classes, self.chunk_rows, True, is_teacher, self.beside_loss)
                yield from ((path, Head(path == root, in_every_call=True)) for path in paths)

    def replaces(self, operations: Sequence[Operation]) -> list[Projection]:
        return uses_of_logits(operations, self.heads, self.classes)

    def warnings(self) -> list[str]:
        text = "The logits are deferred: row-wise losses run in chunks, and any other use makes them all."
        return [text, *super().warnings()[: not self.beside_loss]]


def _teachers_by_mode(context: Context) -> tuple[str, ...]:
    """With no step to show it, a network that comes in eval mode may be one."""
    model = context.step.model
    is_meant = context.config.use_chunked_loss or isinstance(model, Networks)
    return tuple(path for path, each in propose.networks_in(model).items() if is_meant and not each.training)


def _by_structure(context: Context) -> ChunkedLoss:
    heads, classes = propose.heads_by_structure(context.step.model)
    if not (context.config.use_chunked_loss or propose.is_vocabulary(context.step.model, classes)):
        return ChunkedLoss(heads, classes)
    return DeferredLoss(heads, classes, teachers=_teachers_by_mode(context))


def _by_trial(context: Context) -> ChunkedLoss:
    """Try the most that can be deferred, and keep what the step turns out to use."""
    step, roots = context.step, tuple(propose.networks_in(context.step.model))

    def subject(*more: Technique) -> Step:
        return step.replace(model=context.apply(step.model, Recipe(techniques=(*context.techniques, *more))))

    heads, classes, guesser = propose.heads_in_example(subject(), step.model)
    tried = DeferredLoss(heads, classes, _MOST_ROWS, roots)  # few chunks are quick to capture
    try:
        found = propose.trial(subject(tried), guesser)
    except propose.NoChunkedLoss:
        tried = replace(tried, beside_loss=True)
        found = propose.trial(subject(tried), guesser)
    shapes, left = ([s for each in found.values() for s in getattr(each, key)] for key in ("shapes", "left"))
    obstacles = [pair for each in found.values() for pair in each.obstacles]
    if obstacle := next((text for text, has_gradient in obstacles if has_gradient), None):
        raise propose.NoChunkedLoss(f"all logits are needed, because {obstacle}")
    if not shapes and not left:
        raise propose.NoChunkedLoss("the logits fit one chunk, or the head is not a plain matmul")
    is_meant = context.config.use_chunked_loss or propose.is_vocabulary(step.model, classes)
    is_general = any(each.is_general for each in found.values())
    if (left or is_general) and not is_meant:
        raise propose.NoChunkedLoss(
            "the model has no vocabulary. To chunk it anyway, pass Config(use_chunked_loss=True)"
        )
    context.warnings.extend(dict.fromkeys(NOT_CHUNKED % text for text, _ in obstacles))
    size = FEWEST_ROWS
    # A loop's estimated loss shows no chunks, and was measured on some of at least the fewest rows.
    while shapes and size < _MOST_ROWS and size * _MOST_CHUNKS < max(shapes, key=math.prod)[0]:
        size *= 2
    if roots == ("",) and not (left or tried.beside_loss or is_general or found[""].is_teacher):
        return ChunkedLoss(heads, classes, size)
    teachers = tuple(root for root, each in found.items() if each.is_teacher)
    teachers = teachers if step.options.step else _teachers_by_mode(context)
    return replace(tried, chunk_rows=size, teachers=teachers)
