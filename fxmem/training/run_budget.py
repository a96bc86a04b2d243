"""Keep a trainer's evaluation, saving and resuming within the limit that its steps keep to."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from fxmem._utils.units import format_bytes
from fxmem.analysis.run_peaks import Part, simulate_run
from fxmem.capture.parallel import live_parallel
from fxmem.capture.stages import StageRecording, record_stage
from fxmem.capture.stages.plain import RunOptions
from fxmem.errors import BudgetError
from fxmem.parallel import FSDP, Mesh
from fxmem.planning.recapture import prove
from fxmem.plans import Plan
from fxmem.rewrite import apply
from fxmem.step import Step
from fxmem.training.adapters import adapter_for

_WINDOW, _BATCH = "eval_accumulation_steps", "per_device_eval_batch_size"
_WINDOWS = (64, 16, 4)  # each move to the host copies all that is there already, so fewer are quicker


class _Limit:
    """A plan's limit, held against the parts of the run around its step."""

    def __init__(self, step: Step, plan: Plan) -> None:
        self._timeline, self._plan = prove(step, plan.recipe).timeline, plan

    def excess(self, stages: list[StageRecording]) -> list[Part]:
        timeline, limit = self._timeline, self._plan.budget_bytes
        return [
            part
            for part in simulate_run(stages, timeline).parts
            if (part.peak_bytes > limit if limit else part.reserved_upper_bound_bytes > timeline.room_bytes)
        ]

    def passes(self, stages: list[StageRecording]) -> bool:
        return not any(stage.is_missed for stage in stages) and not self.excess(stages)

    def refusal(self, stages: list[StageRecording], way: str = "") -> BudgetError:
        plan = self._plan
        room = f"the budget, {format_bytes(plan.budget_bytes)}" if plan.budget_bytes else f"the {plan.device}"
        part = max(self.excess(stages), key=lambda part: part.peak_bytes, default=None)
        if part is None:
            why = next(stage.notes[0] for stage in stages if stage.is_missed)
            return BudgetError(f"Nothing shows that the run keeps within {room}. {why}", plan.peak_bytes)
        return BudgetError(
            f"The step keeps within {room}, but the run's {part.name} takes "
            f"{format_bytes(part.peak_bytes)}. {way or part.remedy}".strip(),
            part.peak_bytes,
        )


def overruns(stages: list[StageRecording], step: Step, plan: Plan) -> list[BudgetError]:
    """Return the error, if there is one, that names the part of the run which is over the plan's limit."""
    if not stages or (limit := _Limit(step, plan)).passes(stages):
        return []
    return [limit.refusal(stages)]


def check_module(module: Any, step: Step, plan: Plan) -> None:
    """Raise if the trainer that is running a module would exceed the limit. `step` is on a `MethodRoot`."""
    parallel = step.options.parallel
    if isinstance(parallel, FSDP | Mesh):  # its units are named from the root
        parallel = dataclasses.replace(parallel, units=getattr(live_parallel(module), "units", None))
    if isinstance(parallel, Mesh):
        names = [name.removeprefix("self.") for name in parallel.ignored_params]
        parallel = dataclasses.replace(parallel, ignored_params=names)
    stages = adapter_for(module).entry_stages(module, step.replace(model=step.model.self, parallel=parallel))
    for error in overruns([record_stage(stage) for stage in stages], step, plan):
        raise error


def arguments_within(trainer: Any, step: Step, plan: Plan) -> dict[str, Any]:
    """Return the trainer's arguments to change. No result depends on them.

    A smaller batch is only proposed: evaluation's mean loss and padding depend on it.
    """
    limit, planned = _Limit(step, plan), step.replace(model=apply(step.model, plan.recipe))
    excess, passes, refusal = limit.excess, limit.passes, limit.refusal

    def recorded(only: str | None = None, **arguments: Any) -> list[StageRecording]:
        stages = adapter_for(trainer).stages(trainer, planned, RunOptions(), **arguments)
        return [record_stage(stage) for stage in stages if only in (None, stage.name)]

    stages = recorded()
    if passes(stages):
        return {}
    if not passes(others := [stage for stage in stages if stage.name != "evaluation"]):
        raise refusal(others)
    if not passes(least := recorded("evaluation", **{_WINDOW: 1})):
        sizes = _halves(getattr(trainer.args, _BATCH)) if excess(least) else ()
        size = next((n for n in sizes if passes(recorded("evaluation", **{_WINDOW: 1, _BATCH: n}))), None)
        way = f"With {_BATCH}={size} it fits." if size else "Not even one sample at a time fits."
        raise refusal(least, way)
    windows = (n for n in _WINDOWS if n < (getattr(trainer.args, _WINDOW) or math.inf))
    return {_WINDOW: next((n for n in windows if passes(recorded("evaluation", **{_WINDOW: n}))), 1)}


def _halves(start: int) -> Iterator[int]:
    while start := start // 2:
        yield start
