"""Keep track of what each storage holds as operations run, and answer those that look."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxmem.capture.recorder import nonzero_bounds
from fxmem.capture.tensors import lazy_values
from fxmem.capture.tensors.lazy_values import Doubt
from fxmem.capture.tensors.op_schema import Invocation, map_tensors, tensors_in
from fxmem.capture.tensors.standin import Handle
from fxmem.capture.tensors.strides import META, Layout
from fxmem.graph import Category

_PACK = torch.ops.aten._pack_padded_sequence.default
_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def follow(
    recorder: Any, invocation: Invocation, written: Sequence[torch.Tensor], made: Sequence[tuple[int, Handle]]
) -> None:
    """Give a call's `written` arguments and new results their values. `made` has the results' positions."""
    operator, args, kwargs = invocation.operator, invocation.args, invocation.kwargs
    changed = [recorder.handle_of(tensor).allocation for tensor in written]
    if changed:
        invocation.operation.writes = tuple([allocation.storage for allocation in changed])
    if operator.op is _UNSCALE:  # gradients are taken to be finite, so a GradScaler goes on to the update
        return
    bound = nonzero_bounds.bound_after(invocation) if operator.name in nonzero_bounds.NAMES else None
    if changed or bound is not None:
        for allocation in changed or [handle.allocation for _, handle in made]:
            allocation.most_set = bound
    left: list[Any] = [None] * len(changed)
    if operator.ignores_values or None not in [handle.allocation.value for handle in invocation.handles]:
        metas = [(position, handle.meta) for position, handle in made]
        steer = None
        if operator.is_random:
            steer = recorder.guesser.draws.of_operation(operator.name, (*written, *(m for _, m in metas))[0])
        if _counts_alike(invocation, written):
            left = lazy_values.derived(
                operator, (written[:1], *args[1:]), kwargs, recorder.handle_of, written[:1], ()
            )
            left *= len(written)
        else:
            left = lazy_values.derived(operator, args, kwargs, recorder.handle_of, written, metas, steer)
        for (_, handle), value in zip(made, left[len(changed) :], strict=True):
            handle.allocation.value = value
    else:
        for position, handle in made:
            if not handle.layout.dtype.is_floating_point:
                assume = recorder.guesser.assumed_value
                handle.allocation.value = assume(operator, args, kwargs, position, handle.meta)
    for allocation, now in zip(changed, left, strict=False):
        # Real values stay those of the first step: following the updates would mean running backward.
        if allocation.storage.category is not Category.PARAMETERS:
            allocation.value = now


def _counts_alike(invocation: Invocation, written: Sequence[torch.Tensor]) -> bool:
    """Say whether a call adds one number to many equal tensors, as an optimizer does to its counts."""
    if invocation.operator.name != "_foreach_add_" or isinstance(invocation.args[1], (list, tuple)):
        return False
    handles = invocation.handles[: len(written)]
    is_apart = len({handle.allocation for handle in invocation.handles}) == len(invocation.handles)
    return is_apart and len({(handle.allocation.value, handle.layout) for handle in handles}) == 1


def answer(recorder: Any, invocation: Invocation) -> Any:
    """Run an operation whose result, or its shape, depends on values."""
    guesser = recorder.guesser
    guesses = len(guesser.guesses)
    found = guesser.answer(invocation.operator, invocation.args, invocation.kwargs, recorder.handle_of)
    if not tensors_in(found):
        return found
    doubt = 0
    for handle in invocation.handles:
        doubt |= Doubt.COMPARISON if handle.allocation.value is None else handle.allocation.value.doubt
    # A mask that was assumed full selects another number of elements than its stand-by contents would.
    assumed_shape = len(guesser.guesses) > guesses and doubt & Doubt.COMPARISON
    device = recorder.device_of(invocation)

    def result_for(tensor: torch.Tensor) -> torch.Tensor:
        if invocation.operator.op is _PACK and not tensor.is_meta:
            return tensor  # the RNN kernels read the batch sizes through their data pointer
        result = recorder.new_tensor(Layout(torch.empty_like(tensor, device=META)), device, invocation)
        handle = result._fxmem
        if not tensor.is_meta:
            handle.allocation.value = lazy_values.constant(lambda: tensor, handle.meta, doubt)
        elif not assumed_shape:
            follow(recorder, invocation, [], [(0, handle)])
        return result

    return map_tensors(found, result_for)
