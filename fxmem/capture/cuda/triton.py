"""Triton on stand-ins. A kernel allocates nothing: the Python around it does, and that runs as it is."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxmem._torch import operators
from fxmem._torch.dispatch import untraced
from fxmem._utils.units import MIB
from fxmem.capture.cuda.launches import check_plain, launch
from fxmem.capture.cuda.triton_stores import written_arguments
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.tensors.op_schema import map_tensors
from fxmem.devices import registry
from fxmem.devices.catalogue import Card
from fxmem.graph import NO_SCRATCH

_FLUSH_BYTES = 256 * MIB  # an autotuner empties the L2 cache with this (backends/nvidia/driver.py)
# The most shared memory of a block in KiB, by compute capability (CUDA C++ Programming Guide); else 99.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in _tensors(item)]
    base = getattr(value, "base", None)  # of a tensor descriptor, or of `triton.reinterpret`'s result
    return [base] if isinstance(base, torch.Tensor) else []


def _record(recorder: Recorder, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    function: Any = registry.triton_function(kernel)
    signature, name = inspect.signature(function), function.__name__
    kwargs = {key: value for key, value in kwargs.items() if key in signature.parameters}  # no `num_warps`
    given = signature.bind_partial(*args, **kwargs)
    given.apply_defaults()
    stores = written_arguments(function)
    written = _tensors([value for key, value in given.arguments.items() if key in stores])
    read = _tensors([value for key, value in given.arguments.items() if key not in stores])
    check_plain(name, [*written, *read])
    scratch = NO_SCRATCH
    if function in registry.REGISTERED and not recorder.busy:
        with untraced():
            metas = {
                key: map_tensors(value, lambda tensor: recorder.handle_of(tensor).layout.fresh())
                for key, value in given.arguments.items()
            }
            values = tuple(metas.values())
            as_launched = values[: len(args)], {key: metas[key] for key in kwargs}
            scratch = registry.ask(registry.REGISTERED[function], name, as_launched, (values, {}))
    launch(recorder, name, written, read, scratch)


class _Compiled:
    """What a launch returns. Code may keep it, so launching it goes back to the real kernel."""

    n_regs, n_spills = 32, 0  # from which code works out how many programs to start

    def __init__(self, kernel: Any, kwargs: dict[str, Any]) -> None:
        self._kernel, self._kwargs = kernel, {k: v for k, v in kwargs.items() if not _tensors(v)}
        self.metadata = types.SimpleNamespace(shared=1024, num_warps=kwargs.get("num_warps", 4))

    def _init_handles(self) -> None:
        """There is no binary to load."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def relaunch(*args: Any, stream: Any = None) -> None:
            given = self._kernel.arg_names[: len(args)]
            self._kernel[grid](*args, **{k: v for k, v in self._kwargs.items() if k not in given})

        return relaunch


def _driver(card: Card) -> Any:
    """Return what answers a library's questions to `triton.runtime.driver.active`."""
    major, minor = card.capability
    properties = {
        "max_shared_mem": _SHARED_KIB.get(card.capability, 99) * 1024,
        "max_num_regs": 65536,
        "multiprocessor_count": card.multiprocessors,
        "warpSize": 32,
        # Libraries multiply the last two into the bandwidth: bits, and kHz with two transfers a cycle.
        "sm_clock_rate": 1_400_000,
        "mem_bus_width": 4096,
        "mem_clock_rate": round(card.bandwidth * 8 / 4096 / 2 / 1000),
    }
    target = sys.modules["triton.backends.compiler"].GPUTarget("cuda", 10 * major + minor, 32)
    return types.SimpleNamespace(
        utils=types.SimpleNamespace(get_device_properties=lambda device=0: dict(properties)),
        get_current_target=lambda: target,
        get_device_capability=lambda device=0: card.capability,
        get_current_device=lambda: torch.cuda.current_device(),
        set_current_device=lambda device: None,
        get_current_stream=lambda device=0: 0,
        get_active_torch_device=lambda: torch.device("cuda", torch.cuda.current_device()),
        get_device_interface=lambda: torch.cuda,
    )


@contextlib.contextmanager
def _with_driver(config: Any, card: Card) -> Iterator[None]:
    """A real driver answers for itself, since libraries keep what they are told for the real run."""
    real = config.active

    @functools.cache
    def active(original: Any, instance: Any) -> Any:
        try:
            return original(instance)
        except Exception:  # there is no GPU, or no compiler for the driver's own module
            return _driver(card)

    getter = types.SimpleNamespace(get=real.fget)
    try:
        config.active = property(lambda instance: getter.get(instance))
        with for_this_thread(getter, "get", active):
            yield
    finally:
        config.active = real


@contextlib.contextmanager
def triton_launches(recorder: Recorder, card: Card | None) -> Iterator[None]:
    """Record this thread's launches in place of running them. Importing dynamo has imported Triton."""
    triton = sys.modules.get("triton")
    if triton is None or not hasattr(triton, "runtime"):
        yield
        return
    twins: dict[int, tuple[Any, Any]] = {}

    def run(original: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup:
            _record(recorder, kernel, args, kwargs)
        return _Compiled(kernel, kwargs)

    def run_compiled(original: Any, compiled: Any, grid: Any) -> Any:
        return lambda *args, stream=None: _record(recorder, compiled.src.fn, args, {})

    def benchmark(call: Callable[[], None], **_: Any) -> list[float]:
        flush = torch.empty(_FLUSH_BYTES * (card is not None), dtype=torch.uint8, device=recorder.device)
        recorder.first_uses += 1
        call()
        del flush
        return [1.0, 1.0, 1.0]

    def tune(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A twin does the tuning, so that the real run inherits no choice."""
        if id(tuner) not in twins:
            twins[id(tuner)] = tuner, copy.copy(tuner)
            vars(twins[id(tuner)][1]).update(cache={}, cache_results=False, do_bench=benchmark)
        twin = twins[id(tuner)][1]
        result = original(twin, *args, **kwargs)
        tuner.best_config = twin.best_config
        return result

    if triton.knobs.runtime.interpret:
        __import__("triton.runtime.interpreter")
    interpreter = sys.modules.get("triton.runtime.interpreter")
    with contextlib.ExitStack() as stack:
        for kind in (triton.JITFunction, *([interpreter.InterpretedFunction] if interpreter else [])):
            stack.enter_context(for_this_thread(kind, "run", run))
        stack.enter_context(for_this_thread(triton.compiler.CompiledKernel, "__getitem__", run_compiled))
        stack.enter_context(for_this_thread(triton.runtime.Autotuner, "run", tune))
        stack.enter_context(operators.unwrapped_triton())
        if card is not None:
            stack.enter_context(_with_driver(type(triton.runtime.driver), card))
        yield
