"""How long `layouts` takes for Llama 70B's shape on 64 H100s: python -m benchmarks.layouts"""

import os
import sys
import time
from unittest import mock

import torch

import fxmem
from benchmarks.workloads import llama_model

STEP = {"device": "H100", "autocast": "bfloat16"}


def timed(function, layers, **keywords):
    with torch.device("meta"):
        model = llama_model(8192, 28672, layers, 64, 8, 128256, use_cache=False)
    tokens, start = torch.zeros(1, 4096, dtype=torch.long), time.perf_counter()
    result = function(model, {"input_ids": tokens, "labels": tokens}, **STEP, **keywords)
    return result, time.perf_counter() - start


def analysis(*arguments, **keywords):
    report = fxmem.analyze(*arguments, **keywords)
    return report.peak_bytes, report.fits


def main():
    timed(analysis, 1)  # after a first backward on a mesh, autograd refuses forks
    timed(analysis, 1, parallel=fxmem.Mesh(shard=2, tensor=2))  # imports
    alone = timed(analysis, 80)[1]
    print(f"One analysis on one GPU: {alone:.1f} s", flush=True)
    forked, quicker = timed(fxmem.layouts, 80, cards=64, progress=True)
    with mock.patch.dict(os.environ, FXMEM_PROCESSES="1"):
        found, seconds = timed(fxmem.layouts, 80, cards=64, progress=True)
    print(f"{found}\n\nlayouts in one process: {seconds:.1f} s, {seconds / alone:.1f} times that")
    print(f"On {os.cpu_count()} cores: {quicker:.1f} s, {seconds / quicker:.1f} times as fast", flush=True)
    assert forked.to_dict() == found.to_dict()
    sharded = timed(analysis, 80, parallel=found[0].parallel)[1]
    print(f"One analysis of the first layout: {sharded:.1f} s; {seconds / sharded:.1f} times that")
    sys.exit("Over 30 analyses" if seconds > 30 * alone else 0)


if __name__ == "__main__":
    main()
