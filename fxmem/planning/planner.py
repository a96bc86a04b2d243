"""From a model and a target to a proven plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch

from fxmem._utils.units import format_bytes
from fxmem.analysis.logits import logits_hints
from fxmem.budgets import Budget
from fxmem.config import Config, OptimizationMode
from fxmem.errors import BudgetError
from fxmem.planning.budget_errors import refusal, refuse_sparse_state
from fxmem.planning.candidates import Limits
from fxmem.planning.host_limit import host_limit_bytes
from fxmem.planning.memory_budget import cheaper_of, with_compiled_costs
from fxmem.planning.parallel_boundaries import legal_regions_for_step
from fxmem.planning.pareto import Estimate, ParetoFrontier
from fxmem.planning.recapture import Proof, prove
from fxmem.planning.saved_tensors import record_saved_tensors
from fxmem.plans import CurvePoint, Plan, PlannedRegion, fingerprint_of
from fxmem.recipes import Recipe, Region
from fxmem.rewrite.techniques import Tiling
from fxmem.rewrite.techniques.pinned_pages import SMALL_COPIES_BYTES
from fxmem.step import Step

_Choice = tuple[Estimate, Proof]
_UNPADDED = "for a batch with no padding, whose blocks get no mask; fxmem.wrap plans for each kind of batch"


def unplanned_recipe(
    step: Step, config: Config, fit_card: bool, scaled_loss: bool = False
) -> tuple[Recipe, list[str]]:
    """Return the recipe, and warnings, for a model with no example input: its blocks, if the mode allows."""
    card = step.card
    found = legal_regions_for_step(step.replace(example_input=None), config, scaled_loss)
    wanted = step.options.training and config.mode is not OptimizationMode.CONSERVATIVE
    recipe = found.recipe(found.default_regions() if wanted else ())
    notes = [] if recipe.regions else ["No region was inserted."]
    notes += ["Nothing is offloaded."] if config.offloads and card else []
    notes += ["Nothing was checked against the GPU."] if fit_card else []
    advice = "With an example input, fxmem plans regions of any size and proves what they save."
    return recipe, found.warnings + ([" ".join([*notes, advice])] if notes else [])


class Planner:
    """The curve of one model and step, and the points on it that have been proven."""

    def __init__(
        self,
        step: Step,
        config: Config,
        progress: Callable[[str], None],
        *,
        scaled_loss: bool = False,
        for_good: bool = False,
    ) -> None:
        """A plan `for_good` is never made anew, so its target must also hold for a batch with no padding."""
        self._step, card = step, step.card
        self._unpadded = _without_padding(step) if for_good else None
        self._config, self._mode, self._progress = config, config.mode, progress
        self._proofs: dict[Recipe, Proof] = {}

        progress("capturing the step")
        self._baseline = self._proofs[Recipe()] = prove(step, Recipe())
        progress("tracing modules")
        self._legal = legal_regions_for_step(step, config, scaled_loss)
        ways = [self._legal]
        if self._legal.tiles:  # they cost time, so they have to earn their place
            others = tuple(each for each in self._legal.techniques if not isinstance(each, Tiling))
            ways.insert(0, legal_regions_for_step(step, config, scaled_loss, others))
        progress("finding what backward needs")
        real_values = step.options.real_values or self._baseline.timeline.recording.has_real_sizes
        self._frontiers: list[ParetoFrontier] = []
        for legal in ways:
            saved = record_saved_tensors(step.replace(real_values=real_values), legal)
            plain = self._frontiers[0].simulator if self._frontiers else None
            self._frontiers.append(ParetoFrontier(saved, legal, card, plain))
        progress("weighing regions")
        defaults = (each.estimate(each.legal.default_regions()) for each in self._frontiers)
        self._default = min(defaults, key=lambda estimate: estimate.peak)
        self.host_limit = host_limit_bytes(config, step.options.parallel) if config.offloads and card else 0
        self._solve(max(self.host_limit - SMALL_COPIES_BYTES, 0))

    def _solve(self, host_bytes: int) -> None:
        limits = Limits(self._mode is not OptimizationMode.CONSERVATIVE, host_bytes)
        self._curve = [self._default]
        for frontier in self._frontiers:
            self._curve = frontier.curve(limits, self._curve)
        self._start = self._choice(self._curve[0])
        vars(self).pop("_lowest", None)

    def plan(self, budget: Budget | None, fit_card: bool) -> Plan:
        """Return the cheapest plan within the budget; with none, one that fits the GPU or suits the mode."""
        limit = budget.limit(self._baseline.peak_bytes) if budget else None
        lowest = self._mode is OptimizationMode.AGGRESSIVE or (budget is not None and limit is None)
        if limit is not None:
            refuse_sparse_state(self._baseline)
            choice = self._within(limit, lowest)
        elif fit_card and budget is None:
            choice = self._fitting(lowest)
        elif lowest or self._mode is OptimizationMode.CONSERVATIVE:
            choice = self._lowest
        else:
            choice = self._like_every_block()
        estimate, proof = choice
        # The simulator counts once a storage that its aliases send several times.
        if estimate.host_bytes and proof.host_bytes > self.host_limit:
            room, taken = self.host_limit - SMALL_COPIES_BYTES, proof.host_bytes - SMALL_COPIES_BYTES
            self._solve(estimate.host_bytes * room // taken)
            return self.plan(budget, fit_card)
        plan = self._described(estimate, proof, limit)
        is_compiled = proof.timeline.recording.is_compiled
        return with_compiled_costs(plan, self._start[1], self._proofs) if is_compiled else plan

    def proof_of(self, plan: Plan) -> Proof:
        """Return the proof of a plan that this planner gave."""
        return self._proofs[plan.recipe]

    def _within(self, limit: int, lowest: bool) -> _Choice:
        def passes(proof: Proof) -> bool:
            return proof.safe_bytes <= limit

        if _on_any_path(self._start[1]) <= limit and not lowest:
            return self._start
        choice = None if lowest else self._search(limit, passes, lambda proof: proof.safe_bytes)
        if choice is None and _on_any_path(self._lowest[1]) > limit:
            raise self._refusal(f"The budget, {format_bytes(limit)}, is below", passes)
        return choice or self._lowest

    def _fitting(self, lowest: bool) -> _Choice:
        refuse_sparse_state(self._baseline)
        card = self._baseline.timeline.card
        assert card is not None
        if self._start[1].fits and not lowest:
            return self._start
        room = card.memory_bytes - card.context_bytes
        choice = None if lowest else self._search(room, lambda p: p.fits, lambda p: p.upper_bound_bytes)
        if choice is None and not self._lowest[1].fits:
            # Regions that no longer lower the peak may still shrink the reserve.
            near = (
                self._lowest[1].upper_bound_bytes <= room and self._mode is not OptimizationMode.CONSERVATIVE
            )
            if near and self._choice(self._default)[1].fits:
                return self._choice(self._default)
            wanted = (
                f"The {card.name}, with {format_bytes(room)} beside the context, has no room for the "
                "reserve and the upper bound of"
            )
            raise self._refusal(wanted, lambda proof: proof.fits)
        return choice or self._lowest

    def _like_every_block(self) -> _Choice:
        """Reach the peak that checkpointing every block gives, at the least cost."""
        if self._default.peak >= self._curve[0].peak:
            return self._start
        estimate = next((point for point in self._curve if point.peak <= self._default.peak), self._curve[-1])
        return self._no_worse_than_default(self._choice(estimate))

    @cached_property
    def _lowest(self) -> _Choice:
        choice = self._no_worse_than_default(self._choice(self._curve[-1]))
        if self._unpadded is None or self._mode is OptimizationMode.CONSERVATIVE:
            return choice
        return min(choice, self._choice(self._default), key=lambda each: _on_any_path(each[1]))

    def _no_worse_than_default(self, choice: _Choice) -> _Choice:
        """Guard against a proof that comes out well above its estimate."""
        choices = [self._start, choice]
        expected = self._default.peak + self._offset(self._start)
        if choice[1].peak_bytes > 1.005 * expected and self._mode is not OptimizationMode.CONSERVATIVE:
            choices.append(self._choice(self._default))
        return min(choices, key=lambda choice: choice[1].peak_bytes)

    def _search(
        self, limit: int, passes: Callable[[Proof], bool], needs: Callable[[Proof], int]
    ) -> _Choice | None:
        def trial(index: int) -> tuple[bool, int]:
            proof = self._choice(self._curve[index])[1]
            return passes(proof), needs(proof)

        offset = needs(self._start[1]) - self._curve[0].peak
        is_compiled = self._baseline.timeline.recording.is_compiled
        spare = int(_COMPILED_SPARE * limit) if is_compiled else 0
        index = first_within([point.peak for point in self._curve], limit, offset, trial, spare)
        choice = None if index is None else self._choice(self._curve[index])
        if is_compiled and self._mode is not OptimizationMode.CONSERVATIVE:
            self._progress("trying the compiler's own recomputation")
            choice = cheaper_of(choice, self._start, self._step, lambda proof: needs(proof) - limit, passes)
            self._proofs.update({choice[1].recipe: choice[1]} if choice else {})
        return choice

    def _choice(self, estimate: Estimate) -> _Choice:
        legal, spare_bytes = estimate.frontier.legal, partial(estimate.frontier.spare_bytes, estimate)
        recipe = legal.recipe(estimate.regions, [each.tune(spare_bytes) for each in legal.techniques])
        if recipe not in self._proofs:
            self._progress(f"proving a plan with {len(recipe.regions)} regions")
            proof = prove(self._step, recipe)
            if self._unpadded is not None and recipe.ranges():
                other = prove(self._unpadded, recipe).timeline
                other.recording.premise = _UNPADDED
                proof = replace(proof, alternatives=[*proof.alternatives, other])
            self._proofs[recipe] = proof
        return estimate, self._proofs[recipe]

    @staticmethod
    def _offset(choice: _Choice) -> int:
        """What the simulator leaves out: workspaces and the allocator's rounding."""
        return choice[1].peak_bytes - choice[0].peak

    def _refusal(self, wanted: str, passes: Callable[[Proof], bool]) -> BudgetError:
        self._progress("looking for a batch that fits")
        hints = [*self._legal.warnings, *logits_hints(self._lowest[1].timeline)]
        hints += [
            f"It is {format_bytes(other.peak_bytes)} {other.recording.premise}."
            for other in self._lowest[1].alternatives
            if other.recording.premise and other.peak_bytes > self._lowest[1].peak_bytes
        ][:1]
        if self._mode is OptimizationMode.CONSERVATIVE:
            hints.append("CONSERVATIVE recomputes no matmul; BALANCED may go lower.")
        return refusal(wanted, self._lowest[1], passes, self._step, hints)

    def _described(self, estimate: Estimate, proof: Proof, limit: int | None) -> Plan:
        warnings = [*proof.warnings, *self._legal.warnings]
        if estimate is self._curve[-1]:
            warnings += [proof.what_holds_the_peak(), *logits_hints(proof.timeline)]
        if limit is not None and proof.upper_bound_bytes > limit:
            warnings.append(
                "If every unknown size turns out badly, the peak is over the budget: "
                f"{format_bytes(proof.upper_bound_bytes)}."
            )
        if proof.timeline.recording.is_compiled:
            warnings.append("The figures are for compiled code. Uncompiled, the model may need more.")
        if self._config.use_offloading and self._step.card is None:
            warnings.append("Nothing is offloaded: on the CPU the tensors are on the host already.")
        offset = self._offset((estimate, proof))
        return Plan(
            peak_bytes=proof.peak_bytes,
            upper_bound_bytes=proof.upper_bound_bytes,
            baseline_peak_bytes=self._baseline.peak_bytes,
            budget_bytes=limit,
            extra_flops=estimate.extra_flops,
            slowdown=estimate.slowdown,
            host_bytes=proof.host_bytes,
            device=self._step.card.name if self._step.card else "cpu",
            mode=self._mode.value,
            model=type(self._step.model).__name__,
            fingerprint=fingerprint_of(self._step.model),
            regions=tuple(_described_region(estimate.frontier, each) for each in proof.recipe.regions),
            curve=tuple(CurvePoint(max(p.peak + offset, 0), p.extra_flops, p.slowdown) for p in self._curve),
            warnings=tuple(dict.fromkeys(warnings)),
            recipe=proof.recipe,
        )


