"""The tables of docs/reference/zero.md. Run `python -m benchmarks.zero [measure] [accuracy]`.

`measure` needs DeepSpeed. It trains each case with the real engine on two gloo ranks, and writes their peaks
to zero.json, which `accuracy` and the tests compare with the model of it.
"""

import bisect
import contextlib
import dataclasses
import datetime
import gc
import itertools
import json
import os
import socket
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

import fxmem
from benchmarks.tables import run_tables
from benchmarks.workloads import MIB, Case, build, language_model, llama_model
from fxmem.devices.cpu.machine import Machine

MEASURED = Path(__file__).with_suffix(".json")
RANKS, LIMIT = 2, 0.03
_ATTEMPTS = 5


def llama(tokens=64, checkpointed=False):
    model = llama_model(128, 344, 3, 4, 2, 1000, use_cache=False)
    if checkpointed:
        model.gradient_checkpointing_enable()
    return language_model(model, 2, tokens)


def lora():
    import peft

    case = llama(32)
    case.model = peft.get_peft_model(case.model, peft.LoraConfig(r=8, target_modules="all-linear"))
    return case


def gpt2():
    import transformers

    config = transformers.GPT2Config(n_embd=128, n_layer=3, n_head=4, vocab_size=1001, n_positions=64)
    config.use_cache, config.bos_token_id, config.eos_token_id = False, 0, 0
    return language_model(transformers.GPT2LMHeadModel(config), 2, 64)


def mlp():
    blocks = (
        nn.Sequential(nn.LayerNorm(192), nn.Linear(192, 601), nn.GELU(), nn.Linear(601, 192)) for _ in "abc"
    )
    return Case(nn.Sequential(*blocks), torch.randn(96, 192), loss=lambda output: output.square().mean())


MODELS = {
    "Llama": llama,
    "Llama, checkpointed": lambda: llama(32, checkpointed=True),
    "Llama, LoRA": lora,
    "GPT-2": gpt2,
    "MLP": mlp,
}
_SMALL = {"reduce_bucket_size": 16384, "stage3_prefetch_bucket_size": 14745}  # "auto", for a width of 128
_SMALL |= {"stage3_param_persistence_threshold": 1280}
_CPU = {"device": "cpu", "pin_memory": False}
OPTIONS = {
    "": {},
    "large buckets": {
        "zero_optimization": {"reduce_bucket_size": 300_000, "stage3_prefetch_bucket_size": 200_000}
    },
    "fp32": {"bf16": {"enabled": False}},
    "3 micro-batches": {"gradient_accumulation_steps": 3},
    "fp32 sums": {"data_types": {"grad_accum_dtype": "fp32"}},
    "overlap": {"zero_optimization": {"overlap_comm": True}},
    "not contiguous": {"zero_optimization": {"contiguous_gradients": False}},
    "no reuse": {"zero_optimization": {"stage3_max_reuse_distance": 0}},
    "some reuse": {"zero_optimization": {"stage3_max_reuse_distance": 500_000}},
    "sub-groups": {"zero_optimization": {"sub_group_size": 100_000}},
    "optimizer offload": {"zero_optimization": {"offload_optimizer": _CPU}},
    "parameter offload": {"zero_optimization": {"offload_param": _CPU}},
}
CASES = [
    *((model, stage, "") for model in MODELS for stage in (1, 2, 3)),
    *(
        ("MLP", stage, options)
        for stage, each in (
            (1, ("3 micro-batches", "overlap, large buckets", "optimizer offload")),
            (2, ("3 micro-batches", "overlap, large buckets", "optimizer offload", "fp32", "fp32 sums")),
            (2, ("not contiguous", "optimizer offload, 3 micro-batches")),
            (
                3,
                ("3 micro-batches", "no reuse, large buckets", "some reuse, sub-groups", "fp32", "fp32 sums"),
            ),
            (3, ("no reuse, optimizer offload", "no reuse, optimizer offload, parameter offload")),
        )
        for options in each
    ),
    *((model, 3, "no reuse") for model in ("Llama", "Llama, checkpointed", "Llama, LoRA", "GPT-2")),
    ("Llama, checkpointed", 2, "overlap, large buckets, 3 micro-batches"),
    ("Llama, checkpointed", 3, "some reuse, large buckets"),
]


def name_of(case):
    model, stage, options = case
    return f"{model}; stage {stage}" + f"; {options}" * bool(options)


