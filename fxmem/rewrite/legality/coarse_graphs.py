"""Graphs for the forwards that hold no checkpoint region: the model's, and its backbone's.

They save no memory. They are there for `.graph`, so they are made once a plan is chosen and proven: the
plan's peak is that of the modules' own forwards, which is what a call that fails a guard runs. A graph may
keep a tensor longer than those do, so a plan takes them only if a capture shows no higher peak.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from torch import nn

from fxmem.capture.blocks import find_blocks, is_layer
from fxmem.graph import is_within
from fxmem.recipes import Recipe, Trace
from fxmem.rewrite.legality.call_tree import Observer
from fxmem.rewrite.legality.legal_regions import observe
from fxmem.rewrite.legality.trace_check import checked_trace
from fxmem.rewrite.structural_copy import structural_copy
from fxmem.rewrite.techniques.kv_cache import CacheSwitch
from fxmem.rewrite.tracer.graph_builder import Fragility
from fxmem.rewrite.tracer.guards import runs_own_code
from fxmem.rewrite.tracer.trace import Refusal, Traced
from fxmem.step import Step

logger = logging.getLogger("fxmem")


def with_coarse_graphs(step: Step, recipe: Recipe) -> Recipe:
    """Return the recipe with a trace of the model, and of each module above its blocks that is called."""
    subject, _ = structural_copy(step.model)
    modules, blocks = dict(subject.named_modules()), find_blocks(subject)
    holders = {
        path: module
        for path, module in modules.items()
        if not path or any(block != path and is_within(block, path) for block in blocks)
    }
    taken = _taken_by_traces(subject, recipe)
    if all(id(module) in taken or type(module).forward is nn.Module.forward for module in holders.values()):
        return recipe
    # The forward that is set on a module would never run if that module were inlined.
    paths = [region.module for region in recipe.regions] + [
        path for each in recipe.techniques for path in each.modules
    ]
    rewritten = {id(subject.get_submodule(path)) for path in paths}
    inlinable = {*map(id, holders.values())} - rewritten
    traces: list[Trace] = []

    def add_traces(observer: Observer, _: object) -> None:
        traces.clear()
        covered = set(taken)
        for path, module in holders.items():
            if id(module) in covered or not (traced := _coarse_trace(observer, path, module, inlinable)):
                continue
            traces.append(Trace((path,), traced.assumptions, traced.fingerprint))
            covered.update(id(module.get_submodule(inner)) for inner in traced.inlined)

    observe(step.replace(model=subject, parallel=None), recipe, add_traces, for_regions=False)
    return replace(recipe, traces=(*recipe.traces, *traces))


def _taken_by_traces(model: nn.Module, recipe: Recipe) -> set[int]:
    """Return the modules that have a trace or may be inlined in one, whose guards forbid another forward."""
    taken = set()
    for trace in recipe.traces:
        for owner in trace.modules:
            for path, module in model.get_submodule(owner).named_modules(remove_duplicate=False):
                if not any(is_within(path, called) for called in trace.assumptions.opaque):
                    taken.add(id(module))
    return taken


def _coarse_trace(observer: Observer, path: str, module: nn.Module, inlinable: set[int]) -> Traced | None:
    """Return a graph of the module's first call with gradients."""
    calls = [call for call in observer.calls.get(id(module), []) if call.settings.grad]  # type: ignore[union-attr]
    if not calls or is_layer(module) or not runs_own_code(module):
        return None
    call, forward = calls[0], vars(module).get("forward")
    switch = forward and forward.wrapper(CacheSwitch)
    if switch is not None and module.training:
        call = replace(call, arguments=switch.turn_off(*call.arguments))
    descendants = {*map(id, module.modules())} - {id(module)}
    called = descendants - inlinable
    while True:
        try:
            traced = checked_trace(observer, module, call, called, coarse=True).traced
            if traced.fragility >= Fragility.SIZES and call.guesses:
                raise Refusal("it branches on sizes that may depend on values", None)
            return traced
        except Refusal as refusal:
            if refusal.culprit is None or id(refusal.culprit) in called:
                logger.debug("%s has no graph: %s.", path or "The model", refusal)
                return None
            name = getattr(refusal.culprit, "__name__", type(refusal.culprit).__name__)
            logger.debug("In the graph of %s, %s stays a call: %s.", path or "the model", name, refusal)
            called.add(id(refusal.culprit))
            if refusal.culprit is module:  # the graph ran other operations, and any inlined module may be why
                called |= descendants
