"""Where logits are deferred: in the heads of a model, for one call, and after it if they may leave."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxmem._torch import autograd as private
from fxmem._torch.compiler import ask
from fxmem._torch.rewrite import inside_a_function, uncompiled
from fxmem._utils.pytree import is_kv_cache, map_tensors
from fxmem.analysis.logits import ARE_WHOLE
from fxmem.rewrite.state.arg_spec import tensors_in
from fxmem.rewrite.state.hooks import is_sharded
from fxmem.rewrite.techniques.base import Call, Wrapper
from fxmem.rewrite.techniques.chunked_loss import compile_pass as compiling
from fxmem.rewrite.techniques.chunked_loss.deferral import (
    Deferral,
    DeferredOp,
    Listener,
    in_a_checkpoint,
    ordinary_tensors,
)
from fxmem.rewrite.techniques.chunked_loss.lazy_logits import DeferredLogits, project, take_over, write_back
from fxmem.rewrite.techniques.chunked_loss.rules import PRODUCTS, Logits, is_projection

logger = logging.getLogger("fxmem")

_current: contextvars.ContextVar[tuple[Deferral, LossSite, set[int]] | None] = contextvars.ContextVar(
    "fxmem_chunked_loss", default=None
)
_open_calls: list[None] = []  # in any thread. The compiler can guard on this, and not on a context variable.


FEWEST_ROWS = 128  # each chunk reads the head's weight and updates its gradient, so fewer are slow


@dataclasses.dataclass
class Findings:
    """What came of a model's logits in a trial."""

    shapes: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # rows and classes, if chunked
    left: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    obstacles: list[tuple[str, bool]] = dataclasses.field(default_factory=list)  # and if they had a gradient
    is_general: bool = False  # something else than a cross-entropy in training was chunked
    is_teacher: bool = False  # the model was called in eval mode


@dataclasses.dataclass(eq=False)
class LossSite(Wrapper, Listener):
    """A model's chunked loss. The fields from `in_every_call` on are those of `DeferredLoss`."""

    only_in_training = True

    heads: tuple[str, ...]
    classes: int
    chunk_rows: int
    in_every_call: bool = False  # and the logits may leave the model
    in_eval_mode: bool = False
    beside_loss: bool = False
    findings: Findings | None = None  # in place of warnings
    warned: frozenset[str] = frozenset()

    def for_copy(self) -> LossSite:
        return dataclasses.replace(self, findings=None, warned=frozenset())

    def chunked(self, logits: Logits, is_cross_entropy: bool) -> None:
        if self.findings is not None:
            self.findings.shapes.append(_shape(logits))
            self.findings.is_general |= not (is_cross_entropy and torch.is_grad_enabled())

    def made(self, obstacle: str, has_gradient: bool) -> None:
        if self.findings is not None:
            self.findings.obstacles.append((obstacle, has_gradient))
        elif obstacle not in self.warned:
            self.warned |= {obstacle}
            logger.warning(compiling.NOT_CHUNKED, obstacle)

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        """Call the model's forward. Logits that only went into a loss come back as None."""
        forward = functools.partial(call, args, kwargs)
        # A graph break inside a loop makes the compiler give up this frame, which then runs as below.
        results: list[Any] = []
        while torch.compiler.is_compiling() and not results:
            is_on = module.training and torch.is_grad_enabled()
            results.append(_run_compiled(self, forward) if is_on else forward())
        if results:
            return results[0]
        if not (module.training or self.in_eval_mode) or not _may_defer():
            return forward()
        deferral, token = self._open(module)
        try:
            output = self._settled(forward(), module.training)
            _conclude(deferral)
            return output
        finally:
            _close(deferral, token)

    def is_worth_deferring(self, logits: Logits) -> bool:
        return math.prod(logits.rows) > min(self.chunk_rows, FEWEST_ROWS)

    @uncompiled
    def _open(self, model: nn.Module) -> tuple[Deferral, Any]:
        deferral = Deferral(self.chunk_rows, self)
        heads = {id(head) for path in self.heads if (head := _head(model, path, deferral)) is not None}
        if self.findings is not None:
            self.findings.is_teacher |= not model.training
        _open_calls.append(None)
        return deferral, _current.set((deferral, self, heads))

    @uncompiled
    def _settled(self, output: Any, is_training: bool) -> Any:
        """Return a model's output with no tensor in it that is deferred on the head's own weights."""
        outside, done = Deferral(self.chunk_rows, self, has_left=True), dict[DeferredOp, torch.Tensor]()

        def settled(tensor: DeferredLogits) -> torch.Tensor | None:
            write_back(tensor)
            call = tensor.holder[0]
            if call.real is not None or call.deferral.has_left:
                return tensor if call.real is None else call.real
            if call.only_in_a_loss and is_training and not self.beside_loss:
                return tensor
            if not (self.in_every_call and self.is_worth_deferring(call.logits)):
                return call.make(None)
            if in_a_checkpoint() or private.current_backward() != -1:
                return call.make("the model runs inside a checkpoint")
            if self.findings is not None:
                self.findings.left.append(_shape(call.logits))
            return take_over(outside, call, done)

        def unless_unmade(tensor: DeferredLogits) -> torch.Tensor | None:
            return tensor if tensor.holder[0].deferral.has_left else tensor.holder[0].real

        return _replaced(_replaced(output, DeferredLogits, settled), DeferredLogits, unless_unmade)


