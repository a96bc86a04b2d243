"""`fit`: the largest batch, length or image for a budget or a device."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from fxmem._torch.dispatch import storage_id
from fxmem._utils.garbage import collecting_after
from fxmem._utils.privacy import Redactor
from fxmem._utils.progress import Progress
from fxmem._utils.pytree import named_tensors
from fxmem._utils.units import format_bytes
from fxmem.analysis import Prediction, predict
from fxmem.analysis.run_peaks import Run
from fxmem.analysis.samples import Verdict, check_step
from fxmem.budgets import Budget, parse_budget
from fxmem.capture.batch import Batch
from fxmem.capture.blocks import find_blocks
from fxmem.capture.stages import StageRecording
from fxmem.capture.stages.plain import RunOptions
from fxmem.config import Config, checked_config
from fxmem.devices.catalogue import names_a_card
from fxmem.errors import BudgetError, CaptureError, FxmemError, InputError
from fxmem.planning.batch_size.answers import Fit, Question, Size
from fxmem.planning.batch_size.search import Goal, SizeSearch, highest_peak, slack_of, split, steps_of
from fxmem.planning.batch_size.sizes import SIZES
from fxmem.planning.budget_errors import refuse_sparse_state
from fxmem.planning.micro_batches import with_gradient_cache
from fxmem.planning.planner import Planner
from fxmem.planning.recapture import prove
from fxmem.planning.weightless_copy import Kept
from fxmem.plans import Plan
from fxmem.recipes import Recipe
from fxmem.rewrite.techniques.mixed_precision import cast_dtype_of
from fxmem.step import Step, StepOptions

_MOST_PLANS = 2  # after these, a plan that passes is not searched with again
_REGIONS_GIVE = 4  # times the plain size, roughly: where the first plan is made
_TILES_GIVE = 3  # with offloading, about one block's activations remain, and tiles leave so much less
_OWN_BATCHES = (
    "For micro-batches that are batches of their own, pass accumulation= in place of effective_batch=."
)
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
    with collecting_after():
        baseline = predict(given)
        limit = parsed.limit(baseline.peak_bytes) if parsed else None
        goal = Goal(limit, fit_device=limit is None or names_a_card(options.device))
        question = Question(
            goal, card, settings, effective_batch, vary, batch_dim, max_size, resize, progress, run, stages
        )
        search = _Search(question, given)
        search.notes += baseline.timeline.warnings
        plain = search.plain(baseline)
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
    question: Question, kept: Kept, peak_bytes: int, plain: Size
) -> tuple[Size | None, list[str]]:
    try:
        subject = kept.again(peak_bytes)
        search = _Search(question, subject.step)
        return search.transformed(plain), [*subject.notes, *search.notes]
    except FxmemError as error:
        return None, [f"The transform could not be tried: {error}"]


def _check(step: Step, budget: Budget | None, effective: Any, vary: Any, most: Any, resize: Any) -> None:
    options = step.options
    if vary not in tuple(SIZES):
        raise InputError(f'vary={vary!r} must be "batch", "length" or "size".')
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


def _layout(step: Step) -> list[Any]:
    first: dict[int, str] = {}
    return [
        (t.shape, t.stride(), t.device, t.untyped_storage().nbytes(), first.setdefault(storage_id(t), name))
        if type(t) is torch.Tensor and t.layout is torch.strided and t.is_leaf and not t.is_nested
        else object()
        for name, t in named_tensors((step.example_input, step.options.target)).items()
    ]


def _ranks(options: StepOptions) -> int:
    return options.parallel.data_ranks if options.parallel else 1


class _Search:
    """The analyses behind one question. A size is a whole number, which `Sizes` gives its meaning."""

    def __init__(self, question: Question, step: Step) -> None:
        model, options = step.model, step.options
        self._question, self._given, self._model, self._options = question, step, model, options
        self._by_batch = question.vary == "batch"
        self.notes: list[str] = []
        self._progress = Progress(question.progress)
        self._smallest: tuple[int, Prediction] | None = None  # of the last search, if nothing passed
        self._sizes = sizes = SIZES[question.vary](question, step)
        self.notes += sizes.notes
        self._per_rank = (question.effective_batch or 0) // _ranks(options)
        self._start, self._most = sizes.start, sizes.most
        if self._per_rank and self._by_batch:
            self._most = min(self._most, self._per_rank)

    def title(self) -> str:
        question, goal = self._question, self._question.goal
        what = self._sizes.sought
        if question.effective_batch:
            what = "micro-batch" if self._by_batch else what
            what += f" for an effective batch of {question.effective_batch}"
        device = f"the {question.card.name}" if question.card else "this machine's CPU"
        within = "" if goal.limit is None else f" within {format_bytes(goal.limit)}"
        each = f", on each of {_ranks(self._options)} ranks" * (_ranks(self._options) > 1)
        return f"{type(self._model).__name__}: {what}{within} on {device}{each}"

    def plain(self, example: Prediction) -> Size | None:
        with contextlib.closing(self._progress):
            known = self._whole_run(example, self._start) if self._starts_at_the_example() else None
            found = self._best(None, self._start, known)
        return None if found is None else self._answer(*found, None)

    def _starts_at_the_example(self) -> bool:
        """A batch that is made anew at the example's size may still differ from it, as from a slice."""
        if self._given.trainer or self._question.resize or self._per_rank or self._start > self._most:
            return False
        return _layout(self._step(self._start)) == _layout(self._given)

    def transformed(self, plain: Size | None) -> Size | None:
        """Search with the lowest plan, then plan again at the size found, until the two agree."""
        reached = plain.rank if plain else 0
        gain, config = _REGIONS_GIVE, self._question.config
        if config.offloads and config.tiles and self._question.card:
            gain = max(gain, _TILES_GIVE * len(find_blocks(self._model)))
        guess = math.ceil(reached * gain ** (1 / self._sizes.power))
        size = min(guess or self._start, self._most)
        with contextlib.closing(self._progress):
            try:
                planner = self._planner(size)
            except CaptureError:  # the model takes nothing that large
                planner = self._planner(size := reached or self._start)
            for attempt in itertools.count():
                lowest = planner.plan(Budget(), fit_card=False)
                proof = self._whole_run(self._proof(planner, lowest, size), size)
                if attempt >= _MOST_PLANS:
                    if self._question.goal.passes(proof):
                        break
                    self._most = size
                if attempt and lowest.host_bytes:  # the first plan may send far more than it has to
                    room = (planner.host_limit / lowest.host_bytes) ** (1 / self._sizes.power)
                    self._most = min(self._most, max(int(size * room), size))
                near = size + slack_of(proof, size, self._sizes.rough_from)
                found = self._best(lowest.recipe, size, proof)
                if found is None:
                    return None
                if size <= found[0] <= near and self._question.goal.passes(proof):
                    break
                planner = self._planner(size := found[0])
            plan = self._cheapest(planner, lowest, size)
        return self._answer(size, self._proof(planner, plan, size), plan)

    def _cheapest(self, planner: Planner, lowest: Plan, size: int) -> Plan:
        goal = self._question.goal
        with contextlib.suppress(BudgetError):
            plan = planner.plan(goal.budget(self._question.card), fit_card=True)
            if goal.passes(self._whole_run(self._proof(planner, plan, size), size)):
                return plan
        return lowest

    def _best(
        self, recipe: Recipe | None, start: int, known: Prediction | None = None
    ) -> tuple[int, Prediction] | None:
        """Return the largest size that passes, or the micro-batch to use for the effective batch."""
        question = self._question

        def analyse(size: int) -> Prediction:
            self._progress(f"trying {self._sizes.name(size)}")
            step = self._cached(size) or self._step(size)
            return self._whole_run(predict(step) if recipe is None else prove(step, recipe), size)

        sizes = self._sizes
        search = SizeSearch(
            analyse, question.goal, self._most, sizes.growth, sizes.power, sizes.rough_from, self._whole_run
        )
        start = min(start, self._most)
        if known is not None:
            search.predictions[start] = known
        # The whole batch needs no accumulation, so it may pass where one sample less does not.
        is_whole = self._most == self._per_rank and self._by_batch and search.passes(self._most)
        if not is_whole and self._is_split(1) and self._verdict.is_refused:
            if not self._by_batch:
                raise InputError(f"{self._verdict.warning} {_OWN_BATCHES}")
            if self._per_rank in search.predictions:
                self._smallest = self._per_rank, search.predictions[self._per_rank]
                return None
        size = self._most if is_whole else search.largest(start)
        only_the_example = len(search.predictions) == 1 and len(search.errors) > 1
        if not search.predictions or (only_the_example and recipe is None and self._by_batch):
            failed, error = next(iter(search.errors.items()))
            raise CaptureError(f"At {self._sizes.name(failed)}: {error}\n{_RESIZE_HINT}") from error
        if size is None:
            self._smallest = min(search.predictions.items(), key=lambda item: item[0])
            return None
        self._note_ceiling(size, search)
        if self._per_rank and self._by_batch:
            even = split(self._per_rank, size)
            size = even if search.passes(even) else size
        return size, search.predictions[size]

    def _whole_run(self, prediction: Prediction, size: int) -> Prediction:
        """A part that has no figure would fail every size, so it only leaves its warning."""
        question = self._question
        refuse_sparse_state(prediction)
        generation = (
            question.run.recorded_generation(self._step(size)) if question.run.generate is not None else []
        )
        stages = [*question.stages, *generation]
        self.notes += [note for stage in stages for note in stage.notes]
        return prediction.with_run([stage for stage in stages if not stage.is_missed])

    def _note_ceiling(self, size: int, search: SizeSearch) -> None:
        larger = min((each for each in search.predictions if each > size), default=None)
        if larger is not None and (part := search.predictions[larger].binding):
            self.notes.append(f"The limit is the run's {part.name}, not the step. {part.remedy}".strip())
        if size + 1 in search.errors:
            name = self._sizes.name(size + 1)
            self.notes.append(f"Memory is not the limit. At {name}: {search.errors[size + 1]}")
        elif size == self._sizes.positions:
            self.notes.append(
                f"Memory is not the limit: the config has {size} positions. Pass max_size= to go further."
            )

    def _accumulation(self, size: int) -> int:
        if not self._per_rank:
            return (self._given.trainer or self._options).accumulation
        return steps_of(self._per_rank, self._sizes.samples_at(size))

    def _step(self, size: int) -> Step:
        return self._sizes.step(size, self._accumulation(size))

    def _is_split(self, size: int) -> bool:
        """Is the effective batch left to `accumulate`?"""
        is_ours = self._given.trainer is None and self._options.training
        return is_ours and self._per_rank > self._sizes.samples_at(size)

    def _cached(self, size: int) -> Step | None:
        """Return the step over the whole effective batch, if `accumulate` would cache gradients."""
        if not self._is_split(size) or (cut := self._verdict.cut) is None:
            return None
        whole, dim = self._sizes.step(self._per_rank if self._by_batch else size, 1), self._question.batch_dim
        if not self._by_batch:
            inputs, target = Batch(whole.example_input, whole.options.target, dim).resized(self._per_rank)
            whole = whole.replace(example_input=inputs, target=target)
        return with_gradient_cache(whole, cut, self._sizes.samples_at(size), dim)

    def _proof(self, planner: Planner, plan: Plan, size: int) -> Prediction:
        cached = self._cached(size)
        return planner.proof_of(plan) if cached is None else prove(cached, plan.recipe)

    def _planner(self, size: int) -> Planner:
        return Planner(self._step(size), self._question.config, self._progress)

    @cached_property
    def _verdict(self) -> Verdict:
        return check_step(self._step(self._start), self._question.batch_dim)

    def _answer(self, size: int, prediction: Prediction, plan: Plan | None) -> Size:
        samples, limit = self._sizes.samples_at(size), self._question.goal.limit
        if self._given.trainer is not None:
            if self._per_rank % samples:
                effective = samples * self._accumulation(size) * _ranks(self._options)
                self.notes.append(f"With micro-batches of {samples} the effective batch is {effective}.")
        elif self._is_split(size) and self._verdict != Verdict():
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
                f"If every unknown size turns out badly, the peak at {self._sizes.name(size)} is over "
                f"the budget: {format_bytes(prediction.upper_bound_bytes)}."
            )
        length, shape = self._sizes.length_at(size), self._sizes.shape_at(size)
        return Size(samples, self._accumulation(size), length, prediction.peak_bytes, plan, shape, size)

    def refusal(self, try_transform: bool = False) -> BudgetError:
        """Return the error for a question that not even the smallest size answers."""
        assert self._smallest is not None
        size, prediction = self._smallest
        part, alone = prediction.binding, dataclasses.replace(prediction, run=Run())
        if part is not None and self._question.goal.passes(alone):
            return BudgetError(
                f"{self.title()}: there is none.\n  At {self._sizes.name(size)} the step takes "
                f"{format_bytes(prediction.peak_bytes)}, but the run's {part.name} takes "
                f"{format_bytes(part.peak_bytes)}.\n  {part.remedy}".strip(),
                part.peak_bytes,
            )
        parts = sorted(prediction.timeline.breakdown.items(), key=lambda part: -part[1])
        held = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in parts[:3])
        way = (
            "Try 16-bit weights, an optimizer with less state, fewer trainable parameters or "
            "parallel=fxmem.FSDP(n); analyze(...).advice simulates such steps."
        )
        if self._is_split(1) and self._verdict.is_refused:
            way = f"{self._verdict.warning} {_OWN_BATCHES}"
        elif self._is_split(size) and self._verdict.cut:
            way = "The loss mixes samples, and takes all of their outputs: try a smaller effective batch."
        transformed = None
        with contextlib.suppress(FxmemError):
            transformed = self.transformed(None) if try_transform else None
        if transformed is not None:
            way = (
                f"With the transform, {self._sizes.name(transformed.rank)} fits: pass config=fxmem.Config()."
            )
        return BudgetError(
            f"{self.title()}: there is none.\n  At {self._sizes.name(size)} the peak is "
            f"{format_bytes(prediction.peak_bytes)}: {held}.\n  {way}",
            highest_peak(prediction),
        )
