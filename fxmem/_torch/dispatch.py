"""Private APIs of the dispatcher, autograd and tensor subclasses that capture needs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

_C: Any = torch._C

# No real tensor has this key. It ranks above autograd and AutocastCPU, so a kernel registered for it
# sees stand-ins before a composite operation is taken apart, and never sees anything else.
ROUTE_KEY_NAME = "AutocastIPU"
ROUTE_KEY = _C._dispatch_key_parse(ROUTE_KEY_NAME)
_ROUTE_KEYS = _C.DispatchKeySet(ROUTE_KEY)
_TRANSFORMS = tuple(os.path.join("_functorch", name) for name in ("vmap.py", "eager_transforms.py"))
_make_wrapper: Any = torch.Tensor._make_wrapper_subclass

no_torch_function = _C._disabled_torch_function_impl
share_storage = torch._functionalize_unsafe_set  # type: ignore[attr-defined]
set_conjugate = _C._set_conj
current_autograd_node = _C._current_autograd_node
next_sequence_number = _C._autograd._get_sequence_nr
is_wrapper_subclass = is_traceable_wrapper_subclass
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
count_modes = _C._len_torch_dispatch_stack
CALL_OVERRIDE = "_compiled_call_impl"  # `Module.__call__` runs it instead; `Module.compile()` sets it
PARAMETER_FLAG = "_is_param"  # makes `isinstance(tensor, nn.Parameter)` true for a subclass


class Mode(TorchDispatchMode):
    """A dispatch mode that touches thread-local state only, and is not wrapped for dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        _C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def python_dispatch_on() -> Iterator[None]:
    """`torch.tensor` turns it off while it reads the entries of a list as numbers."""
    exclude, keys = _C._SetExcludeDispatchKeyGuard, _C.DispatchKey
    with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):
        yield


