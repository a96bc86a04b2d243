"""Update each parameter as soon as its gradient is ready, and refuse every loop in which that would show."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from fxmem._torch import autograd as private
from fxmem._torch.rewrite import version
from fxmem.capture.stack_trace import user_line
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import RewriteError
from fxmem.rewrite.state.uncounted import Checksums, contents_of, updated_in_backward
from fxmem.training.optimizer.freed_grad import SpentGradient, spent_gradient
from fxmem.training.optimizer.partial_step import Updater
from fxmem.training.optimizer.tied_embedding import Rows, tied_lookups

Position = tuple[int, int]  # of a group, and of a parameter in it


@dataclass(slots=True)
class _Slot:
    """One hooked parameter."""

    parameter: torch.Tensor
    position: Position
    users: int  # of its storage, when no autograd graph holds an alias of it
    hooks: tuple[Any, ...] = ()
    spent: SpentGradient | None = None
    held: torch.Tensor | None = None  # its gradient, if the update has to wait for `step()`
    rows: tuple[Rows, ...] = ()  # parts of its gradient that were kept from autograd
    version: int | None = None  # when backward ended
    checksum: Checksums | None = None  # after its update, for the writes that no version counts
    updated_at: int | None = None  # in a capture, the number of operations by then


class InBackward:
    """The updates of one optimizer, from the first gradient of a step to its `step()`.

    A weight that is still needed after its gradient is ready waits for `step()`. Saved aliases show in its
    storage's use count. Other reads, such as a recomputation's, are seen by captures, which add to `late`.
    So version counters need not guard the updates, and they move when backward has ended: regions watch the
    version of every weight inside them, needed or not.
    """

    def __init__(self, optimizer: Optimizer, late: set[Position]) -> None:
        self._optimizer, self._late = optimizer, late
        self._updater = Updater(optimizer)
        self._slots: dict[int, _Slot] = {}
        self._ready: dict[int, _Slot] = {}  # those that have had their gradient in this step
        self._settings: list[dict[str, Any]] = []
        self._backwards: set[int] = set()
        self._ended = self._counted = self._refused = False
        self._lock = threading.RLock()  # each device's backward has its own thread
        self._hook()

    def before_forward(self) -> None:
        if private.current_backward() != -1:
            return
        if self._ready:
            raise self._refuse(
                "a forward pass between backward and optimizer.step(), as gradient accumulation has: it "
                "would see weights that are updated already"
            )
        if torch.is_grad_enabled() and not self._counted:
            self._counted = True
            self._hook()
            self._count_users()

    @contextlib.contextmanager
    def taking_rows(self, roots: Sequence[Any]) -> Iterator[None]:
        """Keep the gradients of tied lookups from autograd during one backward."""
        found = [(node, self._slots[id(weight)]) for node, weight in tied_lookups(roots, self._slots)]
        with contextlib.ExitStack() as stack:
            for node, slot in found:
                stack.callback(setattr, slot, "rows", ())
                stack.enter_context(node.register_prehook(functools.partial(_take_rows, node, slot)))
            yield
            for _, slot in found:
                if slot.rows:  # the other nodes gave no gradient after all
                    _add_rows(slot)

    def before_zero_grad(self) -> None:
        if self._ready:
            raise self._refuse(
                "zero_grad() after a backward with no optimizer.step(): no step can be skipped"
            )

    def step(self, closure: Any) -> None:
        if closure is not None:
            raise self._refuse("a closure in optimizer.step()")
        self._end()
        self._check_nothing_changed()
        self._learn()
        ready, self._ready = self._ready, {}
        self._ended = self._counted = False
        self._backwards.clear()
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                self._finish(group, parameter, ready.get(id(parameter)))

    def close(self, quietly: bool) -> None:
        unfinished = bool(self._ready) and not self._refused
        self._end()
        for slot in self._slots.values():
            for hook in slot.hooks:
                hook.remove()
            gradient = slot.parameter.grad
            if isinstance(gradient, SpentGradient):
                slot.parameter.grad = torch.zeros_like(slot.parameter) if gradient.zeroed else slot.held
        self._slots, self._ready = {}, {}
        if unfinished and not quietly:
            raise self._refuse("a backward that no optimizer.step() follows", updated=True)

    def _positions(self) -> Iterator[tuple[Position, torch.Tensor]]:
        for number, group in enumerate(self._optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                yield (number, index), parameter

    def _hook(self) -> None:
        """Parameters can be unfrozen, added or taken out at any time."""
        others = dict(self._slots)
        for position, parameter in self._positions():
            if others.pop(id(parameter), None) is not None:
                self._slots[id(parameter)].position = position
            elif parameter.requires_grad and id(parameter) not in self._slots:
                slot = self._slots[id(parameter)] = _Slot(
                    parameter, position, private.storage_users(parameter)
                )
                slot.hooks = (
                    parameter.register_hook(functools.partial(self._before_accumulating, slot)),
                    parameter.register_post_accumulate_grad_hook(self._on_gradient),
                )
        for key in others:
            for hook in self._slots.pop(key).hooks:
                hook.remove()

    def _count_users(self) -> None:
        """Allow for aliases of all weights at once, as a kept `state_dict()` has; no graph has those."""
        slots = self._slots.values()
        counts = [private.storage_users(slot.parameter) for slot in slots]
        growth = min((count - slot.users for count, slot in zip(counts, slots, strict=True)), default=0)
        for count, slot in zip(counts, slots, strict=True):
            slot.users = min(count, slot.users + max(growth, 0))

    def _before_accumulating(self, slot: _Slot, _: torch.Tensor) -> None:
        if self._ended:
            raise self._refuse("a second backward before optimizer.step(), as gradient accumulation has")
        if id(slot.parameter) in self._ready:
            raise self._refuse(
                "a weight that gets its gradient twice, as in gradient accumulation or when a reentrant "
                "checkpoint shares it with other code (pass use_reentrant=False)"
            )
        gradient = slot.parameter.grad
        if isinstance(gradient, SpentGradient):
            if not gradient.zeroed:
                raise self._refuse("gradient accumulation over steps: call zero_grad() after each step()")
            slot.parameter.grad = None

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if parameter.grad is None:
            return
        if torch.is_grad_enabled():
            raise self._refuse("backward(create_graph=True)")
        slot = self._slots[id(parameter)]
        _add_rows(slot)
        with self._lock:
            if not self._ready:
                self._settings = self._read_settings()
            if private.current_backward() not in self._backwards:
                self._backwards.add(private.current_backward())
                private.after_backward(self._after_backward)
            self._ready[id(parameter)] = slot
            slot.version = slot.updated_at = slot.checksum = None
            if slot.position in self._late or private.storage_users(parameter) > slot.users:
                slot.held = parameter.grad
            else:
                with private.keep_version(parameter):
                    self._updater.update(self._optimizer.param_groups[slot.position[0]], [parameter])
                slot.checksum = Checksums([parameter])
                updated_in_backward.add(id(parameter))
                if isinstance(parameter, StandIn):
                    slot.updated_at = len(_operations(parameter))
            parameter.grad = slot.spent = spent_gradient(parameter, self._refuse)

    def _after_backward(self) -> None:
        if not private.inside_a_node():
            self._end()

    def _end(self) -> None:
        if self._ready and not self._ended:
            self._ended = True
            updated_in_backward.difference_update(self._ready)
            slots = self._ready.values()
            torch.autograd.graph.increment_version([slot.parameter for slot in slots if slot.held is None])
            for slot in slots:
                slot.version = version(slot.parameter)

    def _read_settings(self) -> list[dict[str, Any]]:
        return [
            {key: _setting(value) for key, value in group.items() if key != "params"}
            for group in self._optimizer.param_groups
        ]

    def _check_nothing_changed(self) -> None:
        for then, now in zip(self._settings, self._read_settings(), strict=False) if self._ready else ():
            for key in then:
                if then[key] is not now.get(key) and then[key] != now.get(key):
                    what = "the learning rate" if key == "lr" else f"the optimizer's {key!r}"
                    raise self._refuse(
                        f"changing {what} between backward and optimizer.step(); do it before backward or "
                        "after the step"
                    )
        for slot in self._ready.values():
            if slot.spent is None or slot.parameter.grad is not slot.spent or slot.spent.zeroed:
                raise self._refuse("dropping or replacing a gradient between backward and optimizer.step()")
            if version(slot.parameter) != slot.version:
                raise self._refuse("changing a weight between backward and optimizer.step()")
        sums = [
            (slot.checksum, Checksums([slot.parameter])) for slot in self._ready.values() if slot.checksum
        ]
        for device in {device for _, after in sums for device in after.devices}:
            torch.cuda.synchronize(device)
        if not all(before.agree(after) for before, after in sums):
            raise self._refuse(
                "changing a weight between its gradient and optimizer.step(), through `.data`, NumPy or a "
                "storage; do it after the step"
            )

    def _learn(self) -> None:
        slots = [slot for slot in self._ready.values() if slot.updated_at is not None]
        if not slots:
            return
        operations = _operations(slots[0].parameter)
        first = min(slot.updated_at or 0 for slot in slots)
        last_read = {s: index for index in range(first, len(operations)) for s in operations[index].reads}
        for slot in slots:
            storage = slot.parameter._fxmem.allocation.storage  # type: ignore[attr-defined]
            if last_read.get(storage, -1) >= (slot.updated_at or 0):
                self._late.add(slot.position)

    def _finish(self, group: dict[str, Any], parameter: torch.Tensor, slot: _Slot | None) -> None:
        """Make the updates that backward did not: those that had to wait, and those of unused parameters."""
        gradient = parameter.grad
        if gradient is None or (slot is not None and slot.held is None):
            return
        if not isinstance(gradient, SpentGradient):
            self._updater.update(group, [parameter])
            return
        if slot is not None:
            parameter.grad, slot.held = slot.held, None
        elif gradient.zeroed:
            parameter.grad = torch.zeros_like(parameter)
        else:
            raise self._refuse("a second optimizer.step() on the same gradients: call zero_grad() between")
        self._updater.update(group, [parameter])
        parameter.grad = gradient

    def _refuse(self, what: str, updated: bool = False) -> RewriteError:
        self._refused = True
        done = " The last backward has updated weights already." if updated or self._ready else ""
        return RewriteError(
            f"use_optimizer_in_backward cannot honour {what} (at {user_line()}).{done} Change the loop, or "
            "turn the switch off."
        )


def _take_rows(node: Any, slot: _Slot, gradients: Any) -> tuple[None]:
    if gradients[0] is not None:
        indices, padding = private.lookup_of(node)
        slot.rows += (Rows(indices, gradients[0], padding),)
    return (None,)


@torch.no_grad()
def _add_rows(slot: _Slot) -> None:
    rows, slot.rows = slot.rows, ()
    for part in rows:
        if slot.parameter.grad is None:
            slot.parameter.grad = torch.zeros_like(slot.parameter)
        part.add_to(slot.parameter.grad)


def _operations(stand_in: Any) -> list[Any]:
    return stand_in._fxmem.allocation.recorder.tracker.operations


def _setting(value: Any) -> Any:
    if isinstance(value, torch.Tensor):  # a scheduler fills it in place
        return id(value), version(value), contents_of(value)
    return tuple(map(_setting, value)) if isinstance(value, (list, tuple)) else value
