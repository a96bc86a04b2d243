"""Run a transformers Trainer's `evaluate()` on a few batches that meet what all the others would gather."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch

from fxmem._utils.pytree import map_tensors, named_tensors
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.stages import Stage, apart_from_training
from fxmem.errors import CaptureError, InputError
from fxmem.step import Step
from fxmem.training.adapters import trainer_copy

_REAL_BATCHES = 3  # the first, which the others are copied from, the last full one, and the last
_GATHERS = (
    "The Trainer gathers predictions for compute_metrics on the device. Set eval_accumulation_steps=1, or "
    "reduce the logits in preprocess_logits_for_metrics."
)
_SMALLER = "Lower per_device_eval_batch_size."


@dataclass(frozen=True)
class _Schedule:
    """One rank's batches."""

    count: int
    ranks: int
    window: int  # batches between two moves to the host


def evaluation_stages(
    adapter: Any, step: Step, trainer: Any, batch: Any, arguments: Mapping[str, Any]
) -> list[Stage]:
    """Return a stage for each evaluation set of `trainer`, a copy, which is given other `arguments`."""
    data = trainer._fxmem.datasets["eval_dataset"]
    datasets = data.values() if isinstance(data, dict) else [] if data is None else [data]
    stages = []
    for dataset in datasets:
        own = trainer_copy.rebound(trainer)
        own._fxmem = copy.copy(own._fxmem)
        own._fxmem.datasets = {"train_dataset": dataset, "eval_dataset": dataset}
        adapter.set_arguments(own, dict(arguments))
        try:
            stages.append(_stage(adapter, step, own, dataset, batch))
        except (CaptureError, InputError) as error:
            note = f"The run's evaluation could not be followed, and is not counted. {error}"
            stages.append(Stage("evaluation", None, notes=(note,)))
    return stages


def _stage(adapter: Any, step: Step, trainer: Any, dataset: Any, batch: Any) -> Stage:
    arguments = trainer.args
    size = arguments.per_device_train_batch_size = arguments.per_device_eval_batch_size
    ranks = step.options.parallel.data_ranks if step.options.parallel else 1
    rows, notes = len(dataset) if isinstance(dataset, Sized) else None, []
    if batch is None:
        adapter.read_data(trainer, step.model, None, "eval")
        batch, notes = adapter.batch(trainer, None)
        notes = [f"In evaluation: {note.replace('the second argument', 'evaluate=')}" for note in notes]
        rows = trainer._fxmem.rows.seen if rows is None and trainer._fxmem.rows.is_complete else rows
    gathers = not (trainer.compute_metrics is None or arguments.prediction_loss_only)
    gathers = gathers and not arguments.batch_eval_metrics
    window = None if arguments.batch_eval_metrics else arguments.eval_accumulation_steps
    if rows is None and gathers and window is None:
        raise InputError(f"The evaluation data has no length. {_GATHERS}")
    rows = size * ranks * max(2 * (window or 0), _REAL_BATCHES) if rows is None else rows
    count, rest = divmod(rows, size * ranks)
    last = batch
    if rest and (count == 0 or not arguments.dataloader_drop_last):
        count += 1
        if ranks == 1 and count > 1 and trainer._fxmem.rows is not None:  # several ranks fill their batches
            last = adapter.batch(_with_batch_size(trainer, rest), None)[0]
    schedule = _Schedule(count, ranks, min(window or count, count))
    function = functools.partial(_evaluate, adapter, trainer, schedule)
    batches = [dict(each) if isinstance(each, Mapping) else each for each in (batch, last)]
    remedy = _GATHERS if gathers and schedule.window > 1 else _SMALLER
    return Stage("evaluation", apart_from_training(step, function, batches), notes=(*notes,), remedy=remedy)


def _with_batch_size(trainer: Any, size: int) -> Any:
    own = trainer_copy.rebound(trainer)
    own.args = copy.copy(own.args)
    own.args.per_device_train_batch_size = size
    return own


class _Done(Exception):
    """What follows the last batch runs on the host."""


def _evaluate(adapter: Any, copied: Any, schedule: _Schedule, model: Any, batches: Any, _: Any) -> int:
    """Return the bytes that are gathered on the host."""
    with (
        torch.enable_grad(),  # it is for prediction_step to turn them off
        trainer_copy.running(copied, model, None) as trainer,
        adapter.evaluation_inputs(trainer, batches[0]) as inputs_of,
    ):
        loader = _Loader(schedule, [functools.partial(inputs_of, batch) for batch in batches], trainer.args)
        accelerator = trainer.accelerator
        accelerator._models = [model]  # or it is prepared again
        accelerator.gather = accelerator.gather_for_metrics = trainer.gather_function = loader.gather
        trainer.get_eval_dataloader = lambda *_, **__: loader
        trainer.control = copy.copy(trainer.control)
        if trainer.args.eval_accumulation_steps is not None:
            trainer.args.eval_accumulation_steps = min(schedule.window, _REAL_BATCHES)
        if trainer.compute_metrics is not None:
            trainer.compute_metrics = functools.partial(_if_it_runs, trainer.compute_metrics)
        library = sys.modules["transformers.trainer"]
        with for_this_thread(library, "EvalLoopContainer", loader.container), contextlib.suppress(_Done):
            trainer.evaluate()
    return loader.gathered_bytes


def _if_it_runs(compute_metrics: Any, *args: Any, **kwargs: Any) -> None:
    """With `batch_eval_metrics` it is given each batch's tensors. Its scores may need their real values."""
    with contextlib.suppress(Exception):
        compute_metrics(*args, **kwargs)


class _Loader:
    def __init__(self, schedule: _Schedule, batches: list[Any], arguments: Any) -> None:
        self._schedule, self._batches, self._device = schedule, batches, arguments.device
        self._containers: list[Any] = []
        self._on_host: list[Any] = []
        self.gathered_bytes = 0

    def __iter__(self) -> Iterator[Any]:
        count, window = self._schedule.count, self._schedule.window
        # The CPU is its own host, and holds the first window's tensors until it joins them to the second's.
        windows = [window, min(window, count - window)] if self._device.type == "cpu" else [window]
        done = 0
        for size in windows:
            real = min(size, _REAL_BATCHES)
            done += size
            for index in range(real):
                yield self._batches[done == count and index == real - 1]()
                if index == 0:
                    self._repeat(size - real + 1)
        raise _Done

    def gather(self, value: Any) -> Any:
        ranks = self._schedule.ranks
        return value if ranks == 1 else map_tensors(functools.partial(_repeated, ranks), value)

    def container(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        container = kind(*args, **kwargs)
        self._containers.append(container)
        add, is_first = container.add, True

        def add_and_count(tensors: Any) -> None:
            nonlocal is_first
            for tensor in named_tensors(tensors).values() if is_first else ():
                in_numpy = 2 if tensor.dtype is torch.bfloat16 else 1
                self.gathered_bytes += in_numpy * tensor.nbytes * self._schedule.count
            is_first = False
            add(tensors)

        def to_host() -> None:
            if self._device.type == "cpu":
                self._on_host.append(container.tensors)
            container.tensors = None

        container.add, container.to_cpu_and_numpy = add_and_count, to_host
        return container

    def _repeat(self, times: int) -> None:
        for container in self._containers if times > 1 else ():
            if container.do_nested_concat:
                container.tensors = map_tensors(functools.partial(_repeated, times), container.tensors)
            elif container.tensors:
                container.tensors += map_tensors(functools.partial(_repeated, times - 1), container.tensors)


def _repeated(times: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty((times * math.prod(tensor.shape[:1]), *tensor.shape[1:]))
