"""The tensors inside an output or a batch."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import torch


def taking_gradients(item: Any) -> list[torch.Tensor]:
    """Return the tensors in `item` that require a gradient."""
    if isinstance(item, torch.Tensor):
        return [item] if item.requires_grad else []
    if isinstance(item, Mapping):
        item = list(item.values())
    elif dataclasses.is_dataclass(item):
        item = [getattr(item, field.name) for field in dataclasses.fields(item)]
    elif isinstance(item, types.SimpleNamespace):
        item = list(vars(item).values())
    return [t for entry in item for t in taking_gradients(entry)] if isinstance(item, (list, tuple)) else []
