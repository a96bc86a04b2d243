"""Each way to lower a peak. One returns a changed variant, or None where it does not apply."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from fxmem.analysis.logits import find_projections
from fxmem.analysis.samples import check_step
from fxmem.budgets import Budget
from fxmem.capture.parallel import parallel_layout
from fxmem.config import Config
from fxmem.errors import BudgetError, InputError
from fxmem.planning.advice.variants import Variant, call, cutting
from fxmem.planning.batch_size.search import Goal, SizeSearch, split, steps_of
from fxmem.planning.planner import Planner, unplanned_recipe
from fxmem.plans import Plan
from fxmem.recipes import Recipe
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from fxmem.rewrite.techniques.mixed_precision import Casts

_FUSED = ("Adam", "AdamW", "SGD")
_ADAM_KEYS = ("params", "lr", "betas", "eps", "weight_decay")
_EIGHT_BIT = ("bitsandbytes", "torchao")
_NEW_STATE = "Make it before training, since the old optimizer's state is not carried over."
_CHUNKED = "fxmem.Config(use_chunked_loss=True)"


def mixed_precision(base: Variant) -> Variant | None:
    options, card = base.step.options, base.step.card
    dtypes = {options.dtype or parameter.dtype for parameter in base.step.model.parameters()}
    if card is None or options.autocast is not None or torch.float32 not in dtypes:
        return None
    has_bfloat16 = card.capability >= (8, 0)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float16
    title = f"Mixed precision ({str(dtype).removeprefix('torch.')})"
    cost = "Matmuls run in 16 bits, so results change by their rounding. Weights stay in float32."
    if options.step is not None:
        config = 'fxmem.Config(mode="conservative", use_mixed_precision=True)'
        line = f"model = fxmem.transform(model, config={config})"
        return (
            base.changed(title, cost, line, recipe=Recipe(techniques=(Casts(dtype),)))
            if has_bfloat16
            else None
        )
    if has_bfloat16 or not options.training or options.optimizer is None:
        return base.changed(title, cost, step={"autocast": dtype})
    cost += f" The {card.name} has no bfloat16, so the loss has to be scaled."
    return base.changed(
        title, cost, "scaler = torch.amp.GradScaler()", step={"autocast": dtype}, scales_loss=True
    )


def drop_output(base: Variant) -> Variant | None:
    step = base.step.options.step
    if step is None:
        cost = "None, if nothing after the loss reads the output."
        return (
            base.changed("Drop the output", cost, step={"keep_output": False})
            if base.step.options.keep_output
            else None
        )

    def forgetful(model: Any, inputs: Any, optimizer: Any) -> None:
        step(model, inputs, optimizer)

    cost = "None, if you take the numbers that you need from it inside the step."
    return base.changed("Drop what the step returns", cost, step={"step": forgetful}, drops_result=True)


def fused_optimizer(base: Variant) -> Variant | None:
    name = _stock_optimizer(base)
    if name not in _FUSED:
        return None

    def build(groups: list[dict[str, Any]]) -> Any:
        return getattr(torch.optim, name)([{**g, "foreach": None, "fused": True} for g in groups], fused=True)

    return base.changed(
        f"A fused {name}",
        f"None: the same update within rounding, with no temporary copies. {_NEW_STATE}",
        'groups = [{**group, "foreach": None, "fused": True} for group in optimizer.param_groups]',
        f"optimizer = torch.optim.{name}(groups, fused=True)",
        step={"optimizer": _regrouped(base, build)},
    )


def eight_bit_optimizer(base: Variant) -> Variant | None:
    name = _stock_optimizer(base)
    if name not in ("Adam", "AdamW"):
        return None
    library = next(filter(importlib.util.find_spec, _EIGHT_BIT), None)
    if library is None:
        raise InputError(f"It takes {' or '.join(_EIGHT_BIT)}, and neither is installed.")
    try:
        cls = getattr(importlib.import_module(f"{library}.optim"), f"{name}8bit")
    except Exception as error:
        raise InputError(f"{library} is installed but does not load: {error}") from error
    return base.changed(
        f"An 8-bit {name}",
        f"Its moments are rounded to 8 bits, so training takes a slightly different course. {_NEW_STATE}",
        f"keys = {_ADAM_KEYS!r}",
        "groups = [{key: group[key] for key in keys} for group in optimizer.param_groups]",
        f"optimizer = {library}.optim.{name}8bit(groups)",
        step={"optimizer": _regrouped(base, lambda gs: cls([{k: g[k] for k in _ADAM_KEYS} for g in gs]))},
    )


def _stock_optimizer(base: Variant) -> str | None:
    given, name = base.step.options.optimizer, base.prediction.timeline.recording.optimizer
    cls = type(given) if isinstance(given, torch.optim.Optimizer) else given
    return (
        name
        if given is not None and (not isinstance(cls, type) or cls is getattr(torch.optim, name, None))
        else None
    )


def _regrouped(base: Variant, build: Callable[[list[dict[str, Any]]], Any]) -> Callable[[Any], Any]:
    """Return a function of the trainable parameters that builds an optimizer from the old one's groups."""
    given = base.step.options.optimizer
    if not isinstance(given, torch.optim.Optimizer):
        return lambda parameters: build(given(parameters).param_groups)
    places = {id(p): at for at, p in enumerate(p for p in base.step.model.parameters() if p.requires_grad)}
    groups = [(g, [places[id(p)] for p in g["params"] if id(p) in places]) for g in given.param_groups]
    return lambda parameters: build(
        [{**g, "params": [parameters[at] for at in ats]} for g, ats in groups if ats]
    )


