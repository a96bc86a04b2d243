"""Trace one module's forward into a graph, inlining the descendants that allow it.

A coarse trace gives a graph that will hold no regions. No recomputation depends on it, so its nodes may also
call functions that do not trace, take a config, and pass records such as a ModelOutput.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx, nn

from fxmem._torch import rewrite as private
from fxmem._utils.bytecode import Variable
from fxmem._utils.privacy import words_of
from fxmem.capture.blocks import is_layer
from fxmem.recipes import Assumptions
from fxmem.rewrite.state.arg_spec import Layout, build, layout_of, leaves, map_leaves, tensors_in
from fxmem.rewrite.state.bytecode_refs import References, class_references
from fxmem.rewrite.state.hooks import has_global_hooks
from fxmem.rewrite.state.rng import Draws, global_sources
from fxmem.rewrite.state.snapshots import Snapshot
from fxmem.rewrite.tracer import huggingface, text_guards
from fxmem.rewrite.tracer.fingerprint import fingerprint
from fxmem.rewrite.tracer.graph_builder import Fragility, GraphBuilder
from fxmem.rewrite.tracer.guards import ROOT, Ambient, Guards, runs_own_code
from fxmem.rewrite.tracer.helper_functions import variables_of
from fxmem.rewrite.tracer.module_proxy import ModuleProxy, Reader, subject_of
from fxmem.rewrite.tracer.proxy import Tensor, Untraceable
from fxmem.rewrite.tracer.reachable_values import Reach
from fxmem.rewrite.tracer.reorder_gated import Move, Reordering, are_plain
from fxmem.rewrite.tracer.side_effects import Watcher

_MOST_STEPS = 2000
_MOST_LEAVES = 4  # each doubles the number of runs
COARSE = "*"  # among an `Assumptions.opaque`, marks a coarse trace
_ADAPTERS_FIRST = "*adapters first"  # there, marks a graph whose steps were moved past adapters
# With no example to prove a trace against, code may not ask what kind of thing it holds.
_INSPECTIONS = frozenset({"isinstance", "type", "is_tensor", "hasattr", "callable"})


@dataclass(eq=False, slots=True)
class Traced:
    """A traced forward graph, and the conditions under which it does what the module's own forward does."""

    cls: type
    graph: fx.Graph
    texts: list[str]
    assumptions: Assumptions
    inlined: frozenset[str]
    fragility: Fragility
    fingerprint: str
    guard: Callable[..., bool]  # of the module, and whether to check the precautions too
    has_same_code: Callable[[nn.Module], bool]  # the guard without training flags and hooks
    surroundings: Snapshot  # the globals and closures that the code names
    ambient: Ambient
    swaps: tuple[Move, ...]  # how its order differs from that of the module's own forward
    # Another layout that it serves, in which a tensor is passed twice, and each placeholder's tensor there.
    shared: tuple[Layout, tuple[int, ...]] | None = None

    def inputs_of(self, arguments: Any) -> list[torch.Tensor] | None:
        """Return a tensor for each placeholder, if the other arguments are those of the example."""
        tensors: list[torch.Tensor] = []
        layout = layout_of(arguments, tensors)
        if self.shared is not None and layout == self.shared[0]:
            return [tensors[index] for index in self.shared[1]]
        return tensors if layout == self.assumptions.layout else None

    def fits(self, module: nn.Module) -> bool:
        return type(module) is self.cls and self.has_same_code(module)


