"""Children, tensors and arguments may have any name."""

import copy

import pytest
import torch
from torch import fx, nn

import fxmem
from fxmem.recipes import Region
from fxmem.rewrite import apply
from tests.random_models import assert_trains_alike
from tests.rewrite.rewriting import held_bytes, look

NAMES = ["class", "in", "None", "self", "torch", "getattr", "a b", "it's", 'a"b', "a\\n", "a\n", "µ", "{0}#"]


class Mixer(nn.Module):
    def forward(self, **given):
        (x,) = given.values()
        return x * 2 if x.sum() > -1e9 else x  # reads a value, so it stays a call


class Odd(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.keyword = name, name.replace("self", "model")
        self.add_module(name, nn.Linear(8, 8))
        self.inner = nn.ModuleDict({name: nn.Linear(8, 8)})
        self.scales, self.shifts, self.mixer = nn.Module(), nn.Module(), Mixer()
        self.scales.register_parameter(name, nn.Parameter(torch.rand(8)))
        self.shifts.register_buffer(name, torch.rand(8))

    def forward(self, **given):
        x = getattr(self, self.name)(given[self.keyword]).sin() * getattr(self.scales, self.name)
        x = self.inner[self.name](x.sin() + getattr(self.shifts, self.name))
        return self.mixer(**{self.keyword: x.sin()})


@pytest.mark.parametrize("name", NAMES)
def test_a_name_stays_text_in_generated_code(name):
    model = Odd(name)
    batch = {model.keyword: torch.randn(64, 8)}
    found = look(model, batch)
    if "" not in found.graphs:  # the tracer leaves such a module its own forward
        assert '"' in name or "\\" in name
        return
    lean = apply(model, found.recipe([Region("", (0, len(found.graphs[""].nodes) - 1))]))
    assert_trains_alike(lean, copy.deepcopy(model), [batch])
    assert held_bytes(lean, batch) < held_bytes(model, batch)
    compile(lean.code, "code", "exec")
    assert torch.equal(fx.Interpreter(lean).run(*batch.values()), model(**batch))


@pytest.mark.slow
def test_planning_and_reports_take_any_name(tmp_path):
    class Drawing(Odd):
        def forward(self, **given):
            return super().forward(**given) + torch.empty(8).random_(0, 1)  # the overload is named `from`

    class All(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({name: Drawing(name) for name in NAMES})
            for name in NAMES:
                self.register_parameter(name, nn.Parameter(torch.ones(8)))

        def forward(self, **given):
            x = given["class"] + given['a"b']
            for name, part in self.parts.items():
                x = part(**{part.keyword: x * getattr(self, name)})
            return x

    model, batch = All(), {"class": torch.randn(64, 8), 'a"b': torch.randn(64, 8)}
    lean = fxmem.transform(model, batch, budget="min", device="cpu")
    assert lean.recipe.regions and torch.equal(lean(**batch), model(**batch))
    compile(lean.code, "code", "exec")
    report = fxmem.analyze(lean, batch, device="cpu")
    report.save(tmp_path / "report.json")
    compile(report.graph.python_code("self").src, "code", "exec")
