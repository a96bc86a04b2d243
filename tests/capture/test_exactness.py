"""The predicted peak is the measured one."""

import copy
import logging
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxmem
from benchmarks.meter import true_peak
from benchmarks.workloads import Case, trainer
from tests.capture.on_device import assert_exact_on, assert_predicted
from tests.truth import SCALARS, assert_exact


class Lambda(nn.Module):
    def __init__(self, function, width=64):
        super().__init__()
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)
        self.function, self.generator = function, torch.Generator()

    def forward(self, x):
        return self.function(self, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.square = x * x
        return ctx.square * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.square * grad


def reshaped_in_place(m, x):
    y = m.a(x).clone()
    y.unsqueeze_(0).transpose_(1, 2)
    buffer = x.new_empty(0)
    torch.mul(x, 2, out=buffer)
    return y[0].t() * buffer


def assigned_data(m, x):
    scale = x.new_ones(1)
    scale.data = x * 2
    return m.a(x) * scale


def gradient_penalty(m, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)
    return grad.pow(2).mean()


def copied_and_logged(m, x):
    y = m.a(x)
    logging.getLogger(__name__).debug(f"{y} {y.shape} {y!r}")
    return y * copy.deepcopy(y.detach()) * copy.copy(x) + copy.deepcopy(m.b)(x)


def saves_random_states(m, x):
    states = [torch.get_rng_state(), m.generator.get_state(), torch.random.get_rng_state().clone()]
    return m.a(x).repeat(1, 8 + len(states)).mean()


FORWARDS = {
    "views": lambda m, x: m.b(m.a(x).view(-1, 8, 8).transpose(1, 2).reshape(-1, 64)[::2]),
    "in place": lambda m, x: m.b(m.a(x).relu_()).add_(1).mul_(2),
    "called many times": lambda m, x: m.a(m.a(m.a(x).tanh()).tanh()),
    "residuals": lambda m, x: (h := m.a(x)) + m.b(h).sin() + h.cos(),
    "square": lambda m, x: (h := m.a(x)) * h,
    "custom function": lambda m, x: m.b(Cube.apply(m.a(x))),
    "reentrant checkpoint": lambda m, x: checkpoint(
        lambda h: m.b(h.sin()).cos(), m.a(x), use_reentrant=True, preserve_rng_state=False
    ),
    "checkpoint": lambda m, x: checkpoint(lambda h: m.b(h.sin()).cos(), m.a(x), use_reentrant=False),
    "gather": lambda m, x: m.a(x).gather(1, x.new_zeros(len(x), 2, dtype=torch.long)),
    "split": lambda m, x: sum(m.a(x).tensor_split(torch.tensor([32]), dim=1)),
    "bias after matmul": lambda m, x: m.b(m.a(x).view(8, -1, 64).transpose(0, 1)),
    "known mask": lambda m, x: m.a(x[x[:, 0] > 0]).exp(),
    "known branch": lambda m, x: m.a(x).exp() if x.abs().min() >= 0 else m.a(x[:1]),
    "no_grad": lambda m, x: m.a(x) * torch.no_grad()(m.b)(x),
    "reshaped in place": reshaped_in_place,
    "assigned data": assigned_data,
    "gradient penalty": gradient_penalty,
    "copied and logged": copied_and_logged,
    "random states": saves_random_states,
    "nested outputs": lambda m, x: [m.a(x), types.SimpleNamespace(rest={"b": m.b(x)})],
    "vmap": lambda m, x: torch.vmap(m.a)(x),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_forward_patterns(device, name):
    assert assert_exact_on(device, Lambda(FORWARDS[name]), torch.randn(512, 64)).warnings == []


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 100))


