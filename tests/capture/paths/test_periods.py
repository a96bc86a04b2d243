"""A loop that does something else on every Nth call is counted on that call too."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from tests.spy import Spy
from tests.truth import without_absent_workspaces

WIDTH = 64


def network():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(3)))


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def by_remainder(every):
    state = SimpleNamespace(calls=0)

    def is_due():
        state.calls += 1
        return state.calls % every == 0

    return is_due


def by_first_call(every):
    calls = [-1]

    def is_due():
        calls[0] += 1
        return not calls[0] % every

    return is_due


def by_reset(every):
    state = {"pending": every - 2}

    def is_due():
        state["pending"] += 1
        if state["pending"] < every:
            return False
        state["pending"] = 0
        return True

    return is_due


def by_countdown(every):
    left = every

    def is_due():
        nonlocal left
        left -= 1
        due = left == 0
        left = every if due else left
        return due

    return is_due


def by_samples(every):
    seen = 0

    def is_due():
        nonlocal seen
        seen += 16
        return divmod(seen, 16 * every)[1] == 0

    return is_due


def by_iterator(every):
    calls = itertools.count(1)
    return lambda: next(calls) % every == 0


def by_tensor(every):
    calls = torch.zeros((), dtype=torch.long)
    return lambda: bool(calls.add_(1) % every == 0)


def by_array(every):
    calls = np.zeros(1, int)
    return lambda: np.add(calls, 1, out=calls)[0] % every == 0


def by_cast(every):
    calls = torch.zeros(1)
    return lambda: int(calls.add_(1)) % every == 0


def by_item(every):
    calls = torch.zeros(1)
    return lambda: calls.add_(1).item() > every


def by_enumerate(every):
    batches = enumerate(itertools.repeat(None), 1)
    return lambda: next(batches)[0] % every == 0


def by_cycle(every):
    turns = itertools.cycle(["critic"] * (every - 1) + ["generator"])
    return lambda: next(turns) == "generator"


def by_history(every):
    history = []
    return lambda: history.append(0.5) or len(history) % every == 0


def starting_at(zero):
    def by_number(every):
        state = SimpleNamespace(calls=zero)

        def is_due():
            state.calls += 1
            return state.calls % every == 0

        return is_due

    return by_number


def accumulating(is_due, calls=None):
    def step(model, batch, optimizer):
        if calls is not None:
            calls.append(1)
        model(batch).square().mean().backward()
        if is_due():
            update(optimizer)

    return step


def real_peak(make_step, calls, rows, rewrite=lambda model: model, build=network):
    def start():
        model, batch, step = rewrite(build()), torch.randn(rows, WIDTH), make_step()
        optimizer = torch.optim.AdamW(model.parameters())
        return lambda: [step(model, batch, optimizer) for _ in range(calls)]

    return true_peak(start)


def analyze(step, rows, build=network, **more):
    return fxmem.analyze(build(), torch.randn(rows, WIDTH), step=step, **{"device": "cpu", **more})


@pytest.fixture(scope="module")
def accumulated():
    return {rows: real_peak(lambda: accumulating(by_remainder(3)), 3, rows) for rows in (4, 256)}


@pytest.mark.parametrize(
    "counter", [by_remainder, by_first_call, by_reset, by_countdown, by_samples, by_iterator, by_tensor]
)
def test_any_period_is_counted_in_a_few_calls(counter, accumulated):
    draw = random.Random(counter.__name__)
    for every, rows in ((2, 256), (3, 256), (draw.randint(4, 99), 4), (draw.randint(1000, 50_000), 256)):
        calls = Spy()
        report = analyze(accumulating(counter(every), calls), rows)
        assert report.peak_bytes == pytest.approx(accumulated[rows], abs=1024), every
        assert len(calls) <= 10
        assert not any("keeps" in warning for warning in report.warnings)


def test_the_counter_stays_as_it_was_and_measure_follows_it(accumulated):
    is_due = by_remainder(1000)
    analyze(accumulating(is_due), 4)
    measured = fxmem.measure(network(), torch.randn(4, WIDTH), step=accumulating(is_due), device="cpu")
    assert measured.peak_bytes == pytest.approx(accumulated[4], abs=256)
    (calls,) = (cell.cell_contents.calls for cell in is_due.__closure__ if cell.cell_contents != 1000)
    assert type(calls) is int and calls == 0


def test_accelerates_accumulation_is_counted(accumulated):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=500)
    try:
        model = network()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

        def step(model, batch, optimizer):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                update(optimizer)

        report = analyze(step, 256, lambda: model, optimizer=optimizer)
        assert report.peak_bytes == pytest.approx(accumulated[256], abs=256)
        assert (accelerator.step, accelerator.sync_gradients, report.warnings) == (0, True, [])
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_a_loss_scaler_lets_the_optimizer_step(device):
    scalers = []

    def step(model, batch, optimizer):
        scalers[:] = scalers or [torch.amp.GradScaler(batch.device.type)]
        scalers[0].scale(model(batch).square().mean()).backward()
        scalers[0].step(optimizer)
        scalers[0].update()
        optimizer.zero_grad()

    report = analyze(step, 4, device=device)
    assert report.breakdown["optimizer"] >= 2 * report.breakdown["parameters"]
    assert not any("No call" in warning for warning in report.warnings)


def with_extras(*conditions, accumulation=1):
    """Each condition on the call's number adds a costly term to the loss."""
    state = SimpleNamespace(calls=0, updates=0)

    def step(model, batch, optimizer):
        state.calls += 1
        output = model(batch)
        terms = [output.repeat(1, 8).exp().mean() for condition in conditions if condition(state)]
        sum(terms, output.mean()).backward()
        if state.calls % accumulation == 0:
            update(optimizer)
            state.updates += 1

    return step


