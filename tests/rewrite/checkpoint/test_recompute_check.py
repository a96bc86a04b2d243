"""The samples by which a region checks its repetition."""

import math
import random

import pytest
import torch

from fxmem.rewrite.checkpoint.recompute_check import agree, rounding_of, sample


@pytest.mark.parametrize("seed", range(20))
def test_a_sample_is_of_the_tensors_values_whatever_its_strides(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 20) for _ in range(rng.randint(0, 4))]
    tensor = torch.arange(math.prod(shape) + 3.0)[3:].view(shape).requires_grad_()
    tensor = tensor.permute(rng.sample(range(len(shape)), len(shape)))
    assert sample(tensor) == sample(tensor.contiguous())
    assert len(set(sample(tensor))) == len(sample(tensor)) <= 32
    assert set(sample(tensor)) <= set(tensor.flatten().tolist())


def test_memory_that_may_be_uninitialised_is_left_out():
    padded = torch.ones(64, 8)
    padded[1:] = 7.0
    assert set(sample(padded.requires_grad_())) == {1.0}
    assert sample(torch.empty(8)) is None
    assert sample(torch.empty(0, 8, requires_grad=True)) is None


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_sums_in_another_order_agree_and_a_changed_factor_does_not(dtype):
    terms = torch.randn(16, 8, generator=torch.Generator().manual_seed(0), dtype=dtype, requires_grad=True)
    forwards, backwards = sum(terms), sum(terms.flip(0))
    assert sample(forwards) != sample(backwards)
    assert agree(sample(forwards), sample(backwards), rounding_of(forwards))
    assert not agree(sample(forwards), sample(forwards * 1.2), rounding_of(forwards))


def test_an_overflow_is_the_loss_scalers_business():
    assert agree([math.nan, math.inf, 1.0], [math.nan, 6e4, 1.0], 1e-3)
    assert not agree([math.nan, math.inf, 1.0], [math.nan, math.inf, 2.0], 1e-3)
