import copy
import functools
import gc
import random
import warnings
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
FUSED = functools.partial(torch.optim.AdamW, fused=True)  # its step counts are on the device too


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


def assert_restarts(make):
    def run(model, optimizer):
        torch.manual_seed(1)
        for _ in range(4):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about create_graph
                model(torch.randn(4, 64)).square().mean().backward(create_graph=second_order)
            optimizer.step()
            model.zero_grad()

    model = network()
    optimizer = make(model)
    second_order = getattr(optimizer, "is_second_order", False)
    run(model, optimizer)
    fxmem.release(model, optimizer)
    twin = network()
    twin.load_state_dict(model.state_dict())
    run(model, optimizer), run(twin, make(twin))
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    "name", ["adan", "lamb", "lambc", "lookahead_adamw", "madgrad", "adahessian", "mars"]
)
def test_timms_optimizers_restart(name):
    optim = pytest.importorskip("timm.optim")
    assert_restarts(lambda model: optim.create_optimizer_v2(model, name, lr=0.01))


class Counting(torch.optim.Optimizer):
    """It keeps its progress in each of the ways that published optimizers do."""

    calls = 0

    def __init__(self, params, lr=0.1, momentum=0.5, start=2.0, seed=3):
        super().__init__(params, {"lr": lr, "momentum": momentum, "start": start, "d": start})
        self.t, self.norms, self.clock, self.seed = 0, [], torch.zeros(()), seed
        self.draws, self.scale = random.Random(self.seed), start
        for group in self.param_groups:
            group["k"] = 1

    @torch.no_grad()
    def step(self):
        self.t += 1
        self.calls += 1
        self.scale *= 0.9
        self.clock.add_(1)
        self.last = getattr(self, "last", 0) + 1
        for _, each in enumerate(self.param_groups):
            each["k"] += 1
            each["seen"] = each.get("seen", 0) + 1
            self._update(each)

    def _update(self, group):
        group["d"] *= 1.1
        self.norms.append(1)
        rate = self.t + self.calls + self.clock + self.last + len(self.norms) + group["k"] + group["seen"]
        for parameter in group["params"]:
            state = self.state[parameter]
            state["momentum"] = state.get("momentum", 0) * group["momentum"] + parameter.grad
            parameter -= (
                group["lr"] * group["d"] * self.scale * self.draws.random() / rate * state["momentum"]
            )


def test_progress_in_groups_and_attributes_restarts():
    assert_restarts(
        lambda model: Counting([{"params": model[0].weight, "momentum": 0.9}, {"params": model[2].weight}])
    )


def test_the_users_settings_and_scheduler_stay():
    model = network()
    optimizer = Counting([{"params": model.parameters(), "momentum": 0.9, "name": "all"}])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        model(torch.ones(64)).sum().backward()
        optimizer.step(), scheduler.step()
        optimizer.tag = "mine"
        fxmem.release(model, optimizer)
    settings = {key: value for key, value in optimizer.param_groups[0].items() if key != "params"}
    assert settings == {
        "lr": 0.025,
        "initial_lr": 0.1,
        "momentum": 0.9,
        "name": "all",
        "start": 2,
        "d": 2,
        "k": 1,
    }
    assert (optimizer.tag, scheduler.last_epoch) == ("mine", 2)


@pytest.mark.parametrize("park", [True, False])
@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.Adagrad, FUSED])
@pytest.mark.slow(after=2)
def test_updates_in_backward_go_on_after_a_release(cls, park, device):
    model, inputs = network().to(device), torch.randn(4, 64, device=device)
    plain = copy.deepcopy(model)
    for subject in (plain, model):
        optimizer = cls(subject.parameters())
        with fxmem.optimize(subject, optimizer, fxmem.Config(use_optimizer_in_backward=subject is model)):
            for rows in (1, 2, 4):  # each is planned for while the state is away
                subject(inputs[:rows]).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                fxmem.release(subject, optimizer, park=park)
    assert_same_weights(model, plain)


@pytest.mark.cuda
def test_parked_state_is_counted_by_a_prediction_and_a_measurement_and_stays_parked():
    model, optimizer = trained(device="cuda")

    def peaks():
        inputs = torch.ones(4, 64, device="cuda")
        return [run(model, inputs, optimizer=optimizer).peak_bytes for run in (fxmem.analyze, fxmem.measure)]

    before = peaks()
    fxmem.release(model, optimizer, park=True)
    assert peaks() == before and optimizer.state[model[0].weight]["exp_avg"].is_cpu
    assert_same_weights(train(model, optimizer)[0], train(*trained(device="cuda"))[0])


@pytest.mark.parametrize(
    "gpu", [pytest.param("cuda:0", marks=pytest.mark.cuda), pytest.param("cuda:1", marks=pytest.mark.gpus(2))]
)
@pytest.mark.parametrize("park", [True, False])
def test_the_listing_and_release_agree_with_a_gpus_allocator(gpu, park):
    model, optimizer = trained(device=gpu)
    del model, optimizer  # the libraries now have their workspaces
    gc.collect()
    start, allocated = fxmem.live_tensors(), torch.cuda.memory_allocated(gpu)
    model, optimizer = trained(device=gpu)
    listed = (fxmem.live_tensors() - start).by_device[gpu]
    assert listed == torch.cuda.memory_allocated(gpu) - allocated == 4 * WEIGHTS
    torch.empty(2**25, device=gpu)  # it stays in the cache
    released = fxmem.release(model, optimizer, park=park)
    assert torch.cuda.memory_allocated(gpu) - allocated == WEIGHTS and not released.still_held
    assert released.freed_bytes == 3 * WEIGHTS + (0 if park else 8) and released.cache_bytes >= 2**27


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adagrad, FUSED])
def test_parked_state_resumes_with_the_same_training(cls, device):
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


@pytest.mark.cuda
def test_parked_state_can_be_saved():
    model, optimizer = trained(device="cuda")
    with torch.inference_mode():
        fxmem.release(model, optimizer, park=True)
    twin = network()
    twin.load_state_dict({name: weight.cpu() for name, weight in model.state_dict().items()})
    other = torch.optim.Adam(twin.parameters())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer), train(twin, other)
    torch.testing.assert_close(model[0].weight.cpu(), twin[0].weight)


@pytest.mark.cuda
def test_accelerates_wrapper_parks_and_resumes():
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    try:
        model, inner = trained(device="cuda")
        optimizer = accelerate.optimizer.AcceleratedOptimizer(inner, device_placement=False)
        fxmem.release(model, optimizer, park=True)
        assert inner.state[model[0].weight]["exp_avg"].is_cpu
        assert_same_weights(train(model, optimizer)[0], train(*trained(device="cuda"))[0])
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
