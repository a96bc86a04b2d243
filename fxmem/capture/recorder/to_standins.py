"""Turn the tensors that exist before the step into stand-ins."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch

from fxmem._torch import dispatch
from fxmem._torch.live import sparse_parts
from fxmem.capture.sandbox.swap import Role
from fxmem.capture.tensors import lazy_values, subclasses
from fxmem.capture.tensors.sparse import SparseStandIn
from fxmem.capture.tensors.standin import HOST, Allocation, Handle, StandIn, laid_out
from fxmem.capture.tensors.strides import META, Layout
from fxmem.errors import CaptureError
from fxmem.graph import Category, Site, Storage

_EMPTY = torch.ops.aten.empty.memory_format


class _Foreign(NamedTuple):
    tensor: torch.Tensor
    handle: Handle
    requires_grad: bool
    grad: torch.Tensor | None


def _layout(dtype: torch.dtype, nbytes: int, *placing: Any) -> Layout:
    meta = torch.empty(0, dtype=dtype, device=META)
    return Layout(meta.set_(torch.UntypedStorage(nbytes, device=META), *placing))


class Loader:
    """Places the model, the batch and the optimizer on the target device, without copying any data."""

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder
        self.with_gradient: set[int] = set()  # the ids of the stand-ins that backward has reached
        self._shared: dict[int, tuple[torch.Tensor, Allocation]] = {}  # by real storage
        self._foreign: dict[int, _Foreign] = {}  # by id
        self._shadows: dict[int, tuple[weakref.ref[torch.Tensor], StandIn]] = {}  # by id
        self._layout = functools.cache(_layout)  # each block's weights have the same few

    def load(self, tensor: torch.Tensor, role: Role, dtype: torch.dtype | None) -> torch.Tensor:
        """Return a stand-in for `tensor`, as if it had been moved to the device and converted to `dtype`."""
        if tensor.is_sparse and role.category is Category.OPTIMIZER:  # the momentum of a sparse gradient
            with dispatch.untraced():
                parts = sparse_parts(tensor)
            rows, ids = (self.load(part, role, dtype) for part in parts)
            return SparseStandIn(ids, rows, tensor.shape)
        with dispatch.untraced():
            if "ds_shape" in vars(tensor):  # DeepSpeed's `zero.Init` has left an empty parameter
                whole = torch.empty(vars(tensor)["ds_shape"], dtype=tensor.dtype, device=META)
                tensor = torch.nn.Parameter(whole, tensor.requires_grad)
            handle = self._handle(tensor, role, dtype if tensor.is_floating_point() else None, movable=True)
        result = laid_out(handle.allocation, handle.layout)
        vars(result).update({name: item for name, item in vars(tensor).items() if name != "_fxmem"})
        if isinstance(tensor, torch.nn.Parameter):
            setattr(result, dispatch.PARAMETER_FLAG, True)
        if tensor.requires_grad:
            self.follow_gradient(result.requires_grad_(), role)
            if dispatch.has_gradient_hooks(tensor):
                self._recorder.warnings.append(f"{role.name} has gradient hooks, which were not run.")
        return result

    def follow_gradient(self, tensor: torch.Tensor, role: Role) -> None:
        tensor.register_post_accumulate_grad_hook(functools.partial(self._name_gradient, role))

    def count(self, real: torch.Tensor) -> torch.Tensor:
        """Count a real host tensor that the step made unseen, for as long as it lives. Return it."""
        recorder = self._recorder
        if recorder.active and recorder.device is HOST:
            with dispatch.untraced():  # other modes would not see it in a real run either
                settings = {"dtype": real.dtype, "device": HOST}
                shadow = recorder.__torch_dispatch__(_EMPTY, (), (list(real.shape),), settings)
                shadow._fxmem.allocation.value = lazy_values.existing(real.clone())
            forget = functools.partial(self._shadows.pop, id(real))
            self._shadows[id(real)] = weakref.ref(real, forget), shadow
        return real

    def foreign(self, tensor: torch.Tensor) -> Handle:
        """Return the handle of a tensor that the step reached by itself, through a closure or a global."""
        if id(tensor) in self._shadows:
            return self._shadows[id(tensor)][1]._fxmem
        if id(tensor) not in self._foreign:
            if tensor.requires_grad and not tensor.is_leaf:
                raise CaptureError(
                    "The step uses a tensor from outside the model that is part of a real autograd graph. "
                    "Pass it in example_input, or detach it."
                )
            role = Role(Category.INPUTS, "tensor from outside the model", on_host=tensor.is_cpu)
            with dispatch.untraced():
                handle = self._handle(tensor, role, None, movable=False)
            self._foreign[id(tensor)] = _Foreign(tensor, handle, tensor.requires_grad, tensor.grad)
            tensor.grad = None
        return self._foreign[id(tensor)].handle

    def close(self) -> None:
        """Give foreign tensors their autograd state back, and let go of all real tensors."""
        for tensor, _, requires_grad, grad in self._foreign.values():
            if not tensor.is_leaf and not dispatch.is_view(tensor):  # `total += loss` tied it to the step
                tensor.detach_()
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad).grad = grad
        self._foreign.clear()
        self._shared.clear()
        self._shadows.clear()

    def _handle(
        self, tensor: torch.Tensor, role: Role, dtype: torch.dtype | None, *, movable: bool
    ) -> Handle:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise CaptureError(
                f"{role.name} is sparse, nested or quantized; fxmem follows dense tensors only."
            )
        if isinstance(tensor, StandIn):  # an earlier capture left it in a cache
            left = tensor._fxmem
            return Handle(self._allocate(left.meta, role, left.allocation.value), left.layout)
        if dispatch.is_wrapper_subclass(tensor):
            self._recorder.warnings.append(
                f"{type(tensor).__name__} tensors were counted as plain ones of their shape and dtype."
            )
        known = not tensor.is_meta and not dispatch.is_wrapper_subclass(tensor)
        known = known and (role.category is not Category.PARAMETERS or self._recorder.guesser.real_values)
        nbytes = tensor.untyped_storage().nbytes()
        converted = dtype is not None and dtype is not tensor.dtype
        # Moving a slice of a dataset, or an expanded tensor, to the GPU copies just its own elements.
        moved = movable and self._recorder.device is not HOST and not tensor.is_cuda and not role.on_host
        partial = nbytes != tensor.numel() * tensor.element_size()
        if converted or (moved and partial) or dispatch.is_wrapper_subclass(tensor) or not nbytes:
            outline = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
            meta = torch.empty_like(outline, dtype=dtype)
            value = lazy_values.constant(tensor.detach, meta) if known else None
            return Handle(self._allocate(meta, role, value), Layout(meta))

        layout = self._layout(tensor.dtype, nbytes, tensor.storage_offset(), tensor.shape, tensor.stride())
        key = dispatch.storage_id(tensor)
        if key not in self._shared:
            value = lazy_values.existing(tensor) if known else None
            self._shared[key] = tensor, self._allocate(layout.meta, role, value)
        return Handle(self._shared[key][1], layout)

    def _allocate(self, meta: torch.Tensor, role: Role, value: lazy_values.Value | None) -> Allocation:
        recorder = self._recorder
        storage = Storage(meta.untyped_storage().nbytes(), role.category, meta, Site(role.module), role.name)
        recorder.tracker.loading.allocates += (storage,)
        if recorder.builder is not None:
            recorder.builder.declare(storage)
        return recorder.allocate(storage, HOST if role.on_host else recorder.device, value)

    def _name_gradient(self, role: Role, tensor: torch.Tensor) -> None:
        self._recorder.tracker.settle()
        self.with_gradient.add(id(tensor))
        for part in subclasses.inner_tensors(tensor.grad) if tensor.grad is not None else ():
            if not isinstance(part, StandIn) or part._fxmem.allocation.storage.category is Category.INPUTS:
                continue  # a sparse gradient's ids may be the batch's
            storage = part._fxmem.allocation.storage
            storage.category, storage.name = Category.GRADIENTS, f"gradient of {role.name}"
            storage.site = Site(role.module, storage.site.file, storage.site.line)
