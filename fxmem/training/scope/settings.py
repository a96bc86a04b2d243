"""What `optimize` or `wrap` was given, and whether it can be honoured."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fxmem.budgets import Budget, parse_budget
from fxmem.config import Config
from fxmem.devices.catalogue import Card, names_a_card, resolve_device
from fxmem.errors import InputError
from fxmem.optimizers import instances_in
from fxmem.rewrite.structural_copy import check_model
from fxmem.rewrite.techniques.mixed_precision import cast_dtype_of
from fxmem.step import Networks, Step, StepOptions
from fxmem.training import planning_copy
from fxmem.training.model_patch import patch_of
from fxmem.training.optimizer import patch as optimizer_patch
from fxmem.training.optimizer.partial_step import parameters_of
from fxmem.training.optimizer.patch import Policy
from fxmem.training.planning_copy import PlanningCopy
from fxmem.training.trainer_run import TrainerRun

ASSUMED_OPTIMIZER = (
    "fxmem was given no optimizer, and assumed AdamW. Pass yours as optimizer= for an exact figure; its "
    "step's temporaries are then bounded too."
)


class Settings:
    """One that `is_lasting` is `wrap`'s. In a trainer's `run`, the optimizer only enters the prediction."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        config: Any,
        sample_input: Any,
        budget: Any,
        step: Mapping[str, Any],
        *,
        is_lasting: bool = False,
        run: TrainerRun | None = None,
    ) -> None:
        if config is not None and not isinstance(config, Config):
            raise InputError(f"config= must be an fxmem.Config, not {type(config).__name__}.")
        if step.get("step") is not None and sample_input is None:
            raise InputError("step= needs the sample_input that it is to be called with.")
        self._is_list = isinstance(model, list | tuple)
        networks = list(Networks.of(model)) if self._is_list else [model]
        for network in networks:
            if not isinstance(network, nn.Module) or patch_of(network) is None:
                check_model(network)
        self._budget = None if budget is None else parse_budget(budget)
        self._options = StepOptions.parse(optimizer="adamw" if optimizer is None else optimizer, **step)
        self._networks, self._sample_input, self._run = [*map(weakref.ref, networks)], sample_input, run
        self.config: Config = config or Config()
        self.is_lasting, self.name = is_lasting, "wrap" if is_lasting else "optimize"
        self.optimizers = instances_in(self._options.optimizer) if run is None else ()
        self.notes = [ASSUMED_OPTIMIZER] if optimizer is None else []
        self.policy = Policy(in_backward=self.config.use_optimizer_in_backward)
        self._accumulates = self._options.accumulation > 1
        self._has_limit = names_a_card(self._options.device) if budget is None else self._budget != Budget()
        self._check()

    @property
    def model(self) -> Any:
        if not self._is_list:
            return self._networks[0]()
        return Networks(network for each in self._networks if (network := each()) is not None)

    def _planning_config(self, casts: bool = True) -> Config:
        """Several networks have their casts on themselves, and not in the recipe."""
        if casts and not self._is_list:
            return self.config
        return dataclasses.replace(self.config, use_mixed_precision=False, mixed_precision_dtype=None)

    def _card(self, batch: Any) -> Card | None:
        device = Step(self.model, batch, self._options, None).device()
        device = planning_copy.device_of(self.model, batch) if device is None else device
        return resolve_device("cuda" if str(device) == "meta" else device)

    def _cast_dtype(self, card: Card | None) -> torch.dtype | None:
        dtype = cast_dtype_of(self.config, card, scaled_loss=True)
        if dtype is not torch.float16:
            return dtype
        if self._run is not None:
            problem = "the Trainer takes the optimizer's step. Set fp16=True in its arguments instead"
        elif self._is_list or len(self.optimizers) > 1:
            problem = "it follows one model and one optimizer. Use torch.autocast with a GradScaler"
        elif not self.optimizers:
            problem = f"{self.name}() has no optimizer whose step it could skip. Pass yours"
        elif self.policy.in_backward:
            problem = "use_optimizer_in_backward updates weights before an overflow is known. Turn it off"
        elif any(p.dtype is torch.float16 and p.requires_grad for p in parameters_of(self.optimizers[0])):
            problem = "unscaled gradients of float16 weights would underflow. Keep the weights in float32"
        else:
            return dtype
        raise InputError(f"float16 casts need loss scaling, but {problem}, or ask for bfloat16.")

    def _check_ranks(self, subject: PlanningCopy) -> None:
        if self.policy.in_backward and subject.options.parallel is not None:
            raise InputError(
                "use_optimizer_in_backward would update weights before DistributedDataParallel or "
                "fully_shard has averaged their gradients. Turn it off; fully_shard frees gradients too."
            )
        if self.policy.scaled and subject.is_sharded:
            raise InputError(
                "float16 casts need loss scaling, under which sharded ranks would skip different steps. Ask "
                "for bfloat16, or use torch.autocast with a GradScaler."
            )

    def _check(self) -> None:
        if not self._options.training:
            raise InputError(f"{self.name}() changes training steps; training=False has nothing to change.")
        if self._is_list and self._sample_input is not None:
            self.model.require_step(self._options)
        self._obstacle = next(filter(None, map(optimizer_patch.obstacle, self.optimizers)), None)
        held = {id(parameter) for optimizer in self.optimizers for parameter in parameters_of(optimizer)}
        if self.optimizers and held.isdisjoint(map(id, self.model.parameters())):
            raise InputError("The optimizer holds none of this model's parameters.")
        if not self.policy.in_backward:
            if self._obstacle:
                self.notes.append(f"The optimizer's temporaries are not bounded: {self._obstacle}.")
        elif self._is_list or len(self.optimizers) > 1:
            raise InputError("use_optimizer_in_backward takes one model and one optimizer.")
        elif not self.optimizers or self.is_lasting:
            raise InputError(
                "use_optimizer_in_backward needs the optimizer, and a block: optimize(model, optimizer, ...)."
            )
        elif self._obstacle:
            raise InputError(f"use_optimizer_in_backward cannot be honoured: {self._obstacle}.")
        elif self._options.accumulation > 1:
            raise InputError(
                "use_optimizer_in_backward cannot honour gradient accumulation: each backward is a step."
            )
