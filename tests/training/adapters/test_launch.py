"""Accelerate's and the trainers' own settings for DeepSpeed and FSDP."""

import json
import types

import pytest
import torch

import fxmem
from fxmem import InputError, Mesh, ZeRO
from fxmem.parallel import FSDP1
from fxmem.training.steps import MISSING, step_of
from tests.capture.parallel.test_zero import AUTO
from tests.training.adapters import trainers

IDS = torch.zeros(2, 64, dtype=torch.long)
BATCH = {"input_ids": IDS, "labels": IDS}
HEAD = "compute_environment: LOCAL_MACHINE\nnum_machines: 1\nnum_processes: 4\nmixed_precision: bf16\n"
FSDP = """distributed_type: FSDP
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_offload_params: false
"""


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (file := tmp_path / "accelerate.yaml").write_text(text, encoding="utf-8-sig")
        return file

    return save


def options_of(target, parallel, batch=BATCH):
    return step_of(target, batch, {"parallel": parallel, "device": "H100"}).options


def test_deepspeed_by_accelerates_own_entries_or_by_a_file_beside_them(saved, tmp_path):
    section = f"{HEAD}distributed_type: DEEPSPEED\ndeepspeed_config:\n"
    entries = "  zero_stage: 3\n  offload_optimizer_device: cpu\n  offload_param_device: none\n"
    options = options_of(trainers.llama(), saved(f"{section}{entries}  gradient_accumulation_steps: 4\n"))
    zero = options.parallel
    assert (zero.world_size, zero.stage, zero.offload_optimizer, zero.offload_param) == (4, 3, True, None)
    assert (options.accumulation, options.autocast, zero.settings.precision(None)) == (
        4,
        None,
        torch.bfloat16,
    )

    (tmp_path / "zero.json").write_text(json.dumps(AUTO))
    options = options_of(trainers.llama(), saved(f"{section}  deepspeed_config_file: configs/zero.json\n"))
    assert options.parallel.config == {**AUTO, "bf16": {"enabled": True}}


def test_fsdp_by_accelerates_file(saved):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model, policy = trainers.llama().bfloat16(), MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    options = options_of(model, saved(f"{HEAD}{FSDP}  fsdp_version: 2\n"))
    units = ["LlamaDecoderLayer", "model.embed_tokens"]
    assert options.parallel == Mesh(shard=4, units=units, mp_policy=policy, no_sync=True)
    assert (options.dtype, options.autocast) == (torch.float32, torch.bfloat16)
    ignoring = options_of(model, saved(f"{HEAD}{FSDP}  fsdp_version: 2\n  fsdp_ignored_modules: lm_.*\n"))
    assert ignoring.parallel.ignored_params == ("lm_head.weight",)

    first = options_of(model, saved(f"{HEAD}{FSDP}  fsdp_sharding_strategy: 2\n")).parallel
    assert type(first) is FSDP1 and (first.sharding_strategy, first.units) == ("SHARD_GRAD_OP", (units[0],))


def test_fsdps_own_checkpointing_is_counted(saved):
    model, text = trainers.llama(use_cache=False, num_hidden_layers=4), f"{HEAD}{FSDP}  fsdp_version: 2\n"
    plain, lean = (
        fxmem.analyze(model, BATCH, device="cpu", parallel=saved(text + more)).peak_bytes
        for more in ("", "  fsdp_activation_checkpointing: true\n")
    )
    assert lean < 0.8 * plain


def test_a_trainer_fills_in_auto_and_leaves_autocast_to_the_engine(tmp_path):
    trainer = trainers.trainer_of("plain", tmp_path, bf16=True, gradient_accumulation_steps=2)
    report = fxmem.analyze(trainer, device="H100", parallel=ZeRO(4, config=AUTO))
    assert any("weights in bfloat16" in text for text in report.warnings)
    unlike = {**AUTO, "gradient_accumulation_steps": 8}
    assert (
        step_of(trainer, MISSING, {"parallel": ZeRO(4, config=unlike), "device": "H100"}).trainer.accumulation
        == 8
    )
    assert trainer.args.bf16 and trainer.args.gradient_accumulation_steps == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_processes: [", "is not YAML"),
        ("model: llama", "no num_processes"),
        ("num_processes: many", "whole number"),
        (f"{HEAD}distributed_type: MEGATRON_LM", "does not predict"),
        (f"{HEAD}{FSDP}parallelism_config:\n  parallelism_config_tp_size: 8", "do not multiply"),
    ],
)
def test_a_wrong_file_names_its_cause(saved, text, message):
    with pytest.raises(InputError, match=message):
        options_of(torch.nn.Linear(2, 2), saved(text))


@pytest.mark.parametrize("version", [1, 2])
def test_a_trainer_runs_under_the_files_fsdp(saved, tmp_path, version):
    trainer = trainers.trainer_of("plain", tmp_path, lengths=(9,), bf16=True)
    report = fxmem.analyze(trainer, device="H100", parallel=saved(f"{HEAD}{FSDP}  fsdp_version: {version}\n"))
    assert report.to_dict()["parallel"]["world_size"] == 4
    assert any("2 x LlamaDecoderLayer" in text for text in report.warnings)


def test_an_accelerators_plugin_says_what_its_file_does(saved, monkeypatch):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator = object.__new__(Accelerator)  # a real one takes the plugin only in a job on GPUs
    known = {"num_processes": 4, "mixed_precision": "bf16", "gradient_accumulation_steps": 1}
    for name, value in {**known, "parallelism_config": None}.items():
        monkeypatch.setattr(Accelerator, name, value)
    accelerator.state = types.SimpleNamespace(fsdp_plugin=plugin)
    file = saved(f"{HEAD}{FSDP}  fsdp_version: 2\n")
    assert options_of(trainers.llama(), accelerator) == options_of(trainers.llama(), file)


def test_the_command_takes_both_kinds_of_file(saved, tmp_path, capsys):
    from fxmem.cli import main

    trainers.config().save_pretrained(tmp_path)
    (tmp_path / "zero.json").write_text(json.dumps(AUTO))
    file = saved(
        f"{HEAD}distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: zero.json\n"
    )
    peaks = []
    for flags in (["--accelerate", str(file)], ["--zero", "4", "--deepspeed", str(tmp_path / "zero.json")]):
        common = ["--device", "H100", "--autocast", "bf16", "--length", "8", "--json"]
        main(["analyze", str(tmp_path), *common, *flags])
        report = json.loads(capsys.readouterr().out)
        assert report["parallel"]["kind"] == "ZeRO"
        peaks.append(report["peak_bytes"])
    assert peaks[0] == peaks[1]
