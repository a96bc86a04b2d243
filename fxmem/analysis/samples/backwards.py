"""Check the user's own backward code: that of `autograd.Function`s, and gradient hooks.

Each micro-batch runs it once. So a gradient that it gives must belong to single samples, or be linear in
what it is given: a constant would be added each time, and a bound would hold for each part of a sum.
"""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fxmem._torch import autograd as private
from fxmem._torch import dispatch
from fxmem._torch.operators import gradient_types
from fxmem._torch.rewrite import DispatchMode
from fxmem.analysis.samples.owners import Mixed, Owned, Shared, Total
from fxmem.analysis.samples.tracker import UNKNOWN_OPERATION, SampleTracker
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.stack_trace import is_installed, is_users
from fxmem.capture.tensors.op_schema import Kind, operator_of, tensors_in
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import FxmemError
from fxmem.graph import Storage

# The arguments that an operation adds to its result, or sets beside it.
_TERMS = {
    **dict.fromkeys(("add", "sub", "rsub", "where"), ("self", "other")),
    **dict.fromkeys(("cat", "stack"), ("tensors",)),
    **dict.fromkeys(("addmm", "addmv", "addr", "addbmm", "baddbmm", "addcmul"), ("self",)),
    **dict.fromkeys(("masked_fill", "index_fill", "constant_pad_nd"), ("self", "value")),
    **dict.fromkeys(("index_add", "index_copy"), ("self", "source")),
    **dict.fromkeys(("scatter", "scatter_add"), ("self", "src", "value")),
    **{"index_put": ("self", "values"), "copy": ("src",), "fill": ("value",)},
}
# These are linear in any one of their other arguments, as are autograd's own kernels.
_PRODUCTS = {"addmm", "addmv", "addr", "addbmm", "baddbmm", "addcmul", "mul", "mm", "bmm", "mv", "dot"}
_PRODUCTS |= {"div", "neg", "sum", "mean", "cumsum", "_to_copy", "clone", "_unsafe_view", "repeat", "roll"}
_PRODUCTS |= {"index", "index_select", "gather", "flip", "tril", "triu", "convolution", "nan_to_num"}
_CHECKS = {"isnan", "isinf", "eq", "ne"}  # the same for almost all gradients
# What Python is told in turn when it asks about a gradient, so that it takes both ways at a threshold.
_ANSWERS = (False, 1e-12), (True, 1e12)
_READS = "reads a gradient's value, which differs in a micro-batch"


