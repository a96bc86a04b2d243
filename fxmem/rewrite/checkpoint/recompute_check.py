"""The last guard of a region: did its recomputation read and make what its forward did?

It compares exact checksums of the inputs and weights, and a few values of the saved tensors. On a GPU both go
to the host without a wait, and are compared when backward ends.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from fxmem._torch import autograd as private
from fxmem._torch.cuda import no_function_modes
from fxmem._torch.rewrite import without_dispatch
from fxmem.rewrite.state.uncounted import Checksums, unobserved

_ACROSS, _DOWN = 8, 4  # values along the last dimension, and along the second
_EPSILONS = {
    dtype: torch.finfo(dtype).eps for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
}


Values = list[float] | torch.Tensor  # a tensor on the host that a GPU may still be filling


def sample(tensor: torch.Tensor) -> Values | None:
    """Return some values, or None if this tensor's need not be the same twice.

    A kernel's workspace needs no gradient, and is not initialised. Nor are the rows that pad a buffer, which
    come last, so the values are of the first row.
    """
    if type(tensor) is not torch.Tensor or not tensor.requires_grad or tensor.dtype not in _EPSILONS:
        return None
    with no_function_modes(), without_dispatch():
        is_dense = not tensor.is_nested and tensor.layout is torch.strided
        if not is_dense or not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
            return None
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        sizes, strides = tuple(tensor.shape) or (1,), tensor.stride() or (1,)
        across = min(sizes[-1], _ACROSS)
        down = min(sizes[1], _DOWN) if len(sizes) > 2 else 1
        steps = sizes[1] // down * strides[1] if down > 1 else 0, sizes[-1] // across * strides[-1]
        picked = tensor.detach().as_strided((down, across), steps)
        if picked.is_cuda:
            return picked.to("cpu", non_blocking=True)
        return [value for row in picked.tolist() for value in row]


def rounding_of(tensor: torch.Tensor) -> float:
    """Return the relative precision of the arithmetic behind a tensor."""
    if tensor.is_cuda and tensor.dtype is torch.float32:
        return _EPSILONS[torch.float16]  # TF32 has as many digits
    return _EPSILONS.get(tensor.dtype, 0.0)


class Comparisons:
    """Makes each comparison at once if its values are on the host, and otherwise when backward ends."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[[], bool], Callable[[], Exception]]] = []
        self._devices: set[torch.device] = set()

    def of_checksums(self, then: Checksums, now: Checksums, error: Callable[[], Exception]) -> None:
        self._add(partial(then.agree, now), now.devices, error)

    def of_sample(
        self, then: Values, tensor: torch.Tensor, rounding: float, error: Callable[[], Exception]
    ) -> None:
        if (now := sample(tensor)) is not None:
            devices = set() if isinstance(now, list) else {tensor.device}
            self._add(lambda: agree(_listed(then), _listed(now), rounding), devices, error)

    def _add(
        self, holds: Callable[[], bool], devices: set[torch.device], error: Callable[[], Exception]
    ) -> None:
        if devices:
            self._waiting.append((holds, error))
            self._devices |= devices
        elif not holds():
            raise error()

    def finish(self) -> None:
        if self._waiting and private.current_backward() != -1:
            private.after_backward(self._make)
        else:
            self._make()

    def _make(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)
        with unobserved():
            for holds, error in self._waiting:
                if not holds():
                    raise error()


def _listed(values: Values) -> list[float]:
    return values if isinstance(values, list) else values.flatten().tolist()


def agree(first: list[float], second: list[float], rounding: float) -> bool:
    """Are half of the digits the same? Kernels that add in any order change the last ones."""
    if first == second:
        return True
    pairs = [pair for pair in zip(first, second, strict=True) if all(map(math.isfinite, pair))]
    allowed = math.sqrt(rounding) * max((abs(value) for pair in pairs for value in pair), default=0.0)
    return all(abs(one - other) <= allowed for one, other in pairs)
