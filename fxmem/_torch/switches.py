"""The process-wide switches behind `torch.backends` that decide which kernel an operation runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize

_C: Any = torch._C

# The globals of `parametrize.cached()`: whether it is on, and the weights that it has computed.
PARAMETRIZE_CACHE = vars(parametrize), "_cache_enabled", "_cache"

_ATTENTION = ("flash", "mem_efficient", "math", "cudnn", "overrideable", "fa3")
_PLAIN = (
    "sdp_priority_order",
    "math_sdp_allow_fp16_bf16_reduction",
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cudnn_depthwise_kernel"),
    *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "miopen_immediate"),
    *("cublas_allow_fp16_accumulation", "cublaslt_prefer_grouped_gemm", "sm_carveout_experimental"),
    *("blas_preferred_backend", "linalg_preferred_backend", "rocm_fa_preferred_backend"),
    *("float32_matmul_precision", "cudnn_allow_tf32"),  # before the precisions, which these also set
)
# Each one after those that it inherits from.
_PRECISIONS = (
    *(("generic", "all"), ("cuda", "all"), ("mkldnn", "all")),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")),
)


def _table() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    names = [(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _ATTENTION]
    names += [(f"_get_{name}", f"_set_{name}") for name in _PLAIN]
    table = [
        (getattr(_C, get), getattr(_C, put)) for get, put in names if hasattr(_C, get) and hasattr(_C, put)
    ]
    for get, put in ((f"_get_{name}", f"_set_{name}") for name in _REDUCTIONS):
        table.append((getattr(_C, get), partial(_spread, getattr(_C, put))))
    for key in _PRECISIONS:
        table.append(
            (partial(_C._get_fp32_precision_getter, *key), partial(_C._set_fp32_precision_setter, *key))
        )
    return [
        *table,
        (_determinism, lambda pair: _C._set_deterministic_algorithms(pair[0], warn_only=pair[1])),
        (torch.get_default_dtype, torch.set_default_dtype),
    ]


def _spread(function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    function(*arguments)


def _determinism() -> tuple[bool, bool]:
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


_REDUCTIONS = [f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
_TABLE = _table()
_UNKNOWN = object()
_ORDER = [get for get, _ in _TABLE].index(_C._get_sdp_priority_order)


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # the older TF32 getters raise once the newer setters have been used
        return _UNKNOWN


def read_switches() -> tuple[Any, ...]:
    return tuple([_read(get) for get, _ in _TABLE])


def write_switches(values: tuple[Any, ...]) -> None:
    """Set those that differ. One that is left alone goes on inheriting its value."""
    for (get, put), value in zip(_TABLE, values, strict=True):
        if value is not _UNKNOWN and _read(get) != value:
            put(value)


def with_current_attention_order(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """A process's first attention call on CUDA may change the order of backends before it chooses one."""
    return (*values[:_ORDER], _C._get_sdp_priority_order(), *values[_ORDER + 1 :])
