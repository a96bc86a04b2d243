"""How a step is spread over several GPUs: the values of the `parallel=` keyword."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxmem.errors import InputError

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy


@dataclass(frozen=True)
class DDP:
    """`DistributedDataParallel` on `world_size` ranks, each with a batch like the example.

    The options are that class's own. With `no_sync`, all micro-batches but the last run in `no_sync()`.

    >>> DDP(8, gradient_as_bucket_view=True).world_size
    8
    """

    world_size: int
    _: KW_ONLY
    bucket_cap_mb: float | None = None
    gradient_as_bucket_view: bool = False
    find_unused_parameters: bool = False
    no_sync: bool = False

    def __post_init__(self) -> None:
        _check(self, "gradient_as_bucket_view", "find_unused_parameters", "no_sync")
        cap = self.bucket_cap_mb
        if cap is not None and not (type(cap) in (int, float) and 0 <= cap < math.inf):
            raise InputError(f"bucket_cap_mb={cap!r} must be a number of MiB, or None for torch's default.")


@dataclass(frozen=True)
class FSDP:
    """FSDP2's `fully_shard` on `world_size` ranks, each with a batch like the example.

    `reshard_after_forward` and `mp_policy` are that function's own. `units` are the modules that it is
    called on before the root: classes, class names or paths such as "layers.*"; by default the repeated
    blocks. A list among them is one unit of several modules. With `no_sync`, all micro-batches but the last
    run under `set_requires_gradient_sync(False)`.

    >>> FSDP(64, units="LlamaDecoderLayer").units
    ('LlamaDecoderLayer',)
    """

    world_size: int
    _: KW_ONLY
    reshard_after_forward: bool | int | None = None
    mp_policy: MixedPrecisionPolicy | None = None
    units: Any = None
    no_sync: bool = False

    def __post_init__(self) -> None:
        _check(self, "no_sync")
        ranks = self.reshard_after_forward
        divides = type(ranks) is int and ranks >= 1 and self.world_size % ranks == 0
        if not (ranks is None or isinstance(ranks, bool) or divides):
            raise InputError(
                f"reshard_after_forward={ranks!r} must be True, False, None or a divisor of the world size, "
                f"{self.world_size}."
            )
        if self.mp_policy is not None:
            _check_policy(self.mp_policy)
        if self.units is not None:
            object.__setattr__(self, "units", _parse_units(self.units))


Parallel = DDP | FSDP


def _check(parallel: Parallel, *switches: str) -> None:
    if type(parallel.world_size) is not int or parallel.world_size < 1:
        raise InputError(f"world_size={parallel.world_size!r} must be a whole number, 1 or more.")
    for name in switches:
        if not isinstance(getattr(parallel, name), bool):
            raise InputError(f"{name}={getattr(parallel, name)!r} must be True or False.")


def _check_policy(policy: Any) -> None:
    if not hasattr(policy, "output_dtype"):
        raise InputError(
            f"mp_policy= must be a torch.distributed.fsdp.MixedPrecisionPolicy, not {type(policy).__name__}."
        )
    for name in ("param_dtype", "reduce_dtype", "output_dtype"):
        dtype = getattr(policy, name)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InputError(f"mp_policy has {name}={dtype!r}, which must be a floating torch.dtype or None.")


def _parse_units(units: Any) -> tuple[Any, ...]:
    single = isinstance(units, (str, type, nn.Module)) or not isinstance(units, Iterable)
    return tuple(
        tuple(map(_unit, entry)) if isinstance(entry, (list, tuple)) else _unit(entry)
        for entry in ((units,) if single else units)
    )


def _unit(unit: Any) -> Any:
    if isinstance(unit, str) or (isinstance(unit, type) and issubclass(unit, nn.Module)):
        return unit
    got = f"the class {unit.__name__}" if isinstance(unit, type) else f"a {type(unit).__name__}"
    raise InputError(f"units= takes module classes, class names and paths, not {got}.")
