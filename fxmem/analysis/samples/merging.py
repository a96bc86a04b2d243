"""The state of a result whose entries each come from the like-labelled entries of its operands."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch

from fxmem.analysis.samples.op_dims import Labels
from fxmem.analysis.samples.owners import Owned, Shared, State, Total
from fxmem.analysis.samples.states import MIXES, PLACE, SampleStates


class Operand(NamedTuple):
    state: State
    labels: Labels  # one for each dimension
    varies: Labels = ()  # the labels along which its values may differ


class MergingStates(SampleStates):
    def _operand(self, tensor: torch.Tensor, labels: Labels) -> Operand:
        labels = aligned(labels, tensor)
        varies = [
            each
            for each, n, step in zip(labels, tensor.shape, tensor.stride(), strict=True)
            if n > 1 and step
        ]
        return Operand(self.state_of(tensor), labels, tuple(varies))

    def _merged(
        self, operands: list[Operand], labels: Labels, degree: int | None, result: torch.Tensor
    ) -> State:
        """Return the state of a result whose entries each take the operands' entries of the same labels."""
        owners = [(each.state, each.labels) for each in operands if isinstance(each.state, Owned)]
        if not owners:
            return Shared()
        places = {(None if s.dim is None else own[s.dim], s.run, s.ids) for s, own in owners}
        label, state = next(iter(places))[0], owners[0][0]
        if len(places) > 1 or (label is None and state.dim is not None):
            return self._mixed(MIXES)
        is_position = any(s.is_position for s, _ in owners) or any(
            each.state == Shared() and label is not None and label in each.varies for each in operands
        )
        if is_position and result.dtype not in (torch.int32, torch.int64):
            return self._mixed(PLACE)
        is_selected = any(s.is_selected for s, _ in owners)
        is_divided = any(s.is_divided for s, _ in owners)
        if label is None or label in labels:
            dim = None if label is None else labels.index(label)
            return Owned(dim, state.run, state.ids, is_selected, is_position, is_divided)
        if degree is None or is_position:
            return self._mixed(MIXES)
        ids = frozenset(self.everyone if is_selected else state.ids)
        is_uneven = is_selected or len(set(Counter(state.ids).values())) > 1
        return Total(ids, degree, self._place(), is_divided or (is_uneven and not degree))


def aligned(labels: Labels, tensor: torch.Tensor) -> Labels:
    return ((None,) * tensor.dim() + tuple(labels))[len(labels) :]
