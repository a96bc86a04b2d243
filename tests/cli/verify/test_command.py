import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxmem.cli import main, verify

ROOT = Path(__file__).parents[3]
OPTIONAL = ("torchvision", "timm", "transformers", "peft", "matplotlib", "graphviz", "pygraphviz")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A real run from the checkout, in which no optional package can be imported."""
    folder, blockers = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("blockers")
    for name in OPTIONAL:
        (blockers / f"{name}.py").write_text("raise ImportError('not installed')")
    done = subprocess.run(
        [sys.executable, "-m", "fxmem", "verify", "--device", "cpu", "dropout", "flash"],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, (blockers, ROOT)))},
        capture_output=True,
        text=True,
    )
    return done, list(folder.iterdir())


def test_verify_prints_a_row_for_each_case_and_writes_one_file(finished):
    done, (file,) = finished
    assert done.returncode == 0, done.stdout + done.stderr
    *_, flash, dropout, totals, wrote = done.stdout.splitlines()
    assert flash.split(None, 1) == ["attention-flash", "skipped: needs a GPU"]
    measured = json.loads(file.read_text())["results"][1]["measured_peak_bytes"]
    assert dropout.split()[:2] == ["dropout", f"{measured / 2**20:.2f}"]
    assert (totals, wrote) == ("1 passed, 0 failed, 1 skipped", f"Wrote {file.name}")


def test_check_fails_for_a_measurement_above_the_bound(finished, capsys):
    data = json.loads(finished[1][0].read_text())
    assert main(["verify", "--check", str(finished[1][0])]) == 0
    data["results"][1]["measured_peak_bytes"] += 4096
    Path("higher.json").write_text(json.dumps(data))
    assert main(["verify", "--check", "higher.json"]) == 1
    assert "above the upper bound" in capsys.readouterr().out


def test_a_run_that_measures_nothing_does_not_pass():
    assert main(["verify", "--device", "cpu", "flash", "--output", "run.json"]) == 1


def test_list_names_the_cases_and_writes_nothing(capsys):
    assert main(["verify", "--list"]) == 0
    assert capsys.readouterr().out.split() == list(verify.CASES)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["analyse"], "invalid choice"),
        (["verify", "--fast"], "--fast"),
        (["verify", "nothing\x1b[2J"], "No case's name contains"),
        (["verify", "--device", "T4"], "cpu, cuda or cuda:N"),
        (
            ["verify", "--device", "cuda:99"],
            "does not exist" if torch.cuda.is_available() else "no NVIDIA GPU",
        ),
        (["verify", "--output", "."], "it is a folder"),
        (["verify", "--output", "missing/run.json"], "its folder does not exist"),
        (["verify", "--check", "missing.json"], "Cannot read"),
        (["verify", "--check", __file__], "Cannot read"),
        (["verify", "--check", "run.json", "linear"], "--check takes"),
    ],
)
def test_an_error_is_one_line(capsys, arguments, message):
    assert main(arguments) == 2
    output, errors = capsys.readouterr()
    assert errors.startswith("fxmem: ") and message in errors and errors[:-1].isprintable()
    assert (output, os.listdir()) == ("", [])


def test_an_interrupted_run_keeps_the_cases_that_it_finished(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(verify.runner, "make_plan", interrupt)
    assert main(["verify", "--device", "cpu", "flash", "dropout", "--output", "run.json"]) == 130
    assert capsys.readouterr().err == "fxmem: interrupted\n"
    assert [result.name for result in verify.Run.load(Path("run.json")).results] == ["attention-flash"]
