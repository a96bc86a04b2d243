"""What stands in `.grad` once a gradient is used up. With None there, clipping would return 0 in silence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxmem._torch import autograd as private

_DESCRIPTIONS = frozenset(
    {
        *("shape", "size", "dim", "ndim", "numel", "nelement", "element_size", "dtype", "layout"),
        *("device", "is_cuda", "is_cpu", "is_sparse", "grad_fn", "is_leaf", "requires_grad", "__hash__"),
    }
)
_KEEP_IT = frozenset({"data", "detach", "detach_", "requires_grad_"})
_ZERO_IT = frozenset({"zero_", "_foreach_zero_"})


class SpentGradient(torch.Tensor):
    """Has a gradient's shape and no data. It can be described and zeroed; any other use raises."""

    zeroed: bool
    refuse: Callable[[str], Exception]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        if name in _DESCRIPTIONS or name == "grad":
            with private.without_subclass_functions():
                return func(*args, **(kwargs or {}))
        if name in _KEEP_IT and isinstance(args[0], cls):
            return args[0]
        if name not in _ZERO_IT:
            raise _refusal((args, kwargs))
        for tensor in args[0] if isinstance(args[0], (list, tuple)) else args:
            if isinstance(tensor, cls):
                tensor.zeroed = True
            else:
                tensor.zero_()
        return args[0] if name == "zero_" else None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _refusal((args, kwargs))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<gradient used up by use_optimizer_in_backward>"

    def __deepcopy__(self, memo: dict[int, Any]) -> None:  # type: ignore[override]
        return None


def spent_gradient(parameter: torch.Tensor, refuse: Callable[[str], Exception]) -> SpentGradient:
    spent = private.dataless_like(SpentGradient, parameter)
    spent.zeroed, spent.refuse = False, refuse
    return spent


def _find(item: Any) -> SpentGradient | None:
    if isinstance(item, SpentGradient):
        return item
    entries = item.values() if isinstance(item, dict) else item if isinstance(item, (list, tuple)) else ()
    return next((found for found in map(_find, entries) if found is not None), None)


def _refusal(arguments: Any) -> Exception:
    spent = _find(arguments)
    assert spent is not None
    return spent.refuse(
        "reading or changing `.grad`, as clipping by global norm (clip_grad_norm_), a GradScaler, gradient "
        "logging and DistributedDataParallel do: each gradient was used and freed during backward"
    )
