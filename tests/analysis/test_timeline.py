import random

import pytest

from fxmem._utils.units import MIB
from fxmem.analysis import lifetimes, simulate
from fxmem.devices.catalogue import CARDS, Card
from fxmem.graph import Category, Phase, Scratch
from tests.recordings import op, random_recording, recording, storage

T4, H100 = CARDS["T4"], CARDS["H100"]
CUBLAS = Scratch(workspaces=("cublas",))


@pytest.fixture(autouse=True)
def default_environment(monkeypatch):
    for name in (
        "CUBLAS_WORKSPACE_CONFIG",
        "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_ALLOC_CONF",
    ):
        monkeypatch.delenv(name, raising=False)


def card_with_room_for(mib):
    return Card(name="tiny", memory_bytes=(mib + 100) * MIB, context_bytes=100 * MIB, capability=(8, 0))


def test_lifetimes_span_allocation_to_release():
    weight, first, second = storage(8, Category.PARAMETERS), storage(16), storage(32)
    on_host, empty = storage(64, counted=False), storage(0)
    steps = [op(first, on_host, empty, reads=[weight]), op(second, reads=[first]), op(releases=[first])]
    found = [
        (t.storage, t.born, t.last_used, t.released) for t in lifetimes(recording([weight], steps).graph)
    ]
    assert found == [(weight, 0, 1, None), (first, 1, 2, 3), (second, 2, 2, None)]


def test_the_cpu_counts_bytes_with_outputs_and_scratch_before_releases():
    weight, first, second = storage(10, Category.PARAMETERS), storage(100), storage(7, Category.GRADIENTS)
    steps = [
        op(first),
        op(second, scratch=Scratch((3, 4), 50, "why"), releases=[first], phase=Phase.BACKWARD),
        op(releases=[second], phase=Phase.OPTIMIZER),
    ]
    timeline = simulate(recording([weight], steps), None)
    assert timeline.bytes_at == [10, 110, 124, 17, 10]
    assert (timeline.peak_bytes, timeline.reserved_bytes, timeline.device_bytes) == (124, 124, 124)
    assert (timeline.peak_index, timeline.upper_bound_bytes, timeline.peak_activation_bytes) == (2, 174, 100)
    assert timeline.phase_peaks == {"forward": 110, "backward": 124, "optimizer": 17}
    held = {key: size for key, size in timeline.breakdown.items() if size}
    assert held == {"parameters": 10, "gradients": 7, "activations": 100, "temporaries": 7}
    assert [(unknown.reason, unknown.extra_bytes) for unknown in timeline.unknowns] == [("why", 50)]
    assert timeline.fits


def test_a_step_larger_than_this_machine_does_not_fit_the_cpu():
    assert not simulate(recording([storage(2**55, Category.PARAMETERS)], []), None).fits


def test_a_card_counts_whole_blocks_and_calls_the_rest_overhead():
    timeline = simulate(recording([storage(1, Category.INPUTS), storage(11 * MIB + 1)], []), T4)
    assert timeline.peak_bytes == 512 + 12 * MIB
    assert timeline.breakdown["overhead"] == 511 + MIB - 1
    assert (timeline.reserved_bytes, timeline.device_bytes) == (14 * MIB, 14 * MIB + T4.context_bytes)


@pytest.mark.parametrize(("card", "size"), [(T4, 8_519_680), (H100, 32 * MIB)])
def test_each_thread_keeps_one_cublas_workspace(card, size):
    forward = [op(scratch=CUBLAS), op(scratch=Scratch(workspaces=("cublaslt",)), phase=Phase.LOSS)]
    backward = [op(scratch=CUBLAS, phase=Phase.BACKWARD), op(scratch=CUBLAS, recomputed=True)]
    assert simulate(recording([], forward, warmup=forward), card).peak_bytes == size
    assert simulate(recording([], forward + backward, warmup=forward + backward), card).peak_bytes == 2 * size
    assert simulate(recording([], forward + backward), None).peak_bytes == 0


