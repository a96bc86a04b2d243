"""A region is recomputed from the state at its entry, and changes that state once."""

import copy
import dataclasses
import gc
import os
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fxmem
from tests.random_models import Averaged, Opaque, train
from tests.rewrite.checkpoint.recomputing import (
    assert_same_results,
    calling,
    check_recomputed,
    recomputing,
    saves_memory,
    with_layer,
)
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, check

LOG = []
TICKS = 0


class Queue(nn.Module):
    """Writes to a buffer that is too large to be copied unasked."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.ones(4096, 8))

    def forward(self, x):
        y = (x * self.bank.mean(0)).tanh()
        self.bank.mul_(0.9)
        return y


class Rebinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale = self.scale * 0.9
        return (x * self.scale).tanh()


class ThroughData(Averaged):
    def forward(self, x):
        self.mean.data.add_(0.1)
        return (x - self.mean).tanh()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(8),
        lambda: nn.BatchNorm1d(8, momentum=None),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
        lambda: Averaged(8),
        lambda: ThroughData(8),
        lambda: Opaque(8),
        Rebinds,
    ],
)
def test_buffers_and_attributes_change_once_and_are_recomputed_from_their_old_values(make):
    assert saves_memory(*check_recomputed(with_layer(make)))


def test_statistics_that_a_block_is_handed_are_updated_once():
    class Handed(Block):
        def forward(self, x, mean, variance):
            return super().forward(nn.functional.batch_norm(x, mean, variance, training=True))

    class Model(Stack):
        def __init__(self):
            super().__init__(Handed)
            self.statistics = nn.BatchNorm1d(8, affine=False)

        def forward(self, x):
            for block in self.blocks:
                x = block(x, self.statistics.running_mean, self.statistics.running_var)
            return x

    check_recomputed(Model())


def test_a_large_buffer_is_updated_once():
    check_recomputed(with_layer(Queue))


@dataclasses.dataclass(slots=True)
class Level:
    value: float = 1.0


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.level, self.array = Level(), np.ones((2, 3)).T

    def forward(self, x):
        self.level.value += 0.1
        self.array[2, 0] += 0.1
        return (x * self.level.value * float(self.array[2, 0])).sin()


def test_slots_and_arrays_change_once_and_are_recomputed_from_their_old_values():
    assert saves_memory(*check(with_layer(Drifting), batches()))


def test_a_graph_notices_a_change_inside_an_array_that_it_read():
    schedule = np.ones(2)

    class Scaled(nn.Module):
        def forward(self, x):
            return (x * float(schedule[0])).sin()

    def rewrite(model):
        lean = fxmem.transform(model, batches(1, 512)[0], budget="min")
        schedule[0] = 2
        return lean

    check_recomputed(with_layer(Scaled), rewrite, None)


def test_counters_of_every_kind_count_once():
    closure_calls = 0

    class Counting(Block):
        class_calls = 0

        def __init__(self):
            super().__init__()
            self.calls, self.log, self.helper = 0, [], types.SimpleNamespace(stats={"calls": 0})

        def forward(self, x):
            global TICKS
            nonlocal closure_calls
            TICKS += 1
            closure_calls += 1
            Counting.class_calls += 1
            self.calls += 1
            self.helper.stats["calls"] += 1
            self.log.append(1)
            LOG.append(1)
            self.last = x
            return super().forward(x)

    ticks, logged = TICKS, len(LOG)
    model = blockwise(Stack(Counting))
    with recomputing():
        train(model, batches(2))
    block = model.blocks[1]
    assert (block.calls, len(block.log), block.helper.stats["calls"]) == (2, 2, 2)
    assert (TICKS - ticks, len(LOG) - logged, closure_calls, Counting.class_calls) == (6, 6, 6, 6)


def test_changes_between_forward_and_backward_do_not_reach_the_recomputation():
    model = with_layer(lambda: nn.BatchNorm1d(8))
    gradients = []
    with recomputing():
        for subject in (copy.deepcopy(model), blockwise(model)):
            torch.manual_seed(0)
            loss = subject(batches()[0]).sum() + subject(batches()[1]).sum()
            subject.eval()
            subject.blocks[0].drop.p = 0.9
            subject.blocks[1].up.register_forward_hook(lambda *_: pytest.fail("a hook fired in backward"))
            loss.backward()
            assert not subject.blocks[0].drop.training
            gradients.append([p.grad for p in subject.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_tensors_kept_on_a_block_do_not_chain_up_the_graphs_of_all_steps():
    class Keeping(Block):
        def forward(self, x):
            self.unused = x.exp()
            return super().forward(x)

    model = blockwise(Stack(Keeping))
    storages = []
    model.embed.register_forward_hook(lambda m, a, out: storages.append(weakref.ref(out.untyped_storage())))
    gc.disable()
    try:
        with recomputing():
            train(model, batches(5))
        assert [storage() is not None for storage in storages] == [False] * 4 + [True]
    finally:
        gc.enable()


@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm", "orthogonal"])
def test_cached_parametrizations_give_eagers_gradients(norm, backward_inside, views):
    def loop(model):
        for _ in range(2):
            with parametrize.cached():
                loss = sum(model(x).square().mean() for x in batches(views))
                if backward_inside:
                    loss.backward()
            if not backward_inside:
                loss.backward()
        return dict(model.named_buffers())

    with recomputing():
        normed = getattr(nn.utils.parametrizations, norm)
        assert_same_results(lambda: with_layer(lambda: normed(nn.Linear(8, 8))), loop)


def test_state_that_lies_deep_or_among_many_entries_changes_once():
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.nest, self.table = [[[[[[[[1.0]]]]]]]], [[1.0] for _ in range(300)]
            self.array = np.ones(20_000)

        def forward(self, x):
            for cell in (self.nest[0][0][0][0][0][0][0], self.table[-1], self.array):
                cell[0] += 0.001
                x = x * float(cell[0])
            return x.sin()

    check_recomputed(with_layer(Deep))


def test_what_forward_never_reads_is_no_obstacle():
    class Holding(Block):
        def __init__(self):
            super().__init__()
            self.loader, self.samples = iter(range(9)), np.array([None, {}])

    check_recomputed(Stack(Holding))


def test_an_environment_variable_that_changes_before_backward_has_its_old_value(monkeypatch):
    def loop(model):
        monkeypatch.setenv("GAIN", "2")
        loss = model(batches()[0]).sum()
        monkeypatch.setenv("GAIN", "3")
        loss.backward()
        return int(os.environ["GAIN"])

    with recomputing():
        assert_same_results(lambda: calling(lambda x: x * int(os.environ["GAIN"])), loop)
