import dataclasses
import random

import pytest
import torch
from torch import nn

from benchmarks.reserved import compare
from benchmarks.workloads import Case
from fxmem._utils.units import MIB
from fxmem.analysis import simulate
from fxmem.analysis.allocator_replay import replay
from fxmem.analysis.histories import ESTIMATE, History, Loading
from fxmem.capture import record
from fxmem.devices.allocator import CachingAllocator
from fxmem.devices.catalogue import CARDS, Card
from fxmem.graph import Category
from fxmem.step import Step
from tests.recordings import op, random_recording, recording, storage

T4 = CARDS["T4"]


def with_room_for(nbytes):
    return Card(name="tiny", memory_bytes=nbytes, context_bytes=0, capability=(8, 0))


def encoder():
    layers = (nn.TransformerEncoderLayer(48, 2, 150, 0.0, batch_first=True) for _ in range(2))
    return Case(nn.Sequential(*layers), torch.randn(400, 16, 48), loss=torch.mean)


def convolutions():
    blocks = (nn.Sequential(nn.Conv2d(n, 2 * n, 3, 2), nn.BatchNorm2d(2 * n), nn.GELU()) for n in (3, 6, 12))
    return Case(nn.Sequential(*blocks), torch.randn(24, 3, 160, 160), loss=torch.mean)


@pytest.mark.host_cuda
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("make", [encoder, convolutions])
def test_the_reserve_is_that_of_torchs_allocator_from_loading_on(make, checkpointed):
    real, replayed, _, bound = compare(make, checkpointed)
    assert real == replayed < bound


def test_the_model_is_loaded_in_the_order_of_module_to():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 24, batch_first=True), nn.BatchNorm1d(5))
    model.register_parameter("scale", nn.Parameter(torch.ones(7)))
    loading = record(Step.parse(model, torch.randn(3, 5, 8), {"device": T4, "loss": torch.sum})).warmup[0]
    names, moved = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}, []
    model._apply(lambda tensor: moved.append(names[id(tensor)]) or tensor)
    assert [each.name for each in loading.allocates] == [*moved, "input"]


def test_the_bound_covers_both_orders_of_equal_blocks():
    """`kept` splits one of two equal free blocks. The other merges with its neighbour, or it has none."""
    whole, first, beside, second, kept, last = (storage(size * MIB) for size in (60, 30, 30, 30, 12, 60))
    steps = [
        op(whole, releases=[whole]),
        op(first, beside, second, releases=[first, second]),
        op(kept, releases=[beside]),
        op(last, releases=[last, kept]),
    ]
    timeline = simulate(recording([], steps), T4)
    reserves = [timeline.replayed(History(oldest_first=way)).reserved_bytes for way in (True, False)]
    assert reserves == [150 * MIB, 90 * MIB]
    assert timeline.reserved_upper_bound_bytes == (150 + 3) * MIB
    assert simulate(recording([], steps), with_room_for(100 * MIB)).fits is False


def test_the_bound_covers_a_freed_copy_of_a_weight_but_a_full_gpu_releases_it():
    weight, large = storage(40 * MIB, Category.PARAMETERS), storage(50 * MIB)
    step = recording([weight], [op(large, releases=[large])])
    roomy, tight = simulate(step, T4), simulate(step, with_room_for(92 * MIB))
    assert (roomy.reserved_bytes, roomy.reserved_upper_bound_bytes) == (90 * MIB, (130 + 2) * MIB)
    assert (tight.reserved_upper_bound_bytes, tight.fits) == (92 * MIB, True)
    assert not simulate(step, with_room_for(91 * MIB)).fits


def test_a_weight_that_leaves_no_room_for_a_copy_still_fits():
    step = recording([storage(60 * MIB, Category.PARAMETERS)], [])
    assert simulate(step, with_room_for(64 * MIB)).fits


def test_the_bound_covers_a_new_batch_beside_the_last():
    batch, large = storage(30 * MIB, Category.INPUTS), storage(50 * MIB)
    work = [op(large, releases=[large])]
    timeline = simulate(recording([batch], work, warmup=[op(batch), *work]), T4)
    assert (timeline.reserved_bytes, timeline.reserved_upper_bound_bytes) == (80 * MIB, (130 + 2) * MIB)


def test_a_batch_that_fills_the_gpu_is_not_counted_twice():
    assert simulate(recording([storage(60 * MIB, Category.INPUTS)], []), with_room_for(64 * MIB)).fits


def test_what_quantizing_leaves_raises_the_bound_but_is_released_on_a_full_gpu():
    def step(dtype):
        embedding, layer = storage(40 * MIB, Category.PARAMETERS), storage(12 * MIB, Category.PARAMETERS)
        embedding.value, layer.value = embedding.value.view(torch.float32), layer.value.view(dtype)
        return recording([embedding, layer], [])

    plain, quantized = (simulate(step(dtype), T4) for dtype in (torch.float32, torch.uint8))
    assert quantized.reserved_upper_bound_bytes == plain.reserved_upper_bound_bytes + 20 * MIB
    assert simulate(step(torch.uint8), with_room_for(60 * MIB)).fits


@pytest.mark.parametrize("seed", range(20))
def test_a_step_fits_only_if_no_history_runs_out(seed):
    rng = random.Random(seed)
    step, expandable = random_recording(rng), seed % 4 == 0
    roomy = simulate(step, T4, expandable_segments=expandable)
    for room in (roomy.reserved_upper_bound_bytes, rng.randint(roomy.peak_bytes, roomy.reserved_bytes)):
        timeline = simulate(step, with_room_for(room), expandable_segments=expandable)
        bound = timeline.reserved_upper_bound_bytes
        assert bound >= max(timeline.reserved_bytes, timeline.upper_bound_bytes)
        assert timeline.fits == (bound <= room)
        tried = (
            History(True, loading=loading, new_batches=loading is not Loading.MOVED) for loading in Loading
        )
        assert not (timeline.fits and any(timeline.replayed(each).out_of_memory for each in tried))


def test_loadings_and_addresses_that_were_not_tried_stay_under_the_bound():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(900, 6, 2400, batch_first=True) for _ in range(4)))
        step = record(Step.parse(model, torch.randn(8, 197, 900), {"device": T4, "loss": torch.sum}))
    timeline, rng, (loading, *rest) = simulate(step, T4), random.Random(0), step.warmup

    def reserve():
        order = tuple(rng.sample(loading.allocates, len(loading.allocates)))
        allocator = CachingAllocator(place=lambda size: rng.randrange(2**24) << 36)
        warmup = [dataclasses.replace(loading, allocates=order), *rest]
        return replay(warmup, timeline.step, timeline.handover, T4, allocator, ESTIMATE).reserved_bytes

    reserves = {reserve() for _ in range(20)}
    assert len(reserves) > 1 and max(reserves) <= timeline.reserved_upper_bound_bytes
