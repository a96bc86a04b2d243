"""Deferred logits: a tensor that notes what is done to it, until it meets a cross-entropy.

Whatever no rule covers makes the real tensor, by the very calls that were put off.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from fxmem._torch import autograd as private
from fxmem._torch.distributed import is_fsdps
from fxmem._torch.rewrite import base_of, saved_tensor_hooks, uncompiled, version
from fxmem.errors import RewriteError
from fxmem.rewrite.state.arg_spec import leaves, map_leaves, tensors_in
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.techniques.chunked_loss.kernel import dense_gradients
from fxmem.rewrite.techniques.chunked_loss.rules import IN_PLACE, OF_THE_LAYOUT, RULES, Logits, Loss, is_plain

_OF_THE_PLACE = frozenset({"device", "is_cuda", "is_cpu", "is_meta", "layout", "is_nested", "is_sparse"})
_OF_THE_GRADIENT = (torch.Tensor.register_hook, torch.Tensor.retain_grad, torch.autograd.grad)


class Deferral:
    """The calls that were put off during one call of a model, and what came of them."""

    def __init__(self, chunk_rows: int) -> None:
        self.chunk_rows = chunk_rows
        self.open = True
        self.sharded = False  # a head is, or lies in, a unit of its own
        self.shapes: list[tuple[int, int]] = []  # rows and classes of each chunked loss
        self.obstacles: list[str] = []  # why logits were made
        self._hooks = saved_tensor_hooks()
        self._calls: list[weakref.ref[DeferredOp]] = []

    def applies(self) -> bool:
        """A checkpoint must save the same tensors when it is repeated, so nothing is put off inside one."""
        return self.open and torch.is_grad_enabled() and saved_tensor_hooks() == self._hooks

    def own(self, arguments: Any) -> Any:
        """Return a call's arguments so that they outlast a sharded head, which frees its weights when its
        call ends. Each that takes a gradient gets a node, on which FSDP's hook can wait for backward."""

        def owned(leaf: Any) -> Any:
            if not is_plain(leaf) or not leaf.is_floating_point():
                return leaf
            return leaf.clone() if isinstance(base_of(leaf), torch.nn.Parameter) else leaf.view_as(leaf)

        return map_leaves(owned, arguments) if self.sharded else arguments

    def defer(self, logits: Logits, function: Any, args: Any, kwargs: Any) -> DeferredLogits:
        holder = [self.note(logits, function, args, kwargs)]
        return _Link.apply(holder, *logits.formula.tensors)

    def note(self, logits: Logits, function: Any, args: Any, kwargs: Any) -> DeferredOp:
        call = DeferredOp(self, logits, function, (args, kwargs))
        self._calls.append(weakref.ref(call))
        return call

    def waiting(self) -> Iterator[DeferredOp]:
        """Yield, oldest first, the calls that something still refers to and that have not been made."""
        for reference in self._calls:
            if (call := reference()) is not None and call.real is None:
                yield call

    def make(self, wanted: DeferredOp, obstacle: str | None) -> torch.Tensor:
        """Make a call and all that are related to it, since from now on any may be written to."""
        if wanted.real is None:
            family = set(wanted.heads)
            while related := [c.heads for c in self.waiting() if c.heads & family and c.heads - family]:
                family.update(*related)
            for call in self.waiting():
                if call.heads & family:
                    with self._as_in_the_model():
                        call.make()
            if obstacle is not None:
                self.obstacles.append(obstacle)
        assert wanted.real is not None
        return wanted.real

    @contextmanager
    def _as_in_the_model(self) -> Iterator[None]:
        with ExitStack() as stack:
            if saved_tensor_hooks() != self._hooks:
                stack.enter_context(saved_tensors_hooks(*(self._hooks or (torch.Tensor.detach, lambda t: t))))
            yield


class _Head:
    """One call of a projection."""

    in_a_loss = False


class DeferredOp:
    """One call that was put off. Its arguments hold a `DeferredOp` in place of each deferred tensor."""

    def __init__(self, deferral: Deferral, logits: Logits, function: Any, arguments: Any) -> None:
        self.deferral, self.logits = deferral, logits
        self.real: torch.Tensor | None = None
        self.parents = [leaf for leaf in leaves(arguments) if isinstance(leaf, DeferredOp)]
        self.heads: frozenset[_Head] = frozenset(
            [head for parent in self.parents for head in parent.heads] or [_Head()]
        )
        self._function, self._arguments = function, arguments
        self._settings = Settings.now()._replace(modes=[])
        self._states = [(tensor, _state(tensor)) for tensor in tensors_in(arguments)]
        self._states += [pair for parent in self.parents for pair in parent._states]

    @property
    def in_a_loss(self) -> bool:
        return all(head.in_a_loss for head in self.heads)

    def before_backward(self, hook: Callable[..., Any]) -> None:
        """Call a hook that ignores its gradient when backward gets here, however the logits were used."""
        for tensor, _ in self._states:
            if tensor.grad_fn is not None:
                tensor.register_hook(hook)

    def check(self) -> None:
        if any(_state(tensor) != state for tensor, state in self._states):
            raise RewriteError(
                "The input or the weight of the head was overwritten or freed before the logits were used, "
                "so a chunked loss cannot make them. Make that operation out of place, or pass "
                "Config(use_chunked_loss=False)."
            )

    def make(self) -> None:
        self.check()
        args, kwargs = map_leaves(
            lambda leaf: leaf.real if isinstance(leaf, DeferredOp) else leaf, self._arguments
        )
        with self._settings.applied():
            self.real = self._function(*args, **kwargs)
        self._states.append((self.real, _state(self.real)))
        self._arguments, self.parents = None, []


