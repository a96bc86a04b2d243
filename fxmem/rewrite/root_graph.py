"""The graph of a transformed model itself: its traced forward, with nodes for what the rewrite adds to it."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx, nn

from fxmem._torch import rewrite as private
from fxmem._torch.fx_names import KEYWORD, placeholder
from fxmem.recipes import Recipe
from fxmem.rewrite.codegen import copy_graph, is_region
from fxmem.rewrite.forwards import Forward, positional_names
from fxmem.rewrite.techniques import kv_cache, mixed_precision, techniques_of
from fxmem.rewrite.techniques.base import LABELS, Label, label
from fxmem.rewrite.tracer.runtime_asserts import node_target

_HANDLE = "fxmem_model"
_PRINTABLE = (type(None), bool, int, float, str)


@label
def checkpoint_in(model: nn.Module, path: str, what: str) -> None:
    """A label: the module at `path` has a checkpoint region, which applies whenever it is called."""


@node_target
def check_guards(model: Any, *inputs: Any) -> None:
    """Raise if the model's own forward might now do something else than was traced."""
    model.fxmem_forward.check_guards(model.fxmem_as_traced(), inputs)


@node_target
def call_forward(model: Any, args: Any, kwargs: Any, more: Any) -> Any:
    """Run the model's forward with its regions. Arguments that are at their defaults are not passed."""
    parameters = inspect.signature(model.forward).parameters if kwargs else {}
    given = {key: value for key, value in kwargs.items() if not _is_same(value, parameters[key].default)}
    return model.fxmem_forward(*args, **given, **dict(more))  # fx.Interpreter gives `**more` as a list


