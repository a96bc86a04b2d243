import gc
import json
import logging
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from tests.truth import SCALARS


def stack(depth=4, width=32):
    layer = lambda: nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))  # noqa: E731
    return nn.Sequential(*(layer() for _ in range(depth)))


def data(size):
    return torch.randn(size, 32), {"loss": F.cross_entropy, "target": torch.randint(32, (size,))}


def peak(model, size, device="cpu", **more):
    x, step = data(size)
    return fxmem.analyze(model, x, device=device, **step, **more).peak_bytes


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=100, n_positions=200)
    return transformers.GPT2LMHeadModel(config)


def tokens(batch, length):
    ids = torch.randint(100, (batch, length))
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("seed", range(4))
def test_the_batch_fits_and_the_next_does_not_after_a_handful_of_analyses(seed, caplog):
    rng = random.Random(seed)
    model, budget = stack(depth=2), rng.randint(400_000, 40_000_000)
    x, step = data(rng.choice([1, 7, 300, 5000]))
    with caplog.at_level(logging.INFO, "fxmem"):
        found = fxmem.fit(model, x, budget=budget, device="cpu", **step)
    assert found.peak_bytes == peak(model, found.batch_size) <= budget < peak(model, found.batch_size + 1)
    assert found.accumulation == 1 and found.plan is None
    assert 2 <= len(caplog.records) <= 6


@pytest.mark.parametrize("seed", range(4))
def test_a_few_large_samples_take_at_most_three_analyses_beside_the_examples(seed, caplog):
    rng, model = random.Random(seed), stack(depth=1)
    length, size = rng.randint(100, 900), rng.randint(2, 7)

    def peak_at(samples):
        return fxmem.analyze(model, torch.randn(samples, length, 32), loss=torch.sum, device="cpu").peak_bytes

    budget = rng.choice([peak_at(size), peak_at(size + 1) - 1])
    example = torch.randn(64, length, 32)[: rng.choice([1, size])]  # a slice holds all of its storage
    example = example if seed % 2 else example.clone()
    with caplog.at_level(logging.INFO, "fxmem"):
        found = fxmem.fit(model, example, loss=torch.sum, budget=budget, device="cpu")
    assert (found.batch_size, found.peak_bytes) == (size, peak_at(size))
    assert len(caplog.records) <= 3 + seed % 2


@pytest.mark.slow
def test_the_transform_takes_a_larger_batch_and_really_keeps_the_budget():
    model, (x, step) = stack(), data(8)
    found = fxmem.fit(model, x, budget="4MiB", config=fxmem.Config(), device="cpu", **step)
    assert found.batch_size == found.transformed.batch_size > 1.5 * found.plain.batch_size
    x, step = data(found.batch_size)
    lean = fxmem.transform(model, plan=found.plan)
    assert fxmem.measure(lean, x, device="cpu", **step).peak_bytes <= 4 * 2**20 + SCALARS


@pytest.mark.slow
def test_without_a_config_the_transform_is_searched_later_and_no_weight_is_held():
    model, (x, step) = stack(), data(8)
    found, weight = fxmem.fit(model, x, budget="4MiB", device="cpu", **step), weakref.ref(model[0][0].weight)
    del model
    gc.collect()
    assert weight() is None
    assert "Transformed" not in repr(found) + found._repr_html_() and "config=" in repr(found)
    assert found.transformed.batch_size > 1.5 * found.batch_size
    shown = json.loads(json.dumps(found.to_dict()))
    assert shown["batch_size"] == shown["plain"]["batch_size"] == found.batch_size
    assert str(found.transformed.batch_size) in repr(found) and "Transformed" in found._repr_html_()


