"""The backward of embeddings and of indexing. Both sort their indices, to add up repeated ones in order."""

from __future__ import annotations

import math

import torch

from fxmem.devices.registry import CUDA, OpCall, scratch
from fxmem.devices.sizes import INDEX, accumulator, copied, nbytes
from fxmem.graph import Scratch

_UNSORTED_INDICES = 3072  # up to this many, one kernel adds the rows directly
_ROWS_PER_THREAD = 10


def _segment_sums(indices: torch.Tensor, rows: int, grad: torch.Tensor) -> list[int]:
    """Room for as many partial sums as any indices could need (native/cuda/EmbeddingBackwardKernel.cu)."""
    count, item = indices.numel(), indices.element_size()
    segments = min(count, rows)
    partials = count // _ROWS_PER_THREAD + segments
    sums = partials * grad.size(-1) * accumulator(grad.dtype).itemsize
    return [*[count * item] * 3, INDEX, *[segments * item] * 2, INDEX, partials * item, sums]


@CUDA.scratch_of("embedding_dense_backward")  # native/cuda/Embedding.cu
def _embedding_backward(call: OpCall) -> Scratch:
    copies = [copied(call.indices), copied(call.grad_output)]
    if call.indices.numel() <= _UNSORTED_INDICES and not call.scale_grad_by_freq:
        return scratch(*copies)
    counts = nbytes(call.indices) if call.scale_grad_by_freq else 0
    return scratch(*copies, counts, *_segment_sums(call.indices, call.num_weights, call.grad_output))


@CUDA.scratch_of("_embedding_bag_backward", "_embedding_bag_dense_backward")
def _bag_backward(call: OpCall) -> Scratch:
    by_maximum = call.mode == 2
    sums = [] if by_maximum else _segment_sums(call.indices, call.num_weights, call.grad)
    return scratch(copied(call.grad), *sums)


@CUDA.scratch_of("index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put")
def _index_put(call: OpCall) -> Scratch:
    indices = [index for index in call.indices if index is not None]
    sorts = call.accumulate or torch.are_deterministic_algorithms_enabled()
    if not sorts or not indices:
        return scratch()
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        count = call.values.size(0) if call.values.dim() else 1  # a mask selects as many rows as it is given
    else:
        count = math.prod(torch.broadcast_shapes(*(index.shape for index in indices)))
    # The flat indices, their sorted copy, their old places, a range, and the radix sort's two buffers.
    return scratch(copied(call.self), copied(call.values), *[count * INDEX] * 4, 2 * count * INDEX)
