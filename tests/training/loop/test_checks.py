"""What a loop does outside its models' calls, and what no plan foresaw, keeps the budget or raises."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from tests.training.loops import batch, mlp
from tests.training.test_loops import ROWS, assert_kept, plannings, sgd, tower, update  # noqa: F401
from tests.truth import without_absent_workspaces


def l1(z):
    target = torch.ones(len(z), 256)
    wide = z.repeat(1, 32)
    (wide - target).abs().mean().backward()


def squared(z):
    target = torch.ones(len(z), 256)
    F.mse_loss(z.repeat(1, 32), target).backward()


def triplet(z):
    distances, same = torch.cdist(z, z), torch.eye(len(z), dtype=torch.bool)
    ((distances * same).max(1).values - (distances + 1e3 * same).min(1).values).mean().backward()


@pytest.mark.parametrize("loss", [l1, squared, triplet])
def test_a_loss_is_predicted_with_its_targets_and_masks(loss):
    kept = []

    def build():
        model = fxmem.wrap(nn.Linear(8, 8), budget="1GiB", optimizer="sgd")
        kept.append(fxmem.handle_of(model))
        return lambda: (loss(model(torch.randn(256, 8))), model.zero_grad())

    peak = true_peak(build)
    assert peak <= kept[0].plan.peak_bytes <= 1.5 * peak


def test_a_loss_over_pairs_is_planned_for_the_square_of_a_larger_batch():
    def pairs(model, x, optimizer):
        z = model(x)
        F.cross_entropy(z @ z.T, torch.arange(len(z))).backward()
        update(optimizer)

    assert_kept(lambda: tower(2), pairs, 0.95, rows=(ROWS // 2, ROWS))


@pytest.mark.parametrize("as_list", [False, True])
def test_training_other_layers_than_before_keeps_the_budget(as_list, plannings):  # noqa: F811
    budget, counts = 2816 * 1024, []

    def build():
        model, (x, y) = mlp(64, 8), batch(1024, 64)
        fxmem.wrap([model] if as_list else model, budget=budget, optimizer="sgd")

        def step():
            for layer in (7, 0):  # backward reaches the first through all the others
                model.requires_grad_(False)[layer].requires_grad_()
                F.cross_entropy(model(x), y).backward()
                model.zero_grad()
            counts.append(len(plannings))

        return step

    assert true_peak(build) <= budget
    assert counts[-1] == counts[-2]


def views(model, count, rows=ROWS):
    sum(model(torch.randn(rows, 8)).sum() for _ in range(count)).backward()
    model.zero_grad()


def test_more_views_than_before_raise_before_their_backward_and_then_fit():
    model = fxmem.wrap(tower(2), budget="700KiB", optimizer="sgd")
    views(model, 1)
    with pytest.raises(fxmem.BudgetError, match="can be run again"):
        views(model, 3)
    assert all(weight.grad is None for weight in model.parameters())
    views(model, 3)
    assert fxmem.handle_of(model).plan.peak_bytes <= 700 * 1024


def test_after_a_sample_the_first_step_raises_if_it_is_over():
    model = fxmem.wrap(nn.Linear(8, 64), None, torch.zeros(ROWS, 8), budget="600KiB", optimizer="sgd")
    with pytest.raises(fxmem.BudgetError):
        sum(model(torch.randn(ROWS, 8)).exp().sum() for _ in range(5)).backward()
    assert model.weight.grad is None


def test_an_evaluation_that_would_be_over_raises_before_it_runs():
    model = fxmem.wrap(tower(1), budget="700KiB", optimizer="sgd")
    views(model, 1)
    with torch.no_grad():
        assert len(model(torch.randn(2 * ROWS, 8))) == 2 * ROWS
        with pytest.raises(fxmem.BudgetError, match="without gradients"):
            model(torch.randn(3 * ROWS, 8))


class Repeating(nn.Linear):
    times, calls = 1, 0

    def forward(self, x):
        self.calls += 1
        for _ in range(self.times):
            x = super().forward(x).exp()
        return x.sum()


def test_a_changed_attribute_is_planned_for_before_the_call_and_a_counter_is_not():
    model, x = fxmem.wrap(Repeating(8, 8), budget="1GiB"), torch.zeros(ROWS, 8)
    plans = []
    for model.times in (1, 1, 1, 4):
        loss = model(x)
        plans.append(fxmem.handle_of(model).plan)
        loss.backward()
        model.zero_grad()
    assert plans[0] is plans[2] and plans[3].baseline_peak_bytes > plans[0].baseline_peak_bytes + x.nbytes


class Deepening(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.settings = nn.Linear(8, 64), nn.Linear(64, 8), {"times": 3}

    def forward(self, x):
        x = self.first(x)
        for _ in range(self.settings["times"]):
            x = x.sin()
        return self.second(x)


def test_a_block_that_leaves_its_planned_path_raises_before_backward():
    model = fxmem.wrap(nn.Sequential(*(Deepening() for _ in range(3))), budget="1400KiB", optimizer="sgd")
    views(model, 1)
    assert fxmem.handle_of(model).plan.recipe.traces
    for block in model:
        block.settings["times"] = 12
    with pytest.raises(fxmem.BudgetError):
        views(model, 1)


@dataclasses.dataclass
class Tokens:
    x: torch.Tensor


class Attending(nn.Linear):
    def forward(self, batch):
        x = super().forward(batch.x)
        return (x @ x.mT).softmax(-1).sum()


def test_a_compiled_call_of_as_many_elements_in_another_shape_is_planned_for():
    short, long = Tokens(torch.zeros(32, 8, 8)), Tokens(torch.zeros(1, 256, 8))
    model = fxmem.wrap(Attending(8, 8), None, (short,), budget="200KiB")
    try:
        torch.compile(model, backend="eager", fullgraph=True)(short).backward()
        model.zero_grad()
        with pytest.raises(fxmem.BudgetError):
            torch.compile(model, backend="eager")(long)
    finally:
        torch.compiler.reset()


def test_memory_that_only_the_allocator_shows_is_planned_for_or_refused(device, monkeypatch, caplog):
    if device == "cpu":
        pytest.skip("the CPU has no counters")
    without_absent_workspaces(monkeypatch)
    budget, x, kept = 1200 * 1024, torch.randn(ROWS, 8, device=device), []
    model = tower(3).to(device)
    before = torch.cuda.memory_allocated(device)
    optimizer = sgd(model)

    def peak():
        torch.cuda.reset_peak_memory_stats(device)
        model(x).sum().backward()
        update(optimizer)
        return torch.cuda.max_memory_allocated(device) - before

    with fxmem.optimize(model, optimizer, budget=budget):
        assert peak() <= budget and not caplog.text
        kept.append(torch.empty(400 * 1024, dtype=torch.uint8, device=device))
        assert peak() > budget and "does not see" in caplog.text
        assert peak() <= budget
        kept.append(torch.empty(budget, dtype=torch.uint8, device=device))
        with pytest.raises(fxmem.BudgetError):
            peak(), peak()


def test_a_loop_whose_batches_keep_growing_is_planned_for_a_few_times():
    model, plans = fxmem.wrap(nn.Linear(8, 8), budget="1GiB", optimizer="sgd"), []
    for rows in range(256, 384, 8):
        views(model, 2, rows)
        plans.append(fxmem.handle_of(model).plan)
    assert len({*map(id, plans)}) == 3
