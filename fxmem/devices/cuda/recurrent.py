"""cuDNN's recurrent networks (native/cudnn/RNN.cpp), and the fused cells."""

from __future__ import annotations

from typing import Any

import torch

from fxmem._utils.units import MIB
from fxmem.devices.catalogue import Card
from fxmem.devices.cuda.rules import Call, OutputRule, ScratchRule, copy_of, empty, like, scratch, size_of
from fxmem.graph import Scratch

MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}  # cudnnRNNMode_t

_GATES = {0: 1, 1: 1, 2: 4, 3: 3}
# Hidden vectors that a layer keeps for each token: an LSTM's gates and cell, both halves of a GRU's gates.
# With the outputs between layers, they are in the ratio of the reserve sizes in pytorch/pytorch#2895.
_KEPT = {0: 1, 1: 1, 2: 5, 3: 6}


def _time_first(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1) if call.batch_first and not call.batch_sizes else tensor


def _layer_bytes(call: Call) -> int:
    """Return the size of one hidden vector for each token and direction."""
    tokens = call.input.numel() // call.input.size(-1)
    return tokens * call.hidden_size * (1 + call.bidirectional) * call.input.element_size()


def _outputs(call: Call) -> Any:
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


def _workspace(call: Call, *copies: int) -> Scratch:
    """The gates of a whole layer come from one matrix product, with the weights repacked for it."""
    gates = _GATES[call.mode] * _layer_bytes(call)
    weights = sum(size_of(weight) for weight in call.weight)
    return scratch(
        copy_of(_time_first(call, call.input)),
        *copies,
        gates + weights,
        # Layers may overlap in time, each with gates and outputs of its own; cuBLAS needs its buffer too.
        unknown=(gates + 2 * _layer_bytes(call)) * call.num_layers + weights + 32 * MIB,
        reason="cuDNN does not document the workspace of a recurrent network",
    )


def _backward_outputs(call: Call) -> Any:
    grad_input = _time_first(call, like(_time_first(call, call.input)))
    grad_weights: list[torch.Tensor] = []
    if call.output_mask[3]:
        sizes = [weight.numel() for weight in call.weight]
        pieces = empty((sum(sizes),), call.weight[0].dtype).split(sizes)
        grad_weights = [piece.view(weight.shape) for piece, weight in zip(pieces, call.weight, strict=True)]
    return grad_input, like(call.hx), None if call.cx is None else like(call.cx), grad_weights


def _backward(card: Card, call: Call, outputs: Any) -> Scratch:
    grad = call.grad_output
    zeros = size_of(call.output) if grad is None else 0
    relaid = copy_of(_time_first(call, like(call.output) if grad is None else grad))
    states = size_of(call.hx) * (call.grad_hy is None), size_of(call.cx) * (call.grad_cy is None)
    return _workspace(call, zeros, *states, relaid)


def _gates(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return empty((tensor.size(0), tensor.size(1) * count), tensor.dtype)


def _lstm_cell_backward_outputs(call: Call) -> Any:
    bias = empty((call.workspace.size(1),), call.workspace.dtype) if call.has_bias else None
    return like(call.workspace), like(call.cx), bias


def _gru_cell_backward_outputs(call: Call) -> Any:
    grad = call.grad_hy
    biases = [empty((grad.size(1) * 3,), grad.dtype) if call.has_bias else None for _ in range(2)]
    return _gates(grad, 3), _gates(grad, 3), like(grad), *biases


OUTPUTS: dict[str, OutputRule] = {
    "_cudnn_rnn": _outputs,
    "_cudnn_rnn_backward": _backward_outputs,
    "_thnn_fused_lstm_cell": lambda call: (like(call.cx), like(call.cx), like(call.input_gates)),
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward_outputs,
    "_thnn_fused_gru_cell": lambda call: (like(call.hx), _gates(call.hx, 5)),
    "_thnn_fused_gru_cell_backward": _gru_cell_backward_outputs,
}

SCRATCH: dict[str, ScratchRule] = {
    "_cudnn_rnn": lambda card, call, outputs: _workspace(call),
    "_cudnn_rnn_backward": _backward,
}
