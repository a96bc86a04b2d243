import subprocess
import sys

import torch
from torch import nn

import fxmem
from fxmem.training import adapters


def test_the_adapter_of_the_nearest_class_wins_in_any_order(monkeypatch):
    class Loop:
        model = nn.Linear(8, 8)

    class Special(Loop):
        pass

    class General(adapters.TrainerAdapter):
        classes, samples = ("looplib.Loop",), 1

        def step(self, target, batch, keywords, default_device, loader=None):
            batch = target.model.weight.new_ones(self.samples, 8)
            return super().step(target.model, batch, keywords, default_device)

    class Specific(General):
        classes, samples = ("looplib.Special",), 100

    monkeypatch.setitem(sys.modules, "looplib", type(sys)("looplib"))
    vars(sys.modules["looplib"]).update(Loop=Loop, Special=Special)
    for order in ([General(), Specific()], [Specific(), General()]):
        monkeypatch.setattr(adapters, "ADAPTERS", order)
        reports = [
            fxmem.analyze(kind(), loss=torch.sum, device="cpu")
            for kind in (Loop, type("Own", (Special,), {}))
        ]
        assert [report.breakdown["inputs"] for report in reports] == [32, 3200]


def test_an_analysis_imports_no_library_that_it_does_not_use():
    unused = {"transformers", "trl", "lightning", "accelerate", "torchao", "networkx"}
    code = (
        "import sys, torch, fxmem; fxmem.analyze(torch.nn.Linear(4, 4), torch.ones(2, 4), device='T4').fits"
    )
    code += f"; assert not (found := {unused} & set(sys.modules)), found"
    subprocess.run([sys.executable, "-c", code], check=True)
