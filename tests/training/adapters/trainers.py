"""Tiny real trainers, with a tokenizer that is built here."""

import random

import pytest
import torch

from benchmarks.meter import true_peak

transformers = pytest.importorskip("transformers")
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(254))]


def tokenizer():
    import tokenizers

    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(256), strict=True)), "<pad>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def config(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return transformers.LlamaConfig(**{**sizes, **tokens, **changes})


def llama(**changes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config(**changes))


def nf4(folder):
    """Load a saved model as QLoRA's users do."""
    pytest.importorskip("bitsandbytes")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.LlamaForCausalLM.from_pretrained(
        folder, quantization_config=settings, device_map="cpu"
    )
    for parameter in model.parameters():
        if parameter.is_floating_point():  # a view keeps the whole mapped file, which the meter counts
            parameter.data = parameter.data.clone()
    return model


def text(length):
    return " ".join(random.Random(length).choices(WORDS[2:], k=length)) + " "


def trainer_of(kind, folder, lengths=(9, 60, 17, 12), model=None, keywords=None, **changes):
    """The library's defaults, but for a run that is short and quiet, and on the CPU."""
    arguments = {"max_steps": 2, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, **changes}
    arguments.setdefault("per_device_train_batch_size", 4)
    model, words, keywords = llama() if model is None else model, tokenizer(), dict(keywords or {})
    if kind == "plain":
        cls, settings = transformers.Trainer, transformers.TrainingArguments
        rows = [dict(words(text(length))) for length in lengths]
        keywords.setdefault("data_collator", transformers.DataCollatorForLanguageModeling(words, mlm=False))
    elif kind == "sft":
        cls, settings, rows = trl.SFTTrainer, trl.SFTConfig, [{"text": text(length)} for length in lengths]
    elif kind == "dpo":
        cls, settings = trl.DPOTrainer, trl.DPOConfig
        rows = [{"prompt": text(5), "chosen": text(n // 2), "rejected": text(n)} for n in lengths]
        keywords.setdefault("ref_model", None if "peft_config" in keywords else llama())
    else:
        cls, settings, rows = trl.GRPOTrainer, trl.GRPOConfig, [{"prompt": text(n)} for n in lengths]
        keywords.setdefault("reward_funcs", _length_of_the_text)
        arguments = {"num_generations": 2, "max_completion_length": 6, **arguments}
        arguments["generation_kwargs"] = {"suppress_tokens": [0, 1]}
    keywords.setdefault("train_dataset", datasets.Dataset.from_list(rows))
    cls = keywords.pop("cls", cls)
    return cls(model=model, args=settings(str(folder), **arguments), processing_class=words, **keywords)


def _length_of_the_text(completions, **_):
    return [float(len(completion)) for completion in completions]


def trained(make, device="cpu"):
    """Return a trainer that has trained, and the true peak of that `train()`."""
    made = []

    def train():
        torch.autograd._enable_record_function(False)  # only allocations matter, and that is much quicker
        try:
            made[0].train()
        finally:
            torch.autograd._enable_record_function(True)

    def build():
        made.append(make())
        calls = [train, lambda: None]  # the meter takes its first call for a warm-up
        return lambda: calls.pop()()

    peak = true_peak(build, device)
    return made[0], peak
