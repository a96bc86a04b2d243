"""Keep what Liger replaces in transformers and torch to the steps that ask for it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_PATCHED = ("torch.nn", "torch.nn.functional", "transformers.loss.loss_utils")


class GlobalPatches:
    """Liger patches the model that it is given, and also modules and classes that all models share."""

    __slots__ = ("_patches",)  # no sandbox or copy looks inside

    def __init__(self) -> None:
        self._patches: list[tuple[Any, str, Any]] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Note the replacements that are made in the block, and undo them."""
        modules = [
            module
            for name, module in list(sys.modules.items())
            if name in _PATCHED or (name.startswith("transformers.models.") and ".modeling_" in name)
        ]
        classes = {item for module in modules for item in vars(module).values() if isinstance(item, type)}
        before = [(owner, dict(vars(owner))) for owner in (*modules, *classes)]
        try:
            yield
        finally:
            for owner, attributes in before:
                for name, old in attributes.items():
                    if (new := vars(owner).get(name, old)) is not old and callable(new):
                        self._patches = [*self._patches, (owner, name, new)]
                        setattr(owner, name, old)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, new in self._patches:
                stack.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, new)
            yield
