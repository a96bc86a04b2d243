import pytest
import torch

import fxmem
from tests.capture.quantized_models import llama, tokens, transformers

LAYER = "model.layers.0.mlp.up_proj"  # 512 outputs, 128 inputs


@pytest.mark.parametrize(
    ("stored", "tensors"),
    [
        # The tensors of each format's checkpoints: rows, columns, and bytes an element.
        (
            {"quant_method": "gptq", "bits": 4, "group_size": 64},
            [(16, 512, 4), (2, 64, 4), (2, 512, 2), (128, 1, 4)],
        ),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": -1},
            [(32, 512, 4), (1, 128, 4), (1, 512, 2), (128, 1, 4)],
        ),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, [(128, 64, 4), (1, 64, 4), (1, 512, 2)]),
    ],
)
def test_a_weight_has_its_stored_size(stored, tensors):
    model = fxmem.build_model(llama(quantization_config=stored))
    assert model.get_submodule(LAYER).weight.packed.nbytes == sum(a * b * c for a, b, c in tensors)
    assert type(model.lm_head.weight) is torch.nn.Parameter


@pytest.mark.parametrize(
    ("weights", "measured"),
    [
        ({"num_bits": 4, "group_size": 64, "symmetric": True}, 1_099_360),
        ({"num_bits": 4, "group_size": 32, "symmetric": False}, 1_132_128),
        ({"num_bits": 8, "type": "float"}, 1_089_408),
    ],
)
def test_compressed_tensors_count_as_they_are_after_a_forward(weights, measured):
    """Measured on checkpoints of compressed-tensors 0.21, each of whose layers also holds its shape."""
    stored = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=64, dtype="bfloat16", quantization_config=stored)
    model = fxmem.build_model(config)
    assert 0 <= measured - sum(t.nbytes for t in (*model.parameters(), *model.buffers())) <= 14 * 16


@pytest.mark.parametrize(
    ("choice", "bits"),
    [
        ({"dynamic": {"lm_head": {}, "-:.*attn.*": {}, r"+:.*\.down_proj": {"bits": 8}}}, [32, 4, 8]),
        ({"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]}, [4, 4, 32]),
    ],
)
def test_gptq_quantizes_the_layers_that_its_config_chooses(choice, bits):
    stored = {"quant_method": "gptq", "bits": 4, **choice}
    block = fxmem.build_model(llama(quantization_config=stored), dtype="fp32").model.layers[0]
    weights = [layer.weight for layer in (block.self_attn.q_proj, block.mlp.up_proj, block.mlp.down_proj)]
    assert [8 * getattr(weight, "packed", weight).nbytes // weight.numel() for weight in weights] == bits


def test_fp8_has_the_size_of_transformers_own_layers():
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    settings, config = transformers.FineGrainedFP8Config(), llama(dtype="bfloat16")
    theirs = replace_with_fp8_linear(fxmem.build_model(config), ["lm_head"], settings)
    report = fxmem.analyze(fxmem.build_model(config, quantization=settings), tokens(), training=False)
    assert report.breakdown["parameters"] == sum(p.nbytes for p in theirs.parameters())


def test_mxfp4_packs_the_experts_alone():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 4, "num_hidden_layers": 2}
    config = transformers.GptOssConfig(**sizes, vocab_size=64, num_attention_heads=8, dtype="bfloat16")
    full, packed, unpacked = (
        fxmem.analyze(fxmem.build_model(config, quantization=settings, lora=2), tokens(), device="H100-80GB")
        for settings in (None, transformers.Mxfp4Config(), transformers.Mxfp4Config(dequantize=True))
    )
    experts = 2 * 4 * 3 * 64 * 96
    assert full.breakdown["parameters"] - packed.breakdown["parameters"] == experts * (2 - 17 / 32)
    assert unpacked.peak_bytes == full.peak_bytes and "dequantized as they load" in unpacked.warnings[0]


@pytest.mark.parametrize("step", [{}, {"autocast": "bf16"}, {"dtype": "bf16"}])
def test_backward_keeps_no_dense_copy_and_the_report_says_what_is_not_known(step):
    config = llama(num_hidden_layers=4, quantization_config={"quant_method": "awq"})
    model = fxmem.build_model(config, lora=2)
    report = fxmem.analyze(model, tokens(1, 2), **step)
    assert 128 * 512 * 2 <= report.peak_activation_bytes < 128 * 512 * 8
    assert any("awq weights" in line and "is not known" in line for line in report.warnings)


@pytest.mark.slow
def test_a_packed_model_is_planned():
    model = fxmem.build_model(llama(num_hidden_layers=2), quantization=transformers.GPTQConfig(4), lora=2)
    assert fxmem.plan(model, tokens(8, 32), budget="85%", device="cpu").regions


def test_listed_modules_and_unknown_formats_stay_at_full_size():
    stored = {"quant_method": "awq", "modules_to_not_convert": ["mlp"]}
    block = fxmem.build_model(llama(quantization_config=stored)).model.layers[0]
    assert hasattr(block.self_attn.q_proj.weight, "packed") and not hasattr(
        block.mlp.up_proj.weight, "packed"
    )
    unknown = fxmem.analyze(fxmem.build_model(llama(quantization_config={"quant_method": "aqlm"})), tokens())
    assert unknown.peak_bytes == fxmem.analyze(fxmem.build_model(llama()), tokens()).peak_bytes
    assert "aqlm" in unknown.warnings[0] and "full size" in unknown.warnings[0]
