import json

import pytest
import torch
from torch import nn

import fxmem
from fxmem import Mesh
from fxmem.cli import main
from fxmem.planning.layouts import search
from fxmem.planning.layouts.settings import settings_for
from fxmem.step import Step

GIB = 2**30
PLAN = {"*.up": "colwise", "*.down": "rowwise"}
STEP = {"device": "A100-80GB", "loss": torch.sum}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x)))


def case(width=4096, rows=2, depth=2):
    """With the defaults, its fp32 weights take 1 GiB."""
    with torch.device("meta"):
        return nn.Sequential(*(Block(width) for _ in range(depth))), torch.empty(rows, width)


def test_each_listed_layout_is_what_analyze_predicts_and_the_fastest_comes_first(monkeypatch):
    captured, predict = [], search.predict
    monkeypatch.setattr(
        search, "predict", lambda step: captured.append(step.options.parallel) or predict(step)
    )
    model, batch = case()
    found = fxmem.layouts(model, batch, cards=2, budget="4GiB", parallel=Mesh(tp_plan=PLAN), **STEP)
    assert {(each.parallel.shard, each.parallel.tensor, each.parallel.pipeline) for each in found} == {
        (2, 1, 1),
        (1, 2, 1),
        (1, 1, 2),
    }
    assert len(captured) == 4 and "rules out 1 of 4" in found.notes[0]  # DDP; no plan and no search yet
    assert next(each for each in found if each.parallel.pipeline > 1).plan is None
    speeds = [2 * each.parallel.data_ranks / each.step_seconds for each in found]
    assert speeds == sorted(speeds, reverse=True) == [each.samples_per_second for each in found]
    for each in found:
        report = fxmem.analyze(model, batch, parallel=each.parallel, **STEP)
        assert report.fits and report.peak_bytes == each.peak_bytes <= 4 * GIB
    found.sort(key=lambda each: -each.parallel.pipeline)  # torchrun has no lines for a pipeline
    assert "The first for torchrun: " in str(found) and "init_device_mesh" in str(found)


def test_a_layout_that_only_arithmetic_allows_is_not_listed():
    model, batch = case(rows=1)
    peak = fxmem.analyze(model, batch, parallel=Mesh(shard=2), **STEP).peak_bytes
    found = fxmem.layouts(model, batch, cards=2, budget=peak - 1, checkpointing=False, **STEP)
    assert found == [] and found.notes[0].startswith("shard=2 is over the budget")


def test_the_fewest_gpus_and_the_figures_that_wait_until_they_are_read():
    model, batch = case(rows=1)
    found = fxmem.layouts(model, batch, budget="4GiB", checkpointing=False, **STEP)
    assert found.cards == 2 and fxmem.analyze(model, batch, **STEP).peak_bytes > 4 * GIB
    assert found[0].plan.peak_bytes == found[0].peak_bytes


def test_checkpointing_is_tried_if_nothing_else_fits():
    model, batch = case(64, 2**20, 4)
    (layout,) = fxmem.layouts(model, batch, cards=1, budget="7GiB", **STEP)
    lean = fxmem.transform(model)
    assert layout.checkpointing and "fxmem.transform(model)" in layout.settings["torchrun"]
    assert fxmem.analyze(lean, batch, **STEP).peak_bytes == layout.peak_bytes


def test_a_checkpointed_layout_comes_first_if_it_is_faster_than_the_plain_one_that_fits():
    cluster, options = fxmem.Cluster(peer_bandwidth=1e8), Mesh(tp_plan=PLAN, micro_batches=3)
    found = fxmem.layouts(
        *case(64, 2**20, 4), cards=2, budget="8GiB", cluster=cluster, parallel=options, **STEP
    )
    assert (found[0].checkpointing, found[0].parallel.data_ranks) == (True, 2)
    assert (found[-1].checkpointing, found[-1].parallel.tensor) == (False, 2)


def test_the_largest_micro_batch_is_fits():
    model, batch = case(2048, 8, 1)
    (layout,) = fxmem.layouts(model, batch, cards=1, budget="1GiB", **STEP)
    assert layout.micro_batch == pytest.approx(
        fxmem.fit(model, batch, budget="1GiB", **STEP).batch_size, 0.01
    )


def test_a_slow_network_costs_what_a_ring_sends():
    cluster = fxmem.Cluster(gpus_per_machine=1, network_bandwidth=1e9)
    best = fxmem.layouts(*case(rows=1), cards=4, cluster=cluster, top=1, **STEP)[0]
    assert best.parallel == Mesh(replicate=4)  # FSDP would send the weights too
    assert best.communication_seconds == pytest.approx(2 * 3 / 4 * GIB / 1e9, rel=0.01)


def settings(mesh, model, batch, recomputes=False):
    return settings_for(Step.parse(model, batch, STEP), mesh, recomputes, min(mesh.world_size, 8))


def test_the_torchrun_lines_make_the_layout():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, batch = case(8)
    text = settings(Mesh(2, 2, 4, tp_plan=PLAN), model, batch)["torchrun"]
    assert "--nnodes 2 --nproc-per-node 8" in text
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=16)
    try:
        exec(text.replace('"cuda"', '"cpu"').replace("torch.cuda.is_available()", "False"), {"model": model})
        assert model[1].up.weight.to_local().shape == (4, 8)
        assert model[1].down.weight.to_local().shape == (4, 8)
        assert model[1].up.weight.device_mesh.mesh_dim_names == ("replicate", "shard", "tensor")
    finally:
        torch.distributed.destroy_process_group()


def test_accelerate_reads_its_settings(tmp_path):
    launch = pytest.importorskip("accelerate.commands.launch")
    file = tmp_path / "layout.yaml"
    file.write_text(settings(Mesh(2, 4, 2, tp_plan=PLAN), *case(8), recomputes=True)["accelerate"])
    parser = launch.launch_command_parser()
    config, known = launch.load_config_from_file(str(file)), vars(parser.parse_args(["train.py"]))
    assert {*config.fsdp_config, *config.parallelism_config} <= set(known)
    assert (config.num_processes, config.num_machines) == (16, 2)
    assert [*config.parallelism_config.values()] == [2, 4, 2, 1]
    assert config.fsdp_config["fsdp_activation_checkpointing"] is True


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"cards": 0}, "cards=0 must be"),
        ({"cards": True}, "cards=True must be"),
        ({"budget": "50%"}, "in bytes"),
        ({"device": "cpu"}, "Name one"),
        ({"parallel": fxmem.ZeRO(2, 3)}, "compares meshes"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises(fxmem.InputError, match=message):
        fxmem.layouts(*case(8), **keywords)


def test_the_command(tmp_path, capsys):
    (tmp_path / "net.py").write_text("import torch\ndef make():\n    return torch.nn.Linear(512, 512)\n")
    words = ["layouts", f"{tmp_path}/net.py:make", "--input-shape", "512", "--cards", "1", "--device", "T4"]
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["layouts"][0]["mesh"]["shard"] == 1
    assert main([*words, "--budget", "1MiB"]) == 3
    assert "No layout was found to fit 1 x T4" in capsys.readouterr().out
