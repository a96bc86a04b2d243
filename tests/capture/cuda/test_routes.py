"""A capture for a GPU runs CUDA's operations. torch's own dispatch on fake CUDA tensors is the reference."""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fxmem
from fxmem.capture import capture_context
from fxmem.capture.cuda.autocast import policy_names
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.graph import operation
from fxmem.step import Step
from tests.spy import Spy

cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need a CUDA build of torch")


class Log(TorchDispatchMode):
    """Each operation that makes a tensor, with the dtype and shape of its first result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        first = next((leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)), None)
        if first is not None and first.numel() and not op.is_view:
            self.calls.append((str(op), first.dtype, tuple(first.shape)))
        return result


@contextlib.contextmanager
def autocast_state(dtype):
    """`torch.autocast` turns itself off without a GPU; its thread-local state does not."""
    before = torch.get_autocast_dtype("cuda")
    try:
        torch.set_autocast_enabled("cuda", dtype is not None)
        torch.set_autocast_dtype("cuda", dtype or before)
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()


def logged(function, dtype, autocast):
    def new(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, device="cuda")

    def weight(*shape):
        return new(*shape, dtype=torch.float32 if autocast else dtype).requires_grad_()

    with autocast_state(autocast), Log() as log:
        function(new, weight)
    return log.calls


def twice(new, weight):
    x, w, b = new(4, 8), weight(8, 8), weight(8)
    return F.linear(F.linear(x, w, b), w, b)


def statistics(new):
    return new(8, dtype=torch.float32), new(8, dtype=torch.float32)


PROGRAMS = {
    "a weight used twice": twice,
    "convolution": lambda new, weight: F.conv2d(new(2, 3, 8, 8), weight(4, 3, 3, 3), weight(4)),
    "einsum": lambda new, weight: torch.einsum("bti,oi->bto", new(2, 3, 8), weight(4, 8)),
    "dropout": lambda new, weight: F.dropout(F.dropout(new(4, 8), 0.1), 0.1, inplace=True),
    "softmax": lambda new, weight: (new(4, 8).softmax(-1), new(4, 8).log_softmax(-1, dtype=torch.float32)),
    "cross-entropy": lambda new, weight: F.cross_entropy(new(4, 8), new(4, dtype=torch.int64)),
    "batch norm": lambda new, weight: F.batch_norm(new(2, 8, 4, 4), *statistics(new), *statistics(new), True),
    "flat batch norm": lambda new, weight: F.batch_norm(new(2, 8), *statistics(new), *statistics(new), True),
    "instance norm": lambda new, weight: F.instance_norm(new(2, 8, 4, 4), None, None, *statistics(new)),
    "layer norm": lambda new, weight: F.layer_norm(new(4, 8), (8,), weight(8), weight(8)),
    "group norm": lambda new, weight: F.group_norm(new(2, 4, 4, 8).permute(0, 3, 1, 2), 2),
    "RMS norm": lambda new, weight: F.rms_norm(new(4, 8), (8,)),
    "reductions": lambda new, weight: (new(4, 8).sum(), new(4, 8).mean(), new(4, 8).cumsum(0), new(4).norm()),
    "powers": lambda new, weight: (new(4).pow(2).rsqrt(), 2 ** new(4), new(4).exp()),
    "widest": lambda new, weight: torch.addcmul(new(4), new(4), weight(4)),
    "upsampling": lambda new, weight: torch.ops.aten.upsample_nearest2d.default(new(1, 2, 4, 4), (8, 8)),
    "loss": lambda new, weight: F.mse_loss(new(4, 8), new(4, 8)),
    "recurrent cell": lambda new, weight: torch.rnn_tanh_cell(
        new(2, 8), new(2, 8), weight(8, 8), weight(8, 8)
    ),
}
HALF, BFLOAT = torch.float16, torch.bfloat16
SETTINGS = [(torch.float32, None), (HALF, None), (torch.float32, HALF), (HALF, HALF), (BFLOAT, BFLOAT)]


@cuda_build
@pytest.mark.parametrize("name", PROGRAMS)
def test_operations_are_those_that_torch_dispatches_for_cuda(name):
    with FakeTensorMode():
        expected = [logged(PROGRAMS[name], *setting) for setting in SETTINGS]
    with capture_context(Step.parse(nn.Identity(), (), {}, "A100-80GB")):
        found = [logged(PROGRAMS[name], *setting) for setting in SETTINGS]
    assert found == expected


@pytest.mark.cuda
@pytest.mark.parametrize("name", PROGRAMS)
def test_operations_are_those_that_run_on_the_gpu_present(name):
    expected = [logged(PROGRAMS[name], *setting) for setting in SETTINGS]
    with capture_context(Step.parse(nn.Identity(), (), {}, "cuda")):
        assert [logged(PROGRAMS[name], *setting) for setting in SETTINGS] == expected


def test_every_operation_that_cuda_autocasts_has_a_policy():
    covered = {op.name() for op in policy_names()} | {"aten::_cudnn_rnn"}  # cast where it is routed
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    named_dimensions = ("Dimname", "dimname", "DimnameList", "names_ScalarOpt_dim")
    listed = {
        name for name in names if has_rule(name, "AutocastCUDA") and not name.endswith(named_dimensions)
    }
    assert len(listed) > 100
    assert listed <= covered


def names_in(report):
    return [
        node.target.overloadpacket.__name__
        for node in report.graph.nodes
        if hasattr(node.target, "overloadpacket")
    ]


class Attend(nn.Module):
    def __init__(self, masked=False, **settings):
        super().__init__()
        self.gain, self.masked, self.settings = nn.Parameter(torch.ones(1)), masked, settings

    def forward(self, x):
        mask = torch.ones(x.size(2), x.size(2), dtype=torch.bool, device=x.device) if self.masked else None
        x = x * self.gain
        return F.scaled_dot_product_attention(x, x, x, mask, **self.settings)


@pytest.mark.parametrize(
    ("card", "dtype", "model", "size", "kernel"),
    [
        ("A100-80GB", "bf16", Attend(is_causal=True), 64, "flash"),
        ("A100-80GB", "bf16", Attend(), 20, "flash"),
        ("A100-80GB", "bf16", Attend(masked=True), 64, "efficient"),
        ("A100-80GB", "fp32", Attend(dropout_p=0.1), 64, "efficient"),
        ("H100", "bf16", Attend(masked=True), 64, "cudnn"),
        ("T4", "bf16", Attend(masked=True), 64, None),
    ],
)
def test_attention_trains_through_the_cards_kernel(card, dtype, model, size, kernel):
    names = names_in(fxmem.analyze(model, torch.ones(2, 4, 30, size), device=card, dtype=dtype))
    fused = [name for name in names if name.startswith("_scaled_dot")]
    expected = f"_scaled_dot_product_{kernel}_attention"
    assert fused == ([expected, f"{expected}_backward"] if kernel else [])


def test_the_users_choice_of_attention_kernel_decides_the_peak():
    def peak(backend):
        with sdpa_kernel(backend):
            return fxmem.analyze(
                Attend(), torch.ones(1, 4, 2048, 64), device="A100-80GB", dtype="bf16"
            ).peak_bytes

    scores = 4 * 2048 * 2048 * 4
    assert peak(SDPBackend.FLASH_ATTENTION) < scores < peak(SDPBackend.MATH) / 3


def test_attention_with_no_usable_kernel_is_an_error_that_names_the_card():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(fxmem.CaptureError, match=r"kernel: on .*T4"):
        fxmem.analyze(Attend(), torch.ones(1, 4, 32, 64), device="T4", dtype="fp16")


def test_recomputation_repeats_cudas_operations_under_the_same_autocast():
    class Region(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

        def forward(self, x):
            return checkpoint(
                lambda x: self.layer(x + torch.ones(32, device=x.device)), x, use_reentrant=False
            )

    report = fxmem.analyze(Region(), torch.ones(2, 8, 32), device="A100-80GB", autocast="bf16")
    again = {str(operation(node).target) for node in report.graph.nodes if operation(node).recomputed}
    assert {"aten._scaled_dot_product_flash_attention.default", "aten.native_dropout.default"} <= again
    assert not report.warnings


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.RMSNorm(8), "_fused_rms_norm"),
        (nn.BatchNorm1d(5), "cudnn_batch_norm"),
        (nn.LSTM(8, 16, 2, proj_size=4, bidirectional=True, dropout=0.1), "_cudnn_rnn"),
        (nn.GRU(8, 16, batch_first=True, bias=False), "_cudnn_rnn"),
        (nn.RNN(8, 16, nonlinearity="relu"), "_cudnn_rnn"),
    ],
)
@pytest.mark.parametrize("autocast", [None, "fp16"])
def test_fused_layers_give_every_parameter_its_gradient(layer, expected, autocast):
    def step(model, x, _):
        with torch.autocast("cuda", enabled=autocast is not None):
            output = tree_leaves(model(x))[0]
        output.sum().backward()
        assert all(
            p.grad.shape == p.shape and p.grad.dtype == p.dtype and p.grad.is_cuda for p in model.parameters()
        )
        assert output.shape == shape

    shape = tree_leaves(layer(torch.ones(3, 5, 8)))[0].shape
    assert {expected, f"{expected}_backward"} <= set(
        names_in(fxmem.analyze(layer, torch.ones(3, 5, 8), step=step))
    )


def test_rms_norm_has_a_second_derivative():
    def step(model, x, _):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        assert model.weight.grad.shape == (8,)

    assert fxmem.analyze(nn.RMSNorm(8), torch.ones(4, 8, requires_grad=True), step=step).peak_bytes > 0


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.LSTM(8, 4, batch_first=True)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2], batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(self.network(packed)[0])[0]


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), (3, 5, 8)),
        (lambda: nn.Sequential(nn.BatchNorm1d(5), nn.RMSNorm(8)), (3, 5, 8)),
        (lambda: nn.GRU(8, 4, 2, bidirectional=True), (3, 5, 8)),
        (Packed, (3, 5, 8)),
        (lambda: nn.LSTMCell(8, 4), (3, 8)),
        (lambda: nn.GRUCell(8, 4), (3, 8)),
    ],
)
def test_real_values_pass_through_operations_that_only_cuda_has(build, shape):
    torch.manual_seed(0)
    model, x, seen = build(), torch.randn(shape), Spy()

    def step(model, x, _):
        output = tree_leaves(model(x))[0]
        seen.append(output.tolist())
        output.sum().backward()

    fxmem.analyze(model, x, step=step, real_values=True, device="T4")
    torch.testing.assert_close(torch.tensor(seen[0]), tree_leaves(model(x))[0], atol=1e-5, rtol=1e-4)


def test_autocast_refuses_binary_cross_entropy_as_cuda_does():
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    with pytest.raises(fxmem.CaptureError, match="unsafe to autocast"):
        fxmem.analyze(model, torch.ones(2, 4), loss=nn.BCELoss(), target=torch.ones(2, 1), autocast="fp16")


def test_a_sum_after_a_product_is_not_mistaken_for_a_fused_bias():
    class Affine(nn.Linear):
        def forward(self, x):
            return x @ self.weight + self.bias

    names = names_in(fxmem.analyze(Affine(8, 8), torch.ones(4, 8), optimizer=None))
    assert names[:2] == ["mm", "add"]


def test_autocast_reaches_the_parts_of_composite_operations_in_inference_mode():
    def step(model, x, _):
        with torch.inference_mode(), torch.autocast("cuda"):
            features = model(x)
            assert (features.dtype, F.interpolate(features, scale_factor=2).dtype) == (HALF, torch.float32)
            assert torch.einsum("ncij,ncik->nj", features, features).dtype == HALF

    report = fxmem.analyze(nn.Conv2d(3, 4, 1), torch.ones(2, 3, 8, 8), step=step, training=False)
    assert "upsample_nearest2d" in names_in(report)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in torch 2.13")
def test_the_chunked_loss_is_followed_inside():
    def step(model, x, _):
        targets, options = (
            torch.zeros(len(x), dtype=torch.int64, device="cuda"),
            nn.LinearCrossEntropyOptions(batch_chunk_size=512),
        )
        F.linear_cross_entropy(x, model.weight, targets, options=options).backward()

    report = fxmem.analyze(nn.Linear(16, 32000, bias=False), torch.ones(2048, 16), step=step)
    chunk = 512 * 32000 * 4
    assert chunk < report.peak_bytes < 3 * chunk


def test_ctc_loss_takes_targets_and_lengths_from_the_host():
    def loss(scores):
        lengths = torch.full((3,), 10), torch.full((3,), 2)
        return F.ctc_loss(scores.log_softmax(-1), torch.ones(3, 2, dtype=torch.int64), *lengths)

    report = fxmem.analyze(nn.Linear(8, 5), torch.ones(10, 3, 8), loss=loss)
    assert "_ctc_loss_backward" in names_in(report) and not report.warnings


def test_torchvisions_operations_run_in_fp32_under_autocast():
    from torchvision.ops import roi_align

    def loss(features):
        pooled = roi_align(features, torch.zeros(6, 5, device="cuda"), 2)
        assert pooled.dtype == features.dtype == HALF
        return pooled.sum()

    report = fxmem.analyze(nn.Conv2d(3, 4, 1), torch.ones(2, 3, 8, 8), loss=loss, autocast="fp16")
    assert "roi_align" in names_in(report)


@pytest.mark.parametrize("card", ["T4", "H100"])
def test_a_mixture_of_experts_that_asks_about_the_card_trains(card):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, ids = (
        MixtralForCausalLM(MixtralConfig(num_hidden_layers=1, vocab_size=50, **sizes)),
        torch.ones(2, 16).long(),
    )
    report = fxmem.analyze(model, {"input_ids": ids, "labels": ids}, device=card)
    assert report.breakdown["optimizer"] == 2 * sum(parameter.nbytes for parameter in model.parameters())


def test_cudnns_benchmarking_is_pointed_out_once(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))
    report = fxmem.analyze(model, torch.ones(2, 3, 8, 8), autocast="fp16")
    assert sum("cudnn.benchmark" in warning for warning in report.warnings) == 1


def test_the_dispatcher_keeps_nothing_of_a_capture_alive():
    def recorders():
        gc.collect()
        return {id(each) for each in gc.get_objects() if type(each) is Recorder}

    before = recorders()
    fxmem.analyze(torch.nn.Linear(4, 4), torch.zeros(2, 4), device="L4", autocast="bf16")
    assert recorders() <= before
