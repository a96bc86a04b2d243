"""Say why a budget cannot be met, and what would meet it."""

from __future__ import annotations

from collections.abc import Callable

from fxmem._utils.units import format_bytes
from fxmem.analysis.samples import check_step
from fxmem.budgets import format_budget
from fxmem.capture.batch import Batch
from fxmem.devices.catalogue import CARDS
from fxmem.errors import BudgetError, CaptureError, InputError
from fxmem.planning.recapture import Proof, prove
from fxmem.step import Step


def refusal(
    wanted: str,
    lowest: Proof,
    passes: Callable[[Proof], bool],
    step: Step,
    hints: list[str],
) -> BudgetError:
    """Return the error for a target, described by `wanted`, that even the lowest plan misses."""
    enough = f'"{format_budget(lowest.safe_bytes)}"'
    lines = [
        f"{wanted} the lowest peak found, {format_bytes(lowest.peak_bytes)} (budget={enough}).",
        lowest.what_holds_the_peak(),
        *hints,
        _smaller_batch(lowest, passes, step),
    ]
    card = step.card
    if card is not None and not lowest.fits:
        if not step.options.expandable_segments and lowest.fits_with_expandable_segments():
            lines.append(
                "It fits the GPU with less fragmentation: pass expandable_segments=True, and train with "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )
        roomy = [
            c for c in CARDS.values() if c.memory_bytes - c.context_bytes >= lowest.reserved_upper_bound_bytes
        ]
        larger = min(
            (c for c in roomy if c.memory_bytes > card.memory_bytes),
            key=lambda c: c.memory_bytes,
            default=None,
        )
        lines.append(f"The {larger.name} is the smallest known GPU with room for it." if larger else "")
    return BudgetError("\n  ".join(filter(None, lines)), lowest.safe_bytes)


def _smaller_batch(
    lowest: Proof,
    passes: Callable[[Proof], bool],
    step: Step,
) -> str:
    """Find the fewest equal micro-batches that pass, taking the first dimension to be the batch."""
    options, trainer = step.options, step.trainer
    try:
        batch = trainer.batch_size if trainer else Batch(step.example_input, options.target).size
    except InputError:
        return "A smaller batch may fit."
    effective = (trainer or options).accumulation * batch

    def attempt(size: int) -> Proof:
        if trainer is not None:
            return prove(trainer.resized(step, size, effective // size), lowest.recipe)
        inputs, target = Batch(step.example_input, options.target).resized(size)
        steps = 1 if options.step else effective // size
        return prove(step.replace(example_input=inputs, target=target, accumulation=steps), lowest.recipe)

    sizes = [size for size in range(1, batch) if batch % size == 0]
    low, high, found = -1, len(sizes), None  # sizes[low] passes, and sizes[high] does not
    try:
        while low + 1 < high:
            middle = (low + high) // 2 if found else 0
            proof = attempt(sizes[middle])
            low, high, found = (middle, high, proof) if passes(proof) else (low, middle, found)
    except (CaptureError, InputError):
        return "A smaller batch may fit."  # the first dimension was not the batch
    if found is None:
        return (
            f"{'No smaller batch would fit' if sizes else 'The batch cannot be split'}: try smaller inputs, "
            "16-bit weights, an optimizer with less state, or fewer trainable parameters."
        )
    fits = f"Batch {sizes[low]} would fit ({format_bytes(found.peak_bytes)})"
    if (options.step and trainer is None) or not options.training:  # no accumulation was simulated
        return f"{fits}."
    steps, warning = effective // sizes[low], "" if trainer else check_step(step).warning
    return f"{fits}; {steps} accumulation steps keep the effective batch. {warning}".rstrip()
