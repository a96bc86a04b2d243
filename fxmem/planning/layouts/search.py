"""Rank meshes by arithmetic, and capture the most promising."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fxmem._utils.garbage import collecting_after
from fxmem._utils.privacy import Redactor
from fxmem._utils.progress import Progress
from fxmem._utils.units import format_bytes
from fxmem.analysis import Prediction, predict
from fxmem.analysis.communication import Cluster, Links, split_seconds
from fxmem.budgets import parse_budget
from fxmem.capture.batch import Batch
from fxmem.capture.parallel.limits import batch_size
from fxmem.capture.stages import StageRecording
from fxmem.config import Config
from fxmem.devices.catalogue import Card
from fxmem.errors import CaptureError, InputError
from fxmem.graph import Collective
from fxmem.parallel import DDP, DEGREES, FSDP, Mesh
from fxmem.planning.batch_size.search import Goal, SizeSearch, highest_peak
from fxmem.planning.layouts.arithmetic import Arithmetic
from fxmem.planning.layouts.meshes import MOST_GPUS, Meshes, fewest, gpu_counts
from fxmem.planning.layouts.results import Layout, Layouts, name_of
from fxmem.planning.layouts.settings import settings_for
from fxmem.planning.planner import unplanned_recipe
from fxmem.planning.workers import Workers, cores_for
from fxmem.plans import Plan
from fxmem.recipes import Recipe
from fxmem.rewrite import apply
from fxmem.rewrite.structural_copy import STATE
from fxmem.step import Step

_MISSES = 4  # captures that do not fit, after which a search ends
_LARGEST = 2**20  # GPUs, and samples in a micro-batch
_TOP = 8
# With no `top`, a search ends once it has captured so many times the plain step's operations, or so many.
_EFFORT, _QUICK = 3, 50_000
_BAR = 12
_FAILS = "cannot run."


@dataclass(frozen=True)
class Subject:
    """The user's arguments, as functions of the layout."""

    step: Callable[[Mesh], Step]
    stages: Callable[[Step], Sequence[StageRecording]]
    plan: Callable[[Mesh], Plan]


class _Captured(NamedTuple):
    """What a search needs of a prediction."""

    miss: str  # why it is not listed, if it is not
    peak_bytes: int
    operations: int
    ranks: list[tuple[Any, list[Collective]]]  # the times and the exchanges of each stage of a pipeline

    @classmethod
    def of(cls, found: Prediction, goal: Goal, card: Card) -> _Captured:
        ways = found.timeline, *found.alternatives
        operations = sum(len(each.operations) for each in ways)
        if not goal.passes(found):
            miss = "is over the budget" if found.fits else found.verdict
            return cls(miss, highest_peak(found), operations, [])
        ranks = [
            (split_seconds(each.recording, card), [op.collective for op in each.operations if op.collective])
            for each in ways
            if each is found.timeline or not each.recording.premise
        ]
        return cls("", found.peak_bytes, operations, ranks)


def find_layouts(
    given: Step,
    subject: Subject,
    *,
    cards: int | None,
    budget: Any,
    checkpointing: bool | None,
    cluster: Cluster | None,
    top: int | None,
    progress: bool | None,
) -> Layouts:
    """Answer `layouts`."""
    for name, number in (("cards", 1 if cards is None else cards), ("top", 1 if top is None else top)):
        if type(number) is not int or not 1 <= number <= _LARGEST:
            raise InputError(f"{name}={number!r} must be a whole number from 1 to {_LARGEST:,}.")
    if not isinstance(checkpointing, bool | None):
        raise InputError(f"checkpointing={checkpointing!r} must be True, False or None.")
    if not isinstance(cluster, Cluster | None):
        raise InputError(f"cluster= must be a fxmem.Cluster, not {type(cluster).__name__}.")
    limit = None if budget is None else parse_budget(budget).nbytes
    if budget is not None and not limit:
        raise InputError('layouts takes a budget in bytes, such as "70GiB".')
    if given.card is None:
        raise InputError('layouts compares ways to use GPUs. Name one, as in device="H100".')
    shown = Progress(progress, "comparing layouts")
    search = _Search(given, subject, Goal(limit), cluster or Cluster(), shown)
    with contextlib.closing(shown), contextlib.closing(search.workers):
        allowed = [False] if checkpointing is False else [False, True]
        count = cards or search.fewest(allowed)
        for ways in [[False], [True]] if checkpointing is None else [allowed]:
            if count and (found := search.best(count, ways, top)):
                if checkpointing is None and True not in ways:
                    found = search.with_faster(found, count, top)
                return search.answer(found, count, ways)
        return search.answer([], count, allowed)


