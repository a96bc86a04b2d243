"""Predict, draw and reduce the memory of a PyTorch training step, with no GPU."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from fxmem._public import *  # noqa: F403
else:
    # The names load with the first use of one, so that `fxmem explain` and `fxmem diff` need no torch.

    def __getattr__(name: str) -> Any:
        if name.isidentifier() and not name.startswith("__") and importlib.util.find_spec(f"fxmem.{name}"):
            return importlib.import_module(f"fxmem.{name}")
        if name == "__all__" or not name.startswith("_"):
            _load()
        if name not in globals():
            raise AttributeError(
                f"module 'fxmem' has no attribute {name!r}", name=name, obj=sys.modules[__name__]
            )
        return globals()[name]

    def __dir__() -> list[str]:
        _load()
        return list(globals())

    def _load() -> None:
        public = importlib.import_module("fxmem._public")
        globals().update({name: getattr(public, name) for name in ("__all__", *public.__all__)})
