"""The functions that saved models name. Their names and arguments can never change."""

from __future__ import annotations

import copyreg
from typing import Any

from fxmem.rewrite.forwards import Forward
from fxmem.rewrite.graph_module import load_graph_module, load_model
from fxmem.rewrite.install import load_forward

__all__ = ["load_forward", "load_graph_module", "load_model"]


def _reduce_forward(forward: Forward) -> tuple[Any, ...]:
    return load_forward, (forward.module(), forward.recipe.to_dict())


load_forward.__module__ = load_graph_module.__module__ = load_model.__module__ = __name__
copyreg.pickle(Forward, _reduce_forward)
