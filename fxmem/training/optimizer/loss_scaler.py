"""Dynamic loss scaling inside `backward()`, so that float16 gradients neither underflow nor show scaled.

The scale enters at the root of backward and leaves at every leaf. Scaling at the model's outputs instead
would miss each other way from the loss to a weight, such as a penalty on it.
"""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fxmem._torch import autograd as private
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import RewriteError
from fxmem.training.optimizer.backward_roots import ENTRY, root_nodes, walk
from fxmem.training.optimizer.partial_step import parameters_of

logger = logging.getLogger("fxmem")

# The defaults of torch.amp.GradScaler. Powers of two scale without rounding.
_FIRST_SCALE, _STEPS_TO_GROW = 2.0**16, 2000
_LEAST_SCALE, _MOST_SCALE = 2.0**-14, 2.0**48
_REENTRANT = "CheckpointFunctionBackward"  # its weights are not in the graph until it runs


class Scaler:
    """One optimizer's loss scale, and whether its present gradients have overflowed."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.scale = _FIRST_SCALE
        self.overflowed = False
        self._good_steps = 0

    def before_backward(self) -> None:
        if self.overflowed and _are_finite(self._gradients()):  # they were zeroed
            self.overflowed = False

    def after_backward(self) -> None:
        """Look now: clipping by value would hide an overflow from `step()`."""
        if self.overflowed or _are_finite(self._gradients()):
            return
        self.overflowed, self._good_steps = True, 0
        if self.scale <= _LEAST_SCALE:
            raise RewriteError(
                "Gradients are not finite at any loss scale, so the forward pass overflows float16 or the "
                "data holds a NaN. Use bfloat16 casts, or none."
            )
        self.scale /= 2

    def allows_step(self) -> bool:
        overflowed, self.overflowed = self.overflowed, False
        if overflowed:
            logger.info("Skipped a step whose gradients overflowed. The loss scale is now %g.", self.scale)
            return False
        self._good_steps += 1
        if self._good_steps % _STEPS_TO_GROW == 0:
            self.scale = min(self.scale * 2, _MOST_SCALE)
        return True

    def _gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in parameters_of(self.optimizer) if p.grad is not None]


def _are_finite(gradients: list[torch.Tensor]) -> bool:
    kinds = collections.defaultdict(list)
    for gradient in gradients:
        values = private.sparse_values(gradient) if gradient.is_sparse else gradient.detach()
        kinds[values.device, values.dtype].append(
            torch.view_as_real(values) if values.is_complex() else values
        )
    flags = [private.flag_non_finite(tensors) for tensors in kinds.values()]
    return not any(flag.item() for flag in flags if not isinstance(flag, StandIn))


class _Scaling:
    """A layer before the engine for as long as it has sources, each of which gives a scaler."""

    def __init__(self) -> None:
        self._sources: list[Any] = []
        self._running: list[_Pass] = []

    def add(self, source: Any) -> None:
        self._sources = [*self._sources, source]
        ENTRY.add(self)

    def remove(self, source: Any) -> None:
        self._sources = [other for other in self._sources if other is not source]
        if not self._sources:
            ENTRY.remove(self)

    def __call__(self, run: Any, roots: Sequence[Any], gradients: Any, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs["accumulate_grad"]
        if private.current_backward() != -1:  # a reentrant checkpoint: its gradients are scaled already
            outer = next((p for p in self._running if private.current_backward() in p.backwards), None)
            if outer is not None and accumulates:
                outer.enter(roots, (n for n in _leaves(roots)[0] if isinstance(n.variable, nn.Parameter)))
            return run(roots, gradients, *args, **kwargs)
        leaves, hides_some = _leaves(roots)
        reached = {id(node.variable) for node in leaves}
        scalers = [
            scaler
            for scaler in (source() for source in self._sources)
            if scaler and (hides_some or not reached.isdisjoint(map(id, parameters_of(scaler.optimizer))))
        ]
        if not scalers:
            return run(roots, gradients, *args, **kwargs)
        scale = min(scaler.scale for scaler in scalers)
        gradients = tuple(None if gradient is None else gradient * scale for gradient in gradients)
        if not accumulates:
            return _unscaled(run(roots, gradients, *args, **kwargs), scale)
        for scaler in scalers:
            scaler.before_backward()
        with contextlib.closing(_Pass(scalers, scale)) as this:
            this.enter(roots, leaves)
            self._running.append(this)
            try:
                result = run(roots, gradients, *args, **kwargs)
            finally:
                self._running.remove(this)
        for scaler in scalers:
            scaler.after_backward()
        return result


class _Pass:
    """The hooks of one scaled backward."""

    def __init__(self, scalers: list[Scaler], scale: float) -> None:
        self.backwards: set[int] = set()  # itself, and the reentrant ones inside it
        self._scale = scale
        self._guarded = {id(p) for scaler in scalers for p in parameters_of(scaler.optimizer)}
        self._hooks: dict[Any, Any] = {}
        self._markers: list[Any] = []

    def enter(self, roots: Sequence[Any], leaves: Iterable[Any]) -> None:
        for node in root_nodes(roots):
            self._markers.append(node.register_prehook(self._mark))
        for node in leaves:
            if node not in self._hooks:
                self._check(node.variable)
                self._hooks[node] = node.register_prehook(lambda grads: _unscaled(grads, self._scale))

    def close(self) -> None:
        for hook in (*self._hooks.values(), *self._markers):
            hook.remove()
        self._hooks.clear()

    def _mark(self, _: Any) -> None:
        self.backwards.add(private.current_backward())

    def _check(self, leaf: torch.Tensor) -> None:
        if private.has_tensor_hooks(leaf):
            problem = "has a hook on its gradient, which would see it scaled"
        elif isinstance(leaf, nn.Parameter) and id(leaf) not in self._guarded:
            problem = "is not in the optimizer that optimize() was given, so its step could not be skipped"
        else:
            return
        raise RewriteError(
            f"float16 casts need loss scaling, but a trained tensor of shape {list(leaf.shape)} {problem}. "
            "Use bfloat16 casts, or torch.autocast with a GradScaler."
        )


def _unscaled(gradients: Iterable[Any], scale: float) -> tuple[Any, ...]:
    return tuple(None if gradient is None else gradient * (1 / scale) for gradient in gradients)


def _leaves(roots: Sequence[Any]) -> tuple[list[Any], bool]:
    """Return the nodes that accumulate a gradient, and whether there may be more that cannot be seen."""
    nodes = list(walk(roots))
    leaves = [node for node, following in nodes if not following and hasattr(node, "variable")]
    return leaves, any(type(node).__name__ == _REENTRANT for node, _ in nodes)


SCALING = _Scaling()
