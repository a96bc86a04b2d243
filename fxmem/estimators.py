"""Quick formulas, for when there is a model or a config but no input. Each returns MB (2^20 bytes).

They know nothing of losses, kernels or when tensors are freed. With an input, `analyze` is far closer.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxmem._utils.units import MIB, parse_dtype
from fxmem.capture.models.build import build_model
from fxmem.capture.sandbox.process_state import explained, isolated
from fxmem.capture.sandbox.swap import Role, Sandbox
from fxmem.capture.tensors.op_schema import tensors_in
from fxmem.capture.train_loop import check_model
from fxmem.errors import CaptureError, InputError

__all__ = [
    "estimate_activation_memory_non_transformer",
    "get_total_training_memory_nn_module",
    "get_total_training_memory_transformers",
]

_log = logging.getLogger(__name__)

_MARGIN = 1.2  # for fragmentation
_OPTIMIZER_VALUES = 3  # for each trained weight: Transformer Math's 12 bytes of AdamW, in float32
_RUNNING_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_COUNTED = (
    *(nn.Linear, nn.Bilinear),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(*_RUNNING_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.LocalResponseNorm),
    *(nn.RNNBase, nn.RNNCellBase),
)


def get_total_training_memory_transformers(model: Any, batch_size: int, sequence_length: int) -> float:
    """Estimate the MB to train a Hugging Face model, or a config's, by EleutherAI's Transformer Math.

    That is weights, gradients, optimizer and activations, plus 20% for fragmentation.

    >>> from types import SimpleNamespace
    >>> model = nn.TransformerEncoderLayer(512, 8)
    >>> model.config = SimpleNamespace(hidden_size=512, num_hidden_layers=1, num_attention_heads=8)
    >>> round(get_total_training_memory_transformers(model, 8, 128))
    125
    """
    batch, length = _count(batch_size, "batch_size"), _count(sequence_length, "sequence_length")
    transformers = sys.modules.get("transformers")
    if transformers is not None and isinstance(model, transformers.PretrainedConfig):
        unquantized = copy.copy(model)  # the formula trains every weight
        vars(unquantized).pop("quantization_config", None)
        model = build_model(unquantized)
    config = getattr(model, "config", None)
    if config is None or not (isinstance(model, nn.Module) or hasattr(model, "num_parameters")):
        raise InputError(
            f"The model must be a Hugging Face model or config, not {type(model).__name__}. For other "
            "modules, use get_total_training_memory_nn_module."
        )
    width = _dtype(model).itemsize
    config = getattr(config, "text_config", None) or config
    hidden, layers, heads = (
        _count(getattr(config, name, None), f"The config's {name}")
        for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")
    )
    if getattr(config, "is_encoder_decoder", False):  # num_hidden_layers is the encoder's
        layers += getattr(config, "num_decoder_layers", None) or getattr(config, "decoder_layers", layers)
    # Bytes at 16 bits with no recomputation, on one GPU: https://blog.eleuther.ai/transformer-math/
    activations = length * batch * layers * (34 * hidden + 5 * heads * length) * width / 2
    if isinstance(model, nn.Module):
        weights = sum(p.numel() * _copies(p) for p in model.parameters())
    else:
        weights = model.num_parameters() * (2 + _OPTIMIZER_VALUES)
    return (weights * width + activations) * _MARGIN / MIB


def estimate_activation_memory_non_transformer(
    layer_output_dims: Mapping[Any, Sequence[int]], batch_size: int, bytes_per_value: float
) -> float:
    """Return the MB of layers' outputs, from their shapes as forward hooks saw them. There is no margin.

    `batch_size` replaces the first dimension of each shape.

    >>> estimate_activation_memory_non_transformer({"conv": (1, 64, 32, 32), "head": (1, 1024)}, 256, 4)
    65.0
    """
    batch = _count(batch_size, "batch_size")
    if not _is_number(bytes_per_value, numbers.Real) or not 0 < bytes_per_value < math.inf:
        raise InputError(f"bytes_per_value must be a positive number, not {bytes_per_value!r}.")
    if not isinstance(layer_output_dims, Mapping):
        raise InputError(
            f"layer_output_dims must map each layer to a shape; it is a {type(layer_output_dims).__name__}."
        )
    values = 0
    for layer, shape in layer_output_dims.items():
        name = f"The output shape of {layer if isinstance(layer, str) else type(layer).__name__}"
        if not isinstance(shape, tuple | list):
            raise InputError(f"{name} must be a tuple such as output.shape, not {type(shape).__name__}.")
        if any(isinstance(size, tuple | list) for size in shape):
            raise InputError(f"{name} holds several shapes. Give each output an entry of its own.")
        sizes = [_count(size, f"{name}: each size", least=0) for size in shape[1:]]
        values += batch * math.prod(sizes) if shape else 1
    return float(values * bytes_per_value / MIB)


def get_total_training_memory_nn_module(
    model: nn.Module, batch_size: int, input_size: int | Sequence[int]
) -> float:
    """Estimate the MB to train a module, from the outputs of its Linear, Conv, Norm and RNN layers.

    That is parameters, gradients, optimizer and those outputs, plus 20% for fragmentation. `input_size` is
    the flat size or the shape of one sample. The model and the random state stay as they are.

    >>> model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 10))
    >>> round(get_total_training_memory_nn_module(model, 64, 784), 1)
    18.9
    """
    check_model(model)
    sizes = input_size if isinstance(input_size, tuple | list) else (input_size,)
    shape = (_count(batch_size, "batch_size"), *(_count(size, "input_size") for size in sizes))
    activations = _output_bytes(model, shape)
    weights = sum(p.numel() * p.element_size() * _copies(p) for p in model.parameters())
    return (weights + activations) * _MARGIN / MIB


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _count(value: Any, name: str, least: int = 1) -> int:
    if not _is_number(value, numbers.Integral) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _copies(parameter: torch.Tensor) -> int:
    """Count the weight itself and, unless it is frozen, its gradient and the optimizer's values."""
    return 2 + _OPTIMIZER_VALUES if parameter.requires_grad else 1


