"""A small Llama, really loaded and quantized by transformers."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
bitsandbytes = pytest.importorskip("bitsandbytes")


def llama(**changes):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    return transformers.LlamaConfig(**sizes | {"vocab_size": 64, "use_cache": False} | changes)


def settings(kind):
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    if kind == "torchao":
        return transformers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=kind == "double"
    )


def saved(folder):
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(llama()).save_pretrained(folder)
    return folder


def loaded(folder, kind, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=settings(kind), device_map="cpu"
    )


def adapted(model, **keywords):
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **keywords)
    return peft.get_peft_model(model, lora).train()


def tokens(rows=2, length=32):
    ids = torch.randint(64, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}
