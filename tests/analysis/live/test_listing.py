import collections
import functools
import gc
import pickle
import random
import sys
import threading
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import fxmem

MIB = 2**20


def mlp():
    layers = {"fc1": nn.Linear(784, 1024, bias=False), "relu": nn.ReLU()}
    return nn.Sequential(collections.OrderedDict(**layers, fc2=nn.Linear(1024, 10, bias=False)))


def sizes(listing):
    found = collections.Counter()
    for storage in listing:
        found[storage.owner] += storage.nbytes
    return dict(found)


def allocated(profiler):
    events = profiler.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.slow
def test_all_that_an_adam_epoch_leaves_is_explained():
    def epoch():
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(32, 784)), torch.randint(10, (32,))).backward()
            optimizer.step()

    start = fxmem.live_tensors()
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    before = fxmem.live_tensors()
    epoch()
    after = fxmem.live_tensors()

    assert sizes(before - start) == {"fc1.weight": 784 * 1024 * 4, "fc2.weight": 1024 * 10 * 4}
    assert round((before - start).total_bytes / MIB, 2) == 3.10
    assert round((after - start).by_device["cpu"] / MIB, 2) == 12.41
    expected = {f"Adam step of {name}": 4 for name, _ in model.named_parameters()}
    for what in ("gradient", "Adam exp_avg", "Adam exp_avg_sq"):
        expected |= {f"{what} of {name}": weight.nbytes for name, weight in model.named_parameters()}
    assert sizes(after - before) == expected
    assert (after - before).total_bytes == after.total_bytes - before.total_bytes
    assert sizes(before - after) == {name: -nbytes for name, nbytes in expected.items()}
    for text in (repr(after - before), (after - before)._repr_html_()):
        assert all(part in text for part in (*expected, "+9.3 MiB", "[1024, 784] float32", "optimizer in "))
    assert pickle.loads(pickle.dumps(after)).total_bytes == after.total_bytes


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x + 1, None)
        ctx.extra = {"copy": x + 2}
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def packed(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().half()], lambda p: p[0].float()):
        return (x + 1).sin()


STEPS = [
    torch.tanh,
    lambda x: (x + 1).sin(),
    lambda x: F.dropout(x, 0.5),
    lambda x: F.layer_norm(x + 1, x.shape[-1:]),
    lambda x: x[torch.randperm(len(x))],
    lambda x: x * torch.randn(2 * len(x), x.shape[1])[::2],
    lambda x: checkpoint(torch.sin, x + 1, use_reentrant=False, preserve_rng_state=False),
    lambda x: checkpoint(torch.sin, x + 1, use_reentrant=True),
    Doubled.apply,
    packed,
]


@pytest.mark.slow
def test_random_graphs_are_listed_to_the_byte_of_the_allocator():
    chance, before = random.Random(0), fxmem.live_tensors()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        losses = []
        for index in range(8):
            steps = [*STEPS, *chance.choices(STEPS, k=5)]
            chance.shuffle(steps)
            start = torch.randn(chance.randint(8, 40), 32, requires_grad=True)
            losses.append(functools.reduce(lambda x, step: step(x), steps, start).sum())
            if index % 3 == 0:
                losses[-1].backward()
        del start
        gc.collect()
    change = fxmem.live_tensors() - before

    assert change.total_bytes == allocated(profiler)
    assert set(sizes(change)) == {"graph kept alive by a loss", *(f"losses[{i}]" for i in range(8))}
    assert "losses[*]" in repr(change)


def test_a_real_transformers_forward_is_listed_to_the_byte():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(100, (2, 16))
    gc.freeze()
    before = fxmem.live_tensors()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        output = model(tokens, labels=tokens)
    change = fxmem.live_tensors() - before
    assert change.total_bytes == allocated(profiler)
    assert {storage.kind for storage in change} == {"graphs", "variables"}
    assert output.logits.nbytes in (storage.nbytes for storage in change if "logits" in storage.owner)
    assert sizes(before)["transformer.h.1.mlp.c_fc.weight"] == 32 * 128 * 4


def test_a_loss_is_blamed_for_the_weights_of_a_deleted_model():
    before = fxmem.live_tensors()
    loss = nn.Linear(64, 64, bias=False)(torch.ones(64)).sum()
    loss.backward()
    change = fxmem.live_tensors() - before
    assert sizes(change) == {"graph kept alive by a loss": 2 * 64 * 64 * 4, "loss": 4}
    assert change[0].holder.startswith("loss in test_a_loss")


class Slotted:
    __slots__ = ("empty", "kept")


@pytest.mark.slow
def test_other_tensors_are_named_by_what_holds_them(monkeypatch):
    def fail():
        batch = torch.ones(7)
        raise MemoryError(len(batch))

    def work():
        in_thread = torch.ones(8)
        started.set()
        done.wait()
        return in_thread

    before = fxmem.live_tensors()
    cache = {"<b>": [torch.ones(1)], (1, None): collections.deque([torch.ones(2)])}
    record, slotted, model = types.SimpleNamespace(last=torch.ones(3)), Slotted(), nn.Sequential(nn.ReLU())
    slotted.kept, model[0].seen = torch.ones(4), torch.ones(5)
    model[0].register_buffer("mean", torch.ones(6))
    monkeypatch.setitem(vars(random), "stray", torch.ones(9))
    raw, leaf = torch.UntypedStorage(40), torch.ones(11, requires_grad=True)
    leaf.sum().backward()
    output = leaf.exp() + 1
    try:
        fail()
    except MemoryError as caught:
        error = caught
    started, done = threading.Event(), threading.Event()
    threading.Thread(target=work).start()
    started.wait()
    try:
        change = fxmem.live_tensors() - before
    finally:
        done.set()

    assert sizes(change) == {
        "cache['<b>'][0]": 4,
        "cache[(1, None)][0]": 8,
        "record.last": 12,
        "slotted.kept": 16,
        "model.0.seen": 20,
        "0.mean": 24,
        "batch": 28,
        "in_thread": 32,
        "stray": 36,
        "raw": 40,
        **dict.fromkeys(["leaf", "gradient of leaf", "output", "graph kept alive by an output"], 44),
    }
    holders = {storage.owner: storage.holder for storage in change}
    assert holders["batch"].startswith("fail(), which error in") and holders["stray"] == "random"
    assert "<b>" not in change._repr_html_()
    del cache, record, raw, output, error


