"""A region is recomputed under the settings that torch had in its forward."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxmem
from fxmem._torch.switches import read_switches
from fxmem.rewrite.state.kernel_flags import Settings
from tests.rewrite.checkpoint.recomputing import (
    assert_same_results,
    calling,
    check_recomputed,
    recomputing,
    with_layer,
)
from tests.rewrite.rewriting import Block, Stack, batches


class Seeded(nn.Module):
    def forward(self, x):
        torch.manual_seed(3)
        return (x * torch.rand(8)).sin()


class Forking(nn.Module):
    def forward(self, x):
        with torch.random.fork_rng(devices=[]):
            noise = torch.rand(8)
        return (x * noise).sin()


class Switching(nn.Module):
    def forward(self, x):
        torch.set_default_dtype(torch.float64)
        noise = torch.rand(8)
        torch.set_default_dtype(torch.float32)
        return (x * noise.float()).sin()


@pytest.mark.parametrize("make", [Seeded, Forking, Switching])
def test_a_graph_does_not_lose_what_forward_does_to_torchs_own_state(make):
    x = batches(1, 512)[0]
    check_recomputed(with_layer(make), lambda model: fxmem.transform(model, x, budget="min"), None)


class Attention(Block):
    def forward(self, x):
        y = self.up(self.norm(x)).view(1, 1, len(x), -1)
        y = nn.functional.scaled_dot_product_attention(y, y, y)[0, 0]
        return x + self.down(y) + self.down(y * 2)


CONTEXTS = {
    "autocast": lambda device: torch.autocast(device, dtype=torch.bfloat16),
    "backend": lambda _: sdpa_kernel(SDPBackend.MATH),
    "order": lambda _: sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION], set_priority=True),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_the_recomputation_runs_under_the_settings_of_forward(context, device):
    def loop(model):
        with CONTEXTS[context](device):
            loss = model(x).float().square().sum()
        loss.backward()

    x = batches()[0].to(device)
    Stack(Attention).to(device)(x)  # a process's first attention call may change the order by itself
    before = Settings.now()
    with recomputing():
        assert_same_results(lambda: Stack(Attention).to(device), loop)
    assert Settings.now() == before


def test_a_backend_that_is_turned_off_in_forward_is_off_in_the_recomputation():
    def loop(model):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            loss = model(batches()[0]).sum()
        loss.backward()

    before = read_switches()
    with recomputing():
        assert_same_results(lambda: calling(lambda x: x * (1 + torch.backends.mkldnn.enabled)), loop)
    assert read_switches() == before
