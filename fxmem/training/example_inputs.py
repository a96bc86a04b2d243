"""Real calls as example inputs, their sizes, and a loss for a loop that cannot be seen."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import PackedSequence

from fxmem._utils.pytree import map_tensors, named_tensors, taking_gradients
from fxmem.step import StepOptions

Shapes = tuple[tuple[int, ...], ...]


def shapes_of(batch: Any) -> Shapes:
    return tuple((t.numel(),) if t.is_nested else tuple(t.shape) for t in named_tensors(batch).values())


def as_example(forward: Any, args: Any, kwargs: Any) -> Any:
    """Return a call as an example input, which has only positional or only keyword arguments."""
    if not kwargs:
        return tuple(args)
    parameters = list(inspect.signature(forward).parameters.values())[: len(args)]
    if len(parameters) == len(args) and all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
        return {**{p.name: value for p, value in zip(parameters, args, strict=True)}, **kwargs}
    return MixedCall((args, kwargs))


class MixedCall(tuple[Any, ...]):
    """Positional arguments that have no names, and keyword arguments."""


def with_own_step(example: MixedCall, options: StepOptions) -> StepOptions:
    """Return the built-in loop as a `step`, which can make any call."""
    loss_of: Any = options.loss

    def step(model: Any, call: Any, optimizer: Any) -> Any:
        device = next(model.parameters()).device.type
        for _ in range(min(options.accumulation, 2)):
            with torch.autocast(device, options.autocast, enabled=options.autocast is not None):
                output = model(*call[0], **call[1])
                loss = loss_of(output) if options.target is None else loss_of(output, options.target)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return (output, loss) if options.keep_output else loss

    return dataclasses.replace(options, step=step, loss=None, target=None)


def resized(target: Any, before: Shapes, now: Shapes) -> Any:
    """Return a target for a batch of another size: each size that the batches had changes as they did."""
    sizes: dict[int, int] = {}
    for old, new in zip(before, now, strict=False):
        for pair in (*zip(old, new, strict=False), (math.prod(old[:2]), math.prod(new[:2]))):
            sizes.setdefault(*pair)

    return map_tensors(lambda t: _tiled(t, [sizes.get(size, size) for size in t.shape]), target, _is_packed)


def with_shapes(batch: Any, shapes: Shapes) -> Any:
    """Return a batch like this one, whose tensors repeat their contents up to the given shapes."""
    wanted = {id(tensor): shape for tensor, shape in zip(named_tensors(batch).values(), shapes, strict=True)}
    return map_tensors(lambda tensor: _tiled(tensor, wanted[id(tensor)]), batch, _is_packed)


def _is_packed(item: Any) -> bool:
    return isinstance(item, PackedSequence)


def _tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if tensor.is_nested or tensor.layout is not torch.strided or tuple(shape) == tensor.shape:
        return tensor
    result = tensor.detach()
    for dim, (size, wanted) in enumerate(zip(tensor.shape, shape, strict=True)):
        if size and wanted != size:
            result = result.index_select(dim, torch.arange(wanted, device=tensor.device) % size)
    return result.requires_grad_(tensor.requires_grad)


class AssumedLoss:
    """The output's own loss if it has one; else cross-entropy on its largest tensor."""

    __slots__ = ("labels", "was_needed")  # so a sandbox does not undo what it has learnt

    def __init__(self) -> None:
        self.was_needed = False
        self.labels: tuple[int, ...] | None = None  # the shape of the target that the loop would hold

    def __call__(self, output: Any, target: torch.Tensor | None = None) -> torch.Tensor:
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(own, torch.Tensor):
            return own if own.numel() == 1 else own.mean()
        if isinstance(output, torch.Tensor) and output.numel() == 1:
            return output
        tensors = [t.real if t.is_complex() else t for t in taking_gradients(output)]
        self.was_needed = True
        if not tensors:
            raise ValueError("the output has no tensor that depends on a trainable parameter. Pass loss=.")
        if scalars := [tensor for tensor in tensors if tensor.dim() == 0]:
            return sum(scalars[1:], scalars[0])
        main = getattr(output, "logits", None)
        main = main if isinstance(main, torch.Tensor) else max(tensors, key=torch.Tensor.numel)
        logits = main.flatten(0, 1) if main.dim() == 3 else main  # tokens have their classes last
        self.labels = (len(logits), *logits.shape[2:]) if logits.dim() > 1 else ()
        if target is None or target.shape != self.labels:
            target = logits.new_zeros(self.labels, dtype=torch.long)
        others = () if hasattr(output, "logits") else (t.sum() for t in tensors if t is not main)
        return sum(others, F.cross_entropy(logits, target))
