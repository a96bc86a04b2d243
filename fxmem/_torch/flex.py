"""The private parts of flex attention, and of the compiler that fuses it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

MODULE = "torch.nn.attention.flex_attention"  # it takes half a second to import
# Its functions that a capture replaces.
OPERATOR = "flex_attention_hop"
WARN_IF_EAGER = "_warn_once"
DENSE_MASK = "create_mask"
TO_BLOCKS = "_convert_mask_to_block_mask"


def _compiled_functions() -> Iterator[Any]:
    """Yield the running functions that `torch.compile` wraps, innermost first."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "compile_wrapper":
            yield frame.f_locals.get("fn")


def is_compiled() -> bool:
    """Whether the caller runs under `torch.compile`, other than the one that eager flex attention makes."""
    return any(getattr(fn, "__name__", "") != "_flex_attention_hop_wrapper" for fn in _compiled_functions())


def compiled_module() -> str:
    """Return the Python module of the compiled function that is being entered."""
    return getattr(next(_compiled_functions(), None), "__module__", None) or ""


def compiles_flex_alone() -> bool:
    return compiled_module() == MODULE
