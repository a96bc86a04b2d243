"""torchvision's operations for detection (torchvision/csrc/ops). The CPU's make the same copies."""

from __future__ import annotations

from fxmem.devices.registry import CPU, CUDA, OpCall, scratch
from fxmem.devices.sizes import INDEX, ceil_div, copied, nbytes
from fxmem.graph import Scratch

_POOLS = [f"torchvision::{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")]
_BACKWARDS = [f"{name.replace('::', '::_')}_backward" for name in _POOLS]


@CPU.scratch_of(*_POOLS)
@CUDA.scratch_of(*_POOLS)
def _pool(call: OpCall) -> Scratch:
    return scratch(copied(call.input), copied(call.rois))


@CPU.scratch_of(*_BACKWARDS)
@CUDA.scratch_of(*_BACKWARDS)
def _pool_backward(call: OpCall) -> Scratch:
    """Only the position-sensitive ones want a contiguous gradient."""
    return scratch(copied(call.rois), copied(call.first) * ("_ps_" in call.op.name()))


@CUDA.scratch_of("torchvision::nms")
def _suppression(call: OpCall) -> Scratch:
    """The order of the scores, the boxes in that order, and a bit for each pair of boxes."""
    count = len(call.dets)
    return scratch(count * INDEX, nbytes(call.dets), count * ceil_div(count, 64) * INDEX)


# The boxes' corners and areas, their order, and a flag for each.
CPU.scratch_of("torchvision::nms")(lambda call: nbytes(call.dets) * 5 // 4 + len(call.dets) * (INDEX + 1))
