"""The keywords that describe a step, checked once."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fxmem._torch.cuda import tensors_in
from fxmem._utils.units import parse_dtype
from fxmem.capture.optimizers import parse_optimizer
from fxmem.errors import InputError
from fxmem.parallel import DDP, FSDP


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The `**step` keywords. docs/reference.md says what each means."""

    loss: Callable[..., torch.Tensor] | None = None
    target: Any = None
    optimizer: Any = "adamw"
    device: Any = None
    dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    training: bool = True
    accumulation: int = 1
    keep_output: bool = True
    step: Callable[..., Any] | None = None
    parallel: DDP | FSDP | None = None
    expandable_segments: bool = False
    real_values: bool = False
    max_operations: int | None = None

    @classmethod
    def parse(cls, **keywords: Any) -> StepOptions:
        """Return the options with names resolved, or raise InputError for the first that is wrong."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}=?" if close else f"The keywords are: {', '.join(known)}."
            raise InputError(f"{name}= is not a keyword of the step. {hint}")
        for name in ("dtype", "autocast"):
            if keywords.get(name) is not None:
                keywords[name] = parse_dtype(keywords[name], name)
        keywords["optimizer"] = parse_optimizer(keywords.get("optimizer", "adamw"))
        options = cls(**keywords)
        options._check()
        return options

    def placed(self, model: Any, example_input: Any) -> StepOptions:
        """Return the options with the GPU that the step is on as `device`, unless that names another one."""
        gpus = gpus_of(model, example_input)
        is_open = self.device is None or str(self.device).strip().lower() in ("cuda", "gpu")
        return dataclasses.replace(self, device=gpus[0]) if gpus and is_open else self

    def gpu(self) -> torch.device:
        """Return the GPU that `device` names by its index, else the current one."""
        named = re.fullmatch(r"(?:cuda|gpu):(\d+)", str(self.device).strip().lower())
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return torch.device("cuda", int(named[1]) if named else current)

    def _check(self) -> None:
        for name in ("training", "keep_output", "expandable_segments", "real_values"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name}={getattr(self, name)!r} must be True or False.")
        for name, count in (("accumulation", self.accumulation), ("max_operations", self.max_operations)):
            if (type(count) is int and count >= 1) or (count is None and name == "max_operations"):
                continue
            raise InputError(f"{name}={count!r} must be a whole number, 1 or more.")
        for name, function in (("loss", self.loss), ("step", self.step)):
            if isinstance(function, type):
                raise InputError(f"{name}= got the class {function.__name__}; pass an instance of it.")
            if function is not None and not callable(function):
                raise InputError(f"{name}= must be a function, not {type(function).__name__}.")
        if self.parallel is not None and not isinstance(self.parallel, (DDP, FSDP)):
            raise InputError(
                f"parallel={self.parallel!r} must be fxmem.DDP(world_size) or fxmem.FSDP(world_size)."
            )
        if self.autocast is not None and self.autocast.itemsize != 2:
            raise InputError(f"autocast= must be bfloat16 or float16, not {self.autocast}.")
        if self.step is not None and self.parallel is not None and self.parallel.no_sync:
            raise InputError(
                "no_sync= describes the built-in loop, which step= replaces. Inside your step, use "
                "model.no_sync() for DDP, or model.set_requires_gradient_sync(False) for FSDP."
            )
        if self.step is not None:
            defaults = {
                "loss": None,
                "target": None,
                "autocast": None,
                "accumulation": 1,
                "keep_output": True,
            }
            for name, default in defaults.items():
                if getattr(self, name) is not default:
                    raise InputError(
                        f"{name}= describes the built-in loop, which step= replaces. "
                        "Do it inside your step, and pass its tensors in example_input."
                    )


def gpus_of(model: Any, example_input: Any) -> list[torch.device]:
    """Return the GPUs that hold the model, and then those that hold the batch."""
    if not torch.cuda.is_initialized() or not isinstance(model, torch.nn.Module):
        return []
    devices = (
        tensor.device for tensor in (*model.parameters(), *model.buffers(), *tensors_in(example_input))
    )
    return [device for device in dict.fromkeys(devices) if device.type == "cuda"]
