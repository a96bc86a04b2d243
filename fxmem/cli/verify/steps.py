"""A case as arguments of the public functions, the same for predicting and for measuring."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from fxmem import api
from fxmem.cli.verify.suite import Built, Case
from fxmem.devices.catalogue import Card
from fxmem.errors import FxmemError
from fxmem.plans import Plan

# They change what is allocated, and a file must mean the same on every machine.
_SETTINGS = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUDNN_CONV_WSCAP_DBG",
    "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
    "TORCH_CUDNN_SDPA_DEPRIORITIZED",
    "TORCH_CUDNN_V8_API_DISABLED",
)


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Hide the environment's allocator and library settings, from this process and those that it starts."""
    hidden = {name: os.environ.pop(name) for name in _SETTINGS if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def make_plan(case: Case, card: Card | None) -> dict[str, Any] | None:
    """Return the plan of a transformed case, as its file holds it."""
    if case.planning is None:
        return None
    model, batch, step = case.build(on_card=card is not None)
    return api.plan(model, batch, device=card or "cpu", progress=False, **case.planning, **step).to_dict()


def prepare(case: Case, plan: dict[str, Any] | None, *, on_card: bool) -> Built:
    model, batch, step = case.build(on_card)
    return model if plan is None else api.transform(model, plan=Plan.from_dict(plan)), batch, step


def describe(error: BaseException) -> str:
    """Return an error in one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, FxmemError) else f"{type(error).__name__}: {text}"
