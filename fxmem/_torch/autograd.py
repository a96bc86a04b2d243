"""Private APIs of the autograd engine, optimizers and module calls."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fxmem._torch.dispatch import current_autograd_node
from fxmem._torch.rewrite import CALL_HOOKS, global_forward_hooks

_C: Any = torch._C
_Tensor: Any = torch.Tensor

RUN_BACKWARD = torch.autograd, "_engine_run_backward"  # both `backward` and `grad` end in it
SCHEDULER_MARK = "_wrapped_by_lr_sched"  # on the `step` that a scheduler sets on its optimizer
STEP_CALLED = "_opt_called"  # what that `step` sets, for the scheduler's check of the order of calls
keep_version = torch.autograd.grad_mode._unsafe_preserve_version_counter
dict_version = _C._dynamo.guards.dict_version  # rises with each change of a dict
current_backward = _C._current_graph_task_id  # -1 outside backward


def step_without_hooks(cls: Any) -> Callable[..., Any]:
    step = cls.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


def storage_users(tensor: torch.Tensor) -> int:
    """Return a count that every alias of the tensor raises by one."""
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def inside_a_node() -> bool:
    """In a callback of `after_backward`, say whether an outer backward is still running."""
    return current_autograd_node() is not None


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def function_of(node: Any) -> type | None:
    """Return the `autograd.Function` that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


def dataless_like(cls: type, tensor: torch.Tensor) -> Any:
    with _C.DisableTorchFunction():
        return _Tensor._make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype, device=tensor.device)


def flag_non_finite(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return a tensor that is not zero if any of these, of one device and dtype, holds an inf or a NaN."""
    found = torch.zeros((), dtype=torch.float32, device=tensors[0].device)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, torch.ones_like(found))
    return found


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values()


@contextlib.contextmanager
def outside_autocast_blocks() -> Iterator[None]:
    """Hide the caller's autocast blocks, inside which no inner block would drop its weight cache."""
    depth = torch.autocast_increment_nesting()
    for _ in range(depth):
        torch.autocast_decrement_nesting()
    try:
        yield
    finally:
        for _ in range(depth - 1):
            torch.autocast_increment_nesting()


@functools.cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_by(node: Any) -> list[torch.Tensor]:
    """Return the tensors that a node holds for backward, without unpacking any that a hook has packed."""
    found = []
    kind: Any = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(RuntimeError):  # a backward has freed them
            raw = getattr(node, name)
            found += [each.data for each in (raw if isinstance(raw, tuple) else [raw])]
    return [tensor for tensor in found if type(tensor) is torch.Tensor and tensor.layout is torch.strided]


def live_tensors() -> list[tuple[torch.Tensor, Any]]:
    """Return the dense tensors that Python refers to, each with the node that made it or its base."""
    found = []
    for tensor in [each for each in gc.get_objects() if type(each) is torch.Tensor]:
        owner = tensor if tensor._base is None else tensor._base
        with contextlib.suppress(RuntimeError):  # some views refuse `grad_fn` once their base has changed
            if tensor.layout is torch.strided and not tensor.is_nested and _C._has_storage(tensor):
                found.append((tensor, owner.grad_fn))
    return found


def result_forms(node: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and dtype of each gradient that a node takes, which are its forward's results'."""
    return [
        ((0,) if each.is_nested_tensor else tuple(each.shape), each.dtype) for each in node._input_metadata
    ]


def is_plain_formula(node: Any) -> bool:
    """Say whether calling a node runs only ATen's operations: no custom function, and no unpack hook."""
    kind: Any = type(node)
    if not kind.__name__[-1].isdigit() or getattr(_C._functions, kind.__name__, None) is not kind:
        return False
    raws = (getattr(node, name) for name in _saved_names(kind))
    return all(each.unpack_hook is None for raw in raws for each in (raw if type(raw) is tuple else [raw]))


def call_without_override(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def is_plain_lookup(node: Any) -> bool:
    """Say whether a node is a dense embedding's, whose indices can be read without a recomputation."""
    if type(node).__name__ != "EmbeddingBackward0" or node._saved_sparse or node._saved_scale_grad_by_freq:
        return False
    unpack = node._raw_saved_indices.unpack_hook
    return unpack is None or hasattr(getattr(unpack, "__self__", None), "fxmem_only_observes")


def lookup_of(node: Any) -> tuple[torch.Tensor, int]:
    """Return the indices and the padding index of such a node."""
    return node._saved_indices, node._saved_padding_idx


_autograd = torch._C._autograd


def hooks_of(owners: Iterable[Any]) -> list[Any]:
    """Return the hooks of some modules and optimizers, and those on all modules."""
    keys = (*CALL_HOOKS, "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    tables = [getattr(owner, key, {}) for owner in owners for key in keys]
    return [hook for table in (*tables, *global_forward_hooks()) for hook in table.values()]


def is_traced() -> bool:
    """Say whether this call is being turned into a graph or a function, and so is no training step."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting() or inside_function_transform()


@contextlib.contextmanager
def outside_saved_tensor_hooks() -> Iterator[None]:
    """Hide the caller's hooks. A checkpoint around the call would count what a capture saves."""
    hidden = []
    try:
        while (hooks := _autograd._top_saved_tensors_default_hooks(False)) is not None:
            _autograd._pop_saved_tensors_default_hooks()
            hidden.append(hooks)
        yield
    finally:
        for hooks in reversed(hidden):
            _autograd._push_saved_tensors_default_hooks(*hooks)


BASE = "_base"  # the attribute by which FSDP asks whether an output is a view

without_autocast = _C._DisableAutocast
without_subclass_functions = _C.DisableTorchFunctionSubclass
inside_function_transform = _C._are_functorch_transforms_active


def tensor_without_data(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), dtype=like.dtype, device=device
    )


def true_device(tensor: torch.Tensor) -> torch.device:
    """Return the device as C++ sees it, which for a stand-in is not the one that it reports."""
    with _C.DisableTorchFunction():
        return _C.TensorBase.device.__get__(tensor)


def has_backward_hooks(module: nn.Module) -> bool:
    everywhere = nn.modules.module
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )
