"""`fit`: the largest batch, or length, for a budget or a device."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from fxmem._utils import display
from fxmem._utils.privacy import Redactor
from fxmem._utils.units import format_bytes
from fxmem.analysis import Prediction, predict
from fxmem.analysis.run_peaks import Run
from fxmem.analysis.samples import Verdict, check_step
from fxmem.budgets import Budget, parse_budget
from fxmem.capture.batch import Batch
from fxmem.capture.stages import StageRecording
from fxmem.capture.stages.plain import RunOptions
from fxmem.config import Config, checked_config
from fxmem.devices.catalogue import Card, names_a_card
from fxmem.errors import BudgetError, CaptureError, FxmemError, InputError
from fxmem.planning.batch_size.search import Goal, SizeSearch, highest_peak, split, steps_of
from fxmem.planning.planner import Planner
from fxmem.planning.progress import Progress
from fxmem.planning.recapture import prove
from fxmem.planning.weightless_copy import Kept
from fxmem.plans import Plan
from fxmem.recipes import Recipe
from fxmem.rewrite.techniques.mixed_precision import cast_dtype_of
from fxmem.step import Step, StepOptions

_MOST = 2**30
_GROWTH = {"batch": 256, "length": 8}  # from one trial to the next; attention makes a length's cost square
_MOST_PLANS = 2  # after these, a plan that passes is not searched with again
_REGIONS_GIVE = 4  # times the plain size, roughly: where the first plan is made
_RESIZE_HINT = (
    "If fxmem resizes the wrong dimensions, pass batch_dim=, or resize= to make the batch yourself."
)


def largest_batch(
    given: Step,
    *,
    run: RunOptions,
    stages: Sequence[StageRecording],
    budget: int | float | str | None,
    config: Config | None,
    effective_batch: int | None,
    vary: str,
    batch_dim: int,
    max_size: int | None,
    resize: Callable[[int], Any] | None,
    progress: bool | None,
) -> Fit:
    """Answer `fit`."""
    options, card = given.options, given.card
    settings = checked_config(config)
    cast_dtype_of(settings, card)
    parsed = None if budget is None else parse_budget(budget)
    _check(given, parsed, effective_batch, vary, max_size, resize)
    baseline = predict(given)
    limit = parsed.limit(baseline.peak_bytes) if parsed else None
    goal = Goal(limit, fit_device=limit is None or names_a_card(options.device))
    question = _Question(
        goal, card, settings, effective_batch, vary, batch_dim, max_size, resize, progress, run, stages
    )
    search = _Search(question, given)
    search.notes += baseline.timeline.warnings
    plain = search.plain()
    redactor = Redactor((given.example_input, options.target), (given.model, options.loss, options.step))
    if config is not None:
        if (transformed := search.transformed(plain)) is None:
            raise search.refusal()
        return Fit(search.title(), question, plain, transformed, search.notes, redactor)
    if plain is None:
        raise search.refusal(try_transform=True)
    kept = Kept(given)
    later = partial(_transformed_later, question, kept, baseline.peak_bytes, plain)
    return Fit(search.title(), question, plain, later, search.notes, redactor)


def _transformed_later(
    question: _Question, kept: Kept, peak_bytes: int, plain: Size
) -> tuple[Size | None, list[str]]:
    try:
        subject = kept.again(peak_bytes)
        search = _Search(question, subject.step)
        return search.transformed(plain), [*subject.notes, *search.notes]
    except FxmemError as error:
        return None, [f"The transform could not be tried: {error}"]


def _check(step: Step, budget: Budget | None, effective: Any, vary: Any, most: Any, resize: Any) -> None:
    options = step.options
    if vary not in tuple(_GROWTH):
        raise InputError(f'vary={vary!r} must be "batch" or "length".')
    for name, count in (("effective_batch", effective), ("max_size", most)):
        if count is not None and (type(count) is not int or count < 1):
            raise InputError(f"{name}={count!r} must be a whole number, 1 or more.")
    if resize is not None and not callable(resize):
        raise InputError(f"resize= must be a function of the size, not {type(resize).__name__}.")
    if budget == Budget():
        raise InputError('fit needs a size to stay within, such as budget="8GiB"; "min" is for plan.')
    if effective is None:
        return
    if options.accumulation != 1:
        raise InputError("effective_batch= finds the accumulation steps. Pass either it or accumulation=.")
    if options.step is not None and step.trainer is None:
        raise InputError(
            "effective_batch= needs the built-in loop: gradients stay in memory between micro-batches, and "
            "fxmem cannot add that to your step. Accumulate inside the step, and leave effective_batch out."
        )
    if effective % _ranks(options):
        raise InputError(f"effective_batch={effective} cannot be shared equally by {_ranks(options)} ranks.")


def _ranks(options: StepOptions) -> int:
    return options.parallel.world_size if options.parallel else 1


@dataclass(frozen=True)
class Size:
    """A batch that fits. With several ranks it is each rank's."""

    batch_size: int
    accumulation: int
    length: int | None  # only where it was what varied
    peak_bytes: int
    plan: Plan | None = dataclasses.field(repr=False)  # the cheapest that makes it fit


@dataclass(frozen=True)
class _Question:
    goal: Goal
    card: Card | None
    config: Config
    effective_batch: int | None
    vary: str
    batch_dim: int
    max_size: int | None
    resize: Callable[[int], Any] | None
    progress: bool | None
    run: RunOptions
    stages: Sequence[StageRecording]  # those that are the same for any size


class Fit:
    """What `fit` returns. Its own figures are those of `transformed` if it got a config, else of `plain`."""

    def __init__(
        self,
        title: str,
        question: _Question,
        plain: Size | None,
        transformed: Size | Callable[[], tuple[Size | None, list[str]]] | None,
        notes: list[str],
        redactor: Redactor,
    ) -> None:
        self._redactor = redactor
        self._title, self._question, self._notes, self._transformed = title, question, notes, transformed
        answer = transformed if isinstance(transformed, Size) else plain
        assert answer is not None
        self.plain = plain
        self.batch_size, self.accumulation, self.length = (
            answer.batch_size,
            answer.accumulation,
            answer.length,
        )
        self.peak_bytes, self.plan = answer.peak_bytes, answer.plan

    @cached_property
    def transformed(self) -> Size | None:
        """The answer with the transform. With no config it is searched when this is first read."""
        if callable(self._transformed):
            self._transformed, notes = self._transformed()
            self._notes = self._notes + notes
        return self._transformed

    @property
    def warnings(self) -> list[str]:
        """What was assumed, and what other than memory limits the answer."""
        return self._redactor.each(dict.fromkeys(self._notes), quotes_errors=True)

    def to_dict(self) -> dict[str, Any]:
        """Return both answers as JSON-ready data. Later releases only ever add keys."""
        question = self._question
        sizes = {"plain": self.plain, "transformed": self.transformed}
        return {
            "device": question.card.name if question.card else "cpu",
            "budget_bytes": question.goal.limit,
            "effective_batch": question.effective_batch,
            **_figures(self),
            **{name: size and _figures(size) for name, size in sizes.items()},
            "warnings": self.warnings,
        }

    def _sections(self) -> list[display.Section]:
        columns: dict[str, Callable[[Size], str]] = {
            "Batch": lambda size: str(size.batch_size),
            "Length": lambda size: str(size.length),
            "Accumulation": lambda size: str(size.accumulation),
            "Predicted peak": lambda size: format_bytes(size.peak_bytes),
            "Extra FLOPs": lambda size: f"{size.plan.extra_flops:.0%}" if size.plan else "-",
        }
        if self.length is None:
            del columns["Length"]
        rows = [
            (name, *(cell(size) if size else "-" for cell in columns.values()))
            for name, size in (("As it is", self.plain), ("Transformed", self.transformed))
        ]
        table = display.Table(self._title, ("", *columns), rows, "l" + "r" * len(columns))
        return [table, *([display.Notes("Warnings", self.warnings)] if self.warnings else [])]

    def __repr__(self) -> str:
        return display.as_text(self._sections())

    def _repr_html_(self) -> str:
        return display.as_html(self._sections())


def _figures(size: Size | Fit) -> dict[str, Any]:
    names = ("batch_size", "accumulation", "length", "peak_bytes")
    extra_flops = size.plan.extra_flops if size.plan else 0.0
    return {**{name: getattr(size, name) for name in names}, "extra_flops": extra_flops}


