"""Advice that skips captures equals the advice that makes them all."""

import itertools
import random

import pytest
import torch
from torch import nn

import fxmem
from benchmarks.workloads import llama_model
from fxmem.analysis import predict
from fxmem.planning.advice import combine, rank, remedies
from fxmem.planning.advice.figures import floor_of
from fxmem.planning.advice.variants import starting_point
from fxmem.step import Step


def both_ways(model, inputs, share, monkeypatch, **keywords):
    """Return the advice for a GPU with that share of the peak, and how many sets each way captured."""
    peak = predict(Step.parse(model, inputs, {"device": "L4", **keywords})).peak_bytes
    card = fxmem.Card(name="Small", memory_bytes=int(peak * share), capability=(8, 9), context_bytes=0)
    step = Step.parse(model, inputs, {"device": card, **keywords})
    base, found, counts = starting_point(step, predict(step), True), [], []
    monkeypatch.setattr(remedies, "compiled_blocks", lambda base: None)
    monkeypatch.setattr(remedies, "checkpointing", remedies.every_block)
    for shortcuts in (True, False):
        combiner = combine.Combiner(base, lambda stage: None)
        combiner.takes_shortcuts = shortcuts
        monkeypatch.setattr(rank, "Combiner", lambda *_, combiner=combiner: combiner)
        trials = rank._Trials(base, lambda stage: None)
        found.append((trials.ranked(), trials.notes()[:1]))
        counts.append(len(set(map(id, combiner._figures.values()))))
    assert found[0] == found[1]
    for (one, its), (other, theirs) in itertools.product(combiner._figures.items(), repeat=2):
        assert floor_of(one, {other: theirs}, base.facts.keeps_all) <= its.peak_bytes, (one, other)
    return {item.kind: item for item in found[0][0]}, *counts


def mlp(width, depth=2):
    with torch.device("meta"):
        layers = lambda: (nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))  # noqa: E731
        return nn.Sequential(*(nn.Sequential(*layers()) for _ in range(depth)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_plain_model(seed, monkeypatch):
    choose = random.Random(seed).choice
    width = choose([2048, 4096])
    inputs = torch.empty(choose([1, 4]), choose([16, 1024, 8192]), width, device="meta")
    keywords = {"optimizer": choose(["adamw", "adamw", "sgd", None]), "accumulation": choose([1, 2])}
    both_ways(mlp(width), inputs, choose([0.2, 0.5, 0.7, 0.9, 1.5]), monkeypatch, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "share"),
    [((1, 4096), 0.4), ((1, 4096), 0.1), ((4, 2048), 0.25), ((1, 64), 0.7), ((2, 512), 0.3)],
)
def test_a_language_model(shape, share, monkeypatch):
    for library in ("peft", "bitsandbytes"):
        pytest.importorskip(library)
    with torch.device("meta"):
        model = llama_model(2048, 8192, 4, 16, 4, 8000, use_cache=shape[0] == 2).bfloat16()
    inputs = dict.fromkeys(("input_ids", "labels"), torch.zeros(shape, dtype=torch.long))
    advice, fast, plain = both_ways(model, inputs, share, monkeypatch)
    assert "combined" in advice or "8bit_optimizer" in advice
    assert fast < plain


def test_an_update_that_is_too_large_rules_out_what_leaves_it_alone(monkeypatch):
    given = mlp(4096, 1), torch.empty(1, 16, 4096, device="meta")
    advice, fast, plain = both_ways(*given, 0.7, monkeypatch, dtype="bf16")
    assert "fused_optimizer" in advice and fast < plain


@pytest.mark.slow
def test_gradients_that_a_step_returns_are_no_floor(monkeypatch):
    def step(model, batch, optimizer):
        model(batch).sum().backward()
        optimizer.step()
        gradients = [parameter.grad for parameter in model.parameters()]
        optimizer.zero_grad()
        return gradients

    given = mlp(4096, 1), torch.empty(16, 4096, device="meta")
    assert "drop_output" in both_ways(*given, 2, monkeypatch, step=step)[0]


@pytest.mark.slow
def test_a_remedy_that_was_skipped_alone_and_fails_is_left_out_of_the_set(monkeypatch):
    def fails(base):
        return base.changed("Broken", "", step={"loss": lambda output: output.sum().item()})

    monkeypatch.setitem(combine._LOOP, "drop_output", fails)
    given = mlp(4096, 1), torch.empty(1, 16, 4096, device="meta")
    card = fxmem.Card(name="Small", memory_bytes=2**30, capability=(8, 9), context_bytes=0)
    step = Step.parse(*given, {"device": card})
    combiner = combine.Combiner(starting_point(step, predict(step), True), lambda stage: None)
    found = combiner.fitting({}, ())
    assert "Mixed precision" in found.cost and "Broken" not in found.cost
