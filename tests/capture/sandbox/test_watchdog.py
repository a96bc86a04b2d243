import itertools
import signal
import threading
import types

import pytest
import torch
from torch import nn

import fxmem
from fxmem.capture.sandbox import watchdog

X = torch.randn(4, 8)


def linear():
    return nn.Linear(8, 8)


@pytest.fixture
def impatient(monkeypatch):
    for name in ("BUSY_SECONDS", "WAITING_SECONDS", "_TICK_SECONDS"):
        monkeypatch.setattr(watchdog, name, getattr(watchdog, name) / 10)


def keeps_computing(model, x, optimizer):
    while True:
        try:
            x = model(x).detach()
        except Exception:
            continue


def keeps_training(model, x, optimizer):
    while True:
        model(x).sum().backward()
        optimizer.step()


def waits_for_the_weights(model, x, optimizer):
    while model(x).norm() > 1e-3:
        pass


def spins(model, x, optimizer):
    while x is not None:
        pass


def blocks(model, x, optimizer):
    threading.Event().wait()


@pytest.mark.parametrize(
    "step, cause, limit",
    [
        (keeps_computing, "max_operations", 2000),
        (keeps_training, "while loop", None),
        (blocks, "no tensor operation", None),
        (waits_for_the_weights, "depends on the weights", None),
        (spins, "no tensor operation", None),
    ],
)
def test_a_step_that_never_ends(step, cause, limit, monkeypatch, impatient):
    monkeypatch.setattr(watchdog, "_STALLED_OPERATIONS", 1000 if cause == "while loop" else 20_000)
    model = linear()
    with pytest.raises(fxmem.FxmemError, match=f"does not end.*{cause}") as raised:
        fxmem.analyze(model, X, step=step, device="cpu", max_operations=limit)
    assert f"{__file__}:" in str(raised.value)
    assert type(model.weight) is nn.Parameter


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_a_background_job_stops_a_blocked_step_and_still_ignores_ctrl_c(impatient, request):
    def interrupted(model, x, optimizer):
        signal.raise_signal(signal.SIGINT)
        model(x).sum().backward()

    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    assert fxmem.analyze(linear(), X, step=interrupted, device="cpu").peak_bytes
    with pytest.raises(fxmem.FxmemError, match="does not end"):
        fxmem.analyze(linear(), X, step=blocks, device="cpu")
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_a_model_past_the_stated_size_is_refused_before_it_runs():
    model = nn.ParameterList(
        nn.Parameter(X[0]) for _ in range(watchdog.MOST_PARAMETERS + 1)
    )  # has no forward
    with pytest.raises(fxmem.InputError, match=r"20,001 parameter tensors.*max_operations"):
        fxmem.analyze(model, X, device="cpu")


def test_long_steps_that_end_are_not_stopped(monkeypatch):
    monkeypatch.setattr(watchdog, "_STALLED_OPERATIONS", 500)

    def settles(x, turns):
        while turns:
            x, turns = x.sin(), turns - 1
        return x

    def counted(model, x, optimizer):
        for _ in range(200):
            settles(x, 10)

    def growing(model, x, optimizer):
        settles(model(x), 1500).sum().backward()

    def allowed(model, x, optimizer):
        settles(x, 2000)

    for step, limit in ((counted, None), (growing, None), (allowed, 10_000)):
        report = fxmem.analyze(linear(), X, step=step, device="cpu", max_operations=limit)
        assert len(report.graph.nodes) > 2000


@pytest.mark.parametrize(
    "share, ticks, ends",
    [(0.05, 60, True), (0, 20, True), (50, 2, True), (0.05, 10**6, False), (0, 10**6, False)],
    ids=["a starved core", "a slow disk", "a long collection", "a loop on a starved core", "a deadlock"],
)
def test_a_pause_is_judged_by_the_cpu_time_that_it_takes(share, ticks, ends, monkeypatch):
    """The process gets `share` of a core while its step pauses for `ticks` of the watchdog."""
    for name in ("BUSY_SECONDS", "WAITING_SECONDS", "_TICK_SECONDS"):
        monkeypatch.setattr(watchdog, name, getattr(watchdog, name) / 1000)
    readings, over, stopped = itertools.count(), threading.Event(), threading.Event()

    def process_time():
        tick = next(readings)
        if tick == ticks:
            over.set()
        return tick * share / 1000

    def progress():
        return None if over.is_set() else 0

    def stop():
        stopped.set()
        over.set()

    monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(process_time=process_time))
    monkeypatch.setattr(watchdog, "runs_the_step", lambda frame: True)
    with watchdog.Limits(None, 0).watching(progress, stop):
        over.wait()
    assert stopped.is_set() is not ends
