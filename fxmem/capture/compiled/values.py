"""The contents of a compiled graph's results, which the Python after a graph break may read."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxmem._torch.compiler import value_of
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.recorder.storage_tracker import StorageTracker
from fxmem.capture.tensors import lazy_values
from fxmem.capture.tensors.op_schema import tensors_in
from fxmem.capture.tensors.standin import StandIn

Compiled = Callable[..., Any]


def with_values(graph: fx.GraphModule, recorder: Recorder) -> Callable[[Compiled], Compiled]:
    """Return a decorator for what `graph` is compiled to. Its kernels compute nothing, so where it returns
    counts, masks or draws, the graph also runs as it is, off the record, for their values."""
    results = [value_of(node) for node in graph.graph.output_node().all_input_nodes]
    tensors = [each for each in results if isinstance(each, torch.Tensor) and not each.requires_grad]
    if all(tensor.is_floating_point() and tensor.dim() for tensor in tensors):
        return lambda compiled: compiled
    eager = fx.GraphModule(graph, copy.deepcopy(graph.graph))

    def decorate(compiled: Compiled) -> Compiled:
        def run(*args: Any) -> Any:
            for tensor in tensors_in(args):
                recorder.handle_of(tensor)  # one from outside the model is loaded on the record
            with _off_the_record(recorder), torch.no_grad():  # on copies, since the graph may write to them
                known = eager(*(each.clone() if isinstance(each, torch.Tensor) else each for each in args))
            results = compiled(*args)
            for result, source in zip(results, known, strict=True):
                if type(result) is StandIn and type(source) is StandIn:
                    _take_value(result, source)
            return results

        return run

    return decorate


def _take_value(result: StandIn, source: StandIn) -> None:
    ours, theirs = result._fxmem, source._fxmem
    if ours.allocation.value is not None or (value := theirs.allocation.value) is None:
        return
    meta = theirs.meta
    if ours.layout.exact != theirs.layout.exact:
        value = lazy_values.constant(lambda known=value: known.read(meta), ours.meta, value.doubt)  # type: ignore[misc]
    if ours.allocation.storage.nbytes <= result.nbytes:  # else other results lie in it too
        ours.allocation.value, ours.allocation.most_set = value, theirs.allocation.most_set


@contextlib.contextmanager
def _off_the_record(recorder: Recorder) -> Iterator[None]:
    names = "tracker", "builder", "autograd_info", "warnings", "draws"
    kept = {name: getattr(recorder, name) for name in names}
    vars(recorder).update(tracker=StorageTracker(), builder=None, autograd_info=None, warnings=[])
    try:
        yield
    finally:
        vars(recorder).update(kept)
