"""The functions that saved models name. Their names and arguments can never change."""

from __future__ import annotations

from typing import Any

from torch import nn

from fxmem.recipes import Recipe
from fxmem.rewrite.graph_module import apply, rewritten_class
from fxmem.rewrite.install import install


def load_model(cls: Any, shadowed: tuple[str, ...]) -> nn.Module:
    """Return an empty rewritten model, for `__setstate__` to fill."""
    return object.__new__(rewritten_class(cls, shadowed))


def load_graph_module(plain: nn.Module, rewrite: dict[str, Any], plan: Any) -> nn.Module:
    model = apply(plain, Recipe.from_dict(rewrite["recipe"]), lenient=True)
    if plan is not None:
        model.plan = plan
    return model


def load_forward(module: nn.Module, recipe: dict[str, Any]) -> Any:
    return _Pending(module, recipe)


class _Pending:
    """The forward of a part that was saved without its model, whose attributes are not loaded yet."""

    def __init__(self, module: nn.Module, recipe: dict[str, Any]) -> None:
        self.module, self.recipe = module, recipe

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = install(self.module, Recipe.from_dict(self.recipe), problems=[])
        vars(self.module)["forward"] = forward
        return forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_forward, (self.module, self.recipe)
