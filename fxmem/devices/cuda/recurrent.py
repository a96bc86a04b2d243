"""cuDNN's recurrent networks (native/cudnn/RNN.cpp), and the fused cells."""

from __future__ import annotations

from typing import Any

import torch

from fxmem._utils.units import MIB
from fxmem.devices.registry import CUDA, OpCall, scratch
from fxmem.devices.sizes import copied, empty, like, nbytes
from fxmem.graph import Scratch

MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}  # cudnnRNNMode_t

_GATES = {0: 1, 1: 1, 2: 4, 3: 3}
# Hidden vectors that a layer keeps for each token: an LSTM's gates and cell, both halves of a GRU's gates.
# With the outputs between layers, they are in the ratio of the reserve sizes in pytorch/pytorch#2895.
_KEPT = {0: 1, 1: 1, 2: 5, 3: 6}


def _time_first(call: OpCall, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1) if call.batch_first and not call.batch_sizes else tensor


def _layer_bytes(call: OpCall) -> int:
    """Return the size of one hidden vector for each token and direction."""
    tokens = call.input.numel() // call.input.size(-1)
    return tokens * call.hidden_size * (1 + call.bidirectional) * call.input.element_size()


@CUDA.outputs_of("_cudnn_rnn")
def _outputs(call: OpCall) -> Any:
    width = (call.proj_size or call.hidden_size) * (1 + call.bidirectional)
    output = empty((*_time_first(call, call.input).shape[:-1], width), call.input.dtype)
    between = (call.num_layers - 1) * (2 if call.dropout else 1)  # with dropout, before it and after
    kept = call.num_layers * (_KEPT[call.mode] + bool(call.proj_size)) + between
    return (
        _time_first(call, output),
        like(call.hx),
        empty((0,), call.hx.dtype) if call.cx is None else like(call.cx),
        empty((kept * _layer_bytes(call) if call.train else 0,), torch.uint8),
        # `flatten_parameters()` has made the weights one buffer, so cuDNN needs no copy of them.
        empty((0,), call.input.dtype),
    )


def _workspace(call: OpCall, *copies: int) -> Scratch:
    """The gates of a whole layer come from one matrix product, with the weights repacked for it."""
    gates = _GATES[call.mode] * _layer_bytes(call)
    weights = sum(nbytes(weight) for weight in call.weight)
    return scratch(
        copied(_time_first(call, call.input)),
        *copies,
        gates + weights,
        # Layers may overlap in time, each with gates and outputs of its own; cuBLAS needs its buffer too.
        unknown=(gates + 2 * _layer_bytes(call)) * call.num_layers + weights + 32 * MIB,
        reason="cuDNN does not document the workspace of a recurrent network",
    )


@CUDA.outputs_of("_cudnn_rnn_backward")
def _backward_outputs(call: OpCall) -> Any:
    grad_input = _time_first(call, like(_time_first(call, call.input)))
    grad_weights: list[torch.Tensor] = []
    if call.output_mask[3]:
        sizes = [weight.numel() for weight in call.weight]
        pieces = empty((sum(sizes),), call.weight[0].dtype).split(sizes)
        grad_weights = [piece.view(weight.shape) for piece, weight in zip(pieces, call.weight, strict=True)]
    return grad_input, like(call.hx), None if call.cx is None else like(call.cx), grad_weights


@CUDA.scratch_of("_cudnn_rnn_backward")
def _backward(call: OpCall) -> Scratch:
    grad = call.grad_output
    zeros = nbytes(call.output) if grad is None else 0
    relaid = copied(_time_first(call, like(call.output) if grad is None else grad))
    states = nbytes(call.hx) * (call.grad_hy is None), nbytes(call.cx) * (call.grad_cy is None)
    return _workspace(call, zeros, *states, relaid)


def _gates(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return empty((tensor.size(0), tensor.size(1) * count), tensor.dtype)


@CUDA.outputs_of("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward_outputs(call: OpCall) -> Any:
    bias = empty((call.workspace.size(1),), call.workspace.dtype) if call.has_bias else None
    return like(call.workspace), like(call.cx), bias


@CUDA.outputs_of("_thnn_fused_gru_cell_backward")
def _gru_cell_backward_outputs(call: OpCall) -> Any:
    grad = call.grad_hy
    biases = [empty((grad.size(1) * 3,), grad.dtype) if call.has_bias else None for _ in range(2)]
    return _gates(grad, 3), _gates(grad, 3), like(grad), *biases


CUDA.outputs_of("_thnn_fused_lstm_cell")(lambda call: (like(call.cx), like(call.cx), like(call.input_gates)))
CUDA.outputs_of("_thnn_fused_gru_cell")(lambda call: (like(call.hx), _gates(call.hx, 5)))
CUDA.scratch_of("_cudnn_rnn")(lambda call: _workspace(call))
