"""How a script makes a transformers model: read off a model, changed, and made again without weights."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxmem._utils.privacy import without_folders
from fxmem.capture.models.build import SOURCE, base_of, build_model, checkpointing_switch, with_adapters
from fxmem.capture.models.example import library
from fxmem.capture.models.liger import GlobalPatches
from fxmem.capture.tensors.quantized import is_quantized
from fxmem.planning.advice.source import call, literal
from fxmem.rewrite.structural_copy import STATE
from fxmem.step import Step

_BITSANDBYTES = ("load_in_", "bnb_4bit_", "llm_int8_")
_BOOKKEEPING = ("base_model_name_or_path", "peft_version", "auto_mapping", "revision", "inference_mode")


@dataclass(frozen=True)
class Script:
    """`checkpoint` is source for what `from_pretrained` takes, or None if the model cannot be loaded anew."""

    checkpoint: str | None
    dtype: torch.dtype  # of the weights that are not quantized
    quantization: Mapping[str, Any]  # the keywords of BitsAndBytesConfig
    attention: str
    adapters: Any  # a peft config
    recomputes: bool  # by the model's own switch
    liger: bool = False
    reloads: bool = False


def is_from_transformers(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def script_of(step: Step, is_pretrained: bool) -> Script | None:
    model, base = step.model, base_of(step.model)
    if not is_from_transformers(base) or STATE in vars(model):
        return None
    settings, transformers = getattr(base.config, "quantization_config", None), sys.modules["transformers"]
    quantization = {}
    if isinstance(settings, transformers.BitsAndBytesConfig):
        quantization = _unusual(settings.to_dict(), transformers.BitsAndBytesConfig().to_dict())
        quantization = {key: value for key, value in quantization.items() if key.startswith(_BITSANDBYTES)}
    loads = is_pretrained and getattr(transformers, type(base).__name__, None) is type(base)
    loads &= bool(quantization) or not any(map(is_quantized, base.parameters()))
    name = base.name_or_path or vars(base).get(SOURCE)
    unnamed = "model.name_or_path" if base.name_or_path else "checkpoint"
    checkpoint = literal(name) if name and without_folders(name) == name else unnamed
    recomputes = any(vars(module).get("gradient_checkpointing") for module in base.modules())
    return Script(
        checkpoint=checkpoint if loads else None,
        dtype=step.options.dtype or base.dtype,
        quantization=quantization,
        attention=base.config._attn_implementation,
        adapters=None if model is base else model.active_peft_config,
        recomputes=recomputes,
    )


def made(copy: Step, old: Script, new: Script) -> tuple[nn.Module, GlobalPatches]:
    """Return the new script's model, for which `copy` may be changed, and what Liger replaces globally."""
    model, base, patches = copy.model, base_of(copy.model), GlobalPatches()
    if new.reloads:
        config = deepcopy(base.config)
        vars(config).pop("quantization_config", None)
        config.architectures = [type(base).__name__]
        settings = new.quantization and sys.modules["transformers"].BitsAndBytesConfig(**new.quantization)
        model = build_model(
            config, dtype=new.dtype, quantization=settings or None, lora=new.adapters, attention=new.attention
        )
    else:
        for parameter in model.parameters() if copy.options.dtype else ():  # and not the new adapters
            if parameter.is_floating_point() and not is_quantized(parameter):
                parameter.data = parameter.data.to(new.dtype)
        if new.attention != old.attention:
            base.set_attn_implementation(new.attention)
        if new.adapters is not old.adapters:
            model = with_adapters(model, new.adapters)
    if new.recomputes and (new.reloads or not old.recomputes):
        getattr(model, checkpointing_switch(model))()
    if new.liger:
        liger = library("liger_kernel.transformers")
        with patches.collecting():
            liger._apply_liger_kernel_to_instance(base_of(model))
    return model, patches


def lines_for(model: nn.Module, old: Script, new: Script, adapts: bool) -> list[str]:
    """Return the lines that turn the old script's model into the new one's. A TRL trainer `adapts` it."""
    lines = []
    if new.reloads:
        words = [str(new.checkpoint), f"dtype={new.dtype}"]
        words += [f"attn_implementation={literal(new.attention)}"] * (new.attention != "sdpa")
        if new.quantization:
            lines.append(call("quantization = transformers.BitsAndBytesConfig", _words(new.quantization)))
            words.append("quantization_config=quantization")
        lines.append("# In place of the line that loads the model:")
        lines.append(call(f"model = transformers.{type(base_of(model)).__name__}.from_pretrained", words))
    elif new.attention != old.attention:
        lines.append(f"model.set_attn_implementation({literal(new.attention)})")
    if new.recomputes and (new.reloads or not old.recomputes):
        lines.append(f"model.{checkpointing_switch(model)}()")
    if has_new_adapters(old, new):
        kind = type(new.adapters)
        given = _unusual(new.adapters.to_dict(), kind().to_dict())
        words = _words({key: value for key, value in given.items() if key not in _BOOKKEEPING})
        lines.append(call(f"peft_config = peft.{kind.__name__}", words))
        lines += ["model = peft.get_peft_model(model, peft_config)"] * (not adapts)
    if new.liger:
        inner = ".get_base_model()" * (new.adapters is not None)
        lines.append(f"liger_kernel.transformers._apply_liger_kernel_to_instance(model{inner})")
    return lines


def has_new_adapters(old: Script, new: Script) -> bool:
    return new.adapters is not None and (new.reloads or old.adapters is None)


def _unusual(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key in defaults and value != defaults[key]}


def _words(keywords: Mapping[str, Any]) -> list[str]:
    return [f"{key}={literal(value)}" for key, value in keywords.items()]
