import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxmem
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.training.optimizer import loss_scaler
from tests.training.loops import HALF, adamw, batch, mlp, sgd


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


class Reentrant(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=True)


@pytest.mark.parametrize("kind", [nn.Sequential, Reentrant])
def test_gradients_too_small_for_float16_come_back_unscaled_and_accumulate(kind, device):
    model, batches = kind(*mlp(16, 2)).to(device), [batch(device=device)[0] for _ in range(2)]
    plain, unscaled = copy.deepcopy(model), copy.deepcopy(model)

    def run(model):
        for inputs in batches:
            penalty = sum(parameter.square().sum() for parameter in model.parameters())
            (1e-7 * (model(inputs).float().square().mean() + 0.01 * penalty)).backward()
        return gradients(model)

    with fxmem.optimize(model, sgd(model), HALF):
        found = run(model)
    with torch.autocast(device, torch.float16):
        underflowed = run(unscaled)
    expected = run(plain)
    assert error(found, expected) < 0.01 < 0.3 < error(underflowed, expected)


def test_the_gradients_of_inputs_and_of_other_models_are_not_left_scaled(device):
    model, other, inputs = mlp().to(device), mlp().to(device), batch(device=device)[0].requires_grad_()
    (expected,) = torch.autograd.grad(model(inputs).mean(), inputs)
    with fxmem.optimize(model, sgd(model), HALF):
        (found,) = torch.autograd.grad(model(inputs).mean(), inputs)
        model(inputs).mean().backward()
        other(inputs.detach()).sum().backward()
    assert error(found, expected) < 0.01 and error(inputs.grad, expected) < 0.01
    assert torch.equal(other[-1][-1].bias.grad.cpu(), torch.full((16,), 8.0))


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_a_step_that_overflows_is_skipped_and_the_scale_follows(clip, monkeypatch, device):
    monkeypatch.setattr(loss_scaler, "_STEPS_TO_GROW", 2)
    model, (inputs, _), history = mlp().to(device), batch(1, device=device), []
    optimizer = adamw(model)
    with fxmem.optimize(model, optimizer, HALF) as handle:
        for _ in range(5):
            before = model[0][0].weight.clone()
            (3 * model(inputs)[0, 0]).backward()  # three times the scale must be below 65504
            clip(model.parameters(), 1.0)
            optimizer.step()
            model.zero_grad()
            history.append((not torch.equal(before, model[0][0].weight), handle.loss_scale))
    assert history == [(False, 2**15), (False, 2**14), (True, 2**14), (True, 2**15), (False, 2**14)]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_gradients_that_no_scale_makes_finite_raise():
    model = mlp(16, 1)
    with pytest.raises(fxmem.RewriteError, match="any loss scale"), fxmem.optimize(model, sgd(model), HALF):
        for _ in range(40):
            model(torch.full((2, 16), 1e6)).sum().backward()
            model.zero_grad()


def test_scaling_that_cannot_be_supplied_is_refused():
    model, half = mlp(), mlp().half()
    for arguments, cause in [
        ((model, None, HALF), "no optimizer"),
        ((model, sgd(model), dataclasses.replace(HALF, use_optimizer_in_backward=True)), "in_backward"),
        ((half, sgd(half), HALF), "float16 weights"),
    ]:
        with pytest.raises(fxmem.InputError, match=cause):
            fxmem.optimize(*arguments)
    with pytest.raises(fxmem.InputError, match="loss scaling"):
        fxmem.optimize(model, config=fxmem.Config(use_mixed_precision=True), device="T4")
    with (
        pytest.raises(fxmem.RewriteError, match="not in the optimizer"),
        fxmem.optimize(model, sgd(model[0]), HALF),
    ):
        model(batch()[0]).sum().backward()
    with fxmem.optimize(model, optimizer := sgd(model), HALF):
        with pytest.raises(fxmem.RewriteError, match="closure"):
            optimizer.step(lambda: None)
        model[0][0].bias.register_hook(lambda gradient: gradient.clamp(-1, 1))
        with pytest.raises(fxmem.RewriteError, match="hook"):
            model(batch()[0]).sum().backward()


@pytest.mark.host_cuda
def test_the_card_that_the_model_is_on_chooses_the_casts_and_whether_the_loss_is_scaled():
    for device, dtype, scale in (("cuda:0", torch.bfloat16, None), ("cuda:1", torch.float16, 2**16)):
        model, inputs = mlp().to(device), batch(device=device)[0]
        plain = copy.deepcopy(model)
        with fxmem.optimize(model, sgd(model), fxmem.Config(use_mixed_precision=True)) as handle:
            (1e-7 * model(inputs).square().mean()).backward()
            assert (Casts.of(handle.plan.recipe).dtype, handle.loss_scale) == (dtype, scale)
        (1e-7 * plain(inputs).square().mean()).backward()
        assert 0 < error(gradients(model), gradients(plain)) < 0.02
