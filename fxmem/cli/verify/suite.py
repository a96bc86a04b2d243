"""The cases. Saved measurements name them, so a case is never changed: a new one gets a new name.

A file made under one release of torch is checked under others, so each case gets the same kernels in all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torch.nn.attention import SDPBackend

from fxmem.cli.verify import networks
from fxmem.cli.verify.networks import stack
from fxmem.config import Config
from fxmem.devices.catalogue import Card
from fxmem.errors import InputError

Size = Callable[[int, int], int]  # picks a size: the first on a GPU, the second on the CPU
Built = tuple[nn.Module, Tensor, dict[str, Any]]  # a model, its batch, and keywords of the step

_AMPERE = (8, 0)


@dataclass(frozen=True)
class Case:
    """One step. Its sizes keep it within a GPU of 4 GB, and far above the allocator's rounding."""

    name: str
    make: Callable[[Size], Built]
    step: dict[str, Any] = field(default_factory=dict)
    convolutions: bool = False
    capability: tuple[int, int] | None = None  # the lowest that can run it; None: the CPU can too
    planning: dict[str, Any] | None = None  # keywords of `plan`, if the model is transformed

    def build(self, on_card: bool) -> Built:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model, batch, step = self.make(lambda large, small: large if on_card else small)
        # A loss with temporaries of its own would make the peak, and hide the kernel that a case is about.
        return model, batch, {"loss": torch.mean, **step, **self.step}

    def obstacle(self, card: Card | None) -> str | None:
        """Return why the case cannot run on `card`, or on the CPU for None."""
        if self.capability is None:
            return None
        if card is None:
            return "needs a GPU"
        if card.capability < self.capability:
            return "needs compute capability {}.{}".format(*self.capability)
        return None


def _mlp(*extra: Callable[[int], nn.Module]) -> Callable[[Size], Built]:
    """Activations make the peak."""

    def make(n: Size) -> Built:
        width = n(1000, 100)
        layers: list[Any] = [partial(layer, width) for layer in extra] or [nn.GELU]
        return stack(4, lambda: nn.Linear(width, width), *layers), torch.randn(n(10000, 500), width), {}

    return make


def _weights(n: Size) -> Built:
    """The optimizer's step makes the peak."""
    width = n(2500, 300)
    return stack(4, lambda: nn.Linear(width, width), nn.ReLU), torch.randn(16, width), {}


def _convolutions(
    kind: Any, rank: int, *, depthwise: bool = False, **settings: Any
) -> Callable[[Size], Built]:
    def make(n: Size) -> Built:
        width, side = n(64, 16), {1: n(4096, 256), 2: n(64, 16), 3: n(16, 6)}[rank]
        # A stride changes the size at each layer, so two of them are enough.
        count = 2 if "stride" in settings else 4
        scale = {nn.Conv2d: 2 * side, nn.ConvTranspose2d: side // 2}[kind] if "stride" in settings else side
        model = stack(
            count, lambda: kind(width, width, groups=width if depthwise else 1, **settings), nn.ReLU
        )
        return model, torch.randn(n(48, 4), width, *[scale] * rank), {}

    return make


def _residual(n: Size, layout: torch.memory_format = torch.contiguous_format) -> Built:
    batch, side = n(24, 4), n(224, 64)
    model = networks.residual_network(n(256, 64), 4).to(memory_format=layout)  # type: ignore[call-overload]
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=layout)
    return model, images, {"loss": F.cross_entropy, "target": torch.randint(10, (batch,))}


def _attention(kernel: SDPBackend | None, **settings: Any) -> Callable[[Size], Built]:
    def make(n: Size) -> Built:
        width = n(512, 128)
        batch = n(6 if kernel is SDPBackend.MATH else 24, 2)  # the math kernel holds every score
        model = stack(2, lambda: networks.Attention(width, kernel, **settings))
        return model, torch.randn(batch, n(1024, 128), width), {}

    return make


def _recurrent(kind: Any, **settings: Any) -> Callable[[Size], Built]:
    def make(n: Size) -> Built:
        width = n(512, 64)
        model = networks.Recurrent(kind(width, width, num_layers=2, **settings))
        return model, torch.randn(n(128, 16), n(96, 16), width), {}

    return make


def _cells(n: Size) -> Built:
    width = n(512, 64)
    return networks.Unrolled(width), torch.randn(8, n(2048, 64), width), {}


def _lookup(take: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Size], Built]:
    def make(n: Size) -> Built:
        rows = n(30000, 1000)
        return networks.Lookup(rows, n(512, 64), take), torch.randint(rows, (n(65536, 4096),)), {}

    return make


def _gather(table: Tensor, ids: Tensor) -> Tensor:
    return table.gather(0, ids[:, None].expand(-1, table.size(1)))


def _decoder(n: Size) -> Built:
    vocabulary = n(4000, 200)
    ids = torch.randint(vocabulary, (n(16, 4), n(512, 128)))
    model = networks.Decoder(vocabulary, n(512, 64), n(4, 3))
    return model, ids, {"loss": F.cross_entropy, "target": ids.flatten()}


def _scaled_step(model: nn.Module, x: Tensor, optimizer: optim.Optimizer) -> None:
    # At the default scale the first gradients may overflow, and the scaler would skip the optimizer's step.
    scaler = torch.amp.GradScaler("cuda", init_scale=256.0)
    with torch.autocast("cuda", torch.float16):
        loss = model(x).mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def _optimizer(kind: Any, **settings: Any) -> dict[str, Any]:
    return {"optimizer": partial(kind, **settings)}


