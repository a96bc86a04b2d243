"""Capture one part of a run by itself, to be simulated on top of what the training steps leave behind."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fxmem.capture.context import CaptureContext, capture_context
from fxmem.capture.recorder.data_dependent import Guesser
from fxmem.capture.recording import past_checks
from fxmem.capture.sandbox.process_state import collect_cycles
from fxmem.capture.stages.generation import shortened_generation
from fxmem.errors import CaptureError
from fxmem.graph import Category, Operation, Phase, Site, Storage
from fxmem.step import Step

_OF_TRAINING = (Category.GRADIENTS, Category.OPTIMIZER)

FXMEM_RUNS_THE_STEP = True  # marks the frames of this file: see `stack_trace.runs_the_step`


@dataclass(frozen=True)
class Stage:
    """One call of `step` between two training steps or, with a `script`, the start of a process.

    A script is given the capture, and a function that starts the process. With True, the model and the batch
    are on the device already. What the script returns stays alive through training.
    """

    name: str
    step: Step | None  # None: it takes place, but cannot be followed
    script: Callable[[CaptureContext, Callable[[bool], None]], Any] | None = None
    frees_gradients: bool = False
    notes: tuple[str, ...] = ()
    remedy: str = ""  # how a user makes it smaller
    may_bind: bool = True  # with no figure for it, nothing can be said to fit


@dataclass(frozen=True)
class StageRecording:
    """What a stage does to memory. It holds no weights, and serves for any batch size of training."""

    name: str
    operations: list[Operation] | None  # None: it could not be followed
    is_first: bool = False  # it starts the process
    frees_gradients: bool = False
    generation: list[slice] = field(default_factory=list)  # the operations inside `generate()`
    kept: tuple[Storage, ...] = ()  # through training
    notes: tuple[str, ...] = ()
    remedy: str = ""
    gathered_bytes: int = 0  # on the host, as a stage's `step` may return
    is_missed: bool = False  # it has no figure, and may bind


def apart_from_training(step: Step, function: Callable[[Any, Any, Any], Any], example_input: Any) -> Step:
    """Return a step that calls `function` with the same model, in eval mode and with no gradients."""
    built_in = {"loss": None, "target": None, "autocast": None, "accumulation": 1}
    return step.replace(step=function, example_input=example_input, training=False, **built_in)


def record_stage(stage: Stage) -> StageRecording:
    notes, step = stage.notes, stage.step
    if step is not None:
        try:
            return past_checks(lambda guesser: _record(stage, step, guesser), step)
        except CaptureError as error:
            notes = (f"The run's {stage.name} could not be followed, and is not counted. {error}",)
    return StageRecording(stage.name, None, notes=notes, is_missed=stage.may_bind)


def _record(stage: Stage, step: Step, guesser: Guesser) -> StageRecording:
    with capture_context(step, guesser) as run:
        tracker, start = run.recorder.tracker, 0

        def begin(with_residents: bool) -> None:
            nonlocal start
            collect_cycles()
            run.recorder.start_step(build_graph=False)
            start = len(tracker.operations)
            residents = tuple(s for s in tracker.alive if with_residents and s.category not in _OF_TRAINING)
            tracker.append(Operation(None, Phase.FORWARD, Site(), allocates=residents))

        run.loop.build_optimizer()
        with shortened_generation(step.model, lambda: len(tracker.operations) - start) as generation:
            if stage.script is None:
                begin(False)
                run.loop.step()
            result = stage.script and stage.script(run, begin)
        collect_cycles()
        tracker.settle()
        alive = list(tracker.alive)
        del result
        tracker.settle()
        return StageRecording(
            stage.name,
            _self_contained(tracker.operations[start:]),
            is_first=stage.script is not None,
            frees_gradients=stage.frees_gradients,
            generation=generation,
            kept=tuple(storage for storage in alive if storage not in tracker.alive),
            notes=stage.notes,
            remedy=stage.remedy,
            gathered_bytes=run.loop.output if type(run.loop.output) is int else 0,
        )


def _self_contained(operations: list[Operation]) -> list[Operation]:
    """Make the operations release what they allocate, and nothing else."""
    own: dict[Storage, None] = {}
    for operation in operations:
        own.update(dict.fromkeys(operation.allocates))
        operation.releases = tuple(storage for storage in operation.releases if storage in own)
        for storage in operation.releases:
            del own[storage]
    return [*operations, Operation(None, Phase.FORWARD, Site(), releases=tuple(own))]
