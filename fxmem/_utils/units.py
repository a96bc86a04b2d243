"""Sizes and dtypes as people read and type them."""

from __future__ import annotations

import torch

from fxmem.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_DTYPES = {
    torch.float32: ("float32", "fp32", "f32", "float"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "f16", "half"),
    torch.float64: ("float64", "fp64", "f64", "double"),
}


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
    name = str(value).strip().lower().removeprefix("torch.")
    for dtype, names in _DTYPES.items():
        if name in names:
            return dtype
    known = ", ".join(repr(names[0]) for names in _DTYPES.values())
    raise InputError(f"{keyword}={value!r} is not a floating dtype that fxmem knows. Use one of {known}.")
