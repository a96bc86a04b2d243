import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxmem
from benchmarks.meter import pinned_during, true_peak
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from fxmem.rewrite.techniques import offload, pinned_pages
from fxmem.rewrite.techniques.pinned_pages import SMALL_COPIES_BYTES
from tests.planning.models import stack
from tests.random_models import assert_trains_alike, random_model
from tests.test_stored import STORED
from tests.truth import without_absent_workspaces

MIB = 2**20
GPUS = [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("cuda:1", marks=pytest.mark.gpus(2))]


@pytest.fixture
def device(device, monkeypatch):
    """Every tensor travels, over several pages. On the CPU it goes between two places on the host."""
    monkeypatch.setattr(offload, "SMALLEST_OFFLOAD", 1)
    monkeypatch.setattr(pinned_pages, "PAGE_BYTES", 2048)
    if device == "cpu":
        monkeypatch.setattr(offload, "is_on_device", lambda tensor: True)
    return device


def assert_offloads_alike(model, x, regions):
    for techniques in ([offload.Overlap()], []):
        lean = apply(copy.deepcopy(model), Recipe(regions, (), techniques))
        assert_trains_alike(lean, copy.deepcopy(model), [x, x])


@pytest.mark.parametrize("seed", range(6))
def test_offloaded_random_graphs_train_alike(seed, device):
    model, x = random_model(seed)
    assert_offloads_alike(model.to(device), x.to(device), (Region("", offload=True),))


def test_offloading_a_region_and_parts_of_one_storage_that_change_in_turn(device):
    model, x = stack(depth=2, batch=8)
    last = nn.GRUCell(32, 32) if device == "cpu" else nn.GLU()  # only the CPU's cell fills its gates in place
    model = nn.Sequential(*model, last).to(device)
    assert_offloads_alike(
        model, x.to(device), (Region("0"), Region("0", offload=True), Region("2", offload=True))
    )


def test_noise_that_is_drawn_after_it_is_saved_comes_back_drawn(device):
    model = nn.Sequential(nn.Linear(32, 32), nn.RReLU(), nn.Linear(32, 32)).to(device)
    assert_offloads_alike(model, torch.randn(8, 32, device=device), (Region("", offload=True),))


def test_a_weight_that_changes_before_backward_is_noticed(device):
    model, x = stack(depth=1, batch=8)
    loss = apply(model.to(device), Recipe((Region("0", offload=True),)))(x.to(device)).sum()
    with torch.no_grad():
        model[0].down.weight.add_(1)
    with pytest.raises(fxmem.FxmemError, match="inplace"):
        loss.backward()


def test_tensors_of_any_dtype_and_size_come_back_whole(device):
    draw, pages = random.Random(0), pinned_pages.Pages()
    dtypes = torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128
    counts = [512, 1, 2048, *(draw.randint(1, 3000) for _ in range(30))]
    tensors = [torch.randint(-9, 9, (count,)).to(draw.choice(dtypes)).to(device) for count in counts]
    copies = [pinned_pages.HostCopy(tensor, pages) for tensor in tensors]
    for each, tensor in zip(copies, tensors, strict=True):
        each.send(tensor)
    torch.testing.assert_close([each.fetch().result() for each in copies], tensors, rtol=0, atol=0)


class Aliased(nn.Linear):
    """It saves one storage under two version counters, so that storage travels twice."""

    def forward(self, x):
        y = super().forward(x)
        return y.sin() * y.data.view_as(y)


def layers(kind):
    return nn.Sequential(*(nn.Sequential(kind(16, 16), nn.GELU()) for _ in range(6)))


def offloading(limit):
    return fxmem.Config(mode="conservative", use_offloading=True, offload_limit_bytes=limit)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("kind", "limit"), [(nn.Linear, 24 * MIB), (Aliased, 64 * MIB), (Aliased, 24 * MIB)])
def test_torch_pins_what_the_plan_says_over_steps_of_any_size(kind, limit, gpu):
    model, x = layers(kind).to(gpu), torch.randn(2**15 + 1, 16, device=gpu)  # just over a power of two
    lean = fxmem.transform(model, x, budget="min", config=offloading(limit), optimizer=None)

    def run():
        for rows in (len(x), 20_000, 9_000, len(x)):
            lean(x[:rows].clone()).sum().backward()

    pages = lean.plan.host_bytes - SMALL_COPIES_BYTES
    assert 0 < pages <= pinned_during(run)[1] <= lean.plan.host_bytes <= limit


@pytest.mark.cuda
def test_a_larger_batch_is_planned_for_again_if_it_would_pin_too_much():
    model = fxmem.wrap(layers(nn.Linear).cuda(), offloading(16 * MIB), budget="min")

    def run():
        for rows in (2**13, 2**16):
            model(torch.randn(rows, 16, device="cuda")).sum().backward()
            model.zero_grad()

    assert 0 < pinned_during(run)[1] <= 16 * MIB


class Checkpointed(nn.Module):
    """It checkpoints its blocks by itself, as transformers' models do."""

    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(16, 16, bias=False), reentrant  # the lane has no scratch
        self.blocks = nn.ModuleList(nn.Sequential(copy.deepcopy(self.first), nn.GELU()) for _ in range(8))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x.square().mean()


@pytest.mark.cuda
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_tensors_in_flight_are_predicted(reentrant, monkeypatch):
    without_absent_workspaces(monkeypatch)

    def make():
        return Checkpointed(reentrant).cuda(), torch.randn(2**13, 16, device="cuda")

    def build():
        others.append(torch.cuda.memory_reserved())  # of earlier tests, whose free parts may serve this one
        model, x = make()
        lean = fxmem.transform(model, plan=plan)
        return lambda: (lean.zero_grad(), lean(x).backward())

    others = []
    plan = fxmem.plan(*make(), budget="min", config=offloading(64 * MIB), optimizer=None)
    report = fxmem.analyze(fxmem.transform(make()[0], plan=plan), make()[1], optimizer=None)
    allocated, reserved = report.peak_bytes, report.reserved_bytes
    del report
    peak = true_peak(build, "cuda")
    assert peak == pytest.approx(allocated, rel=0.02)
    assert reserved <= torch.cuda.max_memory_reserved() <= reserved + others[0]
    assert plan.host_bytes and peak < 0.7 * plan.baseline_peak_bytes


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_plan_keeps_its_peak_and_only_a_new_one_overlaps(version):
    plan = fxmem.Plan.load(STORED / f"plan-{version}-offload.json")
    model, x = stack(depth=6, batch=8192)
    lean = pickle.loads(pickle.dumps(fxmem.transform(model, plan=plan)))
    assert fxmem.analyze(lean, x, device="A100-40GB", loss=torch.sum).peak_bytes == plan.peak_bytes
    assert plan.host_bytes and plan.recipe.to_dict()["version"] == version
    path = next(region.module for region in plan.recipe.regions if region.offload)
    part = pickle.loads(pickle.dumps(lean.get_submodule(path)))
    part(x[:2])
    assert bool(offload.Overlap.of(part.forward.recipe)) == (version == 2)
