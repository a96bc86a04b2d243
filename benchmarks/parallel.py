"""The tables of docs/reference/parallel.md. Run `python -m benchmarks.parallel [accuracy] [llama]`.

It prints Markdown, and exits with 1 if a prediction misses its limit.
"""

import argparse
import dataclasses
import sys
import time

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import fxmem
from benchmarks.ranks import LIMITS, Run, true_peaks
from benchmarks.workloads import MIB, build, classifier, language_model, llama3_shape, llama_model
from fxmem import DDP, FSDP

GIB = 1024 * MIB
BLOCKS = ("LlamaDecoderLayer", "BasicBlock")
MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def llama():
    return language_model(llama_model(256, 688, 6, 4, 2, 2000, use_cache=False), 2, 256)


def resnet18():
    import timm

    return classifier(timm.create_model("resnet18"), 8, 128)


def accuracy():
    runs = {}
    for model, make in (("Llama", llama), ("ResNet-18", resnet18)):
        for parallel in (DDP(2), FSDP(2)):
            name, run = type(parallel).__name__, Run(make, parallel, BLOCKS)
            runs[model, name] = run
            runs[model, f'{name}, transformed with `budget="min"`'] = run.planned("min")
    views = DDP(2, gradient_as_bucket_view=True)
    for name, parallel, accumulation in (
        ("DDP, bucket views", views, 1),
        ("DDP, bucket views, 3 micro-batches, `no_sync`", dataclasses.replace(views, no_sync=True), 3),
        ("DDP, `find_unused_parameters`", DDP(2, find_unused_parameters=True), 1),
        ("FSDP, `reshard_after_forward=False`", FSDP(2, reshard_after_forward=False), 1),
        ("FSDP, 3 micro-batches", FSDP(2), 3),
        ("FSDP, 3 micro-batches, `no_sync`", FSDP(2, no_sync=True), 3),
        ("FSDP, bf16 weights, fp32 reduction", FSDP(2, mp_policy=MIXED), 1),
    ):
        runs["Llama", name] = Run(llama, parallel, BLOCKS, accumulation)
    print("| Model | Run | True peak (MiB) | Predicted (MiB) | Error |\n|---|---|--:|--:|--:|")
    missed = []
    for ((model, name), run), true in zip(runs.items(), true_peaks(runs.values(), 3600), strict=True):
        predicted = run.predicted_peak()
        error = predicted / true - 1
        print(f"| {model} | {name} | {true / MIB:.2f} | {predicted / MIB:.2f} | {error:+.2%} |", flush=True)
        if abs(error) > LIMITS[type(run.parallel)]:
            missed.append(f"{model}: {name}")
    return missed


def llama_70b():
    case = build(lambda: llama3_shape("70B"))
    models = case.model.float(), fxmem.transform(case.model)
    fxmem.analyze(models[0].model.layers[0].mlp, torch.empty(1, 8192), parallel=FSDP(2))  # imports and caches
    print(
        "| H100s | Peak (GiB) | Fits | With regions (GiB) | On the GPU (GiB) | Fits | Analysis (CPU s) |\n"
        "|--:|--:|---|--:|--:|---|--:|"
    )
    for ranks in (8, 16, 32, 64, 128, 256, 512):
        step = {"device": "H100", "parallel": FSDP(ranks, mp_policy=MIXED)}
        start = time.process_time()
        plain = fxmem.analyze(models[0], case.inputs, **step)
        seconds = time.process_time() - start
        row = [ranks, f"{plain.peak_bytes / GIB:.1f}", _word(plain.fits)]
        del plain
        lean = fxmem.analyze(models[1], case.inputs, **step)
        row += [f"{lean.peak_bytes / GIB:.1f}", f"{lean.device_bytes / GIB:.1f}", _word(lean.fits)]
        del lean
        print("|", " | ".join(map(str, row)), f"| {seconds:.1f} |", flush=True)
    return []


def _word(fits):
    return "yes" if fits else "no"


def main():
    tables = {"accuracy": accuracy, "llama": llama_70b}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=" or ".join(tables))
    names = parser.parse_args().names or list(tables)
    if unknown := [name for name in names if name not in tables]:
        parser.error(f"unknown tables: {', '.join(unknown)}")
    if missed := [miss for name in names for miss in tables[name]()]:
        sys.exit(f"Beyond their limits: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
