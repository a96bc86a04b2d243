"""A capture that copies blocks equals the plain one, operation for operation."""

import copy
import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import llama_model
from fxmem.analysis.roofline import costs
from fxmem.capture import record_all
from fxmem.capture.models.liger import GlobalPatches
from fxmem.capture.repeats import passes, stacks
from fxmem.graph import operation, operations_of
from fxmem.parallel import Mesh
from fxmem.recipes import Recipe, Region
from fxmem.rewrite.graph_module import apply
from fxmem.step import Step

WIDTH = 8
SEEN = []


def written_out(recording):
    """All that a recording says, with numbers for storages. Releases between two operations have no order."""
    numbers, storages, rows = {}, [], []

    def number(storage):
        if storage not in numbers:
            numbers[storage] = len(storages)
            storages.append(storage)
        return numbers[storage]

    def value(item):
        if isinstance(item, torch.Tensor):
            return item.shape, item.stride(), item.storage_offset(), item.dtype
        return tuple(map(value, item)) if isinstance(item, tuple) else item

    operations, times = operations_of(recording.graph)[0], costs(recording.graph, None)
    assert operations == [operation(node) for node in recording.graph.nodes]
    assert times == costs(recording.graph, None)  # now those of its nodes
    for op in (*recording.warmup, *operations):
        for storage in op.allocates if op.target else ():  # two steps may share one
            numbers.pop(storage, None)
        named = [list(map(number, each)) for each in (op.allocates, op.reads, op.writes, op.tracks)]
        facts = op.scratch, op.empties_cache, op.recomputed, op.caller, op.differentiated
        rows.append((op.target, op.phase, op.site, *named, sorted(map(number, op.releases)), *facts))
    rows += [(s.nbytes, s.category, s.site, s.name, s.counted, s.has_graph, value(s.value)) for s in storages]
    for node in recording.graph.nodes:
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda source: source.name)
        rows.append((node.name, node.target, repr(arguments), value(node.meta.get("val"))))
    return [*rows, recording.warnings]


def copies_in(make, example, **keywords):
    """Check a step against its plain capture. Return how many of its blocks' calls were copied."""
    found, copies = [], []
    with pytest.MonkeyPatch.context() as patch:
        copy_call, start = stacks.Repeats._copy, stacks.Repeats.__init__
        patch.setattr(stacks.Repeats, "_copy", lambda *args: copies.append(None) or copy_call(*args))
        patch.setattr(stacks.Repeats, "__init__", lambda *args: copies.clear() or start(*args))
        patch.setattr(stacks.logger, "debug", lambda *args: copies.clear() or print(*args))
        write = passes.Passes._write  # the second step then has the first one's copies
        patch.setattr(passes.Passes, "_write", lambda *args: write(*args) or copies.extend([*copies]))
        for fewest in (stacks.FEWEST_BLOCKS, 10**6):
            patch.setattr(stacks, "FEWEST_BLOCKS", fewest)
            captures = record_all(Step.parse(make(), example, keywords))
            found.append([row for each in (*captures.branches, *captures.worse) for row in written_out(each)])
    for index, (fast, plain) in enumerate(itertools.zip_longest(*found)):
        assert fast == plain, index
    return len(copies)


BODIES = {
    "residual": lambda b, x: x + b.second(F.gelu(b.first(b.norm(x)))),
    "plain": lambda b, x: b.second(b.first(x).tanh()),
    "saves its output": lambda b, x: (x + b.second(b.first(x))).relu(),
    "drops its input": lambda b, x: b.norm(b.second(F.dropout(b.first(x * 2), 0.1))),
    "splits": lambda b, x: x + b.second(torch.cat(b.first(x).chunk(2, -1)[::-1], -1)),
    "checkpoints": lambda b, x: x + checkpoint(lambda h: b.second(b.first(h).sin()), x, use_reentrant=False),
}


class Block(nn.Module):
    def __init__(self, body, layer_idx):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm, self.body, self.layer_idx, self.window = nn.LayerNorm(WIDTH), body, layer_idx, None

    def forward(self, x, scale=None):
        x = self.body(self, x if scale is None else x * scale)
        return x.cumsum(1) if self.window else x


class Model(nn.Module):
    def __init__(self, body=BODIES["residual"], between=None, depth=7):
        super().__init__()
        self.embed, self.head, self.between = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 3), between
        self.blocks = nn.ModuleList(Block(body, index) for index in range(depth))

    def forward(self, x):
        x, scale, kept = self.embed(x), torch.ones(WIDTH, device=x.device), []
        for index, block in enumerate(self.blocks):
            x = block(x, scale=scale) if self.between is None else self.between(block, x, index, kept)
        return self.head(x).sum() + sum(each.sum() for each in kept if each.requires_grad)


