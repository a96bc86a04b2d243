"""The CPU's rules against the real kernels, on whatever CPU runs the tests."""

import random

import pytest
import torch
import torch.nn.functional as F

from fxmem.devices.cpu import cpu_kernels
from fxmem.devices.cpu.machine import Machine
from tests.devices import cpu_cases
from tests.devices.cpu_probe import probe

aten = torch.ops.aten
KIB = 1024
LAYOUT_PAIRS = [
    ("contiguous", "contiguous"),
    ("channels last", "channels last"),
    ("transposed", "transposed"),
    ("contiguous", "channels last"),
    ("channels last", "contiguous"),
    ("contiguous", "expanded"),
]
FAMILIES = ["ELEMENTWISE", "REDUCTIONS", "PRODUCTS", "LAYERS", "INDEXING", "LOSSES"]
in_onednn = pytest.mark.skipif(
    not Machine.current().x86 or torch.bfloat16 not in Machine.current().onednn,
    reason="this CPU does not hand bf16 to oneDNN",
)


@pytest.fixture(params=[1, 2, 5], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


def assert_exact(findings, slack):
    """Outputs must match, and each peak lie between its estimate and its bound, give or take `slack` bytes.

    Where a rule admits that a size is unknown, only the bound is promised.
    """
    assert findings
    wrong = [
        finding
        for finding in findings
        if finding.real_outputs != finding.predicted_outputs
        or finding.real > finding.predicted + finding.unknown + slack
        or (finding.real < finding.predicted - slack and not finding.unknown)
    ]
    assert not wrong, "\n".join(map(str, wrong[:10]))


def small_buffers():
    """The rules leave out scalars and each thread's few rows; the tensors here are 96 KiB or more."""
    return (2 + torch.get_num_threads()) * KIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow(after=4)
def test_outputs_and_peaks_are_the_real_kernels(family, dtype):
    def run():
        for case in getattr(cpu_cases, family).values():
            for layouts in LAYOUT_PAIRS:
                cpu_cases.train(case, dtype, *layouts)

    assert_exact(probe(run), small_buffers())


def convolve(rng, dtype, transposed, channels_last):
    rank = rng.choice([1, 2, 2, 2, 3])
    inputs, outputs = (rng.choice([1, 3, 8, 16, 20, 32, 48]) for _ in range(2))
    groups = rng.choice([1, 1, 1, 2, 4, 24])
    if groups == 24:
        inputs = outputs = 1
    kernel = rng.choice([1, 1, 2, 3, 3, 5, 7] if rank < 3 else [1, 2, 3])
    stride, dilation = rng.choice([1, 1, 2, kernel]), rng.choice([1, 1, 1, 1, 2])
    reach = dilation * (kernel - 1) + 1
    side = reach + rng.choice({1: [49, 128], 2: [0, 5, 13], 3: [1, 4]}[rank])
    x = torch.zeros(rng.choice([1, 2, 4]), inputs * groups, *[side] * rank, dtype=dtype)
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    weight = torch.zeros(*channels, *[kernel] * rank, dtype=dtype, requires_grad=True)
    bias = torch.zeros(outputs * groups, dtype=dtype, requires_grad=True) if rng.random() < 0.5 else None
    if channels_last and rank == 2:
        x = x.contiguous(memory_format=torch.channels_last)
    settings = [stride] * rank, [rng.choice([0, reach // 2])] * rank, [dilation] * rank
    y = torch.convolution(
        x.requires_grad_(rng.random() < 0.7), weight, bias, *settings, transposed, [0] * rank, groups
    )
    y.backward(torch.zeros_like(y))


@pytest.mark.skipif(not Machine.current().x86, reason="oneDNN's kernels are described for AVX2 and AVX-512")
@pytest.mark.parametrize("channels_last", [False, True], ids=["channels first", "channels last"])
@pytest.mark.parametrize("transposed", [False, True], ids=["ordinary", "transposed"])
@pytest.mark.slow(after=4)
def test_random_convolutions(threads, transposed, channels_last):
    rng = random.Random(threads)
    findings = probe(lambda: [convolve(rng, torch.float32, transposed, channels_last) for _ in range(40)])
    # oneDNN aligns several small entries of each thread's scratchpad to pages.
    assert_exact(findings, (8 + 4 * threads) * KIB)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["ordinary", "transposed"])
def test_random_convolutions_in_other_dtypes(transposed, dtype):
    rng = random.Random(0)
    findings = probe(lambda: [convolve(rng, dtype, transposed, rng.random() < 0.3) for _ in range(25)])
    assert_exact(findings, 8 * KIB)


# The input, the weight, then stride, padding, dilation, transposed and groups.
SPECIAL_KERNELS = {
    "pointwise": ((2, 64, 28, 28), (256, 64, 1, 1), 1, 0, 1, False, 1),
    "depthwise, even": ((2, 96, 28, 28), (96, 1, 4, 4), 1, 2, 1, False, 96),
    "depthwise, wide": ((2, 96, 28, 28), (96, 1, 7, 7), 1, 3, 1, False, 96),
    "depthwise, transposed": ((2, 96, 1505), (96, 1, 5), 3, 0, 1, True, 96),
    "dilated": ((2, 48, 20, 20), (32, 48, 7, 7), 1, 6, 2, False, 1),
    "dilated, transposed": ((4, 1, 5, 5, 5), (1, 128, 1, 1, 1), 2, 0, 2, True, 1),
    "even, padded": ((1, 48, 44, 44), (20, 48, 4, 4), 1, 2, 1, False, 1),
    "padded past its window": ((2, 24, 48, 48), (8, 24, 4, 4), 1, 4, 1, False, 1),
    "first layer, odd outputs": ((2, 3, 64, 64), (24, 3, 4, 4), 2, 1, 1, False, 1),
    "transposed, cropped past its window": ((1, 8, 14, 14), (8, 48, 3, 3), 1, 3, 1, True, 1),
    "transposed, groups of one vector": ((2, 32, 40, 40), (32, 48, 2, 2), 2, 1, 1, True, 2),
    "one channel, strided": ((2, 1, 26, 26), (1, 1, 7, 7), 2, 3, 1, True, 1),
    "one input, long stride": ((4, 3, 25, 25), (3, 1, 7, 7), 7, 9, 1, True, 1),
    "groups of one input": ((2, 2, 41, 41), (32, 1, 1, 1), 1, 0, 1, False, 2),
    "wide": ((2, 32, 20, 20), (32, 32, 16, 16), 1, 0, 1, False, 1),
    "grouped, odd stride": ((4, 32, 18, 18), (32, 16, 5, 5), 3, 0, 1, True, 2),
}


@pytest.mark.skipif(not Machine.current().x86, reason="oneDNN's kernels are described for AVX2 and AVX-512")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow(after=2)
def test_convolutions_that_the_usual_kernels_decline_stay_within_their_bounds(threads, dtype):
    def run():
        for shape, kernel, stride, padding, dilation, transposed, groups in SPECIAL_KERNELS.values():
            for layout in {torch.contiguous_format, *[torch.channels_last] * (len(shape) == 4)}:
                x = torch.zeros(shape, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
                weight = torch.zeros(kernel, dtype=dtype, requires_grad=True)
                bias = torch.zeros(kernel[1] * groups if transposed else kernel[0], dtype=dtype)
                y = torch.convolution(
                    x, weight, bias, [stride], [padding], [dilation], transposed, [0], groups
                )
                y.backward(torch.zeros_like(y))

    findings = [finding for finding in probe(run) if "convolution" in str(finding.op)]
    assert len(findings) >= 2 * len(SPECIAL_KERNELS)
    for finding in findings:
        assert finding.real_outputs == finding.predicted_outputs, finding
        assert finding.real <= finding.predicted + finding.unknown + (8 + 4 * threads) * KIB, str(finding)


@in_onednn
def test_16_bit_products_stay_within_their_bounds(threads):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    def run():
        # The largest panels, a depth that threads share, and a large result of little depth.
        for rows, depth, columns in [(768, 2048, 2048), (4096, 2048, 64), (1024, 64, 4096), (8, 16, 33)]:
            F.linear(zeros(rows, depth), zeros(columns, depth)).sum().backward()
        (zeros(12, 300, 64) @ zeros(12, 64, 512)).sum().backward()

    findings = probe(run)
    assert_exact(findings, small_buffers())
    small = [finding for finding in findings if "[8,16]" in finding.arguments and finding.unknown]
    assert small
    assert Machine.current().amx or all(finding.unknown < threads * 32 * KIB for finding in small)


def test_switching_onednn_off_is_noticed():
    def run():
        F.conv2d(torch.zeros(4, 8, 20, 20), torch.zeros(8, 8, 3, 3))

    with torch.backends.mkldnn.flags(enabled=False):
        findings = probe(run)
    assert_exact(findings, 0)
    assert findings[-1].real > 9 * 4 * 8 * 18 * 18 * 4  # the unfolded input


@pytest.mark.skipif(not Machine.current().x86, reason="oneDNN's kernels are described for AVX2 and AVX-512")
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=in_onednn)], ids=str)
def test_random_lstms(training, dtype):
    rng = random.Random(0)

    def run():
        for _ in range(12):
            features, hidden = rng.choice([16, 40, 256]), rng.choice([16, 50, 64, 128])
            layer = torch.nn.LSTM(features, hidden, bias=rng.random() < 0.7, bidirectional=rng.random() < 0.3)
            x = torch.zeros(rng.choice([1, 7, 20]), rng.choice([1, 6, 130]), features, dtype=dtype)
            with torch.set_grad_enabled(training):
                output, _ = layer.to(dtype)(x)
            if training:
                output.sum().backward()

    findings = probe(run)
    assert any(finding.op is aten.mkldnn_rnn_layer.default for finding in findings)
    assert_exact(findings, 8 * KIB)


def test_attention_has_a_tile_for_each_thread(threads):
    def run():
        for length in (100, 200, 800):
            query = torch.zeros(1, 2, length, 16, requires_grad=True)
            F.scaled_dot_product_attention(query, query, query).sum().backward()

    assert_exact(probe(run), 2 * KIB)


@pytest.mark.parametrize(("length", "width"), [(100, 160), (8, 1024)])
def test_fused_layers_of_inference(length, width):
    x = torch.zeros(8, length, 64)

    @torch.no_grad()
    def run():
        for norm_first in (False, True):
            layer = torch.nn.TransformerEncoderLayer(
                64, 4, width, batch_first=True, norm_first=norm_first
            ).eval()
            layer(x)
            layer(x, src_key_padding_mask=torch.zeros(8, length, dtype=torch.bool))
        for options in ({"need_weights": False}, {}, {"average_attn_weights": False}):
            layer.self_attn(x, x, x, **options)

    findings = probe(run)
    assert {aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default} <= {
        finding.op for finding in findings
    }
    assert_exact(findings, KIB)


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}, {"fused": True}], ids=str)
def test_optimizer_paths(options):
    def run():
        weights = [torch.zeros(size, 100, requires_grad=True) for size in (300, 500)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        torch.optim.AdamW(weights, **options).step()

    assert_exact(probe(run), KIB)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch 2.13 added linear_cross_entropy")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_chunked_cross_entropy(dtype):
    def run():
        for chunk in (None, 32, 100):
            x, weight = (torch.randn(n, 32, dtype=dtype, requires_grad=True) for n in (256, 500))
            options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
            F.linear_cross_entropy(x, weight, torch.randint(500, (256,)), options=options).backward()

    assert_exact(probe(run), small_buffers())


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((2, 5, 9, 9), torch.float32, "to have 4 channels, but got 5"),
        ((2, 4, 2, 2), torch.float32, "smaller than the kernel"),
        ((2, 4, 9, 9), torch.float64, "should be the same"),
    ],
)
def test_a_convolution_that_would_fail_says_why(shape, dtype, message):
    x, weight = torch.empty(shape, dtype=dtype, device="meta"), torch.empty(8, 4, 3, 3, device="meta")
    with pytest.raises(RuntimeError, match=message):
        cpu_kernels().outputs(aten.convolution.default, (x, weight, None, [1], [0], [1], False, [0], 1), {})


def test_asking_about_scratch_space_does_not_repeat_a_change_of_shape():
    kernels, x = cpu_kernels(), torch.empty(2, 3, device="meta")
    result = kernels.outputs(aten.transpose_.default, (x, 0, 1), {})
    kernels.scratch(aten.transpose_.default, (x, 0, 1), {}, result)
    assert x.shape == (3, 2)
