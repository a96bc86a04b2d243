"""Whatever torch's CUDA modules and classes offer works in a step, and leaves a real GPU as it was."""

import inspect
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import fxmem
from fxmem._torch.allocator import workspaces
from tests.spy import Spy

MIB = 2**20
# These hand out raw pointers and library handles, or belong to CUDA graphs.
BEYOND_A_SIMULATION = """cudart check_error current_blas_handle current_solver_handle get_stream_from_external
    caching_allocator_alloc caching_allocator_delete change_current_allocator use_mem_pool graph_pool_handle
    make_graphed_callables export_dot export_graph_data"""
cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="a build for the CPU lacks these members")


def run(body, device="T4"):
    return fxmem.analyze(nn.Identity(), (), step=lambda *_: body(), optimizer=None, device=device)


@pytest.fixture
def machine(device):
    """The test runs with no GPU in use, and with one that has a context."""
    return torch.ones(1, device=device)


def real_state(device):
    if device == "cpu":
        return torch.get_rng_state().tolist()
    cuda = torch.cuda
    states = [state.tolist() for state in cuda.get_rng_state_all()]
    settings = cuda.current_device(), cuda.current_stream(), cuda.get_per_process_memory_fraction()
    return states, settings, cuda.memory_stats(), cuda.host_memory_stats(), cuda.get_sync_debug_mode()


def public_functions():
    modules = [torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.profiler, torch.cuda.nvtx]
    modules += [
        torch.accelerator,
        torch.accelerator.memory,
        *filter(None, [vars(torch.accelerator).get("random")]),
    ]
    for module in modules:
        for name, item in vars(module).items():
            own = inspect.isfunction(item) and item.__module__.startswith(("torch.cuda", "torch.accelerator"))
            if own and not name.startswith("_") and name not in BEYOND_A_SIMULATION.split():
                yield module, name


def call(function, arguments):
    parameters = inspect.signature(function).parameters.values()
    needed = (
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    )
    return function(*(arguments[parameter.name] for parameter in needed))


@cuda_build
def test_every_public_function_can_be_called(device, machine):
    failed, functions = {}, list(public_functions())

    def body():
        state = torch.cuda.get_rng_state()
        arguments = {"device": 0, "peer_device": 0, "stream": torch.cuda.Stream(), "seed": 1, "msg": "x"}
        arguments |= {
            "new_state": state,
            "new_states": [state],
            "fraction": 0.5,
            "debug_mode": 2,
            "range_id": 0,
        }
        for module, name in functions:
            try:
                result = call(getattr(module, name), arguments)
                if hasattr(result, "__enter__"):
                    with result:
                        pass
            except Exception as error:
                failed[f"{module.__name__}.{name}"] = repr(error)[:200]

    torch.empty(MIB, device=device)  # leaves a peak to reset, and a cache to empty
    before = real_state(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        run(body)
    assert len(functions) > 80 and failed == {}
    assert real_state(device) == before


@cuda_build
@pytest.mark.parametrize("owner", [torch, torch.cuda], ids=["generic", "cuda"])
def test_streams_and_events_have_every_member_of_torchs(owner, machine):
    members = {
        kind: [name for name in dir(getattr(owner, kind)) if name[0] != "_"] for kind in ("Stream", "Event")
    }

    def body():
        stream, event = owner.Stream(), owner.Event(enable_timing=True)
        current = (torch.accelerator if owner is torch else owner).current_stream()
        event.record(stream)
        arguments = {"wait_event": [event], "wait_stream": [current], "elapsed_time": [event]}
        for kind, item in (("Stream", stream), ("Stream", current), ("Event", event)):
            assert isinstance(item, getattr(owner, kind)) and item.device.type == "cuda"
            for name in members[kind]:
                member = getattr(item, name)
                if callable(member) and "ipc" not in name:
                    member(*arguments.get(name, ()))
        with stream:
            assert stream.record_event().query() and not getattr(stream, "is_capturing", bool)()

    run(body)


@pytest.mark.cuda
@pytest.mark.parametrize("owner", [torch, torch.cuda], ids=["generic", "cuda"])
def test_streams_and_events_made_beforehand_mix_with_the_steps_own(owner):
    torch.ones(1, device="cuda")
    side, start, kept = owner.Stream(), owner.Event(enable_timing=True), Spy()

    def body():
        current = (torch.accelerator if owner is torch else owner).current_stream()
        start.record()
        side.wait_stream(current)
        with side:
            torch.ones(MIB, device="cuda").record_stream(current)
        current.wait_event(side.record_event())
        end = owner.Event(enable_timing=True)
        end.record(current)
        end.synchronize()
        assert start.elapsed_time(end) >= 0
        kept.append(owner.Stream())

    assert run(body).peak_bytes == 4 * MIB
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    with kept[0]:  # as a library that makes its stream once would use it
        assert torch.cuda.current_stream() != torch.cuda.default_stream()


@cuda_build
def test_the_cards_properties_have_every_field_of_torchs(machine):
    names, seen = {name for name in dir(torch._C._CudaDeviceProperties) if name[0] != "_"}, Spy()
    run(lambda: seen.append(torch.cuda.get_device_properties(0)), "H100")
    assert names <= vars(seen[0]).keys() and (seen[0].name, seen[0].major) == ("H100", 9)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["capture_begin", "replay"])
def test_a_cuda_graph_is_refused(method):
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(fxmem.CaptureError, match=r"CUDA graph at .*test_runtime.py"):
        run(lambda: getattr(graph, method)())


FRESH_PROCESS = """
import torch, fxmem
torch.manual_seed(7)  # queued until CUDA starts
start = torch.cuda.Event(enable_timing=True)

def step(model, x, optimizer):
    start.record()
    torch.cuda.manual_seed(1)
    torch.cuda.Stream().wait_event(start)
    with torch.autocast("cuda", torch.bfloat16):
        model(x).sum().backward()
    optimizer.step()

for device in ("T4", None):
    fxmem.analyze(torch.nn.Linear(8, 8), torch.ones(2, 8), step=step, device=device)
print(any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))), torch.cuda.initial_seed())
"""


@pytest.mark.cuda
def test_an_analysis_creates_no_context_and_keeps_the_seed():
    assert subprocess.check_output([sys.executable, "-c", FRESH_PROCESS], text=True) == "False 7\n"


@pytest.mark.skipif(not hasattr(torch._C, "_cuda_resetCublasWorkspaceSize"), reason="not in this torch")
def test_workspace_sizes_set_at_run_time_count(machine, monkeypatch):
    def peak(card):
        return fxmem.analyze(nn.Linear(8, 8), torch.ones(2, 8), device=card).peak_bytes

    usual = {"T4": peak("T4") - 2 * 8_519_680, "H100": peak("H100") - 2 * 32 * MIB}
    assert usual["T4"] == usual["H100"] < MIB
    try:
        torch.backends.cuda.cublas_workspace_size(64 * MIB)
        torch.backends.cuda.cublaslt_workspace_size(4 * MIB)
        assert peak("T4") == peak("H100") == usual["T4"] + 2 * 64 * MIB  # one for each thread
        monkeypatch.setenv("TORCH_CUBLASLT_UNIFIED_WORKSPACE", "0")
        assert workspaces("cublaslt", (7, 5)) == {"cublas": 64 * MIB, "cublaslt": 4 * MIB}
    finally:
        torch._C._cuda_resetCublasWorkspaceSize()
        torch._C._cuda_resetCublasLtWorkspaceSize()
