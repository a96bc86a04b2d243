"""What is planned in place of a model that is in training: a plain twin, and the step that the call shows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxmem._torch import autograd, distributed
from fxmem._torch.autograd import outside_autocast_blocks
from fxmem._torch.rewrite import FORWARD_HOOKS
from fxmem._utils.pytree import named_tensors
from fxmem.capture.parallel import live_parallel
from fxmem.errors import CaptureError
from fxmem.optimizers import instances_in
from fxmem.parallel import FSDP, Mesh
from fxmem.rewrite.forwards import PATCH
from fxmem.rewrite.state.snapshots import Snapshot
from fxmem.rewrite.structural_copy import structural_copy
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.step import Networks, Step, StepOptions, TrainerSetup
from fxmem.training import example_inputs
from fxmem.training.adapters import adapter_for
from fxmem.training.method_root import MethodRoot, below_the_root
from fxmem.training.model_patch import patch_of

_ACCELERATE_MARK = "_original_forward"  # set when it puts autocast around a forward


@dataclass(frozen=True)
class PlanningCopy:
    """A model, an example and a step to plan for. `entry` is the real model's method that they stand for."""

    model: nn.Module
    example: Any
    options: StepOptions
    entry: str = "forward"
    is_sharded: bool = False
    trainer: TrainerSetup | None = None
    keeps_mode: bool = False


def as_it_runs(model: nn.Module, options: StepOptions) -> StepOptions:
    """Fill in what a call shows of the step: the autocast around it, and DDP or FSDP."""
    device, parallel = device_of(model).type, options.parallel or live_parallel(model)
    if options.step is not None:
        return dataclasses.replace(
            options, parallel=parallel and dataclasses.replace(parallel, no_sync=False)
        )
    if options.autocast is None and device != "meta" and torch.is_autocast_enabled(device):
        options = dataclasses.replace(options, autocast=torch.get_autocast_dtype(device))
    accumulation = max(options.accumulation, 2 if parallel and parallel.no_sync else 1)
    return dataclasses.replace(options, parallel=parallel, accumulation=accumulation)


def of_sample(model: nn.Module, sample_input: Any, options: StepOptions) -> PlanningCopy:
    """A module with no forward takes the sample as the batch of the method that its trainer calls."""
    adapter = adapter_for(model)
    call = adapter.entry_call(model, sample_input) if options.step is None else None
    if call is not None and (patch := patch_of(model)) is not None:
        return _of_method(model, [*patch.fronts][-1], call, options)
    return of_example(model, sample_input, options)


def of_call(model: nn.Module, entry: str, args: Any, kwargs: Any, options: StepOptions) -> PlanningCopy:
    options = as_it_runs(model, dataclasses.replace(options, step=None))
    if entry != "forward":
        return _of_method(model, entry, (args, kwargs), options)
    subject = of_calls(model, None, options)
    example = example_inputs.as_example(subject.model.forward, args, kwargs)
    return dataclasses.replace(subject, example=example)


def of_example(model: nn.Module, example: Any, options: StepOptions) -> PlanningCopy:
    """The twin is a plain copy around the same tensors, without what was put around the model since."""
    twin, _ = structural_copy(model)
    for network, copy in zip(networks_of(model), networks_of(twin), strict=True):
        patch = patch_of(network)
        if patch is not None and patch.is_wrapped_by_others():
            if PATCH not in vars(network):
                vars(copy).pop("forward", None)
            if _ACCELERATE_MARK in vars(network) and (utils := sys.modules.get("accelerate.utils")):
                copy.register_forward_hook(_on_output(utils.convert_to_fp32), prepend=True)
    for module in twin.modules():
        adapter_for(module).silence(module)
    return _unsharded(twin, model, example, options)


def _on_output(function: Any) -> Any:
    return lambda _, __, output: function(output)


def networks_of(model: nn.Module) -> list[nn.Module]:
    return list(model) if isinstance(model, Networks) else [model]


