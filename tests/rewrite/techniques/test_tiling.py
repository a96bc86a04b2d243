"""Tiles give eager's loss, gradients and random state, and only where tokens are proved to stay apart."""

import copy
import functools
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxmem
from benchmarks.meter import true_peak
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from fxmem.rewrite.techniques.tiling.forms import settings_of
from fxmem.rewrite.techniques.tiling.technique import Tiling

WIDTH = 8


class Mlp(nn.Module):
    def __init__(self, inner=None, width=WIDTH):
        super().__init__()
        self.up, self.gate = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down, self.inner, self.mixes = nn.Linear(4 * width, width), inner, False

    def forward(self, x):
        h = F.silu(self.gate(x)) * self.up(x)
        h = self.inner(self, h) if self.inner else h
        return self.down(h.cumsum(1) if self.mixes else h)


class Block(nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()
        self.mlp = Mlp(*args, **kwargs)

    def forward(self, x):
        return x + self.mlp(x + x.roll(1, 1))


def tiled(model, *regions, tiles=3):
    recipe = Recipe(tuple(map(Region, regions)), techniques=(Tiling(("0.mlp",), (tiles,)),))
    return apply(copy.deepcopy(model), recipe)


def results(model, x, autocast=None):
    torch.manual_seed(1), random.seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        loss = model(x).float().square().mean()
    loss.backward()
    return [loss, x.grad, *(p.grad for p in model.parameters()), torch.rand(1, device=x.device)]


def tokens(length=200, batch=2):
    return torch.randn(batch, length, WIDTH, generator=torch.Generator().manual_seed(0))


def not_tiled(caplog):
    return [record.getMessage() for record in caplog.records if "is not tiled" in record.getMessage()]


@pytest.mark.parametrize("regions", [(), ("0",)])
def test_dropout_draws_eagers_masks(device, regions, caplog):
    model = nn.Sequential(Block(lambda _, h: F.dropout(F.dropout(h, 0.5).flatten(0, 1), 0.2).view_as(h)))
    model.to(device)[0].mlp.up.requires_grad_(False)
    lean = tiled(model, *regions)
    for x in (tokens(), tokens(401, 1), tokens(5)):
        torch.testing.assert_close(results(lean, x.to(device)), results(model, x.to(device)))
    assert not not_tiled(caplog)


def test_dropout_with_the_tokens_first_draws_eagers_masks(device):
    model = nn.Sequential(Block(lambda _, h: F.dropout(h.transpose(0, 1).contiguous()).transpose(0, 1)))
    model, x = model.to(device), tokens().to(device)
    torch.testing.assert_close(results(tiled(model), x), results(model, x))


class Normalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


class Decayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, bias):
        ctx.save_for_backward(bias)
        return h + bias

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum((0, 1)) + 0.1 * ctx.saved_tensors[0]


def hooked(_, h):
    h.register_hook(lambda gradient: gradient / gradient.norm())
    return h


def counting(self, h):
    self.calls = getattr(self, "calls", 0) + 1
    return h * self.calls


def late(_, h):
    h = h.clone()
    h[:, 150:] = 0
    return h


