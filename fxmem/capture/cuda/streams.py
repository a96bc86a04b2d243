"""Streams, events and generators for a step that may not touch a GPU."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxmem._torch import cuda as private
from fxmem.capture.cuda.device_names import names_cuda
from fxmem.capture.sandbox.patches import for_this_thread

_Stream, _Event = torch.Stream, torch.Event  # a capture rebinds these names


def _public(cls: type) -> dict[str, Any]:
    return {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}


def _idle(base: Any, like: type, methods: dict[str, Callable[..., Any]], values: dict[str, Any]) -> Any:
    """Return a host stream or event with every member of `like`. Others than those given are None or 0.

    It is of torch's own type `base`, since torch's C code reads a stream's fields without asking.
    """
    members = {
        name: methods.get(name, lambda *_, **__: None) if callable(member) else values.get(name, 0)
        for name, member in _public(like).items()
    }
    members.update(__class__=like, __enter__=lambda self: self, __exit__=lambda *_: None)
    return type(f"Idle{like.__name__}", (base,), members)("cpu")


@contextlib.contextmanager
def idle_streams(device: torch.device) -> Iterator[None]:
    """Give this thread streams and events that do nothing, where real ones would create a context."""
    if private.has_context():
        yield  # the step may mix them with those that it made beforehand, or keep them for the real run
        return
    methods: dict[str, Callable[..., Any]] = {
        "query": lambda _: True,
        "is_capturing": lambda _: False,
        "elapsed_time": lambda *_, **__: 1.0,  # not 0: code divides by it
        "priority_range": lambda *_: (0, 0),
        "record_event": lambda _, event=None: idle_event if event is None else event,
    }
    # With these a stream that a library has kept is the default stream of a later, real run.
    values = {"device": device, "device_index": device.index, "device_type": private.CUDA_DEVICE_TYPE}
    idle_stream = _idle(_Stream, torch.cuda.Stream, methods, values)
    idle_event = _idle(_Event, torch.cuda.Event, methods, values)

    def on_gpu(idle: Any) -> Callable[..., Any]:
        def make(original: Any, *args: Any, **kwargs: Any) -> Any:
            asked = args[0] if args else kwargs.get("device")
            return idle if asked is None or names_cuda(asked) else original(*args, **kwargs)

        return make

    with contextlib.ExitStack() as stack:
        for cls, idle in ((torch.cuda.Stream, idle_stream), (torch.cuda.Event, idle_event)):
            stack.callback(setattr, cls, "__new__", vars(cls)["__new__"])  # as a static method again
            stack.enter_context(for_this_thread(cls, "__new__", lambda *_, idle=idle, **__: idle))
            for name, member in _public(cls).items():  # of the instances that were made beforehand
                if isinstance(member, types.FunctionType):
                    method = getattr(idle, name)
                    stack.enter_context(
                        for_this_thread(cls, name, lambda _, __, *a, m=method, **k: m(*a, **k))
                    )
        for owner in (torch.cuda, torch.accelerator):
            for name in {"current_stream", "default_stream", "get_stream_from_external"} & vars(owner).keys():
                stack.enter_context(for_this_thread(owner, name, lambda *_, **__: idle_stream))
        stack.enter_context(_constructed_by("Stream", on_gpu(idle_stream)))
        stack.enter_context(_constructed_by("Event", on_gpu(idle_event)))
        yield


def host_generators() -> contextlib.AbstractContextManager[None]:
    """Let `torch.Generator("cuda")` give a host generator."""

    def make(original: Any, device: Any = "cpu") -> torch.Generator:
        return original("cpu" if names_cuda(device) else device)

    return _constructed_by("Generator", make)


@contextlib.contextmanager
def _constructed_by(name: str, make: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `torch.<name>` to `make`. The class is C's, so its name is rebound."""
    real = getattr(torch, name)
    factory = types.SimpleNamespace(make=real)

    class Alias(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return factory.make(*args, **kwargs) if cls is alias else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, real) if cls is alias else super().__instancecheck__(item)

    alias = Alias(name, (real,), {"__module__": real.__module__})
    try:
        with for_this_thread(factory, "make", make):
            setattr(torch, name, alias)
            yield
    finally:
        setattr(torch, name, real)
