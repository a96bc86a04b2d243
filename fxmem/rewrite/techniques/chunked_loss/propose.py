"""Find the heads whose logits can be chunked: from an example's operations, or from a model's structure."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from torch import nn

from fxmem._utils.pytree import taking_gradients
from fxmem.analysis.logits import find_projections
from fxmem.capture import CaptureContext, Guesser, capture_context, past_checks
from fxmem.capture.blocks import find_blocks
from fxmem.errors import CaptureError, RewriteError
from fxmem.rewrite.techniques.chunked_loss.heads import Findings, LossSite
from fxmem.rewrite.techniques.chunked_loss.lazy_logits import DeferredLogits
from fxmem.step import Networks, Step

_STACKS = (nn.Sequential, nn.ModuleList)


class NoChunkedLoss(Exception):
    """Says why, in a sentence for the user."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The loss is not chunked: {reason}.")


def networks_in(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by their paths, the modules that a loop calls."""
    return dict(model.named_children()) if isinstance(model, Networks) else {"": model}


def heads_in_example(step: Step, model: nn.Module) -> tuple[tuple[str, ...], int, Guesser]:
    """Return the heads of the example's largest logits, their classes, and the way that it took."""

    def attempt(guesser: Guesser) -> tuple[CaptureContext, Guesser]:
        with capture_context(step, guesser) as run:
            _run_step(run)
        return run, Guesser(guesser.scenario, guesser.real_values)

    run, same_way = past_checks(attempt, step)
    paths = {
        found: [run.operations[index].site.module for index in found.matmuls]
        for found in find_projections(run.operations)
    }
    known = [found for found in paths if None not in paths[found]]
    classes = max(known, key=lambda found: found.logits[0].value.numel()).classes if known else 0
    heads = [path or "" for found in known if found.classes == classes for path in paths[found]]
    with contextlib.suppress(NoChunkedLoss) if known else contextlib.nullcontext():
        likely, width = heads_by_structure(model)
        if not known or (width > classes and is_vocabulary(model, width)):
            heads, classes = list(likely), width
        elif width == classes and len(likely) > 1:  # a teacher's meets no cross-entropy
            heads += likely
    return tuple(dict.fromkeys(heads)), classes, same_way


def trial(chunked: Step, guesser: Guesser) -> dict[str, Findings]:
    """Show by a capture what comes of each network's logits, and that the user's step can do with that."""
    model: Any = chunked.model
    sites = {}
    for path, network in networks_in(model).items():
        forward = vars(network).get("forward") if path else model.fxmem_forward
        if site := hasattr(forward, "wrapper") and forward.wrapper(LossSite):  # type: ignore[union-attr]
            site.findings, sites[path] = Findings(), site
    try:
        with capture_context(chunked, Guesser(guesser.scenario, guesser.real_values)) as run:
            _run_step(run)
            return {path: copy.deepcopy(site.findings) for path, site in sites.items()}
    except (CaptureError, RewriteError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise NoChunkedLoss(f"the step fails without the logits ({cause})") from None


def _run_step(run: CaptureContext) -> None:
    """Run as much of the step as may compute a loss or read the model's output."""
    if run.loop.options.loss is None and run.loop.options.step is None:
        output = run.forward()
        if any(type(tensor) is DeferredLogits for tensor in taking_gradients(output)):
            run.loop.assumed_loss(output)
    else:
        run.loop.build_optimizer()
        run.loop.step()


def is_vocabulary(model: nn.Module, classes: int) -> bool:
    """A head may be padded beyond its embedding, or leave out a few tokens."""
    sizes = (module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    return any(classes / 2 < size < classes * 2 for size in sizes)


def heads_by_structure(model: nn.Module) -> tuple[tuple[str, ...], int]:
    """Return the likely heads. After a wrong guess, the layer's result is made as usual."""
    found = {root: _likely_heads(network) for root, network in networks_in(model).items()}
    classes = max(width for _, width in found.values())
    if not classes:
        raise NoChunkedLoss("no layer looks like a head, and no projection goes into a cross-entropy")
    paths = ((root, path) for root, (heads, width) in found.items() if 2 * width > classes for path in heads)
    return tuple(".".join(filter(None, pair)) for pair in paths), classes


def _likely_heads(model: nn.Module) -> tuple[tuple[str, ...], int]:
    blocks = find_blocks(model)
    # A head with an adapter looks like a block too, but stands in no stack.
    stacked = [path for path in blocks if isinstance(model.get_submodule(path.rpartition(".")[0]), _STACKS)]
    in_blocks = {id(inner) for path in stacked for inner in model.get_submodule(path).modules()}
    modules = {path: module for path, module in model.named_modules() if id(module) not in in_blocks}
    layers = {path: module for path, module in modules.items() if isinstance(module, nn.Linear)}
    vocabularies = {m.num_embeddings for m in modules.values() if isinstance(m, nn.Embedding)}
    widths = {layer.out_features for layer in layers.values()}
    widening = {layer.out_features for layer in layers.values() if layer.out_features > layer.in_features}
    classes = max(vocabularies & widths or vocabularies | widening, default=0)
    # With no such layer, the model's own code may multiply by its embedding.
    return (tuple(p for p, layer in layers.items() if layer.out_features == classes) or ("",), classes)
