"""The step that a public function's arguments describe, where the first may be a trainer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from fxmem._torch import distributed
from fxmem.capture.stages import StageRecording, record_stage
from fxmem.capture.stages.loading import load_stages
from fxmem.capture.stages.plain import RunOptions
from fxmem.errors import InputError
from fxmem.parallel import DDP
from fxmem.rewrite import apply
from fxmem.rewrite.structural_copy import STATE
from fxmem.step import Step
from fxmem.training.adapters import adapter_for
from fxmem.training.model_patch import patch_of
from fxmem.training.planning_copy import of_example


class _Missing:
    def __repr__(self) -> str:
        return "..."


MISSING: Any = _Missing()  # None is an input that a model, or a `step`, may take


def step_of(
    target: Any,
    example_input: Any,
    keywords: Mapping[str, Any],
    default_device: str = "cuda",
    *,
    loader: Any = None,
    rewritten: bool = True,
) -> Step:
    """A trainer's step is on a plain copy of its model. If `rewritten`, that gets the model's recipe."""
    adapter = adapter_for(target)
    batch = None if example_input is MISSING else example_input
    if launch := adapter.launch(target, keywords.get("parallel")):
        keywords = launch.keywords(adapter.model(target), keywords)
    step = adapter.step(target, batch, keywords, default_device, loader)
    if step.example_input is None and example_input is MISSING:
        raise InputError(f"A {type(target).__name__} needs an example input. Only a trainer has its own.")
    if launch and rewritten and (recipe := launch.checkpointing(step.model)):
        model = adapter.model(target)
        if STATE not in vars(model) and patch_of(model) is None:
            return step.replace(model=apply(step.model, recipe))
    if step.trainer is None or not rewritten:
        return step
    return _rewritten_like(adapter.model(target), step)


def as_in_the_job(step: Step) -> Step:
    """Return for a model that is parallelized already a plain twin's step, under the same layout."""
    model = step.model
    if isinstance(model, nn.parallel.DistributedDataParallel) and (
        settings := distributed.ddp_settings(model)
    ):
        settings["no_sync"] &= step.options.step is None
        return step.replace(model=model.module, parallel=step.options.parallel or DDP(**settings))
    if not isinstance(model, nn.Module) or not distributed.is_sharded(model):
        return step
    twin = of_example(model, step.example_input, step.options)
    return _rewritten_like(model, step.replace(model=twin.model, options=twin.options))


def _rewritten_like(model: nn.Module, step: Step) -> Step:
    if (patch := patch_of(model)) is not None:
        return step.replace(model=apply(step.model, patch.scopes[-1].recipe_for(step)))
    return step.replace(model=apply(step.model, vars(model)[STATE].recipe)) if STATE in vars(model) else step


def recorded_stages(target: Any, step: Step, options: RunOptions) -> list[StageRecording]:
    """Record the parts of the run that are the same for any training batch: all but `generate=`."""
    stages = *load_stages(step), *adapter_for(target).stages(target, step, options)
    return [record_stage(stage) for stage in stages]
