"""What the CUDA allocator's counters say that a step took. They are the user's, and are never reset."""

from __future__ import annotations

from collections.abc import Iterable

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)  # a subclass's storage may not be its memory


class AllocatorWatch:
    """Leaves out what the GPU held at the start, but for the `own` tensors."""

    __slots__ = ("_highest", "_peak", "foreign")

    def __init__(self, own: Iterable[torch.Tensor]) -> None:
        count = torch.cuda.device_count() if has_counters() else 0
        self.foreign = {index: _counters(index)[0] for index in range(count)}
        dense = (t for t in own if count and type(t) in _PLAIN and t.is_cuda and t.layout is torch.strided)
        for storage in {id(s): s for s in map(torch.Tensor.untyped_storage, dense)}.values():
            self.foreign[storage.device.index] = max(self.foreign[storage.device.index] - storage.nbytes(), 0)
        self._highest = self._peak = 0

    def start(self, index: int) -> None:
        self._highest, self._peak = _counters(index)

    def read(self, index: int) -> int:
        """Return the most that is known to have been allocated since `start`.

        The peak tells only if it has risen, and not while cuDNN may be trying out its algorithms.
        """
        now, peak = _counters(index)
        has_risen = peak > self._peak and not torch.backends.cudnn.benchmark
        self._highest, self._peak = max(self._highest, peak if has_risen else now), peak
        return self._highest - self.foreign.get(index, 0)


def has_counters() -> bool:
    """An allocator that is plugged in, such as RMM, keeps none."""
    return torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() != "pluggable"


def _counters(index: int) -> tuple[int, int]:
    allocated = torch.cuda.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"]
