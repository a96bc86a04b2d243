"""Follow the samples through each operation that a capture records."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem.analysis.samples.merging import aligned
from fxmem.analysis.samples.moves import MovingStates
from fxmem.analysis.samples.op_dims import dims_of, is_batch_norm, is_pointwise, takes_statistics
from fxmem.analysis.samples.owners import Mixed, Owned, Shared, State, Total
from fxmem.analysis.samples.states import MIXES
from fxmem.analysis.samples.statistics import Statistics
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.stack_trace import user_line
from fxmem.capture.tensors import subclasses
from fxmem.capture.tensors.op_schema import Kind, operator_of, tensors_in
from fxmem.graph import Storage

Numbers = dict[tuple[str, str, str], set[Any]]  # by line, operation and argument

FROM_BATCH = "takes a Python number that depends on the batch"
UNKNOWN_OPERATION = "is an operation that fxmem cannot follow samples through"
_FACTORIES = {"zeros", "ones", "full", "empty", "empty_strided", "rand", "randn", "randint", "scalar_tensor"}
_FILLS = {"zero", "uniform", "random", "exponential"}
_LINEAR = {"add", "sub", "rsub", "neg", "_to_copy", "clone", "copy", "sum", "mean", "stack", "cat", "repeat"}
_GUARDS = {"clamp", "clamp_min", "maximum"}  # keep a count above zero


class SampleTracker(MovingStates):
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
            self._compared.add(self.storage_of(results[0]))
        self._has_lists |= name == "_ctc_loss"  # its lengths are lists
        if name.removeprefix("new_").removesuffix("_like") in ("zeros", "ones", "full", "empty"):
            self._blank.add(self.storage_of(results[0]))
        if operator.ignores_values or name in _FACTORIES | _FILLS:
            given = {key: item for key, item in given.items() if not tensors_in(item)}
        elif name in ("copy", "fill"):
            del given["self"]
        states = self._follow(op, given, results)
        for tensor, state in zip(results, states, strict=False):
            self.written.add(self.storage_of(tensor))
            if any(tensor is each for each in written):
                self._write(tensor, state)
                self._blank.discard(self.storage_of(tensor))
            else:
                self.assign(tensor, state)
        return result

    def note(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        self.statistics.ran(name, ((self.storage_of(t), (t.shape, t.storage_offset())) for t in tensors))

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
            return self.storage_of(scalar) in self._compared
        # One of many integers is an index, such as that of an expert whom some token has chosen.
        return scalar.is_floating_point() or self.storage_of(scalar).nbytes == scalar.element_size()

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
            return [self._mixed(UNKNOWN_OPERATION)] * len(results)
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
            self._merged(operands, aligned(labels, result), dims.degree, result)
            for labels, result in zip(dims.results, results, strict=False)
        ]
        return found + [self._mixed(MIXES)] * (len(results) - len(found))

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
            numbers = {
                str(result.shape): hash(tuple(item for item in self.values_of(result) if item == item))
            }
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
