"""Rules that users register, and custom operations that have none."""

import ctypes
import itertools

import pytest
import torch
from torch import nn

import fxmem
from fxmem.devices import registry

_numbers = itertools.count()
X = torch.ones(64, 256)
WIDE = 100 * X.nbytes


@pytest.fixture(autouse=True)
def own_rules(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})


def widen(x, times):
    return x.repeat(times, 1, 1).sum(0)


def custom(body=widen, name="smooth"):
    @torch.library.custom_op(f"rules{next(_numbers)}::{name}", mutates_args=())
    def op(x: torch.Tensor, times: int = 100) -> torch.Tensor:
        return body(x, times)

    op.register_fake(lambda x, times=100: torch.empty_like(x))
    op.register_autograd(lambda ctx, grad: (grad * 100, None))
    return op


class Net(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.layer, self.op = nn.Linear(256, 256), op

    def forward(self, x):
        return self.op(self.layer(x))


def test_without_a_rule_the_kernels_python_is_counted_and_the_operation_is_named():
    op = custom()
    report, real = fxmem.analyze(Net(op), X, device="cpu"), fxmem.measure(Net(op), X, device="cpu")
    assert report.peak_bytes == pytest.approx(real.peak_bytes, abs=512) and real.peak_bytes > WIDE
    (warning,) = [text for text in report.warnings if "register_memory_rule" in text]
    assert op._qualname in warning and __file__ in warning
    assert "no unknown size" not in str(report)


def test_the_kernel_sees_the_gpu():
    def on_gpu(x, times):
        assert x.is_cuda
        return widen(x + torch.ones(256, device="cuda"), 10 * times)

    assert fxmem.analyze(Net(custom(on_gpu)), X, device="T4").peak_bytes > 10 * WIDE


def in_native_code(x, times):
    wide = x.repeat(times, 1, 1)
    ctypes.memset(wide.data_ptr(), 0, wide.nbytes)
    return wide.sum(0)


def until_small(x, times):
    wide = x.repeat(times, 1, 1)
    while wide.numpy().max() > 0.5:
        wide /= 2
    return wide.sum(0)


@pytest.mark.parametrize("body", [in_native_code, until_small])
def test_a_kernel_that_needs_data_is_counted_up_to_there(body):
    report = fxmem.analyze(Net(custom(body)), X, device="cpu")
    assert WIDE < report.peak_bytes < 1.5 * WIDE
    assert [text for text in report.warnings if "has no memory rule" in text] == report.warnings


@pytest.mark.parametrize(
    "name",
    [
        lambda op: op,
        lambda op: op._qualname,
        lambda op: op._opoverload,
        lambda op: op._opoverload.overloadpacket,
    ],
)
def test_a_rule_gives_the_real_peak(name):
    op = custom(in_native_code)
    fxmem.register_memory_rule(name(op), lambda x, times: times * x.nbytes if x.is_meta else 0)
    report, real = fxmem.analyze(Net(op), X, device="cpu"), fxmem.measure(Net(op), X, device="cpu")
    assert report.peak_bytes == pytest.approx(real.peak_bytes, abs=512) and not report.warnings


def test_a_name_in_another_namespace_shares_no_rule():
    op = custom(lambda x, times: x + 1, "gelu")
    fxmem.register_memory_rule("aten::gelu", lambda x: WIDE)
    assert fxmem.analyze(Net(op), X, device="cpu").peak_bytes < WIDE
    assert fxmem.analyze(Net(nn.GELU()), X, device="T4").peak_bytes > WIDE


def test_torchvisions_detection_operations_have_rules():
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.rand(6400, 4, generator=torch.Generator().manual_seed(0)).cumsum(1)

    def detect(x):
        corners = boxes.to(x.device)
        kept = corners[ops.nms(corners, corners[:, 0], 0.1)]
        return ops.roi_align(x.view(1, 4, 64, 64), [kept], 2)

    report = fxmem.analyze(Net(detect), X, device="T4")
    (node,) = report.graph.find_nodes(op="call_function", target=torch.ops.torchvision.nms.default)
    assert 6400**2 // 8 in node.meta["fxmem"].scratch.blocks and not report.warnings


def test_on_a_gpu_the_temporaries_of_a_composed_operation_count():
    graph = fxmem.analyze(Net(lambda x: x.logsumexp(-1)), X, device="T4").graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.logsumexp.default)
    assert X.nbytes in node.meta["fxmem"].scratch.blocks


@pytest.mark.parametrize(
    ("op", "rule"),
    [
        ("gelu", len),
        ("none::such", len),
        (None, len),
        (torch.relu, len),
        ("aten::gelu", 8),
        ("aten::linear", len),
    ],
)
def test_bad_input(op, rule):
    with pytest.raises(fxmem.InputError):
        fxmem.register_memory_rule(op, rule)
    assert not registry.REGISTERED


@pytest.mark.parametrize(
    "rule", [lambda x: -1, lambda x: None, lambda x: x, lambda x: float("nan"), lambda: 1]
)
def test_a_bad_rule_is_named(rule):
    fxmem.register_memory_rule(torch.ops.aten.gelu, rule)
    with pytest.raises(fxmem.InputError, match=r"memory rule of aten\.gelu"):
        fxmem.analyze(Net(nn.GELU()), X, device="cpu")


def test_no_rule_for_aten_is_misspelt():
    import fxmem.devices.cpu
    import fxmem.devices.cuda  # noqa: F401

    names = {name for rules in (registry.CPU, registry.CUDA) for name in (*rules.scratch, *rules.outputs)}
    if torch.__version__ < "2.14":
        pytest.skip("some rules are for operations that this torch lacks")
    assert not [n for n in names if n.startswith("aten::") and not hasattr(torch.ops.aten, n[6:])]
