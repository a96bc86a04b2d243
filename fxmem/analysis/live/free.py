"""Free what training leaves behind, and check that it really went."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fxmem._torch import live as private
from fxmem._torch.dispatch import untraced
from fxmem._utils import display
from fxmem._utils.units import format_bytes
from fxmem.analysis.live import optimizer_state
from fxmem.analysis.live.introspect import entries, storages_of, tensors_within
from fxmem.analysis.live.listing import LiveTensors
from fxmem.analysis.live.scan import scan, serial
from fxmem.capture.train_loop import check_model
from fxmem.errors import InputError


@dataclass(frozen=True, repr=False)
class Released:
    """What `release` freed, in bytes. It holds neither the model nor the optimizer."""

    gradient_bytes: int
    optimizer_bytes: int  # dropped, or moved off its device
    parked_bytes: int  # optimizer state that waits on the host
    cache_bytes: int  # handed back to the CUDA driver
    still_held: LiveTensors  # gradients and state that something else keeps alive
    _optimizers: tuple[weakref.ref[Optimizer], ...] = field(compare=False)

    @property
    def freed_bytes(self) -> int:
        return self.gradient_bytes + self.optimizer_bytes

    def resume(self) -> None:
        """Bring parked state back now. The optimizer's next step would do so by itself."""
        for reference in self._optimizers:
            if (optimizer := reference()) is not None:
                optimizer_state.resume(optimizer)

    def __repr__(self) -> str:
        return display.as_text(self._sections())

    def _repr_html_(self) -> str:
        return display.as_html(self._sections())

    def _sections(self) -> list[display.Section]:
        sizes = {"Gradients": self.gradient_bytes, "Optimizer state": self.optimizer_bytes}
        extras = {"Parked on the host": self.parked_bytes, "Cache returned to the driver": self.cache_bytes}
        sizes |= {name: nbytes for name, nbytes in extras.items() if nbytes}
        rows = [[name, format_bytes(nbytes)] for name, nbytes in sizes.items()]
        freed = display.Table(f"Freed {format_bytes(self.freed_bytes)}", [], rows, "lr")
        held = f"Not freed, since something else holds it: {format_bytes(self.still_held.total_bytes)}"
        return [freed, self.still_held._owners(held, self.still_held)] if self.still_held else [freed]


def release(model: nn.Module, optimizer: Optimizer | None = None, *, park: bool = False) -> Released:
    """Free the gradients and the optimizer's state, empty the device's cache, and say what was freed.

    The weights stay, and the optimizer starts afresh. With `park`, its state moves to the host instead, and
    comes back at its next step.

    >>> model = nn.Linear(256, 256, bias=False)
    >>> optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    >>> model(torch.ones(256)).sum().backward()
    >>> optimizer.step()
    >>> release(model, optimizer)
    Freed 512.0 KiB
      Gradients        256.0 KiB
      Optimizer state  256.0 KiB
    """
    check_model(model)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        given = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else type(optimizer).__name__
        raise InputError(f"The optimizer must be an instance of torch.optim.Optimizer, not {given}.")
    if not isinstance(park, bool):
        raise InputError(f"park must be True or False, not {park!r}.")
    if park and optimizer is None:
        raise InputError(
            "park=True moves an optimizer's state. Pass it: release(model, optimizer, park=True)."
        )

    optimizers = _unwrapped(optimizer)
    parameters = [*model.parameters()]
    parameters += [p for one in optimizers for group in one.param_groups for p in group["params"]]
    with untraced():
        gradients = _watch(g for g in map(private.gradient, parameters) if g is not None)
    state = _watch(_state_of(optimizers))
    for one in optimizers:
        if park:
            optimizer_state.park(one)
        else:
            optimizer_state.drop(one)
    for parameter in parameters:
        parameter.grad = None
    gc.collect()

    parked = _watch(_state_of(optimizers))
    state = {key: entry for key, entry in state.items() if key not in parked and key not in gradients}
    alive = {key for key, (storage, _) in (gradients | state).items() if storage() is not None}
    return Released(
        gradient_bytes=sum(nbytes for key, (_, nbytes) in gradients.items() if key not in alive),
        optimizer_bytes=sum(nbytes for key, (_, nbytes) in state.items() if key not in alive),
        parked_bytes=sum(nbytes for _, nbytes in parked.values()),
        cache_bytes=_empty_caches({parameter.device.type for parameter in parameters}),
        still_held=LiveTensors(s for s in (scan(sys._getframe(1)) if alive else ()) if s._serial in alive),
        _optimizers=tuple(map(weakref.ref, optimizers)),
    )


def _unwrapped(optimizer: Optimizer | None) -> list[Optimizer]:
    """Return the optimizers with a state of their own. Accelerate's and Lightning's only wrap one."""
    found = [] if optimizer is None else [optimizer]
    for outer in found:
        held = [
            *vars(outer).values(),
            *(item for value in vars(outer).values() for _, item in entries(value)),
        ]
        found += [item for item in held if isinstance(item, Optimizer) and item not in found]
    # Of several that share a state, the innermost takes the steps.
    return list({id(one.state): one for one in found if hasattr(one, "state")}.values())


def _state_of(optimizers: list[Optimizer]) -> list[torch.Tensor]:
    return [tensor for optimizer in optimizers for tensor in tensors_within(optimizer.state)]


def _watch(tensors: Iterable[torch.Tensor]) -> dict[int, tuple[weakref.ref[Any], int]]:
    with untraced():
        storages = [storage for tensor in tensors for storage, _ in storages_of(tensor)]
    return {serial(storage): (weakref.ref(storage), storage.nbytes()) for storage in storages}


def _empty_caches(device_types: set[str]) -> int:
    """Return the bytes that CUDA's allocator gave back. No device is initialised for this."""
    for name in device_types - {"cpu", "cuda"}:
        if empty_cache := getattr(getattr(torch, name, None), "empty_cache", None):
            empty_cache()
    if not torch.cuda.is_initialized():
        return 0
    gpus = range(torch.cuda.device_count())
    reserved = sum(map(torch.cuda.memory_reserved, gpus))
    torch.cuda.empty_cache()
    return reserved - sum(map(torch.cuda.memory_reserved, gpus))
