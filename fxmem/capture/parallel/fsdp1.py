"""One rank of the real `FullyShardedDataParallel`."""

from __future__ import annotations

import functools
import warnings as python_warnings
from typing import Any, ClassVar

import torch
from torch import nn

from fxmem._torch import distributed as private
from fxmem.capture.parallel.fsdp_units import describe_units, find_units
from fxmem.capture.parallel.job import Job, resize
from fxmem.capture.parallel.rank import GATHER_STREAM, REDUCE_STREAM, Rank
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.sandbox.swap import Role
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import InputError
from fxmem.graph import Category
from fxmem.parallel import FSDP1, Mesh


class FSDP1Layout:
    syncs_micro_batches: ClassVar[bool] = True
    shards_weights: ClassVar[bool] = True

    def __init__(self, settings: FSDP1) -> None:
        self._settings = settings

    @staticmethod
    def of_live(model: nn.Module) -> None:
        return None

    def boundaries(self, model: nn.Module) -> set[str]:
        raise InputError(
            "fxmem predicts FSDP1 but plans no regions for it, since it replaces the model's modules and "
            "parameters. Use the model's own gradient checkpointing, or FSDP2."
        )

    def compute_dtype(self) -> torch.dtype | None:
        return getattr(self._settings.mixed_precision, "param_dtype", None)

    def apply(self, model: nn.Module, recorder: Any, warnings: list[str]) -> Rank:
        return FlatRank(self._settings, recorder, warnings)

    def setup_lines(self, model: nn.Module) -> list[str]:
        return ["# Wrap the model in FullyShardedDataParallel, as before."]


