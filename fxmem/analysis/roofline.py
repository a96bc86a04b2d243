"""How long an operation takes on a device: the slower of its arithmetic and its memory traffic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from fxmem.capture.recorder.graph_builder import Entry, call_at, entries_of, value_of
from fxmem.devices.catalogue import Card
from fxmem.graph import Operation, Phase, operation, operations_of
from fxmem.parallel import Mesh

# Plans must agree between machines, so these are fixed. Only their ratios matter. They are round figures
# for one desktop core pair; docs/reference/benchmarks.md compares the estimates with measured steps.
_CPU_FLOPS, _CPU_BANDWIDTH = 100e9, 10e9
_CALL_SECONDS = 10e-6  # for the host to issue one operation
REGION_SECONDS = 300e-6  # for the host to enter a region, and to set up its recomputation


@dataclass(frozen=True, slots=True)
class Cost:
    """Work and time. FLOPs are those of matmuls, convolutions and attention."""

    flops: int
    seconds: float


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _attention_backward(_: torch.Tensor, *args: Any) -> int:
    return _attention(*args) * 5 // 2  # the scores again, then four matmuls


def _recurrent_layer(sequence: torch.Tensor, first: torch.Tensor, second: torch.Tensor, *_: Any) -> int:
    return 2 * sequence.shape[:-1].numel() * (first.numel() + second.numel())


def _recurrent_stack(sequence: torch.Tensor, weights: list[torch.Tensor], *_: Any) -> int:
    return 2 * sequence.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _grouped_product(left: torch.Tensor, right: torch.Tensor, *_: Any) -> int:
    return 2 * left.numel() * right.shape[-1] // (left.shape[0] if left.dim() > right.dim() else 1)


# Matmuls that torch's own counter leaves out. A recurrent backward does two for each in forward.
_FLOPS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "mkldnn_rnn_layer": _recurrent_layer,
    "mkldnn_rnn_layer_backward": lambda *args: 2 * _recurrent_layer(*args),
    "_cudnn_rnn": _recurrent_stack,
    "_cudnn_rnn_backward": lambda *args: 2 * _recurrent_stack(*args),
    "_grouped_mm": _grouped_product,
    "launch": lambda kernel, written, read, flops: flops,
    "mv": lambda matrix, vector: 2 * matrix.numel(),
    "addmv": lambda bias, matrix, vector: 2 * matrix.numel(),
}


def costs(graph: fx.Graph, card: Card | None) -> list[Cost]:
    """Return the cost of each ATen call in a step graph, in order."""
    if (entries := entries_of(graph)) is not None:
        return costs_of_entries(entries, card)
    return [_cost(node, card) for node in graph.nodes if operation(node).target is not None]


def costs_of_entries(entries: list[Entry], card: Card | None) -> list[Cost]:
    """Cost each operation without the nodes of a graph, and once for all its copies, which share its form."""
    known: dict[int, Cost] = {}
    calls = [(at, entry) for at, entry in enumerate(entries) if entry.operation.target is not None]
    for at, entry in calls:
        if id(entry.form) not in known:
            read, call = map(value_of, dict.fromkeys(entry.sources)), functools.partial(call_at, entries, at)
            known[id(entry.form)] = _cost_of(entry.operation, read, call, card)
    return [known[id(entry.form)] for _, entry in calls]


def step_seconds(graph: fx.Graph, card: Card | None, accumulation: int, mesh: Mesh) -> float:
    """Return the time from one update to the next. A graph holds only the micro-batches that differ."""
    phases = [op.phase for op in operations_of(graph)[0] if op.target is not None]
    seconds = [cost.seconds for cost in costs(graph, card)]
    passes = sum(phase is Phase.BACKWARD for phase, _ in itertools.groupby(phases))
    update = sum(each for each, phase in zip(seconds, phases, strict=True) if phase is Phase.OPTIMIZER)
    if mesh.pipeline > 1:  # each pass is a whole schedule
        passes = min(accumulation, 2)
    return update + (sum(seconds) - update) * max(accumulation / max(passes, 1), 1) * (1 + bubble(mesh))


def bubble(mesh: Mesh) -> float:
    """Return how long a pipeline's stage idles for each second of its work."""
    return (mesh.pipeline - 1) / (mesh.micro_batches or mesh.pipeline)


def _cost(node: fx.Node, card: Card | None) -> Cost:
    def call() -> Any:
        return *fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"]), node.meta["val"]

    return _cost_of(operation(node), (source.meta["val"] for source in node.all_input_nodes), call, card)


def _cost_of(
    effects: Operation, tensors: Iterable[torch.Tensor], call: Callable[[], Any], card: Card | None
) -> Cost:
    """Return the cost of an operation that reads `tensors`. `call()` gives arguments, keywords and result."""
    if not (effects.allocates or effects.writes):
        return Cost(0, _CALL_SECONDS)
    read, packet = list(tensors), effects.target.overloadpacket
    moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in read)
    moved += sum(storage.nbytes for storage in (*effects.allocates, *effects.writes) if storage.counted)
    flops = _flops(packet, *call()) if packet in flop_registry or packet.__name__ in _FLOPS else 0
    if card is None:
        return Cost(flops, _CALL_SECONDS + max(flops / _CPU_FLOPS, moved / _CPU_BANDWIDTH))
    rate = card.fp32_flops
    if flops and read[0].element_size() <= 2:
        rate = card.half_flops
    elif "convolution" in packet.__name__:  # cuDNN uses TF32 by default, and cuBLAS does not
        rate = card.tf32_flops
    return Cost(flops, max(_CALL_SECONDS, flops / rate, moved / card.bandwidth))


def _flops(packet: Any, args: Any, kwargs: Any, result: Any) -> int:
    if packet.__name__ in _FLOPS:
        return _FLOPS[packet.__name__](*args)
    return int(flop_registry[packet](*args, **kwargs, out_val=result))
