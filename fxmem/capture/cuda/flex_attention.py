"""Flex attention as the kernels that Inductor makes of it (torch/_inductor/kernel/flex/flex_attention.py)."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxmem._torch import flex as private
from fxmem._torch.operators import Intercept
from fxmem.capture.cuda.launches import check_plain, launch
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.devices.sizes import FLOAT, tensors_in
from fxmem.graph import NO_SCRATCH, Scratch

_UNFUSED = "without torch.compile, flex attention holds whole matrices of scores"
# Of fp32 scores. On the CPU, torch 2.14's unfused code held up to 3.5 and 8.4, with a mask and a soft cap.
_FORWARD_MATRICES, _BACKWARD_MATRICES = 4, 9


def _like(tensor: Tensor, *shape: int) -> Tensor:
    """Return a dense tensor whose dimensions lie in the order of `tensor`'s."""
    order = sorted(range(4), key=lambda dim: -tensor.stride()[dim] or -sys.maxsize)
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, unfused: bool, count: int, *tensors: Tensor) -> Any:
        """`tensors` are query, key and value, `count` that `score_mod` reads, and the block mask's."""
        query, key, value = tensors[:3]
        out = _like(query, *query.shape[:3], value.size(3))
        sums, maxima = (query.new_empty(query.shape[:3], dtype=torch.float32) for _ in range(2))
        scores = query.shape[:3].numel() * key.size(2)
        ctx.recorder, ctx.count, ctx.matrix = recorder, count, scores * FLOAT * unfused
        ctx.flops = 2 * scores * (query.size(3) + value.size(3))
        scratch = Scratch(unknown=_FORWARD_MATRICES * ctx.matrix, reason=_UNFUSED) if unfused else NO_SCRATCH
        launch(recorder, "flex_attention", [out, sums, maxima], tensors, scratch, ctx.flops)
        ctx.save_for_backward(*tensors, out, sums)
        ctx.mark_non_differentiable(maxima)
        ctx.set_materialize_grads(False)
        return out, sums, maxima

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        (query, key, value), captured, sums = saved[:3], saved[3 : 3 + ctx.count], saved[-1]
        delta = torch.empty_like(sums)
        grads = [_like(tensor, len(query), *tensor.shape[1:]) for tensor in (query, key, value)]
        wide = [torch.zeros_like(t, dtype=torch.float32) if t.requires_grad else None for t in captured]
        scratch = Scratch(unknown=_BACKWARD_MATRICES * ctx.matrix, reason=_UNFUSED)
        written, read = tensors_in([delta, grads, wide]), tensors_in([saved, upstream])
        launch(ctx.recorder, "flex_attention_backward", written, read, scratch, ctx.flops * 5 // 2)
        grads = [grad.sum_to_size(t.shape) for grad, t in zip(grads, (query, key, value), strict=True)]
        narrow = [None if grad is None else grad.to(t.dtype) for grad, t in zip(wide, captured, strict=True)]
        return None, None, None, *grads, *narrow, *[None] * (len(saved) - 5 - ctx.count)


def _captured(score_mod: Callable[..., Any], query: Tensor) -> list[Tensor]:
    """Return the tensors that `score_mod` reads, found by running it on one score."""
    score, index = query.new_zeros((), dtype=torch.float32), query.new_zeros((), dtype=torch.int64)
    made: dict[int, Tensor] = {id(score): score, id(index): index}
    found: dict[int, Tensor] = {}

    def watch(op: Any, args: Any, kwargs: Any) -> Any:
        found.update({id(t): t for t in tensors_in([args, *kwargs.values()]) if id(t) not in made})
        result = op(*args, **kwargs)
        made.update({id(tensor): tensor for tensor in tensors_in(result)})
        return result

    with torch.no_grad():
        Intercept(watch).run(score_mod, (score, index, index, index, index), {})
    return list(found.values())


def _attend(recorder: Recorder, original: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    check_plain("flex_attention", (query, key, value))
    score_mod, block_mask = rest[:2]
    unfused = not private.is_compiled()
    if unfused:
        recorder.warn(
            "calls flex_attention outside torch.compile. It was counted as the fused kernel, but without "
            "torch.compile it holds whole matrices of scores; the upper bound allows for them."
        )
    if torch.is_autocast_enabled("cuda") and query.dtype != torch.float64:
        query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
    captured = _captured(score_mod, query)
    return _Fused.apply(
        recorder, unfused, len(captured), query, key, value, *captured, *tensors_in(block_mask)
    )


def _fused_mask(recorder: Recorder, dense: bool, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Compiled, `create_block_mask` never stores the dense mask. It runs here for its values, and is free."""
    start = len(recorder.tracker.operations)
    result = original(*args, **kwargs)
    if private.is_compiled() and sys._getframe(2).f_code.co_name == "create_block_mask":
        kept = [] if dense else [recorder.handle_of(t).allocation.storage for t in tensors_in(result)]
        for operation in recorder.tracker.operations[start:]:
            operation.scratch = NO_SCRATCH
            for storage in operation.allocates:
                storage.nbytes *= storage in kept
    return result


@contextlib.contextmanager
def flex_attention(recorder: Recorder) -> Iterator[None]:
    """Give this thread's calls of `flex_attention` and `create_block_mask` the fused kernels' memory."""
    module = importlib.import_module(private.MODULE)
    with (
        for_this_thread(module, private.OPERATOR, functools.partial(_attend, recorder)),
        for_this_thread(module, private.WARN_IF_EAGER, lambda *_, **__: None),
        for_this_thread(module, private.DENSE_MASK, functools.partial(_fused_mask, recorder, True)),
        for_this_thread(module, private.TO_BLOCKS, functools.partial(_fused_mask, recorder, False)),
    ):
        yield
