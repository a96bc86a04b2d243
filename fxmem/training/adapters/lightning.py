"""The adapter for Lightning, whose loop calls `training_step`, and may never call `forward`."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fxmem.rewrite.forwards import Forward
from fxmem.step import StepOptions

STEP = "training_step"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAINER = "_trainer"


class TrainingStep(nn.Module):
    """A root whose forward is a LightningModule's `training_step`, so casts and the chunked loss span it.

    The forward is set on the instance, which keeps it from being traced: a program would drop the logging.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.add_module("self", module)
        self.forward = types.MethodType(_training_step, self)  # type: ignore[method-assign]


def _training_step(root: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(root.self).training_step(root.self, *args, **kwargs)


def in_its_mode(forward: Forward, run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run`, before which the TrainingStep takes over its module's training flag."""

    def call(*args: Any, **kwargs: Any) -> Any:
        root: Any = forward.module()
        vars(root)["training"] = root.self.training
        return run(*args, **kwargs)

    return call


def below_the_step(units: Any, model: nn.Module) -> Any:
    """Return FSDP's units with each path as the TrainingStep has it."""
    if isinstance(units, tuple):
        return tuple(below_the_step(unit, model) for unit in units)
    classes = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    return f"self.{units}" if isinstance(units, str) and units not in classes else units


def has_step(model: nn.Module) -> bool:
    return _overrides(model, STEP) and STEP not in vars(model)


def has_only_a_step(model: nn.Module) -> bool:
    return _overrides(model, STEP) and not _overrides(model, "forward")


def first_call(model: Any, batch: Any) -> tuple[Any, Any]:
    takes_index = len(inspect.signature(model.training_step).parameters) > 1
    return ((batch, 0) if takes_index else (batch,)), {}


def loop_of(model: Any, options: StepOptions) -> StepOptions:
    """Return the Trainer's loop as a `step`. It zeroes the last step's gradients only after the forward."""
    trainer, autocast = vars(model)[_TRAINER], options.autocast
    is_automatic = model.automatic_optimization
    count = min(max(options.accumulation, trainer.accumulate_grad_batches if trainer else 1), 2)

    def step(root: Any, call: Any, optimizer: Any) -> Any:
        def closure(is_first: bool) -> Any:
            with torch.autocast(next(root.parameters()).device.type, autocast, enabled=autocast is not None):
                output = root(*call[0], **call[1])
            if not is_automatic:
                return output
            loss = output["loss"] if isinstance(output, Mapping) else output
            if is_first and optimizer is not None:
                optimizer.zero_grad()
            loss.backward()
            return loss

        if count > 1:
            closure(True)
        if optimizer is None or not is_automatic:
            return closure(count == 1)
        return optimizer.step(functools.partial(closure, count == 1))

    optimizer = trainer.optimizers[0] if knows_optimizer(model) else options.optimizer
    return dataclasses.replace(
        options, step=step, optimizer=optimizer, loss=None, target=None, autocast=None, accumulation=1
    )


def knows_optimizer(model: nn.Module) -> bool:
    return bool(getattr(vars(model).get(_TRAINER), "optimizers", None))


def silence(twin: nn.Module) -> None:
    """Keep a twin's LightningModules from logging, and from reaching the real loop."""
    for module in twin.modules():
        if (package := _package_of(module)) is None:
            continue
        attributes = vars(module)
        attributes.update(dict.fromkeys(("log", "log_dict", "print", "clip_gradients"), _nothing))
        if (trainer := attributes.get(_TRAINER)) is not None:
            attributes[_TRAINER] = _QuietTrainer(trainer, package)
            attributes["manual_backward"] = _backward
            # A sandbox finds these objects here, and so swaps their tensors and restores them.
            attributes["optimizers"] = functools.partial(_one_or_all, list(trainer.optimizers))
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            attributes["lr_schedulers"] = functools.partial(_one_or_all, schedulers)


class _QuietTrainer:
    """Reads as the Trainer does, but has no logger, and keeps what is set on it from the real one."""

    __slots__ = ("_trainer", "logger", "loggers")

    def __init__(self, trainer: Any, package: str) -> None:
        logger = importlib.import_module(f"{package}.loggers.logger").DummyLogger()
        object.__setattr__(self, "_trainer", trainer)
        object.__setattr__(self, "logger", None if trainer.logger is None else logger)
        object.__setattr__(self, "loggers", [logger for _ in trainer.loggers])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        pass


def _package_of(module: nn.Module) -> str | None:
    classes = ((name, getattr(sys.modules.get(name), "LightningModule", ())) for name in _PACKAGES)
    return next((name for name, cls in classes if isinstance(module, cls)), None)


def _overrides(model: nn.Module, name: str) -> bool:
    package = _package_of(model)
    base = package and sys.modules[package].LightningModule
    return base is not None and getattr(type(model), name) is not getattr(base, name)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    loss.backward(*args, **kwargs)


def _one_or_all(items: list[Any], use_pl_optimizer: bool = True) -> Any:
    return items[0] if len(items) == 1 else items or None
