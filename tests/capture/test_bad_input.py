import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from tests.truth import assert_exact

X = torch.randn(4, 8)


def linear():
    return nn.Linear(8, 8)


CASES = {
    "torch.nn.Module, not function": lambda: (lambda x: x, X, {}),
    "pass an instance": lambda: (nn.Linear, X, {}),
    r"module 1.*float32\[4, 8\]": lambda: (nn.Sequential(linear(), nn.Linear(9, 2)), X, {}),
    "missing 1 required": lambda: (nn.Bilinear(8, 8, 2), X, {}),
    "unexpected keyword": lambda: (linear(), {"x": X}, {}),
    "dtype='int4'": lambda: (linear(), X, {"dtype": "int4"}),
    "autocast= must be": lambda: (linear(), X, {"autocast": "fp32"}),
    "not in torch.optim.*AdamW": lambda: (linear(), X, {"optimizer": "adamww"}),
    "optimizer= must be": lambda: (linear(), X, {"optimizer": 3}),
    "holds none": lambda: (linear(), X, {"optimizer": torch.optim.SGD(linear().parameters())}),
    "nothing trainable": lambda: (linear().requires_grad_(False), X, {}),
    "Did you mean optimizer": lambda: (linear(), X, {"optimiser": "sgd"}),
    "accumulation=0": lambda: (linear(), X, {"accumulation": 0}),
    "one element": lambda: (linear(), X, {"loss": lambda output: output}),
    "does not depend": lambda: (linear(), X, {"loss": lambda output: output.detach().sum()}),
    "got the class MSELoss": lambda: (linear(), X, {"loss": nn.MSELoss}),
    "step= replaces": lambda: (linear(), X, {"step": print, "accumulation": 2}),
    "lazy": lambda: (nn.LazyLinear(8), X, {}),
    "sparse": lambda: (linear(), X, {"loss": lambda output: output.to_sparse().sum()}),
    "pass a tuple": lambda: (nn.Bilinear(8, 8, 2), [X, X], {}),
}


@pytest.mark.parametrize("cause", CASES)
def test_the_error_names_the_cause_and_the_line(cause):
    model, example_input, step = CASES[cause]()
    with pytest.raises(fxmem.FxmemError, match=re.compile(cause, re.DOTALL)) as raised:
        fxmem.analyze(model, example_input, device="cpu", **step)
    assert f"{__file__}:" in str(raised.value)


def classes(*targets, dtype=torch.int64):
    return {"loss": F.cross_entropy, "target": torch.tensor(targets, dtype=dtype)}


IMAGES = torch.randn(2, 4, 5, 5)
REFUSED_BY_KERNELS = {
    "linear": lambda: (linear(), X.double(), {}, "same dtype"),
    "product": lambda: (nn.Linear(8, 8, bias=False), X.bfloat16(), {}, "dtype"),
    "integers": lambda: (linear(), X.long(), {}, "same dtype"),
    "convolution": lambda: (nn.Conv2d(4, 4, 3), IMAGES.double(), {}, "same"),
    "channels": lambda: (nn.Conv2d(3, 4, 3), IMAGES, {}, "channels"),
    "batch norm": lambda: (nn.BatchNorm2d(4), IMAGES.double(), {}, "same dtype"),
    "features": lambda: (nn.BatchNorm2d(3), IMAGES, {}, "should contain"),
    "layer norm": lambda: (nn.LayerNorm(8), X.double(), {}, "same dtype"),
    "token": lambda: (nn.Embedding(8, 8), torch.tensor([1, 8]), {}, "index 8 .* 8 rows"),
    "negative token": lambda: (nn.Embedding(8, 8), torch.tensor([-1]), {}, "index -1"),
    "bag": lambda: (nn.EmbeddingBag(8, 8), torch.tensor([[1, 9]]), {}, "index 9"),
    "class": lambda: (linear(), X, classes(0, -100, 8, 1), "index 8 .* 8 classes"),
    "class dtype": lambda: (linear(), X, classes(0, 1, 2, 3, dtype=torch.int32), "int64"),
    "pixel class": lambda: (
        nn.Conv2d(4, 3, 1),
        IMAGES,
        {"loss": F.cross_entropy, "target": torch.full((2, 5, 5), 3)},
        "3 classes",
    ),
    "gather": lambda: (linear(), X, {"loss": lambda y: y.gather(1, torch.tensor([[8]]))}, "index 8"),
}


@pytest.mark.parametrize("device", ["cpu", "A100-80GB"])
@pytest.mark.parametrize("name", REFUSED_BY_KERNELS)
def test_what_a_real_run_refuses_is_refused(name, device):
    model, example_input, step, cause = REFUSED_BY_KERNELS[name]()
    with pytest.raises(fxmem.FxmemError, match=cause):
        fxmem.analyze(model, example_input, device=device, **step)
    with pytest.raises(fxmem.FxmemError):
        fxmem.measure(model, example_input, device="cpu", **step)


def test_ignored_targets_and_float32_norms_of_16_bit_inputs_pass():
    assert_exact(linear(), X, **classes(0, -100, 7, 1))
    assert fxmem.analyze(nn.BatchNorm2d(4), IMAGES.bfloat16(), device="cpu").warnings == []


def test_a_failure_inside_a_library_names_the_users_line_too():
    torchvision = pytest.importorskip("torchvision")
    block = torchvision.ops.SqueezeExcitation(3, 2)
    with pytest.raises(fxmem.FxmemError, match=rf"misc.py:\d+ \(called from {re.escape(__file__)}:\d+\)"):
        fxmem.analyze(block, IMAGES, device="cpu")


def test_measure_refuses_what_it_cannot_run():
    with pytest.raises(fxmem.FxmemError, match="meta device"):
        fxmem.measure(linear().to("meta"), X, device="cpu")
    with torch.profiler.profile(), pytest.raises(fxmem.FxmemError, match="already running"):
        fxmem.measure(linear(), X, device="cpu")
    if not torch.cuda.is_available():
        with pytest.raises(fxmem.FxmemError, match="no device 'H100'"):
            fxmem.measure(linear(), X, device="H100")
