"""Load a model whose weights bitsandbytes quantizes on the device, one after another."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxmem.capture.context import CaptureContext
from fxmem.capture.stages.stage import Stage
from fxmem.capture.tensors.quantized import is_quantized
from fxmem.step import Step

_SETTINGS = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
_REMEDY = "Load a checkpoint that is quantized already, or one in 16 bits."


def load_stages(step: Step) -> list[Stage]:
    """Any other model takes no more than its weights to load, which the first step has too."""
    model, quantizer = step.model, getattr(step.model, "hf_quantizer", None)
    if "bitsandbytes" not in sys.modules or getattr(quantizer, "pre_quantized", False):
        return []
    if not any(map(_is_packed, model.parameters())):
        return []
    alone = step.replace(parallel=None, step=None, example_input=None, training=False)  # no rank shards yet
    return [Stage("load", alone, _load, remedy=_REMEDY, may_bind=False)]


def _is_packed(weight: torch.Tensor) -> bool:
    return is_quantized(weight) and not vars(weight).keys().isdisjoint(("quant_state", "SCB"))


def _load(run: CaptureContext, begin: Callable[[bool], None]) -> None:
    """As `from_pretrained` does, and then `prepare_model_for_kbit_training` if the model shows its casts."""
    model, functional = run.loop.model, sys.modules["bitsandbytes"].functional
    weights = sorted(model.named_parameters(), key=lambda pair: _in_natural_order(pair[0]))
    dtype = _loaded_dtype(model)
    begin(False)
    held: dict[str, Any] = {}
    for name, weight in weights:
        if "lora_" in name or "modules_to_save" in name:
            continue
        if not _is_packed(weight):
            held[name] = torch.empty_like(weight, dtype=dtype if weight.is_floating_point() else None)
        elif (state := vars(weight).get("quant_state")) is not None:
            settings = {key: vars(weight)[key] for key in _SETTINGS}
            held[name] = functional.quantize_4bit(weight.new_empty(state.shape, dtype=dtype), **settings)
        else:
            full = torch.empty_like(weight, dtype=dtype)
            held[name] = functional.int8_vectorwise_quant(torch.empty_like(full, dtype=torch.float16))
            del full
    for name, weight in model.named_parameters():
        if isinstance(held.get(name), torch.Tensor):
            held[name] = held[name].to(weight.dtype)


def _loaded_dtype(model: nn.Module) -> torch.dtype:
    states = (vars(weight).get("quant_state") for weight in model.parameters())
    dtypes = [
        *(state.dtype for state in states if state),
        getattr(getattr(model, "config", None), "dtype", 0),
    ]
    return next((dtype for dtype in dtypes if isinstance(dtype, torch.dtype)), torch.float16)


def _in_natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]
