"""The tables of docs/reference/zero.md. Run `python -m benchmarks.zero [measure] [accuracy] [published]`.

`measure` needs DeepSpeed. It trains each case with the real engine on two gloo ranks, and writes their peaks
to zero.json, which `accuracy` and the tests compare with the model of it.
"""

import argparse
import contextlib
import datetime
import gc
import json
import os
import socket
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fxmem
from benchmarks.meter import peak_and_remainder
from benchmarks.workloads import MIB, Case, build, language_model, llama_model

MEASURED = Path(__file__).with_suffix(".json")
RANKS, LIMIT = 2, 0.03
_ATTEMPTS = 5


def llama(tokens=128, checkpointed=False):
    model = llama_model(128, 344, 4, 4, 2, 1000, use_cache=False)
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
    "Llama, 8 tokens": lambda: llama(8),  # its peak is in the optimizer's step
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
        (model, stage, options)
        for model in ("Llama, checkpointed", "MLP")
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
    *((model, 3, "no reuse") for model in ("Llama", "Llama, LoRA", "GPT-2")),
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


def predicted_peak(case):
    made, parallel = build(MODELS[case[0]]), fxmem.ZeRO(RANKS, config=config_of(case))
    step = {**made.step, "optimizer": fused_adam, "device": "cpu", "parallel": parallel}
    return fxmem.analyze(made.model, made.inputs, **step).peak_bytes


def _engine_loop(case, engines):
    import deepspeed

    made, config, held = build(MODELS[case[0]]), config_of(case), {}
    optimizer = fused_adam(p for p in made.model.parameters() if p.requires_grad)
    engine, *_ = deepspeed.initialize(model=made.model, optimizer=optimizer, config=config)
    engines.append(engine)
    is_cast = isinstance(made.inputs, torch.Tensor) and config["bf16"]["enabled"]

    def turn():
        for _ in range(config.get("gradient_accumulation_steps", 1)):
            held["output"] = engine(made.inputs.bfloat16()) if is_cast else made.evaluate(engine)
            held["loss"] = made.loss_of(held["output"])
            engine.backward(held["loss"])
            engine.step()

    turn()  # stage 3 needs a pass more to settle
    return turn


def _true_peak(case):
    """The profiler misses a release on gloo's threads now and then, which only ever adds to the peak."""
    peaks = []
    for _ in range(_ATTEMPTS):
        engines = []
        peaks.append(peak_and_remainder(lambda engines=engines: _engine_loop(case, engines))[0])
        engines.pop().destroy()
        doubts = torch.tensor(int(peaks.count(min(peaks)) < 2))
        dist.all_reduce(doubts)
        if not doubts:
            break
    return min(peaks)


def _rank(rank, cases, folder):
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # on one core and without preemption, gloo's threads mostly let go first
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    loopback = next(name for _, name in socket.if_nameindex() if name[:2] == "lo")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, DS_ACCELERATOR="cpu", KINETO_LOG_LEVEL="6")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    store, limit = dist.FileStore(str(folder / "store"), RANKS), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=limit)
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it compiles collectives of its own, in place of gloo's
    peaks = {}
    for case in cases:
        with contextlib.redirect_stdout(None):
            peaks[name_of(case)] = _true_peak(case)
        (folder / f"{rank}.json").write_text(json.dumps(peaks))
        print(rank, name_of(case), peaks[name_of(case)], file=sys.stderr)
        gc.freeze()  # the meter collects garbage, and need not look through the libraries each time
    dist.destroy_process_group()


def measure():
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(_rank, (CASES, Path(name)), RANKS)
        ranks = [json.loads(Path(name, f"{rank}.json").read_text()) for rank in range(RANKS)]
    versions = {name: metadata.version(name) for name in ("deepspeed", "torch", "transformers", "peft")}
    rows = ",\n".join(f"  {json.dumps(name)}: {[each[name] for each in ranks]}" for name in ranks[0])
    MEASURED.write_text(f'{{\n "versions": {json.dumps(versions)},\n "peaks": {{\n{rows}\n }}\n}}\n')
    return []


def true_peaks():
    """Return the higher of the two ranks' peaks, by the case's name."""
    return {name: max(peaks) for name, peaks in json.loads(MEASURED.read_text())["peaks"].items()}


def accuracy():
    print("| Case | True peak (MiB) | Predicted (MiB) | Error |\n|---|--:|--:|--:|")
    missed, measured = [], true_peaks()
    for case in CASES:
        name, predicted = name_of(case), predicted_peak(case)
        error = predicted / measured[name] - 1
        print(f"| {name} | {measured[name] / MIB:.2f} | {predicted / MIB:.2f} | {error:+.2%} |", flush=True)
        missed += [name] * (abs(error) > LIMIT)
    return missed


def main():
    tables = {"measure": measure, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB", help=" or ".join(tables))
    names = parser.parse_args().names or list(tables)[1:]
    if unknown := [name for name in names if name not in tables]:
        parser.error(f"unknown jobs: {', '.join(unknown)}")
    if missed := [miss for name in names for miss in tables[name]()]:
        sys.exit(f"Beyond their limits: {' | '.join(missed)}")


if __name__ == "__main__":
    main()
