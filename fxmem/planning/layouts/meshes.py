"""The meshes that are worth considering for a number of GPUs, and the numbers of GPUs."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxmem._torch import distributed as private
from fxmem.capture.parallel import why_impossible
from fxmem.capture.parallel.limits import batch_size, sequence_length
from fxmem.errors import InputError
from fxmem.parallel import Mesh
from fxmem.step import Step

MOST_GPUS = 1024
_SHORTEST_PART = 2048  # tokens; on fewer, a ring of attention mostly waits
_TURNS = 4  # micro-batches for each stage: the bubble is then under a fifth, and a capture grows with them


def gpu_counts(per_machine: int = 8) -> list[int]:
    """Return parts of one machine, and then whole machines."""
    return [*range(1, min(per_machine, MOST_GPUS + 1)), *range(per_machine, MOST_GPUS + 1, per_machine)]


def fewest(counts: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Return the first count that fits. Few GPUs are the usual answer, so the range doubles, then halves.

    >>> fewest(gpu_counts(), lambda count: count > 20)
    24
    """
    low, high = 0, 0
    while counts and not fits(counts[high]):
        if high == len(counts) - 1:
            return None
        low, high = high + 1, min(2 * high + 2, len(counts) - 1)
    return counts[bisect.bisect_left(counts, True, low, high, key=fits)] if counts else None


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if not number % each]


class Meshes:
    """Makes meshes with the options of `template`. `reasons` says why a dimension is not used."""

    def __init__(self, step: Step, template: Mesh) -> None:
        self._step, self._template = step, template
        self._samples = batch_size(step.example_input) or 1
        self._allowed: dict[tuple[str, int], bool] = {}
        self.reasons: dict[str, str] = {}
        models: Any = (each for each in step.model.modules() if hasattr(each, "can_generate"))
        is_causal = any(each.can_generate() and not each.config.is_encoder_decoder for each in models)
        self._parts = (sequence_length(step.example_input) or 0) // _SHORTEST_PART if is_causal else 1

    def of(self, count: int, per_machine: int) -> Iterator[Mesh]:
        """Tensor and expert parallelism stay inside a machine. Weights are sharded over one or over all."""
        template, autocast = self._template, self._step.options.autocast
        inside = _divisors(per_machine, per_machine)
        stages = _divisors(count, self._samples if self._step.options.step is None else 1)
        tensors = [size for size in inside if self._allows("tensor", size)]
        experts = [size for size in inside if self._allows("expert", size)]
        contexts = [size for size in _divisors(count, max(self._parts, 1)) if self._allows("context", size)]
        pipelines = [size for size in stages if self._allows("pipeline", size)]
        if count > 1 and self._samples == 1 and self._step.options.step is None:
            self.reasons["pipeline"] = "A pipeline needs an example with at least a sample for each stage."
        policy = template.mp_policy
        if policy is None and autocast is not None:  # as Accelerate and torchtitan: weights travel in 16 bits
            policy = private.module("fsdp").MixedPrecisionPolicy(autocast, torch.float32)
        for tensor, context, pipeline in itertools.product(tensors, contexts, pipelines):
            data, left = divmod(count, tensor * context * pipeline)
            if left:
                continue
            in_one = _divisors(data, per_machine // (tensor * context))[1:][-1:]
            for shard in dict.fromkeys((data, *in_one, *[1] * (data == count))):
                spread = [size for size in experts if not shard * context * tensor % size]
                for expert in dict.fromkeys((1, spread[-1])):
                    try:
                        mesh = replace(
                            template,
                            replicate=data // shard,
                            shard=shard,
                            tensor=tensor,
                            context=context,
                            pipeline=pipeline,
                            expert=expert,
                            micro_batches=self._micro_batches(pipeline),
                            mp_policy=policy if shard * context * expert > 1 else template.mp_policy,
                        )
                    except InputError:  # an option of the template does not go with these sizes
                        continue
                    yield mesh

    def _micro_batches(self, stages: int) -> int | None:
        if stages == 1:
            return None
        even = [count for count in _divisors(self._samples, self._samples) if count >= stages]
        return self._template.micro_batches or max((n for n in even if n <= _TURNS * stages), default=even[0])

    def _allows(self, dimension: str, size: int) -> bool:
        if size > 1 and (dimension, size) not in self._allowed:
            turns = max(self._micro_batches(size) or 0, size) if dimension == "pipeline" else None
            sizes = {"shard": size} if dimension == "expert" else {}
            mesh = replace(self._template, **{dimension: size}, **sizes, micro_batches=turns)  # type: ignore[arg-type]
            reason = why_impossible(self._step.model, mesh, self._step.example_input)
            self._allowed[dimension, size] = reason is None
            if reason is not None and dimension != "expert":
                self.reasons.setdefault(dimension, reason)
        return size == 1 or self._allowed[dimension, size]
