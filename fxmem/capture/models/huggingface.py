"""A batch for a transformers model, with the labels for its task."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import torch

from fxmem.capture.models.build import SOURCE, base_of, build_model
from fxmem.capture.models.example import DEFAULT_LENGTH, Example, Sizes
from fxmem.capture.tensors.quantized import NOTES, is_quantized
from fxmem.errors import InputError

_LABEL_FOR_EACH_TOKEN = ("LMHeadModel", "ForCausalLM", "ForMaskedLM", "ForConditionalGeneration")
_FOR_THE_LOSS = ("labels", "start_positions", "end_positions", "return_loss")
_SPEECH_SAMPLES = 160_000  # ten seconds at 16 kHz


def from_config(file: Path, sizes: Sizes, hub_id: str | None = None, **building: Any) -> Example:
    """`building` are the keywords of `build_model`."""
    model: Any = build_model(file, **building)
    base = base_of(model)
    vars(base)[SOURCE] = hub_id or vars(base)[SOURCE]
    notes = list(vars(base).get(NOTES, ()))
    if model is base and any(map(is_quantized, model.parameters())):
        notes.append("Quantized weights are frozen. With no adapters, only the other weights are trained.")
    batch = _batch(base, sizes, notes)
    unlabelled = {key: value for key, value in batch.items() if key not in _FOR_THE_LOSS}
    if base.config.is_encoder_decoder and type(base).__name__.endswith(_LABEL_FOR_EACH_TOKEN):
        unlabelled["decoder_input_ids"] = batch["labels"]
    return Example(model, batch, notes=tuple(dict.fromkeys(notes)), inference_input=unlabelled)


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
