"""The stages of a loop of the user's own, which `evaluate=`, `generate=` and `resume=` describe."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxmem._utils.pytree import map_tensors
from fxmem.capture.stages.checkpoints import resume_stage, save_stage
from fxmem.capture.stages.generation import can_generate
from fxmem.capture.stages.stage import Stage, StageRecording, apart_from_training, record_stage
from fxmem.capture.train_loop import as_call
from fxmem.errors import InputError
from fxmem.step import Step

_NO_PROMPT = ("labels", "label", "decoder_input_ids", "decoder_attention_mask", "position_ids", "use_cache")
_PROMPTS = ("inputs", "input_ids", "inputs_embeds", "input_features", "pixel_values")


@dataclass(frozen=True)
class RunOptions:
    """What a run does besides training."""

    evaluate: Any = None
    generate: Mapping[str, Any] | None = None
    resume: bool | str = False

    def check(self, step: Step) -> None:
        if not isinstance(self.resume, bool) and not (isinstance(self.resume, str) and self.resume == "cpu"):
            raise InputError(f'resume={self.resume!r} must be True, False, or "cpu" for that map_location.')
        if self.resume and step.options.parallel is not None and step.trainer is None:
            raise InputError("resume= describes a checkpoint of one process, so it takes no parallel=.")
        if isinstance(self.evaluate, bool | torch.utils.data.DataLoader) and step.trainer is None:
            raise InputError("evaluate= must be the largest batch of the evaluation, like the example input.")
        if self.generate is None:
            return
        if not isinstance(self.generate, Mapping):
            raise InputError("generate= must hold generate()'s keywords, such as {'max_new_tokens': 256}.")
        if not any(map(can_generate, step.model.modules())):
            kind = type(step.model).__name__
            raise InputError(f"generate= is for transformers' generate(), which a {kind} does not have.")

    def evaluation(self, step: Step) -> list[Stage]:
        if self.evaluate is None:
            return []
        function = functools.partial(_evaluate, step.options.autocast)
        remedy = "Evaluate in smaller batches."
        return [Stage("evaluation", apart_from_training(step, function, self.evaluate), remedy=remedy)]

    def recorded_generation(self, step: Step) -> list[StageRecording]:
        """With no prompt among the keywords, it is the step's batch."""
        if self.generate is None:
            return []
        args, kwargs = as_call(step.example_input if self.generate.keys().isdisjoint(_PROMPTS) else ())
        call = args, {**{key: item for key, item in kwargs.items() if key not in _NO_PROMPT}, **self.generate}
        function = functools.partial(_generate, step.options.autocast)
        remedy = "Generate fewer tokens, or fewer sequences at a time."
        return [record_stage(Stage("generation", apart_from_training(step, function, call), remedy=remedy))]

    def checkpoints(self, step: Step) -> list[Stage]:
        if not self.resume:
            return []
        location = None if self.resume is True else "cpu"
        return [save_stage(step), resume_stage(step, weights=location, state=location, kept=True)]


def autocast_for(model: nn.Module, dtype: torch.dtype | None) -> Any:
    return torch.autocast(next(model.parameters()).device.type, dtype, enabled=dtype is not None)


def _evaluate(autocast: torch.dtype | None, model: nn.Module, batch: Any, _: Any) -> None:
    outputs = [None]
    for _ in range(2):  # a loop still holds one batch's output while it computes the next
        args, kwargs = as_call(map_tensors(torch.clone, batch))
        with autocast_for(model, autocast):
            outputs[0] = model(*args, **kwargs)


def _generate(autocast: torch.dtype | None, model: Any, call: Any, _: Any) -> None:
    with autocast_for(model, autocast):
        model.generate(*call[0], **call[1])
