"""What `torch.cuda` answers in the capturing thread. A real GPU, if there is one, is left alone."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxmem._torch import cuda as private
from fxmem.capture.cuda.device_names import CUDA, names_cuda
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.recorder.storage_tracker import StorageTracker
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.stack_trace import PACKAGE, is_installed, is_users
from fxmem.devices.catalogue import Card
from fxmem.devices.cuda.reductions import resident_threads

_AMP = os.path.dirname(torch.amp.__file__) + os.sep
_CAPTURE = os.path.join(PACKAGE, "capture", "")


class _Idle:
    """A stream or an event. Nothing runs, so there is never anything to wait for."""

    device, cuda_stream = CUDA, 0

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        return None

    synchronize = wait = wait_event = wait_stream = record = __exit__ = _nothing

    def __enter__(self) -> _Idle:
        return self

    def record_event(self, event: Any = None) -> _Idle:
        return self

    def is_capturing(self) -> bool:
        return False

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        return 1.0  # not 0: code divides by it


class _Counters:
    """The bytes of the tensors on the GPU, without the allocator's rounding and cache."""

    def __init__(self, tracker: StorageTracker) -> None:
        self._tracker = tracker
        self._seen = 1  # operations so far, of which the first is the loading
        self._peak = 0

    def now(self) -> int:
        self._tracker.settle()
        return sum(storage.nbytes for storage in self._tracker.alive if storage.counted)

    def peak(self) -> int:
        level = self.now()
        self._peak = max(self._peak, level)
        operations = self._tracker.operations
        for operation in reversed(operations[self._seen :]):
            level += sum(storage.nbytes for storage in operation.releases if storage.counted)
            self._peak = max(self._peak, level + sum(operation.scratch.blocks))
            level -= sum(storage.nbytes for storage in operation.allocates if storage.counted)
        self._seen = len(operations)
        return self._peak

    def reset(self) -> None:
        self._seen, self._peak = len(self._tracker.operations), self.now()

    def statistics(self) -> dict[str, int]:
        found = collections.defaultdict[str, int](int)
        for kind in ("allocated", "active", "requested", "reserved"):
            found.update({f"{kind}_bytes.all.current": self.now(), f"{kind}_bytes.all.peak": self.peak()})
        return found

    def empty_cache(self) -> None:
        self._tracker.settle()
        self._tracker.last.empties_cache = True


def _actions(card: Card, counters: _Counters) -> dict[str, Callable[[], Any]]:
    """Return what the functions that act on the GPU do instead, whoever calls them and with whatever."""
    nothing = """synchronize init set_device set_stream ipc_collect seed seed_all set_rng_state_all
        reset_accumulated_memory_stats set_sync_debug_mode set_device_index"""
    return {
        **dict.fromkeys(nothing.split(), lambda: None),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), counters.now),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), counters.peak),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), counters.reset),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: 0),
        **dict.fromkeys(
            ("mem_get_info", "get_memory_info"),
            lambda: (max(0, card.memory_bytes - card.context_bytes - counters.now()), card.memory_bytes),
        ),
        "empty_cache": counters.empty_cache,
        "memory_stats": counters.statistics,
        "memory_summary": lambda: f"{counters.now():,} bytes of tensors on a simulated {card.name}",
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": torch.get_rng_state,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
    }


def _properties(card: Card) -> dict[str, Any]:
    major, minor = card.capability
    properties = types.SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=card.memory_bytes,
        multi_processor_count=card.multiprocessors,
        max_threads_per_multi_processor=resident_threads(card),
        # Libraries multiply these two into the bandwidth: bits, and kHz with two transfers a cycle.
        memory_bus_width=4096,
        memory_clock_rate=round(card.bandwidth * 8 / 4096 / 2 / 1000),
        shared_memory_per_block=48 * 1024,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=card.name,
    )
    return {
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
    }


def _frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _step_frames(depth_at_start: int) -> list[types.FrameType]:
    frames = list(_frames(sys._getframe(1)))
    return frames[: len(frames) - depth_at_start]


def _memoized_callers(depth_at_start: int) -> list[Any]:
    """Return the running functions that `functools.lru_cache` wraps, which will keep what they are told."""
    functions = (frame.f_globals.get(frame.f_code.co_name) for frame in _step_frames(depth_at_start))
    return [function for function in functions if hasattr(function, "cache_clear")]


