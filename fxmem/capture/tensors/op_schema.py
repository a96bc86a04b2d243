"""What an operation's schema says about it, worked out once, and walks over its arguments."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fxmem._torch.dispatch import is_composite, schema
from fxmem.capture.stack_trace import OpContext
from fxmem.devices.sizes import tensors_in as tensors_in
from fxmem.graph import Operation

aten = torch.ops.aten
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# Optimizers call these with other floats in every step.
_ARITHMETIC = {"add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp"}
_SHAPE_ONLY = {"new_zeros", "new_ones", "new_full"}
# These return views, though their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# These update running statistics in training, though their schemas do not say so.
_UNDECLARED_WRITES = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
# CUDA takes host tensors in these: copies, indices and lengths.
_PAGED = "bitsandbytes::optimizer_update_"  # the state may be in managed memory, which passes for the host's
_MIXES_DEVICES = {"copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_"}
_MIXES_DEVICES |= {"_pack_padded_sequence", "_foreach_copy_", "_ctc_loss", "_ctc_loss_backward"}
# These read values, though their tags do not say so.
_UNDECLARED_READS = {"_pack_padded_sequence", "nms"}
_READ_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
MASKS = (torch.bool, torch.uint8)


class Kind(enum.Enum):
    """How the recorder answers an operation."""

    COMPUTE = enum.auto()  # its results' layouts follow from its arguments'
    VIEW = enum.auto()
    RESHAPE = enum.auto()  # it may change an argument's shape or storage
    READ = enum.auto()  # its result, or the result's shape, may depend on values
    LIFT = enum.auto()  # it announces a tensor made from Python data


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    """The properties of one ATen overload."""

    op: Any
    namespace: str
    name: str
    kind: Kind
    written: tuple[tuple[int, str], ...]  # position and name of each argument that it changes
    has_out: bool
    updates_statistics: bool
    takes_device: bool
    mixes_devices: bool
    is_composite: bool
    is_random: bool
    dropout: tuple[int, str] | None  # the argument without which it draws nothing
    is_uninitialised: bool
    is_arithmetic: bool  # the size of a float argument changes nothing that it allocates
    ignores_values: bool  # only its arguments' shapes and dtypes matter

    def written_tensors(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        if self.updates_statistics:
            return tensors_in(args[3:5]) if args[5] else []
        if not self.written:
            return []
        return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in self.written])

    def reads_values(self, args: tuple[Any, ...]) -> bool:
        """Say whether this call of a READ operation does read; indexing does only with a mask."""
        if self.op is aten.index.Tensor:
            return any(index is not None and index.dtype in MASKS for index in args[1])
        return True

    def draws(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        if not self.is_random or self.dropout is None:
            return self.is_random
        position, name = self.dropout
        return bool(args[position] if position < len(args) else kwargs.get(name))


@dataclass(slots=True, eq=False)
class Invocation:
    """One call of an operation, while it is being recorded."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    call: OpContext
    operation: Operation
    tensors: list[torch.Tensor] = field(default_factory=list)  # among the arguments, in order
    handles: list[Any] = field(default_factory=list)  # the `standin.Handle` of each


_OPERATORS: dict[int, Operator] = {}  # by id, since overloads hash slowly; each entry keeps its own alive


def operator_of(op: Any) -> Operator:
    operator = _OPERATORS.get(id(op))
    if operator is None:
        operator = _OPERATORS[id(op)] = _describe(op)
    return operator


def _describe(op: Any) -> Operator:
    name, arguments = op.overloadpacket.__name__, schema(op).arguments
    written = tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write)
    has_out = any(a.is_out for a in arguments)
    return Operator(
        op=op,
        namespace=op.namespace,
        name=name,
        kind=_kind(op, name, has_out),
        written=written,
        has_out=has_out,
        updates_statistics=name in _UNDECLARED_WRITES,
        takes_device=any(a.name == "device" and a.kwarg_only for a in arguments),
        mixes_devices=name in _MIXES_DEVICES or op.name().startswith(_PAGED),
        is_composite=is_composite(op),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        dropout=next(
            ((i, a.name) for i, a in enumerate(arguments) if a.name in ("dropout_p", "dropout")), None
        ),
        is_uninitialised=name in _UNINITIALISED,
        is_arithmetic=name.removeprefix("_foreach_").rstrip("_") in _ARITHMETIC,
        ignores_values=not written and (name in _UNINITIALISED | _SHAPE_ONLY or name.endswith("_like")),
    )


def _kind(op: Any, name: str, has_out: bool) -> Kind:
    if op is aten.lift_fresh.default:
        return Kind.LIFT
    if name in _UNDECLARED_VIEWS or any(
        r.alias_info and not r.alias_info.is_write for r in schema(op).returns
    ):
        return Kind.VIEW
    if has_out or torch.Tag.inplace_view in op.tags or name in ("set_", "resize_", "resize_as_"):
        return Kind.RESHAPE
    if op is aten._ctc_loss.default:  # tagged as reading, but the lengths that decide its shapes are lists
        return Kind.COMPUTE
    return (
        Kind.READ if name in _UNDECLARED_READS or any(tag in op.tags for tag in _READ_TAGS) else Kind.COMPUTE
    )


def map_tensors(item: Any, function: Callable[[Any], Any]) -> Any:
    """Return an operation's arguments or results with `function` applied to each tensor, in order."""
    if isinstance(item, (list, tuple)):
        mapped = [entry if type(entry) is int else map_tensors(entry, function) for entry in item]
        return mapped if isinstance(item, list) else tuple(mapped)
    return function(item) if isinstance(item, torch.Tensor) else item


def map_arguments(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], function: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return map_tensors(args, function), {name: map_tensors(item, function) for name, item in kwargs.items()}
