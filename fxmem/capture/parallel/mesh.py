"""One rank of a `Mesh`: torch's own parallelisms, applied in torchtitan's order."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, ClassVar

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem._torch import distributed as private
from fxmem._utils.pytree import map_leaves
from fxmem.capture.parallel import fsdp, tensor
from fxmem.capture.parallel.ddp import DDPLayout
from fxmem.capture.parallel.fsdp_units import describe_units, find_ignored, find_units
from fxmem.capture.parallel.job import Job, unrecorded
from fxmem.capture.parallel.limits import sequence_length, why_impossible
from fxmem.capture.parallel.live import live_mesh
from fxmem.capture.parallel.pipeline import Stage
from fxmem.capture.parallel.rank import Rank
from fxmem.capture.sandbox.swap import Role
from fxmem.capture.tensors.quantized import is_quantized
from fxmem.capture.tensors.standin import StandIn, stand_in
from fxmem.errors import InputError
from fxmem.graph import Category
from fxmem.parallel import DDP, FSDP, Mesh

_NOT_ELEMENT_WISE = ("Adafactor", "LBFGS", "Muon")  # these combine elements from different shards


class MeshLayout:
    syncs_micro_batches: ClassVar[bool] = True  # or every rank would hold whole gradients
    shards_weights: ClassVar[bool] = True

    def __init__(self, settings: FSDP | Mesh) -> None:
        self._mesh = settings.mesh if isinstance(settings, FSDP) else settings
        self._shards = isinstance(settings, FSDP) or self._mesh.is_sharded

    @staticmethod
    def of_live(model: nn.Module) -> FSDP | Mesh | None:
        return live_mesh(model)

    def boundaries(self, model: nn.Module) -> set[str]:
        if self._mesh.pipeline > 1:
            raise InputError("fxmem plans no budget for a pipeline. Analyse the result of transform(model).")
        return set(find_units(model, self._mesh)) if self._shards else set()

    def compute_dtype(self) -> torch.dtype | None:
        policy = self._mesh.mp_policy
        return None if policy is None else policy.param_dtype

    def apply(self, model: nn.Module, recorder: Any, warnings: list[str]) -> Rank:
        mesh = self._mesh
        if not self._shards and mesh.replicate == mesh.world_size > 1:
            return DDPLayout(DDP(mesh.replicate)).apply(model, recorder, warnings)
        return MeshRank(model, mesh, self._shards, recorder, warnings)

    def setup_lines(self, model: nn.Module) -> list[str]:
        paths = list(find_units(model, self._mesh))
        parents = list(dict.fromkeys(re.sub(r"\.?[^.]+$", "", path) for path in paths))
        members = [
            f"{p}.{name}".lstrip(".") for p in parents for name, _ in model.get_submodule(p).named_children()
        ]
        lines = [f"for path in {paths!r}:", "    fsdp.fully_shard(model.get_submodule(path))"] * bool(paths)
        if len(parents) == 1 and members == paths:
            lines = [
                f"for block in model.get_submodule({parents[0]!r}).children():",
                "    fsdp.fully_shard(block)",
            ]
        return [*lines, "fsdp.fully_shard(model)"]


class MeshRank(Rank):
    """The weights are split on the meta device, as in a large job, and only this rank's part is loaded."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, shards: bool, recorder: Any, warnings: list[str]
    ) -> None:
        super().__init__(recorder, warnings)
        if mesh.context > 1 and self.on_cpu:
            raise InputError("torch has no context parallelism on the CPU. Name a GPU as device=.")
        self._model, self._mesh, self._shards = model, mesh, shards
        self._paths = {module: path for path, module in model.named_modules()}
        self._job = Job(recorder, mesh.world_size, mesh.rank or 0)
        self._root = model
        self._replaced: dict[torch.Tensor, torch.Tensor] = {}  # parameters, to this rank's parts of them
        self._ignored: set[Any] = set()  # the meta parameters that FSDP leaves alone

    def set_up(self, loop: Any) -> None:
        model, mesh, job = self._model, self._mesh, self._job
        if reason := why_impossible(model, mesh, loop.example_input):
            raise InputError(reason)
        units, ignored = find_units(model, mesh) if self._shards else {}, find_ignored(model, mesh)
        if self._shards:
            how = "" if mesh.units is not None else " Pass units= if you shard other modules."
            self.warnings.append(f"fully_shard is taken to be called on {describe_units(model, units)}.{how}")
        if mesh.context > 1:
            loop.example_input, loop.target = self._split_context((loop.example_input, loop.target))
        sharing = mesh.shard * mesh.context
        kept = ["shard"] * (self._shards or mesh.world_size == 1)
        dense = job.mesh(
            *kept, pipeline=mesh.pipeline, replicate=mesh.replicate, shard=sharing, tensor=mesh.tensor
        )
        stage = Stage(self, loop, mesh) if mesh.pipeline > 1 else None
        places = self._to_meta(ignored)
        self.recorder.busy = True
        with unrecorded():
            if mesh.tensor > 1:
                tensor.parallelize(model, dense["tensor"], mesh)
                _tie_again(places)
            self._ignored = {
                p for name, p in model.named_parameters(remove_duplicate=False) if name in ignored
            }
            if stage is not None:
                self._root = stage
                stage.keep_blocks()
            if self._shards:
                self._shard(units, dense)
        self._load(places, loop.sandbox.roles)
        self.recorder.busy = False
        if stage is not None:
            self.schedule = stage.connect(dense.get_group("pipeline"))
        if mesh.loss_parallel and mesh.tensor > 1:
            self.recorder.exits.enter_context(private.loss_parallel())

    def _shard(self, units: dict[str, str], dense: Any) -> None:
        mesh, modules = self._mesh, dict(self._model.named_modules())
        data = ("replicate", "shard") if mesh.replicate > 1 else "shard"
        groups: dict[str, list[nn.Module]] = defaultdict(list)
        for path in filter(modules.__contains__, units):
            groups[units[path]].append(modules[path])
        ranks, inner_first = dense[data], sorted(groups, key=lambda path: -path.count("."))
        calls = [*((groups[path], ranks) for path in inner_first), ([self._root], ranks)]
        if mesh.expert > 1:
            sharing = mesh.shard * mesh.context * mesh.tensor // mesh.expert
            sparse = self._job.mesh(
                "shard", pipeline=mesh.pipeline, replicate=mesh.replicate, shard=sharing, expert=mesh.expert
            )
            alike = 1 if mesh.sequence_parallel else mesh.tensor  # ranks that come with the same tokens
            tokens = self._job.mesh("tensor", others=mesh.world_size // alike, tensor=alike)["tensor"]
            calls[:0] = [
                ([each], sparse[data])
                for each in tensor.spread_experts(self._model, sparse["expert"], tokens)
            ]
        fsdp.shard(self._job, self._root, calls, mesh, self._ignored)

    def _to_meta(self, ignored: set[str]) -> dict[Any, list[tuple[dict[str, Any], str]]]:
        """Put a meta parameter in the place of each stand-in. Return where each of those was."""
        places: dict[Any, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        refused: dict[str, str] = {}
        packed = []
        for module, path in self._paths.items():
            table = dispatch.own_tensors(module)[0]
            for name, old in table.items():
                if old is not None and not (type(old) is StandIn and old.dim()):
                    refused.setdefault(
                        "is a scalar" if not old.dim() else f"is a {type(old).__name__}", f"{path}.{name}"
                    )
                elif old is not None and _stays_packed(old, f"{path}.{name}".lstrip(".") in ignored):
                    packed.append(f"{path}.{name}".lstrip("."))
                elif old is not None and self.storage_of(old).nbytes:
                    places[old].append((table, name))
                    if not old.is_contiguous():
                        refused.setdefault("is not contiguous", f"{path}.{name}")
        for fault, name in refused.items() if self._shards else ():
            self.warnings.append(
                f"{name.lstrip('.')} {fault}, which fully_shard refuses. The figures are for a model in "
                "which each parameter is a contiguous, plain tensor with a dimension."
            )
        if packed and self._shards:
            self.warnings.append(
                f"{len(packed)} quantized weights, {packed[0]} first, count whole on each rank. fully_shard "
                "must ignore 8-bit ones, and Accelerate shards 4-bit ones only with a floating "
                "bnb_4bit_quant_storage."
            )
        with unrecorded():
            for old, where in places.items():
                meta = nn.Parameter(torch.empty(old.shape, dtype=old.dtype, device="meta"), old.requires_grad)
                for table, name in where:
                    table[name] = meta
        return places

    def _load(self, places: dict[Any, list[tuple[dict[str, Any], str]]], roles: dict[int, Role]) -> None:
        """Turn the meta parameters, now this rank's parts, into stand-ins."""
        groups = private.fsdp_groups(self._root)
        fsdp.check_dtypes(groups, self._paths)
        made: dict[int, Any] = {}
        names: dict[int, str] = {}
        held = []
        for old, where in places.items():
            self.never_loaded(old)
            role = roles[id(old)]
            for table, name in where:
                if id(meta := table[name]) not in made:
                    held.append(meta)
                    new = made[id(meta)] = self._stand_in(meta, role)
                    setattr(new, dispatch.PARAMETER_FLAG, True)
                    if "quant_state" in vars(old):
                        new.quant_state = old.quant_state
                    if old.requires_grad:
                        self.recorder.loader.follow_gradient(new.requires_grad_(), role)
                    roles[id(new)], names[id(new)] = role, role.name
                    self._replaced.setdefault(old, new)
                table[name] = made[id(meta)]
        for group in groups:
            private.swap_shards(group, lambda meta: made[id(meta)], self._padded)
        if groups:
            fsdp.Labels(self._job, self, names, self._paths)

    def _stand_in(self, meta: Any, role: Role) -> Any:
        """FSDP pads a shard to the size of the first rank's. Tensor parallelism only takes a view."""
        with unrecorded():
            local = private.local_part(meta).detach()
            size = local.untyped_storage().nbytes() // local.itemsize if self._shards else local.numel()
            room = torch.empty(size, dtype=local.dtype, device="meta")
            view = room[: local.numel()].view(local.shape)
        name = f"shard of {role.name}" if private.is_dtensor(meta) else role.name
        offloads = self._mesh.cpu_offload and meta not in self._ignored
        role = Role(
            role.category, name, role.module, on_host=offloads and role.category is Category.PARAMETERS
        )
        allocation = self.recorder.handle_of(self.recorder.loader.load(room, role, None)).allocation
        return private.distributed_like(meta, stand_in(allocation, view))

    def _padded(self, parameter: Any) -> torch.Tensor:
        allocation = self.recorder.handle_of(private.local_part(parameter)).allocation
        return stand_in(allocation, allocation.storage.value)

    def _split_context(self, data: Any) -> Any:
        """Take this rank's part of each sequence, and let attention go round the ring."""
        mesh, length = self._mesh, sequence_length(data)
        assert length is not None

        def part(leaf: Any, path: str) -> Any:
            if not isinstance(leaf, torch.Tensor) or leaf.shape[1:2] != (length,):
                return leaf
            if "attention_mask" in path:  # ring attention is causal and takes none; Accelerate drops it too
                return None
            return leaf[:, : length // mesh.context].contiguous()

        outer = mesh.world_size // (mesh.context * mesh.tensor)
        ranks = self._job.mesh(outer=outer, context=mesh.context, tensor=mesh.tensor)["context"]
        with unrecorded():  # it insists on a buffer to split
            context = private.module("tensor.experimental").context_parallel
            ring = context(ranks, buffers=[torch.empty(2 * mesh.context)], buffer_seq_dims=[0])
            ring.__enter__()
            # Told of an error, torch 2.11 would leave its patch of attention in the process.
            self.recorder.exits.callback(ring.__exit__, None, None, None)
        return map_leaves(part, data, "")

    def end_step(self) -> None:
        calls = (str(op.target) for op in self.recorder.tracker.operations)
        if self._mesh.context > 1 and not any("_scaled_dot_product" in name for name in calls):
            raise InputError(
                f"context={self._mesh.context} needs a fused kernel of F.scaled_dot_product_attention, "
                "and the model calls none."
            )

    def no_sync(self) -> Any:
        return private.without_gradient_sync(self._root)

    def adopt(self, optimizer: Any) -> None:
        kind = type(optimizer)
        if kind.__name__ in _NOT_ELEMENT_WISE or not kind.__module__.startswith("torch.optim."):
            self.warnings.append(
                f"{kind.__name__} is counted as updating each shard by itself. What it gathers from other "
                "ranks comes on top."
            )
        state = getattr(optimizer, "state", {})
        for group in getattr(optimizer, "param_groups", ()):
            for index, old in enumerate(group["params"]):
                new = group["params"][index] = self._replaced.get(old, old)
                if new is not old and old in state:  # its first step makes the state again, as shards
                    for item in state.pop(old).values():
                        if type(item) is StandIn:
                            self.never_loaded(item)


def _stays_packed(weight: torch.Tensor, is_ignored: bool) -> bool:
    """A 4-bit layer finds its scales again for a gathered weight. An 8-bit one fails."""
    return is_quantized(weight) and (is_ignored or "quant_state" not in vars(weight))


def _tie_again(places: dict[Any, list[tuple[dict[str, Any], str]]]) -> None:
    """A style gives each module a weight of its own. Those that were one, and are split alike, are one."""
    for (table, name), *others in places.values():
        for other, key in others:
            if getattr(other[key], "placements", None) == getattr(table[name], "placements", None):
                other[key] = table[name]
