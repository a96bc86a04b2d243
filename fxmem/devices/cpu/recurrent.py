"""One direction of one LSTM layer in oneDNN (mkldnn/RNN.cpp; oneDNN's cpu/rnn/rnn_utils.hpp).

Other recurrent layers are made of ordinary operations on the CPU.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fxmem.devices.cpu.onednn.scratchpads import PAGE, booked
from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import copied, empty, nbytes, round_up
from fxmem.graph import Scratch

_GATES = 4
_COST_MODEL = "oneDNN's cost model sizes the buffers of a 16-bit LSTM"


def _row(width: int, itemsize: int) -> int:
    """Bytes in a row: whole cache lines, and one more where rows would alias in the cache."""
    line = 64 // itemsize
    padded = round_up(width, line)
    return (padded + line * (padded % 256 == 0)) * itemsize


def _workspace(call: OpCall, training: bool) -> int:
    steps, batch, features = call.input.shape
    hidden, itemsize = call.hidden_size, call.input.itemsize
    widest = max(features, hidden)
    states = 2 * (steps + 1) * batch  # of this layer and the one below, with the initial ones
    regions = [states * _row(widest, itemsize), states * hidden * call.cx_.itemsize]
    if training:
        regions += [steps * batch * _row(_GATES * hidden, itemsize), steps * batch * _row(hidden, itemsize)]
        regions += [states * _row(widest, 4)] * 2 + [states * hidden * 4]
    return sum(round_up(region, PAGE) for region in regions)


def _scratchpad(call: OpCall, steps_at_once: int, training: bool = True, gate_bytes: int = 4) -> int:
    batch, hidden = call.input.size(1), call.hidden_size
    gates = steps_at_once * batch * _row(_GATES * hidden, gate_bytes)
    regions = (gates, batch * _row(hidden, call.input.itemsize), training * batch * _row(hidden, 4))
    return booked(sum(round_up(region, PAGE) for region in regions), PAGE)


def _gate_major(call: OpCall, itemsize: int) -> int:
    """Both weight matrices, reordered so that each input feature has a row."""
    return (call.input.size(2) + call.hidden_size) * _row(_GATES * call.hidden_size, itemsize)


def _in_panels(call: OpCall) -> bool:
    return call.input.itemsize == 2 and not call.machine.emulates_bf16


def _paired(rows: int, columns: int) -> int:
    """One 16-bit weight matrix in panels of 32 columns, whose rows come in pairs (rnn_brgemm_utils.cpp)."""
    return _GATES * round_up(rows, 2) * round_up(columns, 32) * 2


def _with_tiles(call: OpCall, extra: int) -> int | Scratch:
    """AMX gives each thread a block of fp32 sums, and may double its block of gates."""
    if not call.machine.amx:
        return extra
    tallest = max(*call.input.shape, call.hidden_size)
    unknown = call.machine.threads * (4 * 64 * tallest + 64 * round_up(call.input.size(1), 2) + PAGE)
    return Scratch((extra,), unknown, _COST_MODEL)


def _with_packed_weights(call: OpCall, extra: int) -> Scratch:
    """Emulated bf16 packs both matrices again, with columns that were seen padded to 1,024 elements."""
    depth = sum(round_up(rows, 1024) + 64 for rows in (call.input.size(2), call.hidden_size))
    unknown = 2 * depth * (round_up(_GATES * call.hidden_size, 64) + 64 * call.machine.threads)
    return Scratch((extra,), unknown, _COST_MODEL)


@CPU.outputs_of("mkldnn_rnn_layer")
def _forward_outputs(call: OpCall) -> tuple[Tensor | None, ...]:
    steps, batch, _ = call.input.shape
    return (
        empty((steps, batch, call.hidden_size), call.input.dtype),
        empty(call.hx_.shape, call.hx_.dtype),
        empty(call.cx_.shape, call.cx_.dtype),
        empty((_workspace(call, training=True),), torch.uint8) if torch.is_grad_enabled() else None,
    )


@CPU.scratch_of("mkldnn_rnn_layer")
def _forward(call: OpCall) -> int | Scratch:
    steps, batch, features = call.input.shape
    hidden, itemsize, training = call.hidden_size, call.input.itemsize, call.result[3] is not None
    bias = _GATES * hidden * itemsize
    if _in_panels(call):
        weights = _paired(features, hidden) + _paired(hidden, hidden)
        states = 0 if training else _workspace(call, training=False)
        return _with_tiles(
            call, bias + weights + states + _scratchpad(call, steps if batch == 1 else 1, training)
        )
    if not training:
        # Inference goes through panels of weights, with its states in the scratchpad.
        panels = _GATES * round_up(hidden, 32 if batch == 1 else 2 * call.machine.lanes)
        weights = (features + hidden) * panels * itemsize
        held = bias + weights + _workspace(call, training=False)
        if itemsize == 2:
            return _with_packed_weights(call, held + _scratchpad(call, steps if batch < 128 else 1, False))
        return held + _scratchpad(call, steps if batch == 1 else 1, False)
    return bias + _gate_major(call, itemsize) + _scratchpad(call, steps if batch < 128 else 1)


@CPU.outputs_of("mkldnn_rnn_layer_backward")
def _backward_outputs(call: OpCall) -> tuple[Tensor, ...]:
    bias = (_GATES * call.hidden_size,)
    shapes = (
        call.input.shape,
        call.weight1.shape,
        call.weight2.shape,
        bias,
        bias,
        call.hx_.shape,
        call.cx_tmp.shape,
    )
    return tuple(empty(shape, torch.float32) for shape in shapes)


@CPU.scratch_of("mkldnn_rnn_layer_backward")
def _backward(call: OpCall) -> int | Scratch:
    steps, batch, features = call.input.shape
    hidden, itemsize = call.hidden_size, call.input.itemsize
    gradients = 0
    for given, like in (
        (call.grad_output, call.output),
        (call.grad_hy, call.hx_),
        (call.grad_cy, call.cx_tmp),
    ):
        gradients += nbytes(like) if given is None else copied(given)
        gradients += nbytes(like, torch.float32) * (itemsize < 4)
    held = gradients + _gate_major(call, 4) + _GATES * hidden * itemsize
    if _in_panels(call):
        threads, pairs = call.machine.threads, round_up(batch, 2)
        weights = _paired(hidden, features) + _paired(hidden, hidden)
        transposed = 2 * pairs * (features + hidden) * (threads if batch == 1 else 1)
        blocks = transposed + 64 * threads * pairs
        return _with_tiles(call, held + weights + blocks + _scratchpad(call, 1, gate_bytes=2))
    # ideep reorders nothing that is already as oneDNN wants it.
    rows = [
        _row(width, itemsize) for width in (features, hidden) if _row(width, itemsize) != width * itemsize
    ]
    return held + _GATES * hidden * sum(rows) + _scratchpad(call, steps, gate_bytes=itemsize)
