"""Offload what a call saves for backward to pinned host memory, and fetch it when backward needs it."""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from fxmem._torch import rewrite as private
from fxmem._torch.compiler import Compilation, ask
from fxmem.errors import RewriteError
from fxmem.recipes import Recipe
from fxmem.rewrite.techniques.base import Call, Label, Technique, Wrapper, label
from fxmem.rewrite.techniques.pinned_pages import HostCopy, Pages

SMALLEST_OFFLOAD = 2**18  # bytes; below that, starting the two copies takes longer than they run
_HOST = torch.device("cpu")
_NOT_OFFLOADED = (
    "Compiled code cannot offload. What was to be offloaded is a region instead, so the planned memory may "
    "not hold. Plan with Config(use_offloading=False)."
)


@label
def offload_in(model: nn.Module, path: str, what: str) -> None:
    """A label: what the module at `path` saves for backward goes to the host."""


@dataclass(frozen=True)
class Offload(Technique):
    """The solver places it as it does checkpoint regions, and a recipe stores it among those."""

    key = "offload"

    paths: tuple[str, ...]

    @classmethod
    def of(cls, recipe: Recipe) -> Offload | None:
        paths = tuple(region.module for region in recipe.regions if region.offload)
        return cls(paths) if paths else None

    def wrappers(self, model: nn.Module) -> list[tuple[str, Wrapper]]:
        return [(path, _Offloading()) for path in self.paths]

    def labels(self) -> list[Label]:
        return [(offload_in, (path, "the whole call"), {}) for path in self.paths]


class _Offloading(Wrapper):
    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return offload(module, call, args, kwargs)
        ask(_warn_once_compiled)
        return call(args, kwargs)


def _warn_once_compiled(compilation: Compilation) -> None:
    if _NOT_OFFLOADED not in compilation.notes:
        compilation.notes[_NOT_OFFLOADED] = None
        compilation.when_finished(lambda: logging.getLogger("fxmem").warning("%s", _NOT_OFFLOADED))


class _HostCopy:
    """One whole storage on the host. Its views share it, and get their strides back exactly."""

    def __init__(self, tensor: torch.Tensor, pages: Pages) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.base = weakref.ref(private.base_of(tensor))
        self._host = HostCopy(tensor.detach().as_strided((count,), (1,), 0), pages)
        self._fetched: torch.Tensor | None = None

    def fetch(self) -> torch.Tensor:
        if self._fetched is None:
            self._fetched = self._host.fetch()
        return self._fetched


class _Moved(NamedTuple):
    offloaded: _HostCopy
    layout: tuple[Any, ...]


class _Kept(NamedTuple):
    tensor: torch.Tensor
    version: int


def is_on_device(tensor: torch.Tensor) -> bool:
    return tensor.device != _HOST and not tensor.is_meta


@private.uncompiled
def offload(module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and keep what it saves on the host. The module's own weights stay where they are."""
    if not private.saved_tensor_hooks_allowed() or private.saved_tensor_hooks() is not None:
        return function(*args, **kwargs)  # an enclosing region, or the user's hooks, take what is saved
    weights = {_storage(t) for t in itertools.chain(module.parameters(), module.buffers()) if _is_plain(t)}
    offloaded: dict[tuple[Any, ...], _HostCopy] = {}
    pages = Pages()

    def pack(tensor: torch.Tensor) -> _Moved | _Kept:
        movable = _is_plain(tensor) and is_on_device(tensor)
        if not movable or tensor.untyped_storage().nbytes() < SMALLEST_OFFLOAD or _storage(tensor) in weights:
            return _Kept(tensor.detach(), private.version(tensor))
        key = (_storage(tensor), tensor.dtype, private.version(tensor))
        # Equal versions mean equal contents only on one counter, and `unsafe_chunk` gives each part its own.
        if key not in offloaded or offloaded[key].base() is not private.base_of(tensor):
            offloaded[key] = _HostCopy(tensor, pages)
        return _Moved(offloaded[key], (tensor.shape, tensor.stride(), tensor.storage_offset()))

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return function(*args, **kwargs)
    finally:
        offloaded.clear()  # autograd keeps `pack`, and a storage must go when its last user is done
        pages.close()


def _unpack(saved: _Moved | _Kept) -> torch.Tensor:
    if isinstance(saved, _Moved):
        return saved.offloaded.fetch().as_strided(*saved.layout)
    if private.version(saved.tensor) != saved.version:  # autograd leaves this check to the hooks
        raise RewriteError("A tensor needed for a gradient has been modified by an inplace operation.")
    return saved.tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is all in one storage, with no flag that a strided view would lose."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not special and not hasattr(tensor, "__tensor_flatten__")


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
