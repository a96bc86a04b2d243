"""CPU equivalents of the operations that only CUDA has, for a step that reads what they compute.

Each returns the leading outputs, which the program sees. The others are the kernel's own, and only their
number is kept. Dropout is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from fxmem.devices.cuda.recurrent import MODES
from fxmem.devices.registry import OpCall

aten = torch.ops.aten

_MOST_OUTPUTS = 9  # those of flash attention


def _attention(call: OpCall) -> list[torch.Tensor]:
    mask = getattr(call, "attn_bias", None)
    settings = {"is_causal": call.is_causal, "scale": call.scale, "enable_gqa": True}
    return [scaled_dot_product_attention(call.query, call.key, call.value, mask, **settings)]


def _flash_attention(call: OpCall) -> list[torch.Tensor]:
    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        query, key, value = (tensor.transpose(-3, -2) for tensor in tensors)
        settings = {"is_causal": call.is_causal, "scale": call.scale, "enable_gqa": True}
        return scaled_dot_product_attention(query, key, value, **settings).transpose(-3, -2)

    if call.cum_seq_q is None:
        return [attend(call.query, call.key, call.value)]
    rows, columns = call.cum_seq_q.diff().tolist(), call.cum_seq_k.diff().tolist()
    return [
        torch.cat([*map(attend, call.query.split(rows), call.key.split(columns), call.value.split(columns))])
    ]


def _batch_norm(call: OpCall) -> list[torch.Tensor]:
    tensors = call.input, call.weight, call.bias, call.running_mean, call.running_var
    return [*torch.native_batch_norm(*tensors, call.training, call.exponential_average_factor, call.epsilon)]


def _recurrent(call: OpCall) -> list[torch.Tensor]:
    network = getattr(torch, next(name for name, mode in MODES.items() if mode == call.mode))
    state = call.hx if call.cx is None else (call.hx, call.cx)
    settings = call.weight, call.weight_stride0 > 3, call.num_layers, 0.0, False, call.bidirectional
    if call.batch_sizes:
        return [*network(call.input, torch.tensor(call.batch_sizes, device="cpu"), state, *settings)]
    return [*network(call.input, state, *settings, call.batch_first)]


def _biased(call: OpCall) -> tuple[torch.Tensor, torch.Tensor]:
    if call.input_bias is None:
        return call.input_gates, call.hidden_gates
    return call.input_gates + call.input_bias, call.hidden_gates + call.hidden_bias


def _lstm_cell(call: OpCall) -> list[torch.Tensor]:
    admit, forget, candidate, emit = torch.add(*_biased(call)).chunk(4, dim=1)
    cell = forget.sigmoid() * call.cx + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru_cell(call: OpCall) -> list[torch.Tensor]:
    given, carried = (gates.chunk(3, dim=1) for gates in _biased(call))
    reset, keep = (given[0] + carried[0]).sigmoid(), (given[1] + carried[1]).sigmoid()
    return [torch.lerp((given[2] + reset * carried[2]).tanh(), call.hx, keep)]


def _widened(call: OpCall) -> torch.Tensor:
    return call.self.float() if call.half_to_float else call.self


_EQUIVALENTS: dict[Any, Callable[[OpCall], list[torch.Tensor]]] = {
    aten._scaled_dot_product_flash_attention.default: _attention,
    aten._scaled_dot_product_efficient_attention.default: _attention,
    aten._scaled_dot_product_cudnn_attention.default: _attention,
    aten._flash_attention_forward.default: _flash_attention,
    aten.cudnn_batch_norm.default: _batch_norm,
    aten._cudnn_rnn.default: _recurrent,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._softmax.default: lambda call: [_widened(call).softmax(call.dim)],
    aten._log_softmax.default: lambda call: [_widened(call).log_softmax(call.dim)],
}


def run_on_host(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor] | None:
    """Return the tensor results of `op` for real CPU arguments, or None if the CPU's own kernel will do."""
    if op not in _EQUIVALENTS:
        return None
    results = _EQUIVALENTS[op](OpCall(op, args, kwargs))
    return results + [torch.zeros(0, device="cpu")] * (_MOST_OUTPUTS - len(results))
