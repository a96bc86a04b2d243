"""Losses with kernels of their own (Loss.cpp, LossNLL2d.cpp, LossCTC.cpp)."""

from __future__ import annotations

import torch
from torch import Tensor

from fxmem.devices.cpu.elementwise import iterated
from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import HALVES, copied, empty, nbytes

_NONE, _MEAN = 0, 1  # at::Reduction


def _elements(call: OpCall) -> int:
    return torch.broadcast_shapes(call.first.shape, call.target.shape).numel()


def _mean_in_fp32(call: OpCall) -> int:
    return 4 * _elements(call) * (call.reduction == _MEAN and call.result.dtype in HALVES)


@CPU.outputs_of("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "soft_margin_loss")
def _shrunk_outputs(call: OpCall) -> Tensor:
    """These resize the elementwise losses to a scalar, so the scalar keeps their whole storage."""
    dtype = torch.result_type(call.first, call.target)
    losses = iterated(dtype, call.first, call.target)
    return losses if call.reduction == _NONE else losses.as_strided((), ())


@CPU.scratch_of("mse_loss", "smooth_l1_loss", "huber_loss")
def _reduced_from_a_copy(call: OpCall) -> int:
    dtype = call.result.dtype
    casts = sum(nbytes(t, dtype) for t in (call.first, call.target) if t.dtype != dtype)
    if call.reduction == _NONE:
        return casts
    return casts + _elements(call) * dtype.itemsize + _mean_in_fp32(call)


CPU.scratch_of("binary_cross_entropy", "soft_margin_loss")(_mean_in_fp32)


@CPU.outputs_of("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward")
def _contiguous_gradient(call: OpCall) -> Tensor:
    return empty(call.self.shape, call.self.dtype)


@CPU.scratch_of("smooth_l1_loss_backward", "huber_loss_backward")
def _straight_into_the_gradient(call: OpCall) -> int:
    return 0


@CPU.scratch_of("soft_margin_loss_backward")
def _soft_margin_backward(call: OpCall) -> int:
    return 2 * nbytes(call.result)


@CPU.outputs_of("binary_cross_entropy_backward")
def _gradient_like_input(call: OpCall) -> Tensor:
    return torch.empty_like(call.self)


@CPU.scratch_of("nll_loss_forward", "nll_loss2d_forward")
def _likelihood(call: OpCall) -> int:
    unreduced = call.reduction == _NONE and call.first.dim() > 1
    return 0 if unreduced else copied(call.first, call.target)


@CPU.outputs_of("_ctc_loss_backward")
def _ctc_gradient(call: OpCall) -> Tensor:
    return empty(call.log_probs.shape, call.log_probs.dtype)


@CPU.scratch_of("_ctc_loss_backward")
def _ctc_backward(call: OpCall) -> int:
    return nbytes(call.log_alpha)  # the backward variables
