"""A small language model, and what the tests on several ranks and under the compiler share."""

import contextlib
import logging

import torch
import torch.nn.functional as F
from torch import nn

from fxmem.recipes import Region
from fxmem.rewrite import apply
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from tests.rewrite.rewriting import Block, look

CLASSES = 200


class Steady(Block):
    """Without dropout, which the compiler draws in its own way."""

    def __init__(self):
        super().__init__()
        self.drop = nn.Identity()


class Model(nn.Module):
    def __init__(self, block=Block, depth=3, tied=False, unused=False):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, 8)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, CLASSES)
        if tied:
            self.head.weight = self.embed.weight
        if unused:
            self.spare, self.blocks[1].spare = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.finish(self.head(self.norm(x)), tokens)

    def finish(self, logits, tokens):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()), logits


def tokens(batch=4, length=9):
    generator = torch.Generator().manual_seed(100 * batch + length)
    return torch.randint(CLASSES, (batch, length), generator=generator)


def rewritten(model, regions=None, chunked=True, heads=("head",)):
    """By default the first block is a whole region, and each other one has a region inside."""
    found = look(model, tokens(), loss=lambda output: output[0])
    if regions is None:
        first, *others = (f"blocks.{name}" for name, _ in model.blocks.named_children())
        regions = [Region(first), *(Region(p, (0, 5) if p in found.graphs else None) for p in others)]
    return apply(model, found.recipe(regions, [ChunkedLoss(heads, CLASSES, 8)] * chunked))


def gradients(model):
    return {
        name.removeprefix("module."): getattr(weight.grad, "full_tensor", weight.grad.clone)()
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }


def saved_bytes(model, batch):
    """Return the bytes that autograd holds after forward."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss, _ = model(batch)
    loss.backward()
    model.zero_grad()
    return sum(sizes.values())


@contextlib.contextmanager
def logged():
    """Yield a list that fills with fxmem's warnings."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fxmem").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("fxmem").removeHandler(handler)
