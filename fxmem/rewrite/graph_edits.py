"""Hand out the graphs of a transformed model, and make edits to them take effect.

Identical modules share their generated code, so each gets a copy of its graph. Until `recompile` finds a copy
changed, the module runs as before, with its own forward to fall back on.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from fxmem._torch import rewrite as private
from fxmem._torch.fx_names import KEYWORD, codegen_of
from fxmem.errors import RewriteError
from fxmem.graph import is_within
from fxmem.recipes import Recipe
from fxmem.rewrite import codegen, root_graph
from fxmem.rewrite.forwards import Forward
from fxmem.rewrite.graph_data import KEPT, from_data, pickle_plain_modules, refuse_call, to_data
from fxmem.rewrite.structural_copy import STATE
from fxmem.rewrite.techniques.base import LABELS, Label

_IN_PLACE = {operator.setitem, *(getattr(operator, f"i{name}") for name in ("add", "sub", "mul", "truediv"))}


class ModuleGraph(fx.Graph):
    """A graph that knows more side effects than fx does, and does not keep its module alive."""

    _owner: Callable[[], Any] = staticmethod(lambda: None)

    @property
    def owning_module(self) -> Any:
        return self._owner()

    @owning_module.setter
    def owning_module(self, module: Any) -> None:
        self._owner = (lambda: None) if module is None else weakref.ref(module)

    def eliminate_dead_code(self, is_impure_node: Callable[[fx.Node], bool] | None = None) -> bool:
        return super().eliminate_dead_code(is_impure_node or self._is_impure)

    def _is_impure(self, node: fx.Node) -> bool:
        if node.meta.get(KEPT) or codegen.is_region(node.target):
            return True
        if node.op in ("call_function", "call_method"):
            name = getattr(node.target, "__name__", str(node.target))
            is_in_place = name.endswith("_") and name not in ("and_", "or_") and not name.endswith("__")
            if is_in_place or node.target in _IN_PLACE or "out" in node.kwargs:
                return True
        return (node.op != "call_module" or self.owning_module is not None) and node.is_impure()


@dataclass(eq=False, slots=True)
class _Copy:
    """A graph in the user's hands, and what it held when it was last compiled."""

    graph: fx.Graph
    compiled: Any = None
    labels: list[Label] = field(default_factory=list)

    def is_changed(self) -> bool:
        return _contents(self.graph) != self.compiled

    def remember(self, owner: nn.Module) -> None:
        for graph in codegen.graphs_in(self.graph):
            graph.owning_module = owner  # type: ignore[assignment]
        self.compiled = _contents(self.graph)
        self.labels = [_label(node) for node in self.graph.nodes if node.target in LABELS]


