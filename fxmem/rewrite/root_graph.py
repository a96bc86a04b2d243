"""The graph and the listing through which a user sees a model's regions and casts."""

from __future__ import annotations

import inspect
from typing import Any

from torch import fx, nn

from fxmem._torch.fx_names import placeholder
from fxmem.recipes import Recipe
from fxmem.rewrite.forwards import Forward
from fxmem.rewrite.techniques import mixed_precision


def checkpoint_in(model: nn.Module, path: str, what: str) -> Any:
    """Return the forward that runs a descendant's region when the model calls that descendant."""
    return model.get_submodule(path).forward


def offload_in(model: nn.Module, path: str, what: str) -> Any:
    """Return the forward that sends what a descendant saves to the host."""
    return model.get_submodule(path).forward


def chunked_loss_in(model: nn.Module, path: str, chunk_rows: int) -> Any:
    """Return the forward of a head whose logits exist only `chunk_rows` rows at a time."""
    return model.get_submodule(path).forward


def call_forward(forward: Any, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def root_graph(model: nn.Module, root: Forward, recipe: Recipe) -> fx.Graph:
    """Return the model's generated program if it has one, else a graph that calls its own forward."""
    graph = fx.Graph()
    program = root.generated.graph if root.generated and not (recipe.cast_dtype or root.whole) else None
    if program is None:
        args, kwargs = _placeholders(graph, model)
    else:
        module, *inputs = program.find_nodes(op="placeholder")
        values = {node: graph.placeholder(node.name) for node in inputs}
    itself = graph.create_node("get_attr", "fxmem_model", name="model")
    for region in recipe.regions:
        if region.module or program is None:
            forward = _forward_at(model, root, region.module)
            what = "the whole call"
            if region.nodes is not None and forward is not None and forward.generated is not None:
                texts = forward.generated.traced.texts
                what = f"{texts[region.nodes[0]]} ... {texts[region.nodes[1] - 1]}"
            graph.call_function(
                offload_in if region.offload else checkpoint_in, (itself, region.module, what)
            )
    if recipe.loss is not None:
        for head in recipe.loss.heads:
            graph.call_function(chunked_loss_in, (itself, head), {"chunk_rows": recipe.loss.chunk_rows})
    if program is not None:
        values[module] = itself
        graph.output(graph.graph_copy(program, values))
        return graph
    forward_node = graph.create_node("get_attr", "fxmem_forward", name="own_forward")
    if recipe.cast_dtype is None:
        graph.output(graph.call_function(call_forward, (forward_node, args, kwargs)))
    else:
        arguments = (recipe.cast_dtype, not recipe.regions, itself, forward_node, args, kwargs)
        output = graph.call_function(mixed_precision.run_with_casts, arguments)
        graph.output(graph.call_function(mixed_precision.cast_back, (output, recipe.cast_dtype, itself)))
    return graph


def listing(model: nn.Module, root: Forward, graph: fx.Graph) -> str:
    """Return the graph's code, then each distinct generated forward with the modules that run it."""
    source = graph.python_code("self").src
    users: dict[str, list[str]] = {}
    for path, _ in model.named_modules():
        forward = _forward_at(model, root, path)
        if forward is not None and forward.generated is not None:
            users.setdefault(forward.generated.listing, []).append(repr(path) if path else "the model")
    parts = [f"# The generated forward of {', '.join(paths)}\n{text}" for text, paths in users.items()]
    return "\n\n\n".join([source[source.index("def forward(") :].strip(), *parts]) + "\n"


def _placeholders(graph: fx.Graph, model: nn.Module) -> tuple[Any, Any]:
    parameters = inspect.signature(model.forward).parameters.values()
    if all(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters):
        return tuple(placeholder(graph, parameter.name) for parameter in parameters), {}
    return graph.placeholder("*args"), graph.placeholder("**kwargs")


def _forward_at(model: nn.Module, root: Forward, path: str) -> Forward | None:
    try:
        forward = vars(model.get_submodule(path)).get("forward") if path else root
    except AttributeError:  # the user has removed it since
        return None
    return forward if isinstance(forward, Forward) else None