def _described_region(frontier: ParetoFrontier, region: Region) -> PlannedRegion:
    text = "whole call"
    if region.nodes is not None:
        nodes = frontier.legal.graphs[region.module].nodes[slice(*region.nodes)]
        text = nodes[0].text if len(nodes) == 1 else f"{nodes[0].text} .. {nodes[-1].text}"
    saved, flops = frontier.worth(region)
    reason = "recomputes matmuls to reach the peak" if flops else "nearly free: recomputes no matmul"
    reason = "offloads what it saves to the host" if region.offload else reason
    return PlannedRegion(region.module, text, saved, flops, reason)


def _without_padding(step: Step) -> Step | None:
    """transformers drops a mask of ones, and blocks that were traced with a mask then leave their graphs."""
    batch, homes = step.example_input, (type(module).__module__ for module in step.model.modules())
    if not isinstance(batch, Mapping) or not any(home.startswith("transformers") for home in homes):
        return None
    masks = {
        name: torch.ones_like(mask)
        for name in ("attention_mask", "decoder_attention_mask")
        if isinstance(mask := batch.get(name), torch.Tensor)
        if mask.dim() == 2 and not mask.is_meta and not mask.all()
    }
    return step.replace(example_input={**batch, **masks}) if masks else None


def _on_any_path(proof: Proof) -> int:
    return max(timeline.peak_bytes for timeline in (proof.timeline, *proof.alternatives))


