"""Uncounted writes, after a region, to what its recomputation reads again.

Eager's backward then takes the old values of what forward computed, and the new values of what it saved as it
was. A region's first calls keep copies on the host, so that they can give the same, and a region that finds
such a write keeps its activations from then on. Later calls have only checksums, and raise.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from fxmem._torch import rewrite as private
from fxmem._torch.cuda import no_function_modes
from fxmem._utils.bytecode import mentions
from fxmem.errors import RewriteError
from fxmem.rewrite.checkpoint.held_tensors import Input, Slot
from fxmem.rewrite.checkpoint.recompute_check import Comparisons
from fxmem.rewrite.checkpoint.site import Site
from fxmem.rewrite.state.arg_spec import tensors_in
from fxmem.rewrite.state.bytecode_refs import class_references, is_users
from fxmem.rewrite.state.hooks import has_global_hooks, has_users_hooks
from fxmem.rewrite.state.region_state import RegionState
from fxmem.rewrite.state.uncounted import BYPASS_NAMES, Checksums, originals_of

_WRITTEN = "a tensor that it uses is written to after it, through `.data`, NumPy, DLPack or a storage"


class LaterWrites:
    """Of one call of a region."""

    def __init__(
        self,
        site: Site,
        state: RegionState,
        given: list[torch.Tensor],
        inputs: list[Input],
        is_first: bool,
        with_frozen: bool,
    ) -> None:
        self._site, self._state, self._is_first = site, state, is_first
        self._held = [key for key, (held, _) in state.watched.items() if with_frozen or held.requires_grad]
        # An enclosing region or the user's hooks hold the others, and a copied one cannot change.
        own = [index for index, held in enumerate(inputs) if held.unpack is None and not held.copied]
        # An assignment to `.data` shows only in the caller's tensor, which also keeps a graph alive.
        self._inputs = {i: given[i] if is_first and site.expects_bypass else inputs[i].packed for i in own}
        self._originals = originals_of(self._read_again()) if is_first else []
        self._buffers = originals_of(tensor for tensor, _ in state.copies.values()) if is_first else []
        self._checksums = Checksums(self._read_again())
        small = state.copies.items() if site.expects_bypass else ()
        self._small = {key: (live, private.version(live), _address(live)) for key, (live, _) in small}
        self._replaced: list[torch.Tensor] = []
        self._live: dict[int, tuple[torch.Tensor, torch.Tensor, bool]] = {}
        self._refills: list[tuple[Slot, torch.Tensor]] = []

    def _read_again(self) -> list[torch.Tensor]:
        return [*self._inputs.values(), *(self._state.watched[key][0] for key in self._held)]

    def came_in_forward(self) -> bool:
        """Was there such a write inside the region already?"""
        if not self._is_first:
            return False
        buffers, self._buffers = self._buffers, []
        shares = self._state.changed_shared_memory([*self._originals, *buffers])
        return shares or any(original.was_bypassed() for original in self._originals)

    def expect(self, slots: list[Slot], output: Any) -> None:
        """End the forward, while the slots still hold their tensors."""
        for original in self._originals:
            if original.tensor.grad_fn is not None and id(original.tensor) in self._state.watched:
                original.tensor = original.tensor.detach()  # as the state lets go of graphs
        if self._is_first and self._site.expects_bypass:
            addresses = set(map(_address, tensors_in(output))) - {None}
            for slot in slots:
                if slot.tensor is not None and _address(slot.tensor) in addresses:
                    slot.original = next(iter(originals_of([slot.tensor])), None)

    def overwritten_output(self, slot: Slot) -> torch.Tensor | None:
        """Return the region's output if it is what this slot saved, and has been written to."""
        if slot.original is not None and not slot.original.was_bypassed():
            slot.original = None
        if slot.original is None:
            return None
        self._site.keeps = _WRITTEN
        return slot.original.tensor

    @contextmanager
    def undone(self, comparisons: Comparisons) -> Iterator[None]:
        """Surround a recomputation."""
        self._originals = changed = [original for original in self._originals if original.differs()]
        self._site.is_verified |= self._is_first
        if changed:
            self._site.keeps = _WRITTEN
        self._replaced = [original.tensor for original in changed if original.is_replaced()]
        try:
            with ExitStack() as stack:
                for original in changed:
                    stack.enter_context(original.brought_back())
                comparisons.of_checksums(
                    self._checksums, Checksums(self._read_again()), partial(_too_late, self._site)
                )
                yield
            for slot, tensor in self._refills:
                slot.fill(tensor)
        finally:
            self._live, self._refills = {}, []

    def stand_for(self, inputs: list[torch.Tensor], fresh: dict[int, torch.Tensor]) -> None:
        """Take note of the tensors that the recomputation gets in place of those that eager would save."""
        for tensor in self._replaced:
            self._live[id(tensor)] = tensor, tensor, False
        for index, tensor in self._inputs.items():
            if id(tensor) in self._live:
                self._live[id(inputs[index])] = inputs[index], tensor, False
        for key, (live, version, address) in self._small.items():
            if private.version(live) == version:
                has_views = address is not None and _address(live) == address
                self._live[id(fresh[key])] = (
                    fresh[key],
                    live,
                    has_views and live.stride() == fresh[key].stride(),
                )

    def note(self, slot: Slot, tensor: torch.Tensor) -> None:
        """Meet a tensor that the recomputation saves."""
        if (
            not self._live
            or (found := self._live.get(id(private.base_of(tensor))) or self._live.get(id(tensor))) is None
        ):
            return
        stand_in, live, has_views = found
        if tensor is stand_in:
            self._refills.append((slot, live))
        elif has_views and tensor.dtype is live.dtype:
            offset = tensor.storage_offset() + live.storage_offset()
            self._refills.append((slot, live.as_strided(tensor.shape, tensor.stride(), offset)))


def _too_late(site: Site) -> RewriteError:
    site.keeps = _WRITTEN
    return RewriteError(
        f"The region {site.name} cannot be recomputed in backward: {_WRITTEN}. Discard this step; from the "
        "next one on, the region keeps its activations."
    )


def may_bypass(state: RegionState, looks_around: bool) -> bool:
    """Does the region name a way past the version counters, or have hooks? Or its callers, or the model?"""
    if state.may_bypass_autograd or has_global_hooks() or any(map(has_users_hooks, state.hooked)):
        return True
    if not looks_around:
        return False
    modules: list[Any] = state.owners
    frame: Any = sys._getframe()
    model = None
    while (frame := frame.f_back) is not None:
        if is_users(frame.f_globals.get("__name__")) and mentions(frame.f_code).attributes & BYPASS_NAMES:
            return True
        if (caller := private.called_module(frame)) is not None:
            model = caller
    modules = modules if model is None else list(model.modules())
    classes = (cls for cls in set(map(type, modules)) if is_users(cls.__module__))
    return any(map(has_users_hooks, modules)) or any(
        class_references(c).names & BYPASS_NAMES for c in classes
    )


def _address(tensor: torch.Tensor) -> int | None:
    """Return where a plain tensor's storage begins."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return None
    with no_function_modes():
        return tensor.untyped_storage().data_ptr()
