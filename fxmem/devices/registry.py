"""Rules for where a device's kernel differs from the operation's meta kernel, by operation.

A rule gets meta tensors, once for each distinct set of shapes, strides, dtypes and other arguments.
"""

from __future__ import annotations

import inspect
import math
import numbers
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fxmem._torch import operators
from fxmem._torch.cuda import named_arguments
from fxmem._torch.dispatch import is_composite, schema
from fxmem.devices.sizes import tensors_in
from fxmem.errors import InputError
from fxmem.graph import Scratch


class OpCall:
    """One call of an operation. Its arguments are attributes, under their names in the schema."""

    def __init__(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        hardware: Any = None,
        result: Any = None,
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.arguments = vars(named_arguments(op, args, kwargs))
        self.card = self.machine = hardware  # a `Card` for CUDA's rules, a `Machine` for the CPU's
        self.result = result  # the outputs, for a scratch rule

    def __getattr__(self, name: str) -> Any:
        try:
            return self.arguments[name]
        except KeyError:
            raise AttributeError(f"{self.op} has no argument {name!r}") from None

    @property
    def first(self) -> Any:
        """The first argument, whatever its name."""
        return next(iter(self.arguments.values()))

    def meta(self) -> Any:
        """Return what the meta kernel returns."""
        return self.op(*self.args, **self.kwargs)

    def beyond_result(self, peak: int) -> int:
        """Return how far `peak`, which counts the outputs too, lies above the outputs."""
        return max(0, peak - sum(t.untyped_storage().nbytes() for t in tensors_in(self.result)))


_Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]
ScratchRule = Callable[[OpCall], Scratch]
_Rule = TypeVar("_Rule", bound=Callable[[OpCall], Any])


def scratch(*blocks: int, unknown: int = 0, reason: str = "", workspaces: tuple[str, ...] = ()) -> Scratch:
    """Return scratch space of these allocations, without the empty ones."""
    return Scratch(
        tuple(block for block in blocks if block > 0), unknown, reason if unknown else "", workspaces
    )


@dataclass(frozen=True)
class Rules:
    """One kind of device's rules, by "namespace::name". A name that is entered bare is ATen's."""

    outputs: dict[str, Callable[[OpCall], Any]] = field(default_factory=dict)
    scratch: dict[str, Callable[[OpCall], int | Scratch]] = field(default_factory=dict)

    def outputs_of(self, *names: str) -> Callable[[_Rule], _Rule]:
        """Enter a rule that returns meta tensors laid out as the real outputs. `out=` calls skip it."""
        return _entering(self.outputs, names)

    def scratch_of(self, *names: str) -> Callable[[_Rule], _Rule]:
        """Enter a rule that returns the most that the kernel holds, less its new outputs."""
        return _entering(self.scratch, names)


def _entering(table: dict[str, Any], names: tuple[str, ...]) -> Callable[[_Rule], _Rule]:
    def enter(rule: _Rule) -> _Rule:
        table.update({name if "::" in name else f"aten::{name}": rule for name in names})
        return rule

    return enter


CPU, CUDA = Rules(), Rules()
REGISTERED: dict[Any, Callable[..., int]] = {}  # users' rules, by overload or by a Triton kernel's function


@dataclass(frozen=True)
class Kernels:
    """How the kernels of one device allocate."""

    rules: Rules
    hardware: Any
    otherwise: Callable[[Kernels, OpCall], int | Scratch]  # for an operation with no scratch rule

    def has_rule(self, op: Any) -> bool:
        return op in REGISTERED or operators.name_of(op) in self.rules.scratch

    def has_output_rule(self, op: Any) -> bool:
        return operators.name_of(op) in self.rules.outputs

    def outputs(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Return meta tensors with the real kernel's shapes, strides and dtypes."""
        rule = self.rules.outputs.get(operators.name_of(op))
        if rule is None or _has_out(op):
            return op(*args, **kwargs)
        return rule(OpCall(op, args, kwargs, self.hardware))

    def scratch(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> Scratch:
        """Return what the kernel allocates inside, on top of `result`."""
        call = OpCall(op, args, kwargs, self.hardware, result)
        if op in REGISTERED:
            keywords = {
                each.name: call.arguments[each.name] for each in schema(op).arguments if each.kwarg_only
            }
            leading = tuple(value for name, value in call.arguments.items() if name not in keywords)
            return ask(REGISTERED[op], op, (args, kwargs), (leading, keywords))
        rule = self.rules.scratch.get(operators.name_of(op))
        found = self.otherwise(self, call) if rule is None else rule(call)
        return found if isinstance(found, Scratch) else scratch(found)


def _has_out(op: Any) -> bool:
    return any(argument.is_out for argument in schema(op).arguments)


def triton_function(kernel: Any) -> Callable[..., Any] | None:
    """Return the Python function inside a Triton kernel and its autotuner and heuristics, if it is one."""
    triton = sys.modules.get("triton")
    inner = (
        getattr(kernel, "fn", None) if isinstance(kernel, getattr(triton, "KernelInterface", ())) else None
    )
    return inner if inner is None or inspect.isfunction(inner) else triton_function(inner)


def register_memory_rule(op: Any, rule: Callable[..., int]) -> None:
    """Say how much scratch space an operation takes, on every device and for the rest of the process.

    `op` is a `torch.library.custom_op`, an entry of `torch.ops` or one of its overloads, "namespace::name"
    or a Triton kernel. `rule` is called with the operation's arguments, meta tensors in place of its tensors.
    It returns the most bytes that the kernel holds at one time, less its inputs and outputs.
    """
    overloads, function = operators.overloads_of(op), triton_function(op)
    if not overloads and function is None:
        raise InputError(
            f"{op!r} is no operation that torch knows. Pass a torch.library.custom_op, a Triton kernel, an "
            'entry of torch.ops or "namespace::name", after importing the library that defines it.'
        )
    if not callable(rule):
        raise InputError(f"A rule is a function from the operation's arguments to bytes, not {rule!r}.")
    plain = [each for each in overloads if not _has_out(each)]
    if plain and all(is_composite(each) and operators.name_of(each) not in CUDA.scratch for each in plain):
        raise InputError(f"{op} only calls other operations, and those are counted. It takes no rule.")
    REGISTERED.update(dict.fromkeys(overloads or [function], rule))


def ask(rule: Callable[..., int], name: object, as_called: _Arguments, in_full: _Arguments) -> Scratch:
    """Call a user's rule with the arguments of a call, or if it needs more, with the defaults too."""
    args, kwargs = as_called
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except (TypeError, ValueError):
        args, kwargs = in_full
    try:
        found: Any = rule(*args, **kwargs)
    except Exception as error:
        raise InputError(f"The memory rule of {name} raised {type(error).__name__}: {error}") from error
    if isinstance(found, bool) or not isinstance(found, numbers.Real) or not 0 <= float(found) < 2**63:
        raise InputError(f"The memory rule of {name} must return a number of bytes, not {found!r}.")
    return scratch(math.ceil(float(found)))
