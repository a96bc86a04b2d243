"""Say why a budget cannot be met, and what would meet it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from fxmem._utils.units import format_bytes
from fxmem.analysis.prediction import Prediction
from fxmem.analysis.samples import Verdict, check_step
from fxmem.budgets import format_budget
from fxmem.capture.batch import Batch
from fxmem.devices.catalogue import CARDS
from fxmem.errors import BudgetError, CaptureError, InputError
from fxmem.planning.micro_batches import with_gradient_cache
from fxmem.planning.recapture import Proof, prove
from fxmem.step import Step


def refuse_sparse_state(prediction: Prediction) -> None:
    if prediction.timeline.recording.has_sparse_state:
        raise BudgetError(
            "No budget holds: the momentum of a sparse gradient gains the rows of every batch. "
            "Give such tables momentum=0, Adagrad or SparseAdam.",
            prediction.peak_bytes,
        )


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
    accumulates = (options.step is None or trainer is not None) and options.training
    sizes = [size for size in range(1, batch) if batch % size == 0]

    def smaller(size: int) -> Step:
        if trainer is not None:
            return trainer.resized(step, size, effective // size)
        inputs, target = Batch(step.example_input, options.target).resized(size)
        steps = 1 if options.step else effective // size
        return step.replace(example_input=inputs, target=target, accumulation=steps)

    def largest(step_of: Callable[[int], Step]) -> tuple[int, Proof] | None:
        low, high, found = -1, len(sizes), None  # sizes[low] passes, and sizes[high] does not
        while low + 1 < high:
            middle = (low + high) // 2 if found else 0
            proof = prove(step_of(sizes[middle]), lowest.recipe)
            low, high, found = (middle, high, proof) if passes(proof) else (low, middle, found)
        return None if found is None else (sizes[low], found)

    try:
        found = largest(smaller)
        verdict = check_step(step) if found and accumulates and trainer is None else Verdict()
        cached = largest(functools.partial(with_gradient_cache, step, verdict.cut)) if verdict.cut else None
    except (CaptureError, InputError):
        return "A smaller batch may fit."  # the first dimension was not the batch
    if found is None and options.step is not None and trainer is None:
        return "A smaller batch may fit."  # the step may take sizes from elsewhere than its example
    if found is None:
        return (
            f"{'No smaller batch would fit' if sizes else 'The batch cannot be split'}: try smaller inputs, "
            "16-bit weights, an optimizer with less state, or fewer trainable parameters."
        )
    size, proof = cached or found
    fits = f"Batch {size} would fit ({format_bytes(proof.peak_bytes)})"
    if not accumulates or verdict.is_refused:
        return f"{fits}. {verdict.warning}".rstrip()
    if verdict.cut and not cached:
        return f"{fits}. Accumulation would not: the loss mixes samples, and takes all of their outputs."
    return (
        f"{fits}; {effective // size} accumulation steps keep the effective batch. {verdict.warning}".rstrip()
    )
