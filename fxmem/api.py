"""The public functions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn
from typing_extensions import Unpack

from fxmem._utils.garbage import collecting_after
from fxmem._utils.privacy import Redactor
from fxmem._utils.progress import Progress
from fxmem.analysis import predict
from fxmem.analysis.communication import Cluster
from fxmem.analysis.mixed_batches import predict_batches
from fxmem.analysis.prediction import with_smallest_shards
from fxmem.analysis.waste import find_waste
from fxmem.budgets import parse_budget
from fxmem.capture import Measurement, measure_step
from fxmem.capture.compiled.session import compile_in_place
from fxmem.capture.stack_trace import naming_the_line
from fxmem.capture.stages.plain import RunOptions
from fxmem.capture.train_loop import check_model
from fxmem.config import Config, checked_config
from fxmem.devices.catalogue import is_present_at, names_a_card
from fxmem.errors import InputError
from fxmem.planning.advice import Adviser
from fxmem.planning.batch_size.largest_batch import Fit, largest_batch
from fxmem.planning.coarse import completed
from fxmem.planning.layouts.results import Layouts
from fxmem.planning.layouts.search import Subject, find_layouts
from fxmem.planning.planner import Planner, unplanned_recipe
from fxmem.plans import Plan
from fxmem.report import Report
from fxmem.rewrite import apply
from fxmem.rewrite.graph_module import RewrittenModel, rewrite_of
from fxmem.rewrite.techniques import pinned_pages
from fxmem.step import Step, StepKeywords
from fxmem.training.run_budget import overruns
from fxmem.training.steps import MISSING, as_in_the_job, recorded_stages, step_of

if TYPE_CHECKING:

    class Transformed(RewrittenModel):
        """What editors see of `transform`'s result."""

        plan: Plan | None
else:
    Transformed = RewrittenModel


def analyze(
    model: Any,
    example_input: Any = MISSING,
    *,
    batches: Any = None,
    loader: Any = None,
    evaluate: Any = None,
    generate: Mapping[str, Any] | None = None,
    resume: bool | str = False,
    **step: Unpack[StepKeywords],
) -> Report:
    """Predict the memory of a training step, with no GPU and no real compute.

    `example_input` is a tensor, a tuple of positional arguments or a mapping of keyword arguments.
    `step` describes the loop: `loss`, `target`, `optimizer`, `device`, `dtype`, `autocast` and more.
    `batches` are further inputs that the loop meets, and the report is then of the worst. `loader` is the
    loop's DataLoader, for the advice. `evaluate` is a batch, `generate` the keywords of `generate()`, and
    `resume` True or "cpu": each adds a part to the report's `run_peaks`.

    A transformers or TRL trainer, or a LightningModule, needs no example input: its own loop is run, on the
    longest batch that its data can give.

    >>> report = analyze(nn.Linear(1000, 1000), torch.randn(64, 1000), device="cpu")
    >>> report.breakdown["parameters"]
    4004000
    """
    with naming_the_line():
        given = as_in_the_job(step_of(model, example_input, step, loader=loader))
        run = RunOptions(evaluate, generate, resume)
        run.check(given)
        with pinned_pages.counting() as pinned:
            found, given = (predict(given), given) if batches is None else predict_batches(given, batches)
        options, found = given.options, with_smallest_shards(found, given)
        return Report(
            found.with_run([*recorded_stages(model, given, run), *run.recorded_generation(given)]),
            accumulation=(given.trainer or options).accumulation,
            pinned_bytes=pinned.host_bytes,
            advise=Adviser(given, found, loader),
            find_waste=functools.partial(find_waste, found),
            redactor=Redactor(
                (given.example_input, options.target), (given.model, options.loss, options.step)
            ),
        )


def measure(model: Any, example_input: Any = MISSING, **step: Unpack[StepKeywords]) -> Measurement:
    """Really run the step on copies of the tensors, and return its peak as the allocator saw it.

    >>> measure(nn.Linear(1000, 1000), torch.randn(64, 1000), device="cpu").peak_bytes > 4 * 4004000
    True
    """
    with naming_the_line():
        given = step_of(model, example_input, step, _here())
        if given.options.parallel is not None:
            raise InputError(
                "measure runs the step in this one process, so it takes no parallel=. Use analyze for the "
                "figures of a rank, or read torch.cuda.max_memory_allocated() in the real run."
            )
        return measure_step(given, _present_device(given))


def plan(
    model: Any,
    example_input: Any = MISSING,
    *,
    budget: int | float | str | None = None,
    config: Config | None = None,
    progress: bool | None = None,
    **step: Unpack[StepKeywords],
) -> Plan:
    """Find the cheapest regions that keep the step within a budget, and prove them by a capture.

    With a named GPU and no budget, the target is to fit that GPU. `progress` shows a status line; by
    default only on a terminal or in a notebook, and only when planning takes long.

    >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))
    >>> found = plan(model, torch.randn(4096, 64), budget="70%", device="cpu")
    >>> found.peak_bytes <= 0.7 * found.baseline_peak_bytes
    True
    """
    with naming_the_line():
        given = step_of(model, example_input, step, rewritten=False)
        found = _planned(given, budget, checked_config(config), progress, is_applied=False)
        if given.trainer is None or not (found.budget_bytes or names_a_card(given.options.device)):
            return found
        rest = overruns(recorded_stages(model, given, RunOptions()), given, found)
        return dataclasses.replace(found, warnings=(*map(str, rest), *found.warnings))


