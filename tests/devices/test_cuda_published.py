"""Predictions against figures that others measured on real GPUs. The slow cases are left to the benchmark."""

import pytest

from benchmarks.published import CASES, compare

SINGLE_LAYERS = [
    case for case in CASES if case["builder"] in ("cross_entropy", "layer_norm", "rms_norm", "two_by_two")
]
MODELS = ["Llama, 32 layers", "ResNet-50, blocks checkpointed", "CS336 decoder, 1024 tokens, bf16 autocast"]


@pytest.mark.parametrize("case", SINGLE_LAYERS, ids=lambda case: case["name"])
def test_single_layers_are_exact_to_the_byte(case):
    assert {found.quantity: found.predicted for found in compare(case)} == case["figures"]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow(after=1)
def test_whole_models_are_within_their_targets_and_under_the_bound(name):
    (case,) = (case for case in CASES if case["name"] == name)
    assert [(found.quantity, found.error) for found in compare(case) if not found.holds] == []


@pytest.mark.parametrize("builder", ["liger_cross_entropy", "liger_swiglu"])
def test_ligers_kernels_are_exact_to_the_byte(builder, caplog):
    pytest.importorskip("liger_kernel")
    caplog.set_level("ERROR", "liger_kernel")  # a captured import error would keep a step's frames alive
    for case in (case for case in CASES if case["builder"] == builder):
        assert {found.quantity: found.predicted for found in compare(case)} == case["figures"]