def rebuilt_optimizer(base: Variant) -> list[str]:
    """Return the lines that give a model with new parameters an optimizer like the old one."""
    if base.step.options.optimizer is None or not base.step.options.training:
        return []
    return [
        "trained = [parameter for parameter in model.parameters() if parameter.requires_grad]",
        'group = {**optimizer.param_groups[0], "params": trained}',
        'group.pop("param_names", None)',
        "optimizer = type(optimizer)([group])",
    ]


def accumulation(base: Variant) -> Variant | None:
    options = base.step.options
    if options.step is not None or not options.training:
        return None
    batch = base.batch
    verdict = check_step(base.step, batch.dim)
    cost, words = "The same gradient from smaller kernels, which may run slower.", []
    if verdict.mixing or verdict.weighting:
        cost = "The same gradient if the loss is a mean over samples; if it is not, say so in mean_over."
        words.append('mean_over="samples"')
    if verdict.warning:
        cost = verdict.warning
        words.append(verdict.keyword)
    cost += " Pass the batch on the host, and each micro-batch is moved in turn." * (
        base.step.card is not None
    )

    def variant(size: int) -> Variant:
        inputs, target = batch.part(0, size)  # views, so the CPU still holds the whole batch
        steps = steps_of(batch.size, size)
        step = {
            "example_input": inputs,
            "target": target,
            "accumulation": steps * options.accumulation,
            "keep_output": False,
        }
        if options.parallel is not None:  # as `accumulate` does it
            step["parallel"] = dataclasses.replace(
                options.parallel, no_sync=not parallel_layout(options.parallel).syncs_micro_batches
            )
        title = f"Accumulate {steps} micro-batches of {size}"
        return base.changed(title, cost, step=step, micro_batch=size, accumulate_words=tuple(words))

    return _sized(base, variant, lambda size: split(batch.size, size))


def smaller_batch(base: Variant) -> Variant | None:
    cost = "Fewer samples at a time, so more steps."
    if base.step.options.training:
        cost = "Noisier gradients and more steps in an epoch; the learning rate may need to change."
    whole = base.batch.size

    def variant(size: int) -> Variant:
        return with_batch(base, size, f"A batch of {size}, not {whole}", cost, f"Set batch_size={size} in")

    return _sized(base, variant, lambda size: size)