def _state(tensor: Any) -> tuple[Any, ...]:
    """Sharding libraries free a weight's memory, or swap it, without counting a write."""
    return version(tensor), tensor.shape, tensor.untyped_storage().nbytes() == 0


class DeferredLogits(torch.Tensor):
    """Logits that have not been made; once they have, another name for them."""

    holder: list[DeferredOp]  # one call; an operation in place replaces it

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _handle(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only C++ gets here, below autograd, which has then recorded the `_Link`."""
        args, kwargs = _map_deferred(lambda call: _made(call, func).detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _map_deferred(function: Callable[[DeferredOp], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf.holder[0]) if type(leaf) is DeferredLogits else leaf, tree)


def _made(call: DeferredOp, function: Any) -> torch.Tensor:
    if call.real is not None:
        return call.real
    where = "" if call.deferral.applies() or not torch.is_grad_enabled() else " inside a checkpoint"
    return call.deferral.make(call, f"they go into `{_name(function)}`{where}")


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


@uncompiled
def _handle(function: Any, args: Any, kwargs: Any) -> Any:
    calls = [leaf.holder[0] for leaf in leaves((args, kwargs)) if type(leaf) is DeferredLogits]
    if not calls:
        raise RewriteError(
            f"`{_name(function)}` was given deferred logits inside a container that fxmem cannot open. "
            "Pass a list or a tuple, or Config(use_chunked_loss=False)."
        )
    if function is torch.Tensor.register_hook and is_fsdps(args[1]):
        return calls[0].before_backward(args[1])
    if function in _OF_THE_GRADIENT and any(head.in_a_loss for call in calls for head in call.heads):
        raise RewriteError(
            f"`{_name(function)}` asks for the gradient of logits that went into a chunked loss, which never "
            "has it whole. Pass Config(use_chunked_loss=False)."
        )
    if all(call.real is None for call in calls):
        name, logits = _name(function), calls[0].logits
        if name in OF_THE_LAYOUT and getattr(function, "__name__", "") != "__set__":
            with private.without_subclass_functions():
                return function(*args, **kwargs)
        if name == private.BASE:
            return None
        if name in _OF_THE_PLACE:
            return getattr(logits.formula.tensors[0], name)
        if all(call.deferral is calls[0].deferral for call in calls) and calls[0].deferral.applies():
            result = _put_off(function, calls, args, kwargs)
            if result is not None:
                return result
    args, kwargs = _map_deferred(lambda call: _made(call, function), (args, kwargs))
    return function(*args, **kwargs)


def _put_off(function: Any, calls: list[DeferredOp], args: Any, kwargs: Any) -> torch.Tensor | None:
    first, deferral = calls[0], calls[0].deferral
    in_place = function in IN_PLACE
    function = IN_PLACE.get(function, function)
    if function not in RULES or not args:
        return None
    if in_place and (type(args[0]) is not DeferredLogits or _may_be_shared(first, deferral.waiting())):
        return None
    args, kwargs = deferral.own((args, kwargs))
    try:
        given, named = _map_deferred(lambda call: call.logits, (args, kwargs))
        result = RULES[function](*given, **named)
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError, RuntimeError):
        return None
    if isinstance(result, Loss):
        first.check()
        for head in first.heads:
            head.in_a_loss = True
        deferral.shapes.append((result.target.numel(), result.formula.classes))
        return result.run(deferral.chunk_rows)
    if result is None or result is first.logits:
        return None if result is None else args[0]
    arguments = _map_deferred(lambda call: call, (args, kwargs))
    if not in_place:
        return deferral.defer(result, function, *arguments)
    # The tensor's `_Link` has its inputs already, so the new formula may not bring others.
    if result.meta.dtype != first.logits.meta.dtype or len(result.formula.tensors) != len(
        first.logits.formula.tensors
    ):
        return None
    args[0].holder[0] = deferral.note(result, function, *arguments)
    return args[0]


def _may_be_shared(call: DeferredOp, others: Iterable[DeferredOp]) -> bool:
    return call.logits.is_view or any(other.logits.is_view and call in other.parents for other in others)


class _Link(torch.autograd.Function):
    """Ties deferred logits to their sources, for the uses that bypass `__torch_function__`: another
    `autograd.Function` takes its inputs as they are, and sends their gradients here."""

    @staticmethod
    def forward(ctx: Any, holder: list[DeferredOp], *_: Any) -> DeferredLogits:
        logits = holder[0].logits
        device = private.true_device(logits.formula.tensors[0])
        tensor = private.tensor_without_data(DeferredLogits, logits.meta, device)
        ctx.holder = tensor.holder = holder
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        ctx.holder[0].check()
        logits = ctx.holder[0].logits

        def finish(values: torch.Tensor) -> torch.Tensor:
            return (values.log_softmax(-1) if logits.normalized else values).movedim(-1, logits.axis)

        return None, *dense_gradients(logits.formula, finish, gradient)
