"""The calls that treat each row of logits alone, whatever they compute. They become nodes of an `Expression`.

Rules are as in `rules`, whose cheaper ones are tried first. Those in `SPELLINGS` take the deferred tensors
themselves, and say a call in terms of others.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxmem._torch import autograd as private
from fxmem._torch import dispatch
from fxmem.rewrite.state.arg_spec import is_constant, leaves, map_leaves
from fxmem.rewrite.techniques.chunked_loss.expressions import Expression, Rows, row_losses
from fxmem.rewrite.techniques.chunked_loss.formulas import Formula, wide
from fxmem.rewrite.techniques.chunked_loss.rules import RULES, Logits, is_plain, on_meta, table


@dataclass(frozen=True)
class Reduction:
    """A call that leaves a few values of each row, and is ready to run."""

    logits: Logits
    formula: Expression
    like: Any  # its result for one row
    finish: Callable[[Any], Any] = lambda result: result

    def run(self, chunk_rows: int) -> Any:
        rows, axis = self.logits.rows, self.logits.axis
        results = [
            each.view(rows) if each.dim() == 1 else each.view(*rows, each.shape[1]).movedim(-1, axis)
            for each in self.formula.reduced(leaves(self.like), chunk_rows)
        ]
        return self.finish(map_leaves(lambda _: results.pop(0).contiguous(), self.like))


def _call(function: Any, *args: Any, **kwargs: Any) -> Reduction:
    """Return a call on matrices of rows and classes. torch itself shows the dtype, on one row."""
    logits = next(leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Logits))
    arguments = map_leaves(functools.partial(_operand, logits), (args, kwargs))
    given, named = map_leaves(functools.partial(_one_row, logits), arguments)
    with torch.no_grad():
        like = function(*given, **named)
        with private.without_autocast():
            plain = leaves(function(*given, **named))[0].dtype
    dtype = leaves(like)[0].dtype
    formula = Expression.call(function, arguments, dtype, logits.formula.classes, casts=dtype != plain)
    if dtype.is_complex or "out" in kwargs:
        raise ValueError
    return Reduction(logits, formula if dtype.is_floating_point else detached(formula), like)


def detached(value: Any) -> Any:
    """Return logits, a formula or a tensor with no gradient."""
    if isinstance(value, Logits):
        stacked = value.stacked and (value.stacked[0], tuple(map(detached, value.stacked[1])))
        return replace(value, formula=detached(value.formula), stacked=stacked)
    if isinstance(value, (Formula, Expression)):
        return value.with_tensors(list(map(detached, value.tensors)))
    return value.detach() if value is not None and value.requires_grad else value


def _operand(logits: Logits, leaf: Any) -> Any:
    if isinstance(leaf, Logits) and (leaf.meta.shape, leaf.axis) == (logits.meta.shape, logits.axis):
        return Expression.of(leaf.values)
    if (
        callable(leaf)
        or isinstance(leaf, (Rows, numbers.Real))
        or is_constant(leaf)
        or (is_plain(leaf) and not leaf.dim())
    ):
        return leaf
    if not is_plain(leaf) or leaf.device != logits.formula.tensors[0].device:
        raise ValueError
    leaf = leaf.reshape((1,) * (logits.meta.dim() - leaf.dim()) + leaf.shape).movedim(logits.axis, -1)
    if leaf.dim() != logits.meta.dim() or leaf.shape[-1] not in (1, logits.formula.classes):
        raise ValueError
    return leaf.reshape(1, -1) if leaf.numel() == leaf.shape[-1] else Rows(leaf.expand(*logits.rows, -1))


def _one_row(logits: Logits, leaf: Any) -> Any:
    if isinstance(leaf, Expression):
        return logits.formula.tensors[0].new_zeros((1, leaf.classes), dtype=leaf.dtype)
    return leaf.tensor.new_zeros((1, leaf.tensor.shape[-1])) if isinstance(leaf, Rows) else leaf


def _elementwise(function: Any, *args: Any, **kwargs: Any) -> Logits | None:
    found = _call(function, *args, **kwargs)
    if (
        kwargs.get("inplace")
        or any(arg is True for arg in args)
        or found.like.shape != (1, found.formula.classes)
    ):
        return None
    meta = on_meta(found.logits, torch.empty_like, dtype=found.formula.dtype)
    return Logits(found.formula, meta, found.logits.axis)


def _dims(position: int, args: Any, kwargs: Any, default: Any = None) -> tuple[list[int], Any, Any]:
    """Return the dimensions that a call names, and its arguments with the classes last."""
    args, kwargs, rank = list(args), dict(kwargs), args[0].meta.dim()
    if len(args) > position:
        dim, args[position] = args[position], -1
    else:
        dim, kwargs["dim"] = kwargs.pop("axis", kwargs.get("dim", default)), -1
    dims = range(rank) if dim is None else dim if isinstance(dim, (tuple, list)) else [dim]
    if any(type(each) is not int for each in dims) or len({range(rank)[each] for each in dims}) < len(dims):
        raise ValueError
    return [range(rank)[each] for each in dims], args, kwargs


def _along_classes(function: Any, *args: Any, **kwargs: Any) -> Logits | None:
    dims, given, named = _dims(1, args, kwargs, default=())
    result = _elementwise(function, *given, **named) if dims == [args[0].axis] else None
    return result and replace(result, meta=on_meta(result, torch.Tensor.contiguous))


def _reduce(function: Any, *args: Any, **kwargs: Any) -> Logits | Reduction | None:
    name, logits = function.__name__.rpartition("_")[2], args[0]
    if name in ("max", "min") and any(
        isinstance(a, (Logits, torch.Tensor)) for a in (*args[1:], *kwargs.values())
    ):
        return _elementwise(function, *args, **kwargs)
    dims, given, named = _dims(1 + (name in ("topk", "norm")), args, kwargs, -1 if name == "topk" else None)
    names_a_dim = len(args) > 1 or bool(kwargs.keys() & {"dim", "axis"})
    if dims == [logits.axis] and (names_a_dim or name not in ("max", "min")):
        return _call(function, *given, **named)
    keeps = kwargs.get("keepdim", kwargs.get("keepdims", len(args) > 2 and args[2]))
    if logits.stacked is not None and dims == [logits.stacked[0]] and name in ("logsumexp", "sum", "mean"):
        return None if keeps or "dtype" in kwargs else _elementwise(_across, name, *logits.stacked[1])
    if logits.axis not in dims or name not in (
        "sum",
        "mean",
        "logsumexp",
        "amax",
        "amin",
        "max",
        "min",
        "any",
        "all",
    ):
        return None
    if name in ("sum", "mean"):
        count = math.prod(logits.meta.shape[dim] for dim in dims) if name == "mean" else None
        return _total(logits, dims, keeps, count, _call(function, *given, **named).formula.dtype)
    each = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    return replace(_call(each, logits, 1, True), finish=lambda rows: each(rows, dims, keeps))


def _across(name: str, *parts: torch.Tensor) -> torch.Tensor:
    return getattr(torch, name)(torch.stack(parts), 0)


def _total(logits: Logits, dims: Any, keeps: bool, count: int | None, dtype: torch.dtype) -> Reduction:
    """Sum in at least float32, and round once."""

    def finish(rows: torch.Tensor) -> torch.Tensor:
        total = rows.sum(dims, keeps)
        return (total if count is None else total / count).to(dtype)

    summed = wide(dtype) if dtype.is_floating_point else dtype
    return replace(_call(torch.sum, logits, 1, True, dtype=summed), finish=finish)


def _stack(_: Any, tensors: Any, dim: int = 0) -> Logits | None:
    """A mixture of distributions is often a stack, reduced at once."""
    first = next(each for each in tensors if isinstance(each, Logits))
    dim = range(first.meta.dim() + 1)[dim]
    if not first.classes_last or dim > first.axis:
        return None
    if any((each.meta if isinstance(each, Logits) else each).shape != first.meta.shape for each in tensors):
        return None
    rows = (*first.rows[:dim], len(tensors), *first.rows[dim:])
    numbers = first.formula.tensors[0].new_ones(len(tensors), dtype=torch.long).cumsum(0)
    which = Rows(numbers.view(-1, *[1] * (len(rows) - dim)))
    parts = _call(_chosen, Rows(numbers.new_ones(1).expand(*first.rows, 1)), *tensors).formula
    parts = parts.with_rows(lambda tensor: tensor.unsqueeze(dim).expand(*rows, -1))
    formula = parts.with_tensors([which.tensor.expand(*rows, 1), *parts.tensors[1:]])
    meta = on_meta(first, torch.Tensor.new_empty, (*rows, formula.classes), dtype=formula.dtype)
    return Logits(formula, meta, len(rows), stacked=(dim, tuple(tensors)))


def _chosen(which: torch.Tensor, result: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    for number, other in enumerate(others, 2):
        result = torch.where(which == number, other, result)
    return result


def _gather(_: Any, input: Logits, dim: int, index: Any) -> Reduction | None:
    if range(input.meta.dim())[dim] != input.axis or not is_plain(index) or index.dim() != input.meta.dim():
        return None
    if any(index.shape[at] > size for at, size in enumerate(input.meta.shape) if at != input.axis):
        return None
    part = tuple(slice(None if at == input.axis else size) for at, size in enumerate(index.shape))
    if index.movedim(dim, -1).shape[:-1] != input.rows:
        input = RULES[torch.Tensor.__getitem__](input, part)
    return _call(torch.gather, input, 1, Rows(index.movedim(dim, -1)))


def _take(_: Any, input: Logits, indices: Any, dim: int) -> Reduction | None:
    fits = range(input.meta.dim())[dim] == input.axis and indices.movedim(dim, -1).shape[:-1] == input.rows
    return _call(torch.take_along_dim, input, Rows(indices.movedim(dim, -1)), 1) if fits else None


def _index(function: Any, logits: Logits, index: Any) -> Reduction | None:
    """The same classes of all rows, as in `[..., 7]`, or a class for each, as in `[rows, labels]`."""
    if type(index) is not tuple or not logits.classes_last:
        return None
    *items, classes = index
    if not any(item is ... for item in items) and len(index) != logits.meta.dim():
        return None
    if type(classes) is int:
        rows = RULES[function](logits, (*items, slice(None)))
        return rows and _call(torch.select, rows, 1, classes)
    if not all(is_plain(item) and item.dtype is torch.int64 for item in index):
        return None
    *items, classes = torch.broadcast_tensors(*index)
    rows = RULES[function](logits, (*items, slice(None)))
    column = classes.to(rows.formula.tensors[0].device).unsqueeze(-1)
    column = torch.where(column < 0, column + rows.formula.classes, column)
    return replace(_call(torch.gather, rows, 1, Rows(column)), finish=lambda found: found.squeeze(-1))


def _loss(function: Any, *args: Any, reduction: str, **kwargs: Any) -> Logits | Reduction | None:
    """An element-wise loss. Its Python function passes on all but two arguments by name."""
    if any(kwargs.get(name) is not None for name in ("size_average", "reduce", "weight")):
        return None
    if len({(each.meta if isinstance(each, Logits) else each).shape for each in args}) > 1:
        return None
    each = _elementwise(function, *args, reduction="none", **kwargs)
    if each is None or reduction == "none":
        return each
    counts = {"sum": None, "mean": each.meta.numel()}
    counts.update({"batchmean": len(each.meta)} if function.__name__ == "kl_div" else {})
    return _total(each, list(range(each.meta.dim())), False, counts[reduction], each.meta.dtype)


def _cross_entropy(
    function: Any, input: Any, target: Any, *, reduction: str, **kwargs: Any
) -> Reduction | None:
    logits, weights = input if isinstance(input, Logits) else target, kwargs["weight"]
    if logits.axis != 1 or (kwargs["size_average"], kwargs["reduce"]) != (None, None):
        return None
    if reduction not in ("none", "sum", "mean") or (weights is not None and weights.requires_grad):
        return None
    is_soft = isinstance(target, Logits) or target.is_floating_point()
    shapes = [(each.meta if isinstance(each, Logits) else each).shape for each in (input, target)]
    if shapes != [logits.meta.shape, logits.meta.shape if is_soft else logits.rows]:
        return None
    if is_soft and not isinstance(target, Logits):
        target = Rows(target.movedim(1, -1))
    kwargs["weight"] = weights if weights is None else weights.view(-1, *[1] * (logits.meta.dim() - 2))

    def finish(losses: torch.Tensor) -> torch.Tensor:
        if reduction == "none":
            return losses
        total = losses.sum(dtype=wide(losses.dtype))
        if reduction == "mean" and not is_soft:
            counted = target != kwargs["ignore_index"]
            total = total / (counted if weights is None else weights[target * counted] * counted).sum()
        return (total / losses.numel() if reduction == "mean" and is_soft else total).to(losses.dtype)

    labels = target if is_soft else Rows(target.unsqueeze(-1))
    return replace(_call(row_losses, function, input, labels, **kwargs), finish=finish)


_ELEMENTWISE = """
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__ __pow__ __rpow__
    __and__ __rand__ __or__ __ror__ __neg__ __abs__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    add sub subtract rsub mul multiply div divide true_divide neg negative abs sign reciprocal pow square sqrt
    rsqrt exp exp2 expm1 log log2 log10 log1p xlogy xlog1py entr logaddexp tanh sigmoid logsigmoid log_sigmoid
    softplus softsign relu hardtanh erf lerp addcmul addcdiv clone clamp clip clamp_min clamp_max maximum
    minimum where masked_fill nan_to_num eq ne lt le gt ge isfinite isnan isinf isneginf logical_and
    logical_or logical_not bool int long"""
ROW_RULES = table(
    {
        _ELEMENTWISE: _elementwise,
        "softmax log_softmax cumsum logcumsumexp": _along_classes,
        "sum mean logsumexp amax amin max min argmax argmin any all var std norm vector_norm topk": _reduce,
        "kl_div mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits": _loss,
        "cross_entropy nll_loss": _cross_entropy,
        "stack": _stack,
        "gather": _gather,
        "take_along_dim": _take,
        "__getitem__": _index,
        "detach": lambda _, logits: replace(detached(logits), is_view=True),
    }
)


def _pieces(function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    name, logits = function.__name__, tensor.holder[0].logits
    position = name != "unbind"
    dim = range(tensor.dim())[args[position] if len(args) > position else kwargs.get("dim", 0)]
    if dim == logits.axis:
        return None
    with dispatch.untraced():
        pieces = function(logits.meta, *args, **kwargs)
    stops = itertools.accumulate(piece.shape[dim] if position else 1 for piece in pieces)
    parts = [slice(*pair) if position else pair[0] for pair in itertools.pairwise([0, *stops])]
    return tuple(tensor[(*[slice(None)] * dim, part)] for part in parts)


def _narrow(_: Any, tensor: Any, dim: int, start: int, length: int) -> Any:
    dim, start = range(tensor.dim())[dim], range(tensor.shape[dim])[start]
    fits = 0 <= length <= tensor.shape[dim] - start
    return tensor[(*[slice(None)] * dim, slice(start, start + length))] if fits else None


def _shaped_like(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The call reads no element of the logits."""
    at = 1 if function.__name__.endswith(("_as", "to")) else 0
    if function is torch.Tensor.expand_as and args[0].shape == args[1].shape:
        return args[0]
    if [hasattr(arg, "holder") for arg in args] != [index == at for index in range(len(args))]:
        return None
    blank = args[at].holder[0].logits.empty().expand(args[at].shape)
    return function(*args[:at], blank, *args[at + 1 :], **kwargs)


