"""A copy of a transformers Trainer that runs its real code on any model, apart from the real run."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fxmem.capture.models.liger import GlobalPatches
from fxmem.rewrite.forwards import PATCH
from fxmem.rewrite.structural_copy import structural_copy

# Accelerate's marks: the forward inside its autocast, and that it has prepared the model.
_UNWRAPPED, _PREPARED = "_original_forward", "_is_accelerate_prepared"
_WAS_PREPARED = "_fxmem_was_prepared"


class Extras:
    """What a copy holds where no sandbox or weightless copy looks: the step only reads it."""

    __slots__ = ("datasets", "patches", "rows")

    def __init__(self, datasets: dict[str, Any]) -> None:
        self.datasets, self.patches = datasets, GlobalPatches()
        self.rows: Any = None  # the longest of the data, unless a batch was given


def quiet_copy(trainer: Any) -> Any:
    """Return a copy with no model, optimizer, callbacks or reporting. Its `_fxmem` holds the `Extras`."""
    own = rebound(trainer)
    own.model = own.model_wrapped = own.optimizer = own.model_init = None
    for name, value in list(vars(own).items()):
        if isinstance(value, threading.Thread) or type(value).__module__.startswith("fxmem."):
            delattr(own, name)
        elif isinstance(value, nn.Module):
            setattr(own, name, _companion(value))
        elif name == "reward_funcs":
            own.reward_funcs = [_companion(item) if isinstance(item, nn.Module) else item for item in value]
    own._fxmem = Extras({name: vars(own).pop(name) for name in ("train_dataset", "eval_dataset")})
    own.args = _with(
        own.args, report_to=[], debug=[], push_to_hub=False, auto_find_batch_size=False, _n_gpu=1
    )
    own.args.torch_empty_cache_steps = None
    own.state = _with(own.state, max_steps=own.state.max_steps or max(own.args.max_steps, 1))
    own.callback_handler = _with(own.callback_handler, callbacks=[], model=None, optimizer=None)
    own.callback_handler.train_dataloader = own.callback_handler.eval_dataloader = None
    own.accelerator = _with(own.accelerator, _models=[], _optimizers=[], _schedulers=[], _dataloaders=[])
    own.gather_function = None
    own._memory_tracker = type(own._memory_tracker)(True)  # or it starts a thread
    own.is_fsdp_enabled = own.is_deepspeed_enabled = False
    own.deepspeed = None
    return own


def rebound(trainer: Any) -> Any:
    """Return a shallow copy, with the methods that were set on the instance bound to it."""
    own = copy.copy(trainer)
    for name, value in vars(trainer).items():
        value = getattr(value, "fxmem_replaces", value)
        if isinstance(value, types.MethodType) and value.__self__ is trainer:
            setattr(own, name, types.MethodType(value.__func__, own))
    return own


def unprepared_copy(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """Return a structural copy without Accelerate's autocast, which names the device, and warnings."""
    twin, warnings = structural_copy(model)
    attributes = vars(twin)
    attributes.pop(_PREPARED, None)
    if _UNWRAPPED in attributes:
        attributes["forward"] = attributes.pop(_UNWRAPPED)
    elif _UNWRAPPED in vars(model) and PATCH not in vars(model):  # it was put around `wrap`'s forward
        attributes.pop("forward", None)
    if getattr(attributes.get("forward"), "__func__", None) is type(twin).forward:
        del attributes["forward"]
    return twin, warnings


def begin_training(trainer: Any, model: nn.Module) -> None:
    """Change a copy of the model as `train()` does before its loop: checkpointing, Liger and NEFTune."""
    own = rebound(trainer)
    own.model = own.model_wrapped = model
    own.processing_class = None  # or its special tokens are written into the config
    own._inner_training_loop = own._move_model_to_device = lambda *_, **__: None
    if hasattr(trainer, "neftune_hook_handle") and trainer.is_in_train:
        own.neftune_noise_alpha = None
    with trainer._fxmem.patches.collecting() if own.args.use_liger_kernel else contextlib.nullcontext():
        sys.modules["transformers.trainer"].Trainer.train(own)


