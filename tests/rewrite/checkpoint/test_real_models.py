"""The checks on a region find nothing wrong with ordinary models."""

import pytest
from torch import nn

from tests.random_models import train
from tests.rewrite import architectures
from tests.rewrite.checkpoint.recomputing import assert_same_results, keeping, recomputing, with_layer
from tests.rewrite.rewriting import batches, blockwise, look


@pytest.mark.parametrize("make", architectures.ALL)
def test_every_region_is_recomputed(make):
    model, inputs = make()
    rewritten = blockwise(model)
    assert rewritten.recipe.regions
    with keeping("", 0), recomputing(len(rewritten.recipe.regions)):
        train(rewritten, [inputs, inputs])


@pytest.mark.parametrize("name", ["llama", "t5", "lora", "resnet", "swin"])
def test_an_example_input_rules_out_no_block(name):
    found = look(*getattr(architectures, name)())
    assert found.blocks
    assert set(found.blocks) <= found.wholes


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_layers_are_recomputed_from_their_first_call(bits):
    layers = pytest.importorskip("bitsandbytes").nn

    def quantized():
        if bits == 4:
            return layers.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu")
        return layers.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False).to("cpu")

    def make():
        return with_layer(lambda: nn.Sequential(nn.Linear(8, 64), quantized(), nn.Linear(64, 8)))

    def loop(model):
        for x in batches():
            model(x).sum().backward()

    with keeping("", 0), recomputing():
        assert_same_results(make, loop)
