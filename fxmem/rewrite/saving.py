"""The functions that saved models name. Their names and arguments can never change."""

from __future__ import annotations

import copyreg
from typing import Any

from fxmem.rewrite.forwards import Forward
from fxmem.rewrite.graph_data import load_plain, refuse_call, to_data
from fxmem.rewrite.graph_module import load_graph_module, load_model
from fxmem.rewrite.install import load_forward
from fxmem.rewrite.root_graph import Handle

__all__ = ["Handle", "load_forward", "load_graph_module", "load_model", "load_plain", "refuse_call"]


def _reduce_forward(forward: Forward) -> tuple[Any, ...]:
    edit = [to_data(forward.generated.graph)] if forward.generated and forward.is_edited else []
    return load_forward, (forward.module(), forward.recipe.to_dict(), *edit)


for _name in __all__:
    globals()[_name].__module__ = __name__
copyreg.pickle(Forward, _reduce_forward)
