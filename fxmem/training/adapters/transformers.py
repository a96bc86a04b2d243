"""The adapter for the Trainer of transformers, whose `train()` makes the optimizer, or the model too."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxmem._utils.pytree import map_tensors
from fxmem.capture.batch import Batch
from fxmem.capture.sandbox.process_state import explained, isolated
from fxmem.capture.stages import Stage
from fxmem.capture.stages.checkpoints import resume_stage, save_stage
from fxmem.capture.stages.plain import RunOptions
from fxmem.config import Config
from fxmem.errors import InputError
from fxmem.optimizers import seeing_the_model
from fxmem.parallel import DDP, Parallel, ZeRO
from fxmem.rewrite import apply
from fxmem.rewrite.structural_copy import STATE
from fxmem.step import Step, StepOptions, TrainerSetup
from fxmem.training.adapters import trainer_copy
from fxmem.training.adapters.base import TrainerAdapter, refuse_loop_keywords
from fxmem.training.adapters.evaluation import evaluation_stages
from fxmem.training.adapters.launch import Launch, launch_of
from fxmem.training.adapters.longest_batch import Collate, Rows, only_row, rows_of

_OWN_LOSS = (
    "The loss is not chunked, because this Trainer has its own compute_loss, which may read the logits. "
    "If it does not, pass Config(use_chunked_loss=True)."
)
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the newer name comes first
_LIBRARIES = ("transformers", "trl")
_DECIDING = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "bf16", "fp16", "optim"),
    *("use_liger_kernel", "max_length", "max_completion_length", "num_generations", "beta"),
)


class TransformersAdapter(TrainerAdapter):
    classes: tuple[str, ...] = ("transformers.trainer.Trainer",)
    length_argument = "max_length"

    def model(self, target: Any) -> nn.Module:
        return target.model

    def optimizer(self, target: Any) -> Any:
        optimizer = target.optimizer
        while type(optimizer).__module__.startswith("accelerate.") and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer

    def launch(self, target: Any, parallel: Any) -> Launch | None:
        is_own = parallel is None and (target.is_deepspeed_enabled or target.is_fsdp_enabled)
        launch = launch_of(target.accelerator if is_own else parallel)
        return launch and dataclasses.replace(
            launch, precision=_autocast(target.args) or launch.precision, accumulation=None
        )

    def step(
        self, target: Any, batch: Any, keywords: Mapping[str, Any], default_device: str, loader: Any = None
    ) -> Step:
        refuse_loop_keywords(keywords, type(target).__name__)
        if isinstance(zero := keywords.get("parallel"), ZeRO):
            if zero.settings.accumulation(zero.world_size):
                keywords = {"accumulation": zero.settings.accumulation(zero.world_size), **keywords}
            if zero.settings.value("optimizer.type") and "optimizer" not in keywords:
                keywords = {**keywords, "optimizer": StepOptions.parse(parallel=zero).optimizer}
            keywords = {"autocast": _autocast(target.args), **keywords}
        keywords = {"compile": _compile_of(target), **keywords}
        given = Step.parse(target.model, batch, keywords, "cpu" if target.args.use_cpu else default_device)
        options, trainer = given.options, trainer_copy.quiet_copy(target)
        trainer._train_batch_size //= max(target.args.n_gpu, 1)
        trainer.args.per_device_train_batch_size = trainer._train_batch_size
        model, notes = trainer_copy.unprepared_copy(target.model)
        if batch is None:
            self.read_data(trainer, model, loader)
        optimizer = options.optimizer if "optimizer" in keywords else self.optimizer(target)
        parallel = options.parallel or _parallel_of(target)
        step = given.replace(
            model=model,
            example_input=dict(batch) if isinstance(batch, Mapping) else batch,
            autocast=None,
            accumulation=1,
            optimizer=optimizer if "optimizer" in keywords or optimizer is not None else _factory(trainer),
            parallel=parallel and dataclasses.replace(parallel, no_sync=False),
        )
        if "accumulation" in keywords:
            self.set_arguments(trainer, {"gradient_accumulation_steps": options.accumulation})
        if "autocast" in keywords and not isinstance(parallel, ZeRO):
            self.set_arguments(trainer, _precision(options.autocast))
        return self._described(step, trainer, [*notes, *self.notes(target)], rebatch=batch is None)

    def stages(self, target: Any, step: Step, options: RunOptions, **arguments: Any) -> list[Stage]:
        loop: Any = step.options.step
        trainer = trainer_copy.rebound(loop.args[1])
        trainer.data_collator = target.data_collator
        stages = evaluation_stages(self, step, trainer, options.evaluate, arguments)
        parallel = step.options.parallel
        if (target.args.save_strategy != "no" or options.resume) and isinstance(parallel, DDP | None):
            is_adapted = hasattr(step.model, "peft_config")
            weights, state = "adapters" if is_adapted else "mapped", None if parallel else "cpu"
            stages += [
                save_stage(step, pretrained=not is_adapted),
                resume_stage(step, weights=weights, state=state, asked=bool(options.resume)),
            ]
        return stages

    def notes(self, target: Any) -> list[str]:
        """Say what the step leaves out."""
        notes = []
        if target.args.n_gpu > 1:
            notes.append(
                "The figures are for one GPU. On several in one process the Trainer uses nn.DataParallel, "
                "and the first also gathers the others' outputs."
            )
        return notes

    def metrics_from(self) -> tuple[str, ...]:
        """Return the folders whose code reads values only to log them, or to sample tokens."""
        return ()

    def read_data(self, trainer: Any, model: nn.Module, loader: Any, kind: str = "train") -> None:
        """Give the copy its longest rows, and the collator that its loader has for them."""
        if loader is None:
            if trainer._fxmem.datasets["train_dataset"] is None:
                raise InputError("The trainer has no train_dataset. Pass a batch as the second argument.")
            own = trainer_copy.rebound(trainer)
            vars(own).update(trainer._fxmem.datasets, model=model, accelerator=copy.copy(own.accelerator))
            own.accelerator.prepare = lambda loader: loader
            if getattr(own.args, "train_sampling_strategy", None) != "batch_rebalance":
                own._get_train_sampler = lambda *_: None  # one that groups by length reads all rows
            own._get_eval_sampler, own._eval_dataloaders = lambda *_: None, {}
            with isolated(), torch.random.fork_rng(devices=[]), explained():
                loader = getattr(own, f"get_{kind}_dataloader")()
        rows, trainer.data_collator = rows_of(loader)
        trainer._fxmem.rows = rows
        if trainer.data_collator is not None:
            trainer.args.per_device_train_batch_size = rows.batch_size

    def batch(self, trainer: Any, length: int | None) -> tuple[Any, list[str]]:
        """Return the longest batch, or the one with sequences of this length, and notes."""
        rows: Rows = trainer._fxmem.rows
        collate: Collate | None = trainer.data_collator
        size = trainer.args.per_device_train_batch_size
        if collate is None:
            return rows.longest_batch(only_row, 1), rows.note()
        if length is not None:
            if not rows.have_tokens():
                raise InputError("The length can be changed only where the dataset's rows hold input_ids.")
            if getattr(collate, "max_length", None) is not None:
                collate = copy.copy(collate)
                vars(collate)["max_length"] = length
            return rows.longest_batch(collate, size, length), []
        inner = getattr(collate, "data_collator", collate)  # inside the one that drops unused columns
        limit = getattr(trainer.args, "max_length", None) or getattr(inner, "max_length", None)
        if rows.is_complete or not limit or not rows.have_tokens():
            size = min(size, rows.seen) if rows.is_complete and size == rows.batch_size else size
            return rows.longest_batch(collate, size), rows.note()
        note = f"Not all of the data was read, so each sequence is taken to have max_length={limit} tokens."
        return rows.longest_batch(collate, size, limit, cut=False), [note]

    def example_of(self, trainer: Any, inputs: Any) -> Any:
        """Return the step's example input for what a real `training_step` is given."""
        return dict(inputs) if isinstance(inputs, Mapping) else inputs

    def set_arguments(self, trainer: Any, arguments: dict[str, Any]) -> None:
        """Give a copy other arguments, as if it had been made with them."""
        own = trainer.args = copy.copy(trainer.args)
        for name, value in arguments.items():
            if not hasattr(own, name):
                raise InputError(f"{type(own).__name__} has no argument {name}.")
            names = _CHECKPOINTING if name in _CHECKPOINTING else (name,)
            vars(own).update({name: value for name in names if hasattr(own, name)})
        if "optim" in arguments:
            own.optim = sys.modules["transformers.training_args"].OptimizerNames(own.optim)
            trainer.optimizer_cls_and_kwargs = None
        if arguments.keys() & {"bf16", "fp16"}:
            own.fp16, own.bf16 = (
                own.fp16 and not arguments.get("bf16"),
                own.bf16 and not arguments.get("fp16"),
            )
            own.mixed_precision = "no"

    def adopt(self, trainer: Any, old: Any, new: Any) -> None:
        """Do for another model what the trainer's constructor did for its own."""

    @contextlib.contextmanager
    def micro_batches(self, trainer: Any, batch: Any) -> Iterator[Iterator[Any]]:
        """Yield an optimizer step's batches. The Trainer has all of them on the device from the start."""
        count = trainer.args.gradient_accumulation_steps
        yield (map_tensors(torch.clone, batch) if index else batch for index in range(count))

    @contextlib.contextmanager
    def evaluation_inputs(self, trainer: Any, batch: Any) -> Iterator[Callable[[Any], Any]]:
        """Yield a function from such a batch to what the evaluation's loader gives for it."""
        yield functools.partial(map_tensors, torch.clone)

    def before_micro_batch(self, trainer: Any, index: int) -> None:
        """Make a micro-batch stand for those that are skipped."""

    def _described(
        self, step: Step, trainer: Any, notes: list[str], *, rebatch: bool, length: int | None = None
    ) -> Step:
        with isolated(), explained():
            trainer_copy.begin_training(trainer, step.model)
        batch, about_data = self.batch(trainer, length) if rebatch else (step.example_input, [])
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        arguments = trainer.args
        names = (*_DECIDING, next(name for name in _CHECKPOINTING if hasattr(arguments, name)))
        values = {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}
        kind = _library_class(trainer)
        setup = TrainerSetup(
            kind=kind.__name__,
            library=kind.__module__.partition(".")[0],
            arguments_class=_library_class(arguments).__name__,
            arguments={name: getattr(value, "value", value) for name, value in values.items()},
            batch_size=arguments.per_device_train_batch_size,
            accumulation=arguments.gradient_accumulation_steps,
            length=length or self.length(trainer, batch),
            notes=(*notes, *about_data),
            metrics_from=self.metrics_from(),
            with_arguments=functools.partial(self._with_arguments, notes, length),
            resized=self._resized,
        )
        loop = functools.partial(_optimizer_step, self, trainer)
        return step.replace(example_input=batch, step=loop, trainer=setup)

    def length(self, trainer: Any, batch: Any) -> int | None:
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(tokens, torch.Tensor) or tokens.dim() < 2:
            return None
        is_flat = len(tokens) == 1 and "attention_mask" not in batch  # padding-free
        return tokens.shape[-1] // (trainer.args.per_device_train_batch_size if is_flat else 1)

    def _resized(self, step: Step, batch_size: int, accumulation: int, length: int | None = None) -> Step:
        assert step.trainer is not None
        arguments = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        return step.trainer.with_arguments(
            step, **arguments, **({self.length_argument: length} if length else {})
        )

    def _with_arguments(
        self, notes: list[str], length: int | None, step: Step, /, model: Any = None, **arguments: Any
    ) -> Step:
        """A `model` takes the place of the step's, and may be changed."""
        loop: Any = step.options.step
        assert step.trainer is not None
        trainer, before = trainer_copy.rebound(loop.args[1]), step.trainer
        trainer._fxmem = copy.copy(trainer._fxmem)
        trainer._fxmem.patches = copy.copy(trainer._fxmem.patches)
        new_length = arguments.get(self.length_argument)
        if not hasattr(trainer.args, self.length_argument):  # the user's own code truncates
            arguments.pop(self.length_argument, None)
        self.set_arguments(trainer, arguments)
        trainer.neftune_noise_alpha = None  # the model has its hook
        is_new = model is not None
        if is_new:
            self.adopt(trainer, step.model, model)
        model, _ = trainer_copy.unprepared_copy(model if is_new else step.model)
        if any(arguments.get(name) is False for name in _CHECKPOINTING):
            next(filter(None, (getattr(model, f"{name}_disable", None) for name in _CHECKPOINTING)))()
        size = trainer.args.per_device_train_batch_size
        is_resized = size != before.batch_size or new_length is not None
        has_rows = trainer._fxmem.rows is not None and trainer.data_collator is not None
        batch = step.example_input
        if is_resized and not has_rows:
            samples = Batch(batch)
            batch = samples.resized(math.ceil(samples.size * size / before.batch_size))[0]
            batch = Batch(batch).lengthened(new_length)[0] if new_length else batch
        rewrite, step = vars(step.model).get(STATE), step.replace(model=model, example_input=batch)
        if (
            "optim" in arguments
            or (is_new and isinstance(step.options.optimizer, torch.optim.Optimizer))
            or getattr(step.options.optimizer, "func", None) is trainer_copy.make_optimizer
        ):
            step = step.replace(optimizer=_factory(trainer))
        step = self._described(step, trainer, notes, rebatch=has_rows, length=new_length or length)
        return step if rewrite is None else step.replace(model=apply(model, rewrite.recipe))

    def configure(self, target: Any, config: Any, keywords: Mapping[str, Any]) -> tuple[Any, Any, list[str]]:
        if target.args.n_gpu > 1:
            raise InputError(
                "On several GPUs in one process the Trainer uses nn.DataParallel, which a wrapped model does "
                "not support. Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        if target.is_deepspeed_enabled:
            raise InputError("fxmem cannot wrap a Trainer under DeepSpeed. analyze and fit predict it.")
        if keywords.get("step") is None:
            loop = {"accumulation": target.args.gradient_accumulation_steps, "keep_output": False}
            if target.accelerator.native_amp:
                is_fp16 = target.accelerator.mixed_precision == "fp16"
                loop["autocast"] = torch.float16 if is_fp16 else torch.bfloat16
            keywords = {**loop, **keywords}
        # A chunked loss that only the mode implies must not break the loss.
        stock = sys.modules["transformers.trainer"].Trainer.compute_loss
        is_implied = isinstance(config, Config) and config.chunks_loss and config.use_chunked_loss is None
        if is_implied and getattr(target.compute_loss, "__func__", None) is not stock:
            return dataclasses.replace(config, use_chunked_loss=False), keywords, [_OWN_LOSS]
        return config, keywords, []

    def link(
        self, target: Any, on_train_begin: Callable[[Any], None], on_batch: Callable[[Any], None]
    ) -> None:
        self.unlink(target)
        target.add_callback(_callback_class()(functools.partial(on_train_begin, target)))
        target.training_step = _WatchedStep(self, target, on_batch)

    def unlink(self, target: Any) -> None:
        target.pop_callback(_callback_class())
        if isinstance(watched := vars(target).get("training_step"), _WatchedStep):
            del target.training_step
            if target.training_step != watched.fxmem_replaces:
                target.training_step = watched.fxmem_replaces


class _WatchedStep:
    """A Trainer's `training_step` that shows its batch first."""

    __slots__ = ("_adapter", "_on_batch", "_trainer", "fxmem_replaces")

    def __init__(self, adapter: TransformersAdapter, trainer: Any, on_batch: Callable[[Any], None]) -> None:
        self._adapter, self._trainer, self._on_batch = adapter, trainer, on_batch
        self.fxmem_replaces = trainer.training_step

    def __call__(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._on_batch(self._adapter.example_of(self._trainer, inputs))
        try:
            return self.fxmem_replaces(model, inputs, *args, **kwargs)
        finally:
            self._on_batch(None)


def _optimizer_step(adapter: TransformersAdapter, copy: Any, model: Any, batch: Any, optimizer: Any) -> Any:
    """The body of the Trainer's loop. From the second on, each micro-batch meets what the one before met."""
    with (
        trainer_copy.running(copy, model, optimizer) as trainer,
        adapter.micro_batches(trainer, batch) as stream,
    ):
        arguments = trainer.args
        count = trainer.current_gradient_accumulation_steps = arguments.gradient_accumulation_steps
        batches, items = trainer.get_batch_samples(stream, count, arguments.device)
        is_parallel = hasattr(model, "no_sync") or hasattr(model, "set_requires_gradient_sync")
        distinct = min(count, 2 + is_parallel)
        for index in range(distinct):
            adapter.before_micro_batch(trainer, index)
            with contextlib.nullcontext() if index == distinct - 1 else _no_sync(model):
                loss = trainer.training_step(model, batches[index], items)
        if optimizer is not None:
            trainer.accelerator.clip_grad_norm_(model.parameters(), arguments.max_grad_norm or math.inf)
            trainer.optimizer.step()
        model.zero_grad()
    return loss


@contextlib.contextmanager
def _no_sync(model: Any) -> Iterator[None]:
    set_sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
    set_sync(False)
    with getattr(model, "no_sync", contextlib.nullcontext)():
        yield
    set_sync(True)


def _factory(trainer: Any) -> Any:
    return seeing_the_model(functools.partial(trainer_copy.make_optimizer, trainer))


def _precision(autocast: torch.dtype | None) -> dict[str, bool]:
    return {"bf16": autocast is torch.bfloat16, "fp16": autocast is torch.float16}


def _compile_of(trainer: Any) -> dict[str, Any] | None:
    """Return how Accelerate compiles the model: as `torch_compile` says, or its own configuration."""
    kind = sys.modules["accelerate.utils"].TorchDynamoPlugin
    plugin = kind(backend=trainer.args.torch_compile_backend, mode=trainer.args.torch_compile_mode)
    backend = plugin.backend.value.lower()
    if backend == "no":
        return None
    keywords = {name: getattr(plugin, name) for name in ("mode", "options", "dynamic", "fullgraph")}
    chosen = {name: value for name, value in keywords.items() if value not in (None, "default")}
    return {**chosen, "backend": backend, "blocks": bool(plugin.use_regional_compilation)}


def _parallel_of(trainer: Any) -> Parallel | None:
    ranks = trainer.args.world_size
    return None if ranks == 1 else DDP(ranks)


def _autocast(arguments: Any) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(trainer_copy.precision_of(arguments))


def _library_class(item: Any) -> type:
    return next(cls for cls in type(item).__mro__ if cls.__module__.partition(".")[0] in _LIBRARIES)


@functools.cache
def _callback_class() -> Any:
    class FxmemCallback(sys.modules["transformers.trainer_callback"].TrainerCallback):  # type: ignore[misc, name-defined]
        def __init__(self, begin: Callable[[], None]) -> None:
            self._begin = begin

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self._begin()

    return FxmemCallback
