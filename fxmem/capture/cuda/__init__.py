"""Make a capture behave as it would on a GPU, on any build of torch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from fxmem._torch import dispatch
from fxmem.capture.cuda.autocast import cuda_autocast
from fxmem.capture.cuda.device_names import cuda_placement
from fxmem.capture.cuda.routes import cuda_routes
from fxmem.capture.cuda.torch_cuda import cuda_runtime
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.devices.catalogue import Card


@contextlib.contextmanager
def as_cuda(recorder: Recorder, card: Card, device: torch.device) -> Iterator[None]:
    """Give this thread `card` as its GPU `device`: CUDA's operations, autocast, devices and `torch.cuda`."""
    recorder.fused.add(torch.ops.aten._fused_rms_norm.default)
    has_real = torch.cuda.is_initialized()
    with (
        cuda_autocast(recorder, cuda_routes(recorder, card)) as kernels,
        dispatch.routes(kernels),
        cuda_runtime(recorder, card, device),
        cuda_placement(recorder, device, has_real),
    ):
        yield
