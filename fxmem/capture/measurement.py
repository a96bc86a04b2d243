"""Really run a step, on copies of its tensors, and read its peak from the allocator."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.profiler import profile, record_function

from fxmem._torch import dispatch
from fxmem._utils.units import format_bytes
from fxmem.capture.compiled.session import compile_in_place
from fxmem.capture.paths.driver import LoopDriver
from fxmem.capture.sandbox import wrapped_models
from fxmem.capture.sandbox.backup import Backup
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.sandbox.process_state import collect_cycles, explained, isolated, python_generators
from fxmem.capture.sandbox.reachable import Reachable
from fxmem.capture.sandbox.swap import Role, Sandbox
from fxmem.capture.tensors.quantized import is_pending
from fxmem.capture.train_loop import Loop, check_model
from fxmem.errors import InputError
from fxmem.step import Step

_MARK = "fxmem::measured_step"
_LOG_LEVEL = "KINETO_LOG_LEVEL"
_CUDA_STEPS = 3  # after the first; the allocator's reserve may still grow in the second


@dataclass(frozen=True, repr=False)
class Measurement:
    """What a real steady-state step took. Sizes are in bytes."""

    peak_bytes: int
    reserved_bytes: int
    device: str

    def __repr__(self) -> str:
        reserve = f", {format_bytes(self.reserved_bytes)} reserved" if self.device != "cpu" else ""
        return f"Measured on {self.device}: peak {format_bytes(self.peak_bytes)}{reserve}"


def measure_step(step: Step, device: torch.device) -> Measurement:
    check_model(step.model)
    wrapped_models.announce(step)
    for name, parameter in step.model.named_parameters():
        if is_pending(parameter) and not parameter.is_meta:
            raise InputError(f"{name} is not quantized yet. Move the model to its device first, with .to().")
    gpus = [device] if device.type == "cuda" else []

    if not gpus and dispatch.is_profiling():
        raise InputError("measure needs torch's profiler, which is already running. Call it outside that.")

    @contextlib.contextmanager
    def start() -> Iterator[Loop]:
        with _on_copies(step, device) as loop, interrupts.allowed(_may_stop_in):
            yield loop

    with isolated() as interrupts, torch.random.fork_rng(devices=gpus), explained():
        backup = Backup()
        try:
            if _may_write_elsewhere(step):
                with torch.random.fork_rng(devices=gpus), python_generators():
                    _watch(start, backup, _CUDA_STEPS if gpus else 1)
                backup.restore()
            return _on_gpu(start, device) if gpus else _on_cpu(start)
        finally:
            backup.restore()


def _may_write_elsewhere(step: Step) -> bool:
    """Say whether the step could write to a tensor that it gets no copy of."""
    if step.options.step is not None:
        return True
    own = set(map(id, (*step.model.parameters(), *step.model.buffers())))
    return any(
        id(item) not in own if issubclass(type(item), torch.Tensor) else _is_cached(item)
        for item in Reachable((step.model, step.options.loss)).objects
    )


def _is_cached(item: Any) -> bool:
    """What `functools.cache` holds cannot be seen."""
    return hasattr(type(item), "cache_info")


def _watch(start: Callable[[], contextlib.AbstractContextManager[Loop]], backup: Backup, steps: int) -> None:
    """Run the steps that will be measured under `backup`. Compiled code runs eagerly, to be seen."""
    # The measured run meets the same error, unless running eagerly under a mode was its cause.
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        stack.enter_context(for_this_thread(*dispatch.dynamo_switch(), lambda *_: None))
        for counter in dispatch.compiled_frame_counters():
            stack.enter_context(for_this_thread(*counter, lambda *_: 1))
        loop = stack.enter_context(start())
        backup.leave_out(loop.sandbox.replacements)
        with backup, _driver(loop) as driver:
            driver.step()
            _later_steps(driver, steps)


def _driver(loop: Loop) -> contextlib.AbstractContextManager[LoopDriver]:
    return LoopDriver(loop, loop.step).watching()


def _later_steps(driver: LoopDriver, least: int) -> None:
    """Run a step of each kind, and at least so many."""
    while driver.advance():
        driver.step()
        least -= 1
    for _ in range(least):
        driver.step()


def _may_stop_in(filename: str) -> bool:
    return filename not in (contextlib.__file__, __file__)


@contextlib.contextmanager
def _quiet_profiler() -> Iterator[None]:
    """Keep the profiler from logging to stderr. It reads this variable when it first starts."""
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_LOG_LEVEL]


def _pinned(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A step may pin its batch, whose copy is on the GPU already."""
    return tensor if tensor.is_cuda else original(tensor, *args, **kwargs)