def own_step(model, batch, optimizer):
    loss = model(batch)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return loss


X = torch.randn(2, 5, 4)
LOOPS = [
    {},
    {"autocast": torch.bfloat16},
    {"accumulation": 2},
    {"training": False},
    {"step": own_step},
    {"dtype": torch.bfloat16},
]


@pytest.mark.parametrize("seed", range(len(BODIES)))
def test_alike_blocks_are_copied(seed):
    draw, body = random.Random(seed), list(BODIES.values())[seed]
    between = draw.choice([None, lambda block, x, *_: block(x)])
    keywords = {"device": draw.choice(["cpu", "cuda"]), "optimizer": "sgd", **LOOPS[seed]}
    assert copies_in(lambda: Model(body, between), X, **keywords) >= 6


def changed(change, **keywords):
    def make():
        model = Model(**keywords)
        change(model.blocks)
        return model

    return make


def tie(blocks):
    blocks[2].first.weight = blocks[3].first.weight


def alternate(blocks):
    for block in blocks[::2]:
        block.window = 4


def named(blocks):
    for index, block in enumerate(blocks):
        block.name = f"block {index}"


class ByNumber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        ctx.block = block
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.exp() * 2 if ctx.block.layer_idx == 3 else gradient * 2, None


def keeping(block, x):
    block.last = block.first(x)
    return block.last.sin()


def counting(block, x):
    SEEN.append(None)
    return block.first(x).repeat(2, 1, 1)[:2] if len(SEEN) % 7 == 4 else block.first(x)


def flagging(block, x, index, _):
    block.window = index == 3
    return block(x)


def long_skip(block, x, index, kept):
    if index == 0:
        kept.append(x)
    return block(x).add_(kept.pop()) if index == 3 else block(x)


def only_in(index, function):
    return lambda block, x, at, kept: function(block, x, kept) if at == index else block(x)


