"""The functions that saved models name. Their names and arguments can never change."""

from __future__ import annotations

import copyreg
from typing import Any

from fxmem.errors import RewriteError
from fxmem.rewrite.forwards import EDITED, Forward
from fxmem.rewrite.graph_module import load_graph_module, load_model
from fxmem.rewrite.install import load_forward

__all__ = ["load_forward", "load_graph_module", "load_model"]


def _reduce_forward(forward: Forward) -> tuple[Any, ...]:
    if forward.is_edited:
        raise RewriteError(EDITED.format("saving it"))
    return load_forward, (forward.module(), forward.recipe.to_dict())


load_forward.__module__ = load_graph_module.__module__ = load_model.__module__ = __name__
copyreg.pickle(Forward, _reduce_forward)
