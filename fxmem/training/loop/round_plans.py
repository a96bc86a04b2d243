"""Plan for the rounds in a loop's log, and keep every block a region until there is one."""

from __future__ import annotations

import contextlib
from typing import Any

from fxmem.errors import BudgetError, CaptureError
from fxmem.planning.planner import unplanned_recipe
from fxmem.planning.recapture import prove
from fxmem.recipes import Recipe
from fxmem.step import Step
from fxmem.training import example_inputs, planning_copy
from fxmem.training.joint_plan import Arrangement
from fxmem.training.loop.call_log import CallLog
from fxmem.training.loop.checks import Checks
from fxmem.training.loop.rounds import Call
from fxmem.training.replan import GROWTH, Coverage, Weights, elements_of

_ESTIMATED = "The code between calls was estimated. Pass sample_input= and step= for an exact figure."


class RoundPlans(Checks):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._blocks: Recipe | None = None
        self._above_blocks: Arrangement | None = None  # a sample's, if every block as a region takes less
        super().__init__(*args, **kwargs)

    def _forget_the_loop(self) -> None:
        self._blocks = None
        if self._log is not None:
            self._log.unlearn(())

    def _retrace(self) -> None:
        super()._retrace()
        self._blocks, modules = None, set(self.model.modules())
        if (log := self._log) is not None:
            whole = [r for r in log.rounds if all(e.module() in modules for e in r if isinstance(e, Call))]
            if len(whole) < len(log.rounds):
                log.unlearn(tuple(whole))

    def _is_settling(self) -> bool:
        return bool(self._sampled) and self._log is not None and self._log.is_in_first_step

    def _distrust(self) -> None:
        super()._distrust()
        self._growth = Coverage(self._has_limit)  # of the rounds' first calls

    def _run_on_blocks(self) -> None:
        """Until a round that no plan has seen is over, every block is a region."""
        self._apply(self._every_block(), "forward")

    def _plan_sample(self, subject: planning_copy.PlanningCopy) -> None:
        """A sample does not say how many calls come before a backward, so the first round leaves room."""
        super()._plan_sample(subject)
        if self._log is None or not self._has_limit or subject.options.step or self.arrangement is None:
            return
        blocks, plan = self._every_block(), self.arrangement.plan
        if blocks.regions and {*map(type, blocks.techniques)} <= {*map(type, plan.recipe.techniques)}:
            step = Step(subject.model, subject.example, subject.options, self._card(subject.example))
            with planning_copy.unnoticed(subject), contextlib.suppress(CaptureError):
                is_lower = prove(step, blocks).upper_bound_bytes < plan.peak_bytes
                self._above_blocks = self.arrangement if is_lower else None

    def _every_block(self) -> Recipe:
        if self._blocks is None:
            subject = planning_copy.of_example(self.model, None, self._options)
            step = Step(subject.model, None, subject.options, self._card(None))
            self._blocks, _ = unplanned_recipe(
                step, self._planning_config(), fit_card=False, scaled_loss=True
            )
        return self._blocks

    def _plan_with_room(self, log: CallLog, shapes: example_inputs.Shapes) -> bool:
        """Plan ahead for batches that grow by little at a time. Say whether that keeps the limit."""
        known, growth = log.rounds, self._growth
        is_creeping = growth.last is not None and elements_of(shapes) < GROWTH * elements_of(growth.last)
        growth.resizes = log.resizes
        for roomy in growth.ahead_of(shapes) if is_creeping else ():
            if not log.foresee(True, roomy):
                break
            try:
                self._plan_rounds(log)
            except (BudgetError, CaptureError):
                log.unlearn(known)
                growth.refuse(roomy)
            else:
                return True
        return False

    def _plan_round(self, log: CallLog, shapes: example_inputs.Shapes) -> None:
        """Plan for the rest of a round, as an earlier one went on."""
        known = log.rounds
        if not log.is_covered and known and len(log.events) == 1:
            has_room, self._growth.last = self._plan_with_room(log, shapes), shapes
            if has_room:
                return None
        for grows in (True, False):
            if not log.is_covered and not log.foresee(grows):
                return self._run_on_blocks()
            try:
                return self._plan_rounds(log)
            except (BudgetError, CaptureError) as error:
                log.unlearn(known)
                if not grows or isinstance(error, BudgetError):  # else a size grew that is not the batch's
                    raise

    def _plan_rounds(self, log: CallLog) -> None:
        if self._planned_rounds is not log.rounds:
            model, subject = self.model, self._replayed(log.rounds)
            present = self.arrangement if self._has_limit else None
            try:
                found = self._arrange(subject, self._budget_now(), present)
            except BudgetError as error:
                raise BudgetError(f"{error}\n  {_ESTIMATED}", error.lowest_peak_bytes) from None
            self.arrangement, self._weights, self._planned_rounds = found, Weights(model), log.rounds
            self.coverage, self._kept, self._is_share_open = Coverage(self._has_limit), {}, False
            log.resizes = found.resizes
        assert self.arrangement is not None
        self._follow(self.arrangement, "forward")
