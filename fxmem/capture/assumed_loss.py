"""The loss of a step that was given none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from fxmem._utils.pytree import is_kv_cache, named_tensors
from fxmem.errors import CaptureError

OWN_LOSSES = _OWN, _SCALAR = "the output's own loss", "the scalar output"


class AssumedLoss:
    """The output's own loss, or its scalars. Else cross-entropy on its logits, or on its largest tensor."""

    def __init__(self) -> None:
        self.text = ""  # which it was, in words
        self.source = ""  # and as Python, in terms of `output`
        self.labels: torch.Tensor | None = None  # held from step to step, as a loop holds its target

    def __call__(self, output: Any) -> torch.Tensor:
        is_mapping = isinstance(output, Mapping)
        own, logits = (output.get(k) if is_mapping else getattr(output, k, None) for k in ("loss", "logits"))
        if isinstance(own, torch.Tensor):
            self.text, self.source = _OWN, 'output["loss"]' if is_mapping else "output.loss"
            self.source += ".mean()" * (own.numel() != 1)
            return own if own.numel() == 1 else own.mean()
        if isinstance(output, torch.Tensor) and output.numel() == 1:
            self.text, self.source = _SCALAR, "output"
            return output
        results = {
            name + ".real" * tensor.is_complex(): tensor.real if tensor.is_complex() else tensor
            for name, tensor in named_tensors(output, "output", is_kv_cache).items()
            if tensor.requires_grad
        }
        if not results:
            raise CaptureError(
                f"The model's output ({type(output).__name__}) holds no floating tensor that depends on a "
                "trainable parameter. Pass loss=, or training=False for inference."
            )
        if scalars := {name: tensor for name, tensor in results.items() if tensor.dim() == 0}:
            self.text, self.source = "the sum of the scalar outputs", " + ".join(scalars)
            first, *rest = scalars.values()
            return sum(rest, first)
        named = {name: tensor for name, tensor in results.items() if tensor is logits}
        main = max(named or results, key=lambda name: results[name].numel())
        # The hidden states and attention maps beside named logits are not trained on.
        others = [] if named else [name for name in results if name != main]
        loss = self._cross_entropy(main, results[main])
        self.source += "".join(f" + {name}.sum()" for name in others)
        return sum((results[name].sum() for name in others), loss)

    def _cross_entropy(self, name: str, logits: torch.Tensor) -> torch.Tensor:
        self.text = f"cross-entropy on {name} (assumed)"
        if logits.dim() == 3:  # tokens have their classes last
            name, logits = f"{name}.flatten(0, 1)", logits.flatten(0, 1)
        elif logits.dim() == 1:  # one logit for each sample
            name, logits = f"{name}[:, None]", logits[:, None]
        shape = (len(logits), *logits.shape[2:])
        if self.labels is None or self.labels.shape != shape:
            self.labels = logits.new_zeros(shape, dtype=torch.long)
        self.source = f"nn.functional.cross_entropy({name}, torch.zeros_like({name}[:, 0], dtype=torch.long))"
        return F.cross_entropy(logits, self.labels)
