"""Drop an optimizer's state or move it to the host, so that its next step still works."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Adagrad, Optimizer

from fxmem._torch.live import tree_map_only
from fxmem.analysis.live.introspect import tensors_within
from fxmem.analysis.live.optimizer_progress import restart

# For each optimizer that has the hook: by the id of a parameter, the keys of its state that are away.
_PARKED: weakref.WeakKeyDictionary[Optimizer, dict[int, set[Any]]] = weakref.WeakKeyDictionary()


def park(optimizer: Optimizer) -> None:
    """Move what is on a device. What the optimizer keeps on the host, such as step counts, stays there."""
    to_host = _mover()
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, torch.Tensor) or not isinstance(state, dict):
            continue
        for key, item in state.items():
            if any(not (tensor.is_cpu or tensor.is_meta) for tensor in tensors_within(item)):
                _hooked(optimizer).setdefault(id(parameter), set()).add(key)
                state[key] = to_host(item, torch.device("cpu"))


def resume(optimizer: Optimizer) -> None:
    """Move parked state to where its parameter is now."""
    parked = _PARKED.get(optimizer)
    if not parked:
        return
    move = _mover()
    for parameter, state in optimizer.state.items():
        # A capture steps on stand-ins, which have other ids, and so leaves the real state parked.
        for key in parked.get(id(parameter), set()) & state.keys():
            state[key] = move(state[key], parameter.device)
        parked.pop(id(parameter), None)


def drop(optimizer: Optimizer) -> None:
    optimizer.state.clear()
    restart(optimizer)
    if optimizer in _PARKED or isinstance(optimizer, Adagrad):
        _hooked(optimizer).clear()


def _hooked(optimizer: Optimizer) -> dict[int, set[Any]]:
    if optimizer not in _PARKED:
        optimizer.register_step_pre_hook(before_update)
    return _PARKED.setdefault(optimizer, {})


def before_update(optimizer: Optimizer, *_: Any) -> None:
    """Give a released optimizer the state that it needs. Updates outside `step()` call this too."""
    if optimizer not in _PARKED:
        return
    resume(optimizer)
    if isinstance(optimizer, Adagrad) and not optimizer.state:  # in torch 2.11 only its constructor makes one
        start = optimizer.defaults["initial_accumulator_value"]
        groups = [dict(group) for group in optimizer.param_groups]
        optimizer.state.update(Adagrad(groups, initial_accumulator_value=start).state)


def _mover() -> Callable[[Any, torch.device], Any]:
    """Return a function that moves nested tensors. One that entries share is moved once, and not held."""
    moved: dict[tuple[int, torch.device], tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}

    def move_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        key = id(tensor), device
        if key not in moved or moved[key][0]() is not tensor:
            with torch.inference_mode(False), torch.no_grad():  # later steps update it in place
                moved[key] = weakref.ref(tensor), tensor.to(device)
        return moved[key][1]

    return lambda item, device: tree_map_only(torch.Tensor, lambda t: move_tensor(t, device), item)
