import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
ROWS, WIDTH = 5000, 32
SGD = partial(torch.optim.SGD, lr=0.1)
TABLES = {
    "embedding": partial(nn.Embedding, ROWS, WIDTH, sparse=True),
    "padded": partial(nn.Embedding, ROWS, WIDTH, sparse=True, padding_idx=0),
    "bag": partial(nn.EmbeddingBag, ROWS, WIDTH, sparse=True, mode="sum"),
    "padded bag": partial(nn.EmbeddingBag, ROWS, WIDTH, sparse=True, padding_idx=0),
}
DISTINCT = torch.arange(1, 4097).view(-1, 8)


def square(output):
    return output.square().mean()


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(500, WIDTH, sparse=True, mode="sum")
        layers = [(nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH)) for _ in range(3)]
        self.blocks = nn.Sequential(*(nn.Sequential(*each) for each in layers))

    def forward(self, ids):
        return self.blocks(self.table(ids, per_sample_weights=ids / 500))


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("table", TABLES)
def test_a_batch_of_one_id_is_predicted_as_the_costliest_batch_really_runs(table, optimizer):
    step = {"loss": square, "optimizer": optimizer, "device": "cpu", "accumulation": 1 + (optimizer is SGD)}
    predicted = fxmem.analyze(TABLES[table](), torch.zeros_like(DISTINCT), **step).peak_bytes
    assert predicted == pytest.approx(fxmem.measure(TABLES[table](), DISTINCT, **step).peak_bytes, rel=0.005)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adagrad"])
def test_a_gpu_holds_a_row_of_gradient_for_each_id(optimizer):
    model = nn.EmbeddingBag(10**7, WIDTH, sparse=True, device="meta")
    report = fxmem.analyze(model, DISTINCT, loss=square, optimizer=optimizer, device="T4")
    states = {"adamw": 2, "sgd": 0, "adagrad": 1}[optimizer]
    rest = report.peak_bytes - (1 + states) * model.weight.nbytes
    assert 4096 * WIDTH * 4 < rest < 8 * 2**20


def test_a_momentum_that_grows_with_each_batch_is_reported():
    model = TABLES["bag"]()
    optimizer = SGD(model.parameters(), momentum=0.9)
    square(model(DISTINCT)).backward()
    optimizer.step()
    report = fxmem.analyze(model, DISTINCT, loss=square, optimizer=optimizer, device="T4")
    assert any("more after each step" in text and "momentum_buffer" in text for text in report.warnings)
    with pytest.raises(fxmem.BudgetError, match="momentum=0"):
        fxmem.plan(model, DISTINCT, budget="1GiB", loss=square, optimizer=optimizer, device="T4")
    assert model.weight.grad.is_sparse and optimizer.state[model.weight]["momentum_buffer"]._nnz() == 4096


def test_a_loss_scaler_and_a_second_optimizer_take_sparse_gradients():
    model = Recommender()
    tables, scaler = torch.optim.SparseAdam(model.table.parameters()), torch.amp.GradScaler("cpu")

    def step(model, ids, optimizer):
        scaler.scale(square(model(ids))).backward()
        scaler.step(tables), scaler.step(optimizer), scaler.update()
        model.zero_grad(set_to_none=False)

    keywords = {"step": step, "optimizer": torch.optim.Adam(model.blocks.parameters()), "device": "cpu"}
    predicted = fxmem.analyze(model, DISTINCT % 500, **keywords).peak_bytes
    assert predicted == pytest.approx(fxmem.measure(model, DISTINCT % 500, **keywords).peak_bytes, rel=0.01)


def assert_same_gradients(model, other):
    assert model.table.weight.grad.is_sparse
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad.to_dense())


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_the_transform_and_micro_batches_give_eagers_sparse_gradients(device):
    model, ids, target = Recommender(), DISTINCT % 500, torch.randn(512, WIDTH)
    eager, step = copy.deepcopy(model), {"loss": F.mse_loss, "target": target}
    F.mse_loss(eager(ids), target).backward()
    lean = fxmem.transform(model, ids, budget="min", device=device, **step)
    F.mse_loss(lean(ids), target).backward()
    assert lean.plan.regions
    assert_same_gradients(model, eager)
    model.zero_grad()
    fxmem.accumulate(model, ids, micro_batch=200, **step)
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("mode", ["BALANCED", "AGGRESSIVE"])
def test_optimize_trains_as_eager_does(mode):
    def train(model, optimizer):
        for shift in range(3):
            square(model((DISTINCT + shift) % 500)).backward()
            optimizer.step()
            optimizer.zero_grad()

    eager = copy.deepcopy(model := Recommender())
    train(eager, torch.optim.Adagrad(eager.parameters()))
    optimizer = torch.optim.Adagrad(model.parameters())
    with fxmem.optimize(
        model, optimizer, fxmem.Config(mode=fxmem.OptimizationMode[mode]), budget="min"
    ) as handle:
        train(model, optimizer)
        assert handle.plan.peak_bytes < handle.plan.baseline_peak_bytes
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
