"""Writes that no version counter sees: through `.data`, NumPy, DLPack or a storage."""

import itertools

import pytest
import torch
from torch import nn

from fxmem.errors import RewriteError
from fxmem.rewrite.state.uncounted import Checksums
from fxmem.training.optimizer.in_backward import InBackward
from tests.random_models import train
from tests.rewrite.checkpoint.recomputing import (
    assert_same_results,
    check_kept,
    check_recomputed,
    keeping,
    recomputing,
)
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, look


def through_data(tensor):
    tensor.data.mul_(0.5)


def by_assignment(tensor):
    tensor.data = tensor.data * 0.5


def through_numpy(tensor):
    tensor.detach().numpy()[...] *= 0.5


def through_dlpack(tensor):
    torch.from_dlpack(tensor.detach()).mul_(0.5)


def through_a_storage(tensor):
    tensor.untyped_storage().copy_((tensor.detach() * 0.5).untyped_storage())


ANYWHERE = [through_data, by_assignment, through_a_storage]
each_write = pytest.mark.parametrize(
    ("write", "device"),
    [
        *((write, "cpu") for write in [*ANYWHERE, through_numpy, through_dlpack]),
        *(pytest.param(write, "cuda", marks=pytest.mark.cuda) for write in ANYWHERE),
    ],
)


@each_write
@pytest.mark.parametrize("where", ["input", "output"])
def test_a_hook_that_writes_keeps_its_regions_activations(write, where, device):
    model = Stack()
    model.blocks[1].up.register_forward_hook(
        lambda _, args, out: write(out if where == "output" else args[0])
    )
    check_kept(model, "hook", 1, device)


def test_a_hook_that_only_reads_through_numpy_leaves_the_regions():
    model, seen = Stack(), []
    model.blocks[1].up.register_forward_hook(lambda *given: seen.append(given[2].data.numpy().mean()))
    check_recomputed(model)


@each_write
@pytest.mark.parametrize("what", ["input", "weight", "activation"])
def test_a_block_that_writes_keeps_its_activations(write, what, device):
    class Writing(Block):
        def forward(self, x):
            hidden = self.up(x).tanh()
            result = self.down(hidden)
            write({"input": x, "weight": self.up.weight, "activation": hidden}[what])
            return result

    check_kept(Stack(Writing), "it writes to a tensor", device=device)


def test_a_write_through_an_array_that_was_made_earlier_keeps_the_activations():
    class Sharing(Block):
        def __init__(self):
            super().__init__()
            self.array = self.up.weight.detach().numpy()

        def forward(self, x):
            result = super().forward(x)
            self.array *= 0.5
            return result

    with keeping("it writes to a tensor"), recomputing(0):
        assert_same_results(lambda: Stack(Sharing), lambda model: train(model, batches()))


@each_write
@pytest.mark.parametrize("what", ["input", "output", "weight"])
def test_a_write_after_the_region_gives_eagers_gradients(write, what, device):
    def make():
        model = Stack(lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh()))
        model.blocks[1].register_forward_hook(
            lambda block, args, out: write({"input": args[0], "output": out, "weight": block[2].weight}[what])
        )
        return model.to(device)

    with recomputing(None):
        assert_same_results(make, lambda model: train(model, [x.to(device) for x in batches()]))


@pytest.mark.parametrize("write", [through_data, by_assignment, through_numpy])
@pytest.mark.parametrize("hooked", ["blocks.1.up", "blocks.1"])
def test_a_plan_has_no_region_over_such_a_write_and_keeps_the_others(write, hooked):
    model = Stack()
    model.get_submodule(hooked).register_forward_hook(lambda *given: write(given[2]))
    wholes = look(model, batches()[0]).wholes
    assert {"blocks.0", "blocks.1", "blocks.2.up"} & wholes == {"blocks.0", "blocks.2.up"}


def test_weights_that_the_loop_clips_before_backward_give_eagers_gradients(device):
    def loop(model):
        for x in batches():
            loss = model(x.to(device)).sum()
            for weight in model.parameters():
                weight.data.mul_(0.9)
            loss.backward()

    with keeping("written to after it"):
        assert_same_results(lambda: Stack().to(device), loop)


def test_a_write_that_begins_in_a_later_step_raises_and_the_next_step_is_right(device):
    model, x = blockwise(Stack().to(device)), batches()[0].to(device)
    for step in range(5):
        loss = model(x).sum()
        if step < 4:
            loss.backward()
    model.blocks[2].up.weight.data[-1, -1] += 1e-4
    with pytest.raises(RewriteError, match="Discard this step"):
        loss.backward()
    with keeping("written to after it", 1), recomputing(2):
        model(x).sum().backward()


def test_writes_between_steps_and_weights_that_are_frozen_before_backward_leave_the_regions(device):
    def loop(model):
        for x in batches(4):
            loss = model.requires_grad_()(x.to(device)).sum()
            model.blocks[1].up.requires_grad_(False)
            loss.backward()
            for weight in model.parameters():
                weight.data.mul_(0.9)

    with keeping("", 0), recomputing():
        assert_same_results(lambda: Stack().to(device), loop)


def test_a_weight_that_a_region_holds_and_does_not_use_may_be_updated_in_backward(device):
    def make():
        model = Stack()
        for block in model.blocks:
            block.others = [model.head]
        return model.to(device)

    model, reference = blockwise(make()), make()
    reference.load_state_dict(model.state_dict())
    for subject in (model, reference):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(subject.parameters(), 0.1)
        updates = InBackward(optimizer, set()) if subject is model else None
        with keeping("", 0), recomputing(3 if updates else 0):
            for x in batches():
                subject(x.to(device)).sum().backward()
                (updates or optimizer).step(None)
                optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_checksum_changes_with_a_factor(dtype):
    for size, factor in itertools.product([1, 7, 512, 4096], [2, 0.5, 1.01]):
        tensor = torch.rand(size).to(dtype) + 1
        before = Checksums([tensor])
        assert before.agree(Checksums([tensor.clone()]))
        assert not before.agree(Checksums([tensor * factor]))
