"""A technique is one class and its registration: planning, saving and `.code` need no change for it."""

import copy
import io
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import fxmem
from fxmem.rewrite.techniques import TECHNIQUES
from fxmem.rewrite.techniques.base import Technique, Wrapper


class InHalf(Wrapper):
    def run(self, module, call, args, kwargs):
        with torch.autocast("cpu", torch.bfloat16):
            return call(args, kwargs)


@dataclass(frozen=True)
class HalfActivations(Technique):
    key = "half_activations"

    paths: tuple[str, ...]

    @classmethod
    def propose(cls, context):
        return cls(tuple(context.blocks))

    @property
    def modules(self):
        return self.paths

    def wrappers(self, model):
        return [(path, InHalf()) for path in self.paths]

    def describe(self):
        return [("Activations", "bfloat16")]


def test_a_registered_technique_is_planned_applied_shown_and_saved(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(6)))
    inputs = torch.randn(2048, 32)
    TECHNIQUES.append(HalfActivations)
    try:
        lean = fxmem.transform(model, inputs, budget="90%", device="cpu")
        assert not lean.plan.regions and "bfloat16" in repr(lean.plan)
        assert "applied_in(model, '0', 'half_activations')" in lean.code
        file, saved = lean.plan.save(tmp_path / "plan.json"), io.BytesIO()
        torch.save(lean, saved)
        loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        for twin in (lean, copy.deepcopy(lean), loaded, fxmem.transform(model, plan=file)):
            assert fxmem.measure(twin, inputs, device="cpu").peak_bytes <= lean.plan.budget_bytes
    finally:
        TECHNIQUES.remove(HalfActivations)
    assert lean.plan.to_dict()["recipe"]["version"] == 2  # a reader of version 1 would skip it silently
    with pytest.raises(fxmem.PlanError, match=r"half_activations.*Upgrade"):
        fxmem.Plan.load(file)
