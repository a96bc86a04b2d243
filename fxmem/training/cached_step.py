"""`accumulate`'s step for a loss that mixes samples, under DDP and within a wrapped model's budget."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fxmem._utils.pytree import map_leaves, map_tensors, named_tensors
from fxmem.analysis.samples import loss_of
from fxmem.analysis.samples.cut import WHOLE_MODEL, Cut, intercepted
from fxmem.capture.batch import Batch
from fxmem.capture.train_loop import as_call
from fxmem.errors import InputError
from fxmem.planning.micro_batches import with_gradient_cache
from fxmem.rewrite.checkpoint.gradient_cache import GradientCache
from fxmem.step import Step
from fxmem.training.loss_weights import Part, Ranks, tensors_by_name
from fxmem.training.model_patch import RUNNING, patch_of

_ONE_BATCH = "Pass one padded batch and micro_batch=."


class CachedStep:
    """`whole` is the batch that `parts` were cut from, if there is one."""

    def __init__(
        self,
        model: nn.Module,
        cut: Cut,
        parts: list[Part],
        whole: Part | None,
        dim: int,
        loss: Callable[..., torch.Tensor] | None,
        autocast: torch.dtype | None,
    ) -> None:
        self._model, self._plain, self._cut, self._parts, self._dim = model, unwrapped(model), cut, parts, dim
        self._loss, self._autocast = loss, autocast
        self._device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        self._sizes = [Batch(*part, dim).size for part in parts]
        self._inputs, self._target = whole or _joined(parts, dim, cut)

    def run(self, ranks: Ranks, backward: Callable[[torch.Tensor], Any]) -> torch.Tensor:
        cache, plain, dtype = GradientCache(self._cut, self._sizes), self._plain, self._autocast
        with self._planned(ranks):
            with ranks.syncing(False), cache.inside(plain):
                with torch.autocast(self._device.type, dtype) if dtype else contextlib.nullcontext():
                    if self._cut.whole_model:
                        output = cache.whole_model(plain, lambda index: self._call(self._parts[index][0]))
                    else:
                        output = self._call(self._inputs)
                    value = loss_of(output, self._loss, moved(self._target, self._device))
                del output
                backward(value)
            if plain is not self._model:
                _instead_of_forward(self._model, lambda: _NoGradient.apply(*plain.parameters())).backward()
        return value.detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32))

    def _call(self, inputs: Any) -> Any:
        args, kwargs = as_call(moved(inputs, self._device))
        return self._model(*args, **kwargs)

    @contextlib.contextmanager
    def _planned(self, ranks: Ranks) -> Iterator[None]:
        """A wrapped model is planned for the step as a whole, whose calls it could not follow."""
        if (patch := patch_of(self._plain)) is None:
            yield
            return
        scope, outer = patch.scopes[-1], RUNNING.scope
        largest = max(self._parts, key=lambda part: sum(t.numel() for t in tensors_by_name(part).values()))
        kind = frozenset(self._cut.splits), sum(self._sizes), max(self._sizes), self._autocast

        def describe(step: Step) -> tuple[Step, Step]:
            inputs, target = self._inputs, self._target
            if inputs is None:
                inputs, target = Batch(*largest, self._dim).resized(sum(self._sizes))
            autocast = self._autocast or step.options.autocast
            step = step.replace(example_input=inputs, target=target, loss=self._loss, autocast=autocast)
            call = step.replace(example_input=largest[0], target=largest[1])
            return with_gradient_cache(step, self._cut, max(self._sizes), self._dim), call

        with ranks.syncing(False):
            _instead_of_forward(
                self._model, lambda: scope.plan_described(self._plain, kind, largest, describe)
            )
        scope.is_described, RUNNING.scope = True, scope
        try:
            yield
        finally:
            scope.is_described, RUNNING.scope = False, outer


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def _joined(parts: list[Part], dim: int, cut: Cut) -> Part:
    """Return a list of micro-batches as one batch. Its input is needed only if the model itself mixes."""
    batches = [Batch(*part, dim) for part in parts]
    owners = {name: along for batch in batches for name, (along, _) in batch.owners().items()}
    tensors = [tensors_by_name(part) for part in parts]

    def join(leaf: Any, name: str) -> Any:
        if isinstance(leaf, list) or owners.get(name, 0) is None:
            raise InputError(
                f"{name} holds a list, which fxmem cannot join for a loss on all samples. {_ONE_BATCH}"
            )
        try:
            return torch.cat([each[name] for each in tensors], owners[name] or 0) if name in owners else leaf
        except (RuntimeError, KeyError):
            raise InputError(f"{name} differs in shape between the micro-batches. {_ONE_BATCH}") from None

    def is_samples(item: Any) -> bool:
        return type(item) is list and len(item) == batches[0].size and not named_tensors(item)

    inputs = None if cut.whole_model else map_leaves(join, parts[0][0], "inputs", is_samples)
    return inputs, map_leaves(join, parts[0][1], "target", is_samples)


def _instead_of_forward(model: nn.Module, function: Callable[[], Any]) -> Any:
    """Call a function where DistributedDataParallel, if the model is one, would call its module."""
    with intercepted(unwrapped(model), [WHOLE_MODEL], lambda *_: function()):
        return model(None)


class _NoGradient(torch.autograd.Function):
    """Its backward reaches each parameter once and adds nothing, so DDP reduces what is there."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.parameters = parameters
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        gradients = (each.grad if each.requires_grad else None for each in ctx.parameters)
        return tuple(None if g is None or g.is_sparse else g.new_zeros(()).expand_as(g) for g in gradients)


def moved(part: Any, device: torch.device) -> Any:
    """Move a micro-batch that is all on the host to the model, so that the rest of the batch stays there."""
    if device.type == "cpu" or not all(tensor.is_cpu for tensor in named_tensors(part, "").values()):
        return part
    return map_tensors(lambda tensor: tensor.to(device), part)
