"""See each call and backward of a running loop, and have a plan for it before it runs."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from fxmem._torch import autograd
from fxmem.capture.parallel import live_parallel
from fxmem.capture.sandbox.wrapped_models import is_on_other_tensors
from fxmem.errors import BudgetError, CaptureError
from fxmem.rewrite.forwards import DECLINES, Forward
from fxmem.training.loop.call_log import CallLog
from fxmem.training.loop.calls import Look, autocast_now, by_name, look_at
from fxmem.training.loop.described import DescribedSteps
from fxmem.training.loop.joining import Joining
from fxmem.training.loop.rounds import Call
from fxmem.training.managed_model import ONLY_BLOCKS
from fxmem.training.model_patch import FAILED, RUNNING, Outdated, Watcher
from fxmem.training.optimizer.backward_roots import ENTRY
from fxmem.training.replan import is_covered

_ACCUMULATES = (
    "A forward pass met gradients that were still there, which the figures leave out. If the loop "
    "accumulates, or zeroes them only after the forward pass, pass accumulation=2."
)
_MOST_RETRIES = 4  # of calls whose outermost graph declines them. Two make it run its own forward.
_following: weakref.WeakSet[LoopScope] = weakref.WeakSet()  # those that see each backward


class LoopScope(DescribedSteps, Joining):
    """A loop of single calls is planned for call by call, and any other by the rounds in its log."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._running: tuple[Any, ...] = ()
        self._steady: tuple[Any, ...] | None = None  # the `_state` after the last call of a plain loop
        super().__init__(*args, **kwargs)
        self._watcher = Watcher(self._begin, self._end, sees_compiled=self._is_list and self._has_limit)

    def _resume(self) -> None:
        super()._resume()
        for patch in self._patches:
            for front in patch.fronts.values():
                front.watcher = self._watcher
        has_own_loop = self._run is not None or (len(self._patches[0].fronts) > 1 and not self._is_list)
        self._keep_log(None if has_own_loop or self.policy.in_backward else CallLog())

    def _suspend(self, quietly: bool) -> None:
        self._keep_log(None)
        super()._suspend(quietly)

    def _keep_log(self, log: CallLog | None) -> None:
        self._log = log
        (_following.discard if log is None else _following.add)(self)
        (ENTRY.add if _following else ENTRY.remove)(_run_backward)
        self._watch_parts(log is not None)

    def _watch_parts(self, is_on: bool) -> None:
        for patch in self._patches:
            patch.watch_parts(self._watcher if is_on else None)

    def _begin(self, module: Any, entry: str | None, args: Any, kwargs: Any, is_compiled: bool) -> bool:
        """See a call of a network's method `entry` or, for None, of one of its parts."""
        if self.is_described or is_on_other_tensors() or autograd.current_backward() != -1:
            return False
        if stepper := self._stepper():
            stepper.before_forward()
        if autograd.is_traced() or (entry != self._entry and entry == "forward"):  # inside `training_step`
            return False
        if not self._is_whole():
            self.stop(quietly=True)
            return False
        if is_compiled and self._log is not None:  # its results cannot be marked without a graph break
            self._keep_log(None)
        module, is_outermost, is_noted = module(), RUNNING.scope is None, False
        if is_outermost and self._log is not None:
            if (joint := self._joined()) is not None:
                return joint._begin(weakref.ref(module), entry, args, kwargs, is_compiled)
            self._settle()
        log, has_graph = self._log if is_outermost else None, torch.is_grad_enabled()
        is_root = entry is not None and not self._is_list
        if has_graph:
            self._review(entry or "forward")
        elif log is not None and self.arrangement is None and self.config.chunks_loss:
            self._run_on_blocks()  # or a teacher that comes first would make all its logits
        if has_graph or (log is not None and (self._has_limit or not is_root or log.is_open())):
            is_noted = self._before_call(log, module, is_root, args, kwargs)
        if is_noted and log is not None:
            log.runs_under(self._recipe)
        if is_compiled or not is_outermost:
            return False
        RUNNING.scope, self._running = (
            self,
            (DECLINES.listener, is_noted, module if entry == "forward" else None),
        )
        DECLINES.listener = self._hear_decline if self._has_limit else None
        return True

    def _end(self, result: Any) -> None:
        scope, RUNNING.scope = RUNNING.scope, None  # a joint scope, if this one has just handed over
        (DECLINES.listener, is_noted, _), scope._running = scope._running, ()
        scope._after_call()
        if is_noted and scope._log is not None:
            scope._log.failed() if result is FAILED else scope._log.returned(result)

    def _hear_decline(self, forward: Forward) -> bool:
        """A guard has failed for a reason that no check of the call showed."""
        module = forward.module()
        if self.arrangement is None or self._recipe is not self.arrangement.plan.recipe:
            return True
        model = self.model
        if is_on_other_tensors() or not model.training or not any(module is own for own in model.modules()):
            return False
        if self._kind is not None or self._planned_rounds or self._sampled:
            self._is_outdated = True
            self._distrust()
            if module is self._running[2] and self._declines[forward.path] < _MOST_RETRIES:
                self._declines[forward.path] += 1
                raise Outdated
        self._declined.add(forward.path)
        if self._log is None:
            return False
        self._log.strayed.add(forward.path)  # the round is held against the limit before its backward
        return True

    def _before_call(
        self, log: CallLog | None, module: nn.Module, is_root: bool, args: Any, kwargs: Any
    ) -> bool:
        """Plan for a call, if it needs that. Say whether the log has it."""
        entry, batch = self._called_entry, self._run.batch if self._run and self._run.is_followed else None
        own = by_name(module, args, kwargs) if entry == "forward" else (args, kwargs)
        look, autocast = look_at(own if batch is None else batch), autocast_now()
        if log is not None and log.is_empty:
            if torch.is_grad_enabled():
                self._watch_round()
                if is_root and self._steady is not None:
                    self._note_gradients()
                    if self._steady == self._state(log, module, look, autocast) and log.call_again(look):
                        return True
            else:
                self._check_evaluation(module, (args, kwargs), look, autocast)
                if is_root:
                    return False
        if log is not None and not log.call(module, (args, kwargs), look, autocast):
            return False
        try:
            if log is not None and not log.is_covered:
                self._parallel = live_parallel(self.model) or self._parallel
            if self._sampled and log is not None and log.calls_since_backward > len(self._sampled):
                self._sampled = []  # there are more calls than `step=` made
            if self._sampled and not any(
                its() is module
                and kind == look.kind
                and is_covered(look.shapes, shapes, self.coverage.resizes)
                for its, kind, shapes in self._sampled
            ):
                self._sampled = []
            if self._sampled:
                return log is not None
            self._note_gradients()
            if is_root and torch.is_grad_enabled() and (log is None or log.is_plain):
                is_own = entry == "forward" and batch is None
                self._turn_to(look, (self._options.autocast or autocast) if is_own else None)
                self._plan_if_due(look, batch, entry, args, kwargs)
                if log is not None and self._has_limit:
                    is_first = not log.rounds and self.arrangement is self._above_blocks
                    if len(log.events) > 1 or (is_first and self.arrangement is not None):
                        self._run_on_blocks()
                    elif log.remember_call():
                        self._steady = self._state(log, module, look, autocast)
            elif log is not None and (log.is_covered or not log.is_plain):
                self._plan_round(log, look.shapes)
            elif log is not None or (self._is_list and self.arrangement is None):
                self._run_on_blocks()
        except BaseException:
            if log is not None:
                log.failed()
            raise
        return log is not None

    def _state(self, log: CallLog, module: nn.Module, look: Look, autocast: Any) -> tuple[Any, ...]:
        """Return all that the decision for a plain loop's call depends on."""
        plan = self.coverage, self._kind, self._hook_count, log.rounds, log.is_plain, self._recipe
        return look[:3], autocast, module.training, plan

    def _note_gradients(self) -> None:
        """Gradients that are there at a call, as in accumulation or before a late `zero_grad`, take room."""
        is_given = (
            self._accumulates or self._called_entry != "forward" or (self._run and self._run.is_followed)
        )
        for position, weights in enumerate(() if is_given or self.policy.in_backward else self._gradients):
            if position not in self._keeping and weights.have_gradients():
                self._keeping.add(position)
                if self._has_limit:
                    self._is_share_open = self._options.step is None
                    self._distrust()
                elif not self._is_list:
                    self.notes.append(_ACCUMULATES)

    def _before_backward(self, log: CallLog) -> None:
        if not self._sampled:
            self._note_gradients()
        self._read_allocator()
        if (error := self._overrun(log)) is not None:
            known = log.rounds
            self._is_share_open |= self._is_new_form(log.events, known)
            log.give_up()
            self._watch_parts(True)
            self._review("forward")
            try:
                self._plan_rounds(log)
            except (BudgetError, CaptureError):
                log.unlearn(known)
                raise
            raise error

    def _settle(self) -> None:
        log = self._log
        if log is None or log.is_empty:
            return
        known, root = log.rounds, None if self._is_list else self.model
        if not log.finish(root, self._options.loss is not None):
            return
        self._watch_parts(not log.is_plain)
        calls = [event for event in log.rounds[-1] if isinstance(event, Call)]
        needs_no_plan = log.is_plain or bool(self._sampled)
        if not self._has_limit:
            self._keep_log(None)
            needs_no_plan = self.arrangement is not None or all(call.module() is root for call in calls)
        if needs_no_plan:
            if self.arrangement is not None:
                self._follow(self.arrangement, "forward")
            return
        self._is_share_open |= self._is_new_form(log.rounds[-1], known)
        try:
            self._plan_rounds(log)
        except (BudgetError, CaptureError) as error:
            log.unlearn(known)
            if self._has_limit:
                raise
            self.notes.append(f"{ONLY_BLOCKS} {error}")
            self._failures.append(self.notes[-1])


def _run_backward(
    run: Any, roots: Any, gradients: Any, keeps: Any, creates: Any, *args: Any, **kwargs: Any
) -> Any:
    """Show a real loop's backward to the scopes that follow it."""
    is_real = (
        not (is_on_other_tensors() or autograd.is_traced() or RUNNING.scope)
        and autograd.current_backward() == -1
    )
    scopes = [scope for scope in _following if scope._is_whole()] if is_real else []
    reached = [
        s for s in scopes if s._log and s._log.backward(roots, keeps, creates, kwargs["accumulate_grad"])
    ]
    for scope in reached:
        if scope._log is not None:
            scope._before_backward(scope._log)
    result = run(roots, gradients, keeps, creates, *args, **kwargs)
    for scope in scopes:
        if scope not in reached:
            scope._watch_parts(True)  # the loop may have found another way into the model
        elif scope._log is not None:
            scope._log.returned(result if creates else None)
            scope._check_allocator(scope._log)
            scope._settle()
    if not _following:
        ENTRY.remove(_run_backward)
    return result
