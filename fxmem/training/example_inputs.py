"""Real calls as example inputs, and their sizes."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from fxmem._utils.pytree import map_tensors, named_tensors
from fxmem.capture.assumed_loss import AssumedLoss
from fxmem.capture.stages.plain import autocast_for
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


def with_own_step(options: StepOptions) -> StepOptions:
    """Return the built-in loop as a `step`, which can make any call."""

    def step(model: Any, call: Any, optimizer: Any) -> Any:
        loss_of: Any = options.loss or AssumedLoss()
        for _ in range(min(options.accumulation, 2)):
            with autocast_for(model, options.autocast):
                output = model(*call[0], **call[1])
                loss = loss_of(output) if options.target is None else loss_of(output, options.target)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return (output, loss) if options.keep_output else loss

    return dataclasses.replace(options, step=step, loss=None, target=None)


def resized(target: Any, before: Shapes, now: Shapes) -> Any:
    """Return a target for a batch of another size: each size that the batches had changes as they did."""
    return with_shapes(target, grown_like(shapes_of(target), before, now))


def grown_like(shapes: Shapes, before: Shapes, now: Shapes) -> Shapes:
    sizes: dict[int, int] = {}
    for old, new in zip(before, now, strict=False):
        for pair in (*zip(old, new, strict=False), (math.prod(old[:2]), math.prod(new[:2]))):
            sizes.setdefault(*pair)
    return tuple(tuple(sizes.get(size, size) for size in shape) for shape in shapes)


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