@node_target
def call_model(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return model.forward(*args, **kwargs)


@node_target
def run_with_casts(
    model: nn.Module, dtype: torch.dtype, cache_casts: bool, *inputs: Any, exits: ExitStack | None = None
) -> tuple[Any, ...]:
    """Turn the casts on until `cast_back`. The inputs pass through, so that no pass moves work above it."""
    casts = mixed_precision.casting(dtype, cache_casts, model)
    next(casts)
    if exits is not None:
        exits.callback(casts.close)
    return casts, *inputs


@node_target
def cast_back(model: nn.Module, dtype: torch.dtype, casts: Generator[None, None, None], output: Any) -> Any:
    casts.close()
    return mixed_precision.cast_back(output, dtype, model)


@node_target
def unfilled_cache(model: Any, has_labels: bool, output: Any) -> Any:
    """Put a cache that raises where the model's own forward would have returned one."""
    would_fill = model.fxmem_forward.wrapper(kv_cache.CacheSwitch).would_fill(model, has_labels)
    return kv_cache.with_unfilled_cache(output) if would_fill else output


class Handle(nn.Module):
    """Leads a graph to its model, for which fx has no kind of node.

    A pass that builds a new GraphModule makes this a child of it. The new one thereby has the weights that
    only regions use. No attribute leads to the model, or `delete_all_unused_submodules` would gut it.
    """

    model = None

    def __init__(self, model: nn.Module, called: Collection[nn.Module] = ()) -> None:
        super().__init__()
        private.children(self)["model"] = model
        self.called = tuple(called)  # passes look these up under the names that the graph calls them by

    def get(self) -> nn.Module:
        return private.children(self)["model"]

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Any:
        return super().named_modules({*(memo or ()), *self.called}, prefix, remove_duplicate)


def is_flat(root: Forward) -> bool:
    """Can the root's traced forward stand in the graph node for node?"""
    return root.generated is not None and root.is_bare


def why_not_flat(root: Forward) -> str:
    if root.generated is not None:
        return "The forward runs inside a region or another technique. Its graph is named ':forward'."
    return (
        "The forward has no traced graph: there was no example input, or the 'fxmem' logger gave the reason\n"
        "at level DEBUG."
    )


def write_root_graph(graph: fx.Graph, model: nn.Module, root: Forward, recipe: Recipe) -> None:
    """Fill an empty graph with all but the labels."""
    generated = root.generated if is_flat(root) else None
    if generated is None:
        inputs = _signature_placeholders(graph, model)
    else:
        inputs = [placeholder(graph, name) for name in _tensor_names(root)]
    itself, values, casting = model_node(graph), inputs, mixed_precision.Casts.of(recipe)
    if generated is not None:
        graph.call_function(check_guards, (itself, *inputs))
    if casting is not None:
        opened = graph.call_function(run_with_casts, (itself, casting.dtype, not recipe.regions, *inputs))
        casts, *values = (
            graph.create_node("call_function", operator.getitem, (opened, index), name=name)
            for index, name in enumerate(["casts", *(node.name for node in inputs)])
        )
    if generated is None:
        output = graph.call_function(call_forward, (itself, *_arranged(inputs, values)))
    else:
        known = dict(zip(generated.graph.find_nodes(op="placeholder"), (itself, *values), strict=True))
        output = copy_graph(generated.graph, graph, known)
        if root.wrapper(kv_cache.CacheSwitch) is not None:
            has_labels = "labels" in {node.meta[KEYWORD] for node in inputs}
            output = graph.call_function(unfilled_cache, (itself, has_labels, output))
    if casting is not None:
        output = graph.call_function(cast_back, (itself, casting.dtype, casts, output))
    graph.output(output)


def find_model_node(graph: fx.Graph) -> fx.Node | None:
    return next(filter(_is_model_node, _handle_users(graph)), None)


def _handle_users(graph: fx.Graph) -> list[fx.Node]:
    """A partitioner may have moved the call of `get` into a submodule, which then takes the handle."""
    return [user for node in graph.find_nodes(op="get_attr") if node.target == _HANDLE for user in node.users]


def _is_model_node(user: fx.Node) -> bool:
    return (user.op, user.target) == ("call_method", "get")


def model_node(graph: fx.Graph) -> fx.Node:
    """Return the node whose value is the model, and add it at the insertion point if there is none."""
    return find_model_node(graph) or graph.create_node(
        "call_method", "get", (graph.create_node("get_attr", _HANDLE),), name="model"
    )


def reaches_any_child(graph: fx.Graph) -> bool:
    """Does the graph hand the model to code that it does not show?"""
    harmless = (*LABELS, check_guards, run_with_casts, cast_back, unfilled_cache)
    users = (
        user for node in _handle_users(graph) for user in (node.users if _is_model_node(node) else [node])
    )
    return any(user.target not in harmless and not is_region(user.target) for user in users)


def labels_of(model: nn.Module, root: Forward, recipe: Recipe) -> Iterator[Label]:
    """Yield a label for each part of the recipe that is no node of the graph."""
    for region in recipe.regions:
        forward = forward_at(model, root, region.module)
        if forward is not None and not region.offload and (region.module or not is_flat(root)):
            what = "the whole call"
            if region.nodes is not None and forward.generated is not None:
                texts = forward.generated.traced.texts
                what = f"{texts[region.nodes[0]]} ... {texts[region.nodes[1] - 1]}"
            yield checkpoint_in, (region.module, what), {}
    for technique in techniques_of(recipe):
        yield from technique.labels()


def forward_at(model: nn.Module, root: Forward, path: str) -> Forward | None:
    try:
        forward = vars(model.get_submodule(path)).get("forward") if path else root
    except AttributeError:  # the user has removed it since
        return None
    return forward if isinstance(forward, Forward) else None


def bind_to_model(graph: fx.Graph) -> bool:
    """Make a copy of the graph take the model and an ExitStack first, for the model's own calls.

    Return whether it has casts.
    """
    with graph.inserting_before(None):
        exits = graph.placeholder("exits")
        exits.target = exits.name
    with graph.inserting_before(exits):
        module = graph.placeholder("self")
    while (itself := find_model_node(graph)) is not None:
        handle = itself.all_input_nodes[0]
        itself.replace_all_uses_with(module)
        graph.erase_node(itself)
        if not handle.users:
            graph.erase_node(handle)
    for node in graph.find_nodes(op="call_function", target=unfilled_cache):  # the call's switch knows better
        node.target, node.args = operator.getitem, (node.args, -1)
    casts = graph.find_nodes(op="call_function", target=run_with_casts)
    for node in casts:
        node.update_kwarg("exits", exits)
    return bool(casts)


def add_to_trace(model: Any, root: Forward, graph: fx.Graph, args: Any, kwargs: Any) -> Any:
    """Answer a call from `fx.symbolic_trace` with the graph's nodes, or with one node if they do not fit."""
    tracer: Any = next(value.tracer for value in (*args, *kwargs.values()) if isinstance(value, fx.Proxy))
    prefix = f"{tracer.path_of_module(model)}.".lstrip(".")
    plain = ("tuple", ("tuple", *[("tensor",)] * len(args)), ("dict", ()))
    fits = root.generated is not None and root.generated.traced.assumptions.layout == plain
    if kwargs or not (fits and is_flat(root)) or len(graph.find_nodes(op="placeholder")) != len(args):
        handle = tracer.create_proxy("get_attr", f"{prefix}fxmem_whole_model", (), {})
        return tracer.create_proxy("call_function", call_model, (handle.get(), args, kwargs), {})
    values = dict(zip(graph.find_nodes(op="placeholder"), args, strict=True))
    *nodes, output = graph.nodes
    for node in nodes:
        if node not in values:
            target = f"{prefix}{node.target}" if node.op in ("get_attr", "call_module") else node.target
            arguments: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = tracer.create_proxy(node.op, target, *arguments)
    return fx.map_arg(output.args[0], values.__getitem__)


def _tensor_names(root: Forward) -> Iterator[str]:
    """Name each tensor of the example after the argument that it is, or is part of."""
    assert root.generated is not None
    _, (_, *args), (_, keywords, *values) = root.generated.traced.assumptions.layout
    names = itertools.chain(positional_names(root.own), itertools.repeat("arg"))
    for name, layout in (*zip(names, args, strict=False), *zip(keywords, values, strict=True)):
        yield from [name] if layout == ("tensor",) else (f"{name}_{n}" for n in range(_tensors_in(layout)))


def _tensors_in(layout: Any) -> int:
    parts = {"tuple": 1, "list": 1, "dict": 2, "returns": 2, "keyed": 3}
    return sum(map(_tensors_in, layout[parts[layout[0]] :])) if layout[0] in parts else layout[0] == "tensor"


def _signature_placeholders(graph: fx.Graph, model: nn.Module) -> list[fx.Node]:
    """Add the forward's own parameters, or `*args` and `**kwargs` if fx could not print them."""

    def is_printable(p: inspect.Parameter) -> bool:
        is_required = p.default is p.empty and p.kind in (p.POSITIONAL_OR_KEYWORD, p.VAR_KEYWORD)
        return is_required or (type(p.default) in _PRINTABLE and p.kind is not p.POSITIONAL_ONLY)

    parameters = inspect.signature(model.forward).parameters.values()
    if not all(map(is_printable, parameters)):
        return [graph.placeholder("*args"), graph.placeholder("**kwargs")]
    add = functools.partial(placeholder, graph)
    return [
        graph.placeholder("**kwargs") if p.kind is p.VAR_KEYWORD else add(p.name, p.default)
        for p in parameters
    ]


def _arranged(inputs: list[fx.Node], values: list[fx.Node]) -> tuple[Any, Any, Any]:
    """Return the last three arguments of `call_forward`."""
    pairs = list(zip(inputs, values, strict=True))
    starred = {node.target: value for node, value in pairs if KEYWORD not in node.meta}
    required = tuple(value for node, value in pairs if KEYWORD in node.meta and not node.args)
    optional = {node.meta[KEYWORD]: value for node, value in pairs if node.args}
    return starred.get("*args", required), optional, starred.get("**kwargs", {})


def _is_same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default
