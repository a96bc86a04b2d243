"""Keep a step to analyse again later, without keeping its weights alive."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import types
import weakref
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem._utils.pytree import map_tensors
from fxmem._utils.units import MIB, format_bytes
from fxmem.analysis import Prediction, predict
from fxmem.capture.tensors import subclasses
from fxmem.errors import CaptureError, FxmemError
from fxmem.optimizers import Optimizers
from fxmem.plans import fingerprint_of
from fxmem.rewrite import apply
from fxmem.rewrite.state.arg_spec import CONSTANT_TYPES
from fxmem.rewrite.structural_copy import STATE, structural_copy
from fxmem.step import Step

_FUNCTIONS = ("loss", "step", "optimizer")
_HELPER_DEPTH = 4  # as far as a sandbox looks
_FEW = 64  # elements; so small a buffer is a setting, not a weight
_RECORDS = (types.SimpleNamespace, UserDict)


@dataclass(frozen=True)
class KeptStep:
    """A step to analyse, and what it comes to."""

    step: Step
    prediction: Prediction
    notes: tuple[str, ...] = ()


class Kept:
    """A weightless copy of a step as it is now, and weak references to the step itself."""

    def __init__(self, step: Step) -> None:
        model, options = step.model, step.options
        self._references = {name: _weakly(getattr(options, name)) for name in _FUNCTIONS}
        self._model = weakref.ref(model)
        self._recipe = vars(model)[STATE].recipe if STATE in vars(model) else None
        self._copy: Step | None = None
        with contextlib.suppress(Exception), torch.inference_mode(False):  # `again` says that it failed
            self._copy = weightless(step)

    def again(self, peak_bytes: int) -> KeptStep:
        """Return the step that peaked at `peak_bytes`, or a step that says how it differs."""
        if self._copy is None:
            raise CaptureError("The model cannot be copied without its weights to be analysed again.")
        found: list[KeptStep] = []
        problems: list[FxmemError] = []
        for version in (self._copied, self._original):
            try:
                if (step := version(self._copy)) is not None:
                    found.append(KeptStep(step, predict(step)))
            except FxmemError as error:
                problems.append(error)
            if found and found[-1].prediction.peak_bytes == peak_bytes:
                return found[-1]
        if not found:
            raise CaptureError(f"The step cannot be analysed again. {problems[0]}")
        nearest = min(found, key=lambda subject: abs(subject.prediction.peak_bytes - peak_bytes))
        note = (
            f"Analysed again, the step peaks at {format_bytes(nearest.prediction.peak_bytes)}, not at "
            f"{format_bytes(peak_bytes)}: it is random, or something that it reads has changed or is gone. "
            "These figures are for the step as it is now."
        )
        return dataclasses.replace(nearest, notes=(note,))

    def _copied(self, copy: Step) -> Step:
        return copy if self._recipe is None else copy.replace(model=apply(copy.model, self._recipe))

    def _original(self, copy: Step) -> Step | None:
        """A copy does not do for a step that reads real weights, or names its model as a global."""
        model = self._model()
        if model is None or fingerprint_of(model) != fingerprint_of(copy.model):
            return None
        alive = {name: item for name, get in self._references.items() if (item := get()) is not None}
        return copy.replace(model=model, **alive)


def _weakly(item: Any) -> Callable[[], Any]:
    try:
        return weakref.WeakMethod(item) if isinstance(item, types.MethodType) else weakref.ref(item)
    except TypeError:
        return lambda: None


def weightless(step: Step) -> Step:
    model, options = step.model, step.options
    forwards = (vars(module).get("forward") for module in model.modules())
    is_rewritten = STATE in vars(model) or any(map(_is_ours, forwards))
    copier = _Copier()
    twin = copier.copy(structural_copy(model)[0] if is_rewritten else model, _HELPER_DEPTH)
    copier.done[id(model)] = model, twin
    changes = {name: copier.copy(getattr(options, name), _HELPER_DEPTH) for name in _FUNCTIONS}
    changes["target"] = copier.data(options.target)
    inputs = copier.data(step.example_input)
    copier.done.clear()
    return step.replace(model=twin, example_input=inputs, **changes)


def _is_ours(item: Any) -> bool:
    return str(type(item).__module__).startswith("fxmem.")


class _Copier:
    """Copies what a step can reach. Unlike `deepcopy` it follows closures, and shares what it cannot copy."""

    def __init__(self) -> None:
        # By id: the original, which keeps the id taken, and its copy.
        self.done: dict[int, tuple[Any, Any]] = {}
        self._is_state = False  # of a module or an optimizer, as against a batch
        self._storages: dict[int, torch.UntypedStorage] = {}

    def copy(self, item: Any, depth: int) -> Any:
        kind = type(item)
        if kind in CONSTANT_TYPES:
            return item
        if id(item) in self.done:
            return self.done[id(item)][1]
        if kind in (dict, OrderedDict, defaultdict):
            result = self._made(item, item.copy())
            result.clear()
            for key, entry in item.items():
                result[self.copy(key, 0)] = self.copy(entry, depth)
            return result
        if kind is list or kind is set:
            result = self._made(item, kind())
            (result.extend if kind is list else result.update)(self.copy(entry, depth) for entry in item)
            return result
        if isinstance(item, torch.Tensor):
            return self._made(item, self._tensor(item))
        if kind in (tuple, Optimizers) or (isinstance(item, tuple) and hasattr(item, "_fields")):
            return tuple.__new__(kind, [self.copy(entry, depth) for entry in item])
        if isinstance(item, nn.Module):
            return self._stateful(item)
        if isinstance(item, torch.optim.Optimizer):
            result = self._stateful(item)
            for name in ("step", "zero_grad"):  # a scheduler's or fxmem's own, which call the original
                vars(result).pop(name, None)
            return result
        if kind is types.MethodType:
            return types.MethodType(self.copy(item.__func__, depth), self.copy(item.__self__, depth))
        if kind is functools.partial:
            function, args, keywords = self.copy((item.func, item.args, item.keywords), depth)
            result = functools.partial(function, *args, **keywords)
            vars(result).update(self.copy(vars(item), depth))
            return result
        if kind is types.FunctionType:
            return self._function(item, depth) if depth and (item.__closure__ or item.__defaults__) else item
        return self._object(item, depth - 1) if depth and _is_plain_object(item) else item

    def data(self, batch: Any) -> Any:
        """Copy a batch, also where objects that `copy` shares hold its tensors."""
        result = self.copy(batch, _HELPER_DEPTH)
        made = {id(copy) for _, copy in self.done.values()}
        return map_tensors(lambda tensor: tensor if id(tensor) in made else self.copy(tensor, 0), result)

    def _made(self, item: Any, result: Any) -> Any:
        self.done[id(item)] = item, result
        return result

    def _stateful(self, item: Any) -> Any:
        before, self._is_state = self._is_state, True
        result = self._object(item, _HELPER_DEPTH)
        self._is_state = before
        return result

    def _object(self, item: Any, depth: int) -> Any:
        result = self._made(item, object.__new__(type(item)) if type(item) not in _RECORDS else type(item)())
        attributes = vars(result)
        for name, entry in vars(item).items():
            kind = type(entry)
            if kind in CONSTANT_TYPES:
                attributes[name] = entry
            elif (kind is OrderedDict or kind is dict or kind is set) and not entry:  # most of a module's
                attributes[name] = kind()
            else:
                attributes[name] = self.copy(entry, depth)
        return result

    def _function(self, function: types.FunctionType, depth: int) -> types.FunctionType:
        old = function.__closure__ or ()
        fresh = [cell for cell in old if id(cell) not in self.done]
        for cell in fresh:
            self._made(cell, types.CellType())
        cells = tuple(self.done[id(cell)][1] for cell in old)
        result = types.FunctionType(function.__code__, function.__globals__, None, None, cells or None)
        self._made(function, result)
        for cell in fresh:
            with contextlib.suppress(ValueError):  # not assigned yet
                self.done[id(cell)][1].cell_contents = self.copy(cell.cell_contents, depth - 1)
        for name in ("__defaults__", "__kwdefaults__", "__dict__", "__module__", "__name__", "__qualname__"):
            setattr(result, name, self.copy(getattr(function, name), depth - 1))
        return result

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        is_weight = isinstance(tensor, nn.Parameter)
        if dispatch.is_wrapper_subclass(tensor):
            result = subclasses.rewrapped(tensor, self._tensor)
        elif is_weight or tensor.is_meta or not self._may_be_read(tensor):
            result = self._outline(tensor)
        else:
            result = tensor.detach().cpu()
        if is_weight:
            result = nn.Parameter(result, tensor.requires_grad)
            vars(result).update(self.copy(vars(tensor), 1))
        return result.requires_grad_(tensor.requires_grad)

    def _may_be_read(self, tensor: torch.Tensor) -> bool:
        """Steps branch on ids, masks and flags, so those keep their values."""
        small = tensor.untyped_storage().nbytes() <= MIB
        if not tensor.is_floating_point():
            return small or not self._is_state
        return small and (tensor.numel() <= _FEW or not self._is_state)

    def _outline(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a meta tensor whose storage is as large, and as shared, as the tensor's."""
        key = dispatch.storage_id(tensor)
        if key not in self._storages:
            self._storages[key] = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")
        result = torch.empty(0, dtype=tensor.dtype, device="meta")
        return result.set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_plain_object(item: Any) -> bool:
    """Is all of this object in its `__dict__`, with no resource that a copy would close or hold twice?"""
    kind = type(item)
    if kind in _RECORDS:
        return True
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__") or not hasattr(item, "__dict__"):
        return False
    if any(vars(base).get("__slots__") for base in kind.__mro__) or _is_ours(item):
        return False
    return str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names