def of_calls(model: nn.Module, example: Any, options: StepOptions) -> PlanningCopy:
    subject = of_example(model, example, options)
    for network in networks_of(subject.model):
        vars(network)[FORWARD_HOOKS[0]].clear()  # the arguments have been through the pre-hooks
    return dataclasses.replace(subject, keeps_mode=True)


def keep_own_forwards(twin: nn.Module, paths: Iterable[str], casts: Sequence[Casts | None]) -> None:
    """Keep some modules from being traced, and give each of several networks its casts."""
    modules = dict(twin.named_modules())
    for module in (modules[path] for path in paths if path in modules):
        vars(module).setdefault("forward", types.MethodType(type(module).forward, module))
    for network, its in zip(networks_of(twin), casts, strict=False):
        if its is not None and getattr(network.forward, "func", None) is not _with_casts:
            vars(network)["forward"] = functools.partial(_with_casts, its, network, network.forward)


def _with_casts(casts: Casts, network: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return casts.run(False, network, forward, args, kwargs)


def of_trainer(model: nn.Module, step: Step) -> PlanningCopy:
    """An adapter's step is on a copy of the trainer's model already."""
    copy = _unsharded(step.model, model, step.example_input, step.options)
    return dataclasses.replace(copy, trainer=step.trainer)


def _unsharded(twin: nn.Module, model: nn.Module, example: Any, options: StepOptions) -> PlanningCopy:
    is_sharded = distributed.unshard(twin, model)
    if is_sharded:
        optimizer = _another_like(options.optimizer)
        options = dataclasses.replace(
            options, optimizer=optimizer, parallel=options.parallel or live_parallel(model)
        )
    return PlanningCopy(twin, example, options, is_sharded=is_sharded)


@contextlib.contextmanager
def unnoticed(subject: PlanningCopy) -> Iterator[None]:
    """Keep planning apart from the call around it, and undo what the user's hooks and forwards note of it."""
    owners = (*subject.model.modules(), *instances_in(subject.options.optimizer))
    state = Snapshot([subject.model, *autograd.hooks_of(owners)], copy_small=False)
    try:
        with outside_autocast_blocks(), autograd.outside_saved_tensor_hooks():
            yield
    finally:
        state.restore()


def refuse_iterators(args: Any, kwargs: Any) -> None:
    if any(isinstance(value, Iterator) for value in (*args, *kwargs.values())):
        raise CaptureError("The call takes an iterator, whose batches a capture would use up.")


def device_of(model: nn.Module, batch: Any = None) -> torch.device:
    """A batch on the host may still be on its way to a model on a GPU."""
    real = (tensor for tensor in named_tensors(batch).values() if not tensor.is_meta)
    devices = [tensor.device for tensor in (*real, *model.parameters())]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _of_method(model: nn.Module, entry: str, call: Any, options: StepOptions) -> PlanningCopy:
    subject = of_example(model, call, adapter_for(model).entry_loop(model, options))
    parallel = subject.options.parallel
    if isinstance(parallel, FSDP | Mesh) and parallel.units is not None:
        parallel = dataclasses.replace(parallel, units=below_the_root(parallel.units, model))
    if isinstance(parallel, Mesh):
        parallel = dataclasses.replace(
            parallel, ignored_params=[f"self.{n}" for n in parallel.ignored_params]
        )
    options = dataclasses.replace(
        subject.options, parallel=parallel and dataclasses.replace(parallel, no_sync=False)
    )
    root = MethodRoot(subject.model, entry)
    return dataclasses.replace(subject, model=root, options=options, entry=entry)


def _another_like(optimizer: Any) -> Any:
    """Return a function that makes such an optimizer for other parameters."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return optimizer
    names = inspect.signature(type(optimizer)).parameters
    return functools.partial(type(optimizer), **{k: v for k, v in optimizer.defaults.items() if k in names})
