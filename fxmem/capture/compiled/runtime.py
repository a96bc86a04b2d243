"""The names that Inductor's generated wrappers call, for stand-ins. Wrappers in the cache import them too."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fxmem._torch import cuda as private
from fxmem._torch import dispatch
from fxmem.capture.compiled.unknowns import allow_for_matmuls, of_tuning
from fxmem.capture.cuda.launches import launch
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.tensors.standin import GPU
from fxmem.graph import NO_SCRATCH, Site, Storage

__all__ = [
    "Kernel",
    "assert_alignment",
    "assert_size_stride",
    "comes_from",
    "copy_if_misaligned",
    "copy_misaligned",
    "device",
    "empty_strided_cpu",
    "empty_strided_cpu_pinned",
    "empty_strided_cuda",
    "get_raw_stream",
    "on_stand_ins",
    "reinterpret_tensor",
]


@dataclasses.dataclass
class Running:
    """The capture that generated code runs in."""

    recorder: Recorder
    modules: frozenset[str]
    settings: set[str] = dataclasses.field(default_factory=set)  # those of Inductor's that add unknowns


RUNNING: list[Running] = []


def on_stand_ins(call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    function = getattr(call, "__func__", call)
    function.__code__ = function.__code__.replace(co_filename="<eval_with_key inductor>")  # no user's file

    def run(args: list[Any]) -> Any:
        recorder = RUNNING[-1].recorder
        entries = recorder.builder.entries if recorder.builder and recorder.device is GPU else []
        first, first_entry = len(recorder.tracker.operations), len(entries)
        try:
            with private.no_function_modes(), dispatch.as_in_a_kernel():
                return call(args)
        finally:
            recorder.call_stack.refine = None
            recorder.generated.update(recorder.tracker.operations[first:])
            allow_for_matmuls(entries[first_entry:], RUNNING[-1].settings)
            for op in recorder.tracker.operations[first:]:
                _name(op.writes, op.target.overloadpacket.__name__)

    return run


def comes_from(scope: str, file: str, line: int) -> None:
    """Say what the next operations are for. The same code serves every module that Dynamo takes as equal."""
    running, parts = RUNNING[-1], scope.split(".")

    def refine(site: Site) -> Site:
        paths = (".".join(filter(None, (site.module, *parts[start:]))) for start in range(len(parts)))
        module = next((path for path in paths if scope and path in running.modules), site.module)
        return Site(module, file, line) if file else dataclasses.replace(site, module=module)

    running.recorder.call_stack.refine = refine


@dataclasses.dataclass
class Kernel:
    name: str
    parameters: list[str]

    def __call__(self, *args: Any, **_: Any) -> None:
        recorder = RUNNING[-1].recorder
        given = [pair for pair in zip(self.parameters, args, strict=False) if isinstance(pair[1], Tensor)]
        read = [tensor for name, tensor in given if name.startswith("in_ptr")]
        written = [tensor for name, tensor in given if not name.startswith("in_ptr")]
        copies = sum(tensor.nbytes for name, tensor in given if name.startswith("in_out_ptr"))
        launch(
            recorder, self.name, written, read, of_tuning(copies) if recorder.device is GPU else NO_SCRATCH
        )
        _name(recorder.tracker.last.writes, re.sub(r"^.*?(?=fused)|_\d+$", "", self.name)[:40])

    run = __call__


def _name(storages: Iterable[Storage], writer: str) -> None:
    for storage in storages:
        if storage.name == "empty_strided":
            storage.name = writer


def empty_strided_cuda(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=GPU)


def empty_strided_cpu(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cpu")


def reinterpret_tensor(tensor: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
    return tensor.as_strided(size, stride, tensor.storage_offset() + offset)


def device(type: str, index: int | None = None) -> torch.device:
    return GPU if type == "cuda" else torch.device(type)


def copy_if_misaligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % 16 else tensor


def get_raw_stream(*_: Any) -> int:
    return 0


empty_strided_cpu_pinned, copy_misaligned = empty_strided_cpu, copy_if_misaligned
assert_size_stride = assert_alignment = get_raw_stream
