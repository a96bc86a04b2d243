"""The adapter for Lightning, whose loop calls `training_step`, and may never call `forward`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from fxmem._utils.pytree import map_tensors, named_tensors
from fxmem.capture.batch import Batch
from fxmem.capture.sandbox.process_state import explained, isolated
from fxmem.capture.stages import Stage, apart_from_training
from fxmem.capture.stages.checkpoints import resume_stage, save_stage
from fxmem.capture.stages.plain import RunOptions, autocast_for
from fxmem.errors import CaptureError, InputError
from fxmem.optimizers import seeing_the_model
from fxmem.parallel import DDP, FSDP1, Parallel, ZeRO
from fxmem.rewrite.structural_copy import structural_copy
from fxmem.step import Step, StepOptions, TrainerSetup
from fxmem.training.adapters.base import TrainerAdapter, refuse_loop_keywords
from fxmem.training.adapters.lightning_copy import (
    PACKAGES,
    STEP,
    TRAINER,
    make_optimizers,
    module_in,
    optimizers_of,
    package_of,
    silence,
)
from fxmem.training.adapters.longest_batch import only_row, rows_of

_HALVES = {"16": torch.float16, "bf16": torch.bfloat16}
_NO_TRAINER = (
    "The module has no Trainer, so precision=32 and no accumulation are assumed. Set "
    "module.trainer = trainer, or pass autocast= and accumulation=."
)


class LightningAdapter(TrainerAdapter):
    classes = tuple(f"{package}.LightningModule" for package in PACKAGES)

    def optimizer(self, target: Any) -> Any:
        return next(iter(optimizers_of(target)), None)

    def step(
        self, target: Any, batch: Any, keywords: Mapping[str, Any], default_device: str, loader: Any = None
    ) -> Step:
        if isinstance(batch, DataLoader):
            batch, loader = None, batch
        is_for_forward = batch is not None and _overrides(target, "forward")
        if is_for_forward or keywords.get("step") is not None or not _overrides(target, STEP):
            return super().step(target, batch, keywords, default_device)
        refuse_loop_keywords(keywords, "LightningModule")
        trainer, notes = vars(target)[TRAINER], []
        if trainer is None and not keywords.keys() & {"autocast", "accumulation"}:
            notes.append(_NO_TRAINER)
        step = Step.parse(target, batch, {**_keywords_of(trainer), **keywords}, default_device)
        model, warnings = structural_copy(target)
        for module in model.modules():
            if isinstance(module, sys.modules[package_of(target)].LightningModule):
                self.silence(module)
        if batch is None:
            batch, about_data = _longest(_loader_of(target) if loader is None else loader)
            notes += about_data
        optimizer = step.options.optimizer
        if "optimizer" not in keywords and _overrides(target, "configure_optimizers"):
            optimizer = self.optimizer(target) or seeing_the_model(functools.partial(make_optimizers))
        parallel = step.options.parallel and dataclasses.replace(step.options.parallel, no_sync=False)
        step = step.replace(model=model, example_input=batch, optimizer=optimizer, parallel=parallel)
        return _described(step, step.options.autocast, step.options.accumulation, (*notes, *warnings))

    def stages(self, target: Any, step: Step, options: RunOptions, **arguments: Any) -> list[Stage]:
        if step.trainer is None:
            return super().stages(target, step, options)
        trainer = vars(target)[TRAINER]
        stages = _validation(target, step, step.trainer.arguments["precision"], options.evaluate)
        is_sharded = not isinstance(step.options.parallel, DDP | None)
        if (options.resume or (trainer is not None and trainer.checkpoint_callbacks)) and not is_sharded:
            stages += [
                save_stage(step),
                resume_stage(step, weights="cpu", state="cpu", asked=bool(options.resume)),
            ]
        return stages

    def entry(self, target: Any) -> str | None:
        return STEP if _overrides(target, STEP) and STEP not in vars(target) else None

    def entry_call(self, target: Any, sample_input: Any) -> tuple[Any, Any] | None:
        is_for_step = _overrides(target, STEP) and not _overrides(target, "forward")
        return (_arguments(target, sample_input), {}) if is_for_step else None

    def entry_loop(self, target: Any, options: StepOptions) -> StepOptions:
        trainer = vars(target)[TRAINER]
        count = max(options.accumulation, trainer.accumulate_grad_batches if trainer else 1)
        step = functools.partial(_optimizer_step, _call_root, *_loop_of(target), options.autocast, count)
        optimizer = self.optimizer(target) or options.optimizer
        return dataclasses.replace(
            options, step=step, optimizer=optimizer, loss=None, target=None, autocast=None, accumulation=1
        )

    def entry_stages(self, target: Any, step: Step) -> list[Stage]:
        trainer = vars(target)[TRAINER]
        return _validation(target, step, trainer.precision, None) if trainer else []

    def silence(self, copy: nn.Module) -> None:
        silence(copy)


def _described(step: Step, autocast: torch.dtype | None, accumulation: int, notes: tuple[str, ...]) -> Step:
    def with_arguments(step: Step, /, **arguments: Any) -> Step:
        if unknown := arguments.keys() - {"precision", "accumulate_grad_batches"}:
            raise InputError(f"fxmem cannot change the Trainer's {min(unknown)}.")
        keywords = _precision(arguments["precision"]) if "precision" in arguments else {"autocast": autocast}
        count = arguments.get("accumulate_grad_batches", accumulation)
        return _described(step.replace(**keywords), keywords.get("autocast"), count, notes)

    def resized(step: Step, batch_size: int, accumulation: int, length: int | None = None) -> Step:
        batch = Batch(step.example_input).resized(batch_size)[0]
        batch = Batch(batch).lengthened(length)[0] if length else batch
        return with_arguments(step.replace(example_input=batch), accumulate_grad_batches=accumulation)

    try:
        samples = Batch(step.example_input)
        size, length = samples.size, samples.length
    except InputError:
        size, length = 1, None
    precision = next((f"{name}-mixed" for name, dtype in _HALVES.items() if dtype is autocast), "32-true")
    setup = TrainerSetup(
        kind="LightningModule",
        library="lightning",
        arguments_class="Trainer",
        arguments={"precision": precision, "accumulate_grad_batches": accumulation},
        batch_size=size,
        accumulation=accumulation,
        length=length,
        notes=notes,
        with_arguments=with_arguments,
        resized=resized,
    )
    loop = functools.partial(_optimizer_step, _call_step, *_loop_of(step.model), autocast, accumulation)
    return step.replace(step=loop, autocast=None, accumulation=1, trainer=setup)


def _loop_of(module: Any) -> tuple[bool, bool]:
    """Return whether the Trainer takes the optimizer's step, and whether it clips gradients by their norm."""
    trainer = vars(module)[TRAINER]
    clips = bool(trainer and trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value")
    return module.automatic_optimization, clips


def _optimizer_step(
    call: Callable[[Any, Any], Any],
    is_automatic: bool,
    clips: bool,
    autocast: torch.dtype | None,
    accumulation: int,
    model: Any,
    batch: Any,
    optimizer: Any,
) -> Any:
    """The Trainer's loop. It zeroes the last step's gradients only after the forward."""

    def closure(is_first: bool, is_last: bool) -> Any:
        with autocast_for(model, autocast):
            output = call(model, batch)
        if not is_automatic:
            return output
        loss = output["loss"] if isinstance(output, Mapping) else output
        if is_first and optimizer is not None:
            optimizer.zero_grad()
        loss.backward()
        if clips and is_last:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss

    if accumulation > 1:
        closure(True, False)
    if optimizer is None or not is_automatic:
        return closure(accumulation == 1, True)
    return optimizer.step(functools.partial(closure, accumulation == 1, True))


def _validation(module: Any, step: Step, precision: Any, given: Any) -> list[Stage]:
    limit = getattr(vars(module)[TRAINER], "limit_val_batches", 1.0)
    if not limit or not _overrides(module, "validation_step"):
        return []

    def function(loader: Any) -> Callable[..., None]:
        count = 1
        with contextlib.suppress(TypeError):  # a stream has no length
            count = len(loader) if given is None or isinstance(loader, DataLoader) else 1
        count = min(count, limit) if isinstance(limit, int) else int(count * limit)
        return functools.partial(_validate, _precision(precision).get("autocast"), count)

    try:
        found = _loader_of(module, "val") if given is None else given
        is_several = given is None and isinstance(found, list | tuple | Mapping)
        loaders = [*(found.values() if isinstance(found, Mapping) else found)] if is_several else [found]
        batches = [
            _longest(each) if isinstance(each, DataLoader) or given is None else (each, [])
            for each in loaders
        ]
    except CaptureError as error:
        return [Stage("evaluation", None, notes=(f"The run's evaluation is not counted. {error}",))]
    except InputError:  # Lightning validates only with data, which `Trainer.fit` may yet be given
        note = "validation_step is not counted, for lack of data. Pass its DataLoader as evaluate=."
        return [Stage("evaluation", None, notes=(note,), may_bind=False)]
    return [
        Stage(
            "evaluation",
            apart_from_training(step, function(loaders[index]), (batch, *[index] * (len(batches) > 1))),
            frees_gradients=True,
            notes=tuple(
                f"In evaluation: {note.replace('the second argument', 'evaluate=')}" for note in notes
            ),
            remedy="Validate in smaller batches.",
        )
        for index, (batch, notes) in enumerate(batches)
    ]


def _validate(autocast: torch.dtype | None, batches: int, module: Any, call: Any, _: Any) -> None:
    """Run the last of so many batches, with what the others would have appended to the module's lists."""
    count = len(inspect.signature(module.validation_step).parameters)
    owners = (item for part in module.modules() for item in vars(part).values())
    entries = (entry for item in owners for entry in (item.values() if isinstance(item, dict) else [item]))
    lists = [(entry, len(entry)) for entry in entries if isinstance(entry, list)]

    def run() -> None:
        batch = module.on_after_batch_transfer(map_tensors(torch.clone, call[0]), 0)
        with autocast_for(module, autocast):
            module.validation_step(*(batch, 0, *call[1:])[:count])

    run()
    added = [(entry, entry[length:]) for entry, length in lists]
    added = [(entry, new) for entry, new in added if any(t.numel() > 1 for t in named_tensors(new).values())]
    if added and batches > 1:
        for entry, new in added:
            entry += [item for _ in range(batches - 2) for item in map_tensors(torch.empty_like, new)]
        run()
        with contextlib.suppress(Exception):  # its metrics may need real values
            module.on_validation_epoch_end()


def _longest(loader: Any) -> tuple[Any, list[str]]:
    rows, collate = rows_of(loader)
    size = min(rows.batch_size, rows.seen) if rows.is_complete else rows.batch_size
    return rows.longest_batch(collate or only_row, size), rows.note()


def _call_root(root: Any, call: Any) -> Any:
    return root(*call[0], **call[1])


def _call_step(model: Any, batch: Any) -> Any:
    """Under FSDP1 and DeepSpeed, Lightning reaches the step through a call of the engine."""
    module = module_in(model)
    arguments = _arguments(module, module.on_after_batch_transfer(batch, 0))
    if module is model and not hasattr(model, "zero_optimization_stage"):
        return module.training_step(*arguments)
    forward = module.forward

    def redirected(*given: Any) -> Any:
        module.forward = forward
        return module.training_step(*given)

    module.forward = redirected
    return model(*arguments)


def _arguments(module: Any, batch: Any) -> tuple[Any, ...]:
    return (batch, 0) if len(inspect.signature(module.training_step).parameters) > 1 else (batch,)


def _keywords_of(trainer: Any) -> dict[str, Any]:
    if trainer is None:
        return {}
    keywords = {"accumulation": trainer.accumulate_grad_batches, **_precision(trainer.precision)}
    return keywords | ({"parallel": parallel} if (parallel := _parallel_of(trainer)) else {})


def _parallel_of(trainer: Any) -> Parallel | None:
    strategy, ranks = trainer.strategy, trainer.num_devices * trainer.num_nodes
    kinds = {cls.__name__ for cls in type(strategy).__mro__}
    if "DeepSpeedStrategy" in kinds:
        return ZeRO(ranks, config=strategy.config)
    if "FSDPStrategy" not in kinds:
        return DDP(ranks) if "DDPStrategy" in kinds and ranks > 1 else None
    passed = ("auto_wrap_policy", "backward_prefetch", "forward_prefetch", "use_orig_params")
    return FSDP1(
        ranks,
        sharding_strategy=strategy.sharding_strategy,
        units=None if strategy.kwargs.get("auto_wrap_policy") else (),
        mixed_precision=strategy.mixed_precision_config,
        cpu_offload=strategy.cpu_offload.offload_params,
        ranks_per_machine=trainer.num_devices,
        **{name: strategy.kwargs[name] for name in passed if name in strategy.kwargs},
    )


def _precision(precision: Any) -> dict[str, Any]:
    bits, _, way = str(precision).partition("-")
    return {"dtype" if way == "true" else "autocast": {**_HALVES, "64": torch.float64}.get(bits)}


def _loader_of(module: Any, kind: str = "train") -> Any:
    trainer, hook = vars(module)[TRAINER], f"{kind}_dataloader"
    if (loaded := getattr(trainer, hook + "s" * (kind == "val"), None)) is not None:
        return loaded
    source = module if _overrides(module, hook) else getattr(trainer, "datamodule", None)
    stock = getattr(sys.modules[package_of(module)].LightningModule, hook)
    if getattr(type(source), hook, stock) is stock:
        raise InputError(
            f"{type(module).__name__} has no {hook}. Pass its DataLoader as the second argument."
        )
    with isolated(), torch.random.fork_rng(devices=[]), explained():
        return getattr(source, hook)()


def _overrides(model: nn.Module, name: str) -> bool:
    return getattr(type(model), name) is not getattr(sys.modules[package_of(model)].LightningModule, name)
