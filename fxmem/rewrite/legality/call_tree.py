"""Watch one forward pass on stand-ins: which modules are called, and what each call does."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem._torch.dispatch import CALL_OVERRIDE, current_autograd_node
from fxmem.capture.context import CaptureContext
from fxmem.capture.tensors.standin import StandIn
from fxmem.graph import Storage
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES, leaves, map_leaves
from fxmem.rewrite.state.bytecode_refs import is_library
from fxmem.rewrite.state.effects import EffectWatch
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.state.region_state import RegionState
from fxmem.rewrite.state.uncounted import EXPOSING
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.rewrite.tracer.proxy import Untraceable

aten = torch.ops.aten
_GET_DATA, _SET_DATA = vars(StandIn)["data"].fget.__code__, vars(StandIn)["data"].fset.__code__


@dataclass(eq=False, slots=True)
class Event:
    """One ATen operation, or one call of a module with the events inside it."""

    target: Any
    arguments: Any  # (args, kwargs)
    start: int  # with `stop`, a range of the capture context's operations
    stop: int = 0
    result: Any = None
    guesses: bool = False  # it reads a value that depends on weights
    inside: list[Event] = field(default_factory=list)
    settings: Settings | None = None  # None for an operation
    body: Event | None = None  # of a module with hooks: the call of its `forward`
    spoils_regions: bool = False  # by a hook that changes values, a changed argument, or an effect
    like: Event | None = None  # of a block that was not run: the call that stands for it

    def has_a_spoiler(self) -> bool:
        inside = self.inside if self.like is None else [self.like]
        return self.spoils_regions or any(map(Event.has_a_spoiler, inside))

    def walk(self) -> Iterator[Event]:
        """Yield the module calls below this one, outermost first."""
        for event in self.inside:
            if event.settings is not None:
                yield event
                yield from event.walk()


class Exposure(NamedTuple):
    """Code took hold of a storage in a way that lets it write past the version counter."""

    position: int  # in the capture context's operations
    storage: Storage
    is_recorded: bool  # such a write is among the operations, as one through `.data` is


class _Effects(EffectWatch):
    """Marks the calls that have an effect, and lists the exposures."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def note(self, effect: str) -> None:
        event = self._observer.current
        # Between a hooked module's call and its body are the hooks, which are not called again.
        if event.target is not None and id(event) not in self._observer.in_hooks:
            event.spoils_regions = True

    def see(self, frame: types.FrameType, event: str, argument: Any) -> None:
        super().see(frame, event, argument)
        if event == "c_call" and argument.__name__ in EXPOSING:
            self._expose(argument.__self__, frame, False)
        elif event == "call" and frame.f_code is _SET_DATA:
            tensor, source = frame.f_locals["self"], frame.f_locals["source"]
            run = self._observer.run
            # A quantized layer casts its bias once, and sets its weight to the same memory in each call.
            is_same = isinstance(source, StandIn) and run.storage_of(source) is run.storage_of(tensor)
            if source.dtype is tensor.dtype and not is_same:
                self._expose(tensor, frame.f_back, False)
        elif event == "call" and (frame.f_code.co_name in EXPOSING or frame.f_code is _GET_DATA):
            self._expose(frame.f_locals.get("self"), frame.f_back, frame.f_code is _GET_DATA)

    def _expose(self, tensor: Any, caller: types.FrameType | None, is_recorded: bool) -> None:
        home = caller and caller.f_globals.get("__name__")
        if isinstance(tensor, StandIn) and not is_library(home):
            run = self._observer.run
            self._observer.exposures.append(
                Exposure(len(run.operations), run.storage_of(tensor), is_recorded)
            )


@contextmanager
def unprofiled() -> Iterator[Any]:
    """Pause the watch for effects, which makes Python several times slower. Yield it, if it was on."""
    profiler = sys.getprofile()
    pauses = isinstance(getattr(profiler, "__self__", None), _Effects)
    try:
        if pauses:
            sys.setprofile(None)
        yield profiler if pauses else None
    finally:
        if pauses:
            sys.setprofile(profiler)