def test_workspaces_follow_the_environment(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    monkeypatch.setenv("TORCH_CUBLASLT_UNIFIED_WORKSPACE", "0")
    step = recording([], [op(scratch=Scratch(workspaces=("cublaslt",)))])
    assert simulate(step, H100).peak_bytes == 128 * 1024 + MIB


def test_allocator_settings_that_are_not_simulated_are_named(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128, expandable_segments:True")
    step = recording([storage(1)], [])
    assert "max_split_size_mb, expandable_segments" in simulate(step, T4).warnings[0]
    assert "expandable_segments" not in simulate(step, T4, expandable_segments=True).warnings[0]
    assert simulate(step, None).warnings == []


def test_the_reserve_remembers_the_first_step_but_the_peak_does_not():
    once, steady = storage(100 * MIB), storage(30 * MIB)
    step = recording([], [op(steady, releases=[steady])], warmup=[op(once, releases=[once])])
    timeline = simulate(step, T4)
    assert (timeline.peak_bytes, timeline.reserved_bytes) == (30 * MIB, 100 * MIB)


def test_a_held_output_takes_the_place_of_the_last_one():
    old, new = storage(40 * MIB), storage(40 * MIB)
    timeline = simulate(recording([old], [op(new, releases=[old])]), T4)
    assert (timeline.peak_bytes, timeline.reserved_bytes, timeline.warnings) == (80 * MIB, 80 * MIB, [])


def test_the_reserve_can_grow_after_the_recorded_step():
    # In the recorded step the output moves out of the 30 MiB segment, which `work` then reuses. In the
    # step after, it moves back in, and `work` needs a segment of its own.
    spacer, old, new, rest, work = (storage(size * MIB) for size in (30, 12, 12, 18, 30))
    warmup = [op(spacer, releases=[spacer]), op(old)]
    steps = [op(rest), op(new, releases=[old, rest]), op(work, releases=[work])]
    timeline = simulate(recording([old], steps, warmup=warmup), T4)
    assert timeline.reserved_bytes == (30 + 12 + 30) * MIB


@pytest.mark.parametrize("card", [None, T4])
def test_a_loop_that_keeps_more_each_step_is_reported_with_its_line(card):
    timeline = simulate(recording([], [op(storage(12 * MIB, line=77))]), card)
    assert timeline.peak_bytes == 12 * MIB
    assert len(timeline.warnings) == 1
    assert "12.0 MiB more after each step" in timeline.warnings[0]
    assert "model.py:77" in timeline.warnings[0]


def two_sizes_in_turn(**more):
    small, large = storage(40 * MIB), storage(60 * MIB)
    return recording([], [op(small, releases=[small], **more), op(large, releases=[large], **more)])


def test_empty_cache_and_expandable_segments_lower_the_reserve():
    assert simulate(two_sizes_in_turn(), T4).reserved_bytes == 100 * MIB
    assert simulate(two_sizes_in_turn(empties_cache=True), T4).reserved_bytes == 60 * MIB
    assert simulate(two_sizes_in_turn(), T4, expandable_segments=True).reserved_bytes == 60 * MIB


def test_a_full_card_releases_its_cache_before_it_fails():
    tight = simulate(two_sizes_in_turn(), card_with_room_for(61))  # the upper bound, with its remainder
    assert (tight.fits, tight.reserved_bytes) == (True, 60 * MIB)
    assert "releases its cache" in tight.warnings[0]
    short = simulate(two_sizes_in_turn(), card_with_room_for(59))
    assert (short.fits, short.peak_bytes, short.device_bytes) == (False, 60 * MIB, 160 * MIB)


def test_fits_goes_by_the_upper_bound():
    step = two_sizes_in_turn(scratch=Scratch(unknown=20 * MIB, reason="a workspace"))
    timeline = simulate(step, card_with_room_for(70))
    assert (timeline.peak_bytes, timeline.upper_bound_bytes) == (60 * MIB, (80 + 2) * MIB)  # two remainders
    assert timeline.estimate_fits
    assert not timeline.fits


def test_fragments_that_fill_the_card_suggest_expandable_segments():
    first, pin, large = (storage(size * MIB) for size in (100, 2, 110))
    step = recording([], [op(first, releases=[first]), op(pin), op(large, releases=[pin, large])])
    timeline = simulate(step, card_with_room_for(140))
    assert not timeline.fits
    assert "expandable_segments=True" in timeline.warnings[0]
    assert simulate(step, card_with_room_for(140), expandable_segments=True).fits


@pytest.mark.parametrize("seed", range(15))
def test_random_steps_agree_with_their_lifetimes(seed):
    step = random_recording(random.Random(seed))
    cpu = simulate(step, None)
    for index, operation in enumerate(cpu.operations):
        assert cpu.bytes_at[index] == sum(s.nbytes for s in cpu.live_at(index)) + sum(
            operation.scratch.blocks
        )
    assert cpu.breakdown["overhead"] == 0
    for expandable in (False, True):
        gpu = simulate(step, T4, expandable_segments=expandable)
        assert all(on_card >= asked for on_card, asked in zip(gpu.bytes_at, cpu.bytes_at, strict=True))
        assert gpu.peak_bytes <= min(gpu.upper_bound_bytes, gpu.reserved_bytes)
        assert list(gpu.breakdown) == [category.value for category in Category]
        assert sum(gpu.breakdown.values()) == gpu.peak_bytes
        assert min(gpu.breakdown.values()) >= 0
        assert gpu.warnings == []
