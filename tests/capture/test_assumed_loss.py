"""With no loss given, the step is the one that people train."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from fxmem.capture.assumed_loss import AssumedLoss


def tokens_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


CASES = {
    "classes": (lambda: nn.Linear(16, 500), torch.randn(64, 16), F.cross_entropy, (64,)),
    "tokens": (lambda: nn.Linear(16, 500), torch.randn(4, 32, 16), tokens_loss, (4, 32)),
    "pixels": (lambda: nn.Conv2d(3, 21, 1), torch.randn(2, 3, 16, 16), F.cross_entropy, (2, 16, 16)),
}


@pytest.mark.parametrize("name", CASES)
def test_logits_cost_what_they_do_with_cross_entropy_and_labels(name):
    build, batch, loss, shape = CASES[name]
    assumed = fxmem.analyze(build(), batch, device="cpu")
    given = fxmem.analyze(build(), batch, loss=loss, target=torch.zeros(shape).long(), device="cpu")
    assert (assumed.peak_bytes, assumed.breakdown) == (given.peak_bytes, given.breakdown)
    assert assumed.to_dict()["loss"] == "cross-entropy on output (assumed)"


def test_the_batch_found_for_a_language_model_trains_within_the_budget():
    model, budget = nn.Sequential(nn.Embedding(2000, 16), nn.Linear(16, 2000)), 8 * 2**20
    size = fxmem.fit(model, torch.randint(2000, (2, 16)), budget=budget, device="cpu").batch_size
    ids = torch.randint(2000, (size, 16))
    assert (
        0.9 * budget
        < fxmem.measure(model, ids, loss=tokens_loss, target=ids, device="cpu").peak_bytes
        <= budget
    )


@pytest.mark.parametrize(
    ("wrap", "text"),
    [
        (lambda y: {"logits": y, "hidden": y.repeat(1, 4)}, "cross-entropy on output['logits']"),
        (lambda y: (y[:, :2], y), "cross-entropy on output[1]"),
        (lambda y: y[:, 0], "cross-entropy on output"),
        (lambda y: torch.complex(y, y), "cross-entropy on output.real"),
        (lambda y: (y.mean(), y), "the sum of the scalar outputs"),
        (lambda y: SimpleNamespace(loss=y[:, 0], logits=y), "the output's own loss"),
    ],
)
def test_the_loss_is_named_and_its_source_computes_it(wrap, text):
    output, loss = wrap(torch.randn(8, 5, requires_grad=True)), AssumedLoss()
    assert torch.equal(loss(output), eval(loss.source, {"output": output, "torch": torch, "nn": nn}))
    assert loss.text.replace('"', "'").startswith(text)
