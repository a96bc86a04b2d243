import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import fxmem
from benchmarks.meter import true_peak

WEIGHTS = 2 * 64 * 64 * 4
OPTIMIZERS = [
    cls
    for cls in vars(torch.optim).values()
    if isinstance(cls, type) and cls not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]


@pytest.fixture(scope="module")
def lazy():
    """torch's lazy device holds real values off the host, and needs no GPU."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


def network():
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 64, bias=False))


def train(model, optimizer, steps=2):
    inputs = torch.linspace(-1, 1, 256).view(4, 64).to(model[0].weight.device)

    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


def trained(cls=torch.optim.Adam, device="cpu"):
    torch.manual_seed(0)
    model = network().to(device)
    return train(model, cls(model.parameters()))


def assert_same_weights(one, other):
    for a, b in zip(one.parameters(), other.parameters(), strict=True):
        assert torch.equal(a.cpu(), b.cpu())


def test_what_release_says_is_what_the_listing_loses():
    model, optimizer = trained()
    before = fxmem.live_tensors()
    released = fxmem.release(model, optimizer)
    assert (released.gradient_bytes, released.optimizer_bytes) == (WEIGHTS, 2 * WEIGHTS + 8)
    assert (before - fxmem.live_tensors()).total_bytes == released.freed_bytes
    assert "Freed 96.0 KiB" in repr(released) and "Gradients" in released._repr_html_()
    assert fxmem.release(model, optimizer).freed_bytes == 0
    watched = weakref.ref(model), weakref.ref(optimizer)
    del model, optimizer
    assert [reference() for reference in watched] == [None, None]


def test_what_something_else_holds_is_named_and_not_counted():
    model, optimizer = trained()
    checkpoint, logged = optimizer.state_dict(), model[0].weight.grad
    released = fxmem.release(model, optimizer)
    assert released.freed_bytes == WEIGHTS // 2
    assert {"logged", "checkpoint['state'][0]['exp_avg']"} <= {s.owner for s in released.still_held}
    assert "Not freed" in repr(released)
    assert checkpoint["state"][0]["exp_avg"].any() and logged.any()


@pytest.mark.parametrize("cls", OPTIMIZERS, ids=lambda cls: cls.__name__)
def test_a_released_optimizer_trains_as_a_new_one(cls):
    model, optimizer = trained(cls)
    twin = copy.deepcopy(model)
    assert not fxmem.release(model, optimizer).still_held
    assert_same_weights(train(model, optimizer)[0], train(twin, cls(twin.parameters()))[0])


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adagrad])
@pytest.mark.parametrize("device", ["cpu", "lazy"])
def test_parked_state_resumes_with_the_same_training(cls, device, lazy):
    def places():
        return [{key: t.device for key, t in state.items()} for state in optimizer.state.values()]

    model, optimizer = trained(cls, device)
    before = places()
    for _ in range(2):
        released = fxmem.release(model, optimizer, park=True)
    assert {place.type for state in places() for place in state.values()} == {"cpu"}
    assert released.parked_bytes == sum(t.nbytes for s in optimizer.state.values() for t in s.values())
    assert all(parameter.grad is None for parameter in model.parameters())
    train(model, optimizer)
    assert places() == before
    assert_same_weights(model, train(*trained(cls, device))[0])
    fxmem.release(model, optimizer, park=True).resume()
    assert places() == before


def test_parked_state_can_be_saved(lazy):
    model, optimizer = trained(device=lazy)
    with torch.inference_mode():
        fxmem.release(model, optimizer, park=True)
    twin = network()
    twin.load_state_dict({name: weight.cpu() for name, weight in model.state_dict().items()})
    other = torch.optim.Adam(twin.parameters())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer), train(twin, other)
    torch.testing.assert_close(model[0].weight.cpu(), twin[0].weight)


def test_accelerates_wrapper_parks_and_resumes(lazy):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    try:
        model, inner = trained(device=lazy)
        optimizer = accelerate.optimizer.AcceleratedOptimizer(inner, device_placement=False)
        fxmem.release(model, optimizer, park=True)
        assert inner.state[model[0].weight]["exp_avg"].is_cpu
        assert_same_weights(train(model, optimizer)[0], train(*trained(device=lazy))[0])
        fxmem.release(model, optimizer)
        assert not inner.state
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_twenty_models_in_turn_stay_flat():
    def peak(count, release, keep):
        def sweep():
            kept = []
            for _ in range(count):
                model, optimizer = trained()
                optimizer.cycle = model, optimizer  # as a trainer and its callbacks have
                if release:
                    fxmem.release(model, optimizer)
                if keep:
                    kept.append(optimizer)
                del model, optimizer

        gc.disable()
        try:
            return true_peak(lambda: sweep)
        finally:
            gc.enable()

    two = peak(2, release=True, keep=False)
    assert peak(20, release=True, keep=False) == two
    assert peak(4, release=True, keep=True) == two + 2 * WEIGHTS
    assert peak(4, release=False, keep=False) > two + 8 * WEIGHTS


def test_bad_arguments_are_refused_before_anything_is_freed():
    model, optimizer = trained()
    for arguments, keywords, cause in [
        ((optimizer, model), {}, "torch.nn.Module"),
        ((model, "adam"), {}, "not str"),
        ((model, torch.optim.Adam), {}, "the class Adam"),
        ((model,), {"park": True}, "Pass it"),
        ((model, optimizer), {"park": "no"}, "True or False"),
    ]:
        with pytest.raises(fxmem.InputError, match=cause):
            fxmem.release(*arguments, **keywords)
    assert model[0].weight.grad is not None
    assert fxmem.release(model).freed_bytes == WEIGHTS and optimizer.state