@pytest.mark.filterwarnings("ignore")
def test_each_storage_counts_once_whatever_the_tensor():
    from torch.testing._internal.two_tensor import TwoTensor

    before = fxmem.live_tensors()
    model = nn.Sequential(nn.Embedding(10, 10), nn.Linear(10, 10, bias=False))
    model[1].weight = model[0].weight
    kept = [model.state_dict(), model[0].weight.T, torch.from_dlpack(model[0].weight.detach()[2:])]
    kept += [torch.empty(99, device="meta"), torch.empty(0), nn.LazyLinear(3)]
    corner = torch.ones(100)[:2]
    coo, csr = torch.eye(4).to_sparse(), torch.eye(4).to_sparse_csr()
    wrapper = TwoTensor(torch.ones(5), torch.ones(5))
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(4)])
    with torch._subclasses.FakeTensorMode():
        kept.append(torch.ones(1000))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        change = fxmem.live_tensors() - before

    parts = (csr.values(), csr.crow_indices(), csr.col_indices())
    assert sizes(change) == {
        "0.weight": 400,
        "corner": 400,
        "coo": 4 * 4 + 2 * 4 * 8,
        "csr": sum(part.untyped_storage().nbytes() for part in parts),
        "wrapper": 40,
        "nested": 24,
    }
    assert "[2] float32, a view" in repr(change)
    del corner, coo, wrapper, nested


def test_a_difference_follows_storages_not_names_or_addresses():
    renamed, replaced, resized = torch.ones(10), torch.ones(20), torch.ones(30)
    before = fxmem.live_tensors()
    other, replaced = renamed, torch.ones_like(replaced)
    del renamed
    resized.resize_(40)
    change = fxmem.live_tensors() - before
    assert [(storage.owner, storage.nbytes) for storage in change] == [("resized", 160), ("resized", -120)]
    assert repr(before - before) == "No change."
    with pytest.raises(TypeError):
        before - other


def test_a_listing_holds_nothing_alive():
    model = nn.Linear(4, 4)
    loss = model(torch.ones(4)).exp().sum()
    watched = [weakref.ref(item) for item in (model, loss, model.weight.untyped_storage())]
    gc.disable()
    try:
        listing = fxmem.live_tensors()
        del model, loss
        assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()
    assert "weight" in sizes(listing)


def test_a_scan_runs_no_code_of_the_users_and_changes_no_gradient():
    calls = []

    def spy(name):
        return lambda *_, **__: calls.append(name)

    methods = {name: spy(name) for name in ("__getattr__", "__repr__", "__iter__", "__len__", "items")}
    properties = {name: property(spy(name)) for name in ("__class__", "__dict__", "data", "shape", "grad")}
    overrides = {"__torch_function__": classmethod(spy("function")), "untyped_storage": spy("storage")}
    before = fxmem.live_tensors()
    nosy = type("Nosy", (), {**methods, **properties, "__slots__": ("kept",)})()
    nosy.kept = torch.ones(1)
    table = type("Table", (dict,), methods)({nosy: torch.ones(2)})
    subclass = torch.ones(3).as_subclass(type("Sub", (torch.Tensor,), {**properties, **overrides}))
    module = type("Layer", (nn.Linear,), {"named_parameters": spy("named"), "parameters": spy("all")})(1, 1)
    x = torch.ones(4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: calls.append("unpack") or t):
        inner = x.exp()
    stale = x.exp().add_(1)  # unpacking what it saved would raise
    calls.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        change = fxmem.live_tensors() - before
        repr(change)

    assert calls == []
    assert {"nosy.kept", "table[<Nosy>]", "subclass", "weight", "stale"} <= set(sizes(change))
    inner.sum().backward()
    assert torch.equal(x.grad, inner)
    del table, subclass, module, stale


def test_a_notebooks_results_and_last_error_are_named(monkeypatch):
    def train():
        batch = torch.ones(9)
        raise MemoryError(len(batch))

    cell = {"fxmem": fxmem, "before": fxmem.live_tensors(), "Out": {7: torch.ones(3)}}
    cell["_"] = cell["_7"] = cell["Out"][7]
    try:
        train()
    except MemoryError as error:
        monkeypatch.setattr(sys, "last_traceback", error.__traceback__, raising=False)
    change = eval("fxmem.live_tensors() - before", cell)
    assert sizes(change) == {"batch": 36, "Out[7]": 12}
    assert change[0].holder == "train(), which sys.last_traceback keeps"


def test_a_scan_from_a_debuggers_prompt_leaves_the_variables():
    def debugger(frame, event, _):
        if event == "line" and frame.f_code is debugged.__code__ and not found and "kept" in frame.f_locals:
            found.update(sizes(fxmem.live_tensors()))
        return debugger if frame.f_code is debugged.__code__ else None

    def debugged():
        kept = torch.ones(3)
        return kept.sum()

    found, previous = {}, sys.gettrace()
    sys.settrace(debugger)
    try:
        assert debugged() == 3
    finally:
        sys.settrace(previous)
    assert found["kept"] == 12
