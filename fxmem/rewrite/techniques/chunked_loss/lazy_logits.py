"""Deferred logits: a tensor that notes what is done to it, until something reduces its classes.

Whatever no rule covers makes the real tensor, by the very calls that were put off.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from fxmem._torch import autograd as private
from fxmem._torch.distributed import is_fsdps
from fxmem._torch.rewrite import base_of, inside_a_function, saved_tensor_hooks, uncompiled, version
from fxmem.analysis.logits import ARE_WHOLE
from fxmem.errors import RewriteError
from fxmem.rewrite.state.arg_spec import leaves, map_leaves, tensors_in
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.techniques.chunked_loss.expressions import Expression, Rows
from fxmem.rewrite.techniques.chunked_loss.kernel import dense_gradients
from fxmem.rewrite.techniques.chunked_loss.row_rules import ROW_RULES, SPELLINGS, Reduction, detached
from fxmem.rewrite.techniques.chunked_loss.rules import (
    IN_PLACE,
    OF_THE_LAYOUT,
    PRODUCTS,
    RULES,
    Logits,
    Loss,
    fresh,
    is_plain,
)

_OF_THE_PLACE = frozenset({"device", "is_cuda", "is_cpu", "is_meta", "layout", "is_nested", "is_sparse"})
_OF_THE_GRADIENT = (torch.Tensor.register_hook, torch.Tensor.retain_grad, torch.autograd.grad)
_RUN_AT_ONCE = ("cross_entropy", "nll_loss", "gather", "take_along_dim")
_NOT_COVERED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError)
_CHECKPOINTS = ("torch.utils.checkpoint", "fxmem.rewrite.checkpoint")  # the homes of their hooks
_CAST_CHUNKS = 8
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

    def project(self, function: Any, args: Any, kwargs: Any) -> DeferredLogits:
        logits = PRODUCTS[function](*args, **kwargs)
        assert logits is not None
        return self.note(logits, function, args, kwargs).as_tensor()

    def note(self, logits: Logits, function: Any, args: Any, kwargs: Any) -> DeferredOp:
        call = DeferredOp(self, logits, function, (args, kwargs))
        for calls in (self._calls, *(head.calls for head in call.heads)):
            calls[:] = [*(each for each in calls if each() is not None), weakref.ref(call)]
        return call

    def waiting(self) -> Iterator[DeferredOp]:
        """Yield, oldest first, the calls that something still refers to and that have not been made."""
        return _waiting(self._calls)

    def take_over(self, call: DeferredOp, done: dict[DeferredOp, torch.Tensor]) -> torch.Tensor:
        """Return the same logits on copies of the head's operands, which outlast an optimizer's step."""

        def renewed(leaf: Any) -> Any:
            if isinstance(leaf, DeferredOp):
                return self.take_over(leaf, done)
            return leaf.to(call.logits.meta.dtype, copy=True) if is_plain(leaf) and not call.parents else leaf

        if call not in done and call.deferral.has_left:
            done[call] = call.as_tensor()
        elif call not in done:
            call.check()
            with ordinary_tensors(), call.settings.applied():
                args, kwargs = map_leaves(renewed, call.arguments)
                function = call.function
                done[call] = (
                    function(*args, **kwargs) if call.parents else self.project(function, args, kwargs)
                )
        return done[call]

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


def cast_later(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return real logits in a wider dtype, in which they exist only if something needs all of them."""
    rows = math.prod(tensor.shape[:-1])
    deferral = Deferral(-(-rows // _CAST_CHUNKS), Listener(), has_left=True)
    if ARE_WHOLE.get() or not (is_plain(tensor) and rows and tensor.is_contiguous() and deferral.applies()):
        return tensor.to(dtype)
    formula = Expression.call(torch.Tensor.to, ((Rows(tensor), dtype), {}), dtype, tensor.shape[-1])
    return deferral.note(fresh(formula), torch.Tensor.to, (tensor, dtype), {}).as_tensor()


def sources_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors through which the gradient of a model's result will go: usually itself."""
    if type(tensor) is not DeferredLogits:
        return [tensor]
    call = tensor.holder[0]
    return [each for each, _ in call.states if each is not call.real]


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
class _Column:
    """One class of all rows, as in `logits[..., 7]`. It is a copy, where eager gives a view."""

    values: torch.Tensor
    version: int
    source: weakref.ref[DeferredLogits]
    index: Any


def write_back(tensor: DeferredLogits) -> None:
    """Let logits have what was written to their columns."""
    for column in tensor.holder[0].columns:
        if version(column.values) != column.version:
            if (source := column.source()) is None:
                raise RewriteError(
                    "One class of a view of deferred logits was overwritten, which cannot reach them. Assign "
                    "to the logits themselves, as in `logits[:, 1:, 7] = 0`."
                )
            column.version = version(column.values)
            with torch.set_grad_enabled(column.values.requires_grad):
                source[column.index] = column.values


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
        self.aliases: weakref.WeakValueDictionary[int, DeferredLogits] = (
            self.parents[0].aliases if logits.is_view else weakref.WeakValueDictionary()
        )
        self.columns: list[_Column] = self.parents[0].columns if logits.is_view else []
        self.function, self.arguments = function, arguments
        self.settings = Settings.now()._replace(modes=[])
        inherited = {id(pair): pair for parent in self.parents for pair in parent.states}
        self.states: list[Any] = [*((t, _state(t)) for t in tensors_in(arguments)), *inherited.values()]

    @property
    def only_in_a_loss(self) -> bool:
        return self.settings.grad and all(head.in_a_loss and not head.is_read for head in self.heads)

    def as_tensor(self) -> DeferredLogits:
        tensor = _Link.apply([self], *self.logits.formula.tensors)
        self.aliases[id(tensor)] = tensor
        return tensor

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
            has_gradient = any(_graded(call.logits) for call in calls)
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


def _graded(logits: Logits) -> list[torch.Tensor]:
    return [tensor for tensor in logits.formula.tensors if tensor is not None and tensor.requires_grad]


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
    where = " inside a checkpoint" if in_a_checkpoint() and not call.deferral.applies() else ""
    where = " inside an autograd.Function" if inside_a_function() else where
    return call.make(f"they go into `{_name(function)}`{where}")


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


@uncompiled
def _handle(function: Any, args: Any, kwargs: Any) -> Any:
    calls = []
    for leaf in leaves((args, kwargs)):
        if type(leaf) is DeferredLogits:
            write_back(leaf)
            calls.append(leaf.holder[0])
    if not calls:
        raise RewriteError(
            f"`{_name(function)}` was given deferred logits inside a container that fxmem cannot open. "
            "Pass a list or a tuple, or Config(use_chunked_loss=False)."
        )
    if function is torch.Tensor.register_hook and is_fsdps(args[1]):
        return calls[0].before_backward(args[1])
    is_an_input = DeferredLogits in map(type, leaves(kwargs.get("inputs")))  # of `backward`
    if (function in _OF_THE_GRADIENT or is_an_input) and any(
        head.is_bypassed for call in calls for head in call.heads
    ):
        raise RewriteError(
            f"`{_name(function)}` asks for the gradient of logits that went into a chunked loss, which never "
            "has it whole. Call their retain_grad() before the loss, which makes real logits."
        )
    if any(call.real is not None for call in calls):
        args, kwargs = map_leaves(_real_if_made, (args, kwargs))
        calls = [call for call in calls if call.real is None]
    if calls:
        name, is_read = _name(function), getattr(function, "__name__", "") != "__set__"
        if name in OF_THE_LAYOUT and is_read:
            with private.without_subclass_functions():
                return function(*args, **kwargs)
        if name == private.BASE:
            return None
        if name in _OF_THE_PLACE:
            return getattr(calls[0].logits.formula.tensors[0], name)
        if name in ("data", "mT") and is_read:
            return args[0].detach() if name == "data" else args[0].transpose(-2, -1)
        if all(call.deferral.applies() for call in calls):
            with ordinary_tensors():
                result = _put_off(function, calls, args, kwargs)
            if result is not None:
                return result
    args, kwargs = _map_deferred(lambda call: _made(call, function), (args, kwargs))
    return function(*args, **kwargs)


def _real_if_made(leaf: Any) -> Any:
    return leaf.holder[0].real if type(leaf) is DeferredLogits and leaf.holder[0].real is not None else leaf


def _by_rule(tables: Any, function: Any, args: Any, kwargs: Any) -> Any:
    for rule in (table[function] for table in tables if function in table):
        with suppress(*_NOT_COVERED):
            if (result := rule(*args, **kwargs)) is not None:
                return result
    return None


def _logits_now(call: DeferredOp) -> Logits:
    return call.logits if torch.is_grad_enabled() else detached(call.logits)


def _put_off(function: Any, calls: list[DeferredOp], args: Any, kwargs: Any) -> Any:
    if (result := _by_rule([SPELLINGS], function, args, kwargs)) is not None:
        return result
    first, deferral = calls[0], min((call.deferral for call in calls), key=lambda each: each.has_left)
    in_place = function in IN_PLACE
    function = IN_PLACE.get(function, function)
    if function not in RULES and function not in ROW_RULES:
        return None
    if in_place and (type(args[0]) is not DeferredLogits or len(first.aliases) > 1):
        return None
    small = max(math.prod(first.logits.rows), first.logits.formula.classes)
    args, kwargs = deferral.own((args, kwargs), 0 if _name(function) in _RUN_AT_ONCE else small)
    given, named = _map_deferred(_logits_now, (args, kwargs))
    result = _by_rule([RULES, ROW_RULES], function, given, named)
    if isinstance(result, (Loss, Reduction)):
        result = _reduce(result, calls, deferral)
        if function is torch.Tensor.__getitem__ and not tensors_in(args[1]):
            first.columns.append(_Column(result, version(result), weakref.ref(args[0]), args[1]))
        return result
    if result is None or (given and result is given[0]):
        return None if result is None else args[0]
    # The tensor's `_Link` has its inputs already, so the new formula may not bring others.
    if in_place and (result.meta.dtype != first.logits.meta.dtype or _ids(result) != _ids(first.logits)):
        return None
    call = deferral.note(result, function, *_map_deferred(lambda call: call, (args, kwargs)))
    if not in_place:
        return call.as_tensor()
    args[0].holder[0], call.columns = call, first.columns
    call.aliases[id(args[0])] = args[0]
    return args[0]


def _ids(logits: Logits) -> set[int]:
    return set(map(id, _graded(logits)))


def _reduce(reduction: Loss | Reduction, calls: list[DeferredOp], deferral: Deferral) -> Any:
    for call in calls:
        call.check()
    result = reduction.run(min(call.deferral.chunk_rows for call in calls))
    is_loss, has_gradient = isinstance(reduction, Loss), leaves(result)[0].requires_grad
    for head in (head for call in calls for head in call.heads):
        head.in_a_loss |= is_loss and has_gradient
        head.is_read |= not is_loss
        head.is_bypassed |= has_gradient
    for call in calls:
        call.deferral.listener.chunked(call.logits, is_loss)
    return result


class _Link(torch.autograd.Function):
    """Ties deferred logits to their sources, for the uses that bypass `__torch_function__`: another
    `autograd.Function` takes its inputs as they are, and sends their gradients here."""

    @staticmethod
    def forward(ctx: Any, holder: list[DeferredOp], *tensors: Any) -> DeferredLogits:
        logits = holder[0].logits
        device = private.true_device(logits.formula.tensors[0])
        tensor = private.tensor_without_data(DeferredLogits, logits.meta, device)
        ctx.holder = tensor.holder = holder
        ctx.inputs = list(map(id, tensors))
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        ctx.holder[0].check()
        logits = ctx.holder[0].logits
        formula = Expression.of(logits.values)
        found = dense_gradients(formula, lambda values: values.movedim(-1, logits.axis), gradient)
        by_input = dict(zip(map(id, formula.tensors), found, strict=True))
        return None, *(by_input.pop(key, None) for key in ctx.inputs)
