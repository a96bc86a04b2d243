"""A kernel launch that bypasses the dispatcher, as an operation of the step."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxmem._torch import cuda as private
from fxmem._torch.operators import has_own_dispatch
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import CaptureError
from fxmem.graph import NO_SCRATCH, Category, Scratch

# Like the launch itself, it moves no version counter. Only a capture answers it: no device has a kernel.
torch.library.define("fxmem::launch", "(str kernel, Tensor(a!)[] written, Tensor[] read, int flops) -> ()")
torch.library.register_fake("fxmem::launch", lambda *args: None)


def check_plain(kernel: str, tensors: Sequence[torch.Tensor]) -> None:
    """Refuse what has no memory of its own. That also keeps a kernel's stand-in out of a traced graph."""
    for kind in map(type, tensors):
        if kind is not StandIn and has_own_dispatch(kind):
            raise TypeError(f"{kernel} takes plain tensors, not a {kind.__module__}.{kind.__name__}.")


def launch(
    recorder: Recorder,
    kernel: str,
    written: Sequence[torch.Tensor],
    read: Sequence[torch.Tensor],
    scratch: Scratch = NO_SCRATCH,
    flops: int = 0,
) -> None:
    """Record a kernel that allocates no tensor, and leaves unknown values in `written`."""
    tensors = [*written, *read]
    check_plain(kernel, tensors)
    with private.no_function_modes(), private.below_autograd():
        if not tensors or (recorder.busy and all(tensor.is_meta for tensor in tensors)):
            return  # the second is an operation's fake kernel
        if recorder.busy:
            raise CaptureError(f"The step reads a value that {kernel} computes, which fxmem cannot run.")
        torch.ops.fxmem.launch.default(kernel, list(written), list(read), flops)
    recorder.tracker.last.scratch = scratch
    for tensor in written:
        allocation = recorder.handle_of(tensor).allocation
        if allocation.storage.category is not Category.PARAMETERS:
            allocation.value = None
