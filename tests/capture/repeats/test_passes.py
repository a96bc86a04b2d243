"""A capture that runs forward and backward once equals the one that runs them in both steps."""

import collections
import functools
import gc
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import llama_model
from fxmem.capture import record
from fxmem.capture.cuda import optimizer_state
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.repeats import passes
from fxmem.recipes import Recipe, Region
from fxmem.rewrite.graph_module import apply
from fxmem.step import Step
from tests.capture.repeats.test_stacks import BODIES, Model, X, copies_in, written_out

STEPS = []


def runs_once(make, example=X, **keywords):
    """Check a step against its plain capture, and say whether its second passes were copied."""
    written = []
    with pytest.MonkeyPatch.context() as patch:
        write = passes.Passes._write
        patch.setattr(passes.Passes, "_write", lambda *args: write(*args) or written.append(None))
        copies_in(make, example, **keywords)
    return bool(written)


class Around(Model):
    """Has code of the test's own outside its blocks."""

    def __init__(self, after, **attributes):
        super().__init__(depth=6)
        self.after = after
        for name, item in attributes.items():
            self.register_buffer(name, item) if isinstance(item, torch.Tensor) else setattr(self, name, item)

    def forward(self, x):
        return self.after(self, super().forward(x))


def larger(loss):
    return loss.repeat(1000).exp().sum()


@pytest.mark.parametrize("seed", range(8))
def test_a_model_with_no_state_runs_once(seed):
    draw = random.Random(seed)
    keywords = {
        "device": draw.choice(["cpu", "cuda"]),
        "optimizer": draw.choice(
            ["adamw", "sgd", "adagrad", functools.partial(torch.optim.SGD, momentum=0.9)]
        ),
        "accumulation": draw.choice([1, 2]),
        "keep_output": draw.choice([True, False]),
        "autocast": draw.choice([None, torch.bfloat16]),
        "loss": draw.choice([None, lambda output: output * 2]),
    }
    assert runs_once(functools.partial(Model, draw.choice(list(BODIES.values())), depth=6), **keywords)


def test_an_optimizer_of_the_users_and_running_statistics():
    model = nn.Sequential(*Model(depth=6).blocks, nn.BatchNorm1d(5), nn.Flatten())
    optimizer = torch.optim.Adam(model.parameters())
    loss = {"loss": F.cross_entropy, "target": torch.zeros(2, dtype=torch.long)}
    assert runs_once(lambda: model, torch.randn(2, 5, 8), optimizer=optimizer, **loss)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_llama(use_cache):
    with torch.device("meta"):
        model = llama_model(16, 32, 6, 2, 1, 50, use_cache=use_cache)
    assert runs_once(
        lambda: model, dict.fromkeys(("input_ids", "labels"), torch.zeros(2, 8, dtype=torch.long))
    )


def flag(model, loss):
    was, model.seen = model.seen, True
    return larger(loss) if was else loss


def new_attribute(owner, loss):
    was = "seen" in vars(owner)
    owner.seen = True
    return larger(loss) if was else loss


def on_its_class():
    class Own(Around):
        pass

    return Own(lambda model, loss: new_attribute(type(model), loss))


def renamed(model, loss):
    if "second" in model.notes:
        return larger(loss)
    model.notes["second"] = model.notes.pop("first")
    return loss


def moved(model, loss):
    if model.done:
        return larger(loss)
    model.done.append(model.waiting.pop())
    return loss


def freezing(model, loss):
    model.embed.weight.requires_grad_(False)
    return loss


def hooking(model, loss):
    model.head.weight.register_hook(torch.exp)
    return loss


def keeping(model, loss):
    model.last = loss.detach().repeat(100)
    return loss


def cached():
    table = functools.cache(lambda: torch.ones(1000).exp().sum().item())
    return Around(lambda _, loss: loss * table())


