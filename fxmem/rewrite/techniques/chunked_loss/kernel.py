"""Cross-entropy over a formula's logits, of which only a chunk of rows exists at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxmem._torch import autograd as private
from fxmem.capture.repeats.parts import for_each_alike
from fxmem.rewrite.techniques.chunked_loss.formulas import Formula, Gradients, Step, evaluate, wide


class Criterion(NamedTuple):
    """The plain arguments of `F.cross_entropy`."""

    ignore_index: int
    reduction: str
    label_smoothing: float


class Job(NamedTuple):
    """All of a loss but its tensors."""

    steps: tuple[Step, ...]
    criterion: Criterion
    chunk_rows: int


class Footprint(NamedTuple):
    """About what a chunked reduction takes, for those who see only its node, as its `fxmem_footprint`."""

    held_bytes: int  # from forward to backward, besides its saved tensors
    working_bytes: int  # besides the gradients that it returns
    is_cross_entropy: bool


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * wide(tensor.dtype).itemsize for tensor in tensors)


def sweep(
    job: Job, wanted: Sequence[bool], tensors: Sequence[Any], gradient: torch.Tensor | None
) -> tuple[torch.Tensor, list[Any] | None]:
    """Return the loss and, given its gradient, those of the wanted operands.

    `tensors` are the labels, the class weights and the formula's operands.
    """
    with private.without_autocast():
        rows = _Sweep(job, wanted, tensors)
        losses, gradients = rows.run(gradient)
        return losses if job.criterion.reduction == "none" else rows.averaged(losses.sum()), gradients


def chunked_cross_entropy(
    formula: Formula,
    target: torch.Tensor,
    class_weights: torch.Tensor | None,
    criterion: Criterion,
    chunk_rows: int,
    run: Callable[..., Any] = sweep,
) -> torch.Tensor:
    """Return the loss, in at least float32, of a formula with one row for each element of `target`."""
    formula = formula.with_rows(lambda hidden: hidden.reshape(-1, hidden.shape[-1]))
    job = Job(formula.steps, criterion, chunk_rows)
    loss = _ChunkedCrossEntropy.apply(job, run, target.reshape(-1), class_weights, *formula.tensors)
    return loss.view(target.shape) if criterion.reduction == "none" else loss


def dense_gradients(
    formula: Any, finish: Callable[[Any], torch.Tensor], gradient: torch.Tensor
) -> list[torch.Tensor | None]:
    """Return the gradients of `finish(all logits)` by autograd, differentiable if gradients are on."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), private.without_autocast():
        # Through aliases: a tied weight is also reached by way of the hidden states, which is not our part.
        aliases = [t.view_as(t) if t is not None and t.requires_grad else t for t in formula.tensors]
        result = finish(formula.with_tensors(aliases).dense())
        wanted = [t for t in aliases if t is not None and t.requires_grad]
        found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=again, allow_unused=True))
    return [next(found) if t is not None and t.requires_grad else None for t in aliases]


class _ChunkedCrossEntropy(torch.autograd.Function):
    """A scalar loss's gradients are known up to a factor in forward, so they are made there, while each
    chunk of logits exists. The first backward scales them and gives them away; any other makes the logits
    again."""

    @staticmethod
    def forward(ctx: Any, job: Job, run: Callable[..., Any], *tensors: Any) -> torch.Tensor:
        ctx.steps, ctx.criterion = job.steps, job.criterion
        ctx.run = functools.partial(run, job, ctx.needs_input_grad[4:])
        ctx.save_for_backward(*tensors)
        # float16 gradients underflow without the loss scale, which only backward is told.
        early = job.criterion.reduction != "none" and all(step.dtype != torch.float16 for step in job.steps)
        early = early and any(ctx.needs_input_grad)
        if run is sweep:
            logits = min(job.chunk_rows, len(tensors[0])) * len(tensors[3])
            size = sum({step.dtype.itemsize for step in job.steps} | {wide(job.steps[-1].dtype).itemsize})
            graded = [t for t, want in zip(tensors, ctx.needs_input_grad[2:], strict=True) if want]
            narrow = total_bytes(t for t in graded if t.dtype != wide(t.dtype))
            ctx.fxmem_footprint = Footprint(total_bytes(graded) * early, logits * size + narrow, True)
        one = tensors[0].new_ones((), dtype=wide(job.steps[-1].dtype)) if early else None
        loss, ctx.gradients = ctx.run(tensors, one)
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        tensors = target, class_weights, *operands = ctx.saved_tensors
        totals, ctx.gradients = ctx.gradients, None
        if torch.is_grad_enabled():

            def finish(logits: torch.Tensor) -> torch.Tensor:
                weights = None if class_weights is None else class_weights.to(gradient.dtype)
                return F.cross_entropy(logits.to(gradient.dtype), target, weights, **ctx.criterion._asdict())

            return (None,) * 4 + tuple(dense_gradients(Formula(ctx.steps, tuple(operands)), finish, gradient))
        with private.without_autocast():
            if totals is None:
                _, totals = ctx.run(tensors, gradient)
            else:
                # With every label ignored the factor may be 1/0, and the gradients are still zero.
                factor = gradient.masked_fill((target == ctx.criterion.ignore_index).all(), 0)
                totals = [None if total is None else total.mul_(factor) for total in totals]
            assert totals is not None
            results = [
                t if t is None else t.to(operand.dtype) for t, operand in zip(totals, operands, strict=True)
            ]
        return (None,) * 4 + tuple(results)


