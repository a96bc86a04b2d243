"""A transformers model from its config alone: no weights, and no code but the libraries'."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxmem._utils.imports import unheard
from fxmem._utils.units import parse_dtype
from fxmem.capture.models.configs import read_config
from fxmem.capture.models.example import library, without_weights
from fxmem.capture.models.quantization import quantize, settings_for
from fxmem.capture.sandbox.process_state import isolated
from fxmem.capture.tensors.quantized import NOTES
from fxmem.errors import InputError

SOURCE = "_fxmem_source"  # on a model: the id or the folder that `from_pretrained` would take
DECODERS = ("ForCausalLM", "LMHeadModel")  # how the names of causal language models end
_AUTO_MAPPINGS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "MODEL_MAPPING",
)
# peft's task for a head that is new, and so is trained in full beside the adapters.
_NEW_HEADS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


def build_model(
    source: Any,
    *,
    dtype: torch.dtype | str | None = None,
    quantization: Any = None,
    lora: Any = None,
    attention: str | None = None,
) -> nn.Module:
    """Build a transformers model on the meta device, in training mode, to analyse or to plan.

    `source` is a Hugging Face id, a folder, a config.json or a transformers config. Only the config is read.
    `dtype` is that of the weights that are not quantized, by default the config's.
    `quantization` is "nf4", "nf4-double", "fp4", "int8" or a transformers quantization config, by default
    the config's.
    `lora` is a rank, for all linear layers but the head, a peft config, or a dict of `LoraConfig`'s keywords.
    `attention` is transformers' `attn_implementation`.

    >>> from transformers import LlamaConfig
    >>> model = build_model(LlamaConfig(num_hidden_layers=2), dtype="bf16", lora=8)
    >>> sum(p.numel() for p in model.parameters() if p.requires_grad)
    1249280
    """
    if lora is not None and not (_is_rank(lora) or isinstance(lora, Mapping) or hasattr(lora, "peft_type")):
        raise InputError(f"lora={lora!r} must be a rank of 1 or more, or a peft config.")
    if attention is not None and not isinstance(attention, str):
        raise InputError(f'attention={attention!r} must be a name such as "sdpa" or "eager".')
    is_flash = bool(re.fullmatch(r"flash_attention_[234]|[\w-]+/.*flash.*", attention or ""))
    notes: list[str] = []
    config = read_config(source, notes)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The config"
    if dtype is not None or config.dtype is not None:
        dtype = parse_dtype(dtype, "dtype") if dtype is not None else parse_dtype(config.dtype, "its dtype")
    dtype = dtype or torch.get_default_dtype()
    settings = settings_for(config, quantization, dtype, notes)

    with isolated(), torch.random.fork_rng(devices=[]):
        with _blaming(f"{name} does not describe a model"):
            kind = _class_of(config, notes)  # what an import makes must not land on the meta device
            keywords = {} if attention is None else {"attn_implementation": None if is_flash else attention}
            with without_weights():
                model = kind._from_config(config, dtype=dtype, **keywords)
            _keep_in_float32(model, dtype)
        if is_flash:  # the constructor would import flash-attn, or fetch a kernel; a capture needs neither
            if not model._supports_flash_attn:
                raise InputError(f"transformers' {kind.__name__} does not support attention={attention!r}.")
            model.config._attn_implementation = attention
        if settings is not None:
            with _blaming("The model cannot be quantized"):
                quantize(model, settings, notes)
        if isinstance(source, str | os.PathLike):
            vars(model)[SOURCE] = (os.path.dirname(name) or os.curdir) if name.endswith(".json") else name
        if notes:
            vars(model)[NOTES] = tuple(dict.fromkeys(notes))
        # With a device map, a Trainer and Accelerate do not try to move weights that are not there.
        model.hf_device_map = {name: "meta" for name, _ in model.named_children()}
        if lora is not None:
            with _blaming("peft cannot adapt the model"):
                model = with_adapters(model, lora)
    return model.train()


def base_of(model: Any) -> Any:
    """Return the model inside peft's wrapper, or the model."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def checkpointing_switch(model: Any) -> str:
    """Return the installed version's name of the method that makes a model checkpoint its layers."""
    base, newer = base_of(model), "activation_checkpointing_enable"
    if not base.supports_gradient_checkpointing:
        raise InputError(f"transformers' {type(base).__name__} does not support gradient checkpointing.")
    return newer if hasattr(base, newer) else "gradient_checkpointing_enable"


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{what}: {error}") from error


def _is_rank(lora: Any) -> bool:
    return type(lora) is int and lora > 0


@unheard()  # transformers loads a model's code here, and with it torchao
def _class_of(config: Any, notes: list[str]) -> Any:
    transformers = library("transformers")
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


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """`from_pretrained` leaves some modules of some models in float32, such as T5's `wo` in float16."""
    kept = list(model._keep_in_fp32_modules or ()) if dtype is torch.float16 else []
    kept += (model._keep_in_fp32_modules_strict or ()) if dtype.itemsize == 2 else ()
    patterns = [pattern.replace("*", ".*") for pattern in kept]
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            parameter.data = parameter.data.float()


def lora_keywords(model: Any, **given: Any) -> dict[str, Any]:
    """Return `LoraConfig`'s keywords: by default all linear layers, and a new head in full."""
    task = next((task for end, task in _NEW_HEADS.items() if type(model).__name__.endswith(end)), None)
    return {"target_modules": "all-linear", "task_type": task, **given}


def with_adapters(model: Any, lora: Any) -> nn.Module:
    peft = library("peft")
    if not hasattr(lora, "peft_type"):
        lora = peft.LoraConfig(**lora_keywords(model, **({"r": lora} if _is_rank(lora) else lora)))
    lora = copy.deepcopy(lora)
    if isinstance(start := getattr(lora, "init_lora_weights", None), str) and start != "gaussian":
        lora.init_lora_weights = True  # PiSSA, LoftQ and the like read the weights, and add no tensors
    # DoRA copies each 4-bit layer, and bitsandbytes begins a copy on the default device.
    with torch.device("meta") if getattr(lora, "use_dora", False) else contextlib.nullcontext():
        adapted = peft.get_peft_model(model, lora, low_cpu_mem_usage=True)
    for module in adapted.modules():
        if not all(tensor.is_meta for tensor in module.parameters(recurse=False)):  # a prompt's, say
            module.to_empty(device="meta", recurse=False)
    return adapted
