"""Follow `torch.compile` through one capture."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import fx, nn

from fxmem._torch import dispatch, flex
from fxmem._torch.compiler import backend_of, inside, is_forced_eager, settings_of
from fxmem._utils.progress import Progress
from fxmem._utils.units import MIB
from fxmem.capture.blocks import find_blocks
from fxmem.capture.compiled import runtime, unknowns
from fxmem.capture.compiled.values import with_values
from fxmem.capture.context import CaptureContext, capture_context
from fxmem.capture.recorder.data_dependent import Guesser
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.sandbox.process_state import collect_cycles, explained
from fxmem.capture.sandbox.wrapped_models import is_compiled_in_place
from fxmem.capture.stack_trace import PACKAGE, is_users
from fxmem.capture.tensors.standin import StandIn
from fxmem.capture.train_loop import check_model
from fxmem.devices.cuda.reductions import resident_threads
from fxmem.errors import CaptureError, InputError
from fxmem.graph import Recording
from fxmem.parallel import DDP, ZeRO
from fxmem.step import Step

_UNCOMPILED = tuple(os.path.join(PACKAGE, name) for name in ("capture", "devices", "_torch/dispatch.py"))
_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep
_EAGER_OPTIMIZER = "The optimizer's compiled step was analysed as eager code, so its peak may be too high."
_T = TypeVar("_T")
_RELAYS = ("watched_call", "synced")  # the model's own code goes on inside these


class CompileError(CaptureError):
    """The step could not be followed through the compiler."""


def cache_folder() -> Path:
    return Path(os.environ.get("FXMEM_CACHE_DIR") or Path.home() / ".cache" / "fxmem", "compile")


def _private(name: str) -> Any:
    """Import it only now, so that a torch on which that fails can still analyse eager code."""
    return importlib.import_module(f"fxmem._torch.compiled.{name}")


def following_the_compiler(capture: Callable[[Step], _T], step: Step) -> tuple[_T, list[str]]:
    """Return `capture(step)` or, if the compiler cannot be followed, that of eager code and a warning."""
    try:
        try:
            return capture(step), []
        except CompileError as error:
            if "donated buffers" not in str(error):  # which a backward with `retain_graph` cannot have
                raise
        with _private("frames").without_donation():
            return capture(step), []
    except CompileError as error:
        reason = " ".join(str(error).splitlines()[:2])
    return capture(step.replace(compile=False)), [
        "These figures are for EAGER code, and compiling may raise or lower them: fxmem could not follow "
        f"torch.compile on torch {torch.__version__}. {reason}"
    ]


class Session:
    """Stands in for the backends that the step's compiled functions have."""

    def __init__(self, step: Step, run: CaptureContext) -> None:
        self.is_used = False
        self.modules: dict[nn.Module, str] = {}  # those whose calls are compiled, and their settings
        self.traced = 0  # frames
        self.skipped: set[str] = set()  # the files of ours that ran inside compiled functions
        self._card, self._parallel, self._recorder = step.card, step.options.parallel, run.recorder
        self._gpu = (step.gpus() or [step.named_gpu()])[0] if step.card else None
        self._callbacks: dict[str, Any] = {}
        self._progress = Progress(None, "compiling")
        self._graphs = 0
        self._running = runtime.Running(run.recorder, frozenset(dict(step.model.named_modules())))

    @functools.cached_property
    def _frames(self) -> Any:
        frames = _private("frames").Frames(StandIn, self._gpu, self._skips, self._at_work)
        runtime.RUNNING.append(self._running)
        return frames

    def _skips(self, code: CodeType) -> bool | None:
        if code.co_filename.startswith(_OPTIMIZERS) and code.co_name in ("wrapper", "_use_grad", "step"):
            self._recorder.warnings.append(_EAGER_OPTIMIZER)  # Dynamo would make its state out of sight
            return True
        if not code.co_filename.startswith(_UNCOMPILED):
            return None
        self.skipped.add(code.co_filename)
        return code.co_name not in _RELAYS

    def switch(self, stay_eager: Callable[[Any], Any], callback: Any) -> Any:
        """Return the callback with which a compiled function turns Dynamo on."""
        if not callback or flex.compiles_flex_alone() or is_forced_eager():
            return stay_eager(callback)
        if isinstance(self._parallel, ZeRO):  # DeepSpeed's hooks break graphs, and their model here does not
            return stay_eager(callback)
        was_used, self.is_used = self.is_used, True
        chosen = backend_of(callback)
        name, options = chosen["backend"], chosen.get("options", {})
        if name not in ("inductor", "aot_eager") or flex.compiled_module().startswith("torchao.optim"):
            self.is_used = was_used
            return stay_eager(callback)
        key = repr((name, options, type(callback.__wrapped__)))
        if key not in self._callbacks:
            self._callbacks[key] = self._frames.callback(
                callback, functools.partial(self._compile, name, options)
            )
        return self._callbacks[key]

    def close(self) -> None:
        self._progress.close()
        if self._running in runtime.RUNNING:
            runtime.RUNNING.remove(self._running)
            self._frames.close()
        vars(self).clear()  # Dynamo's cache may keep the backend

    @contextlib.contextmanager
    def _at_work(self, task: str) -> Iterator[None]:
        self._progress(f"{task}, after {self._graphs} graphs")
        self._recorder.busy, self.traced = True, self.traced + 1
        self._recorder.first_uses += 1
        try:  # the random state that the compiler puts aside is no part of the step
            with for_this_thread(self._recorder.loader, "count", lambda _, state: state):
                yield
        finally:
            self._recorder.busy = False

    def _compile(self, name: str, options: dict[str, Any], graph: fx.GraphModule, inputs: list[Any]) -> Any:
        self._graphs += 1
        followed, backend = with_values(graph, self._recorder), functools.partial(self._lower, name, options)
        if isinstance(ddp := self._parallel, DDP):
            cap = 25 if ddp.bucket_cap_mb is None else ddp.bucket_cap_mb
            backend = _private("frames").split_at_buckets(backend, int(cap * MIB))
        return followed(backend(graph, inputs))

    def _lower(self, name: str, options: dict[str, Any], graph: fx.GraphModule, inputs: list[Any]) -> Any:
        wrappers, card = _private("wrappers"), self._card
        if name == "aot_eager":
            return wrappers.without_fusion(graph, inputs, self._recorder.device)
        self._running.settings |= {each for each in unknowns.SETTINGS if wrappers.is_set(options, each)}
        gpu = card and {
            "multi_processor_count": card.multiprocessors,
            "cc": 10 * card.capability[0] + card.capability[1],
            "major": card.capability[0],
            "regs_per_multiprocessor": 65536,
            "max_threads_per_multi_processor": resident_threads(card),
            "warp_size": 32,
        }
        return wrappers.without_kernels(graph, inputs, options, gpu, cache_folder(), is_users)

    def after_first_step(self) -> None:
        if self._graphs:
            with self._at_work("finishing"):
                collect_cycles()  # the compiler's hold the tensors of the frames that it saw

    def finish(self, recording: Recording) -> None:
        recording.is_compiled = self._graphs > 0
        if self.is_used and not self._graphs:
            recording.warnings.append(
                "torch.compile finds nothing to compile here, so the step runs eagerly."
            )
        if self._card is not None and "triton.cudagraphs" in self._running.settings:
            unknowns.allow_for_pool(recording, self._recorder.generated)


