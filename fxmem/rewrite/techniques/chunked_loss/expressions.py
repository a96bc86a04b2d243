"""Any row-wise expression of logits, and its reduction over the classes, a chunk of rows at a time.

Only the heads' matmuls are differentiated by hand. All else is the user's own calls, under autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from fxmem._torch import autograd as private
from fxmem.rewrite.state.arg_spec import leaves, map_leaves
from fxmem.rewrite.techniques.chunked_loss.formulas import Formula, Kind, Step, add_product, wide
from fxmem.rewrite.techniques.chunked_loss.kernel import Footprint, dense_gradients, total_bytes

# A matmul is slow on few rows and element-wise work is not, so that runs on parts of a chunk.
_PARTS = 4
_STEPS: dict[Kind, Callable[..., torch.Tensor]] = {
    **dict.fromkeys((Kind.ADD, Kind.OFFSET, Kind.SHIFT), torch.add),
    **dict.fromkeys((Kind.SCALE, Kind.GAIN), torch.mul),
    Kind.CAST: torch.Tensor.to,
    Kind.TANH: torch.tanh,
    Kind.SIGMOID: torch.sigmoid,
}


@dataclass(frozen=True, eq=False)
class Rows:
    """An operand with the rows of the logits, and a last dimension of its own."""

    tensor: torch.Tensor


@dataclass(frozen=True)
class _Slot:
    is_result: bool  # of a node, or else one of the tensors
    index: int


@dataclass(frozen=True)
class _Node:
    function: Any
    arguments: Any
    dtype: torch.dtype
    casts: bool  # its inputs to that dtype, as autocast did

    @property
    def slots(self) -> list[_Slot]:
        return [leaf for leaf in leaves(self.arguments) if type(leaf) is _Slot]

    def filled(self, tensors: Sequence[Any], results: Any) -> Any:
        def value(leaf: Any) -> Any:
            return (results if leaf.is_result else tensors)[leaf.index] if type(leaf) is _Slot else leaf

        return map_leaves(value, self.arguments)

    def run(self, tensors: Sequence[Any], results: Any) -> Any:
        def cast(leaf: Any) -> Any:
            is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
            return leaf.to(self.dtype) if self.casts and is_float else leaf

        args, kwargs = map_leaves(cast, self.filled(tensors, results))
        return self.function(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Expression:
    """Calls on tensors whose last dimension is the classes. Equal calls are made once."""

    nodes: tuple[_Node, ...]
    tensors: tuple[Any, ...]  # the first has the rows
    per_row: tuple[bool, ...]
    classes: int

    @classmethod
    def call(
        cls, function: Any, arguments: Any, dtype: torch.dtype, classes: int, casts: bool = False
    ) -> Expression:
        """The args and kwargs hold expressions, `Rows`, tensors that all rows share, and constants."""
        nodes: list[_Node] = []
        operands: dict[tuple[int, bool], torch.Tensor] = {}

        def operand(tensor: torch.Tensor, per_row: bool) -> _Slot:
            operands[id(tensor), per_row] = tensor
            return _Slot(False, list(operands).index((id(tensor), per_row)))

        def slot(leaf: Any) -> Any:
            if isinstance(leaf, Rows):
                return operand(leaf.tensor, True)
            if not isinstance(leaf, Expression):
                return operand(leaf, False) if isinstance(leaf, torch.Tensor) else leaf
            tensors, results = list(map(operand, leaf.tensors, leaf.per_row)), list[_Slot]()
            for node in leaf.nodes:
                node = replace(node, arguments=node.filled(tensors, results))
                nodes.extend([node] * (node not in nodes))
                results.append(_Slot(True, nodes.index(node)))
            return results[-1]

        slot(next(leaf for leaf in leaves(arguments) if isinstance(leaf, (Expression, Rows))))
        last = _Node(function, map_leaves(slot, arguments), dtype, casts)
        return cls((*nodes, last), tuple(operands.values()), tuple(kind for _, kind in operands), classes)

    @classmethod
    def of(cls, formula: Formula | Expression) -> Expression:
        if isinstance(formula, Expression):
            return formula
        stack: list[Expression] = []
        for step, at in formula.placed():
            if step.kind is Kind.PRODUCT:
                hidden, *weights = formula.tensors[at : at + 3]
                stack.append(
                    cls.call(F.linear, ((Rows(hidden), *weights), {}), step.dtype, formula.classes, True)
                )
            elif step.kind is Kind.ADD:
                stack[-2:] = [stack[-2].then(step, stack[-1])]
            else:
                stack[-1] = stack[-1].then(
                    step, *formula.tensors[at : at + (step.kind in (Kind.GAIN, Kind.SHIFT))]
                )
        return stack[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.nodes[-1].dtype

    def then(self, step: Step, *others: Any) -> Expression:
        constant: Any = {Kind.CAST: [step.dtype], Kind.SCALE: [step.number], Kind.OFFSET: [step.number]}
        arguments: Any = (self, *constant.get(step.kind, others)), {}
        return self.call(_STEPS[step.kind], arguments, step.dtype, self.classes)

    def with_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Expression:
        pairs = zip(self.tensors, self.per_row, strict=True)
        return self.with_tensors([change(tensor) if per_row else tensor for tensor, per_row in pairs])

    def with_classes(self, part: slice) -> Expression:
        bounds = part.indices(self.classes)
        return self.call(_columns, ((self, *bounds), {}), self.dtype, len(range(*bounds)))

    def with_tensors(self, tensors: Sequence[Any]) -> Expression:
        return replace(self, tensors=tuple(tensors))

    def dense(self, known: dict[int, torch.Tensor] | None = None) -> Any:
        """Return the last call's result, given those of some others. Autocast must be off."""
        results = dict(known or {})
        last = {slot.index: at for at, node in enumerate(self.nodes) for slot in node.slots if slot.is_result}
        for at, node in enumerate(self.nodes):
            if at not in results:
                results[at] = node.run(self.tensors, results)
            results = {index: result for index, result in results.items() if last.get(index) != at}
        return results[len(self.nodes) - 1]

    def reduced(self, like: Sequence[torch.Tensor], chunk_rows: int) -> tuple[torch.Tensor, ...]:
        """Return the last call's results, with the rows in one dimension. `like` are those for one row."""
        flat = self.with_rows(lambda tensor: tensor.reshape(-1, tensor.shape[-1]))
        layouts = [(each.shape[1:], each.dtype) for each in like]
        return _Reduced.apply(flat.with_tensors(()), layouts, chunk_rows, *flat.tensors)


