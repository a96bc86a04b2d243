"""Leave the choice of what to recompute to the compiler, by its `activation_memory_budget`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxmem._torch.compiler import Compilation, ask
from fxmem.errors import PlanError
from fxmem.rewrite.techniques.base import Call, Technique, Wrapper


@dataclass(frozen=True)
class MemoryBudget(Technique):
    """It holds for the graphs in which these modules are compiled, and leaves torch's own setting alone."""

    key = "activation_memory_budget"

    paths: tuple[str, ...]
    percent: int  # of what the compiler would save for backward

    def __post_init__(self) -> None:
        if type(self.percent) is not int or not 0 < self.percent <= 100:
            raise PlanError(f"{self.key} must be a percentage above 0, not {self.percent!r}.")

    @property
    def modules(self) -> tuple[str, ...]:
        return self.paths

    def wrappers(self, model: nn.Module) -> list[tuple[str, Wrapper]]:
        return [(path, _Budgeted(str(self.percent))) for path in self.paths]

    def describe(self) -> list[tuple[str, str]]:
        return [("Compiler", f"recomputes, with an activation_memory_budget of {self.percent / 100}")]


class _Budgeted(Wrapper):
    def __init__(self, percent: str) -> None:
        self.percent = percent  # as text, since the compiler makes a variable of a number that changes

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            ask(_set_budget, self.percent)
        return call(args, kwargs)


def _set_budget(compilation: Compilation, percent: str) -> None:
    compilation.set_memory_budget(int(percent) / 100)
