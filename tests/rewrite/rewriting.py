"""What the tests of rewriting share."""

import copy
import weakref

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fxmem import Config
from fxmem.recipes import Region
from fxmem.rewrite import apply, find_legal_regions
from fxmem.rewrite.techniques.kv_cache import NoCache
from fxmem.step import Step
from tests.random_models import assert_trains_alike, call, loss_of


def look(model, example=None, cast_dtype=None, chunked=False, **step):
    config = Config(
        use_mixed_precision=cast_dtype is not None, mixed_precision_dtype=cast_dtype, use_chunked_loss=chunked
    )
    return find_legal_regions(Step.parse(model, example, step, "cpu"), config, scales_loss=True)


def blockwise(model, example=None, cast_dtype=None):
    found = look(model, example, cast_dtype)
    return apply(model, found.recipe(found.default_regions()))


def random_regions(found, rng, tries=4):
    """Return allowed regions that may nest, in one module and across modules."""
    regions = [Region(path) for path in sorted(found.wholes) if rng.random() < 0.25]
    for path, graph in found.graphs.items():
        spans = []
        for _ in range(tries if graph.nodes else 0):
            start = rng.randrange(len(graph.nodes))
            stop = rng.randint(start + 1, len(graph.nodes))
            crosses = any(a < start < b < stop or start < a < stop < b for a, b in spans)
            if graph.allows(start, stop) and not crosses:
                spans.append((start, stop))
        regions += [Region(path, span) for span in spans]
    return regions


def span(graph, first, last):
    """Return the range from the node with one text to the node with another."""
    texts = [node.text for node in graph.nodes]
    start = texts.index(first)
    return start, texts.index(last, start) + 1


def check(model, batches, rewrite=blockwise):
    """Rewrite a model, train it beside a copy of the original, and return both."""
    reference = copy.deepcopy(model)
    rewritten = rewrite(model)
    if NoCache.of(rewritten.recipe):  # a cache copies keys and values, and other strides round differently
        for module in reference.modules():
            if hasattr(module, "config"):
                module.config.use_cache = False
    assert_trains_alike(rewritten, reference, batches)
    return rewritten, reference


class _Storages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(tensor.untyped_storage()) not in given:
                self.made[id(tensor.untyped_storage())] = weakref.ref(tensor.untyped_storage())
        return result


def held_bytes(model, inputs):
    """Return the bytes that a forward pass makes and leaves alive for backward."""
    with _Storages() as storages:
        loss = loss_of(call(model, inputs))
    held = sum(reference().nbytes() for reference in storages.made.values() if reference() is not None)
    loss.backward()
    model.zero_grad()
    return held


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.act = nn.GELU()
        self.drop = nn.Dropout(0.2)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(self.act(self.up(self.norm(x)))))


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.embed = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batches(count=3, size=16):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(size, 8, generator=generator) for _ in range(count)]