def _weights_dtype(model: Any) -> torch.dtype | None:
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return next((p.dtype for p in parameters if p.is_floating_point()), None)


def _dtype(model: Any) -> torch.dtype:
    """Return the config's dtype, else the weights'."""
    config, actual = model.config, _weights_dtype(model)
    stated = config.dtype if hasattr(config, "dtype") else getattr(config, "torch_dtype", None)
    if stated is None:
        return actual or torch.get_default_dtype()
    dtype = parse_dtype(stated, "config.dtype")
    if actual is not None and actual.itemsize != dtype.itemsize:
        _log.warning("The estimate is for the config's dtype, %s, but the weights are %s.", dtype, actual)
    return dtype


def _output_bytes(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Try the meta device, which computes nothing, then real copies, for a forward that reads values."""
    dtypes = [_weights_dtype(model) or torch.get_default_dtype()]
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules()):
        dtypes.append(torch.long)
    home = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    errors = {}
    for device in dict.fromkeys([torch.device("meta"), home]):
        for dtype in dtypes:
            try:
                return _run(model, shape, dtype, device)
            except CaptureError as error:
                errors[dtype] = str(error)
    causes = " ".join(f"As {dtype}: {error}" for dtype, error in errors.items())
    raise InputError(
        f"The model does not run on one input of shape {shape}. input_size is the size or shape of one "
        f"sample, such as (3, 224, 224); for other inputs, use fxmem.analyze. {causes}"
    )


def _run(model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> int:
    on_meta = device.type == "meta"
    sizes: list[int] = []

    def stand_in(tensor: torch.Tensor, _: Role) -> torch.Tensor:
        other = torch.empty_like(tensor, device=device) if on_meta else tensor.detach().clone()
        return nn.Parameter(other, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else other

    with isolated() as interrupts, contextlib.ExitStack() as stack:
        gpus = [] if device.type in ("cpu", "meta") else [device]
        stack.enter_context(torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"))
        sandbox = Sandbox(stand_in)
        stack.callback(sandbox.restore)
        sandbox.protect(model)
        sandbox.take_module(model, is_model=True)
        for module in model.modules():
            module.training = not isinstance(module, _RUNNING_NORMS)  # those refuse a batch of one
            if isinstance(module, _COUNTED):
                stack.enter_context(module.register_forward_hook(functools.partial(_note_output, sizes)))
        where = torch.device("meta") if on_meta else contextlib.nullcontext()
        with (
            interrupts.allowed(lambda file: file != contextlib.__file__),
            explained(),
            torch.no_grad(),
            where,
        ):
            sample = torch.randn if dtype.is_floating_point else torch.zeros
            model(sample(shape, dtype=dtype, device=device))
    return sum(sizes)


def _note_output(sizes: list[int], module: nn.Module, inputs: Any, output: Any) -> None:
    """An RNN's output comes before its state."""
    sizes += [tensor.numel() * tensor.element_size() for tensor in tensors_in([output])[:1]]
