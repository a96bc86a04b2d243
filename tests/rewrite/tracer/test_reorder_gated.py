import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from fxmem.recipes import Region
from fxmem.rewrite import apply
from tests.random_models import assert_trains_alike
from tests.rewrite.rewriting import look


class Gated(nn.Module):
    def __init__(self, combine=torch.mul):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 64), nn.Linear(8, 64), nn.Linear(64, 8)
        self.combine = combine

    def forward(self, x):
        return x + self.down(self.combine(F.silu(self.gate(x)), self.up(x)))


def overwrite_up(activated, up):
    return up.add_(activated).sin()


def test_a_gated_layer_drops_its_activation_without_repeating_a_product():
    model, x = nn.Sequential(*(Gated() for _ in range(4))), torch.randn(4096, 8)
    plan = fxmem.plan(model, x, config=fxmem.Config(mode="conservative"), device="cpu")
    assert plan.extra_flops == 0
    assert max(region.saved_bytes for region in plan.regions) == 2 * 4096 * 64 * 4


@pytest.mark.parametrize("combine", [torch.mul, overwrite_up])
def test_every_region_of_the_reordered_graph_trains_alike(combine):
    model, x = nn.Sequential(Gated(combine), Gated(combine)), torch.randn(5, 8)
    found = look(model, x)
    graph = found.graphs["1"]
    assert [node.text for node in graph.nodes[:3]] == ["gate", "up", "silu"]
    assert graph.allows(2, 4) == (combine is torch.mul)
    for span in itertools.combinations(range(len(graph.nodes) + 1), 2):
        if graph.allows(*span):
            lean = apply(copy.deepcopy(model), found.recipe([Region("1", span)]))
            assert_trains_alike(lean, copy.deepcopy(model), [x, x])
