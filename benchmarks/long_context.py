"""The longest context of a QLoRA step on one GPU, predicted.

python -m benchmarks.long_context [MODEL:GPU[:ATTENTION] ...]
"""

import sys

import torch
import transformers

import fxmem

SHARED = {"num_attention_heads": 32, "max_position_embeddings": 131072, "use_cache": False}
MODELS = {
    "llama": transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, **SHARED
    ),
    "qwen": transformers.Qwen2Config(
        **{"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28},
        **{**SHARED, "num_attention_heads": 28, "num_key_value_heads": 4},
    ),
}
CONFIG = fxmem.Config(mode="aggressive", offload_limit_bytes=256 * 2**30)


def qlora(config, attention=None):
    """NF4 weights and rank-32 adapters, with all else in bf16."""
    model = fxmem.build_model(config, dtype="bf16", quantization="nf4", lora=32, attention=attention)
    for parameter in model.parameters():
        if parameter.dtype is torch.float32:
            parameter.data = parameter.data.bfloat16()
    return model


def batch(length):
    tokens = torch.zeros(1, length, dtype=torch.long)
    return {"input_ids": tokens, "labels": tokens}


if __name__ == "__main__":
    print("| Model | GPU | Tokens | Peak (GiB) | Host (GiB) | Extra FLOPs |")
    for pair in sys.argv[1:] or [f"{name}:{gpu}" for name in MODELS for gpu in ("RTX 4090", "H100")]:
        name, gpu, *attention = pair.split(":")
        step = {"device": gpu, "expandable_segments": True}
        model = qlora(MODELS[name], *attention)
        found = fxmem.fit(model, batch(4096), vary="length", max_size=2**20, config=CONFIG, **step)
        sizes = (f"{size / 2**30:.1f}" for size in (found.peak_bytes, found.plan.host_bytes))
        print(
            "|",
            " | ".join([name, gpu, f"{found.length:,}", *sizes, f"{found.plan.extra_flops:.0%}"]),
            "|",
            flush=True,
        )
