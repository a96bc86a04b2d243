"""Operations that change an argument.

Some give it another shape or storage: `t_`, `resize_`, `set_`, `out=`. Others are in place in a real run
only, since PyTorch's C++ avoids in-place operations while any dispatch mode is on (`isTensorSubclassLike`). A
call that a rule here accepts is recorded as in place if its first operand dies before the next operation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem.capture.recorder import value_prop
from fxmem.capture.stack_trace import OpContext
from fxmem.capture.tensors import lazy_values
from fxmem.capture.tensors.op_schema import Invocation
from fxmem.capture.tensors.standin import StandIn, alias_of
from fxmem.capture.tensors.strides import Layout
from fxmem.errors import CaptureError


def reshape(recorder: Any, invocation: Invocation) -> Any:
    """Run the call, and point each argument that it changes at its new layout and storage."""
    operator, operation = invocation.operator, invocation.operation
    if any(isinstance(item, torch.UntypedStorage) for item in invocation.args):
        raise CaptureError("The step attaches a raw storage to a tensor, which fxmem cannot follow.")
    metas = [handle.layout.fresh() for handle in invocation.handles]  # the meta kernel changes these
    outcome = recorder.shapes.infer(invocation, metas)
    if recorder.device_of(invocation) is recorder.device:
        operation.scratch = outcome.scratch
    written = operator.written_tensors(invocation.args, invocation.kwargs)
    # An `out=` argument comes last, and may be an input too.
    after = {id(tensor): meta for tensor, meta in zip(invocation.tensors, metas, strict=True)}
    for tensor in written:
        replacement = _replacement(recorder, invocation, tensor, Layout(after[id(tensor)]))
        if replacement is None:
            continue
        if type(tensor) is not StandIn:
            raise CaptureError(f"{operator.op} would reshape a real tensor from outside the model.")
        dispatch.set_data(tensor, replacement)
        tensor._fxmem = replacement._fxmem
    if operator.has_out:
        invocation.handles = [recorder.handle_of(tensor) for tensor in invocation.tensors]
        value_prop.follow(recorder, invocation, written, [])
    else:
        operation.writes = tuple(recorder.handle_of(tensor).allocation.storage for tensor in written)
    return outcome.filled_with(written)


def _replacement(recorder: Any, invocation: Invocation, tensor: torch.Tensor, new: Layout) -> StandIn | None:
    """Return a stand-in that is what `tensor` becomes, or None if it stays as it is."""
    name = invocation.operator.name
    base = invocation.tensors[-1] if name == "set_" else tensor
    old = recorder.handle_of(base)
    allocation = old.allocation
    if new.nbytes > allocation.storage.nbytes:
        grown = recorder.new_tensor(new, allocation.device, invocation)
        if name != "resize_" or not allocation.storage.nbytes:  # else it keeps contents of its own
            zeros = lazy_values.constant(lambda: torch.zeros_like(new.meta, device="cpu"), new.meta)
            grown._fxmem.allocation.value = zeros
        return grown
    if base is tensor and new.exact == old.layout.exact:
        return None
    return alias_of(base, allocation, Layout(new.view_of(old.meta)))


aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.mv.default)


def _addition(call: OpContext, operand: torch.Tensor, origin: OpContext | None) -> bool:
    if call.autograd_node is None:
        # `linear` adds its bias after `matmul` when it cannot use `addmm` (ATen/native/Linear.cpp).
        return origin is not None and origin.op in _PRODUCTS and origin.instruction == call.instruction
    # The engine sums gradients into the one that came first (csrc/autograd/input_buffer.cpp). An operand
    # from this same node is a term of its formula instead, unless two of its edges lead to one input.
    if dispatch.is_view(operand) or torch.is_grad_enabled():
        return False
    if origin is None or origin.autograd_node != call.autograd_node:
        return True
    edges = [edge for edge in dispatch.current_autograd_node().next_functions if edge[0] is not None]
    return len(set(edges)) < len(edges)


def _into_fresh_tensor(call: OpContext, operand: torch.Tensor, origin: OpContext | None) -> bool:
    # The backward formulas of gather, index, index_select, max and the like fill a tensor of their own.
    return (
        call.autograd_node is not None and origin is not None and origin.autograd_node == call.autograd_node
    )


def _step_of_a_loss_gradient(call: OpContext, operand: torch.Tensor, origin: OpContext | None) -> bool:
    # These formulas update one tensor, step by step (csrc/autograd/FunctionsManual.cpp).
    if not _into_fresh_tensor(call, operand, origin) or torch.is_grad_enabled():
        return False
    return dispatch.current_autograd_node().name().startswith("BinaryCrossEntropy")


RULES: dict[Any, tuple[Any, Callable[[OpContext, torch.Tensor, OpContext | None], bool]]] = {
    aten.add.Tensor: (aten.add_.Tensor, _addition),
    aten.scatter_add.default: (aten.scatter_add_.default, _into_fresh_tensor),
    aten.scatter.src: (aten.scatter_.src, _into_fresh_tensor),
    aten.index_put.default: (aten.index_put_.default, _into_fresh_tensor),
    aten.index_add.default: (aten.index_add_.default, _into_fresh_tensor),
    aten.masked_scatter.default: (aten.masked_scatter_.default, _into_fresh_tensor),
    aten.masked_fill.Scalar: (aten.masked_fill_.Scalar, _into_fresh_tensor),
    aten.sub.Tensor: (aten.sub_.Tensor, _step_of_a_loss_gradient),
    aten.mul.Tensor: (aten.mul_.Tensor, _step_of_a_loss_gradient),
    aten.div.Scalar: (aten.div_.Scalar, _step_of_a_loss_gradient),
    aten.put.default: (aten.put_.default, _into_fresh_tensor),
}
