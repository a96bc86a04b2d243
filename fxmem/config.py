"""The switches of `plan`, `transform` and `optimize`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from fxmem._utils.units import parse_dtype
from fxmem.errors import InputError

if TYPE_CHECKING:  # the command reads its choices here, before it loads torch
    import torch

QUANTIZATIONS = ("nf4", "nf4-double", "fp4", "int8")  # that `build_model` takes by name


class OptimizationMode(str, Enum):
    """How much work a plan may recompute."""

    CONSERVATIVE = "conservative"  # never a matmul, convolution or attention
    BALANCED = "balanced"  # what the budget needs, or with no budget what is worth it
    AGGRESSIVE = "aggressive"  # whatever gives the lowest peak


@dataclass(frozen=True, kw_only=True)
class Config:
    """What a rewrite may do. Anything that changes numbers is off until asked for.

    >>> Config(use_mixed_precision=True, mixed_precision_dtype="bf16").mixed_precision_dtype
    torch.bfloat16
    """

    mode: OptimizationMode = OptimizationMode.BALANCED
    use_mixed_precision: bool = False
    mixed_precision_dtype: torch.dtype | None = None
    use_chunked_loss: bool | None = None  # None: on in AGGRESSIVE mode only, as are the next two
    use_tiling: bool | None = None
    use_offloading: bool | None = None
    offload_limit_bytes: int | None = None  # of pinned host memory; None: half of this machine's memory
    use_optimizer_in_backward: bool = False

    def __post_init__(self) -> None:
        try:
            mode = OptimizationMode(self.mode.lower() if isinstance(self.mode, str) else self.mode)
        except ValueError:
            known = ", ".join(mode.name for mode in OptimizationMode)
            raise InputError(f"mode={self.mode!r} is not an OptimizationMode: {known}.") from None
        object.__setattr__(self, "mode", mode)
        for name in ("use_mixed_precision", "use_optimizer_in_backward"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name}={getattr(self, name)!r} must be True or False.")
        for name in ("use_chunked_loss", "use_tiling", "use_offloading"):
            if not isinstance(getattr(self, name), bool | None):
                raise InputError(f"{name}={getattr(self, name)!r} must be True, False or None.")
        limit = self.offload_limit_bytes
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InputError(f"offload_limit_bytes={limit!r} must be a whole number of bytes.")
        if self.mixed_precision_dtype is not None:
            dtype = parse_dtype(self.mixed_precision_dtype, "mixed_precision_dtype")
            if dtype.itemsize != 2:
                raise InputError(f"mixed_precision_dtype must be bfloat16 or float16, not {dtype}.")
            object.__setattr__(self, "mixed_precision_dtype", dtype)

    @property
    def chunks_loss(self) -> bool:
        return self._or_aggressive(self.use_chunked_loss)

    @property
    def tiles(self) -> bool:
        return self._or_aggressive(self.use_tiling)

    @property
    def offloads(self) -> bool:
        return self._or_aggressive(self.use_offloading)

    def _or_aggressive(self, switch: bool | None) -> bool:
        return self.mode is OptimizationMode.AGGRESSIVE if switch is None else switch


def checked_config(config: object) -> Config:
    """Return the `config=` of a function that cannot change the optimizer."""
    if config is None:
        return Config()
    if not isinstance(config, Config):
        raise InputError(f"config= must be an fxmem.Config, not {type(config).__name__}.")
    if config.use_optimizer_in_backward:
        raise InputError("use_optimizer_in_backward changes the optimizer, so it needs fxmem.optimize.")
    return config
