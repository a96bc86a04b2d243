"""Snapshots and messages of torch's own allocator, and pickles that are no snapshots."""

import gc
import os
import pickle
import random

import pytest
import torch
from torch import nn

import fxmem
from fxmem._utils.display import as_text
from fxmem.diagnose.explain import explain
from fxmem.diagnose.plain_pickle import load_plain

MIB, GIB, T4 = 2**20, 2**30, "cuda:1"


def block(size):
    return torch.empty(size, dtype=torch.uint8, device=T4)


@pytest.fixture
def crash(tmp_path):
    """Run a function until it fails. Its tensors are gone by the time of the dump."""

    def run(function, stacks="python"):
        torch.cuda.memory._record_memory_history(stacks=stacks, clear_history=True)
        message = ""
        try:
            function()
        except torch.OutOfMemoryError as error:
            message = str(error)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.memory._dump_snapshot(str(tmp_path / "oom.pickle"))
        found = explain((tmp_path / "oom.pickle").read_bytes(), "The snapshot")
        (snapshot,) = (each for each in found if each.failure.gpu == 1)
        if not message:
            return snapshot, None
        (text,) = explain(message.encode(), "The message")
        for name in ("requested", "free", "allocated", "cached"):
            assert getattr(snapshot.failure, name) == pytest.approx(getattr(text.failure, name), abs=6 * MIB)
        return snapshot, text

    gc.collect()
    torch.cuda.init()
    torch.cuda.empty_cache()
    yield run
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.set_per_process_memory_fraction(1.0, T4)
    torch.cuda.empty_cache()


class Layer(nn.Module):
    def forward(self, kept):
        scratch = block(64 * MIB)
        return [*kept, block(len(scratch) * 4)]


def too_deep():
    nn.Sequential(*(Layer() for _ in range(80)))([])


def fragments():
    block(14 * GIB)
    blocks = [block(GIB // 2) for _ in range(28)]
    del blocks[::2]
    block(GIB)


def huge():
    return block(GIB), block(40 * GIB)


def leaks():
    model, outputs = nn.Sequential(Layer(), Layer()), []
    while True:
        batch = block(MIB)
        outputs.append(model([batch])[-1])


@pytest.mark.host_cuda
@pytest.mark.parametrize(
    ("function", "case"), [(too_deep, "too big"), (fragments, "fragmentation"), (huge, "huge tensor")]
)
def test_a_real_failure_reads_the_same_from_its_snapshot_and_its_message(crash, function, case):
    snapshot, text = crash(function)
    assert snapshot.case == text.case == case and "test_snapshots.py" in snapshot.failure.source


@pytest.mark.host_cuda
def test_only_the_snapshot_shows_a_leak(crash):
    snapshot, text = crash(leaks)
    assert (snapshot.case, text.case) == ("leak", "too big")
    assert snapshot.failure.holders[0].bytes > 13 * GIB and snapshot.failure.holders[0].rounds > 50


@pytest.mark.host_cuda
def test_a_memory_fraction(crash):
    torch.cuda.set_per_process_memory_fraction(0.25, T4)
    snapshot, text = crash(too_deep)
    assert text.case == "memory fraction" and "memory_fraction" in snapshot.remedies()[0]


@pytest.mark.host_cuda
@pytest.mark.parametrize("keeps", ["nothing", "list", "cat"])
def test_a_real_training_loop_leaks_only_if_it_keeps_something(crash, keeps):
    held = {}

    def train():
        model = nn.Sequential(*(nn.Linear(64, 64, device=T4) for _ in range(12)))
        optimizer = torch.optim.AdamW(model.parameters())
        held.update(model=model, optimizer=optimizer, list=[], cat=torch.empty(0, 64, device=T4))
        for _ in range(8):
            output = model(torch.ones(2048, 64, device=T4))
            output.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if keeps == "list":
                held["list"].append(output.detach())
            elif keeps == "cat":
                held["cat"] = torch.cat([held["cat"], output.detach()])

    snapshot, _ = crash(train)
    assert snapshot.case == ("no failure" if keeps == "nothing" else "leak")


def small_snapshot():
    frames = [{"filename": "/home/ada/train\x1b.py", "line": 7, "name": "step"}]
    blocks = [{"size": 2 * GIB, "state": "active_allocated", "history": [{"frames": frames}]}]  # as in 2.0
    segment = {
        "device": 0,
        "address": 2**47,
        "total_size": 2 * GIB,
        "blocks": blocks,
        "segment_pool_id": (0, 0),
    }
    failure = {"action": "oom", "size": 64 * MIB, "device_free": MIB, "frames": frames}
    return {"segments": [segment], "device_traces": [[failure]]}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_capacity_shows_another_process(protocol):
    content = pickle.dumps(small_snapshot(), protocol)
    (alone,), (shared,) = explain(content, "It"), explain(content, "It", 24 * GIB)
    assert (alone.case, shared.case) == ("too big", "another process")
    assert "train\\x1b.py:7 in step" in as_text(alone.sections())


def test_a_reports_trace_is_a_snapshot(tmp_path):
    report = fxmem.analyze(nn.Linear(64, 64), torch.ones(8, 64), device="T4")
    (found,) = explain(report.save(tmp_path / "trace.pickle").read_bytes(), "It")
    assert found.case == "no failure" and found.failure.allocated == report.between_steps_bytes


def test_no_code_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in range(6):
        with pytest.raises(fxmem.InputError, match=r"Nothing was run|no out-of-memory message"):
            explain(pickle.dumps({"segments": [Payload()]}, protocol), "It")
    assert not (tmp_path / "ran").exists()


def cyclic():
    data = {"segments": []}
    data["segments"].append(data["segments"])
    return data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(cyclic()), "segments are not a list of dicts"),
        (pickle.dumps({"segments": [{"blocks": [{"size": 1}] * 3000}] * 3000}), "over and over"),
        (pickle.dumps({"weights": [1.0]}), "no 'segments'"),
        (pickle.dumps(small_snapshot())[:-30], "cut short"),
        (
            b"\x80\x04}K\x00" + b"\x85" * 10**6 + b"Ns.",
            "something other than",
        ),  # its hash overflows the stack
        (b"\x80\x04}r\xff\xff\xff\x7f.", "something other than"),  # a memo of 32 GiB
        (b"\x80\x04\x8d" + b"\x7f" * 8 + b".", "cut short"),
        (b"PK\x03\x04", "torch.save"),
    ],
    ids=range(8),
)
def test_what_is_wrong_with_a_file_is_named(content, message):
    with pytest.raises(fxmem.InputError, match=message):
        explain(content, "It")


def test_plain_data_of_many_frames_loads_as_it_was():
    data = [{"pool": (at, 2**40), "text": "x" * (at % 300), "on": True, "x": 0.5} for at in range(5000)]
    assert load_plain(pickle.dumps(data)) == data


def test_any_damage_is_refused_or_harmless():
    rng, whole, refused = random.Random(0), pickle.dumps(small_snapshot()), 0
    for _ in range(3000):
        content = bytearray(whole)
        content[rng.randrange(2, len(whole))] = rng.randrange(256)
        try:
            assert as_text(explain(bytes(content), "It")[0].sections())
        except fxmem.InputError:
            refused += 1
    assert refused > 1000
