"""A wrapped trainer's own step, for the plan: on its longest batch, or on the one that it is training on."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from fxmem.capture.parallel import live_parallel
from fxmem.errors import CaptureError, InputError
from fxmem.training import planning_copy
from fxmem.training.adapters import adapter_for
from fxmem.training.planning_copy import PlanningCopy

_OF_THE_MODELS_CALL = ("loss", "target", "step", "keep_output")


class TrainerRun:
    """Unless it `is_followed`, the model's calls are planned for, as in any other loop."""

    __slots__ = ("_keywords", "_trainer", "batch", "is_followed")  # no sandbox looks inside

    def __init__(self, trainer: Any, keywords: Mapping[str, Any], sample_input: Any) -> None:
        self._trainer = weakref.ref(trainer)  # the model, which holds this, may outlive it
        self._keywords = {name: value for name, value in keywords.items() if value is not None}
        self.batch: Any = None  # while the trainer runs a step
        is_a_batch = sample_input is None or isinstance(sample_input, Mapping)
        self.is_followed = is_a_batch and self._keywords.keys().isdisjoint(_OF_THE_MODELS_CALL)

    def longest(self) -> PlanningCopy | None:
        """Return None where the data cannot be read ahead. Batches are then planned for as they come."""
        try:
            return self.planning_copy(None)
        except (CaptureError, InputError):
            return None

    def planning_copy(self, batch: Any) -> PlanningCopy:
        trainer = self._trainer()
        adapter = adapter_for(trainer)
        model = adapter.model(trainer)
        keywords = {"parallel": live_parallel(model), **self._keywords}
        step = adapter.step(trainer, batch, keywords, "cpu")
        return planning_copy.of_trainer(model, step.replace(device=keywords.get("device")))
