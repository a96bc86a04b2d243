"""A proof that copies tiled calls and chunks of the loss has the plain capture's memory and FLOPs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxmem.analysis import predict
from fxmem.analysis.roofline import costs
from fxmem.capture.repeats import parts
from fxmem.capture.repeats.script import Script
from fxmem.planning.recapture import prove
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from fxmem.rewrite.techniques import ChunkedLoss, Overlap, Tiling
from fxmem.step import Step

BLOCKS = [f"blocks.{index}" for index in range(3)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Dropout(), nn.Linear(1024, 256, False))

    def forward(self, x):
        return x + self.mlp(x.cumsum(1).sin())


class Model(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.embed, self.head, self.order = nn.Embedding(500, 256), nn.Linear(256, 500), order
        self.blocks = nn.ModuleList(Block() for _ in BLOCKS)

    def forward(self, tokens):
        x = self.embed(tokens)
        for index in self.order:
            x = self.blocks[index](x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def facts(prediction):
    timeline = prediction.timeline
    levels = zip(timeline.operations, timeline.bytes_at, strict=True)
    flops = sum(cost.flops for cost in costs(timeline.recording.graph, timeline.card))
    made = [(op.target, level) for op, level in levels if op.target and op.allocates]
    return (flops, timeline.peak_bytes, [target for target, _ in made]), [level for _, level in made]


@pytest.mark.parametrize(
    ("order", "offloads", "dtype", "is_copied"),
    [((0, 1, 2), True, "bf16", True), ((0, 1, 2), False, None, True), ((2, 1, 0), False, None, False)],
)
def test_a_proof_equals_the_plain_capture(monkeypatch, order, offloads, dtype, is_copied):
    copies, paths = [], []
    end, write = parts.Part.copy_backward, Script.write
    monkeypatch.setattr(parts.Part, "copy_backward", lambda *args: (end(*args), copies.append(None))[0])
    monkeypatch.setattr(Script, "write", lambda *args: paths.append(args[2]) or write(*args))
    regions = tuple(Region(path, offload=each) for path in BLOCKS[:2] if offloads for each in (True, False))
    tiling = Tiling(tuple(f"{path}.mlp" for path in BLOCKS), (3, 3, 3))
    recipe = Recipe(regions, (), (*[Overlap()] * offloads, ChunkedLoss(("head",), 500, 128), tiling))
    tokens = torch.zeros(1, 601, dtype=torch.long)
    step = Step.parse(Model(order), tokens, {"device": "H100", "dtype": dtype, "optimizer": "sgd"})

    found, levels = facts(prove(step, recipe))
    assert bool(copies) == is_copied and "" in paths  # the chunks have no module's path
    wanted, plain = facts(predict(step.replace(model=apply(step.model, recipe))))
    assert found == wanted
    if offloads:  # the last block keeps its input, so its copies let go of theirs only at the call's end
        assert all(level >= other for level, other in zip(levels, plain, strict=True))
    else:
        assert levels == plain
