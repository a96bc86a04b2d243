"""The chunked loss under torch.compile.

The compiler traces the model as it is. Then, in its graph, each cross-entropy over a head's logits is
replaced by a chunked one over the head's inputs, which leaves the nodes that make the logits unused.
"""

from __future__ import annotations

import functools
import inspect
import json
import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from fxmem._torch import compiler
from fxmem._torch.compiler import Compilation, value_of
from fxmem._torch.rewrite import version
from fxmem.rewrite.techniques.chunked_loss.formulas import Formula, Kind, Step, wide
from fxmem.rewrite.techniques.chunked_loss.kernel import Criterion, Job, sweep
from fxmem.rewrite.techniques.chunked_loss.rules import (
    IN_PLACE,
    OF_THE_LAYOUT,
    PRODUCTS,
    RULES,
    Logits,
    Loss,
    is_projection,
)

logger = logging.getLogger("fxmem")

NOT_CHUNKED = "All logits were made in spite of the chunked loss, because %s."


@dataclass(eq=False)
class _Scope:
    """One traced training call of a model."""

    classes: int
    chunk_rows: int
    may_leave: bool
    graph: fx.Graph
    entered: list[set[fx.Node]] = field(default_factory=list)  # the nodes before each running head
    matmuls: set[fx.Node] = field(default_factory=set)
    unused: list[fx.Node] = field(default_factory=list)  # logits that only chunked losses read
    obstacle: str | None = None


def enter_model(compilation: Compilation, classes: int, chunk_rows: int, may_leave: bool) -> None:
    scope = _Scope(classes, chunk_rows, may_leave, compilation.graph)
    if compilation.is_nested:
        scope.obstacle = "the model is compiled inside a checkpoint"
    compilation.notes.setdefault("losses", []).append(scope)
    compilation.when_finished(functools.partial(_finish, scope))


def enter_head(compilation: Compilation) -> bool:
    """Return whether the head's model is traced too."""
    scope = _scope(compilation)
    if scope is not None:
        scope.entered.append(set(compilation.graph.nodes))
    return scope is not None


def leave_head(compilation: Compilation, is_linear: bool) -> None:
    scope = _scope(compilation)
    assert scope is not None
    before, classes = scope.entered.pop(), None if is_linear else scope.classes
    if compilation.graph is not scope.graph:
        scope.obstacle = scope.obstacle or "the head runs inside a checkpoint"
        return
    for node in scope.graph.nodes:
        function = _function(node)
        if node not in before and is_projection(function, fx.map_arg(node.args, value_of), classes):
            scope.matmuls |= {node} if value_of(node).requires_grad else set()


def chunk_losses(compilation: Compilation) -> bool:
    """Replace the model's cross-entropies, and return whether there were any."""
    scope = _scope(compilation)
    assert scope is not None
    if scope.obstacle is None:
        with compilation.fake_mode:
            losses = _losses(scope)
        if scope.may_leave and scope.matmuls and not losses:
            scope.obstacle = scope.obstacle or "they leave a compiled model. Compile its blocks alone"
        for loss, nodes in losses.items():
            _replace(loss, nodes, scope.chunk_rows)
        used = {node for nodes in losses.values() for node in nodes}
        for node in scope.graph.nodes:
            logits = _inputs_among(node, {*scope.unused})
            if node in used or (logits and _function(node) in RULES):
                scope.unused.append(node)
    return bool(scope.unused)


def is_unused(compilation: Compilation, node: fx.Node) -> bool:
    scope = _scope(compilation)
    return scope is not None and node in scope.unused


def leave_model(compilation: Compilation) -> None:
    compilation.notes["losses"].pop()


def may_break(compilation: Compilation) -> bool:
    return compilation.may_break


def warn_apart(compilation: Compilation) -> None:
    reason = "the head is compiled apart from the loss. Compile the whole model, or its blocks alone"
    compilation.when_finished(lambda: logger.warning(NOT_CHUNKED, reason))


def _scope(compilation: Compilation) -> _Scope | None:
    return next(reversed(compilation.notes.get("losses", ())), None)


def _finish(scope: _Scope) -> None:
    for node in reversed(scope.unused):
        if not node.users:
            scope.graph.erase_node(node)
        elif not all(user in scope.unused or _reads_layout(user) for user in node.users):
            scope.obstacle = "the model or a hook keeps them"
    if scope.obstacle is not None:
        logger.warning(NOT_CHUNKED, scope.obstacle)


def _losses(scope: _Scope) -> dict[fx.Node, list[fx.Node]]:
    """Return each cross-entropy with the nodes that make its logits; none, if anything else reads those."""
    logits: dict[fx.Node, Logits] = {}
    sources: dict[fx.Node, list[fx.Node]] = {}
    losses: dict[fx.Node, list[fx.Node]] = {}
    for node in scope.graph.nodes:
        inputs = _inputs_among(node, logits)
        if not (inputs or node in scope.matmuls) or _reads_layout(node):
            continue
        before = list(dict.fromkeys(source for given in inputs for source in sources[given]))
        result = None
        if _may_be_put_off(node, before):
            try:
                result = _Call.of(node).run(lambda given: logits.get(given, value_of(given)))
            except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError, RuntimeError):
                result = None
        if isinstance(result, Loss):
            losses[node] = before
        elif result is not None:
            logits[node], sources[node] = result, [*before, node]
        elif inputs:
            scope.obstacle = f"they go into `{getattr(node.target, '__name__', node.target)}`"
            return {}
    return losses