class _Search:
    """The analyses behind one question. A size is a number of samples, or a length."""

    def __init__(self, question: _Question, step: Step) -> None:
        model, options = step.model, step.options
        self._question, self._given, self._model, self._options = question, step, model, options
        self._by_length = question.vary == "length"
        self.notes: list[str] = []
        self._progress = Progress(question.progress)
        self._smallest: tuple[int, Prediction] | None = None  # of the last search, if nothing passed
        self._samples, length = (
            (step.trainer.batch_size, step.trainer.length) if step.trainer else self._sizes()
        )
        self._start = (length or 0) if self._by_length else self._samples
        self._per_rank = (question.effective_batch or 0) // _ranks(options)
        if self._by_length and not self._start:
            raise InputError('vary="length" needs a first tensor with a batch and a length dimension.')
        self._positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        if not self._by_length or type(self._positions) is not int or question.max_size:
            self._positions = None
        self._most = question.max_size or self._positions or _MOST
        if self._per_rank and not self._by_length:
            self._most = min(self._most, self._per_rank)

    def _sizes(self) -> tuple[int, int | None]:
        """Return the example's samples and length, and find out how to change them."""
        question = self._question
        try:
            batch = Batch(self._given.example_input, self._options.target, question.batch_dim)
        except InputError as error:
            if question.resize is None or self._by_length:
                raise InputError(f"{error} Pass resize=, which makes a batch of a given size.") from None
            return 2, None
        self._resize = batch.lengthened if self._by_length else batch.resized
        if question.resize is None:
            self._note_guesses(batch)
        return batch.size, batch.length

    def _note_guesses(self, batch: Batch) -> None:
        if batch.unchanged and not self._by_length:
            self.notes.append(f"Taken to be the same for any batch: {', '.join(batch.unchanged)}.")
        modules = self._model.modules()
        if not self._question.batch_dim and any(getattr(m, "batch_first", None) is False for m in modules):
            self.notes.append(
                "The model has layers with batch_first=False. The batch was taken to be the example's first "
                "dimension; if that is the sequence, pass batch_dim=1."
            )

    def title(self) -> str:
        question, goal = self._question, self._question.goal
        what = "longest sequence" if self._by_length else "largest batch"
        if question.effective_batch:
            what = what if self._by_length else "micro-batch"
            what += f" for an effective batch of {question.effective_batch}"
        device = f"the {question.card.name}" if question.card else "this machine's CPU"
        within = "" if goal.limit is None else f" within {format_bytes(goal.limit)}"
        each = f", on each of {_ranks(self._options)} ranks" * (_ranks(self._options) > 1)
        return f"{type(self._model).__name__}: {what}{within} on {device}{each}"

    def plain(self) -> Size | None:
        with contextlib.closing(self._progress):
            found = self._best(None, self._start)
        return None if found is None else self._answer(*found, None)

    def transformed(self, plain: Size | None) -> Size | None:
        """Search with the lowest plan, then plan again at the size found, until the two agree."""
        reached = (plain.length or plain.batch_size) if plain else 0
        size = min(reached * _REGIONS_GIVE if reached else self._start, self._most)
        with contextlib.closing(self._progress):
            try:
                planner = self._planner(size)
            except CaptureError:  # the model takes nothing that large
                planner = self._planner(size := reached or self._start)
            for attempt in itertools.count():
                lowest = planner.plan(Budget(), fit_card=False)
                proof = self._whole_run(planner.proof_of(lowest), size)
                if attempt >= _MOST_PLANS:
                    if self._question.goal.passes(proof):
                        break
                    self._most = size
                found = self._best(lowest.recipe, size, proof)
                if found is None:
                    return None
                if found[0] == size:
                    break
                planner = self._planner(size := found[0])
            plan = self._cheapest(planner, lowest, size)
        return self._answer(size, planner.proof_of(plan), plan)

    def _cheapest(self, planner: Planner, lowest: Plan, size: int) -> Plan:
        goal = self._question.goal
        with contextlib.suppress(BudgetError):
            plan = planner.plan(goal.budget(self._question.card), fit_card=True)
            if goal.passes(self._whole_run(planner.proof_of(plan), size)):
                return plan
        return lowest

    def _best(
        self, recipe: Recipe | None, start: int, known: Prediction | None = None
    ) -> tuple[int, Prediction] | None:
        """Return the largest size that passes, or the micro-batch to use for the effective batch."""
        question = self._question

        def analyse(size: int) -> Prediction:
            self._progress(f"trying {question.vary} {size}")
            step = self._step(size)
            return self._whole_run(predict(step) if recipe is None else prove(step, recipe), size)

        search = SizeSearch(analyse, question.goal, self._most, _GROWTH[question.vary])
        start = min(start, self._most)
        if known is not None:
            search.predictions[start] = known
        # The whole batch needs no accumulation, so it may pass where one sample less does not.
        is_whole = self._most == self._per_rank and not self._by_length and search.passes(self._most)
        size = self._most if is_whole else search.largest(start)
        only_the_example = len(search.predictions) == 1 and len(search.errors) > 1
        if not search.predictions or (only_the_example and recipe is None and not self._by_length):
            failed, error = next(iter(search.errors.items()))
            raise CaptureError(f"At {question.vary} {failed}: {error}\n{_RESIZE_HINT}") from error
        if size is None:
            self._smallest = min(search.predictions.items(), key=lambda item: item[0])
            return None
        self._note_ceiling(size, search)
        if self._per_rank and not self._by_length:
            even = split(self._per_rank, size)
            size = even if search.passes(even) else size
        return size, search.predictions[size]

    def _whole_run(self, prediction: Prediction, size: int) -> Prediction:
        """A part that has no figure would fail every size, so it only leaves its warning."""
        question = self._question
        generation = (
            question.run.recorded_generation(self._step(size)) if question.run.generate is not None else []
        )
        stages = [*question.stages, *generation]
        self.notes += [note for stage in stages for note in stage.notes]
        return prediction.with_run([stage for stage in stages if not stage.is_missed])

    def _note_ceiling(self, size: int, search: SizeSearch) -> None:
        vary = self._question.vary
        larger = min((each for each in search.predictions if each > size), default=None)
        if larger is not None and (part := search.predictions[larger].binding):
            self.notes.append(f"The limit is the run's {part.name}, not the step. {part.remedy}".strip())
        if size + 1 in search.errors:
            self.notes.append(f"Memory is not the limit. At {vary} {size + 1}: {search.errors[size + 1]}")
        elif size == self._positions:
            self.notes.append(
                f"Memory is not the limit: the config has {size} positions. Pass max_size= to go further."
            )

    def _accumulation(self, size: int) -> int:
        if not self._per_rank:
            return (self._given.trainer or self._options).accumulation
        return steps_of(self._per_rank, self._samples if self._by_length else size)

    def _step(self, size: int) -> Step:
        options, resize = self._options, self._question.resize
        if (trainer := self._given.trainer) is not None:
            samples, length = (self._samples, size) if self._by_length else (size, None)
            if resize is None:
                return trainer.resized(self._given, samples, self._accumulation(size), length)
            step = trainer.resized(self._given, trainer.batch_size, self._accumulation(size))
            return step.replace(example_input=resize(size))
        if resize is None:
            made = self._resize(size)
        elif options.target is None:
            made = resize(size), None
        elif not (isinstance(made := resize(size), (tuple, list)) and len(made) == 2):
            raise InputError("With a target=, resize= must return a pair: the input and its target.")
        return self._given.replace(
            example_input=made[0], target=made[1], accumulation=self._accumulation(size)
        )

    def _planner(self, size: int) -> Planner:
        return Planner(self._step(size), self._question.config, self._progress)

    @cached_property
    def _verdict(self) -> Verdict:
        return check_step(self._step(self._start), self._question.batch_dim)

    def _answer(self, size: int, prediction: Prediction, plan: Plan | None) -> Size:
        samples, limit = self._samples if self._by_length else size, self._question.goal.limit
        if self._given.trainer is not None:
            if self._per_rank % samples:
                effective = samples * self._accumulation(size) * _ranks(self._options)
                self.notes.append(f"With micro-batches of {samples} the effective batch is {effective}.")
        elif self._per_rank > samples and self._options.training and self._verdict != Verdict():
            self.notes.append(
                self._verdict.warning
                or f"{self._verdict.weighting} fxmem.accumulate needs mean_over= for it."
            )
        elif self._per_rank and self._per_rank % samples:
            self.notes.append(
                f"With micro-batches of {samples} the last has {self._per_rank % samples} samples; "
                "fxmem.accumulate weights it right."
            )
        if limit is not None and prediction.upper_bound_bytes > limit:
            self.notes.append(
                f"If every unknown size turns out badly, the peak at {self._question.vary} {size} is over "
                f"the budget: {format_bytes(prediction.upper_bound_bytes)}."
            )
        length = size if self._by_length else None
        return Size(samples, self._accumulation(size), length, prediction.peak_bytes, plan)

    def refusal(self, try_transform: bool = False) -> BudgetError:
        """Return the error for a question that not even the smallest size answers."""
        assert self._smallest is not None
        size, prediction = self._smallest
        part, alone = prediction.binding, dataclasses.replace(prediction, run=Run())
        if part is not None and self._question.goal.passes(alone):
            return BudgetError(
                f"{self.title()}: there is none.\n  At {self._question.vary} {size} the step takes "
                f"{format_bytes(prediction.peak_bytes)}, but the run's {part.name} takes "
                f"{format_bytes(part.peak_bytes)}.\n  {part.remedy}".strip(),
                part.peak_bytes,
            )
        parts = sorted(prediction.timeline.breakdown.items(), key=lambda part: -part[1])
        held = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in parts[:3])
        vary = self._question.vary
        way = (
            "Try 16-bit weights, an optimizer with less state, fewer trainable parameters or "
            "parallel=fxmem.FSDP(n); analyze(...).advice simulates such steps."
        )
        transformed = None
        with contextlib.suppress(FxmemError):
            transformed = self.transformed(None) if try_transform else None
        if transformed is not None:
            way = (
                f"With the transform, {vary} {transformed.length or transformed.batch_size} fits: "
                "pass config=fxmem.Config()."
            )
        return BudgetError(
            f"{self.title()}: there is none.\n  At {vary} {size} the peak is "
            f"{format_bytes(prediction.peak_bytes)}: {held}.\n  {way}",
            highest_peak(prediction),
        )
