"""Composite operations that take another path for stand-ins than for real tensors, put back on theirs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from fxmem.capture.tensors.sparse import unpadded
from fxmem.capture.tensors.standin import HOST

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # reductions of a loss


def _tensor_split(resume: Callable[..., Any], tensor: torch.Tensor, at: torch.Tensor, dim: int = 0) -> Any:
    # The C++ reads the indices through their data pointer.
    return torch.tensor_split(tensor, at.tolist(), dim)


def _one_hot(resume: Callable[..., Any], indices: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    # For subclasses the C++ compares with a range and converts (ATen/native/Onehot.cpp).
    if indices.dtype != torch.int64 or indices.numel() == 0:
        return resume(indices, num_classes)
    classes = int(indices.max()) + 1 if num_classes == -1 else num_classes
    return indices.new_zeros((*indices.shape, classes)).scatter_(-1, indices.unsqueeze(-1), 1)


def _ctc_loss(
    resume: Callable[..., Any],
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor,
    target_lengths: torch.Tensor,
    *rest: Any,
) -> torch.Tensor:
    # For real tensors the C++ reads the lengths into lists (ATen/native/LossCTC.cpp).
    lengths = input_lengths.reshape(-1).tolist(), target_lengths.reshape(-1).tolist()
    return aten.ctc_loss.IntList(log_probs, targets, *lengths, *rest)


def _ctc_loss_of_lists(resume: Callable[..., Any], *args: Any) -> torch.Tensor:
    # For the mean, the C++ writes the lengths into a new tensor through its data pointer.
    defaults = 0, _MEAN, False
    blank, reduction, zero_infinity = args[4:] + defaults[len(args) - 4 :]
    if reduction != _MEAN:
        return resume(*args)
    losses = resume(*args[:4], blank, _NONE, zero_infinity)
    lengths = torch.tensor(args[3], dtype=losses.dtype, device="cpu").to(losses.device)
    return (losses / lengths.clamp_min(1)).mean()


def _pad_packed_sequence(
    resume: Callable[..., Any],
    data: torch.Tensor,
    batch_sizes: torch.Tensor,
    batch_first: bool,
    padding: float,
    total_length: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    # The C++ writes the lengths through their data pointer (ATen/native/PackedSequence.cpp).
    sizes = batch_sizes.tolist()
    padded = data.new_full((max(total_length, len(sizes)), sizes[0], *data.shape[1:]), padding)
    step = row = 0
    for size, run in itertools.groupby(sizes):
        steps = len(list(run))
        padded[step : step + steps, :size] = data[row : row + steps * size].unflatten(0, (steps, size))
        step, row = step + steps, row + steps * size
    lengths = torch.tensor([sum(size > index for size in sizes) for index in range(sizes[0])], device="cpu")
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _max_pool1d(
    resume: Callable[..., Any], tensor: torch.Tensor, size: list[int], stride: Any = (), *rest: Any
) -> torch.Tensor:
    # Where no gradient is wanted, the CPU has a kernel that makes no indices (ATen/native/MaxPooling.cpp).
    handle = getattr(tensor, "_fxmem", None)
    on_host = handle is not None and handle.allocation.device == HOST
    plain = not rest and tensor.dim() in (2, 3) and 0 < size[0] <= tensor.size(-1)
    if not (on_host and plain) or (tensor.requires_grad and torch.is_grad_enabled()):
        return resume(tensor, size, stride, *rest)
    return tensor.contiguous().unfold(-1, size[0], (stride or size)[0]).amax(-1)


def _embedding_backward(
    resume: Callable[..., Any], grad: torch.Tensor, ids: torch.Tensor, count: int, padding: int, *flags: bool
) -> torch.Tensor:
    # A sparse gradient has no rows for the padding, of which the next batch may have less.
    if flags[-1] and padding != -1:
        return resume(*unpadded(grad, ids), count, -1, *flags)
    return resume(grad, ids, count, padding, *flags)


def _keep_padded(resume: Callable[..., Any], tensor: torch.Tensor, mask: torch.Tensor) -> bool:
    # In inference, `nn.TransformerEncoder` asks this before it turns a padded batch into a nested tensor.
    handle = getattr(tensor, "_fxmem", None)
    if handle is None:
        return resume(tensor, mask)
    handle.allocation.recorder.warn("would drop its padding into a nested tensor; counted the padded batch.")
    return False


# Each kernel gets a function that resumes the call as it was, then the call's arguments.
KERNELS: dict[Any, Callable[..., Any]] = {
    aten.tensor_split.tensor_indices_or_sections: _tensor_split,
    aten.max_pool1d.default: _max_pool1d,
    aten._nested_tensor_from_mask_left_aligned.default: _keep_padded,
    aten.embedding_backward.default: _embedding_backward,
    aten.one_hot.default: _one_hot,
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.ctc_loss.IntList: _ctc_loss_of_lists,
    aten._pad_packed_sequence.default: _pad_packed_sequence,
}
