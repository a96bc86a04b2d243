"""Make a plan for one subject, within the scope's budget."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

from fxmem.budgets import Budget
from fxmem.devices.catalogue import names_a_card
from fxmem.errors import BudgetError, CaptureError
from fxmem.step import Step
from fxmem.training import example_inputs, planning_copy
from fxmem.training.joint_plan import Arrangement, Target, arrange
from fxmem.training.loop.calls import least_padded
from fxmem.training.planning_copy import PlanningCopy
from fxmem.training.replan import Coverage
from fxmem.training.scope.lifetime import Lifetime

_MOST_DECLINES = 2  # of a module's graphs, after which it runs its own forward


class Arranging(Lifetime):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._declines = Counter[str]()  # by the path of the module whose graph did not hold
        self._has_varied = False
        self._forget()

    def _forget(self) -> None:
        self.arrangement: Arrangement | None = None
        self._first: example_inputs.Shapes | None = None  # the batch that `target=` belongs to
        self._is_share_open = True  # the first batch's peak is that of the loop, as far as it is known
        self._distrust()

    def _distrust(self) -> None:
        """Have every call planned for again. The present plan stays if it holds."""
        self.coverage = Coverage(self._has_limit)

    def _budget_now(self) -> Budget | None:
        """A share is one of the first batch's peak, in the loop as it has turned out to be."""
        kept = self.arrangement and self.arrangement.plan.budget_bytes
        return Budget(nbytes=kept) if kept and not self._is_share_open else self._budget

    def _with_room(
        self, subject: PlanningCopy, budget: Budget | None, found: Arrangement
    ) -> tuple[Arrangement, example_inputs.Shapes]:
        """Return an arrangement that keeps the limit on a still larger batch too, and that batch's shapes."""
        shapes = example_inputs.shapes_of(subject.example)
        for roomy in self.coverage.ahead_of(shapes):
            example = example_inputs.with_shapes(subject.example, roomy)
            if example_inputs.shapes_of(example) != roomy:
                break
            try:
                ahead = self._arrange(dataclasses.replace(subject, example=example), budget, found)
            except (BudgetError, CaptureError):
                self.coverage.refuse(roomy)
                continue
            if (ahead.plan.recipe, ahead.in_pieces) == (found.plan.recipe, found.in_pieces):
                return found, roomy
            final = self._arrange(subject, budget, ahead)
            return final, roomy if final.plan.recipe == ahead.plan.recipe else shapes
        return found, shapes

    def _arrange(
        self, subject: PlanningCopy, budget: Budget | None, present: Arrangement | None
    ) -> Arrangement:
        options, card = subject.options, self._card(subject.example)
        if self._first is not None and options.target is not None:
            target = example_inputs.resized(
                options.target, self._first, example_inputs.shapes_of(subject.example)
            )
            options = dataclasses.replace(options, target=target)
        self._scale(self._cast_dtype(card))
        self._check_ranks(subject)
        may_split = bool(self.optimizers) and self._obstacle is None and not subject.is_sharded
        goal = Target(self._planning_config(), budget, names_a_card(options.device), may_split)
        example, declined = least_padded(subject.model, subject.example), list[str]()
        step = Step(subject.model, example, options, card, subject.trainer, subject.keeps_mode)
        before = self._untraced()
        planning_copy.keep_own_forwards(subject.model, before, self._casts)
        if present is not None and any(before.intersection(t.modules) for t in present.plan.recipe.traces):
            present = None
        with planning_copy.unnoticed(subject):
            found = arrange(step, goal, self.policy, present, declined)
        self._declines.update(set(declined) if self._has_varied else ())
        self._has_varied = False
        return found if self._untraced() == before else self._arrange(subject, budget, found)

    def _untraced(self) -> set[str]:
        return {path for path, count in self._declines.items() if count >= _MOST_DECLINES}

    def _follow(self, arrangement: Arrangement, entry: str) -> None:
        self._apply(arrangement.plan.recipe, entry)
        self.policy.in_pieces = arrangement.in_pieces
