"""What the planner, the rewrite and saved files ask of a technique."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn
from typing_extensions import Self

from fxmem.analysis.logits import Projection
from fxmem.config import Config
from fxmem.graph import Operation
from fxmem.recipes import Recipe, fields_of
from fxmem.rewrite.tracer.runtime_asserts import node_target
from fxmem.step import Step

Call = Callable[[Any, Any], Any]  # takes a call's arguments and its keywords
Label = tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]  # a target, its arguments and keywords
LABELS: list[Callable[..., None]] = []


def label(function: Callable[..., None]) -> Callable[..., None]:
    """Register a function that does nothing, and shows in `.code` what runs inside a module."""
    LABELS.append(node_target(function))
    return function


@label
def applied_in(model: nn.Module, path: str, technique: str) -> None:
    """A label: the technique wraps the module at `path` whenever that is called."""


@dataclass(frozen=True)
class Context:
    """What a technique is proposed for. The step's example input may be None."""

    step: Step
    config: Config
    blocks: Sequence[str]  # the model's outermost repeated blocks
    scales_loss: bool  # as `optimize` does
    apply: Callable[[nn.Module, Recipe], Any]  # returns a rewritten copy, to try the technique on
    warnings: list[str]  # the plan's
    techniques: tuple[Technique, ...] = ()  # proposed so far


class Wrapper:
    """Runs around the forward of one module when gradients are on. torch.compile must be able to trace it."""

    only_in_training: ClassVar[bool] = False
    in_every_call = False  # with gradients off too
    # Traces are made under it, so it also runs around an edited graph, and its module may be inlined.
    is_traced: ClassVar[bool] = False

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def likeness(self) -> tuple[Any, Any] | None:
        """Return its settings and its region's `Site`, if those are all that decides a call on stand-ins."""
        return None

    def for_copy(self) -> Wrapper:
        """Return the wrapper for a copy of the module."""
        return self


@dataclass(frozen=True)
class Technique:
    """A subclass's fields are its settings, which a recipe stores as JSON under `key`."""

    key: ClassVar[str]
    serves_regions: ClassVar[bool] = False  # so a recipe with no region leaves it out

    @classmethod
    def propose(cls, context: Context) -> Self | None:
        """Return the settings that need the least memory, if the config asks for the technique."""
        return None

    def tune(self, spare_bytes: Callable[[tuple[int, ...]], int | None]) -> Self:
        """Return faster settings with the same peak.

        `spare_bytes(shape)` is the room below a plan's peak while tensors of that shape are made, if any are.
        """
        return self

    @property
    def modules(self) -> tuple[str, ...]:
        """The paths of the modules that it works in. They are called, never inlined into a traced graph."""
        return ()

    def wrappers(self, model: nn.Module) -> Iterable[tuple[str, Wrapper]]:
        """Yield each module's path with what runs around its forward, outermost first."""
        return ()

    def replaces(self, operations: Sequence[Operation]) -> Sequence[Projection]:
        """Return the stretches of a plain forward that will run otherwise, which no region may touch."""
        return ()

    def labels(self) -> Iterable[Label]:
        return [(applied_in, (path, self.key), {}) for path in self.modules]

    def describe(self) -> Iterable[tuple[str, str]]:
        """Return rows for the table of a plan."""
        return ()

    def warnings(self) -> Iterable[str]:
        """Say what it changes besides memory."""
        return ()

    def to_data(self) -> Any:
        return {
            name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()
        }

    @classmethod
    def from_data(cls, data: Any) -> Self:
        values = fields_of(data, repr(cls.key), *(field.name for field in dataclasses.fields(cls)))
        return cls(*(tuple(value) if isinstance(value, list) else value for value in values))

    @classmethod
    def of(cls, recipe: Recipe) -> Self | None:
        return next((technique for technique in recipe.techniques if isinstance(technique, cls)), None)
