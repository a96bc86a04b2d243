import copy

import pytest
import torch
from torch import nn

import fxmem
from fxmem import Config
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from fxmem.rewrite.techniques import offload
from tests.planning.models import stack
from tests.random_models import assert_trains_alike, random_model

MIB = 2**20


def big_stack(batch):
    with torch.device("meta"):
        return stack(depth=8, width=1024, batch=batch)


def test_regions_drop_the_16_bit_copies_of_weights_that_autocast_holds():
    model, x = big_stack(batch=256)
    step = {"device": "A100-40GB", "optimizer": "sgd", "accumulation": 2}
    config = Config(mode="conservative", use_mixed_precision=True)
    plain = fxmem.analyze(model, x, autocast="bf16", **step).peak_bytes
    copies = sum(parameter.numel() * 2 for parameter in model.parameters())
    assert fxmem.plan(model, x, config=config, budget="min", **step).peak_bytes < plain - 0.75 * copies


def test_no_mode_turns_casts_on_and_a_request_is_honoured_on_the_cpu():
    assert (
        fxmem.plan(*stack(depth=2), config=Config(mode="aggressive"), device="cpu").recipe.cast_dtype is None
    )
    asked = fxmem.plan(*stack(depth=2), config=Config(use_mixed_precision=True), device="cpu")
    assert asked.recipe.cast_dtype is torch.bfloat16


def test_offloading_goes_below_recomputation_within_the_hosts_limit():
    model, x = big_stack(batch=16384)
    step = {"device": "A100-40GB", "budget": "min"}
    limits = (0, 512 * MIB, 8192 * MIB)
    configs = [Config(mode="conservative", use_offloading=True, offload_limit_bytes=n) for n in limits]
    plans = [fxmem.plan(model, x, config=config, **step) for config in configs]
    assert plans[0].peak_bytes > plans[1].peak_bytes > plans[2].peak_bytes
    assert all(plan.host_bytes <= limit for plan, limit in zip(plans, limits, strict=True))
    lean = fxmem.transform(model, plan=plans[2])
    assert "offload" in lean.code
    assert fxmem.analyze(lean, x, device="A100-40GB").peak_bytes == plans[2].peak_bytes


def test_the_link_decides_between_offloading_and_recomputing():
    model, x = big_stack(batch=16384)
    for link, offloads in ((1e9, False), (1e13, True)):
        card = fxmem.Card(name="card", memory_bytes=2**36, capability=(8, 0), link_bandwidth=link)
        config = Config(use_offloading=True, offload_limit_bytes=2**34)
        assert bool(fxmem.plan(model, x, budget="50%", config=config, device=card).host_bytes) == offloads


def test_the_cpu_offloads_nothing_and_says_so():
    plan = fxmem.plan(*stack(depth=2), config=Config(use_offloading=True), budget="min", device="cpu")
    assert plan.host_bytes == 0 and any("Nothing is offloaded" in warning for warning in plan.warnings)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """On the CPU, the same copies are made between two places on the host."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(offload, "SMALLEST_OFFLOAD", 1)
    monkeypatch.setattr(offload, "is_on_device", lambda tensor: True)
    return request.param


def assert_offloads_alike(model, x, regions):
    assert_trains_alike(apply(copy.deepcopy(model), Recipe(regions)), copy.deepcopy(model), [x, x, x])


@pytest.mark.parametrize("seed", range(6))
def test_offloaded_random_graphs_train_alike(seed, device):
    model, x = random_model(seed)
    assert_offloads_alike(model.to(device), x.to(device), (Region("", offload=True),))


def test_offloading_a_region_and_parts_of_one_storage_that_change_in_turn(device):
    model, x = stack(depth=2, batch=8)
    model = nn.Sequential(*model, nn.GRUCell(32, 32)).to(device)  # on the CPU it fills its gates in place
    assert_offloads_alike(
        model, x.to(device), (Region("0"), Region("0", offload=True), Region("2", offload=True))
    )


def test_a_weight_that_changes_before_backward_is_noticed(device):
    model, x = stack(depth=1, batch=8)
    loss = apply(model.to(device), Recipe((Region("0", offload=True),)))(x.to(device)).sum()
    with torch.no_grad():
        model[0].down.weight.add_(1)
    with pytest.raises(fxmem.FxmemError, match="inplace"):
        loss.backward()