def _broadcast(_: Any, *tensors: Any) -> Any:
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(tensor if tensor.shape == shape else tensor.expand(shape) for tensor in tensors)


def _einsum(_: Any, equation: str, *operands: Any) -> Any:
    """Only the dot product of each pair of rows."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    labels, _, others = inputs.partition(",")
    is_dot = (
        labels == others and labels[:-1] == output and len(set(labels.lstrip("."))) == len(labels.lstrip("."))
    )
    return torch.mul(*operands).sum(-1) if is_dot and labels[-1].isalpha() else None


def _assign(_: Any, tensor: Any, index: Any, value: Any) -> Any:
    """A number for the elements of a mask, or for some classes of all rows."""
    if not (hasattr(tensor, "holder") and isinstance(value, numbers.Real)):
        return None
    if type(index) is tuple and tensor.holder[0].logits.classes_last:
        *rows, classes = index
        if rows not in ([...], [slice(None)] * (tensor.dim() - 1)):
            return None
        mask = tensor.new_zeros(tensor.shape[-1], dtype=torch.bool)
        mask[classes] = True
        return tensor.masked_fill_(mask, value)
    is_mask = index.dtype is torch.bool and index.shape == tensor.shape
    return tensor.masked_fill_(index, value) if is_mask else None


SPELLINGS = table(
    {
        "unbind split chunk": _pieces,
        "new_empty new_zeros new_ones new_full new_tensor": _shaped_like,
        "empty_like zeros_like ones_like full_like expand_as view_as reshape_as type_as to": _shaped_like,
        "__setitem__": _assign,
        "narrow": _narrow,
        "einsum": _einsum,
        "broadcast_tensors": _broadcast,
    }
)
