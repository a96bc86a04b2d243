"""Where logits are deferred: in the heads of a model, for the length of one training call."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxmem._torch import autograd as private
from fxmem._torch.compiler import ask
from fxmem._torch.rewrite import uncompiled
from fxmem._utils.pytree import is_kv_cache, map_tensors
from fxmem.rewrite.state.hooks import is_sharded
from fxmem.rewrite.techniques.base import Call, Wrapper
from fxmem.rewrite.techniques.chunked_loss import compile_pass as compiling
from fxmem.rewrite.techniques.chunked_loss.lazy_logits import Deferral, DeferredLogits
from fxmem.rewrite.techniques.chunked_loss.rules import PRODUCTS, is_projection

logger = logging.getLogger("fxmem")

_current: contextvars.ContextVar[tuple[Deferral, LossSite, set[int]] | None] = contextvars.ContextVar(
    "fxmem_chunked_loss", default=None
)
_open_calls: list[None] = []  # in any thread. The compiler can guard on this, and not on a context variable.


@dataclasses.dataclass(eq=False)
class LossSite(Wrapper):
    """A model's chunked loss, and what its last call made of it."""

    only_in_training = True

    heads: tuple[str, ...]
    classes: int
    chunk_rows: int
    quiet: bool = False
    shapes: tuple[tuple[int, int], ...] = ()
    obstacle: str | None = None

    def for_copy(self) -> LossSite:
        return LossSite(self.heads, self.classes, self.chunk_rows)

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        """Call the model's forward. Logits that only went into a loss come back as None."""
        forward = functools.partial(call, args, kwargs)
        # A graph break inside a loop makes the compiler give up this frame, which then runs as below.
        results: list[Any] = []
        while torch.compiler.is_compiling() and not results:
            results.append(_run_compiled(self, forward))
        if results:
            return results[0]
        if private.inside_function_transform():
            return forward()
        deferral, token = self._open(module)
        try:
            output = _settled(forward())
            self._conclude(deferral)
            return output
        finally:
            _close(deferral, token)

    @uncompiled
    def _open(self, model: nn.Module) -> tuple[Deferral, Any]:
        deferral = Deferral(self.chunk_rows)
        heads = {id(head) for path in self.heads if (head := _head(model, path, deferral)) is not None}
        _open_calls.append(None)
        return deferral, _current.set((deferral, self, heads))

    @uncompiled
    def _conclude(self, deferral: Deferral) -> None:
        # What the model has kept may be read after the weights have changed.
        for call in deferral.waiting():
            deferral.make(call, "the model or a hook keeps them")
        self.shapes, self.obstacle = tuple(deferral.shapes), next(iter(deferral.obstacles), None)
        if self.obstacle is not None and not self.quiet:
            self.quiet = True
            logger.warning(compiling.NOT_CHUNKED, self.obstacle)


@uncompiled
def _close(deferral: Deferral, token: Any) -> None:
    deferral.open = False
    _current.reset(token)
    _open_calls.pop()


def _run_compiled(loss: LossSite, forward: Callable[[], Any]) -> Any:
    ask(compiling.enter_model, loss.classes, loss.chunk_rows)
    output = forward()
    if ask(compiling.chunk_losses):
        output = _replaced(output, torch.Tensor, _unless_unused)
    ask(compiling.leave_model)
    return output


def _unless_unused(tensor: torch.Tensor) -> torch.Tensor | None:
    return None if ask(compiling.is_unused, tensor) else tensor


@dataclasses.dataclass(frozen=True)
class Head(Wrapper):
    """During its model's training call, a head's projection is deferred."""

    is_model: bool

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        forward = functools.partial(call, args, kwargs)
        results: list[Any] = []
        while torch.compiler.is_compiling() and not results:
            results.append(_run_compiled_head(module, self.is_model, forward))
        if results:
            return results[0]
        projections = _projections(module)
        if projections is None:
            return forward()
        with projections:
            return forward() if self.is_model else _run_uncompiled(forward)


def _run_compiled_head(head: nn.Module, is_model: bool, forward: Callable[[], Any]) -> Any:
    if ask(compiling.enter_head):
        output = forward()
        ask(compiling.leave_head, isinstance(head, nn.Linear))
        return output
    if _open_calls and not is_model:  # the model's call is not part of this graph
        if ask(compiling.may_break):
            return _run_uncompiled(forward)
        ask(compiling.warn_apart)
    return forward()


@uncompiled
def _run_uncompiled(forward: Callable[[], Any]) -> Any:
    return forward()


@uncompiled
def _projections(head: nn.Module) -> _Projections | None:
    scope = _current.get()
    if scope is None or not scope[0].open or id(head) not in scope[2]:
        return None
    return _Projections(scope[0], None if isinstance(head, nn.Linear) else scope[1].classes)


class _Projections(TorchFunctionMode):
    """Defers the matmuls that give `classes` columns; with None, all."""

    def __init__(self, deferral: Deferral, classes: int | None) -> None:
        self.deferral, self.classes = deferral, classes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_projection(func, args, self.classes):
            if not torch.compiler.is_compiling() or ask(compiling.may_break):
                return self._deferred(func, args, kwargs)
            ask(compiling.warn_apart)
        return func(*args, **kwargs)

    @uncompiled
    def _deferred(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not self.deferral.applies():
            if self.deferral.open and torch.is_grad_enabled():
                self.deferral.obstacles.append("the head runs inside a checkpoint")
        elif "out" not in kwargs and PRODUCTS[function](*args, **kwargs) is not None:
            args, kwargs = self.deferral.own((args, kwargs))
            logits = PRODUCTS[function](*args, **kwargs)
            assert logits is not None
            return self.deferral.defer(logits, function, args, kwargs)
        return function(*args, **kwargs)


def _head(model: nn.Module, path: str, deferral: Deferral) -> nn.Module | None:
    """Return the head, if its logits can leave each module between it and the model unmade."""
    module: Any = model
    for name in path.split(".") if path else ():
        module = getattr(module, name, None)
        if not isinstance(module, nn.Module):
            obstacle = f"the model no longer has the head {path}"
        elif private.has_backward_hooks(module):
            obstacle = f"{name} has a backward hook, which is to see their gradient"
        else:
            deferral.sharded |= is_sharded(module)
            continue
        deferral.obstacles.append(obstacle)
        return None
    return module


@uncompiled
def _settled(output: Any) -> Any:
    """Return a model's output with no deferred tensor in it."""

    def make_unused(tensor: DeferredLogits) -> DeferredLogits:
        call = tensor.holder[0]
        if not call.in_a_loss:
            call.deferral.make(call, None)
        return tensor

    _replaced(output, DeferredLogits, make_unused)
    return _replaced(output, DeferredLogits, lambda tensor: tensor.holder[0].real)


def _replaced(output: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    return map_tensors(lambda t: function(t) if isinstance(t, kind) else t, output, is_kv_cache)
