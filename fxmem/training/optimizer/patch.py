"""Set a `step` and a `zero_grad` on an optimizer that keeps its class, and take them off again."""

from __future__ import annotations

import functools
import inspect
import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from fxmem._torch import autograd as private
from fxmem.capture.sandbox.wrapped_models import GUEST
from fxmem.errors import InputError, RewriteError
from fxmem.training.optimizer.backward_roots import ENTRY
from fxmem.training.optimizer.in_backward import InBackward, Position
from fxmem.training.optimizer.loss_scaler import SCALING, Scaler
from fxmem.training.optimizer.partial_step import Updater, obstacle_to_pieces


@dataclass(slots=True)
class Policy:
    """How the optimizer steps. A capture's twin shares it, and the sandbox does not look into slots."""

    in_pieces: bool = False
    in_backward: bool = False
    scaled: bool = False
    late: set[Position] = field(default_factory=set)


class Stepper:
    """What an optimizer does in place of its own step, over one set of tensors."""

    __slots__ = ("_in_backward", "_optimizer", "_policy", "_scaler")

    def __init__(self, optimizer: Optimizer, policy: Policy) -> None:
        self._optimizer, self._policy = optimizer, policy
        self._in_backward = InBackward(optimizer, policy.late) if policy.in_backward else None
        self._scaler = Scaler(optimizer)

    @property
    def scaler(self) -> Scaler | None:
        return self._scaler if self._policy.scaled else None

    def twin(self) -> Stepper:
        """Return a stepper for the tensors that a capture has put in the optimizer."""
        return Stepper(self._optimizer, self._policy)

    def before_forward(self) -> None:
        if self._in_backward:
            self._in_backward.before_forward()

    def run_backward(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward and kwargs["accumulate_grad"] and private.current_backward() == -1:
            with self._in_backward.taking_rows(args[0]):
                return run(*args, **kwargs)
        return run(*args, **kwargs)

    def before_zero_grad(self) -> None:
        if self._in_backward:
            self._in_backward.before_zero_grad()

    def step(self, own: Any, args: Any, kwargs: Any) -> Any:
        optimizer, closure = self._optimizer, args[0] if args else kwargs.get("closure")
        if getattr(own, private.SCHEDULER_MARK, False):
            setattr(optimizer, private.STEP_CALLED, True)
        if self.scaler is not None:
            if closure is not None:
                raise RewriteError(
                    "float16 casts need loss scaling, which cannot skip a step with a closure. Call backward "
                    "before optimizer.step(), or use bfloat16 casts."
                )
            if not self.scaler.allows_step():
                return None
        if self._in_backward is None and (not self._policy.in_pieces or obstacle_to_pieces(optimizer)):
            return own(*args, **kwargs)
        return Optimizer.profile_hook_step(self._update)(optimizer, *args, **kwargs)

    def close(self, quietly: bool) -> None:
        if self._in_backward:
            self._in_backward.close(quietly)

    def _update(self, optimizer: Optimizer, closure: Any = None) -> Any:
        if self._in_backward:
            return self._in_backward.step(closure)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        Updater(optimizer).update_all()
        return loss


def stepper_of(optimizer: Optimizer) -> Stepper | None:
    return vars(optimizer).get(GUEST)


def obstacle(optimizer: Optimizer) -> str | None:
    """Say why the optimizer has to take its own step, whole."""
    own = vars(optimizer).get("step")
    if own is not None and inspect.unwrap(own) is not inspect.unwrap(type(optimizer).step):
        return f"other code has replaced this {type(optimizer).__name__}'s step"
    return obstacle_to_pieces(optimizer)


class OptimizerPatch:
    """The attributes that make an optimizer follow a policy."""

    def __init__(self, optimizer: Optimizer, policy: Policy, has_embeddings: bool) -> None:
        if stepper_of(optimizer) is not None:
            raise InputError(
                "The optimizer is inside optimize() with another model already. Pass one module that holds "
                "both models, such as an nn.ModuleList."
            )
        self._optimizer = optimizer
        self._before = {name: vars(optimizer).get(name) for name in ("step", "zero_grad")}
        self._methods = {name: self._method(name) for name in self._before}
        self._source = functools.partial(_scaler_of, optimizer)
        vars(optimizer).update({**self._methods, GUEST: Stepper(optimizer, policy)})
        self._layer = functools.partial(_run_backward, optimizer)
        if policy.in_backward and has_embeddings:
            ENTRY.add(self._layer)

    def scale(self, scaled: bool) -> None:
        SCALING.remove(self._source)
        if scaled:
            SCALING.add(self._source)

    def undo(self, quietly: bool) -> None:
        self.scale(False)
        ENTRY.remove(self._layer)
        attributes = vars(self._optimizer)
        stepper = attributes.pop(GUEST)
        for name, before in self._before.items():
            if attributes.get(name) is not self._methods[name]:
                continue  # a scheduler made meanwhile has wrapped it; with no stepper it only passes calls on
            if before is None:
                del attributes[name]
            else:
                attributes[name] = before
        stepper.close(quietly)

    def _method(self, name: str) -> Any:
        before, inherited = self._before[name], getattr(type(self._optimizer), name)

        @functools.wraps(inherited)
        def method(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            own, stepper = before or types.MethodType(inherited, optimizer), stepper_of(optimizer)
            if stepper is not None and name == "step":
                return stepper.step(own, args, kwargs)
            if stepper is not None:
                stepper.before_zero_grad()
            return own(*args, **kwargs)

        if hasattr(before, private.SCHEDULER_MARK):
            setattr(method, private.SCHEDULER_MARK, True)
        return types.MethodType(method, self._optimizer)


def _run_backward(optimizer: Optimizer, run: Any, *args: Any, **kwargs: Any) -> Any:
    stepper = stepper_of(optimizer)
    return stepper.run_backward(run, *args, **kwargs) if stepper else run(*args, **kwargs)


def _scaler_of(optimizer: Optimizer) -> Scaler | None:
    stepper = stepper_of(optimizer)
    return stepper.scaler if stepper else None
