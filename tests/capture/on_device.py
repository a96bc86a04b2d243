"""Compare predictions with real runs on either value of the `device` fixture."""

import torch
from torch.utils._pytree import tree_map_only

import fxmem
from fxmem.analysis import simulate
from fxmem.capture import record
from fxmem.devices.catalogue import resolve_device
from fxmem.graph import NO_SCRATCH, operation
from fxmem.step import Step
from tests import host_cuda
from tests.truth import assert_exact


def assert_exact_on(device, model, example_input, **step):
    """Move the model, the batch and the target to `device`, check the prediction, and return the report."""
    if device == "cpu":
        return assert_exact(model, example_input, **step)
    example_input, step = tree_map_only(torch.Tensor, lambda t: t.to(device), (example_input, step))
    return assert_predicted(model.to(device), example_input, **step)


def assert_predicted(model, example_input, **step):
    """For a step on a GPU: its bound holds, and where kernels have no scratch, its bytes are exact."""
    report = fxmem.analyze(model, example_input, **step)
    measured = fxmem.measure(model, example_input, **{**step, "real_values": False})
    assert measured.peak_bytes <= min(report.upper_bound_bytes, measured.reserved_bytes)
    if host_cuda.is_installed():
        card = resolve_device("cuda")
        recording = record(Step.parse(model, example_input, step))
        for each in (*recording.warmup, *map(operation, recording.graph.nodes)):
            each.scratch = NO_SCRATCH
        # Fused attention's seed and offset take a block each in torch's meta kernels, and may be on the host.
        seeds = (
            2
            * 512
            * sum("attention" in node.name and "backward" in node.name for node in recording.graph.nodes)
        )
        excess = simulate(recording, card).peak_bytes - measured.peak_bytes
        assert 0 <= excess <= seeds, f"predicted {excess} bytes more than the measured {measured.peak_bytes}"
    return report