def fit(
    model: Any,
    example_input: Any = MISSING,
    *,
    budget: int | float | str | None = None,
    config: Config | None = None,
    effective_batch: int | None = None,
    vary: str = "batch",
    batch_dim: int = 0,
    max_size: int | None = None,
    resize: Callable[[int], Any] | None = None,
    evaluate: Any = None,
    generate: Mapping[str, Any] | None = None,
    resume: bool | str = False,
    progress: bool | None = None,
    **step: Unpack[StepKeywords],
) -> Fit:
    """Find the largest batch that keeps the step within a budget, or with none, on its device.

    The answer is for the model as it is, or with a `config` for the transformed one; the result shows both.
    With `effective_batch` it is a micro-batch and its accumulation steps. `vary="length"` finds the longest
    sequence for the example's batch, and `vary="size"` the largest image. A trainer needs no example input.

    >>> model = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 8))
    >>> found = fit(model, torch.randn(4, 64), budget="8MiB", effective_batch=2048, device="cpu")
    >>> found.batch_size, found.accumulation
    (512, 4)
    """
    with naming_the_line():
        given, run = step_of(model, example_input, step), RunOptions(evaluate, generate, resume)
        run.check(given)
        return largest_batch(
            given,
            run=run,
            stages=recorded_stages(model, given, run),
            budget=budget,
            config=config,
            effective_batch=effective_batch,
            vary=vary,
            batch_dim=batch_dim,
            max_size=max_size,
            resize=resize,
            progress=progress,
        )


def layouts(
    model: Any,
    example_input: Any = MISSING,
    *,
    cards: int | None = None,
    budget: int | float | str | None = None,
    checkpointing: bool | None = None,
    cluster: Cluster | None = None,
    top: int | None = None,
    progress: bool | None = None,
    **step: Unpack[StepKeywords],
) -> Layouts:
    """List the parallel layouts that fit `cards` GPUs, best first; with no `cards`, for the fewest GPUs.

    The example is the batch of one data-parallel rank. A `Mesh` as `parallel` gives all layouts its options,
    such as `tp_plan`. Layouts that checkpoint every block compete if `checkpointing` is True, and by default
    if no other fits or one is faster. `top` is how many to list: by default 8, or fewer for a deep model.

    >>> layouts(nn.Linear(64, 64), torch.randn(8, 64), device="T4").cards
    1
    """
    with naming_the_line():
        given = step_of(model, example_input, step)
        if as_in_the_job(given) is not given:
            raise InputError(
                "The model is parallelized already. Give layouts a plain one, as on the meta device."
            )

        def keywords(mesh: Any) -> Any:
            return {**step, "parallel": mesh, "device": given.card}

        subject = Subject(
            lambda mesh: step_of(model, example_input, keywords(mesh)),
            lambda each: recorded_stages(model, each, RunOptions()),
            lambda mesh: plan(model, example_input, budget=budget, progress=progress, **keywords(mesh)),
        )
        return find_layouts(
            given,
            subject,
            cards=cards,
            budget=budget,
            checkpointing=checkpointing,
            cluster=cluster,
            top=top,
            progress=progress,
        )


def transform(
    model: nn.Module,
    example_input: Any = None,
    *,
    budget: int | float | str | None = None,
    config: Config | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **step: Unpack[StepKeywords],
) -> Transformed:
    """Return a copy of the model, sharing its parameters, with checkpoint regions and casts.

    With an example input the regions are planned, and the result's `.plan` says what to expect. Without
    one they are the model's repeated blocks. `plan` applies a Plan, or a file that holds one.

    >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))
    >>> smaller = transform(model, torch.randn(4096, 64), budget="70%")
    >>> "checkpoint" in smaller.code
    True
    """
    with naming_the_line():
        given = Step.parse(model, example_input, step, _here())
        check_model(model)
        model = given.model
        if plan is not None:
            if budget is not None or config is not None:
                raise InputError("plan= has its own budget and config. Pass either it or them.")
            plan = plan if isinstance(plan, Plan) else Plan.load(plan)
            plan.check_model(model)
        elif example_input is not None:
            plan = _planned(given, budget, checked_config(config), progress, is_applied=True)
        elif budget is not None:
            raise InputError(
                "A budget needs an example input, since memory depends on the batch. "
                "Give one, as in transform(model, example_input, budget=...), or use "
                "fxmem.wrap(model, budget=...), which plans from the first real batch."
            )
        if plan is None:
            recipe, warnings = unplanned_recipe(
                given, checked_config(config), names_a_card(given.options.device)
            )
        else:
            recipe, warnings = plan.recipe, list(plan.warnings)
        result = apply(model, recipe, linked=True)
        compile_in_place(result, given.options.compile)
        own = rewrite_of(result).warnings
        own.extend(text for text in warnings if text not in own)
        vars(result)["plan"] = plan
        return cast(Transformed, result)


@collecting_after()
def _planned(
    step: Step, budget: Any, config: Config, show_progress: bool | None, *, is_applied: bool
) -> Plan:
    parsed = None if budget is None else parse_budget(budget)
    with contextlib.closing(Progress(show_progress)) as progress:
        fit_card = names_a_card(step.options.device)
        has_limit = fit_card if parsed is None else bool(parsed.nbytes or parsed.share)
        for_good = has_limit and step.trainer is None
        planner = Planner(step, config, progress, for_good=for_good)
        found = planner.plan(parsed, fit_card)
    return completed(found, step, planner.proof_of(found), when_read=not is_applied)


def _here() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _present_device(step: Step) -> torch.device:
    """Return where `measure` runs. Of several GPUs of the name asked for, the step's own come first."""
    device, card = step.options.device, step.card
    if card is None:
        return torch.device("cpu")
    if not names_a_card(device) and torch.cuda.is_available():
        return step.named_gpu()
    for index in (*(gpu.index for gpu in step.gpus()), *range(torch.cuda.device_count())):
        if is_present_at(card, index):
            return torch.device("cuda", index)
    raise InputError(f"measure really runs the step, and this machine has no device {device!r}. Use analyze.")