@pytest.mark.parametrize(
    "step",
    [
        {"optimizer": None},
        {"optimizer": "SGD"},
        {"optimizer": "adagrad"},
        {"optimizer": torch.optim.RMSprop},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, momentum=0.9)},
        {"optimizer": lambda parameters: torch.optim.Adam(parameters, amsgrad=True, foreach=True)},
        {"optimizer": lambda parameters: torch.optim.AdamW(parameters, fused=True)},
        {"keep_output": False},
        {"accumulation": 4},
        {"training": False},
        {"dtype": "fp64"},
    ],
)
@pytest.mark.parametrize("batch", [2, 512])
def test_step_keywords(device, step, batch):
    target = torch.randint(100, (batch,))
    assert_exact_on(device, mlp(), torch.randn(batch, 64), loss=F.cross_entropy, target=target, **step)


@pytest.mark.cuda
@pytest.mark.parametrize("step", [{}, {"autocast": "bf16"}, {"autocast": "fp16"}, {"dtype": "bf16"}], ids=str)
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (mlp, (512, 64)),
        (lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (8, 32, 32)),
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)), (8, 3, 32, 32)),
        (lambda: nn.Sequential(nn.Linear(64, 64), nn.RMSNorm(64), nn.LogSoftmax(-1)), (512, 64)),
    ],
    ids=["mlp", "attention", "convolution", "rms norm"],
)
def test_cudas_own_kernels_and_autocast(build, shape, step):
    assert_exact_on("cuda", build(), torch.randn(shape), loss=torch.sum, **step)


@pytest.mark.cuda
def test_what_a_batch_on_the_gpu_keeps_on_the_host_stays_there():
    class Packing(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths).data)

    x = torch.randn(12, 3, 32, device="cuda")
    report = assert_predicted(Packing(32, 32).cuda(), (x, torch.tensor([12, 7, 2])), loss=torch.sum)
    assert report.breakdown["inputs"] == x.nbytes


def test_measure_agrees_with_an_independent_meter():
    def make():
        return Case(mlp(), torch.randn(512, 64), torch.randint(100, (512,)), F.cross_entropy)

    case = make()
    assert fxmem.measure(case.model, case.inputs, device="cpu", **case.step).peak_bytes == true_peak(
        trainer(make)
    )


def test_tied_weights_count_once_and_frozen_ones_get_no_gradient():
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 64), nn.Linear(64, 500, bias=False))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    report = assert_exact(model, torch.randint(500, (4,)))
    assert report.breakdown["parameters"] == 4 * (500 * 64 + 64 * 64 + 64)
    assert report.breakdown["gradients"] == 4 * 500 * 64
    assert report.breakdown["optimizer"] == 2 * 4 * 500 * 64 + 4


def test_a_target_that_the_loss_closes_over_is_counted(device):
    target = torch.randn(512, 100, device=device)
    report = assert_exact_on(
        device, mlp(), torch.randn(512, 64), loss=lambda output: F.mse_loss(output, target)
    )
    assert report.breakdown["inputs"] == 4 * 512 * (64 + 100)


def test_parameters_that_share_one_storage(device):
    model, flat = (
        nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(2))),
        torch.randn(3, 64, 64, device=device),
    )
    model[0].weight.data, model[1].weight.data = flat[0], flat[2]
    assert assert_exact_on(device, model, torch.randn(4, 64)).breakdown["parameters"] == flat.nbytes


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("owner", [nn.utils, nn.utils.parametrizations], ids=["hook", "parametrization"])
def test_weights_that_are_computed(device, owner, name):
    assert_exact_on(device, getattr(owner, name)(nn.Linear(64, 64)), torch.randn(256, 64))


def test_traced_and_compiled_models_are_analysed_as_eager_ones():
    x, compiled_in_place = torch.randn(512, 64), mlp()
    compiled_in_place.compile(backend="eager")
    eager = assert_exact(torch.fx.symbolic_trace(mlp()), x).peak_bytes
    for model in (torch.compile(mlp(), backend="eager"), compiled_in_place):
        report = fxmem.analyze(model, x, device="cpu")
        assert report.peak_bytes == eager and "Compiled" in report.warnings[0]