@dataclass(frozen=True, slots=True)
class EditedRoot:
    """An edited root graph, which is all that a call of the model runs."""

    graph: fx.Graph
    run: Callable[..., Any]  # of the model, an ExitStack and the inputs
    has_casts: bool
    keywords: dict[str, str] | None  # its name for each argument; None: it takes the example's tensors

    def __call__(self, model: nn.Module, root: Forward, args: Any, kwargs: Any) -> Any:
        if self.keywords is not None:
            return self._run(model, *args, **{self.keywords.get(key, key): v for key, v in kwargs.items()})
        run = functools.partial(root.run_edited, self._run, model)
        return root.wrapped(run, model, is_edited=True)(args, kwargs)

    def _run(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.has_casts:
            return _run_with_exits(self.run, model, args, kwargs)
        return self.run(model, None, *args, **kwargs)


@private.uncompiled  # the compiler cannot follow a context that one node opens and another closes
def _run_with_exits(run: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
    with ExitStack() as exits:
        return run(model, exits, *args, **kwargs)


@dataclass(eq=False, slots=True)
class Graphs:
    """The graphs of one model. It is given the model in each call, since it must not keep that alive."""

    forward: Forward
    recipe: Recipe
    edited: EditedRoot | None = None
    # For the guards: the children that some modules had before fx's methods added or deleted one.
    traced_children: dict[str, dict[str, Any]] = field(default_factory=dict)
    _root: _Copy | None = None
    _root_code: str = ""
    _inner: dict[Forward, _Copy] = field(default_factory=dict)

    def root(self, model: nn.Module) -> fx.Graph:
        if self._root is None:
            pickle_plain_modules()
            graph = ModuleGraph()
            if self.edited is None:
                root_graph.write_root_graph(graph, model, self.forward, self.recipe)
                self._restore_labels(model, graph)
                _keep_unused(graph)
            else:
                codegen.copy_graph(self.edited.graph, graph)
            self._root, self._root_code = _Copy(graph), codegen.listing(graph)
            self._root.remember(model)
        return self._root.graph

    def named(self, model: nn.Module) -> Iterator[tuple[str, fx.Graph]]:
        yield from _with_regions("", self.root(model))
        for path, forward, generated in self._generated(model):
            if forward not in self._inner:
                graph = ModuleGraph()
                codegen.copy_graph(generated.graph, graph)
                if not generated.is_edited:
                    _keep_unused(graph)
                self._inner[forward] = _Copy(graph)
                self._inner[forward].remember(model.get_submodule(path))
            yield from _with_regions(path or ":forward", self._inner[forward].graph)

    def code(self, model: nn.Module, **verbose: Any) -> str:
        """Return the root's code, then each distinct generated forward with the modules that run it."""
        graph = self.root(model)
        code = codegen.listing(graph, verbose=True, **verbose) if verbose else self._root_code
        if graph.find_nodes(op="call_function", target=root_graph.call_forward):
            code = (
                "".join(f"# {line}\n" for line in root_graph.why_not_flat(self.forward).splitlines()) + code
            )
        users: dict[str, list[str]] = {}
        for path, _, generated in self._generated(model):
            users.setdefault(generated.listing, []).append(repr(path) if path else "the model")
        parts = [f"# The generated forward of {', '.join(paths)}\n{text}" for text, paths in users.items()]
        return "\n\n\n".join([code, *parts]) + "\n"

    def recompile(self, model: nn.Module) -> None:
        """Make all changed graphs run, or raise and make none."""
        if self._root is None:
            return
        inner = [(forward, copy) for forward, copy in self._inner.items() if copy.is_changed()]
        restored = self._restore_labels(model, self._root.graph)
        if lost := [label for label in restored if label in self._root.labels]:
            raise RewriteError(
                f"The node `{lost[0][0].__name__}` for {lost[0][1][0]!r} is a label: that module applies it "
                "whenever it is called. The label is back, and no edit has taken effect yet. For other "
                "regions, transform the original again."
            )
        edited = self._compiled_root(model, self._root.graph) if self._root.is_changed() else None
        compiled = [_compiled(forward, copy.graph) for forward, copy in inner]
        for (forward, copy), generated in zip(inner, compiled, strict=True):
            forward.generated = generated
            codegen.recompile_regions(copy.graph)
            copy.remember(forward.module())  # type: ignore[arg-type]
        if edited is not None:
            codegen.recompile_regions(self._root.graph)
            self.edited = edited
        self._root_code = codegen.listing(self._root.graph)
        self._root.remember(model)
        if edited is not None or inner:
            vars(model)["plan"] = None

    def assign(self, model: nn.Module, graph: fx.Graph) -> None:
        """Put another graph in the root's place, and recompile."""
        self.root(model)
        assert self._root is not None
        before, owner = self._root.graph, graph.owning_module
        self._root.graph = graph
        try:
            _lint(graph, model)
            self._restore_labels(model, graph)
            self.recompile(model)
        except BaseException:
            self._root.graph, graph.owning_module = before, owner
            raise

    def is_root_changed(self) -> bool:
        return self.edited is not None or (self._root is not None and self._root.is_changed())

    def uses(self, model: nn.Module, path: str) -> bool:
        """Would the root graph, as it is now, miss the module at this path?"""
        return _reaches(self.root(model), path)

    def change_children(self, model: nn.Module, target: str, change: Callable[[], bool]) -> bool:
        """Add, replace or delete a descendant. If the model's own forward would then do something else than
        the graph, as that of a Sequential would, the graph runs from now on."""
        generated = self.forward.generated
        if generated is None or not root_graph.is_flat(self.forward):
            return change()
        modules = dict(model.named_modules(remove_duplicate=False))
        parent = max((path for path in modules if path != target and is_within(target, path)), key=len)
        children, held = dict(private.children(modules[parent])), generated.traced.has_same_code
        was_as_traced, is_done = held(self.as_traced(model)), change()
        if was_as_traced and not held(self.as_traced(model)):
            self.traced_children.setdefault(parent, children)
            self.pin(model)
        return is_done

    def pin(self, model: nn.Module) -> None:
        """Give up the fallback, without compiling edits that may be half done."""
        if self.edited is None:
            untouched = Graphs(self.forward, self.recipe).root(model)
            self.edited, vars(model)["plan"] = self._compiled_root(model, untouched), None

    def save_edits(self, model: nn.Module) -> dict[str, Any]:
        """Return the edits that have taken effect. A child that the model still has is stored as None."""
        forwards = {path: to_data(made.graph) for path, _, made in self._generated(model) if made.is_edited}
        edits: dict[str, Any] = {"forwards": forwards} if forwards else {}
        if self.edited is not None:
            now = dict(model.named_modules(remove_duplicate=False))
            edits.update(root=to_data(self.edited.graph), is_flat=root_graph.is_flat(self.forward))
            edits["children"] = {
                parent: {name: None if now.get(_join(parent, name)) is c else c for name, c in had.items()}
                for parent, had in self.traced_children.items()
            }
        return edits

    def load_edits(self, model: nn.Module, edits: dict[str, Any]) -> None:
        for path, data in edits.get("forwards", {}).items():
            forward = root_graph.forward_at(model, self.forward, path)
            if data is None or forward is None or forward.generated is None:
                model.register_forward_pre_hook(refuse_call)
            else:
                forward.generated = forward.generated.edited(from_data(data))
        if "root" in edits:
            if edits["root"] is None or edits["is_flat"] != root_graph.is_flat(self.forward):
                model.register_forward_pre_hook(refuse_call)
            else:
                self.edited = self._compiled_root(model, from_data(edits["root"]))

    def as_traced(self, module: Any, path: str = "") -> nn.Module:
        """Return the module, or a shallow copy with the children that its guards were made for."""
        if not any(is_within(changed, path) for changed in self.traced_children):
            return module
        children = self.traced_children.get(path, private.children(module))
        twin = object.__new__(type(module))
        vars(twin).update({key: value for key, value in vars(module).items() if key != STATE})
        vars(twin)[private.CHILDREN] = {
            name: self.as_traced(child, _join(path, name)) for name, child in children.items()
        }
        return twin

    def _generated(self, model: nn.Module) -> Iterator[tuple[str, Forward, codegen.Generated]]:
        """Yield the generated forwards that the root graph does not hold."""
        for path, module in model.named_modules():
            forward = vars(module).get("forward") if path else self.forward
            is_apart = isinstance(forward, Forward) and (path or not root_graph.is_flat(forward))
            if is_apart and forward.generated is not None:
                yield path, forward, forward.generated

    def _restore_labels(self, model: nn.Module, graph: fx.Graph) -> list[Label]:
        """Make the labels say what is so, and return those that were missing."""
        labels = root_graph.labels_of(model, self.forward, self.recipe)
        missing = [label for label in labels if _reaches(graph, label[1][0])]
        for node in [node for node in graph.nodes if node.target in LABELS]:
            if _label(node) in missing:
                missing.remove(_label(node))
            else:
                graph.erase_node(node)
        if missing:
            with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
                itself = root_graph.model_node(graph)
            with graph.inserting_before(itself.next):
                for target, args, kwargs in missing:
                    graph.call_function(target, (itself, *args), kwargs)
        return missing

    def _compiled_root(self, model: nn.Module, graph: fx.Graph) -> EditedRoot:
        frozen, bound = fx.Graph(), fx.Graph()
        _lint(graph, model)
        codegen.copy_graph(graph, frozen)
        codegen.copy_graph(graph, bound)
        has_casts = root_graph.bind_to_model(bound)
        inputs, generated = graph.find_nodes(op="placeholder"), self.forward.generated
        keywords: dict[str, str] | None = {n.meta[KEYWORD]: n.target for n in inputs if KEYWORD in n.meta}
        if generated and root_graph.is_flat(self.forward) and len(inputs) == _arity(generated.graph) - 1:
            keywords = None
        return EditedRoot(frozen, codegen.compile_graph(bound, "forward"), has_casts, keywords)


@contextmanager
def children_as_traced(model: nn.Module, edits: dict[str, Any]) -> Iterator[dict[str, dict[str, Any]]]:
    """Give a loaded model the children that its recipe was made for, and yield them by their parent."""
    now = dict(model.named_modules(remove_duplicate=False))
    traced = {
        parent: {name: now.get(_join(parent, name)) if c is None else c for name, c in had.items()}
        for parent, had in sorted(edits.get("children", {}).items())
    }
    with ExitStack() as undo:
        for parent, children in traced.items():
            attributes = vars(model.get_submodule(parent))
            undo.callback(attributes.__setitem__, private.CHILDREN, attributes[private.CHILDREN])
            attributes[private.CHILDREN] = children
        yield traced


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _compiled(forward: Forward, graph: fx.Graph) -> codegen.Generated:
    generated = forward.generated
    assert generated is not None
    _lint(graph, forward.module())
    if _arity(graph) != _arity(generated.graph):
        raise RewriteError(f"The graph of {forward.name} must keep its placeholders.")
    return generated.edited(graph)


def _lint(graph: fx.Graph, owner: Any) -> None:
    """Check a graph on its own. What it names may be added later, as `replace_pattern` does."""
    for part in codegen.graphs_in(graph):
        if type(codegen_of(part)) is not fx.CodeGen:
            raise RewriteError(
                "A transformed model keeps its signature, so its graphs take no custom CodeGen."
            )
        part.owning_module = None
        try:
            part.lint()
        finally:
            part.owning_module = owner


def _arity(graph: fx.Graph) -> int:
    return len(graph.find_nodes(op="placeholder"))


def _reaches(graph: fx.Graph, path: str) -> bool:
    targets = (node.target for node in codegen.nodes_in(graph) if node.op in ("call_module", "get_attr"))
    related = (is_within(path, str(target)) or is_within(str(target), path) for target in targets)
    return root_graph.reaches_any_child(graph) or any(related)


def _keep_unused(graph: fx.Graph) -> None:
    """Such a node may draw random numbers, update statistics or fire hooks. One that an edit leaves unused
    goes, as in any graph."""
    for node in codegen.nodes_in(graph):
        if not node.users:
            node.meta[KEPT] = True


def _contents(graph: fx.Graph) -> Any:
    """Return what a graph does, apart from its labels and the names of its nodes."""
    numbers = {node: f"%{n}" for n, node in enumerate(x for x in graph.nodes if x.target not in LABELS)}

    def describe(node: fx.Node) -> Any:
        target = _contents(node.target.graph) if codegen.is_region(node.target) else node.target
        return node.op, target, repr(fx.map_arg((node.args, node.kwargs), numbers.get))

    return list(map(describe, numbers)), type(codegen_of(graph)), dict(vars(codegen_of(graph)))


def _label(node: fx.Node) -> Label:
    return node.target, node.args[1:], node.kwargs  # type: ignore[return-value]


def _with_regions(name: str, graph: fx.Graph) -> Iterator[tuple[str, fx.Graph]]:
    yield name, graph
    for node in codegen.nodes_in(graph):
        if codegen.is_region(node.target):
            yield f"{name}:{node.target.__name__}", node.target.graph