def _template(parallel: Any) -> Mesh:
    """Return the options that every layout gets."""
    if parallel is None or isinstance(parallel, DDP):
        return Mesh()
    if not isinstance(parallel, Mesh | FSDP):
        raise InputError(f"layouts compares meshes. Ask analyze about {type(parallel).__name__}.")
    mesh = parallel.mesh if isinstance(parallel, FSDP) else parallel
    if type(mesh.reshard_after_forward) is int:
        raise InputError("layouts chooses the ranks that share a weight: pass reshard_after_forward= a bool.")
    return replace(mesh, **dict.fromkeys(DEGREES, 1), rank=None)  # type: ignore[arg-type]


class _Search:
    """A candidate is a mesh, and whether every block is checkpointed."""

    def __init__(self, given: Step, subject: Subject, goal: Goal, cluster: Cluster, shown: Progress) -> None:
        assert given.card is not None
        self._template, self._alone = _template(given.options.parallel), given.replace(parallel=None)
        if next(given.model.parameters(), None) is None:
            raise InputError("layouts needs a model that has parameters.")
        self._subject, self._goal, self._cluster, self._shown = subject, goal, cluster, shown
        self._card, self._meshes = given.card, Meshes(self._alone, self._template)
        self._room = min(goal.limit or given.card.memory_bytes, given.card.memory_bytes)
        self._operations = self._spent = 0
        self._too_low = 1.0  # by how much arithmetic was out at the last miss; it only changes the order
        self._sums: dict[bool, Arithmetic] = {}
        self._tried: dict[tuple[Mesh, bool], Layout | str] = {}  # or why it is not listed
        self._rivals: list[tuple[Mesh, bool]] = []  # checkpointed, and faster than the plain ones that fit
        self.workers = Workers(self._capture, cores_for(self._alone))

    @functools.cached_property
    def _recipe(self) -> Recipe:
        is_rewritten = STATE in vars(self._alone.model)
        return Recipe() if is_rewritten else unplanned_recipe(self._alone, Config(), False)[0]

    def _lean(self, step: Step, recomputes: bool) -> Step:
        return step.replace(model=apply(step.model, self._recipe)) if recomputes else step

    def _arithmetic(self, recomputes: bool) -> Arithmetic:
        if recomputes not in self._sums:
            self._shown("capturing the step on one GPU")
            step, policy = self._alone, self._template.mp_policy
            if policy and policy.param_dtype and policy.param_dtype.itemsize == 2 and not step.options.step:
                step = step.replace(autocast=policy.param_dtype)  # for the kernels that the ranks will run
            with collecting_after():
                timeline = predict(self._lean(step, recomputes)).timeline
                self._operations = max(self._operations, len(timeline.operations))
                self._sums[recomputes] = Arithmetic(self._alone, self._template, timeline, recomputes)
                del timeline
        return self._sums[recomputes]

    def _least(self, candidate: tuple[Mesh, bool]) -> float:
        return self._arithmetic(candidate[1]).least_bytes(candidate[0])

    def _candidates(self, count: int, ways: list[bool]) -> list[tuple[Mesh, bool]]:
        meshes = list(self._meshes.of(count, Links(self._cluster, self._card, count).per_machine))
        return [(mesh, way) for way in ways if not way or self._recipe.regions for mesh in meshes]

    def fewest(self, ways: list[bool]) -> int | None:
        """In one machine more GPUs may do worse, since few degrees divide 5 or 7."""

        def is_possible(count: int) -> bool:
            return any(self._least(each) <= self._room for each in self._candidates(count, ways))

        def fits(count: int) -> bool:
            return bool(self.best(count, ways, 1, leanest_first=True))

        per_machine = self._cluster.gpus_per_machine
        counts = [count for count in gpu_counts(per_machine) if is_possible(count)]
        in_one = next((count for count in counts if count <= per_machine and fits(count)), None)
        return in_one or fewest([count for count in counts if count > per_machine], fits)

    def best(
        self,
        count: int,
        ways: list[bool],
        top: int | None,
        leanest_first: bool = False,
        among: list[tuple[Mesh, bool]] | None = None,
    ) -> list[Layout]:
        links = Links(self._cluster, self._card, count)
        queue = self._candidates(count, ways) if among is None else among
        queue = [each for each in queue if self._least(each) <= self._room]
        queue.sort(key=functools.partial(self._pace, links))
        found = [layout for each in queue if isinstance(layout := self._tried.get(each), Layout)]
        queue = [each for each in queue if not isinstance(self._tried.get(each), Layout)]
        misses, wanted = 0, (top or _TOP) + (bool(found) and not leanest_first)
        enough = self._spent + max(_EFFORT * self._operations, _QUICK) if top is None else math.inf
        while queue and len(found) < wanted and misses < (2 if leanest_first or among else _MISSES):
            if found and self._spent >= enough:
                break
            likely = [each for each in queue if self._least(each) * self._too_low <= self._room]
            in_doubt = leanest_first or not (found or likely)
            mesh, recomputes = candidate = min(queue, key=self._least) if in_doubt else (likely or queue)[0]
            queue.remove(candidate)
            done = _BAR * len(found) // min(wanted, len(found) + len(queue) + 1)
            self._shown(f"[{'#' * done:-<{_BAR}}] {count} GPUs, {name_of(mesh)}")
            if candidate not in self._tried:
                untried = [each for each in likely if each not in self._tried and each != candidate]
                ahead = [] if in_doubt else untried[: wanted - len(found) - 1]
                self._tried[candidate] = self._judged(candidate, ahead, links)
            if isinstance(layout := self._tried[candidate], Layout):
                found.append(layout)
                continue
            if layout.startswith(_FAILS) and (splits := _splits(mesh)):  # nor will others that split so
                queue = [each for each in queue if not splits <= _splits(each[0])]
                continue
            misses += 1
            if recomputes and (mesh, False) in queue:
                queue.remove((mesh, False))
            queue = [each for each in queue if each[1] != recomputes or not _holds_more(each[0], mesh)]
        return _ranked(found, top)

    def _whole_run(self, step: Step, recomputes: bool) -> Prediction:
        step = self._lean(step, recomputes)
        found = predict(step)
        return found.with_run(self._subject.stages(step)) if self._goal.passes(found) else found

    def _capture(self, candidate: tuple[Mesh, bool]) -> _Captured:
        """It may run in a worker, so it changes nothing."""
        mesh, recomputes = candidate
        with collecting_after():
            found = self._whole_run(self._subject.step(mesh), recomputes)
            captured = _Captured.of(found, self._goal, self._card)
            del found
        return captured

    def _judged(
        self, candidate: tuple[Mesh, bool], ahead: list[tuple[Mesh, bool]], links: Links
    ) -> Layout | str:
        try:
            found = self.workers.result(candidate, ahead)
        except (CaptureError, InputError) as error:
            return f"{_FAILS} {str(error).splitlines()[0]}"
        self._spent += found.operations
        if not found.miss:
            return self._layout(*candidate, links, found)
        self._too_low = found.peak_bytes / max(self._least(candidate), 1)
        return f"{found.miss}, with a peak of {format_bytes(found.peak_bytes)}."

    def _layout(self, mesh: Mesh, recomputes: bool, links: Links, found: _Captured) -> Layout:
        step = self._subject.step(mesh)
        accumulation, times = (step.trainer or step.options).accumulation, []
        for (seconds, update, passes), recorded in found.ranks:
            passes = min(accumulation, 2) if mesh.pipeline > 1 else passes
            unrecorded = self._arithmetic(recomputes).unrecorded(mesh) * (1 if mesh.no_sync else passes)
            turns = max(accumulation / passes, 1)
            times.append(links.step_seconds(mesh, sum(seconds), update, [*recorded, *unrecorded], turns))
        samples = step.trainer.batch_size if step.trainer else batch_size(step.example_input) or 1
        return Layout(
            parallel=mesh,
            checkpointing=recomputes,
            peak_bytes=found.peak_bytes,
            step_seconds=max(times)[0],
            communication_seconds=max(times)[1],
            global_batch=samples * accumulation * mesh.data_ranks,
            find_plan=functools.partial(self._subject.plan, mesh),
            find_micro_batch=functools.partial(self._largest, step, mesh, recomputes, samples),
            find_settings=functools.partial(settings_for, step, mesh, recomputes, links.per_machine),
        )

    def _largest(self, step: Step, mesh: Mesh, recomputes: bool, samples: int) -> int:
        parts = mesh.micro_batches or 1

        def analyse(size: int) -> Prediction:
            if step.trainer is not None:
                return self._whole_run(
                    step.trainer.resized(step, size, step.trainer.accumulation), recomputes
                )
            inputs, target = Batch(step.example_input, step.options.target).resized(size * parts)
            return self._whole_run(step.replace(example_input=inputs, target=target), recomputes)

        known = samples // parts
        return max(SizeSearch(analyse, self._goal, max(_LARGEST, known)).largest(known) or 0, known)

    def _pace(self, links: Links, candidate: tuple[Mesh, bool]) -> float:
        """Return the time for equal work: each data-parallel rank does one example."""
        return self._arithmetic(candidate[1]).seconds(candidate[0], links) / candidate[0].data_ranks

    def with_faster(self, found: list[Layout], count: int, top: int | None) -> list[Layout]:
        """Add the best checkpointed layout, if arithmetic puts one ahead of the plain ones that fit."""
        pace = functools.partial(self._pace, Links(self._cluster, self._card, count))
        best = min(pace((each.parallel, False)) for each in found)
        self._rivals = [
            each
            for each in self._candidates(count, [True])
            if pace((each[0], False)) < best and pace(each) < best
        ]
        return _ranked([*found, *self.best(count, [True], 1, among=self._rivals)], top)

    def answer(self, found: list[Layout], count: int | None, ways: list[bool]) -> Layouts:
        gpus = f"{count or MOST_GPUS:,} x {self._card.name}"
        links = Links(self._cluster, self._card, count or MOST_GPUS)
        every = self._candidates(count or MOST_GPUS, ways) + self._rivals
        possible = [each for each in every if self._least(each) <= self._room]
        notes = [
            f"{name_of(mesh)}{', checkpointed,' * recomputes} {why}"
            for mesh, recomputes in possible
            if isinstance(why := self._tried.get((mesh, recomputes)), str)
        ]
        if pruned := [self._least(each) for each in every if each not in possible]:
            notes.append(
                f"Arithmetic rules out {len(pruned)} of {len(every)} layouts, which need at least "
                f"{format_bytes(int(min(pruned)))}."
            )
        if untried := sum(each not in self._tried for each in possible):
            notes.append(f"{untried} more were not captured." + " A larger top= lists more." * bool(found))
        notes += self._meshes.reasons.values()
        if found:
            notes.append(
                f"Times are estimates, for machines of {links.per_machine} GPUs with {links.peer / 1e9:.3g} "
                f"GB/s inside and {links.network / 1e9:.3g} GB/s between them, for each GPU."
            )
        options, model = self._alone.options, self._alone.model
        redactor = Redactor((self._alone.example_input, options.target), (model, options.loss, options.step))
        return Layouts(found, count, self._card.name, gpus, redactor.each(notes, quotes_errors=True))


def _ranked(found: list[Layout], top: int | None) -> list[Layout]:
    return sorted(found, key=lambda each: (-each.samples_per_second, each.peak_bytes))[: top or _TOP]


def _splits(mesh: Mesh) -> set[str]:
    return {name for name in DEGREES[2:] if getattr(mesh, name) > 1}


def _holds_more(mesh: Mesh, other: Mesh) -> bool:
    """Say whether `mesh` differs from `other` only in that fewer ranks share a weight."""
    alike = all(getattr(mesh, name) == getattr(other, name) for name in DEGREES[2:])
    return alike and mesh.shard < other.shard