@contextlib.contextmanager
def _on_copies(step: Step, device: torch.device) -> Iterator[Loop]:
    storages: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor, role: Role) -> torch.Tensor:
        if tensor.is_meta:
            raise InputError(f"{role.name} is on the meta device; measure needs real tensors. Use analyze.")
        if getattr(tensor, "is_paged", False):
            raise InputError(
                "measure cannot copy a paged optimizer's state. Pass its name or a new instance."
            )
        place = torch.device("cpu") if role.on_host else device
        dtype = (
            step.options.dtype
            if step.options.dtype and tensor.is_floating_point() and role.takes_dtype
            else tensor.dtype
        )
        plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
        whole = plain and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
        if plain and dtype is tensor.dtype and (whole or tensor.device.type == place.type):
            # Views of one storage stay views of one storage.
            key = dispatch.storage_id(tensor)
            if key not in storages:
                raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                storages[key] = raw.to(place, copy=True)
            result = torch.empty(0, dtype=dtype, device=place)
            result.set_(
                storages[key].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        else:
            result = tensor.detach().to(place, dtype, copy=True)
        if isinstance(tensor, nn.Parameter):
            result = nn.Parameter(result, requires_grad=False)
        vars(result).update(vars(tensor) if plain else {})
        return result.requires_grad_(tensor.requires_grad)

    sandbox = Sandbox(copy)
    try:
        loop = Loop(sandbox, step)
        compile_in_place(step.model, step.options.compile)
        loop.build_optimizer()
        sandbox.take_named_tensors()
        storages.clear()
        with for_this_thread(torch.Tensor, "pin_memory", _pinned):
            yield loop
    finally:
        sandbox.restore()


def _on_cpu(start: Callable[[], contextlib.AbstractContextManager[Loop]]) -> Measurement:
    # The profiler knows only of blocks made while it runs, so the copies are made, and freed, inside it.
    gc.collect()
    with _quiet_profiler(), profile(profile_memory=True, use_kineto=True) as profiler:
        with start() as loop, _driver(loop) as driver:
            driver.step()
            with record_function(_MARK):
                _later_steps(driver, 1)
        del loop, driver
        collect_cycles()
    events = dispatch.profiler_events(profiler)
    step = next(event for event in events if event.name() == _MARK)
    changes = sorted(
        ((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"), key=lambda c: c[0]
    )
    alive = peak = sum(nbytes for time, nbytes in changes if time < step.start_ns())
    for time, nbytes in changes:
        if step.start_ns() <= time <= step.end_ns():
            alive += nbytes
            peak = max(peak, alive)
    return Measurement(peak, peak, "cpu")


def _on_gpu(
    start: Callable[[], contextlib.AbstractContextManager[Loop]], device: torch.device
) -> Measurement:
    with torch.cuda.device(device):
        gc.collect()
        torch.cuda.init()
        dispatch.clear_blas_workspaces()
        torch.cuda.empty_cache()
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        with start() as loop, _driver(loop) as driver:
            driver.step()
            torch.cuda.reset_peak_memory_stats()
            _later_steps(driver, _CUDA_STEPS)
            torch.cuda.synchronize()
            peak, most_reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        # The step may also have used the free parts of segments that were there before it.
        growth = max(most_reserved - reserved, peak - allocated)
        return Measurement(peak - allocated, growth, torch.cuda.get_device_name())
