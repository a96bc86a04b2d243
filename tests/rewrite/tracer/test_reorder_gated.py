import copy
import itertools
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxmem
from fxmem.recipes import Region
from fxmem.rewrite import apply
from tests.random_models import assert_trains_alike
from tests.rewrite.rewriting import look, span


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
    for ends in itertools.combinations(range(len(graph.nodes) + 1), 2):
        if graph.allows(*ends):
            lean = apply(copy.deepcopy(model), found.recipe([Region("1", ends)]))
            assert_trains_alike(lean, copy.deepcopy(model), [x, x])


class Adapted(nn.Module):
    def __init__(self, before, after, inplace):
        super().__init__()
        self.base, self.drop = nn.Linear(before, after).requires_grad_(False), nn.Dropout(0.1, inplace)
        self.a, self.b = nn.Linear(before, 2), nn.Linear(2, after)

    def forward(self, x):
        return self.base(x) + self.b(self.a(self.drop(x))) * 2.0


def adapted(combine=torch.mul, inplace=False):
    model = nn.Sequential(Gated(combine), Gated(combine))
    for block in model:
        block.spare = nn.Identity()  # or it would be a stack, and its three layers the blocks
        block.gate, block.up, block.down = (
            Adapted(8, 64, False),
            Adapted(8, 64, False),
            Adapted(64, 8, inplace),
        )
    return model


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def test_an_adapted_layer_drops_its_input_without_repeating_its_base():
    model, x = adapted(), torch.randn(5, 8)
    found = look(model, x)
    region = Region("1", span(found.graphs["1"], "silu", "down.a"))
    assert flops(apply(model, found.recipe([region])), x) == flops(model, x)


@pytest.mark.parametrize("combine", [torch.mul, overwrite_up])
def test_regions_among_moved_adapters_train_alike(combine):
    model, x = adapted(combine), torch.randn(5, 8)
    found = look(model, x)
    graph = found.graphs["1"]
    first, last = span(graph, "up: add", "down.base")
    assert graph.allows(first + 1, last) == (combine is torch.mul)
    allowed = [ends for ends in itertools.combinations(range(first - 1, last + 1), 2) if graph.allows(*ends)]
    for ends in random.Random(0).sample(allowed, 8):
        lean = apply(copy.deepcopy(model), found.recipe([Region("1", ends)]))
        assert_trains_alike(lean, copy.deepcopy(model), [x])


def noisy(module, args, result):
    return result + torch.rand_like(result)


@pytest.mark.parametrize("obstacle", ["inplace", "hook", "later inplace", "later hook"])
def test_a_base_layer_keeps_its_place_if_the_order_matters(obstacle):
    model, x = adapted(inplace=obstacle == "inplace"), torch.randn(5, 8)
    if obstacle == "hook":
        model[1].down.base.register_forward_hook(noisy)
    found = look(model, x)
    lean = apply(copy.deepcopy(model), found.recipe([Region("1", (0, 3))]))
    for each in (lean, model):
        down = each.get_submodule("1.down")
        down.drop.inplace = "inplace" in obstacle
        if obstacle == "later hook":
            down.base.register_forward_hook(noisy)
    assert_trains_alike(lean, model, [x])


def test_a_stored_plan_keeps_the_order_that_its_regions_are_numbered_by():
    model, x = adapted(), torch.randn(5, 8)
    plan = fxmem.Plan.load(Path(__file__).parents[2] / "stored" / "plan-1-adapters.json")
    assert_trains_alike(fxmem.transform(copy.deepcopy(model), plan=plan), model, [x])
