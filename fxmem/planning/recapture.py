"""The proof of a plan: a capture of the model that it gives."""

from __future__ import annotations

from dataclasses import dataclass

from fxmem._utils.units import format_bytes
from fxmem.analysis import Prediction, predict
from fxmem.capture.repeats.parts import copying_parts
from fxmem.graph import Phase
from fxmem.recipes import Recipe
from fxmem.rewrite import apply
from fxmem.rewrite.forwards import Forward
from fxmem.rewrite.graph_module import rewrite_of
from fxmem.rewrite.techniques import pinned_pages
from fxmem.step import Step

_PHASES = {
    Phase.FORWARD: "in forward",
    Phase.LOSS: "in the loss",
    Phase.BACKWARD: "in backward",
    Phase.OPTIMIZER: "in the optimizer's step",
}


@dataclass(frozen=True, kw_only=True)
class Proof(Prediction):
    """What `analyze` would say of the rewritten model."""

    recipe: Recipe
    warnings: list[str]
    host_bytes: int  # pinned for what is offloaded

    def what_holds_the_peak(self) -> str:
        timeline = self.timeline
        operation = timeline.operations[timeline.peak_index]
        in_optimizer = timeline.phase_peaks.get(Phase.OPTIMIZER.value, 0)
        if operation.phase is not Phase.OPTIMIZER and in_optimizer > 0.99 * self.peak_bytes:
            return f"The optimizer's step needs {format_bytes(in_optimizer)} whatever is recomputed."
        module = f" ({operation.site.module})" if operation.site.module else ""
        parts = sorted(timeline.breakdown.items(), key=lambda part: -part[1])
        listed = ", ".join(
            f"{key} {format_bytes(size)}" for key, size in parts if size > self.peak_bytes // 100
        )
        return (
            f"The peak is {_PHASES[operation.phase]}{module}, where recomputation cannot lower it: {listed}."
        )


def prove(step: Step, recipe: Recipe) -> Proof:
    return copying_parts(lambda: _prove(step, recipe))


def _prove(step: Step, recipe: Recipe) -> Proof:
    rewritten = apply(step.model, recipe)
    for module in rewritten.modules():  # the proof counts what a declined call takes
        if isinstance(forward := vars(module).get("forward"), Forward):
            forward.warns = False
    with pinned_pages.counting() as pinned:
        found = predict(step.replace(model=rewritten))
    warnings = [*rewrite_of(rewritten).warnings, *found.timeline.warnings]
    return Proof(
        found.timeline,
        found.alternatives,
        found.parallel,
        recipe=recipe,
        warnings=warnings,
        host_bytes=pinned.host_bytes,
    )