class FlatRank(Rank):
    """Holds a shard of each unit's parameters, flattened into one."""

    def __init__(self, options: FSDP1, recorder: Any, warnings: list[str]) -> None:
        super().__init__(recorder, warnings)
        if options.cpu_offload and self.on_cpu:
            raise InputError("FSDP1's cpu_offload= needs a GPU as device=.")
        self._options, self._job = options, Job(recorder, options.world_size)
        self._paths: dict[Any, str] = {}  # of the unit of each of FSDP's handles
        self._root: Any = None
        patches: dict[str, Any] = {
            "alloc": lambda _, tensor, size: resize(recorder, tensor, size.numel()),
            "free": lambda _, tensor: resize(recorder, tensor, 0),
            "free_whole": lambda *_: None,  # the shard takes its place next
            "same_storage": lambda _, a, b: (
                recorder.handle_of(a).allocation is recorder.handle_of(b).allocation
            ),
            "has_size": lambda _, tensor, size: self.storage_of(tensor).nbytes == size * tensor.itemsize,
            "is_allocated": lambda _, tensor: self.storage_of(tensor).nbytes > 0,
            "has_data": lambda *_: True,
            "compare_ranks": lambda *_: None,
            "record_stream": lambda *_: None,
            "start": self._start,
            "gather": self._gather,
            "reduce": self._reduce,
            "end_backward": self.as_backward,
        }
        for name, point in private.fsdp1_patch_points():
            recorder.exits.enter_context(for_this_thread(*point, patches[name]))
        # FSDP tells a shard from the whole by their addresses.
        recorder.exits.enter_context(
            for_this_thread(StandIn, "data_ptr", lambda _, t: id(self.storage_of(t)))
        )

    def set_up(self, loop: Any) -> None:
        model, options, fsdp = loop.model, self._options, private.module("fsdp")
        paths, policy = {module: path for path, module in model.named_modules()}, options.auto_wrap_policy
        if policy is None:
            units = find_units(model, Mesh(units=options.units))
            policy = fsdp.wrap.CustomPolicy(lambda module: paths[module] in units)
            how = "" if options.units is not None else " Pass units= if you wrap other modules."
            self.warnings.append(f"FSDP is taken to wrap {describe_units(model, units)}.{how}")
        groups = None
        if options.sharding_strategy.startswith("HYBRID"):
            mesh = self._job.mesh(replicate=options.world_size // options.shard, shard=options.shard)
            groups = mesh.get_group("shard"), mesh.get_group("replicate")
        strategies = {each.name.lstrip("_"): each for each in fsdp.ShardingStrategy}
        for module, path in paths.items():
            state = getattr(getattr(module, "weight", None), "quant_state", None)
            if state is not None and not module.weight.is_floating_point():
                raise InputError(
                    f"FSDP1 cannot flatten the integers of {path}: set bnb_4bit_quant_storage to the "
                    "model's dtype."
                )
            if state is not None:
                hook = module.register_forward_pre_hook(functools.partial(_give_scales, state))
                self.recorder.exits.callback(hook.remove)
        wholes, tracker = list(model.parameters()), self.recorder.tracker
        storages, first = [self.storage_of(each) for each in wholes], len(tracker.operations)
        with python_warnings.catch_warnings():
            python_warnings.simplefilter("ignore")
            self._root = loop.model = fsdp.FullyShardedDataParallel(
                model,
                groups,
                strategies[options.sharding_strategy],
                fsdp.CPUOffload(options.cpu_offload),
                policy,
                options.backward_prefetch and fsdp.BackwardPrefetch[options.backward_prefetch],
                options.mixed_precision,
                device_id=wholes[0].device,
                forward_prefetch=options.forward_prefetch,
                use_orig_params=options.use_orig_params,
            )
        tracker.forget(first)  # it moves one unit at a time to the device
        for storage in storages:
            storage.nbytes = 0
        for module, handle in private.fsdp1_handles(self._root):
            path = self._paths[handle] = paths[module]
            role = Role(Category.PARAMETERS, f"shard of {path or 'the root'}", path)
            loop.sandbox.roles[id(handle.flat_param)] = role
            self.label(handle.flat_param, role.category, role.name, path)

    def no_sync(self) -> Any:
        return self._root.no_sync()

    def adopt(self, optimizer: Any) -> None:
        """One that was built before is built again, as it must be."""
        own, groups = dict.fromkeys(self._root.parameters()), getattr(optimizer, "param_groups", [])
        if any(parameter not in own for group in groups for parameter in group["params"]):
            optimizer.param_groups = [{**groups[0], "params": [p for p in own if p.requires_grad]}]
        for entry in getattr(optimizer, "state", {}).values():
            for item in entry.values():
                if type(item) is StandIn:
                    self.never_loaded(item)
        getattr(optimizer, "state", {}).clear()

    def _start(self, original: Any, *args: Any) -> None:
        with (
            self.allocations() as made,
            for_this_thread(torch.cuda, "is_available", lambda _: True),
            for_this_thread(StandIn, "pin_memory", lambda _, tensor: tensor),
        ):
            original(*args)
        for storage in (each for each in made if not each.counted):
            storage.category, storage.name = Category.GRADIENTS, "offloaded gradients"

    def _gather(self, original: Any, state: Any, handle: Any, *streams: Any) -> None:
        with self.allocations() as made:
            original(state, handle, *streams)
        self.label_unit(made, Category.PARAMETERS, "gathered weights", self._paths[handle], GATHER_STREAM)

    def _reduce(self, original: Any, state: Any, handle: Any, *args: Any) -> None:
        path = self._paths[handle]
        if handle.flat_param.grad is not None:
            self.label_unit(
                [self.storage_of(handle.flat_param.grad)], Category.GRADIENTS, "whole gradient", path
            )
        with self.allocations() as made:
            original(state, handle, *args)
        self.label_unit(made, Category.GRADIENTS, "sharded gradients", path, REDUCE_STREAM)


def _give_scales(state: Any, module: Any, _: Any) -> None:
    """The weight is now a view of the flat one. bitsandbytes would wrap it anew, which no stand-in can be."""
    module.weight.quant_state = state
