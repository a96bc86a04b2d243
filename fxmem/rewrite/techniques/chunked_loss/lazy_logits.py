"""Deferred logits: a tensor that notes what is done to it, until something reduces its classes.

Whatever no rule covers makes the real tensor, by the very calls that were put off.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from fxmem._torch import autograd as private
from fxmem._torch.distributed import is_fsdps
from fxmem._torch.rewrite import inside_a_function, uncompiled, version
from fxmem.analysis.logits import ARE_WHOLE
from fxmem.errors import RewriteError
from fxmem.rewrite.state.arg_spec import leaves, map_leaves, tensors_in
from fxmem.rewrite.techniques.chunked_loss.deferral import (
    Column,
    Deferral,
    DeferredOp,
    Listener,
    graded,
    in_a_checkpoint,
    ordinary_tensors,
)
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
_CAST_CHUNKS = 8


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


def _as_tensor(call: DeferredOp) -> DeferredLogits:
    tensor = _Link.apply([call], *call.logits.formula.tensors)
    call.aliases[id(tensor)] = tensor
    return tensor


def project(deferral: Deferral, function: Any, args: Any, kwargs: Any) -> DeferredLogits:
    logits = PRODUCTS[function](*args, **kwargs)
    assert logits is not None
    return _as_tensor(deferral.note(logits, function, args, kwargs))


def take_over(deferral: Deferral, call: DeferredOp, done: dict[DeferredOp, torch.Tensor]) -> torch.Tensor:
    """Return the same logits on copies of the head's operands, which outlast an optimizer's step."""

    def renewed(leaf: Any) -> Any:
        if isinstance(leaf, DeferredOp):
            return take_over(deferral, leaf, done)
        return leaf.to(call.logits.meta.dtype, copy=True) if is_plain(leaf) and not call.parents else leaf

    if call not in done and call.deferral.has_left:
        done[call] = _as_tensor(call)
    elif call not in done:
        call.check()
        with ordinary_tensors(), call.settings.applied():
            args, kwargs = map_leaves(renewed, call.arguments)
            function = call.function
            done[call] = (
                function(*args, **kwargs) if call.parents else project(deferral, function, args, kwargs)
            )
    return done[call]


def cast_later(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return real logits in a wider dtype, in which they exist only if something needs all of them."""
    rows = math.prod(tensor.shape[:-1])
    deferral = Deferral(-(-rows // _CAST_CHUNKS), Listener(), has_left=True)
    if ARE_WHOLE.get() or not (is_plain(tensor) and rows and tensor.is_contiguous() and deferral.applies()):
        return tensor.to(dtype)
    formula = Expression.call(torch.Tensor.to, ((Rows(tensor), dtype), {}), dtype, tensor.shape[-1])
    return _as_tensor(deferral.note(fresh(formula), torch.Tensor.to, (tensor, dtype), {}))


def sources_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors through which the gradient of a model's result will go: usually itself."""
    if type(tensor) is not DeferredLogits:
        return [tensor]
    call = tensor.holder[0]
    return [each for each, _ in call.states if each is not call.real]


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
        result = _reduce(result, calls)
        if function is torch.Tensor.__getitem__ and not tensors_in(args[1]):
            first.columns.append(Column(result, version(result), weakref.ref(args[0]), args[1]))
        return result
    if result is None or (given and result is given[0]):
        return None if result is None else args[0]
    # The tensor's `_Link` has its inputs already, so the new formula may not bring others.
    if in_place and (result.meta.dtype != first.logits.meta.dtype or _ids(result) != _ids(first.logits)):
        return None
    call = deferral.note(result, function, *_map_deferred(lambda call: call, (args, kwargs)))
    if not in_place:
        return _as_tensor(call)
    args[0].holder[0], call.columns = call, first.columns
    call.aliases[id(args[0])] = args[0]
    return args[0]


def _ids(logits: Logits) -> set[int]:
    return set(map(id, graded(logits)))


def _reduce(reduction: Loss | Reduction, calls: list[DeferredOp]) -> Any:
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
