"""Copies between a GPU and the host that run beside its computation.

All device memory is allocated on the stream that computes, and that stream waits for a copy before the
copy's tensor is let go. torch's note on `Tensor.record_stream` gives this as the other safe way. With
`record_stream` the allocator would reuse a block only once the host sees its copy done, so the reserved
memory would depend on timing. Here it depends on the order of the calls alone, which a capture records.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable

import torch

from fxmem.capture.tensors.standin import StandIn


def has_streams(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, StandIn) and tensor.is_cuda


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for both directions, so that a copy back comes after the copy out."""
    return torch.cuda.Stream(device)


class Transfer:
    """Copies out of one tensor on the device, or into it. It is held for as long as they may run."""

    _done: torch.cuda.Event | None = None

    def __init__(self, tensor: torch.Tensor, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Queue a copy for each target and source."""
        self._tensor = tensor
        with contextlib.ExitStack() as stack:
            # A CUDA graph's capture must not end while a copy is in flight.
            if has_streams(tensor) and not torch.cuda.is_current_stream_capturing():
                self._home, side = torch.cuda.current_stream(tensor.device), side_stream(tensor.device)
                # Kernels may have yet to write a source, or to finish with a target's earlier owner.
                side.wait_stream(self._home)
                self._done = torch.cuda.Event()
                stack.callback(self._done.record, side)  # after an error too
                stack.enter_context(torch.cuda.stream(side))
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def result(self) -> torch.Tensor:
        """Return the tensor, for the current stream to read or write. The host does not wait."""
        if self._done is not None:
            current = torch.cuda.current_stream(self._tensor.device)
            current.wait_event(self._done)
            if current != self._home:
                self._tensor.record_stream(current)
        return self._tensor

    def __del__(self) -> None:
        # The allocator is about to give the memory to this stream's next tensor.
        if self._done is not None:
            self._home.wait_event(self._done)