def make_wrapper(
    cls: type, shape: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """Return a tensor of class `cls` that has no data."""
    return _make_wrapper(
        cls, shape, stride, offset, None, dtype, device=device, _extra_dispatch_keys=_ROUTE_KEYS
    )


def make_sparse_wrapper(cls: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a COO tensor of class `cls` that has no data."""
    return _make_wrapper(cls, shape, dtype=dtype, layout=torch.sparse_coo, device=device)


def add_call(graph: torch.fx.Graph, target: Any, name: str, args: Any, kwargs: Any) -> torch.fx.Node:
    # Given the arguments, `create_node` searches them for proxies, which takes most of its time.
    node = graph.create_node("call_function", target, None, None, name)
    node._update_args_kwargs(args, kwargs)
    return node


def set_data(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Give `tensor` the storage and layout of `source`, past any override of `.data`."""
    with untraced():
        _C.TensorBase.data.__set__(tensor, source)


def get_data(tensor: torch.Tensor) -> torch.Tensor:
    return _C.TensorBase.data.__get__(tensor)


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that views of one storage share, for as long as it lives."""
    return tensor.untyped_storage()._cdata


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def in_transform(frame: FrameType | None) -> bool:
    """Say whether `frame` runs under a `torch.func` transform, which hides itself from dispatch modes."""
    while frame is not None and not frame.f_code.co_filename.endswith(_TRANSFORMS):
        frame = frame.f_back
    return frame is not None


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Say whether the tensor has any but fxmem's own, which a capture sets again on its stand-in."""
    tables: Any = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    functions = (getattr(hook, "func", hook) for table in tables if table for hook in table.values())
    return any(not str(getattr(f, "__module__", "")).startswith("fxmem.") for f in functions)


def gradient_hooks(tensor: Any) -> list[str]:
    """Return the names of the tensor's hooks, of either kind."""
    hooks = (*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values())
    return [getattr(getattr(hook, "func", hook), "__name__", "") for hook in hooks]


def run_gradient_hooks(tensor: Any) -> None:
    """Do what autograd does once it has accumulated the tensor's gradient."""
    for hook in (tensor._post_accumulate_grad_hooks or {}).values():
        hook(tensor)


def backward_names_inputs() -> bool:
    """Say whether this thread's running backward pass was told which tensors to differentiate."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not ENGINE_CODE:
        frame = frame.f_back
    return frame is not None and bool(frame.f_locals["args"][3])


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def schema(op: Any) -> Any:
    return op._schema


def call_module(module: torch.nn.Module) -> Callable[..., Any]:
    """Return what calling `module` runs: its hooks and its forward."""
    return module._call_impl


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts that hold a module's parameters and buffers."""
    return module._parameters, module._buffers


def is_composite(op: Any) -> bool:
    """Say whether `op` has no kernel but the one that calls other operations."""
    name = op.name()
    if not _C._dispatch_has_kernel(name):
        return False
    has = _C._dispatch_has_kernel_for_dispatch_key
    return has(name, "CompositeImplicitAutograd") and not has(name, "CPU")


def decompose(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_cpu_kernel(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return op.redispatch(_C.DispatchKeySet(_C.DispatchKey.CPU), *args, **kwargs)


def compiled_frame_counters() -> list[tuple[Any, str]]:
    """Return the function, if any, by which `fullgraph=True` checks that something was compiled.

    A count above zero tells a compiled call that an outer one does the check.
    """
    owner, name = dynamo_switch()[0], "set_fullgraph_compiled_frame_count"
    return [(owner, name)] if hasattr(owner, name) else []


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Run plain operations in the middle of a capture: no modes and no autocast."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableAutocast():
        yield


@contextlib.contextmanager
def routing() -> Iterator[None]:
    """Let this thread's stand-ins reach the kernels that `routes` registers."""
    with torch.library._scoped_library("_", "IMPL") as library:
        library.fallback(torch.library.fallthrough_kernel, ROUTE_KEY_NAME)
        with _C._SetExcludeDispatchKeyGuard(ROUTE_KEY, False):
            yield


@contextlib.contextmanager
def routes(kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Register kernels by ATen overload. Each gets a function that resumes the call, then the arguments."""

    held = dict(kernels)  # torch keeps the last function of each overload for good, and all that it holds

    def bind(op: Any) -> Callable[..., Any]:
        def routed(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if routes_all():  # the compiler's Python dispatcher would work the keys out anew
                return held[op](functools.partial(_unrouted, op), *args, **kwargs)
            below = keys.remove(ROUTE_KEY)
            return held[op](lambda *a, **k: op.redispatch(below, *a, **k), *args, **kwargs)

        return routed

    with contextlib.ExitStack() as stack:
        stack.callback(held.clear)
        spaces = {op.namespace for op in kernels}
        scoped = torch.library._scoped_library
        libraries = {name: stack.enter_context(scoped(name, "IMPL")) for name in spaces}
        for op in kernels:
            libraries[op.namespace].impl(op, bind(op), ROUTE_KEY_NAME, with_keyset=True)
        yield


def _unrouted(op: Any, *args: Any, **kwargs: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_ROUTE_KEYS):
        return op(*args, **kwargs)


def routes_all() -> bool:
    """Say whether the compiler is tracing for a GPU, so that all its tensors count as being there."""
    return _C._dispatch_tls_is_dispatch_key_included(ROUTE_KEY)


@contextlib.contextmanager
def as_in_a_kernel() -> Iterator[None]:
    """Run calls that autograd and autocast know nothing of, not even which results are views."""
    keys = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    with _C._AutoDispatchBelowAutograd(), _C._ExcludeDispatchKeyGuard(keys), _C._DisableAutocast():
        yield


def dynamo_switch() -> tuple[Any, str]:
    """Return the owner and name of the function through which compiled code turns dynamo on.

    This imports dynamo, as optimizers and many meta kernels would in the middle of a capture.
    """
    return importlib.import_module("torch._dynamo.eval_frame"), "_callback_from_stance"


def clear_blas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


def is_profiling() -> bool:
    return _C._autograd._profiler_enabled()


def profiler_events(profile: Any) -> list[Any]:
    return profile.kineto_results.events()
