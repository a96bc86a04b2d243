"""What `fit` can vary. Each kind numbers its sizes from 1 up, and makes the step of any of them."""

from __future__ import annotations

import functools
import math
from typing import Any

from fxmem.capture.batch import Batch
from fxmem.capture.recording import record
from fxmem.errors import CaptureError, InputError
from fxmem.planning.batch_size.answers import Question
from fxmem.step import Step

_MOST = 2**30


class Samples:
    """A size is a number of samples."""

    sought = "largest batch"
    growth = 256  # from one trial to the next
    power = 1  # memory grows about as this power of the size
    rough_from: float = math.inf  # from this size on, the answer need not be the very largest
    positions: int | None = None  # the most that the model's config allows

    def __init__(self, question: Question, given: Step) -> None:
        self._question, self._given = question, given
        self.notes: list[str] = []
        self.most = question.max_size or _MOST
        self.start = self._samples = given.trainer.batch_size if given.trainer else self._count()

    @functools.cached_property
    def _batch(self) -> Batch:
        return Batch(self._given.example_input, self._given.options.target, self._question.batch_dim)

    def _count(self) -> int:
        question = self._question
        try:
            batch = self._batch
        except InputError as error:
            if question.resize is None or question.vary != "batch":
                raise InputError(f"{error} Pass resize=, which makes a batch of a given size.") from None
            return 2
        if question.resize is None:
            self._note_guesses(batch)
        return batch.size

    def _note_guesses(self, batch: Batch) -> None:
        if batch.unchanged and self._question.vary == "batch":
            self.notes.append(f"Taken to be the same for any batch: {', '.join(batch.unchanged)}.")
        if batch.graphs is not None:
            self.notes.append(
                f"Taken to be like the example's graphs, of {batch.graphs.mean_size} on average. A batch of "
                "larger graphs takes more: make the example of the largest."
            )
        modules = self._given.model.modules()
        if not self._question.batch_dim and any(getattr(m, "batch_first", None) is False for m in modules):
            self.notes.append(
                "The model has layers with batch_first=False. The batch was taken to be the example's first "
                "dimension; if that is the sequence, pass batch_dim=1."
            )

    def name(self, size: int) -> str:
        return f"{self._question.vary} {size}"

    def samples_at(self, size: int) -> int:
        return size

    def length_at(self, size: int) -> int | None:
        return None

    def shape_at(self, size: int) -> tuple[int, ...] | None:
        return None

    def step(self, size: int, accumulation: int) -> Step:
        if self._question.resize is not None:
            return self._with(self._by_the_user(size), accumulation)
        if (trainer := self._given.trainer) is not None:
            return trainer.resized(self._given, self.samples_at(size), accumulation, self.length_at(size))
        return self._with(self._made(size), accumulation)

    def _made(self, size: int) -> tuple[Any, Any]:
        return self._batch.resized(size)

    def _by_the_user(self, size: int) -> tuple[Any, Any]:
        assert self._question.resize is not None
        made = self._question.resize(size)
        if self._given.trainer is not None or self._given.options.target is None:
            return made, None
        if not (isinstance(made, (tuple, list)) and len(made) == 2):
            raise InputError("With a target=, resize= must return a pair: the input and its target.")
        return made[0], made[1]

    def _with(self, made: tuple[Any, Any], accumulation: int) -> Step:
        given, trainer = self._given, self._given.trainer
        if trainer is not None:
            return trainer.resized(given, trainer.batch_size, accumulation).replace(example_input=made[0])
        return given.replace(example_input=made[0], target=made[1], accumulation=accumulation)

    def _runs(self, made: tuple[Any, Any]) -> bool:
        try:
            record(self._with(made, 1))
        except CaptureError:
            return False
        return True


