"""Find out whether what runs depends on a statistic of the batch that Python reads.

Most such reads are for a log. So the step is captured again with lower and with higher values, and has to run
the same operations on the same tensors.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from fxmem.capture.stack_trace import user_line

_FAR = 2**20


class LongerStep(BaseException):
    """Ends a loop whose count was moved. The step's own `except Exception` must not catch it."""


@dataclass
class Statistics:
    """One capture's reads and operations. `sign` is the way in which the values are moved."""

    sign: int = 0
    most_operations: int | None = None
    line: str | None = None  # if only the values that it reads are moved
    operations: list[Any] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # of the reads
    _numbers: dict[Hashable, int] = field(default_factory=dict)

    def read(self, value: Any) -> Any:
        self.lines.append(user_line())
        if not self.sign or self.line not in (None, self.lines[-1]):
            return value
        if isinstance(value, bool):
            return self.sign > 0
        if isinstance(value, int):  # it may be a size
            return value * 2 + 1 if self.sign > 0 else value // 2
        return self.sign * _FAR * len(self.lines)  # two that are compared come in either order

    def ran(self, name: str, tensors: Iterable[tuple[Hashable, Any]]) -> None:
        """Note an operation, with the storage and the place in it of each tensor that it reads or makes."""
        numbers = self._numbers
        self.operations.append((name, [(numbers.setdefault(s, len(numbers)), at) for s, at in tensors]))
        if self.most_operations is not None and len(self.operations) > self.most_operations:
            raise LongerStep
