"""A few values of each tensor that a region saves, to tell whether its repetition made the same ones."""

from __future__ import annotations

import math

import torch

from fxmem._torch.rewrite import without_dispatch, without_function_modes

_ACROSS, _DOWN = 8, 4  # values along the last dimension, and along the second
_EPSILONS = {
    dtype: torch.finfo(dtype).eps for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
}


def sample(tensor: torch.Tensor) -> list[float] | None:
    """Return some values, or None if this tensor's need not be the same twice.

    A kernel's workspace needs no gradient, and the rows that pad a buffer come last. Neither is initialised.
    """
    is_plain = type(tensor) is torch.Tensor and tensor.requires_grad and tensor.dtype in _EPSILONS
    if not is_plain or tensor.is_nested or tensor.layout is not torch.strided:
        return None
    with without_function_modes(), without_dispatch():
        if not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
            return None
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        sizes, strides = tuple(tensor.shape) or (1,), tensor.stride() or (1,)
        across = min(sizes[-1], _ACROSS)
        down = min(sizes[1], _DOWN) if len(sizes) > 2 else 1
        steps = sizes[1] // down * strides[1] if down > 1 else 0, sizes[-1] // across * strides[-1]
        return [value for row in tensor.detach().as_strided((down, across), steps).tolist() for value in row]


def rounding_of(tensor: torch.Tensor) -> float:
    """Return the relative precision of the arithmetic behind a tensor."""
    if tensor.is_cuda and tensor.dtype is torch.float32:
        return _EPSILONS[torch.float16]  # TF32 has as many digits
    return _EPSILONS.get(tensor.dtype, 0.0)


def agree(first: list[float], second: list[float], rounding: float) -> bool:
    """Are half of the digits the same? Kernels that add in any order change the last ones."""
    if first == second:
        return True
    pairs = [pair for pair in zip(first, second, strict=True) if all(map(math.isfinite, pair))]
    allowed = math.sqrt(rounding) * max((abs(value) for pair in pairs for value in pair), default=0.0)
    return all(abs(one - other) <= allowed for one, other in pairs)