class Example(Protocol):
    """The real call that a trace follows."""

    tensors: list[torch.Tensor]
    result: Any  # set to what the trace returns

    def result_of(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...

    def end_step(self, reads: list[torch.Tensor]) -> None: ...


class Refusal(Exception):
    """A trace failed in `culprit`, an inlined descendant or a helper; if None, in the module's own code."""

    def __init__(self, reason: str, culprit: Any) -> None:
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


def unshared(module: nn.Module, traced: Traced) -> Traced:
    """Give each argument its own placeholder, though the example passed one tensor twice, as in
    `labels=input_ids`. The trace stays as it is if that sharing shapes its graph."""
    assumptions, sources = traced.assumptions, itertools.count()
    with contextlib.suppress(Refusal, ValueError):
        numbers = build(assumptions.layout, lambda: torch.empty(next(sources), device="meta"))
        order = tuple(map(len, tensors_in(numbers)))
        if len(set(order)) == len(order) or assumptions.shapes is None:
            return traced
        apart = map_leaves(lambda leaf: leaf[:] if isinstance(leaf, torch.Tensor) else leaf, numbers)
        shapes = tuple(assumptions.shapes[index] for index in order)
        asked = dataclasses.replace(assumptions, layout=layout_of(apart, []), shapes=shapes)
        again = _replay(module, asked, traced.cls)
        merged, firsts = copy.deepcopy(again.graph), dict[int, fx.Node]()
        for index, node in zip(order, merged.find_nodes(op="placeholder"), strict=True):
            node.target = f"input_{index}"
            if firsts.setdefault(index, node) is not node:
                node.replace_all_uses_with(firsts[index])
                merged.erase_node(node)
        if fingerprint(merged) == traced.fingerprint:
            return dataclasses.replace(again, shared=(assumptions.layout, order))
    return traced


def _replay(module: nn.Module, assumptions: Assumptions, cls: type | None) -> Traced:
    builder = GraphBuilder(
        dict(assumptions.answers), assumptions.shapes is None, COARSE in assumptions.opaque
    )
    opaque = set(assumptions.opaque)
    tracer = _Tracer(builder, lambda path, _: path in opaque, None, is_new=False)
    return tracer.run(module, cls or type(module), assumptions.layout, assumptions.shapes)


def trace(
    module: nn.Module,
    layout: Layout,
    called: Collection[int],
    example: Example | None = None,
    coarse: bool = False,
) -> Traced:
    """Trace a module; the descendants and helper functions whose ids are in `called` stay calls."""

    def is_opaque(_: str, child: Any) -> bool:
        if id(child) in called or not isinstance(child, nn.Module):
            return id(child) in called
        special = private.has_hooks(child) or (
            not runs_own_code(child) if coarse else "forward" in vars(child)
        )
        special = special or type(child).__call__ is not nn.Module.__call__
        return special or (example is None and type(child).forward is not nn.Sequential.forward)

    shapes = None if example is None else tuple(tuple(tensor.shape) for tensor in example.tensors)
    builder = GraphBuilder({}, assumes_tensors=True) if example is None else GraphBuilder(None, coarse=coarse)
    return _Tracer(builder, is_opaque, example, is_new=True).run(module, type(module), layout, shapes)


class _Tracer:
    def __init__(
        self,
        builder: GraphBuilder,
        is_opaque: Callable[[str, Any], bool],
        example: Example | None,
        is_new: bool,
    ) -> None:
        self._builder, self._is_opaque, self._example = builder, is_opaque, example
        self._guards, self._is_new = Guards(), is_new
        self._reach = Reach(builder, self._meet)
        self._watcher = Watcher(builder, self._reach)
        self._stack: list[Any] = []  # the inlined modules and helper functions that are running
        self._leaf_variables: list[Variable] = []
        self._namespaces: set[frozenset[tuple[int, str]]] = set()
        self._inlined: set[str] = set()
        self._opaque: dict[str, None] = {COARSE: None} if builder.coarse else {}
        self._met: dict[References, Snapshot] = {}
        self._draws = Draws(global_sources((), beyond_torch=True)[1:])
        builder.on_step, builder.tracer_code = self._end_step, _Tracer.run.__code__

    def run(self, module: nn.Module, cls: Any, layout: Layout, shapes: Any) -> Traced:
        builder, forward = self._builder, functools.partial(self._run_forward, module, cls, layout)
        is_new = self._example is not None
        if builder.coarse:  # its code may build a loss module and call it, which leaves no `call_module`
            self._guards.require(f"not {self._guards.constant(has_global_hooks)}()", passing=True)
        try:
            result = forward()
            graph, texts, answers = builder.graph, builder.texts, builder.answers
            fragility = builder.fragility
            if self._example is not None:
                self._example.result, self._example = result, None
            self._check_leaves(forward)
        except (Untraceable, Exception) as error:
            self._undo_effects()
            reason = str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
            raise Refusal(reason, self._stack[-1] if self._stack else None) from None
        swaps = () if builder.coarse else self._reorder(module, graph, texts, is_new)
        assumptions = Assumptions(layout, shapes, tuple(answers.items()), tuple(self._opaque))
        return Traced(
            cls,
            graph,
            texts,
            assumptions,
            frozenset(self._inlined),
            fragility,
            fingerprint(graph),
            self._guards.compile(with_passing=True),
            self._guards.compile(with_passing=False),
            Snapshot(self._met, copy_small=False),
            self._reach.ambient,
            swaps,
        )

    def _reorder(
        self, module: nn.Module, graph: fx.Graph, texts: list[str], is_new: bool
    ) -> tuple[Move, ...]:
        """A stored trace keeps the order that its regions are numbered by."""
        order, guards = Reordering(module, graph, texts), self._guards
        order.delay_activations()
        called = (module.get_submodule(str(node.target)) for node in graph.find_nodes(op="call_module"))
        if self._is_opaque(_ADAPTERS_FIRST, None) or (is_new and not any(map(private.has_hooks, called))):
            order.delay_past_adapters()
        if order.layers:
            self._opaque[_ADAPTERS_FIRST] = None
            layers = guards.constant(tuple(order.layers.items()))
            guards.require(f"{guards.constant(are_plain)}({ROOT}, {layers})", passing=True)
        return tuple(order.moves)

    def _run_forward(self, module: nn.Module, cls: Any, layout: Layout) -> Any:
        builder = self._builder
        reader = self._reader = Reader(
            builder, self._guards, self._reach, self._call_module, self._call_helper
        )
        examples = iter(self._example.tensors if self._example else ())
        names = (f"input_{index}" for index in range(1 << 30))
        args, kwargs = build(
            layout,
            lambda: builder.source("placeholder", next(names), next(examples, None)),
            text_guards.make_proxy,
        )
        self._meet_class(cls)
        self._reach.admit(cls)
        with builder, self._watcher.watching():
            result = reader.method(cls.forward)(reader.module_proxy(module, ROOT, ""), *args, **kwargs)
            reader.finish()
            self._reach.finish()
            self._check_effects()
            return builder.finish(result)

    def _check_leaves(self, forward: Callable[[], Any]) -> None:
        """No proxy sees `is None`. So trace again with None from each subset of the leaf functions, and
        require the same graph. The guards grow by what those runs read."""
        builder = self._builder
        graph, answers, nodes = builder.graph, builder.answers, builder.leaves
        if any(map(self._reach.reads, self._leaf_variables)):
            raise Untraceable("it reads a variable that a helper function, which does not trace, may set")
        if len(nodes) > _MOST_LEAVES:
            raise Untraceable(f"it calls more than {_MOST_LEAVES} helper functions that do not trace")
        for count in range(1, len(nodes) + 1):
            for nones in itertools.combinations(range(len(nodes)), count):
                builder.start(answers, nones)
                try:
                    forward()
                except (AttributeError, TypeError) as error:
                    if "NoneType" not in str(error):
                        raise
                    self._stack.clear()  # the module's own forward would fail as well
                    continue
                if fingerprint(builder.graph) != fingerprint(graph, [nodes[index] for index in nones]):
                    raise Untraceable("it asks whether a helper function, which does not trace, gave None")

    def _call_helper(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Trace through a function, or make it a leaf: a node that runs it for real in every call."""
        builder, given = self._builder, (*args, *kwargs.values())
        if not any(type(item) is Tensor for item in leaves(given)):
            return function(*args, **kwargs)
        if huggingface.is_leaf(function):
            add = builder.leaf if huggingface.builds_mask(function) else builder.operation
            named = {name: self._reader.argument(item) for name, item in kwargs.items()}
            return add(function, tuple(map(self._reader.argument, args)), named)
        name = f"{function.__module__}.{function.__qualname__}()"
        if self._is_opaque(name, function):
            with builder.running():
                variables = variables_of(function)
            if variables is None or any(isinstance(item, (list, dict)) for item in given):
                raise Untraceable(f"`{function.__name__}` does not trace, and may change what it can reach")
            self._opaque[name], builder.sizes_vary = None, True
            self._leaf_variables += variables
            return builder.leaf(function, args, kwargs)
        self._check_effects()
        self._stack.append(function)
        result = function(*args, **kwargs)
        self._check_effects()
        self._stack.pop()
        return result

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
            self._reader.called += [path] * self._is_new
            builder.check_context()
            if type(result) is not Tensor:
                self._guards.precaution = True
                _ = module_proxy.training  # what a module returns often depends on it
                self._guards.precaution = False
                if builder.coarse:
                    self._guard_result_flags(module, subject.variable, kwargs)
            elif not builder.assumes_tensors:
                return builder.expect_tensor(result)
            return result

        guards, name = self._guards, subject.variable
        guards.require(f"type({name}) is {guards.constant(type(module))}")
        guards.require(f"type({name}).forward is {guards.constant(type(module).forward)}")
        hooks = " or ".join(f"{name}.{key}" for key in private.CALL_HOOKS)
        own = f"'forward' not in {name}.__dict__"
        own = f"{guards.constant(runs_own_code)}({name})" if builder.coarse else own
        guards.require(f"not ({hooks}) and {own}", passing=True)
        self._check_effects()
        outer_scope, builder.scope = builder.scope, path
        self._stack.append(module)
        self._inlined.add(path)
        self._meet_class(type(module))
        result = self._reader.method(type(module).forward)(module_proxy, *args, **kwargs)
        self._check_effects()
        self._stack.pop()
        builder.scope = outer_scope
        return result

    def _guard_result_flags(self, child: nn.Module, variable: str, kwargs: dict[str, Any]) -> None:
        """A runtime assert would notice other fields in a child's result only when it is too late."""
        passed = tuple(name for name, value in kwargs.items() if value is not None)
        with self._builder.running():
            config = getattr(child, "config", None)
        if huggingface.is_config(config):
            flags = self._builder.ask(lambda: huggingface.result_flags(child, passed))
            read = f"{self._guards.constant(huggingface.result_flags)}({variable}, {passed!r})"
            self._guards.require(f"hasattr({variable}, 'config') and {read} == {flags!r}", passing=True)

    def _meet_class(self, cls: Any) -> None:
        """A coarse trace meets each function as it starts, and so leaves out what leaf functions name."""
        if not self._builder.coarse:
            self._meet(class_references(cls))

    def _end_step(self) -> None:
        if len(self._builder.texts) > _MOST_STEPS:
            raise Untraceable(f"it has more than {_MOST_STEPS} operations")
        if self._example is not None:
            self._example.end_step(self._builder.examples[-1])

    def _meet(self, code: References) -> None:
        """Take note of code that is about to run."""
        if code in self._met or not code or (self._builder.coarse and self._is_known(code)):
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

    def _is_known(self, code: References) -> bool:
        """Each further run of a coarse trace meets the same namespaces, and every call compares them all."""
        if code.names or code.values or code.callees:
            return False
        key = frozenset((id(variable.owner), variable.name) for variable in code.variables)
        known = key in self._namespaces
        self._namespaces.add(key)
        return known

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
