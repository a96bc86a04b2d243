"""Each way to lower a peak. One returns a changed variant, or None where it does not apply."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from fxmem._utils.imports import unheard
from fxmem._utils.units import MIB
from fxmem.analysis.samples import check_step
from fxmem.budgets import Budget, format_budget, parse_budget
from fxmem.capture.blocks import find_blocks
from fxmem.capture.parallel import parallel_layout
from fxmem.config import Config, OptimizationMode
from fxmem.errors import BudgetError, InputError
from fxmem.parallel import ZeRO
from fxmem.planning.advice.source import call
from fxmem.planning.advice.variants import Variant, cutting
from fxmem.planning.batch_size.search import Goal, SizeSearch, split, steps_of
from fxmem.planning.micro_batches import with_gradient_cache
from fxmem.planning.planner import Planner, unplanned_recipe
from fxmem.recipes import Recipe
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.step import Step

_WORTH_COMPILING = 16 * MIB  # for less, nobody would wait for the compiler
ADAMS = ("Adam", "AdamW")
_FUSED = (*ADAMS, "SGD")
_ADAM_KEYS = ("params", "lr", "betas", "eps", "weight_decay")
_EIGHT_BIT = ("bitsandbytes", "torchao")
_NEW_STATE = "Make it before training, since the old optimizer's state is not carried over."
_CHUNKED = "fxmem.Config(use_chunked_loss=True)"
_ONLY = 'model = fxmem.transform(model, config=fxmem.Config(mode="conservative", {}=True))'
FUSED_COST = "None: the same update within rounding, with no temporary copies."
EIGHT_BIT_COST = "Its moments are rounded to 8 bits, so training takes a slightly different course."
FLOAT16 = (
    "float16, not bfloat16",
    "Attention gets a fused kernel. float16 has less range: the loss is scaled, and some models overflow.",
)


def about_mixed_precision(dtype: torch.dtype) -> tuple[str, str]:
    cost = "Matmuls run in 16 bits, so results change by their rounding. Weights stay in float32."
    cost += " This GPU has no bfloat16, so in training the loss is scaled." * (dtype is torch.float16)
    return f"Mixed precision ({str(dtype).removeprefix('torch.')})", cost


def mixed_precision(base: Variant) -> Variant | None:
    options, card = base.step.options, base.step.card
    weights = base.step.model.parameters()
    dtypes = {base.script.dtype} if base.script else {options.dtype or weight.dtype for weight in weights}
    if card is None or options.autocast is not None or torch.float32 not in dtypes:
        return None
    dtype = torch.bfloat16 if card.capability >= (8, 0) else torch.float16
    title, cost = about_mixed_precision(dtype)
    if isinstance(options.parallel, ZeRO):
        name, halved = "bf16" if dtype is torch.bfloat16 else "fp16", options.parallel.with_precision(dtype)
        if halved == options.parallel:
            return None
        line = f'# In the DeepSpeed config: "{name}": {{"enabled": true}}'
        cost = "Weights and matmuls have 16 bits, and the optimizer keeps float32."
        return base.changed(title, cost, line, step={"parallel": halved})
    if options.step is None:
        return with_autocast(base, title, cost, dtype)
    if dtype is torch.float16 or base.recipe is not None:
        return None
    line = _ONLY.format("use_mixed_precision")
    return base.changed(title, cost, line, recipe=Recipe(techniques=(Casts(dtype),)))


def with_autocast(base: Variant, title: str, cost: str, dtype: torch.dtype) -> Variant:
    options = base.step.options
    scales = dtype is torch.float16 and options.training and options.optimizer is not None
    lines = ["scaler = torch.amp.GradScaler()"] * (scales and not base.scales_loss)
    return base.changed(title, cost, *lines, step={"autocast": dtype}, scales_loss=scales)


def float16(base: Variant) -> Variant | None:
    options = base.step.options
    if options.step is not None:
        return None
    if any((options.dtype or weight.dtype) is torch.bfloat16 for weight in base.step.model.parameters()):
        dtype = torch.float32 if options.training else torch.float16
        base = base.changed("", "", f"model.to({dtype})", step={"dtype": dtype})
    return with_autocast(base, *FLOAT16, torch.float16)


def expandable_segments(base: Variant) -> Variant | None:
    if base.step.card is None or base.step.options.expandable_segments:
        return None
    line = "# Start Python with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in its environment."
    cost = "None: the allocator reserves less beyond the peak. Windows does not have it."
    return base.changed("Expandable segments", cost, line, step={"expandable_segments": True})


def compiled_blocks(base: Variant) -> Variant | None:
    step, facts = base.step, base.facts
    if step.options.compile is not None or facts.fusable_bytes < max(
        facts.peak_bytes // 10, _WORTH_COMPILING
    ):
        return None
    blocks, lines = find_blocks(step.model), []
    if any(type(step.model.get_submodule(path)).__module__.startswith("torch.") for path in blocks):
        blocks = []  # `Module.compile` does nothing to torch's own
    for parent in dict.fromkeys(path.rpartition(".")[0] for path in blocks):
        paths = [path for path in blocks if path.rpartition(".")[0] == parent]
        if len(paths) == len([*step.model.get_submodule(parent).children()]):
            lines += [f"for block in model.get_submodule({parent!r}).children():", "    block.compile()"]
        else:
            lines += [f"model.get_submodule({path!r}).compile()" for path in paths]
    return base.changed(
        "Compile each block" if blocks else "Compile the model",
        "The first step waits for the compiler; the others are usually faster. Results change by rounding.",
        *(lines or ["model = torch.compile(model)"]),
        step={"compile": {"blocks": True} if blocks else True},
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
    name, given = base.facts.optimizer, base.facts.step.options.optimizer
    settings = getattr(given, "defaults", None) or getattr(
        given, "keywords", {}
    )  # an instance's, or a name's
    if name not in _FUSED or settings.get("fused"):
        return None

    def build(groups: list[dict[str, Any]]) -> Any:
        return getattr(torch.optim, name)([{**g, "foreach": None, "fused": True} for g in groups], fused=True)

    return base.changed(
        f"A fused {name}",
        f"{FUSED_COST} {_NEW_STATE}",
        'groups = [{**group, "foreach": None, "fused": True} for group in optimizer.param_groups]',
        f"optimizer = torch.optim.{name}(groups, fused=True)",
        step={"optimizer": _regrouped(base, build)},
    )


def eight_bit_optimizer(base: Variant) -> Variant | None:
    name = base.facts.optimizer
    if name not in ADAMS:
        return None
    library = eight_bit_library()
    try:
        with unheard():
            cls = getattr(importlib.import_module(f"{library}.optim"), f"{name}8bit")
    except Exception as error:
        raise InputError(f"{library} is installed but does not load: {error}") from error
    return base.changed(
        f"An 8-bit {name}",
        f"{EIGHT_BIT_COST} {_NEW_STATE}",
        f"keys = {_ADAM_KEYS!r}",
        "groups = [{key: group[key] for key in keys} for group in optimizer.param_groups]",
        f"optimizer = {library}.optim.{name}8bit(groups)",
        step={"optimizer": _regrouped(base, lambda gs: cls([{k: g[k] for k in _ADAM_KEYS} for g in gs]))},
    )


def eight_bit_library() -> str:
    for library in filter(importlib.util.find_spec, _EIGHT_BIT):
        return library
    raise InputError(f"It takes {' or '.join(_EIGHT_BIT)}, and neither is installed.")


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
        'optimizer.param_groups = [{**optimizer.param_groups[0], "params": trained}]',
        'optimizer.param_groups[0].pop("param_names", None)',
        "optimizer.state.clear()",
    ]


def like_the_old_optimizer(step: Step) -> Any:
    """Return, as a step's `optimizer`, what those lines give."""
    given = step.options.optimizer
    if not isinstance(given, torch.optim.Optimizer):
        return given

    def optimizer(parameters: Any) -> Any:
        group = {key: value for key, value in given.param_groups[0].items() if key != "param_names"}
        result = object.__new__(type(given))
        vars(result).update(
            vars(given), state=defaultdict(dict), param_groups=[{**group, "params": parameters}]
        )
        return result

    return optimizer


