"""torchvision's and timm's models, by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxmem.capture.models.example import Example, Sizes, cross_entropy, library, without_weights

# One sample of each of torchvision's tasks, at the size of its training references.
_SHAPES = {
    "detection": (3, 800, 800),
    "segmentation": (3, 480, 480),
    "video": (3, 16, 112, 112),
    "optical_flow": (3, 368, 496),
}


def torchvision_names() -> list[str]:
    return [name for name in library("torchvision").models.list_models() if not name.startswith("quantized")]


def timm_names() -> list[str]:
    timm = library("timm")
    return [*timm.list_models(), *timm.list_pretrained()]


def from_torchvision(name: str, sizes: Sizes) -> Example:
    sizes.refuse("length", "this model takes images; use --input-shape")
    models = library("torchvision").models
    builder = models.get_model_builder(name)
    task = builder.__module__.split(".")[2]
    keywords: dict[str, Any] = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    keywords |= {"init_weights": False} if task in ("googlenet", "inception") else {}
    if task == "vision_transformer" and sizes.input_shape:
        keywords["image_size"] = sizes.input_shape[-1]
    model = _built(lambda: builder(weights=None, **keywords))

    shape = _SHAPES.get(task, (3, 224, 224))
    crop = getattr(models.get_model_weights(name).DEFAULT.transforms(), "crop_size", None)
    if crop is not None:
        shape = (*shape[:-2], crop[0], crop[-1])
    images = sizes.floats(shape)
    if task == "detection":
        targets = [_detection_target(model, *images.shape[-2:]) for _ in images]
        return Example(model, (images, targets), inference_input=images)
    if task == "optical_flow":
        return Example(model, (images, sizes.floats(shape)))
    return Example(model, images, {"loss": cross_entropy}, inference_input=images)


def from_timm(name: str, sizes: Sizes) -> Example:
    sizes.refuse("length", "this model takes images; use --input-shape")
    timm = library("timm")
    model: Any = _built(lambda: timm.create_model(name, pretrained=False))
    shape = model.pretrained_cfg["input_size"]
    if sizes.input_shape and len(sizes.input_shape) == 3 and sizes.input_shape != tuple(shape):
        keywords: dict[str, Any] = {"in_chans": sizes.input_shape[0]}
        if model.pretrained_cfg.get("fixed_input_size"):
            keywords["img_size"] = sizes.input_shape[1:]
        model = _built(lambda: timm.create_model(name, pretrained=False, **keywords))
    images = sizes.floats(shape)
    return Example(model, images, {"loss": cross_entropy}, inference_input=images)


def _built(build: Callable[[], nn.Module]) -> nn.Module:
    try:
        with without_weights():
            return build()
    except (RuntimeError, NotImplementedError):  # the constructor reads a tensor's values
        return build()


def _detection_target(model: nn.Module, height: int, width: int) -> dict[str, torch.Tensor]:
    """One object in the middle of the image."""
    target = {
        "boxes": torch.tensor([[width / 4, height / 4, 3 * width / 4, 3 * height / 4]]),
        "labels": torch.ones(1, dtype=torch.long),
    }
    heads = getattr(model, "roi_heads", None)
    if heads is not None and heads.has_mask():
        target["masks"] = torch.ones(1, height, width, dtype=torch.uint8)
    if heads is not None and heads.has_keypoint():
        count = heads.keypoint_predictor.out_channels
        target["keypoints"] = torch.tensor([width / 2, height / 2, 1.0]).repeat(1, count, 1)
    return target
