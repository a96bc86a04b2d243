"""How a step is spread over several GPUs: the values of the `parallel=` keyword.

Torch is imported where it is used, so that the command can refuse a mesh at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from fxmem.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch.distributed.fsdp import MixedPrecisionPolicy

    from fxmem._utils.deepspeed_config import DeepSpeedConfig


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

    @property
    def data_ranks(self) -> int:
        return self.world_size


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
        object.__setattr__(self, "units", self.mesh.units)

    @property
    def data_ranks(self) -> int:
        return self.world_size

    @property
    def mesh(self) -> Mesh:
        """The same layout as a `Mesh`, but that `fully_shard` is called for one rank too."""
        options = {name: value for name, value in vars(self).items() if name != "world_size"}
        return Mesh(shard=self.world_size, **options)


DEGREES = ("replicate", "shard", "tensor", "context", "pipeline", "expert")
SCHEDULES = ("1f1b", "gpipe")


@dataclass(frozen=True, repr=False)
class Mesh:
    """Ranks along several dimensions, whose product, without `expert`, is the world size.

    The example is the batch of one data-parallel rank, which its `tensor`, `context` and `pipeline` ranks
    share. docs/reference/parallel.md says what each option means.

    >>> mesh = Mesh(shard=4, tensor=8, sequence_parallel=True)
    >>> mesh, mesh.world_size, mesh.data_ranks
    (Mesh(shard=4, tensor=8, sequence_parallel=True), 32, 4)
    """

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    context: int = 1  # weights are sharded over these ranks too
    pipeline: int = 1
    expert: int = 1  # taken from the `shard` x `context` x `tensor` ranks
    _: KW_ONLY
    tp_plan: Mapping[str, Any] | None = field(default=None, hash=False)  # path pattern to style
    parallelize: Callable[..., Any] | None = None  # of (model, tensor dimension's mesh), in place of a plan
    sequence_parallel: bool = False
    loss_parallel: bool = False
    schedule: str = "1f1b"
    micro_batches: int | None = None  # that a pipeline cuts the example into; by default one for each stage
    reshard_after_forward: bool | int | None = None
    mp_policy: MixedPrecisionPolicy | None = None
    cpu_offload: bool = False
    units: Any = None
    ignored_params: Any = ()  # names, or patterns such as "vision.*", of parameters that are not sharded
    no_sync: bool = False
    rank: int | None = None  # the global rank to predict; by default the one that needs most

    def __post_init__(self) -> None:
        for name in (*DEGREES, *(["micro_batches"] if self.micro_batches is not None else [])):
            if type(getattr(self, name)) is not int or getattr(self, name) < 1:
                raise InputError(f"{name}={getattr(self, name)!r} must be a whole number, 1 or more.")
        _check(self, "sequence_parallel", "loss_parallel", "cpu_offload", "no_sync")
        if self.rank is not None and not (type(self.rank) is int and 0 <= self.rank < self.world_size):
            raise InputError(f"rank={self.rank!r} must be a whole number from 0 to {self.world_size - 1}.")
        self._check_sharding()
        self._check_tensor()
        self._check_pipeline()

    @property
    def world_size(self) -> int:
        return self.replicate * self.shard * self.tensor * self.context * self.pipeline

    @property
    def data_ranks(self) -> int:
        """How many different batches one step takes."""
        return self.replicate * self.shard

    @property
    def stage(self) -> int:
        """The pipeline stage of `rank`. Ranks count along pipeline, replicate, shard, context and tensor."""
        return (self.rank or 0) // (self.world_size // self.pipeline)

    @property
    def is_sharded(self) -> bool:
        """Whether `fully_shard` is called. Replicas with no other dimension or option are DDP's."""
        has_options = self.mp_policy is not None or self.cpu_offload or self.units is not None
        return (
            has_options or self.shard * self.context * self.expert > 1 or 1 < self.replicate < self.world_size
        )

    def __repr__(self) -> str:
        given = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        return f"Mesh({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"

    def _check_sharding(self) -> None:
        ranks, sharing = self.reshard_after_forward, self.shard * self.context
        divides = type(ranks) is int and ranks >= 1 and sharing % ranks == 0
        if not (ranks is None or isinstance(ranks, bool) or divides):
            raise InputError(
                f"reshard_after_forward={ranks!r} must be True, False, None or a divisor of the {sharing} "
                "ranks that share a weight."
            )
        if sharing * self.tensor % self.expert:
            raise InputError(
                f"expert={self.expert} must divide shard x context x tensor, {sharing * self.tensor}: "
                "the experts are spread over those ranks."
            )
        if self.mp_policy is not None:
            _check_policy(self.mp_policy)
        if self.units is not None:
            object.__setattr__(self, "units", _parse_units(self.units))
        names = (self.ignored_params,) if isinstance(self.ignored_params, str) else self.ignored_params
        if not (isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)):
            raise InputError('ignored_params= takes the names of parameters, or patterns such as "vision.*".')
        object.__setattr__(self, "ignored_params", tuple(sorted(names)))

    def _check_tensor(self) -> None:
        plan = self.tp_plan
        if plan is not None and not (isinstance(plan, Mapping) and all(isinstance(k, str) for k in plan)):
            raise InputError('tp_plan= must map module paths to styles, as {"layers.*.up": "colwise"} does.')
        if self.parallelize is not None and not callable(self.parallelize):
            raise InputError("parallelize= must be a function of the model and a DeviceMesh.")
        if self.parallelize is not None and (plan is not None or self.sequence_parallel):
            raise InputError("parallelize= does the work of tp_plan= and sequence_parallel=; pass it alone.")

    def _check_pipeline(self) -> None:
        if not isinstance(self.schedule, str) or self.schedule.lower() not in SCHEDULES:
            raise InputError(f"schedule={self.schedule!r} must be {' or '.join(map(repr, SCHEDULES))}.")
        object.__setattr__(self, "schedule", self.schedule.lower())
        if self.schedule == "1f1b" and (self.micro_batches or self.pipeline) < self.pipeline:
            raise InputError(
                f"1F1B needs a micro-batch for each of the {self.pipeline} stages, and micro_batches is "
                f"{self.micro_batches}."
            )


