"""Plan for a step that is described before it runs, as `accumulate` does with gradient caching."""

from __future__ import annotations

import contextlib
import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from fxmem._utils.units import format_bytes
from fxmem.budgets import Budget
from fxmem.capture.assumed_loss import AssumedLoss
from fxmem.capture.train_loop import as_call
from fxmem.errors import BudgetError, CaptureError
from fxmem.step import Step
from fxmem.training import example_inputs, planning_copy
from fxmem.training.joint_plan import Arrangement
from fxmem.training.loop.calls import autocast_now
from fxmem.training.loop.round_plans import RoundPlans
from fxmem.training.planning_copy import networks_of
from fxmem.training.replan import Weights, is_covered


class DescribedSteps(RoundPlans):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.is_described = False  # the calls that run now are those of `plan_described`
        super().__init__(*args, **kwargs)

    @abstractmethod
    def _settle(self) -> None:
        """If a round is over, and was a new one, plan for it."""

    def _distrust(self) -> None:
        super()._distrust()
        self._described: dict[Hashable, list[tuple[example_inputs.Shapes, Arrangement]]] = {}

    def plan_described(
        self, network: nn.Module, kind: Hashable, batch: Any, describe: Callable[[Step], tuple[Step, Step]]
    ) -> None:
        """Have a plan for a step on one network. `describe` gives the step, and one call of it."""
        if stepper := self._stepper():
            stepper.before_forward()
        self._settle()
        self._review("forward")
        shapes, has_limit = example_inputs.shapes_of(batch), self._has_limit
        count = max(self._options.accumulation, 1 + any(each.have_gradients() for each in self._gradients))
        kind = (kind, count, autocast_now(), self._hook_count) if has_limit else ()
        known = self._described.get(kind, [])
        found = next((a for its, a in known if not has_limit or is_covered(shapes, its, a.resizes)), None)
        if found is None:
            options = dataclasses.replace(self._options, step=None, accumulation=count)
            options = planning_copy.as_it_runs(self.model, options)
            with contextlib.nullcontext() if has_limit else contextlib.suppress(CaptureError):
                found = self._arrange_described(*describe(Step(network, None, options, self._card(batch))))
            if found is None:
                return self._run_on_blocks()
            described = {**self._described, kind: [*known, (shapes, found)]}
            self._distrust()
            self.arrangement, self._weights, self._is_share_open = found, Weights(self.model), False
            self._described = described
        self._follow(found, "forward")

    def _arrange_described(self, whole: Step, call: Step) -> Arrangement:
        """The planner sees no regions in calls that backward makes, so they are found in a plain call."""
        position, budget = networks_of(self.model).index(whole.model), self._budget_now()
        run: Any = whole.options.step
        dtype = call.options.autocast

        def arranged(step: Step, budget: Budget | None, present: Arrangement | None) -> Arrangement:
            subject = planning_copy.of_example(self.model, step.example_input, step.options)
            return self._arrange(dataclasses.replace(subject, keeps_mode=True), budget, present)

        def once(networks: Any, example: Any, _: Any) -> None:
            args, kwargs = as_call(example[0])
            with torch.autocast("cpu" if whole.card is None else "cuda", dtype, enabled=dtype is not None):
                AssumedLoss()(networks[position](*args, **kwargs)).backward()

        if self._is_list:
            whole = whole.replace(step=lambda networks, *rest: run(networks[position], *rest))
            call = call.replace(
                example_input=(call.example_input,),
                step=once,
                loss=None,
                target=None,
                accumulation=1,
                autocast=None,
            )
        if not self._has_limit:
            return arranged(whole, None, arranged(call, budget, None))
        with contextlib.suppress(BudgetError):
            return arranged(whole, budget, self.arrangement)
        lowest = arranged(call, Budget(), None)
        with contextlib.suppress(BudgetError):
            return arranged(whole, budget, lowest)
        needed = arranged(whole, None, lowest).plan.upper_bound_bytes
        raise BudgetError(
            f"The budget is below the lowest peak found with gradient caching, {format_bytes(needed)}. Try a "
            "smaller micro_batch=, or a smaller batch if the loss on all of its samples takes that much.",
            needed,
        )
