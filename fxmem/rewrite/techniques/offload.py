"""Offload what a call saves for backward to pinned host memory, and fetch it before backward needs it.

A *load* is what one operation saves, or the inputs of one region. It leaves while forward goes on to the next
load, or to the call's end, and comes back while backward works on the load after it.
"""

from __future__ import annotations

import itertools
import logging
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from fxmem._torch import rewrite as private
from fxmem._torch.autograd import current_backward, true_device
from fxmem._torch.compiler import Compilation, ask
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import RewriteError
from fxmem.recipes import Recipe
from fxmem.rewrite.state.arg_spec import tensors_in
from fxmem.rewrite.techniques.base import Call, Label, Technique, Wrapper, label
from fxmem.rewrite.techniques.pinned_pages import HostCopy, Pages
from fxmem.rewrite.techniques.transfers import Transfer

SMALLEST_OFFLOAD = 2**18  # bytes; below that, starting the two copies takes longer than they run
_HOST = torch.device("cpu")
_NEWEST: weakref.WeakValueDictionary[Any, _Load] = weakref.WeakValueDictionary()  # of each chain
_FETCHING = threading.RLock()  # autograd has a thread for each device, and any may ask for any tensor
_MODIFIED = "A tensor needed for a gradient has been modified by an inplace operation."
_NOT_OFFLOADED = (
    "Compiled code cannot offload. What was to be offloaded is a region instead, so the planned memory may "
    "not hold. Plan with Config(use_offloading=False)."
)


@label
def offload_in(model: nn.Module, path: str, what: str) -> None:
    """A label: what the module at `path` saves for backward goes to the host."""


@dataclass(frozen=True)
class Overlap(Technique):
    """Offloading's copies overlap with computation. A stored plan without it has no room for that."""

    key = "overlap"


@dataclass(frozen=True)
class Offload(Technique):
    """The solver places it as it does checkpoint regions, and a recipe stores it among those."""

    key = "offload"

    paths: tuple[str, ...]
    overlaps: bool

    @classmethod
    def of(cls, recipe: Recipe) -> Offload | None:
        paths = tuple(region.module for region in recipe.regions if region.offload)
        return cls(paths, Overlap.of(recipe) is not None) if paths else None

    def wrappers(self, model: nn.Module) -> list[tuple[str, Wrapper]]:
        return [(path, _Offloading(self.overlaps)) for path in self.paths]

    def labels(self) -> list[Label]:
        return [(offload_in, (path, "the whole call"), {}) for path in self.paths]


class _Offloading(Wrapper):
    def __init__(self, overlaps: bool) -> None:
        self.overlaps = overlaps

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return _offload(module, call, args, kwargs, self.overlaps)
        ask(_warn_once_compiled)
        return call(args, kwargs)


def _warn_once_compiled(compilation: Compilation) -> None:
    if _NOT_OFFLOADED not in compilation.notes:
        compilation.notes[_NOT_OFFLOADED] = None
        compilation.when_finished(lambda: logging.getLogger("fxmem").warning("%s", _NOT_OFFLOADED))


