"""Predictions for one rank against two real processes, which one pair serves for all cases."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

if not (dist.is_available() and dist.is_gloo_available()):
    pytest.skip("needs gloo", allow_module_level=True)

from torch.distributed.fsdp import MixedPrecisionPolicy

from benchmarks.parallel_cases import cnn, narrow_cnn, short_transformer, transformer
from benchmarks.ranks import LIMITS, Run, true_peaks
from fxmem import DDP, FSDP, FSDP1

BLOCKS = ("Block", "Residual")
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
BF16_SUMMED_IN_FP32 = dataclasses.replace(BF16, reduce_dtype=torch.float32)
PLAIN = {
    "DDP, transformer": Run(short_transformer, DDP(2)),
    "DDP, CNN": Run(narrow_cnn, DDP(2)),
    "DDP, views": Run(short_transformer, DDP(2, gradient_as_bucket_view=True)),
    "DDP, views, no_sync": Run(short_transformer, DDP(2, gradient_as_bucket_view=True, no_sync=True), (), 4),
    "FSDP, transformer": Run(short_transformer, FSDP(2), BLOCKS),
    "FSDP, CNN": Run(narrow_cnn, FSDP(2), BLOCKS),
    "FSDP, root alone": Run(short_transformer, FSDP(2, units=[])),
    "FSDP, kept whole": Run(short_transformer, FSDP(2, reshard_after_forward=False), BLOCKS),
    "FSDP, bf16, accumulating": Run(short_transformer, FSDP(2, mp_policy=BF16), BLOCKS, 3),
    "FSDP, no_sync": Run(short_transformer, FSDP(2, mp_policy=BF16_SUMMED_IN_FP32, no_sync=True), BLOCKS, 4),
    "FSDP1": Run(short_transformer, FSDP1(2), BLOCKS),
}
TO_TRANSFORM = {
    "DDP, transformed transformer": Run(transformer, DDP(2)),
    "DDP, transformed CNN": Run(cnn, DDP(2)),
    "FSDP, transformed transformer": Run(transformer, FSDP(2), BLOCKS),
    "FSDP, transformed CNN": Run(cnn, FSDP(2), BLOCKS),
}


def test_the_predicted_peak_is_that_of_a_real_rank():
    runs = PLAIN | {name: run.planned("min") for name, run in TO_TRANSFORM.items()}
    missed = {}
    for (name, run), true in zip(runs.items(), true_peaks(runs.values()), strict=True):
        predicted = run.plan.peak_bytes if run.plan else run.predicted_peak()
        if abs(predicted / true - 1) > LIMITS[type(run.parallel)]:
            missed[name] = predicted, true
        if run.plan:
            assert true < 0.9 * run.plan.baseline_peak_bytes, name
    assert not missed