class _Sweep:
    """One pass over the rows. With smoothing e, class weights w and C classes, a row with label t loses

        -(1 - e) w[t] log p[t] - sum(e / C * w * log p)

    so it has one weight on its label, and one, the spread, on every class.
    """

    def __init__(self, job: Job, wanted: Sequence[bool], tensors: Sequence[Any]) -> None:
        target, class_weights, *operands = tensors
        self.formula = Formula(job.steps, tuple(operands))
        self.wanted, self.chunk_rows = wanted, job.chunk_rows
        self.is_mean = job.criterion.reduction == "mean"
        self.dtype = wide(self.formula.dtype)
        self.ignored = (target == job.criterion.ignore_index).unsqueeze(1)
        self.labels = target.unsqueeze(1).masked_fill(self.ignored, 0)
        smoothing, classes = job.criterion.label_smoothing, self.formula.classes
        if class_weights is None:
            weights = target.new_ones((), dtype=self.dtype).expand(classes)
        else:
            weights = class_weights.to(self.dtype)
        # `gather` rejects a label that is out of range, a negative one too.
        self.counted = weights.gather(0, self.labels.squeeze(1)).unsqueeze(1).masked_fill_(self.ignored, 0)
        self.on_label = self.counted * (1 - smoothing)
        self.spread = weights * (smoothing / classes) if smoothing else None
        self.mass = self.on_label if self.spread is None else self.on_label + self.spread.sum()

    def averaged(self, value: torch.Tensor) -> torch.Tensor:
        return value / self.counted.sum() if self.is_mean else value

    def run(self, gradient: torch.Tensor | None) -> tuple[torch.Tensor, list[Any] | None]:
        """Return each row's loss and, given the gradient of the result, those of the formula's tensors."""
        gradients = factors = None
        if gradient is not None:
            gradients = Gradients(self.formula, self.wanted)
            factors = (
                self.averaged(gradient).reshape(-1, 1).expand_as(self.counted).masked_fill(self.ignored, 0)
            )
        formula = self.formula.with_cast_weights()
        losses = torch.empty_like(self.counted)
        chunks = [slice(start, start + self.chunk_rows) for start in range(0, len(losses), self.chunk_rows)]
        for_each_alike(
            lambda rows: self._run_chunk(formula, rows, losses, factors, gradients), chunks, losses
        )
        return losses.masked_fill_(self.ignored, 0).squeeze(1), gradients.totals if gradients else None

    def _run_chunk(
        self, formula: Formula, rows: slice, losses: torch.Tensor, factors: Any, gradients: Gradients | None
    ) -> None:
        """The logits become their own gradient in place."""
        chunk = formula.with_rows(lambda hidden: hidden[rows])
        values, saved = evaluate(chunk, self.dtype)
        labels, on_label, mass = self.labels[rows], self.on_label[rows], self.mass[rows]
        values.sub_(values.amax(1, keepdim=True))
        reward = values.gather(1, labels).mul_(on_label)
        if self.spread is not None:
            reward.add_(torch.mv(values, self.spread).unsqueeze(1))
        total = values.exp_().sum(1, keepdim=True)
        losses[rows].copy_(total.log().mul_(mass).sub_(reward))
        if gradients is None:
            return
        factor = factors[rows]
        values.mul_((factor * mass).div_(total))
        values.scatter_add_(1, labels, (factor * on_label).neg_())
        if self.spread is not None:
            values.addcmul_(factor, self.spread, value=-1)
        stack = [values]
        del values
        gradients.add(chunk, rows, saved, stack)
