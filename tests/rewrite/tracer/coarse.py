"""What the tests of coarse graphs share."""

import json

from fxmem.capture.blocks import find_blocks
from fxmem.recipes import Recipe, Region
from fxmem.rewrite.legality.coarse_graphs import with_coarse_graphs
from fxmem.rewrite.techniques import load_recipe
from fxmem.rewrite.techniques.kv_cache import NoCache, cache_switch
from fxmem.rewrite.tracer.trace import retrace
from fxmem.step import Step


def coarse_recipe(model, example, *more):
    """Return a recipe with a region on each block, as it is after it was stored."""
    cache_off = any(map(cache_switch, model.modules()))
    recipe = Recipe((*map(Region, find_blocks(model)), *more), techniques=[NoCache()] * cache_off)
    recipe = with_coarse_graphs(Step.parse(model, example, {}, "cpu"), recipe)
    return load_recipe(json.loads(json.dumps(recipe.to_dict())))


def root_trace(model, recipe):
    (trace,) = [trace for trace in recipe.traces if trace.modules == ("",)]
    return retrace(model, trace.assumptions)
