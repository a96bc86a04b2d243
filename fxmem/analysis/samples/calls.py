"""Find the calls that keep samples apart, and whose only effect on the rest of the step is their result."""

from __future__ import annotations

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxmem._torch.autograd import current_backward
from fxmem._utils.pytree import map_tensors, named_leaves, named_tensors
from fxmem.analysis.samples.cut import CALL, WHOLE_MODEL, Cut, Form, Method, Rows, Split, form_of
from fxmem.analysis.samples.op_dims import is_batch_norm
from fxmem.analysis.samples.owners import Owned, Shared
from fxmem.analysis.samples.tracker import SampleTracker
from fxmem.capture.tensors import subclasses
from fxmem.capture.tensors.op_schema import operator_of, tensors_in
from fxmem.capture.tensors.standin import StandIn
from fxmem.graph import Storage

_SMALL_BYTES = 64 * 1024  # of the state that is copied for a recomputation, beside vectors


@dataclass(eq=False)
class _Call:
    form: Form
    outer: tuple[_Call, ...]
    given: set[int]  # the ids of its tensors
    is_apart: bool = True
    reads_integers: bool = False  # of the samples, into Python
    reads_statistic: bool = False
    arguments: dict[str, Rows] = field(default_factory=dict)
    results: dict[str, Rows] = field(default_factory=dict)
    shapes: dict[str, torch.Size] = field(default_factory=dict)  # of all results
    returned: dict[str, torch.Tensor] = field(default_factory=dict)  # the floating-point ones among those
    constants: list[Any] = field(default_factory=list)  # all else that goes in and out
    borrowed: set[Storage] = field(default_factory=set)  # what it reads, and has not made
    made_bytes: int = 0  # by its own operations, as are the weights
    weights: set[Storage] = field(default_factory=set)


class _Alias(torch.autograd.Function):
    """Another tensor on the same memory. Autograd would come back to the base of a view."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients


def methods_of(model: nn.Module) -> Iterator[Method]:
    """Yield each module's call, and the methods that its class adds, as `encode_image`."""
    for path, module in model.named_modules():
        yield path, CALL
        classes = (cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))
        for name in {name for cls in classes for name in vars(cls)} - {"forward", *vars(nn.Module)}:
            if not name.startswith("__") and inspect.isfunction(inspect.getattr_static(module, name)):
                yield path, name


