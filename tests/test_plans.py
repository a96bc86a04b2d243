import codecs
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxmem
from tests.planning.models import stack


@pytest.fixture(scope="module")
def plan():
    return fxmem.plan(*stack(), budget="60%", device="cpu")


def test_a_saved_plan_applies_again(plan, tmp_path):
    file = plan.save(tmp_path / "plan.json")
    assert fxmem.Plan.load(file) == plan
    model, x = stack()
    assert fxmem.analyze(fxmem.transform(model, plan=file), x, device="cpu").peak_bytes == plan.peak_bytes


def test_a_saved_model_keeps_its_plan(plan):
    file = io.BytesIO()
    torch.save(fxmem.transform(stack()[0], plan=plan), file)
    file.seek(0)
    assert torch.load(file, weights_only=False).plan == plan


@pytest.mark.slow
def test_another_process_makes_the_same_plan(plan):
    code = (
        "import fxmem, json; from tests.planning.models import stack;"
        "print(json.dumps(fxmem.plan(*stack(), budget='60%', device='cpu').to_dict()))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    root = Path(__file__).parents[1]
    output = subprocess.run(
        [sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, check=True
    )
    assert json.loads(output.stdout) == plan.to_dict()


@pytest.mark.parametrize("other", [{"depth": 5}, {"width": 16}])
def test_a_plan_for_another_model_is_refused(plan, other):
    with pytest.raises(fxmem.PlanError, match="another model"):
        fxmem.transform(stack(**other)[0], plan=plan)


@pytest.mark.parametrize(
    "encode", [lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")]
)
def test_a_plan_that_an_editor_saved_again(plan, tmp_path, encode):
    file = plan.save(tmp_path / "plan.json")
    file.write_bytes(encode(file.read_text().replace("\n", "\r\n")))
    assert fxmem.Plan.load(file) == plan


@pytest.mark.parametrize(
    "cause, change",
    [
        ("not a plan", {"format": "other"}),
        ("up to version 1, not 2. Upgrade", {"version": 2}),
        ("not '1'. The file is damaged", {"version": "1"}),
        ("'peak_bytes'", {"peak_bytes": "8GB"}),
        ("an entry of 'curve'", {"curve": [3]}),
        ("not the ones that it describes", {"regions": []}),
    ],
)
def test_a_damaged_plan_names_the_cause(plan, cause, change):
    with pytest.raises(fxmem.PlanError, match=cause):
        fxmem.Plan.from_dict({**plan.to_dict(), **change})


def test_a_missing_or_cut_file_names_itself(plan, tmp_path):
    file = tmp_path / "plan.json"
    with pytest.raises(fxmem.PlanError, match=r"Cannot read.*plan\.json"):
        fxmem.Plan.load(file)
    file.write_text(json.dumps(plan.to_dict())[:200])
    with pytest.raises(fxmem.PlanError, match=r"plan\.json' as JSON"):
        fxmem.Plan.load(file)


def test_a_key_that_an_edit_doubled_is_named(plan, tmp_path):
    file = plan.save(tmp_path / "plan.json")
    file.write_text(file.read_text().replace('"mode":', '"mode": "aggressive", "mode":'))
    with pytest.raises(fxmem.PlanError, match="'mode' twice"):
        fxmem.Plan.load(file)


def test_the_display_rolls_blocks_up_and_keeps_text_as_text(plan):
    assert "Memory against time" in repr(plan) and "*" in repr(plan)
    assert "&lt;b&gt;" in fxmem.Plan.from_dict({**plan.to_dict(), "model": "<b>"})._repr_html_()
