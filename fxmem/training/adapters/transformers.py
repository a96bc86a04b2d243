"""The adapter for the Trainer of transformers, whose `train()` makes the optimizer, or the model too."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from fxmem.config import Config
from fxmem.errors import InputError

_OWN_LOSS = (
    "The loss is not chunked, because this Trainer has its own compute_loss, which may read the logits. "
    "If it does not, pass Config(use_chunked_loss=True)."
)


def is_trainer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def check(trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        raise InputError(
            "On several GPUs in one process the Trainer uses nn.DataParallel, which a wrapped model does not "
            "support. Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if trainer.is_deepspeed_enabled:
        raise InputError("fxmem cannot plan for DeepSpeed, which moves weights itself. Use DDP or FSDP2.")


def config_for(trainer: Any, config: Any) -> tuple[Any, list[str]]:
    """Return the config, and notes. A chunked loss that only the mode implies must not break the loss."""
    stock = sys.modules["transformers.trainer"].Trainer.compute_loss
    is_implied = isinstance(config, Config) and config.chunks_loss and config.use_chunked_loss is None
    if is_implied and getattr(trainer.compute_loss, "__func__", None) is not stock:
        return dataclasses.replace(config, use_chunked_loss=False), [_OWN_LOSS]
    return config, []


def step_of(trainer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return the step keywords of the Trainer's loop, as far as they are known by now and not `given`."""
    if given.get("step") is not None:
        return given
    step: dict[str, Any] = {"accumulation": trainer.args.gradient_accumulation_steps, "keep_output": False}
    if trainer.accelerator.native_amp:
        step["autocast"] = torch.float16 if trainer.accelerator.mixed_precision == "fp16" else torch.bfloat16
    return {**step, **given}


def optimizer_of(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while type(optimizer).__module__.startswith("accelerate.") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def link(trainer: Any, on_train_begin: Callable[[Any], None] | None) -> None:
    """Have the Trainer call a function with itself before each run, in place of any that it had."""
    trainer.pop_callback(_callback_class())
    if on_train_begin is not None:
        trainer.add_callback(_callback_class()(functools.partial(on_train_begin, trainer)))


@functools.cache
def _callback_class() -> Any:
    class FxmemCallback(sys.modules["transformers.trainer_callback"].TrainerCallback):  # type: ignore[misc, name-defined]
        def __init__(self, begin: Callable[[], None]) -> None:
            self._begin = begin

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self._begin()

    return FxmemCallback
