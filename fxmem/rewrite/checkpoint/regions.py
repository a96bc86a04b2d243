"""Run a region: drop what it saves for backward, and make that again from the state at its entry.

This is non-reentrant checkpointing with one addition that `torch.utils.checkpoint` has no place for: a call
can hold on to its saved tensors until it has ended, and keep them if it turns out not to be repeatable.
"""

from __future__ import annotations

import contextvars
import logging
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from fxmem._torch import distributed
from fxmem._torch import rewrite as private
from fxmem._torch.dispatch import current_autograd_node
from fxmem.capture.sandbox.wrapped_models import is_on_other_tensors
from fxmem.errors import RewriteError
from fxmem.rewrite.checkpoint.collectives import Listening, Replaying
from fxmem.rewrite.checkpoint.recompute_check import agree, rounding_of, sample
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES, map_leaves
from fxmem.rewrite.state.hooks import Hooks, is_sharded
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.state.snapshots import Snapshot

logger = logging.getLogger("fxmem")

_MOST_CHANNELS = 16384

# What a region reads besides its arguments: the modules that it calls, and those whose attributes it reads.
State = tuple[Iterable[Any], Iterable[torch.nn.Module]]


@dataclass(eq=False)
class Site:
    """What is known of one region, and learnt from its calls."""

    name: str
    proven: bool = False  # a call has shown that it can be repeated
    overwritten: frozenset[int] = frozenset()  # the inputs that it writes to, which are therefore copied
    copies_buffers: bool = False  # it writes to large ones
    communicates: bool | None = None  # with other ranks; None until a call has had any
    parts: dict[int, Site] = field(default_factory=dict)  # of the sharded modules in it
    calls: int = 0  # in real forward passes
    warned: bool = False

    def warn(self, text: str) -> None:
        if not self.warned:
            self.warned = True
            logger.warning("The region %s %s.", self.name, text)


