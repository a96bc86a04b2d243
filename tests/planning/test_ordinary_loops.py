"""Loops that read the model's attributes, differentiate twice or have warm caches can be planned for."""

import copy
import functools

import pytest
import torch
from torch import nn

import fxmem
from benchmarks.meter import true_peak

BATCH = torch.randn(256, 16)


def mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))


def assert_same_gradients(eager, lean, run_eager, run_lean):
    for _ in range(2):
        run_eager()
        run_lean()
        for ours, theirs in zip(lean.parameters(), eager.parameters(), strict=True):
            assert (ours.grad is theirs.grad is None) or torch.equal(ours.grad, theirs.grad)


class Penalized(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x)
        self.penalty = y.abs().mean()
        return y

    def loss(self, output):
        return output.square().mean() + self.penalty + sum(block.penalty for block in self.inner)


def own_step(original, model, batch, optimizer):
    original.loss(model(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("way", ["closure", "method", "step", "after a run"])
@pytest.mark.slow(after=1)
def test_a_loss_may_read_what_forward_left_on_the_original_model(way):
    model = Penalized(nn.Sequential(*(Penalized(mlp()) for _ in range(3))))
    eager = copy.deepcopy(model)
    step = {"loss": model.loss if way == "method" else lambda output: model.loss(output)}
    if way == "step":
        step = {"step": functools.partial(own_step, model)}
    elif way == "after a run":
        model(BATCH)
    before = vars(model).get("penalty")
    lean = fxmem.transform(model, BATCH, budget="80%", device="cpu", **step)
    assert lean.plan.regions and vars(model).get("penalty") is before
    assert_same_gradients(
        eager, lean, lambda: eager.loss(eager(BATCH)).backward(), lambda: model.loss(lean(BATCH)).backward()
    )


def test_optimize_plans_with_such_a_loss():
    model = Penalized(nn.Sequential(*(Penalized(mlp()) for _ in range(3))))
    expected = fxmem.analyze(model, BATCH, loss=model.loss, device="cpu").peak_bytes
    with fxmem.optimize(model, torch.optim.AdamW(model.parameters()), budget="80%", loss=model.loss) as run:
        model.loss(model(BATCH)).backward()
    assert run.plan.baseline_peak_bytes == expected


def penalty(critic, batch, apart):
    point = batch.detach().requires_grad_()
    score = critic(point)
    (slope,) = torch.autograd.grad(score.sum(), point, create_graph=True)
    ((critic(batch) if apart else score).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()


@pytest.mark.parametrize("apart", [False, True])
def test_a_gradient_penalty_gets_a_plan_that_keeps_its_budget(apart):
    def build():
        return nn.Sequential(*(mlp() for _ in range(4)), nn.Linear(16, 1))

    def step(critic, batch, optimizer):
        penalty(critic, batch, apart)
        optimizer.step()
        optimizer.zero_grad()

    def start():
        critic = fxmem.transform(build(), plan=plan)
        return functools.partial(step, critic, BATCH.clone(), torch.optim.AdamW(critic.parameters()))

    plan = fxmem.plan(build(), BATCH, budget="92%", step=step, device="cpu")
    assert true_peak(start) <= plan.budget_bytes < plan.baseline_peak_bytes
    eager = build()
    lean = fxmem.transform(copy.deepcopy(eager), plan=plan)
    assert_same_gradients(eager, lean, *(functools.partial(penalty, m, BATCH, apart) for m in (eager, lean)))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.table, self.length = mlp(), None, 0

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(len(x)).sin()[:, None]
        return x + self.mlp(x + self.table)


class Growing(Cached):
    def forward(self, x):
        if len(x) > self.length:
            self.extend(len(x))
        return x + self.mlp(x + self.sines)

    def extend(self, length):
        self.length = length
        self.register_buffer("sines", torch.arange(length).sin()[:, None], persistent=False)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.cached, self.norm = Cached(), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.cached(x)).tanh()


@pytest.mark.parametrize("block", [Cached, Growing, Nested])
def test_a_plan_from_a_model_that_has_run_applies_to_a_new_one(block):
    warm = nn.Sequential(*(block() for _ in range(3)))
    fresh = copy.deepcopy(warm)
    warm(BATCH)
    plan = fxmem.plan(warm, BATCH, budget="80%", loss=torch.mean, device="cpu")
    lean = fxmem.transform(fresh, plan=plan)
    assert fxmem.measure(lean, BATCH, loss=torch.mean, device="cpu").peak_bytes <= plan.budget_bytes
    assert_same_gradients(
        warm, lean, lambda: warm(BATCH).mean().backward(), lambda: lean(BATCH).mean().backward()
    )
