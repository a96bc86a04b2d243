"""Compare predictions with real runs."""

import torch

import fxmem
from tests import host_cuda

# Python numbers become tensors of a few bytes inside kernels, which no dispatch mode sees.
SCALARS = 256


def assert_exact(model, example_input, **step):
    """Assert that the CPU prediction is the measured peak, and return the report."""
    report = fxmem.analyze(model, example_input, device="cpu", **step)
    step.pop("real_values", None)
    measured = fxmem.measure(model, example_input, device="cpu", **step).peak_bytes
    assert abs(report.peak_bytes - measured) <= SCALARS, f"predicted {report.peak_bytes}, measured {measured}"
    return report


def without_absent_workspaces(monkeypatch):
    """Tell fxmem that cuBLAS takes no workspace where it takes none: on the host-backed devices."""
    if host_cuda.is_installed():
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":0:0")


def without_profiling(run):
    """Call `run` with only its allocations profiled, which is much quicker."""
    torch.autograd._enable_record_function(False)
    try:
        return run()
    finally:
        torch.autograd._enable_record_function(True)
