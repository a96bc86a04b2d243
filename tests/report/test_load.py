import copy
import json
import random
from pathlib import Path

import pytest
import torch

import fxmem
from tests.planning.models import stack

STORED = Path(__file__).parents[1] / "stored/report-1.json"
FIGURES = [name for name, each in vars(fxmem.Report).items() if type(each) is property and name != "graph"]


@pytest.fixture(scope="module")
def report():
    kept = []

    def step(model, batch, optimizer):
        output = model(batch)
        output.sum().backward()
        kept.append(output.detach())

    model, x = stack(depth=2, width=8, batch=64)
    return fxmem.analyze(model, x, step=step, batches=[x[:3]], device="T4")


def test_a_loaded_report_says_what_the_saved_one_said(report, tmp_path):
    loaded = fxmem.Report.load(report.save(tmp_path / "report.json"))
    assert loaded.to_dict() == report.to_dict() and str(loaded) == str(report)
    assert loaded.waste.cache == report.waste.cache and loaded.waste.batches == report.waste.batches
    assert [each.kind for each in loaded.waste] == [each.kind for each in report.waste] != []
    for name in set(FIGURES) - {"warnings"}:  # a file's warnings name no folders
        assert getattr(loaded, name) == getattr(report, name)
    assert "needs the captured step" in loaded.save(tmp_path / "report.html").read_text()
    for view in (lambda: loaded.graph, loaded.heatmap, lambda: loaded.save(tmp_path / "trace.pickle")):
        with pytest.raises(fxmem.InputError, match="needs the captured step"):
            view()


def test_saved_advice_is_loaded(tmp_path):
    report = fxmem.analyze(torch.nn.Linear(64, 64), torch.randn(8, 64), device="T4")
    file = tmp_path / "report.json"
    file.write_text(json.dumps(report.to_dict() | {"advice": report.advice.to_dict()}))
    assert str(fxmem.Report.load(file).advice) == str(report.advice)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_later_keys(encoding, tmp_path):
    data = json.loads(STORED.read_text()) | {"later": 1, "peak_bytes": 1170080.0}
    (tmp_path / "r.json").write_text(json.dumps(data), encoding=encoding)
    assert str(fxmem.Report.load(tmp_path / "r.json")) == str(fxmem.Report.load(STORED))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "fxmem.plan"}, "no fxmem report but 'fxmem.plan'"),
        ({"version": 2}, "Upgrade fxmem"),
        ({"peak_bytes": "1 GiB"}, "peak_bytes must be a whole number"),
        ({"peak_bytes": float("nan")}, "peak_bytes is no possible size"),
        ({"modules": [{}]}, r"lacks modules\[0\].path"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(change, message, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(fxmem.InputError, match=message):
        fxmem.Report.load(tmp_path / "r.json")


def test_any_damage_is_refused_or_harmless(report, tmp_path):
    rng, whole, refused = random.Random(0), report.to_dict(), 0
    for _ in range(60):
        holder = data = copy.deepcopy(whole)
        while True:
            key = rng.choice(list(holder) if type(holder) is dict else range(len(holder)))
            if type(holder[key]) not in (dict, list) or not holder[key] or rng.random() < 0.3:
                break
            holder = holder[key]
        holder[key] = rng.choice([None, "x", -1, [], {}, [[]], 1e300])
        (tmp_path / "r.json").write_text(json.dumps(data))
        try:
            assert "predicted peak" in str(fxmem.Report.load(tmp_path / "r.json"))
        except fxmem.InputError:
            refused += 1
    assert refused > 20
