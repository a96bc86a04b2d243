"""The training loop that people write, over stand-ins or real tensors alike."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fxmem._utils.pytree import taking_gradients
from fxmem.capture.assumed_loss import AssumedLoss
from fxmem.capture.parallel import Rank, rank_of
from fxmem.capture.sandbox import wrapped_models
from fxmem.capture.sandbox.swap import Sandbox
from fxmem.capture.sandbox.twins import Twins
from fxmem.errors import CaptureError, InputError
from fxmem.optimizers import instances_in, make_optimizer
from fxmem.step import Step

# From the second micro-batch on, each meets what the one before it met. Under `no_sync` the last differs.
_DISTINCT_MICRO_BATCHES = 2
# The switches of transformers, diffusers, timm, Swin and OpenMMLab.
_CHECKPOINTING = re.compile(r"(use_)?(grad|gradient|activation)_checkpointing|use_checkpoint|with_cp")

FXMEM_RUNS_THE_STEP = True  # marks the frames of this file: see `stack_trace.runs_the_step`


def check_model(model: object) -> None:
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise InputError(f"The model is the class {model.__name__}; pass an instance of it.")
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")


def own_checkpointing(model: nn.Module) -> dict[str, bool]:
    """Return the path of each module whose own checkpointing is on, and whether it is in training mode."""
    return {
        path: module.training
        for path, module in model.named_modules()
        if any(value is True and _CHECKPOINTING.fullmatch(name) for name, value in vars(module).items())
    }


def as_call(example_input: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and keyword arguments that an example input stands for."""
    if isinstance(example_input, Mapping):
        return (), dict(example_input)
    if isinstance(example_input, tuple) and not isinstance(example_input, nn.utils.rnn.PackedSequence):
        return tuple(example_input), {}
    return (example_input,), {}


