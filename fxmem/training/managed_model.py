"""Decide when a model in training needs another plan, and keep the plans that it has had."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from fxmem.budgets import Budget
from fxmem.capture.train_loop import as_call
from fxmem.errors import BudgetError, CaptureError, InputError
from fxmem.planning.planner import unplanned_recipe
from fxmem.recipes import Recipe
from fxmem.step import Step, StepOptions
from fxmem.training import example_inputs, planning_copy
from fxmem.training.adapters import adapter_for
from fxmem.training.joint_plan import Arrangement
from fxmem.training.loop import replay
from fxmem.training.loop.calls import Look, by_name, look_at
from fxmem.training.loop.rounds import Round
from fxmem.training.planning_copy import PlanningCopy, networks_of
from fxmem.training.replan import Attributes, Coverage, Hooks, Weights
from fxmem.training.run_budget import check_module
from fxmem.training.scope.arranging import Arranging
from fxmem.training.scope.compiled_calls import Planned
from fxmem.training.scope.settings import ASSUMED_OPTIMIZER

logger = logging.getLogger("fxmem")

_ATTEMPTS = 2  # at planning from a real batch, the first of which may be an odd one
_MOST_CONSTANTS = 3  # sets of numbers and texts in one kind of call, after which they are taken for data
_ONLY_THE_MODEL = (
    "The trainer's own step could not be followed, so the plan covers only the model's call, with no other "
    "model and nothing that the trainer computes from the output."
)
_IN_EVAL_MODE = (
    "The model was called in eval mode with gradients on. To train, call model.train(); to evaluate, use "
    "torch.no_grad()."
)
ONLY_BLOCKS = "There is no plan, and the regions are the model's repeated blocks."
_UNSUITED_LOSS = "loss= and target= do not suit this batch, so it was planned without them."


class Scope(Arranging):
    """Plans for samples and single calls."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._declined: set[str] = set()  # since the last call
        self._is_outdated = False
        # The dtypes, flags and autocast of a call of the model itself.
        self._own_call: tuple[list[torch.dtype], tuple[bool, ...], bool] | None = None
        super().__init__(*args, **kwargs)

    def _forget(self) -> None:
        super()._forget()
        # For a capture before any batch.
        self._expected: tuple[example_inputs.Shapes, Arrangement] | None = None
        self._is_provisional = False  # the plan is for a call in eval mode, with gradients on
        self._failures: list[str] = []
        self._weights: Weights | None = None
        self._ever_trained: set[int] = set()
        self._hooks, self._hook_count = Hooks(self.model), 0
        self._attributes = Attributes(networks_of(self.model) if self._has_limit else [])
        self._gradients = [Weights(network) for network in networks_of(self.model)]
        self._keeping: set[int] = set()  # the networks that have had gradients at a call or a backward
        self._constants: dict[Hashable, set[Any]] = {}
        self._forget_the_loop()

    def _forget_the_loop(self) -> None:
        """What was seen of the loop is of other weights than the present ones."""

    def _distrust(self) -> None:
        super()._distrust()
        self._kind: Hashable = None
        self._kept: dict[Hashable, tuple[Arrangement | None, Coverage]] = {}
        self._planned_rounds: tuple[Round, ...] = ()
        self._sampled: list[tuple[Any, Hashable, example_inputs.Shapes]] = []  # the calls that `step=` made

    @property
    def is_unplannable(self) -> bool:
        return bool(self._failures)

    def _plan_first(self) -> None:
        if self._run is not None and self._run.is_followed and self._sample_input is not None:
            sample, self._sample_input = self._sample_input, None
            self._plan_sample(self._run.planning_copy(sample))
        elif self._sample_input is not None:
            self._plan_sample(planning_copy.of_sample(self.model, self._sample_input, self._options))

    def plan_ahead(self) -> None:
        """Plan a trainer's run before its first batch."""
        run = self._run
        if run is not None and run.is_followed and self.arrangement is None and (longest := run.longest()):
            with contextlib.suppress(CaptureError):  # the first batch meets it again
                self._plan_sample(longest)

    def _expect(self, example_input: Any, options: StepOptions) -> None:
        if self.arrangement is not None or self._failures or not options.training or self._is_list:
            return
        shapes = example_inputs.shapes_of(example_input)
        if self._expected is None or self._expected[0] != shapes:
            own = self._options if options.step is None else options
            own = dataclasses.replace(own, optimizer=self._options.optimizer, device=self._options.device)
            subject = planning_copy.of_example(self.model, example_input, own)
            self._expected = shapes, self._arrange(subject, self._budget, None)
        self._follow(self._expected[1], "forward")

    def recipe_for(self, step: Step) -> Recipe:
        """Return the recipe in force or, before any batch has come, the one that the step would get."""
        if self._entry != "forward" or self._is_list:
            raise InputError("A module that has trained wrapped has its figures in handle_of(module).plan.")
        if self.arrangement is not None or self._failures:
            return self._recipe
        options = dataclasses.replace(step.options, device=self._options.device)
        subject = PlanningCopy(step.model, step.example_input, options, trainer=step.trainer)
        return self._arrange(subject, self._budget, None).plan.recipe

    def _review(self, entry: str) -> None:
        is_training = self._is_list or self.model.training
        has_moved = self._weights is not None and self._weights.have_moved()
        if self._sample_input is not None and is_training:
            self._review_sample(entry, has_moved)
        elif entry != self._entry or has_moved or self._is_for_another_mode(is_training):
            self._forget()
        self._called_entry = entry
        if self._attributes.have_changed() and self.arrangement is not None and not self._is_settling():
            self._is_outdated = True
            self._distrust()
        if self._is_outdated:
            self._retrace()
        networks = (each() for each in self._networks if self._has_limit)
        if self._weights is not None and self._weights.are_more_trained(self._ever_trained, networks):
            self._distrust()
            self._forget_the_loop()
            self._weights = Weights(self.model)
            self._gradients = [Weights(network) for network in networks_of(self.model)]
        if self._has_limit and (count := self._hooks.count()) != self._hook_count:
            self._hook_count, self._planned_rounds, self._sampled = count, (), []

    def _retrace(self) -> None:
        self._declines.update(self._declined)
        self._is_outdated, self._declined = False, set()
        for patch in self._patches:
            patch.forget()

    def _is_settling(self) -> bool:
        """Say whether the loop is taking for the first time a step that was planned as a whole."""
        return False

    def _after_call(self) -> None:
        self._attributes.ignore_own_changes()

    def _plan_if_due(self, look: Look, batch: Any, entry: str, args: Any, kwargs: Any) -> None:
        is_training = self.model.training
        if self._weights is None:
            is_due = len(self._failures) < _ATTEMPTS
        else:
            is_due = (is_training or self._is_provisional) and not self.coverage.holds_for(look.shapes)
        if is_due and any(parameter.requires_grad for parameter in self.model.parameters()):
            if batch is None or not self._plan_run(batch, look):
                self._plan_call(entry, args, kwargs)
            self._is_provisional = not is_training
        elif self.arrangement is not None and self._recipe is not self.arrangement.plan.recipe:
            self._follow(self.arrangement, entry)

    def _turn_to(self, look: Look, autocast: torch.dtype | None) -> None:
        """Take up the plan that is kept for this kind of call. A new kind starts from the present plan."""
        kind: Hashable = ()
        if self._has_limit:
            kind = look.kind, autocast, self._hook_count
            seen = self._constants.setdefault(kind, set())
            if self._called_entry == "forward" and len(seen) < _MOST_CONSTANTS:
                seen.add(look.constants)
            self._has_varied = len(seen) > 1
            kind = kind, look.constants if 0 < len(seen) < _MOST_CONSTANTS else None
        if kind != self._kind:
            self._kept[self._kind] = self.arrangement, self.coverage
            fresh = self.arrangement, Coverage(self._has_limit)
            self._kind, (self.arrangement, self.coverage) = kind, self._kept.get(kind, fresh)
            self.arrangement = self.arrangement or fresh[0]
            is_own = self._run is None and self._called_entry == "forward"
            dtypes = [tensor.dtype for tensor in look.tensors]
            self._own_call = (dtypes, look.flags, autocast is not None) if is_own else None
            self._tell_the_compiler()

    def _is_for_another_mode(self, is_training: bool) -> bool:
        if is_training or self._is_provisional:
            return is_training and self._is_provisional
        return self._has_limit and self.arrangement is not None and self.arrangement.counts_on_model

    def _review_sample(self, entry: str, has_moved: bool) -> None:
        """The first training call shows the real setting. If that is another, plan for the sample in it."""
        sample, self._sample_input = self._sample_input, None
        given, shown = self._options, planning_copy.as_it_runs(self.model, self._options)
        if entry != self._entry:
            self._forget()
        elif (
            has_moved
            or self._is_provisional
            or entry != "forward"
            or (shown.autocast, shown.parallel) != (given.autocast, given.parallel)
        ):
            self._forget()
            self._plan_sample(planning_copy.of_sample(self.model, sample, shown))

    def _plan_run(self, batch: Any, look: Look) -> bool:
        """Plan the trainer's own step, first for its longest batch. Say whether it could be followed."""
        assert self._run is not None
        try:
            if self.arrangement is None and (longest := self._run.longest()) is not None:
                self._plan_sample(longest)
                self._turn_to(look, None)
            if self._weights is None or not self.coverage.holds_for(look.shapes):
                self._plan(self._run.planning_copy(batch))
        except CaptureError as error:
            self._run.is_followed = False
            self.notes.append(f"{_ONLY_THE_MODEL} {error}")
            logger.warning("%s", self.notes[-1])
        return self._run.is_followed

    def _plan_sample(self, subject: PlanningCopy) -> None:
        is_own = subject.entry == "forward" and subject.trainer is None
        call = by_name(self.model, *as_call(subject.example)) if is_own else subject.example
        self._called_entry, self._hook_count = subject.entry, self._hooks.count()
        self._turn_to(look_at(call), subject.options.autocast if is_own else None)
        self._plan(subject)
        if is_own and subject.options.step is not None and self._has_limit:
            step = Step(subject.model, subject.example, subject.options, self._card(subject.example))
            with planning_copy.unnoticed(subject):
                calls = replay.calls_of(step)
            self._sampled = [
                (weakref.ref(self.model.get_submodule(path)), kind, shapes)
                for path, kind, shapes in calls
                if path or not self._is_list
            ]

    def _plan_call(self, entry: str, args: Any, kwargs: Any) -> None:
        count = max(self._options.accumulation, 2 if self._keeping and self._has_limit else 1)
        options = dataclasses.replace(self._options, accumulation=count)
        subject = planning_copy.of_call(self.model, entry, args, kwargs, options)
        try:
            planning_copy.refuse_iterators(args, kwargs)
            try:
                self._plan(subject)
            except CaptureError:
                if subject.options.loss is None:
                    raise
                options = dataclasses.replace(subject.options, loss=None, target=None)
                self._plan(dataclasses.replace(subject, options=options))
                self.notes.append(_UNSUITED_LOSS)
        except BudgetError as error:
            if self.model.training:
                raise
            raise BudgetError(f"{error}\n{_IN_EVAL_MODE}", error.lowest_peak_bytes) from None
        except CaptureError as error:
            if self._has_limit or self.policy.in_backward:
                raise
            self._go_on_unplanned(subject, error)

    def _go_on_unplanned(self, subject: PlanningCopy, error: CaptureError) -> None:
        """With no limit to keep, a step that cannot be followed still trains; if it is at fault, it fails."""
        shapes = example_inputs.shapes_of(subject.example)
        if self.arrangement is not None:
            self.coverage.add(shapes, shapes, same_plan=True)
            self._weights = Weights(self.model)
            note = f"The plan is still that of an earlier batch, since a later one was not followed. {error}"
        else:
            step = Step(subject.model, None, subject.options, self._card(None))
            recipe, _ = unplanned_recipe(step, self.config, fit_card=False, scaled_loss=True)
            note = f"{ONLY_BLOCKS} {error}"
            self._failures.append(note)
            self._apply(recipe, subject.entry)
        if note not in self.notes:
            self.notes.append(note)
            logger.warning("%s", note)

    def _plan(self, subject: PlanningCopy) -> None:
        before, shapes = self.arrangement, example_inputs.shapes_of(subject.example)
        budget = self._budget_now()
        found = self._arrange(subject, budget, before if self._has_limit else None)
        self.coverage.resizes = found.resizes
        budget = Budget(nbytes=found.plan.budget_bytes) if found.plan.budget_bytes else budget
        found, roomy = self._with_room(subject, budget, found)
        self._is_share_open = False
        is_trainers = subject.trainer is not None or subject.entry != "forward"
        if is_trainers and before is None and self._has_limit:
            card = self._card(subject.example)
            with planning_copy.unnoticed(subject):
                step = Step(subject.model, subject.example, subject.options, card, subject.trainer)
                if subject.entry != "forward":
                    check_module(self.model, step, found.plan)
                elif self._run is not None:
                    self.notes += self._run.keep_the_rest_within(step, found.plan)
        same = before and (before.plan.recipe, before.in_pieces) == (found.plan.recipe, found.in_pieces)
        self._follow(found, subject.entry)
        self.coverage.add(shapes, roomy, bool(same))
        self.arrangement, self._expected = found, None
        self._first = shapes if self._first is None else self._first
        self._weights = Weights(self.model)
        self._accumulates |= subject.options.accumulation > 1
        has_made_one = (
            subject.entry != "forward" and adapter_for(self.model).optimizer(self.model) is not None
        )
        sees_optimizer = has_made_one or subject.trainer is not None
        outdated, self._failures = self._failures + [ASSUMED_OPTIMIZER] * sees_optimizer, []
        self.notes = [note for note in self.notes if note not in outdated]
        self._tell_the_compiler()

    def _apply(self, recipe: Recipe, entry: str) -> None:
        super()._apply(recipe, entry)
        self._tell_the_compiler()

    def _tell_the_compiler(self) -> None:
        """Compiled code breaks its graph only for a call that has to be looked at."""
        is_settled = self.arrangement is not None or len(self._failures) >= _ATTEMPTS
        coverage = self.coverage
        planned = Planned(coverage.elements if self._has_limit else math.inf)
        if self._has_limit and self._own_call is not None:
            dtypes, flags, autocast = self._own_call
            proven = (shapes for shapes in coverage.proven if len(shapes) == len(dtypes))
            batches = tuple(tuple(zip(dtypes, shapes, strict=True)) for shapes in proven)
            device = self._weights.device if self._weights else None
            casts = device.type if device and autocast else ""
            planned = Planned(coverage.elements, batches, flags, casts, coverage.resizes)
        for patch in self._patches:
            for front in patch.fronts.values():
                front.unwatched = planned if is_settled and not self.policy.in_backward else Planned()