def _is_own(code: Any) -> bool:
    """An installed package's backward may gather weights or launch kernels that cannot be followed."""
    name = getattr(getattr(code, "func", code), "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return is_users(file) and not is_installed(file)


def own_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list(filter(_is_own, private.tensor_hooks(tensor)))


class OwnBackwards(DispatchMode):
    """Stands above a tracker in forward, and notes what gets a gradient."""

    def __init__(self, tracker: SampleTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self._tensors: dict[int, torch.Tensor] = {}
        self._outputs: dict[Any, dict[int, torch.Tensor]] = {}  # of each node, before any write to them

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in([*args, *(kwargs or {}).values()]):
            self._note(tensor)
        return op(*args, **(kwargs or {}))

    def _note(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor, StandIn) and tensor.requires_grad:
            self._tensors[id(tensor)] = tensor
            with contextlib.suppress(RuntimeError):  # a view whose base is being written to
                if private.function_of(tensor.grad_fn):
                    self._outputs.setdefault(tensor.grad_fn, {})[tensor.output_nr] = tensor

    def faults(self, loss: torch.Tensor) -> Iterator[tuple[str, list[torch.Tensor]]]:
        """Yield a sentence for each backward that micro-batches would change, with its forward's results."""
        self._note(loss)
        for node, known in self._outputs.items():
            if (function := private.function_of(node)) and _is_own(function):
                outputs = [known.get(index) for index in range(len(gradient_types(node)))]
                gradients = [loss.new_empty(shape, dtype=dtype) for shape, dtype in gradient_types(node)]
                if fault := self._fault(node.apply, gradients, outputs):
                    yield f"The backward of {function.__name__} {fault}.", list(known.values())
        for tensor in self._tensors.values():
            for hook in own_hooks(tensor):
                if fault := self._fault(hook, [tensor.new_empty(tensor.shape)], [tensor], in_place=True):
                    yield f"The gradient hook {getattr(hook, '__qualname__', '')} {fault}.", [tensor]

    def _fault(
        self, backward: Callable[..., Any], gradients: list[Any], outputs: list[Any], in_place: bool = False
    ) -> str:
        """Code that reads a gradient's value may log it or stop the run, and must leave it as it is."""
        tracker, stops = self._tracker, 0
        states = [None if output is None else tracker.state_of(output) for output in outputs]
        has_samples = any(isinstance(state, Owned) for state in states)
        for gradient, state in zip(gradients, states, strict=True):
            if isinstance(state, Owned):
                tracker.assign(gradient, Owned(state.dim, state.run, state.ids, state.is_selected))
        for answers in _ANSWERS:
            follower = _Linearity(tracker, gradients, has_samples, answers)
            try:
                returned = follower.run(backward)
            except (AssertionError, ArithmeticError, RuntimeError, ValueError) as error:
                if isinstance(error, FxmemError) or not follower.was_read:
                    raise
                returned, stops = [], stops + 1
            if not follower.was_read:
                return self._fault_in(returned or gradients[:in_place], follower, has_samples)
            if follower.has_written or not set(map(id, returned)) <= set(map(id, gradients)):
                return _READS
        return _READS if stops == len(_ANSWERS) else ""

    def _fault_in(self, results: list[torch.Tensor], follower: _Linearity, has_samples: bool) -> str:
        tracker = self._tracker
        for result in results:
            state = tracker.state_of(result) if has_samples else Shared()
            if isinstance(state, Owned) and not state.is_divided:
                if tracker.storage_of(result) in follower.summed:
                    return "mixes samples"
            elif isinstance(state, Mixed) and UNKNOWN_OPERATION not in state.cause:
                return f"mixes samples: {state.cause}"
            elif isinstance(state, (Owned, Total)):
                return "takes a statistic of the whole batch"
            elif not follower.is_term(result):
                return "adds to a gradient, bounds it or replaces it, which each micro-batch would do again"
        return ""


class _Linearity(DispatchMode):
    """Follows what is linear in the given gradients. With samples, so is a sum over them, of anything."""

    def __init__(
        self,
        tracker: SampleTracker,
        gradients: list[torch.Tensor],
        has_samples: bool,
        answers: tuple[bool, float],
    ) -> None:
        super().__init__()
        self._gradients, self._answers = gradients, answers
        self._tracker, self._has_samples = tracker, has_samples
        self._linear = set(map(tracker.storage_of, gradients))  # zeros too
        self._dependent = set(self._linear)
        self.summed: set[Storage] = set()  # depends on such a sum
        self.was_read = False  # by Python
        self.has_written = False  # to a given gradient

    def run(self, backward: Callable[..., Any]) -> list[torch.Tensor]:
        """What the code prints would be about made-up values."""
        reads, silence = (
            for_this_thread(StandIn, "_contents", self._contents),
            contextlib.redirect_stdout(io.StringIO()),
        )
        with reads, silence, self._tracker, self, torch.no_grad():
            return tensors_in(backward(*self._gradients))

    def _answer(self, tensor: torch.Tensor) -> Any:
        """Note that Python reads a tensor. Return the value to give it, or None for the usual one."""
        if self._tracker.storage_of(tensor) not in self._dependent:
            return None
        self.was_read = True
        truth, number = self._answers
        return truth if tensor.dtype is torch.bool else number if tensor.is_floating_point() else None

    def _contents(self, read: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
        if (answer := self._answer(tensor)) is None:
            return read(tensor)
        with dispatch.untraced():
            return torch.tensor(answer, device="cpu").to(tensor.dtype).expand(tensor.shape)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs, tracker = operator_of(op), kwargs or {}, self._tracker
        if operator.kind is Kind.LIFT:  # a Python number, as in `gradient[mask] = 0`
            result = op(*args, **kwargs)
            if not any(tracker.values_of(result)):
                self._linear.add(tracker.storage_of(result))
            return result
        if operator.kind is Kind.VIEW or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        name, names = operator.name.rstrip("_"), [each.name for each in dispatch.schema(op).arguments]
        if name == "_local_scalar_dense" and (answer := self._answer(args[0])) is not None:
            return answer
        written = map(tracker.storage_of, operator.written_tensors(args, kwargs))
        self.has_written |= not set(written).isdisjoint(map(tracker.storage_of, self._gradients))
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        for key in ("out", *["self"] * (name in ("copy", "fill"))):
            given.pop(key, None)
        read = [] if operator.ignores_values or name in _CHECKS else tensors_in(list(given.values()))
        sources = set(map(tracker.storage_of, read))
        may_sum = self._has_samples and not any(isinstance(tracker.state_of(each), Total) for each in read)
        has_no_constant = all(
            map(self.is_term, tree_leaves([given[k] for k in _TERMS.get(name, ()) if k in given]))
        )
        is_linear, depends = has_no_constant and self._is_linear(name, given), bool(sources & self._dependent)
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            storage, state = tracker.storage_of(tensor), tracker.state_of(tensor)
            is_sum = may_sum and isinstance(state, Total) and state.degree == 1 and not state.is_divided
            if is_sum:
                tracker.assign(tensor, Shared())
            if is_sum or sources & self.summed:
                self.summed.add(storage)
            if is_sum or depends:
                self._dependent.add(storage)
            if not (has_no_constant if is_sum else is_linear):
                self._linear.discard(storage)
            elif not operator.written or tensor.nbytes == storage.nbytes:  # else the rest stays as it was
                self._linear.add(storage)
        return result

    def is_term(self, term: Any) -> bool:
        return self._tracker.storage_of(term) in self._linear if torch.is_tensor(term) else term == 0

    def _is_linear(self, name: str, given: dict[str, Any]) -> bool:
        others = tensors_in([item for key, item in given.items() if key not in _TERMS.get(name, ())])
        factors = [each for each in others if self._tracker.storage_of(each) in self._dependent]
        if name == "div" and (given.get("rounding_mode") or not self.is_term(given["self"])):
            return False
        if name in _PRODUCTS or "_backward" in name:
            is_real = (given.get("dtype") or torch.float32).is_floating_point
            return is_real and list(map(self.is_term, factors)) == [True]
        is_zero = name.removeprefix("new_").removesuffix("_like") in ("zeros", "zero")
        is_zero |= name in ("scalar_tensor", "full", "full_like") and 0 in map(given.get, ("s", "fill_value"))
        return is_zero or (name in _TERMS and not factors)
