"""A transformers model from its config.json alone: no weights, and no code but the library's."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import torch

from fxmem._utils.files import read_json
from fxmem.capture.models.example import DEFAULT_LENGTH, Example, Sizes, library, without_weights
from fxmem.capture.models.sizes import check_file
from fxmem.errors import InputError

_AUTO_MAPPINGS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "MODEL_MAPPING",
)
_LABEL_FOR_EACH_TOKEN = ("LMHeadModel", "ForCausalLM", "ForMaskedLM", "ForConditionalGeneration")
_FOR_THE_LOSS = ("labels", "start_positions", "end_positions", "return_loss")
_SPEECH_SAMPLES = 160_000  # ten seconds at 16 kHz


def from_hub(name: str, sizes: Sizes) -> Example:
    library("transformers")
    try:
        file = library("huggingface_hub").hf_hub_download(name, "config.json")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name!r} is no file, and Hugging Face gave no config.json for it: {cause} "
            "A gated model needs `hf auth login`; a config.json on disk works too."
        ) from error
    return from_config(Path(file), sizes)


def from_config(file: Path, sizes: Sizes) -> Example:
    transformers, data = library("transformers"), read_json(file, InputError)
    if not isinstance(data, dict) or not isinstance(data.get("model_type"), str):
        raise InputError(f'{file} is not a transformers config: it has no "model_type".')
    if data["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{file}: transformers {transformers.__version__} has no model type {data['model_type']!r}, and "
            "fxmem runs no remote code. Upgrade transformers, or build the model in a file.py:factory."
        )
    notes: list[str] = []
    try:
        config = transformers.CONFIG_MAPPING[data["model_type"]].from_dict(_local(data, notes))
        notes += check_file(config, data)
        with without_weights():
            model = _class_of(config, transformers, notes)._from_config(config)
    except Exception as error:
        raise InputError(f"{file} does not describe a model: {error}") from error
    batch = _batch(model, sizes, notes)
    unlabelled = {key: value for key, value in batch.items() if key not in _FOR_THE_LOSS}
    if config.is_encoder_decoder and type(model).__name__.endswith(_LABEL_FOR_EACH_TOKEN):
        unlabelled["decoder_input_ids"] = batch["labels"]
    return Example(model, batch, notes=tuple(dict.fromkeys(notes)), inference_input=unlabelled)


def _local(data: Any, notes: list[str]) -> Any:
    """Return a config without the settings that would fetch weights or kernels."""
    if not isinstance(data, dict):
        return data
    kept = {}
    for key, value in data.items():
        if key.endswith(("_implementation", "_implementation_internal")):
            if value not in (None, "eager", "sdpa"):
                notes.append(f"The config's {key}, {value}, is not followed; the default is used.")
                continue
        elif key == "quantization_config":
            notes.append("The config's quantization is not followed; the weights count at full size.")
            continue
        elif key == "auto_map":
            notes.append("The config names remote code, which is not run; this is transformers' own model.")
            continue
        kept[key] = False if key == "use_pretrained_backbone" else _local(value, notes)
    return kept


def _class_of(config: Any, transformers: Any, notes: list[str]) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
        notes.append(f"transformers has no architecture {name!r}; the usual one for this config is used.")
    for name in _AUTO_MAPPINGS:
        mapping = getattr(transformers, name)
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise InputError('it names no "architectures".')


def _batch(model: Any, sizes: Sizes, notes: list[str]) -> dict[str, Any]:
    config, name, main = model.config, type(model).__name__, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    contrastive = "return_loss" in accepted
    batch: dict[str, Any] = {}
    if main == "input_ids" and not contrastive:
        sizes.refuse("input_shape", "this model takes tokens; use --length")
    else:
        key = "pixel_values" if contrastive else main
        batch[key] = sizes.floats(sizes.input_shape or _sample_shape(config, key, name))

    generates = name.endswith(_LABEL_FOR_EACH_TOKEN)
    if main == "input_ids" or contrastive or generates or config.is_encoder_decoder or name.endswith("CTC"):
        tokens = _tokens(config, sizes, notes, 32 if name.endswith("CTC") else DEFAULT_LENGTH)
    else:
        tokens = None
        sizes.refuse("length", "this model takes no tokens; use --input-shape")
    if main == "input_ids" or contrastive:
        batch["input_ids"] = tokens

    classes = torch.zeros(sizes.samples, dtype=torch.long)
    if contrastive:
        batch["return_loss"] = True
    elif generates or name.endswith("CTC"):
        batch["labels"] = tokens
    elif name.endswith("ForTokenClassification") and tokens is not None:
        batch["labels"] = torch.zeros_like(tokens)
    elif name.endswith("Classification") and "labels" in accepted:
        batch["labels"] = classes.float() if config.num_labels == 1 else classes
        if main == "input_ids" and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = 0  # a decoder finds each sample's last token by it
    elif "start_positions" in accepted:
        batch["start_positions"] = batch["end_positions"] = classes
    elif "decoder_input_ids" in accepted:
        batch["decoder_input_ids"] = tokens
    return batch


def _tokens(config: Any, sizes: Sizes, notes: list[str], default: int) -> torch.Tensor | None:
    text = config.get_text_config()
    if not getattr(text, "vocab_size", None):
        return None
    most = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    most = most if isinstance(most, int) and most > 0 else None
    if most and sizes.length and sizes.length > most:
        notes.append(f"The config allows {most} positions, fewer than --length.")
    return sizes.tokens(text.vocab_size, sizes.length or min(default, most or default))


def _sample_shape(config: Any, key: str, name: str) -> tuple[int, ...]:
    if key == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 224
        frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
        sides = (size, size) if isinstance(size, int) else size
        return (*frames, getattr(vision, "num_channels", 3), *sides)
    if key == "input_values":
        return (_SPEECH_SAMPLES,)
    if key == "input_features" and hasattr(config, "num_mel_bins"):
        return config.num_mel_bins, 2 * config.max_source_positions
    raise InputError(f"A {name} takes {key}. Give --input-shape, or build its batch in a file.py:factory.")