class Loop:
    """The user's model, batch and optimizer inside a sandbox, and one step over them."""

    def __init__(self, sandbox: Sandbox, step: Step, *others: Any) -> None:
        model, options = step.model, step.options
        self.model = model
        self.options = options
        self.is_trainers = step.trainer is not None
        self.warnings: list[str] = []
        self.loss_text = "computed by your step" if options.step else "none"
        self.assumed_loss = AssumedLoss()
        self.optimizer: Any = None
        self._device_type = "cpu" if step.card is None else "cuda"
        self.sandbox = sandbox
        self.output: Any = None
        self.loss: Any = None
        self.next_passes: Callable[[], None] | None = None  # the next step calls it in place of `passes`
        self._rank: Rank | None = None

        _, example_input, target, self._loss_function, self._step_function, *_ = sandbox.protect(
            model, step.example_input, options.target, options.loss, options.step, options.optimizer, *others
        )
        sandbox.take_module(model, is_model=True)
        self.example_input = sandbox.take_data(example_input, "input")
        self.target = sandbox.take_data(target, "target")
        sandbox.take_functions(self._loss_function, self._step_function)
        sandbox.take_references()
        self.twins = Twins(model, sandbox.reachable.objects)
        if not options.training:
            model.eval()
        elif not model.training and not step.keeps_mode:
            model.train()
            self.warnings.append(
                "The model is in eval mode; the step is that of training mode. "
                "Pass training=False for inference."
            )
            if step.trainer is None and own_checkpointing(model):
                self.warnings.append(
                    "Checkpointing is enabled but does nothing in eval mode. These figures hold only if the "
                    "loop calls model.train(); without that call the peak is higher."
                )
        if options.target is not None and options.loss is None:
            self.warnings.append("target= is unused, because no loss= was given.")

    @property
    def optimizer_text(self) -> str:
        names = map(_optimizer_name, instances_in(self.optimizer) or [self.optimizer])
        return "none" if self.optimizer is None else ", ".join(names)

    def build_optimizer(self) -> None:
        """Make the model a parallel one, if the step is, and then build its optimizer."""
        options, given = self.options, self.options.optimizer
        self._rank = rank_of(self.model, options, self.warnings)
        if self._rank is not None:
            self._rank.set_up(self)
        if not options.training:
            return
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if not trainable:
            if options.step is None and (given is not None or not taking_gradients(self.example_input)):
                raise InputError(
                    "The model has nothing trainable: no parameter requires a gradient. "
                    "Pass training=False for inference."
                )
            if not instances_in(given):
                return
        if instances := instances_in(given):
            for each in instances:
                self.sandbox.take_optimizer(each)
                if self._rank is not None:
                    self._rank.adopt(each)
            held = {id(p) for each in instances for group in each.param_groups for p in group["params"]}
            if trainable and held.isdisjoint(map(id, trainable)):
                raise InputError("The optimizer holds none of this model's trainable parameters.")
            self.optimizer = given
        elif given is not None:
            self.optimizer = make_optimizer(given, self.model, trainable)
            if not all(hasattr(self.optimizer, name) for name in ("step", "zero_grad")):
                raise InputError(f"optimizer= returned {type(self.optimizer).__name__}, not an optimizer.")
        for optimizer in (self.sandbox.optimizers if options.step else instances) or [self.optimizer]:
            if self._rank is not None and optimizer is not None and optimizer not in instances:
                self._rank.adopt(optimizer)
            wrapped_models.lend(optimizer)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self.options.autocast
        return contextlib.nullcontext() if dtype is None else torch.autocast(self._device_type, dtype=dtype)

    def forward(self, model: nn.Module | None = None, batch: Any = None) -> Any:
        args, kwargs = as_call(self.example_input if batch is None else batch)
        return (self.model if model is None else model)(*args, **kwargs)

    def step(self) -> None:
        options = self.options
        with torch.set_grad_enabled(options.training):
            if self._step_function is not None:
                self.output = self._step_function(self.model, self.example_input, self.optimizer)
            elif not options.training:
                self._pass()
            else:
                passes, self.next_passes = self.next_passes or self.passes, None
                passes()
                if self.optimizer is not None:
                    self.optimizer.step()
                (self.model if self.optimizer is None else self.optimizer).zero_grad()
        if self._rank is not None:
            self._rank.end_step()

    def passes(self) -> None:
        """Run forward and backward for each micro-batch."""
        for around in self._micro_batches():
            with around:
                self._pass()

    def _micro_batches(self) -> list[contextlib.AbstractContextManager[None]]:
        count, parallel = self.options.accumulation, self.options.parallel
        if self._rank is None or parallel is None or not parallel.no_sync:
            return [contextlib.nullcontext()] * min(count, _DISTINCT_MICRO_BATCHES)
        unsynced = [self._rank.no_sync() for _ in range(min(count - 1, _DISTINCT_MICRO_BATCHES))]
        return [*unsynced, contextlib.nullcontext()]

    def _pass(self) -> None:
        if self._rank is not None and self._rank.schedule is not None:
            self._rank.schedule()
            return
        self._evaluate()
        if self.options.training:
            self._backward()

    def _evaluate(self) -> None:
        with self.autocast():
            self.output = self.forward()
            self.twins.sync()
            if self.options.training or self.options.loss is not None:
                self.loss = self.loss_of(self.output, self.target)
        if not self.options.keep_output:
            self.output = None

    def _backward(self) -> None:
        loss, count = self.loss, self.options.accumulation
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = (
                f"a tensor of shape {list(loss.shape)}"
                if isinstance(loss, torch.Tensor)
                else type(loss).__name__
            )
            raise CaptureError(f"The loss ({self.loss_text}) must be a tensor with one element, not {got}.")
        if not loss.requires_grad:
            raise CaptureError(f"The loss ({self.loss_text}) does not depend on any trainable parameter.")
        (loss / count if count > 1 else loss).backward()

    def loss_of(self, output: Any, target: Any) -> torch.Tensor:
        function = self._loss_function
        if function is not None:
            self.loss_text = getattr(function, "__name__", type(function).__name__)
            return function(output) if target is None else function(output, target)
        loss = self.assumed_loss(output)
        self.loss_text = self.assumed_loss.text
        return loss


def _optimizer_name(optimizer: Any) -> str:
    """transformers makes bitsandbytes' 8-bit and paged optimizers from classes with torch's names."""
    name = type(optimizer).__name__
    if not type(optimizer).__module__.startswith("bitsandbytes.") or name.endswith("bit"):
        return name
    return f"{name} ({'paged, ' * optimizer.is_paged}{optimizer.args.optim_bits}-bit)"
