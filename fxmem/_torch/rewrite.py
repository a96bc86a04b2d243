"""Private torch APIs that rewriting and rewritten models rely on."""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fxmem._torch.compiler import never_a_frame
from fxmem._torch.cuda import no_function_modes
from fxmem._torch.dispatch import CALL_OVERRIDE, current_autograd_node

# Keys of a module's `__dict__`.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
TENSOR_TABLES = (PARAMETERS, BUFFERS, "_non_persistent_buffers_set")
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
CALL_HOOKS = (*FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")
CALL = "_call_impl"  # what `__call__` runs: the hooks and `forward`
REPLICATE = "_replicate_for_data_parallel"
MODULE_KEYS = frozenset({*vars(nn.Module()), CALL, CALL_OVERRIDE, REPLICATE})
HOOK_TABLES = frozenset(
    key for key, value in vars(nn.Module()).items() if "hook" in key and value is not None
)
GRAPH_MODULE_CODE = "_code"  # set by `GraphModule.recompile()`

without_dispatch = torch._C._DisableTorchDispatch


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import the compiler."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def has_hooks(module: nn.Module) -> bool:
    attributes = vars(module)
    return any(attributes.get(key) for key in CALL_HOOKS)


def rebind_hook(hook: Any, modules: dict[int, nn.Module]) -> Any:
    """Point a `load_state_dict` hook, which refers to its module weakly, at that module's copy."""
    if not isinstance(hook, nn.modules.module._WrappedHook) or not hook.with_module:
        return hook
    owner = modules.get(id(hook.module()))
    if owner is not None:
        hook = copy.copy(hook)
        hook.module = weakref.ref(owner)
    return hook


def global_forward_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def has_global_call_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the compiler out of a function, without importing it where nothing is compiled."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return disabled(*args) if "torch._dynamo" in sys.modules else function(*args)

    never_a_frame(call)
    return call


def with_side_effects(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Inside a compiled checkpoint, let Python's side effects happen once, in forward."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        function, *args, **kwargs
    )


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def prints_faithfully(function: Callable[..., Any]) -> bool:
    """Does the name that fx writes for a function lead back to it?"""
    try:
        package, *names = torch.fx.node._get_qualified_name(function).split(".")
        return package != "torch" or functools.reduce(getattr, names, torch) is function
    except (AttributeError, RuntimeError):
        return False


def name_in_torch(function: Callable[..., Any]) -> str | None:
    """Return the name that fx writes for one of torch's functions or operators."""
    name = torch.fx.node._get_qualified_name(function) if prints_faithfully(function) else ""
    return name if name.startswith("torch.") else None


def version(tensor: torch.Tensor) -> int:
    """Return how often the tensor's storage was written to; writes through `.data` do not count."""
    try:
        return tensor._version
    except RuntimeError:  # inference tensors keep no count, and cannot be written to in training
        return 0


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor whose version counter this one shares: itself, unless it is a view."""
    return tensor if tensor._base is None else tensor._base


def sets_a_switch(function: Any) -> bool:
    """Is this built-in one of torch's process-wide setters, such as those behind `torch.backends`?"""
    name = function.__name__
    return (
        name.startswith("_set_") and name != "_set_grad_enabled" and function is getattr(torch._C, name, None)
    )


def fills_what_it_saved() -> bool:
    """Is backward at an operation that saves all its tensors first, and then writes to one, uncounted?

    Of those in derivatives.yaml, only RReLU does: it saves its input and an empty tensor for the noise.
    """
    return type(current_autograd_node()).__name__ == "RreluWithNoiseBackward0"


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Return the pack and unpack hooks in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saved_tensor_hooks_allowed() -> bool:
    """`torch.func`'s transforms forbid them."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def inside_a_function() -> bool:
    """Is this the forward of an `autograd.Function`? Only that and inference mode turn forward AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_batching_or_dual() -> bool:
    """Is this inside `vmap` or forward-mode differentiation, whose tensors mean nothing once that ends?"""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


@contextmanager
def function_modes_added(modes: Sequence[Any]) -> Iterator[None]:
    """Put modes back in force without running their `__enter__` again."""
    present = function_modes()
    missing = [mode for mode in modes if not any(mode is other for other in present)]
    for mode in missing:
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in missing:
            torch._C._pop_torch_function_stack()


def hollow_tensor(cls: type[Any]) -> Any:
    """Return an instance of a Tensor subclass that has no data. It requires a gradient, so that an
    `autograd.Function` cannot hand it back unnoticed."""
    with no_function_modes():
        return torch.Tensor._make_wrapper_subclass(cls, (0,), requires_grad=True)


def is_saved_as_input(tensor: torch.Tensor) -> bool:
    """In a pack hook: is this other than an output of the operation that saves it?"""
    node = tensor.grad_fn
    return node is None or node._sequence_nr() < nodes_made() - 1


def nodes_made() -> int:
    """Return how many autograd nodes this thread has made. An operation makes its node before it saves."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def called_module(frame: types.FrameType) -> nn.Module | None:
    """Return the module of which this frame is the call."""
    return frame.f_locals["self"] if frame.f_code is _CALL else None


_CALL = nn.Module._call_impl.__code__