def _may_be_put_off(node: fx.Node, before: list[fx.Node]) -> bool:
    if not getattr(value_of(node), "requires_grad", False):
        return False
    if _function(node) not in IN_PLACE:
        return True
    # Nothing else may see what is overwritten.
    readers = ([user for user in source.users if not _reads_layout(user)] for source in before)
    return node.args[0] in before and all(len(users) == 1 for users in readers)


def _replace(loss: fx.Node, nodes: list[fx.Node], chunk_rows: int) -> None:
    for node in nodes:
        for source in node.all_input_nodes:
            value = value_of(source)
            # The loss reads this tensor later than the node did, and something writes to it.
            if source not in nodes and isinstance(value, torch.Tensor) and version(value):
                node.replace_input_with(source, compiler.copy_before(node, source))
    calls = {node: _Call.of(node) for node in (*nodes, loss)}
    inputs = list(dict.fromkeys(n for node in calls for n in node.all_input_nodes if n not in calls))

    def chunked_cross_entropy(*given: Any) -> torch.Tensor:
        values = dict(zip(inputs, given, strict=True))
        for node, call in calls.items():
            values[node] = call.run(values.__getitem__)
        return values[loss].run(chunk_rows, _opaque_sweep)

    loss.op, loss.target, loss.args, loss.kwargs = "call_function", chunked_cross_entropy, tuple(inputs), {}


class _Call(NamedTuple):
    """A node's call, which outlives the node."""

    function: Any
    arguments: Any
    dtype: torch.dtype  # of its result; autocast may have ended by the time of the loss

    @classmethod
    def of(cls, node: fx.Node) -> _Call:
        function, args, kwargs = _function(node), node.args, dict(node.kwargs)
        if function in (F.cross_entropy, F.nll_loss):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            kwargs = dict(bound.arguments)
            args = kwargs.pop("input"), kwargs.pop("target")
        return cls(IN_PLACE.get(function, function), (args, kwargs), value_of(node).dtype)

    def run(self, value: Callable[[fx.Node], Any]) -> Any:
        args, kwargs = fx.map_arg(self.arguments, value)
        if self.function in PRODUCTS:
            logits = PRODUCTS[self.function](*args, **kwargs)
            if logits is None:
                return None
            formula = Formula((Step(Kind.PRODUCT, self.dtype),), logits.formula.tensors)
            return replace(logits, formula=formula, meta=logits.meta.to(self.dtype))
        result = RULES[self.function](*args, **kwargs) if self.function in RULES else None
        return replace(result, dtype=self.dtype) if isinstance(result, Loss) else result


def _function(node: fx.Node) -> Any:
    """Return the function that a node calls, as eager code would pass it to a rule."""
    if node.op == "call_method":
        return getattr(torch.Tensor, str(node.target), None)
    if node.op != "call_function":
        return None
    name = getattr(node.target, "__name__", "")
    is_operator = getattr(operator, name, None) is node.target
    return getattr(torch.Tensor, f"__{name}__", None) if is_operator else node.target


def _inputs_among(node: fx.Node, nodes: Any) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if source in nodes]


def _reads_layout(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    return name in OF_THE_LAYOUT


def _opaque_sweep(
    job: Job, wanted: Sequence[bool], tensors: Sequence[Any], gradient: torch.Tensor | None
) -> tuple[torch.Tensor, list[Any] | None]:
    """`sweep` as one operation. Traced, its loop would be unrolled for one size, and its chunks fused."""
    steps = [(step.kind.value, str(step.dtype).removeprefix("torch."), step.number) for step in job.steps]
    text = json.dumps([steps, job.criterion, job.chunk_rows, wanted])
    loss, *totals = _sweep_operation(text, list(tensors), gradient)
    return loss, None if gradient is None else [totals.pop(0) if want else None for want in wanted]


def _parsed(text: str) -> tuple[Job, list[bool]]:
    rows, criterion, chunk_rows, wanted = json.loads(text)
    steps = tuple(Step(Kind(kind), getattr(torch, dtype), number) for kind, dtype, number in rows)
    return Job(steps, Criterion(*criterion), chunk_rows), wanted


@torch.library.custom_op(
    "fxmem::chunked_cross_entropy",
    mutates_args=(),
    schema="(str job, Tensor?[] tensors, Tensor? gradient) -> Tensor[]",
)
def _sweep_operation(job: str, tensors: Any, gradient: Any) -> list[torch.Tensor]:
    loss, totals = sweep(*_parsed(job), tensors, gradient)
    return [loss, *(total for total in totals or () if total is not None)]


@_sweep_operation.register_fake
def _sweep_layouts(text: str, tensors: Any, gradient: Any) -> list[torch.Tensor]:
    (job, wanted), (target, _, *operands) = _parsed(text), tensors
    shape = target.shape if job.criterion.reduction == "none" else ()
    graded = [t for t, want in zip(operands, wanted, strict=True) if want and gradient is not None]
    return [
        target.new_empty(shape, dtype=wide(job.steps[-1].dtype)),
        *(torch.empty_like(tensor, dtype=wide(tensor.dtype)) for tensor in graded),
    ]