class Lengths(Samples):
    """A size is the length of the example's sequences."""

    sought = "longest sequence"
    growth = 8  # attention makes a length's cost square
    rough_from = 1024

    def __init__(self, question: Question, given: Step) -> None:
        super().__init__(question, given)
        self.start = (given.trainer or self._batch).length or 0
        if not self.start:
            raise InputError('vary="length" needs a first tensor with a batch and a length dimension.')
        if given.trainer is None and question.resize is None and self._batch.sides:
            others = [length for length in (2 * self.start, self.start // 2) if length]
            if not any(self._runs(self._made(length)) for length in others):
                raise InputError(
                    f'vary="length" would change the {self.start} in {list(self._batch.shape)}, and the step '
                    'takes no other. If these are channels, pass vary="size" for the dimensions after them.'
                )
        positions = getattr(getattr(given.model, "config", None), "max_position_embeddings", None)
        if type(positions) is int and not question.max_size:
            self.most = self.positions = positions

    def samples_at(self, size: int) -> int:
        return self._samples

    def length_at(self, size: int) -> int:
        return size

    def _made(self, size: int) -> tuple[Any, Any]:
        return self._batch.lengthened(size)


class Sides(Samples):
    """A size counts the strides of the longest side of an image or a volume. The others keep pace."""

    sought = "largest input"
    growth = 8

    def __init__(self, question: Question, given: Step) -> None:
        super().__init__(question, given)
        self._sides = sides = self._batch.sides
        if not sides:
            raise InputError(
                'vary="size" needs a first tensor with a batch, channels and at least one more dimension.'
            )
        if self._batch.images:
            self.notes.append(
                "The size is that of the images as they are passed. A detector that scales them itself, as "
                "torchvision's do, takes what its own min_size and max_size ask for."
            )
        self._longest, self.power = max(sides), len(sides)
        # Sides that are equal stay so. The user's function is given the longest alone.
        self._strides = {
            side: self._stride(side) for side in ({self._longest} if question.resize else {*sides})
        }
        stride = self._strides[self._longest]
        self.start = -(-self._longest // stride)
        self.most = self.start + (self.most - self._longest) // stride
        if self.most < 1:
            raise InputError(f"max_size={question.max_size} is too small: sides go in steps of {stride}.")

    def _stride(self, side: int) -> int:
        """Return the least by which the step lets a side change, as a U-Net's skip connections decide."""

        @functools.cache
        def runs(new: int) -> bool:
            sides = tuple(new if each == side else each for each in self._sides)
            return new > 0 and self._runs(self._scaled(sides, new))

        # Both ways, since pooling that rounds forgives a small change in one of them.
        strides = (n for n in range(1, side) if not side % n or n.bit_count() == 1)
        return next((n for n in strides if runs(side + n) and (runs(side - n) or runs(2 * side - n))), side)

    def _scaled(self, sides: tuple[int, ...], longest: int) -> tuple[Any, Any]:
        return self._by_the_user(longest) if self._question.resize else self._batch.scaled(sides)

    def _sides_at(self, size: int) -> tuple[int, ...]:
        change = (size - self.start) * self._strides[self._longest] / self._longest

        def near(side: int, stride: int) -> int:
            return max(side + round(side * change / stride) * stride, side % stride or stride)

        return tuple(near(side, self._strides.get(side, 1)) for side in self._sides)

    def name(self, size: int) -> str:
        return f"size {' x '.join(map(str, self._sides_at(size)))}"

    def samples_at(self, size: int) -> int:
        return self._samples

    def shape_at(self, size: int) -> tuple[int, ...]:
        if self._question.resize is None:
            return (*(self._batch.images or self._batch.shape)[:2], *self._sides_at(size))
        made = Batch(*self._made(size), self._batch.dim)
        return made.images or made.shape

    def step(self, size: int, accumulation: int) -> Step:
        return self._with(self._made(size), accumulation)

    def _made(self, size: int) -> tuple[Any, Any]:
        sides = self._sides_at(size)
        return self._scaled(sides, sides[self._sides.index(self._longest)])


SIZES: dict[str, type[Samples]] = {"batch": Samples, "length": Lengths, "size": Sides}
