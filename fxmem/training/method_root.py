"""A root module for a model that is trained through another method than `forward`."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from torch import nn

from fxmem.rewrite.forwards import Forward


class MethodRoot(nn.Module):
    """Its forward is that method, so casts and the chunked loss span it.

    The forward is set on the instance, which keeps it from being traced: a graph would drop the logging.
    """

    def __init__(self, module: nn.Module, method: str) -> None:
        super().__init__()
        self.add_module("self", module)
        self.method = method
        self.forward = types.MethodType(_call_method, self)  # type: ignore[method-assign]


def _call_method(root: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(root.self), root.method)(root.self, *args, **kwargs)


def in_its_mode(forward: Forward, run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run`, before which the MethodRoot takes over its module's training flag."""

    def call(*args: Any, **kwargs: Any) -> Any:
        root: Any = forward.module()
        vars(root)["training"] = root.self.training
        return run(*args, **kwargs)

    return call


def below_the_root(units: Any, model: nn.Module) -> Any:
    """Return FSDP's units with each path as the MethodRoot has it."""
    if isinstance(units, tuple):
        return tuple(below_the_root(unit, model) for unit in units)
    classes = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    return f"self.{units}" if isinstance(units, str) and units not in classes else units
