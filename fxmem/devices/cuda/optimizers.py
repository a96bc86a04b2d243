"""The kernels of optimizers, gradient clipping and loss scaling, which work on many tensors at once."""

from __future__ import annotations

from fxmem.devices.registry import CUDA, OpCall, scratch
from fxmem.devices.sizes import FLOAT, ceil_div
from fxmem.graph import Scratch

_CHUNK = 65536  # elements for each thread block (native/cuda/MultiTensorApply.cuh)

# These return nothing and allocate nothing. Their meta kernels are missing, or visit every tensor in Python.
_IN_PLACE = (
    *(f"_fused_{name}_" for name in ("adam", "adamw", "sgd", "adagrad")),
    *(
        f"_foreach_{name}_"
        for name in ("add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv", "sqrt", "zero")
    ),
    "_amp_foreach_non_finite_check_and_unscale_",
)


@CUDA.scratch_of("_foreach_norm")
def _norms(call: OpCall) -> Scratch:
    return scratch(len(call.self) * max(ceil_div(tensor.numel(), _CHUNK) for tensor in call.self) * FLOAT)


CUDA.outputs_of(*_IN_PLACE)(lambda call: None)
CUDA.outputs_of("_amp_update_scale_")(lambda call: call.self)
