"""Dynamo on stand-ins: it finds the graphs and their breaks as in a real run, and keeps nothing of it.

While it traces, every tensor is a fake one on the CPU, since autograd needs a driver for a fake one on a GPU.
The traced code is told "cuda" all the same.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import cache_size, convert_frame, eval_frame, output_graph, pgo, trace_rules
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable, builder
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.utils._python_dispatch import _disable_current_modes

from fxmem._torch.dispatch import ROUTE_KEY

_C: Any = torch._C
_CPU = torch.device("cpu")
_OURS = "fxmem"  # marks a cache entry's guards
Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """Send calls of `owner.name` to `replacement(original, ...)`. Hold the compiler's lock meanwhile."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


def prepare() -> None:
    """Have Dynamo note torch's functions, which it does once, while no capture has replaced any."""
    if trace_rules.get_torch_obj_rule_map.cache_info().currsize:  # else `torch.compile` was never called
        TorchInGraphFunctionVariable._get_handlers()
        torch._dynamo.variables.torch.tracing_state_functions()


def compiled_call(module: torch.nn.Module, keywords: dict[str, Any]) -> Callable[..., Any]:
    """Return what calling `torch.compile(module, **keywords)` runs."""
    is_torchs = "forward" not in vars(module) and trace_rules.check(module.forward)
    return torch.compile(wrap_inline(module._call_impl) if is_torchs else module._call_impl, **keywords)


def split_at_buckets(backend: Backend, bucket_bytes: int) -> Backend:
    """Return the backend as it is under DDP, where a graph is cut so that reductions can start early."""
    if torch._dynamo.utils.get_optimize_ddp_mode() != "ddp_optimizer":
        return backend
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer(bucket_bytes, backend).compile_fn


def without_donation() -> contextlib.AbstractContextManager[Any]:
    """Keep backward from overwriting what was saved for it. A real run finds out by itself if it must."""
    return torch._functorch.config.patch(donated_buffer=False)


