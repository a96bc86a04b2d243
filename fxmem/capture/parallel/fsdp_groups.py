"""What FSDP2 allocates to gather the weights of one unit, and to reduce their gradients.

Sources: _fsdp_collectives.py in torch/distributed/fsdp/_fully_shard, and ProcessGroupGloo.cpp.
"""

from __future__ import annotations

import torch

from fxmem._torch import distributed as private
from fxmem.capture.parallel.fsdp_params import Weight
from fxmem.capture.parallel.rank import Rank
from fxmem.errors import InputError
from fxmem.graph import Category

_GATHER_STREAM, _REDUCE_STREAM = 1, 2


class Group:
    """The weights of one unit, which travel together."""

    def __init__(
        self, rank: Rank, path: str, weights: list[Weight], ranks: int, reduce_dtype: torch.dtype | None
    ) -> None:
        self._rank, self._path, self._weights, self._ranks = rank, path, weights, ranks
        self._name = path or "the root"
        self._reduce_dtype = reduce_dtype
        self.is_whole = False
        self.arrived: torch.Tensor | None = None  # an all-gather's output, before it is copied out
        dtypes = {weight.shard.dtype for weight in weights if weight.shard.requires_grad}
        if len(dtypes) > 1:
            raise InputError(
                f"The trainable parameters of {self._name} are {' and '.join(sorted(map(str, dtypes)))}. "
                "fully_shard needs one dtype in a unit: convert them, or pass dtype=."
            )
        whole_dtypes = {weight.whole.dtype for weight in weights}
        self._dtype = whole_dtypes.pop() if len(whole_dtypes) == 1 else torch.uint8
        self._sizes = [w.shard.numel() * w.whole.element_size() // self._dtype.itemsize for w in weights]

    def _buffer(self, size: int, dtype: torch.dtype, name: str, stream: int) -> torch.Tensor:
        buffer = self._weights[0].shard.new_empty(size, dtype=dtype)
        return self._rank.label(buffer, Category.TEMPORARIES, f"{name} of {self._name}", self._path, stream)

    @torch.no_grad()
    def start_gathering(self) -> None:
        if self.is_whole or self.arrived is not None or self._ranks == 1:
            return
        cast = [weight for weight in self._weights if weight.whole.dtype is not weight.shard.dtype]
        held = []  # until the collective has been called
        if cast:
            size = sum((weight.shard if weight.kept is None else weight.kept).numel() for weight in cast)
            held.append(self._buffer(size, cast[0].whole.dtype, "cast shards", _GATHER_STREAM))
        size = sum(self._sizes) * self._ranks
        self.arrived = self._buffer(size, self._dtype, "all-gather buffer", _GATHER_STREAM)
        if self._rank.on_cpu:
            held.append(self._buffer(size, self._dtype, "gloo's copy of the all-gather buffer", 0))

    @torch.no_grad()
    def finish_gathering(self) -> torch.Tensor | None:
        """Copy out what has arrived, and return its buffer."""
        if self.is_whole:
            return None
        buffer, self.arrived = self.arrived, None
        if buffer is None:
            wholes = [weight.shard.to(weight.whole.dtype, copy=True) for weight in self._weights]
        else:
            sizes = [size * self._ranks for size in self._sizes]
            wholes = torch.ops.aten.split_with_sizes_copy(buffer, sizes)
        for weight, whole in zip(self._weights, wholes, strict=True):
            weight.gather(whole)
        self.is_whole = True
        return buffer

    @torch.no_grad()
    def reshard(self, ranks: int | None = None) -> None:
        """Free the whole weights. With `ranks`, keep the part that one of so many would hold."""
        for weight in self._weights:
            kept = None
            if ranks is not None:
                kept = weight.whole.new_empty(weight.shard.numel() * self._ranks // ranks)
                self._rank.label(kept, Category.PARAMETERS, f"larger shard of {weight.name}", weight.module)
            weight.free()
            weight.kept = kept
        self.is_whole = False

    @torch.no_grad()
    def add_to_accumulated(self) -> None:
        for weight in self._weights:
            if weight.accumulated is not None and weight.whole.grad is not None:
                weight.accumulated += weight.whole.grad
                weight.whole.grad = None

    @torch.no_grad()
    def keep_gradients(self) -> None:
        """Hold the whole gradients for a later reduction, in its dtype."""
        for weight in self._weights:
            if weight.whole.grad is not None and self._reduce_dtype not in (None, weight.whole.dtype):
                weight.accumulated, weight.whole.grad = weight.whole.grad.to(self._reduce_dtype), None
                weight.name_gradient()

    @torch.no_grad()
    def reduce(self) -> torch.Tensor | None:
        """Turn the whole gradients into those of the shards, and return the buffer that was sent."""
        weights = [w for w in self._weights if w.accumulated is not None or w.whole.grad is not None]
        if not weights:
            return None
        size = sum(weight.shard.numel() for weight in weights)
        dtype = self._reduce_dtype or weights[0].whole.dtype
        sent = self._buffer(size * self._ranks, dtype, "reduce-scatter buffer", 0)
        gradients = [w.whole.grad if w.accumulated is None else w.accumulated for w in weights]
        private.interleave([g for g in gradients if g is not None], self._ranks, sent.view(self._ranks, -1))
        del gradients
        for weight in weights:
            weight.whole.grad = weight.accumulated = None

        received = self._buffer(size, dtype, "reduced gradients", _REDUCE_STREAM)
        if self._rank.on_cpu and self._ranks > 1:
            self._buffer(size * self._ranks, dtype, "gloo's copy of the reduce-scatter buffer", 0)
        received = received.copy_(sent[:size]).to(weights[0].shard.dtype)
        self._distribute(received, [weight.shard for weight in weights])
        return sent

    def _distribute(self, received: torch.Tensor, shards: list[torch.Tensor]) -> None:
        offset, held = 0, [received]
        for shard in shards:
            part = received.as_strided(shard.shape, shard.stride(), offset)
            offset += shard.numel()
            if shard.grad is None:
                shard.grad = part
            else:
                held.append(shard.grad.add_(part))
            for hook in private.accumulation_hooks(shard):
                hook(shard)
        name = f"sharded gradients of {self._name}"
        for gradient in held:  # last, since one of those hooks names it after a single parameter
            self._rank.label(gradient, Category.GRADIENTS, name, self._path, _REDUCE_STREAM)
