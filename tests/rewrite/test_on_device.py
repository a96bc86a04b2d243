"""`transform` on the device that the model is on."""

import copy
import io

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fxmem
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from tests.random_models import assert_trains_alike, loss_of
from tests.rewrite import architectures
from tests.rewrite.rewriting import Stack, batches, held_bytes

X = batches(1, size=256)[0]


@pytest.fixture(autouse=True)
def repeatable_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.cuda  # test_graph_module.py has them on the CPU
@pytest.mark.parametrize("name", ["llama", "bert", "resnet", "swin", "transformer"])
def test_real_architectures_train_alike_with_less_memory(name):
    model, inputs = getattr(architectures, name)()
    inputs = tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs)
    if hasattr(model, "config"):
        model.config.use_cache = False  # a cache copies keys and values, and other strides round differently
    lean, reference = fxmem.transform(model.cuda()), copy.deepcopy(model)
    assert_trains_alike(lean, reference, [inputs] * 2)
    assert held_bytes(lean, inputs) < 0.55 * held_bytes(reference, inputs)


def test_transforming_leaves_the_weights_and_the_devices_random_state_alone(device):
    model, x = Stack().to(device), X.to(device)
    weights = copy.deepcopy(model.state_dict())
    torch.manual_seed(1)
    expected = torch.rand(4, device=device)
    torch.manual_seed(1)
    assert fxmem.transform(model, x, budget="min", loss=loss_of, device=device).plan.regions
    assert torch.equal(torch.rand(4, device=device), expected)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_model_that_is_moved_after_it_was_transformed_keeps_its_saving(device):
    model = Stack()
    lean = fxmem.transform(model, X, budget="min", loss=loss_of, device="T4").to(device)
    assert all(weight.device.type == device for weight in model.parameters())
    assert_trains_alike(lean, copy.deepcopy(model), [x.to(device) for x in batches()])
    assert held_bytes(lean, X.to(device)) < held_bytes(model, X.to(device)) / 2


@pytest.mark.parametrize("there", [None, "cpu"], ids=["where it was", "on the host"])
def test_a_saved_model_opens_with_its_regions(device, there):
    model, file = Stack().to(device), io.BytesIO()
    torch.save(fxmem.transform(model, X.to(device), budget="min", loss=loss_of, device=device), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=there, weights_only=False)
    model, x = model.to(there or device), X.to(there or device)
    assert_trains_alike(loaded, model, [x, x[:7]])
    assert held_bytes(loaded, x) < held_bytes(model, x) / 2


def test_a_chunked_loss_gives_eagers_gradients(device):
    model, inputs = architectures.llama()
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
    config = fxmem.Config(use_chunked_loss=True)
    lean, reference = fxmem.transform(model.to(device), config=config), copy.deepcopy(model)
    assert ChunkedLoss.of(lean.recipe)
    for each in (lean, reference):
        each(**inputs).loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (lean, reference)))
