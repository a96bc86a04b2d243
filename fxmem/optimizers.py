"""Optimizers by name: those of torch.optim, and those of transformers' `TrainingArguments(optim=)`."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxmem._utils.imports import unheard
from fxmem._utils.optimizer_names import unknown_optimizer
from fxmem.errors import InputError


class Optimizers(tuple[torch.optim.Optimizer, ...]):
    """Several optimizers, which a `step` unpacks and the built-in loop steps one after another."""

    def step(self) -> None:
        for optimizer in self:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self:
            optimizer.zero_grad()


def instances_in(optimizer: Any) -> tuple[torch.optim.Optimizer, ...]:
    """Return the optimizers that exist already: none for a class or a function."""
    if isinstance(optimizer, Optimizers):
        return optimizer
    return (optimizer,) if isinstance(optimizer, torch.optim.Optimizer) else ()


def parse_optimizer(optimizer: Any) -> Any:
    """Return what a name stands for. Anything else that may be an optimizer is returned as it is."""
    if isinstance(optimizer, list | tuple):
        kinds = [type(each).__name__ for each in optimizer if not isinstance(each, torch.optim.Optimizer)]
        if kinds or not optimizer:
            raise InputError(
                "A list for optimizer= must hold instances, as torch.optim.Adam(critic.parameters()), not "
                f"{kinds[0] if kinds else 'nothing'}."
            )
        return Optimizers(optimizer)
    if isinstance(optimizer, str):
        return _named(optimizer)
    if isinstance(optimizer, nn.Module) or not (
        optimizer is None or callable(optimizer) or isinstance(optimizer, torch.optim.Optimizer)
    ):
        raise InputError(
            "optimizer= must be a name, a class, a function of the parameters, an instance or None, "
            f"not {type(optimizer).__name__}."
        )
    return optimizer


def make_optimizer(make: Callable[..., Any], model: nn.Module, trainable: list[nn.Parameter]) -> Any:
    """Call a class, or a function of the parameters. Those that stand for a name see the model too."""
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    if make is torch.optim.AdamW and any(table.sparse and table.weight.requires_grad for table in tables):
        return SparseAdamWithAdamW(trainable)
    sees_model = isinstance(make, TrainerOptimizer) or getattr(make, "fxmem_sees_model", False) is True
    return make(trainable, model) if sees_model else make(trainable)


def deepspeeds_optimizer(name: str, is_torchs: bool) -> Any:
    """Return what allocates as the optimizer that a DeepSpeed config names. Its own Adam is fused."""
    if name.lower() in ("adam", "adamw"):
        return torch.optim.AdamW if is_torchs else functools.partial(torch.optim.AdamW, fused=True)
    if name.lower() not in map(str.lower, vars(torch.optim)):
        raise InputError(
            f"fxmem does not model DeepSpeed's optimizer {name!r}. Pass a like one as optimizer=."
        )
    return _named(name)


def seeing_the_model(make: Any) -> Any:
    """Mark a function of the parameters as one that takes the model after them."""
    make.fxmem_sees_model = True
    return make


def _state_of(optimizers: Iterable[Any]) -> list[Any]:
    states = [getattr(each, "state", {}) for each in {id(each): each for each in optimizers}.values()]
    entries = [entry for state in states for entry in state.values() if isinstance(entry, dict)]
    return [item for entry in entries for item in entry.values()]


def has_sparse_state(optimizers: Iterable[Any]) -> bool:
    return any(isinstance(item, torch.Tensor) and item.is_sparse for item in _state_of(optimizers))


def paged_bytes(optimizers: Iterable[Any]) -> int:
    """Return the size of the states that bitsandbytes keeps in managed memory."""
    items = _state_of(optimizers)
    return sum(item.numel() * item.element_size() for item in items if getattr(item, "is_paged", False))


@dataclasses.dataclass(frozen=True)
class TrainerOptimizer:
    """Makes the optimizer that transformers' `Trainer` makes for `optim=name`."""

    name: str
    kind: type
    keywords: Mapping[str, Any]

    def __call__(self, parameters: Iterable[nn.Parameter], model: nn.Module | None = None) -> Any:
        optimizer = self.kind(parameters, **self.keywords)
        if model is not None and self.keywords.get("optim_bits") == 8:  # as in Trainer.create_optimizer
            manager = optimizer.mng = object.__new__(type(optimizer.mng))  # not the process's
            manager.initialize()
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    manager.register_module_override(module, "weight", {"optim_bits": 32})
        return optimizer


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon takes the hidden layers' matrices alone, and leaves the other parameters to AdamW."""

    def __init__(self, matrices: list[nn.Parameter], others: list[nn.Parameter]) -> None:
        self._parts = (torch.optim.Muon(matrices), torch.optim.AdamW(others))
        super().__init__([group for part in self._parts for group in part.param_groups], {})
        for part in self._parts:
            part.state = self.state

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self._parts:
            part.step()


class SparseAdamWithAdamW(torch.optim.Optimizer):
    """AdamW, the default, takes no sparse gradient. A table that is also a layer's weight has a dense one."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parts = {True: torch.optim.SparseAdam(parameters), False: torch.optim.AdamW(parameters)}
        super().__init__(parameters, {})
        for part in self._parts.values():
            part.state = self.state

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        reached = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        for is_sparse, part in self._parts.items():
            part.param_groups[0]["params"] = [p for p in reached if p.grad.is_sparse == is_sparse]
            part.step()


@seeing_the_model
def _muon(parameters: Iterable[nn.Parameter], model: nn.Module | None = None) -> torch.optim.Optimizer:
    modules: list[Any] = list(model.modules()) if model is not None else []
    heads = [module.get_output_embeddings() for module in modules if hasattr(module, "get_output_embeddings")]
    tables = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    outer = {id(getattr(module, "weight", None)) for module in (*heads, *tables)}
    parameters = list(parameters)
    others = [p for p in parameters if p.dim() != 2 or id(p) in outer]
    matrices = [p for p in parameters if p.dim() == 2 and id(p) not in outer]
    if not matrices:
        raise InputError("Muon updates the matrices of hidden layers, and the model trains none.")
    return MuonWithAdamW(matrices, others) if others else torch.optim.Muon(matrices)


@unheard()  # transformers loads torchao
def _named(given: str) -> Any:
    name = given.strip().lower()
    classes = {
        key.lower(): value
        for key, value in vars(torch.optim).items()
        if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
    }
    if found := classes.get(name.removeprefix("torch.optim.")):
        return _muon if name == "muon" else found
    known: list[str] = []
    if importlib.util.find_spec("transformers") is not None:
        known = [
            member.value for member in importlib.import_module("transformers.training_args").OptimizerNames
        ]
    if (name := name.removeprefix("transformers.")) in known:
        return _of_the_trainer(name)
    raise unknown_optimizer(given)


def _of_the_trainer(name: str) -> TrainerOptimizer:
    from transformers.training_args import OptimizerNames, TrainingArguments

    # A real TrainingArguments would set up the process's devices.
    defaults = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
    arguments: Any = types.SimpleNamespace(**defaults | {"optim": OptimizerNames(name)})
    try:
        from transformers import Trainer

        return TrainerOptimizer(name, *Trainer.get_optimizer_cls_and_kwargs(arguments))
    except (ImportError, ValueError) as error:
        raise InputError(
            f"transformers cannot make optimizer={name!r} from its name alone: {str(error).rstrip('.')}. "
            "An instance works too."
        ) from error
