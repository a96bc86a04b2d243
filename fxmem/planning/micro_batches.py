"""The step that `accumulate` makes of a loss that mixes samples, so that its memory can be predicted."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from fxmem.analysis.samples.cut import Cut
from fxmem.capture.assumed_loss import AssumedLoss
from fxmem.capture.batch import Batch
from fxmem.capture.train_loop import as_call
from fxmem.rewrite.checkpoint.gradient_cache import GradientCache
from fxmem.step import Step

FXMEM_RUNS_THE_STEP = True  # marks the frames of this file: see `stack_trace.runs_the_step`


def with_gradient_cache(step: Step, cut: Cut, micro_batch: int, dim: int = 0) -> Step:
    """Return the step as `accumulate` runs it. If it can, that moves one micro-batch at a time to a GPU."""
    options, device = step.options, "cpu" if step.card is None else "cuda"
    batch = Batch(step.example_input, options.target, dim)
    sizes = [min(micro_batch, batch.size - start) for start in range(0, batch.size, micro_batch)]
    function, dtype, repeats = options.loss, options.autocast, min(options.accumulation, 2)

    def run(model: nn.Module, example: Any, optimizer: Any) -> None:
        (inputs, target), cache = example, GradientCache(cut, sizes, is_simulated=True)

        def call(index: int = 0) -> Any:
            is_short = sizes[index] < sizes[0]
            args, kwargs = as_call(Batch(inputs, None, dim).part(0, sizes[index])[0] if is_short else inputs)
            return model(*args, **kwargs)

        for _ in range(repeats):
            with cache.inside(model):
                with torch.autocast(device, dtype) if dtype else contextlib.nullcontext():
                    output = cache.whole_model(model, call) if cut.whole_model else call()
                    if function is None:
                        loss = AssumedLoss()(output)
                    else:
                        loss = function(output) if target is None else function(output, target)
                del output
                loss.backward()
        if optimizer is not None:
            optimizer.step()
        (model if optimizer is None else optimizer).zero_grad()

    inputs = batch.part(0, micro_batch)[0] if cut.whole_model else step.example_input
    plain = {"loss": None, "target": None, "autocast": None, "accumulation": 1, "keep_output": True}
    return step.replace(example_input=(inputs, options.target), step=run, **plain)
