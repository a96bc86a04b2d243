"""Trace one module's forward into a program graph, inlining the descendants that allow it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx, nn

from fxmem._torch import rewrite as private
from fxmem._utils.privacy import words_of
from fxmem.capture.blocks import is_layer
from fxmem.recipes import Assumptions
from fxmem.rewrite.state.arg_spec import Layout, build
from fxmem.rewrite.state.bytecode_refs import References, class_references
from fxmem.rewrite.state.rng import Draws, global_sources
from fxmem.rewrite.state.snapshots import Snapshot
from fxmem.rewrite.tracer import text_guards
from fxmem.rewrite.tracer.graph_builder import STEP, Fragility, GraphBuilder
from fxmem.rewrite.tracer.guards import ROOT, Ambient, Facts
from fxmem.rewrite.tracer.module_proxy import ModuleProxy, Reader, subject_of
from fxmem.rewrite.tracer.proxy import Tensor, Untraceable
from fxmem.rewrite.tracer.reachable_values import Reach
from fxmem.rewrite.tracer.reorder_gated import delay_activations
from fxmem.rewrite.tracer.side_effects import Watcher

_MOST_STEPS = 2000
# With no example to prove a trace against, code may not ask what kind of thing it holds.
_INSPECTIONS = frozenset({"isinstance", "type", "is_tensor", "hasattr", "callable"})


@dataclass(eq=False, slots=True)
class Traced:
    """A program graph, and the conditions under which it does what the module's own forward does."""

    cls: type
    graph: fx.Graph
    texts: list[str]
    assumptions: Assumptions
    inlined: frozenset[str]
    fragility: Fragility
    fingerprint: str
    guard: Callable[[nn.Module], bool]
    has_same_code: Callable[[nn.Module], bool]  # the guard without training flags and hooks
    surroundings: Snapshot  # the globals and closures that the code names
    ambient: Ambient
    swaps: tuple[int, ...]  # the steps that run after the next one in the module's own forward

    def fits(self, module: nn.Module) -> bool:
        return type(module) is self.cls and self.has_same_code(module)


