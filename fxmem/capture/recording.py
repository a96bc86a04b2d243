"""Capture the steady-state step as a step graph, for each way that it may go."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from fxmem._torch.distributed import unwrapped
from fxmem._utils.pytree import named_tensors
from fxmem.capture.compiled.session import compiling_context, following_the_compiler
from fxmem.capture.context import CaptureContext
from fxmem.capture.paths.driver import LoopDriver
from fxmem.capture.recorder.autograd_info import AutogradInfo
from fxmem.capture.recorder.data_dependent import Guesser, Scenario
from fxmem.capture.repeats.passes import Passes
from fxmem.capture.repeats.stacks import Install, repeating
from fxmem.capture.sandbox.process_state import EndlessStepError
from fxmem.capture.train_loop import own_checkpointing
from fxmem.errors import CaptureError
from fxmem.graph import Category, Operation, Phase, Recording, Site, operations_of
from fxmem.optimizers import has_sparse_state, paged_bytes
from fxmem.step import Step

_T = TypeVar("_T")
_MOST_BRANCHES = 8  # each costs one more capture


@dataclasses.dataclass
class Captures:
    """One step, under each way that the values which fxmem cannot know may fall."""

    branches: list[Recording]  # one for each way through the program; never empty
    worse: list[Recording]  # under the least even routing, and with a gradient for every parameter


def record(step: Step) -> Recording:
    """Return the step under the usual guesses."""
    return _eager_if_need_be(lambda each: _first_way(each)[0], step).branches[0]


def record_all(step: Step) -> Captures:
    """Return the step under the usual guesses, and again for each guess that could be too kind."""
    return _eager_if_need_be(_all_ways, step)


def _eager_if_need_be(capture: Callable[[Step], Captures], step: Step) -> Captures:
    captures, warnings = following_the_compiler(capture, step)
    for each in (*captures.branches, *captures.worse):
        each.warnings = [*warnings, *each.warnings]
    return captures


def _all_ways(step: Step) -> Captures:
    captures, guesser = _first_way(step)
    logged, usual = step.trainer.metrics_from if step.trainer else (), guesser.scenario
    if unknown := [line for line in guesser.numbers if not line.startswith(logged)]:
        other = None
        with contextlib.suppress(CaptureError):  # the number was an index, or that way raises
            other = _record(step, Guesser(dataclasses.replace(usual, larger=True), guesser.real_values))
        before, after = (_allocations((each or captures).branches[0]) for each in (captures, other))
        has_integers = any(guesser.numbers[line] for line in unknown)
        if other and [op for op, _ in before] != [op for op, _ in after] and not has_integers:
            captures.branches += other.branches  # a float was held against a threshold
        elif before != after:
            return _with_real_sizes(step, ", ".join(unknown))
    lines = [line for line in dict.fromkeys(guesser.branches) if line not in usual.flipped]
    lines = [line for line in lines if not line.startswith(logged)]
    others = [(line, dataclasses.replace(usual, flipped=usual.flipped | {line})) for line in lines]
    notes = [
        f"{line} branches on the weights too; only one way was tried." for line in lines[_MOST_BRANCHES:]
    ]
    routing = [("", dataclasses.replace(usual, skewed=True))] if guesser.routed else []
    for line, scenario in others[:_MOST_BRANCHES] + routing:
        try:
            other = _record(step, Guesser(scenario, guesser.real_values))
        except EndlessStepError:
            notes.append(
                f"{line or 'The routing'} may keep a loop going; the upper bound does not cover that."
            )
        except CaptureError:
            continue  # that way is a check which raises
        else:
            (captures.worse if scenario.skewed else captures.branches).extend(other.branches)
            captures.worse += other.worse
    for each in captures.branches:
        each.warnings += notes
    return captures


def _allocations(recording: Recording) -> list[tuple[Any, list[int]]]:
    operations = operations_of(recording.graph)[0]
    return [(each.target, [storage.nbytes for storage in each.allocates]) for each in operations]


def _has_real_values(step: Step) -> bool:
    tensors = *step.model.parameters(), *named_tensors(step.example_input).values()
    return not any(tensor.is_meta for tensor in tensors)


def _with_real_sizes(step: Step, lines: str) -> Captures:
    if step.options.real_values or not _has_real_values(step):
        raise CaptureError(
            f"A size in the step depends on a value that is read at {lines}, and that fxmem cannot compute. "
            "No figure would be a bound. Give a model and a batch that are not on the meta device, or fix "
            "that size, as by passing the lengths in the batch."
        )
    captures = record_all(step.replace(real_values=True))
    for each in captures.branches:
        each.has_real_sizes = True
        each.warnings.append(
            f"{lines} sets a size from the weights. It was computed for these weights and this batch; "
            "analyse again when training has changed it."
        )
    return captures


def _first_way(step: Step) -> tuple[Captures, Guesser]:
    def attempt(guesser: Guesser) -> tuple[Captures, Guesser]:
        return _record(step, guesser), guesser

    return past_checks(attempt, step)


def past_checks(attempt: Callable[[Guesser], _T], step: Step) -> _T:
    """Run a capture. If it raises after a guessed branch, that was a check: take the other way."""
    scenario, real_values, first_error = Scenario(), step.options.real_values, None
    while True:
        guesser = Guesser(scenario, real_values)
        try:
            return attempt(guesser)
        except CaptureError as error:
            if first_error is None:
                first_error = error
                if isinstance(step.example_input, list) and isinstance(error.__cause__, TypeError):
                    error.args = (f"{error}\nA list is passed as one argument; pass a tuple for several.",)
                if guesser.guesses:
                    error.args = (f"{error}\nA guess may be the cause: {guesser.guesses[-1]}",)
            if isinstance(error, EndlessStepError):
                raise
            last = guesser.branches[-1] if guesser.branches else None
            if last is not None and last not in scenario.flipped and len(scenario.flipped) < _MOST_BRANCHES:
                scenario = Scenario(flipped=scenario.flipped | {last})
            elif any(guesser.numbers.values()) and not real_values and _has_real_values(step):
                scenario, real_values = Scenario(), True  # a length of 1 may be too short for what follows
            else:
                raise first_error from first_error.__cause__


def _record(step: Step, guesser: Guesser) -> Captures:
    return repeating(functools.partial(_record_with, step, guesser), step, guesser)


def _record_with(step: Step, guesser: Guesser, install: Install) -> Captures:
    with compiling_context(step, guesser) as (run, compiler), run.driver() as driver:
        recorder, loop = run.recorder, run.loop
        loop.build_optimizer()
        run.turn = install(recorder, compiler)
        if run.turn is not contextlib.nullcontext:
            Passes.install(run)
        recorder.autograd_info = AutogradInfo(recorder.call_stack) if step.options.step else None
        # The first step creates the optimizer's state and leaves its output behind for the second.
        driver.step()
        compiler.after_first_step()
        run.name_optimizer_state()
        steady: list[Recording] = []
        while driver.advance():
            recording = _next_step(step, run, driver)
            if driver.is_steady:
                steady = _last_of_each_kind([*steady, recording]) if steady else [recording]
        captures = Captures(steady[::-1] or [recording], [])
        if step.options.parallel is None:  # DDP and FSDP need every gradient
            with contextlib.suppress(Exception):  # the optimizer needs a closure, or a step of the user's own
                captures.worse += _with_every_gradient(step, run, driver)
        notes, logged = (step.trainer.notes, step.trainer.metrics_from) if step.trainer else ((), ())
        guesses = [text for text in guesser.guesses if not text.startswith(logged)]
        warnings = [*notes, *loop.warnings, *guesser.draws.warnings, *recorder.warnings, *guesses]
        for each in (*captures.branches, *captures.worse):
            each.warnings = list(dict.fromkeys(warnings))
            compiler.finish(each)
        return captures


def _last_of_each_kind(recordings: list[Recording]) -> list[Recording]:
    return [
        *{tuple((id(op), *sizes) for op, sizes in _allocations(each)): each for each in recordings}.values()
    ]


def _with_every_gradient(step: Step, run: CaptureContext, driver: LoopDriver) -> list[Recording]:
    if not (rest := driver.reach_the_rest(run.recorder.loader.with_gradient)):
        return []
    names = run.loop.sandbox.roles[id(rest[0])].name + f" and {len(rest) - 1} more" * (len(rest) > 1)
    recording = _next_step(step, run, driver)
    recording.premise = (
        f"if another batch reaches {names}, which this one gives no gradient. Freeze what no batch reaches"
    )
    return [recording]


def _next_step(step: Step, run: CaptureContext, driver: LoopDriver) -> Recording:
    recorder, loop = run.recorder, run.loop
    recorder.tracker.settle()
    warmup = list(run.operations)
    recorder.start_step(build_graph=True)
    returned, builder = run.returned(), recorder.builder
    assert builder is not None
    driver.step()
    run.name_optimizer_state()
    if loop.assumed_loss.labels is not None:
        labels = run.storage_of(loop.assumed_loss.labels)
        labels.category, labels.name, labels.site = Category.INPUTS, "target", Site()
    recorder.tracker.settle()
    if recorder.autograd_info is not None:
        recorder.autograd_info.finish(recorder.handle_of)
    run.operations.insert(len(warmup), builder.start)  # its releases lead up to any further step
    graph, recorder.builder = builder.finish(recorder.tracker.alive), None
    # What is released from now on is no longer this step's.
    recorder.tracker.append(Operation(None, Phase.OPTIMIZER, Site()))
    return Recording(
        graph=graph,
        warmup=warmup,
        modules={unwrapped(path): type(module).__name__ for path, module in step.model.named_modules()},
        loss=f"the {step.trainer.kind}'s" if step.trainer else loop.loss_text,
        optimizer=loop.optimizer_text,
        loss_source=loop.assumed_loss.source,
        paged_bytes=paged_bytes(run.optimizers),
        has_sparse_state=has_sparse_state(run.optimizers),
        optimized=run.optimized(),
        returned=returned,
        checkpointing=own_checkpointing(step.model),
    )
