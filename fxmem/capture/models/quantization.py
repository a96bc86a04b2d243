"""Quantize a model that has no weights, as `from_pretrained` would have."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxmem.capture.models.example import library
from fxmem.capture.models.packed import PackedWeight
from fxmem.capture.tensors.quantized import as_loaded
from fxmem.config import QUANTIZATIONS
from fxmem.errors import InputError

_HALF, _WORD = 2, 4  # bytes


def settings_for(config: Any, asked: Any, dtype: torch.dtype, notes: list[str]) -> Any:
    """Take the quantization out of `config`, and return it, or what was `asked` in its place."""
    transformers = library("transformers")
    stored = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    own = stored[0] or stored[1]
    if asked is None:
        if own is not None and not isinstance(own, Mapping) and not hasattr(own, "quant_method"):
            raise InputError(f"The config's quantization_config is {own!r}, which describes no quantization.")
        return own
    if own is not None:
        notes.append("quantization= replaces the config's own; from_pretrained would keep the checkpoint's.")
    if isinstance(asked, str) and (name := asked.strip().lower()) in QUANTIZATIONS:
        library("bitsandbytes")
        if name == "int8":
            return transformers.BitsAndBytesConfig(load_in_8bit=True)
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=name.removesuffix("-double"),
            bnb_4bit_use_double_quant=name.endswith("-double"),
            bnb_4bit_compute_dtype=dtype,
        )
    if not isinstance(asked, Mapping) and not hasattr(asked, "quant_method"):
        raise InputError(
            f"quantization={asked!r} must be {', '.join(map(repr, QUANTIZATIONS))} or a transformers "
            "quantization config, such as BitsAndBytesConfig."
        )
    return copy.deepcopy(asked)


def quantize(model: Any, settings: Any, notes: list[str]) -> None:
    data = dict(settings) if isinstance(settings, Mapping) else vars(settings)
    method = getattr(data.get("quant_method"), "value", data.get("quant_method"))
    if method == "bitsandbytes" or data.get("load_in_4bit") or data.get("load_in_8bit"):
        library("bitsandbytes")
        _with_transformers(model, settings)
    elif not isinstance(method, str):
        raise InputError('its quantization_config has no "quant_method".')
    elif method == "torchao":
        library("torchao")
        _with_transformers(model, settings)
    elif data.get("dequantize"):
        notes.append(f"The {method} weights are dequantized as they load, and count at full size.")
    elif method == "compressed-tensors":
        _add_scales(model, data)
        notes.append(
            f"transformers decompresses {method} weights in the first forward; they count at full size."
        )
    elif method not in _STORED_BYTES:
        notes.append(f"fxmem does not know {method} quantization; the weights count at full size.")
    else:
        _pack(model, method, data)
        notes.append(
            f"The {method} weights count at their stored size, and each matmul as if it dequantized its "
            "weight. What the real kernels allocate is not known. Where they are not installed, or the GPU "
            "is too old for them, transformers may load the weights at full size."
        )


def _with_transformers(model: Any, settings: Any) -> None:
    """Run transformers' quantizer, with meta tensors for the checkpoint's."""
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    quantizer.preprocess_model(model, device_map=None)
    for name, parameter in list(model.named_parameters()):
        path, _, key = name.rpartition(".")
        module, is_quantized = model.get_submodule(path), quantizer.param_needs_quantization(model, name)
        if is_quantized and quantizer.quantization_config.quant_method == "torchao":
            quantizer.offload_to_cpu = False
            quantizer.get_quantize_ops().convert({name: parameter}, model, name, missing_keys=set())
            continue
        parameter.data = parameter.data.to(dtypes[name])  # the new layers were made in float32
        setattr(module, key, as_loaded(parameter))
        if is_quantized and hasattr(module, "quant_state"):
            module.quant_state = module.weight.quant_state
        if not is_quantized and parameter.is_floating_point():
            parameter.requires_grad_()
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)


def _matrices(model: Any, method: str, data: dict[str, Any]) -> Iterator[tuple[str, Any, str, int, int]]:
    """Yield the path, module, name, rows and columns of each weight that the config does not leave out."""
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    listed = (data.get(key) or () for key in ("modules_to_not_convert", "ignored_layers", "ignore"))
    skipped = [name.removeprefix("re:") for names in listed for name in names]
    skipped += get_keys_to_not_convert(model)
    # GPTQ goes through the language model's blocks alone.
    scope = model.get_decoder() if method == "gptq" and hasattr(model.config, "vision_config") else model
    inside = set(scope.modules())
    for path, module in model.named_modules():
        is_skipped = any(f".{name}." in f".{path}." for name in skipped)
        if module not in inside or is_skipped or not should_convert_module(path, skipped):
            continue
        is_linear = isinstance(module, nn.Linear | Conv1D) and method != "mxfp4"
        for key, weight in list(module.named_parameters(recurse=False)):
            if (is_linear and key == "weight") or (path.endswith("experts") and weight.dim() == 3):
                rows, columns = weight.shape[-2:]
                if isinstance(module, Conv1D) or getattr(module, "is_transposed", False):
                    rows, columns = columns, rows
                yield path, module, key, rows, columns


def _pack(model: Any, method: str, data: dict[str, Any]) -> None:
    """Give the weights that the format quantizes their stored size. Its kernels need not be installed."""
    for path, module, key, rows, columns in _matrices(model, method, data):
        if (own := _settings_at(path, data)) is not None:
            weight = getattr(module, key)
            nbytes = math.prod(weight.shape[:-2]) * _STORED_BYTES[method](own, rows, columns)
            packed = PackedWeight(torch.empty(nbytes, dtype=torch.uint8, device="meta"), weight.detach())
            setattr(module, key, nn.Parameter(packed, requires_grad=False))
    if method == "gptq":  # peft's prepare_model_for_kbit_training then leaves the other weights as they are
        model.quantization_method = method


def _settings_at(path: str, data: dict[str, Any]) -> dict[str, Any] | None:
    """Return a module's settings, or None if it stays at full size.

    Sources: transformers' `GPTQConfig`, and `dynamic_get` of GPTQModel, where the first match decides.
    """
    chosen = [name for names in data.get("modules_in_block_to_quantize") or () for name in names]
    # A checkpoint names each expert's layers, which transformers fuses into one module.
    is_chosen = (path.endswith(name) or (path.endswith("experts") and "experts." in name) for name in chosen)
    if chosen and not any(is_chosen):
        return None
    for pattern, changes in (data.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("-:").removeprefix("+:"), path):
            return (
                None if pattern.startswith("-:") else {**data, **(changes if type(changes) is dict else {})}
            )
    return data


def _add_scales(model: Any, data: dict[str, Any]) -> None:
    """A decompressed weight keeps its scales. The finest scheme stands for all."""
    schemes = [each for group in (data.get("config_groups") or {}).values() if (each := group.get("weights"))]
    for _, module, key, rows, columns in _matrices(model, "compressed-tensors", data) if schemes else ():
        weight = getattr(module, key)
        row = max(
            _groups(columns, _number(each, "group_size", default=-1))
            * (_HALF + (not each.get("symmetric", True)))
            for each in schemes
        )
        scales = weight.new_empty(math.prod(weight.shape[:-2]) * rows * row, dtype=torch.uint8)
        module.register_parameter(f"{key}_scale", nn.Parameter(scales, requires_grad=False))


def _number(data: Mapping[str, Any], *keys: str, default: int | None = None) -> int:
    """A format's older name for a setting comes second. A group size of -1 means the whole row."""
    value = next((data[key] for key in keys if data.get(key) is not None), default)
    if type(value) is not int or (value < 1 and not (value == -1 and "group" in keys[0])):
        raise InputError(f"its quantization_config has {keys[0]}={value!r}, which must be a whole number.")
    return value


