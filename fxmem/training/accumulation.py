"""`accumulate`: the gradient of a batch, from micro-batches."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from fxmem._utils.pytree import map_tensors
from fxmem._utils.units import parse_dtype
from fxmem.analysis.samples import Verdict, check_samples, loss_of, signature
from fxmem.capture.batch import Batch
from fxmem.capture.loss_reduction import LossWatcher
from fxmem.capture.stack_trace import naming_the_line
from fxmem.capture.train_loop import as_call, check_model
from fxmem.devices.catalogue import resolve_device
from fxmem.errors import InputError
from fxmem.step import Step, StepOptions
from fxmem.training import planning_copy
from fxmem.training.cached_step import CachedStep, moved, unwrapped
from fxmem.training.loss_weights import SAY_HOW, Declared, Observed, Part, Ranks, tensors_by_name
from fxmem.training.model_patch import patch_of

_MOST_VERDICTS = 64  # for one model
_VERDICTS: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Verdict]] = weakref.WeakKeyDictionary()


def accumulate(
    model: nn.Module,
    batch: Any,
    *,
    micro_batch: int | None = None,
    loss: Callable[..., torch.Tensor] | None = None,
    target: Any = None,
    mean_over: str | Callable[[Any, Any], Any] | None = None,
    per_micro_batch: Literal["batch_norm", "anything"] | None = None,
    batch_dim: int | None = None,
    autocast: torch.dtype | str | None = None,
    backward: Callable[[torch.Tensor], Any] | None = None,
) -> torch.Tensor:
    """Add the whole batch's gradient to `.grad`, `micro_batch` samples at a time, and return its loss.

    With no `micro_batch`, `batch` and `target` are lists of micro-batches. Each term of the loss is weighted
    by its share of what it is a mean over: samples, or labels that are not ignored. A loss that fxmem cannot
    read is refused until `mean_over` says how to weight it. A loss that mixes samples, as a contrastive one
    does, runs once on the cached outputs of all micro-batches, which then run again. A model that mixes them
    is refused before anything changes, unless `per_micro_batch` says what may see one micro-batch at a time.

    >>> import torch.nn.functional as F
    >>> model, x, y = nn.Linear(8, 3), torch.randn(10, 8), torch.tensor([0, 1, 2, -100, -100] * 2)
    >>> loss = accumulate(model, x, micro_batch=4, loss=F.cross_entropy, target=y)
    >>> (whole,) = torch.autograd.grad(F.cross_entropy(model(x), y), model.weight)
    >>> torch.allclose(model.weight.grad, whole, atol=1e-6)
    True
    """
    with naming_the_line(), contextlib.ExitStack() as stack:
        check_model(model)
        _check(loss, target, mean_over, per_micro_batch, backward)
        dtype = None if autocast is None else parse_dtype(autocast, "autocast")
        parts, sizes = _micro_batches(batch, target, micro_batch, batch_dim, mean_over)
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        ranks, verdict = Ranks(model, device, len(parts)), Verdict()
        has_graph = any(tensor.grad_fn for tensor in tensors_by_name((batch, target)).values())
        if has_graph and len(parts) > 1 and not ranks.groups:  # ranks would not reduce a later backward
            batch, target = stack.enter_context(_cut_off((batch, target)))
            parts, sizes = _micro_batches(batch, target, micro_batch, batch_dim, mean_over)
        if (len(parts) > 1 or ranks.groups) and per_micro_batch != "anything":  # all ranks go one way
            example = (batch, target) if micro_batch else parts[0]
            step = StepOptions(loss=loss, optimizer=None, autocast=dtype)
            verdict = _verdict(model, example, batch_dim or 0, sum(sizes), step)
            if len(parts) > 1:
                _refuse(verdict, model, mean_over, per_micro_batch, batch_dim)

        if verdict.cut is not None:
            whole = (batch, target) if micro_batch else None
            cached = CachedStep(model, verdict.cut, parts, whole, batch_dim or 0, loss, dtype)
            return cached.run(ranks, backward or torch.Tensor.backward)
        if len(parts) == 1 and not ranks.groups:
            mean_over = "nothing"
        weigher = Declared(parts, sizes, mean_over, ranks) if mean_over else Observed(parts, sizes, ranks)

        for turn, index in enumerate(weigher.order):
            inputs, labels = moved(parts[index], device)
            args, kwargs = as_call(inputs)
            with ranks.syncing(turn == len(parts) - 1):
                casts = torch.autocast(device.type, dtype) if dtype else contextlib.nullcontext()
                with casts, LossWatcher(tensors_by_name((inputs, labels))) as watcher:
                    value = loss_of(model(*args, **kwargs), loss, labels)
                (backward or torch.Tensor.backward)(weigher.weighted(index, value, watcher))
            del value, inputs, labels, args, kwargs
        return weigher.total()


@contextlib.contextmanager
def _cut_off(whole: Part) -> Iterator[Part]:
    """Detach a batch from the graph that made it, whose backward then runs once, after all micro-batches."""
    leaves = {t: t.detach().requires_grad_() for t in tensors_by_name(whole).values() if t.grad_fn}
    yield map_tensors(lambda tensor: leaves.get(tensor, tensor), whole)
    if gradients := {tensor: leaf.grad for tensor, leaf in leaves.items() if leaf.grad is not None}:
        torch.autograd.backward(list(gradients), list(gradients.values()))


def _check(loss: Any, target: Any, mean_over: Any, per_micro_batch: Any, backward: Any) -> None:
    for name, function in (("loss", loss), ("backward", backward)):
        if function is not None and (isinstance(function, type) or not callable(function)):
            raise InputError(
                f"{name}= must be a function or an instance that can be called, not {function!r}."
            )
    if target is not None and loss is None:
        raise InputError("target= needs the loss= that takes it.")
    if not (callable(mean_over) or mean_over is None or mean_over in ("samples", "nothing")):
        raise InputError(f"mean_over={mean_over!r} is not known. {SAY_HOW}")
    if per_micro_batch not in (None, "batch_norm", "anything"):
        raise InputError(f'per_micro_batch={per_micro_batch!r} must be "batch_norm", "anything" or None.')
    if not torch.is_grad_enabled():
        raise InputError("accumulate was called with gradients off.")


def _micro_batches(
    batch: Any, target: Any, size: Any, dim: int | None, mean_over: Any
) -> tuple[list[Part], list[int]]:
    """Return the micro-batches, and how many samples each has."""
    if size is not None:
        if type(size) is not int or size < 1:
            raise InputError(f"micro_batch={size!r} must be a whole number, 1 or more.")
        whole = Batch(batch, target, dim or 0)
        spans = [(start, min(start + size, whole.size)) for start in range(0, whole.size, size)]
        return [whole.part(*span) for span in spans], [stop - start for start, stop in spans]
    if not isinstance(batch, list) or not batch:
        raise InputError(
            "Pass micro_batch=, the number of samples to run at once, or a list of micro-batches."
        )
    if target is not None and not (isinstance(target, list) and len(target) == len(batch)):
        raise InputError(f"With a list of {len(batch)} micro-batches, target= must be a list of as many.")
    parts = list(zip(batch, target or [None] * len(batch), strict=True))
    needs_sizes = mean_over is None or mean_over == "samples"
    return parts, [Batch(*part, dim or 0).size if needs_sizes else 1 for part in parts]


def _verdict(model: nn.Module, example: Part, dim: int, size: int, step: StepOptions) -> Verdict:
    """Judge the step once for each kind of batch, and again if a switch of the model or loss changes."""
    try:
        batch = Batch(*example, dim)
    except InputError as error:
        return Verdict(str(error))
    known = _VERDICTS.setdefault(model, {})
    key = signature(model, step.loss, batch.part(0, 1)), dim, size.bit_length(), tuple(batch.unchanged)
    if key not in known:
        if len(known) == _MOST_VERDICTS:
            known.clear()
        plain = unwrapped(model)
        subject = planning_copy.PlanningCopy(plain, None, step)
        is_sharded = any(hasattr(p, "device_mesh") for p in plain.parameters())
        if patch_of(plain) is not None or is_sharded:
            subject = planning_copy.of_example(plain, None, step)
        on_cpu = Step(subject.model, None, step, None)
        device = on_cpu.device()
        placed = on_cpu.replace(device=device, card=resolve_device(device or "cpu"))
        with planning_copy.unnoticed(subject):
            known[key] = check_samples(placed, batch, size, as_it_is=True)
        if is_sharded or hasattr(model, "sharding_strategy"):  # its weights come and go with its calls
            known[key] = dataclasses.replace(known[key], cut=None)
    return known[key]


def _refuse(verdict: Verdict, model: nn.Module, mean_over: Any, allowed: Any, dim: int | None) -> None:
    if verdict.is_refused:
        is_sequence_first = not dim and any(getattr(m, "batch_first", None) is False for m in model.modules())
        raise InputError(
            f"Micro-batches may not give the whole batch's gradient. {verdict.mixing}\n"
            + "If the batch's first dimension is the sequence, pass batch_dim=1. " * is_sequence_first
            + 'Pass per_micro_batch="anything" to take each micro-batch as a batch of its own.'
        )
    if verdict.batch_norm and allowed is None:
        raise InputError(
            f"Micro-batches would not give the whole batch's gradient. {verdict.batch_norm}\n"
            'Pass per_micro_batch="batch_norm" to let BatchNorm take them from each micro-batch, '
            "or put it in eval mode."
        )
    if verdict.weighting and mean_over is None:
        raise InputError(f"{verdict.weighting} {SAY_HOW}")
