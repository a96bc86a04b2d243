"""Plan a model together with the way that its optimizer steps."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from fxmem._utils.garbage import collecting_after
from fxmem._utils.progress import Progress
from fxmem.budgets import Budget
from fxmem.capture.assumed_loss import OWN_LOSSES
from fxmem.config import Config
from fxmem.errors import PlanError
from fxmem.graph import Category
from fxmem.planning.host_limit import host_limit_bytes
from fxmem.planning.planner import Planner
from fxmem.planning.recapture import Proof, prove
from fxmem.plans import Plan
from fxmem.recipes import Recipe
from fxmem.rewrite.forwards import DECLINES, Forward
from fxmem.step import Step
from fxmem.training.example_inputs import MixedCall, with_own_step
from fxmem.training.optimizer.patch import Policy

_PLAIN = {"in_pieces": False, "in_backward": False, "scaled": False}
_ASSUMED_LOSS = (
    "fxmem cannot see the loop's loss, and assumed cross-entropy on the model's output unless that holds a "
    "scalar. Pass loss= and target= for an exact figure."
)


@dataclass(frozen=True)
class Arrangement:
    """A plan, and whether the optimizer steps in pieces under it."""

    plan: Plan
    in_pieces: bool
    counts_on_model: bool = False  # the model checkpoints itself, which most do in training mode only
    resizes: bool = False  # it scales its input before any weight sees it


@dataclass(frozen=True)
class Target:
    """What a plan has to reach."""

    config: Config
    budget: Budget | None
    fit_card: bool
    may_split_step: bool


@collecting_after()  # its garbage holds real tensors, which would count against the step that follows
def arrange(
    step: Step,
    target: Target,
    policy: Policy,
    present: Arrangement | None,
    declined: list[str],
) -> Arrangement:
    """Return the present arrangement if it reaches the target on this batch too, and else a new one.

    `declined` gets the paths of the present one's graphs that do not hold for this batch.
    """
    is_assumed = step.options.loss is None and step.options.step is None
    if is_assumed:
        step = step.replace(target=None)
    if isinstance(step.example_input, MixedCall):
        step = step.replace(example_input=tuple(step.example_input), options=with_own_step(step.options))

    def proof_of(recipe: Recipe, **changes: bool) -> Proof:
        with _changed(policy, **changes):
            return prove(step, recipe)

    with contextlib.closing(Progress(None)) as progress:
        progress("capturing the step as it is")
        baseline = proof_of(Recipe(), **_PLAIN)
        budget = target.budget
        if budget is not None and budget.share is not None:
            budget = Budget(nbytes=budget.limit(baseline.peak_bytes))

        found = None
        proof = None
        if present is not None:
            with _noting(declined), contextlib.suppress(PlanError):  # the model's code may have changed
                proof = proof_of(present.plan.recipe, in_pieces=present.in_pieces)
        if present is not None and proof is not None:
            fits = proof.fits if budget is None else budget.nbytes and proof.safe_bytes <= budget.nbytes
            room = host_limit_bytes(target.config, step.options.parallel)
            if fits and not declined and proof.host_bytes <= room:
                plan = dataclasses.replace(present.plan, budget_bytes=budget.nbytes if budget else None)
                found = Arrangement(_with_figures(plan, proof), present.in_pieces)
        if found is None:
            with _changed(policy, in_pieces=target.may_split_step):
                planner = Planner(step, target.config, progress, scaled_loss=True)
                found = Arrangement(planner.plan(budget, target.fit_card), target.may_split_step)
            if found.in_pieces and not policy.in_backward:
                plan = found.plan
                whole = baseline if plan.recipe == Recipe() else proof_of(plan.recipe, in_pieces=False)
                if whole.upper_bound_bytes <= plan.upper_bound_bytes and whole.peak_bytes <= plan.peak_bytes:
                    is_as_good = whole.fits or not target.fit_card
                    found = Arrangement(_with_figures(plan, whole), False) if is_as_good else found

    is_assumed = is_assumed and baseline.timeline.recording.loss not in OWN_LOSSES
    warnings = (*found.plan.warnings, *[_ASSUMED_LOSS] * is_assumed)
    plan = dataclasses.replace(
        found.plan, baseline_peak_bytes=baseline.peak_bytes, warnings=tuple(dict.fromkeys(warnings))
    )
    operations = baseline.timeline.operations
    first = itertools.takewhile(
        lambda op: all(s.category is not Category.PARAMETERS for s in op.reads), operations
    )
    resizes = any("upsample" in str(op.target) for op in first)
    return Arrangement(plan, found.in_pieces, any(op.recomputed for op in operations), resizes)


@contextlib.contextmanager
def _noting(declined: list[str]) -> Iterator[None]:
    def listener(forward: Forward) -> bool:
        declined.append(forward.path)
        return True

    before, DECLINES.listener = DECLINES.listener, listener
    try:
        yield
    finally:
        DECLINES.listener = before


def _with_figures(plan: Plan, proof: Proof) -> Plan:
    return dataclasses.replace(
        plan,
        peak_bytes=proof.peak_bytes,
        upper_bound_bytes=proof.upper_bound_bytes,
        host_bytes=proof.host_bytes,
    )


@contextlib.contextmanager
def _changed(policy: Policy, **changes: bool) -> Iterator[None]:
    before = {name: getattr(policy, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(policy, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(policy, name, value)
