"""What makes Triton's interpreter allocate as a GPU's launch does."""

import contextlib
import gc


@contextlib.contextmanager
def no_cycles_left():
    """The interpreter keeps a launch's tensors in a reference cycle."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_on:
            gc.enable()