def _groups(columns: int, size: int) -> int:
    return 1 if size == -1 else math.ceil(columns / size)


def _awq(data: Mapping[str, Any], rows: int, columns: int) -> int:
    """`qweight`, and for each group of a row a packed zero and a float16 scale."""
    bits = _number(data, "bits", "w_bit", default=4)
    groups = _groups(columns, _number(data, "group_size", "q_group_size", default=128))
    return rows * (columns + groups) * bits // 8 + rows * groups * _HALF


def _gptq(data: Mapping[str, Any], rows: int, columns: int) -> int:
    """As AWQ, with `g_idx`: each column's group."""
    return _awq({**data, "bits": _number(data, "bits")}, rows, columns) + columns * _WORD


def _fp8(data: Mapping[str, Any], rows: int, columns: int) -> int:
    high, wide = data.get("weight_block_size") or (rows, columns)
    scale = 1 if data.get("scale_fmt") == "ue8m0" else _WORD
    return rows * columns + _groups(rows, high) * _groups(columns, wide) * scale


# The bytes of one matrix of `rows` outputs and `columns` inputs, as the format's checkpoints hold it.
_STORED_BYTES = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": lambda data, rows, columns: rows * (columns + _WORD),
    "mxfp4": lambda data, rows, columns: rows * _groups(columns, 32) * 17,  # 16 bytes and an exponent
}
