"""ZeRO, against the peaks of the real engine that `python -m benchmarks.zero measure` has stored."""

import json

import pytest
import torch
from torch import nn

import fxmem
from benchmarks import zero
from fxmem import InputError, ZeRO

AUTO = {
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none", "pin_memory": True},
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_reuse_distance": 0,
        "sub_group_size": 1e9,
    },
    "gradient_accumulation_steps": "auto",
    "train_batch_size": "auto",
}
WIDTH, DEPTH = 1024, 4
WEIGHTS = DEPTH * WIDTH * WIDTH


def stack():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))
        model.config = type("Config", (), {"hidden_size": WIDTH})
        return model, torch.empty(8, WIDTH)


def analyzed(parallel, **step):
    return fxmem.analyze(*stack(), device="H100", parallel=parallel, **step)


def with_zero(**entries):
    return {**AUTO, "zero_optimization": {**AUTO["zero_optimization"], **entries}}


@pytest.mark.parametrize("case", [case for case in zero.CASES if case[0] == "MLP"], ids=zero.name_of)
def test_the_model_meets_the_real_engine(case):
    assert zero.predicted_peaks(case) == pytest.approx(zero.true_peaks(case), rel=zero.LIMIT)


def test_auto_is_filled_in_as_the_trainer_does():
    sizes = {"reduce_bucket_size": WIDTH**2, "stage3_prefetch_bucket_size": int(0.9 * WIDTH**2)}
    written = with_zero(**sizes, stage3_param_persistence_threshold=10 * WIDTH) | {"bf16": {"enabled": True}}
    report = analyzed(ZeRO(4, config=AUTO), autocast="bf16")
    assert report.peak_bytes == analyzed(ZeRO(4, config=written)).peak_bytes
    assert any("modelled" in text and "bfloat16" in text for text in report.warnings)


@pytest.mark.parametrize(
    ("stage", "offloads", "on_gpu", "on_host"),  # in bytes a weight
    [
        (2, {}, 2 + 12 / 4, 0),
        (3, {}, (2 + 2 + 12) / 4, 0),
        (3, {"offload_optimizer": True}, 2 / 4, (2 + 16) / 4),
        (3, {"offload_optimizer": True, "offload_param": True}, 0, (2 + 2 + 16) / 4),
    ],
)
def test_what_stays_between_steps_is_the_papers_arithmetic(stage, offloads, on_gpu, on_host):
    config = {"bf16": {"enabled": True}, "zero_optimization": {"reduce_bucket_size": 8}}
    report = analyzed(ZeRO(4, stage, config, **offloads))
    overhead = analyzed(None, optimizer="sgd").between_steps_bytes - 4 * WEIGHTS  # cuBLAS's, and the batch
    assert report.between_steps_bytes - overhead == pytest.approx(on_gpu * WEIGHTS, abs=0.01 * WEIGHTS)
    assert report.host_bytes == on_host * WEIGHTS


def test_the_engines_own_loop_and_a_plain_one_accumulate_as_the_built_in_loop():
    def engines(model, batch, optimizer):
        model.backward(model(batch).sum())
        model.step()

    def plain(model, batch, optimizer):
        for _ in range(3):
            model(batch).sum().backward()
        optimizer.step()

    parallel = ZeRO(4, config=with_zero(stage=1, overlap_comm=True) | {"gradient_accumulation_steps": 3})
    built_in = analyzed(parallel, loss=torch.sum)
    for step in (engines, plain):
        found = analyzed(parallel, step=step).to_dict()["phase_peaks"]["backward"]
        assert found == pytest.approx(built_in.to_dict()["phase_peaks"]["backward"], rel=0.01)


def test_the_users_model_and_optimizer_stay_as_they_were():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    before = [dict(vars(each)) for each in (optimizer, *model.modules())], dict(optimizer.state)
    fxmem.analyze(model, torch.ones(2, 8), optimizer=optimizer, parallel=ZeRO(2, 3), autocast="bf16")
    for old, each in zip(before[0], (optimizer, *model.modules()), strict=True):
        assert old.keys() == vars(each).keys() and all(old[key] is vars(each)[key] for key in old)
    assert all(optimizer.state[p] is before[1][p] and p.dtype is torch.float32 for p in model.parameters())
    assert not model[0]._forward_hooks and not model._forward_pre_hooks


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_is_the_same_config(tmp_path, encoding):
    config = {**AUTO, "wandb": {"project": "http://é # ,}"}}
    text = json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "  // why\r\n", 3)
    file = tmp_path / "ds config.json"
    file.write_text(f"# ours\n/* two\nlines */{text[:-1]},\n}}", encoding=encoding)
    assert ZeRO(8, config=file) == ZeRO(8, config=str(file)) == ZeRO(8, 3, config)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs a stage"),
        ({"config": with_zero(stage=0)}, "use DDP"),
        ({"stage": 2, "config": AUTO}, "contradicts"),
        ({"stage": 2, "offload_param": True}, "needs stage 3"),
        ({"config": "no such file.json"}, "Cannot read no such file.json"),
        ({"config": '{"zero_optimization": {"stage": 3}'}, "line 1"),
        ({"config": '{"bf16": {}, "bf16": {}}'}, "'bf16' twice"),
        ({"config": with_zero(reduce_bucket_size="big")}, "reduce_bucket_size='big'"),
        ({"config": with_zero(offload_optimiser={"device": "cpu"})}, "Did you mean offload_optimizer"),
        ({"config": with_zero(offload_optimizer="cpu")}, "must be an object"),
        ({"config": with_zero(zero_hpz_partition_size=8)}, "does not model"),
        ({"stage": 1, "config": {"fp16": {"enabled": True}, "bf16": {"enabled": "true"}}}, "both"),
    ],
)
def test_a_wrong_config_names_its_cause(keywords, message):
    with pytest.raises(InputError, match=message):
        ZeRO(8, **keywords)


def test_stage_3_is_not_planned_for_and_its_advice_is_for_deepspeed():
    with pytest.raises(InputError, match="plans no regions"):
        fxmem.plan(*stack(), device="H100", parallel=ZeRO(4, 3))
    advice = str(analyzed(ZeRO(4, config=AUTO)).advice)
    assert "autocast" not in advice and "fxmem.accumulate" not in advice and "fxmem.transform" not in advice
