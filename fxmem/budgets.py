"""Budgets as people type them."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal

from fxmem.errors import InputError

_UNITS = {"b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= dict.fromkeys((_prefix, f"{_prefix}b"), 1000**_power)
    _UNITS |= dict.fromkeys((f"{_prefix}i", f"{_prefix}ib"), 1024**_power)
_TEXT = re.compile(r"\+?(?P<number>[\d.,_' ]*\d\.?(?:e\+?\d{1,2})?) ?(?P<unit>[a-z]*|%)")
_FEWEST_BARE_BYTES = 4096  # a number below this was meant as gigabytes, megabytes or a share
_FORMS = 'Write it like "8GiB", "7.5 GB", "60%" (of the peak now) or "min".'


@dataclass(frozen=True)
class Budget:
    """A number of bytes, a share of the untransformed peak, or with neither the lowest peak."""

    nbytes: int | None = None
    share: Decimal | None = None

    def limit(self, baseline_bytes: int) -> int | None:
        return self.nbytes if self.share is None else int(self.share * baseline_bytes)


def parse_budget(value: object) -> Budget:
    """Read a budget. GB and G are 10^9 bytes, GiB is 2^30.

    >>> parse_budget("7,5 GB").nbytes
    7500000000
    """
    if isinstance(value, str):
        text = " ".join(value.lower().split())
        if text in ("min", "minimum"):
            return Budget()
        match = _TEXT.fullmatch(text)
        if match is None or match["unit"] not in (*_UNITS, "%", ""):
            raise InputError(f"budget={value!r} is not a size. {_FORMS}")
        number, unit = _number(match["number"], value), match["unit"]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        number, unit = Decimal(float(value)), ""
    else:
        raise InputError(f"budget={value!r} is not a size. {_FORMS}")
    if number <= 0:
        raise InputError(f"budget={value!r} must be above zero. {_FORMS}")
    if unit == "%":
        return Budget(share=number / 100)
    if not unit and number < _FEWEST_BARE_BYTES:
        share = f' or "{float(number) * 100:g}%"' if number <= 1 else ""
        raise InputError(f'budget={value!r} needs a unit, such as "{float(number):g}GiB"{share}.')
    return Budget(nbytes=int(number * _UNITS.get(unit, 1)))


def format_budget(nbytes: int) -> str:
    """Return a budget as people type it, rounded up to four digits.

    >>> format_budget(51371520)
    '49MiB'
    """
    unit = next((unit for unit in ("GiB", "MiB") if nbytes >= _UNITS[unit.lower()]), "KiB")
    return f"{Context(4, ROUND_CEILING).divide(nbytes, _UNITS[unit.lower()]).normalize():f}{unit}"


def _number(text: str, value: str) -> Decimal:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise InputError(
            f"budget={value!r} is ambiguous: the comma may group thousands or start the decimals. "
            f"Write {text.replace(',', '')} or {text.replace(',', '.')}."
        )
    for pattern, grouping in (
        (r"\d*\.?\d*(e\+?\d+)?", ""),
        (r"\d*,\d+", ""),
        (r"\d{1,3}([_' ]\d{3})+([.,]\d+)?", "_' "),
        (r"\d{1,3}(,\d{3})+(\.\d+)?", ","),
        (r"\d{1,3}(\.\d{3})+(,\d+)?", "."),
    ):
        if re.fullmatch(pattern, text):
            return Decimal("".join(c for c in text if c not in grouping).replace(",", "."))
    raise InputError(f"budget={value!r} is not a size. {_FORMS}")