class Frames:
    """Dynamo's work in one capture."""

    def __init__(
        self,
        stand_in: type,
        gpu: torch.device | None,
        skips: Callable[[CodeType], bool | None],
        at_work: Callable[[str], contextlib.AbstractContextManager[Any]],
    ) -> None:
        """`skips` says of code that is not to be compiled whether its callees are not either; else None."""
        self._stand_in, self._gpu, self._skips, self._at_work = stand_in, gpu, skips, at_work
        self._shared: dict[CodeType, bool] = {}  # whether the user has compiled it too
        self._guards: list[Any] = []
        self._sizes: Any = collections.defaultdict(pgo.CodeState)  # which ones have changed between calls
        # A graph's first call is checked under a dispatch mode that keeps stand-ins from the recorder.
        self._settings = contextlib.ExitStack()
        self._settings.enter_context(torch._functorch.config.patch(check_custom_op_aliasing=False))

    def callback(self, users: Any, backend: Backend) -> Callable[..., Any]:
        """Return what Python's interpreter is to call for each frame, in place of the user's callback."""
        converter = users._torchdynamo_orig_backend._clone_with_backend(backend)
        convert = convert_frame.catch_errors_wrapper(converter, users.hooks)

        def callback(frame: Any, *rest: Any) -> Any:
            code = frame.f_code
            with_callees = self._skips(code)
            if with_callees is not None or trace_rules.check(code):
                inner = FrameAction.SKIP if with_callees else FrameAction.DEFAULT
                strategy = FrameExecStrategy(FrameAction.SKIP, inner)
                return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)
            if code not in self._shared:
                entries = eval_frame._debug_get_cache_entry_list(code)
                self._shared[code] = bool(entries)
            task = f"{code.co_name} at line {code.co_firstlineno} of {Path(code.co_filename).name}"
            with self._at_work(task), convert_frame.compile_lock, self._tracing():
                result = convert(frame, *rest)
            result.apply_to_code &= not self._shared[code]
            return result

        callback._torchdynamo_orig_backend = backend  # type: ignore[attr-defined]
        return callback

    def close(self) -> None:
        self._settings.close()
        for checks in self._guards:  # Dynamo cannot take one entry out of a cache that the user has a part in
            checks.invalidate(_OURS)
            # An entry that is for another object counts only towards the limit on all entries.
            checks.guard_manager.id_matched_objs[_OURS] = weakref.ref(torch)
        most = torch._dynamo.config.accumulated_recompile_limit // 2
        for code, is_shared in self._shared.items():
            if not is_shared or len(eval_frame._debug_get_cache_entry_list(code)) >= most:
                _C._dynamo.eval_frame.reset_code(code)
        self._guards.clear()
        self._shared.clear()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        modes = torch.overrides._get_current_function_mode_stack()
        ours = [mode for mode in modes if type(mode).__module__.startswith("fxmem.")]
        users = [mode for mode in modes if mode not in ours]

        def build_guards(original: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
            # Guards are checked in the midst of the capture, so they are built as if there.
            output.torch_function_mode_stack = modes
            with _function_modes(modes), _routed(False):
                manager = original(code, output, *args, **kwargs)
            self._guards.append(manager)
            return manager

        def counts(original: Any, frame: Any, entry: Any) -> bool:
            is_ours = any(entry.guard_manager is each.guard_manager for each in self._guards)
            return is_ours and original(frame, entry)

        def wrap(original: Any, wrapper: Any, value: Any) -> Any:
            return wrapper.wrap_tensor(value) if type(value) is self._stand_in else original(wrapper, value)

        def subclass(original: Any, value: Any) -> Any:
            return None if type(value) is self._stand_in else original(value)

        def describe(original: Any, *args: Any, **kwargs: Any) -> Any:
            found = original(*args, **kwargs)
            return found if found.device.type == "meta" else dataclasses.replace(found, device=_CPU)

        def specialize(original: Any, value: Any) -> Any:
            return {**original(value), "device": self._gpu}

        with contextlib.ExitStack() as stack:
            for context in (
                _disable_current_modes(),
                _function_modes(users),
                torch._dynamo.config.patch(
                    nontraceable_tensor_subclasses={
                        self._stand_in,
                        *torch._dynamo.config.nontraceable_tensor_subclasses,
                    },
                    run_gc_after_compile=False,
                    suppress_errors=False,  # or eager code would pass for compiled
                    automatic_dynamic_local_pgo=False,
                    automatic_dynamic_remote_pgo=False,
                ),
                mock.patch.object(pgo, "_CODE_STATE", self._sizes),
                replaced(convert_frame, "CheckFunctionManager", build_guards),
                replaced(cache_size, "_has_same_id_matched_objs", counts),
                replaced(builder.VariableBuilder, "_wrap", wrap),
                replaced(builder, "infer_subclass_type", subclass),
            ):
                stack.enter_context(context)
            if self._gpu is not None:
                stack.enter_context(_routed(True))
                stack.enter_context(replaced(MetaTensorDescriber, "describe_tensor", describe))
                stack.enter_context(replaced(TensorVariable, "specialize", specialize))
                stack.enter_context(replaced(output_graph.SubgraphTracer, "create_proxy", _on_the_cpu))
            yield


def _on_the_cpu(
    original: Any, tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
) -> Any:
    def moved(item: Any, is_device: bool) -> Any:
        is_name = is_device and (type(item) is int or isinstance(item, str))
        return _CPU if is_name or (isinstance(item, torch.device) and item.type != "meta") else item

    if (kind, target) == ("call_method", "cuda"):
        target, args, kwargs = "to", (args[0], _CPU), {}
    args = tuple(moved(item, (kind, target, at) == ("call_method", "to", 1)) for at, item in enumerate(args))
    kwargs = {name: moved(item, name == "device") for name, item in kwargs.items()}
    return original(tracer, kind, target, args, kwargs, *rest, **more)


@contextlib.contextmanager
def _function_modes(modes: list[Any]) -> Iterator[None]:
    before = torch.overrides._get_current_function_mode_stack()
    torch._dynamo.utils.set_torch_function_mode_stack(modes)
    try:
        yield
    finally:
        torch._dynamo.utils.set_torch_function_mode_stack(before)


@contextlib.contextmanager
def _routed(on: bool) -> Iterator[None]:
    """Send the calls on all tensors, and not only on stand-ins, the way that CUDA's go."""
    before = _C._dispatch_tls_is_dispatch_key_included(ROUTE_KEY)
    _C._dispatch_tls_set_dispatch_key_included(ROUTE_KEY, on)
    try:
        yield
    finally:
        _C._dispatch_tls_set_dispatch_key_included(ROUTE_KEY, before)
