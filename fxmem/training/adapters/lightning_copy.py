"""Keep a copy of a LightningModule from its real Trainer, and give it optimizers of its own."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import torch
from torch import nn

STEP = "training_step"
PACKAGES = ("lightning.pytorch", "pytorch_lightning")
TRAINER = "_trainer"


def silence(copy: nn.Module) -> None:
    attributes = vars(copy)
    attributes.update(dict.fromkeys(("log", "log_dict", "print", "clip_gradients"), _nothing))
    attributes["manual_backward"] = _backward
    configs = getattr(attributes.get(TRAINER), "lr_scheduler_configs", ())
    _give(copy, list(optimizers_of(copy)), [config.scheduler for config in configs])


def module_in(model: Any) -> Any:
    return next(each for each in model.modules() if hasattr(type(each), STEP))


def optimizers_of(module: Any) -> list[Any]:
    return getattr(vars(module).get(TRAINER), "optimizers", None) or []


def make_optimizers(_parameters: Any, model: Any) -> Any:
    module = module_in(model)
    parse = importlib.import_module(f"{package_of(module)}.core.optimizer")._configure_optimizers
    optimizers, schedulers, *_ = parse(module.configure_optimizers())
    _give(module, optimizers, [each["scheduler"] if isinstance(each, dict) else each for each in schedulers])
    return optimizers[0] if len(optimizers) == 1 else _Several(optimizers)


class _Several:
    """The optimizers of manual optimization, as one whose state a report can name."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._optimizers, self.step, self.zero_grad = optimizers, _nothing, _nothing

    @property
    def optimizers(self) -> list[Any]:
        return self._optimizers

    @property
    def state(self) -> dict[Any, Any]:
        return {key: entry for optimizer in self._optimizers for key, entry in optimizer.state.items()}


def _give(module: nn.Module, optimizers: list[Any], schedulers: list[Any]) -> None:
    # A sandbox finds these objects here, and so swaps their tensors and restores them.
    vars(module)["optimizers"] = functools.partial(_one_or_all, optimizers)
    vars(module)["lr_schedulers"] = functools.partial(_one_or_all, schedulers)
    vars(module)[TRAINER] = _QuietTrainer(vars(module).get(TRAINER), package_of(module), optimizers)


class _QuietTrainer:
    """Reads as the Trainer does, but has no logger, and keeps what is set on it from the real one."""

    __slots__ = ("_trainer", "logger", "loggers", "optimizers")

    def __init__(self, trainer: Any, package: str, optimizers: list[Any]) -> None:
        logger = importlib.import_module(f"{package}.loggers.logger").DummyLogger()
        object.__setattr__(self, "_trainer", trainer)
        object.__setattr__(self, "logger", logger if trainer and trainer.logger is not None else None)
        object.__setattr__(self, "loggers", [logger for _ in getattr(trainer, "loggers", ())])
        object.__setattr__(self, "optimizers", optimizers)

    def __bool__(self) -> bool:
        return bool(self._trainer)

    @property
    def estimated_stepping_batches(self) -> int:
        """The real one loads the data. Schedulers ask, and their length has no bearing on memory."""
        return max(getattr(self._trainer, "max_steps", 0), 1000)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not self:
            raise AttributeError(f"The module reads its Trainer's {name}. Set module.trainer = trainer.")
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        pass


def package_of(module: nn.Module) -> str:
    classes = ((name, getattr(sys.modules.get(name), "LightningModule", ())) for name in PACKAGES)
    return next(name for name, cls in classes if isinstance(module, cls))


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    loss.backward(*args, **kwargs)


def _one_or_all(items: list[Any], use_pl_optimizer: bool = True) -> Any:
    return items[0] if len(items) == 1 else items or None
