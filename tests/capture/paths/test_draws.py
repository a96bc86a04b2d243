"""A branch that is drawn at random is counted at its costliest, whatever the generators' state."""

import random
from random import random as uniform

import numpy as np
import pytest
import torch
from torch import nn

import fxmem
from benchmarks.meter import true_peak

BATCH = torch.randn(256, 16)


def block(width=64):
    return nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16))


class LayerDrop(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.layers, self.keeps = nn.ModuleList(block() for _ in range(4)), keeps
        self.python, self.numpy, self.legacy = (
            random.Random(),
            np.random.default_rng(),
            np.random.RandomState(),
        )

    def forward(self, x):
        for layer in self.layers:
            if self.keeps(self):
                x = x + layer(x)
        return x.square().mean()


KEEPS = {
    "random": lambda _: random.random() >= 0.7,
    "imported": lambda _: uniform() < 0.2,
    "own generator": lambda self: self.python.uniform(0, 10) > 8,
    "randint": lambda _: random.randint(0, 3) == 1,
    "choices": lambda _: random.choices([False, True], [9, 1])[0],
    "sample": lambda _: random.sample([False, True, False, False], 1)[0],
    "two lines": lambda _: (
        random.random() < 0.2  # each must fall at another end
        and random.random() > 0.4
    ),
    "numpy": lambda _: np.random.rand() < 0.3,
    "numpy uniform": lambda _: np.random.uniform(0, 1) > 0.7,
    "numpy choice": lambda _: np.random.choice([False, False, True]),
    "numpy binomial": lambda _: np.random.binomial(1, 0.1),
    "numpy generator": lambda self: self.numpy.integers(5) == 3,
    "numpy legacy": lambda self: self.legacy.rand(4)[2] < 0.1,
    "torch": lambda _: torch.rand([]) > 0.8,
    "torch item": lambda _: torch.empty(1).uniform_().item() < 0.2,
    "torch bernoulli": lambda _: torch.bernoulli(torch.tensor(0.1)),
    "torch bernoulli_": lambda _: torch.empty(3).bernoulli_(0.1)[1],
    "torch randint": lambda _: torch.randint(4, ()) == 1,
    "torch multinomial": lambda _: torch.multinomial(torch.tensor([5.0, 0.0, 1.0]), 1) == 2,
}


@pytest.fixture(scope="module")
def every_layer():
    return fxmem.measure(LayerDrop(lambda _: True), BATCH, device="cpu").peak_bytes


@pytest.mark.parametrize("name", KEEPS)
def test_layer_drop_is_counted_with_every_layer(name, every_layer):
    model = LayerDrop(KEEPS[name])
    generators = model.python, model.numpy, model.legacy, random.random, np.random.rand, uniform
    states = random.getstate(), model.python.getstate(), model.numpy.bit_generator.state
    assert fxmem.analyze(model, BATCH, device="cpu").peak_bytes == pytest.approx(every_layer, abs=256)
    assert generators == (model.python, model.numpy, model.legacy, random.random, np.random.rand, uniform)
    assert states == (random.getstate(), model.python.getstate(), model.numpy.bit_generator.state)


class OneOf(nn.Module):
    def __init__(self):
        super().__init__()
        self.ways = nn.ModuleList(nn.Sequential(block(width), block(width)) for width in (32, 128, 64, 96))

    def forward(self, x):
        return random.choice(self.ways)(x).square().mean()


@pytest.mark.parametrize("build", [OneOf, lambda: LayerDrop(lambda _: random.random() > 0.2)])
def test_the_peak_and_a_plans_budget_hold_in_every_step(build):
    def peak(plan=None):
        def start():
            model, batch = build() if plan is None else fxmem.transform(build(), plan=plan), BATCH.clone()
            optimizer = torch.optim.AdamW(model.parameters())
            random.seed(0)
            return lambda: [
                (model(batch).backward(), optimizer.step(), optimizer.zero_grad()) for _ in range(12)
            ]

        return true_peak(start)

    plan = fxmem.plan(build(), BATCH, budget="90%", device="cpu")
    assert plan.baseline_peak_bytes == pytest.approx(peak(), abs=256)
    assert plan.regions and peak(plan) <= plan.budget_bytes


def test_a_draw_that_keeps_a_loop_going_is_left_to_chance_with_a_warning():
    def again(_):
        while random.random() < 0.6:
            pass
        return True

    assert any("while loop" in warning for warning in fxmem.analyze(LayerDrop(again), BATCH).warnings)


def test_a_step_that_fails_whatever_is_drawn_raises():
    with pytest.raises(fxmem.CaptureError, match="ZeroDivisionError"):
        fxmem.analyze(LayerDrop(lambda _: random.random() / 0), BATCH)
