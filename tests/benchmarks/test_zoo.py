import pytest

from benchmarks.zoo import catalogue, table
from benchmarks.zoo.trial import trial
from tests.truth import without_absent_workspaces


@pytest.mark.parametrize(
    ("name", "gpu", "offload"),
    [
        pytest.param("torch/transformer", "cuda:0", False, marks=pytest.mark.cuda),
        pytest.param("transformers/llama", "cuda:0", True, marks=pytest.mark.cuda),
        pytest.param("timm/convmixer", "cuda:1", True, marks=pytest.mark.gpus(2)),
    ],
)
def test_a_model_trains_on_a_gpu_under_a_budget_with_eagers_gradients(name, gpu, offload, monkeypatch):
    without_absent_workspaces(monkeypatch)
    make = catalogue.models([name.partition("/")[0]])[name]
    row = {key: value for findings in trial(make, gpu, offload) for key, value in findings.items()}
    assert table.failure(row) == "" and bool(row.get("pinned")) == offload
