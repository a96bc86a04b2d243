"""The contents of stand-ins, computed only if the step reads them.

A storage whose contents do not depend on the weights has a `Value`: a recipe for its bytes. Library code
that looks at ids, masks or positions therefore takes the branch that it takes in a real run, and nothing
is computed for the many values that nobody looks at.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxmem._torch.dispatch import schema, untraced
from fxmem.capture.tensors.op_schema import Operator, map_arguments, tensors_in
from fxmem.capture.tensors.strides import Layout
from fxmem.devices.cuda.cpu_fallbacks import run_on_host

aten = torch.ops.aten
Steer = Callable[[Sequence[Any], torch.Tensor], None]  # may overwrite a draw's result, given its arguments


class Doubt(enum.IntFlag):
    """The assumptions that a value rests on."""

    NONE = 0
    ROUTING = enum.auto()  # which entries are the largest
    COMPARISON = enum.auto()  # how unknown numbers compare
    FINITE = enum.auto()  # that unknown numbers are finite
    RANDOM = enum.auto()  # one draw of random numbers


class Computation:
    """Makes real storages from the values in `needs`, at most once."""

    __slots__ = ("compute", "needs", "numbers", "results")

    def __init__(self, compute: Callable[[], Sequence[Any]], needs: Sequence[Value] = ()) -> None:
        self.compute: Callable[[], Sequence[Any]] | None = compute
        self.needs = needs
        self.results: Sequence[Any] = ()
        self.numbers: dict[tuple[int, str], Any] = {}  # that were read from them


class Value(NamedTuple):
    """One version of a storage's contents."""

    computation: Computation
    position: int
    doubt: int  # `Doubt` bits; a plain int, because every operation combines them
    cost: int  # the largest storage that computing it takes, in bytes

    def read(self, meta: torch.Tensor) -> torch.Tensor:
        """Return the real tensor that `meta` describes. It must not be written to."""
        with untraced():
            _finish(self.computation)
            return _view(self.computation.results[self.position], meta)

    def number(self, layout: Layout) -> Any:
        """Return the one element that `layout` describes. Optimizers ask for their counters repeatedly."""
        numbers, key = self.computation.numbers, (self.position, layout.exact)
        if key not in numbers:
            with untraced():
                _finish(self.computation)
                numbers[key] = _view(_storage(self), layout.meta).item()
        return numbers[key]


class _Argument(NamedTuple):
    value: Value
    meta: torch.Tensor
    storage: Any  # which may share its value with others


def _finish(goal: Computation) -> None:
    # Chains grow as long as the step, so this cannot recurse.
    stack = [goal]
    while stack:
        top = stack[-1]
        waiting = [value.computation for value in top.needs if value.computation.compute is not None]
        if waiting:
            stack += waiting
            continue
        stack.pop()
        if top.compute is not None:
            top.results, top.compute, top.needs = top.compute(), None, ()


