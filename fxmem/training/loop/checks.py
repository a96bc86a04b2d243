"""Hold against the limit what no plan was made for: a new round, an evaluation, a GPU's real peak."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from fxmem._utils.pytree import is_kv_cache, named_leaves
from fxmem._utils.units import format_bytes
from fxmem.analysis import Prediction, predict
from fxmem.capture.sandbox.wrapped_models import is_on_other_tensors
from fxmem.errors import BudgetError, CaptureError
from fxmem.optimizers import Optimizers, make_optimizer
from fxmem.parallel import Parallel
from fxmem.planning.recapture import prove
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from fxmem.step import Networks, Step
from fxmem.training import planning_copy
from fxmem.training.example_inputs import Shapes
from fxmem.training.loop import replay
from fxmem.training.loop.allocator_watch import AllocatorWatch, has_counters
from fxmem.training.loop.call_log import CallLog, lone_call
from fxmem.training.loop.calls import Look
from fxmem.training.loop.rounds import Call, Round
from fxmem.training.managed_model import Scope
from fxmem.training.planning_copy import PlanningCopy, device_of, networks_of

logger = logging.getLogger("fxmem")

_UNFORESEEN = (
    "No earlier step showed these calls or this loss, and its backward has not run. It is planned for now, "
    "so it can be run again. To plan for it from the start, pass sample_input= and a step= that takes it."
)
_UNCHECKED = "A call without gradients could not be followed, and is not held to the limit."


class Checks(Scope):
    """Replays what the loop has done, under the recipes that it ran with."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._log: CallLog | None = None
        self._parallel: Parallel | None = None  # DDP shows only inside a call
        self._unseen = 0  # bytes that a GPU took beyond the prediction
        self._allocator: AllocatorWatch | None = None
        self._gpu: int | None = None  # that of the present round, if it is watched
        super().__init__(*args, **kwargs)
        self._is_told = self._sample_input is not None  # so the first step has to keep the limit too

    def _distrust(self) -> None:
        super()._distrust()
        self._evaluated: list[tuple[Call, float]] = []  # each with the growth that it leaves room for

    def _resume(self) -> None:
        super()._resume()
        if self._budget is not None and self._allocator is None and not is_on_other_tensors():
            weights = [*self.model.parameters(), *self.model.buffers()]
            states = (state for each in self.optimizers for state in each.state.values())
            values = [
                *weights,
                *(w.grad for w in weights if w.is_leaf),
                *(v for s in states for v in s.values()),
            ]
            self._allocator = AllocatorWatch(value for value in values if isinstance(value, torch.Tensor))
            for watch in filter(None, (member._allocator for member in self._members)):
                foreign = self._allocator.foreign
                foreign.update({at: min(size, watch.foreign.get(at, 0)) for at, size in foreign.items()})

    def _replayed(self, rounds: Sequence[Round], copies: Sequence[int] = ()) -> PlanningCopy:
        model = self.model
        known = self._log.rounds if self._log else ()
        given = self._options.parallel or self._parallel
        options = dataclasses.replace(
            self._options, step=None, parallel=given, optimizer=self._optimizers([*rounds, *known])
        )
        options = planning_copy.as_it_runs(model, options)
        keeping = range(len(self._networks)) if self._accumulates else self._keeping
        return planning_copy.of_calls(
            model, *replay.as_step(model, rounds, keeping, options, self._unseen, copies)
        )

    def _optimizers(self, rounds: Sequence[Round]) -> Optimizers:
        """Return the loop's optimizers, and an assumed one for each network that trains without."""
        found = list(self.optimizers)
        calls = (event for events in rounds for event in events if isinstance(event, Call))
        trained = {id(call.module()) for call in calls if call.has_graph}
        for scope in self._members or [self]:
            for network in () if scope.optimizers else networks_of(scope.model):
                parameters = [p for p in network.parameters() if p.requires_grad]
                if parameters and not trained.isdisjoint(map(id, network.modules())):
                    found.append(make_optimizer(scope._options.optimizer, network, parameters))
        return Optimizers(found)

    def _predicted(self, events: Round, recipes: Sequence[Recipe | None]) -> Prediction:
        """Capture a round in which each call has its own recipe, on a copy of the model for each."""
        distinct = list(dict.fromkeys(recipe for recipe in recipes if recipe is not None)) or [Recipe()]
        copies = [0 if recipe is None else distinct.index(recipe) for recipe in recipes]
        subject = self._replayed([events])
        is_mixed = len(distinct) > 1 and not subject.is_sharded  # FSDP names its units by their paths
        subject = self._replayed([events], copies) if is_mixed else subject
        planning_copy.keep_own_forwards(subject.model, (), self._casts)
        step = Step(subject.model, subject.example, subject.options, self._card(subject.example), None, True)
        with planning_copy.unnoticed(subject):
            if is_mixed:
                return predict(step.replace(model=Networks(apply(step.model, each) for each in distinct)))
            return max((prove(step, each) for each in distinct), key=lambda proof: proof.safe_bytes)

    def _limit(self) -> int | None:
        """Return the budget in bytes, if there is one yet."""
        planned = self.arrangement and self.arrangement.plan.budget_bytes
        return planned or (self._budget.nbytes if self._budget else None)

    def _excess(self, found: Prediction, limit: int | None) -> str | None:
        if limit is None:
            return None if found.fits or self._budget is not None else "more than the GPU has room for"
        return f"over the budget of {format_bytes(limit)}" if found.safe_bytes > limit else None

    def _as_it_ran(self, log: CallLog) -> Prediction:
        return self._predicted(log.events, [each and _without(each, log.strayed) for each in log.recipes])

    def _overrun(self, log: CallLog) -> BudgetError | None:
        """Before a backward, return the error for a round that no plan covers, if it is over the limit."""
        if not self._has_limit or self.arrangement is None or self._sampled:
            return None
        is_as_planned = log.is_covered or (log.is_plain and log.looks_plain(*self._plain_call()))
        if (is_as_planned and not log.strayed) or (log.is_in_first_step and not self._is_told):
            return None
        found, limit = self._as_it_ran(log), self._limit()
        share = self._budget.share if self._budget else None
        if self._excess(found, limit) and share and limit and self._is_new_form(log.events, log.rounds):
            limit = max(limit, int(share * self._predicted(log.events, [None] * len(log.events)).peak_bytes))
        if (excess := self._excess(found, limit)) is None:
            return None
        text = f"This step takes {format_bytes(found.peak_bytes)}, {excess}. {_UNFORESEEN}"
        return BudgetError(text, found.safe_bytes)

    def _plain_call(self) -> tuple[nn.Module | None, bool]:
        return None if self._is_list else self.model, self._options.loss is not None

    def _is_new_form(self, events: Round, known: Sequence[Round]) -> bool:
        return self._options.step is None and all(len(each) != len(events) for each in known)

    def _check_evaluation(self, module: nn.Module, arguments: Any, look: Look, autocast: Any) -> None:
        """Raise before a call without gradients that would exceed the limit. Most are smaller than a step."""
        if not self._has_limit or self.arrangement is None or self._log is None or not self._log.rounds:
            return
        trained = ((e, 1.0) for events in self._log.rounds for e in events if isinstance(e, Call))
        for call, room in (*self._evaluated, *trained):
            if call.module() is module and _growth(look.shapes, call.shapes) <= room:
                return
        if any(is_kv_cache(leaf) for _, leaf in named_leaves(arguments, "", is_kv_cache)):
            return  # generation makes such a call for each token
        call, limit = lone_call(module, arguments, look, autocast), self._limit()
        try:
            found = self._predicted((call,), [self._recipe])
        except CaptureError as error:
            self._evaluated.append((call, math.inf))
            self.notes.append(f"{_UNCHECKED} {error}")
            logger.warning("%s", self.notes[-1])
            return
        if excess := self._excess(found, limit):
            raise BudgetError(
                f"This call without gradients takes {format_bytes(found.peak_bytes)}, {excess}. Nothing "
                "of it can be recomputed: give it a smaller batch, or make it after detach() or the block.",
                found.safe_bytes,
            )
        # At worst all of it grows with the square of a size.
        room = math.sqrt((limit or found.timeline.room_bytes) / max(found.safe_bytes, 1))
        self._evaluated.append((call, max(room, 1.0)))

    def _watch_round(self) -> None:
        device = self._weights.device if self._weights else device_of(self.model)
        self._gpu = device.index if device is not None and device.type == "cuda" and has_counters() else None
        if self._allocator is not None and self._gpu is not None:
            self._allocator.start(self._gpu)

    def _read_allocator(self) -> int:
        return 0 if self._allocator is None or self._gpu is None else self._allocator.read(self._gpu)

    def _check_allocator(self, log: CallLog) -> None:
        """After a backward that took a GPU over the budget, count what the prediction lacks from now on."""
        if not (took := self._read_allocator()) or took <= (limit := self._limit() or took):
            return
        try:
            unseen = took - self._as_it_ran(log).peak_bytes
        except CaptureError:
            unseen = took - limit
        if unseen <= 0 and log.is_in_first_step:
            return
        self._unseen += max(unseen, 0)
        self._distrust()
        log.is_plain = False
        self.notes.append(
            f"A step took {format_bytes(took)} of the GPU, over the budget. Later steps are planned with "
            f"{format_bytes(self._unseen)} for memory that fxmem does not see."
        )
        logger.warning("%s", self.notes[-1])


def _without(recipe: Recipe, paths: Collection[str]) -> Recipe:
    """Return the recipe as it runs when these modules' graphs decline their calls."""
    whole = [Region(path) for t in recipe.traces if t.whole_fallback for path in t.modules if path in paths]
    regions = [region for region in recipe.regions if region.nodes is None or region.module not in paths]
    kept = ((trace, tuple(path for path in trace.modules if path not in paths)) for trace in recipe.traces)
    traces = tuple(dataclasses.replace(trace, modules=modules) for trace, modules in kept if modules)
    return Recipe(tuple(dict.fromkeys([*regions, *whole])), traces, recipe.techniques)


def _growth(shapes: Shapes, before: Shapes) -> float:
    """Return the factor by which a call's tensors are larger, giving no credit for a size that has shrunk."""
    factors = (
        min((_tensor_growth(shape, old) for old in before if len(old) == len(shape)), default=math.inf)
        for shape in shapes
    )
    return max(factors, default=1.0) * max(len(shapes) / max(len(before), 1), 1)


def _tensor_growth(shape: tuple[int, ...], old: tuple[int, ...]) -> float:
    return math.prod(max(new / max(size, 1), 1.0) for new, size in zip(shape, old, strict=True))
