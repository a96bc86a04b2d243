"""Capture the steady-state step as a step graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from fxmem.capture.context import capture_context
from fxmem.capture.recorder.autograd_info import AutogradInfo
from fxmem.capture.recorder.data_dependent import Guesser, Scenario
from fxmem.capture.sandbox.process_state import EndlessStepError, collect_cycles
from fxmem.capture.train_loop import own_checkpointing
from fxmem.errors import CaptureError
from fxmem.graph import Category, Recording, Site
from fxmem.optimizers import paged_bytes
from fxmem.step import Step

_T = TypeVar("_T")
_MOST_BRANCHES = 8  # each costs one more capture


@dataclasses.dataclass
class Captures:
    """One step, under each way that the values which fxmem cannot know may fall."""

    branches: list[Recording]  # one for each way through the program; never empty
    worse: list[Recording]  # the same under the least even routing


def record(step: Step) -> Recording:
    """Return the step under the usual guesses."""
    return _first_way(step)[0]


def record_all(step: Step) -> Captures:
    """Return the step under the usual guesses, and again for each guess that could be too kind."""
    recording, guesser = _first_way(step)
    captures = Captures([recording], [])
    lines = [line for line in dict.fromkeys(guesser.branches) if line not in guesser.scenario.flipped]
    lines = [line for line in lines if not (step.trainer and line.startswith(step.trainer.metrics_from))]
    usual = guesser.scenario
    others = [(line, dataclasses.replace(usual, flipped=usual.flipped | {line})) for line in lines]
    notes = [
        f"{line} branches on the weights too; only one way was tried." for line in lines[_MOST_BRANCHES:]
    ]
    routing = [("", dataclasses.replace(usual, skewed=True))] if guesser.routed else []
    for line, scenario in others[:_MOST_BRANCHES] + routing:
        try:
            other = _record(step, Guesser(scenario, step.options.real_values))
        except EndlessStepError:
            notes.append(
                f"{line or 'The routing'} may keep a loop going; the upper bound does not cover that."
            )
        except CaptureError:
            continue  # that way is a check which raises
        else:
            (captures.worse if scenario.skewed else captures.branches).append(other)
    for each in captures.branches:
        each.warnings += notes
    return captures


def _first_way(step: Step) -> tuple[Recording, Guesser]:
    def attempt(guesser: Guesser) -> tuple[Recording, Guesser]:
        return _record(step, guesser), guesser

    return past_checks(attempt, step)


def past_checks(attempt: Callable[[Guesser], _T], step: Step) -> _T:
    """Run a capture. If it raises after a guessed branch, that was a check: take the other way."""
    scenario, first_error = Scenario(), None
    while True:
        guesser = Guesser(scenario, step.options.real_values)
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
            if last is None or last in scenario.flipped or len(scenario.flipped) == _MOST_BRANCHES:
                raise first_error from first_error.__cause__
            scenario = Scenario(flipped=scenario.flipped | {last})


def _record(step: Step, guesser: Guesser) -> Recording:
    with capture_context(step, guesser) as run:
        recorder, loop = run.recorder, run.loop
        loop.build_optimizer()
        recorder.autograd_info = AutogradInfo(recorder.call_stack) if step.options.step else None
        # The first step creates the optimizer's state and leaves its output behind for the second.
        for build_graph in (False, True):
            recorder.start_step(build_graph=build_graph)
            warmup, returned = list(run.operations), run.returned()
            loop.step()
            run.name_optimizer_state()
            collect_cycles()
        if loop.assumed_loss.labels is not None:
            labels = run.storage_of(loop.assumed_loss.labels)
            labels.category, labels.name, labels.site = Category.INPUTS, "target", Site()
        recorder.tracker.settle()
        if recorder.autograd_info is not None:
            recorder.autograd_info.finish(recorder.handle_of)
        assert recorder.builder is not None
        notes, logged = (step.trainer.notes, step.trainer.metrics_from) if step.trainer else ((), ())
        guesses = [text for text in guesser.guesses if not text.startswith(logged)]
        return Recording(
            graph=recorder.builder.finish(recorder.tracker.alive),
            warmup=warmup,
            modules={path: type(module).__name__ for path, module in step.model.named_modules()},
            loss=f"the {step.trainer.kind}'s" if step.trainer else loop.loss_text,
            optimizer=loop.optimizer_text,
            warnings=list(dict.fromkeys([*notes, *loop.warnings, *recorder.warnings, *guesses])),
            paged_bytes=paged_bytes(run.optimizers),
            optimized=run.optimized(),
            returned=returned,
            checkpointing=own_checkpointing(step.model),
        )
