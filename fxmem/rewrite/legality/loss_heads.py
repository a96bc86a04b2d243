"""Find the heads whose logits can be chunked: from an example's operations, or from a model's structure."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence

from torch import nn

from fxmem.analysis.logits import MOVE_THE_LOSS, Projection, find_projections
from fxmem.capture import CaptureContext, Guesser, capture_context, past_checks
from fxmem.errors import CaptureError, RewriteError
from fxmem.graph import Operation, is_within
from fxmem.recipes import ChunkedLoss, Recipe
from fxmem.rewrite.graph_module import apply, rewrite_of
from fxmem.step import Step, StepOptions

_STACKS = (nn.Sequential, nn.ModuleList)


class NoChunkedLoss(Exception):
    """Says why, in a sentence for the user."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The loss is not chunked: {reason}.")


def loss_in_example(step: Step, plain: Recipe) -> tuple[ChunkedLoss, tuple[int, int]]:
    """Return the loss over the example's largest logits, with their rows and classes.

    A second capture shows that with it they are never made, and that the user's step can do without them.
    """

    def attempt(guesser: Guesser) -> tuple[CaptureContext, Guesser]:
        with capture_context(step.replace(model=apply(step.model, plain)), guesser) as run:
            _run_step(run)
        return run, Guesser(guesser.scenario, guesser.real_values)

    run, same_way = past_checks(attempt, step)
    loss = _largest_loss(run.operations, step.options)
    trial = apply(step.model, dataclasses.replace(plain, loss=loss))
    site = rewrite_of(trial).forward.loss
    assert site is not None
    site.quiet = True
    try:
        with capture_context(step.replace(model=trial), same_way) as run:
            _run_step(run)
            shapes, obstacle = site.shapes, site.obstacle
    except (CaptureError, RewriteError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise NoChunkedLoss(f"the step fails without the logits ({cause})") from None
    if obstacle is not None or not shapes:
        raise NoChunkedLoss(
            f"all logits are needed, because {obstacle or 'the head is frozen or not a plain product'}"
        )
    return loss, max(shapes, key=math.prod)


def _run_step(run: CaptureContext) -> None:
    """Run as much of the step as may compute a loss or read the model's output."""
    if run.loop.options.loss is None and run.loop.options.step is None:
        run.forward()
    else:
        run.loop.build_optimizer()
        run.loop.step()


def _largest_loss(operations: Sequence[Operation], options: StepOptions) -> ChunkedLoss:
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
    products = [index for found in inside if found.classes == classes for index in found.products]
    return ChunkedLoss(
        tuple(dict.fromkeys(operations[index].site.module or "" for index in products)), classes
    )


def chunked_projections(operations: Sequence[Operation], loss: ChunkedLoss | None) -> list[Projection]:
    """Return the stretches of an unchunked forward pass that `loss` replaces."""
    if loss is None:
        return []
    return [
        found
        for found in find_projections(operations)
        if found.classes == loss.classes and operations[found.products[0]].site.module in loss.heads
    ]


def loss_by_structure(model: nn.Module, blocks: Collection[str]) -> ChunkedLoss:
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
    return ChunkedLoss(
        tuple(p for p, layer in layers.items() if layer.out_features == classes) or ("",), classes
    )


def holds_a_head(path: str, loss: ChunkedLoss | None) -> bool:
    return loss is not None and any(is_within(head, path) for head in loss.heads)
