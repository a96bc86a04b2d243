"""State that a step reaches in any way is put back, and an optimizer that it reaches is counted."""

import contextvars
import functools
import itertools
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fxmem
from fxmem.capture import measurement
from fxmem.capture.sandbox.reachable import Reachable

STEPS = 0


class Trainer:
    instances_stepped = 0

    def __init__(self, device="cpu"):
        self.model, self.critic = nn.Linear(8, 8, device=device), nn.Linear(8, 1, device=device)
        self.ema = [p.detach().clone() for p in self.model.parameters()]
        self.optimizer = torch.optim.Adam([*self.model.parameters(), *self.critic.parameters()])
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.scaler = torch.amp.GradScaler(device, growth_interval=1)
        self.generators = torch.Generator(device), random.Random(0), np.random.default_rng(0)
        self.ids, self.order = itertools.count(), itertools.cycle(enumerate("abc"))
        self.batches = iter(DataLoader(torch.arange(80.0).view(10, 8), 2))
        self.steps, self.log, self.fails = 0, [], False
        self.local, self.turn = threading.local(), contextvars.ContextVar("turn", default=0)
        self.local.steps = 0

    def step(self, x):
        global STEPS
        STEPS, self.steps = STEPS + 1, self.steps + 1
        type(self).instances_stepped += 1
        self.local.steps += 1
        self.turn.set(self.turn.get() + 1)
        self.log.append((self.local.steps, self.turn.get()))
        noise = torch.rand(8, generator=self.generators[0], device=x.device) + next(self.batches).to(x.device)
        self.scaler.scale(self.critic(self.model(x + noise)).sum()).backward()
        self.scaler.step(self.optimizer), self.scaler.update(), self.scheduler.step()
        self.optimizer.zero_grad()
        for average, parameter in zip(self.ema, self.model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.5)
        self.log.append((next(self.ids), next(self.order), *(g.random() for g in self.generators[1:])))
        if self.fails:
            raise ValueError("no")

    def state(self):
        parts = (self.model, self.critic, self.optimizer, self.scheduler, self.scaler)
        return repr(([part.state_dict() for part in parts], self.ema, self.steps, self.log))


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


def through_globals(trainer):
    module = types.ModuleType("training_state")
    exec("def helper(x):\n    trainer.step(x)\n", vars(module))
    module.trainer = trainer
    return lambda _, x, __: module.helper(x)


def through_a_class(trainer):
    class Registry:
        current = trainer

    return lambda _, x, __: Registry.current.step(x)


def through_many_objects(trainer):
    for _ in range(20):
        trainer = Slotted({"key": [types.SimpleNamespace(inner=trainer)]})

    def step(_, x, __, outer=trainer):
        while not hasattr(outer, "step"):
            outer = outer.inner["key"][0].inner
        outer.step(x)

    return step


WAYS = [
    through_globals,
    through_a_class,
    through_many_objects,
    lambda trainer: functools.partial(lambda method, _, x, __: method(x), trainer.step),
]


@pytest.mark.parametrize("run", [fxmem.analyze, fxmem.measure])
@pytest.mark.parametrize("way", WAYS, ids=["globals", "class", "objects", "partial"])
def test_training_goes_on_as_if_nothing_had_run(run, way, device):
    x, states = torch.randn(2, 8, device=device), []
    for analysed in (False, True):
        torch.manual_seed(0)
        trainer = Trainer(device)
        trainer.step(x)
        if analysed:
            counts = STEPS, Trainer.instances_stepped
            run(trainer.model, x, step=way(trainer), device=device)
            trainer.fails = True
            with pytest.raises(fxmem.CaptureError, match="ValueError: no"):
                run(trainer.model, x, step=way(trainer), device=device)
            trainer.fails = False
            assert counts == (STEPS, Trainer.instances_stepped)
        trainer.step(x)
        states.append(trainer.state())
    assert states[0] == states[1]


@pytest.mark.parametrize("way", WAYS, ids=["globals", "class", "objects", "partial"])
def test_what_the_step_names_is_counted_and_nothing_else(way):
    trainer = Trainer()
    trainer.retired, trainer.scaler = nn.Linear(64, 64), torch.amp.GradScaler("cpu", enabled=False)
    report = fxmem.analyze(trainer.model, torch.randn(2, 8), step=way(trainer), device="cpu")
    weights = 4 * (8 * 8 + 8 + 8 + 1)
    assert report.breakdown["optimizer"] == 2 * weights + 4 * 4
    if way is not through_many_objects:
        assert report.breakdown["parameters"] == weights