def calls_to_compile(model: nn.Module, how: bool | Mapping[str, Any] | None) -> dict[str, Any]:
    """Return, by path, the calls that `compile=how` adds.

    A model that has compiled parts gets none, unless `blocks=False` asks for the whole of it.
    """
    if how is None or how is False:
        return {}
    keywords = {} if how is True else dict(how)
    parts = [model] if keywords.get("blocks") is False else model.modules()
    if any(is_compiled_in_place(part) or inside(part) for part in parts):
        return {}
    paths = (keywords.pop("blocks", False) and find_blocks(model)) or [""]
    try:
        torch.compile(len, **keywords)
    except Exception as error:
        raise InputError(f"torch.compile refuses compile={how!r}: {str(error)[:200]}") from error
    with _following():
        return {path: _private("frames").compiled_call(model.get_submodule(path), keywords) for path in paths}


def compile_in_place(model: nn.Module, how: bool | Mapping[str, Any] | None) -> None:
    """Do to a model what `compile=how` says, as `Module.compile` would."""
    for path, call in calls_to_compile(model, how).items():
        vars(model.get_submodule(path))[dispatch.CALL_OVERRIDE] = call


def _settings(call: Any) -> str:
    try:
        return repr(settings_of(call))
    except Exception:  # it is like no other
        return repr(call)


@contextlib.contextmanager
def _following() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error


@contextlib.contextmanager
def compiling_context(step: Step, guesser: Guesser) -> Iterator[tuple[CaptureContext, Session]]:
    """A `capture_context` in which compiled code is compiled, unless the step says `compile=False`."""
    how, model = step.options.compile, step.model
    check_model(model)
    calls = calls_to_compile(model, how)
    for path, module in model.named_modules():
        if is_compiled_in_place(module):
            calls[path] = vars(module)[dispatch.CALL_OVERRIDE]
    with contextlib.suppress(Exception):  # it fails again if anything is compiled
        _private("frames").prepare()
    with capture_context(step, guesser) as run, contextlib.ExitStack() as stack:
        session = stack.enter_context(contextlib.closing(Session(step, run)))
        if how is not False:
            stack.enter_context(for_this_thread(*dispatch.dynamo_switch(), session.switch))
            session.modules = {each: "" for each in model.modules() if inside(each)}
            session.modules |= {model.get_submodule(path): _settings(call) for path, call in calls.items()}
        for path, call in calls.items():
            module = model.get_submodule(path)
            call = run.recorder.call_stack.watched(module, path, call)
            vars(module)[dispatch.CALL_OVERRIDE] = call if path else run.loop.twins.around(call)
        try:
            with explained(run.recorder.call_stack.module_of):
                yield run, session
        except CaptureError as error:
            if not session.is_used or type(error) is not CaptureError:
                raise
            raise CompileError(*error.args) from error.__cause__ or error
