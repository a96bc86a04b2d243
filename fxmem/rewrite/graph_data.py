"""Graphs as plain data, for the pickles of edited models. fx pickles code and traces it again on loading,
which neither regions nor guards survive."""

from __future__ import annotations

import functools
import logging
import operator
import pickle
from typing import Any, NoReturn

import torch
from torch import fx, nn

from fxmem._torch import fx_names
from fxmem._torch import rewrite as private
from fxmem.errors import RewriteError
from fxmem.rewrite import codegen
from fxmem.rewrite.checkpoint.regions import Site
from fxmem.rewrite.tracer.graph_builder import STEP
from fxmem.rewrite.tracer.runtime_asserts import NODE_TARGETS

KEPT = "fxmem_kept"  # key of `node.meta`: the traced code ran it without using its result
logger = logging.getLogger("fxmem")


def to_data(graph: fx.Graph) -> Any:
    """Return None if pickle cannot write it. To raise would lose the file that `torch.save` has opened."""
    data = _encode(graph)
    try:
        pickle.dumps(data)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        logger.warning(
            "An edited graph cannot be pickled: %s. The saved model has its weights, but will not run. "
            "Add only functions that can be imported.",
            error,
        )
        return None
    return data


def from_data(data: Any) -> fx.Graph:
    graph, nodes = fx.Graph(), []
    for name, op, target, arguments, meta in data["nodes"]:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda item: item(nodes) if type(item) is operator.itemgetter else item
        )
        nodes.append(graph.create_node(op, _decode_target(*target), args, kwargs, name))
        nodes[-1].meta = meta
    if data["codegen"] is not None:
        graph.set_codegen(data["codegen"])
    return graph


def refuse_call(*_: Any) -> NoReturn:
    """A forward pre-hook for a module whose edit did not come back. Its weights did."""
    raise RewriteError(
        "This model was saved with an edited graph that could not be pickled, or whose module has other code "
        "now. Load its state_dict into a new model, and edit that."
    )


def load_plain(data: Any) -> nn.Module:
    pickle_plain_modules()
    module = fx.GraphModule({}, fx.Graph())
    if data is None:
        module.graph.output(None).meta[STEP] = 0  # so that it is saved this way again
    else:
        module.graph = from_data(data)
    return module


def pickle_plain_modules() -> None:
    """Let the GraphModules that passes build from our graphs be saved. All others pickle as before."""
    fx.GraphModule.__reduce_ex__ = _reduce_plain  # type: ignore[method-assign, assignment]


def _reduce_plain(module: fx.GraphModule, protocol: int) -> Any:
    if not any(STEP in n.meta or getattr(n.target, "__module__", "") == "fxmem" for n in module.graph.nodes):
        return object.__reduce_ex__(module, protocol)
    data = to_data(module.graph)
    state = {key: value for key, value in vars(module).items() if not isinstance(value, fx.Graph)}
    if data is None:
        state[private.FORWARD_HOOKS[0]] = {-1: refuse_call}
    return load_plain, (data,), state


def _encode(graph: fx.Graph) -> dict[str, Any]:
    numbers: Any = {node: operator.itemgetter(number) for number, node in enumerate(graph.nodes)}
    nodes = [
        (
            node.name,
            node.op,
            _encode_target(node.target),
            fx.map_arg((node.args, node.kwargs), numbers.get),
            {key: node.meta[key] for key in (fx_names.KEYWORD, KEPT, STEP) if key in node.meta},
        )
        for node in graph.nodes
    ]
    generator = fx_names.codegen_of(graph)
    is_default = type(generator) is fx.CodeGen and vars(generator) == vars(fx.CodeGen())
    return {"nodes": nodes, "codegen": None if is_default else generator}


def _encode_target(target: Any) -> tuple[Any, ...]:
    if isinstance(target, str):
        return "name", "".join(target)
    if codegen.is_region(target):
        return "region", target.__name__, target.place, _encode(target.graph)
    if getattr(target, "__module__", "") == "fxmem":
        is_listed = target.__name__ in NODE_TARGETS
        return ("fxmem", target.__name__) if is_listed else ("keywords", _encode_target(target.target))
    name = private.name_in_torch(target)  # pickle finds neither operators nor `F.max_pool2d`
    return ("torch", name) if name else ("object", target)


def _decode_target(kind: str, value: Any, *more: Any) -> Any:
    if kind == "name":
        return fx_names.path(value)
    if kind == "region":
        return codegen.region_of(value, from_data(more[1]), Site(more[0]))
    if kind == "keywords":
        return fx_names.with_keywords(_decode_target(*value))
    if kind == "torch":
        return functools.reduce(getattr, value.split(".")[1:], torch)
    return NODE_TARGETS[value] if kind == "fxmem" else value
