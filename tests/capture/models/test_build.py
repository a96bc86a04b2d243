import json

import pytest
import torch

import fxmem
from tests.capture.quantized_models import llama, loaded, peft, saved, settings, tokens, transformers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


def outline(model):
    return {n: (type(p), p.shape, p.dtype, p.requires_grad) for n, p in model.named_parameters()}


def test_each_kind_of_source_gives_the_same_model_and_is_left_alone(folder):
    config, state = llama(), torch.get_rng_state()
    described = config.to_dict()
    keywords = {"dtype": "bf16", "quantization": "NF4", "lora": 4, "attention": "eager"}
    models = [
        fxmem.build_model(source, **keywords) for source in (config, str(folder), folder / "config.json")
    ]
    assert outline(models[0]) == outline(models[1]) == outline(models[2])
    assert all(tensor.is_meta for tensor in (*models[0].parameters(), *models[0].buffers()))
    assert models[0].training and models[0].config._attn_implementation == "eager"
    assert config.to_dict() == described and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["double", "nf4", "int8", "torchao"])
def test_it_is_the_model_that_from_pretrained_and_peft_make(folder, kind):
    built = fxmem.build_model(folder, dtype="bf16", quantization=settings(kind), lora=4)
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    real = peft.get_peft_model(loaded(folder, kind, torch.bfloat16), lora).train()
    assert outline(built) == outline(real)
    reports = [fxmem.analyze(model, tokens(), device="L4") for model in (built, real)]
    assert reports[0].breakdown == reports[1].breakdown


def test_dora_on_4_bit_weights_is_the_real_models(folder):
    lora = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
    built = fxmem.build_model(folder, quantization=settings("nf4"), lora=lora)
    base = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=settings("nf4"))
    real = peft.get_peft_model(base, lora).train()
    assert fxmem.analyze(built, tokens()).breakdown == fxmem.analyze(real, tokens()).breakdown


def test_a_checkpoints_own_quantization_is_followed(folder, tmp_path):
    real = loaded(folder, "double")
    real.save_pretrained(tmp_path)
    assert outline(fxmem.build_model(tmp_path)) == outline(real)
    replaced = fxmem.build_model(tmp_path, quantization="int8", lora=2)
    assert "replaces the config's own" in fxmem.analyze(replaced, tokens()).warnings[0]


def test_modules_stay_in_float32_where_from_pretrained_keeps_them_so(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=64, d_ff=64, d_kv=8, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    keywords = {"dtype": torch.float16, "quantization_config": settings("nf4"), "device_map": "cpu"}
    real = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, **keywords)
    assert outline(fxmem.build_model(tmp_path, dtype="fp16", quantization="nf4")) == outline(real)


def test_a_classifiers_new_head_is_trained_beside_the_adapters():
    model = fxmem.build_model(llama(architectures=["LlamaForSequenceClassification"]), lora=2)
    assert any("score" in name and p.requires_grad for name, p in model.named_parameters())


@pytest.mark.parametrize(
    "lora",
    [
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa", modules_to_save=["lm_head"]),
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    ],
)
def test_a_peft_config_is_followed(lora):
    described, built = lora.to_dict(), fxmem.build_model(llama(), lora=lora)
    assert lora.to_dict() == described and all(p.is_meta for p in built.parameters())
    real = peft.get_peft_model(transformers.LlamaForCausalLM(llama()), lora).train()
    assert fxmem.analyze(built, tokens()).breakdown == fxmem.analyze(real, tokens()).breakdown


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"source": 3}, "not int"),
        ({"source": "no such/folder here"}, "no config.json"),
        ({"source": llama(hiden_size=8, hidden_size=4096)}, "Did you mean hidden_size"),
        ({"dtype": "int8"}, "dtype='int8'"),
        ({"quantization": "4bit"}, "'nf4', 'nf4-double', 'fp4', 'int8'"),
        ({"quantization": {"bits": 4}}, "quant_method"),
        ({"quantization": {"quant_method": "gptq", "bits": "4"}}, "bits='4'"),
        ({"lora": 0}, "rank of 1 or more"),
        ({"lora": True}, "rank of 1 or more"),
        ({"lora": peft.LoraConfig(target_modules=["absent"])}, "absent"),
        ({"attention": "quick"}, "quick"),
    ],
)
def test_bad_input_names_the_cause(keywords, cause):
    with pytest.raises(fxmem.InputError, match=cause):
        fxmem.build_model(**{"source": llama()} | keywords)


def test_a_misspelt_model_type_gets_the_nearest(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "LLaMA"}))
    with pytest.raises(fxmem.InputError, match="it has 'llama'"):
        fxmem.build_model(tmp_path)
