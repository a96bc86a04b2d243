"""Models and their optimizers, from the moment that they are changed in place until that is undone."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from fxmem.budgets import Budget, parse_budget
from fxmem.capture.train_loop import as_call
from fxmem.config import Config
from fxmem.devices.catalogue import Card, names_a_card, resolve_device
from fxmem.errors import BudgetError, CaptureError, InputError
from fxmem.optimizers import instances_in
from fxmem.planning.planner import unplanned_recipe
from fxmem.recipes import Recipe
from fxmem.rewrite.structural_copy import check_model
from fxmem.rewrite.techniques.mixed_precision import Casts, cast_dtype_of
from fxmem.step import Networks, Step, StepOptions
from fxmem.training import example_inputs, model_patch, planning_copy
from fxmem.training.adapters import adapter_for
from fxmem.training.joint_plan import Arrangement, Target, arrange
from fxmem.training.loop import replay
from fxmem.training.loop.calls import Look, by_name, least_padded, look_at
from fxmem.training.loop.rounds import Round
from fxmem.training.model_patch import ModelPatch, patch_of
from fxmem.training.optimizer import patch as optimizer_patch
from fxmem.training.optimizer.partial_step import parameters_of
from fxmem.training.optimizer.patch import OptimizerPatch, Policy
from fxmem.training.planning_copy import PlanningCopy, networks_of
from fxmem.training.replan import Coverage, Hooks, Weights
from fxmem.training.run_budget import check_module
from fxmem.training.trainer_run import TrainerRun

logger = logging.getLogger("fxmem")

_ATTEMPTS = 2  # at planning from a real batch, the first of which may be an odd one
_MOST_CONSTANTS = 3  # sets of numbers and texts in one kind of call, after which they are taken for data
_MOST_DECLINES = 2  # of a module's graphs, after which it runs its own forward
_ASSUMED_OPTIMIZER = (
    "fxmem was given no optimizer, and assumed AdamW. Pass yours as optimizer= for an exact figure; its "
    "step's temporaries are then bounded too."
)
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


class Scope:
    """Plans for samples and single calls, and keeps the models and the optimizers as the plan needs them.

    One that `is_lasting` is `wrap`'s. In a trainer's `run`, the optimizer only enters the prediction.
    """

    def __init__(
        self,
        model: Any,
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
        self._is_list = isinstance(model, list | tuple)
        networks = list(Networks.of(model)) if self._is_list else [model]
        for network in networks:
            if not isinstance(network, nn.Module) or patch_of(network) is None:
                check_model(network)
        self._budget = None if budget is None else parse_budget(budget)
        self._options = StepOptions.parse(optimizer="adamw" if optimizer is None else optimizer, **step)
        self._networks, self._sample_input, self._run = [*map(weakref.ref, networks)], sample_input, run
        self.config: Config = config or Config()
        self.is_lasting, self.name = is_lasting, "wrap" if is_lasting else "optimize"
        self.optimizers = instances_in(self._options.optimizer) if run is None else ()
        self.notes = [_ASSUMED_OPTIMIZER] if optimizer is None else []
        self.policy = Policy(in_backward=self.config.use_optimizer_in_backward)
        self.joint: Scope | None = None  # in force for this one's networks, and for others that they met
        self._members: tuple[Scope, ...] = ()  # of such a scope
        self._patches: list[ModelPatch] = []
        self._optimizer_patches: list[OptimizerPatch] = []
        self._accumulates = self._options.accumulation > 1
        self._has_limit = names_a_card(self._options.device) if budget is None else self._budget != Budget()
        self._declines = Counter[str]()  # by the path of the module whose graph did not hold
        self._declined: set[str] = set()  # since the last call
        self._is_outdated = self._has_varied = False
        self._check()
        dtype = self._cast_dtype(self._card(None))
        casts = None if dtype is None else Casts(dtype)
        self._casts = (casts,) * len(networks) * self._is_list
        self._recipe = Recipe(techniques=() if casts is None or self._is_list else (casts,))
        self._entry = self._called_entry = "forward"
        self._forget()

    def _forget(self) -> None:
        self.arrangement: Arrangement | None = None
        self._first: example_inputs.Shapes | None = None  # the batch that `target=` belongs to
        self._expected: tuple[example_inputs.Shapes, Arrangement] | None = (
            None  # for a capture before any batch
        )
        self._is_provisional = False  # the plan is for a call in eval mode, with gradients on
        self._failures: list[str] = []
        self._weights: Weights | None = None
        self._hooks, self._hook_count = Hooks(self.model), 0
        self._gradients = [Weights(network) for network in networks_of(self.model)]
        self._keeping: set[int] = set()  # the networks that have had gradients at a call or a backward
        self._constants: dict[Hashable, set[Any]] = {}
        self._is_share_open = True  # the first batch's peak is that of the loop, as far as it is known
        self._distrust()
        self._forget_the_loop()

    def _forget_the_loop(self) -> None:
        """What was seen of the loop is of other weights than the present ones."""

    def _distrust(self) -> None:
        """Have every call planned for again. The present plan stays if it holds."""
        self.coverage = Coverage(self._has_limit)
        self._kind: Hashable = None
        self._kept: dict[Hashable, tuple[Arrangement | None, Coverage]] = {}
        self._planned_rounds: tuple[Round, ...] = ()
        self._sampled: list[tuple[Any, Hashable, example_inputs.Shapes]] = []  # the calls that `step=` made

    @property
    def model(self) -> Any:
        networks = [each() for each in self._networks]
        return Networks(n for n in networks if n is not None) if self._is_list else networks[0]

    @property
    def is_open(self) -> bool:
        return bool(self._patches)

    @property
    def is_unplannable(self) -> bool:
        return bool(self._failures)

    @property
    def loss_scale(self) -> float | None:
        stepper = self._stepper()
        return stepper.scaler.scale if stepper and stepper.scaler else None

    def start(self) -> None:
        """Take over from the models' present scopes. If that fails, they stay in force."""
        earlier: dict[Scope, None] = {}
        try:
            for network in networks_of(self.model):
                patch = patch_of(network) or ModelPatch(network)
                if patch.scopes and patch.scopes[-1]._members and not self._members:
                    patch.scopes[-1].stop(quietly=False)
                if patch.scopes and not (self.is_lasting and patch.scopes[-1].is_lasting):
                    self._refuse_a_part_of(patch.scopes[-1])
                earlier.update(dict.fromkeys(patch.scopes))
                patch.scopes.append(self)
                self._patches.append(patch)
            for scope in earlier:
                scope._suspend(quietly=False)
            self._resume()
            if self._run is not None and self._run.is_followed and self._sample_input is not None:
                sample, self._sample_input = self._sample_input, None
                self._plan_sample(self._run.planning_copy(sample))
            elif self._sample_input is not None:
                self._plan_sample(planning_copy.of_sample(self.model, self._sample_input, self._options))
        except BaseException:
            self.stop(quietly=True)
            raise
        for scope in earlier:
            if scope.is_lasting and self.is_lasting:
                scope.stop(quietly=True)

    def _refuse_a_part_of(self, other: Scope) -> None:
        if not all(network in self._networks for network in other._networks):
            raise InputError(
                f"The model is in {other.name}() with others already. Pass all of them, or none."
            )

    def plan_ahead(self) -> None:
        """Plan a trainer's run before its first batch."""
        run = self._run
        if run is not None and run.is_followed and self.arrangement is None and (longest := run.longest()):
            with contextlib.suppress(CaptureError):  # the first batch meets it again
                self._plan_sample(longest)

    def stop(self, quietly: bool) -> None:
        if self.joint is not None:
            self.joint.stop(quietly)
        for member in self._members:
            member.joint = None
        in_force = [patch for patch in self._patches if patch.scopes[-1] is self]
        patches = self._patches
        for patch in patches:
            patch.scopes.remove(self)
        if self._run is not None and patches and not any(s._run is self._run for s in patches[0].scopes):
            self._run.restore_arguments()
        try:
            self._suspend(quietly)
        finally:
            self._patches = []
            for patch in reversed(patches):
                if not patch.scopes:
                    patch.close()
            for scope in dict.fromkeys(patch.scopes[-1] for patch in in_force if patch.scopes):
                if all(patch.scopes[-1] is scope for patch in scope._patches) and scope._is_whole():
                    scope._resume()

    def _is_whole(self) -> bool:
        return all(each() is not None for each in self._networks)

    def _resume(self) -> None:
        has_embeddings = any(isinstance(module, nn.Embedding) for module in self.model.modules())
        for optimizer in self.optimizers[len(self._optimizer_patches) :]:
            self._optimizer_patches.append(OptimizerPatch(optimizer, self.policy, has_embeddings))
        for patch in self._patches:
            for front in patch.fronts.values():
                front.expect = self._expect
        self._apply(self._recipe, self._entry)
        casts = Casts.of(self._recipe)
        self._scale(casts.dtype if casts else None)

    def _suspend(self, quietly: bool) -> None:
        patches, self._optimizer_patches = self._optimizer_patches, []
        for patch in patches:
            patch.undo(quietly)

    def _stepper(self) -> optimizer_patch.Stepper | None:
        return optimizer_patch.stepper_of(self.optimizers[0]) if self._optimizer_patches else None

    def _expect(self, example_input: Any, options: StepOptions) -> None:
        """Before any batch has come, let a capture see the plan that its own batch would get."""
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
        if self._is_outdated:
            self._declines.update(self._declined)
            self._is_outdated, self._declined = False, set()
            for patch in self._patches:
                patch.forget()
        if self._weights is not None and self._weights.are_more_trained():
            self._distrust()
            self._forget_the_loop()
            self._weights = Weights(self.model)
            self._gradients = [Weights(network) for network in networks_of(self.model)]
        if self._has_limit and (count := self._hooks.count()) != self._hook_count:
            self._hook_count, self._planned_rounds, self._sampled = count, (), []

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
                calls = dict.fromkeys(replay.calls_of(step))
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
        outdated, self._failures = self._failures + [_ASSUMED_OPTIMIZER] * sees_optimizer, []
        self.notes = [note for note in self.notes if note not in outdated]
        self._tell_the_compiler()

    def _budget_now(self) -> Budget | None:
        """A share is one of the first batch's peak, in the loop as it has turned out to be."""
        kept = self.arrangement and self.arrangement.plan.budget_bytes
        return Budget(nbytes=kept) if kept and not self._is_share_open else self._budget

    def _planning_config(self, casts: bool = True) -> Config:
        """Several networks have their casts on themselves, and not in the recipe."""
        if casts and not self._is_list:
            return self.config
        return dataclasses.replace(self.config, use_mixed_precision=False, mixed_precision_dtype=None)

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

    def _apply(self, recipe: Recipe, entry: str) -> None:
        model_patch.apply(self._patches, recipe, entry, self._casts)
        self._recipe, self._entry = recipe, entry
        self._tell_the_compiler()

    def _tell_the_compiler(self) -> None:
        """Compiled code breaks its graph only for a call that has to be looked at."""
        is_settled = self.arrangement is not None or len(self._failures) >= _ATTEMPTS
        most = self.coverage.elements if self._has_limit else math.inf
        for patch in self._patches:
            for front in patch.fronts.values():
                front.unwatched = most if is_settled and not self.policy.in_backward else -1

    def _scale(self, cast_dtype: torch.dtype | None) -> None:
        self.policy.scaled = cast_dtype is torch.float16
        for patch in self._optimizer_patches:
            patch.scale(self.policy.scaled)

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
        elif self._is_list or len(self.optimizers) > 1:
            problem = "it follows one model and one optimizer. Use torch.autocast with a GradScaler"
        elif not self.optimizers:
            problem = f"{self.name}() has no optimizer whose step it could skip. Pass yours"
        elif self.policy.in_backward:
            problem = "use_optimizer_in_backward updates weights before an overflow is known. Turn it off"
        elif any(p.dtype is torch.float16 and p.requires_grad for p in parameters_of(self.optimizers[0])):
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
        if self._is_list and self._sample_input is not None:
            self.model.require_step(self._options)
        self._obstacle = next(filter(None, map(optimizer_patch.obstacle, self.optimizers)), None)
        held = {id(parameter) for optimizer in self.optimizers for parameter in parameters_of(optimizer)}
        if self.optimizers and held.isdisjoint(map(id, self.model.parameters())):
            raise InputError("The optimizer holds none of this model's parameters.")
        if not self.policy.in_backward:
            if self._obstacle:
                self.notes.append(f"The optimizer's temporaries are not bounded: {self._obstacle}.")
        elif self._is_list or len(self.optimizers) > 1:
            raise InputError("use_optimizer_in_backward takes one model and one optimizer.")
        elif not self.optimizers or self.is_lasting:
            raise InputError(
                "use_optimizer_in_backward needs the optimizer, and a block: optimize(model, optimizer, ...)."
            )
        elif self._obstacle:
            raise InputError(f"use_optimizer_in_backward cannot be honoured: {self._obstacle}.")
        elif self._options.accumulation > 1:
            raise InputError(
                "use_optimizer_in_backward cannot honour gradient accumulation: each backward is a step."
            )
