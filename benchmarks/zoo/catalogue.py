"""The whole zoo, by `library/name`. A model is never taken off the list for failing."""

import importlib

LIBRARIES = ("torchvision", "timm", "transformers", "peft", "diffusers", "torch")

# Twenty small architectures of different kinds, for machines whose time is short.
SAMPLE = (
    *(
        "transformers/llama",
        "torchvision/shufflenet_v2",
        "timm/convmixer",
        "peft/lora_llama",
        "torch/transformer",
    ),
    *("transformers/gpt2_autocast", "torchvision/vit", "timm/eva02_tiny_patch14_224", "transformers/t5"),
    *("torch/autoencoder", "transformers/bert", "torchvision/swin", "timm/mlpmixer", "transformers/whisper"),
    *("torchvision/squeezenet", "transformers/clip", "timm/convnextv2_atto", "transformers/wav2vec2"),
    *("torchvision/fcn", "transformers/bloom"),
)


def models(libraries=LIBRARIES):
    """Return each model's maker. Only the libraries that are asked for need be installed."""
    return {
        f"{library}/{name}": make
        for library in libraries
        for name, make in importlib.import_module(f"benchmarks.zoo.{library}_models").MODELS.items()
    }