MIXERS = {
    "mean": lambda _, h: h - h.mean(1, keepdim=True),
    "shift": lambda _, h: h.roll(1, 1),
    "batch norm": lambda _, h: F.batch_norm(h.transpose(1, 2), None, None, training=True).transpose(1, 2),
    "position": lambda _, h: h * torch.arange(h.shape[1])[:, None],
    "length": lambda _, h: h / h.shape[1],
    "length as a tensor": lambda _, h: h / torch.tensor(h.shape[1]),
    "last position": lambda _, h: h / torch.arange(h.shape[1])[-1],
    "only when long": lambda _, h: h.flip(1) if h.shape[1] > 150 else h,
    "late tokens": late,
    "value": lambda _, h: h * 2 if h[0, 0, 0] > 0 else h,
    "shared mask": lambda _, h: h * h.new_empty(len(h), 1, 1).bernoulli_(0.9),
    "noise": lambda _, h: h + torch.randn_like(h),
    "python's generator": lambda _, h: h * 2 if random.random() < 1e-9 else h,
    "backward": lambda _, h: Normalized.apply(h),
    "decay in backward": lambda self, h: Decayed.apply(h, self.up.bias),
    "a copy for each token": lambda _, h: h.unsqueeze(2).expand(-1, -1, h.shape[1], -1).sum(2),
    "gradient hook": hooked,
    "counter": counting,
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_call_that_is_not_position_wise_runs_whole(name, caplog):
    model = nn.Sequential(Block(MIXERS[name]))
    torch.testing.assert_close(results(tiled(model), tokens()), results(model, tokens()), rtol=0, atol=0)
    assert len(not_tiled(caplog)) == 1


@pytest.mark.parametrize("change", ["attribute", "hook"])
def test_a_later_change_needs_a_new_proof(change, caplog):
    model = nn.Sequential(Block())
    lean, seen = tiled(model, "0"), []
    torch.testing.assert_close(results(lean, tokens()), results(model, tokens()))
    assert not not_tiled(caplog)
    for each in (lean, model):
        if change == "hook":
            each[0].mlp.up.register_forward_hook(lambda _, __, out: seen.append(out.shape[1]))
        else:
            each[0].mlp.mixes = True
    torch.testing.assert_close(results(lean, tokens()), results(model, tokens()), rtol=0, atol=0)
    assert not_tiled(caplog) and seen == [200, 200] * (change == "hook")


LIKE_SETTINGS = {
    "partial": [functools.partial(lambda h, _, dim: h.softmax(dim), dim=dim) for dim in (2, 1)],
    "default": [lambda h, _, dim=dim: h.softmax(dim) for dim in (2, 1)],
    "operator": [torch.Tensor.mul, torch.Tensor.cumsum],
}


@pytest.mark.parametrize("name", LIKE_SETTINGS)
def test_layers_that_hold_other_functions_share_no_proof(name):
    model = nn.Sequential(*(Block(lambda self, h: self.function(h, 1)) for _ in range(2)))
    model[0].mlp.function, model[1].mlp.function = LIKE_SETTINGS[name]
    lean = apply(copy.deepcopy(model), Recipe(techniques=(Tiling(("0.mlp", "1.mlp"), (2, 2)),)))
    torch.testing.assert_close(results(lean, tokens()), results(model, tokens()))


def test_like_layers_with_lora_share_a_proof():
    peft = pytest.importorskip("peft")
    model = peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["up"]), nn.Sequential(Block(), Block())
    )
    assert settings_of(model[0].mlp) == settings_of(model[1].mlp)


def test_a_proof_leaves_nothing_in_a_cache():
    model = nn.Sequential(Block())
    nn.utils.parametrizations.weight_norm(model[0].mlp.up)
    lean = apply(model, Recipe(techniques=(Tiling(("0.mlp",), (2,)),)))
    with nn.utils.parametrize.cached():
        found = results(lean, tokens())
    torch.testing.assert_close(found, results(model, tokens()))


def test_a_16_bit_weight_keeps_its_attributes():
    model = nn.Sequential(Block(lambda self, h: h * getattr(self.up.weight, "gain", 1))).bfloat16()
    lean, x = tiled(model), tokens().bfloat16()
    model[0].mlp.up.weight.gain = lean[0].mlp.up.weight.gain = 4
    torch.testing.assert_close(lean(x), model(x))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_gradients_add_up_in_float32_and_reach_their_hooks_once(autocast):
    model, x = nn.Sequential(Block()), tokens(128, 1).repeat(1, 16, 1)
    if autocast is None:
        model, x = model.bfloat16(), x.bfloat16()
    lean, calls = tiled(model, tiles=16), []
    lean[0].mlp.up.weight.register_hook(calls.append)
    lean[0].mlp.up.weight.register_post_accumulate_grad_hook(calls.append)
    # The tiles are alike, so their exact sum is what a 16th of the tokens gives.
    found, wanted = results(lean, x, autocast), results(model, x[:, :128], autocast)
    torch.testing.assert_close(found[2:], wanted[2:], rtol=0, atol=0)
    assert len(calls) == 2


