import codecs
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fxmem
from fxmem.cli import main

FACTORIES = """
import torch
from torch import nn

print("a greeting")

def plain():
    block = lambda: nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    return nn.Sequential(*(block() for _ in range(4)))

def whole(batch=32):
    step = {"loss": nn.functional.mse_loss, "target": torch.zeros(batch, 64), "optimizer": "sgd"}
    return plain(), torch.zeros(batch, 64), step

def tokens():
    return nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100))

def broken():
    return 1 / 0

def nothing():
    pass
"""
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 300,
    "torch_dtype": "bfloat16",
}
SMALL = {key: LLAMA[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")}
SMALL |= {"num_hidden_layers": 1, "vocab_size": 300}
PLAIN = ["mine.py:plain", "--input-shape", "64", "--batch", "2048", "--device", "cpu"]


@pytest.fixture(autouse=True)
def in_a_folder_with_factories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(FACTORIES)


@pytest.fixture
def as_json(capsys):
    def run(*arguments, status=0):
        found = main([*arguments, "--json"])
        output, run.errors = capsys.readouterr()
        assert found == status, run.errors
        return json.loads(output)

    return run


def plain():
    namespace = {}
    exec(FACTORIES.replace("print", "str"), namespace)
    return namespace["plain"]()


def write_config(config, encode=str.encode):
    pytest.importorskip("transformers")
    Path("config.json").write_bytes(encode(json.dumps(config, indent=1)))
    return "config.json"


def test_analyze_gives_the_librarys_report_and_only_json_on_standard_output(as_json):
    flags = ["--dtype", "bf16", "--optimizer", "SGD", "--accumulation", "2", "--device", "t4"]
    step = {"dtype": "bf16", "optimizer": "sgd", "accumulation": 2, "device": "T4"}
    expected = fxmem.analyze(plain(), torch.zeros(2048, 64), **step)
    assert as_json("analyze", *PLAIN, *flags)["breakdown"] == expected.breakdown
    assert "a greeting" in as_json.errors and "in bfloat16; input 2048x64" in as_json.errors


def test_a_factory_may_bring_its_batch_and_its_step_and_flags_win(as_json):
    own = as_json("analyze", "mine.py:whole", "--batch", "8", "--device", "cpu")
    assert (own["loss"], own["optimizer"], own["breakdown"]["inputs"]) == ("mse_loss", "SGD", 2 * 8 * 64 * 4)
    assert as_json("analyze", "mine.py:whole", "--optimizer", "none")["optimizer"] == "none"
    tokens = as_json("analyze", "mine.py:tokens", "--length", "10", "--device", "cpu")
    assert tokens["breakdown"]["inputs"] == 2 * 10 * 8  # the ids, and the assumed labels


def test_the_status_says_whether_it_fits(as_json):
    peak = as_json("analyze", *PLAIN)["peak_bytes"]
    as_json("analyze", *PLAIN, "--budget", str(peak))
    as_json("analyze", *PLAIN, "--budget", str(peak - 1), status=3)
    assert "over the budget" in as_json.errors
    assert not as_json("analyze", *PLAIN, "--batch", "9000000", "--device", "T4", status=3)["fits"]
    assert main(["plan", *PLAIN, "--budget", "1MiB"]) == main(["fit", *PLAIN, "--budget", "1MiB"]) == 3


def test_ranks_share_the_weights_under_fsdp(as_json):
    alone, sharded = as_json("analyze", *PLAIN), as_json("analyze", *PLAIN, "--fsdp", "4")
    assert sharded["breakdown"]["optimizer"] < alone["breakdown"]["optimizer"] / 3
    hybrid = as_json("analyze", *PLAIN, "--mesh", "replicate=2, shard=4, param_dtype=bf16")
    assert hybrid["parallel"] == {"kind": "Mesh", "world_size": 8}
    assert hybrid["breakdown"]["optimizer"] == sharded["breakdown"]["optimizer"]


def test_analyze_writes_each_file_and_its_advice(capsys):
    assert main(["analyze", *PLAIN, "--advice", "-o", "a.json", "-o", "a.dot"]) == 0
    data = json.loads(Path("a.json").read_text())
    assert max(item["peak_bytes"] for item in data["advice"]["items"]) < data["peak_bytes"]
    assert "digraph" in Path("a.dot").read_text() and "activations" in capsys.readouterr().out


def test_a_written_plan_applies_to_the_real_model(as_json):
    printed = as_json("plan", *PLAIN, "--budget", "70%", "-o", "plan.json")
    lean = fxmem.transform(plain(), plan="plan.json")
    assert fxmem.measure(lean, torch.zeros(2048, 64), device="cpu").peak_bytes <= printed["budget_bytes"]


@pytest.mark.slow
def test_fit_gives_the_librarys_batch(as_json):
    expected = fxmem.fit(plain(), torch.zeros(2048, 64), budget="9MiB", effective_batch=4096, device="cpu")
    found = as_json("fit", *PLAIN, "--budget", "9MiB", "--effective-batch", "4096")
    assert (found["batch_size"], found["accumulation"]) == (expected.batch_size, expected.accumulation)
    larger = as_json("fit", *PLAIN, "--budget", "9MiB", "--effective-batch", "4096", "--transform")
    assert larger["batch_size"] == found["transformed"]["batch_size"] > found["batch_size"]


def test_a_torchvision_name_is_the_real_model_with_cross_entropy(as_json):
    model = pytest.importorskip("torchvision").models.squeezenet1_1()
    step = {"loss": nn.functional.cross_entropy, "target": torch.zeros(2, dtype=torch.long), "device": "cpu"}
    true = fxmem.measure(model, torch.zeros(2, 3, 64, 64), **step).peak_bytes
    found = as_json("analyze", "SqueezeNet1_1", "--batch", "2", "--input-shape", "3x64x64", "--device", "cpu")
    assert found["peak_bytes"] == pytest.approx(true, rel=0.01)


def test_a_timm_model_is_built_for_the_shape(as_json):
    pytest.importorskip("timm")
    assert as_json("analyze", "timm:test_vit", "--input-shape", "(1, 64, 64)")["model"] == "VisionTransformer"


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_config_as_people_save_it_is_the_real_model(as_json, encode):
    write_config(LLAMA, encode)
    transformers, ids = sys.modules["transformers"], torch.zeros(2, 16, dtype=torch.long)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(LLAMA)).bfloat16()
    expected = fxmem.analyze(model, {"input_ids": ids, "labels": ids}).peak_bytes
    assert as_json("analyze", ".", "--batch", "2", "--length", "16")["peak_bytes"] == expected


@pytest.mark.parametrize(
    ("config", "model"),
    [
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, "Classification"),
        (
            {"model_type": "t5", "d_kv": 8, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0},
            "T5ForCond",
        ),
        ({"model_type": "vit", "image_size": 32, "patch_size": 16}, "ViTForImageClassification"),
    ],
)
def test_each_task_gets_its_own_batch_and_labels(as_json, config, model):
    found = as_json("analyze", write_config(SMALL | config))
    assert model in found["model"] and found["loss"] == "the output's own loss"
    assert as_json("analyze", "config.json", "--inference")["breakdown"]["gradients"] == 0


