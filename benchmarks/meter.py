"""The true peak of a real step, from the CPU's profiler or CUDA's counters. It does not use fxmem."""

import gc
import itertools

import torch
from torch.profiler import ProfilerActivity, profile, record_function


def true_peak(build, device="cpu"):
    """Return the most bytes alive during the second call of the step that `build()` returns.

    The profiler sees only what is allocated while it runs, so `build` must make the model, the batch
    and the optimizer.
    """
    return peak_and_remainder(build)[0] if torch.device(device).type == "cpu" else _cuda_peak(build, device)


def _cuda_peak(build, device):
    gc.collect()
    torch.cuda.init()
    torch._C._cuda_clearCublasWorkspaces()  # they count, and an earlier step would have left them
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(device)
    step = build()
    step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


def pinned_during(run):
    """Return what `run()` returns, and the bytes that torch pinned for it and keeps cached."""
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    result = run()
    return result, torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before


def peak_and_remainder(build):
    """Return `true_peak`, and the bytes whose release the profiler never saw."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step = build()
        step()
        gc.collect()
        with record_function("measured"):
            step()
        del step
        gc.collect()
    events = profiler.profiler.kineto_results.events()
    (window,) = (event for event in events if event.name() == "measured")
    changes = sorted((event for event in events if event.name() == "[memory]"), key=lambda e: e.start_ns())
    at_start = sum(event.nbytes() for event in changes if event.start_ns() < window.start_ns())
    during = (event.nbytes() for event in changes if window.start_ns() <= event.start_ns() <= window.end_ns())
    return max(itertools.accumulate(during, initial=at_start)), sum(event.nbytes() for event in changes)
