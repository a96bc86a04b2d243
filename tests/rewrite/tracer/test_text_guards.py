"""A plan holds none of the batch's text, and still tells which calls it fits."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem

SECRET = "melanoma"


class Asks(nn.Module):
    def __init__(self, question):
        super().__init__()
        self.question, self.scales = question, {"north": 2.0, "south": 3.0}
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, batch):
        x = batch["x"] * self.question(self, batch)
        for layer in self.layers:
            x = F.gelu(layer(x)).tanh()
        return x


def saved_bytes_and_gradient(model, batch):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        loss = model(batch).sum()
    return sum(sizes), torch.autograd.grad(loss, model.layers[0].weight)[0]


ONE = torch.ones(1)
# What the forward asks, the example, a batch that answers alike, and one that does not.
CASES = {
    "unread": (lambda m, b: 1, {"a": [SECRET]}, {"b": ["x", "y"]}, {"a": ONE}),
    "bytes and paths": (
        lambda m, b: 1,
        {"a": SECRET.encode(), "b": Path(SECRET)},
        {"a": b"", "b": Path("c")},
        {"a": None, "b": None},
    ),
    "compared": (lambda m, b: 1 + (b["a"] == "en"), {"a": SECRET}, {"a": "de"}, {"a": "en"}),
    "among": (lambda m, b: 1 + (b["a"] in ("en", "de")), {"a": SECRET}, {"a": "fr"}, {"a": "de"}),
    "derived": (
        lambda m, b: 1 + b["a"][0].upper().startswith("ME"),
        {"a": [SECRET]},
        {"a": ["me"]},
        {"a": []},
    ),
    "counted": (lambda m, b: len(b["a"]), {"a": [SECRET]}, {"a": ["x"]}, {"a": ["x", "y"]}),
    "none": (lambda m, b: 1 + (b["a"] is None), {"a": SECRET}, {"a": ""}, {"a": None}),
    "absent key": (lambda m, b: 1 + ("mask" in b), {SECRET: ONE}, {"other": ONE}, {"mask": ONE}),
    "keys as data": (
        lambda m, b: sum(b["a"][key] for key in b["a"] if not key.startswith("_")),
        {"a": {SECRET: ONE}},
        {"a": {"other": ONE}},
        {"a": {"_other": ONE}},
    ),
    "number among text": (
        lambda m, b: b["a"]["scale"],
        {"a": {"scale": 2, SECRET: 1}},
        {"a": {"scale": 2}},
        {"a": {"scale": 3, SECRET: 1}},
    ),
    "the model's word": (
        lambda m, b: m.scales[b["a"]],
        {"a": "north", "note": SECRET},
        {"a": "north", "note": "other"},
        {"a": "south", "note": SECRET},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_call_keeps_its_regions_exactly_if_its_text_answers_alike(case):
    question, example, alike, other = CASES[case]
    model, x = Asks(question), torch.randn(1024, 8)
    plan = fxmem.plan(model, ({"x": x, **example},), budget="80%", device="cpu")
    written = json.dumps(plan.to_dict())
    assert SECRET not in written and fxmem.Plan.from_dict(json.loads(written)) == plan
    lean = fxmem.transform(copy.deepcopy(model), plan=fxmem.Plan.from_dict(json.loads(written)))
    for rest, has_regions in ((example, True), (alike, True), (other, False)):
        if rest == {"a": []}:
            with pytest.raises(IndexError):
                lean({"x": x, **rest})
            continue
        (saved, gradient), (plain, expected) = (
            saved_bytes_and_gradient(each, {"x": x, **rest}) for each in (lean, model)
        )
        assert (saved < plain) == has_regions
        torch.testing.assert_close(gradient, expected, rtol=0, atol=0)


def test_a_forward_that_hands_text_on_gets_its_regions_further_down():
    class Block(nn.Linear):
        def forward(self, x, note):
            return F.gelu(super().forward(x)).tanh().sin()

    class Passes(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block(8, 8) for _ in range(4))

        def forward(self, x, note):
            for block in self.blocks:
                x = block(x, note)
            return {"loss": x.sum(), "note": note}

    x = torch.randn(1024, 8)
    lean = fxmem.transform(Passes(), (x, SECRET), budget="80%", device="cpu")
    assert SECRET not in json.dumps(lean.plan.to_dict())
    assert fxmem.analyze(lean, (x, "other"), device="cpu").peak_bytes <= lean.plan.budget_bytes
    assert lean(x, "other")["note"] == "other"


def test_compiled_code_checks_the_guards_too():
    question, example, alike, other = CASES["compared"]
    model, x = Asks(question), torch.randn(1024, 8)
    lean = fxmem.transform(copy.deepcopy(model), ({"x": x, **example},), budget="80%", device="cpu")
    compiled = torch.compile(lean, backend="eager", fullgraph=True)
    for rest in (alike, other):
        torch.testing.assert_close(compiled({"x": x, **rest}), model({"x": x, **rest}))
