"""Private APIs of process groups, DDP and FSDP2."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fxmem._torch.rewrite import FORWARD_HOOKS, PARAMETERS

_STATE_PREFIX = "__composable_api_state_key"


def ddp_settings() -> dict[str, Any] | None:
    """Return the settings of the DistributedDataParallel whose forward is running, by fxmem.DDP's names."""
    ddp: Any = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return ddp and {
        "world_size": ddp.process_group.size(),
        "bucket_cap_mb": None if ddp.bucket_bytes_cap_default else ddp.bucket_bytes_cap / 2**20,
        "gradient_as_bucket_view": ddp.gradient_as_bucket_view,
        "find_unused_parameters": ddp.find_unused_parameters or ddp.static_graph,
        "no_sync": not ddp.require_backward_grad_sync,
    }


def fsdp_settings(model: nn.Module) -> dict[str, Any] | None:
    """Return how `fully_shard` was called on a model, by fxmem.FSDP's names. The last unit stands for all."""
    states = _states(model)
    held = [(state, group) for state in states for group in _groups(state)]
    if not held:
        return None
    state, group = held[-1]
    paths = {id(module): path for path, module in model.named_modules()}
    units = [[paths[id(module)] for module in each._modules if paths.get(id(module))] for each in states]
    world_size, after = group.mesh_info.shard_mesh_size, group.post_forward_mesh_info
    reshards = after is not None and (after.shard_mesh_size == world_size or after.shard_mesh_size)
    return {
        "world_size": world_size,
        "reshard_after_forward": None if getattr(state, "_auto_reshard_after_forward", False) else reshards,
        "mp_policy": state._mp_policy,
        "units": [unit[0] if len(unit) == 1 else unit for unit in units if unit],
        "no_sync": not group.reduce_grads,
    }


def unshard(twin: nn.Module, model: nn.Module) -> bool:
    """Give a structural copy whole weights with no data, and no trace of FSDP. Say whether it had any."""
    states = _states(model)
    if not states:
        return False
    twins = {id(module): other for module, other in zip(model.modules(), twin.modules(), strict=True)}
    for module in twins.values():
        attributes = vars(module)
        attributes[PARAMETERS] = dict(attributes[PARAMETERS])
        for key in [key for key in attributes if key.startswith(_STATE_PREFIX)]:
            del attributes[key]
        for table in (attributes[key] for key in FORWARD_HOOKS):
            for key in [key for key, hook in table.items() if is_fsdps(hook)]:
                del table[key]
        if _is_unit(module):
            module.__class__ = type(module).__bases__[-1]
    for parameter in (p for state in states for group in _groups(state) for p in group.fsdp_params):
        shard, where = parameter.sharded_param, parameter._module_info
        whole = nn.Parameter(torch.empty(shard.shape, dtype=shard.dtype, device="meta"), shard.requires_grad)
        owners = (where.module, *where.shared_modules), (where.param_name, *where.shared_param_names)
        for module, name in zip(*owners, strict=True):
            if id(module) in twins:
                vars(twins[id(module)])[PARAMETERS][name] = whole
    return True


def _is_unit(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _states(model: Any) -> list[Any]:
    return list(dict.fromkeys(module._get_fsdp_state() for module in model.modules() if _is_unit(module)))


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


def after_backward(function: Callable[[], None]) -> None:
    """Have the running backward call `function` when it is done."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def accumulation_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], None]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def interleave(tensors: Sequence[torch.Tensor], ranks: int, out: torch.Tensor) -> None:
    """Write into each row of `out` one rank's part of all `tensors`, padded along their first dimension."""
    torch._chunk_cat(list(tensors), 0, ranks, out=out)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Map over the tensors that FSDP2 casts, which include those in dataclasses."""
    return importlib.import_module("torch.distributed.utils")._apply_to_tensors(function, tree)


def flatten(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return the leaves of a pytree, and what makes a like pytree of other leaves."""
    leaves, form = tree_flatten(tree)
    return leaves, lambda others: tree_unflatten(others, form)