EXTRAS = {
    "a lazy penalty": lambda n: with_extras(lambda s: s.calls % n == n - 1),
    "after a warm-up": lambda n: with_extras(lambda s: s.calls / n > 1),
    "two at once": lambda n: with_extras(lambda s: s.calls % 3 == 0, lambda s: s.calls % n == 0),
    "while accumulating": lambda n: with_extras(lambda s: s.calls % n == 0, accumulation=2),
    "by updates": lambda n: with_extras(lambda s: s.updates % n == n - 1, accumulation=2),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_a_costlier_call_sets_the_peak_however_late_it_comes(name):
    truth = real_peak(lambda: EXTRAS[name](5), 15, 64)
    assert analyze(EXTRAS[name](10_001), 64).peak_bytes == pytest.approx(truth, abs=256)


def penalised(is_due):
    return with_extras(lambda _: is_due())


def test_costlier_work_is_found_wherever_the_count_is_kept():
    truth = real_peak(lambda: penalised(by_remainder(2)), 2, 64)
    kinds = by_iterator, by_enumerate, by_cycle, by_history, by_tensor, by_cast, by_item
    for counter in (*kinds, starting_at(0.0), starting_at(np.int64(0))):
        report = analyze(penalised(counter(701)), 64)
        assert report.peak_bytes == pytest.approx(truth, abs=256), counter
    assert "len" not in globals()


def test_a_queues_position_is_not_taken_for_a_count():
    queue, position = torch.zeros(64, WIDTH), torch.zeros(1, dtype=torch.long)

    def step(model, batch, optimizer):
        start = int(position)
        queue[start : start + 16] = batch
        position[0] = (start + 16) % 64
        model(batch).sum().backward()
        update(optimizer)

    assert not analyze(step, 16).warnings and not position


def test_a_plan_holds_on_the_call_that_the_optimizers_count_picks():
    def step(model, batch, optimizer):
        state = optimizer.state.get(model[0][0].bias)
        model(batch.repeat(4, 1) if state and state["step"] % 7 == 5 else batch).sum().backward()
        update(optimizer)

    plan = fxmem.plan(network(), torch.randn(256, WIDTH), budget="90%", step=step, device="cpu")
    peak = real_peak(lambda: step, 7, 256, lambda model: fxmem.transform(model, plan=plan))
    assert plan.regions and peak <= plan.budget_bytes


@pytest.mark.parametrize("waits", [True, False])
def test_what_calls_keep_until_the_update_is_counted_for_each(waits):
    def make_step():
        kept, is_due = [], by_remainder(7)

        def step(model, batch, optimizer):
            output = model(batch)
            if not waits:
                output.sum().backward()
            kept.append(output.sum() if waits else output.detach())
            if is_due():
                if waits:
                    sum(kept).backward()
                update(optimizer)
                kept.clear()

        return step

    assert analyze(make_step(), 256).peak_bytes == pytest.approx(real_peak(make_step, 7, 256), abs=256)


def test_a_second_optimizer_that_steps_rarely_is_counted():
    def build(counter, every):
        critic, generator, is_due = network(), network(), counter(every)
        first, second = (torch.optim.AdamW(each.parameters()) for each in (critic, generator))

        def step(critic, batch, first):
            critic(generator(batch).detach()).mean().backward()
            update(first)
            if is_due():
                critic(generator(batch)).mean().backward()
                update(second)

        return critic, torch.randn(4, WIDTH), first, step

    def start():
        *arguments, step = build(by_remainder, 3)
        return lambda: [step(*arguments) for _ in range(3)]

    truth = true_peak(start)
    for counter, tolerance in ((by_remainder, 0.001), (by_array, 0.15)):
        critic, batch, first, step = build(counter, 700)
        report = fxmem.analyze(critic, batch, step=step, optimizer=first, device="cpu")
        assert report.peak_bytes == pytest.approx(truth, rel=tolerance)
        assert report.breakdown["optimizer"] >= 2 * report.breakdown["parameters"]


def test_a_late_call_that_ends_the_run_is_left_out_with_a_warning():
    def ends(state):
        if state.calls >= 5000:
            raise SystemExit

    report = analyze(with_extras(ends), 64)
    assert report.peak_bytes == analyze(with_extras(), 64).peak_bytes
    assert any("not counted" in warning for warning in report.warnings)


def test_a_plan_keeps_its_budget_over_the_whole_period():
    def step():
        return with_extras(lambda s: False, accumulation=4)

    plan = fxmem.plan(network(), torch.randn(512, WIDTH), budget="90%", step=step(), device="cpu")
    peak = real_peak(step, 4, 512, lambda model: fxmem.transform(model, plan=plan))
    assert plan.regions and peak <= plan.budget_bytes


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, task):
        return self.heads[task](self.body(x)).square().mean()


