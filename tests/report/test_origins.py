"""A rewritten model's operations are attributed as the original's are."""

import pytest
import torch
from torch import nn

import fxmem
from fxmem.graph import Phase, operation


class Norm(nn.Module):
    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 64), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        return self.down(gate.sin() * up)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(), Gated()

    def forward(self, x):
        return (x + self.mlp(self.norm(x))).tanh()


def sites(model, x, recomputed):
    operations = map(operation, fxmem.analyze(model, x, device="cpu").graph.nodes)
    return {
        (op.site, op.target)
        for op in operations
        if op.reads and op.allocates and op.site.module
        if (op.recomputed if recomputed else op.phase is Phase.FORWARD)
    }


@pytest.mark.parametrize("budget", [None, "80%", "min"])
@pytest.mark.slow(after=1)
def test_operations_keep_their_module_and_line_in_generated_code_and_when_repeated(budget):
    model, x = nn.Sequential(*(Block() for _ in range(4))), torch.randn(2048, 16)
    lean = fxmem.transform(model, x, budget=budget) if budget else fxmem.transform(model)
    original = sites(model, x, recomputed=False)
    assert sites(lean, x, recomputed=False) == original
    repeated = sites(lean, x, recomputed=True)
    assert repeated and repeated <= original
