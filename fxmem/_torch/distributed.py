"""Private APIs of process groups, device meshes, DTensor, DDP and FSDP2."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

from fxmem._torch.dispatch import make_wrapper, untraced
from fxmem._torch.rewrite import FORWARD_HOOKS, PARAMETERS

_STATE_PREFIX = "__composable_api_state_key"


def ddp_settings(ddp: Any = None) -> dict[str, Any] | None:
    """Return by fxmem.DDP's names the settings of a DistributedDataParallel, or of the running one."""
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module() if ddp is None else ddp
    return ddp and {
        "world_size": ddp.process_group.size(),
        "bucket_cap_mb": None if ddp.bucket_bytes_cap_default else ddp.bucket_bytes_cap / 2**20,
        "gradient_as_bucket_view": ddp.gradient_as_bucket_view,
        "find_unused_parameters": ddp.find_unused_parameters or ddp.static_graph,
        "no_sync": not ddp.require_backward_grad_sync,
    }


def fsdp_settings(model: nn.Module) -> dict[str, Any] | None:
    """Return how `fully_shard` was called on a model, by fxmem.Mesh's names. The last unit stands for all."""
    states = _states(model)
    held = [(state, group) for state in states for group in _groups(state)]
    if not held:
        return None
    state, group = held[-1]
    paths = {id(module): path for path, module in model.named_modules()}
    units = [[paths[id(module)] for module in each._modules if paths.get(id(module))] for each in states]
    ranks, after = group.mesh_info.shard_mesh_size, group.post_forward_mesh_info
    reshards = after is not None and (after.shard_mesh_size == ranks or after.shard_mesh_size)
    places = [each._module_info for _, its in held for each in its.fsdp_params]
    sharded = {id(getattr(place.module, place.param_name)) for place in places}
    return {
        "replicate": getattr(group.mesh_info, "replicate_mesh_size", 1),
        "shard": ranks,
        "cpu_offload": group.fsdp_params[0].offload_to_cpu,
        "reshard_after_forward": None if getattr(state, "_auto_reshard_after_forward", False) else reshards,
        "mp_policy": state._mp_policy,
        "units": [unit[0] if len(unit) == 1 else unit for unit in units if unit],
        "ignored_params": [name for name, each in model.named_parameters() if id(each) not in sharded],
        "no_sync": not group.reduce_grads,
    }


