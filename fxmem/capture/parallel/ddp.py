"""What `DistributedDataParallel` allocates.

Sources: torch/nn/parallel/distributed.py, and reducer.cpp and comm.cpp in torch/csrc/distributed/c10d.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import nn

from fxmem._torch import distributed as private
from fxmem._utils.units import MIB
from fxmem.capture.parallel.rank import Rank
from fxmem.graph import Category
from fxmem.parallel import DDP

_FIRST_BUCKET, _BUCKET = MIB, 25 * MIB  # unless `bucket_cap_mb` sets both
_BROADCAST_BUCKET, _BROADCASTS_AT_ONCE = 250 * MIB, 2
_UNLIMITED = 2**63


def buckets_of(tensors: Iterable[torch.Tensor], first: float, later: float) -> list[list[torch.Tensor]]:
    """Group tensors by dtype, in order. The tensor that takes a bucket to its limit is its last."""
    buckets: list[list[torch.Tensor]] = []
    filling: dict[torch.dtype, tuple[list[torch.Tensor], float]] = {}  # with the room that is left
    for tensor in tensors:
        bucket, room = filling.get(tensor.dtype, ([], first))
        if not bucket:
            buckets.append(bucket)
        bucket.append(tensor)
        room -= tensor.numel() * tensor.element_size()
        filling[tensor.dtype] = (bucket, room) if room > 0 else ([], later)
    return buckets


class DDPLayout:
    syncs_micro_batches: ClassVar[bool] = False
    shards_weights: ClassVar[bool] = False

    def __init__(self, settings: DDP) -> None:
        self._settings = settings

    @staticmethod
    def of_live(model: nn.Module) -> DDP | None:
        return DDP(**settings) if (settings := private.ddp_settings()) else None

    def boundaries(self, model: nn.Module) -> set[str]:
        return set()

    def compute_dtype(self) -> None:
        return None

    def apply(self, model: nn.Module, recorder: Any, warnings: list[str]) -> Rank:
        return ReplicatedRank(model, self._settings, recorder, warnings)

    def setup_lines(self, model: nn.Module) -> list[str]:
        return [
            "model.to(torch.accelerator.current_accelerator(True))",
            "model = nn.parallel.DistributedDataParallel(model)",
        ]


class ReplicatedRank(Rank):
    """Holds the whole model, and buckets with room for all its gradients."""

    def __init__(self, model: nn.Module, options: DDP, recorder: Any, warnings: list[str]) -> None:
        super().__init__(recorder, warnings)
        self._options = options
        self._names = {p: name for name, p in model.named_parameters() if p.requires_grad}
        self._views: dict[torch.Tensor, torch.Tensor] = {}  # each parameter's place in its bucket
        self._ready: dict[torch.Tensor, None] = {}  # in the order in which backward finishes gradients
        self._reduces = self._broadcasts = True
        self._rebuilds = not options.find_unused_parameters
        cap = options.bucket_cap_mb
        self._limits = (_FIRST_BUCKET, _BUCKET) if cap is None else (cap * MIB, cap * MIB)

        self._broadcast([*model.parameters(), *model.buffers()])
        limits = (_UNLIMITED, _UNLIMITED) if self._rebuilds else self._limits
        self._allocate(buckets_of(self._names, *limits)[::-1])
        for parameter in self._names:
            parameter.register_post_accumulate_grad_hook(self._gradient_is_ready)
        model.register_forward_pre_hook(self._before_forward, prepend=True)
        if options.find_unused_parameters:
            model.register_forward_hook(_copy_outputs)

    def methods(self) -> dict[str, Any]:
        return {"no_sync": self.no_sync}

    def end_step(self) -> None:
        """Rebuild the buckets, once, in the order in which the gradients came."""
        if not (self._rebuilds and self._ready):
            return
        self._rebuilds = False
        unused = [parameter for parameter in self._names if parameter not in self._ready]
        if unused:
            self.warnings.append(
                f"{len(unused)} of the trainable parameters, {self._names[unused[0]]} first, get no "
                "gradient. DDP raises for that unless you freeze them or pass find_unused_parameters=True, "
                "which also copies the outputs."
            )
        self._allocate(buckets_of([*self._ready, *unused], *self._limits))

    @torch.no_grad()
    def _allocate(self, buckets: list[list[torch.Tensor]]) -> None:
        self._views.clear()
        for members in buckets:
            bucket = members[0].new_empty(sum(parameter.numel() for parameter in members))
            self._label(bucket)
            offset = 0
            for parameter in members:
                self._views[parameter] = bucket.narrow(0, offset, parameter.numel()).view(parameter.shape)
                offset += parameter.numel()
                if parameter.grad is not None and self._options.gradient_as_bucket_view:
                    self._copy_to_bucket(parameter)

    def _label(self, bucket: torch.Tensor) -> None:
        self.label(bucket, Category.GRADIENTS, "DDP's bucket of gradients", "")

    @torch.no_grad()
    def _broadcast(self, tensors: list[torch.Tensor]) -> None:
        under_way: deque[torch.Tensor] = deque()
        for members in buckets_of(tensors, _BROADCAST_BUCKET, _BROADCAST_BUCKET):
            if len(under_way) == _BROADCASTS_AT_ONCE:
                under_way.popleft()
            flat = members[0]
            if len(members) > 1:
                flat = flat.new_empty(sum(tensor.numel() for tensor in members))
                self.label(flat, Category.TEMPORARIES, "DDP's broadcast", None)
            under_way.append(flat)

    def _before_forward(self, model: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():
            self.end_step()
        if self._broadcasts:
            self._broadcast(list(model.buffers()))
        self._reduces = self._broadcasts = self.syncs and torch.is_grad_enabled()

    def _gradient_is_ready(self, parameter: torch.Tensor) -> None:
        if self._reduces:
            self._ready[parameter] = None
            self._copy_to_bucket(parameter)
        self._label(self._views[parameter])  # capture has just named `.grad`, which may be this view

    @torch.no_grad()
    def _copy_to_bucket(self, parameter: torch.Tensor) -> None:
        view, gradient = self._views[parameter], parameter.grad
        if gradient is not None and self.storage_of(gradient) is not self.storage_of(view):
            view.copy_(gradient)
            if self._options.gradient_as_bucket_view:
                parameter.grad = view


def _copy_outputs(model: nn.Module, args: Any, output: Any) -> Any:
    leaves, rebuilt = private.flatten(output)
    copies = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    pairs = zip(leaves, copies, strict=True)
    return rebuilt([leaf if getattr(leaf, "grad_fn", None) is None else copy for leaf, copy in pairs])
