"""What capture assumes when the step looks at a value that depends on the weights."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxmem._torch.dispatch import schema, untraced
from fxmem.capture.paths.draws import Draws
from fxmem.capture.recorder import nonzero_bounds
from fxmem.capture.sandbox.watchdog import Endless
from fxmem.capture.stack_trace import user_line
from fxmem.capture.tensors import lazy_values
from fxmem.capture.tensors.lazy_values import Doubt, Value
from fxmem.capture.tensors.op_schema import MASKS, Operator, map_arguments, map_tensors
from fxmem.capture.tensors.standin import Handle

aten = torch.ops.aten
LARGEST_COMPUTED_VALUE = 2**28  # bytes; a larger one counts as unknown unless real values were asked for
MOST_BRANCHES_AT_A_LINE = 2000
_LARGER_SCALAR, _LARGER_ENTRY = 127, 5  # past the usual lower limits; entries may be counts of repeats
_REAL = "Pass real_values=True to compute it on the CPU instead."

# Operations that pick entries, and the position of the indices among their results.
_SELECTIONS = {
    aten.topk.default: 1,
    aten.sort.default: 1,
    aten.sort.stable: 1,
    aten.max.dim: 1,
    aten.min.dim: 1,
    aten.argmax.default: 0,
    aten.argmin.default: 0,
    aten.multinomial.default: 0,
}
_COMPARISONS = {"gt": True, "ge": True, "lt": True, "le": True, "ne": True, "eq": False}
_FINITE_TESTS = ("isnan", "isinf", "isposinf", "isneginf")


@dataclass(frozen=True)
class Scenario:
    """Which way the unknowns fall in one capture."""

    skewed: bool = False  # every row selects the same entries, not its even share
    flipped: frozenset[str] = frozenset()  # lines whose branch goes the other way
    larger: bool = False  # an unknown number that may set a size is more than 1


@dataclass
class Guesser:
    """Answers the step's questions about values, and keeps a list of the answers that were assumed."""

    scenario: Scenario
    real_values: bool
    guesses: list[str] = field(default_factory=list)  # one warning for each assumed read
    branches: list[str] = field(default_factory=list)  # the lines of assumed branches, in order
    asked: int = 0  # how often the step has looked at a value, known or not
    routed: bool = False
    numbers: dict[str, bool] = field(default_factory=dict)  # lines that read one unknown; is it an integer?
    draws: Draws = field(default_factory=Draws)
    is_before_backward: Callable[[], bool] = lambda: True
    _branch_counts: Counter[str] = field(default_factory=Counter)

    def assumed_value(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        position: int,
        meta: torch.Tensor,
    ) -> Value | None:
        """Return stand-by contents for a result of unknown arguments, if it is one that steers a program."""
        if _SELECTIONS.get(operator.op) == position:
            names = [argument.name for argument in schema(operator.op).arguments]
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            dim = given.get("dim", None if position == 0 and operator.name != "multinomial" else -1)
            shape = args[0].shape
            skewed = self.scenario.skewed
            return lazy_values.constant(lambda: _selection(shape, dim, meta, skewed), meta, Doubt.ROUTING)
        if meta.dtype is not torch.bool:
            return None
        if operator.name in _FINITE_TESTS:
            answer, doubt = False, Doubt.FINITE
        elif operator.name in ("eq", "ne") and args[0] is args[1]:
            answer, doubt = operator.name == "eq", Doubt.FINITE
        elif operator.name in _COMPARISONS:
            infinite = isinstance(args[1], float) and abs(args[1]) == float("inf")
            answer, doubt = _COMPARISONS[operator.name], Doubt.FINITE if infinite else Doubt.COMPARISON
        else:
            return None
        return lazy_values.constant(lambda: torch.full(meta.shape, answer, device="cpu"), meta, doubt)

    def read(self, handle: Handle) -> torch.Tensor:
        """Return a real tensor with the contents of a stand-in, or with assumed ones."""
        self.asked += 1
        value = self._usable(handle)
        if value is not None:
            self._note(value.doubt)
            return value.read(handle.meta)
        self._guess(f"reads a value that fxmem cannot know without the weights; assumed 1. {_REAL}")
        meta, number = handle.meta, 1
        if self.is_before_backward() and meta.dtype is not torch.bool:
            self.numbers[user_line()] = not meta.is_floating_point()
            if self.scenario.larger:
                number = _LARGER_SCALAR if meta.numel() == 1 else _LARGER_ENTRY
        with untraced():
            return torch.full((), number, dtype=meta.dtype, device="cpu").expand(meta.shape)

    def answer(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        handle_of: Callable[[Any], Handle],
    ) -> Any:
        """Return the result of an operation that reads values: a number, or meta tensors.

        Real tensors among the results are the contents, which the caller may keep.
        """
        op, self.asked = operator.op, self.asked + 1
        if op is aten._local_scalar_dense.default:
            return self._scalar(handle_of(args[0]))
        if op in (aten.equal.default, aten.allclose.default):
            if any(self._usable(handle_of(tensor)) is None for tensor in args[:2]):
                return args[0].shape == args[1].shape and self._branch(args[0] is args[1])
        elif op is aten.index.Tensor:
            indices = [entry for index in args[1] for entry in self._as_positions(index, handle_of)]
            return aten.index.Tensor(handle_of(args[0]).meta, indices)
        elif op is aten.masked_select.default:
            mask = self._mask(handle_of(args[1]))
            with untraced():
                count = int(mask.expand(torch.broadcast_shapes(args[0].shape, mask.shape)).count_nonzero())
            return handle_of(args[0]).meta.new_empty(count)
        elif op is aten.nonzero.default:
            mask = self._mask(handle_of(args[0]))
            with untraced():
                return mask.nonzero()
        elif op is aten._pack_padded_sequence.default:
            return self._packed(handle_of(args[0]).meta, self.read(handle_of(args[1])), args[2])
        elif operator.name == "nms" and any(self._usable(handle_of(t)) is None for t in args[:2]):
            self._guess(f"suppresses boxes by scores that depend on the weights; assumed all stay. {_REAL}")
            with untraced():
                return torch.arange(args[0].shape[0], device="cpu")
        read = self._distinct if "unique" in operator.name else self.read
        real_args, real_kwargs = map_arguments(args, kwargs, lambda tensor: read(handle_of(tensor)))
        with untraced():
            return lazy_values.run_on_cpu(operator, real_args, real_kwargs)

    def _usable(self, handle: Handle) -> Value | None:
        value = handle.allocation.value
        if value is None or (value.cost > LARGEST_COMPUTED_VALUE and not self.real_values):
            return None
        return value

    def _scalar(self, handle: Handle) -> Any:
        value = self._usable(handle)
        if handle.meta.dtype is torch.bool and (value is None or value.doubt & Doubt.COMPARISON):
            contents = None if value is None else value.read(handle.meta)
            with untraced():
                usual = contents is None or bool(contents)
            return self._branch(usual)
        if value is not None and not value.doubt:
            return value.number(handle.layout)
        contents = self.read(handle)
        with untraced():
            return contents.item()

    def _branch(self, usual: bool) -> bool:
        line = user_line()
        self.branches.append(line)
        self._branch_counts[line] += 1
        if self._branch_counts[line] > MOST_BRANCHES_AT_A_LINE:
            raise Endless(
                f"The step does not end: the loop at {line} waits for a value that depends on the weights. "
                + _REAL
            )
        self._guess(f"branches on a value that depends on the weights; took the costlier way. {_REAL}")
        return usual != (line in self.scenario.flipped)

    def _mask(self, handle: Handle) -> torch.Tensor:
        value = self._usable(handle)
        if value is not None and not value.doubt & Doubt.COMPARISON:
            return self.read(handle)
        count = nonzero_bounds.most_set(handle)
        amount = "all of them" if count == handle.meta.numel() else "as many as the code before it allows"
        self._guess(f"selects elements by values that depend on the weights; assumed {amount}. {_REAL}")
        with untraced():
            if count < handle.meta.numel():
                return (torch.arange(handle.meta.numel(), device="cpu") < count).view(handle.meta.shape)
            return torch.ones((), dtype=torch.bool, device="cpu").expand(handle.meta.shape)

    def _as_positions(self, index: Any, handle_of: Callable[[Any], Handle]) -> Sequence[Any]:
        if index is None or index.dtype not in MASKS:
            return [map_tensors(index, lambda tensor: handle_of(tensor).meta)]
        mask = self._mask(handle_of(index))
        with untraced():
            return [torch.empty(int(mask.count_nonzero()), dtype=torch.int64, device="meta")] * mask.dim()

    def _distinct(self, handle: Handle) -> torch.Tensor:
        if self._usable(handle) is not None:
            return self.read(handle)
        self._guess(f"counts distinct values that depend on the weights; assumed all differ. {_REAL}")
        with untraced():
            return (
                torch.arange(handle.meta.numel(), device="cpu").to(handle.meta.dtype).view(handle.meta.shape)
            )

    def _packed(self, padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
        with untraced():
            outline = torch.zeros(padded.shape[:2], dtype=torch.uint8, device="cpu")
            rows, batch_sizes = aten._pack_padded_sequence(outline, lengths, batch_first)
            return padded.new_empty((len(rows), *padded.shape[2:])), batch_sizes

    def _note(self, doubt: int) -> None:
        if doubt & Doubt.COMPARISON:
            self._guess(f"reads the outcome of comparing values that depend on the weights. {_REAL}")
        elif doubt & Doubt.ROUTING:
            self.routed = True
            self._guess(
                "reads which entries are the largest (expert routing, say), which depends on the weights; "
                f"assumed an even spread, and for the upper bound that all rows choose alike. {_REAL}"
            )
        elif doubt & Doubt.RANDOM:
            self._guess("reads random numbers; took the costliest outcome, or of a mask a typical one.")
        elif doubt & Doubt.FINITE:
            self._guess("tests for NaN or infinity; assumed there is none.")

    def _guess(self, text: str) -> None:
        self.guesses.append(f"{user_line(sys._getframe(1))} {text}")


def _selection(shape: torch.Size, dim: int | None, meta: torch.Tensor, skewed: bool) -> torch.Tensor:
    """Return indices along `dim` that give each entry an even share of the rows, or the first ones all."""
    if dim is None or not shape or meta.numel() == 0:
        return torch.zeros(meta.shape, dtype=meta.dtype, device="cpu")
    dim %= len(shape)
    choices, rows = shape[dim], shape.numel() // shape[dim]
    k = meta.numel() // rows
    stride = 0 if skewed else k if k < choices else 1
    picks = (torch.arange(rows, device="cpu")[:, None] * stride + torch.arange(k, device="cpu")) % choices
    return picks.view(*shape[:dim], *shape[dim + 1 :], k).movedim(-1, dim).reshape(meta.shape)