@pytest.mark.parametrize("run", [fxmem.analyze, fxmem.measure])
@pytest.mark.parametrize("wrap", [iter, enumerate, itertools.cycle])
def test_a_running_generator_is_refused_untouched(run, wrap):
    numbers = (number for number in range(9))
    holder = {"numbers": wrap(numbers)}
    with pytest.raises(fxmem.CaptureError, match=r"cannot be rewound \(generator\) at .*test_reachable"):
        run(nn.Linear(8, 8), torch.randn(2, 8), step=lambda *_: next(holder["numbers"]), device="cpu")
    assert next(numbers) == 0


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True, "timeout": 5}])
def test_a_loader_with_workers_is_analysed_as_one_without(options):
    def peak(loader):
        def step(model, _, optimizer):
            for x in loader:
                model(x).square().sum().backward()

        return fxmem.analyze(nn.Linear(8, 64), rows[:1], step=step, device="cpu").peak_bytes

    rows = torch.randn(64, 8)
    loader = DataLoader(rows, 32, num_workers=1, **options)
    assert peak(loader) == peak(DataLoader(rows, 32)) > peak(DataLoader(rows, 16))
    assert loader.num_workers == 1


@pytest.mark.parametrize("run", [fxmem.analyze, fxmem.measure])
def test_a_step_may_pin_its_batch(run, device):
    if device == "cpu":
        pytest.skip("only a GPU's batch is pinned")

    def step(model, x, optimizer):
        model(x.pin_memory().to(device, non_blocking=True)).sum().backward()

    assert run(nn.Linear(8, 8, device=device), torch.randn(2, 8), step=step).peak_bytes


@pytest.mark.parametrize("run", [fxmem.analyze, fxmem.measure])
def test_a_hugging_face_trainer_and_its_progress_bar_stay_as_they_were(run, tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    from tqdm import tqdm

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=4)
    model, ids = transformers.GPT2LMHeadModel(config), torch.zeros(1, 4).long()
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    )
    trainer.create_optimizer_and_scheduler(10)
    trainer.current_gradient_accumulation_steps, bar = 1, tqdm(total=10)

    def step(model, batch, _):
        loss = trainer.training_step(model, dict(batch))
        trainer.optimizer.step(), trainer.lr_scheduler.step(), model.zero_grad()
        trainer.log({"loss": loss.item()}), bar.update()
        trainer.save_model()

    def state():
        parts = (model, trainer.optimizer, trainer.lr_scheduler)
        return repr(([part.state_dict() for part in parts], trainer.state, bar.n, list(tmp_path.iterdir())))

    with bar:
        before = state()
        run(model, {"input_ids": ids, "labels": ids}, step=step, device="cpu")
        assert state() == before


def test_measure_puts_back_tensors_that_it_cannot_find_or_copy(device):
    @functools.cache
    def hidden():
        return torch.zeros(2**19, device=device), torch.ones(8, requires_grad=True, device=device)

    bank, scale = hidden()
    steps = itertools.count(1)

    def step(model, x, optimizer):
        (model(x) * hidden()[1]).sum().backward()
        if next(steps) % 2 == 0:
            hidden()[0][5:9] += 1
            hidden()[1].data.mul_(2)

    fxmem.measure(nn.Linear(8, 8), torch.randn(2, 8), step=step, device=device)
    assert not bank.any() and scale.grad is None and scale.tolist() == [1] * 8


def test_watching_for_writes_does_not_change_the_measured_peak(device, monkeypatch):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), torch.randn(256, 64)

    def step(model, x, optimizer):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    watched = fxmem.measure(model, x, step=step, device=device).peak_bytes
    monkeypatch.setattr(measurement, "_may_write_elsewhere", lambda *_: False)
    assert fxmem.measure(model, x, step=step, device=device).peak_bytes == watched


def test_a_large_dataset_is_not_searched_but_a_module_in_it_is_found():
    module = nn.Linear(1, 1)
    data = [{"ids": [number]} for number in range(50_000)] + [module]
    found = Reachable([lambda: data]).objects
    assert len(found) < 25_000 and any(item is module for item in found)


def test_every_patched_attribute_is_restored(device):
    def namespaces():
        names = ("torch", "os", "io", "builtins", "threading", "queue", "logging", "sqlite3", "safetensors")
        modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in names]
        spaces = [vars(module) for module in modules if isinstance(module, types.ModuleType)]
        spaces += [
            vars(item) for space in spaces for item in list(space.values()) if issubclass(type(item), type)
        ]
        return [(space, dict(space)) for space in spaces]

    def changed():
        return {
            name
            for space, old in before
            for name in old.keys() | space.keys()
            if space.get(name) is not old.get(name) and (callable(old.get(name)) or callable(space.get(name)))
        }

    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    calls = [(fxmem.analyze, "T4"), (fxmem.analyze, "cpu"), (fxmem.measure, device)]
    for run, where in calls:  # the first calls import modules and fill torch's caches
        run(model, x, device=where, step=lambda model, x, _: model(x).sum().backward())
    before = namespaces()

    def failing(*_):
        raise ValueError("no")

    for run, where in calls:
        run(model, x, device=where, step=lambda model, x, _: model(x).sum().backward())
        with pytest.raises(fxmem.CaptureError):
            run(model, x, device=where, step=failing)
    assert changed() == set()
