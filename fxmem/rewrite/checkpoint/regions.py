"""Run a region: drop what it saves for backward, and make that again from the state at its entry.

This is non-reentrant checkpointing with one addition that `torch.utils.checkpoint` has no place for: a call
can hold on to its saved tensors until it has ended, and keep them if it cannot be recomputed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint

from fxmem._torch import rewrite as private
from fxmem._torch.compiler import Compilation, ask
from fxmem.rewrite.checkpoint.region_call import RegionCall
from fxmem.rewrite.checkpoint.site import Site
from fxmem.rewrite.state.hooks import is_sharded
from fxmem.rewrite.state.region_state import RegionState

__all__ = ["Site", "checkpoint", "rewinder", "snapshot_of"]

# What a region reads besides its arguments: the modules that it calls, and those whose attributes it reads.
# Calls that change none of it may share one snapshot.
State = tuple[Iterable[Any], Iterable[torch.nn.Module]] | RegionState


def checkpoint(site: Site, state: State, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as a region."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # The compiler recomputes tensor operations only, never Python. After a graph break it would run torch's
    # checkpoint eagerly, which recomputes both; but a break inside a loop makes it give up this whole frame.
    results: list[Any] = []
    while torch.compiler.is_compiling() and not results:
        ask(_recompute_safely)
        results.append(
            torch.utils.checkpoint.checkpoint(
                lambda *args: private.with_side_effects(function, args, kwargs), *args, use_reentrant=False
            )
        )
    return results[0] if results else _run(site, state, function, args, kwargs)


def snapshot_of(site: Site, state: Any) -> RegionState:
    return RegionState(*state, copy_large=site.copies_buffers)


def _recompute_safely(compilation: Compilation) -> None:
    compilation.recompute_safely()


@private.uncompiled
def _run(site: Site, state: State, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not private.saved_tensor_hooks_allowed() or private.is_batching_or_dual():
        return function(*args, **kwargs)
    snapshot = state if isinstance(state, RegionState) else snapshot_of(site, state)
    units = list(filter(is_sharded, snapshot.hooked))
    if not units:
        return RegionCall(site, snapshot).run(function, args, kwargs)
    site.warn(
        "holds modules that are sharded on their own, which it cannot recompute. Each of them that has "
        "children is a region instead, so the planned memory may not hold. Plan with "
        "parallel=fxmem.FSDP(...)"
    )
    with ExitStack() as stack:
        for position, unit in enumerate(units):
            forward = vars(unit).get("forward")
            if private.children(unit) and not getattr(forward, "whole", False):
                # Nothing has shown that its input stays as it is, so that is copied.
                part = site.parts.setdefault(position, Site(type(unit).__name__, overwritten=frozenset({0})))
                stack.callback(_set_forward, unit, forward)
                _set_forward(unit, _Part(part, unit, unit.forward))
        return function(*args, **kwargs)


@dataclass(eq=False, slots=True)
class _Part:
    """The forward of a sharded module as a region, which lies between its gathering and its resharding."""

    site: Site
    module: torch.nn.Module
    forward: Callable[..., Any]
    whole: bool = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = private.children(self.module).values(), (self.module,)
        return checkpoint(self.site, state, self.forward, *args, **kwargs)


def _set_forward(module: torch.nn.Module, forward: Any) -> None:
    if forward is None:
        del vars(module)["forward"]
    else:
        vars(module)["forward"] = forward


def rewinder() -> Callable[[], None]:
    """Return a function that makes the enclosing region forget what is saved from now on."""
    hooks = private.saved_tensor_hooks()
    call = getattr(hooks[0], "__self__", None) if hooks else None
    slots = call.slots if isinstance(call, RegionCall) else []
    count = len(slots)
    return lambda: slots.__delitem__(slice(count, None))
