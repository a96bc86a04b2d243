import copy

import pytest
import torch
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from tests.capture.quantized_models import adapted, bitsandbytes, loaded, peft, saved, tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


def gradients(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()
    return [p.grad.clone() for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("kind", ["nf4", "double", "int8", "torchao"])
@pytest.mark.slow(after=1)
def test_the_peak_is_that_of_a_real_run_and_the_model_stays_as_it_was(folder, kind):
    # The meter sees a copy being made, but no mapped file. Each copy holds 4-bit scales twice.
    model, batch = copy.deepcopy(adapted(loaded(folder, kind))), tokens()

    def build():
        twin, held = copy.deepcopy(model), {}
        optimizer = torch.optim.AdamW([p for p in twin.parameters() if p.requires_grad])

        def step():
            held["output"] = twin(**batch)
            held["output"].loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    true, before = true_peak(build), gradients(copy.deepcopy(model), batch)
    report = fxmem.analyze(model, batch, device="cpu")
    assert report.peak_bytes == pytest.approx(true, rel=0.005)
    assert report.breakdown["inputs"] == batch["input_ids"].nbytes and report.warnings == []
    assert fxmem.measure(model, batch, device="cpu").peak_bytes == pytest.approx(true, rel=0.005)
    on_gpu = fxmem.analyze(model, batch, device="T4")
    assert on_gpu.breakdown["parameters"] == report.breakdown["parameters"] and on_gpu.warnings == []
    torch.testing.assert_close(gradients(model, batch), before, rtol=0, atol=0)
    assert fxmem.analyze(model, batch, device="T4").peak_bytes == on_gpu.peak_bytes


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
@pytest.mark.slow(after=1)
def test_a_transformed_model_recomputes_and_has_eagers_gradients(folder, kind, caplog):
    model, batch = adapted(loaded(folder, kind), lora_dropout=0.1), tokens(4, 64)
    lean = fxmem.transform(model, batch, budget="80%", device="cpu")
    measured = fxmem.measure(lean, batch, device="cpu").peak_bytes
    assert lean.plan.regions and measured == pytest.approx(lean.plan.peak_bytes, rel=0.005)
    assert "runs its own forward" not in caplog.text  # each capture patches functions that the blocks name
    results = []
    for subject in (lean, model):
        torch.manual_seed(0)
        results.append(gradients(subject, batch))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_fit_and_optimize_work_after_kbit_preparation(folder):
    base = peft.prepare_model_for_kbit_training(loaded(folder, "nf4", torch.bfloat16), False)
    model, batch = adapted(base), tokens(4, 64)
    report = fxmem.analyze(model, batch, device="cpu")
    assert fxmem.fit(model, batch, budget=report.peak_bytes, device="cpu").batch_size == 4
    expected, optimizer = gradients(model, batch), bitsandbytes.optim.AdamW8bit(model.parameters())
    with fxmem.optimize(model, optimizer, budget="80%") as handle:
        torch.testing.assert_close(gradients(model, batch), expected)
        assert handle.plan.regions


def test_dora_dequantizes_as_it_does_for_real(folder):
    model, batch = adapted(loaded(folder, "nf4"), use_dora=True), tokens()
    measured = fxmem.measure(model, batch, device="cpu").peak_bytes
    assert fxmem.analyze(model, batch, device="cpu").peak_bytes == pytest.approx(measured, rel=0.005)


def test_torchaos_nf4_counts_as_its_inner_tensors():
    to_nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor").to_nf4
    model = nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 256, bias=False))
    weight = model[1].weight = nn.Parameter(to_nf4(model[1].weight.detach()), requires_grad=False)
    inner = sum(getattr(weight, name).nbytes for name in weight.__tensor_flatten__()[0])
    inputs, measured = torch.randn(16, 8), fxmem.measure(model, torch.randn(16, 8), device="cpu")
    assert fxmem.analyze(model, inputs, device="cpu").peak_bytes == pytest.approx(measured.peak_bytes, 0.005)
    for device in ("cpu", "T4"):
        report = fxmem.analyze(model, inputs, device=device)
        assert report.breakdown["parameters"] == inner + 9 * 128 * 4 and report.warnings == []


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(
    ("bits", "stored"), [(4, 256 * 128 // 2 + 512 * 4 + 16 * 4), (8, 256 * 128 + 256 * 4)]
)
def test_a_layer_that_is_not_quantized_yet_counts_as_it_will_be_on_the_gpu(device, bits, stored):
    if bits == 4:
        layer = bitsandbytes.nn.Linear4bit(128, 256, False, compress_statistics=False, device=device)
    else:
        layer = bitsandbytes.nn.Linear8bitLt(128, 256, False, has_fp16_weights=False, device=device)
    report = fxmem.analyze(layer, torch.zeros(16, 128), training=False, dtype="bf16", device="T4")
    assert report.breakdown["parameters"] == stored
    assert (layer.weight.shape, layer.weight.dtype) == ((256, 128), torch.float32)
    with pytest.raises(fxmem.InputError, match=r"weight is (on the meta device|not quantized yet)"):
        fxmem.measure(layer, torch.zeros(16, 128), training=False, device="cpu")


def test_the_4_bit_matmul_holds_a_dequantized_weight_unless_it_has_few_rows():
    layer = bitsandbytes.nn.Linear4bit(1024, 2048, False, torch.float16, False, device="meta")

    def activations(rows):
        inputs = torch.zeros(rows, 1024, dtype=torch.float16)
        step = {"training": False, "keep_output": False, "device": "T4"}
        return fxmem.analyze(layer, inputs, **step).peak_activation_bytes

    assert [activations(4), activations(2000)] == [4 * 2048 * 2, (2000 + 1024) * 2048 * 2]


def test_autocast_reaches_the_inside_of_the_4_bit_matmul():
    layer, inputs = bitsandbytes.nn.Linear4bit(512, 1024, False, torch.float32).to("cpu"), torch.randn(8, 512)
    step = {"autocast": "bf16", "optimizer": None, "device": "cpu"}
    report = fxmem.analyze(layer, inputs.requires_grad_(), **step)
    assert report.peak_activation_bytes > 512 * 1024 * (4 + 2)
    assert report.peak_bytes <= fxmem.measure(layer, inputs, **step).peak_bytes <= report.upper_bound_bytes


def test_ranks_share_4_bit_weights_under_fsdp_and_each_keeps_the_scales(folder):
    model = fxmem.build_model(folder, quantization="nf4", lora=4)
    alone, replicated, sharded = (
        fxmem.analyze(model, tokens(), optimizer=None, keep_output=False, parallel=parallel, device="cpu")
        for parallel in (None, fxmem.DDP(4), fxmem.FSDP(4))
    )
    scales = sum(p.absmax.nbytes + p.code.nbytes for p in model.parameters() if hasattr(p, "quant_state"))
    assert replicated.breakdown["parameters"] == alone.breakdown["parameters"]
    expected = scales + (alone.between_steps_bytes - scales) / 4
    assert sharded.between_steps_bytes == pytest.approx(expected, rel=0.02)