STRATEGIES = (
    "FULL_SHARD",
    "SHARD_GRAD_OP",
    "NO_SHARD",
    "HYBRID_SHARD",
    "HYBRID_SHARD_ZERO2",
)  # in torch's order


@dataclass(frozen=True)
class FSDP1:
    """`FullyShardedDataParallel` on `world_size` ranks, each with a batch like the example.

    The options are that class's own, and an enum's name will do. It wraps `units`, which are like `FSDP`'s,
    unless there is an `auto_wrap_policy`. A hybrid strategy shards over `ranks_per_machine`, by default 8.

    >>> FSDP1(8, sharding_strategy="shard_grad_op").sharding_strategy
    'SHARD_GRAD_OP'
    """

    world_size: int
    _: KW_ONLY
    sharding_strategy: Any = "FULL_SHARD"
    units: Any = None
    auto_wrap_policy: Any = None
    mixed_precision: Any = None
    cpu_offload: bool = False
    backward_prefetch: Any = "BACKWARD_PRE"
    forward_prefetch: bool = False
    use_orig_params: bool = False
    ranks_per_machine: int | None = None
    no_sync: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "cpu_offload", getattr(self.cpu_offload, "offload_params", self.cpu_offload))
        _check(self, "cpu_offload", "forward_prefetch", "use_orig_params", "no_sync")
        choices = {
            "sharding_strategy": STRATEGIES,
            "backward_prefetch": ("BACKWARD_PRE", "BACKWARD_POST", None),
        }
        for name, known in choices.items():
            given = getattr(self, name)
            word = None if given is None else str(getattr(given, "name", given)).upper().lstrip("_")
            if word not in known:
                raise InputError(f"{name}={given!r} must be one of {', '.join(map(str, known))}.")
            object.__setattr__(self, name, word)
        if self.mixed_precision is not None and not hasattr(self.mixed_precision, "buffer_dtype"):
            kind = type(self.mixed_precision).__name__
            raise InputError(f"mixed_precision= must be a torch.distributed.fsdp.MixedPrecision, not {kind}.")
        ranks = self.ranks_per_machine
        if ranks is not None and not (type(ranks) is int and ranks >= 1):
            raise InputError(f"ranks_per_machine={ranks!r} must be a whole number, 1 or more.")
        if self.world_size % self.shard:
            raise InputError(
                f"{self.world_size} ranks do not fill machines of {self.shard}: pass ranks_per_machine=."
            )
        if self.units is not None:
            if self.auto_wrap_policy is not None:
                raise InputError("auto_wrap_policy= does the work of units=; pass one of them.")
            object.__setattr__(self, "units", _parse_units(self.units))

    @property
    def data_ranks(self) -> int:
        return self.world_size

    @property
    def shard(self) -> int:
        """How many ranks form a group that gathers a weight."""
        is_hybrid = self.sharding_strategy.startswith("HYBRID")
        return min(self.ranks_per_machine or 8, self.world_size) if is_hybrid else self.world_size


