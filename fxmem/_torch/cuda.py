"""The private torch APIs that imitating CUDA needs."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._pytree import tree_leaves

__all__ = ["suggest_memory_format"]

_C: Any = torch._C
_KEYS = _C.DispatchKey
_AUTOCAST = _C.DispatchKeySet(_KEYS.AutocastCUDA)

# Owners and names of functions that a capture replaces.
MAKE_WRAPPER = torch.Tensor, "_make_wrapper_subclass"  # no function mode sees its device
DEVICE_SWITCHES = (torch.cuda, "_exchange_device"), (torch.cuda, "_maybe_exchange_device")
MEMORY_HISTORY = "_record_memory_history", "_dump_snapshot"  # of torch.cuda.memory; torch documents both
# Checkpointing compares what this says of a tensor inside an operation with what it says outside one.
CHECKPOINT_CHECK = torch.utils.checkpoint._default_meta_extractor.__code__
PARSE_TO = _C._nn._parse_to  # reads the arguments of `Module.to`
below_autograd = _C._AutoDispatchBelowAutograd
no_function_modes = _C.DisableTorchFunction
TensorBase = _C.TensorBase
CUDA_DEVICE_TYPE = int(_C._autograd.DeviceType.CUDA)

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> SimpleNamespace:
    """Return every argument of a call under its name in the schema."""
    defaults = _defaults(op)
    return SimpleNamespace(**{**defaults, **dict(zip(defaults, args, strict=False)), **kwargs})


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether some order of its dimensions makes the tensor contiguous."""
    return is_non_overlapping_and_dense_or_false(tensor)


def has_kernel(name: str, key: str) -> bool:
    """Whether an operation such as "aten::sum.dim_IntList" exists and has a kernel of its own at `key`."""
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def attention_priority() -> list[str]:
    """Return the order in which attention kernels are tried, by the names of `SDPBackend`."""
    return [_C._SDPBackend(index).name for index in _C._get_sdp_priority_order()]


def has_context() -> bool:
    """Whether this process holds a CUDA context, and with it some hundred MiB, on any GPU."""
    return torch.cuda.is_initialized() and any(
        map(_C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    )


def property_names() -> list[str]:
    """Return what `torch.cuda.get_device_properties` tells of a GPU. A build for the CPU lists nothing."""
    return [name for name in dir(torch.cuda._CudaDeviceProperties) if not name.startswith("_")]


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """Turn CUDA's autocast off for the inside of an operation, as its own kernels do."""
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST)


def as_on_entry() -> contextlib.AbstractContextManager[Any]:
    """In inference mode, give the inside of a dispatch mode the dispatcher's keys that its caller had."""
    return _C._RestorePythonTLSSnapshot() if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def python_kernel(op: Any) -> Callable[..., Any]:
    """Return the function that `torch.library.custom_op` made `op` from."""
    return torch._library.custom_ops.OPDEFS[op.name()]._init_fn


def is_transformed() -> bool:
    """Whether a `torch.func` transform is running."""
    return _C._are_functorch_transforms_active()


def factories() -> set[Any]:
    """Return the functions that `with torch.device(...)` gives a device."""
    return _device_constructors()


def default_device(function: Any) -> torch.device | None:
    """Return the device that `with torch.device(...)` would give this function, if it is a factory."""
    if _C._len_torch_function_stack() and function in _device_constructors():
        modes = torch.overrides._get_current_function_mode_stack()
        return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), None)
    return None


def is_active(mode: Any) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def foreach_classes() -> list[list[type]]:
    """Return the lists of tensor classes on which optimizers and gradient clipping use foreach kernels."""
    owners: Any = (sys.modules["torch.optim.optimizer"], torch.utils._foreach_utils)
    return [owner._foreach_supported_types for owner in owners]