def row_losses(function: Any, input: Any, target: Any, weight: Any, **kwargs: Any) -> torch.Tensor:
    """Call `F.cross_entropy` or `F.nll_loss` on operands that are all matrices."""
    target = target if target.is_floating_point() else target.squeeze(1)
    return function(input, target, weight if weight is None else weight[0], reduction="none", **kwargs)


def _columns(values: torch.Tensor, start: int, stop: int, step: int) -> torch.Tensor:
    return values[..., start:stop:step]


class _Reduced(torch.autograd.Function):
    """Backward makes each chunk again, since only then are the rows' gradients known."""

    @staticmethod
    def forward(ctx: Any, bare: Expression, layouts: Any, chunk_rows: int, *tensors: Any) -> Any:
        ctx.bare, ctx.chunk_rows = bare, chunk_rows
        ctx.save_for_backward(*tensors)
        results = [tensors[0].new_empty((len(tensors[0]), *shape), dtype=dtype) for shape, dtype in layouts]
        with private.without_autocast():
            rows = _Sweep(bare.with_tensors(tensors), chunk_rows)
            for start in range(0, len(tensors[0]), chunk_rows):
                rows.forward(slice(start, start + chunk_rows), results)
        ctx.fxmem_footprint = rows.footprint(ctx.needs_input_grad[3:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> tuple[Any, ...]:  # type: ignore[override]
        """Of several results, such as values and indices, only the first has a gradient."""
        tensors = ctx.saved_tensors
        expression = ctx.bare.with_tensors(tensors)
        if torch.is_grad_enabled():
            return None, None, None, *dense_gradients(expression, _first, gradient)
        with private.without_autocast():
            totals = [
                torch.zeros_like(tensor, dtype=tensor.dtype if per_row else wide(tensor.dtype))
                if want
                else None
                for tensor, per_row, want in zip(
                    tensors, expression.per_row, ctx.needs_input_grad[3:], strict=True
                )
            ]
            rows = _Sweep(expression, ctx.chunk_rows)
            for start in range(0, len(gradient), ctx.chunk_rows):
                rows.backward(slice(start, start + ctx.chunk_rows), gradient, totals)
            del rows
            return (
                None,
                None,
                None,
                *(t if t is None else t.to(o.dtype) for t, o in zip(totals, tensors, strict=True)),
            )


def _first(result: Any) -> torch.Tensor:
    return leaves(result)[0]


class _Sweep:
    """One pass over the rows."""

    def __init__(self, expression: Expression, chunk_rows: int) -> None:
        self.expression, self.chunk_rows = expression, chunk_rows
        self.products = {at: node for at, node in enumerate(expression.nodes) if node.function is F.linear}
        self.weights = {
            (slot, node.dtype): expression.tensors[slot.index].to(node.dtype)
            for node in self.products.values()
            for slot in node.slots[1:]
        }

    def footprint(self, wanted: Sequence[bool]) -> Footprint:
        expression, rows = self.expression, min(self.chunk_rows, len(self.expression.tensors[0]))
        size = max(wide(node.dtype).itemsize for node in expression.nodes)
        others = len(expression.nodes) - len(self.products) + 2  # each one's result, and backward's
        row = sum(node.dtype.itemsize for node in self.products.values()) + size * others // _PARTS
        each = zip(expression.tensors, wanted, expression.per_row, strict=True)
        narrow = total_bytes(t for t, want, own in each if want and not own and t.dtype != wide(t.dtype))
        is_cross_entropy = len(expression.nodes) == 2 and expression.nodes[-1].function is row_losses
        return Footprint(0, rows * expression.classes * row + narrow, is_cross_entropy)

    def _operands(self, node: _Node, rows: slice) -> list[torch.Tensor]:
        hidden, *weights = node.slots
        first = self.expression.tensors[hidden.index][rows].to(node.dtype)
        return [first, *(self.weights[slot, node.dtype] for slot in weights)]

    def _parts(self, rows: slice) -> Iterator[tuple[slice, Expression]]:
        chunk = self.expression.with_rows(lambda tensor: tensor[rows])
        size = -(-self.chunk_rows // _PARTS)
        for part in (slice(start, start + size) for start in range(0, len(chunk.tensors[0]), size)):
            yield part, chunk.with_rows(lambda tensor, part=part: tensor[part])  # type: ignore[misc]

    def forward(self, rows: slice, results: list[torch.Tensor]) -> None:
        logits = {at: F.linear(*self._operands(node, rows)) for at, node in self.products.items()}
        for part, expression in self._parts(rows):
            found = leaves(expression.dense({at: each[part] for at, each in logits.items()}))
            for result, each in zip(results, found, strict=True):
                result[rows][part].copy_(each)

    def backward(self, rows: slice, gradient: torch.Tensor, totals: list[Any]) -> None:
        """The logits become their own gradient in place."""
        totals = [
            t[rows] if t is not None and own else t
            for t, own in zip(totals, self.expression.per_row, strict=True)
        ]
        logits = {at: F.linear(*self._operands(node, rows)) for at, node in self.products.items()}
        trained = [
            at for at, node in self.products.items() if any(totals[s.index] is not None for s in node.slots)
        ]
        for part, expression in self._parts(rows):
            known = {at: each[part].detach().requires_grad_(at in trained) for at, each in logits.items()}
            self._differentiate(expression, known, part, gradient[rows][part], totals)
        for at in trained:
            hidden, weight, *_ = self._operands(self.products[at], rows)
            add_product(
                [totals[slot.index] for slot in self.products[at].slots], hidden, weight, logits.pop(at)
            )

    @staticmethod
    def _differentiate(
        part: Expression,
        logits: dict[int, torch.Tensor],
        rows: slice,
        gradient: torch.Tensor,
        totals: list[Any],
    ) -> None:
        tensors = [
            t.detach().requires_grad_(total is not None)
            for t, total in zip(part.tensors, totals, strict=True)
        ]
        inputs = [tensor for tensor in (*logits.values(), *tensors) if tensor.requires_grad]
        with torch.enable_grad():
            result = _first(part.with_tensors(tensors).dense(logits))
        found = (
            torch.autograd.grad(result, inputs, gradient, allow_unused=True) if result.requires_grad else ()
        )
        gradients = {
            id(tensor): each for tensor, each in zip(inputs, found, strict=False) if each is not None
        }
        for tensor in logits.values():
            tensor.copy_(gradients[id(tensor)]) if id(tensor) in gradients else tensor.zero_()
        for tensor, total, per_row in zip(tensors, totals, part.per_row, strict=True):
            if id(tensor) in gradients:
                (total[rows] if per_row else total).add_(gradients[id(tensor)])
