"""Mixed precision: matmuls in a 16-bit dtype, sensitive operations and outputs in the weights'."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxmem._torch import rewrite as private
from fxmem._utils.pytree import is_kv_cache, map_tensors
from fxmem.config import Config
from fxmem.devices.catalogue import Card
from fxmem.errors import InputError
from fxmem.recipes import require
from fxmem.rewrite.techniques.base import Context, Technique
from fxmem.rewrite.techniques.chunked_loss.lazy_logits import cast_later

# What CUDA's autocast runs in float32 and the CPU's does not. Source: the lists AT_FORALL_FP32,
# AT_FORALL_FP32_SET_OPT_DTYPE and AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE in ATen/autocast_mode.h.
_TAKE_A_DTYPE = frozenset({"softmax", "log_softmax", "sum", "cumsum", "prod", "cumprod"})
_TAKE_FLOAT32 = frozenset(
    {
        *("layer_norm", "group_norm", "rms_norm", "norm", "normalize", "renorm", "cosine_similarity"),
        *("exp", "expm1", "log", "log10", "log2", "log1p", "logsumexp", "softplus"),
        *("pow", "__pow__", "rsqrt", "reciprocal", "acos", "asin", "cosh", "sinh", "tan", "erfinv"),
        *("dist", "pdist", "linalg_vector_norm", "linalg_matrix_norm", "linalg_norm"),
    }
)
_HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Casts(Technique):
    """They hold without gradients too, and are nodes of the model's graph, so they are no wrapper."""

    key = "cast_dtype"

    dtype: torch.dtype

    @classmethod
    def propose(cls, context: Context) -> Casts | None:
        dtype = cast_dtype_of(context.config, context.step.card, context.scales_loss)
        return None if dtype is None else cls(dtype)

    def run(self, cache: bool, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return cast_back(_run_with_casts(self.dtype, cache, model, forward, args, kwargs), self.dtype, model)

    def describe(self) -> list[tuple[str, str]]:
        return [("Casts", self.to_data())]

    def warnings(self) -> list[str]:
        underflow = "float16 gradients can underflow: scale the loss with torch.amp.GradScaler."
        return [underflow] * (self.dtype is torch.float16)

    def to_data(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @classmethod
    def from_data(cls, data: Any) -> Casts:
        require(data in ("bfloat16", "float16"), f"casts go to bfloat16 or float16, not {data!r}")
        return cls(getattr(torch, data))


def cast_dtype_of(config: Config, card: Card | None, scaled_loss: bool = False) -> torch.dtype | None:
    """Return the dtype of the casts that `config` asks for on a device."""
    if not config.use_mixed_precision:
        return None
    if config.mixed_precision_dtype is torch.bfloat16:
        return torch.bfloat16
    if config.mixed_precision_dtype is None and (card is None or card.capability >= (8, 0)):
        return torch.bfloat16
    if scaled_loss:
        return torch.float16
    cause = "" if config.mixed_precision_dtype or card is None else f"The {card.name} has no bfloat16 units. "
    raise InputError(
        f"{cause}float16 gradients underflow unless the loss is scaled, which a transformed model cannot do "
        "for itself. Use fxmem.optimize(model, optimizer, config), which scales it, or ask for bfloat16."
    )


def _run_with_casts(
    dtype: torch.dtype,
    cache_casts: bool,
    model: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Any:
    """Call `forward` with the inputs of its matmuls, convolutions and attention cast to `dtype`."""
    weight = _first_weight(model)
    if weight is None or weight.device.type == "meta":
        return forward(*args, **kwargs)
    with torch.autocast(weight.device.type, dtype=dtype, cache_enabled=cache_casts):
        if weight.device.type != "cpu":
            return forward(*args, **kwargs)
        with _SensitiveInFloat32():
            return forward(*args, **kwargs)


def casting(dtype: torch.dtype, cache_casts: bool, model: nn.Module) -> Generator[None, None, None]:
    """The same casts, from the generator's first step until it is closed or dropped."""
    weight = _first_weight(model)
    with ExitStack() as stack:
        if weight is not None and weight.device.type != "meta":
            stack.enter_context(torch.autocast(weight.device.type, dtype=dtype, cache_enabled=cache_casts))
            if weight.device.type == "cpu":
                stack.enter_context(_SensitiveInFloat32())
        yield


def cast_back(output: Any, dtype: torch.dtype, model: nn.Module) -> Any:
    """Return `output` with tensors of `dtype` in the weights' dtype, unless under the caller's autocast."""
    weight = _first_weight(model)
    if weight is None or weight.device.type == "meta" or torch.is_autocast_enabled(weight.device.type):
        return output

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != dtype or dtype == weight.dtype:
            return tensor
        if torch.compiler.is_compiling() or not _are_logits(tensor, model):
            return tensor.to(weight.dtype)
        return cast_later(tensor, weight.dtype)

    return map_tensors(widened, output, is_kv_cache)


def _are_logits(tensor: torch.Tensor, model: nn.Module) -> bool:
    """A language model's are its largest tensor, and plain autocast holds no wide copy through backward."""
    if not tensor.requires_grad or tensor.dim() < 2:
        return False
    tables = [module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)]
    return any(
        size / 2 < tensor.shape[-1] < size * 2 and tensor.shape[-1] != width
        for size, width in sorted(tables)[-1:]
    )


def _first_weight(model: nn.Module) -> torch.Tensor | None:
    for parameter in model.parameters():
        if parameter.is_floating_point():
            return parameter
    return None


class _SensitiveInFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (name in _TAKE_A_DTYPE or name in _TAKE_FLOAT32) and args and _may_widen(args, kwargs):
            if name in _TAKE_FLOAT32:
                args = [_widen(value) for value in args]
            elif isinstance(args[0], torch.Tensor) and args[0].dtype in _HALVES:
                kwargs = {**kwargs, "dtype": torch.float32}
        return func(*args, **kwargs)


def _may_widen(args: Any, kwargs: Any) -> bool:
    if not torch.is_autocast_enabled("cpu") or kwargs.get("out") is not None:
        return False
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return False
    if torch.compiler.is_compiling():
        return True
    # The model's own checkpoints repeat their code without this mode, so it must not act inside them.
    hooks = private.saved_tensor_hooks()
    return hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint"


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALVES else value
