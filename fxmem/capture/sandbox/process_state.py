"""Keep the process as it was while a step is captured or measured."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

import torch

from fxmem._utils.garbage import collector_paused
from fxmem.capture.sandbox import watchdog, wrapped_models
from fxmem.capture.sandbox.interrupts import Interrupts
from fxmem.capture.stack_trace import is_installed, is_users
from fxmem.errors import CaptureError, FxmemError

# Sandboxes swap tensors in place and patches are process-wide, so steps take turns.
_TURN = threading.RLock()


@contextlib.contextmanager
def isolated() -> Iterator[Interrupts]:
    """Start from default autograd and autocast modes, and restore Python's and NumPy's random state.

    The garbage collector pauses: when it runs is chance, and would make releases irreproducible.
    Ctrl-C is held back until the caller allows it.
    """
    with (
        _TURN,
        Interrupts() as interrupts,
        torch.inference_mode(False),
        torch.enable_grad(),
        _without_autocast(),
        # The caller may still be in the block that built the model. No real step runs there.
        torch.device("cpu") if torch.get_default_device().type == "meta" else contextlib.nullcontext(),
        wrapped_models.on_other_tensors(),
        python_generators(),
        collector_paused(),
    ):
        yield interrupts


@contextlib.contextmanager
def python_generators() -> Iterator[None]:
    """Rewind the global generators of Python and NumPy on exit."""
    numpy = sys.modules.get("numpy")
    states = random.getstate(), numpy.random.get_state() if numpy else None
    try:
        yield
    finally:
        random.setstate(states[0])
        if numpy is not None:
            numpy.random.set_state(states[1])


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    # `torch.autocast(enabled=False)` would count as a level of nesting, and keep the weight cache alive.
    enabled = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    try:
        for device in enabled:
            torch.set_autocast_enabled(device, False)
        yield
    finally:
        torch.clear_autocast_cache()
        for device, was in enabled.items():
            torch.set_autocast_enabled(device, was)


def collect_cycles() -> None:
    """Free the reference cycles made since `isolated` paused the collector: they are all young."""
    gc.collect(0)


class EndlessStepError(CaptureError):
    """The step did not end."""


@contextlib.contextmanager
def explained(module_of: Callable[[BaseException], str | None] = lambda _: None) -> Iterator[None]:
    """Turn a failure of the user's step into a CaptureError that names its line and module."""
    try:
        yield
    except watchdog.Endless as error:
        idle = (
            f"The step does not end: it has run no tensor operation for {watchdog.BUSY_SECONDS} s of CPU "
            f"time or {watchdog.WAITING_SECONDS} s of waiting, at {_lines(error)}. "
            "If it really takes that long, pass max_operations."
        )
        raise EndlessStepError(error.args[0] if error.args else idle) from None
    except (FxmemError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        module = module_of(error)
        inside = f", in module {module}" if module else ""
        raise CaptureError(
            f"The step failed at {_lines(error)}{inside}: {type(error).__name__}: {error}"
        ) from error


def _lines(error: BaseException) -> str:
    """Name the innermost line outside torch, and the user's own if that one is an installed library's."""
    frames = [*reversed(list(traceback.walk_tb(error.__traceback__))), *traceback.walk_stack(sys._getframe())]
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    lines = [f"{file}:{line}" for file, line in places if is_users(file)]
    own = next((line for line in lines if not is_installed(line)), None)
    if not lines:
        return "an unknown line"
    return lines[0] if own in (None, lines[0]) else f"{lines[0]} (called from {own})"