class _Offloaded:
    """One whole storage on the host. Its views share it, and get their strides back exactly."""

    def __init__(self, tensor: torch.Tensor, pages: Pages, stays: bool) -> None:
        """One that `stays` is fetched once, and not for each backward."""
        self.base, self._stays = weakref.ref(private.base_of(tensor)), stays
        self._nbytes = tensor.untyped_storage().nbytes()
        flat = tensor.detach().as_strided((self._nbytes // tensor.element_size(),), (1,), 0)
        self._host = HostCopy(flat, pages)
        self._source: _Kept | None = _Kept(flat, private.version(flat))  # until it has left
        self._transfer: Transfer | None = None
        self._is_torn = False
        self.users = self._served = 0

    def send(self) -> Transfer:
        assert self._source is not None
        self._transfer = self._transfer or self._host.send(self._source.tensor)
        return self._transfer

    def leave(self) -> None:
        """Let go of the device's memory. What is queued from now on comes after the copy."""
        assert self._source is not None
        flat, version = self._source
        self._is_torn = private.version(flat) != version or flat.untyped_storage().nbytes() != self._nbytes
        if not self._is_torn:
            self.send().result()
        self._source = self._transfer = None

    def prefetch(self) -> None:
        if self._source is None and self._transfer is None and not self._is_torn:
            self._transfer = self._host.fetch()

    def fetch(self) -> torch.Tensor:
        if self._source is not None:  # a backward inside the call
            return self._source.get()
        if self._is_torn:
            raise RewriteError(_MODIFIED)
        self.prefetch()
        assert self._transfer is not None
        flat = self._transfer.result()
        self._served += 1
        if self._served >= self.users and not self._stays:
            self._served, self._transfer = 0, None
        return flat


class _Load:
    """Loads form a chain in the order of forward, through all the calls of one thread on one device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        capture = id(tensor._fxmem.allocation.recorder) if isinstance(tensor, StandIn) else None
        self._chain = threading.get_ident(), true_device(tensor), capture
        previous = _NEWEST.get(self._chain)
        self._previous = previous and weakref.ref(previous)
        _NEWEST[self._chain] = self
        self._backward = -1  # the last that came to it
        self.parts: list[weakref.ref[_Offloaded]] = []

    def begin_backward(self) -> None:
        """Start to fetch what is missing of this load, and the load that backward comes to next."""
        if current_backward() in (-1, self._backward):
            return
        self._backward = current_backward()
        _NEWEST.pop(self._chain, None)  # the next forward's backward has no use for a retained graph
        previous = self._previous and self._previous()
        for reference in self.parts + (previous.parts if previous else []):
            if (part := reference()) is not None:
                part.prefetch()


class _Moved(NamedTuple):
    offloaded: _Offloaded
    load: _Load | None
    layout: tuple[Any, ...]

    def get(self) -> torch.Tensor:
        with _FETCHING:
            if self.load is not None:
                self.load.begin_backward()
            return self.offloaded.fetch().as_strided(*self.layout)


class _Kept(NamedTuple):
    tensor: torch.Tensor
    version: int

    def get(self) -> torch.Tensor:
        if private.version(self.tensor) != self.version:  # autograd leaves this check to the hooks
            raise RewriteError(_MODIFIED)
        return self.tensor


class _Sender:
    """Takes what one call saves."""

    def __init__(self, module: nn.Module, arguments: Any, overlaps: bool) -> None:
        weights = itertools.chain(module.parameters(), module.buffers())
        self._weights = {_storage(tensor) for tensor in weights if _is_plain(tensor)}
        self._arguments = {_storage(tensor) for tensor in tensors_in(arguments) if _is_plain(tensor)}
        self._overlaps, self._pages = overlaps, Pages()
        self._known: dict[tuple[Any, ...], _Offloaded] = {}
        self._leaving: list[_Offloaded] = []
        self._operation: int | None = None
        self._load: _Load | None = None

    def pack(self, tensor: torch.Tensor) -> _Moved | _Kept:
        if not self._moves(tensor):
            return _Kept(tensor.detach(), private.version(tensor))
        key = (_storage(tensor), tensor.dtype, private.version(tensor))
        offloaded = self._known.get(key)
        # Equal versions mean equal contents only on one counter, and `unsafe_chunk` gives each part its own.
        if offloaded is not None and offloaded.base() is not private.base_of(tensor):
            offloaded = None
        if self._operation != private.nodes_made():
            self._operation = private.nodes_made()
            self._let_go(but=offloaded)
            self._load = _Load(tensor) if self._overlaps else None
        if offloaded is None:
            offloaded = self._known[key] = _Offloaded(tensor, self._pages, stays=not self._overlaps)
            # An operation saves its inputs before it runs, and RReLU then fills in its noise, uncounted.
            if tensor.is_floating_point() and not tensor.requires_grad and key[0] not in self._arguments:
                self._leaving.append(offloaded)
            elif self._overlaps:
                self._leaving.append(offloaded)
                offloaded.send()
            else:
                offloaded.leave()
        offloaded.users += 1
        if self._load is not None:
            self._load.parts.append(weakref.ref(offloaded))
        return _Moved(offloaded, self._load, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def _moves(self, tensor: torch.Tensor) -> bool:
        """Weights stay. That includes those that FSDP gathers inside the call, and frees in place."""
        if not (_is_plain(tensor) and is_on_device(tensor)) or isinstance(
            private.base_of(tensor), nn.Parameter
        ):
            return False
        return tensor.untyped_storage().nbytes() >= SMALLEST_OFFLOAD and _storage(tensor) not in self._weights

    def _let_go(self, but: _Offloaded | None = None) -> None:
        leaving, self._leaving = self._leaving, [each for each in self._leaving if each is but]
        for offloaded in leaving:
            if offloaded is not but:
                offloaded.leave()

    def close(self) -> None:
        """Autograd keeps `pack`, and a storage must go when its last user is done."""
        self._known.clear()
        self._pages.close()
        self._load = None
        self._let_go()


def is_on_device(tensor: torch.Tensor) -> bool:
    return tensor.device != _HOST and not tensor.is_meta


@private.uncompiled
def _offload(module: nn.Module, call: Call, args: Any, kwargs: Any, overlaps: bool) -> Any:
    """Keep what `call` saves on the host. No copy outlasts it, so its caller may write to any tensor."""
    if not private.saved_tensor_hooks_allowed() or private.saved_tensor_hooks() is not None:
        return call(args, kwargs)  # an enclosing region, or the user's hooks, take what is saved
    sender = _Sender(module, (args, kwargs), overlaps)
    try:
        with torch.autograd.graph.saved_tensors_hooks(sender.pack, lambda saved: saved.get()):
            return call(args, kwargs)
    finally:
        sender.close()


def _is_plain(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is all in one storage, with no flag that a strided view would lose."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not special and not hasattr(tensor, "__tensor_flatten__")


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
