"""Dropout in tiles: each takes its part of the mask that the whole call would have drawn."""

from __future__ import annotations

from typing import Any

import torch

from fxmem._torch import rewrite as private
from fxmem.rewrite.state.rng import Draws, global_sources
from fxmem.rewrite.techniques.tiling.forms import Form

aten = torch.ops.aten
DROPOUTS = (aten.native_dropout.default, aten.bernoulli_.float)  # a GPU's, and the CPU's


class Masks:
    """Of one call. The first tile to need a mask draws it, in forward and again in backward."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._states: list[Draws] = []
        self.drawn: dict[int, torch.Tensor] = {}

    def part(self, index: int, span: slice, op: Any, tensor: torch.Tensor, p: float) -> torch.Tensor:
        if index not in self.drawn:
            form, now = self._form, Draws(global_sources([tensor.device], beyond_torch=False))
            width = tensor.numel() // (form.sequences * (span.stop - span.start))
            shape, is_first = (form.sequences, form.length, width), index == len(self._states)
            self._states += [now] * is_first
            self._states[index].rewind()
            if op is aten.native_dropout.default:  # its kernel's order of draws depends on the dtype
                self.drawn[index] = op(tensor.new_empty(shape), p, True)[1]
            else:
                self.drawn[index] = tensor.new_empty(shape, dtype=torch.bool).bernoulli_(p)
            if not is_first:
                now.rewind()
        return self.drawn[index][:, span].reshape(tensor.shape)


class Masking(private.DispatchMode):
    """Around one run of one tile."""

    def __init__(self, masks: Masks, span: slice) -> None:
        super().__init__()
        self._masks, self._span, self._count = masks, span, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in DROPOUTS or args[2:] == (False,):
            return op(*args, **(kwargs or {}))
        tensor, p = args[0], args[1] if len(args) > 1 else 0.5  # the dispatcher leaves a default out
        mask = self._masks.part(self._count, self._span, op, tensor, p)
        self._count += 1
        if op is aten.bernoulli_.float:
            return tensor.copy_(mask)
        return aten.native_dropout_backward(tensor, mask, 1 / (1 - p) if p < 1 else 0.0), mask.clone()
