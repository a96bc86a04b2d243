"""A model whose batch holds text. Stored plans were made for it, so its code stays as it is."""

import torch
import torch.nn.functional as F
from torch import nn


class Reader(nn.Module):
    """Its regions can only be runs of its own forward, which so has to be traced."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, batch, mode):
        x = batch["features"]
        for layer in self.layers:
            x = F.gelu(layer(x))
            x = x.tanh() if mode == "bounded" else x.sin()
        return x


def reader_batch(rows=2048, note="a private remark", key="patient4711"):
    return {"features": torch.randn(rows, 8), "note": [note], key: torch.zeros(rows)}, "bounded"
