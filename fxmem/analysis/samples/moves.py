"""Follow the operations that move entries between samples' places: indexing, joining, sorting, packing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem.analysis.samples.merging import MergingStates, Operand
from fxmem.analysis.samples.owners import Mixed, Owned, Shared, State, moved, owned, viewed
from fxmem.analysis.samples.states import MIXES
from fxmem.capture.tensors.op_schema import MASKS, tensors_in

_READS = {"index", "index_select", "gather", "masked_select"}
_SCATTERS = {"scatter", "scatter_add", "scatter_reduce"}
_WRITES = {"index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", *_SCATTERS}


class MovingStates(MergingStates, dispatch.Mode):
    def _special(self, given: dict[str, Any], results: list[torch.Tensor]) -> list[State] | None:
        """Follow the operations that move entries along the samples' dimension."""
        name, source = self._name, tensors_in(list(given.values()))[0]
        state = self.state_of(source)
        if name in ("cat", "stack"):
            return self._joined(given["tensors"], given["dim"] % results[0].dim(), name == "stack")
        if name.startswith("_embedding_bag"):
            return [self._bags(given), *[self._mixed(MIXES)] * (len(results) - 1)]
        if name == "masked_scatter":
            return [self._scattered(given, results[0])]
        if name in _SCATTERS and source.dim() > 1 and (line := self._whole_rows(given)) is not None:
            return [self._indexed({**given, "index": line}, results[0])]
        if name in _READS | _WRITES and (source.dim() == 1 or name not in ("gather", *_SCATTERS)):
            return [self._indexed(given, results[0])]
        if not isinstance(state, Owned) or state.dim is None:
            return None
        if name == "gather" and given["dim"] % source.dim() == state.dim:
            index = self._operand(given["index"], tuple(range(source.dim())))
            picked = self._picked(state, given["index"], source.shape[state.dim]) or self._mixed(MIXES)
            found = self._merged([Operand(picked, index.labels), index], index.labels, None, results[0])
            return [picked if isinstance(picked, Mixed) else found]
        if name == "repeat":
            return [replace(state, dim=state.dim + results[0].dim() - source.dim())]
        if name == "nonzero":
            ids = [state.at(row) for row in self.values_of(results[0], (..., state.dim))]
            return [replace(owned(0, ids), is_selected=True) if ids else Shared()]
        if name == "sort" and source.dim() == 1 and not source.is_floating_point():  # lengths, or experts
            order = moved(state, owned(0, [state.at(row) for row in self.values_of(results[1])]))
            return [order, replace(order, is_position=True)]
        if name == "_pack_padded_sequence" and state.dim == int(not given["batch_first"]):
            with dispatch.untraced():
                rows = [state.at(row) for count in results[1].tolist() for row in range(count)]
            self._is_packed = True
            return [owned(0, rows)]
        if name == "_cudnn_rnn" and given["batch_sizes"]:
            last = owned(1, state.listed(given["batch_sizes"][0]))
            starts = [self.state_of(tensor) for tensor in tensors_in([given["hx"], given["cx"]])]
            if all(isinstance(start, Owned) and moved(start, last) == start for start in starts):
                return [state, last, last]
        return None

    def _whole_rows(self, given: Mapping[str, Any]) -> torch.Tensor | None:
        """Return the one index of a scatter that moves whole rows, as graph networks add up messages."""
        source, index = given["self"], given["index"]
        dim, state = given["dim"] % source.dim(), self.state_of(index)
        others = [other for other in range(source.dim()) if other != dim]
        if not (isinstance(state, Owned) and state.dim == dim and index.numel()):
            return None
        if any(index.shape[d] != source.shape[d] or (index.shape[d] > 1 and index.stride(d)) for d in others):
            return None
        return index.as_strided((index.shape[dim],), (index.stride(dim),))

    def _bags(self, given: Mapping[str, Any]) -> State:
        """Follow `embedding_bag`, whose offsets must cut the ids where one sample's end."""
        ids = given["indices"]
        operands = [self._operand(t, (0,)) for t in tensors_in([ids, given["per_sample_weights"]])]
        state = self._merged([*operands, self._operand(given["weight"], ())], (0,), None, ids)
        if not isinstance(state, Owned) or state.is_position:
            return self._mixed(MIXES)
        cuts = self.values_of(given["offsets"]) + ([] if given["include_last_offset"] else [len(ids)])
        bags = [set(map(state.at, range(*span))) for span in itertools.pairwise(cuts)]
        if any(len(bag) != 1 for bag in bags):
            return self._mixed(MIXES)
        return moved(state, owned(0, [bag.pop() for bag in bags]))

    def _scattered(self, given: Mapping[str, Any], result: torch.Tensor) -> State:
        """Follow `masked_scatter`, by which a vision-language model puts image features among its tokens."""
        labels, source = tuple(range(result.dim())), given["source"]
        state = self._merged(
            [self._operand(given[k], labels) for k in ("self", "mask")], labels, None, result
        )
        parts = self.state_of(source)
        if isinstance(state, Owned) and isinstance(parts, Owned) and state.dim == parts.dim == 0:
            with self:
                counts = given["mask"].expand(result.shape).reshape(len(result), -1).sum(1)
            self._name = "masked_scatter"
            rows = [divmod(count, source.numel() // len(source)) for count in self.values_of(counts)]
            taken = [state.at(row) for row, (count, _) in enumerate(rows) for _ in range(count)]
            if not any(rest for _, rest in rows) and taken == parts.listed(len(source)):
                return state
        return self._mixed(MIXES)

    def _joined(self, tensors: list[torch.Tensor], dim: int, is_new: bool) -> list[State] | None:
        parts = [(self.state_of(tensor), tensor) for tensor in tensors if tensor.numel()]
        if not is_new and any(isinstance(state, Owned) and state.dim == dim for state, _ in parts):
            parts = [(self._spread(state, tensor, dim), tensor) for state, tensor in parts]
        ids: list[int] = []
        for state, tensor in parts:
            if not isinstance(state, Owned) or state.dim not in (None, None if is_new else dim):
                return None
            ids += state.listed(1 if is_new else tensor.shape[dim])
        flags = {
            flag: any(getattr(state, flag) for state, _ in parts) for flag in ("is_selected", "is_position")
        }
        return [replace(owned(dim, ids), **flags)]  # type: ignore[arg-type]

    def _spread(self, state: State, tensor: torch.Tensor, dim: int) -> State:
        """Share out a constant that was made for the whole batch, as the self-loops of graphs are."""
        run, rest = divmod(tensor.shape[dim], self._size)
        if not isinstance(state, Shared) or rest or not (state.is_uniform or tensor.dtype is torch.int64):
            return state
        return Owned(dim, run, self.everyone, is_position=not state.is_uniform)

    def _indexed(self, given: dict[str, Any], result: torch.Tensor) -> State:
        """Follow `source[indices]`, or a write to it."""
        name, source = self._name, given["self"]
        indices = self._positions(given)
        used = [dim for dim, index in enumerate(indices) if index is not None]
        shape = torch.broadcast_shapes(*(indices[dim].shape for dim in used))
        picked = tuple(f"index {dim}" for dim in range(len(shape)))
        kept = [dim for dim in range(source.dim()) if dim not in used]
        at = used[0] if used[-1] - used[0] == len(used) - 1 else 0
        labels = (*kept[:at], *picked, *kept[at:])
        state = self.state_of(source)
        if state == Shared(is_uniform=True) and name in _WRITES:  # made to take flattened samples
            for dim in (dim for dim in used if not source.shape[dim] % self._size):
                state = Owned(dim, source.shape[dim] // self._size, self.everyone)
        if not shape.numel():
            return state
        operands = {dim: self._operand(indices[dim], picked) for dim in used}
        whole = self._operand(source, tuple(None if dim in used else dim for dim in range(source.dim())))
        if isinstance(state, Owned) and state.dim in operands:
            assert state.dim is not None
            index, own = indices[state.dim], operands.pop(state.dim)
            rows = self._picked(state, index, source.shape[state.dim])
            if rows is None:
                return self._mixed(MIXES)
            whole = Operand(rows, own.labels)
            if isinstance(own.state, Owned):
                operands[state.dim] = own._replace(state=replace(own.state, is_position=False))
        values = tensors_in([given.get(key) for key in ("values", "source", "src", "value")])
        others = [*operands.values(), *(self._operand(tensor, labels) for tensor in values)]
        found = self._merged([whole, *others], labels, None, result)
        if name in _READS or not isinstance(found, Owned):
            return found
        if isinstance(state, Owned):
            if not any(isinstance(each.state, Owned) for each in operands.values()):
                self._note_change(result, found)
            return replace(state, is_position=found.is_position)
        label = None if found.dim is None else labels[found.dim]
        return replace(found, dim=label) if isinstance(label, int) else self._mixed(MIXES)

    def _positions(self, given: Mapping[str, Any]) -> list[Any]:
        """Return an index of positions, or None, for each leading dimension."""
        name, source = self._name, given["self"]
        indices: list[Any] = []
        if "index" in given:
            return [None] * (given["dim"] % max(source.dim(), 1)) + [given["index"]]
        with self:
            for index in given.get("indices") or [given["mask"].expand(source.shape)]:
                is_mask = index is not None and index.dtype in MASKS
                indices += index.nonzero().unbind(1) if is_mask else [index]
        self._name = name
        return indices

    def _picked(self, state: Owned, index: torch.Tensor, size: int) -> Owned | None:
        """Return the owners of the entries that an index picks, in the index's shape."""
        ids = [state.at(row % size) for row in self.values_of(index)]
        strides = tuple(math.prod(index.shape[dim + 1 :]) for dim in range(index.dim()))
        return viewed(moved(state, owned(0, ids)), tuple(index.shape), strides, 0)