def test_lora_on_a_model_that_checkpoints(device):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, vocab_size=50
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (4, 64))
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], lora_dropout=0.1))
    assert_exact_on(device, model, {"input_ids": ids, "labels": ids})


def test_an_optimizer_instance_that_has_stepped(device):
    model, x = mlp().to(device), torch.randn(4, 64, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    report = assert_exact_on(device, model, x, optimizer=optimizer)
    assert report.peak_bytes == fxmem.analyze(model, x, device=device, optimizer="adam").peak_bytes


def test_own_step_with_clipping_and_a_held_result(device):
    def step(model, batch, optimizer):
        output = model(batch["x"])
        loss = F.cross_entropy(output, batch["y"])
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return output

    assert_exact_on(device, mlp(), {"x": torch.randn(512, 64), "y": torch.randint(100, (512,))}, step=step)


def test_inference_mode_inside_a_step(device):
    def step(model, x, optimizer):
        with torch.inference_mode():
            return model(x.view(-1, 64))

    assert_exact_on(device, mlp(), torch.randn(512, 64), step=step)


def test_a_model_on_the_meta_device_is_predicted_like_a_real_one():
    with torch.device("meta"):
        outline, x = mlp(), torch.randn(512, 64)
    real = fxmem.analyze(mlp(), torch.randn(512, 64), device="cpu")
    assert fxmem.analyze(outline, x, device="cpu").breakdown == real.breakdown


def test_dtype_is_as_if_the_model_had_been_converted():
    x = torch.randn(512, 64)
    converted = fxmem.analyze(mlp().bfloat16(), x.bfloat16(), device="cpu")
    assert fxmem.analyze(mlp(), x, dtype="bf16", device="cpu").breakdown == converted.breakdown


def test_packed_sequences():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(32, 64, batch_first=True)

        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0])[0]

    inputs = (torch.randn(16, 12, 32), torch.randint(1, 13, (16,)))
    measured = fxmem.measure(Packed(), inputs, device="cpu").peak_bytes
    assert fxmem.analyze(Packed(), inputs, device="cpu").peak_bytes == pytest.approx(measured, rel=0.002)


def test_a_padded_batch_takes_the_branch_that_builds_a_mask():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, vocab_size=50
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (4, 128))
    peaks = []
    for padding in (0, 40):
        mask = (torch.arange(128) < 128 - padding * torch.arange(4)[:, None] // 3).long()
        batch = transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": ids})
        peaks.append(fxmem.measure(model, batch, device="cpu").peak_bytes)
        assert fxmem.analyze(model, batch, device="cpu").peak_bytes == pytest.approx(peaks[-1], rel=0.002)
    assert peaks[1] > 1.05 * peaks[0]


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(device, seed):
    rng = random.Random(seed)
    choices = [
        lambda m, a, b: m.a(a),
        lambda m, a, b: m.b(a).relu_(),
        lambda m, a, b: a + b,
        lambda m, a, b: a * b,
        lambda m, a, b: a.sigmoid(),
        lambda m, a, b: a.softmax(-1),
        lambda m, a, b: torch.cat([a[:, :32], b[:, 32:]], 1),
        lambda m, a, b: a.view(-1, 8, 8).view(-1, 64),
        lambda m, a, b: a.detach() * b,
    ]
    program = [(rng.choice(choices), rng.randrange(4), rng.randrange(4), rng.randrange(4)) for _ in range(14)]

    def forward(m, x):
        registers = [m.a(x)] * 4
        for function, first, second, result in program:
            registers[result] = function(m, registers[first], registers[second])
        return m.b(registers[0]) * registers[1]

    report = assert_exact_on(device, Lambda(forward), torch.randn(256, 64))
    assert sum(report.breakdown.values()) == report.peak_bytes > SCALARS
