"""Hooks in a region fire once."""

import copy

import pytest
import torch
from torch import nn

from tests.random_models import assert_trains_alike, train
from tests.rewrite.checkpoint.recomputing import (
    check_kept,
    check_recomputed,
    keeping,
    recomputing,
    saves_memory,
)
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, check


def test_hooks_fire_once_also_when_added_later_and_the_saving_stays():
    model, seen = Stack(), []
    reference = copy.deepcopy(model)
    model.blocks[0].act.register_forward_hook(lambda *_: seen.append("early"))
    rewritten = blockwise(model)
    rewritten.blocks[1].up.register_forward_pre_hook(lambda *_: seen.append("late"))
    rewritten.blocks[1].register_forward_hook(lambda *_: seen.append("block"))
    rewritten.blocks[2].up.register_full_backward_hook(lambda *_: seen.append("backward"))
    assert_trains_alike(rewritten, reference, batches(2))
    assert seen == ["early", "late", "block", "backward"] * 2
    assert saves_memory(rewritten, reference)


@pytest.mark.parametrize("factor", [None, 0.9])
def test_a_hook_on_all_modules_fires_once(factor):
    seen = []

    def hook(module, args, output):
        if isinstance(module, nn.GELU):
            seen.append(module)
            return factor and output * factor

    with nn.modules.module.register_module_forward_hook(hook):
        rewritten, _ = check_kept(Stack(), "hook") if factor else check_recomputed(Stack())
    assert seen.count(rewritten.blocks[0].act) == 3


def test_a_loss_made_in_a_hook_gets_its_gradient():
    model = Stack()
    histories = []
    with recomputing():
        for subject in (copy.deepcopy(model), blockwise(model)):
            extra = []
            subject.blocks[1].up.register_forward_hook(
                lambda m, a, out, to=extra: to.append(out.exp().mean())
            )
            histories.append(train(subject, batches(), lambda out, extra=extra: out.mean() + extra.pop()))
    torch.testing.assert_close(*histories, rtol=0, atol=0)


def _replace(module, args, output):
    module.fired = getattr(module, "fired", 0) + 1
    return output * module.fired


def _overwrite(module, args, output):
    output.mul_(2)


def _draw(module, args, output):
    torch.rand(3)


@pytest.mark.parametrize("hook", [_replace, _overwrite, _draw])
def test_a_hook_that_interferes_fires_once_and_the_gradient_is_right(hook):
    model = Stack()
    model.blocks[1].up.register_forward_hook(hook)
    rewritten, _ = check_kept(model, "hook", 1)
    assert getattr(rewritten.blocks[1].up, "fired", 3) == 3


def test_a_hook_that_the_first_forward_registers_gives_the_right_gradient():
    class Lazy(Block):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked = True
                self.up.register_forward_hook(lambda module, args, output: output * 2)
            return super().forward(x)

    with recomputing(), keeping("hook"):  # the first call comes before the hook
        rewritten, _ = check(Stack(Lazy), batches())
    assert len(rewritten.blocks[0].up._forward_hooks) == 1


def test_a_tensor_hook_set_in_forward_is_set_once():
    class Halving(Block):
        def forward(self, x):
            x.register_hook(lambda grad: grad / 2)
            return super().forward(x)

    check_recomputed(Stack(Halving))