@contextlib.contextmanager
def running(trainer: Any, model: nn.Module, optimizer: Any) -> Iterator[Any]:
    """Yield a further copy that is ready to train this model, alone, on the device of its parameters."""
    device, own = next(model.parameters()).device, rebound(trainer)
    vars(own).update(trainer._fxmem.datasets, model=model, model_wrapped=model, is_in_train=True)
    # DeepSpeed's engine has 16-bit weights in place of autocast.
    precision = "no" if hasattr(model, "zero_optimization_stage") else precision_of(trainer.args)
    with (
        _alone_on(device, precision) as state,
        trainer._fxmem.patches.applied(),
        contextlib.ExitStack() as stack,
    ):
        own.args = _with(own.args, _setup_devices=device, distributed_state=state.PartialState())
        accelerator = own.accelerator = _with(own.accelerator, _models=[], _optimizers=[], scaler=None)
        accelerator.state, accelerator.gradient_state = state.AcceleratorState(), state.GradientState()
        accelerator.native_amp = precision == "bf16" or (precision == "fp16" and device.type != "cpu")
        if accelerator.native_amp and precision == "fp16":
            accelerator.scaler = torch.amp.GradScaler(device.type)
        own.gather_function = accelerator.gather_for_metrics
        for module in (model, *_companions(trainer)):
            stack.callback(_reset, module, dict(vars(module)))
            vars(module).pop(_PREPARED, None)
            vars(module)["hf_device_map"] = {}  # where the weights lie now says nothing of this device
            accelerator.prepare_model(module, device_placement=False, evaluation_mode=True)
        if optimizer is not None:
            own.optimizer = accelerator.prepare_optimizer(optimizer, device_placement=False)
        yield own


def make_optimizer(trainer: Any, _parameters: Any, model: nn.Module) -> Any:
    """Return the optimizer that the Trainer makes for a model."""
    own = rebound(trainer)
    own.model = own.model_wrapped = model
    with contextlib.ExitStack() as stack:
        if "bitsandbytes" in sys.modules or "bit" in str(own.args.optim).lower():
            with contextlib.suppress(ImportError):  # the Trainer says what to install
                from bitsandbytes.optim import GlobalOptimManager as Manager

                # The Trainer registers its embeddings with this singleton.
                stack.callback(setattr, Manager, "_instance", Manager._instance)
                Manager._instance = None
        own.create_optimizer_and_scheduler(own.state.max_steps)
    return own.optimizer


def precision_of(arguments: Any) -> str:
    return (
        "fp16"
        if arguments.fp16
        else "bf16"
        if arguments.bf16
        else getattr(arguments, "mixed_precision", "no")
    )


@contextlib.contextmanager
def _alone_on(device: torch.device, precision: str) -> Iterator[Any]:
    """Make Accelerate's state, which all its objects share, that of one process on this device."""
    state: Any = sys.modules["accelerate.state"]
    shared = [cls._shared_state for cls in (state.PartialState, state.AcceleratorState, state.GradientState)]
    before = [dict(attributes) for attributes in shared]
    try:
        state.AcceleratorState(_from_accelerator=True)  # newer TrainingArguments have cleared it
        alone = {"num_processes": 1, "process_index": 0, "local_process_index": 0, "device": device}
        for attributes in shared[:2]:
            attributes.update(alone, distributed_type=state.DistributedType.NO)
        no_compiler = type(shared[1]["dynamo_plugin"])(backend="no")
        shared[1].update(_mixed_precision=precision, dynamo_plugin=no_compiler, fsdp_plugin=None)
        shared[1].update(parallelism_config=None, device_mesh=None)
        shared[2].clear()
        yield state
    finally:
        for attributes, old in zip(shared, before, strict=True):
            attributes.clear()
            attributes.update(old)


def _companion(module: nn.Module) -> nn.Module:
    """A reference, teacher or reward model that Accelerate has prepared is prepared anew in each step."""
    if _PREPARED not in vars(module) and _UNWRAPPED not in vars(module):
        return module
    twin, _ = unprepared_copy(module)
    vars(twin)[_WAS_PREPARED] = True
    return twin


def _companions(trainer: Any) -> list[nn.Module]:
    values = (*vars(trainer).values(), *getattr(trainer, "reward_funcs", ()))
    return [value for value in values if isinstance(value, nn.Module) and _WAS_PREPARED in vars(value)]


def _reset(module: nn.Module, before: dict[str, Any]) -> None:
    for name in ("forward", "hf_device_map", _UNWRAPPED, _PREPARED):
        vars(module).pop(name, None)
        vars(module).update({name: before[name]} if name in before else {})


def _with(item: Any, **attributes: Any) -> Any:
    result = object.__new__(type(item))
    vars(result).update(vars(item), **attributes)
    return result
