"""For a compiled step, the compiler's own recomputation as a rival to the planner's regions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from fxmem.analysis.roofline import costs
from fxmem.capture.blocks import find_blocks
from fxmem.planning.pareto import Estimate
from fxmem.planning.recapture import Proof, prove
from fxmem.plans import CurvePoint, Plan
from fxmem.recipes import Recipe
from fxmem.rewrite.techniques.memory_budget import MemoryBudget
from fxmem.step import Step

_TRIALS = 3  # each compiles the model again
_GRAIN = 5  # percent

Choice = tuple[Estimate, Proof]


def cheaper_of(
    regions: Choice | None,
    start: Choice,
    step: Step,
    excess: Callable[[Proof], int],
    passes: Callable[[Proof], bool],
) -> Choice | None:
    """Return `regions`, or `start` under a memory budget that passes, whichever does less work.

    `excess` is by how much a proof is over the limit.
    """
    estimate, proof = start
    paths, found = ("", *find_blocks(step.model)), [regions] if regions else []
    percent, saved = 100, max(proof.timeline.peak_activation_bytes, 1)
    for trial in range(_TRIALS):
        percent -= max(100 * excess(proof) // saved, 0) + _GRAIN * (trial + 1)
        percent = max(percent // _GRAIN, 1) * _GRAIN
        techniques = (*start[1].recipe.techniques, MemoryBudget(paths, percent))
        proof = prove(step, replace(start[1].recipe, techniques=techniques))
        if passes(proof):
            found.append((estimate, proof))
        if passes(proof) or percent == _GRAIN:
            break
    return min(found, key=lambda choice: _work(choice[1])[1], default=None)


def with_compiled_costs(plan: Plan, start: Proof, proofs: Mapping[Recipe, Proof]) -> Plan:
    """Return the plan with the costs and the curve of its `proofs`. The estimates are for eager code."""
    flops, seconds = _work(start)
    points = {
        recipe: CurvePoint(proof.peak_bytes, max(more / flops - 1, 0), max(time / seconds - 1, 0))
        for recipe, proof in proofs.items()
        if proof is start or recipe != Recipe()
        for more, time in [_work(proof)]
    }
    own = points[plan.recipe]
    curve = [own]
    for point in sorted(points.values(), key=lambda each: (each.slowdown, each.peak_bytes)):
        if all(each.peak_bytes > point.peak_bytes or each.slowdown > point.slowdown for each in curve):
            curve.append(point)
    curve.sort(key=lambda each: -each.peak_bytes)
    return replace(plan, extra_flops=own.extra_flops, slowdown=own.slowdown, curve=tuple(curve))


def _work(proof: Proof) -> tuple[int, float]:
    found = costs(proof.timeline.recording.graph, proof.timeline.card)
    return max(sum(cost.flops for cost in found), 1), sum(cost.seconds for cost in found)
