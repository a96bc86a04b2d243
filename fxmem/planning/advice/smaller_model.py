"""A smaller model: half of its repeated blocks, or half of its width."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from torch import nn

from fxmem.capture.tensors.quantized import is_quantized
from fxmem.errors import CaptureError, InputError
from fxmem.planning.advice.remedies import like_the_old_optimizer, rebuilt_optimizer
from fxmem.planning.advice.script import is_from_transformers
from fxmem.planning.advice.variants import Variant
from fxmem.rewrite.structural_copy import STATE, structural_copy

_LONGEST_PERIOD = 4  # layers that repeat together in a flat Sequential, such as Linear, norm and ReLU
_WORTH_IT = 0.8  # of the parameters; a model that keeps more is narrowed instead, if it can be
_MATRICES, _SAMPLE = 16, 2**14  # how many are read, and about how many weights of each
_DEVIATIONS = 6  # one in 500 million normal draws lies further out

# The constructor's arguments: the width that comes in, the one that goes out, and those that stay.
_CONVOLUTION = "in_channels", "out_channels", ("kernel_size", "stride", "padding", "dilation")
_RECURRENT = "input_size", "hidden_size", ("num_layers", "batch_first", "dropout", "bidirectional")
_LAYERS: dict[type, tuple[str | None, str | None, tuple[str, ...]]] = {
    nn.Linear: ("in_features", "out_features", ()),
    nn.Embedding: (None, "embedding_dim", ("num_embeddings", "padding_idx")),
    nn.LayerNorm: ("normalized_shape", None, ("eps",)),
    nn.GroupNorm: ("num_channels", None, ("num_groups", "eps")),
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _CONVOLUTION),
    **dict.fromkeys((nn.LSTM, nn.GRU), _RECURRENT),
    **dict.fromkeys(
        (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), ("num_features", None, ("eps", "momentum"))
    ),
}


def is_pretrained(model: nn.Module) -> bool:
    """Does anything show that the weights have been trained, or stand for some that have?"""
    if any(not weight.requires_grad or is_quantized(weight) for weight in model.parameters()):
        return True
    for module in filter(is_from_transformers, model.modules()):
        if module.name_or_path or any(weight.is_meta for weight in module.parameters()):
            return True
    norms = (module for module in model.modules() if "Norm" in type(module).__name__)
    scales = (getattr(norm, "weight", None) for norm in norms)
    scale = next((each for each in scales if type(each) is nn.Parameter and not each.is_meta), None)
    if scale is not None:
        return len(scale.detach().cpu().unique()) > 1  # it starts as a constant
    matrices = (p for p in model.parameters() if type(p) is nn.Parameter and p.dim() > 1 and not p.is_meta)
    return any(map(_has_outliers, itertools.islice(matrices, _MATRICES)))


def _has_outliers(weight: nn.Parameter) -> bool:
    """Weights start uniform or normal, and training gives them heavy tails."""
    rows = _SAMPLE // max(weight.shape[1:].numel(), 1) + 1
    sample = weight.detach()[:rows].cpu().abs().float()
    return sample.numel() > 0 and bool(sample.max() > _DEVIATIONS * sample.square().mean().sqrt())


def smaller_model(base: Variant) -> Variant | None:
    if STATE in vars(base.step.model):
        raise InputError("The model is transformed. The report of the plain one says what would be saved.")
    found = []
    for shrink in (_shallower, _narrower):
        model, _ = structural_copy(base.step.model)
        if change := shrink(model):
            variant = _described(base, model, *change)
            try:
                _ = variant.prediction
            except CaptureError:  # the model's own code counts on what was changed
                continue
            found.append(variant)
            if _count(model) <= _WORTH_IT * _count(base.step.model):
                return variant
    if not found:
        raise InputError("fxmem finds no blocks to drop and no layers to narrow.")
    return min(found, key=lambda variant: _count(variant.step.model))


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _described(base: Variant, model: nn.Module, what: str, lines: list[str]) -> Variant:
    before, after = _count(base.step.model), _count(model)
    cost = (
        f"Capacity: {after:,} parameters of {before:,}, {1 - after / before:.0%} fewer. It can learn less, "
        "and is only for a model that you train from scratch. Try everything else first."
    )
    optimizer = like_the_old_optimizer(base.step)
    lines = ["# Best built at this size. For the model at hand:", *lines, *rebuilt_optimizer(base)]
    return base.changed(
        f"A smaller model: {what}", cost, *lines, step={"model": model, "optimizer": optimizer}
    )


def _shallower(model: nn.Module) -> tuple[str, list[str]] | None:
    lines, before, dropped = [], 0, 0
    done: list[str] = []
    for path, module in list(model.named_modules()):
        if not isinstance(module, (nn.Sequential, nn.ModuleList)) or any(map(f"{path}.".startswith, done)):
            continue
        for start, period, count in reversed(list(_runs(list(module)))):
            cut = slice(start + (count - count // 2) * period, start + count * period)
            del module[cut]
            holder = f"model.get_submodule({path!r})" if path else "model"
            lines.append(f"del {holder}[{cut.start}:{cut.stop}]")
            before, dropped = before + count, dropped + count // 2
            done.append(f"{path}." if path else "")
    return (f"{before - dropped} of its {before} repeated blocks", lines) if lines else None


def _runs(members: list[nn.Module]) -> Iterator[tuple[int, int, int]]:
    """Yield the start, period and count of each stretch that repeats, and has weights."""
    kinds = [(type(member), [p.shape for p in member.parameters()]) for member in members]
    start = 0
    while start < len(kinds):
        for period in range(1, _LONGEST_PERIOD + 1):
            unit, count = kinds[start : start + period], 1
            while kinds[start + count * period : start + (count + 1) * period] == unit:
                count += 1
            if count > 1 and any(shapes for _, shapes in unit):
                yield start, period, count
                start += count * period - 1
                break
        start += 1


def _narrower(model: nn.Module) -> tuple[str, list[str]] | None:
    layers = [
        (path, m) for path, m in model.named_modules() if next(m.parameters(recurse=False), None) is not None
    ]
    if any(type(layer) not in _LAYERS or getattr(layer, "groups", 1) != 1 for _, layer in layers):
        return None
    matmuls = [layer for _, layer in layers if _LAYERS[type(layer)][1]]
    weights = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    is_tied_or_frozen = len(set(weights)) < len(weights) or not all(
        weight.requires_grad for weight in weights
    )
    if len(matmuls) < 2 or is_tied_or_frozen:
        return None
    lines, is_inside = [], False
    for path, layer in layers:
        enters, leaves, others = _LAYERS[type(layer)]
        words = {name: getattr(layer, name) for name in (enters, leaves, *others) if name}
        halved = [enters] * is_inside + [leaves] * (layer is not matmuls[-1])
        for name in filter(None, halved):
            size = words[name]
            words[name] = (*size[:-1], size[-1] // 2) if isinstance(size, tuple) else max(size // 2, 1)
        if leaves:
            is_inside = layer is not matmuls[-1]
            bias = getattr(layer, "bias", True)  # a tensor, or for recurrent layers a flag
            words |= {"bias": False} if bias is None or bias is False else {}
        old = next(layer.parameters())
        try:
            new = type(layer)(**words, device="meta", dtype=old.dtype)
        except ValueError:  # its groups do not divide the new width
            return None
        model.set_submodule(path, new)
        source = ", ".join(f"{name}={value!r}" for name, value in words.items())
        lines.append(f"model.set_submodule({path!r}, nn.{type(layer).__name__}({source}))")
    place = "device, dtype = next((p.device, p.dtype) for p in model.parameters())"
    return "half its width", [place, *lines, "model.to(device, dtype)"]
