"""Regions and in-place operations."""

import pytest
import torch
from torch import nn

from fxmem.errors import RewriteError
from tests.random_models import train
from tests.rewrite.checkpoint.recomputing import check_kept, saves_memory, with_layer
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, check


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(8))

    def forward(self, x):
        y = (x + self.codes).tanh()
        self.codes.data.mul_(0.5)
        return y


class Renormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 8, max_norm=0.5)

    def forward(self, x):
        return (x + self.table(torch.tensor([1]))).tanh()


@pytest.mark.parametrize(("make", "reason"), [(Codebook, "`.data`"), (Renormed, "writes to a weight")])
def test_a_block_that_writes_to_its_weights_keeps_its_activations_and_says_so(make, reason):
    check_kept(with_layer(make), reason)


class StartsInPlace(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.9))


def test_a_block_that_overwrites_its_input_is_right_and_saves_from_its_second_call():
    assert saves_memory(*check(Stack(StartsInPlace), batches()))


def test_a_block_that_only_later_overwrites_its_input_raises():
    class Late(Block):
        overwrites = False

        def forward(self, x):
            return super().forward(x.mul_(2) if self.overwrites else x)

    model = blockwise(Stack(Late))
    train(model, batches(1))
    model.blocks[0].overwrites = True
    with pytest.raises(RewriteError, match="overwrites its input"):
        model(batches()[0])
    train(model, batches(1))


class OverwritesLater(Stack):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x += block(x)
        return self.head(x)


def test_an_input_overwritten_after_its_region_raises_without_an_example_and_is_seen_with_one():
    with pytest.raises(RewriteError, match="example input"):
        train(blockwise(OverwritesLater()), batches(1))
    check(OverwritesLater(), batches(), lambda model: blockwise(model, batches()[0]))


def test_a_weight_changed_before_backward_raises():
    model = blockwise(Stack())
    loss = model(batches()[0]).sum()
    with torch.no_grad():
        model.blocks[0].up.bias.add_(1)
    with pytest.raises(RewriteError, match="between forward and backward"):
        loss.backward()


def test_a_saved_tensor_overwritten_inside_the_region_raises_as_it_does_in_eager():
    class Broken(Block):
        def forward(self, x):
            return super().forward(x.tanh().add_(1))

    with pytest.raises(RewriteError, match="inplace operation"):
        train(blockwise(Stack(Broken)), batches(1))
