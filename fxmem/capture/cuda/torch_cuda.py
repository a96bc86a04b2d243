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
from fxmem.capture.cuda.streams import host_generators, idle_streams
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.recorder.storage_tracker import StorageTracker
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.stack_trace import PACKAGE, frames_from, is_installed, is_users, user_line
from fxmem.devices.catalogue import Card
from fxmem.devices.cuda.reductions import resident_threads
from fxmem.errors import CaptureError

_AMP = os.path.dirname(torch.amp.__file__) + os.sep
_CAPTURE = os.path.join(PACKAGE, "capture", "")
_COUNTED = ("allocated", "active", "requested", "reserved")
# Those of them that this torch has.
_MODULES = [
    sys.modules[name]
    for package in ("torch.cuda", "torch.accelerator")
    for name in (package, f"{package}.memory", f"{package}.random")
    if name in sys.modules
]
_GRAPHS = [cls for cls in (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)) if cls]
_MARKERS = ("range_push", "range_pop", "range_start", "range_end", "mark")


class _Counters:
    """The bytes of the tensors on the GPU, without the allocator's rounding and cache."""

    def __init__(self, tracker: StorageTracker) -> None:
        self._tracker = tracker
        self._seen = 1  # operations so far, of which the first is the loading
        self._peak = 0

    def now(self) -> int:
        self._tracker.settle()
        self._tracker.readings += 1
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
        for kind in _COUNTED:
            found.update({f"{kind}_bytes.all.current": self.now(), f"{kind}_bytes.all.peak": self.peak()})
        return found

    def nested_statistics(self) -> dict[str, Any]:
        levels = {"all": {"current": self.now(), "peak": self.peak()}}
        return {f"{kind}_bytes": levels for kind in _COUNTED}

    def empty_cache(self) -> None:
        self._tracker.settle()
        self._tracker.last.empties_cache = True


def _actions(card: Card, index: int, counters: _Counters) -> dict[str, Callable[[], Any]]:
    """Return what the functions that act on the GPU do instead, whoever calls them and with whatever."""
    nothing = """synchronize init set_device set_device_index set_device_idx set_stream ipc_collect
        seed seed_all manual_seed manual_seed_all set_rng_state set_rng_state_all set_sync_debug_mode
        reset_accumulated_memory_stats reset_accumulated_host_memory_stats reset_peak_host_memory_stats
        empty_host_cache set_per_process_memory_fraction caching_allocator_enable change_current_allocator"""
    zero = "get_sync_debug_mode utilization memory_usage temperature power_draw clock_rate"
    return {
        **dict.fromkeys(nothing.split(), lambda: None),
        **dict.fromkeys(zero.split(), lambda: 0),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "device_memory_used"), counters.now),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), counters.peak),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), lambda: index),
        **dict.fromkeys(
            ("mem_get_info", "get_memory_info"),
            lambda: (max(0, card.memory_bytes - card.context_bytes - counters.now()), card.memory_bytes),
        ),
        **dict.fromkeys(
            ("memory_summary", "list_gpu_processes"),
            lambda: f"{counters.now():,} bytes of tensors on a simulated {card.name}",
        ),
        **dict.fromkeys(("is_current_stream_capturing", "can_device_access_peer"), lambda: False),
        "reset_peak_memory_stats": counters.reset,
        "empty_cache": counters.empty_cache,
        "memory_stats": counters.statistics,
        "memory_stats_as_nested_dict": counters.nested_statistics,
        "host_memory_stats": lambda: collections.defaultdict(int),
        "memory_snapshot": list,
        "get_per_process_memory_fraction": lambda: 1.0,
        "initial_seed": torch.initial_seed,
        "get_rng_state": torch.get_rng_state,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
    }


