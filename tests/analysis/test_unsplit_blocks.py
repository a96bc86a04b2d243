import dataclasses
import functools
import random

import pytest
import torch
from torch import nn

from fxmem._utils.units import MIB
from fxmem.analysis import simulate
from fxmem.analysis.allocator_replay import replay
from fxmem.analysis.histories import History
from fxmem.analysis.liveness import Schedule, handover
from fxmem.analysis.unsplit_blocks import demands
from fxmem.capture import record
from fxmem.devices.allocator import CachingAllocator, ExpandableAllocator, falling, rising
from fxmem.devices.catalogue import CARDS, Card
from fxmem.step import Step
from tests.recordings import op, random_recording, recording, report_of, storage

T4 = CARDS["T4"]


def peak_after(allocator, step, *, worst=True):
    """The step's peak on an allocator with a past, less what that past still holds."""
    before, graph = allocator.allocated, Schedule.of(step.graph)
    return max(replay(step.warmup, graph, handover(graph), T4, allocator, History(worst)).bytes_at) - before


def with_a_past(rng, allocator=None):
    allocator = allocator or CachingAllocator(place=rng.choice([rising, falling])())
    blocks = [allocator.allocate(int(2 ** rng.uniform(18, 27))) for _ in range(rng.choice([1, 10, 300]))]
    kept = rng.choice([0, 0.1, 0.5])
    for block in blocks:
        if rng.random() >= kept:
            allocator.free(block)
    return allocator


@functools.cache
def transformer(batch):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(600, 6, 1400, batch_first=True) for _ in range(6)))
        return record(Step.parse(model, torch.randn(batch, 197, 600), {"device": T4}))


@pytest.mark.parametrize("seed", range(30))
def test_random_histories_of_random_steps_stay_under_the_bound(seed):
    rng = random.Random(seed)
    step = random_recording(rng, length=rng.choice([20, 200]))
    bound = simulate(step, T4).upper_bound_bytes
    assert all(peak_after(with_a_past(rng), step) <= bound for _ in range(5))


def test_histories_raise_a_real_models_peak_but_not_past_the_bound():
    step, rng = transformer(8), random.Random(0)
    timeline = simulate(step, T4)
    peaks = [peak_after(with_a_past(rng), step) for _ in range(12)]
    assert timeline.replayed_bound_bytes < max(peaks) <= timeline.upper_bound_bytes
    most = max(demand.most_bytes for demand in demands(step.warmup, Schedule.of(step.graph), T4))
    assert timeline.upper_bound_bytes - timeline.peak_bytes < (most - timeline.peak_bytes) / 2


def test_another_order_of_loading_and_an_earlier_run_stay_under_the_bound():
    step, rng = transformer(8), random.Random(0)
    bound = simulate(step, T4).upper_bound_bytes
    loading, *rest = step.warmup
    for _ in range(4):
        order = tuple(rng.sample(loading.allocates, len(loading.allocates)))
        shuffled = dataclasses.replace(step, warmup=[dataclasses.replace(loading, allocates=order), *rest])
        assert peak_after(CachingAllocator(), shuffled) <= bound
    used = CachingAllocator()
    peak_after(used, transformer(9))
    assert peak_after(used, step) <= bound


def test_a_few_blocks_are_allowed_all_that_any_history_can_add():
    step = recording([storage(size) for size in (3 * MIB, 5 * MIB, MIB, 1)], [])
    allocator = CachingAllocator()
    holes = [allocator.allocate(size * MIB) for size in (4, 2, 6, 2)][::2]
    for hole in holes:
        allocator.free(hole)
    timeline = simulate(step, T4)
    assert peak_after(allocator, step) == timeline.upper_bound_bytes == timeline.peak_bytes + 2 * MIB


@pytest.mark.parametrize("seed", range(5))
def test_expandable_segments_need_no_allowance(seed):
    rng = random.Random(seed)
    step = random_recording(rng)
    bound = simulate(step, T4, expandable_segments=True).upper_bound_bytes
    assert peak_after(with_a_past(rng, ExpandableAllocator()), step) == bound


def test_the_allowance_is_explained():
    card = Card(name="tiny", memory_bytes=162 * MIB, context_bytes=100 * MIB, capability=(8, 0))
    work = storage(20 * MIB)
    report = report_of(recording([storage(40 * MIB)], [op(work, releases=[work])]), card)
    assert (report.peak_bytes, report.upper_bound_bytes, report.fits) == (60 * MIB, 62 * MIB, True)
    assert report.between_steps_bytes == report.to_dict()["between_steps_bytes"] == 40 * MIB
    (reason,) = report.to_dict()["upper_bound_reasons"]
    assert "2.0 MiB above the peak" in reason and "(2 here)" in reason
    assert report.warnings == []
