"""Writes that no version counter sees: through `.data`, NumPy, DLPack or a storage."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxmem._torch import rewrite as private
from fxmem._torch.cuda import no_function_modes
from fxmem.rewrite.state.effects import draws_in_cudnn

# The methods that hand out a tensor's memory, and all names by which code gets at that.
EXPOSING = frozenset({"numpy", "__array__", "__dlpack__", "untyped_storage", "storage"})
BYPASS_NAMES = EXPOSING | {"data", "asarray", "from_dlpack", "to_dlpack"}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_COPIED_BYTES = 2**30  # on the host at a time
_copies: weakref.WeakSet[Original] = weakref.WeakSet()
# The ids of the weights that the optimizer has updated in the running backward, which needs them no more.
updated_in_backward: set[int] = set()


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide bookkeeping from modes and from autograd."""
    with no_function_modes(), private.without_dispatch(), torch.no_grad():
        yield


def _is_readable(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if tensor.is_nested or tensor.is_quantized or not tensor.numel() or id(tensor) in updated_in_backward:
        return False
    storage = tensor.untyped_storage()
    if tensor.is_cuda:
        return bool(storage.nbytes()) and not torch.cuda.is_current_stream_capturing()
    # FSDP frees a storage by resizing it, and a shared weight is trained by other processes too.
    return tensor.is_cpu and bool(storage.nbytes()) and not (tensor.requires_grad and storage.is_shared())


def memory_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the bytes that a tensor spans, with a version counter of their own. Call it `unobserved`."""
    if not _is_readable(tensor):
        return None
    size = tensor.element_size()
    count = 1 + sum([(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)])
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return memory.set_(tensor.untyped_storage(), int(tensor.storage_offset()) * size, (count * size,), (1,))


def _read(memory: torch.Tensor) -> bytearray:
    if memory.is_cpu:
        return bytearray((ctypes.c_char * len(memory)).from_address(memory.data_ptr()))
    contents = bytearray(len(memory))
    torch.frombuffer(contents, dtype=torch.uint8).copy_(memory)
    return contents


def _write(memory: torch.Tensor, contents: bytearray) -> None:
    memory.copy_(torch.frombuffer(contents, dtype=torch.uint8))


def contents_of(tensor: torch.Tensor) -> bytearray | None:
    with unobserved():
        memory = memory_of(tensor)
        return None if memory is None else _read(memory)


def _checksum(tensor: torch.Tensor) -> torch.Tensor | None:
    """Sum a tensor's bits on its device, which is exact in any order and makes no copy.

    Doubling a multiple of 512 floats would overflow a 32-bit sum to the same value. So the words hold
    several numbers where the layout allows, or are an odd number of terms.
    """
    memory = memory_of(tensor)
    if memory is None or tensor.is_conj() or tensor.is_neg():
        return None
    if memory.numel() == tensor.nbytes and not (memory.numel() % 8 or memory.storage_offset() % 8):
        words = memory.view(torch.int64)
        is_even_and_wide = tensor.element_size() == 8 and not len(words) % 2
        return words.sum() + words[0] if is_even_and_wide else words.sum()
    integers = _INTEGERS.get(tensor.element_size())
    return None if integers is None else tensor.view(integers).sum(dtype=integers)


class Checksums:
    """Of some tensors at one moment. A GPU sends them without a wait, so synchronize `devices` to compare."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._on_cpu: dict[int, int] = {}
        on_gpus: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
        with unobserved():
            for position, tensor in enumerate(tensors):
                if (total := _checksum(tensor)) is not None and total.is_cpu:
                    self._on_cpu[position] = int(total)
                elif total is not None:
                    on_gpus.setdefault((total.device, total.dtype), {})[position] = total
            self.devices = {device for device, _ in on_gpus}
            self._arriving = [
                (list(totals), torch.stack(list(totals.values())).to("cpu", non_blocking=True))
                for totals in on_gpus.values()
            ]

    def agree(self, other: Checksums) -> bool:
        first, second = self._values(), other._values()
        return all(second.get(position, total) == total for position, total in first.items())

    def _values(self) -> dict[int, int]:
        pairs = [pair for keys, totals in self._arriving for pair in zip(keys, totals.tolist(), strict=True)]
        return {**self._on_cpu, **dict(pairs)}


class Original:
    """A tensor with a copy, on the host, of what it held."""

    def __init__(self, tensor: torch.Tensor, memory: torch.Tensor) -> None:
        self.tensor, self.contents = tensor, _read(memory)
        self.addresses = range(memory.data_ptr(), memory.data_ptr() + len(memory))
        self._version, self._layout = private.version(tensor), _layout(tensor)
        self._storage = weakref.ref(tensor.untyped_storage())

    def differs(self) -> bool:
        with unobserved():
            memory = memory_of(self.tensor) if _layout(self.tensor) == self._layout else None
            return memory is not None and _read(memory) != self.contents

    def is_replaced(self) -> bool:
        """Was its `.data` assigned?"""
        with unobserved():
            return self._storage() is not self.tensor.untyped_storage()

    def was_bypassed(self) -> bool:
        return private.version(self.tensor) == self._version and self.differs()

    @contextmanager
    def brought_back(self) -> Iterator[None]:
        """Give the tensor its old values for a while. Views made meanwhile end as eager's saved ones do: with
        the new values after a write in place, and with the old after an assignment to `.data`."""
        tensor = self.tensor
        with unobserved():
            present, is_replaced = tensor.data, self.is_replaced()
            if is_replaced:
                tensor.data = torch.empty_strided(tensor.shape, tensor.stride(), **self._layout[2])
            memory = memory_of(tensor)
            assert memory is not None
            new = _read(memory)
            _write(memory, self.contents)
        try:
            yield
        finally:
            with unobserved():
                if is_replaced:
                    tensor.data = present
                else:
                    _write(memory, new)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), {"dtype": tensor.dtype, "device": tensor.device}


