import dataclasses
import itertools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxmem
from benchmarks.meter import true_peak
from fxmem._utils.units import MIB
from fxmem.analysis import simulate
from fxmem.analysis.mixed_batches import MixedTimeline
from fxmem.devices.catalogue import resolve_device
from tests.recordings import op, random_recording, recording, storage
from tests.truth import SCALARS

T4 = resolve_device("T4")


def mlp(width=64, device="cpu"):
    with torch.device(device):
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def test_the_report_is_of_the_worst_batch_and_covers_a_real_loop():
    sizes = [40, 300, 300, 120]
    pairs = [(torch.randn(size, 64), torch.randint(64, (size,))) for size in sizes]
    step = {"loss": F.cross_entropy, "device": "cpu"}
    report = fxmem.analyze(mlp(), pairs[0][0], target=pairs[0][1], batches=pairs, **step)
    found = report.waste.batches
    assert (found.worst, found.fragmentation_bytes, found.shapes[1]) == (1, 0, "300x64")
    real = [fxmem.measure(mlp(), x, target=y, **step).peak_bytes for x, y in pairs]
    assert found.peak_bytes == pytest.approx(real, abs=SCALARS)

    def build():
        model, held = mlp(), {}
        optimizer = torch.optim.AdamW(model.parameters())

        def epoch():
            for size in sizes:
                x, y = torch.randn(size, 64), torch.randint(64, (size,))
                held["output"] = model(x)
                F.cross_entropy(held["output"], y).backward()
                optimizer.step()
                optimizer.zero_grad()

        return epoch

    assert report.peak_bytes == pytest.approx(true_peak(build), abs=SCALARS)
    assert sum(report.breakdown.values()) == report.peak_bytes


def test_one_batchs_output_counts_during_the_next_batchs_forward():
    def step(work, output):
        old, new, scratch = storage(output, line=5), storage(output, line=5), storage(work)
        return simulate(recording([old], [op(scratch, releases=[scratch]), op(new, releases=[old])]), None)

    busy, wide = step(1000, 10), step(100, 400)
    assert (busy.peak_bytes, wide.peak_bytes) == (1010, 800)
    assert MixedTimeline([wide, busy], ["-"]).peak_bytes == 1400


def test_growing_batches_leave_segments_that_the_reserve_includes():
    model = mlp(1024, "meta")
    batches = [torch.empty(rows, 1024, device="meta") for rows in range(4096, 8193, 1024)]
    report = fxmem.analyze(model, batches[0], batches=batches, device="T4")
    alone = fxmem.analyze(model, batches[-1], device="T4")
    found = report.waste.batches
    assert found.worst == 4 and found.reserved_alone_bytes == alone.reserved_bytes
    assert report.reserved_bytes == alone.reserved_bytes + found.fragmentation_bytes > alone.reserved_bytes
    assert report.device_bytes == report.reserved_bytes + T4.context_bytes
    assert alone.peak_bytes <= report.peak_bytes <= alone.upper_bound_bytes
    assert max(found.reserved_worst_first_bytes, found.reserved_expandable_bytes) < found.reserved_bytes
    assert "changing sizes add" in repr(report.waste) and "batches[4]" in repr(found)
    assert json.loads(json.dumps(report.waste.to_dict())) == report.waste.to_dict()
    expandable = fxmem.analyze(model, batches[0], batches=batches, device="T4", expandable_segments=True)
    assert expandable.waste.batches.reserved_bytes == found.reserved_expandable_bytes


def test_batches_that_each_fit_may_not_fit_in_turn():
    card = dataclasses.replace(T4, memory_bytes=T4.context_bytes + 100 * MIB)

    def step(work):
        # The state is made in the first step, in the segment that the first batch's work has left.
        first, state, scratch = storage(work * MIB), storage(12 * MIB, name="state"), storage(work * MIB)
        warmup = [op(first, releases=[first]), op(state)]
        state_first = [op(state), op(first, releases=[first])]
        steady = [op(scratch, releases=[scratch])]
        return simulate(recording([state], steady, warmup=warmup if work < 50 else state_first), card)

    small, large = step(40), step(80)
    assert small.fits and large.fits
    assert not MixedTimeline([small, large], ["-"]).fits
    assert MixedTimeline([large, small], ["-"]).fits


@pytest.mark.parametrize("card", [None, T4])
@pytest.mark.parametrize("seed", range(10))
def test_a_sequence_needs_what_each_of_its_steps_needs(seed, card):
    rng = random.Random(seed)
    steps = [simulate(random_recording(rng, 30), card) for _ in range(3)]
    mixed = MixedTimeline(steps, ["-", "-"])
    assert max(step.peak_bytes for step in steps) <= mixed.peak_bytes <= mixed.reserved_bytes
    assert sum(mixed.breakdown.values()) == mixed.peak_bytes <= mixed.upper_bound_bytes
    same = MixedTimeline([steps[0]] * 2, ["-"])
    assert (same.peak_bytes, same.reserved_bytes) == (steps[0].peak_bytes, steps[0].reserved_bytes)


def test_equal_shapes_with_other_values_are_each_analysed():
    class Picks(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x[mask])

    x = torch.randn(256, 64)
    few, many = ({"x": x, "mask": torch.arange(256) < count} for count in (8, 200))
    assert fxmem.analyze(Picks(64, 64), few, batches=[few, many], device="cpu").waste.batches.worst == 1
    assert fxmem.analyze(Picks(64, 64), many, batches=[few], device="cpu").waste.batches.worst is None


def test_a_data_loader_serves_as_batches_for_both_kinds_of_loop():
    loader = DataLoader(TensorDataset(torch.randn(40, 64), torch.randint(64, (40,))), batch_size=32)
    x, y = torch.randn(4, 64), torch.randint(64, (4,))

    def step(model, batch, optimizer):
        F.cross_entropy(model(batch[0]), batch[1]).backward()

    built_in = fxmem.analyze(mlp(), x, loss=F.cross_entropy, target=y, batches=loader)
    own = fxmem.analyze(mlp(), (x, y), step=step, batches=loader)
    assert built_in.waste.batches.shapes == ("32x64", "8x64")
    assert own.waste.batches.shapes == ("32x64, 32", "8x64, 8")


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        (torch.zeros(3, 4, 64), "must be a list of batches, not Tensor"),
        (8, "must be a list of batches, not int"),
        ([], "is empty"),
        ([8, 16], r"batches\[0\] is int"),
        ([(torch.zeros(4, 64), torch.zeros(4))], "pass target= for pairs"),
        (itertools.repeat(torch.zeros(4, 64)), "more than 1,000"),
        ([torch.zeros(4, 64), torch.zeros(4, 63)], r"With batches\[1\]: The step failed"),
    ],
    ids=range(7),
)
def test_batches_that_cannot_be_used_name_the_cause(batches, cause):
    with pytest.raises(fxmem.FxmemError, match=cause):
        fxmem.analyze(mlp(), torch.zeros(4, 64), batches=batches, device="cpu")


def test_a_batch_that_fails_with_the_examples_target_says_how_to_give_its_own():
    step = {"loss": F.cross_entropy, "target": torch.zeros(4, dtype=torch.long)}
    with pytest.raises(fxmem.CaptureError, match=r"\(input, target\) pair"):
        fxmem.analyze(mlp(), torch.zeros(4, 64), batches=[torch.zeros(8, 64)], **step)
