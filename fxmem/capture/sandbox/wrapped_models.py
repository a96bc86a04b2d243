"""How a model and an optimizer that `optimize` has changed in place take part in a capture."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from fxmem._torch.dispatch import CALL_OVERRIDE
from fxmem.step import Step

GUEST = "_fxmem_stepper"  # the attribute of such an optimizer

_thread = threading.local()


def announce(step: Step) -> None:
    """Let the model plan, if it has not yet, while its tensors are still its own."""
    forward = vars(step.model).get("forward")
    if type(forward).__module__.startswith("fxmem.") and hasattr(forward, "expect"):
        forward.expect(step.example_input, step.options)  # type: ignore[union-attr]


def is_compiled_in_place(module: Any) -> bool:
    """`module.compile()` sets the attribute by which a wrapped model also watches its parts."""
    call = vars(module).get(CALL_OVERRIDE)
    return call is not None and not type(call).__module__.startswith("fxmem.")


def lend(optimizer: Any) -> None:
    """Give an optimizer in a sandbox hooks and counters for the tensors that it holds there."""
    attributes = getattr(optimizer, "__dict__", {})
    if GUEST in attributes:
        attributes[GUEST] = attributes[GUEST].twin()


@contextlib.contextmanager
def on_other_tensors() -> Iterator[None]:
    before, _thread.inside = is_on_other_tensors(), True
    try:
        yield
    finally:
        _thread.inside = before


def is_on_other_tensors() -> bool:
    """Say whether this thread is capturing or measuring, so that a model's call is not a real one."""
    return getattr(_thread, "inside", False)
