"""Parallel layouts: one rank of each, on stand-ins, with the same allocations and no network."""

from __future__ import annotations

from torch import nn

from fxmem.capture.parallel.ddp import DDPLayout
from fxmem.capture.parallel.fsdp1 import FSDP1Layout
from fxmem.capture.parallel.limits import why_impossible
from fxmem.capture.parallel.mesh import MeshLayout
from fxmem.capture.parallel.rank import ParallelLayout, Rank
from fxmem.capture.parallel.zero import ZeROLayout
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import InputError
from fxmem.parallel import DDP, FSDP, FSDP1, Mesh, Parallel, ZeRO
from fxmem.step import StepOptions

__all__ = ["Rank", "live_parallel", "parallel_layout", "rank_of", "why_impossible"]

# A sharded model may run inside DDP's forward, so the layout that changes the model comes first.
LAYOUTS: dict[type, type[ParallelLayout]] = {
    FSDP: MeshLayout,
    Mesh: MeshLayout,
    DDP: DDPLayout,
    FSDP1: FSDP1Layout,
    ZeRO: ZeROLayout,
}


def parallel_layout(parallel: Parallel) -> ParallelLayout:
    return next(layout for kind, layout in LAYOUTS.items() if isinstance(parallel, kind))(parallel)


def live_parallel(model: nn.Module) -> Parallel | None:
    """Return the settings under which a model really trains, as far as a call of it shows them."""
    return next(filter(None, (layout.of_live(model) for layout in LAYOUTS.values())), None)


def rank_of(model: nn.Module, options: StepOptions, warnings: list[str]) -> Rank | None:
    """Make a model of stand-ins one rank's, if the step has a layout."""
    parallel, first = options.parallel, next(model.parameters(), None)
    if parallel is None:
        return None
    if first is None:
        raise InputError(f"parallel={type(parallel).__name__} needs a model that has parameters.")
    assert isinstance(first, StandIn)  # `measure` refuses parallel=
    recorder = first._fxmem.allocation.recorder
    rank = parallel_layout(parallel).apply(model, recorder, warnings)
    if options.step is not None:
        vars(model).update(rank.methods())
    if options.training and options.accumulation > 1 and not parallel.no_sync:
        warnings.append(
            "Every micro-batch is taken to reduce its gradients. If the loop skips that for all but the "
            "last, as Accelerate and Lightning do, pass no_sync=True: it can take much more memory."
        )
    return rank
