"""One training step: a model, its example input, the keywords that describe the loop, and the device."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import nn

from fxmem._torch.compiler import inside, settings_of
from fxmem._torch.cuda import tensors_in
from fxmem._utils.units import parse_dtype
from fxmem.devices.catalogue import Card, resolve_device
from fxmem.errors import InputError
from fxmem.optimizers import deepspeeds_optimizer, parse_optimizer
from fxmem.parallel import Parallel, ZeRO


class LoopKeywords(TypedDict, total=False):
    """The `**step` keywords of a function that takes the optimizer as an argument of its own."""

    loss: Callable[..., torch.Tensor] | None
    target: Any
    device: str | torch.device | Card | None
    dtype: str | torch.dtype | None
    autocast: str | torch.dtype | None
    training: bool
    accumulation: int
    keep_output: bool
    step: Callable[..., Any] | None
    parallel: Parallel | None
    expandable_segments: bool
    real_values: bool
    max_operations: int | None
    compile: bool | Mapping[str, Any] | None


class StepKeywords(LoopKeywords, total=False):
    """The `**step` keywords as users write them. docs/reference.md says what each means."""

    optimizer: str | torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | Callable[..., Any] | None


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The `**step` keywords, checked and with names resolved."""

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
    parallel: Parallel | None = None
    expandable_segments: bool = False
    real_values: bool = False
    max_operations: int | None = None
    compile: bool | Mapping[str, Any] | None = None  # None: what is compiled already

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
        if isinstance(keywords.get("parallel"), ZeRO):
            keywords = _under_deepspeed(keywords["parallel"], keywords)
        keywords["optimizer"] = parse_optimizer(keywords.get("optimizer", "adamw"))
        options = cls(**keywords)
        options._check()
        return options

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
        if self.parallel is not None and not isinstance(self.parallel, Parallel):
            raise InputError(
                f"parallel={self.parallel!r} must be fxmem.DDP(world_size) or fxmem.FSDP(world_size), or a "
                "fxmem.Mesh, FSDP1 or ZeRO. A DeepSpeed config goes in fxmem.ZeRO(world_size, config=...)."
            )
        if not isinstance(self.compile, bool | Mapping | None):
            raise InputError(f"compile={self.compile!r} must be True, False or torch.compile's keywords.")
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


def _under_deepspeed(zero: ZeRO, keywords: dict[str, Any]) -> dict[str, Any]:
    """The config gives the defaults. Its 16-bit weights take the place of autocast, as under Accelerate."""
    zero = zero.with_precision(keywords.get("autocast") or keywords.get("dtype"))
    config, is_built_in = zero.settings, keywords.get("step") is None
    defaults: dict[str, Any] = (
        {"accumulation": config.accumulation(zero.world_size) or 1} if is_built_in else {}
    )
    if "optimizer" not in keywords and (name := config.value("optimizer.type")):
        defaults["optimizer"] = deepspeeds_optimizer(
            str(name), bool(config.switch("optimizer.params.torch_adam"))
        )
    keywords = {**defaults, **keywords, "parallel": dataclasses.replace(zero, no_sync=is_built_in)}
    if keywords.get("optimizer", "") is None and keywords.get("training", True):
        raise InputError("ZeRO trains through an optimizer, so it takes no optimizer=None.")
    return keywords | ({"autocast": None} if config.precision(None) else {})


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainerSetup:
    """The trainer whose loop a step is, in that trainer's own terms. It holds no weights."""

    kind: str  # the library's class, as "SFTTrainer"
    library: str
    arguments_class: str  # as "SFTConfig"
    arguments: Mapping[str, Any]  # those that decide memory, by the installed version's names
    batch_size: int  # of a micro-batch on one device
    accumulation: int
    length: int | None
    notes: tuple[str, ...]
    metrics_from: tuple[str, ...] = ()  # folders whose code reads values only to log or to sample them
    with_arguments: Callable[..., Step]  # (step, **arguments): the step of such a trainer
    resized: Callable[..., Step]  # (step, batch_size, accumulation, length=None)


class Networks(nn.ModuleList):
    """The modules of one loop, as one model whose paths start with their positions."""

    @classmethod
    def of(cls, modules: Sequence[Any]) -> Networks:
        kinds = [type(each).__name__ for each in modules if not isinstance(each, nn.Module)]
        if kinds or not modules:
            raise InputError(f"A list of models must hold torch.nn.Modules, not {(kinds or ['nothing'])[0]}.")
        if len(set(map(id, modules))) < len(modules):
            raise InputError("The list holds one model twice.")
        return cls(modules)

    def require_step(self, options: StepOptions) -> None:
        if options.step is None:
            raise InputError(
                "With a list of models, an example needs step=, a function of (models, batch, optimizers) "
                "that runs one turn of the loop."
            )


@dataclass(frozen=True, eq=False)
class Step:
    """What is captured, planned or measured."""

    model: nn.Module
    example_input: Any
    options: StepOptions
    card: Card | None  # None: the CPU
    trainer: TrainerSetup | None = None  # if `options.step` is a trainer's loop
    keeps_mode: bool = False  # a model in eval mode trains in it, as a real call has shown

    @classmethod
    def parse(
        cls, model: nn.Module, example_input: Any, keywords: Mapping[str, Any], default_device: str = "cuda"
    ) -> Step:
        """Return the step that a public function's arguments describe.

        >>> Step.parse(nn.Linear(4, 4), torch.randn(2, 4), {"device": "T4"}).card.name
        'T4'
        """
        options = StepOptions.parse(**keywords)
        if (inner := inside(model)) is not None and options.compile is not False:
            model, options = (
                inner,
                dataclasses.replace(options, compile={**settings_of(model), "blocks": False}),
            )
        if isinstance(model, list | tuple):
            model = Networks.of(model)
            model.require_step(options)
        step = cls(model, example_input, options, None)
        device = step.device()
        return step.replace(device=device, card=resolve_device(default_device if device is None else device))

    def replace(self, **changes: Any) -> Step:
        """Return a step with other fields, or other options."""
        own = {name: changes.pop(name, value) for name, value in vars(self).items()}
        return Step(**{**own, "options": dataclasses.replace(own["options"], **changes)})

    def device(self) -> Any:
        """Return what `device=` says or, if that leaves it open, the GPU that holds the model."""
        device, gpus = self.options.device, self.gpus()
        return (
            gpus[0] if gpus and (device is None or str(device).strip().lower() in ("cuda", "gpu")) else device
        )

    def gpus(self) -> list[torch.device]:
        """Return the GPUs that hold the model, and then those that hold the batch."""
        if not torch.cuda.is_initialized() or not isinstance(self.model, nn.Module):
            return []
        tensors = *self.model.parameters(), *self.model.buffers(), *tensors_in(self.example_input)
        return [device for device in dict.fromkeys(t.device for t in tensors) if device.type == "cuda"]

    def named_gpu(self) -> torch.device:
        """Return the GPU that `device=` names by its index, else the current one."""
        named = re.fullmatch(r"(?:cuda|gpu):(\d+)", str(self.options.device).strip().lower())
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return torch.device("cuda", int(named[1]) if named else current)