def accumulation(base: Variant, least: bool = False) -> Variant | None:
    options = base.step.options
    if options.step is not None or not options.training or isinstance(options.parallel, ZeRO):
        return None
    batch = base.batch
    if batch.size < 2:
        return None
    verdict = base.facts.splitting
    if verdict.cut and base.step.model is not base.facts.step.model:  # a cut names modules
        verdict = check_step(base.step, batch.dim)
    if verdict.is_refused:
        return None
    cost, words = "The same gradient from smaller kernels, which may run slower.", []
    if verdict.weighting:
        cost = "The same gradient if the loss is a mean over samples; if it is not, say so in mean_over."
        words.append('mean_over="samples"')
    if verdict.warning:
        cost = "The same gradient. " * (not verdict.batch_norm) + verdict.warning
        words += ['per_micro_batch="batch_norm"'] * bool(verdict.batch_norm)
    cost += " Pass the batch on the host, and each micro-batch is moved in turn." * (
        base.step.card is not None and (verdict.cut is None or verdict.cut.whole_model is not None)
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
        cached = verdict.cut and with_gradient_cache(base.step, verdict.cut, size, batch.dim)
        return base.changed(
            title, cost, step=step, micro_batch=size, cached=cached, accumulate_words=tuple(words)
        )

    return _sized(base, variant, lambda size: split(batch.size, size), least)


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


def _sized(
    base: Variant, variant: Callable[[int], Variant], even: Callable[[int], int], least: bool = False
) -> Variant | None:
    """Take half the batch; if the step does not fit, the most that does, or else the `least` that runs."""
    whole = base.batch.size
    if whole < 2:
        return None
    if base.facts.fits:
        return variant(even(steps_of(whole, 2)))
    search = SizeSearch(lambda size: variant(size).prediction, Goal(), even(whole - 1))
    search.passes(1)
    size = min(1 + (1 in search.errors), whole - 1)  # one sample is too few for BatchNorm
    if not least and search.passes(size) and (found := search.largest(size)):
        size = even(found) if search.passes(even(found)) else found
    return (
        variant(size).known_to_give(search.predictions[size]) if size in search.predictions else variant(size)
    )


def checkpointing(base: Variant) -> Variant | None:
    if not base.step.options.training:
        return None
    planner = Planner(base.step, Config(), lambda stage: None)
    try:
        plan = planner.plan(None, fit_card=base.step.card is not None and not base.facts.fits)
    except BudgetError:
        plan = planner.plan(Budget(), fit_card=False)
    budget = format_budget(planner.proof_of(plan).safe_bytes)
    plan = planner.plan(parse_budget(budget), fit_card=False)  # as the snippet will
    cost = (
        f"The same gradients for {plan.extra_flops:.0%} more FLOPs; a step is predicted to take "
        f"{plan.slowdown:.0%} longer."
    )
    line = call("model = fxmem.transform", ["model", "inputs", f'budget="{budget}"', *base.keywords()])
    return _transformed(base, "Checkpointing", cost, line, plan.recipe).known_to_give(planner.proof_of(plan))


def chunked_loss(base: Variant) -> Variant | None:
    if not base.step.options.training or not base.facts.has_large_logits or base.recipe is not None:
        return None
    config = Config(mode=OptimizationMode.CONSERVATIVE, use_chunked_loss=True)
    recipe, warnings = unplanned_recipe(base.step.replace(parallel=None), config, False)
    if ChunkedLoss.of(recipe) is None:
        raise InputError(" ".join(text for text in warnings if "chunk" in text))
    cost = "A call that computes the loss returns no logits. Loss and gradients are the same within rounding."
    line = _ONLY.format("use_chunked_loss")
    return _transformed(base, "The chunked loss", cost, line, recipe)


def every_block(base: Variant) -> Variant | None:
    """Checkpoint the blocks and chunk the loss, with no plan, so that it holds for any batch and sharding."""
    if not base.step.options.training:
        return None
    chunks = base.facts.has_large_logits
    recipe, _ = unplanned_recipe(base.step.replace(parallel=None), Config(use_chunked_loss=chunks), False)
    cost = "Each block's forward runs twice" + (
        ", and a call with labels returns no logits." if chunks else "."
    )
    line = f"model = fxmem.transform(model{f', config={_CHUNKED}' * chunks})"
    return _transformed(base, "Checkpoint every block" + " and chunk the loss" * chunks, cost, line, recipe)


def _transformed(base: Variant, title: str, cost: str, line: str, recipe: Recipe) -> Variant:
    lines = ["# Before the model is wrapped or sharded:"] * (base.step.options.parallel is not None)
    return base.changed(title, cost, *lines, line, recipe=recipe)
