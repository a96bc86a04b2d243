"""What can be done to logits without making them: one rule for each of torch's functions.

A rule takes the function's arguments, with a `Logits` in place of each deferred tensor. It returns the
result, or None for arguments that it does not cover. Then, or if it raises, the real function decides.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from fxmem._torch import dispatch
from fxmem._torch.compiler import TRACED_TENSORS
from fxmem.capture.tensors.standin import StandIn
from fxmem.rewrite.techniques.chunked_loss.expressions import Expression
from fxmem.rewrite.techniques.chunked_loss.formulas import Formula, Kind, Step
from fxmem.rewrite.techniques.chunked_loss.kernel import Criterion, chunked_cross_entropy, sweep

OF_THE_LAYOUT = frozenset(
    {
        *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride"),
        *("dtype", "is_floating_point", "is_complex", "element_size", "is_contiguous", "requires_grad"),
        "is_leaf",
    }
)


@dataclass(frozen=True, slots=True)
class Logits:
    """A tensor that has not been made."""

    formula: Formula | Expression
    meta: torch.Tensor  # its shape, strides and dtype
    axis: int  # where the classes are
    normalized: bool = False  # it is the formula's log_softmax
    is_view: bool = False  # it may share memory with the logits that it came from
    stacked: tuple[int, tuple[Any, ...]] | None = None  # the dimension and the parts of a `torch.stack`

    @property
    def classes_last(self) -> bool:
        return self.axis == self.meta.dim() - 1

    @property
    def rows(self) -> tuple[int, ...]:
        return (*self.meta.shape[: self.axis], *self.meta.shape[self.axis + 1 :])

    @property
    def values(self) -> Formula | Expression:
        if not self.normalized:
            return self.formula
        inner = Expression.of(self.formula)
        return Expression.call(torch.log_softmax, ((inner, -1), {}), inner.dtype, inner.classes)

    def empty(self, *shape: int) -> torch.Tensor:
        """Return a real tensor with no elements, on which torch shows what dtype a call gives."""
        return self.formula.tensors[0].new_empty(shape, dtype=self.meta.dtype)


@dataclass(frozen=True, slots=True)
class Loss:
    """A cross-entropy that is ready to run."""

    formula: Formula
    target: torch.Tensor
    class_weights: torch.Tensor | None
    criterion: Criterion
    dtype: torch.dtype

    def run(self, chunk_rows: int, run: Callable[..., Any] = sweep) -> torch.Tensor:
        loss = chunked_cross_entropy(
            self.formula, self.target, self.class_weights, self.criterion, chunk_rows, run
        )
        return loss.to(self.dtype)


def is_plain(value: Any) -> bool:
    """Is this a dense tensor of no subclass, such as a sharded or a quantized one?"""
    plain = type(value) in (torch.Tensor, torch.nn.Parameter, StandIn, *TRACED_TENSORS)
    return plain and value.layout is torch.strided and not value.is_nested


def is_projection(function: Any, args: Any, classes: int | None) -> bool:
    """Is this a product with a matrix that gives `classes` columns? With None, any number will do."""
    if function not in PRODUCTS or len(args) < 2 or not isinstance(args[1], torch.Tensor):
        return False
    return args[1].dim() == 2 and classes in (None, args[1].shape[0 if function is F.linear else 1])


def linear(input: Any, weight: Any, bias: Any = None) -> Logits | None:
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if not all(
        is_plain(t) and t.is_floating_point() and t.numel() and t.device == input.device for t in tensors
    ):
        return None
    if input.dim() < 2 or weight.shape[1:] != input.shape[-1:]:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    dtype = F.linear(*(t.new_empty((0, 1)[: t.dim()]) for t in tensors)).dtype
    return fresh(Formula((Step(Kind.PRODUCT, dtype),), (input, weight, bias)))


def matmul(input: Any, other: Any) -> Logits | None:
    return linear(input, other.t()) if is_plain(other) and other.dim() == 2 else None


def fresh(formula: Formula | Expression) -> Logits:
    shape = (*formula.tensors[0].shape[:-1], formula.classes)
    with _aside(formula):
        return Logits(formula, torch.empty(shape, dtype=formula.dtype, device="meta"), len(shape) - 1)


def on_meta(logits: Logits, function: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    with _aside(logits.formula):
        return function(logits.meta, *args, **kwargs)


def _aside(formula: Formula | Expression) -> contextlib.AbstractContextManager[None]:
    """Work on layouts is no part of the step. The compiler has to see it, to follow sizes that vary."""
    return contextlib.nullcontext() if type(formula.tensors[0]) in TRACED_TENSORS else dispatch.untraced()


def _computed(logits: Logits, formula: Formula | Expression) -> Logits:
    return Logits(formula, on_meta(logits, torch.empty_like, dtype=formula.dtype), logits.axis)


def _then(logits: Logits, kind: Kind, number: float = 0.0, *tensors: torch.Tensor) -> Logits | None:
    step = Step(kind, logits.meta.dtype, number)
    return _computed(logits, logits.values.then(step, *tensors)) if step.dtype.is_floating_point else None


def _is_operand(value: Any, logits: Logits) -> bool:
    return is_plain(value) and value.is_floating_point() and value.device == logits.formula.tensors[0].device


def _multiply(_: Any, logits: Any, other: Any) -> Logits | None:
    if not isinstance(logits, Logits):
        logits, other = other, logits
    if type(other) in (int, float):
        return _then(logits, Kind.SCALE, other)
    if _is_operand(other, logits) and (
        other.dim() == 0 or (other.shape, other.dtype) == ((1,), logits.meta.dtype)
    ):
        return _then(logits, Kind.GAIN, 0.0, other.reshape(()))
    return None


def _divide(_: Any, logits: Any, other: Any) -> Logits | None:
    is_scalar = type(other) in (int, float) or (is_plain(other) and other.numel() == 1)
    if not (isinstance(logits, Logits) and is_scalar):
        return None
    if is_plain(other) and not other.dim():  # its reciprocal must be as exact as the logits
        other = other.to(torch.promote_types(other.dtype, logits.meta.dtype))
    return _multiply(None, logits, 1 / other)


def _add(_: Any, logits: Any, other: Any) -> Logits | None:
    if not isinstance(logits, Logits):
        logits, other = other, logits
    if type(other) in (int, float):
        return _then(logits, Kind.OFFSET, other)
    if isinstance(other, Logits):
        ours, theirs = logits.values, other.values
        if not (isinstance(ours, Formula) and isinstance(theirs, Formula)):
            return None
        alike = (other.meta.shape, other.axis) == (logits.meta.shape, logits.axis)
        return _computed(logits, ours.plus(theirs)) if alike else None
    if not (_is_operand(other, logits) and logits.classes_last and 0 < other.dim() <= logits.meta.dim()):
        return None
    if not other.numel() == other.shape[-1] == logits.formula.classes:
        return None
    step = Step(Kind.SHIFT, torch.promote_types(logits.meta.dtype, other.dtype))
    return _computed(logits, logits.values.then(step, other.reshape(-1)))


def _cast(function: Any, logits: Logits, *args: Any, **kwargs: Any) -> Logits | None:
    before = logits.empty(0)
    after = function(before, *args, **kwargs)
    if after is before:
        return logits
    if after.device != before.device or not after.is_floating_point() or "memory_format" in kwargs:
        return None
    return _computed(logits, logits.values.then(Step(Kind.CAST, after.dtype)))


def _contiguous(function: Any, logits: Logits) -> Logits:
    meta = on_meta(logits, function)
    return logits if meta is logits.meta else replace(logits, meta=meta, is_view=False)


def _reshape(function: Any, logits: Logits, *args: Any, **kwargs: Any) -> Logits | None:
    meta = on_meta(logits, function, *args, **kwargs)
    if not logits.classes_last or (meta.shape[-1], meta.dtype) != (logits.meta.shape[-1], logits.meta.dtype):
        return None
    formula = logits.formula.with_rows(lambda hidden: hidden.reshape(*meta.shape[:-1], hidden.shape[-1]))
    return Logits(formula, meta, meta.dim() - 1, logits.normalized, is_view=True)


def _permute(function: Any, logits: Logits, *args: Any, **kwargs: Any) -> Logits:
    # A tensor whose sizes number its dimensions shows the order, however the call spells it.
    with dispatch.untraced():
        order = list(
            function(torch.empty(tuple(range(logits.meta.dim())), device="meta"), *args, **kwargs).shape
        )
    rows = [dim - (dim > logits.axis) for dim in order if dim != logits.axis]
    formula = logits.formula.with_rows(lambda hidden: hidden.permute(*rows, len(rows)))
    meta = on_meta(logits, function, *args, **kwargs)
    return Logits(formula, meta, order.index(logits.axis), logits.normalized, is_view=True)


def _index(function: Any, logits: Logits, index: Any) -> Logits | None:
    items = list(index) if type(index) is tuple else [index]
    if not all(type(item) in (int, slice) or item is ... or item is None or is_plain(item) for item in items):
        return None
    missing = logits.meta.dim() - sum(map(_dimensions_taken, items))
    at = next((position for position, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * missing
    advanced = any(map(is_plain, items))
    if missing < 0 or (not logits.classes_last and any(type(item) is not slice for item in items)):
        return None
    classes = items.pop(-1 if logits.classes_last else logits.axis)
    if type(classes) is not slice:
        return None
    if classes != slice(None):
        logits = replace(logits, formula=logits.values, normalized=False)
    formula = logits.formula.with_rows(lambda hidden: hidden[tuple(items)])
    if classes != slice(None):
        formula = formula.with_classes(classes)
    if advanced:
        return replace(fresh(formula), normalized=logits.normalized, is_view=True)
    meta = on_meta(logits, function, index)
    axis = meta.dim() - 1 if logits.classes_last else logits.axis
    return Logits(formula, meta, axis, logits.normalized, is_view=True)


def _dimensions_taken(item: Any) -> int:
    if is_plain(item) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return int(item is not None and item is not ...)


def _log_softmax(function: Any, logits: Logits, dim: int, **kwargs: Any) -> Logits | None:
    if dim not in (logits.axis, logits.axis - logits.meta.dim()):
        return None
    dtype = function(logits.empty(0, 1), 1, **kwargs).dtype
    result = _computed(logits, logits.values.then(Step(Kind.CAST, dtype)))
    return replace(result, meta=on_meta(result, torch.Tensor.contiguous), normalized=True)


def _cross_entropy(function: Any, logits: Logits, target: Any, **kwargs: Any) -> Loss | None:
    """`F.cross_entropy` and `F.nll_loss` pass on all but their first two arguments by name."""
    shape, weights = logits.meta.shape, kwargs["weight"]
    if logits.axis != 1 or not logits.meta.numel() or (function is F.nll_loss and not logits.normalized):
        return None
    if not isinstance(logits.formula, Formula):
        return None
    if not is_plain(target) or (target.dtype, target.shape) != (torch.int64, shape[:1] + shape[2:]):
        return None
    if weights is not None and (not is_plain(weights) or weights.requires_grad):
        return None
    criterion = Criterion(kwargs["ignore_index"], kwargs["reduction"], kwargs.get("label_smoothing", 0.0))
    if (kwargs["size_average"], kwargs["reduce"]) != (None, None) or not 0 <= criterion.label_smoothing <= 1:
        return None
    if criterion.reduction not in ("none", "sum", "mean"):
        return None
    dtype = function(logits.empty(0, shape[1]), target.new_empty(0), **kwargs).dtype
    return Loss(logits.formula, target, weights, criterion, dtype)


def table(rows: dict[str, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    return {
        function: functools.partial(rule, function)
        for names, rule in rows.items()
        for name in names.split()
        for owner in (torch.Tensor, torch, F, torch.special, torch.linalg)
        if callable(function := getattr(owner, name, None))
    }


RULES = table(
    {
        "mul multiply __mul__ __rmul__": _multiply,
        "div divide true_divide __truediv__": _divide,
        "add __add__ __radd__": _add,
        "tanh": lambda _, logits: _then(logits, Kind.TANH),
        "sigmoid": lambda _, logits: _then(logits, Kind.SIGMOID),
        "to type type_as float double half bfloat16": _cast,
        "contiguous": _contiguous,
        "view reshape flatten unflatten squeeze unsqueeze": _reshape,
        "transpose permute swapaxes swapdims movedim moveaxis t": _permute,
        "__getitem__": _index,
        "log_softmax": _log_softmax,
        "cross_entropy nll_loss": _cross_entropy,
    }
)
# What each function does that overwrites its first argument.
IN_PLACE = {
    getattr(torch.Tensor, name): getattr(torch.Tensor, plain)
    for plain, names in {
        "mul": "mul_ __imul__",
        "div": "div_ __itruediv__",
        "add": "add_ __iadd__",
        "sub": "sub_ __isub__",
        **{name: f"{name}_" for name in ("tanh", "exp", "neg", "clamp", "masked_fill")},
    }.items()
    for name in names.split()
}
PRODUCTS: dict[Any, Callable[..., Logits | None]] = {
    F.linear: linear,
    torch.matmul: matmul,
    torch.Tensor.matmul: matmul,
    torch.Tensor.__matmul__: matmul,
}
