"""Stage 3: every parameter is flattened and cut into shards, and so is its gradient.

Sources: runtime/zero/stage3.py and runtime/comm/coalesced_collectives.py of DeepSpeed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fxmem.capture.parallel.rank import REDUCE_STREAM
from fxmem.capture.parallel.zero.engine import NORM_DTYPE, EngineRank
from fxmem.capture.parallel.zero.fetching import Fetcher
from fxmem.graph import Category
from fxmem.parallel import ZeRO

_NORM_CHUNK = 250_000_000  # elements, under offloading


class ShardedWeightsRank(EngineRank):
    def __init__(self, model: nn.Module, options: ZeRO, recorder: Any, warnings: list[str]) -> None:
        super().__init__(model, options, recorder, warnings)
        self._fetcher = Fetcher(self)
        self._shards = self._fetcher.shard_sizes
        self._capacity = self.size("reduce_bucket_size")
        self._is_contiguous = self.is_on("contiguous_gradients", True)
        self._stream = REDUCE_STREAM * self.is_on("overlap_comm", True)
        self._members: list[list[nn.Parameter]] = []  # of each master
        self._trained: set[nn.Parameter] = set()
        self._waiting: list[nn.Parameter] = []
        self._waiting_size = 0

    def prepare(self, groups: list[tuple[dict[str, Any], list[nn.Parameter]]]) -> None:
        limit = self.size("sub_group_size")
        is_alias = self.dtype is torch.float32 and not (self.offloads or self.options.offload_param)
        for group, members in groups:
            part, size = [], 0
            for parameter in members:
                part.append(parameter)
                size += self._shards[parameter]
                if size >= limit or parameter is members[-1]:
                    self._members.append(part)
                    self.add_master(group, size, is_alias=is_alias)
                    part, size = [], 0
            self._trained.update(members)
        if self._is_contiguous:
            name = "ZeRO's bucket of gradients"
            self.held.append(self.buffer(self._capacity, self.wire_dtype, name, Category.GRADIENTS))
        size, name = sum(self._shards[p] for p in self._trained), "ZeRO's partition of the gradients"
        self.held.append(
            self.buffer(size, self.accumulation_dtype, name, Category.GRADIENTS, on_host=self.offloads)
        )

    def take_gradient(self, parameter: nn.Parameter) -> None:
        if parameter not in self._trained:
            return
        if self._waiting_size + parameter.numel() > self._capacity:
            self._reduce()
        self._waiting.append(parameter)
        self._waiting_size += parameter.numel()
        if self._is_contiguous and self._waiting_size <= self._capacity:
            parameter.grad = None

    def end_backward(self) -> None:
        self._reduce()
        self._fetcher.end_backward()

    def before_update(self) -> None:
        self._fetcher.release_all()
        if not self.offloads:
            self.buffer(
                max(self._shards[p] for p in self._trained), NORM_DTYPE, "a gradient in fp64, for its norm"
            )

    def gradient_of(self, index: int) -> torch.Tensor:
        size, name = self.masters[index][1].numel(), "ZeRO's flat partition of the gradients"
        is_view = len(self._members[index]) == 1
        flat = self.buffer(size, torch.float32 if is_view else self.accumulation_dtype, name).float()
        return self.label(flat, Category.GRADIENTS, name, "")

    def after_update(self) -> None:
        self._fetcher.gather_persistent()

    def _reduce(self) -> None:
        waiting, self._waiting, self._waiting_size = self._waiting, [], 0
        if not waiting:
            return
        wire, sizes = self.wire_dtype, [self._shards[parameter] for parameter in waiting]
        size, is_bucketed = sum(sizes) * self.ranks, waiting[0].grad is None

        def buffer(size: int, dtype: torch.dtype, name: str) -> torch.Tensor:
            return self.buffer(size, dtype, name, stream=self._stream)

        held: list[torch.Tensor | None] = []
        if self.is_on("reduce_scatter", True) or not is_bucketed:
            if wire is not self.dtype and not is_bucketed:
                held.append(buffer(size, wire, "gradients, cast to be reduced"))
            if len(waiting) > 1 or waiting[0].numel() != size:
                held.append(buffer(size, wire, "ZeRO's reduce-scatter buffer"))
            self.gloos_copy(size, wire)
        if self.accumulation_dtype is not wire:
            held = [buffer(sum(sizes), self.accumulation_dtype, "reduced gradients")]
        if self.offloads:
            held.append(
                None if self.on_cpu else buffer(max(sizes), self.accumulation_dtype, "a gradient's shard")
            )
            if self.is_last:
                buffer(min(max(sizes), _NORM_CHUNK), NORM_DTYPE, "a gradient in fp64, for its norm")
        for parameter in waiting:
            parameter.grad = None
