"""What a step leaves in the variables that it names is taken back, so the real loop goes on as before."""

import collections
import types

import pytest
import torch
from torch import nn

import fxmem


@pytest.mark.parametrize("run", [fxmem.analyze, fxmem.measure])
@pytest.mark.parametrize("zero", [float, lambda: torch.zeros(())], ids=["number", "tensor"])
def test_totals_and_logs_are_as_they_were(run, zero):
    total = start = zero()
    state, meter = {"total": zero()}, types.SimpleNamespace(total=zero())
    losses, history, calls = [], collections.defaultdict(list, old=[1]), []

    def step(model, x, optimizer):
        nonlocal total
        loss = model(x).mean()
        loss.backward()
        total += loss
        state["total"] += loss
        meter.total += loss
        losses.append(loss)
        history["old"].append((0, loss))
        history["new"].append(loss)
        calls.append(None)

    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    assert len({run(model, x, step=step, device="cpu").peak_bytes for _ in range(2)}) == 1
    assert total is start and losses == [] and history == {"old": [1]} and not calls
    for each in (total, state["total"], meter.total):
        assert type(each) is type(start) and each == 0 and not getattr(each, "requires_grad", False)
    step(model, x, None)
    assert total == state["total"] == meter.total == losses[0]
