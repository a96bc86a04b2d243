"""Equal gradients alone would also come from regions that do nothing, so these check what the regions did."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from fxmem.rewrite.checkpoint.region_call import RegionCall
from tests.rewrite.engine_models import logged
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, check, held_bytes


@contextmanager
def recomputing(count=3):
    """Assert that backward recomputes this many different regions, or with None, at least one."""
    recompute, sites = RegionCall._recompute, set()

    def counted(call, *args):
        if call.is_real:
            sites.add(call.site)
        return recompute(call, *args)

    with mock.patch.object(RegionCall, "_recompute", counted):
        yield
    assert sites if count is None else len(sites) == count


@contextmanager
def keeping(reason, count=3):
    """Assert that this many regions say that they keep their activations, and for this reason."""
    with logged() as warnings:
        yield
    assert [reason in text for text in warnings if "keeps its activations" in text] == [True] * count, (
        warnings
    )


def check_recomputed(model, rewrite=blockwise, count=3, device="cpu"):
    with recomputing(count), keeping("", 0):
        return check(model.to(device), [x.to(device) for x in batches()], rewrite)


def check_kept(model, reason, count=3, device="cpu"):
    with keeping(reason, count), recomputing(3 - count):
        return check(model.to(device), [x.to(device) for x in batches()])


def assert_same_results(make, loop):
    """Run a loop on a model and on a transformed one, each made anew, and compare with their gradients."""
    results = []
    for rewrite in (lambda model: model, blockwise):
        torch.manual_seed(0)
        model = rewrite(make())
        torch.manual_seed(0)
        results.append([loop(model), *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def saves_memory(rewritten, reference):
    x = batches(1, size=256)[0]
    return held_bytes(rewritten, x) < 0.4 * held_bytes(reference, x)


def with_layer(make):
    def block():
        result = Block()
        result.norm = nn.Sequential(result.norm, make())
        return result

    return Stack(block)


def calling(function):
    """Return a model whose blocks each apply a function."""

    class Calling(nn.Module):
        def forward(self, x):
            return torch.sin(function(x))

    return with_layer(Calling)
