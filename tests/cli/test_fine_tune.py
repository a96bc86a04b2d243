import json
from pathlib import Path

import pytest
import torch

import fxmem
from fxmem.cli import main
from tests.training.adapters import trainers
from tests.training.adapters.conftest import fresh_accelerate_state  # noqa: F401

peft = pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

QLORA = ["--lora", "4", "--quantization", "nf4"]
STEP = ["--batch", "2", "--length", "128", "--device", "L4"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1}
    trainers.config(**sizes, dtype="bfloat16", architectures=["LlamaForCausalLM"]).save_pretrained(".")


@pytest.fixture
def as_json(capsys):
    def run(command, *arguments):
        status = main([command, ".", *arguments, "--json"])
        output, run.errors = capsys.readouterr()
        assert status == 0, run.errors
        return json.loads(output)

    return run


@pytest.mark.slow
def test_qlora_is_the_step_of_a_stock_sft_trainer(as_json, tmp_path):
    model = fxmem.build_model(".", quantization="nf4")
    keywords = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")}
    arguments = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "optim": "paged_adamw_8bit",
    }
    trainer = trainers.trainer_of("sft", tmp_path / "run", (127, 127, 126), model, keywords, **arguments)
    found = as_json("analyze", *QLORA, *STEP, "--accumulation", "4", "--optimizer", "paged_adamw_8bit")
    assert found["breakdown"] == fxmem.analyze(trainer, device="L4").breakdown
    assert found["optimizer"] == "AdamW (paged, 8-bit)"
    assert "held" not in [each["kind"] for each in found["waste"]["findings"]]
    assumed = as_json.errors.partition("Assumed: ")[2].splitlines()[0].split()
    assert (
        "--gradient-checkpointing" in assumed and "--batch" not in assumed and "SFTTrainer" in as_json.errors
    )
    again = as_json(
        "analyze", *QLORA, *STEP, "--accumulation", "4", "--optimizer", "paged_adamw_8bit", *assumed
    )
    assert again["peak_bytes"] == found["peak_bytes"] and "Assumed" not in as_json.errors


@pytest.mark.slow
def test_each_flag_moves_the_activations_its_own_way(as_json):
    trainers.config(architectures=["LlamaForCausalLM"]).save_pretrained(".")

    def held(*flags):
        flags = "--lora", "4", "--trainer", "transformers", *STEP, *flags
        return as_json("analyze", *flags)["breakdown"]["activations"]

    stock = held()
    assert held("--gradient-checkpointing") < stock < held("--attention", "eager")
    assert held("--lora-targets", "q_proj, v_proj") < stock < held("--lora-dropout", ".05")


@pytest.mark.slow
def test_liger_spares_the_trainer_of_transformers_its_logits(as_json):
    pytest.importorskip("liger_kernel")
    trainers.config(vocab_size=32000, architectures=["LlamaForCausalLM"]).save_pretrained(".")
    flags = ["--trainer", "transformers", *STEP, "--length", "512"]
    assert as_json("analyze", *flags, "--liger")["peak_bytes"] < as_json("analyze", *flags)["peak_bytes"]


def test_with_no_trainer_it_is_the_librarys_loop(as_json):
    model, ids = fxmem.build_model(".", quantization="nf4-double", lora=4), torch.zeros(2, 128).long()
    flags = ["--lora", "4", "--quantization", "nf4-double", "--trainer", "none", *STEP]
    expected = fxmem.analyze(model, {"input_ids": ids, "labels": ids}, device="L4").peak_bytes
    assert as_json("analyze", *flags)["peak_bytes"] == expected
    assert as_json("analyze", *flags, "--gradient-checkpointing")["peak_bytes"] < expected
    assert as_json("analyze", "--quantization", "int8", "--inference")["breakdown"]["gradients"] == 0


@pytest.mark.slow
def test_fit_takes_the_same_flags(as_json):
    flags = ["--lora", "4", "--lora-targets", "q_proj", "--trainer", "transformers", *STEP]
    peak = as_json("analyze", *flags)["peak_bytes"]
    assert as_json("fit", *flags, "--budget", str(peak))["batch_size"] == 2
    assert sorted(path.name for path in Path().iterdir()) == ["config.json"]


def test_a_classifier_gets_the_trainer_of_transformers(as_json, capsys):
    trainers.config(architectures=["LlamaForSequenceClassification"]).save_pretrained(".")
    assert as_json("analyze", "--lora", "4", "--length", "8")["loss"] == "the Trainer's"
    assert main(["analyze", ".", "--trainer", "trl"]) == 2 and "causal" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--quantization", "nf4"], "Add --lora"),
        (["--lora", "4", "--quantization", "int3"], "nf4"),
        (["--lora", "0"], "1 or more"),
        (["--lora-targets", "q_proj"], "needs --lora"),
        (["--lora", "4", "--lora-targets", "query"], "query"),
        (["--lora", "4", "--lora-dropout", "5"], "0.05"),
        (["--gradient-checkpointing", "--inference"], "is for training"),
        (["--liger", "--trainer", "none"], "no trainer"),
        (["--liger", "--device", "cpu"], "need a GPU"),
        (["--attention", "fast"], "fast"),
        (["--lora", "4", "--attention", "flash_attention_2", "--device", "T4"], "does not run on the T4"),
        (["--trainer", "trl", "--autocast", "fp16", "--device", "T4"], "--dtype fp32"),
        (["--lora", "4", "--optimizer", "paged_adam_8bit"], "paged_adamw_8bit"),
    ],
)
def test_a_bad_combination_names_its_cause(capsys, flags, cause):
    assert main(["analyze", ".", "--length", "8", *flags]) == 2
    output, errors = capsys.readouterr()
    assert output == "" and cause in errors.splitlines()[-1]


def test_the_flags_are_for_a_config_alone(capsys):
    assert main(["analyze", "mine.py:build", "--liger"]) == 2
    assert "--liger applies only to" in capsys.readouterr().err


def test_a_budget_covers_the_loading_of_the_weights(as_json, capsys):
    sizes = {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 1}
    trainers.config(**sizes, dtype="bfloat16", architectures=["LlamaForCausalLM"]).save_pretrained(".")
    flags = ["--quantization", "nf4", "--inference", "--length", "1", "--device", "L4"]
    found = as_json("analyze", *flags)
    assert found["binding_part"] == "load"
    assert main(["analyze", ".", *flags, "--budget", f"{found['peak_bytes']}B"]) == 3
    assert "The load's peak" in capsys.readouterr().err
