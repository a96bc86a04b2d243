import pickle
import pickletools
import random

import pytest
import torch
from torch import nn
from torch.cuda import _memory_viz

import fxmem
from fxmem._utils.units import MIB
from fxmem.analysis import Prediction, simulate
from fxmem.devices.catalogue import CARDS
from tests.recordings import random_recording


def saved(report, tmp_path):
    content = report.save(tmp_path / "step.pickle").read_bytes()
    # The visualiser has its own unpickler, for plain data up to protocol 4.
    codes = [(code.name, argument) for code, argument, _ in pickletools.genops(content)]
    assert codes[0] == ("PROTO", 4) and not {"STACK_GLOBAL", "REDUCE"} & {name for name, _ in codes}
    return pickle.loads(content)


def replayed(snapshot):
    """Follow the events as the visualiser does, and return the bytes by category at their most."""
    segments, live, most = {}, {}, {}
    for event in snapshot["device_traces"][0]:
        action, address, size = event["action"], event["addr"], event["size"]
        assert address + size < 2**53
        if action == "segment_alloc":
            segments[address] = size
        elif action == "segment_free":
            assert segments.pop(address) == size
        elif action == "free_completed":
            assert live.pop(address)["size"] == size
        elif action == "alloc":
            assert any(start <= address and address + size <= start + n for start, n in segments.items())
            assert all(address + size <= at or at + other["size"] <= address for at, other in live.items())
            live[address] = event
            if sum(each["size"] for each in live.values()) > sum(most.values()):
                most = {}
                for each in live.values():
                    most[each["category"]] = most.get(each["category"], 0) + each["size"]
    assert {segment["address"]: segment["total_size"] for segment in snapshot["segments"]} == segments
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    assert {block["address"] for block in blocks if block["state"] == "active_allocated"} == set(live)
    return most


@pytest.mark.parametrize("seed", range(9))
def test_any_trace_is_consistent_and_read_by_pytorchs_tools(seed, tmp_path):
    card = CARDS["T4"] if seed % 3 else None
    timeline = simulate(random_recording(random.Random(seed)), card, expandable_segments=seed % 3 == 2)
    report = fxmem.Report(Prediction(timeline))
    snapshot = saved(report, tmp_path)
    requested = sum(replayed(snapshot).values())
    assert requested <= report.peak_bytes and (card is not None or requested == report.peak_bytes)
    assert "total_reserved" in _memory_viz.segsum(snapshot)  # which checks that the blocks fill the segments
    assert "cudaMalloc" in _memory_viz.trace(snapshot) and "= MEM[" not in _memory_viz.trace(snapshot)
    assert "snapshot.pickle" in _memory_viz.trace_plot(snapshot) + _memory_viz.segment_plot(snapshot)


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_a_real_step_has_the_reports_categories_modules_and_lines(device, tmp_path):
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))
    report = fxmem.analyze(model, torch.randn(8192, 512), device=device)
    snapshot = saved(report, tmp_path)
    most, breakdown = replayed(snapshot), {name: size for name, size in report.breakdown.items() if size}
    assert 0 <= breakdown.pop("overhead", 0) - most.pop("overhead", 0) < 2 * MIB  # rounding is not requested
    assert most == breakdown
    stacks = _memory_viz.memory(snapshot, format_flamegraph=lambda lines: lines)
    assert "0.weight float32[512, 512]" in stacks and "test_memory_snapshot.py:" in stacks
