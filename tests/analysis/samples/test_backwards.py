import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from tests.training.test_accumulation import assert_whole


class Passing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, rule):
        ctx.rule = rule
        ctx.save_for_backward(tensor)
        return tensor * 1

    @staticmethod
    def backward(ctx, gradient):
        return ctx.rule(gradient, *ctx.saved_tensors), None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, rule):
        ctx.rule = rule
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, ctx.rule(gradient.T @ x, weight), None


class Model(nn.Module):
    def __init__(self, place, rule):
        super().__init__()
        self.weight, self.place, self.rule = nn.Parameter(torch.randn(3, 4).double()), place, rule
        if place == "weight hook":
            self.weight.register_hook(lambda gradient: rule(gradient, torch.ones_like(gradient)))

    def forward(self, x):
        if self.place == "product":
            return Product.apply(x, self.weight, self.rule)
        y = x @ (Passing.apply(self.weight, self.rule) if self.place == "weight" else self.weight).T
        if self.place == "sample hook" and y.requires_grad:
            y.register_hook(lambda gradient: self.rule(gradient, y.detach()))
        return Passing.apply(y, self.rule).relu_() if self.place == "sample" else y


def straight_through(gradient, given):
    gradient = gradient.clone()
    gradient[given.abs() > 1] = 0
    return gradient


def clipped(gradient, _):
    if (norm := gradient.norm().item()) > 5:
        return gradient * (5 / norm)


def clipped_in_place(gradient, _):
    if gradient.norm() > 5:
        gradient.mul_(5 / gradient.norm())


def watched(gradient, _):
    assert gradient.norm() < 1e3
    print(gradient.numpy().max(), gradient.norm().item())
    return gradient


RULES = {
    "clipped": clipped,
    "clipped in place": clipped_in_place,
    "numpy": lambda g, given: torch.from_numpy(g.numpy().clip(-0.01, 0.01)),
    "watched": watched,
    "straight through": straight_through,
    "reversed": lambda g, given: -g / 2,
    "constant": lambda g, given: g + 0.1 * given,
    "bound": lambda g, given: g.clamp(-0.01, 0.01),
    "norm": lambda g, given: g / g.norm(),
    "centred": lambda g, given: g - g.sum(0),
    "branch": lambda g, given: g * 0.5 if g.norm() > 0.01 else g,
}
RIGHT = [("product", "straight through"), ("weight", "straight through"), ("weight hook", "reversed")]
RIGHT += [("sample", "constant"), ("sample hook", "bound"), ("weight", "centred")]
RIGHT += [("weight hook", "watched"), ("sample hook", "watched")]
WRONG = [("product", "constant"), ("product", "bound"), ("weight", "constant"), ("weight", "branch")]
WRONG += [("weight hook", "bound"), ("sample", "centred"), ("sample hook", "norm")]
WRONG += [("weight hook", "clipped"), ("sample hook", "clipped in place"), ("weight", "numpy")]


@pytest.mark.parametrize(("place", "rule"), RIGHT)
def test_a_backward_that_is_linear_or_keeps_samples_apart_is_accumulated(place, rule):
    model, x, y = Model(place, RULES[rule]), torch.randn(6, 4).double(), torch.randn(6, 3).double()
    assert_whole(model, F.mse_loss(model(x), y), x, micro_batch=2, loss=F.mse_loss, target=y)


@pytest.mark.parametrize(("place", "rule"), WRONG)
def test_a_backward_that_each_micro_batch_would_change_is_refused(place, rule):
    model, x, y = Model(place, RULES[rule]), torch.randn(6, 4).double(), torch.randn(6, 3).double()
    with pytest.raises(fxmem.InputError, match=r"The (backward of P|gradient hook)"):
        fxmem.accumulate(model, x, micro_batch=2, loss=F.mse_loss, target=y)
    assert model.weight.grad is None


def test_a_hook_that_logs_hears_of_real_gradients_alone(capsys):
    model, log = nn.Linear(4, 3), []
    model.weight.register_hook(lambda gradient: log.append(gradient.clone()) or print(gradient.norm().item()))
    fxmem.accumulate(model, torch.randn(6, 4), micro_batch=2, loss=F.mse_loss, target=torch.randn(6, 3))
    assert len(log) == len(capsys.readouterr().out.split()) == 3
    torch.testing.assert_close(sum(log), model.weight.grad)


def test_such_a_backward_in_the_loss_runs_once_on_cached_outputs():
    model, x, y = nn.Linear(4, 3).double(), torch.randn(6, 4).double(), torch.randn(6, 3).double()

    def loss(output, target):
        return Passing.apply(F.mse_loss(output, target), lambda gradient, _: torch.ones_like(gradient))

    assert_whole(model, loss(model(x), y), x, micro_batch=2, loss=loss, target=y, mean_over="samples")