class Observer(private.DispatchMode):
    """Builds the tree of events. Only `for_regions` does it look for effects and state, which is slow."""

    def __init__(self, run: CaptureContext, for_regions: bool) -> None:
        super().__init__()
        self.run, self._for_regions = run, for_regions
        # Of each module's `forward`, by the module's id. In a block that was not run they are its twin's.
        self.calls: dict[int, list[Event]] = {}
        self.current = Event(None, (), 0)
        self._obstacles: dict[int, bool] = {}
        self.exposures: list[Exposure] = []
        self.in_hooks: set[int] = set()  # the calls of hooked modules, as opposed to their bodies

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        event = Event(func, (args, kwargs or {}), len(self.run.operations))
        guesses = len(self.run.guesses)
        with unprofiled():
            event.result = func(*args, **(kwargs or {}))
        if func is aten._cudnn_rnn.default:
            layers, _, dropout, train = args[9:13]
            event.spoils_regions = bool(train and dropout and layers > 1)
        event.stop, event.guesses = len(self.run.operations), len(self.run.guesses) > guesses
        self.current.inside.append(event)
        return event.result

    def observe(self, model: nn.Module, casts: Casts | None) -> None:
        """Run the forward pass. The capture context takes the watchers off when it ends."""
        patched = []
        for module in model.modules():
            attributes = vars(module)
            attributes[CALL_OVERRIDE] = self._watch(module, attributes[CALL_OVERRIDE], is_body=False)
            if private.has_hooks(module):
                patched.append((attributes, attributes.get("forward")))
                attributes["forward"] = self._watch(module, module.forward, is_body=True)
        if casts is not None:
            call = vars(model)[CALL_OVERRIDE]
            vars(model)[CALL_OVERRIDE] = lambda *args, **kwargs: casts.run(False, model, call, args, kwargs)
        loop = self.run.loop
        if loop.options.step is not None:  # only the user's step knows how to call the model
            loop.build_optimizer()
        run = self.run.forward if loop.options.step is None else loop.step
        watched = partial(_Effects(self).run, run) if self._for_regions and EffectWatch.is_possible() else run
        with self.run.driver(watched) as driver, self:
            driver.step()
            while driver.may_vary and driver.advance():
                driver.step()
        for attributes, forward in patched:
            attributes["forward"] = forward
            if forward is None:
                del attributes["forward"]

    def _state_of(self, objects: list[Any], owners: list[nn.Module]) -> RegionState:
        """Reading a library's bytecode takes seconds at first, in which the step is not idle."""
        recorder = self.run.recorder
        was_busy, recorder.busy = recorder.busy, True
        try:
            with unprofiled():
                return RegionState(objects, owners, every_attribute=bool(objects), copy_small=False)
        finally:
            recorder.busy = was_busy

    def _has_obstacle(self, module: nn.Module) -> bool:
        """Does the module itself lead to state that cannot be copied?"""
        if id(module) not in self._obstacles:
            self._obstacles[id(module)] = self._state_of([], [module]).obstacle is not None
        return self._obstacles[id(module)]

    def _watch(self, module: nn.Module, call: Callable[..., Any], is_body: bool) -> Callable[..., Any]:
        hooked = private.has_hooks(module)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if current_autograd_node() is not None:  # the model's own checkpoint recomputes this call
                return call(*args, **kwargs)
            parent, guesses = self.current, len(self.run.guesses)
            with unprofiled():
                settings = Settings.now()
            event = Event(module, _frozen((args, kwargs)), len(self.run.operations), settings=settings)
            objects = [leaf for leaf in leaves(event.arguments) if not _is_data(leaf)] * self._for_regions
            snapshot = self._state_of(objects, []) if objects else None
            if hooked and not is_body:
                self.in_hooks.add(id(event))
            elif self._for_regions:
                event.spoils_regions = self._has_obstacle(module)
            self.current = event
            try:
                result = call(*args, **kwargs)
            finally:
                self.current = parent
                parent.inside.append(event)
            event.result, event.stop = _frozen(result), len(self.run.operations)
            event.guesses = len(self.run.guesses) > guesses
            event.spoils_regions |= snapshot is not None and bool(snapshot.obstacle or snapshot.changed())
            if is_body and parent.target is module:
                parent.body = event
            if is_body or not hooked:
                self.calls.setdefault(id(module), []).append(event.like or event)
            elif event.body is not None and any(vars(module)[key] for key in private.FORWARD_HOOKS):
                outer, inner = (leaves((e.arguments, e.result)) for e in (event, event.body))
                event.spoils_regions |= len(outer) != len(inner) or not all(map(is_, outer, inner))
            return result

        return watched