def test_second_derivatives_and_torchs_own_checkpoint():
    def gradients(model):
        x = tokens().double().requires_grad_()
        (first,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        loss = first.square().sum() + checkpoint(model, x, use_reentrant=False).sum()
        return torch.autograd.grad(loss, [x, *model.parameters()])

    model = nn.Sequential(Block()).double()
    torch.testing.assert_close(gradients(tiled(model)), gradients(model))


def test_an_overwritten_input_is_refused():
    x = tokens().requires_grad_() * 1
    lean = tiled(nn.Sequential(Block()))
    y = lean[0].mlp(x)
    x.mul_(2)
    with pytest.raises(fxmem.RewriteError, match="inplace"):
        y.sum().backward()


def test_a_plan_goes_below_regions_and_holds(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":0:0")

    def build():
        torch.manual_seed(0)
        return nn.Sequential(Block(width=32), Block(width=32)).to(device), torch.randn(1, 2048, 32).to(device)

    step = {"loss": torch.sum, "optimizer": None, "device": device, "keep_output": False}
    plan = fxmem.plan(*build(), config=fxmem.Config(use_tiling=True), budget="min", **step)
    assert Tiling.of(plan.recipe).paths == ("0.mlp", "1.mlp") and plan.to_dict()["recipe"]["version"] == 2
    assert plan.peak_bytes < fxmem.plan(*build(), budget="min", **step).peak_bytes
    assert not Tiling.of(
        fxmem.plan(*build(), config=fxmem.Config(use_tiling=True), budget="99%", **step).recipe
    )

    def start():
        model, x = build()
        lean = fxmem.transform(model, plan=plan)
        return lambda: (lean(x).sum().backward(), lean.zero_grad())

    assert true_peak(start, device) == pytest.approx(plan.peak_bytes, rel=0.02)
    assert "tiles_in" in pickle.loads(pickle.dumps(fxmem.transform(build()[0], plan=plan))).code


def test_experts_are_tiled_though_they_sort_their_tokens(device, caplog):
    pytest.importorskip("transformers")
    from benchmarks.tiling import MODELS

    torch.manual_seed(0)
    model = MODELS["mixtral"]().model.to(device)
    paths = ("model.layers.0.mlp.experts", "model.layers.1.input_layernorm")
    lean = apply(copy.deepcopy(model), Recipe(techniques=(Tiling(paths, (3, 2)),)))
    ids = torch.randint(500, (2, 200), device=device)
    found, wanted = (
        torch.autograd.grad(each(ids, labels=ids).loss, list(each.parameters())) for each in (lean, model)
    )
    torch.testing.assert_close(found, wanted)
    assert not not_tiled(caplog)


def test_quantized_layers_are_tiled_from_their_first_call(caplog):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = nn.Sequential(Block(width=64))
    model[0].mlp.up = bitsandbytes.nn.Linear4bit(64, 256, quant_type="nf4").to("cpu")
    lean, x = tiled(model, "0"), tokens().repeat(1, 1, 8)
    for _ in range(2):
        torch.testing.assert_close(results(lean, x), results(model, x))
    assert not not_tiled(caplog)


@pytest.mark.parametrize("tiles", [1, 3])
def test_every_tile_is_recomputed_from_the_state_of_its_forward(tiles, caplog):
    model = nn.Sequential(Block())
    both = tiled(model, tiles=tiles), model
    for each in both:
        loss = each(tokens()).square().mean()
        each.get_submodule("0.mlp").mixes = True
        loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in both))
    assert not not_tiled(caplog)