_Convolved = partial(Case, convolutions=True)
_ANY_CARD = (5, 0)
_FP16, _SCALED = {"dtype": "fp16"}, {"step": _scaled_step, "loss": None}
_FLASH, _EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION

_ALL = (
    Case("linear", _mlp()),
    Case("linear-bf16", _mlp(), {"dtype": "bf16"}, capability=_AMPERE),
    Case("decoder", _decoder),
    Case("decoder-inference", _decoder, {"training": False}),
    Case("decoder-accumulation", _decoder, {"accumulation": 2}),
    _Convolved("conv-3x3", _convolutions(nn.Conv2d, 2, kernel_size=3, padding=1)),
    _Convolved("conv-1x1", _convolutions(nn.Conv2d, 2, kernel_size=1)),
    _Convolved("conv-strided", _convolutions(nn.Conv2d, 2, kernel_size=3, padding=1, stride=2)),
    _Convolved("conv-dilated", _convolutions(nn.Conv2d, 2, kernel_size=3, padding=2, dilation=2)),
    _Convolved("conv-depthwise", _convolutions(nn.Conv2d, 2, depthwise=True, kernel_size=7, padding=3)),
    _Convolved("conv-transposed", _convolutions(nn.ConvTranspose2d, 2, kernel_size=4, padding=1, stride=2)),
    _Convolved("conv-1d", _convolutions(nn.Conv1d, 1, kernel_size=5, padding=2)),
    _Convolved("conv-3d", _convolutions(nn.Conv3d, 3, kernel_size=3, padding=1)),
    _Convolved("conv-residual", _residual),
    _Convolved("conv-channels-last", partial(_residual, layout=torch.channels_last)),
    Case("attention-default", _attention(None)),
    Case("attention-default-fp16", _attention(None), _FP16, capability=_ANY_CARD),
    Case("attention-default-grouped", _attention(None, heads_per_key=2), _FP16, capability=_AMPERE),
    Case("attention-math", _attention(SDPBackend.MATH, dropout=0.125)),
    Case("attention-efficient", _attention(_EFFICIENT), capability=_ANY_CARD),
    Case("attention-efficient-padded", _attention(_EFFICIENT, padded=True), _FP16, capability=_ANY_CARD),
    Case("attention-flash", _attention(_FLASH, dropout=0.125), _FP16, capability=_AMPERE),
    Case("attention-cudnn", _attention(SDPBackend.CUDNN_ATTENTION), _FP16, capability=_AMPERE),
    Case("rnn-lstm", _recurrent(nn.LSTM, batch_first=True)),
    Case("rnn-gru-bidirectional", _recurrent(nn.GRU, bidirectional=True)),
    Case("rnn-tanh", _recurrent(nn.RNN)),
    Case("rnn-lstm-cell", _cells),
    Case("norm-batch", _mlp(nn.BatchNorm1d)),
    Case("norm-layer", _mlp(nn.LayerNorm)),
    Case("norm-rms", _mlp(nn.RMSNorm)),
    Case("norm-group", _mlp(partial(nn.GroupNorm, 10))),
    Case("dropout", _mlp(lambda width: nn.Dropout(0.1))),
    Case("autocast-bf16", _decoder, {"autocast": "bf16"}, capability=_AMPERE),
    Case("autocast-fp16", _decoder, {"autocast": "fp16"}, capability=_ANY_CARD),
    _Convolved("autocast-conv", _residual, {"autocast": "fp16"}, capability=_ANY_CARD),
    Case("grad-scaler", _mlp(), _SCALED, capability=_ANY_CARD),
    Case("grad-scaler-fused", _weights, _SCALED | _optimizer(optim.AdamW, fused=True), capability=_ANY_CARD),
    Case("optimizer-adamw", _weights),
    Case("optimizer-adamw-loop", _weights, _optimizer(optim.AdamW, foreach=False)),
    Case("optimizer-adamw-foreach", _weights, _optimizer(optim.AdamW, foreach=True, amsgrad=True)),
    Case("optimizer-adamw-fused", _weights, _optimizer(optim.AdamW, fused=True)),
    Case(
        "optimizer-adamw-capturable", _weights, _optimizer(optim.AdamW, capturable=True), capability=_ANY_CARD
    ),
    Case("optimizer-sgd", _weights, _optimizer(optim.SGD, momentum=0.9, weight_decay=0.01)),
    Case("optimizer-sgd-fused", _weights, _optimizer(optim.SGD, momentum=0.9, fused=True)),
    Case("optimizer-adafactor", _weights, _optimizer(optim.Adafactor)),
    Case("embedding", _lookup(lambda table, ids: F.embedding(ids, table))),
    Case("index", _lookup(lambda table, ids: table[ids])),
    Case("index-select", _lookup(lambda table, ids: table.index_select(0, ids))),
    Case("index-gather", _lookup(_gather)),
    Case("transformed-lowest", _decoder, planning={"budget": "min"}),
    Case("transformed-budget", _decoder, planning={"budget": "75%"}),
    _Convolved("transformed-conv", _residual, planning={"budget": "min"}),
    Case(
        "transformed-casts",
        _decoder,
        capability=_AMPERE,
        planning={
            "budget": "min",
            "config": Config(use_mixed_precision=True, mixed_precision_dtype=torch.bfloat16),
        },
    ),
)

CASES = {case.name: case for case in _ALL}


def select(words: Sequence[str]) -> list[Case]:
    """Return the cases whose names contain one of `words`, or all of them for none."""
    for word in words:
        if not any(word.lower() in name for name in CASES):
            raise InputError(f"No case's name contains {word!r}. `fxmem verify --list` shows them.")
    return [case for name, case in CASES.items() if not words or any(word.lower() in name for word in words)]