@pytest.mark.parametrize(("effective", "expected"), [(64, (64, 1)), (1024, (128, 8)), (1009, (169, 6))])
def test_an_effective_batch_gets_a_micro_batch_with_room_for_its_gradients(effective, expected):
    model, (x, step) = stack(depth=2), data(4)
    budget = peak(model, 200, accumulation=2)
    found = fxmem.fit(model, x, budget=budget, effective_batch=effective, device="cpu", **step)
    assert (found.batch_size, found.accumulation) == expected
    assert found.peak_bytes == peak(model, found.batch_size, accumulation=found.accumulation)
    assert any("the last has" in text for text in found.warnings) == (effective == 1009)


def test_the_effective_batch_counts_all_ranks():
    model, (x, step) = stack(depth=2), data(4)
    step |= {"parallel": fxmem.DDP(4), "device": "cpu"}
    budget = peak(model, 200, accumulation=2, parallel=fxmem.DDP(4))
    found = fxmem.fit(model, x, budget=budget, effective_batch=1024, **step)
    assert (found.batch_size, found.accumulation) == (128, 2)
    with pytest.raises(fxmem.InputError, match="4 ranks"):
        fxmem.fit(model, x, effective_batch=1022, **step)


def test_a_card_is_filled_without_making_a_batch_that_large():
    model = nn.Sequential(nn.Linear(4096, 8), nn.ReLU(), nn.Linear(8, 8))
    found = fxmem.fit(model, torch.randn(2, 4096), device="T4")

    def fits(size):
        return fxmem.analyze(model, torch.empty(size, 4096, device="meta"), device="T4").fits

    assert found.batch_size > 500_000 and fits(found.batch_size) and not fits(int(found.batch_size * 1.02))


@pytest.mark.slow
def test_the_longest_sequence_stops_at_the_budget_or_at_the_positions():
    model = gpt2()
    budget = fxmem.analyze(model, tokens(2, 131), device="cpu").peak_bytes
    found = fxmem.fit(model, tokens(2, 16), budget=budget, vary="length", device="cpu")
    assert (found.batch_size, found.length) == (2, 131)
    for most in (None, 204):
        found = fxmem.fit(model, tokens(2, 16), vary="length", max_size=most, device="T4")
        assert found.length == 200 and any("Memory is not the limit" in text for text in found.warnings)


def test_one_sample_is_too_few_for_batch_norm():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))
    x, step = data(500)
    with pytest.raises(fxmem.BudgetError, match="At batch 2 the peak") as raised:
        fxmem.fit(model, x, budget="5kB", device="cpu", **step)
    assert fxmem.fit(model, x, budget=raised.value.lowest_peak_bytes, device="cpu", **step).batch_size >= 2


def test_a_refusal_says_when_the_transform_would_do():
    with pytest.raises(fxmem.BudgetError, match="With the transform, batch 1 fits"):
        fxmem.fit(stack(), torch.randn(1, 1000, 32), budget="70%", device="cpu")


def test_a_batch_in_another_dimension():
    class Mixer(nn.Linear):
        def forward(self, x):
            return super().forward(x.T)

    model, x, step = Mixer(32, 32), torch.randn(32, 8), {"budget": "100%", "device": "cpu", "optimizer": None}
    with pytest.raises(fxmem.CaptureError, match="batch_dim="):
        fxmem.fit(model, x, **step)
    assert fxmem.fit(model, x, batch_dim=1, **step).batch_size == 8
    assert fxmem.fit(model, x, resize=lambda size: torch.randn(32, size), **step).batch_size == 8


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": "min"}, "size to stay within"),
        ({"vary": "width"}, "vary="),
        ({"effective_batch": 0}, "whole number"),
        ({"effective_batch": 8, "accumulation": 2}, "either"),
        ({"effective_batch": 8, "step": print}, "built-in loop"),
        ({"config": "fast"}, "Config"),
        ({"batch_dim": 2}, "dimension 2"),
    ],
)
def test_bad_questions_are_named(keywords, message):
    with pytest.raises(fxmem.InputError, match=message):
        fxmem.fit(nn.Linear(4, 4), torch.randn(2, 4), device="cpu", **keywords)
