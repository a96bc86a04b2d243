"""A wrapped trainer's own step, for the plan: on its longest batch, or on the one that it is training on."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from fxmem.capture.parallel import live_parallel
from fxmem.errors import CaptureError, InputError
from fxmem.plans import Plan
from fxmem.step import Step
from fxmem.training import planning_copy
from fxmem.training.adapters import adapter_for
from fxmem.training.planning_copy import PlanningCopy
from fxmem.training.run_budget import arguments_within

_OF_THE_MODELS_CALL = ("loss", "target", "step", "keep_output")


class TrainerRun:
    """Unless it `is_followed`, the model's calls are planned for, as in any other loop."""

    # No sandbox looks inside.
    __slots__ = ("_changed", "_keywords", "_trainer", "batch", "is_followed")

    def __init__(self, trainer: Any, keywords: Mapping[str, Any], sample_input: Any) -> None:
        self._trainer = weakref.ref(trainer)  # the model, which holds this, may outlive it
        self._keywords = {name: value for name, value in keywords.items() if value is not None}
        self.batch: Any = None  # while the trainer runs a step
        self._changed: dict[str, Any] = {}  # the trainer's arguments as the user set them
        is_a_batch = sample_input is None or isinstance(sample_input, Mapping)
        self.is_followed = is_a_batch and self._keywords.keys().isdisjoint(_OF_THE_MODELS_CALL)

    def watch(self, batch: Any) -> None:
        """Begin a real step on this batch or, for None, end it."""
        self.batch = batch

    def keep_the_rest_within(self, step: Step, plan: Plan) -> list[str]:
        """Bring the rest of the run within the plan's limit, or raise. Return notes on what was changed."""
        trainer: Any = self._trainer()
        changes = arguments_within(trainer, step, plan)
        for name, value in changes.items():
            self._changed.setdefault(name, getattr(trainer.args, name))
            setattr(trainer.args, name, value)
        return [
            f"{name} is {value} while wrapped, to keep evaluation within the limit."
            for name, value in changes.items()
        ]

    def restore_arguments(self) -> None:
        changed, self._changed, trainer = self._changed, {}, self._trainer()
        if trainer is not None:
            vars(trainer.args).update(changed)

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
