import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxmem
from fxmem._utils import optimizer_names
from fxmem.cli import main
from tests.diagnose.test_messages import FRAGMENTED
from tests.planning.models import stack

STORED = str(Path(__file__).parents[1] / "stored/report-1.json")


def test_a_message_is_an_argument_words_a_file_or_standard_input(capsys, monkeypatch, tmp_path):
    (tmp_path / "train.log").write_text(FRAGMENTED)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FRAGMENTED.encode())))
    for words in ([FRAGMENTED], FRAGMENTED.split(), [str(tmp_path / "train.log")], []):
        assert main(["explain", *words]) == 0
        assert capsys.readouterr().out.startswith("Diagnosis: fragmentation (GPU 0)")
    assert main(["explain", "--json", FRAGMENTED]) == 0
    assert json.loads(capsys.readouterr().out)["explanations"][0]["case"] == "fragmentation"
    for source, message in (
        (tmp_path / "typo.pickle", "Cannot read"),
        (tmp_path, "Cannot read"),
        ("hello", "no out-of"),
    ):
        assert main(["explain", str(source)]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "words, mistake",
    [
        (["explain", FRAGMENTED], b""),
        (["diff", STORED, STORED], b""),
        (["plan", "--help"], b""),
        (["--version"], b""),
        (["fit", "gpt2", "--bach", "2"], b"--bach"),
        (["plan", "gpt2", "--budget", "much"], b"much"),
        (["plan", "gpt2", "--quantization", "nf4"], b"--lora"),
        (["--verison"], b"--version?"),
        (["plan", "--hepl"], b"--help?"),
        (["plan", "gpt2", "--device", "A100"], b"A100-40GB"),
        (["plan", "gpt2", "--device", "T4", "--dtype", "bf17"], b"bfloat16"),
        (["plan", "gpt2", "--autocast", "fp32"], b"bfloat16"),
        (["plan", "gpt2", "--optimizer", "admaw"], b"'adamw'?"),
        (["plan", "gpt2", "--mesh", "shard=0,param_dtype=bf16"], b"whole number"),
    ],
)
def test_they_run_without_torch(words, mistake):
    code = (
        "import sys, fxmem.cli\ntry: sys.exit(fxmem.cli.main())\nfinally: assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *words], capture_output=True, cwd=Path(__file__).parents[2]
    )
    if mistake:
        assert done.returncode == 2 and mistake in done.stderr
    else:
        assert (done.returncode, done.stderr) == (0, b"") and done.stdout


def test_the_optimizers_names_in_the_source_are_those_that_the_libraries_have():
    names = pytest.importorskip("transformers.training_args").OptimizerNames
    classes = [
        name for name, each in vars(torch.optim).items() if isinstance(each, type) and name != "Optimizer"
    ]
    assert optimizer_names.listed() == (sorted(classes), [each.value for each in names])
    for name in (" torch.optim.AdamW", "SparseAdam", "transformers.adamw_8bit"):
        optimizer_names.check_optimizer(name)


def test_diff_names_what_grew_and_fails_beyond_the_threshold(capsys, tmp_path):
    small, large = (fxmem.analyze(*stack(depth=depth), device="cpu") for depth in (2, 3))
    files = [str(report.save(tmp_path / f"{at}.json")) for at, report in enumerate((small, large))]
    growth = large.peak_bytes - small.peak_bytes
    assert main(["diff", *files, "--json"]) == 1
    out, err = capsys.readouterr()
    data = json.loads(out)
    assert sum(row["change"] for row in data["categories"].values()) == growth and "The peak goes from" in err
    assert data["modules"]["*.up (Linear)"]["before"] < data["modules"]["*.up (Linear)"]["after"]
    share = 100 * growth / small.peak_bytes
    statuses = {
        f"{growth}B": 0,
        f"{growth - 1}B": 1,
        f"{share + 1:.0f}%": 0,
        f"{share - 1:.0f}%": 1,
        "0%": 1,
        "much": 2,
    }
    assert {text: main(["diff", *files, "--threshold", text]) for text in statuses} == statuses
    assert main(["diff", *files[::-1]]) == main(["diff", STORED, files[0], "--threshold", "1GiB"]) == 0
    assert "*.up (Linear)" in capsys.readouterr().out

    Path(files[1]).write_text(json.dumps(small.to_dict() | {"fits": False}))
    assert main(["diff", *files]) == 1 and "no longer fits" in capsys.readouterr().err

    for share, status in ((0.5, 0), (2, 1)):  # a part that only the later run has
        parts = small.run_peaks | {"evaluation": int(share * small.peak_bytes)}
        Path(files[1]).write_text(json.dumps(small.to_dict() | {"run_peaks": parts}))
        assert main(["diff", *files]) == status and "evaluation" in capsys.readouterr().out


def test_a_mistyped_flag_is_answered_with_the_closest_of_its_command(capsys):
    assert main(["plan", "--budgt", "8GiB", "train.py:build"]) == 2
    expected = "fxmem: unknown flag --budgt (did you mean --budget?). See `fxmem plan --help`.\n"
    assert capsys.readouterr().err == expected
