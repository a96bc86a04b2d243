"""Sizes and dtypes as people read and type them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxmem.errors import InputError

if TYPE_CHECKING:
    import torch

KIB, MIB, GIB = 2**10, 2**20, 2**30

_DTYPES = (
    ("float32", "fp32", "f32", "float"),
    ("bfloat16", "bf16"),
    ("float16", "fp16", "f16", "half"),
    ("float64", "fp64", "f64", "double"),
)


def format_bytes(nbytes: int) -> str:
    """Return a size in binary units.

    >>> format_bytes(3 * 2**29)
    '1.50 GiB'
    """
    for unit, name, digits in ((GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 1)):
        if abs(nbytes) >= unit:
            return f"{nbytes / unit:.{digits}f} {name}"
    return f"{nbytes} B"


def parse_dtype(value: object, keyword: str) -> torch.dtype:
    """Return the floating dtype that `value` names; `keyword` is the argument to blame if it names none."""
    import torch  # the rest serves commands that run without it

    return getattr(torch, dtype_name(value, keyword))


def dtype_name(value: object, keyword: str) -> str:
    """Return torch's own name for what `parse_dtype` returns."""
    name = str(value).strip().lower().removeprefix("torch.")
    for names in _DTYPES:
        if name in names:
            return names[0]
    known = ", ".join(repr(names[0]) for names in _DTYPES)
    raise InputError(f"{keyword}={value!r} is not a floating dtype that fxmem knows. Use one of {known}.")