def _forget(functions: set[Any]) -> None:
    for function in functions:
        function.cache_clear()


def _may_be_told(depth_at_start: int) -> bool:
    """Say whether the caller can be told of a GPU that is not there.

    Installed libraries cache such answers, and a module that is being imported keeps them in its globals.
    """
    names = [frame.f_code.co_filename for frame in _step_frames(depth_at_start)]
    caller = next(itertools.dropwhile(lambda name: name.startswith(_CAPTURE), names), "")
    if caller.startswith(_AMP):
        return True
    own = is_users(caller) and not is_installed(caller)
    return own and not any(name.startswith("<frozen importlib") for name in names)


@contextlib.contextmanager
def _idle_instances(cls: type) -> Iterator[None]:
    constructor = vars(cls)["__new__"]
    try:
        with for_this_thread(cls, "__new__", lambda *_, **__: _Idle()):
            yield
    finally:
        cls.__new__ = constructor  # type: ignore[method-assign]


@contextlib.contextmanager
def cuda_runtime(recorder: Recorder, card: Card) -> Iterator[None]:
    """Answer this thread's calls of `torch.cuda` and `torch.accelerator` for `card`."""
    has_gpu = torch.cuda.is_available()
    # The step's frames all lie below the innermost frame that is the user's now.
    outer = itertools.dropwhile(
        lambda frame: not is_users(frame.f_code.co_filename), _frames(sys._getframe())
    )
    depth = sum(1 for _ in outer) - 1
    may_be_told = functools.partial(_may_be_told, depth)
    memoized: set[Any] = set()

    def tell(answer: Any) -> Any:
        memoized.update(_memoized_callers(depth + 1))
        return answer

    def told(answer: Any) -> Callable[..., Any]:
        return lambda original, *args, **kwargs: tell(answer) if may_be_told() else original(*args, **kwargs)

    def describing(answer: Any) -> Callable[..., Any]:
        # A library that holds a "cuda" tensor asks with no further check, and with no GPU that would raise.
        def describe(original: Any, *args: Any, **kwargs: Any) -> Any:
            return tell(answer) if not has_gpu or may_be_told() else original(*args, **kwargs)

        return describe

    def has_bf16(original: Any, including_emulation: bool = True) -> bool:
        return told(including_emulation or card.capability >= (8, 0))(original, including_emulation)

    replacements: dict[str, Callable[..., Any]] = {
        "is_available": told(True),
        "device_count": told(1),
        "current_accelerator": told(torch.device("cuda")),
        "is_bf16_supported": has_bf16,
        "is_tf32_supported": told(card.capability >= (8, 0)),
        **{name: describing(answer) for name, answer in _properties(card).items()},
        **{
            name: lambda *_, action=action, **__: action()
            for name, action in _actions(card, _Counters(recorder.tracker)).items()
        },
    }
    with contextlib.ExitStack() as stack:
        stack.callback(_forget, memoized)
        for owner in (torch.cuda, torch.cuda.memory, torch.accelerator):
            for name in replacements.keys() & vars(owner).keys():
                stack.enter_context(for_this_thread(owner, name, replacements[name]))
        for holder, name, answer in (
            (torch.cuda.amp.common, "amp_definitely_not_available", False),
            (torch.Tensor, "record_stream", None),
            (torch.nn.RNNBase, "flatten_parameters", None),
            *((torch.cuda.nvtx, name, 0) for name in ("range_push", "range_pop", "mark")),
            *((*switch, 0) for switch in private.DEVICE_SWITCHES),
        ):
            stack.enter_context(for_this_thread(holder, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(_idle_instances(torch.cuda.Stream))
        stack.enter_context(_idle_instances(torch.cuda.Event))
        stack.enter_context(_host_generators())
        yield


@contextlib.contextmanager
def _host_generators() -> Iterator[None]:
    """Let `torch.Generator("cuda")` give a host generator. The class is C's, so its name is rebound."""
    real = torch.Generator

    def make(original: Any, device: Any = "cpu") -> torch.Generator:
        return original("cpu" if names_cuda(device) else device)

    factory = types.SimpleNamespace(make=real)

    class Alias(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> torch.Generator:
            return factory.make(*args, **kwargs)

        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, real)

    try:
        with for_this_thread(factory, "make", make):
            torch.Generator = Alias("Generator", (), {"__module__": real.__module__})  # type: ignore
            yield
    finally:
        torch.Generator = real  # type: ignore[misc]
