"""Take a loop through its steps, until each kind of step has run in the steady state.

A step is the calls up to an optimizer's update: one, unless the loop accumulates gradients.
"""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxmem._torch.cuda import no_function_modes
from fxmem._utils.bytecode import mentions
from fxmem.capture.paths.counters import Counters
from fxmem.capture.paths.draws import Draws
from fxmem.capture.paths.readings import Readings
from fxmem.capture.sandbox.process_state import collect_cycles, explained
from fxmem.capture.sandbox.reachable import Reachable
from fxmem.capture.train_loop import Loop
from fxmem.errors import CaptureError

_MOST_STEPS = 48
_MOST_CALLS = 34  # in one step
_MOST_PILED = 128  # further calls that each leave more alive, and so cannot be skipped
_PILES = (
    f"Each call keeps more until the update, and only {_MOST_PILED} are counted. The true peak is higher."
)


class LoopDriver:
    """`call` makes one call of the loop, and may return its cost. With no `draws` they are left to chance."""

    def __init__(
        self,
        loop: Loop,
        call: Callable[[], int | None],
        draws: Draws | None = None,
        held: Callable[[], int] = int,
    ) -> None:
        self._held = held  # the bytes that are alive
        self.is_steady = False  # of the last step: it ended well, and added nothing to an optimizer
        self._loop, self._call, self._draws = loop, call, draws or Draws()
        self._steers = draws is not None
        sandbox = loop.sandbox
        # A trainer's adapter has made whole steps of its calls, and its counters say when to log and to save.
        reachable = Reachable(()) if loop.is_trainers else sandbox.reachable
        self._counters = Counters(reachable)
        self._readings = Readings(reachable, self._counters)
        self._updates = not loop.is_trainers and loop.options.training and loop.options.step is not None
        self._updates &= any("step" in mentions(each.__code__).attributes for each in sandbox.functions)
        self._stepped: dict[Any, None] = {}
        self._with_gradient: set[int] = set()
        self._forced: list[Any] = []  # the optimizers that no call was found to step
        self._has_updated = self._accumulates = self._is_retried = self._again = False
        self._steps = 0
        self._error: BaseException | None = None
        self._has_ended_well = self._was_steady = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[LoopDriver]:
        thread, loop = threading.get_ident(), self._loop

        def note(optimizer: Any, *_: Any) -> None:
            if threading.get_ident() == thread:
                self._has_updated, self._stepped[optimizer] = True, None
                with no_function_modes():
                    self._with_gradient.update(id(p) for p in _parameters(optimizer) if p.grad is not None)

        with contextlib.ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(note))
            if not loop.is_trainers:
                stack.enter_context(self._readings.followed())
            if self._steers:
                forwards = (cls.forward for cls in {type(module) for module in loop.model.modules()})
                functions = (*loop.sandbox.functions, *forwards)
                namespaces = (each.__globals__ for each in functions if type(each) is types.FunctionType)
                stack.enter_context(self._draws.deciding(loop.sandbox.reachable, namespaces))
            yield self

    @property
    def may_vary(self) -> bool:
        return bool(self._counters or self._draws.lines)

    @property
    def _varies(self) -> bool:
        return bool(self._counters.are_tested or self._draws.lines or self._forced)

    def step(self) -> None:
        state, is_first = self._state_size(), not self._steps
        self._steps += 1
        try:
            calls, cost = self._calls_to_an_update()
        except (Exception, SystemExit) as error:
            if not (self._draws.lines or (self._has_ended_well and self._varies)):
                raise
            self._note_failure(error)
            return
        finally:
            collect_cycles()
        grew = self._state_size() > state and self._varies
        if grew:  # every way now starts from more
            self._counters.forget()
            self._draws.forget()
        is_short = calls == 1 and self._accumulates and not self._is_retried  # it met no earlier gradients
        self._is_retried |= is_short
        self._accumulates |= calls > 1
        is_costliest = self._draws.is_costliest(cost) and bool(self._draws.lines)
        self.is_steady = self._has_ended_well and not grew
        self._again |= is_first or grew or is_short or is_costliest or not self._has_ended_well
        self._has_ended_well, self._was_steady = True, self._was_steady or self.is_steady

    def _note_failure(self, error: BaseException) -> None:
        """A way that fails is one that the loop does not train on, unless all do."""
        self.is_steady, self._error = False, self._error or error
        try:
            with explained():
                raise error
        except (CaptureError, SystemExit) as failure:
            reason = f"{failure}".splitlines()[:1] if isinstance(failure, CaptureError) else ["It exits."]
            self._loop.warnings.append(f"A later step, or one with other draws, is not counted. {reason[0]}")

    def advance(self) -> bool:
        """Prepare the next step, and say whether one is needed."""
        again, self._again = self._again, False
        if self._steps >= _MOST_STEPS:
            self._loop.warnings.append(f"The loop has more ways than the {_MOST_STEPS} that were tried.")
        elif again or (self._counters.have_new and self._has_ended_well) or self._draws.try_another():
            return True
        elif self._has_ended_well and (self._counters.skip(lead=self._accumulates) or self._force_idle()):
            self._again = True
            return True
        if not self._was_steady and self._error is not None:
            raise self._error
        return False

    def _calls_to_an_update(self) -> tuple[int, int]:
        optimizers, calls, cost = self._expected(), 0, 0
        self._has_updated = has_gradients = False
        self._counters.start_step()
        piled = 0

        def gradients() -> list[torch.Tensor]:
            return [p.grad for each in optimizers for p in _parameters(each) if p.grad is not None]

        def kept() -> int:
            return self._held() - sum(g.numel() * g.element_size() for g in gradients()) if optimizers else 0

        while True:
            before = kept()
            self._draws.start_call()
            with self._counters.watched():
                cost = max(cost, self._call() or 0)
            self._readings.end_call()
            calls += 1
            if self._has_updated or not optimizers or calls >= _MOST_CALLS + piled:
                break
            has_gradients = bool(gradients())
            if self._counters.have_new:
                continue
            if self._counters.are_tested and kept() - before > cost / 100:
                if (piled := piled + 1) < _MOST_PILED:
                    continue
                self._loop.warnings.append(_PILES)
            if not self._counters.skip_in_step() and calls > 1 and has_gradients:
                break
        if optimizers and not self._has_updated and has_gradients:
            self._force_idle()
        for optimizer in self._forced:
            parameters = _parameters(optimizer)
            self._update(optimizer, [] if any(p.grad is not None for p in parameters) else parameters)
        return calls, cost

    def _expected(self) -> list[Any]:
        """Return the optimizers that a user's own step is meant to step."""
        given = self._loop.sandbox.optimizers or [self._loop.optimizer]
        inner = {id(getattr(optimizer, "optimizer", None)) for optimizer in given}
        outer = (each for each in given if isinstance(each, torch.optim.Optimizer) and id(each) not in inner)
        return [getattr(each, "optimizer", each) for each in outer] if self._updates else []

    def _force_idle(self) -> bool:
        """Have each step end with an update by the optimizers that no call has stepped."""
        idle = [each for each in self._expected() if each not in self._stepped and each not in self._forced]
        self._forced += idle
        self._loop.warnings += [
            f"No call of the step was found to update with its {type(each).__name__}; one update is counted."
            for each in idle
        ]
        return bool(idle)

    def _update(self, optimizer: Any, to_fill: list[torch.Tensor]) -> None:
        for parameter in to_fill:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()

    def reach_the_rest(self, reached: set[int]) -> list[torch.Tensor]:
        """Give optimizer state and a gradient to the parameters that have had no gradient. Return them."""
        found = []
        for optimizer in list(self._stepped):
            known = {*reached, *self._with_gradient, *(id(p) for p, s in optimizer.state.items() if s)}
            if rest := [p for p in _parameters(optimizer) if id(p) not in known]:
                self._update(optimizer, rest)
                found += rest
        for parameter in found:
            parameter.grad = torch.zeros_like(parameter)
        return found

    def _state_size(self) -> int:
        return sum(len(entry) for optimizer in self._stepped for entry in _entries(optimizer))


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _entries(optimizer: Any) -> list[dict[str, Any]]:
    return [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
