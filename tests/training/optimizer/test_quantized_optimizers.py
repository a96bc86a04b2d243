import functools

import pytest
import torch
from torch import nn

import fxmem
from tests.training.loops import IN_BACKWARD, assert_trains_alike, batch, steps, turn

KINDS = [
    ("torchao.optim", "AdamW8bit"),
    ("torchao.optim", "AdamW4bit"),
    ("bitsandbytes.optim", "AdamW8bit"),
    ("bitsandbytes.optim", "Lion8bit"),
]


def state_bytes(optimizer, *, on_card):
    """On a GPU, step counters stay on the host."""
    storages = {}
    for entry in optimizer.state.values():
        for key, item in entry.items():
            if isinstance(item, torch.Tensor) and not (on_card and key == "step"):
                names = item.__tensor_flatten__()[0] if type(item) is not torch.Tensor else ()
                for tensor in [getattr(item, name) for name in names] or [item]:
                    storages[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(storages.values())


@pytest.mark.parametrize(("library", "name"), KINDS)
def test_the_predicted_state_is_the_real_one_before_and_after_it_exists(library, name):
    kind = getattr(pytest.importorskip(library), name)
    model, (inputs, target) = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 128)), batch(4, 128)
    optimizer = kind(model.parameters())

    def predicted(device, **step):
        return fxmem.analyze(model, inputs, optimizer=optimizer, device=device, **step).breakdown["optimizer"]

    before = [predicted("cpu"), predicted("T4")]
    assert not optimizer.state
    for _ in range(2):
        with torch.compiler.set_stance("force_eager"):  # compiling torchao's step takes a minute
            turn(model, optimizer, inputs, target)
        real = [state_bytes(optimizer, on_card=on_card) for on_card in (False, True)]
        assert before == [predicted("cpu"), predicted("T4")] == real
    assert predicted("cpu", dtype="bf16") == real[0] < 0.6 * sum(p.nbytes for p in model.parameters())


def test_the_temporaries_of_bitsandbytes_cpu_kernel_are_predicted():
    kind = pytest.importorskip("bitsandbytes.optim").AdamW8bit
    model, inputs = nn.Linear(512, 512), batch(4, 512)[0]
    step = {"optimizer": kind, "device": "cpu"}
    measured = fxmem.measure(model, inputs, **step).peak_bytes
    assert fxmem.analyze(model, inputs, **step).peak_bytes == pytest.approx(measured, rel=0.001)


@pytest.mark.parametrize(("library", "name"), KINDS[::2])
def test_they_update_in_backward(library, name):
    kind = getattr(pytest.importorskip(library), name)
    model, make = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)), functools.partial(kind, lr=0.01)
    with torch.compiler.set_stance("force_eager"):
        loop = steps(3, 4, 128)
        assert_trains_alike(
            model, lambda m: make(m.parameters()), loop, IN_BACKWARD, tolerance=0, state=False
        )
