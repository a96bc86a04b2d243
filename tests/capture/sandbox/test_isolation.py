"""A capture, or a measurement, leaves everything as it was."""

import copy
import dataclasses
import functools
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fxmem
from tests.spy import Spy


class Messy(nn.Module):
    """Changes every kind of state that a forward can reach."""

    def __init__(self, failure=None):
        super().__init__()
        self.linear, self.norm, self.rnn = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GRU(8, 8)
        self.calls, self.history, self.cache = 0, [], None
        self.helper = types.SimpleNamespace(seen={})
        self.lock = threading.Lock()
        self.failure = failure
        self.generators = torch.Generator(), random.Random(0), np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        y = self.rnn(self.norm(nn.functional.dropout(self.linear(x))))[0]
        self.history.append(y.detach())
        self.cache = self.helper.seen[self.calls] = y.detach()
        self.register_buffer("late", y.detach())
        x.mul_(1.5) if not torch.is_grad_enabled() else x.data.mul_(1)
        torch.manual_seed(5)
        random.random(), np.random.rand(), torch.rand(3).tolist()
        torch.rand(3, generator=self.generators[0].manual_seed(self.calls))
        self.generators[1].random(), self.generators[2].random()
        if self.failure:
            raise self.failure
        return y


def snapshot(model, optimizer, x):
    tensors = [x, *model.state_dict().values(), *(p.grad for p in model.parameters())]
    own = model.generators
    return {
        "attributes": [{name: id(value) for name, value in vars(m).items()} for m in model.modules()],
        "parameters": [id(p) for p in model.parameters()] + [id(p) for p in model.rnn._flat_weights],
        "tensors": [(t.tolist(), t._version) for t in tensors],
        "containers": (len(model.history), list(model.helper.seen), list(model.state_dict())),
        "optimizer": repr(optimizer.state_dict()),
        "held": [id(p) for p in (*optimizer.state, *optimizer.param_groups[0]["params"])],
        "random": (torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())),
        "generators": (own[0].get_state().tolist(), own[1].getstate(), own[2].bit_generator.state),
        "process": (gc.isenabled(), torch.is_grad_enabled(), torch.manual_seed, threading.active_count()),
        "handlers": (signal.getsignal(signal.SIGINT), torch.cuda.is_available, torch.Generator),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "keys": (repr(torch._C._dispatch_tls_local_exclude_set()), torch.is_autocast_enabled("cuda")),
    }


