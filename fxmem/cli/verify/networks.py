"""The suite's networks, written with torch alone. Saved measurements depend on them: never change one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def stack(count: int, *layers: Callable[[], nn.Module]) -> nn.Sequential:
    """Return `count` blocks, each with a new instance of every layer."""
    return nn.Sequential(*(nn.Sequential(*(make() for make in layers)) for _ in range(count)))


class Attention(nn.Module):
    """Self-attention with heads of 64, by one kernel or, for None, by the one that torch picks."""

    def __init__(
        self,
        width: int,
        kernel: SDPBackend | None = None,
        *,
        padded: bool = False,
        dropout: float = 0.0,
        heads_per_key: int = 1,
    ) -> None:
        super().__init__()
        self.kernel, self.padded, self.dropout, self.grouped = kernel, padded, dropout, heads_per_key > 1
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = (nn.Linear(width, width // heads_per_key) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (-1, 64)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mask = None
        if self.padded:
            batch, length = x.shape[:2]
            lengths = length - torch.arange(batch, device=x.device).view(batch, 1, 1, 1)
            mask = torch.arange(length, device=x.device) < lengths
        with contextlib.nullcontext() if self.kernel is None else sdpa_kernel(self.kernel):
            mixed = F.scaled_dot_product_attention(
                query, key, value, mask, self.dropout, is_causal=mask is None, enable_gqa=self.grouped
            )
        return self.out(mixed.transpose(1, 2).flatten(2))


class DecoderBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(DecoderBlock(width) for _ in range(depth)))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(ids))).flatten(0, 1)


class Bottleneck(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after, size in (
            (width, width // 4, 1),
            (width // 4, width // 4, 3),
            (width // 4, width, 1),
        ):
            convolution = nn.Conv2d(before, after, size, padding=size // 2, bias=False)
            layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
        self.body = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def residual_network(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(3, width, 7, stride=2, padding=3),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.Sequential(*(Bottleneck(width) for _ in range(depth))),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 10),
    )


class Recurrent(nn.Module):
    def __init__(self, network: nn.RNNBase) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)[0]


class Unrolled(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(width, width)

    def forward(self, x: Tensor) -> Tensor:
        state, outputs = None, []
        for token in x:
            state = self.cell(token, state)
            outputs.append(state[0])
        return torch.stack(outputs)


class Lookup(nn.Module):
    """Rows of a table, taken by `take(table, ids)`."""

    def __init__(self, rows: int, width: int, take: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.table, self.take = nn.Parameter(torch.randn(rows, width)), take

    def forward(self, ids: Tensor) -> Tensor:
        return self.take(self.table, ids).tanh()
