"""A region draws the same random numbers when it is recomputed."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from fxmem import Config
from fxmem.rewrite import find_legal_regions
from fxmem.rewrite.state.effects import draws_in_cudnn
from fxmem.step import Step
from tests.random_models import train
from tests.rewrite.checkpoint.recomputing import (
    assert_same_results,
    calling,
    check_recomputed,
    keeping,
    recomputing,
    saves_memory,
    with_layer,
)
from tests.rewrite.rewriting import Block, Stack, batches, blockwise


class OwnGenerators(Block):
    def __init__(self):
        super().__init__()
        self.generator, self.chance = torch.Generator().manual_seed(3), random.Random(4)

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator) * self.chance.random() * random.random()
        return super().forward(x * (1 + noise))


def test_the_users_own_generators_repeat_their_numbers():
    assert saves_memory(*check_recomputed(Stack(OwnGenerators)))


def test_numpys_generators_repeat_their_numbers():
    class Noisy(Block):
        def __init__(self):
            super().__init__()
            self.generator = np.random.default_rng(0)

        def forward(self, x):
            return super().forward(x * float(self.generator.random() + np.random.rand()))

    with recomputing():
        assert_same_results(lambda: Stack(Noisy), lambda model: (np.random.seed(0), train(model, batches())))


def test_a_region_that_draws_nothing_does_not_touch_the_generator(monkeypatch):
    model = blockwise(Stack()).eval()
    monkeypatch.setattr(torch, "set_rng_state", lambda _: pytest.fail("the generator was set"))
    with recomputing():
        model(batches()[0]).sum().backward()


def test_shapes_that_depend_on_values_and_random_numbers_come_back_the_same():
    class Routed(Block):
        def forward(self, x):
            chosen = (x[:, 0] + torch.randn(len(x)) > 0).nonzero()[:, 0]
            return x.index_add(0, chosen, super().forward(x[chosen]))

    check_recomputed(Stack(Routed))


def test_dropout_draws_the_same_masks(device):
    check_recomputed(Stack(), device=device)


def test_a_generator_on_the_device_repeats_its_numbers(device):
    generator = torch.Generator(device)

    def make():
        generator.manual_seed(0)
        return calling(lambda x: x * torch.rand(x.shape, generator=generator, device=device)).to(device)

    with recomputing():
        assert_same_results(make, lambda model: train(model, [x.to(device) for x in batches()]))


RNG = np.random.default_rng(0)


def drop_path(x):
    return x * torch.from_numpy(RNG.random((len(x), 1)) < 0.8)


class Callable:
    def __call__(self, x):
        return drop_path(x)


class WithMethods:
    @property
    def rng(self):
        return RNG

    def apply(self, x):
        return x * float(self.rng.random())

    @staticmethod
    def static(x):
        return Callable()(x)


HELPER, REGISTRY = WithMethods(), {"drop": Callable()}
ROUTES = {
    "call": Callable(),
    "method": HELPER.apply,
    "global helper": lambda x: HELPER.apply(x),
    "new helper": lambda x: WithMethods.static(x),
    "registry": lambda x: REGISTRY["drop"](x),
    "computed name": lambda x: getattr(HELPER, "".join(["app", "ly"]))(x),
    "globals": lambda x: globals()["drop_path"](x),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_generator_that_a_helper_reaches_through_a_global_repeats_its_numbers(route):
    def loop(model):
        RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
        return train(model, batches()), RNG.random()

    with recomputing():
        assert_same_results(lambda: calling(ROUTES[route]), loop)


class Recurrent(nn.Module):
    def __init__(self, kind, packs, **settings):
        super().__init__()
        self.rnn, self.packs = kind(8, 8, **settings), packs

    def forward(self, x):
        if self.packs:
            return self.rnn(nn.utils.rnn.pack_sequence([x]))[0].data
        return self.rnn(x)[0]


@pytest.fixture
def without_cudnn(monkeypatch):
    """Devices that are backed by host memory have none, and a region does not ask."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.mark.usefixtures("without_cudnn")
@pytest.mark.parametrize("packs", [False, True])
def test_a_multi_layer_rnn_with_dropout_is_not_recomputed_on_cuda(packs, device):
    model = with_layer(lambda: Recurrent(nn.RNN, packs, num_layers=2, dropout=0.5)).to(device)
    is_cuda = device == "cuda"
    with keeping("cuDNN", 3 * is_cuda), recomputing(0 if is_cuda else 3):
        train(blockwise(model), [x.to(device) for x in batches(2, size=4)])


@pytest.mark.cuda
@pytest.mark.usefixtures("without_cudnn")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_other_rnns_calls_are_known_by_their_arguments(kind, packs, training):
    """Their kernels do not run on devices that are backed by host memory."""

    class Stopping(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.lstm, torch.gru):
                raise InterruptedError(draws_in_cudnn(func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    model = Recurrent(kind, packs, num_layers=2, dropout=0.5).cuda().train(training)
    with pytest.raises(InterruptedError, match=str(training)), Stopping():
        model(batches()[0].cuda())


@pytest.mark.cuda
@pytest.mark.usefixtures("without_cudnn")
def test_an_rnn_that_draws_nothing_is_recomputed_on_cuda():
    model = with_layer(lambda: Recurrent(nn.RNN, False, num_layers=2)).cuda()
    with recomputing():
        train(blockwise(model), [batches(1, size=4)[0].cuda()])


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_plan_for_a_gpu_leaves_a_multi_layer_rnn_with_dropout_out_of_its_regions(dropout):
    model = with_layer(lambda: Recurrent(nn.LSTM, False, num_layers=2, dropout=dropout))
    found = find_legal_regions(Step.parse(model, batches()[0], {"device": "A100-80GB"}), Config())
    assert "blocks.0.up" in found.wholes
    assert {"blocks.0", "blocks.0.norm.1.rnn"} & found.wholes == (
        set() if dropout else {"blocks.0", "blocks.0.norm.1.rnn"}
    )
