"""Quantized weights. bitsandbytes keeps their scales in attributes; torchao wraps plain tensors.

bitsandbytes' weights are known by those attributes, which stand-ins and weightless copies have too.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem.capture.tensors.strides import META

NOTES = "_fxmem_notes"  # on a model from `build_model`: what it could not follow, for the report's warnings

_WRAPPING_LIBRARIES = ("torchao.", "optimum.quanto.", "fxmem.capture.models.")
_Convert = Callable[[torch.Tensor, str], torch.Tensor]


def is_quantized(tensor: torch.Tensor) -> bool:
    """A wrapper reports the dtype that it stands for. One that is trained holds no less than that."""
    if type(tensor).__module__.startswith(_WRAPPING_LIBRARIES):
        return dispatch.is_wrapper_subclass(tensor) and not tensor.requires_grad
    return _has_scales(tensor)


def _has_scales(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is bitsandbytes' `Params4bit`, or its `Int8Params` in 8 bits."""
    return "quant_state" in vars(tensor) or vars(tensor).get("has_fp16_weights") is False


def is_pending(tensor: torch.Tensor) -> bool:
    """bitsandbytes quantizes a weight as it moves to a device, and never on the meta device."""
    if "quant_state" in vars(tensor):
        return vars(tensor)["quant_state"] is None and not vars(tensor).get("bnb_quantized")
    return _has_scales(tensor) and tensor.dtype is not torch.int8


def as_loaded(weight: Any) -> Any:
    """Return `weight` or, if bitsandbytes has yet to quantize it, the outcome on the meta device."""
    if not is_pending(weight):
        return weight
    bitsandbytes = sys.modules["bitsandbytes"]
    with dispatch.untraced():
        outline = torch.empty(weight.shape, dtype=weight.dtype, device=META)
        if "quant_state" not in vars(weight):
            packed, scales, _ = bitsandbytes.functional.int8_vectorwise_quant(outline.half())
            return bitsandbytes.nn.Int8Params(packed, requires_grad=False, CB=packed, SCB=scales)
        names = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
        settings = {name: getattr(weight, name) for name in names}
        with code_cache_kept():
            packed, state = bitsandbytes.functional.quantize_4bit(outline, **settings)
        return bitsandbytes.nn.Params4bit(packed, quant_state=state, bnb_quantized=True, **settings)


@contextlib.contextmanager
def code_cache_kept() -> Iterator[None]:
    """bitsandbytes caches its 8-bit code on the first device to need it. A meta one breaks real models."""
    cache = sys.modules["bitsandbytes"].functional.name2qmap
    before = dict(cache)
    try:
        yield
    finally:
        cache.clear()
        cache.update(before)


def converted_attributes(holder: Any, convert: _Convert, prefix: str = "") -> dict[str, Any]:
    """Return the attributes of a weight, or of its `QuantState`, around `convert(scales, name)`."""
    attributes = {name: item for name, item in vars(holder).items() if name != "_fxmem"}
    for name, item in attributes.items():
        if isinstance(item, torch.Tensor):
            attributes[name] = convert(item, prefix + name)
        elif type(item).__name__ == "QuantState":
            state = attributes[name] = object.__new__(type(item))
            vars(state).update(converted_attributes(item, convert, "nested_" if name == "state2" else ""))
    return attributes


def states_of(module: nn.Module) -> list[dict[str, Any]]:
    """Return where a layer holds scales itself: an 8-bit one after a forward, a 4-bit one as a spare."""
    spare = vars(module).get("quant_state")
    found = (vars(module).get("state"), spare, getattr(spare, "state2", None))
    return [vars(state) for state in found if type(state).__name__ in ("MatmulLtState", "QuantState")]