def _view(storage: torch.UntypedStorage, meta: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
    return tensor.set_(storage, meta.storage_offset(), meta.shape, meta.stride())


def _laid_out(tensor: torch.Tensor, meta: torch.Tensor) -> torch.UntypedStorage:
    """Return a storage in which `meta`'s layout finds the elements of `tensor`."""
    layout = (tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.shape)
    if tensor.is_cpu and layout == (meta.stride(), meta.storage_offset(), meta.dtype, meta.shape):
        return tensor.untyped_storage()
    storage = torch.zeros(meta.untyped_storage().nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
    if tensor.numel() == meta.numel():  # else it is a kernel's private workspace, which nobody reads
        _view(storage, meta).copy_(tensor.reshape(meta.shape))
    return storage


def constant(make: Callable[[], torch.Tensor], meta: torch.Tensor, doubt: int = 0) -> Value:
    """Return the value of a storage that holds `make()` in the layout of `meta`."""
    computation = Computation(lambda: [_laid_out(make(), meta)])
    return Value(computation, 0, int(doubt), meta.untyped_storage().nbytes())


def existing(tensor: torch.Tensor) -> Value:
    """Return the value of the whole storage behind a real tensor."""
    return Value(Computation(lambda: [tensor.untyped_storage().cpu()]), 0, 0, 0)


def derived(
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    handle_of: Callable[[torch.Tensor], Any],
    written: Sequence[torch.Tensor],
    made: Sequence[tuple[int, torch.Tensor]],
    steer: Steer | None = None,
) -> list[Value]:
    """Return the values that one call leaves: in the `written` arguments, then in its new outputs.

    `made` has the position among the call's tensor results, and the meta tensor, of each new output.
    """
    needs: list[Value] = []

    def freeze(tensor: torch.Tensor) -> Any:
        handle = handle_of(tensor)
        value, meta = handle.allocation.value, handle.meta
        if value is None or operator.ignores_values:
            return meta
        needs.append(value)
        return _Argument(value, meta, handle.allocation.storage)

    frozen_args, frozen_kwargs = map_arguments(args, kwargs, freeze)
    changed = [(each.storage, each.value) for each in (handle_of(tensor).allocation for tensor in written)]

    def compute() -> list[Any]:
        copies = {storage: _storage(value).clone() for storage, value in changed if value is not None}

        def thaw(item: Any) -> Any:
            if isinstance(item, _Argument):
                copy = copies.get(item.storage)
                return _view(_storage(item.value) if copy is None else copy, item.meta)
            if isinstance(item, torch.Tensor):
                return torch.zeros((), dtype=item.dtype, device="cpu").expand(item.shape)
            return [thaw(entry) for entry in item] if isinstance(item, (list, tuple)) else item

        real_kwargs = {name: thaw(item) for name, item in frozen_kwargs.items()}
        real_args = thaw(frozen_args)
        results = run_on_host(operator.op, real_args, real_kwargs)
        results = results or tensors_in(run_on_cpu(operator, real_args, real_kwargs))
        if steer is not None:
            steer(real_args, results[0])
        return [
            *(copies[storage] for storage, _ in changed),
            *(_laid_out(results[i], meta) for i, meta in made),
        ]

    doubt = int(Doubt.RANDOM) if operator.draws(args, kwargs) else 0
    cost = max((meta.untyped_storage().nbytes() for _, meta in made), default=0)
    for value in needs:
        doubt, cost = doubt | value.doubt, max(cost, value.cost)
    computation = Computation(compute, needs)
    return [Value(computation, index, doubt, cost) for index in range(len(changed) + len(made))]


def _storage(value: Value) -> torch.UntypedStorage:
    return value.computation.results[value.position]


def run_on_cpu(operator: Operator, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run an operation on real tensors, drawing from nobody's random generator."""
    op, args, kwargs = operator.op, list(args), dict(kwargs)
    kwargs.pop("pin_memory", None)
    if operator.takes_device:
        kwargs["device"] = torch.device("cpu")
    if operator.draws(tuple(args), kwargs):
        return _draw(op, args, kwargs)
    result = op(*args, **kwargs)
    return result.zero_() if operator.is_uninitialised else result


def _draw(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    generator = torch.Generator().manual_seed(0)
    if op is aten.native_dropout.default:
        mask = torch.rand(args[0].shape, generator=generator, device="cpu") >= args[1]
        return args[0] * mask / max(1 - args[1], 1e-12), mask
    names = {argument.name for argument in schema(op).arguments} - {"generator"}
    for overload in op.overloadpacket.overloads():
        seeded = getattr(op.overloadpacket, overload)
        arguments = {argument.name: argument for argument in schema(seeded).arguments}
        if "generator" not in arguments or arguments.keys() - {"generator"} != names:
            continue
        if "generator" in {argument.name for argument in schema(op).arguments} and seeded is not op:
            continue
        position = list(arguments).index("generator")
        return seeded(*args[:position], **{**kwargs, "generator": generator})
    state = torch.default_generator.get_state()  # the operation takes no generator of ours
    try:
        return op(*args, **kwargs)
    finally:
        torch.default_generator.set_state(state)