class Example(Protocol):
    """The real call that a trace follows."""

    tensors: list[torch.Tensor]
    result: Any  # set to what the trace returns

    def result_of(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...

    def end_step(self, reads: list[torch.Tensor]) -> None: ...


class Refusal(Exception):
    """A trace failed, in the inlined descendant `culprit` or else in the module's own code."""

    def __init__(self, reason: str, culprit: nn.Module | None) -> None:
        super().__init__(reason)
        self.culprit = culprit


def retrace(module: nn.Module, assumptions: Assumptions, cls: type | None = None) -> Traced:
    """Make a trace again from what it assumed."""
    if assumptions.has_hints:
        assumptions = assumptions.resolved(words_of(module))
    if assumptions.has_guards:
        assumptions = dataclasses.replace(assumptions, layout=text_guards.Guarded(assumptions.layout))
    traced = _replay(module, assumptions, cls)
    with contextlib.suppress(Refusal):  # a recipe of version 1 that needs its text keeps it
        return without_text(module, traced) if text_guards.holds_text(assumptions.layout) else traced
    return traced


def without_text(module: nn.Module, traced: Traced) -> Traced:
    """Return the trace with guards in place of the example's text, or refuse if its graph needs that text."""
    layout = traced.assumptions.layout
    unusual = {name for name in layout[2][1] if not re.fullmatch("[a-z_]+", name)}
    if unusual and not unusual <= words_of(module):
        raise Refusal("the names of its keyword arguments are text from the batch", None)
    if not text_guards.holds_text(layout):
        return traced
    for keeps_words in (False, True):
        asking = text_guards.with_proxies(layout, words_of(module) if keeps_words else ())
        with contextlib.suppress(Refusal):
            again = _replay(module, dataclasses.replace(traced.assumptions, layout=asking), traced.cls)
            if again.fingerprint == traced.fingerprint:
                assumptions = dataclasses.replace(
                    traced.assumptions, layout=text_guards.Guarded(text_guards.as_asked(asking))
                )
                return dataclasses.replace(traced, assumptions=assumptions)
    raise Refusal("it needs text from the batch, which no plan may hold", None)


def _replay(module: nn.Module, assumptions: Assumptions, cls: type | None) -> Traced:
    builder = GraphBuilder(dict(assumptions.answers), assumes_tensors=assumptions.shapes is None)
    opaque = set(assumptions.opaque)
    tracer = _Tracer(builder, lambda path, _: path in opaque, None)
    return tracer.run(module, cls or type(module), assumptions.layout, assumptions.shapes)


def trace(
    module: nn.Module, layout: Layout, called: Collection[int], example: Example | None = None
) -> Traced:
    """Trace a module; the descendants whose ids are in `called` stay calls."""

    def is_opaque(_: str, child: nn.Module) -> bool:
        special = private.has_hooks(child) or "forward" in vars(child) or id(child) in called
        special = special or type(child).__call__ is not nn.Module.__call__
        return special or (example is None and type(child).forward is not nn.Sequential.forward)

    shapes = None if example is None else tuple(tuple(tensor.shape) for tensor in example.tensors)
    builder = GraphBuilder({}, assumes_tensors=True) if example is None else GraphBuilder(None)
    return _Tracer(builder, is_opaque, example).run(module, type(module), layout, shapes)


class _Tracer:
    def __init__(
        self, builder: GraphBuilder, is_opaque: Callable[[str, nn.Module], bool], example: Example | None
    ) -> None:
        self._builder, self._is_opaque, self._example = builder, is_opaque, example
        self._facts = Facts()
        self._reach = Reach(builder, self._meet)
        self._watcher = Watcher(builder, self._reach)
        self._reader = Reader(builder, self._facts, self._reach, self._call_module)
        self._stack: list[nn.Module] = []
        self._inlined: set[str] = set()
        self._opaque: dict[str, None] = {}
        self._met: dict[References, Snapshot] = {}
        self._draws = Draws(global_sources((), beyond_torch=True)[1:])
        builder.on_step, builder.tracer_code = self._end_step, _Tracer.run.__code__

    def run(self, module: nn.Module, cls: Any, layout: Layout, shapes: Any) -> Traced:
        builder = self._builder
        examples = iter(self._example.tensors if self._example else ())
        names = (f"input_{index}" for index in range(1 << 30))
        try:
            args, kwargs = build(
                layout,
                lambda: builder.source("placeholder", next(names), next(examples, None)),
                text_guards.make_proxy,
            )
            self._meet(class_references(cls))
            self._reach.admit(cls)
            with builder, self._watcher.watching():
                result = cls.forward(self._reader.module_proxy(module, ROOT, ""), *args, **kwargs)
                self._reach.finish()
                self._check_effects()
                result = builder.finish(result)
        except (Untraceable, Exception) as error:
            self._undo_effects()
            reason = str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
            raise Refusal(reason, self._stack[-1] if self._stack else None) from None
        if self._example is not None:
            self._example.result = result
        assumptions = Assumptions(layout, shapes, tuple(builder.answers.items()), tuple(self._opaque))
        swaps = delay_activations(module, builder.graph, builder.texts)
        return Traced(
            cls,
            builder.graph,
            builder.texts,
            assumptions,
            frozenset(self._inlined),
            builder.fragility,
            _fingerprint(builder.graph),
            self._facts.compile(with_passing=True),
            self._facts.compile(with_passing=False),
            Snapshot(self._met, copy_small=False),
            self._reach.ambient,
            swaps,
        )

    def _call_module(self, module_proxy: ModuleProxy, args: Any, kwargs: dict[str, Any]) -> Any:
        subject, builder = subject_of(module_proxy), self._builder
        module, path = subject.real, subject.path
        if not path:
            raise Untraceable("it calls itself")
        if is_layer(module) or self._is_opaque(path, module):
            example = self._example
            result = builder.operation(path, args, kwargs, lambda *a, **k: example.result_of(module, *a, **k))  # type: ignore[union-attr]
            if is_layer(module):
                return result
            self._opaque[path] = None
            builder.check_context()
            if type(result) is not Tensor:
                _ = module_proxy.training  # what a module returns often depends on it
            elif not builder.assumes_tensors:
                return builder.expect_tensor(result)
            return result

        facts, name = self._facts, subject.variable
        facts.require(f"type({name}) is {facts.constant(type(module))}")
        facts.require(f"type({name}).forward is {facts.constant(type(module).forward)}")
        hooks = " or ".join(f"{name}.{key}" for key in private.CALL_HOOKS)
        facts.require(f"not ({hooks}) and 'forward' not in {name}.__dict__", passing=True)
        self._check_effects()
        outer_scope, builder.scope = builder.scope, path
        self._stack.append(module)
        self._inlined.add(path)
        self._meet(class_references(type(module)))  # type: ignore[arg-type]
        result = type(module).forward(module_proxy, *args, **kwargs)
        self._check_effects()
        self._stack.pop()
        builder.scope = outer_scope
        return result

    def _end_step(self) -> None:
        if len(self._builder.texts) > _MOST_STEPS:
            raise Untraceable(f"it has more than {_MOST_STEPS} operations")
        if self._example is not None:
            self._example.end_step(self._builder.examples[-1])

    def _meet(self, code: References) -> None:
        """Take note of code that is about to run."""
        if code in self._met or not code:
            return
        if code.tests_dtype_identity:
            raise Untraceable("it compares dtypes with `is`")
        if self._builder.assumes_tensors and (code.tests_identity or code.names & _INSPECTIONS):
            raise Untraceable("it asks what kind of value it has, and there is no example")
        with self._builder.running():
            snapshot = Snapshot([code], copy_small=False)
            if snapshot.hooked or snapshot.watched:
                raise Untraceable("it names a tensor or a hooked module outside itself")
            if snapshot.may_rewind_generators or snapshot.may_advance_an_iterator:
                raise Untraceable("it seeds a random number generator, or takes values from an iterator")
            self._met[code] = snapshot
            self._draws.states += Draws(snapshot.generators).states

    def _check_effects(self) -> None:
        if self._watcher.objection is not None:
            raise Untraceable(self._watcher.objection)
        self._reader.check_containers()
        with self._builder.running():
            if any(snapshot.changed() for snapshot in self._met.values()):
                raise Untraceable("it changes a global or a variable of a closure")
            if self._draws.moved():
                raise Untraceable("it draws random numbers outside torch")

    def _undo_effects(self) -> None:
        for snapshot in reversed(self._met.values()):
            snapshot.restore()
        for source, state in reversed(self._draws.moved()):
            source.set(state)


def _fingerprint(graph: fx.Graph) -> str:
    """Digest what a graph does, with none of the names that fx gives its nodes."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def text(item: Any) -> str:
        if isinstance(item, fx.Node):
            return f"%{numbers[item]}"
        if isinstance(item, slice):
            return f"slice{text((item.start, item.stop, item.step))}"
        if isinstance(item, dict):
            return f"{{{','.join(f'{key}={text(entry)}' for key, entry in sorted(item.items()))}}}"
        if isinstance(item, (tuple, list)):
            return f"({','.join(map(text, item))})"
        return repr(item)

    def line(node: fx.Node) -> str:
        if node.op == "call_function":  # torch's Python functions pass on defaults, which releases add to
            given = {key: value for key, value in node.kwargs.items() if value is not None}
            return f"{node.meta[STEP]} {node.target.__name__} {text(node.args)} {text(given)}"  # type: ignore[union-attr]
        return f"{node.meta[STEP]} {node.op} {node.target} {text(node.args)} {text(node.kwargs)}"

    return hashlib.sha256("\n".join(map(line, graph.nodes)).encode()).hexdigest()[:16]
