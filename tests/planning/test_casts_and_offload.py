import dataclasses

import pytest
import torch

import fxmem
from fxmem import Config
from fxmem.analysis.roofline import REGION_SECONDS
from fxmem.devices.cpu.machine import host_memory_bytes
from fxmem.planning import host_limit
from fxmem.planning.pareto import ParetoFrontier
from fxmem.planning.saved_tensors import record_saved_tensors
from fxmem.recipes import Region
from fxmem.rewrite import find_legal_regions
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.step import Step
from tests.planning.models import stack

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
    assert not Casts.of(fxmem.plan(*stack(depth=2), config=Config(mode="aggressive"), device="cpu").recipe)
    asked = fxmem.plan(*stack(depth=2), config=Config(use_mixed_precision=True), device="cpu")
    assert Casts.of(asked.recipe) == Casts(torch.bfloat16)


@pytest.mark.slow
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
    report = fxmem.analyze(lean, x, device="A100-40GB")
    assert (report.peak_bytes, report.host_bytes) == (plans[2].peak_bytes, plans[2].host_bytes)


@pytest.mark.slow
def test_the_link_decides_between_offloading_and_recomputing():
    model, x = big_stack(batch=16384)
    for link, offloads in ((1e9, False), (1e13, True)):
        card = fxmem.Card(name="card", memory_bytes=2**36, capability=(8, 0), link_bandwidth=link)
        config = Config(use_offloading=True, offload_limit_bytes=2**34)
        assert bool(fxmem.plan(model, x, budget="50%", config=config, device=card).host_bytes) == offloads


def test_copies_cost_only_the_time_that_computation_does_not_hide():
    model, x = big_stack(batch=16384)
    step = Step.parse(model[:3], x, {"device": "A100-40GB"}, "cpu")
    legal = find_legal_regions(step, Config())
    saved, regions = record_saved_tensors(step, legal), [Region("1"), Region("1", offload=True)]

    def seconds(link, regions):
        card = dataclasses.replace(step.card, link_bandwidth=link)
        return ParetoFrontier(saved, legal, card).effects(regions)[0].seconds

    assert seconds(25e9, regions) == pytest.approx(seconds(25e9, regions[:1]) + REGION_SECONDS)
    assert seconds(1e8, regions) - seconds(2e8, regions) == pytest.approx(2 * x.nbytes / 2e8)


def test_the_cpu_offloads_nothing_and_says_so():
    plan = fxmem.plan(*stack(depth=2), config=Config(use_offloading=True), budget="min", device="cpu")
    assert plan.host_bytes == 0 and any("Nothing is offloaded" in warning for warning in plan.warnings)


@pytest.fixture
def no_launcher(monkeypatch):
    for name in {name for pair in host_limit._LAUNCHERS for name in pair}:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "parallel", "ranks"),
    [
        ({}, None, 1),
        ({}, fxmem.DDP(4), 4),
        ({}, fxmem.FSDP(64), 8),
        ({"WORLD_SIZE": "2"}, None, 2),
        ({"LOCAL_WORLD_SIZE": "4"}, None, 4),
        ({"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "16"}, fxmem.DDP(16), 2),
        ({"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "16", "SLURM_NTASKS_PER_NODE": "1"}, None, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "3(x12),4", "SLURM_STEP_NUM_TASKS": "40"}, None, 4),
        ({"SLURM_NTASKS_PER_NODE": "1", "SLURM_NTASKS": "1"}, fxmem.DDP(4), 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "6", "OMPI_COMM_WORLD_SIZE": "12"}, None, 6),
        ({"LOCAL_WORLD_SIZE": "", "WORLD_SIZE": "-1"}, None, 1),
    ],
)
def test_the_ranks_of_a_host_share_the_default_limit(variables, parallel, ranks, monkeypatch, no_launcher):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert host_limit.host_limit_bytes(Config(), parallel) == host_memory_bytes() // 2 // ranks
    assert host_limit.host_limit_bytes(Config(offload_limit_bytes=5), parallel) == 5


def test_a_live_process_group_shares_the_default_limit(no_launcher):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        assert host_limit.ranks_on_this_host(None) == 4
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_a_plan_offloads_only_its_ranks_share(monkeypatch, no_launcher):
    monkeypatch.setattr(host_limit, "host_memory_bytes", lambda: 8192 * MIB)
    model, x = big_stack(batch=16384)
    step = {
        "device": "A100-40GB",
        "budget": "min",
        "config": Config(mode="conservative", use_offloading=True),
    }
    alone, shared = (fxmem.plan(model, x, parallel=ranks, **step) for ranks in (None, fxmem.DDP(4)))
    assert 0 < shared.host_bytes <= 1024 * MIB < alone.host_bytes
