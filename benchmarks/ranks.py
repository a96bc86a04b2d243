"""The true peak of each of four real CPU ranks, which talk through gloo on the loopback interface.

They are set up with torch and transformers alone. Only the choice of options and regions comes from fxmem.
"""

import contextlib
import datetime
import gc
import json
import os
import socket
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, parallel

import fxmem
from benchmarks.meter import peak_and_remainder
from benchmarks.parallel_cases import RANKS
from benchmarks.workloads import build

_BLOCKS = ("Block", "Residual", "LlamaDecoderLayer", "Qwen3MoeDecoderLayer")
_ATTEMPTS = 30
_SCALARS = 2048  # bytes that torch's caches may keep


def _split(model, ranks, mesh):
    """Tensor parallelism for `parallel_cases.Transformer`."""
    stream = Shard(1) if mesh.sequence_parallel else Replicate()
    logits = Shard(-1) if mesh.loss_parallel else Replicate()
    plan = {
        "embedding": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "head": parallel.ColwiseParallel(
            input_layouts=stream, output_layouts=logits, use_local_output=not mesh.loss_parallel
        ),
    }
    for first, second in (("qkv", "out"), ("up", "down")):
        plan[f"blocks.*.{first}"] = parallel.ColwiseParallel(input_layouts=stream)
        plan[f"blocks.*.{second}"] = parallel.RowwiseParallel(output_layouts=stream)
    held = {
        path: style for path, style in plan.items() if list(getattr(model, path.split(".")[0]).parameters())
    }
    parallel.parallelize_module(model, ranks, held)


def _as_transformers_does(model, ranks, mesh):
    from transformers.distributed import DistributedConfig, expert_parallel, tensor_parallel

    config = DistributedConfig(tp_size=mesh.tensor, fsdp_size=mesh.shard, ep_size=mesh.expert)
    split, experts, _ = model._resolve_parallel_plans(config)
    tensor_parallel.apply_tensor_parallelism(model, ranks["tensor"], split)
    if experts:
        sparse = init_device_mesh(
            "cpu", (RANKS // mesh.expert, mesh.expert), mesh_dim_names=("rest", "expert")
        )
        expert_parallel.apply_expert_parallelism(model, sparse["expert"], ranks["tensor"], experts)
        for layer in model.model.layers:
            fsdp.fully_shard(layer.mlp.experts, mesh=sparse["rest"])


def _shard(model, ranks, mesh):
    after = False if mesh.pipeline > 1 else mesh.reshard_after_forward
    blocks = [each for each in model.modules() if type(each).__name__ in _BLOCKS and mesh.units is None]
    for module in (*blocks, model):
        fsdp.fully_shard(
            module,
            mesh=ranks[("replicate", "shard") if mesh.replicate > 1 else "shard"],
            reshard_after_forward=after,
            mp_policy=mesh.mp_policy or fsdp.MixedPrecisionPolicy(),
        )


def _flatten(model, options):
    return fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[options.sharding_strategy],
        auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: type(module).__name__ in _BLOCKS),
        backward_prefetch=options.backward_prefetch and fsdp.BackwardPrefetch[options.backward_prefetch],
        mixed_precision=options.mixed_precision,
        device_id=torch.device("cpu"),
        use_orig_params=options.use_orig_params,
    )


def _cut(model, stage, stages):
    each = len(model.blocks) // stages
    model.blocks = model.blocks[stage * each : (stage + 1) * each]
    model.embedding = model.embedding if stage == 0 else nn.Identity()
    model.head = model.head if stage == stages - 1 else nn.Identity()


def _pipelined(case, model, ranks, mesh):
    stage = pipelining.PipelineStage(
        model,
        ranks.get_local_rank("pipeline"),
        mesh.pipeline,
        torch.device("cpu"),
        group=ranks.get_group("pipeline"),
    )
    kind = pipelining.Schedule1F1B if mesh.schedule == "1f1b" else pipelining.ScheduleGPipe
    schedule = kind(stage, mesh.micro_batches or mesh.pipeline, loss_fn=case.loss)
    target = case.target if stage.is_last else None
    return lambda: schedule.step(*[case.inputs] * stage.is_first, target=target, return_outputs=False)


def _trainer(run, ranks):
    case, mesh, passes = build(run.make), getattr(run.parallel, "mesh", run.parallel), None
    model, case.model = run.model(case), None  # the original of a transformed copy holds whole weights
    if isinstance(mesh, fxmem.DDP):
        keywords = {key: value for key, value in vars(mesh).items() if key not in ("world_size", "no_sync")}
        model = nn.parallel.DistributedDataParallel(model, **keywords)
    elif isinstance(mesh, fxmem.FSDP1):
        model = _flatten(model, mesh)
    else:
        if mesh.pipeline > 1:
            _cut(model, ranks.get_local_rank("pipeline"), mesh.pipeline)
        if hasattr(model, "tp_plan"):
            _as_transformers_does(model, ranks, mesh)
        elif mesh.tensor > 1:
            _split(model, ranks["tensor"], mesh)
        if mesh.is_sharded:
            _shard(model, ranks, mesh)
        passes = _pipelined(case, model, ranks, mesh) if mesh.pipeline > 1 else None
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    held = {}

    def accumulate():
        for left in reversed(range(run.accumulation)):
            syncs = not (left and mesh.no_sync)
            if isinstance(model, fsdp.FSDPModule):
                model.set_requires_gradient_sync(syncs)
            with model.no_sync() if not syncs and hasattr(model, "no_sync") else contextlib.nullcontext():
                held["output"] = case.evaluate(model)
                held["loss"] = case.loss_of(held["output"])
                (held["loss"] / run.accumulation).backward()

    def turn():
        with parallel.loss_parallel() if getattr(mesh, "loss_parallel", False) else contextlib.nullcontext():
            (passes or accumulate)()
        optimizer.step()
        optimizer.zero_grad()

    return turn


def _peaks(run):
    """Measure until each rank's profiler has once seen every release.

    It misses those on gloo's threads, which are sometimes the last to let go of a buffer.
    """
    mesh, names = getattr(run.parallel, "mesh", run.parallel), ("pipeline", "replicate", "shard", "tensor")
    sizes = [getattr(mesh, name) for name in names] if isinstance(mesh, fxmem.Mesh) else (1, RANKS, 1, 1)
    ranks = init_device_mesh("cpu", tuple(sizes), mesh_dim_names=names)
    peaks = torch.zeros(RANKS, dtype=torch.long)
    for _ in range(_ATTEMPTS):
        peak, remainder = peak_and_remainder(lambda: _trainer(run, ranks))
        if remainder <= _SCALARS:
            peaks[dist.get_rank()] = peak
        dist.all_reduce(peaks, dist.ReduceOp.MAX)
        if peaks.all():
            break
    return peaks.tolist()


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
    peaks = {}
    for name, run in runs.items():
        peaks[name] = _peaks(run)
        gc.freeze()  # the meter collects garbage, and need not look through the libraries each time
        if rank == 0:
            print(name, peaks[name], flush=True)
    if rank == 0:
        (folder / "peaks.json").write_text(json.dumps(peaks))
    dist.destroy_process_group()


def true_peaks(runs, seconds=3600):
    """Train each run on one set of processes with a thread each. A rank that was never measured has 0."""
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        ranks = torch.multiprocessing.spawn(_rank, (runs, folder, seconds), RANKS, join=False)
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The ranks did not finish in {seconds} s.")
        finally:
            for process in ranks.processes:
                process.kill()
        return json.loads((folder / "peaks.json").read_text())
