"""A mesh's memory and time, scaled from a capture on one GPU. It only chooses what to capture."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from fxmem.analysis.communication import Links, split_seconds
from fxmem.analysis.timeline import Timeline
from fxmem.capture.blocks import find_blocks
from fxmem.capture.parallel import tensor
from fxmem.graph import Category, Collective, Phase, Storage
from fxmem.parallel import Mesh
from fxmem.step import Step

_KEPT = (Category.PARAMETERS, Category.OPTIMIZER)


def _bytes(storages: Iterable[Storage], *categories: Category) -> int:
    return sum(each.nbytes for each in storages if each.category in categories)


class Arithmetic:
    """Memory errs low, so that what it rules out does not fit: buffers and the allocator are left out."""

    def __init__(self, step: Step, template: Mesh, timeline: Timeline, recomputes: bool) -> None:
        assert step.card is not None
        options, blocks = step.options, find_blocks(step.model)
        self._blocks, self._recomputes, self._trains = max(len(blocks), 1), recomputes, options.training
        self._styles = {} if template.parallelize else tensor.tensor_plan(step.model, template)
        inner = tuple(f"{block}." for block in blocks)
        self._layers = {path: style for path, style in self._styles.items() if path.startswith(inner)}
        self._parents = {path.rpartition(".")[0] for path in self._layers} - set(blocks)
        self._template = template
        narrow = (template.mp_policy and template.mp_policy.param_dtype) or options.autocast
        operations = [op for op in timeline.operations if op.target is not None]

        def size(storage: Storage) -> float:
            return storage.nbytes / (2 if narrow and storage.value.dtype is torch.float32 else 1)

        levels, placed = timeline.bytes_at, enumerate(timeline.operations)
        updating = [at for at, op in placed if op.target is not None and op.phase is Phase.OPTIMIZER]
        in_update = timeline.live_at(max(updating, key=levels.__getitem__)) if updating else []
        self._update_bytes = _bytes(in_update, *_KEPT, Category.GRADIENTS, Category.TEMPORARIES)
        held = timeline.activation_bytes_at
        alive = timeline.live_at(held.index(max(held))) if held else []
        self._kept_bytes = _bytes(alive, *_KEPT)
        self._weights = sum(size(each) for each in alive if each.category is Category.PARAMETERS)
        trained = [p for p in step.model.parameters() if p.requires_grad and options.training]
        self._trained = sum(p.numel() * (options.dtype or p.dtype).itemsize for p in trained)
        spread = tensor.expand(step.model, tensor.own_plan(step.model, "ep_plan"))
        counts = [(name in spread, p.numel()) for name, p in step.model.named_parameters()]
        self._experts = sum(count for is_expert, count in counts if is_expert) / sum(n for _, n in counts)

        # Autocast's copies of the weights are no activations under FSDP.
        casts = (op for op in operations if all(each.category is Category.PARAMETERS for each in op.reads))
        copies = {storage for op in casts if op.reads for storage in op.allocates}
        self._activations, self._seconds = [0.0, 0.0], [0.0, 0.0]  # whole, and split by tensor parallelism
        for each in alive:
            if each.category is Category.ACTIVATIONS and each not in copies:
                self._activations[self._is_split(each.site.module, output=True)] += size(each)
        seconds, self._update, passes = split_seconds(timeline.recording, step.card)
        for op, time in zip(operations, seconds, strict=True):
            self._seconds[self._is_split(op.site.module)] += time / passes
        forward = (op for op in operations if op.phase is Phase.FORWARD and op.site.module in blocks)
        self._hidden = max((size(each) for op in forward for each in op.allocates), default=0)
        self._turns = (step.trainer or options).accumulation

    def _is_split(self, module: str | None, output: bool = False) -> bool:
        path, template = module or "", self._template
        if template.parallelize or template.sequence_parallel:
            return True
        if path in self._styles:
            return not output or self._styles[path] not in tensor.ROWWISE
        while path and path not in self._parents:
            path = path.rpartition(".")[0]
        return bool(path) or (template.loss_parallel and not module)

    def least_bytes(self, mesh: Mesh) -> float:
        parts, sharing = mesh.tensor * mesh.pipeline, mesh.shard * mesh.context
        on_gpu = (not mesh.cpu_offload) / (parts * sharing)
        whole, split = self._activations
        activations = (whole + split / mesh.tensor) / mesh.context
        gathered = self._weights / parts if sharing > 1 and mesh.expert == 1 else 0
        if mesh.pipeline > 1:  # the first stage holds a micro-batch for each stage, of its share of blocks
            activations /= mesh.micro_batches or mesh.pipeline
        if mesh.reshard_after_forward is not False and (mesh.pipeline == 1 or mesh.reshard_after_forward):
            gathered = 0
        buckets = self._trained if _is_ddp(mesh) else 0
        return buckets + max(self._update_bytes * on_gpu, self._kept_bytes * on_gpu + gathered + activations)

    def seconds(self, mesh: Mesh, links: Links) -> float:
        whole, split = self._seconds
        compute = (whole + split / mesh.tensor) / (mesh.context * mesh.pipeline)
        update = self._update * mesh.replicate / mesh.world_size
        exchanges = [*self._exchanges(mesh), *self.unrecorded(mesh)]
        return links.step_seconds(mesh, compute, update, exchanges, self._turns)[0]

    def unrecorded(self, mesh: Mesh) -> list[Collective]:
        """DDP's all-reduce is in place, so a capture has no operation for it."""
        return [Collective("all_reduce", self._trained, "replicate", mesh.replicate)] * _is_ddp(mesh)

    def _exchanges(self, mesh: Mesh) -> Iterator[Collective]:
        blocks, sharing = max(self._blocks // mesh.pipeline, 1), mesh.shard * mesh.context
        share = (1 - self._experts + self._experts / mesh.expert) / (mesh.tensor * self._blocks)
        weights, trained = int(self._weights * share), int(self._trained * share)
        hidden, passes = int(self._hidden / mesh.context), 1 + self._trains + self._recomputes
        gathers = 1 + (self._trains and mesh.pipeline == 1)
        block = [Collective("all_gather", weights, "shard", sharing, mesh.tensor)] * gathers
        if self._trains and mesh.is_sharded:
            stride = sharing * mesh.tensor
            block.append(Collective("reduce_scatter", trained, "shard", sharing, mesh.tensor))
            block.append(Collective("all_reduce", trained // sharing, "replicate", mesh.replicate, stride))
        block += [Collective("all_gather", int(self._hidden), "context", mesh.context, mesh.tensor)] * passes
        block += [Collective("all_to_all", hidden, "expert", mesh.expert)] * 2 * passes
        reduced = max(len(self._layers) // self._blocks, 2 * passes)
        block += [Collective("all_reduce", hidden, "tensor", mesh.tensor)] * reduced
        yield from block * blocks


def _is_ddp(mesh: Mesh) -> bool:
    return mesh.replicate > 1 and not mesh.is_sharded