@dataclass(frozen=True)
class ZeRO:
    """DeepSpeed's ZeRO on `world_size` ranks, each with a batch like the example.

    `config` is a DeepSpeed config, as a path or a dict. `stage`, `offload_optimizer` and `offload_param`
    stand for its entries of those names.

    >>> ZeRO(8, config={"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}).offload_param
    True
    """

    world_size: int
    stage: int | None = None
    config: Any = field(default=None, hash=False)
    _: KW_ONLY
    offload_optimizer: bool | None = None
    offload_param: bool | None = None
    no_sync: bool = field(default=False, repr=False)  # the built-in loop sets it

    def __post_init__(self) -> None:
        from fxmem._utils.deepspeed_config import ZERO

        config = self.settings
        if self.config is not None:
            object.__setattr__(self, "config", config.entries)
        written = {
            name: bool(config.offload(name)) or None for name in ("offload_optimizer", "offload_param")
        }
        for name, value in {"stage": config.count(f"{ZERO}.stage"), **written}.items():
            given = getattr(self, name)
            if None not in (given, value) and given != value:
                raise InputError(f"{name}={given!r} contradicts the config, by which it is {value}.")
            object.__setattr__(self, name, value if given is None else given)
        if type(self.stage) is not int or not 1 <= self.stage <= 3:
            found = "none" if self.stage is None else repr(self.stage)
            hint = " Stage 0 shards nothing: use DDP." * (self.stage == 0)
            raise InputError(
                f"ZeRO needs a stage of 1, 2 or 3, by stage= or in its config, and has {found}.{hint}"
            )
        _check(self, "no_sync", *(name for name in written if getattr(self, name) is not None))
        if self.offload_param and self.stage < 3 and not written["offload_param"]:  # a config's is ignored
            raise InputError("offload_param= needs stage 3.")

    @property
    def data_ranks(self) -> int:
        return self.world_size

    @property
    def settings(self) -> DeepSpeedConfig:
        from fxmem._utils.deepspeed_config import DeepSpeedConfig

        return DeepSpeedConfig({} if self.config is None else self.config)

    def with_precision(self, asked: torch.dtype | None) -> ZeRO:
        """Fill in the config's "auto" for bf16 and fp16, as a trainer does with its own setting."""
        import torch

        name = {torch.bfloat16: "bf16", torch.float16: "fp16", None: None}[self.settings.precision(asked)]
        return replace(self, config={**(self.config or {}), name: {"enabled": True}}) if name else self


Parallel = DDP | FSDP | FSDP1 | Mesh | ZeRO


def _check(parallel: Parallel, *switches: str) -> None:
    if type(parallel.world_size) is not int or parallel.world_size < 1:
        raise InputError(f"world_size={parallel.world_size!r} must be a whole number, 1 or more.")
    for name in switches:
        if not isinstance(getattr(parallel, name), bool):
            raise InputError(f"{name}={getattr(parallel, name)!r} must be True or False.")


def _check_policy(policy: Any) -> None:
    import torch

    if not hasattr(policy, "output_dtype"):
        raise InputError(
            f"mp_policy= must be a torch.distributed.fsdp.MixedPrecisionPolicy, not {type(policy).__name__}."
        )
    for name in ("param_dtype", "reduce_dtype", "output_dtype"):
        dtype = getattr(policy, name)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InputError(f"mp_policy has {name}={dtype!r}, which must be a floating torch.dtype or None.")


def _parse_units(units: Any) -> tuple[Any, ...]:
    from torch import nn

    single = isinstance(units, (str, type, nn.Module)) or not isinstance(units, Iterable)
    return tuple(
        tuple(map(_unit, entry)) if isinstance(entry, (list, tuple)) else _unit(entry)
        for entry in ((units,) if single else units)
    )


def _unit(unit: Any) -> Any:
    from torch import nn

    if isinstance(unit, str) or (isinstance(unit, type) and issubclass(unit, nn.Module)):
        return unit
    got = f"the class {unit.__name__}" if isinstance(unit, type) else f"a {type(unit).__name__}"
    raise InputError(f"units= takes module classes, class names and paths, not {got}.")
