"""The check of a call inside compiled code, which becomes the compiler's guards and breaks no graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fxmem._utils.pytree import named_leaves

Batch = tuple[tuple[torch.dtype, tuple[int, ...]], ...]


class Planned(NamedTuple):
    """The calls that the plan in force holds for. With no `batches`, any of no more `elements`."""

    elements: float = -1
    batches: tuple[Batch, ...] = ()
    flags: tuple[bool, ...] = ()  # its arguments that are True or False
    autocast: str = ""  # the kind of device that it was on for
    is_exact: bool = False  # the model scales its images, so that a smaller one may take more


def is_planned(call: Any, planned: Planned) -> bool:
    leaves = [leaf for _, leaf in named_leaves(call)]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if sum([tensor.numel() for tensor in tensors]) > planned.elements:
        return False
    if not planned.batches:
        return True
    if planned.autocast and not torch.is_autocast_enabled(planned.autocast):
        return False
    if sorted([int(leaf) for leaf in leaves if type(leaf) is bool]) != sorted(map(int, planned.flags)):
        return False
    return any([_is_within(tensors, batch, planned.is_exact) for batch in planned.batches])  # noqa: C419


def _is_within(tensors: list[torch.Tensor], batch: Batch, is_exact: bool) -> bool:
    """Keyword arguments may come in any order."""
    found = 0
    for tensor in tensors:
        for dtype, shape in batch:
            if (tensor.dtype, tensor.dim()) == (dtype, len(shape)):
                sizes = zip(tensor.shape, shape, strict=True)
                if all([new == old if is_exact else new <= old for new, old in sizes]):  # noqa: C419
                    found += 1
                    break
    return found == len(tensors) <= len(batch)