class LoopScope:
    """Gives a trace what the example's call got from each child, and notes what the trace runs."""

    def __init__(self, observer: Observer, call: Event, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        self.result: Any = None
        self.events: list[Event] = []
        self.steps: list[tuple[int, list[torch.Tensor]]] = []  # where each ends, and the tensors it takes
        self._calls = list(call.walk())
        observer.current = Event(None, (), 0, inside=self.events)

    def result_of(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for position, call in enumerate(self._calls):
            if call.target is module:
                del self._calls[: position + 1 + sum(1 for _ in call.walk())]
                # A child that handed back its argument hands back the trace's.
                given = dict(zip(map(id, leaves(call.arguments)), leaves((args, kwargs)), strict=False))
                result = map_leaves(partial(_counterpart, given), call.result)
                self.events.append(Event(module, (args, kwargs), 0, 0, result, settings=call.settings))
                return result
        raise Untraceable("it calls a child that the example's call did not")

    def end_step(self, reads: list[torch.Tensor]) -> None:
        self.steps.append((len(self.events), reads))


def flatten(call: Event, inlined: Collection[int]) -> list[Event]:
    """Return a call's events, with those of the inlined modules in place of their calls."""
    events: list[Event] = []
    for event in call.inside:
        events += flatten(event, inlined) if id(event.target) in inlined else [event]
    return events


class Transcript:
    """A list of events with its tensors numbered, so that two runs of the same work are equal."""

    def __init__(self, inputs: list[torch.Tensor], events: list[Event], result: Any, call: Event) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: dict[int, int] = {}
        self.positions: list[int] = []  # of the events that have a line
        self.lines: list[Any] = [self._write(inputs)]
        self.outside = list(map(id, inputs))  # the tensors that no event made, and the modules called
        assert call.settings is not None
        autocast = any(enabled for enabled, _ in call.settings.autocast)
        for position, event in enumerate(events):
            target, (args, kwargs) = event.target, event.arguments
            if target is aten.lift_fresh.default:
                args = ()
            known = len(self.tensors)
            arguments = self._write((args, kwargs))
            self.outside += map(id, self.tensors[known:])
            if autocast and target is aten._to_copy.default and id(event.result) not in self.numbers:
                self.numbers[id(event.result)] = self.numbers[id(args[0])]  # its cache may skip this one
                continue
            if event.settings is not None:
                self.outside.append(id(target))
                target = type(target)
            self.positions.append(position)
            self.lines.append((target, arguments, self._write(event.result)))
        self.lines.append(self._write(result))

    def _write(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if id(item) not in self.numbers:
                self.numbers[id(item)] = len(self.tensors)
                self.tensors.append(item)
                return (item.shape, item.dtype)
            return self.numbers[id(item)]
        if isinstance(item, (tuple, list)):
            return [self._write(entry) for entry in item]
        if isinstance(item, dict):
            return {key: self._write(entry) for key, entry in item.items()}
        return repr(item) if type(item) in CONSTANT_TYPES or isinstance(item, float) else type(item)


def _counterpart(given: dict[int, Any], leaf: Any) -> Any:
    return given.get(id(leaf), leaf) if isinstance(leaf, torch.Tensor) else leaf


def _frozen(tree: Any) -> Any:
    """Callers go on to change the lists that they pass."""
    return map_leaves(lambda leaf: leaf, tree)


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) or type(leaf) in CONSTANT_TYPES
