"""What can be rewritten in a model that will be trained in parallel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fxmem.capture import StepOptions
from fxmem.capture.parallel.fsdp_units import find_units
from fxmem.devices.catalogue import Card
from fxmem.parallel import FSDP
from fxmem.rewrite import LegalRegions, find_legal_regions
from fxmem.rewrite.legality.trace_check import Program


def legal_regions_for_step(
    model: nn.Module,
    example_input: Any,
    options: StepOptions,
    card: Card | None,
    cast_dtype: torch.dtype | None,
    chunk_loss: bool,
) -> LegalRegions:
    """Find the legal regions of the unwrapped model. One may lie in an FSDP unit, never around it."""
    parallel, alone = options.parallel, replace(options, parallel=None)
    if not isinstance(parallel, FSDP):
        return find_legal_regions(model, example_input, alone, card, cast_dtype, chunk_loss)
    units = set(find_units(model, parallel))
    if parallel.mp_policy is not None and parallel.mp_policy.param_dtype is not None:
        alone = replace(alone, dtype=parallel.mp_policy.param_dtype)
    found = find_legal_regions(model, example_input, alone, card, cast_dtype, chunk_loss)
    holders = {path[:index] for path in units for index, letter in enumerate(path) if letter == "."}
    found.wholes -= holders
    found.programs = {
        path: _between_calls(program, units | holders)
        for path, program in found.programs.items()
        if units.isdisjoint(f"{path}.{inner}".lstrip(".") for inner in program.traced.inlined)
    }
    return found


def _between_calls(program: Program, modules: set[str]) -> Program:
    """Return the program with no room for a region that calls any of `modules`."""
    limits, barrier = list(program.limits), len(program.nodes)
    for index in reversed(range(len(limits))):
        barrier = index if program.nodes[index].module in modules else barrier
        limits[index] = min(limits[index], barrier)
    return replace(program, limits=tuple(limits))
