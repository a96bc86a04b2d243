import copy
import functools

import pytest
import torch
from torch import nn, optim

import fxmem
from fxmem.training.optimizer.partial_step import Updater, independence_of
from tests.training.loops import adamw, assert_trains_alike, batch, mlp, steps

OPTIMIZERS = [
    *(optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.Adagrad, optim.Adadelta),
    *(optim.ASGD, optim.Adafactor, optim.SGD),
    functools.partial(optim.SGD, momentum=0.9, dampening=0.5, weight_decay=0.1),
    functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    functools.partial(optim.Adam, amsgrad=True, foreach=True),
    functools.partial(optim.AdamW, fused=True),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_updates_in_pieces_are_the_optimizers_own(make, device):
    tensors = [torch.randn(shape) for shape in ((500, 301), (1, 150_001), (), (7,), (30, 30))]
    tensors.append(torch.randn(64, 128, 3, 3).to(memory_format=torch.channels_last))
    whole = [nn.Parameter(tensor.to(device)) for tensor in tensors]
    pieces = copy.deepcopy(whole)
    optimizers = [make([{"params": p[:3]}, {"params": p[3:], "lr": 0.02}]) for p in (whole, pieces)]
    assert independence_of(optimizers[1])
    for step in range(3):
        for index, (first, second) in enumerate(zip(whole, pieces, strict=True)):
            first.grad = None if index == step else torch.randn_like(first)
            second.grad = copy.deepcopy(first.grad)
        optimizers[0].step()
        Updater(optimizers[1]).update_all()
    torch.testing.assert_close(pieces, whole)
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))


def test_the_step_is_in_pieces_only_where_that_lowers_the_peak():
    assert "in pieces" in repr(assert_trains_alike(mlp(512, 1), adamw, steps(2, 2, 512)))
    assert "unchanged" in repr(assert_trains_alike(mlp(512, 1), adamw, steps(1, 1024, 512)))


def test_a_step_in_pieces_runs_its_closure_and_hooks_once(device):
    model, calls = mlp(512, 1).to(device), []
    optimizer = adamw(model)
    with fxmem.optimize(model, optimizer, sample_input=batch(2, 512, device)[0]) as handle:
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append(len(optimizer.state)))
        assert optimizer.step(lambda: model(batch(2, 512, device)[0]).sum().backward() or 7) == 7
    assert calls == ["before", 4] and "in pieces" in repr(handle)


def test_an_optimizer_with_a_step_of_its_own_is_left_whole():
    class Normalized(optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
            super().step()

    handle = assert_trains_alike(mlp(512, 1), lambda m: Normalized(m.parameters(), 1), steps(2, 2, 512))
    assert any("not bounded" in text for text in handle.warnings)
