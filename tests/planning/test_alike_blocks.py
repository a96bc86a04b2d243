"""A planner that copies alike blocks finds what one finds that runs them all."""

import dataclasses
import gc
import random
import time
import weakref

import pytest
import torch
from torch import nn

import fxmem
from fxmem.capture.repeats import stacks
from fxmem.planning import coarse
from fxmem.planning.parallel_boundaries import legal_regions_for_step
from fxmem.planning.recapture import prove
from fxmem.planning.saved_tensors import record_saved_tensors
from fxmem.recipes import Region
from fxmem.step import Step
from tests.capture.repeats.test_stacks import (
    BODIES,
    LOOKALIKES,
    Model,
    X,
    changed,
    only_in,
    own_step,
    written_out,
)
from tests.planning.models import stack


def both_ways(find):
    """Check `find` against the plain path. Return how many calls the last capture of the fast one copied."""
    found, copies = [], []
    with pytest.MonkeyPatch.context() as patch:
        copy_call, start = stacks.Repeats._copy, stacks.Repeats.__init__
        patch.setattr(stacks.Repeats, "_copy", lambda *args: copies.append(None) or copy_call(*args))
        patch.setattr(stacks.Repeats, "__init__", lambda *args: copies.clear() or start(*args))
        patch.setattr(stacks.logger, "debug", lambda text, *_: "Every block" in text and copies.clear())
        found.append(find())
        count = len(copies)
        patch.setattr(stacks, "FEWEST_BLOCKS", 10**6)
        assert found[0] == find()
    return count


def verdicts(make, example=X, **keywords):
    step = Step.parse(make(), example, {"device": "cpu", "optimizer": None, **keywords})
    legal = legal_regions_for_step(step, fxmem.Config(), False)
    return step, legal, (legal.wholes, legal.offloads, legal.graphs, legal.warnings)


def saved_tensors(make, example=X, **keywords):
    step, legal, found = verdicts(make, example, **keywords)
    trace, numbers = record_saved_tensors(step, legal), {}

    def named(storages):
        return [(numbers.setdefault(each, len(numbers)), each.nbytes) for each in storages]

    return (
        found,
        trace.costs,
        named(trace.residents),
        [
            (op.target, named(op.allocates), sorted(named(s for s in op.releases if s.nbytes)))
            for op in trace.operations
        ],
        [dataclasses.replace(save, storage=named([save.storage])) for save in trace.saves],
        [(c.path, c.start, c.stop, c.cuts, named(c.inputs), list(map(named, c.reads))) for c in trace.calls],
    )


@pytest.mark.parametrize("seed", [0, 1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_saved_tensors_of_copied_blocks(seed):
    draw = random.Random(seed)
    body = list(BODIES.values())[2 * seed + draw.randrange(2)]
    keywords = [{}, {"autocast": torch.bfloat16}, {"accumulation": 2, "device": "cuda"}][seed]
    assert both_ways(lambda: saved_tensors(lambda: Model(body, depth=6), **keywords))


def overwriting(name):
    def call(block, x, _):
        y = block(x)
        with torch.no_grad():
            {"input": x, "output": y, "weight": block.first.weight}[name].mul_(2)
        return y

    return lambda: Model(between=only_in(3, call))


def past_the_counter(block, x):
    y = block.first(x)
    y.data.mul_(2)
    return block.second(y.sin())


def with_a_clock(blocks):
    blocks[3].body = lambda b, x: (time.time(), BODIES["plain"](b, x))[1]


def calling_a_part(block, x, _):
    return block(block.norm(x).add_(1))


class Numbered(nn.Module):
    def forward(self, x, number):
        return x.sin()


def numbering(blocks):
    for block in blocks:
        block.numbered = Numbered()


UNLIKE = {
    **{
        name: LOOKALIKES[name]
        for name in ("dtype", "frozen", "hook", "windows", "shared weight", "layer_idx")
    },
    **{f"overwritten {name}": overwriting(name) for name in ("input", "output", "weight")},
    "twice": LOOKALIKES["twice"],
    "uncounted write": lambda: Model(past_the_counter),
    "a clock in one": changed(with_a_clock),
    "a clock in all": lambda: Model(lambda b, x: (time.time(), b.first(x).sin())[1]),
    "part called apart": lambda: Model(between=only_in(3, calling_a_part)),
    "number passed on": changed(numbering, body=lambda b, x: b.numbered(b.first(x), b.layer_idx)),
}


QUICK = (
    "dtype",
    "frozen",
    "hook",
    "shared weight",
    "overwritten weight",
    "uncounted write",
    "a clock in all",
)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in UNLIKE]
)
def test_a_block_takes_only_verdicts_that_hold_for_it(name):
    copies = both_ways(lambda: verdicts(UNLIKE[name])[2])
    assert copies or name not in ("dtype", "frozen", "hook", "windows", "a clock in one", "a clock in all")


def by_hand(model, batch, _):
    model(batch).backward()
    for parameter in model.parameters():
        parameter.data -= parameter.grad


@pytest.mark.parametrize("step", [own_step, pytest.param(by_hand, marks=pytest.mark.slow)])
def test_the_verdicts_under_a_users_step(step):
    assert bool(both_ways(lambda: verdicts(Model, step=step, optimizer="sgd")[2])) == (step is own_step)


@pytest.mark.slow
def test_the_plan_is_the_same():
    make, example = LOOKALIKES["frozen"], torch.randn(64, 50, 4)
    both_ways(lambda: fxmem.plan(make(), example, budget="80%", optimizer=None, device="cpu").to_dict())


def test_the_graph_of_the_whole_model_waits_until_the_recipe_is_read(monkeypatch):
    model, example = stack(depth=2)
    keywords = {"budget": "1GiB", "optimizer": None, "device": "cpu"}
    wanted, gone = fxmem.transform(model, example, **keywords).plan, weakref.ref(model[0].up.weight)
    assert [trace.modules for trace in wanted.recipe.traces] == [("",)]

    with monkeypatch.context() as patch:
        patch.delattr(coarse, "with_coarse_graphs")
        found = fxmem.plan(model, example, **keywords)
        assert repr(found) == repr(wanted)
    model.append(nn.Tanh())
    del model
    gc.collect()
    assert gone() is None
    with torch.inference_mode():
        assert found == wanted


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_what_a_shared_range_learns_in_the_first_block_is_followed():
    """Among ranks a region holds its first call's activations, to hear whether it communicates."""
    keywords = {"device": "H100", "optimizer": None, "parallel": fxmem.FSDP(2)}
    step, legal, _ = verdicts(Model, **keywords)
    recipe = legal.recipe(Region(path, (0, len(legal.graphs[path].nodes))) for path in legal.blocks)
    assert both_ways(lambda: written_out(prove(step, recipe).timeline.recording))
