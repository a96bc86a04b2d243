"""`optimize`, `wrap`, `detach`, and the handle that they give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from fxmem._utils import display
from fxmem._utils.units import format_bytes
from fxmem.capture.stack_trace import naming_the_line
from fxmem.config import Config
from fxmem.errors import InputError
from fxmem.plans import Plan
from fxmem.step import LoopKeywords, Networks, StepKeywords
from fxmem.training.adapters import adapter_for
from fxmem.training.loop.scope import LoopScope
from fxmem.training.managed_model import Scope
from fxmem.training.model_patch import patch_of
from fxmem.training.trainer_run import TrainerRun


def optimize(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any = None,
    config: Config | None = None,
    sample_input: Any = None,
    *,
    budget: int | float | str | None = None,
    **step: Unpack[LoopKeywords],
) -> Handle:
    """Train with less memory inside a `with` block, which changes the model and the optimizer in place.

    The plan is made for `sample_input`, or else for the first training batch. The loop stays as it is.
    Lists of models and of optimizers get one plan, within one budget.

    >>> import torch
    >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> with optimize(model, optimizer, budget="70%") as handle:
    ...     model(torch.randn(4096, 64)).sum().backward()
    ...     optimizer.step()
    >>> handle.plan.peak_bytes <= 0.7 * handle.plan.baseline_peak_bytes
    True
    """
    with naming_the_line():
        if isinstance(optimizer, Config):
            raise InputError(
                "The second argument of optimize() is the optimizer. Pass the Config as config=."
            )
        return Handle(LoopScope(model, optimizer, config, sample_input, budget, step))


class Handle:
    """Shows the plan and the saving of a wrapped model, or of the block whose context manager it is."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._model = scope, scope.model  # a scope does not keep its model alive
        self._last: Scope | None = None  # the joint scope, when the block ended

    def __enter__(self) -> Handle:
        with naming_the_line():
            if self._scope.is_lasting:
                raise InputError("A wrapped model's handle opens no block. Use fxmem.optimize for one.")
            if self._scope.is_open:
                raise InputError("This optimize() block is open already.")
            self._scope.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._last = self._scope.joint
        self._scope.stop(quietly=kind is not None)

    @property
    def _in_force(self) -> Scope:
        return self._scope.joint or (None if self._scope.is_open else self._last) or self._scope

    @property
    def plan(self) -> Plan | None:
        """The plan, with figures for the last batch that was planned for; None before the first."""
        arrangement = self._in_force.arrangement
        return arrangement.plan if arrangement else None

    @property
    def warnings(self) -> list[str]:
        """What was assumed, and what changes besides memory."""
        return list(dict.fromkeys([*self._in_force.notes, *(self.plan.warnings if self.plan else ())]))

    @property
    def loss_scale(self) -> float | None:
        """The present scale of the loss under float16 casts; else None."""
        return self._scope.loss_scale

    def __repr__(self) -> str:
        return display.as_text(self._sections()) + (f"\n\n{self.plan!r}" if self.plan else "")

    def _repr_html_(self) -> str:
        return display.as_html(self._sections()) + (self.plan._repr_html_() if self.plan else "")

    def _sections(self) -> list[display.Section]:
        scope, plan = self._in_force, self.plan
        pieces = "in pieces" if scope.policy.in_pieces else "unchanged"
        saving = "not known" if scope.is_unplannable else "planned at the first training batch"
        if plan is not None:
            saving = f"{format_bytes(max(plan.baseline_peak_bytes - plan.peak_bytes, 0))} (predicted)"
        rows = [
            ("Saving", saving),
            ("Optimizer step", "in backward" if scope.policy.in_backward else pieces),
        ]
        if plan is not None:
            rows += scope.coverage.rows()
        if self.loss_scale is not None:
            rows.append(("Loss scale", f"{self.loss_scale:g}"))
        table = display.Table(f"{scope.name}({type(self._model).__name__})", (), rows, "ll")
        return [table, *([display.Notes("Notes", scope.notes)] if scope.notes else [])]


T = TypeVar("T")


def wrap(
    model_or_trainer: T,
    config: Config | None = None,
    sample_input: Any = None,
    *,
    budget: int | float | str | None = None,
    **step: Unpack[StepKeywords],
) -> T:
    """Make a model, a list of them or a Trainer's train with less memory until `detach`. Return the argument.

    The plan is made for `sample_input`, or else for the first training batch. Wrapping again replaces it.

    >>> import torch
    >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))
    >>> model = wrap(model, budget="70%")
    >>> model(torch.randn(4096, 64)).sum().backward()
    >>> plan = handle_of(model).plan
    >>> plan.peak_bytes <= 0.7 * plan.baseline_peak_bytes
    True
    >>> model = detach(model)
    """
    with naming_the_line():
        if isinstance(config, Optimizer):
            raise InputError("The second argument of wrap() is the Config. Pass the optimizer as optimizer=.")
        is_list = isinstance(model_or_trainer, list | tuple)
        model = model_or_trainer if is_list else adapter_for(model_or_trainer).model(model_or_trainer)
        if model is not model_or_trainer:
            _wrap_trainer(model_or_trainer, config, sample_input, budget, dict(step))
        else:
            optimizer = step.pop("optimizer", None)
            LoopScope(model, optimizer, config, sample_input, budget, step, is_lasting=True).start()
        return model_or_trainer


def detach(model: T) -> T:
    """Undo `wrap` on a model, a list or a Trainer, and return it. What is not wrapped stays as it is."""
    with naming_the_line():
        adapter_for(model).unlink(model)
        for scope in _scopes_of(model):
            if scope.is_lasting:
                scope.stop(quietly=False)
        return model


def handle_of(model: Any) -> Handle:
    """Return the handle that shows the plan and the saving of a wrapped model or Trainer."""
    with naming_the_line():
        scopes = _scopes_of(model)
        if not scopes:
            raise InputError(f"This {type(model).__name__} is not wrapped. Call fxmem.wrap on it first.")
        return Handle(scopes[-1])


def _wrap_trainer(trainer: Any, config: Any, sample_input: Any, budget: Any, step: dict[str, Any]) -> None:
    adapter = adapter_for(trainer)
    run = TrainerRun(trainer, step, sample_input)
    given = step.pop("optimizer", None)

    def start(trainer: Any) -> Scope:
        settings, keywords, notes = adapter.configure(trainer, config, step)
        model, optimizer = adapter.model(trainer), given or adapter.optimizer(trainer)
        scope = LoopScope(
            model, optimizer, settings, sample_input, budget, keywords, is_lasting=True, run=run
        )
        scope.notes += notes
        scope.start()
        return scope

    scope = start(trainer)

    def on_train_begin(trainer: Any) -> None:
        nonlocal scope
        if scope.is_open:  # or the model was detached, or wrapped anew, by itself
            scope = start(trainer)
            if trainer.args.eval_on_start:
                scope.plan_ahead()

    adapter.link(trainer, on_train_begin, run.watch)


def _scopes_of(value: Any) -> list[Scope]:
    """Look through what may have been put around a wrapped model since: DDP, the compiler, an adapter."""
    model = Networks.of(value) if isinstance(value, list | tuple) else adapter_for(value).model(value)
    return [scope for patch in filter(None, map(patch_of, model.modules())) for scope in patch.scopes]
