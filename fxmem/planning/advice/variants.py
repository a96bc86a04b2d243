"""A step with some changes made, both as fxmem simulates it and as its user would write it."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fxmem._utils.garbage import collecting_after
from fxmem._utils.imports import unheard
from fxmem.analysis import Prediction, predict
from fxmem.analysis.logits import find_projections, logits_hints
from fxmem.analysis.run_peaks import offloaded_bytes
from fxmem.analysis.samples import check_step
from fxmem.capture import Guesser, capture_context, past_checks
from fxmem.capture.batch import Batch
from fxmem.capture.blocks import find_blocks
from fxmem.capture.loss_reduction import LossWatcher
from fxmem.capture.models.build import base_of
from fxmem.capture.models.liger import GlobalPatches
from fxmem.devices.catalogue import CARDS
from fxmem.errors import InputError
from fxmem.graph import Category, Operation
from fxmem.optimizers import TrainerOptimizer
from fxmem.planning.advice.figures import Figures
from fxmem.planning.advice.script import Script, script_of
from fxmem.planning.advice.source import call, literal, with_imports
from fxmem.planning.advice.suggestions import Suggestion
from fxmem.planning.recapture import prove
from fxmem.recipes import Recipe
from fxmem.step import Step

EACH_STEP = "# In each step:"
OTHER_ARGUMENTS = "# and your other arguments"
WORTH_SAYING = 0.01  # of the peak
_STATE = (Category.PARAMETERS, Category.OPTIMIZER)
CHECKPOINTING = {"activation_checkpointing", "gradient_checkpointing"}


@dataclass(frozen=True)
class Habits:
    """What one capture shows of how a step is written."""

    loss: str = ""  # source that computes it from `output`
    batch_dim: int = 0

    @property
    def is_own_loss(self) -> bool:
        return self.loss in ("output", "output.loss", 'output["loss"]')


@dataclass(frozen=True)
class Facts:
    """What holds for the step before any change, so that a remedy needs no analysis to know if it applies."""

    step: Step
    script: Script | None
    peak_bytes: int
    fits: bool
    state_bytes: int  # of the weights and the optimizer
    fusable_bytes: int  # the activations and temporaries at the peak, unless the step is compiled already
    room_bytes: int  # on the device, beside the context
    optimizer: str | None  # its name, if it is one of torch.optim
    has_large_logits: bool
    keeps_all: bool  # the built-in loop, with nothing recomputed, offloaded or compiled
    lacks_bfloat16: bool  # and attention falls back to the math kernel for that
    habits: Habits

    def is_worth_saying(self, peak_bytes: int) -> bool:
        return self.peak_bytes - peak_bytes >= WORTH_SAYING * self.peak_bytes

    @cached_property
    def splitting(self) -> Any:
        return check_step(self.step, self.habits.batch_dim)


def starting_point(step: Step, prediction: Prediction, is_pretrained: bool) -> Variant:
    timeline, card, script = prediction.timeline, step.card, script_of(step, is_pretrained)
    operations, name = timeline.operations, timeline.recording.optimizer
    given, loss = step.options.optimizer, timeline.recording.loss_source
    cls = type(given) if isinstance(given, torch.optim.Optimizer) else given
    cls = cls.kind if isinstance(cls, TrainerOptimizer) else cls
    is_stock = given is not None and (
        not isinstance(cls, type) or cls is getattr(torch.optim, name or "", None)
    )
    facts = Facts(
        step,
        script,
        prediction.peak_bytes,
        prediction.fits,
        state_bytes=sum(s.nbytes for s in timeline.step.residents() if s.category in _STATE),
        fusable_bytes=0
        if timeline.recording.is_compiled
        else sum(timeline.breakdown.get(key, 0) for key in ("activations", "temporaries")),
        room_bytes=timeline.capacity_bytes - (timeline.card.context_bytes if timeline.card else 0),
        optimizer=name if is_stock else None,
        has_large_logits=bool(logits_hints(timeline))
        or any(operations[each.loss].site.module is not None for each in find_projections(operations)),
        habits=Habits(loss) if script and loss else habits_of(step),  # transformers puts the batch first
        keeps_all=step.options.step is None
        and not (timeline.recording.is_compiled or offloaded_bytes(timeline))
        and not any(op.recomputed for op in operations),
        lacks_bfloat16=card is not None and card.capability < (8, 0) and _has_math_in_bfloat16(operations),
    )
    base = Variant(step, facts, script, outer_steps=step.options.accumulation)
    vars(base)["figures"] = base.figures_of(prediction)
    return base


def _has_math_in_bfloat16(operations: Sequence[Operation]) -> bool:
    """Only the math kernel calls `_safe_softmax`. It computes in float32, and casts its inputs for that."""
    sites = {each.site for each in operations if each.target is torch.ops.aten._safe_softmax.default}
    reads = (storage for each in operations if each.site in sites for storage in each.reads)
    return any(storage.value.dtype is torch.bfloat16 for storage in reads)


def habits_of(step: Step) -> Habits:
    if step.options.step is not None:
        return Habits()
    return past_checks(lambda guesser: _habits(step, guesser), step)


def _habits(step: Step, guesser: Guesser) -> Habits:
    options = step.options
    with capture_context(step.replace(parallel=None), guesser) as run, LossWatcher() as watcher:
        output = run.forward()
        if options.loss is not None:
            source = "loss_fn(output)" if options.target is None else "loss_fn(output, target)"
        else:
            if options.training:
                run.loop.assumed_loss(output)
            source = run.loop.assumed_loss.source
    try:
        batch = Batch(step.example_input, options.target)
        is_sequence_first = batch.size != batch.length and (batch.size, batch.length) in watcher.sequences
    except InputError:
        is_sequence_first = False
    return Habits(source, int(is_sequence_first))


@dataclass(frozen=True)
class Variant:
    """`step` is what is simulated: with a `micro_batch`, one of those."""

    step: Step
    facts: Facts
    script: Script | None
    title: str = ""
    cost: str = ""
    recipe: Recipe | None = None
    setup: tuple[str, ...] = ()
    micro_batch: int | None = None
    cached: Step | None = None  # what is simulated instead, where `accumulate` caches gradients
    accumulate_words: tuple[str, ...] = ()  # the keywords without which `accumulate` refuses the step
    outer_steps: int = 1  # the loop's own accumulation
    scales_loss: bool = False
    drops_result: bool = False  # of the user's own step
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # changes to the trainer's
    passed: tuple[str, ...] = ()  # the names that the trainer is made with, beside its arguments
    patches: GlobalPatches = dataclasses.field(default_factory=GlobalPatches)

    @cached_property
    def prediction(self) -> Prediction:
        # Liger warns as it loads its kernels, transformers as checkpointing turns its cache off, and Dynamo
        # at its limit of recompilations.
        is_loud = self.script is not None and (self.script.liger or self.script.recomputes)
        is_loud |= self.step.options.compile != self.facts.step.options.compile
        with self.patches.applied(), unheard() if is_loud else contextlib.nullcontext():
            step = self.cached or self.step
            return predict(step) if self.recipe is None else prove(step, self.recipe)

    @cached_property
    def figures(self) -> Figures:
        """The prediction is let go."""
        with collecting_after():
            figures = self.figures_of(self.prediction)
            del vars(self)["prediction"]
        return figures

    def figures_of(self, prediction: Prediction) -> Figures:
        """A verdict can cost as much as a capture. If the step fits, an idle change's is never shown."""
        is_idle = self.facts.fits and not self.facts.is_worth_saying(prediction.peak_bytes)
        fits = is_idle or prediction.fits
        return Figures.of(prediction, fits, find_blocks(self.step.model) if self.has_own_switch else [])

    @property
    def has_own_switch(self) -> bool:
        """Is this a transformers model that can checkpoint its layers itself?"""
        return self.script is not None and base_of(self.step.model).supports_gradient_checkpointing

    def suggestion(self, kind: str, gives_up: str) -> Suggestion:
        peak, fits = self.figures.peak_bytes, self.figures.fits
        saved = self.facts.peak_bytes - peak
        return Suggestion(kind, self.title, peak, saved, fits, self.cost, self.snippet(), gives_up)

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
        return Batch(self.step.example_input, self.step.options.target, self.facts.habits.batch_dim)

    def keywords(self) -> list[str]:
        """Return the step keywords that describe this loop, as source."""
        options, card = self.step.options, self.step.card
        words = [f"{key}={name}" for key, name in _NAMES.items() if getattr(options, key) is not None]
        words += ["optimizer=None"] * (options.optimizer is None)
        device = repr(card.name if card else "cpu") if card is None or card in CARDS.values() else _call(card)
        words.append(f"device={device}")
        for each in dataclasses.fields(options):
            value = getattr(options, each.name)
            if each.name not in (*_NAMES, "device") and value != each.default:
                words.append(f"{each.name}={_source(value)}")
        return words

    def snippet(self) -> str:
        if self.step.trainer is not None:
            return with_imports([*self.setup, *self._trainer_lines()])
        return with_imports([*self.setup, *[""] * bool(self.setup), EACH_STEP, *self._step_lines()])

    def _trainer_lines(self) -> list[str]:
        """Give the arguments that decide memory and are not the defaults, and mark those that change."""
        now, before = self.step.trainer, self.facts.step.trainer
        assert now is not None and before is not None
        is_lightning = now.library == "lightning"
        home = "transformers" if now.arguments_class.endswith("TrainingArguments") else now.library
        cls = None if is_lightning else getattr(sys.modules[home], now.arguments_class, None)
        defaults = {each.name: each.default for each in dataclasses.fields(cls)} if cls else {}
        function = f"{home}.{now.arguments_class}" if cls or is_lightning else "type(args)"
        lines = [f"{'trainer' if is_lightning else 'args'} = {function}("]
        for name, value in now.arguments.items():
            if value != (old := before.arguments[name]):
                lines.append(f"    {name}={literal(value)},  # was {literal(old)}")
            elif name not in defaults or value != defaults[name]:
                lines.append(f"    {name}={literal(value)},")
        lines += [f"    {OTHER_ARGUMENTS}", ")"]
        if self.passed:
            words = ", ".join(f"{name}={name}" for name in ("args", *self.passed))
            drops = "peft_config" in self.passed and now.kind == "DPOTrainer"
            lines.append(f"# Make your {now.kind} with {words}{' and no ref_model' * drops}.")
        return lines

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
            lines.append(f"loss = {self.facts.habits.loss}")
        if options.autocast is not None:
            device = "cuda" if self.step.card else "cpu"
            lines = [f'with torch.autocast("{device}", dtype={options.autocast}):', *_indented(lines)]
        return lines + ["del output"] * (not options.keep_output)

    def _accumulate_lines(self, backward: str) -> list[str]:
        options, habits = self.step.options, self.facts.habits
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
