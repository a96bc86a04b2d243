"""Save a checkpoint, and resume from one. Writing a tensor to a file copies it to the host, and no more."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fxmem._utils.pytree import map_leaves
from fxmem.capture.context import CaptureContext
from fxmem.capture.stages.stage import Stage, apart_from_training
from fxmem.capture.tensors.standin import GPU
from fxmem.step import Step


class _Stored(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    storage: int


def save_stage(step: Step, *, pretrained: bool = False) -> Stage:
    """`pretrained` is for `save_pretrained`, which writes the layout of the model's original checkpoints."""
    return Stage(
        "save", apart_from_training(step, functools.partial(_save, pretrained), None), may_bind=False
    )


def _save(pretrained: bool, model: nn.Module, *_: Any) -> None:
    weights, library = model.state_dict(), sys.modules.get("transformers.modeling_utils")
    if pretrained and library is not None and isinstance(model, library.PreTrainedModel):
        weights = getattr(library, "revert_weight_conversion", lambda _, same: same)(model, weights)
        weights = {name: weights.pop(name).contiguous() for name in list(weights)}


def resume_stage(
    step: Step, *, weights: str | None, state: str | None, kept: bool = False, asked: bool = True
) -> Stage:
    """`weights` and `state` are the `map_location`s, or None for where each tensor was when it was saved.

    `weights` may also be "mapped", for a file that is copied straight into the model, or "adapters".
    With `kept` the checkpoint outlives its loading. Only if resuming was `asked` for does training follow it.
    """
    remedy = 'Load the checkpoint with map_location="cpu", and delete it before training.' if kept else ""
    return Stage(
        "resume", step, functools.partial(_resume, weights, state, kept, asked), remedy=remedy, may_bind=asked
    )


def _resume(
    weights: str | None,
    state: str | None,
    kept: bool,
    asked: bool,
    run: CaptureContext,
    begin: Callable[[bool], None],
) -> Any:
    model = run.loop.model
    found = (inner for each in run.optimizers for inner in getattr(each, "optimizers", [each]))
    optimizers = [each for each in dict.fromkeys(found) if isinstance(each, torch.optim.Optimizer)]

    def stored(leaf: Any, _: str) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return _Stored(leaf.shape, leaf.dtype, leaf.device, id(run.storage_of(leaf)))

    files = [map_leaves(stored, _state_after_a_step(optimizer)) for optimizer in optimizers]
    trained = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    names = {"mapped": (), "adapters": trained}.get(str(weights))
    saved = {} if names == () else model.state_dict()
    saved = {name: stored(each, name) for name, each in saved.items() if names is None or name in names}
    paged = [
        (optimizer, parameter, key)
        for optimizer in (optimizers if asked and run.recorder.device is GPU else ())
        for parameter, entry in optimizer.state.items()
        for key in entry
        if getattr(entry[key], "is_paged", False)
    ]
    for optimizer in optimizers:
        optimizer.state.clear()
    begin(True)

    # Copying weights into the model takes no memory, so the checkpoint is only read.
    checkpoint = [_read(saved, None if weights == "adapters" else weights)]
    if not kept:
        checkpoint.clear()
    checkpoint += [_read(file, state) for file in files]
    for optimizer, each in zip(optimizers, checkpoint[kept:], strict=True):
        optimizer.load_state_dict(each)
    # bitsandbytes has moved its paged state to the GPU, where the step's figures do not have it.
    return checkpoint * kept, [optimizer.state[parameter].pop(key) for optimizer, parameter, key in paged]


def _state_after_a_step(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    if not optimizer.state:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        getattr(optimizer, "train", lambda: None)()  # a schedule-free one
        optimizer.step()
    optimizer.zero_grad()
    return optimizer.state_dict()


def _read(file: Any, location: str | None) -> Any:
    tensors: dict[int, torch.Tensor] = {}

    def read(leaf: Any, _: str) -> Any:
        if type(leaf) is not _Stored:
            return leaf
        if leaf.storage not in tensors:  # tied weights are stored once
            tensors[leaf.storage] = torch.empty(leaf.shape, dtype=leaf.dtype, device=location or leaf.device)
        return tensors[leaf.storage]

    loaded = map_leaves(read, file, is_leaf=lambda value: type(value) is _Stored)
    tensors.clear()
    return loaded
