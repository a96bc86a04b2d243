"""Add to a proven plan the graphs of the forwards that hold no region, if they leave its peak as it is."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect

from fxmem.errors import FxmemError
from fxmem.planning.recapture import Proof, prove
from fxmem.planning.weightless_copy import weightless
from fxmem.plans import Plan, Unfinished
from fxmem.recipes import Recipe
from fxmem.rewrite.legality.coarse_graphs import with_coarse_graphs
from fxmem.step import Step


def completed(plan: Plan, step: Step, proof: Proof, *, when_read: bool) -> Plan:
    """That takes two captures, and changes no figure. `when_read` leaves them until the recipe is needed."""
    recipe, bound = plan.recipe, plan.upper_bound_bytes
    if when_read and _needs_no_weights(step, proof):
        with contextlib.suppress(Exception):  # whatever the model's attributes raise on being copied
            finish = functools.partial(_on_a_copy, weightless(step), recipe, bound)
            return dataclasses.replace(plan, recipe=Unfinished(recipe, finish))  # type: ignore[arg-type]
    return dataclasses.replace(plan, recipe=_with_graphs(step, recipe, bound))


def _needs_no_weights(step: Step, proof: Proof) -> bool:
    """Say whether a weightless copy does for the step. The user's own functions may name the original."""
    options = step.options
    is_ours = options.step is None and options.loss is None and not inspect.isfunction(options.optimizer)
    has_values = options.real_values or proof.timeline.recording.has_real_sizes
    return is_ours and step.trainer is None and not (has_values or step.gpus())


def _on_a_copy(step: Step, recipe: Recipe, bound: int) -> Recipe:
    try:
        return _with_graphs(step, recipe, bound)
    except FxmemError:  # something that the step reads has changed since; the graphs are optional
        return recipe


def _with_graphs(step: Step, recipe: Recipe, bound: int) -> Recipe:
    fuller = with_coarse_graphs(step, recipe)
    return fuller if fuller != recipe and prove(step, fuller).upper_bound_bytes <= bound else recipe
