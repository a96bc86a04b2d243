"""Choose the modules to tile: the outermost that are proved position-wise, where that saves memory."""

from __future__ import annotations

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem._torch.dispatch import CALL_OVERRIDE
from fxmem.capture import Guesser, capture_context, past_checks
from fxmem.capture.blocks import is_layer
from fxmem.graph import is_within
from fxmem.rewrite.techniques.tiling.forms import Form, NotTiled, settings_of
from fxmem.rewrite.techniques.tiling.proof import prove
from fxmem.step import Step

logger = logging.getLogger("fxmem")
_MOST_TILES = 8  # then a gated MLP's tile weighs less than what attention needs in the same block


def tiled_modules(step: Step, blocks: Collection[str], taken: Collection[str]) -> dict[str, int]:
    """Return the number of tiles by module. None holds one of the blocks, or meets a module that is taken."""
    forms = past_checks(lambda guesser: _longest_calls(step, guesser), step)
    chosen: dict[str, int] = {}
    known: dict[Hashable, int] = {}
    for path, module in step.model.named_modules():
        holds_a_block = any(block != path and is_within(block, path) for block in blocks)
        if path not in forms or holds_a_block or any(is_within(other, path) for other in taken):
            continue
        if any(is_within(path, other) for other in (*chosen, *filter(None, taken))):
            continue
        form = forms[path]
        kind = form, tuple(map(type, module.modules()))  # one refusal stands for all like layers
        try:
            if known.get(kind, 1) and len(form.lengths(2)) > 1:
                if (key := (form, settings_of(module))) not in known:
                    known[kind] = 0
                    known[kind] = known[key] = _tiles(step, module, form)
                chosen.update({path: known[key]} if known[key] else {})
        except NotTiled as reason:
            logger.debug("%s is not tiled: %s.", path, reason)
    return chosen if max(chosen.values(), default=0) > 1 else {}


def _tiles(step: Step, module: nn.Module, form: Form) -> int:
    """Return so many tiles that one makes about twice the call's input or result, or 0 if it saves little.

    Cutting and joining copy the input and the result, so a call that makes little more stays in one piece.
    """

    def proved(form: Form) -> Any:
        return prove(module, form, form.lengths(_MOST_TILES), step.card, step.options.dtype)

    proof = proved(form)
    if not form.dim and len(form.shape) > 2 and form.shape[1] > 3:  # samples stay apart in attention too
        proved(form._replace(dim=1))
    given = sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in form.tensors)
    totals = 4 * sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    if proof.saved_bytes <= max(given, totals):
        return 0
    wanted = proof.made_bytes / (2 * max(given, proof.result_bytes))
    return min(2 ** math.ceil(math.log2(wanted)), _MOST_TILES) if wanted >= 2 else 1


def _longest_calls(step: Step, guesser: Guesser) -> dict[str, Form]:
    """Return each module's longest call with gradients, unless an input of it is overwritten later."""
    calls: dict[str, list[tuple[Form, list[torch.Tensor], list[int]]]] = defaultdict(list)

    def watched(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def watch(*args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(NotTiled):
                if torch.is_grad_enabled():
                    form, tensors = Form.of(args, kwargs)
                    calls[path].append((form, tensors, list(map(private.version, tensors))))
            return call(*args, **kwargs)

        return watch

    with capture_context(step, guesser) as run:
        for path, module in step.model.named_modules():
            if path and not is_layer(module):
                vars(module)[CALL_OVERRIDE] = watched(path, vars(module)[CALL_OVERRIDE])
        if run.loop.options.step is None:
            run.forward()
        else:
            run.loop.build_optimizer()
            run.loop.step()
        return {
            path: max((form for form, _, _ in made), key=lambda form: math.prod(form.shape))
            for path, made in calls.items()
            if all(list(map(private.version, tensors)) == versions for _, tensors, versions in made)
        }
