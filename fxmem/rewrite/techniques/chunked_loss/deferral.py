"""The calls that were put off, and how they are made after all."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from fxmem._torch import autograd as private
from fxmem._torch.rewrite import base_of, inside_a_function, saved_tensor_hooks, version
from fxmem.errors import RewriteError
from fxmem.rewrite.state.arg_spec import leaves, map_leaves, tensors_in
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.techniques.chunked_loss.rules import (
    Logits,
    is_plain,
)

_CHECKPOINTS = ("torch.utils.checkpoint", "fxmem.rewrite.checkpoint")  # the homes of their hooks
_numbers = itertools.count()


class Listener:
    """Hears what comes of deferred logits."""

    def chunked(self, logits: Logits, is_cross_entropy: bool) -> None:
        pass

    def made(self, obstacle: str, has_gradient: bool) -> None:
        pass


def in_a_checkpoint() -> bool:
    hooks = saved_tensor_hooks()
    return hooks is not None and str(getattr(hooks[0], "__module__", "")).startswith(_CHECKPOINTS)


class Deferral:
    """The calls that were put off during one call of a model or, if it `has_left`, after that."""

    def __init__(self, chunk_rows: int, listener: Listener, has_left: bool = False) -> None:
        self.chunk_rows, self.listener, self.has_left = chunk_rows, listener, has_left
        self.open = True
        self.sharded = False  # a head is, or lies in, a unit of its own
        self._hooks, self._backward = saved_tensor_hooks(), private.current_backward()
        self._calls: list[weakref.ref[DeferredOp]] = []

    def applies(self) -> bool:
        """A checkpoint must save the same tensors when it is repeated, so nothing is put off inside one.
        Nor is it in an `autograd.Function`, whose results get a gradient that no formula knows."""
        if not self.open or inside_a_function() or private.current_backward() != self._backward:
            return False
        if self.has_left:
            return not (in_a_checkpoint() or private.inside_function_transform())
        return saved_tensor_hooks() == self._hooks

    def own(self, arguments: Any, small: int = 0) -> Any:
        """Return a call's arguments so that they outlast a sharded head, which frees its weights when its
        call ends, or an optimizer's step. Each that takes a gradient gets a node, on which FSDP's hook can
        wait for backward. Operands of at most `small` elements are copied, so that they may be written to."""

        def owned(leaf: Any) -> Any:
            if not is_plain(leaf):
                return leaf
            is_weight = isinstance(base_of(leaf), torch.nn.Parameter)
            if leaf.is_inference() or (
                (self.sharded or self.has_left) if is_weight else leaf.numel() <= small
            ):
                return leaf.clone()
            if not torch.is_grad_enabled():
                return leaf.detach()
            return leaf.view_as(leaf) if self.sharded and leaf.is_floating_point() else leaf

        return map_leaves(owned, arguments)

    def note(self, logits: Logits, function: Any, args: Any, kwargs: Any) -> DeferredOp:
        call = DeferredOp(self, logits, function, (args, kwargs))
        for calls in (self._calls, *(head.calls for head in call.heads)):
            calls[:] = [*(each for each in calls if each() is not None), weakref.ref(call)]
        return call

    def waiting(self) -> Iterator[DeferredOp]:
        """Yield, oldest first, the calls that something still refers to and that have not been made."""
        return _waiting(self._calls)

    @contextmanager
    def as_in_the_model(self) -> Iterator[None]:
        with ExitStack() as stack:
            if saved_tensor_hooks() != self._hooks:
                stack.enter_context(saved_tensors_hooks(*(self._hooks or (torch.Tensor.detach, lambda t: t))))
            yield


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """A teacher may run in inference mode, whose tensors the student's loss could not save."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield


def _waiting(calls: list[weakref.ref[DeferredOp]]) -> Iterator[DeferredOp]:
    return (call for reference in list(calls) if (call := reference()) is not None and call.real is None)


class _Head:
    """One call of a projection."""

    in_a_loss = False  # a cross-entropy
    is_read = False  # by another reduction
    is_bypassed = False  # by a gradient

    def __init__(self) -> None:
        self.calls: list[weakref.ref[DeferredOp]] = []


@dataclass
class Column:
    """One class of all rows, as in `logits[..., 7]`. It is a copy, where eager gives a view."""

    values: torch.Tensor
    version: int
    source: weakref.ref[torch.Tensor]
    index: Any


class DeferredOp:
    """One call that was put off. Its arguments hold a `DeferredOp` in place of each deferred tensor."""

    def __init__(self, deferral: Deferral, logits: Logits, function: Any, arguments: Any) -> None:
        self.deferral, self.logits, self.number = deferral, logits, next(_numbers)
        self.real: torch.Tensor | None = None
        self.parents = [leaf for leaf in leaves(arguments) if isinstance(leaf, DeferredOp)]
        self.heads: frozenset[_Head] = frozenset(
            [head for parent in self.parents for head in parent.heads] or [_Head()]
        )
        # The tensors that would share its memory, by their ids.
        self.aliases: weakref.WeakValueDictionary[int, torch.Tensor] = (
            self.parents[0].aliases if logits.is_view else weakref.WeakValueDictionary()
        )
        self.columns: list[Column] = self.parents[0].columns if logits.is_view else []
        self.function, self.arguments = function, arguments
        self.settings = Settings.now()._replace(modes=[])
        inherited = {id(pair): pair for parent in self.parents for pair in parent.states}
        self.states: list[Any] = [*((t, _state(t)) for t in tensors_in(arguments)), *inherited.values()]

    @property
    def only_in_a_loss(self) -> bool:
        return self.settings.grad and all(head.in_a_loss and not head.is_read for head in self.heads)

    def before_backward(self, hook: Callable[..., Any]) -> None:
        """Call a hook that ignores its gradient when backward gets here, however the logits were used."""
        for tensor, _ in self.states:
            if tensor.grad_fn is not None:
                tensor.register_hook(hook)

    def check(self) -> None:
        if any(_state(tensor) != state for tensor, state in self.states):
            raise RewriteError(
                "A tensor that deferred logits are computed from was overwritten or freed before they were "
                "used, so they cannot be made. Make that operation out of place, or pass "
                "Config(use_chunked_loss=False)."
            )

    def make(self, obstacle: str | None) -> torch.Tensor:
        """Make this call and all that are related to it, since from now on any may be written to."""
        if self.real is None:
            heads, calls = set[_Head](), {self}
            while more := {head for call in calls for head in call.heads} - heads:
                heads |= more
                calls.update(call for head in more for call in _waiting(head.calls))
            has_gradient = any(graded(call.logits) for call in calls)
            pending = sorted(calls, key=lambda call: -call.number)
            del calls
            while pending:
                pending.pop()._run()
            if obstacle is not None:
                self.deferral.listener.made(obstacle, has_gradient)
        assert self.real is not None
        return self.real

    def _run(self) -> None:
        self.check()
        args, kwargs = map_leaves(
            lambda leaf: leaf.real if isinstance(leaf, DeferredOp) else leaf, self.arguments
        )
        with ordinary_tensors(), self.deferral.as_in_the_model(), self.settings.applied():
            self.real = self.function(*args, **kwargs)
        self.states.append((self.real, _state(self.real)))
        self.arguments, self.parents = None, []


def graded(logits: Logits) -> list[torch.Tensor]:
    return [tensor for tensor in logits.formula.tensors if tensor is not None and tensor.requires_grad]


def _state(tensor: Any) -> tuple[Any, ...]:
    """Sharding libraries free a weight's memory, or swap it, without counting a write."""
    return version(tensor), tensor.shape, tensor.untyped_storage().nbytes() == 0
