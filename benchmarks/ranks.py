"""The true peak of the first of two real CPU ranks, which talk through gloo on the loopback interface.

Only the choice of options and of regions comes from fxmem.
"""

import contextlib
import datetime
import gc
import json
import os
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fxmem
from benchmarks.meter import peak_and_remainder
from benchmarks.workloads import Case, build

RANKS = 2
LIMITS = {fxmem.DDP: 0.03, fxmem.FSDP: 0.05, fxmem.FSDP1: 0.02}  # on a prediction's error
_ATTEMPTS = 30
_SCALARS = 1024  # bytes that torch's caches may keep


@dataclass(frozen=True)
class Run:
    """A case, and how two ranks train it. `make` must be a function at the top of a module."""

    make: Callable[[], Case]
    parallel: Any
    units: tuple[str, ...] = ()  # the names of the classes that `fully_shard` is called on
    accumulation: int = 1
    plan: fxmem.Plan | None = None

    def step(self, case):
        return {**case.step, "parallel": self.parallel, "accumulation": self.accumulation, "device": "cpu"}

    def model(self, case):
        return case.model if self.plan is None else fxmem.transform(case.model, plan=self.plan)

    def planned(self, budget):
        case = build(self.make)
        return replace(self, plan=fxmem.plan(case.model, case.inputs, budget=budget, **self.step(case)))

    def predicted_peak(self):
        case = build(self.make)
        return fxmem.analyze(self.model(case), case.inputs, **self.step(case)).peak_bytes


def _replicate(model, options):
    keywords = {key: value for key, value in vars(options).items() if key not in ("world_size", "no_sync")}
    wrapped = torch.nn.parallel.DistributedDataParallel(model, **keywords)
    return wrapped, wrapped.no_sync


def _shard(model, options, units):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*(each for each in reversed([*model.modules()]) if type(each).__name__ in units), model):
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=options.reshard_after_forward,
            mp_policy=options.mp_policy or MixedPrecisionPolicy(),
        )

    @contextlib.contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    return model, no_sync


def _flatten(model, options, units):
    from torch.distributed import fsdp

    wrapped = fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[options.sharding_strategy],
        auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: type(module).__name__ in units),
        backward_prefetch=options.backward_prefetch and fsdp.BackwardPrefetch[options.backward_prefetch],
        mixed_precision=options.mixed_precision,
        device_id=torch.device("cpu"),
        use_orig_params=options.use_orig_params,
    )
    return wrapped, wrapped.no_sync


def _trainer(run):
    case = build(run.make)
    if isinstance(run.parallel, fxmem.DDP):
        model, no_sync = _replicate(run.model(case), run.parallel)
    elif isinstance(run.parallel, fxmem.FSDP1):
        model, no_sync = _flatten(run.model(case), run.parallel, run.units)
    else:
        model, no_sync = _shard(run.model(case), run.parallel, run.units)
    case.model = None  # a transformed copy has been sharded, and the original still holds whole weights
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    held = {}

    def turn():
        for left in reversed(range(run.accumulation)):
            with no_sync() if left and run.parallel.no_sync else contextlib.nullcontext():
                with torch.autocast("cpu", case.autocast) if case.autocast else contextlib.nullcontext():
                    held["output"] = case.evaluate(model)
                    held["loss"] = case.loss_of(held["output"])
                (held["loss"] / run.accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()

    return turn


def _peak(run):
    """Measure until the first rank's profiler has seen every release.

    It misses those on gloo's threads, which are sometimes the last to let go of a buffer.
    """
    for _ in range(_ATTEMPTS):
        peak, remainder = peak_and_remainder(lambda: _trainer(run))
        unseen = torch.tensor(remainder)
        dist.broadcast(unseen, 0)
        if unseen <= _SCALARS:
            return peak
    raise RuntimeError(f"The profiler missed a release in each of {_ATTEMPTS} attempts at {run}.")


def _rank(rank, runs, folder, seconds):
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # on one core and without preemption, gloo's threads mostly let go first
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name[:2] == "lo")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    store = dist.FileStore(str(folder / "store"), RANKS)
    limit = datetime.timedelta(seconds=seconds)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=limit)
    peaks = []
    for run in runs:
        peaks.append(_peak(run))
        gc.freeze()  # the meter collects garbage, and need not look through the libraries each time
    if rank == 0:
        (folder / "peaks.json").write_text(json.dumps(peaks))
    dist.destroy_process_group()


def true_peaks(runs, seconds=600):
    """Train each run on one pair of processes with a thread each. Return the first rank's peaks."""
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        pair = torch.multiprocessing.spawn(_rank, (list(runs), folder, seconds), RANKS, join=False)
        try:
            while not pair.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The ranks did not finish in {seconds} s.")
        finally:
            for process in pair.processes:
                process.kill()
        return json.loads((folder / "peaks.json").read_text())