_GUIDED_TRIALS = 3
_FIRST_SPARE = 0.04  # of the limit. Each trial is a capture, and a finer step saves little time in training.
_COMPILED_SPARE = 0.02  # There a trial compiles, and regions save less than is estimated for eager code.


def first_within(
    estimates: Sequence[int],
    limit: int,
    offset: int,
    trial: Callable[[int], tuple[bool, int]],
    spare: int = 0,
) -> int | None:
    """Return the first index that passes, or None. Index 0 is known to fail, and estimates fall.

    `trial(index)` says whether a point passes, and how many bytes it turned out to need. That exceeds its
    estimate by about `offset`, which each trial corrects. A point may fail though it needs no more than
    the limit, as fragmentation makes it; the search then asks for more room to `spare`.
    """
    failed, passed, trials = 0, len(estimates), 0
    while failed + 1 < passed:
        index = next(
            (i for i, peak in enumerate(estimates) if peak + offset + spare <= limit), len(estimates) - 1
        )
        if index >= passed:
            break
        if trials >= _GUIDED_TRIALS:
            index = max(index, (failed + passed) // 2)
        index = max(index, failed + 1)
        passes, needed = trial(index)
        offset, trials = needed - estimates[index], trials + 1
        if passes:
            passed = index
        else:
            failed = index
            spare = max(2 * spare, int(_FIRST_SPARE * limit)) if needed <= limit else spare
    return passed if passed < len(estimates) else None
