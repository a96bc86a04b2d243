"""What a loop changes after the transform, or between forward and backward, acts as it does in eager."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxmem.recipes import Region
from fxmem.rewrite import apply
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, look


class Defaults:
    inherited = 1.0


class Settings(Defaults):
    gain = 1.0
    gains = [1.0]  # noqa: RUF012

    class Inner:
        gain = 1.0


settings = types.ModuleType("settings")
exec("gain = 1.0\ncalls = 0\ndef scaled(x):\n    return x * gain", vars(settings))
activation = torch.tanh


def helper(x):
    return x * 1.0


def gradients(model, x, between=lambda model: None):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    loss = model(x).square().sum()
    between(model)
    loss.backward()
    found = [loss.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]
    model.zero_grad()
    return found


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def with_a_range(model, x):
    found = look(model, x)
    return apply(model, found.recipe([Region("", (0, len(found.graphs[""].nodes)))]))


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.read, self.held = read, Settings

    def forward(self, x):
        return self.second(self.read(self, self.first(x)))


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda _, x: x * Settings.gain, lambda patch: patch.setattr(Settings, "gain", 3.0)),
        (lambda _, x: x * Settings.gains[0], lambda patch: patch.setattr(Settings, "gains", [3.0])),
        (lambda _, x: x * Settings.Inner.gain, lambda patch: patch.setattr(Settings.Inner, "gain", 3.0)),
        (lambda _, x: x * Settings.inherited, lambda patch: patch.setattr(Defaults, "inherited", 3.0)),
        (lambda _, x: x * Settings.inherited, lambda patch: patch.setattr(Settings, "inherited", 3.0)),
        (lambda self, x: x * self.held.gain, lambda patch: patch.setattr(Settings, "gain", 3.0)),
        (
            lambda self, x: x * getattr(self.held, "absent", 1.0),
            lambda patch: patch.setattr(Settings, "absent", 3.0, raising=False),
        ),
        (lambda _, x: x * settings.gain, lambda patch: patch.setattr(settings, "gain", 3.0)),
        (lambda _, x: settings.scaled(x), lambda patch: patch.setattr(settings, "gain", 3.0)),
        (lambda _, x: activation(x), lambda patch: patch.setitem(globals(), "activation", F.silu)),
        (lambda _, x: helper(x), lambda patch: patch.setitem(globals(), "helper", F.silu)),
    ],
    ids="class list nested base override held added module function builtin redefined".split(),  # noqa: SIM905
)
def test_a_graph_notices_a_changed_setting(read, change, monkeypatch, caplog):
    model, x = Reading(read), batches()[0]
    rewritten = with_a_range(model, x)
    assert_equal(gradients(rewritten, x), gradients(model, x))
    assert not caplog.records  # the graph ran
    change(monkeypatch)
    assert_equal(gradients(rewritten, x), gradients(model, x))


def test_a_region_is_repeated_with_the_settings_of_its_forward(monkeypatch):
    class Scaled(Block):
        def forward(self, x):
            settings.calls += 1
            return self.down(torch.tanh(self.up(x) * Settings.gain * settings.gain))

    def change(_):
        monkeypatch.setattr(Settings, "gain", 3.0)
        monkeypatch.setattr(settings, "gain", 2.0)

    model, x = Stack(Scaled), batches()[0]
    expected = gradients(model, x)
    monkeypatch.setattr(settings, "calls", 0)
    assert_equal(gradients(blockwise(model), x, change), expected)
    assert (Settings.gain, settings.gain, settings.calls) == (3.0, 2.0, 3)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("rows", [8, 5])  # with 8, a weight has the shape of an activation
def test_weights_may_be_frozen_or_thawed_between_forward_and_backward(trained, rows):
    model = Stack(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))).requires_grad_(trained)
    reference, x = copy.deepcopy(model), batches(size=rows)[0]
    rewritten = blockwise(model)
    assert rewritten.recipe.regions

    def toggle(model):
        model.requires_grad_(not trained)

    assert_equal(gradients(rewritten, x, toggle), gradients(reference, x, toggle))
    assert all(parameter.requires_grad != trained for parameter in model.parameters())


def test_a_region_that_puts_the_generator_back_repeats_its_draws():
    class Forking(Block):
        def forward(self, x):
            with torch.random.fork_rng(devices=[]):
                return super().forward(x)

    model, x = nn.Sequential(Stack(Forking), nn.Dropout(0.5)), batches()[0]
    assert_equal(gradients(blockwise(model), x), gradients(model, x))