def split_weights(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name of each weight that is a DTensor apart from FSDP, with that mesh and its placements."""
    shards = {id(each.sharded_param): each for group in fsdp_groups(model) for each in group.fsdp_params}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (shard := shards.get(id(weight))) is None:
            spec = getattr(weight, "_spec", None) if is_dtensor(weight) else None
        else:
            spec = getattr(shard, "_unsharded_dtensor_spec", getattr(shard, "_tp_spec", None))
        if spec is not None:
            yield name, spec.mesh, spec.placements


def is_of_a_style(function: Any) -> bool:
    """Say whether a hook or a forward was set by tensor parallelism, torch's or transformers'."""
    homes = "torch.distributed.tensor", "transformers.distributed.tensor_parallel"
    return str(getattr(function, "__module__", "")).startswith(homes)


def style_hooks(module: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """Yield the method that registered each of them, the hook, and whether it takes keywords."""
    for kind in ("forward_pre", "forward"):
        for key, hook in getattr(module, f"_{kind}_hooks").items():
            if is_of_a_style(hook):
                yield f"register_{kind}_hook", hook, key in getattr(module, f"_{kind}_hooks_with_kwargs")


def is_sharded(model: nn.Module) -> bool:
    return bool(_states(model)) or any(map(is_dtensor, model.parameters()))


def unshard(twin: nn.Module, model: nn.Module) -> bool:
    """Give a structural copy whole weights with no data, and no trace of FSDP or of tensor parallelism.

    Say whether it had any.
    """
    if not is_sharded(model):
        return False
    shards: dict[tuple[int, str], Any] = {}  # the module may hold the gathered weight just now
    for each in (each for group in fsdp_groups(model) for each in group.fsdp_params):
        where = each._module_info
        owners = map(id, (where.module, *where.shared_modules)), (where.param_name, *where.shared_param_names)
        shards |= dict.fromkeys(zip(*owners, strict=True), each.sharded_param)
    wholes: dict[int, nn.Parameter] = {}
    for original, copy in zip(model.modules(), twin.modules(), strict=True):
        attributes = vars(copy)
        weights = attributes[PARAMETERS] = dict(attributes[PARAMETERS])
        for name, weight in weights.items():
            if is_dtensor(part := shards.get((id(original), name), weight)):
                whole = torch.empty(part.shape, dtype=part.dtype, device="meta")
                weights[name] = wholes.setdefault(id(part), nn.Parameter(whole, part.requires_grad))
        for key in list(attributes):
            if key.startswith((_STATE_PREFIX, "_distribute_module_applied")) or (
                key == "forward" and is_of_a_style(attributes[key])
            ):
                del attributes[key]
        for table in (attributes[key] for key in FORWARD_HOOKS):
            for key in [key for key, hook in table.items() if is_fsdps(hook) or is_of_a_style(hook)]:
                del table[key]
        if is_unit(copy):
            copy.__class__ = type(copy).__bases__[-1]
    return True


def is_unit(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _states(model: Any) -> list[Any]:
    return list(dict.fromkeys(module._get_fsdp_state() for module in model.modules() if is_unit(module)))


def _groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)  # earlier releases have one group, or None
    return list(filter(None, [state._fsdp_param_group])) if groups is None else groups


_FUNCTIONAL = "_c10d_functional"


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def messages_so_far() -> int:
    """Return a count that every collective of this process raises."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):  # a backend that keeps no count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def communicates(op: Any) -> bool:
    if op.namespace == _FUNCTIONAL:
        return any(argument.name == "group_name" for argument in op._schema.arguments)
    return op.namespace == "c10d"


def writes(op: Any) -> bool:
    return hasattr(op, "_schema") and op._schema.is_mutable


def filled_by(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the tensors that a collective receives into, or None if it returns new ones."""
    if op.namespace == _FUNCTIONAL:
        return kwargs.get("out", args[0]) if op._schema.is_mutable else None
    return () if op.name() in ("c10d::send", "c10d::barrier", "c10d::monitored_barrier_") else args[0]


def finished(op: Any, filled: Any) -> Any:
    """Return what a collective returns that has filled these tensors already."""
    if op.namespace == _FUNCTIONAL:
        return filled
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(filled if isinstance(filled, (list, tuple)) else [filled])
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (None, work, (filled, work))[len(op._schema.returns)]


def is_distributed_tensor(cls: type) -> bool:
    """Is this a DTensor, or the result of a collective that has not been waited for?"""
    return cls.__module__.startswith("torch.distributed.")


def is_fsdps(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")


def flatten(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return the leaves of a pytree, and what makes a like pytree of other leaves."""
    leaves, form = tree_flatten(tree)
    return leaves, lambda others: tree_unflatten(others, form)


def module(name: str) -> Any:
    """Import a part of `torch.distributed`. They take a second, which a step on one GPU does not pay."""
    return importlib.import_module(f"torch.distributed.{name}")


_FIRST_GROUP_NAMES = itertools.count(10**12, 10**7)  # groups are named by number, for the whole process


class FakeWorld:
    """The process groups of one rank of a job that does not exist."""

    def __init__(self, size: int, rank: int) -> None:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
        c10d: Any = dist.distributed_c10d
        self.key = next(_FIRST_GROUP_NAMES)
        # torch's own class, with attributes where its properties lead to the job's globals.
        names = [name for name, member in vars(c10d._World).items() if isinstance(member, property)]
        self._state = type("World", (c10d._World,), dict.fromkeys(names))()
        vars(self._state).update({name: {} for name in names}, default_pg=None, group_count=self.key + 1)
        vars(self._state)["comms"] = []
        with self.entered():
            group, _ = c10d._new_process_group_helper(
                size, rank, [], "fake", dist.HashStore(), str(self.key), timeout=c10d.default_pg_timeout
            )
        self._state.default_pg, self._state.pg_group_ranks[group] = group, {i: i for i in range(size)}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the calling thread's job. Other threads keep the process's own, if it has one."""
        c10d: Any = dist.distributed_c10d
        real, ours, thread = c10d._world, self._state, threading.get_ident()

        class ByThread:
            def __getattr__(self, name: str) -> Any:
                return getattr(ours if threading.get_ident() == thread else real, name)

            def __setattr__(self, name: str, value: Any) -> None:
                setattr(ours if threading.get_ident() == thread else real, name, value)

        for group, name in ours.pg_names.items():  # `destroy_process_group` unregisters all groups
            c10d._unregister_process_group(name)
            c10d._register_process_group(name, group)
        c10d._world = ByThread()
        try:
            yield
        finally:
            c10d._world = real

    def claim(self, mesh: Any) -> None:
        """Make a mesh unequal to those of other jobs and ranks, since DTensor's caches go by equality."""
        mesh._thread_id, mesh._hash = self.key, None


def process_group(args: Any) -> Any:
    """Return the group among the arguments of a `c10d` operation."""
    return dist.ProcessGroup.unbox(next(item for item in args if isinstance(item, torch.ScriptObject)))


def local_part(tensor: Any) -> Any:
    """Return what this rank holds of a DTensor, and anything else as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def is_dtensor(item: Any) -> bool:
    return type(item).__name__ == "DTensor"


def distributed_like(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """Return `local` as this rank's part of a tensor that is spread like `tensor`."""
    return type(tensor)(local, tensor._spec, requires_grad=False) if is_dtensor(tensor) else local


def spread_of(tensor: Any) -> tuple[type, Any] | None:
    """Return what `new_dtensor` needs, besides the local part, to make the like of a DTensor."""
    return (type(tensor), tensor._spec) if is_dtensor(tensor) else None


def is_setting(item: Any) -> bool:
    """Say whether an object only tells how tensors are spread."""
    return any(cls.__name__ in ("DeviceMesh", "Placement", "ProcessGroup") for cls in type(item).__mro__)


def new_dtensor(cls: type, local: torch.Tensor, spec: Any) -> Any:
    """Allocate a DTensor that is routed like the stand-in inside it."""
    with untraced():
        meta, device = spec.tensor_meta, local.device
    tensor = make_wrapper(cls, meta.shape, meta.stride, 0, local.dtype, device)
    tensor._local_tensor, tensor._spec = local, spec
    return tensor


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Unlike `untraced`, this leaves tensor subclasses at work."""
    return _disable_current_modes()


def fsdp_groups(model: nn.Module) -> list[Any]:
    """Return the groups of parameters that FSDP2 gathers together."""
    return [group for state in _states(model) for group in _groups(state)]


def swap_shards(group: Any, convert: Callable[[Any], Any], padded: Callable[[Any], Any]) -> None:
    """Replace a group's parameters by `convert` of them. `padded` gives the flat data behind a new one."""
    for each in group.fsdp_params:
        each.sharded_param = convert(each.sharded_param)
        each._sharded_param_data = padded(each.sharded_param)
    group._reset_sharded_params = True


@contextlib.contextmanager
def without_gradient_sync(root: Any) -> Iterator[None]:
    switch = root.set_requires_gradient_sync if is_unit(root) else bool
    switch(False)
    try:
        yield
    finally:
        switch(True)


def forget_fsdp(module: nn.Module, cls: type) -> None:
    """Undo what `fully_shard` does outside a module's attributes."""
    module.__class__ = cls
    importlib.import_module("torch.distributed._composable_state")._module_state_mapping.pop(module, None)


def patch_points() -> dict[str, tuple[Any, str]]:
    """Return the owner and the name of each function that a capture wraps."""
    fsdp, tensor = "fsdp._fully_shard._fsdp_", module("tensor")
    group, propagator = module(f"{fsdp}param_group"), module("tensor._sharding_prop").ShardingPropagator
    return {
        "mesh": (tensor.DeviceMesh, "__init__"),
        "submesh": (tensor.DeviceMesh, "__getitem__"),
        "new": (tensor.DTensor, "__new__"),
        "from_local": (tensor.DTensor, "from_local"),
        "propagate": (propagator, "propagate_op_sharding_non_cached"),
        "global_shape": (propagator, "_propagate_tensor_meta_non_cached"),
        "defer_wait": (module("_functional_collectives"), "_maybe_wrap_tensor"),
        "device": (module("fsdp._fully_shard._fully_shard"), "_get_device_from_mesh"),
        "chunk": (module(f"{fsdp}param"), "_chunk_with_empty"),
        "alloc": (module(f"{fsdp}param"), "alloc_storage"),
        "free": (module(f"{fsdp}param"), "free_storage"),
        "gather": (group.FSDPParamGroup, "unshard"),
        "copy_out": (group.FSDPParamGroup, "wait_for_unshard"),
        "reshard": (group.FSDPParamGroup, "reshard"),
        "after_backward": (group.FSDPParamGroup, "post_backward"),
        "reduce": (group, "foreach_reduce"),
        "end_backward": (module(f"{fsdp}state").FSDPState, "_root_post_backward_final_callback"),
    }


@contextlib.contextmanager
def loss_parallel() -> Iterator[None]:
    """Unlike torch's, it may lie inside the user's own, and around it."""
    handlers = module("tensor").DTensor._op_dispatcher._custom_op_handlers
    before = dict(handlers)
    module("tensor.parallel.loss")._enable_custom_loss_ops()
    try:
        yield
    finally:
        for op in handlers.keys() - before.keys():
            del handlers[op]
        handlers.update(before)


def fsdp1_patch_points() -> list[tuple[str, tuple[Any, str]]]:
    """Return what a capture wraps of FSDP1: a name, with the function's owner and its name there."""
    flat, runtime = module("fsdp._flat_param"), module("fsdp._runtime_utils")
    return [
        ("alloc", (flat, "_alloc_storage")),
        ("free", (flat, "_free_storage")),
        ("free_whole", (torch.storage.TypedStorage, "_resize_")),
        ("same_storage", (flat, "_same_storage")),
        ("has_size", (flat, "_same_storage_size")),
        ("is_allocated", (flat, "_storage_size_allocated")),
        ("has_data", (flat, "_data_ptr_allocated")),
        ("compare_ranks", (module("fsdp._exec_order_utils")._ExecOrderData, "_check_order")),
        *(("record_stream", (owner, "_no_dispatch_record_stream")) for owner in (flat, runtime)),
        ("start", (runtime, "_lazy_init")),
        ("gather", (runtime, "_unshard")),
        ("reduce", (runtime, "_post_backward_hook")),
        ("end_backward", (runtime, "_post_backward_final_callback")),
    ]


def fsdp1_handles(root: Any) -> list[tuple[nn.Module, Any]]:
    """Return each module that FSDP1 wraps and that has parameters, with the handle of its flat one."""
    return [(each.module, each._handle) for each in root.fsdp_modules(root) if each._handle]


def unwrapped(path: str) -> str:
    """Return a module's path as it was before FSDP1 wrapped it."""
    return path.replace("._fsdp_wrapped_module", "")
