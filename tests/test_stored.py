"""Files that earlier releases wrote still open. Never write them again; add new ones."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch

import fxmem
from tests.planning.models import stack
from tests.random_models import assert_trains_alike
from tests.text_models import Reader, reader_batch

STORED = Path(__file__).parent / "stored"


def test_a_version_1_plan_applies():
    plan = fxmem.Plan.load(STORED / "plan-1.json")
    model, x = stack(width=8, batch=4096)
    lean = fxmem.transform(copy.deepcopy(model), plan=plan)
    assert fxmem.analyze(lean, x, device="cpu").peak_bytes <= plan.budget_bytes < plan.baseline_peak_bytes
    assert_trains_alike(lean, model, [x[:8], x[:3]])


def test_a_version_1_model_keeps_its_regions():
    lean = torch.load(STORED / "model-1.pt", weights_only=False)
    model, x = stack(width=8, batch=4096)
    model.load_state_dict(lean.state_dict())
    assert lean.plan == fxmem.Plan.load(STORED / "plan-1.json") and lean.warnings == []
    assert fxmem.analyze(lean, x, device="cpu").peak_bytes <= lean.plan.budget_bytes
    assert_trains_alike(lean, model, [x[:8], x[:3]])


def test_reports_keep_every_key_of_version_1():
    stored = json.loads((STORED / "report-1.json").read_text())
    assert stored.keys() <= fxmem.analyze(*stack(depth=1), device="cpu").to_dict().keys()


def test_a_version_1_report_opens_whole(tmp_path):
    stored = json.loads((STORED / "report-1.json").read_text())
    report = fxmem.Report.load(STORED / "report-1.json")
    assert report.to_dict() == stored == json.loads(report.save(tmp_path / "again.json").read_text())
    assert report.peak_bytes == 1170080 and report.fits and report.breakdown["activations"] == 659464
    assert "predicted peak 1.1 MiB, fits this machine" in str(report)
    figures = [name for name, each in vars(fxmem.Report).items() if isinstance(each, property)]
    for name in set(figures) - {"graph"}:  # one that came later is listed in diagnose/saved_report.py
        assert getattr(report, name) == stored.get(name, getattr(report, name))


@pytest.mark.parametrize("name", ["plan-1-text.json", "plan-2-text.json"])
@pytest.mark.parametrize("saves", [0, 1, 2])
def test_a_plan_for_a_batch_with_text_applies_and_is_saved_without_it(name, saves, tmp_path):
    plan = fxmem.Plan.load(STORED / name)
    for _ in range(saves):
        file = plan.save(tmp_path / "again.json")
        assert "remark" not in file.read_text() and "patient" not in file.read_text()
        plan = fxmem.Plan.load(file)
    lean = fxmem.transform(Reader(), plan=plan)
    assert b"remark" not in pickle.dumps(lean) and b"patient" not in pickle.dumps(lean)
    batch = reader_batch(note="another", key="patient0815")
    report = fxmem.analyze(lean, batch, loss=torch.sum, device="cpu")  # the loss that it was made for
    assert report.peak_bytes <= plan.budget_bytes < plan.baseline_peak_bytes


def test_an_edited_model_and_a_pass_result_keep_their_graphs():
    edited, plain = torch.load(STORED / "model-edited-1.pt", weights_only=False)
    model, x = stack(width=8, batch=4096)
    model.load_state_dict(edited.state_dict())
    assert "checkpoint" in edited.code and edited.plan is None
    assert torch.equal(edited(x[:8]), model(x[:8]).tanh()) and torch.equal(plain(x[:8]), edited(x[:8]))


def test_a_tiled_plan_and_model_have_version_2():
    plan = fxmem.Plan.load(STORED / "plan-2-tiling.json")
    assert json.loads((STORED / "plan-2-tiling.json").read_text())["recipe"]["version"] == 2
    loaded = torch.load(STORED / "model-2-tiling.pt", weights_only=False)
    model, x = stack(width=8, depth=2, batch=1024)
    model.load_state_dict(loaded.state_dict())
    assert loaded.plan == plan
    for lean in (loaded, fxmem.transform(copy.deepcopy(model), plan=plan)):
        assert "tiles_in" in lean.code
        found, wanted = (
            torch.autograd.grad(each(x).square().mean(), list(each.parameters())) for each in (lean, model)
        )
        torch.testing.assert_close(found, wanted)
