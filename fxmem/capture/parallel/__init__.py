"""One rank of DDP or FSDP2, imitated on stand-ins: the same allocations at the same hooks, and no network."""

from __future__ import annotations

from torch import nn

from fxmem.capture.options import StepOptions
from fxmem.capture.parallel.ddp import ReplicatedRank
from fxmem.capture.parallel.fsdp import ShardedRank
from fxmem.capture.parallel.rank import Rank
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import InputError
from fxmem.parallel import DDP

__all__ = ["Rank", "rank_of"]


def rank_of(model: nn.Module, options: StepOptions, warnings: list[str]) -> Rank | None:
    """Set up a model in a sandbox as the first rank does, which holds the largest shards."""
    parallel, first = options.parallel, next(model.parameters(), None)
    if parallel is None:
        return None
    if first is None:
        raise InputError(f"parallel={type(parallel).__name__} needs a model that has parameters.")
    assert isinstance(first, StandIn)  # `measure` refuses parallel=
    recorder = first._fxmem.allocation.recorder
    rank: Rank
    if isinstance(parallel, DDP):
        rank = ReplicatedRank(model, parallel, recorder, warnings)
    else:
        rank = ShardedRank(model, parallel, recorder, warnings)
    if options.step is not None:
        vars(model).update(rank.methods())
    if options.training and options.accumulation > 1 and not parallel.no_sync:
        warnings.append(
            "Every micro-batch is taken to reduce its gradients. If the loop skips that for all but the "
            "last, as Accelerate and Lightning do, pass no_sync=True: it can take much more memory."
        )
    return rank
