"""Plans and advice for compiled steps. The backend "aot_eager" has Inductor's partitioner, and no C++."""

import copy

import pytest
import torch
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from benchmarks.workloads import Case, build, trainer
from fxmem.planning import planner
from fxmem.recipes import Recipe
from fxmem.rewrite import apply
from fxmem.rewrite.techniques.memory_budget import MemoryBudget

COMPILE = {"backend": "aot_eager"}


def stack(depth=4):
    blocks = (nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16)) for _ in range(depth))
    return Case(nn.Sequential(*blocks), torch.randn(4096, 16), loss=torch.sum)


@pytest.fixture(autouse=True)
def no_compiled_code():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("regions", [True, False])
def test_a_compiled_step_keeps_its_budget_with_eagers_gradients(regions, monkeypatch):
    if not regions:
        monkeypatch.setattr(planner, "first_within", lambda *_: None)
    case = build(stack)
    step = {"device": "cpu", "compile": COMPILE, **case.step}
    found = fxmem.plan(case.model, case.inputs, budget="70%", **step)
    assert bool(found.regions) != bool(MemoryBudget.of(found.recipe)) and (regions or not found.regions)
    points = [(point.peak_bytes, point.slowdown) for point in found.curve]
    assert points[0] == (found.baseline_peak_bytes, 0) and (found.peak_bytes, found.slowdown) in points
    found = fxmem.Plan.from_dict(found.to_dict())

    def lean(case):
        return fxmem.transform(case.model, plan=found, compile=COMPILE)

    true = true_peak(trainer(stack, lean))
    assert true <= found.budget_bytes and true == pytest.approx(found.peak_bytes, abs=512)
    assert torch._functorch.config.activation_memory_budget == 1
    plain = copy.deepcopy(case.model)
    for model in (plain, lean(case)):
        model(case.inputs).sum().backward()
    for ours, theirs in zip(case.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


class Unrepeatable(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.shift = nn.Linear(4, 64), nn.Linear(64, 4), nn.Buffer(torch.ones(64))

    def forward(self, x):
        hidden = nn.functional.dropout(self.up(x).sin(), 0.3).sin()
        hidden = (hidden * hidden.new_empty(len(x), 1).bernoulli_(0.7) + torch.randn(64)).sin()
        hidden = (hidden + self.shift.view(1, -1)).sin()
        self.shift.add_(1)
        return self.down(hidden).sin()


@pytest.mark.parametrize("techniques", [None, (), (MemoryBudget(("",), 5),)])
def test_no_draw_and_no_read_of_a_changed_buffer_is_repeated(techniques):
    plain, inputs = nn.Sequential(Unrepeatable(), Unrepeatable()), torch.randn(256, 4)
    lean = copy.deepcopy(plain)
    lean = fxmem.transform(lean) if techniques is None else apply(lean, Recipe(techniques=techniques))
    for model in (plain, torch.compile(lean, **COMPILE)):
        torch.manual_seed(0)
        model(inputs).sum().backward()
    for ours, theirs in zip(lean.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return (x * self.weight).sin().cos().exp()


def test_advice_offers_compiling_with_its_simulated_peak(monkeypatch):
    monkeypatch.setattr("fxmem.planning.advice.remedies._WORTH_COMPILING", 0)
    model, inputs = nn.Sequential(Gate()), torch.randn(1, 4096, 64)
    step = {"device": "T4", "loss": torch.sum, "autocast": "fp16"}
    (item,) = (each for each in fxmem.analyze(model, inputs, **step).advice if each.kind == "compile")
    names = {"model": model}
    exec(item.snippet.partition("# In each step")[0], names)
    report = fxmem.analyze(names["model"], inputs, **step)
    assert report.to_dict()["compiled"] and report.peak_bytes == item.peak_bytes
