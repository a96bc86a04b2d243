"""One call of a checkpoint region: its forward, the decision to drop or keep, and its recomputation."""

from __future__ import annotations

import contextvars
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from fxmem._torch import distributed
from fxmem._torch import rewrite as private
from fxmem._torch.dispatch import current_autograd_node
from fxmem._torch.switches import with_current_attention_order
from fxmem.capture.sandbox.wrapped_models import is_on_other_tensors
from fxmem.errors import RewriteError
from fxmem.rewrite.checkpoint.collectives import Listening, Replaying
from fxmem.rewrite.checkpoint.held_tensors import Input, Slot, may_be_statistics
from fxmem.rewrite.checkpoint.later_writes import LaterWrites, may_bypass
from fxmem.rewrite.checkpoint.recompute_check import Comparisons, rounding_of, sample
from fxmem.rewrite.checkpoint.site import Site
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES, map_leaves
from fxmem.rewrite.state.effects import CUDNN_DROPOUT, EffectWatch, without_output
from fxmem.rewrite.state.hooks import Hooks
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.state.region_state import RegionState, running_references
from fxmem.rewrite.state.rng import Draws
from fxmem.rewrite.state.uncounted import BypassWatch

_MOST_VERIFIED_CALLS = 256  # backward may never come to a region


class _Enough(Exception):
    """Ends a recomputation as soon as the last saved tensor is back."""


