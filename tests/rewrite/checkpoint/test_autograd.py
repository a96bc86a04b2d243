"""Regions with autograd's other features, and inside one another."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fxmem
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from tests.rewrite.checkpoint.recomputing import check_recomputed, recomputing
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, check, held_bytes

# Each is the last operation of its region, which a recomputation leaves out if it saves only its inputs.
ACTIVATIONS = [
    name for name in nn.modules.activation.__all__ if name not in ("MultiheadAttention", "Threshold")
]
DROPOUTS = ["Dropout", "Dropout1d", "AlphaDropout", "FeatureAlphaDropout"]


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", ACTIVATIONS + DROPOUTS)
def test_a_region_may_end_with_any_activation(name):
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), getattr(nn, name)()), nn.Flatten())
    with recomputing(1):
        check(model, [x.view(4, 4, 8) for x in batches()], lambda m: apply(m, Recipe((Region("0"),))))


def test_rrelus_noise_is_right_when_an_earlier_output_starts_the_recomputation():
    class Forked(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.sin(), nn.functional.rrelu(y, training=True)

    model, found = nn.Sequential(Forked(8, 8)), []
    with recomputing(1):
        for subject in (model, apply(model, Recipe((Region("0"),)))):
            torch.manual_seed(0)
            outputs = subject(batches(1)[0])
            found.append(
                [torch.autograd.grad(y.sum(), model[0].weight, retain_graph=True) for y in outputs * 2]
            )
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_frozen_layers_and_shared_weights_get_the_same_gradients():
    model = Stack()
    model.embed.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    model.blocks[2].up.weight = model.blocks[1].up.weight
    rewritten, _ = check_recomputed(model, count=2)
    assert rewritten.blocks[2].up.weight is rewritten.blocks[1].up.weight


def test_a_retained_graph_second_derivatives_and_functional_transforms_work():
    class WithForce(Block):
        def forward(self, x):
            (force,) = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)
            return x + 0.1 * force.tanh()

    check_recomputed(Stack(WithForce, depth=2), count=2)
    model = Stack().eval()
    results = []
    for subject in (copy.deepcopy(model), blockwise(model)):
        x = batches()[0].requires_grad_()
        loss = subject(x).square().sum()
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward()
        functional = torch.func.grad(lambda x, subject=subject: subject(x).sum())(x.detach())
        results.append([functional, *(p.grad for p in subject.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Checkpointed(Stack):
    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


def test_a_region_holds_and_recomputes_no_more_than_torchs_checkpoint():
    x = batches(1, size=512)[0]
    costs = []
    for model in (blockwise(Stack()), Checkpointed()):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        costs.append((held_bytes(model, x), counter.get_total_flops()))
    assert costs[0] == costs[1]


def test_regions_work_inside_and_around_torchs_checkpoint_and_saved_tensor_hooks():
    check_recomputed(Checkpointed(), count=None)
    check_recomputed(nn.Sequential(Checkpointed()), lambda model: apply(model, Recipe((Region("0"),))), 1)
    with torch.autograd.graph.save_on_cpu():
        check_recomputed(Stack())


def test_an_inner_regions_input_is_dropped_by_the_outer_one():
    model, x = nn.Sequential(Stack(depth=6), nn.Tanh()), batches(1, size=512)[0]
    inner = [Region(f"0.blocks.{index}") for index in range(6)]
    nested, _ = check(model, batches(), lambda model: apply(model, Recipe((Region("0"), *inner))))
    assert held_bytes(nested, x) < x.nbytes < held_bytes(apply(model, Recipe(inner)), x) / 6


def _vmapped(model, x):
    return torch.vmap(model, randomness="different")(torch.stack([x, 2 * x]))


def _with_tangent(model, x):
    with forward_ad.dual_level():
        return torch.stack(forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))))


def _with_other_weights(model, x):
    return torch.func.functional_call(model, {name: 2 * p for name, p in model.named_parameters()}, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("call", [_vmapped, _with_tangent, _with_other_weights])
@pytest.mark.slow(after=1)
def test_backward_may_come_after_a_transform_has_ended(call, budget):
    model, x = Stack(), batches(size=256)[0]
    rewritten = fxmem.transform(model, x, budget=budget, device="cpu") if budget else blockwise(model)
    found = []
    with recomputing(None if call is _with_other_weights else 0):
        for subject in (rewritten, model):
            torch.manual_seed(0)
            found.append(torch.autograd.grad(call(subject, x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    with recomputing(None):
        rewritten(x).sum().backward()
