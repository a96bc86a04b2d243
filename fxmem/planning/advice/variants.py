"""A step with some changes made, both as fxmem simulates it and as its user would write it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fxmem._utils.pytree import is_kv_cache, named_tensors
from fxmem.analysis import Prediction, predict
from fxmem.capture import Guesser, capture_context, past_checks
from fxmem.capture.batch import Batch
from fxmem.capture.loss_reduction import LossWatcher
from fxmem.devices.catalogue import CARDS
from fxmem.errors import InputError
from fxmem.planning.recapture import prove
from fxmem.recipes import Recipe
from fxmem.step import Step

EACH_STEP = "# In each step:"
_IMPORTS = {"torch": "import torch", "nn": "from torch import nn", "fxmem": "import fxmem"}
_IMPORTS |= {name: f"import {name}" for name in ("bitsandbytes", "dataclasses", "os")}
_IMPORTS["torchao"] = "import torchao.optim"
_IMPORTS["fsdp"] = "from torch.distributed import fsdp"


@dataclass(frozen=True)
class Habits:
    """What one capture shows of how a step is written."""

    loss: str = ""  # source that computes it from `output`
    is_own_loss: bool = False
    batch_dim: int = 0


def habits_of(step: Step) -> Habits:
    if step.options.step is not None:
        return Habits()
    return past_checks(lambda guesser: _habits(step, guesser), step)


def _habits(step: Step, guesser: Guesser) -> Habits:
    options = step.options
    with capture_context(step.replace(parallel=None), guesser) as run, LossWatcher() as watcher:
        output = run.forward()
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if options.loss is not None:
            source = "loss_fn(output)" if options.target is None else "loss_fn(output, target)"
        elif isinstance(own, torch.Tensor):
            source = 'output["loss"]' if isinstance(output, Mapping) else "output.loss"
            source += ".mean()" * (own.numel() != 1)
        elif isinstance(output, torch.Tensor) and output.numel() == 1:
            source = "output"
        else:
            tensors = named_tensors(output, "output", is_kv_cache).items()
            source = " + ".join(f"{name}.sum()" for name, tensor in tensors if tensor.requires_grad)
    try:
        batch = Batch(step.example_input, options.target)
        is_sequence_first = batch.size != batch.length and (batch.size, batch.length) in watcher.sequences
    except InputError:
        is_sequence_first = False
    return Habits(source, source in ("output", "output.loss", 'output["loss"]'), int(is_sequence_first))


@dataclass(frozen=True)
class Variant:
    """`step` is what is simulated: with a `micro_batch`, one of those."""

    step: Step
    habits: Habits
    title: str = ""
    cost: str = ""
    recipe: Recipe | None = None
    setup: tuple[str, ...] = ()
    micro_batch: int | None = None
    accumulate_words: tuple[str, ...] = ()  # the keywords without which `accumulate` refuses the step
    outer_steps: int = 1  # the loop's own accumulation
    scales_loss: bool = False
    drops_result: bool = False  # of the user's own step

    @cached_property
    def prediction(self) -> Prediction:
        return predict(self.step) if self.recipe is None else prove(self.step, self.recipe)

    def known_to_give(self, prediction: Prediction) -> Variant:
        vars(self)["prediction"] = prediction
        return self

    def changed(self, title: str, cost: str, *lines: str, step: Any = None, **fields: Any) -> Variant:
        """Return a variant with more lines of setup, changes to its step, and other fields."""
        changed = self.step.replace(**(step or {}))
        return dataclasses.replace(
            self, title=title, cost=cost, setup=(*self.setup, *lines), step=changed, **fields
        )

    @property
    def batch(self) -> Batch:
        return Batch(self.step.example_input, self.step.options.target, self.habits.batch_dim)

    def keywords(self) -> list[str]:
        """Return the step keywords that describe this loop, as source."""
        options, card = self.step.options, self.step.card
        words = [f"{key}={name}" for key, name in _NAMES.items() if getattr(options, key) is not None]
        words += ["optimizer=None"] * (options.optimizer is None)
        device = repr(card.name if card else "cpu") if card is None or card in CARDS.values() else _call(card)
        words.append(f"device={device}")
        for field in dataclasses.fields(options):
            value = getattr(options, field.name)
            if field.name not in (*_NAMES, "device") and value != field.default:
                words.append(f"{field.name}={_source(value)}")
        return words

    def snippet(self) -> str:
        body = "\n".join([*self.setup, *[""] * bool(self.setup), EACH_STEP, *self._step_lines()])
        imports = [line for name, line in _IMPORTS.items() if re.search(rf"(?<![\w.'\"]){name}\.\w", body)]
        return "\n".join(
            [*sorted(imports, key=lambda line: (line[0] == "f", line)), *[""] * bool(imports), body]
        )

    def _step_lines(self) -> list[str]:
        options = self.step.options
        if options.step is not None:
            return [f"{'' if self.drops_result else 'result = '}step(model, inputs, optimizer)"]
        if not options.training:
            return ["model.eval()", "with torch.no_grad():", *_indented(self._forward_lines())]
        loss = "loss" if self.outer_steps == 1 else f"(loss / {self.outer_steps})"
        backward = f"scaler.scale({loss}).backward()" if self.scales_loss else f"{loss}.backward()"
        lines = self._accumulate_lines(backward) if self.micro_batch else [*self._forward_lines(), backward]
        lines += [f"# After every {self.outer_steps} batches:"] * (self.outer_steps > 1)
        if options.optimizer is None:
            return [*lines, "model.zero_grad()"]
        update = ["scaler.step(optimizer)", "scaler.update()"] if self.scales_loss else ["optimizer.step()"]
        return [*lines, *update, "optimizer.zero_grad()"]

    def _forward_lines(self) -> list[str]:
        options, inputs = self.step.options, self.step.example_input
        is_several = isinstance(inputs, tuple) and not isinstance(inputs, nn.utils.rnn.PackedSequence)
        lines = [f"output = model({'**' if isinstance(inputs, Mapping) else '*' * is_several}inputs)"]
        if options.training or options.loss is not None:
            lines.append(f"loss = {self.habits.loss}")
        if options.autocast is not None:
            device = "cuda" if self.step.card else "cpu"
            lines = [f'with torch.autocast("{device}", dtype={options.autocast}):', *_indented(lines)]
        return lines + ["del output"] * (not options.keep_output)

    def _accumulate_lines(self, backward: str) -> list[str]:
        options, habits = self.step.options, self.habits
        words = ["model", "inputs", f"micro_batch={self.micro_batch}"]
        if options.loss is not None:
            words += ["loss=loss_fn", *["target=target"] * (options.target is not None)]
        elif not habits.is_own_loss:
            words.append(f"loss=lambda output: {habits.loss}")
        words += [*self.accumulate_words, *["batch_dim=1"] * habits.batch_dim]
        words += [f"autocast={options.autocast}"] * (options.autocast is not None)
        words += [f"backward=lambda loss: {backward}"] * (backward != "loss.backward()")
        return [call("loss = fxmem.accumulate", words)]


_NAMES = {"loss": "loss_fn", "target": "target", "optimizer": "optimizer", "step": "step"}


def call(function: str, arguments: list[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    return (
        line if len(line) <= 96 else "\n".join([f"{function}(", *(f"    {word}," for word in arguments), ")"])
    )


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _source(value: Any) -> str:
    if isinstance(value, type):  # a unit, which its name stands for
        return repr(value.__name__)
    if isinstance(value, tuple) and not all(isinstance(entry, int) for entry in value):
        return f"[{', '.join(map(_source, value))}]"
    return _call(value) if dataclasses.is_dataclass(value) else repr(value)


def _call(value: Any) -> str:
    """Return source that makes one of fxmem's dataclasses, or a policy of FSDP's."""
    fields = [f for f in dataclasses.fields(value) if f.repr and getattr(value, f.name) != f.default]
    home = "fxmem" if type(value).__module__.startswith("fxmem.") else "fsdp"
    words = (f"{field.name}={_source(getattr(value, field.name))}" for field in fields)
    return f"{home}.{type(value).__name__}({', '.join(words)})"


def cutting(whole: Any, part: Any, name: str) -> str:
    """Return source that makes `part`, the first samples of the pytree `whole` that `name` holds."""
    if whole is part:
        return name
    if isinstance(whole, torch.Tensor):
        dim = next((dim for dim, size in enumerate(part.shape) if size != whole.shape[dim]), 0)
        return f"{name}[{':, ' * dim}:{part.shape[dim]}].clone()"
    if isinstance(whole, Mapping):
        if len(each := {cutting(whole[key], part[key], "value") for key in whole}) == 1:
            return f"{{key: {each.pop()} for key, value in {name}.items()}}"
        entries = (f"{key!r}: {cutting(whole[key], part[key], f'{name}[{key!r}]')}" for key in whole)
        return f"{{{', '.join(entries)}}}"
    if dataclasses.is_dataclass(whole):
        keys = [field.name for field in dataclasses.fields(whole) if field.init]
        words = (f"{key}={cutting(getattr(whole, key), getattr(part, key), f'{name}.{key}')}" for key in keys)
        return f"dataclasses.replace({name}, {', '.join(words)})"
    if not isinstance(whole, (list, tuple)):
        raise InputError(f"fxmem cannot write the code that makes a smaller {type(whole).__name__}.")
    if len(part) != len(whole):
        return f"{name}[:{len(part)}]"
    listed = ", ".join(cutting(*pair, f"{name}[{i}]") for i, pair in enumerate(zip(whole, part, strict=True)))
    if hasattr(whole, "_make"):
        return f"{name}._make([{listed}])"
    return f"[{listed}]" if isinstance(whole, list) else f"({listed},)"