def with_batch(base: Variant, size: int, title: str, cost: str, how: str) -> Variant:
    batch, old = base.batch, base.step.options.target
    inputs, target = batch.resized(size)
    lines = [
        f"# {how} your DataLoader. For the batch at hand:",
        f"inputs = {cutting(base.step.example_input, inputs, 'inputs')}",
    ]
    lines += [] if old is None else [f"target = {cutting(old, target, 'target')}"]
    return base.changed(title, cost, *lines, step={"example_input": inputs, "target": target})


def _sized(base: Variant, variant: Callable[[int], Variant], even: Callable[[int], int]) -> Variant | None:
    """Take half the batch; if the step does not fit, the most that does, or else the least that runs."""
    whole = base.batch.size
    if whole < 2:
        return None
    search = SizeSearch(lambda size: variant(size).prediction, Goal(), whole - 1)
    size = steps_of(whole, 2)
    if not base.prediction.fits:
        found = search.largest(whole - 1)
        size = min(search.predictions, default=size) if found is None else found
        size = even(size) if found and search.passes(even(size)) else size
    return (
        variant(size).known_to_give(search.predictions[size]) if size in search.predictions else variant(size)
    )


def checkpointing(base: Variant) -> Variant | None:
    if not base.step.options.training:
        return None
    planner = _planner(base, Config())
    try:
        plan = planner.plan(None, fit_card=base.step.card is not None and not base.prediction.fits)
    except BudgetError:
        plan = planner.plan(Budget(), fit_card=False)
    budget = planner.proof_of(plan).safe_bytes
    plan = planner.plan(Budget(nbytes=budget), fit_card=False)  # as the snippet will
    cost = (
        f"The same gradients for {plan.extra_flops:.0%} more FLOPs; a step is predicted to take "
        f"{plan.slowdown:.0%} longer."
    )
    return _transformed(base, planner, plan, "Checkpointing", cost, [f"budget={budget}"])


def chunked_loss(base: Variant) -> Variant | None:
    if not base.step.options.training or not _has_own_logits(base):
        return None
    planner = _planner(base, Config(use_chunked_loss=True))
    plan = planner.plan(Budget(nbytes=base.prediction.peak_bytes), fit_card=False)
    if ChunkedLoss.of(plan.recipe) is None:
        raise InputError(" ".join(text for text in plan.warnings if "chunk" in text))
    cost = "A training call returns no logits. Loss and gradients are the same within rounding."
    words = [f"budget={base.prediction.peak_bytes}", f"config={_CHUNKED}"]
    return _transformed(base, planner, plan, "The chunked loss", cost, words)


def every_block(base: Variant) -> Variant | None:
    """Checkpoint the blocks and chunk the loss, with no plan, so that it holds for any batch and sharding."""
    if not base.step.options.training:
        return None
    chunks = _has_own_logits(base)
    recipe, _ = unplanned_recipe(base.step.replace(parallel=None), Config(use_chunked_loss=chunks), False)
    cost = "Each block's forward runs twice" + (", and a training call returns no logits." if chunks else ".")
    line = f"model = fxmem.transform(model{f', config={_CHUNKED}' * chunks})"
    return base.changed("Checkpoint every block" + " and chunk the loss" * chunks, cost, line, recipe=recipe)


def _has_own_logits(base: Variant) -> bool:
    operations = base.prediction.timeline.operations
    return any(operations[found.loss].site.module is not None for found in find_projections(operations))


def _planner(base: Variant, config: Config) -> Planner:
    return Planner(base.step, config, lambda stage: None)


def _transformed(
    base: Variant, planner: Planner, plan: Plan, title: str, cost: str, words: list[str]
) -> Variant:
    lines = ["# Before the model is wrapped or sharded:"] * (base.step.options.parallel is not None)
    lines.append(call("model = fxmem.transform", ["model", "inputs", *words, *base.keywords()]))
    return base.changed(title, cost, *lines, recipe=plan.recipe).known_to_give(planner.proof_of(plan))