class CallTracker(SampleTracker):
    """Also watches the calls of one forward and its loss."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._step = _Call((("", ""), ()), (), set(), is_apart=False)
        self._stack: tuple[_Call, ...] = (self._step,)
        self.all = [self._step]
        self._has_ended = False  # its forward
        self.read: set[int] = set()  # the ids of tensors, which `_makers` keeps alive
        self._makers: dict[int, tuple[torch.Tensor, tuple[_Call, ...]]] = {}
        self._allocators: dict[Storage, tuple[_Call, ...]] = {}
        self._holders: dict[Storage, list[_Call]] = defaultdict(list)  # which need it to stay as it is
        self._restorable: set[Storage] = set()
        self._computed: set[int] = set()  # the ids of results other than casts, which autocast reuses
        self._weights: list[tuple[_Call, list[torch.Tensor], list[Storage]]] = []  # of calls that run again

    def note_state(self, state: Iterable[Any]) -> None:
        """Take note of what modules hold beside their parameters."""
        self._restorable = {self.storage_of(t) for t in state if type(t) is StandIn and _small(t)}

    def finish(self, read: Sequence[torch.Tensor]) -> None:
        """End the step, after which these tensors are still needed."""
        self._note_reads(read)
        _spoil(
            call for call, tensors, before in self._weights if list(map(self.storage_of, tensors)) != before
        )

    def keep_whole(self, faulty: Callable[[], list[torch.Tensor]]) -> None:
        """Rule out the calls that make or read the tensors whose backward needs the whole batch."""
        self._has_ended = True
        for tensor in faulty():
            _spoil(self._makers.get(id(tensor), (tensor, self.all))[1])
            if tensor.grad_fn is None:
                _spoil(call for call in self.all if self.storage_of(tensor) in call.borrowed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if self._has_ended:
            return result
        operator, kwargs = operator_of(op), kwargs or {}
        if operator.name == "_local_scalar_dense":
            self._note_python_read(args[0], self._is_statistic(args[0]))
        elif not subclasses.wrapper_of_stand_ins(args, kwargs):
            self._note_operation(tensors_in([*args, *kwargs.values()]), tensors_in(result))
            self._computed.update(map(id, tensors_in(result) if operator.name != "_to_copy" else ()))
            if operator.written and not is_batch_norm(operator.name):
                for tensor in operator.written_tensors(args, kwargs):
                    self._note_write(tensor)
        return result

    def contents(self, read: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
        self._note_python_read(tensor, not isinstance(self.state_of(tensor), (Shared, Owned)))
        return super().contents(read, tensor)

    def around(
        self, method: Method, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        storage_of, given = self.storage_of, named_tensors((args, kwargs)).values()
        call = _Call(form_of(method, (args, kwargs)), self._stack, set(map(id, given)))
        self.all.append(call)
        if method != WHOLE_MODEL:  # whose arguments are cut as the batch is
            call.arguments = self._rows(call, (args, kwargs))
        inputs = {storage_of(tensor) for tensor in given}
        for storage in inputs:
            self._holders[storage].append(call)
        fixed = [*module.parameters(), *(buffer for buffer in module.buffers() if not _small(buffer))]
        fixed = [inner for tensor in fixed for inner in subclasses.inner_tensors(tensor)]

        def outside() -> Any:  # a list may be appended to, and `.data` be set, with no operation
            return [(name, id(leaf)) for name, leaf in named_leaves((args, kwargs))], list(
                map(storage_of, fixed)
            )

        before, attributes = outside(), _attributes(module)
        self._stack += (call,)
        try:
            result = run(*args, **kwargs)
            returned = named_tensors(result)
            self._note_crossings(returned.values())
        except BaseException:
            call.is_apart = False
            raise
        finally:
            self._stack = call.outer
        call.results = self._rows(call, result)
        call.shapes = {name: tensor.shape for name, tensor in returned.items()}
        call.is_apart &= (
            outside() == before and bool(call.results) and (bool(call.arguments) or not method[0])
        )
        if not call.is_apart or (call.reads_integers and _attributes(module) != attributes):
            call.is_apart = False
            return result
        if any(tensor.requires_grad for tensor in returned.values()):  # it will read all this again
            self._weights.append((call, fixed, before[1]))
            for storage in call.borrowed - self._restorable:
                self._holders[storage].append(call)
        storages = [storage_of(tensor) for tensor in {id(t): t for t in returned.values()}.values()]
        for storage in storages:
            if storage in inputs or storages.count(storage) > 1:  # their cached copies share no memory
                self._holders[storage].append(call)
        # Under new names, the results can be told from the same tensors where a hook has kept them.
        own = {id(returned[name]) for name in call.results}
        result = map_tensors(lambda tensor: self._renamed(tensor) if id(tensor) in own else tensor, result)
        returned = named_tensors(result)
        call.returned = {name: returned[name] for name in call.results if returned[name].is_floating_point()}
        return result

    def has_other_rows(self, usual: CallTracker) -> bool:
        """Was a number that was moved the count of the samples, as that of the graphs in a batch is?"""
        return any(
            len(shape := own.shapes.get(name, ())) > rows.dim
            and shape[rows.dim] != call.shapes[name][rows.dim]
            for own, call in zip(self.all, usual.all, strict=False)
            if call.is_apart and call.reads_statistic and own.form == call.form
            for name, rows in call.results.items()
        )

    def has_one_row_each(self, model: Split) -> bool:
        """Does each of the model's results that is read have just one entry for a sample?"""
        call = next(call for call in self.all if call.form[0] == WHOLE_MODEL)
        return all(
            name in call.returned and call.shapes[name][rows.dim] == self._size
            for name, rows in model.results.items()
            if name not in model.unread
        )

    def _renamed(self, tensor: torch.Tensor) -> torch.Tensor:
        self._makers[id(tensor)], maker = (tensor, self._stack), self._makers.get(id(tensor))
        alias = _Alias.apply(tensor)
        self._makers[id(tensor)] = maker or (tensor, (self._step,))
        return alias

    def _rows(self, call: _Call, value: Any) -> dict[str, Rows]:
        found, size = {}, len(self.everyone)
        for name, leaf in named_leaves(value):
            state = self.state_of(leaf) if isinstance(leaf, torch.Tensor) else None
            if state is None:
                call.constants.append(
                    (name, leaf if isinstance(leaf, (int, float, str, torch.Size)) else None)
                )
            elif isinstance(state, Shared):
                call.constants.append((name, leaf.shape))
            elif isinstance(state, Owned) and state == Owned(state.dim, state.run, self.everyone):
                assert state.dim is not None
                count, rest = divmod(leaf.shape[state.dim], size * state.run)
                found[name] = Rows(state.dim, count == 1)
                call.is_apart &= not rest and 1 in (count, state.run)
            else:
                call.is_apart = False
        return found

    def _note_reads(self, tensors: Sequence[torch.Tensor]) -> None:
        self.read.update(map(id, tensors))
        self._note_crossings(tensors)

    def _note_crossings(self, tensors: Iterable[torch.Tensor]) -> None:
        """Samples and graphs may enter a call only as its arguments, and samples leave only as its result."""
        for tensor in tensors:
            makers = self._makers.setdefault(id(tensor), (tensor, (self._step,)))[1]
            if makers == self._stack:
                continue
            if has_samples := self.depends_on_samples(tensor):
                _spoil(call for call in makers if call not in self._stack)
            if has_samples or (tensor.requires_grad and id(tensor) in self._computed):
                _spoil(call for call in self._stack if call not in makers and id(tensor) not in call.given)

    def _note_python_read(self, tensor: torch.Tensor, is_statistic: bool) -> None:
        """Nothing follows a number in Python. A size or a check is harmless, if it stays within the call."""
        self._note_reads([tensor])
        for call in self._stack if self.depends_on_samples(tensor) else ():
            call.is_apart &= not tensor.is_floating_point()
            call.reads_integers |= is_statistic or tensor.dtype is not torch.bool
            call.reads_statistic |= is_statistic

    def _note_operation(self, read: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        call, storage_of = self._stack[-1], self.storage_of
        if current_backward() != -1:  # a gradient penalty needs the graph
            _spoil(self.all)
        self._note_reads(read)
        old = set(map(storage_of, read))
        for storage, each in itertools.product(old, self._stack):
            if each not in self._allocators.get(storage, ()):
                each.borrowed.add(storage)
        call.weights.update(storage_of(tensor) for tensor in read if isinstance(tensor, nn.Parameter))
        for tensor in results:
            if not any(tensor is each for each in read):
                self._makers[id(tensor)] = tensor, self._stack
            if (storage := storage_of(tensor)) not in old:
                self._allocators[storage] = self._stack
                call.made_bytes += storage.nbytes

    def _note_write(self, tensor: torch.Tensor) -> None:
        """A call may write to what it has made, and to state that can be put back and has no samples."""
        storage = self.storage_of(tensor)
        _spoil(self._holders.get(storage, ()))
        if storage not in self._restorable or self.depends_on_samples(tensor):
            _spoil(call for call in self._stack if call not in self._allocators.get(storage, ()))


def cut_of(runs: Sequence[CallTracker]) -> Cut | None:
    """Return the outermost calls that are apart, and alike, on every batch; None if they are a small part."""
    found: dict[Form, list[list[_Call]]] = defaultdict(lambda: [[] for _ in runs])
    for index, run in enumerate(runs):
        for call in run.all:
            found[call.form][index].append(call)
    splits = {}
    for form, each in found.items():
        calls = [call for calls in each for call in calls]
        layouts, constants = (
            [(c.arguments, c.results) for c in calls],
            [[c.constants for c in cs] for cs in each],
        )
        if all(call.is_apart for call in calls) and _alike(layouts) and _alike(constants):
            unread = [
                {name for name, tensor in call.returned.items() if id(tensor) not in run.read}
                for run, calls in zip(runs, each, strict=True)
                for call in calls
            ]
            splits[form] = Split(*layouts[0], frozenset(set.intersection(*unread)))
    # A traced forward has no calls of methods, so the modules below those count too.
    outermost = {
        call.form: splits[call.form]
        for call in runs[0].all
        if call.form in splits and not any(o.form in splits and o.form[0][1] == CALL for o in call.outer)
    }
    cut, balance = Cut(outermost), [0, 0]
    for call in runs[0].all:
        sign = 1 if any(each.form in splits for each in (call, *call.outer)) else -1
        balance[0] += sign * call.made_bytes
        balance[1] += sign * sum(storage.nbytes for storage in call.weights)
    return cut if cut.whole_model or max(balance) > 0 else None


def _alike(items: list[Any]) -> bool:
    return all(item == items[0] for item in items)


def _spoil(calls: Iterable[_Call]) -> None:
    for call in calls:
        call.is_apart = False


def _attributes(module: nn.Module) -> list[Any]:
    values = (value for each in module.modules() for value in vars(each).values())
    return [(id(value), len(value) if isinstance(value, (list, dict)) else None) for value in values]


def _small(tensor: torch.Tensor) -> bool:
    return not tensor.requires_grad and (tensor.dim() <= 1 or tensor.nbytes <= _SMALL_BYTES)