STATEFUL = {
    "flag": lambda: Around(flag, seen=False),
    "new attribute": lambda: Around(new_attribute),
    "class attribute": on_its_class,
    "attribute of a weight": lambda: Around(lambda model, loss: new_attribute(model.head.weight, loss)),
    "global": lambda: Around(lambda _, loss: STEPS.append(1) or (larger(loss) if len(STEPS) > 1 else loss)),
    "key": lambda: Around(renamed, notes={"first": None}),
    "two lists": lambda: Around(moved, waiting=[1], done=[]),
    "set": lambda: Around(lambda m, loss: larger(loss) if m.met else m.met.add(1) or loss, met=set()),
    "deque": lambda: Around(
        lambda m, loss: m.turns.rotate() or (larger(loss) if m.turns[0] else loss),
        turns=collections.deque([1, 0]),
    ),
    "iterator": lambda: Around(
        lambda m, loss: larger(loss) if next(m.count) else loss, count=itertools.count()
    ),
    "bytes": lambda: Around(
        lambda m, loss: larger(loss) if m.log else m.log.append(1) or loss, log=bytearray()
    ),
    "buffer": lambda: Around(
        lambda m, loss: larger(loss) if m.n.add_(1).tolist() > 1 else loss, n=torch.tensor(0)
    ),
    "draw": lambda: Around(lambda _, loss: larger(loss) if random.random() < 0.5 else loss),
    "torch's draw": lambda: Around(lambda _, loss: larger(loss) if torch.rand(()) < 0.5 else loss),
    "frozen": lambda: Around(freezing),
    "hook": lambda: Around(hooking),
    "kept tensor": lambda: Around(keeping),
    "cache": cached,
    "labels": lambda: Around(lambda _, loss: loss.expand(2, 3)),
    "regions": lambda: apply(Model(), Recipe(tuple(Region(f"blocks.{index}") for index in range(7)))),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_first_step_that_changes_something_is_not_copied(name):
    assert not runs_once(STATEFUL[name], optimizer="sgd")


def test_a_list_on_a_weight():
    def make():
        model = Around(lambda m, loss: larger(loss) if (log := m.head.weight.log) else log.append(1) or loss)
        model.head.weight.log = []
        return model

    assert not runs_once(make)


def test_a_loss_that_is_bound_to_the_optimizer():
    def penalized(optimizer, loss):
        return loss + sum((state["exp_avg_sq"] * p**2).sum() for p, state in optimizer.state.items())

    model = Model(depth=6)
    optimizer = torch.optim.Adam(model.parameters())
    assert not runs_once(lambda: model, optimizer=optimizer, loss=functools.partial(penalized, optimizer))


def test_a_model_that_makes_and_keeps_its_optimizer():
    class Configured(Around):
        def configure(self, parameters):
            self.optimizer = torch.optim.Adam(parameters)
            return self.optimizer

    model = Configured(lambda model, loss: larger(loss) if model.optimizer.state else loss)
    assert not runs_once(lambda: model, optimizer=model.configure)


def test_a_model_that_reads_its_optimizer():
    model = Around(lambda model, loss: larger(loss) if model.optimizer.state else loss)
    model.optimizer = torch.optim.Adam(model.parameters())
    assert not runs_once(lambda: model, optimizer=model.optimizer)


@pytest.mark.parametrize("name", [None, "kept tensor"])
def test_nothing_of_the_capture_stays_alive(name):
    def recorders():
        gc.collect()
        return sum(type(each) is Recorder for each in gc.get_objects())

    before = recorders()
    record(Step.parse(STATEFUL.get(name, Model)(), X, {"device": "cuda"}))
    assert recorders() <= before


def test_a_model_that_holds_only_the_state_of_its_optimizer():
    model = Around(lambda model, loss: larger(loss) if model.moments else loss)
    optimizer = torch.optim.Adam(model.parameters())
    model.moments = optimizer.state
    assert not runs_once(lambda: model, optimizer=optimizer)


def test_gradients_that_no_optimizer_clears_are_summed():
    assert not runs_once(Model, optimizer=lambda parameters: torch.optim.SGD(parameters[2:]))


def test_a_tensor_kept_out_of_sight_starts_the_capture_again(monkeypatch):
    monkeypatch.setattr(torch.utils, "kept", None, raising=False)
    assert not runs_once(
        lambda: Around(lambda _, loss: setattr(torch.utils, "kept", loss.detach() * 2) or loss)
    )


@pytest.mark.parametrize("name", ["adamw", "nadam", "adadelta", "rprop"])
def test_the_optimizers_state_is_made_as_by_real_calls(name, monkeypatch):
    step = Step.parse(Model(depth=3), X, {"optimizer": name, "device": "cuda"})
    made, lay_out = [], optimizer_state.laid_out
    monkeypatch.setattr(optimizer_state, "laid_out", lambda *args: made.append(None) or lay_out(*args))
    found = []
    for factories in (optimizer_state._FACTORIES, ()):
        monkeypatch.setattr(optimizer_state, "_FACTORIES", factories)
        found.append(written_out(record(step)))
    assert made and found[0] == found[1]