def config_of(case):
    _, stage, options = case
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    zero = {"stage": stage, **_SMALL}
    for option in options.split(", "):
        config |= OPTIONS[option]
        zero |= config.get("zero_optimization", {})
    return {**config, "zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}


def fused_adam(parameters):
    """It allocates as DeepSpeed's own do, which would have to be compiled."""
    return torch.optim.AdamW(parameters, fused=True)


def predicted_peaks(case):
    """Return the peak of forward and backward, and that of the optimizer's step."""
    made, parallel = build(MODELS[case[0]]), fxmem.ZeRO(RANKS, config=config_of(case))
    step = {**made.step, "optimizer": fused_adam, "device": "cpu", "parallel": parallel}
    facts = json.loads(MEASURED.read_text())["machine"]  # its kernels' scratch is in the true peaks
    machine = Machine(**facts | {"onednn": frozenset(getattr(torch, name) for name in facts["onednn"])})
    with mock.patch.object(Machine, "current", lambda: machine):
        peaks = fxmem.analyze(made.model, made.inputs, **step).to_dict()["phase_peaks"]
    update = peaks.pop("optimizer")
    return max(peaks.values()), update


def _train(case):
    import deepspeed

    made, config = build(MODELS[case[0]]), config_of(case)
    optimizer = fused_adam(p for p in made.model.parameters() if p.requires_grad)
    engine, *_ = deepspeed.initialize(model=made.model, optimizer=optimizer, config=config)
    is_cast = isinstance(made.inputs, torch.Tensor) and config["bf16"]["enabled"]
    for turn in range(3):  # stage 3 needs two to settle
        for _ in range(config.get("gradient_accumulation_steps", 1)):
            with record_function(f"passes {turn}"):
                output = engine(made.inputs.bfloat16()) if is_cast else made.evaluate(engine)
                loss = made.loss_of(output)
                engine.backward(loss)
            with record_function(f"update {turn}"):
                engine.step()
        if turn == 1:
            gc.collect()
    engine.destroy()


def _profiled_peaks(case):
    gc.collect()
    gc.freeze()  # DeepSpeed collects garbage often, and need not look through the libraries each time
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        _train(case)
    events = profiler.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    levels = list(itertools.accumulate(nbytes for _, nbytes in changes))
    times = [time for time, _ in changes]

    def peak(window):
        return max(
            levels[bisect.bisect(times, window.start_ns()) - 1 : bisect.bisect(times, window.end_ns())]
        )

    return [max(peak(e) for e in events if e.name() == f"{name} 2") for name in ("passes", "update")]


def _true_peaks(cases):
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it compiles collectives of its own, in place of gloo's
    found = {}
    for case in cases:
        attempts = []
        for _ in range(_ATTEMPTS):  # the profiler misses a release on gloo's threads now and then
            with contextlib.redirect_stdout(None):
                attempts.append(_profiled_peaks(case))
            doubts = torch.tensor(int(attempts.count(min(attempts)) < 2))
            dist.all_reduce(doubts)
            if not doubts:
                break
        found[name_of(case)] = min(attempts)
        sys.stderr.write(f"{json.dumps([name_of(case), min(attempts)])}\n")
    return found


def _rank(rank, count, folder, function, argument):
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # on one core and without preemption, gloo's threads mostly let go first
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    loopback = next(name for _, name in socket.if_nameindex() if name[:2] == "lo")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, DS_ACCELERATOR="cpu", KINETO_LOG_LEVEL="6")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    store, limit = dist.FileStore(str(folder / "store"), count), datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=limit)
    (folder / f"{rank}.json").write_text(json.dumps(function(argument)))
    dist.destroy_process_group()


def on_gloo_ranks(count, function, argument):
    """Return what `function(argument)` gives on each of so many processes."""
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(_rank, (count, Path(name), function, argument), count)
        return [json.loads(Path(name, f"{rank}.json").read_text()) for rank in range(count)]


def measure():
    found = on_gloo_ranks(RANKS, _true_peaks, CASES)
    versions = {name: metadata.version(name) for name in ("deepspeed", "torch", "transformers", "peft")}
    rows = ",\n".join(f"  {json.dumps(name)}: {[each[name] for each in found]}" for name in found[0])
    facts = dataclasses.asdict(Machine.current()) | {"threads": 1}
    facts["onednn"] = sorted(str(dtype).removeprefix("torch.") for dtype in facts["onednn"])
    about = f' "versions": {json.dumps(versions)},\n "machine": {json.dumps(facts)}'
    MEASURED.write_text(f'{{\n{about},\n "peaks": {{\n{rows}\n }}\n}}\n')
    return []


def true_peaks(case):
    """Return those of `predicted_peaks`, each from the rank where it is higher."""
    return tuple(map(max, *json.loads(MEASURED.read_text())["peaks"][name_of(case)]))


def accuracy():
    print("| Case | Forward and backward (MiB) | Error | Update (MiB) | Error |\n|---|--:|--:|--:|--:|")
    missed = []
    for case in CASES:
        pairs = [
            (true, ours / true - 1)
            for true, ours in zip(true_peaks(case), predicted_peaks(case), strict=True)
        ]
        print(f"| {name_of(case)} |", *(f"{true / MIB:.2f} | {error:+.2%} |" for true, error in pairs))
        missed += [name_of(case)] * any(abs(error) > LIMIT for _, error in pairs)
    return missed


if __name__ == "__main__":
    run_tables(__doc__, measure, accuracy)
