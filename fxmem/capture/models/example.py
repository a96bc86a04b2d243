"""What a MODEL argument turns into: a model, a batch for it, and its loop."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fxmem._utils.imports import unheard
from fxmem.capture.sandbox.watchdog import MOST_PARAMETERS
from fxmem.errors import InputError

DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class Sizes:
    """What the flags say of the batch. None is for a flag that was not given."""

    batch: int | None
    length: int | None
    input_shape: tuple[int, ...] | None

    @property
    def samples(self) -> int:
        return self.batch or 1

    def floats(self, default: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(self.samples, *(self.input_shape or default), device="meta")

    def tokens(self, vocabulary: int, length: int) -> torch.Tensor:
        return torch.randint(vocabulary, (self.samples, length), generator=torch.Generator().manual_seed(0))

    def refuse(self, name: str, reason: str) -> None:
        """Raise if the flag for the field `name` was given, since it would have no effect."""
        if getattr(self, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} does not apply: {reason}.")


@dataclass(frozen=True)
class Example:
    model: nn.Module
    example_input: Any
    step: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    inference_input: Any = None  # the batch without its labels, which then needs no loss either


def library(name: str) -> ModuleType:
    try:
        with unheard():
            return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"This model needs {name}: pip install {name} ({error}).") from error


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Build modules on the meta device, and stop at a model that is too large to analyse."""
    made = itertools.count(1)

    def count(*_: Any) -> None:
        if next(made) > MOST_PARAMETERS:
            raise InputError(f"The model has more than {MOST_PARAMETERS:,} parameter tensors: too many.")

    with torch.device("meta"), nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def cross_entropy(output: Any) -> torch.Tensor:
    """The loss of a classifier, over each of its heads. It makes its own target, so any batch size works."""
    heads = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    losses = [
        F.cross_entropy(logits, logits.new_zeros(logits.shape[:1] + logits.shape[2:], dtype=torch.long))
        for logits in heads
        if logits is not None
    ]
    return sum(losses[1:], losses[0])
