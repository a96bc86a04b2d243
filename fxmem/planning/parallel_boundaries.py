"""What can be rewritten in a model that will be trained in parallel."""

from __future__ import annotations

from dataclasses import replace

from fxmem.capture.parallel import parallel_layout
from fxmem.config import Config
from fxmem.errors import CaptureError
from fxmem.parallel import Mesh
from fxmem.rewrite import LegalRegions, find_legal_regions
from fxmem.rewrite.legality.trace_check import ForwardGraph
from fxmem.rewrite.techniques.base import Technique
from fxmem.step import Step


def legal_regions_for_step(
    step: Step, config: Config, scales_loss: bool, techniques: tuple[Technique, ...] | None = None
) -> LegalRegions:
    """Find the legal regions of the unwrapped model. One may lie in an FSDP unit, never around it."""
    if step.options.parallel is None:
        return find_legal_regions(step, config, scales_loss, techniques=techniques)
    layout = parallel_layout(step.options.parallel)
    units = layout.boundaries(step.model)
    alone = step.replace(parallel=None, dtype=layout.compute_dtype() or step.options.dtype)
    parallel = step.options.parallel
    if isinstance(parallel, Mesh) and parallel.tensor * parallel.context > 1:
        found = _of_split_layers(alone, config, scales_loss)
    else:
        found = find_legal_regions(alone, config, scales_loss, techniques=techniques)
    holders = {path[:index] for path in units for index, letter in enumerate(path) if letter == "."}
    found.wholes -= holders
    found.offloads -= (holders | {""}) if units else set()
    found.graphs = {
        path: _between_calls(graph, units | holders)
        for path, graph in found.graphs.items()
        if units.isdisjoint(f"{path}.{inner}".lstrip(".") for inner in graph.traced.inlined)
    }
    return found


def _of_split_layers(alone: Step, config: Config, scales_loss: bool) -> LegalRegions:
    """Only whole calls: a graph of the plain model has other sizes, and not the hooks that split them."""
    plain = replace(config, use_chunked_loss=False, use_tiling=False)
    try:
        found = find_legal_regions(alone, plain, scales_loss, traces=False)
    except CaptureError:  # it runs only when split, since it counts a rank's heads or calls a collective
        found = find_legal_regions(alone.replace(example_input=None), plain, scales_loss, traces=False)
    if config.use_chunked_loss or config.use_tiling:
        found.warnings.append(
            "Split layers get no chunked loss and no tiles. loss_parallel=True splits the logits."
        )
    return found


def _between_calls(graph: ForwardGraph, modules: set[str]) -> ForwardGraph:
    """Return the graph with no room for a region that calls any of `modules`."""
    limits, barrier = list(graph.limits), len(graph.nodes)
    for index in reversed(range(len(limits))):
        barrier = index if graph.nodes[index].module in modules else barrier
        limits[index] = min(limits[index], barrier)
    return replace(graph, limits=tuple(limits))