@pytest.mark.parametrize("failure", [None, ValueError("no"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize(
    "function, device", [(fxmem.analyze, "cpu"), (fxmem.analyze, "T4"), (fxmem.measure, "cpu")]
)
def test_model_optimizer_and_random_state_stay_as_they_were(function, device, failure):
    model, x = Messy(), torch.randn(4, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    model.failure = failure
    model.norm.eval()
    torch.manual_seed(1)
    before = snapshot(model, optimizer, x)
    if failure is None:
        function(model, x, optimizer=optimizer, device=device)
    else:
        with pytest.raises(fxmem.FxmemError if isinstance(failure, Exception) else KeyboardInterrupt):
            function(model, x, optimizer=optimizer, device=device)
    assert snapshot(model, optimizer, x) == before


def interrupt_at_random(turns):
    """Send this process real SIGINTs during analyses and measurements. Runs in a process of its own."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, x, rng = Messy(), torch.randn(4, 8), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).sum().backward()
    calls = [
        functools.partial(fxmem.analyze, model, x, optimizer=optimizer, device="cpu"),
        functools.partial(fxmem.analyze, model, x, optimizer=optimizer, device="T4", autocast="fp16"),
        functools.partial(fxmem.measure, model, x, optimizer=optimizer, device="cpu"),
    ]
    peaks = [call().peak_bytes for call in calls]
    before = snapshot(model, optimizer, x)
    for turn in range(turns):
        timer = threading.Timer(rng.uniform(0.01, 0.25), os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            for _ in range(100):
                calls[turn % 3]()
            raise AssertionError("Ctrl-C was lost")
        except KeyboardInterrupt:
            timer.join()
            after = snapshot(model, optimizer, x)
            assert after == before, (turn, [key for key in before if before[key] != after[key]])
    assert [call().peak_bytes for call in calls] == peaks


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_ctrl_c_at_random_moments_changes_nothing():
    program = f"import runpy, sys; runpy.run_path(sys.argv[1])[{interrupt_at_random.__name__!r}](24)"
    done = subprocess.run(
        [sys.executable, "-c", program, __file__],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_hooks_that_are_objects_keep_their_state():
    class Collector:
        def __init__(self):
            self.outputs = []

        def __call__(self, module, args, output):
            self.outputs.append(output.detach())

    model, collectors = nn.Linear(8, 8), [Collector() for _ in range(3)]
    for hook in (collectors[0], collectors[1].__call__, functools.partial(collectors[2])):
        model.register_forward_hook(hook)
    for function in (fxmem.analyze, fxmem.measure):
        function(model, torch.randn(4, 8), device="cpu")
    assert [collector.outputs for collector in collectors] == [[], [], []]


@pytest.mark.parametrize("function", [fxmem.analyze, fxmem.measure])
def test_a_running_total_outside_the_step_stays_as_it_was(function):
    total = torch.zeros(())

    def step(model, x, optimizer):
        total.add_(model(x).sum())

    function(nn.Linear(8, 8), torch.randn(4, 8), step=step, device="cpu")
    assert total.item() == 0 and not total.requires_grad


def test_analyses_leave_no_objects_behind():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)

    def objects_after(turns):
        for device in ("cpu", "T4") * turns:
            fxmem.analyze(model, x, device=device)
        gc.collect()
        gc.collect()
        return len(gc.get_objects())

    assert -objects_after(2) + objects_after(10) < 20


def test_a_step_that_closes_over_its_own_optimizer_scheduler_and_tensors():
    model, teacher, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(4, 64)
    temperature = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step(*_):
        ((model(x) - teacher(x)) * temperature).sum().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    report = fxmem.analyze(model, x, step=step, device="cpu")
    assert report.breakdown["optimizer"] == 2 * 4 * (64 * 64 + 64) + 2 * 4
    assert report.breakdown["parameters"] == 2 * 4 * (64 * 64 + 64)
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3 and scheduler.last_epoch == 0
    assert temperature.grad is None and teacher.weight.grad is None


def test_a_patched_forward_is_followed():
    model = nn.Linear(64, 64)
    plain = fxmem.analyze(model, torch.randn(512, 64), device="cpu").peak_bytes
    original = model.forward
    model.forward = lambda x: original(x).repeat(1, 8)
    assert fxmem.analyze(model, torch.randn(512, 64), device="cpu").peak_bytes > 3 * plain
    assert model.weight.grad is None


def test_a_global_cache_filled_during_analysis_still_serves_real_training():
    positions = functools.cache(lambda n: torch.arange(n).float())

    class Cached(nn.Linear):
        def forward(self, x):
            return super().forward(x + positions(x.shape[-1]))

    model, x = Cached(8, 8), torch.randn(4, 8)
    first = fxmem.analyze(model, x, device="cpu").peak_bytes
    assert fxmem.analyze(model, x, device="cpu").peak_bytes == first
    assert torch.equal(model(x), nn.Linear.forward(model, x + torch.arange(8)))


def test_a_tensor_that_a_hook_took_says_what_it_is():
    model, taken = nn.Linear(8, 8), Spy()
    model.register_forward_hook(lambda module, args, output: taken.append(output))
    fxmem.analyze(model, torch.randn(4, 8), device="cpu")
    with pytest.raises(fxmem.FxmemError, match="has no data"):
        taken[0] + 1


def test_the_report_does_not_keep_the_model_alive():
    model = nn.Linear(8, 8)
    weight = weakref.ref(model.weight)
    report = fxmem.analyze(model, torch.randn(4, 8), device="cpu")
    del model
    gc.collect()
    assert weight() is None and report.peak_bytes


def test_no_weight_is_allocated_or_computed():
    with torch.device("meta"):
        model = nn.Linear(2**20, 2**20, bias=False)
    assert fxmem.analyze(model, torch.randn(1, 2**20), device="cpu").breakdown["parameters"] == 2**42


def test_the_callers_modes_do_not_change_the_step():
    model, x = nn.Linear(64, 64), torch.randn(512, 64)
    plain = fxmem.analyze(model, x, device="cpu").peak_bytes
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert fxmem.analyze(model, x, device="cpu").peak_bytes == plain


def test_two_threads_analyse_one_model():
    model, x, peaks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8))), torch.randn(4, 8), []
    expected = fxmem.analyze(copy.deepcopy(model), x, device="cpu").peak_bytes

    def work():
        peaks.extend(fxmem.analyze(model, x, device="cpu").peak_bytes for _ in range(3))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert peaks == [expected] * 6


@pytest.mark.parametrize("function", [fxmem.analyze, fxmem.measure])
def test_arrays_and_slots_that_forward_changes_stay_as_they_were(function):
    @dataclasses.dataclass(slots=True)
    class Tally:
        calls: int = 0

    class Counting(nn.Linear):
        def forward(self, x):
            self.tally.calls += 1
            self.array[0] += 1
            return super().forward(x)

    model = Counting(8, 8)
    model.tally, model.array = Tally(), np.zeros(2)
    function(model, torch.randn(4, 8), device="cpu")
    assert (model.tally.calls, list(model.array)) == (0, [0, 0])


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_the_block_that_built_a_model_on_meta_does_not_reach_its_step(device):
    class Repeated(nn.Linear):
        def forward(self, x):
            return super().forward(x).repeat(int(torch.tensor(50)), 1)

    with torch.device("meta"):
        model, x = Repeated(8, 8), torch.randn(64, 8)
        inside = fxmem.analyze(model, x, device=device).peak_bytes
        assert torch.empty(1).is_meta
    assert inside == fxmem.analyze(model, x, device=device).peak_bytes