class RegionCall:
    """One call of a region, alive for as long as autograd holds one of its slots."""

    def __init__(self, site: Site, state: RegionState) -> None:
        self.site, self.state = site, state
        self.slots: list[weakref.ref[Slot]] = []
        self.holding = False
        self.stopped_early = False  # its last recomputation left out the operation that saves last
        self.is_real = not is_on_other_tensors()
        self.rounding = 0.0  # of its coarsest tensor
        self.is_first = False  # it comes before the region's first backward, and is watched closely
        self.is_forward = self.is_real and current_autograd_node() is None
        if self.is_forward:
            site.calls += 1
            self.is_first = not (site.is_verified or site.kept) and site.calls <= _MOST_VERIFIED_CALLS
        # Checks that cost a GPU a wait, or a pass over frozen weights, run in calls 1, 2, 4, 8 and so on.
        self.is_checked = self.is_forward and (self.is_first or site.calls.bit_count() == 1)
        self.obstacle = site.keeps

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        site, snapshot, self.function = self.site, self.state, function
        if site.keeps and not private.saved_tensor_hooks():  # an outer region needs the same saves twice
            site.warn(f"keeps its activations, because {site.keeps}")
            return function(*args, **kwargs)
        tensors, objects = self._hold_arguments(args, kwargs)
        versions = [private.version(tensor) for tensor in tensors]
        self.objects = RegionState(objects, every_attribute=True, copy_small=False) if objects else None
        for code in site.learnt:
            snapshot.extend(code)
        states = [snapshot, self.objects] if self.objects else [snapshot]
        self.hooks = Hooks(snapshot, compares=self.is_first)
        self.draws = snapshot.draws(tensors)
        if self.objects:
            self.draws.states += self.objects.draws(()).states
        self.settings, self.context = Settings.now(), contextvars.copy_context()
        self.later = None
        if self.is_forward and not site.keeps:
            site.expects_bypass = site.expects_bypass or may_bypass(snapshot, self.is_checked)
            if self.is_checked or site.expects_bypass:
                self.later = LaterWrites(site, snapshot, tensors, self.inputs, self.is_first, self.is_checked)
        effects = self._effect_watch(states)
        bypass = None
        if any(state.may_bypass_autograd or state.may_run_an_rnn for state in states):
            bypass = BypassWatch(snapshot.copies)
        # A capture of one rank keeps what a real rank does.
        has_peers = distributed.has_peers() and (self.is_real or torch.distributed.get_backend() == "fake")
        sent = distributed.messages_so_far() if has_peers else None
        listens = sent is not None and (site.communicates is not False or snapshot.may_communicate)
        self.heard = Listening() if listens else None
        self.holding = bool(
            not site.proven
            or listens
            or objects
            or self.hooks.tables
            or snapshot.watches_buffers
            or self.is_first
            or self.obstacle
            or snapshot.obstacle
            or effects
            or bypass
        )
        with ExitStack() as stack:
            stack.enter_context(saved_tensors_hooks(self.pack, self.unpack))
            if self.hooks.tables:
                stack.enter_context(self.hooks.watched(self.draws))
            if bypass:
                stack.enter_context(bypass)
            if self.heard:
                stack.enter_context(self.heard)
            output = effects.run(function, *args, **kwargs) if effects else function(*args, **kwargs)
        self.settings = self.settings._replace(switches=with_current_attention_order(self.settings.switches))
        written = {i for i, tensor in enumerate(tensors) if private.version(tensor) != versions[i]}
        between_ranks = None if sent is None else self._obstacle_between_ranks(sent, tensors)
        seen = self._obstacle_seen(effects, bypass)
        obstacles = self.obstacle, *(state.obstacle for state in states), seen, between_ranks
        if assigned := [*self.hooks.assigned, *(bypass.assigned if bypass else ())]:
            self._follow_assignments(assigned)
        self._conclude(written, next(filter(None, obstacles), None), output)
        return output

    def _follow_assignments(self, assigned: list[torch.Tensor]) -> None:
        """An operation that saved its input gets what was assigned to that tensor's `.data` since."""
        tensors = {id(tensor): tensor for tensor in assigned}
        for slot in filter(None, (reference() for reference in self.slots)):
            if slot.source is not None and (tensor := tensors.get(id(slot.source()))) is not None:
                slot.tensor = tensor.detach()

    def _effect_watch(self, states: list[RegionState]) -> EffectWatch | None:
        """Watching costs time, so later calls go without it if no code names anything that has effects."""
        is_needed = self.site.has_effects or any(state.may_have_effects for state in states)
        if self.obstacle or not (is_needed or self.is_first):
            return None
        if EffectWatch.is_possible():
            return EffectWatch(self._meet)
        if self.site.has_effects or (is_needed and self.is_first):
            self.obstacle = "its code may have effects, and another profiler hides them"
        return None

    def _meet(self, frame: types.FrameType) -> None:
        """Add what a function names to the state, if nothing has led to it so far. It has not run yet."""
        state = self.state
        if id(frame.f_code) in state.codes:
            return
        code = running_references(frame)
        self.site.learnt += (code,)
        generators, hooked = len(state.generators), len(state.hooked)
        state.extend(code)
        self.draws.states += Draws(state.generators[generators:]).states
        if len(state.hooked) > hooked:
            self.obstacle = "it calls a hooked module that is none of its own"

    def _obstacle_seen(self, effects: EffectWatch | None, bypass: BypassWatch | None) -> str | None:
        wrote = bypass is not None and bypass.saw_a_write()
        if effects is not None and effects.effect:
            self.site.has_effects = True
            return f"it calls {effects.effect}, which can be neither undone nor had again"
        if bypass is not None and bypass.drew_in_cudnn:
            return CUDNN_DROPOUT
        if wrote:
            return "it writes to a tensor through `.data`, NumPy, DLPack or a storage"
        if self.hooks.bypassed or (self.later is not None and self.later.came_in_forward()):
            self.site.keeps = "it writes to a tensor through memory that another object shares"
        return self.site.keeps

    def _hold_arguments(self, args: Any, kwargs: Any) -> tuple[list[torch.Tensor], list[Any]]:
        tensors: list[torch.Tensor] = []
        objects: list[Any] = []
        inputs: dict[int, Input] = {}
        hooks = private.saved_tensor_hooks()

        def hold(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                if type(value) not in CONSTANT_TYPES:
                    objects.append(value)
                return value
            if id(value) not in inputs:
                copied = len(tensors) in self.site.overwritten or may_be_statistics(value)
                inputs[id(value)] = Input(value, copied, hooks)
                tensors.append(value)
            return inputs[id(value)]

        self.arguments = map_leaves(hold, (args, kwargs))
        self.inputs = list(inputs.values())
        return tensors, objects

    def _obstacle_between_ranks(self, sent: int, inputs: list[torch.Tensor]) -> str | None:
        site, heard = self.site, self.heard
        if heard is None:
            site.communicates = distributed.messages_so_far() != sent
            return "it communicates with other ranks" if site.communicates else None
        site.communicates = bool(site.communicates or heard.received)
        if heard.filled_any([*inputs, *(tensor for tensor, _ in self.state.watched.values())]):
            return "a collective overwrites its input, a weight or a large buffer"
        return None

    def _conclude(self, written: set[int], seen: str | None, output: Any) -> None:
        """Drop the saved tensors if the call can be recomputed; else keep them, and learn for the next."""
        site, obstacle, lasting = self.site, None, True
        if self.hooks.interfered:
            obstacle = "a forward hook inside it changes values or state"
        elif self.objects and (self.objects.changed() or self.objects.hooked):
            obstacle = "it changes an object that it is given, such as a cache"
        elif seen is not None:
            obstacle = seen
        elif len(written) > 1:  # they may be views of one another, which copies would not be
            obstacle = "it overwrites several of its inputs"
        elif self.state.written():
            obstacle, lasting = "it writes to a weight or a large tensor", site.copies_buffers
            site.copies_buffers = True
        elif not all(self.inputs[index].copied for index in written):
            obstacle, lasting = "it overwrites its input", False
            site.overwritten |= written
        site.proven, site.kept = obstacle is None, obstacle is not None and lasting
        if obstacle is None:
            if self.later is not None:
                self.later.expect([slot for ref in self.slots if (slot := ref()) is not None], output)
            self._drop()
            return
        if not self.holding:
            raise RewriteError(
                f"The region {site.name} cannot be recomputed in backward: {obstacle}, which it did not do "
                "before. Discard this step; the next one takes it into account."
            )
        if lasting:
            site.warn(f"keeps its activations, because {obstacle}")
        del self.function, self.arguments, self.inputs, self.objects, self.state, self.hooks, self.context
        self.heard = self.later = None

    def _drop(self) -> None:
        if self.holding:
            self.holding = False
            for reference in self.slots:
                if (slot := reference()) is not None:
                    slot.tensor = None
        if not self.state.may_rewind_generators:
            self.draws.states = self.draws.moved()
        self.state.release_graphs()
        if self.objects:
            self.objects.release_graphs()

    def pack(self, tensor: torch.Tensor) -> Slot:
        slot = Slot(tensor)
        self.slots.append(weakref.ref(slot))
        if self.heard:
            self.heard.needed = len(self.heard.received)
        if self.holding:
            slot.fill(tensor)
            if self.is_real and private.is_saved_as_input(tensor):
                slot.source = weakref.ref(tensor)
        if self.is_real and (self.is_checked or tensor.is_cpu):
            slot.sample = sample(tensor)
            self.rounding = max(self.rounding, rounding_of(tensor))
        return slot

    def unpack(self, slot: Slot) -> torch.Tensor:
        if self.later is not None and (output := self.later.overwritten_output(slot)) is not None:
            return output
        to_the_end = private.fills_what_it_saved() and any(last() is slot for last in self.slots[-2:])
        if slot.tensor is None or (to_the_end and self.stopped_early):
            self._recompute(to_the_end)
        tensor = slot.tensor
        assert tensor is not None
        if private.version(tensor) != slot.version:
            raise RewriteError(
                f"A tensor that the region {self.site.name} needs for its gradient has been modified by an "
                "inplace operation."
            )
        if not self.holding:
            slot.tensor = None
        return tensor

    @private.uncompiled
    def _recompute(self, to_the_end: bool) -> None:
        self.stopped_early = not to_the_end
        pending = iter(self.slots)
        remaining = len(self.slots)
        later, comparisons = self.later, Comparisons()
        other_values = partial(_diverged, self.site, "other values")

        def refill(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal remaining
            if remaining:
                remaining -= 1
                slot = next(pending)()
                if slot is None:
                    tensor = tensor.detach()
                elif slot.dtype != tensor.dtype or (not tensor.is_nested and slot.shape != tensor.shape):
                    raise _diverged(
                        self.site, f"{tuple(tensor.shape)} {tensor.dtype} for {tuple(slot.shape)}"
                    )
                else:
                    if slot.sample is not None:
                        comparisons.of_sample(slot.sample, tensor, self.rounding, other_values)
                    if later is not None:
                        later.note(slot, tensor)
                    tensor = slot.fill(tensor)
            if not remaining and not to_the_end:
                raise _Enough
            return tensor

        with ExitStack() as stack:
            stack.enter_context(self.settings.applied())
            stack.enter_context(without_output())
            self._check_versions()
            if later is not None:
                stack.enter_context(later.undone(comparisons))
            args, kwargs = self._roll_back(stack)
            stack.enter_context(self.hooks.silenced())
            if self.draws.states:
                stack.callback(self.draws.now().rewind)
                self.draws.rewind()
            if self.heard:
                stack.enter_context(Replaying(self.heard))
            with saved_tensors_hooks(refill, lambda tensor: tensor), suppress(_Enough):
                self.context.copy().run(self.function, *args, **kwargs)
        if remaining:
            raise _diverged(self.site, f"{remaining} tensors fewer")
        comparisons.finish()

    def _roll_back(self, stack: ExitStack) -> Any:
        """Bring back the state at the region's entry, and return its arguments as they were."""
        tensors = {id(held): held.get() for held in self.inputs}
        if self.objects:
            stack.enter_context(self.objects.rolled_back())
        fresh = stack.enter_context(self.state.rolled_back())
        if self.later is not None:
            self.later.stand_for(list(tensors.values()), fresh)
        return map_leaves(lambda leaf: tensors[id(leaf)] if type(leaf) is Input else leaf, self.arguments)

    def _check_versions(self) -> None:
        lost = {index for index, held in enumerate(self.inputs) if held.is_overwritten()}
        if lost:
            self.site.overwritten |= lost
            raise RewriteError(
                f"An input of the region {self.site.name} was modified by an inplace operation after the "
                "region, so backward cannot recompute it. Give `transform` an example input, so that it "
                "sees this, or make that operation out of place."
            )
        if self.state.written() or (self.objects and self.objects.written()):
            self.site.copies_buffers = True
            raise RewriteError(
                f"A weight or buffer that the region {self.site.name} reads was modified by an inplace "
                "operation between forward and backward, so backward cannot recompute the region."
            )


def _diverged(site: Site, what: str) -> RewriteError:
    site.keeps = "its recomputation once differed from its forward"
    return RewriteError(
        f"The region {site.name} did something else when backward recomputed it: it saved {what}. It depends "
        "on something that fxmem cannot see, such as an extension's memory. Discard this step; from the next "
        "one on, the region keeps its activations."
    )
