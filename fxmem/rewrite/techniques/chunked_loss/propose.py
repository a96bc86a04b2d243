"""Find the heads whose logits can be chunked: from an example's operations, or from a model's structure."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from fxmem.analysis.logits import MOVE_THE_LOSS, find_projections
from fxmem.capture import CaptureContext, Guesser, capture_context, past_checks
from fxmem.errors import CaptureError, RewriteError
from fxmem.graph import Operation
from fxmem.rewrite.techniques.chunked_loss.heads import LossSite
from fxmem.step import Step, StepOptions

_STACKS = (nn.Sequential, nn.ModuleList)


class NoChunkedLoss(Exception):
    """Says why, in a sentence for the user."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The loss is not chunked: {reason}.")


def heads_in_example(step: Step) -> tuple[tuple[str, ...], int, Guesser]:
    """Return the heads of the example's largest logits, their classes, and the way that it took."""

    def attempt(guesser: Guesser) -> tuple[CaptureContext, Guesser]:
        with capture_context(step, guesser) as run:
            _run_step(run)
        return run, Guesser(guesser.scenario, guesser.real_values)

    run, same_way = past_checks(attempt, step)
    return *_largest_loss(run.operations, step.options), same_way


def rows_of_logits(chunked: Step, guesser: Guesser) -> int:
    """Show by a capture that the logits are never made, and that the user's step can do without them."""
    model: Any = chunked.model
    site = model.fxmem_forward.wrapper(LossSite)
    site.quiet = True
    try:
        with capture_context(chunked, guesser) as run:
            _run_step(run)
            shapes, obstacle = site.shapes, site.obstacle
    except (CaptureError, RewriteError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise NoChunkedLoss(f"the step fails without the logits ({cause})") from None
    if obstacle is not None or not shapes:
        raise NoChunkedLoss(
            f"all logits are needed, because {obstacle or 'the head is frozen or not a plain matmul'}"
        )
    return max(shapes, key=math.prod)[0]


def _run_step(run: CaptureContext) -> None:
    """Run as much of the step as may compute a loss or read the model's output."""
    if run.loop.options.loss is None and run.loop.options.step is None:
        run.forward()
    else:
        run.loop.build_optimizer()
        run.loop.step()


def _largest_loss(operations: Sequence[Operation], options: StepOptions) -> tuple[tuple[str, ...], int]:
    everywhere = find_projections(operations)
    inside = [found for found in everywhere if operations[found.loss].site.module is not None]
    if not inside and (everywhere or options.loss is not None):
        raise NoChunkedLoss(f"it is computed outside the model. To get the saving, {MOVE_THE_LOSS}")
    if not inside:
        raise NoChunkedLoss(
            "no projection goes into a cross-entropy inside the model. Put labels in the example input if "
            f"the model takes them; otherwise {MOVE_THE_LOSS}"
        )
    classes = max(inside, key=lambda found: found.logits[0].value.numel()).classes
    matmuls = [index for found in inside if found.classes == classes for index in found.matmuls]
    return (tuple(dict.fromkeys(operations[index].site.module or "" for index in matmuls)), classes)


def heads_by_structure(model: nn.Module, blocks: Collection[str]) -> tuple[tuple[str, ...], int]:
    """Return the likely heads. A wrong guess costs nothing: what meets no cross-entropy is made as usual."""
    # A head with an adapter looks like a block too, but stands in no stack.
    stacked = [path for path in blocks if isinstance(model.get_submodule(path.rpartition(".")[0]), _STACKS)]
    in_blocks = {id(inner) for path in stacked for inner in model.get_submodule(path).modules()}
    modules = {path: module for path, module in model.named_modules() if id(module) not in in_blocks}
    layers = {path: module for path, module in modules.items() if isinstance(module, nn.Linear)}
    vocabularies = {m.num_embeddings for m in modules.values() if isinstance(m, nn.Embedding)}
    widths = {layer.out_features for layer in layers.values()}
    widening = {layer.out_features for layer in layers.values() if layer.out_features > layer.in_features}
    classes = max(vocabularies & widths or vocabularies | widening, default=0)
    if not classes:
        raise NoChunkedLoss("no layer looks like a head. With an example input, fxmem follows the graph")
    # With no such layer, the model's own code may multiply by its embedding.
    return (tuple(p for p, layer in layers.items() if layer.out_features == classes) or ("",), classes)