def originals_of(tensors: Iterable[torch.Tensor]) -> list[Original]:
    """Copy as many of the tensors as there is room for."""
    room = _MOST_COPIED_BYTES - sum(len(copy.contents) for copy in _copies)
    found = []
    with unobserved():
        for tensor in tensors:
            if (memory := memory_of(tensor)) is not None and len(memory) <= room:
                room -= len(memory)
                found.append(Original(tensor, memory))
    _copies.update(found)
    return found


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    with unobserved():
        first, second = first.data, second.data
        if not (_is_readable(first) and _is_readable(second)) or _layout(first) != _layout(second):
            return False
        return first.is_set_to(second) or torch.equal(first, second)


class BypassWatch(TorchFunctionMode):
    """Notices what code does past autograd. `exempt` are the ids of tensors that are restored from copies."""

    def __init__(self, exempt: Iterable[int] = ()) -> None:
        self.drew_in_cudnn = False
        self._exempt = set(exempt)
        self.assigned: list[torch.Tensor] = []  # whose `.data` was
        self._ended = False
        self._aliases: list[tuple[torch.Tensor, int]] = []
        self._exposed: dict[int, tuple[torch.Tensor, bytearray | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self._ended:
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", None)
        is_data = getattr(func, "__self__", None) is torch.Tensor.data and id(args[0]) not in self._exempt
        if is_data and name == "__set__" and not _are_equal(*args):
            self.assigned.append(args[0])
        result = func(*args, **(kwargs or {}))
        if is_data and name == "__get__":
            self._aliases.append((result, private.version(result)))
        elif name in EXPOSING:
            if id(args[0]) not in self._exempt and id(args[0]) not in self._exposed:
                self._exposed[id(args[0])] = args[0], contents_of(args[0])
        elif not self.drew_in_cudnn:
            self.drew_in_cudnn = draws_in_cudnn(func, args, kwargs or {})
        return result

    def saw_a_write(self) -> bool:
        """End the watch, and let go of the tensors."""
        aliases, exposed = self._aliases, self._exposed
        self._aliases, self._exposed, self._ended = [], {}, True
        return (
            bool(self.assigned)
            or any(private.version(alias) != version for alias, version in aliases)
            or any(contents_of(tensor) != contents for tensor, contents in exposed.values())
        )
