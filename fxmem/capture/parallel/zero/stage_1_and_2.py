"""Stages 1 and 2: every rank has the weights, and owns one stretch of each optimizer group, flattened.

The last rank's gradients come first, while most activations are alive, so it is the one that is followed.
What depends on a stretch's parameters has the size of the rank where it is largest.

Source: runtime/zero/stage_1_and_2.py of DeepSpeed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fxmem.capture.parallel.rank import REDUCE_STREAM
from fxmem.capture.parallel.zero.engine import NORM_DTYPE, EngineRank
from fxmem.errors import InputError
from fxmem.graph import Category
from fxmem.parallel import ZeRO

_ALIGNMENT = 2  # elements


class WholeWeightsRank(EngineRank):
    def __init__(self, model: nn.Module, options: ZeRO, recorder: Any, warnings: list[str]) -> None:
        super().__init__(model, options, recorder, warnings)
        self._capacity = self.size("reduce_bucket_size")
        self._overlaps = self.is_on("overlap_comm", False)
        self._is_contiguous = self.is_on("contiguous_gradients", True) or self.offloads
        self._is_wide = self.accumulation_dtype is not self.dtype  # summed in one fp32 partition
        if self._is_wide and (options.stage == 1 or self.accumulation_dtype is not torch.float32):
            raise InputError(
                f"fxmem does not model this data_types.grad_accum_dtype at stage {options.stage}."
            )
        self._slices: dict[nn.Parameter, dict[int, int]] = {}  # the elements that each rank owns of it
        self._touched = 0  # the elements of the parameters that a rank owns any of
        self._buckets: list[torch.Tensor] = []
        self._waiting: list[nn.Parameter] = []  # to be reduced together
        self._waiting_size = 0
        self._reduced: torch.Tensor | None = None  # this backward's gradients of those parameters
        self._sums: list[Any] = []  # what holds the step's gradients
        self._host_sums: list[torch.Tensor] = []
        self._leftovers: list[Any] = []  # until backward ends

    def prepare(self, groups: list[tuple[dict[str, Any], list[nn.Parameter]]]) -> None:
        touched = [0] * self.ranks
        for group, members in groups:
            size = -(-sum(p.numel() for p in members) // (_ALIGNMENT * self.ranks)) * _ALIGNMENT
            self.add_master(group, size)
            if self.offloads:
                name = "ZeRO's partition on its way back"
                self.held.append(self.buffer(size, self.dtype, name, Category.OPTIMIZER, on_host=True))
            dealt = range(self.ranks) if self.is_on("round_robin_gradients", False) else ()
            end = 0
            for parameter in [p for rank in dealt for p in members[rank :: self.ranks]] or members:
                start, end = end, end + parameter.numel()
                owners = range(start // size, -(-end // size)) if end > start else ()
                self._slices[parameter] = {r: min(end, (r + 1) * size) - max(start, r * size) for r in owners}
                for rank in owners:
                    touched[rank] += parameter.numel()
        self._touched = max(touched)
        for on_host in (True, False) if self.offloads else ():
            size, name = max(p.numel() for p in self._slices), "ZeRO's buffer for offloading gradients"
            self.held.append(self.buffer(size, self.dtype, name, Category.GRADIENTS, on_host=on_host))

    def take_gradient(self, parameter: nn.Parameter) -> None:
        if parameter not in self._slices:
            return
        if self._is_contiguous and not self._buckets:
            self._buckets = [
                self.buffer(self._capacity, self.dtype, "ZeRO's bucket of gradients", Category.GRADIENTS)
                for _ in range(1 + self._overlaps)
            ]
        if self.options.stage == 2 or (self._overlaps and self.is_last):
            self._enqueue(parameter)

    def end_backward(self) -> None:
        if self.options.stage == 1 and not self.is_last:
            return
        self._reduce()
        for parameter in self._slices if self.options.stage == 1 else ():
            self._enqueue(parameter)
        self._reduce()
        if self.offloads and self._is_wide and self.is_last:
            self._norm()
            self._sums.clear()
        if not (self._sums or self.offloads):
            own = (g for p, g in self._leftovers if self.ranks - 1 in self._slices[p])
            self._sums = [self._reduced] if self._is_contiguous else list(own)
        self._reduced, self._buckets, self._leftovers = None, [], []

    def before_update(self) -> None:
        if not self.offloads:
            self._norm()

    def gradient_of(self, index: int) -> torch.Tensor:
        size, name = self.masters[index][1].numel(), "ZeRO's flat partition of the gradients"
        if self._is_wide:
            return self._sums.pop(0)
        flat = self.buffer(size, self.dtype, name, Category.GRADIENTS).float()
        if index == len(self.masters) - 1:
            self._sums.clear()
        return self.label(flat, Category.GRADIENTS, name, "")

    def after_update(self) -> None:
        self._sums.clear()
        self.gloos_copy(max(master.numel() for _, master in self.masters) * self.ranks, self.dtype)

    def _norm(self) -> None:
        largest = max(size for slices in self._slices.values() for size in slices.values())
        self.buffer(largest, NORM_DTYPE, "a gradient in fp64, for its norm")

    def _enqueue(self, parameter: nn.Parameter) -> None:
        if parameter.grad is None:
            return
        if self._waiting_size + parameter.numel() > self._capacity:
            self._reduce()
        self._waiting.append(parameter)
        self._waiting_size += parameter.numel()
        if self._is_contiguous and parameter.numel() <= self._capacity:
            parameter.grad = None
        elif self.offloads:
            parameter.grad = parameter.grad.clone()

    def _reduce(self) -> None:
        waiting, self._waiting, self._waiting_size = self._waiting, [], 0
        if not waiting:
            return
        if self._is_wide and not self._sums:
            name = "ZeRO's fp32 partition of the gradients"
            self._sums = [self.buffer(m.numel(), m.dtype, name, Category.GRADIENTS) for _, m in self.masters]
        self._all_reduce(waiting)
        for parameter in waiting:
            is_own = self.ranks - 1 in self._slices[parameter]
            if self.offloads and not self._is_wide:
                self._offload(parameter)
            elif is_own and self._is_contiguous and self._reduced is None and not self._is_wide:
                name = "ZeRO's partition of the gradients"
                self._reduced = self.buffer(self._touched, self.dtype, name, Category.GRADIENTS)
            # One that is larger than the bucket still has memory of its own.
            if not is_own:
                stays = self.options.stage == 1 or (self._overlaps and not self._is_contiguous)
            else:
                stays = not self.is_last if self.offloads else self._is_wide or not self._is_contiguous
            self._leftovers += [(parameter, parameter.grad)] * stays
            parameter.grad = None

    def _all_reduce(self, waiting: list[nn.Parameter]) -> None:
        """Stretches of several owners are flattened into a new buffer, up to a bucket's size at a time."""
        runs: list[list[int]] = []  # of owner and size
        for owner, size in (pair for parameter in waiting for pair in self._slices[parameter].items()):
            if self._is_contiguous and runs and runs[-1][0] == owner and not self._is_wide:
                runs[-1][1] += size
            else:
                runs.append([owner, size])
        if self._is_contiguous and not self.is_on("reduce_scatter", True):
            runs = [[0, sum(size for _, size in runs)]]
        stream, sizes = REDUCE_STREAM * self._overlaps, []
        for run in runs:
            sizes.append(run[1])
            if sum(sizes) > self._capacity or run is runs[-1]:
                dtypes = [self.dtype] * (len(sizes) > 1) + [self.wire_dtype] * (
                    self.wire_dtype is not self.dtype
                )
                held = [self.buffer(sum(sizes), d, "ZeRO's all-reduce buffer", stream=stream) for d in dtypes]
                if self._is_wide:
                    self.buffer(max(sizes), torch.float32, "a gradient in fp32", stream=stream)
                del held
                sizes = []

    def _offload(self, parameter: nn.Parameter) -> None:
        if self.is_last:
            size = max(self._slices[parameter].values(), default=0)
            self.buffer(
                size, NORM_DTYPE, "a gradient in fp64, for its norm", stream=REDUCE_STREAM * self._overlaps
            )
        elif not self._host_sums:
            size, name = sum(m.numel() for _, m in self.masters), "ZeRO's accumulated gradients"
            self._host_sums.append(self.buffer(size, self.dtype, name, Category.GRADIENTS, on_host=True))
