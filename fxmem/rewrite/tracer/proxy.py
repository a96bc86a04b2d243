"""What forward code gets in place of tensors and their sizes while it is traced.

A tensor's proxy is a real Tensor subclass and comparisons give real bools, so `isinstance` and `is True`
answer as they would in a real call. What cannot be answered truly raises `Untraceable`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from torch import fx

from fxmem._torch import rewrite as private


class Untraceable(BaseException):
    """Forward code did something that a graph cannot express. The model's own `except` must not catch it."""


class Builder(Protocol):
    """What a proxy asks of the graph that it belongs to."""

    def operation(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def scalar(self, target: Any, args: tuple[Any, ...], kind: type) -> Scalar: ...

    def decide(self, scalar: Scalar) -> Any: ...

    def shape(self, tensor: Tensor) -> Shape: ...


@dataclass(eq=False, slots=True)
class Value:
    """One node of the graph, and what it gave on the example."""

    builder: Builder
    node: fx.Node
    example: Any
    shape: Shape | None = None


def value_of(proxy: Any) -> Value:
    return object.__getattribute__(proxy, "_value")


def is_proxy(item: Any) -> bool:
    return type(item) is Tensor or type(item) is Scalar


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Untraceable(what)

    return refuse


class Scalar:
    """A size, a number made from sizes, a dtype or a device.

    It has no `__index__`: torch's argument parser would call that, and so fix the batch size.
    """

    __slots__ = ("_kind", "_value")

    def __init__(self, value: Value, kind: type) -> None:
        self._value, self._kind = value, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable("it calls torch with function modes turned off")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(name)
        builder = self._value.builder
        return builder.decide(builder.scalar(getattr, (self, name), self._kind))

    def __bool__(self) -> bool:
        return self._kind not in (int, float) or self != 0

    def __int__(self) -> int:
        return int(self._value.builder.decide(self))

    def __float__(self) -> float:
        return float(self._value.builder.decide(self))

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        if self._kind in (int, float):
            return "<a size>"  # for the messages of assertions, which are built whether or not they fail
        raise Untraceable("it turns a dtype or a device into text")


def _arithmetic(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        is_float = function is operator.truediv or any(isinstance(item, float) for item in operands)
        is_float = is_float and function not in (math.floor, math.ceil)
        return self._value.builder.scalar(function, operands, float if is_float else int)

    return method


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Scalar, other: Any) -> Any:
        if type(other) is Tensor:
            return NotImplemented
        builder = self._value.builder
        return builder.decide(builder.scalar(function, (self, other), self._kind))

    return method


class Shape(tuple):  # type: ignore[type-arg]
    """A `torch.Size` of proxies."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Shape(item) if isinstance(index, slice) else item

    def numel(self) -> Any:
        return math.prod(self)


_FACTS: dict[str, type] = {"dtype": torch.dtype, "device": torch.device}
_FLAGS = frozenset({"is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized"})
_VIEWS = frozenset({"T", "mT", "H", "mH", "real", "imag"})
# These give or change values, autograd state or a tensor's own shape.
_UNTRACEABLE = frozenset(
    {
        *("item", "tolist", "numpy", "backward", "register_hook", "retain_grad", "requires_grad_", "detach_"),
        *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"),
        *("resize_", "resize_as_", "set_"),
    }
)


class Tensor(torch.Tensor):
    """The proxy of a tensor."""

    @staticmethod
    def of(value: Value) -> Tensor:
        value.node.meta["tensor"] = True
        proxy = private.hollow_tensor(Tensor)
        object.__setattr__(proxy, "_value", value)
        return proxy

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name not in _OPERATOR_NAMES:
            return object.__getattribute__(self, name)
        builder = value_of(self).builder
        if name == "shape":
            return builder.shape(self)
        if name == "ndim":
            return len(builder.shape(self))
        if name in _FACTS:
            return builder.scalar(getattr, (self, name), _FACTS[name])
        if name in _FLAGS:
            return builder.decide(builder.scalar(getattr, (self, name), torch.device))
        if name in _VIEWS:
            return builder.operation(getattr, (self, name), {})
        if name in _UNTRACEABLE or not callable(getattr(torch.Tensor, name, None)):
            raise Untraceable(f"it uses `{name}` of a tensor")
        return partial(_QUERIES[name], self) if name in _QUERIES else partial(_method, name, self)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor>"

    __bool__ = __int__ = __float__ = __index__ = __complex__ = _refuse("it reads a tensor's value")
    __array__ = __contains__ = __format__ = __deepcopy__ = __reduce_ex__ = __bool__  # type: ignore[assignment]
    __setattr__ = _refuse("it sets an attribute of a tensor")  # type: ignore[assignment]
    __torch_dispatch__ = classmethod(_refuse("it hands a tensor to an autograd.Function or an extension"))  # type: ignore[assignment]
    __torch_function__ = classmethod(_refuse("it calls torch with function modes turned off"))  # type: ignore[assignment]


def _method(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return value_of(args[0]).builder.operation(name, args, kwargs)


def _size(tensor: Tensor, dim: Any = None) -> Any:
    builder = value_of(tensor).builder
    return builder.shape(tensor) if dim is None else builder.scalar("size", (tensor, dim), int)


def _numel(tensor: Tensor) -> Any:
    return value_of(tensor).builder.scalar("numel", (tensor,), int)


_QUERIES: dict[str, Callable[..., Any]] = {
    "size": _size,
    "numel": _numel,
    "nelement": _numel,
    "dim": lambda tensor: len(tensor.shape),
    "ndimension": lambda tensor: len(tensor.shape),
    "is_floating_point": lambda tensor: tensor.dtype.is_floating_point,
    "is_complex": lambda tensor: tensor.dtype.is_complex,
}


def call(builder: Builder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Trace a call that torch has handed to a function mode."""
    name = getattr(function, "__name__", "")
    on_proxy = bool(args) and type(args[0]) is Tensor
    if on_proxy and (name in _QUERIES or name in _UNTRACEABLE or getattr(torch.Tensor, name, 0) is function):
        return getattr(args[0], name)(*args[1:], **kwargs)
    return builder.operation(function, args, kwargs)


def _operator(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Tensor, *others: Any) -> Any:
        return value_of(self).builder.operation(
            function, (*others, self) if reflected else (self, *others), {}
        )

    return method


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BINARY = (*_ARITHMETIC, "matmul", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OTHERS = ("neg", "pos", "abs", "invert", "getitem", "setitem", *(f"i{n}" for n in _BINARY if n != "matmul"))
_OPERATOR_NAMES = frozenset(f"__{name}__" for name in (*_BINARY, *_COMPARISONS, *_OTHERS))


def _install_operators() -> None:
    for name in _OPERATOR_NAMES:
        setattr(Tensor, name, _operator(getattr(operator, name), False))
    for name in _BINARY:
        setattr(Tensor, f"__r{name}__", _operator(getattr(operator, f"__{name}__"), True))
    for name in _ARITHMETIC:
        setattr(Scalar, f"__{name}__", _arithmetic(getattr(operator, name), False))
        setattr(Scalar, f"__r{name}__", _arithmetic(getattr(operator, name), True))
    for function in (operator.neg, operator.abs, math.floor, math.ceil):
        setattr(Scalar, f"__{function.__name__}__", _arithmetic(function, False))
    for name in _COMPARISONS:
        setattr(Scalar, f"__{name}__", _comparison(getattr(operator, name)))
    setattr(Scalar, "__hash__", _refuse("it uses a size, a dtype or a device as a key"))  # noqa: B010


_install_operators()