def _properties(card: Card) -> dict[str, Any]:
    major, minor = card.capability
    known = {
        "name": card.name,
        "major": major,
        "minor": minor,
        "total_memory": card.memory_bytes,
        "multi_processor_count": card.multiprocessors,
        "max_threads_per_multi_processor": resident_threads(card),
        # Libraries multiply these two into the bandwidth: bits, and kHz with two transfers a cycle.
        "memory_bus_width": 4096,
        "memory_clock_rate": round(card.bandwidth * 8 / 4096 / 2 / 1000),
        # Every GPU has at least these.
        **{f"shared_memory_per_{unit}": 48 * 1024 for unit in ("block", "block_optin", "multiprocessor")},
        "max_threads_per_block": 1024,
        "regs_per_multiprocessor": 65536,
        "warp_size": 32,
        "is_integrated": 0,
        "is_multi_gpu_board": 0,
        "gcnArchName": card.name,
    }
    return {
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": types.SimpleNamespace(**dict.fromkeys(private.property_names(), 0) | known),
    }


def _step_frames(depth_at_start: int) -> list[types.FrameType]:
    frames = list(frames_from(sys._getframe(1)))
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


def _refuse_graph(*_: Any, **__: Any) -> None:
    raise CaptureError(
        f"The step uses a CUDA graph at {user_line()}. Its kernels are out of fxmem's sight, and would "
        "really run. Analyse the step without it."
    )


@contextlib.contextmanager
def cuda_runtime(recorder: Recorder, card: Card, device: torch.device) -> Iterator[None]:
    """Answer this thread's calls of `torch.cuda` and `torch.accelerator` for `card`, which is `device`."""
    has_gpu = torch.cuda.is_available()
    # The step's frames all lie below the innermost frame that is the user's now.
    outer = itertools.dropwhile(
        lambda frame: not is_users(frame.f_code.co_filename), frames_from(sys._getframe())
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

    def on_one_gpu(original: Any, wrapper: torch.nn.DataParallel, *args: Any, **kwargs: Any) -> Any:
        if len(wrapper.device_ids) > 1:  # its replicas would run in threads of their own
            recorder.warn("uses DataParallel; counted the whole batch on one GPU.")
        return wrapper.module(*args, **kwargs)

    replacements: dict[str, Callable[..., Any]] = {
        "is_available": told(True),
        "is_initialized": told(True),
        "device_count": told(device.index + 1),
        "current_accelerator": told(torch.device("cuda")),
        "is_bf16_supported": has_bf16,
        "is_tf32_supported": told(card.capability >= (8, 0)),
        **{name: describing(answer) for name, answer in _properties(card).items()},
        **{
            name: lambda *_, action=action, **__: action()
            for name, action in _actions(card, device.index, _Counters(recorder.tracker)).items()
        },
    }
    with contextlib.ExitStack() as stack:
        stack.callback(_forget, memoized)
        stack.enter_context(idle_streams(device))  # first: it asks about the real GPU
        stack.enter_context(host_generators())
        for owner in _MODULES:
            for name in replacements.keys() & vars(owner).keys():
                if (owner, name) != (torch.accelerator, "get_device_capability"):  # that one lists dtypes
                    stack.enter_context(for_this_thread(owner, name, replacements[name]))
        stack.enter_context(for_this_thread(torch.nn.DataParallel, "forward", on_one_gpu))
        for cls, name in itertools.product(_GRAPHS, ("capture_begin", "replay")):
            stack.enter_context(for_this_thread(cls, name, _refuse_graph))
        for holder, name, answer in (
            (torch.cuda.amp.common, "amp_definitely_not_available", False),
            (torch.Tensor, "record_stream", None),
            (torch.nn.RNNBase, "flatten_parameters", None),
            *((torch.cuda.nvtx, name, 0) for name in _MARKERS),
            *((torch.cuda.profiler, name, None) for name in ("start", "stop")),
            *((torch.accelerator.device_index, name, None) for name in ("__enter__", "__exit__")),
            *((*switch, device.index) for switch in private.DEVICE_SWITCHES),
            *((torch.cuda.memory, name, None) for name in private.MEMORY_HISTORY),
        ):
            stack.enter_context(for_this_thread(holder, name, lambda *_, answer=answer, **__: answer))
        yield