@pytest.mark.parametrize(("flag", "how"), [("--compile", True), ("--compile-blocks", {"blocks": True})])
def test_a_flag_for_compiling_may_come_before_the_model(as_json, monkeypatch, flag, how):
    asked, analyze = [], fxmem.api.analyze

    def eagerly(*args, compile, **step):
        asked.append(compile)
        return analyze(*args, **step)

    monkeypatch.setattr(fxmem.api, "analyze", eagerly)
    as_json("analyze", flag, *PLAIN)
    assert asked == [how]


def test_a_hub_id_needs_only_its_config(as_json, monkeypatch, tmp_path):
    constants, commit = pytest.importorskip("huggingface_hub.constants"), "0" * 40
    repository = tmp_path / "cache" / "models--some--llama"
    for name, text in (("refs/main", commit), (f"snapshots/{commit}/config.json", json.dumps(LLAMA))):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert as_json("analyze", "some/llama", "--length", "8")["model"] == "LlamaForCausalLM"
    assert main(["analyze", "some/other"]) == 2


def test_a_configs_own_code_is_never_run(as_json, capsys):
    Path("theirs.py").write_text("open('ran', 'w')")
    remote = {"auto_map": {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}}
    as_json("analyze", write_config(LLAMA | remote | {"attn_implementation": "flash_attention_2"}))
    assert "remote code" in as_json.errors and "flash_attention_2" in as_json.errors
    assert main(["analyze", write_config(remote | {"model_type": "theirs"})]) == 2
    assert "runs no remote code" in capsys.readouterr().err and not os.path.exists("ran")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:60], "as JSON"),
        (lambda text: "", "empty"),
        (lambda text: "[]", '"model_type"'),
        (lambda text: text.replace('"hidden_size": 32', '"hidden_size": 32, "hidden_size": 64'), "twice"),
        (lambda text: text.replace('"hidden_size": 32', '"hidden_size": "32"'), "hidden_size"),
        (lambda text: text.replace('"num_hidden_layers": 2', '"num_hidden_layers": -2'), "is -2"),
        (lambda text: text.replace('"hidden_size": 32,', ""), "no hidden_size"),
        (lambda text: text.replace('"hidden_size": 32', '"hidden_size": null'), "hidden_size"),
    ],
)
def test_a_damaged_config_names_the_cause(capsys, damage, cause):
    assert main(["analyze", write_config(LLAMA, lambda text: damage(text).encode())]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "config.json" in line and cause in line


def test_the_config_is_never_written_over(capsys):
    assert main(["analyze", ".", "-o", write_config(LLAMA)]) == 2
    assert json.loads(Path("config.json").read_text()) == LLAMA


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["analyze"], "MODEL"),
        (["analyze", "mine.py"], "mine.py:build"),
        (["analyze", "yours.py:plain"], "no such file"),
        (["analyze", "mine.py:absent"], "no function or class 'absent'"),
        (["analyze", "mine.py:broken"], "mine.py:19: ZeroDivisionError"),
        (["analyze", "mine.py:nothing"], "not NoneType"),
        (["analyze", "mine.py:plain"], "--input-shape"),
        (["analyze", "mine.py:whole", "--length", "3"], "--length does not apply"),
        (["analyze", "a b\x1b[2J"], "no model's name"),
        (["analyze", *PLAIN, "--input-shape", "65"], "The step failed"),
        (["analyze", *PLAIN, "--input-shape", "3x"], "not a shape"),
        (["analyze", *PLAIN, "--batch", "0"], "1 or more"),
        (["analyze", *PLAIN, "--dtype", "fp7"], "fp7"),
        (["analyze", *PLAIN, "--device", "A100"], "A100-40GB"),
        (["analyze", *PLAIN, "--budget", "8"], "needs a unit"),
        (["analyze", *PLAIN, "--budget", "60%"], "in bytes"),
        (["analyze", *PLAIN, "-o", "a.doc"], "Cannot tell a format"),
        (["plan", *PLAIN, "-o", "a.svg"], "writes JSON"),
    ],
)
def test_an_error_is_one_line_and_no_traceback(capsys, arguments, cause):
    assert main(arguments) == 2
    output, errors = capsys.readouterr()
    line = errors.splitlines()[-1]
    assert line.startswith("fxmem: ") and cause in line and line.isprintable()
    assert output == "" and "Traceback" not in errors


def test_a_mistyped_name_gets_the_nearest(capsys):
    pytest.importorskip("torchvision")
    assert main(["analyze", "resnet5"]) == 2
    assert "resnet50" in capsys.readouterr().err


@pytest.mark.slow
def test_the_documented_commands_run(capsys):
    pytest.importorskip("torchvision")
    page = (Path(__file__).parents[2] / "docs" / "reference" / "command-line.md").read_text(encoding="utf-8")
    commands = [line.split()[1:] for line in page.splitlines() if line.startswith("fxmem ")]
    assert [main(command) for command in commands] == [0, 0, 0], capsys.readouterr().err
    assert fxmem.Plan.load("plan.json").regions and "<svg" in Path("heatmap.svg").read_text(encoding="utf-8")