def checkpoint(site: Site, state: State, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as a region."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # The compiler repeats tensor operations only, never Python. After a graph break it would run torch's
    # checkpoint eagerly, which repeats both; but a break inside a loop makes it give up this whole frame.
    results: list[Any] = []
    while torch.compiler.is_compiling() and not results:
        results.append(
            torch.utils.checkpoint.checkpoint(
                lambda *args: private.with_side_effects(function, args, kwargs), *args, use_reentrant=False
            )
        )
    return results[0] if results else _run(site, state, function, args, kwargs)


@private.uncompiled
def _run(site: Site, state: State, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not private.saved_tensor_hooks_allowed() or private.is_batching_or_dual():
        return function(*args, **kwargs)
    snapshot = Snapshot(*state, copy_large=site.copies_buffers)
    units = list(filter(is_sharded, snapshot.hooked))
    if not units:
        return _Call(site, snapshot).run(function, args, kwargs)
    site.warn(
        "holds modules that are sharded on their own, which it cannot repeat. Each of them that has children "
        "is a region instead, so the planned memory may not hold. Plan with parallel=fxmem.FSDP(...)"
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
    slots = call.slots if isinstance(call, _Call) else []
    count = len(slots)
    return lambda: slots.__delitem__(slice(count, None))


class _Slot:
    """What autograd holds in place of one saved tensor."""

    __slots__ = ("__weakref__", "dtype", "sample", "shape", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = () if tensor.is_nested else tensor.shape, tensor.dtype
        self.tensor: torch.Tensor | None = None
        self.sample: list[float] | None = None
        self.version = 0

    def fill(self, tensor: torch.Tensor) -> torch.Tensor:
        self.tensor = tensor.detach() if tensor.requires_grad else tensor  # or it would own itself
        self.version = private.version(self.tensor)
        return self.tensor


class _Input:
    """One tensor argument, held the way that autograd would hold it, so that regions nest."""

    __slots__ = ("copied", "packed", "requires_grad", "unpack", "version")

    def __init__(self, tensor: torch.Tensor, copied: bool, hooks: Any) -> None:
        self.requires_grad, self.copied = tensor.requires_grad, copied
        held = tensor.detach() if self.requires_grad else tensor
        held = held.clone() if copied else held
        self.version = private.version(held)
        self.packed: Any = hooks[0](held) if hooks else held
        self.unpack: Any = hooks[1] if hooks else None

    def get(self) -> torch.Tensor | None:
        """Return the tensor as it was, apart from its graph; None if it was overwritten since."""
        if self.unpack is None and private.version(self.packed) != self.version:
            return None
        tensor = self.packed if self.unpack is None else self.unpack(self.packed)
        tensor = tensor.detach().requires_grad_() if self.requires_grad else tensor
        return tensor.clone() if self.copied else tensor


def _may_be_statistics(tensor: torch.Tensor) -> bool:
    """Batch norm's kernels write to their running statistics without counting it."""
    is_vector = not tensor.requires_grad and tensor.dim() == 1 and tensor.is_floating_point()
    return is_vector and tensor.numel() <= _MOST_CHANNELS


class _Enough(Exception):
    """Ends a repetition as soon as the last saved tensor is back."""


class _DataWatch(TorchFunctionMode):
    """Notices `.data` of the given tensors, through which a write would go uncounted."""

    def __init__(self, tensors: set[int]) -> None:
        self.tensors, self.reached = tensors, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.data and id(args[0]) in self.tensors:
            self.reached = True
        return func(*args, **(kwargs or {}))


class _Call:
    """One call of a region, alive for as long as autograd holds one of its slots."""

    def __init__(self, site: Site, state: Snapshot) -> None:
        self.site, self.state = site, state
        self.slots: list[weakref.ref[_Slot]] = []
        self.holding = False
        self.stopped_early = False  # its last repetition left out the operation that saves last
        self.is_real = not is_on_other_tensors()
        self.may_wait = False  # for an accelerator, to read a sample
        self.rounding = 0.0  # of its coarsest tensor
        if self.is_real and current_autograd_node() is None:
            site.calls += 1
            self.may_wait = site.calls.bit_count() == 1

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        site, snapshot, self.function = self.site, self.state, function
        tensors, objects = self._hold_arguments(args, kwargs)
        versions = [private.version(tensor) for tensor in tensors]
        self.objects = Snapshot(objects, copy_small=False) if objects else None
        self.hooks = Hooks(snapshot)
        self.draws = snapshot.draws(tensors)
        if self.objects:
            self.draws.states += self.objects.draws(()).states
        self.settings, self.context = Settings.now(), contextvars.copy_context()
        sent = (
            distributed.messages_so_far() if distributed.has_peers() and not is_on_other_tensors() else None
        )
        listens = sent is not None and (site.communicates is not False or snapshot.may_communicate)
        self.heard = Listening() if listens else None
        self.holding = bool(
            not site.proven
            or listens
            or objects
            or self.hooks.tables
            or snapshot.watches_buffers
            or snapshot.may_bypass_autograd
            or snapshot.may_advance_an_iterator
        )
        watch = None
        with ExitStack() as stack:
            stack.enter_context(saved_tensors_hooks(self.pack, self.unpack))
            if self.hooks.tables:
                stack.enter_context(self.hooks.watched(self.draws))
            if snapshot.may_bypass_autograd:
                watch = stack.enter_context(_DataWatch({*snapshot.watched, *map(id, tensors)}))
            if self.heard:
                stack.enter_context(self.heard)
            output = function(*args, **kwargs)
        written = {i for i, tensor in enumerate(tensors) if private.version(tensor) != versions[i]}
        obstacle = None if sent is None else self._obstacle_between_ranks(sent, tensors)
        if watch is not None and watch.reached:
            obstacle = "it reaches a weight, a large buffer or an input through `.data`"
        self._conclude(written, obstacle)
        return output

    def _hold_arguments(self, args: Any, kwargs: Any) -> tuple[list[torch.Tensor], list[Any]]:
        tensors: list[torch.Tensor] = []
        objects: list[Any] = []
        inputs: dict[int, _Input] = {}
        hooks = private.saved_tensor_hooks()

        def hold(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                if type(value) not in CONSTANT_TYPES:
                    objects.append(value)
                return value
            if id(value) not in inputs:
                copied = len(tensors) in self.site.overwritten or _may_be_statistics(value)
                inputs[id(value)] = _Input(value, copied, hooks)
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

    def _conclude(self, written: set[int], seen: str | None) -> None:
        """Drop the saved tensors if the call can be repeated; else keep them, and learn for the next."""
        site, obstacle, lasting = self.site, None, True
        if self.hooks.interfered:
            obstacle = "a forward hook inside it changes values or state"
        elif self.objects and (self.objects.changed() or self.objects.hooked):
            obstacle = "it changes an object that it is given, such as a cache"
        elif self.state.may_advance_an_iterator:
            obstacle = "it takes values from an iterator"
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
        site.proven = obstacle is None
        if obstacle is None:
            self._drop()
            return
        if not self.holding:
            raise RewriteError(
                f"The region {site.name} cannot be repeated in backward: {obstacle}, which it did not do "
                "before. Discard this step; the next one takes it into account."
            )
        if lasting:
            site.warn(f"keeps its activations, because {obstacle}")
        del self.function, self.arguments, self.inputs, self.objects, self.state, self.hooks, self.context
        self.heard = None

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

    def pack(self, tensor: torch.Tensor) -> _Slot:
        slot = _Slot(tensor)
        self.slots.append(weakref.ref(slot))
        if self.holding:
            slot.fill(tensor)
        if self.is_real and (self.may_wait or tensor.is_cpu):
            slot.sample = sample(tensor)
            self.rounding = max(self.rounding, rounding_of(tensor))
        return slot

    def unpack(self, slot: _Slot) -> torch.Tensor:
        to_the_end = private.fills_what_it_saved() and any(last() is slot for last in self.slots[-2:])
        if slot.tensor is None or (to_the_end and self.stopped_early):
            self._repeat(to_the_end)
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
    def _repeat(self, to_the_end: bool) -> None:
        self.stopped_early = not to_the_end
        pending = iter(self.slots)
        remaining = len(self.slots)

        def refill(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal remaining
            if remaining:
                remaining -= 1
                slot = next(pending)()
                if slot is None:
                    tensor = tensor.detach()
                elif slot.dtype != tensor.dtype or (not tensor.is_nested and slot.shape != tensor.shape):
                    raise self._diverged(f"{tuple(tensor.shape)} {tensor.dtype} for {tuple(slot.shape)}")
                elif slot.sample and not agree(slot.sample, sample(tensor) or slot.sample, self.rounding):
                    raise self._diverged("other values")
                else:
                    tensor = slot.fill(tensor)
            if not remaining and not to_the_end:
                raise _Enough
            return tensor

        with ExitStack() as stack:
            stack.enter_context(self.settings.applied())
            args, kwargs = self._arguments_at_entry()
            if self.objects:
                stack.enter_context(self.objects.rolled_back())
            stack.enter_context(self.state.rolled_back())
            stack.enter_context(self.hooks.silenced())
            if self.draws.states:
                stack.callback(self.draws.now().rewind)
                self.draws.rewind()
            if self.heard:
                stack.enter_context(Replaying(self.heard))
            with saved_tensors_hooks(refill, lambda tensor: tensor), suppress(_Enough):
                self.context.copy().run(self.function, *args, **kwargs)
        if remaining:
            raise self._diverged(f"{remaining} tensors fewer")

    def _arguments_at_entry(self) -> Any:
        tensors = {id(held): held.get() for held in self.inputs}
        lost = {index for index, held in enumerate(self.inputs) if tensors[id(held)] is None}
        if lost:
            self.site.overwritten |= lost
            raise RewriteError(
                f"An input of the region {self.site.name} was modified by an inplace operation after the "
                "region, so backward cannot repeat it. Give `transform` an example input, so that it "
                "sees this, or make that operation out of place."
            )
        if self.state.written() or (self.objects and self.objects.written()):
            self.site.copies_buffers = True
            raise RewriteError(
                f"A weight or buffer that the region {self.site.name} reads was modified by an inplace "
                "operation between forward and backward, so backward cannot repeat the region."
            )
        return map_leaves(lambda leaf: tensors[id(leaf)] if type(leaf) is _Input else leaf, self.arguments)

    def _diverged(self, what: str) -> RewriteError:
        return RewriteError(
            f"The region {self.site.name} did something else when backward repeated it: it saved {what}. "
            "It depends on something that fxmem cannot bring back, such as an environment variable, the "
            "time or a file. Keep that value in an attribute of the module."
        )
