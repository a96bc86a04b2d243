"""Let a loss or a step that names the original model see what the forward of its copy leaves behind.

Planning runs on a copy. In training, a transformed model and its original share their attributes likewise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from fxmem._torch import dispatch

_OWN = frozenset({*vars(nn.Module()), "forward", dispatch.CALL_OVERRIDE})


class Twins:
    """The modules of a model, each with those among `others` that have the same table of parameters."""

    def __init__(self, model: nn.Module, others: Iterable[Any]) -> None:
        copies = {id(dispatch.own_tensors(module)[0]): module for module in model.modules()}
        self._pairs = [
            (vars(other), vars(copy), dict(vars(other)), dict(vars(copy)))
            for other in others
            if issubclass(type(other), nn.Module)
            and (copy := copies.get(id(dispatch.own_tensors(other)[0]), other)) is not other
        ]

    def around(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Return the model's call, with a `sync` before and after."""

        def synced(*args: Any, **kwargs: Any) -> Any:
            self.sync()
            result = call(*args, **kwargs)
            self.sync()
            return result

        return synced if self._pairs else call

    def sync(self) -> None:
        """Repeat on each side the attributes that were set on the other."""
        for one, other, one_before, other_before in self._pairs:
            for source, before, target in ((other, other_before, one), (one, one_before, other)):
                for name, value in list(source.items()):
                    if name not in _OWN and (name not in before or before[name] is not value):
                        target[name] = one_before[name] = other_before[name] = value