LOOKALIKES = {
    "dtype": changed(lambda blocks: blocks[3].norm.bfloat16(), body=lambda b, x: b.first(x) * b.norm.weight),
    "frozen": changed(lambda blocks: blocks[3].first.requires_grad_(False)),
    "eval": changed(
        lambda blocks: blocks[3].eval(), body=lambda b, x: F.dropout(b.first(x), 0.5, b.training)
    ),
    "hook": changed(lambda blocks: blocks[3].first.register_forward_hook(lambda _, __, y: y.exp())),
    "windows": changed(alternate, depth=10),
    "shared weight": changed(tie),
    "layer_idx": lambda: Model(lambda b, x: b.first(x).exp() if b.layer_idx == 3 else b.first(x)),
    "table": lambda: Model(lambda b, x: b.first(x).repeat((1, 1, 1, 2, 1, 1, 1)[b.layer_idx], 1, 1)[:2]),
    "name": changed(named, body=lambda b, x: b.first(x).exp() if b.name.endswith("3") else b.first(x)),
    "unused name": changed(named),
    "in backward": lambda: Model(lambda b, x: ByNumber.apply(b.first(x), b)),
    "attribute": lambda: Model(keeping),
    "global": lambda: Model(counting),
    "stochastic depth": lambda: Model(lambda b, x: x + b.first(x) if random.random() < 0.9 else x * 2),
    "flag": lambda: Model(between=flagging),
    "hidden states": lambda: Model(between=lambda block, x, _, kept: kept.append(x.detach()) or block(x)),
    "side loss": lambda: Model(between=only_in(3, lambda block, x, kept: kept.append(x) or block(x))),
    "first side loss": lambda: Model(between=only_in(1, lambda block, x, kept: kept.append(x) or block(x))),
    "penalty": lambda: Model(between=only_in(3, lambda b, x, kept: kept.append(b.first.bias * 2) or b(x))),
    "skip": lambda: Model(between=only_in(3, lambda block, x, _: block(x) + x)),
    "long skip": lambda: Model(between=long_skip),
    "twice": lambda: Model(between=only_in(3, lambda block, x, _: block(block(x)))),
    "detached": lambda: Model(between=only_in(3, lambda block, x, _: block(x.detach()))),
    "cut off": lambda: Model(between=only_in(3, lambda b, x, _: checkpoint(b, x, use_reentrant=True))),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_blocks_that_only_look_alike(name):
    copies = copies_in(LOOKALIKES[name], X, device="cpu", optimizer=None)
    assert copies or name not in ("dtype", "frozen", "hook", "windows", "unused name", "hidden states")


class Current:
    """Gets its attribute only during a step."""


def announcing(block, x, index, _):
    Current.index = announcing.index = index
    return block(x)


def counting_hook(block, gradient):
    block.seen.append(None)
    return gradient.exp() * 2 if len(block.seen) % 7 == 4 else gradient * 2


def sharing_a_list(blocks):
    seen = []
    for block in blocks:
        block.seen = seen


def hooking(hook):
    def body(block, x):
        (y := block.first(x).sin()).register_hook(functools.partial(hook, block))
        return y.cos()

    return body


def by_id():
    model = Model(lambda b, x: b.first(x).exp() if id(b) == special else b.first(x))
    special = id(model.blocks[3])
    return model


def hook_afterwards(block, x, _):
    y = block(x)
    x.register_hook(lambda gradient: gradient / 2)
    return y


def flagged_model():
    return Model(hooking(lambda block, gradient: gradient.exp() * 2 if block.window else gradient * 2))


def before_backward(change):
    def step(model, batch, optimizer):
        loss = model(batch)
        change(model.blocks[3])
        loss.backward()
        model.blocks[3].window = None

    return step


def differentiating(*names):
    def step(model, batch, optimizer):
        model(batch).backward(inputs=[model.get_parameter(name) for name in names])

    return step


def announced(read):
    return lambda: Model(lambda b, x: b.first(x).exp() if read() == 3 else b.first(x), announcing)


LATE = {
    "id": (by_id, None),
    "class attribute": (announced(lambda: Current.index), None),
    "function attribute": (announced(lambda: announcing.index), None),
    "counter in backward": (changed(sharing_a_list, body=hooking(counting_hook)), None),
    "hook on an input": (lambda: Model(between=only_in(5, hook_afterwards)), None),
    "view changed in place": (
        lambda: Model(lambda b, x: b.first(x * 2), only_in(3, lambda block, x, _: block(x).relu_())),
        None,
    ),
    "flag": (flagged_model, before_backward(lambda block: setattr(block, "window", 4))),
    "hook on a weight": (Model, before_backward(lambda block: block.first.bias.register_hook(torch.neg))),
    "two weights": (Model, differentiating("blocks.3.first.weight", "embed.weight")),
}


@pytest.mark.parametrize("name", LATE)
def test_differences_that_a_block_does_not_hold_when_it_is_called(name):
    make, step = LATE[name]
    copies_in(make, X, device="cpu", optimizer=step and "sgd", step=step)


def test_blocks_in_a_sequential_with_their_head_are_copied():
    def make():
        return nn.Sequential(nn.Linear(4, WIDTH), *Model(depth=6).blocks, nn.Linear(WIDTH, 3))

    assert copies_in(make, X, device="cpu", optimizer=None)


@pytest.mark.parametrize("way", ["cache", "checkpointing", "regions"])
def test_a_llama(way):
    pytest.importorskip("transformers")
    with torch.device("meta"):
        model = llama_model(16, 32, 6, 2, 1, 50, use_cache="cache" in way)
    if way == "checkpointing":
        model.gradient_checkpointing_enable()
    regions = Recipe(tuple(Region(f"model.layers.{index}") for index in range(6)))
    ids = torch.zeros(2, 8, dtype=torch.long)
    make = (lambda: apply(model, regions)) if way == "regions" else lambda: copy.copy(model)
    keywords = {"device": "cuda", "optimizer": None, "keep_output": way != "cache"}
    assert copies_in(make, {"input_ids": ids, "labels": ids}, **keywords)


def test_a_function_that_is_made_for_each_block_counts_by_what_it_holds():
    def give(blocks):
        for index, block in enumerate(blocks):
            block.body = (lambda kind: lambda b, x: kind()(b.first(x)))(nn.Dropout if index == 3 else nn.Tanh)

    assert copies_in(changed(give, depth=8), X, optimizer="sgd")


@pytest.mark.slow
def test_a_llama_with_ligers_kernels():
    liger, patches = pytest.importorskip("liger_kernel.transformers"), GlobalPatches()
    with torch.device("meta"):
        model = llama_model(16, 32, 6, 2, 1, 50, use_cache=False)
    with patches.collecting():
        liger._apply_liger_kernel_to_instance(model)
    inputs = dict.fromkeys(("input_ids", "labels"), torch.zeros(2, 8, dtype=torch.long))
    with patches.applied():
        assert copies_in(lambda: model, inputs, device="H100", optimizer=None)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_sharded_and_split_blocks():
    plan = {"blocks.*.first": "colwise", "blocks.*.second": "rowwise"}
    assert copies_in(Model, X, device="H100", optimizer="sgd", parallel=Mesh(shard=2, tensor=2, tp_plan=plan))


def test_compiled_blocks_are_copied_among_their_like():
    def compile_four(blocks):
        for block in blocks[:4]:
            block.compile(backend="aot_eager")

    make, keywords = changed(compile_four, body=BODIES["drops its input"], depth=10), {"optimizer": "sgd"}
    record_all(Step.parse(make(), X, keywords))  # the compiler's first imports hold frames for longer
    assert copies_in(make, X, **keywords) == 10