def _shape(logits: Logits) -> tuple[int, int]:
    return math.prod(logits.rows), logits.formula.classes


@uncompiled
def _may_defer() -> bool:
    return not (private.is_traced() or inside_a_function() or ARE_WHOLE.get())


@uncompiled
def _conclude(deferral: Deferral) -> None:
    # What the model has kept may be read after the weights have changed.
    for call in deferral.waiting():
        call.make("the model or a hook keeps them")


@uncompiled
def _close(deferral: Deferral, token: Any) -> None:
    deferral.open = False
    _current.reset(token)
    _open_calls.pop()


def _run_compiled(loss: LossSite, forward: Callable[[], Any]) -> Any:
    ask(compiling.enter_model, loss.classes, loss.chunk_rows, loss.in_every_call)
    output = forward()
    if ask(compiling.chunk_losses):
        output = _replaced(output, torch.Tensor, _unless_unused)
    ask(compiling.leave_model)
    return output


def _unless_unused(tensor: torch.Tensor) -> torch.Tensor | None:
    return None if ask(compiling.is_unused, tensor) else tensor


@dataclasses.dataclass(frozen=True)
class Head(Wrapper):
    """During its model's call, a head's projection is deferred."""

    is_model: bool
    in_every_call: bool = False

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        forward = functools.partial(call, args, kwargs)
        results: list[Any] = []
        while torch.compiler.is_compiling() and not results:
            is_on = torch.is_grad_enabled()
            results.append(_run_compiled_head(module, self.is_model, forward) if is_on else forward())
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
    return _Projections(scope[0], scope[1], None if isinstance(head, nn.Linear) else scope[1].classes)


class _Projections(TorchFunctionMode):
    """Defers the matmuls that give `classes` columns; with None, all."""

    def __init__(self, deferral: Deferral, site: LossSite, classes: int | None) -> None:
        self.deferral, self.site, self.classes = deferral, site, classes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_projection(func, args, self.classes):
            if not torch.compiler.is_compiling() or ask(compiling.may_break):
                return self._deferred(func, args, kwargs)
            ask(compiling.warn_apart)
        return func(*args, **kwargs)

    @uncompiled
    def _deferred(self, function: Any, args: Any, kwargs: Any) -> Any:
        has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in((args, kwargs)))
        if not self.deferral.applies():
            if self.deferral.open and has_gradient:
                self.site.made("the head runs inside a checkpoint", True)
            return function(*args, **kwargs)
        logits = None if "out" in kwargs else PRODUCTS[function](*args, **kwargs)
        if logits and (has_gradient or (self.site.in_every_call and self.site.is_worth_deferring(logits))):
            with ordinary_tensors():
                return project(self.deferral, function, *self.deferral.own((args, kwargs)))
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
        deferral.listener.made(obstacle, torch.is_grad_enabled())
        return None
    return module


def _replaced(output: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    return map_tensors(lambda t: function(t) if isinstance(t, kind) else t, output, is_kv_cache)
