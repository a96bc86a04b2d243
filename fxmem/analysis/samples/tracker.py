"""Follow the samples through each operation that a capture records."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fxmem._torch import dispatch
from fxmem.analysis.samples.op_dims import Labels, dims_of, is_batch_norm, is_pointwise, takes_statistics
from fxmem.analysis.samples.owners import Mixed, Owned, Shared, State, Total, moved, owned, viewed
from fxmem.analysis.samples.states import MIXES, PLACE, SampleStates
from fxmem.analysis.samples.statistics import Statistics
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.stack_trace import user_line
from fxmem.capture.tensors import subclasses
from fxmem.capture.tensors.op_schema import MASKS, Kind, operator_of, tensors_in
from fxmem.graph import Storage

Numbers = dict[tuple[str, str, str], set[Any]]  # by line, operation and argument

FROM_BATCH = "takes a Python number that depends on the batch"
_FACTORIES = {"zeros", "ones", "full", "empty", "empty_strided", "rand", "randn", "randint", "scalar_tensor"}
_FILLS = {"zero", "uniform", "random", "exponential"}
_LINEAR = {"add", "sub", "rsub", "neg", "_to_copy", "clone", "copy", "sum", "mean", "stack", "cat", "repeat"}
_GUARDS = {"clamp", "clamp_min", "maximum"}  # keep a count above zero
_READS = {"index", "index_select", "gather", "masked_select"}
_SCATTERS = {"scatter", "scatter_add", "scatter_reduce"}
_WRITES = {"index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", *_SCATTERS}


class _Operand(NamedTuple):
    state: State
    labels: Labels  # one for each dimension
    varies: Labels = ()  # the labels along which its values may differ


class SampleTracker(SampleStates, dispatch.Mode):
    """Stands above a recorder. `size` is a prime, so a new dimension of that size is the batch's.

    `earlier` has the Python numbers of a run on another batch. Any other came from the batch.
    """

    def __init__(
        self, recorder: Recorder, size: int, earlier: Numbers | None, has_lists: bool, statistics: Statistics
    ) -> None:
        super().__init__(recorder, size)
        self.statistics = statistics
        self.numbers: Numbers = {("", "", "size"): {size}}
        self.batch_norms: list[str] = []  # those that take statistics of the batch, which count as apart
        self.has_read_integers = False  # of the samples, into Python
        self._compared: set[Storage] = set()  # outcomes of comparing real numbers
        self._earlier = earlier
        self._has_lists = has_lists  # of Python values, one for each sample

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(op), kwargs or {}
        if cls := subclasses.wrapper_of_stand_ins(args, kwargs):
            with self:
                return cls.__torch_dispatch__(op, types, args, kwargs)
        result = op(*args, **kwargs)
        name = operator.name if operator.name.endswith("__") else operator.name.rstrip("_")
        if name == "_local_scalar_dense":
            result = result * 1.125 + 0.125 if self._is_varied(args[0]) else result
            return self.statistics.read(result) if self._is_statistic(args[0]) else result
        written = operator.written_tensors(args, kwargs) if operator.written else []
        results = tensors_in(result) or written
        if operator.kind is Kind.VIEW or torch.Tag.inplace_view in op.tags or not results:
            return result
        arguments = [argument for argument in dispatch.schema(op).arguments if not argument.is_out]
        given = {each.name: kwargs.get(each.name, each.default_value) for each in arguments}
        given.update(zip(list(given), args, strict=False))
        self._name = name
        self.note(name, [*tensors_in(list(given.values())), *results])
        if name in ("gt", "ge", "lt", "le") and args[0].is_floating_point():
            self._compared.add(self._storage(results[0]))
        self._has_lists |= name == "_ctc_loss"  # its lengths are lists
        if name.removeprefix("new_").removesuffix("_like") in ("zeros", "ones", "full", "empty"):
            self._blank.add(self._storage(results[0]))
        if operator.ignores_values or name in _FACTORIES | _FILLS:
            given = {key: item for key, item in given.items() if not tensors_in(item)}
        elif name in ("copy", "fill"):
            del given["self"]
        states = self._follow(op, given, results)
        for tensor, state in zip(results, states, strict=False):
            self.written.add(self._storage(tensor))
            if any(tensor is each for each in written):
                self._write(tensor, state)
                self._blank.discard(self._storage(tensor))
            else:
                self.assign(tensor, state)
        return result

    def note(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        self.statistics.ran(name, ((self._storage(t), (t.shape, t.storage_offset())) for t in tensors))

    def contents(self, read: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
        """Return what `tolist` and `numpy` see."""
        values = read(tensor)
        if not self._is_varied(tensor):
            return values
        with dispatch.untraced():
            spread = torch.linspace(0.125, 0.25, values.numel(), device=values.device).view(values.shape)
            return values * 1.125 + spread.to(values.dtype)

    def _is_statistic(self, scalar: torch.Tensor) -> bool:
        if not isinstance(self.state_of(scalar), (Total, Mixed)) or scalar.is_complex():
            return False
        if scalar.dtype is torch.bool:  # `mask.all()` and `isnan(x).any()` choose a shortcut or a repair
            return self._storage(scalar) in self._compared
        # One of many integers is an index, such as that of an expert whom some token has chosen.
        return scalar.is_floating_point() or self._storage(scalar).nbytes == scalar.element_size()

    def _is_varied(self, tensor: torch.Tensor) -> bool:
        """Note that Python reads a tensor, and say whether it gets other values than in the earlier run.

        Both batches have the same samples, and capture assumes one value for all that depends on the weights.
        Integers may be sizes or indices, so they stay as they are.
        """
        if isinstance(self.state_of(tensor), Shared) or tensor.dtype is torch.bool:
            return False
        self.has_read_integers |= not tensor.is_floating_point()
        return tensor.is_floating_point() and self._earlier is not None

    def _follow(self, op: Any, given: dict[str, Any], results: list[torch.Tensor]) -> Sequence[State]:
        name, tensors, result = self._name, tensors_in(list(given.values())), results[0]
        states = [self.state_of(tensor) for tensor in tensors]
        if name == "_grouped_mm":  # its offsets only say which weights each row meets
            del given["offs"]
            states = states[:2]
        if mixed := next((state for state in states if isinstance(state, Mixed)), None):
            return [mixed] * len(results)
        is_elementwise = is_pointwise(op, name) or not tensors
        if (key := self._new_number(given, result, is_elementwise)) is not None:
            is_scaled = name in ("mul", "div") and key != "self"
            if is_scaled and (isinstance(states[0], Total) or self._is_size(key, given[key])):
                return [self._divided(states[0], None)]
            return [self._mixed(FROM_BATCH)] * len(results)
        if all(isinstance(state, Shared) for state in states):
            return [self._constant(given, states, each, is_elementwise) for each in results]
        if given.get("scale_grad_by_freq"):
            return [self._mixed("scales gradients by how often the batch has each id")] * len(results)
        if any(isinstance(s, Total) or (isinstance(s, Owned) and s.is_divided) for s in states):
            return [self._linear(op, given, tensors, states, result)] * len(results)
        owners = [state for state in states if isinstance(state, Owned)]
        alone = {state.ids[0] for state in owners if state.dim is None}
        if len(alone) == 1 and all(state.dim is None for state in owners):
            return [owners[0]] * len(results)
        if name in ("add", "sub") and all(state.dim is None for state in owners):
            return [Total(frozenset(alone), 1, self._place())]
        return self._special(given, results) or self._by_dims(op, given, results)

    def _by_dims(self, op: Any, given: dict[str, Any], results: list[torch.Tensor]) -> list[State]:
        dims = dims_of(op, self._name, given, results)
        if dims is None:
            return [self._mixed("is an operation that fxmem cannot follow samples through")] * len(results)
        operands = [
            self._operand(tensor, dims.arguments.get(key, ()))
            for key, item in given.items()
            for tensor in tensors_in(item)
        ]
        if is_batch_norm(self._name):
            state, channels = operands[0].state, results[0].shape[1]
            if isinstance(state, Owned) and state.dim == 1 and channels % self._size == 0:
                return [state]
            if takes_statistics(self._name, given) and isinstance(state, Owned):
                self.batch_norms.append(self._place())
                return [state]
        found = [
            self._merged(operands, _aligned(labels, result), dims.degree, result)
            for labels, result in zip(dims.results, results, strict=False)
        ]
        return found + [self._mixed(MIXES)] * (len(results) - len(found))

    def _operand(self, tensor: torch.Tensor, labels: Labels) -> _Operand:
        labels = _aligned(labels, tensor)
        varies = [
            each
            for each, n, step in zip(labels, tensor.shape, tensor.stride(), strict=True)
            if n > 1 and step
        ]
        return _Operand(self.state_of(tensor), labels, tuple(varies))

    def _merged(
        self, operands: list[_Operand], labels: Labels, degree: int | None, result: torch.Tensor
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

    def _constant(
        self, given: Mapping[str, Any], states: list[State], result: torch.Tensor, is_elementwise: bool
    ) -> State:
        name, repeats = self._name, list(given.get("repeats") or ())
        if self._size in repeats:
            dim = repeats.index(self._size)
            return Owned(dim, result.shape[dim] // self._size, self.everyone)
        if name == "lift_fresh" and self._has_lists and result.shape[:1] == (self._size,):
            return Owned(0, 1, self.everyone)
        is_filled = (
            name in _FACTORIES | _FILLS | {"fill"} or name.endswith("_like") or name.startswith("new_")
        )
        if not (is_filled or (states and is_elementwise)) or not all(
            state == Shared(is_uniform=True) or tensor.numel() == 1
            for state, tensor in zip(states, tensors_in(list(given.values())), strict=True)
        ):
            return Shared()
        if result.shape.count(self._size) == 1:
            return Owned(result.shape.index(self._size), 1, self.everyone)
        return Shared(is_uniform=True)

    def _linear(
        self,
        op: Any,
        given: dict[str, Any],
        tensors: list[torch.Tensor],
        states: list[State],
        result: torch.Tensor,
    ) -> State:
        """Follow a sum over samples, or what is divided by one. Only scaling and adding keep it a sum."""
        name = self._name
        totals = [state for state in states if isinstance(state, Total)]
        rows = [state for state in states if isinstance(state, Owned)]
        if name == "div" and isinstance(states[-1], Total) and isinstance(given["other"], torch.Tensor):
            is_count = not tensors[1].requires_grad and tensors[1].numel() == 1 and not states[-1].is_divided
            if is_count and not isinstance(states[0], Shared):
                return self._divided(states[0], states[-1].degree)
        elif not totals:
            is_product = name == "mul" and sum(state.is_divided for state in rows) == 1
            if is_product or name in ("neg", "_to_copy", "clone", "sum", "mean"):
                return self._by_dims(op, given, [result])[0]
        elif name in ("mul", "div") or (
            name in _GUARDS and not result.dim() and not tensors[0].requires_grad
        ):
            if len(totals) == 1 and not rows:
                return totals[0]
        elif name in _LINEAR and all(state.dim is None for state in rows):
            degrees = {total.degree for total in totals} | {1 for _ in rows}
            parts: list[Total | Owned] = [*totals, *rows]
            ids = frozenset().union(*(state.ids for state in parts))
            is_divided = any(state.is_divided for state in parts)
            return Total(ids, degrees.pop() if len(degrees) == 1 else None, totals[0].cause, is_divided)
        return self._mixed("takes a statistic of the whole batch")

    def _divided(self, state: State, degree: int | None) -> State:
        if isinstance(state, Total):
            left = None if degree is None or state.degree is None else state.degree - degree
            return replace(state, degree=left, is_divided=True)
        if isinstance(state, Owned):
            return replace(state, is_divided=True)
        return self._mixed(FROM_BATCH)

    def _new_number(self, given: Mapping[str, Any], result: torch.Tensor, is_elementwise: bool) -> str | None:
        """Note a call's Python numbers, and return the argument whose number the earlier run did not have."""
        kinds = (int, float) if is_elementwise else (float,)  # elsewhere, integers are sizes
        numbers = {key: item for key, item in given.items() if type(item) in kinds and item == item}
        if self._name == "arange":  # a longer one has the same entries
            numbers.pop("end", None)
        elif self._name == "lift_fresh" and result.shape[:1] != (self._size,):  # else one for each sample
            numbers = {str(result.shape): hash(tuple(item for item in self._read(result) if item == item))}
        line, new = user_line() if numbers else "", None
        for key, number in numbers.items():
            self.numbers.setdefault((line, self._name, key), set()).add(number)
            if number not in (self._earlier or {}).get((line, self._name, key), (number,)):
                new = key if result.dtype not in (torch.int32, torch.int64) or result.numel() == 1 else new
        return new

    def _is_size(self, key: str, number: float) -> bool:
        """Say whether a number is in proportion to the batch's size, or to its inverse."""
        assert self._earlier is not None
        (size,) = self._earlier["", "", "size"]
        expected = (number * size / self._size, number * self._size / size)
        before = self._earlier[user_line(), self._name, key]
        return any(math.isclose(old, each) for old in before for each in expected)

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
            found = self._merged([_Operand(picked, index.labels), index], index.labels, None, results[0])
            return [picked if isinstance(picked, Mixed) else found]
        if name == "repeat":
            return [replace(state, dim=state.dim + results[0].dim() - source.dim())]
        if name == "nonzero":
            ids = [state.at(row) for row in self._read(results[0], (..., state.dim))]
            return [replace(owned(0, ids), is_selected=True) if ids else Shared()]
        if name == "sort" and source.dim() == 1 and not source.is_floating_point():  # lengths, or experts
            order = moved(state, owned(0, [state.at(row) for row in self._read(results[1])]))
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
        cuts = self._read(given["offsets"]) + ([] if given["include_last_offset"] else [len(ids)])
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
            rows = [divmod(count, source.numel() // len(source)) for count in self._read(counts)]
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
            whole = _Operand(rows, own.labels)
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
        ids = [state.at(row % size) for row in self._read(index)]
        strides = tuple(math.prod(index.shape[dim + 1 :]) for dim in range(index.dim()))
        return viewed(moved(state, owned(0, ids)), tuple(index.shape), strides, 0)


def _aligned(labels: Labels, tensor: torch.Tensor) -> Labels:
    return ((None,) * tensor.dim() + tuple(labels))[len(labels) :]
