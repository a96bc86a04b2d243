"""The calls of a model that may run on a few samples at a time, although the step mixes samples."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fxmem._torch.dispatch import CALL_OVERRIDE, call_module
from fxmem._utils.pytree import named_tensors

CALL = "__call__"
Method = tuple[str, str]  # a module's path, and the name of a method or `CALL`
Form = tuple[Method, tuple[tuple[str, int], ...]]  # with the name and rank of each tensor that it is given
WHOLE_MODEL: Method = ("", CALL)


class Rows(NamedTuple):
    """The dimension that runs over a tensor's samples. They vary slowest along it, or else fastest."""

    dim: int
    is_slowest: bool

    def part(self, tensor: torch.Tensor, size: int, start: int, stop: int) -> torch.Tensor:
        """Return a view of some of `size` samples, in which the dimension is split in two."""
        split = tensor.unflatten(self.dim, (size, -1) if self.is_slowest else (-1, size))
        return split.narrow(self.dim + (not self.is_slowest), start, stop - start)


@dataclass(frozen=True)
class Split:
    """Where one call has its samples. Tensors that are not listed are the same for all samples."""

    arguments: Mapping[str, Rows]
    results: Mapping[str, Rows]
    unread: frozenset[str]  # results that nothing needs, and that are not cached


@dataclass(frozen=True)
class Cut:
    splits: Mapping[Form, Split]

    @property
    def whole_model(self) -> Split | None:
        """The model's own call, if only the loss mixes samples."""
        return next((split for (method, _), split in self.splits.items() if method == WHOLE_MODEL), None)


def form_of(method: Method, call: Any) -> Form:
    return method, tuple((name, tensor.dim()) for name, tensor in named_tensors(call).items())


@contextlib.contextmanager
def intercepted(model: nn.Module, methods: Iterable[Method], around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(method, module, function, args, kwargs)` run in place of some methods for a while."""
    modules = dict(model.named_modules())
    with contextlib.ExitStack() as stack:
        for path, name in dict.fromkeys(methods):
            if (module := modules.get(path)) is None:
                continue
            attributes, key = vars(module), CALL_OVERRIDE if name == CALL else name
            function = getattr(module, key) or call_module(module)
            if key in attributes:
                stack.callback(attributes.__setitem__, key, attributes[key])
            else:
                stack.callback(attributes.pop, key)
            attributes[key] = _Intercepted(functools.partial(around, (path, name), module), function)
        yield


class _Intercepted:
    __slots__ = ("__wrapped__", "_around")

    def __init__(self, around: Callable[..., Any], function: Callable[..., Any]) -> None:
        self._around, self.__wrapped__ = around, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, args, kwargs)
