"""A step whose tensors are really on a GPU is analysed as the same step on the host is."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxmem
from fxmem.capture.stack_trace import user_line
from tests.spy import Spy

pytestmark = pytest.mark.cuda


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(3)))


def operations(report):
    return [str(node.target) for node in report.graph.nodes if node.op == "call_function"]


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("AdamW", {}),
        ("AdamW", {"foreach": False}),
        ("AdamW", {"fused": True}),
        ("AdamW", {"capturable": True}),
        ("Adam", {"capturable": True, "lr": torch.tensor(0.01)}),
        ("SGD", {"momentum": 0.9, "fused": True}),
        ("RMSprop", {"capturable": True, "foreach": True}),
        ("NAdam", {}),
        ("NAdam", {"capturable": True}),
        ("ASGD", {}),
        ("Adagrad", {}),
    ],
)
def test_an_optimizer_instance_is_predicted_like_its_class_and_left_alone(kind, settings, stepped):
    make = functools.partial(getattr(torch.optim, kind), **settings)
    model, x = blocks(), torch.randn(8, 16)
    expected = fxmem.analyze(model, x, optimizer=make)
    model, x = model.cuda(), x.cuda()
    optimizer = make(model.parameters())
    if stepped:
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    before = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, optimizer.state_dict()["state"])
    found = fxmem.analyze(model, x, optimizer=optimizer)
    assert (found.breakdown, found.warnings) == (expected.breakdown, expected.warnings)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T.to(grad), x.T.to(grad) @ grad


def attend(y, w):
    heads = w.view(1, 2, 16, 8)
    return y @ F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).reshape(16, 16)


USES = {
    "product": lambda y, w: y @ (w @ w.T),
    "twice": lambda y, w: F.linear(F.linear(y, w), weight=w),
    "in a list": lambda y, w: torch.cat([y.float(), w])[:, :4],
    "dropout": lambda y, w: y @ F.dropout(w),
    "attention": attend,
    "norm": lambda y, w: y @ F.rms_norm(w, (16,)),
    "its device": lambda y, w: y.to(w.device).type_as(w) @ w.to(y.device) + w.new_ones(16),
    "custom function": Scale.apply,
    "custom function by name": lambda y, w: Scale.apply(y, w),
    "checkpoint": lambda y, w: checkpoint(torch.matmul, y, w, use_reentrant=False),
    "reentrant checkpoint": lambda y, w: checkpoint(torch.matmul, y, w, use_reentrant=True),
    "penalty": lambda y, w: torch.autograd.grad((y @ w).square().sum(), y, create_graph=True)[0],
}


class Opaque:
    """Holds a value where only running the step finds it."""

    def __init__(self, value):
        self.get = iter(lambda: [value], None).__next__


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("autocast", [None, "bf16"])
@pytest.mark.parametrize("name", USES)
def test_a_tensor_from_outside_runs_as_the_models_own_would(name, autocast, trainable):
    model, x = nn.Linear(16, 16).cuda(), torch.randn(8, 16, device="cuda")
    weight = nn.Parameter(torch.randn(16, 16, device="cuda"), trainable)
    weight.grad = grad = torch.ones_like(weight) if trainable else None
    held, use = Opaque(weight), USES[name]

    def analyze(get):
        return fxmem.analyze(model, x, loss=lambda y: use(y, get()).sum(), autocast=autocast, optimizer=None)

    model.zero_grad = lambda: None  # which the one outside never gets
    outside = analyze(lambda: held.get()[0])
    assert weight.grad is grad and (grad is None or bool((grad == 1).all()))
    model.extra = weight
    inside = analyze(lambda: model.extra)
    assert operations(outside) == operations(inside)
    assert (outside.peak_bytes, outside.warnings) == (inside.peak_bytes, [])


def test_writes_to_a_tensor_from_outside_do_not_reach_it():
    owner = types.SimpleNamespace(queue=torch.ones(16, device="cuda"))
    queue, held = owner.queue, Opaque(owner)

    def loss(y):
        found = held.get()[0]
        found.queue *= 2
        found.queue[:4] = y[0, :4].detach()
        found.queue.data = y[1].detach()
        return (y * found.queue).sum()

    fxmem.analyze(nn.Linear(16, 16).cuda(), torch.randn(8, 16, device="cuda"), loss=loss)
    assert owner.queue is queue and queue.tolist() == [1] * 16


@pytest.mark.parametrize(
    "read",
    [
        lambda n: n.tolist(),
        int,
        lambda n: n.cpu().numpy(),
        lambda n: f"{n}",
        lambda n: copy.deepcopy(n).item(),
    ],
)
def test_the_values_of_a_tensor_from_outside_can_be_read(read):
    held, seen = Opaque(torch.tensor(3, device="cuda")), Spy()
    report = fxmem.analyze(
        nn.Identity(), (), step=lambda *_: seen.append(int(read(held.get()[0]))), optimizer=None
    )
    assert (set(seen), report.warnings) == ({3}, [])


@pytest.mark.gpus(2)
@pytest.mark.filterwarnings("ignore:(?s).*imbalance")
def test_data_parallel_is_counted_on_one_gpu_with_a_warning():
    model, x = blocks().cuda(), torch.randn(8, 16, device="cuda")
    report = fxmem.analyze(nn.DataParallel(model), x)
    assert report.peak_bytes == fxmem.analyze(model, x).peak_bytes and "DataParallel" in report.warnings[0]


@pytest.mark.host_cuda
@pytest.mark.parametrize(("name", "index"), [("T4", 1), ("Tesla T4", 1), ("A100-40GB", 0), ("GPU:1", 1)])
def test_measure_finds_a_card_by_its_name(name, index):
    assert fxmem.measure(blocks(), torch.ones(2, 16), device=name).device == torch.cuda.get_device_name(index)


def test_a_used_scaler_and_a_gpus_generator_are_left_as_they_were():
    model, x = blocks().cuda(), torch.randn(8, 16, device="cuda")
    scaler, generator = torch.amp.GradScaler(init_scale=4, growth_interval=2), torch.Generator("cuda")
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, x, optimizer):
        with torch.autocast("cuda"):
            loss = model(x + torch.randn(x.shape, device=x.device, generator=generator)).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step(model, x, optimizer)
    before = scaler.state_dict(), generator.get_state().tolist()
    report = fxmem.analyze(model, x, step=step, optimizer=optimizer)
    assert "aten._foreach_addcdiv_.ScalarList" in operations(report) and not report.warnings
    assert (scaler.state_dict(), generator.get_state().tolist()) == before


@pytest.mark.parametrize("function", ["analyze", "measure", "plan"])
def test_cuda_as_the_default_device_changes_nothing(function):
    model = nn.Sequential(nn.Embedding(9, 16), blocks(), nn.Dropout()).cuda()
    x = torch.randint(9, (64,), device="cuda")
    step = {"loss": lambda y: y[x > 3].sum(), "optimizer": "sgd"}  # 2.11's Adam counts on the default device
    peak = lambda: getattr(fxmem, function)(model, x, **step).peak_bytes  # noqa: E731
    expected = peak()
    with torch.device("cuda"):
        assert peak() == expected


@pytest.mark.parametrize("first", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_attention_follows_the_users_order_as_torch_does(first):
    model, x = nn.Linear(64, 64).cuda().half(), torch.randn(2, 2, 32, 64, device="cuda").half()
    attention = lambda y: F.scaled_dot_product_attention(y, y, y)  # noqa: E731
    attention(model(x))  # a process's first call may change the order
    names = dict.fromkeys([first, "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
    with sdpa_kernel([getattr(SDPBackend, name) for name in names], set_priority=True):
        real = attention(model(x)).grad_fn.name().lower()
        report = fxmem.analyze(model, x, loss=lambda y: attention(y).sum(), optimizer=None)
    for kernel in ("cudnn", "flash", "efficient"):
        assert any(kernel in name for name in operations(report)) == (kernel in real)


def test_a_hook_on_autograds_thread_is_at_the_line_of_the_backward_call():
    x, lines = torch.ones(2, device="cuda", requires_grad=True), []
    x.register_post_accumulate_grad_hook(_noting(lines))
    _, here = x.sum().backward(), user_line()
    assert lines == [here]


def _noting(lines):
    """Return a hook that, as fxmem's own, has no frame in the user's files."""
    return eval(compile("lambda _: lines.append(user_line())", "<fxmem hook>", "eval"), globals() | locals())


class OnItsGpu(nn.Sequential):
    def forward(self, x):
        assert x.device == torch.device("cuda", 1) and x.get_device() == 1
        return super().forward(x.to("cuda:1") + torch.ones(16, device="cuda:1")).cuda(1)


def trained_once(wrapped, x):
    wrapped(x).sum().backward()
    return wrapped


def optimized(model, x, **step):
    with fxmem.optimize(model, torch.optim.AdamW(model.parameters()), budget="100%", **step) as managed:
        trained_once(model, x)
        return managed.plan


ENTRIES = {
    "analyze": fxmem.analyze,
    "measure": fxmem.measure,
    "plan": fxmem.plan,
    "transform": lambda *args, **step: fxmem.transform(*args, **step).plan,
    "fit": functools.partial(fxmem.fit, max_size=128),
    "optimize": optimized,
    "wrap": lambda model, x, **step: (
        fxmem.handle_of(trained_once(fxmem.wrap(model, budget="100%", **step), x)).plan
    ),
}


@pytest.mark.gpus(2)
@pytest.mark.parametrize("step", [{}, {"device": "cuda"}, {"device": "cuda:1"}], ids=str)
@pytest.mark.parametrize("name", ENTRIES)
def test_the_models_own_gpu_is_the_device(name, step):
    result = ENTRIES[name](OnItsGpu(*blocks()).to("cuda:1"), torch.randn(64, 16, device="cuda:1"), **step)
    assert torch.cuda.get_device_name(1) in str(result) and "cuda:1" not in str(result)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpus(2)
def test_advice_for_a_model_on_the_second_gpu_outlives_it():
    report = fxmem.analyze(OnItsGpu(*blocks()).to("cuda:1"), torch.randn(2048, 16, device="cuda:1"))
    assert list(report.advice)


@pytest.mark.gpus(2)
def test_another_gpu_than_the_models_is_pointed_out():
    model, x = blocks().to("cuda:1"), torch.randn(8, 16, device="cuda:1")
    (warning,) = fxmem.analyze(model, x, loss=lambda y: y.to("cuda:0").sum()).warnings
    assert "uses cuda:0" in warning
    model[2].to("cuda:0")
    (warning,) = fxmem.analyze(model, x).warnings
    assert "cuda:1, cuda:0" in warning