@pytest.mark.slow
def test_parameters_that_another_batch_may_reach_are_in_the_bound_and_the_budget():
    def start(plan=None):
        model, x = Tasks() if plan is None else fxmem.transform(Tasks(), plan=plan), torch.randn(512, WIDTH)
        optimizer = torch.optim.AdamW(model.parameters())
        return lambda: [(model(x, task).backward(), update(optimizer)) for task in range(3)]

    example = torch.randn(512, WIDTH), 0
    report = fxmem.analyze(Tasks(), example, device="cpu")
    assert report.peak_bytes < true_peak(start) <= report.upper_bound_bytes
    assert "heads.1.weight and 3 more" in str(report.to_dict()["upper_bound_reasons"])
    lowest = fxmem.plan(Tasks(), example, budget="min", device="cpu").peak_bytes
    with pytest.raises(fxmem.BudgetError, match="Freeze"):
        fxmem.plan(Tasks(), example, budget=lowest, device="cpu")
    plan = fxmem.plan(Tasks(), example, budget=report.peak_bytes, device="cpu")
    assert true_peak(lambda: start(plan)) <= report.peak_bytes


@pytest.mark.cuda
def test_a_scaled_loop_that_accumulates_is_counted_as_it_runs_on_a_gpu(monkeypatch):
    without_absent_workspaces(monkeypatch)

    def build(every):
        scaler, is_due = torch.amp.GradScaler("cuda"), by_remainder(every)

        def step(model, batch, optimizer):
            scaler.scale(model(batch).square().mean()).backward()
            if is_due():
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

        return network().cuda(), torch.randn(4, WIDTH, device="cuda"), step

    def start():
        model, batch, step = build(3)
        optimizer = torch.optim.AdamW(model.parameters())
        return lambda: [step(model, batch, optimizer) for _ in range(3)]

    truth = true_peak(start, "cuda")
    model, batch, step = build(1000)
    assert fxmem.analyze(model, batch, step=step).peak_bytes == pytest.approx(truth, rel=0.01)
