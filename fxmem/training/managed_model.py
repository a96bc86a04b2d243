"""A model and its optimizer, from the moment that they are changed in place until that is undone."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fxmem._torch import autograd
from fxmem._torch import autograd as private
from fxmem._torch.rewrite import uncompiled
from fxmem.budgets import Budget, parse_budget
from fxmem.capture.sandbox.wrapped_models import is_on_other_tensors
from fxmem.config import Config
from fxmem.devices.catalogue import Card, names_a_card, resolve_device
from fxmem.errors import BudgetError, CaptureError, InputError
from fxmem.planning.planner import unplanned_recipe
from fxmem.recipes import Recipe
from fxmem.rewrite.structural_copy import check_model
from fxmem.rewrite.techniques.mixed_precision import Casts, cast_dtype_of
from fxmem.step import Step, StepOptions
from fxmem.training import example_inputs, planning_copy
from fxmem.training.adapters import adapter_for
from fxmem.training.joint_plan import Arrangement, Target, arrange
from fxmem.training.model_patch import ModelPatch, patch_of
from fxmem.training.optimizer import patch as optimizer_patch
from fxmem.training.optimizer.partial_step import parameters_of
from fxmem.training.optimizer.patch import OptimizerPatch, Policy
from fxmem.training.planning_copy import PlanningCopy
from fxmem.training.replan import Coverage, Weights
from fxmem.training.trainer_run import TrainerRun

logger = logging.getLogger("fxmem")

_ATTEMPTS = 2  # at planning from a real batch, the first of which may be an odd one
_ASSUMED_OPTIMIZER = (
    "fxmem was given no optimizer, and assumed AdamW. Pass yours as optimizer= for an exact figure; its "
    "step's temporaries are then bounded too."
)
_ACCUMULATES = (
    "A forward pass met gradients that were still there, which the figures leave out. If the loop "
    "accumulates, or zeroes them only after the forward pass, pass accumulation=2."
)
_ONLY_THE_MODEL = (
    "The trainer's own step could not be followed, so the plan covers only the model's call, with no other "
    "model and nothing that the trainer computes from the output."
)
_IN_EVAL_MODE = (
    "The model was called in eval mode with gradients on. To train, call model.train(); to evaluate, use "
    "torch.no_grad()."
)
_UNSUITED_LOSS = "loss= and target= do not suit this batch, so it was planned without them."


class Scope:
    """Plans for the batches that come, and keeps the model and the optimizer as the plan needs them.

    One that `is_lasting` is `wrap`'s. In a trainer's `run`, the optimizer only enters the prediction.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        config: Any,
        sample_input: Any,
        budget: Any,
        step: Mapping[str, Any],
        *,
        is_lasting: bool = False,
        run: TrainerRun | None = None,
    ) -> None:
        if config is not None and not isinstance(config, Config):
            raise InputError(f"config= must be an fxmem.Config, not {type(config).__name__}.")
        if step.get("step") is not None and sample_input is None:
            raise InputError("step= needs the sample_input that it is to be called with.")
        if not isinstance(model, nn.Module) or patch_of(model) is None:
            check_model(model)
        self._budget = None if budget is None else parse_budget(budget)
        self._options = StepOptions.parse(optimizer="adamw" if optimizer is None else optimizer, **step)
        self._model, self._sample_input, self._run = weakref.ref(model), sample_input, run
        self.config: Config = config or Config()
        self.is_lasting, self.name = is_lasting, "wrap" if is_lasting else "optimize"
        self.optimizer = optimizer if run is None and isinstance(optimizer, Optimizer) else None
        self.notes = [_ASSUMED_OPTIMIZER] if optimizer is None else []
        self.policy = Policy(in_backward=self.config.use_optimizer_in_backward)
        self._patch: ModelPatch | None = None
        self._optimizer_patch: OptimizerPatch | None = None
        self._accumulates = self._options.accumulation > 1
        self._check()
        dtype = self._cast_dtype(self._card(None))
        self._recipe, self._entry = Recipe(techniques=() if dtype is None else (Casts(dtype),)), "forward"
        self._forget()

    def _forget(self) -> None:
        self.arrangement: Arrangement | None = None
        self.coverage = Coverage(self._has_limit())
        self._first: example_inputs.Shapes | None = None  # the batch that `target=` belongs to
        self._expected: tuple[example_inputs.Shapes, Arrangement] | None = (
            None  # for a capture before any batch
        )
        self._is_provisional = False  # the plan is for a call in eval mode, with gradients on
        self._failures: list[str] = []
        self._weights: Weights | None = None

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def is_open(self) -> bool:
        return self._patch is not None

    @property
    def is_unplannable(self) -> bool:
        return bool(self._failures)

    @property
    def loss_scale(self) -> float | None:
        stepper = self._stepper()
        return stepper.scaler.scale if stepper and stepper.scaler else None

    def start(self) -> None:
        """Take over from the model's present scope. If that fails, it stays in force."""
        patch = self._patch = patch_of(self.model) or ModelPatch(self.model)
        earlier = list(patch.scopes)
        patch.scopes.append(self)
        try:
            if earlier:
                earlier[-1]._suspend(quietly=False)
            self._resume()
            if self._run is not None and self._run.is_followed and self._sample_input is not None:
                sample, self._sample_input = self._sample_input, None
                self._plan(self._run.planning_copy(sample))
            elif self._sample_input is not None:
                self._plan(planning_copy.of_sample(self.model, self._sample_input, self._options))
        except BaseException:
            self.stop(quietly=True)
            raise
        for scope in earlier:
            if scope.is_lasting and self.is_lasting:
                scope.stop(quietly=True)

    def plan_ahead(self) -> None:
        """Plan a trainer's run before its first batch."""
        run = self._run
        if run is not None and run.is_followed and self.arrangement is None and (longest := run.longest()):
            with contextlib.suppress(CaptureError):  # the first batch meets it again
                self._plan(longest)

    def stop(self, quietly: bool) -> None:
        patch, self._patch = self._patch, None
        if patch is None:
            return
        was_in_force = patch.scopes[-1] is self
        patch.scopes.remove(self)
        if self._run is not None and not any(scope._run is self._run for scope in patch.scopes):
            self._run.restore_arguments()
        try:
            self._suspend(quietly)
        finally:
            if not patch.scopes:
                patch.close()
            elif was_in_force:
                patch.scopes[-1]._resume()

    def _resume(self) -> None:
        assert self._patch is not None
        if self.optimizer is not None and self._optimizer_patch is None:
            has_embeddings = any(isinstance(module, nn.Embedding) for module in self.model.modules())
            self._optimizer_patch = OptimizerPatch(self.optimizer, self.policy, has_embeddings)
        for front in self._patch.fronts.values():
            front.watch, front.expect = uncompiled(lambda *call: self._before_call(*call)), self._expect
        self._apply(self._recipe, self._entry)
        casts = Casts.of(self._recipe)
        self._scale(casts.dtype if casts else None)

    def _suspend(self, quietly: bool) -> None:
        patch, self._optimizer_patch = self._optimizer_patch, None
        if patch is not None:
            patch.undo(quietly)

    def _stepper(self) -> optimizer_patch.Stepper | None:
        return (
            optimizer_patch.stepper_of(self.optimizer) if self.optimizer and self._optimizer_patch else None
        )

    def _expect(self, example_input: Any, options: StepOptions) -> None:
        """Before any batch has come, let a capture see the plan that its own batch would get."""
        if self.arrangement is not None or self._failures or not options.training:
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
        if self._entry != "forward":
            raise InputError("A module that has trained wrapped has its figures in handle_of(module).plan.")
        if self.arrangement is not None or self._failures:
            return self._recipe
        options = dataclasses.replace(step.options, device=self._options.device)
        subject = PlanningCopy(step.model, step.example_input, options, trainer=step.trainer)
        return self._arrange(subject, self._budget, None).plan.recipe

    def _before_call(self, entry: str, args: Any, kwargs: Any) -> None:
        if is_on_other_tensors() or private.current_backward() != -1:
            return
        if stepper := self._stepper():
            stepper.before_forward()
        if not torch.is_grad_enabled() or autograd.is_traced():
            return
        if entry != self._entry and entry == "forward":  # a call from inside `training_step`
            return
        is_training = self.model.training
        has_moved = self._weights is not None and self._weights.have_moved()
        if self._sample_input is not None and is_training:
            self._review_sample(entry, has_moved)
        elif entry != self._entry or has_moved or self._is_for_another_mode(is_training):
            self._forget()
        batch = self._run.batch if self._run is not None and self._run.is_followed else None
        if self._weights is None:
            is_due = len(self._failures) < _ATTEMPTS
        else:
            call = (args, kwargs) if batch is None else batch
            is_due = (is_training or self._is_provisional) and self._is_beyond_plan(self._weights, call)
        if is_due and any(parameter.requires_grad for parameter in self.model.parameters()):
            if batch is None or not self._plan_run(batch):
                self._plan_call(entry, args, kwargs)
            self._is_provisional = not is_training

    def _is_for_another_mode(self, is_training: bool) -> bool:
        if is_training or self._is_provisional:
            return is_training and self._is_provisional
        return self._has_limit() and self.arrangement is not None and self.arrangement.counts_on_model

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
            self._plan(planning_copy.of_sample(self.model, sample, shown))

    def _is_beyond_plan(self, weights: Weights, call: Any) -> bool:
        is_simple = self._entry == "forward" and self._options.step is None and not self._accumulates
        if is_simple and not self.policy.in_backward and weights.have_gradients():
            self.notes.append(_ACCUMULATES)
            self._accumulates = True
        return weights.are_more_trained() or not self.coverage.holds_for(example_inputs.shapes_of(call))

    def _has_limit(self) -> bool:
        return names_a_card(self._options.device) if self._budget is None else self._budget != Budget()

    def _plan_run(self, batch: Any) -> bool:
        """Plan the trainer's own step, first for its longest batch. Say whether it could be followed."""
        assert self._run is not None
        try:
            if self.arrangement is None and (longest := self._run.longest()) is not None:
                self._plan(longest)
            if self._weights is None or self._is_beyond_plan(self._weights, batch):
                self._plan(self._run.planning_copy(batch))
        except CaptureError as error:
            self._run.is_followed = False
            self.notes.append(f"{_ONLY_THE_MODEL} {error}")
            logger.warning("%s", self.notes[-1])
        return self._run.is_followed

    def _plan_call(self, entry: str, args: Any, kwargs: Any) -> None:
        subject = planning_copy.of_call(self.model, entry, args, kwargs, self._options)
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
            if self._has_limit() or self.policy.in_backward:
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
            note = f"There is no plan, and the regions are the model's repeated blocks. {error}"
            self._failures.append(note)
            self._apply(recipe, subject.entry)
        if note not in self.notes:
            self.notes.append(note)
            logger.warning("%s", note)

    def _plan(self, subject: PlanningCopy) -> None:
        before, shapes = self.arrangement, example_inputs.shapes_of(subject.example)
        kept = before and before.plan.budget_bytes  # a share is one of the first batch's peak
        budget = Budget(nbytes=kept) if kept else self._budget
        with contextlib.nullcontext() if self._run is None else self._run.noting_masks():
            found = self._arrange(subject, budget, before if self._has_limit() else None)
            found, roomy = self._with_room(subject, budget, found)
        if self._run is not None and subject.trainer is not None and before is None and self._has_limit():
            card = self._card(subject.example)
            with planning_copy.unnoticed(subject):
                step = Step(subject.model, subject.example, subject.options, card, subject.trainer)
                self.notes += self._run.keep_the_rest_within(step, found.plan)
        if self._run is not None and not (self._has_limit() and found.plan.recipe.traces):
            self._run.kept_masks.clear()
        same = before and (before.plan.recipe, before.in_pieces) == (found.plan.recipe, found.in_pieces)
        has_thawed = self._weights is not None and self._weights.are_more_trained()
        self._follow(found, subject.entry)
        self.coverage.add(shapes, roomy, bool(same) and not has_thawed)
        self.arrangement, self._expected = found, None
        self._first = shapes if self._first is None else self._first
        self._weights = Weights(self.model)
        self._accumulates |= subject.options.accumulation > 1
        has_made_one = (
            subject.entry != "forward" and adapter_for(self.model).optimizer(self.model) is not None
        )
        sees_optimizer = has_made_one or subject.trainer is not None
        outdated, self._failures = self._failures + [_ASSUMED_OPTIMIZER] * sees_optimizer, []
        self.notes = [note for note in self.notes if note not in outdated]
        self._tell_the_compiler()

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
        may_split = self.optimizer is not None and self._obstacle is None and not subject.is_sharded
        goal = Target(self.config, budget, names_a_card(options.device), may_split)
        with planning_copy.unnoticed(subject):
            step = Step(subject.model, subject.example, options, card, subject.trainer, subject.keeps_mode)
            return arrange(step, goal, self.policy, present)

    def _follow(self, arrangement: Arrangement, entry: str) -> None:
        self._apply(arrangement.plan.recipe, entry)
        self.policy.in_pieces = arrangement.in_pieces

    def _apply(self, recipe: Recipe, entry: str) -> None:
        assert self._patch is not None
        self._patch.apply(recipe, entry)
        self._recipe, self._entry = recipe, entry
        self._tell_the_compiler()

    def _tell_the_compiler(self) -> None:
        """Compiled code breaks its graph only for a call that has to be looked at."""
        assert self._patch is not None
        is_settled = self.arrangement is not None or len(self._failures) >= _ATTEMPTS
        most = self.coverage.elements if self._has_limit() else math.inf
        for front in self._patch.fronts.values():
            front.unwatched = most if is_settled and not self.policy.in_backward else -1

    def _scale(self, cast_dtype: torch.dtype | None) -> None:
        self.policy.scaled = cast_dtype is torch.float16
        if self._optimizer_patch is not None:
            self._optimizer_patch.scale(self.policy.scaled)

    def _card(self, batch: Any) -> Card | None:
        device = Step(self.model, batch, self._options, None).device()
        device = planning_copy.device_of(self.model, batch) if device is None else device
        return resolve_device("cuda" if str(device) == "meta" else device)

    def _cast_dtype(self, card: Card | None) -> torch.dtype | None:
        dtype = cast_dtype_of(self.config, card, scaled_loss=True)
        if dtype is not torch.float16:
            return dtype
        if self._run is not None:
            problem = "the Trainer takes the optimizer's step. Set fp16=True in its arguments instead"
        elif self.optimizer is None:
            problem = f"{self.name}() has no optimizer whose step it could skip. Pass yours"
        elif self.policy.in_backward:
            problem = "use_optimizer_in_backward updates weights before an overflow is known. Turn it off"
        elif any(p.dtype is torch.float16 and p.requires_grad for p in parameters_of(self.optimizer)):
            problem = "unscaled gradients of float16 weights would underflow. Keep the weights in float32"
        else:
            return dtype
        raise InputError(f"float16 casts need loss scaling, but {problem}, or ask for bfloat16.")

    def _check_ranks(self, subject: PlanningCopy) -> None:
        if self.policy.in_backward and subject.options.parallel is not None:
            raise InputError(
                "use_optimizer_in_backward would update weights before DistributedDataParallel or "
                "fully_shard has averaged their gradients. Turn it off; fully_shard frees gradients too."
            )
        if self.policy.scaled and subject.is_sharded:
            raise InputError(
                "float16 casts need loss scaling, under which sharded ranks would skip different steps. Ask "
                "for bfloat16, or use torch.autocast with a GradScaler."
            )

    def _check(self) -> None:
        if not self._options.training:
            raise InputError(f"{self.name}() changes training steps; training=False has nothing to change.")
        self._obstacle = None if self.optimizer is None else optimizer_patch.obstacle(self.optimizer)
        if self.optimizer is not None:
            held = set(map(id, parameters_of(self.optimizer)))
            if held.isdisjoint(map(id, self.model.parameters())):
                raise InputError("The optimizer holds none of this model's parameters.")
        if not self.policy.in_backward:
            if self._obstacle:
                self.notes.append(f"The optimizer's temporaries are not bounded: {self._obstacle}.")
        elif self.optimizer is None or self.is_lasting:
            raise InputError(
                "use_optimizer_in_backward needs the optimizer, and a block: optimize(model, optimizer, ...)."
            )
        elif self._obstacle:
            raise InputError(f"use_optimizer_in_backward cannot be honoured: {self._obstacle}.")
        elif self._options.accumulation > 1:
            raise InputError(
                "use_optimizer_in_backward cannot honour gradient accumulation: each backward is a step."
            )
