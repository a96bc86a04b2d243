"""Models and their optimizers, from the moment that they are changed in place until that is undone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from fxmem.errors import InputError
from fxmem.recipes import Recipe
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.step import StepOptions
from fxmem.training import model_patch
from fxmem.training.model_patch import ModelPatch, patch_of
from fxmem.training.optimizer import patch as optimizer_patch
from fxmem.training.optimizer.patch import OptimizerPatch
from fxmem.training.planning_copy import networks_of
from fxmem.training.scope.settings import Settings


class Lifetime(Settings, ABC):
    """Keeps the models and the optimizers as a recipe needs them. Of nested ones, the last is in force."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.joint: Any = None  # in force for this one's networks, and for others that they met
        self._members: tuple[Any, ...] = ()  # of such a scope
        self._patches: list[ModelPatch] = []
        self._optimizer_patches: list[OptimizerPatch] = []
        dtype = self._cast_dtype(self._card(None))
        casts = None if dtype is None else Casts(dtype)
        self._casts = (casts,) * len(self._networks) * self._is_list
        self._recipe = Recipe(techniques=() if casts is None or self._is_list else (casts,))
        self._entry = self._called_entry = "forward"

    @abstractmethod
    def _plan_first(self) -> None:
        """Plan for what is known before any call."""

    @abstractmethod
    def _expect(self, example_input: Any, options: StepOptions) -> None:
        """Before any batch has come, let a capture see the plan that its own batch would get."""

    @property
    def is_open(self) -> bool:
        return bool(self._patches)

    @property
    def loss_scale(self) -> float | None:
        stepper = self._stepper()
        return stepper.scaler.scale if stepper and stepper.scaler else None

    def start(self) -> None:
        """Take over from the models' present scopes. If that fails, they stay in force."""
        earlier: dict[Lifetime, None] = {}
        try:
            for network in networks_of(self.model):
                patch = patch_of(network) or ModelPatch(network)
                if patch.scopes and patch.scopes[-1]._members and not self._members:
                    patch.scopes[-1].stop(quietly=False)
                if patch.scopes and not (self.is_lasting and patch.scopes[-1].is_lasting):
                    self._refuse_a_part_of(patch.scopes[-1])
                earlier.update(dict.fromkeys(patch.scopes))
                patch.scopes.append(self)
                self._patches.append(patch)
            for scope in earlier:
                scope._suspend(quietly=False)
            self._resume()
            self._plan_first()
        except BaseException:
            self.stop(quietly=True)
            raise
        for scope in earlier:
            if scope.is_lasting and self.is_lasting:
                scope.stop(quietly=True)

    def _refuse_a_part_of(self, other: Lifetime) -> None:
        if not all(network in self._networks for network in other._networks):
            raise InputError(
                f"The model is in {other.name}() with others already. Pass all of them, or none."
            )

    def stop(self, quietly: bool) -> None:
        if self.joint is not None:
            self.joint.stop(quietly)
        for member in self._members:
            member.joint = None
        in_force = [patch for patch in self._patches if patch.scopes[-1] is self]
        patches = self._patches
        for patch in patches:
            patch.scopes.remove(self)
        if self._run is not None and patches and not any(s._run is self._run for s in patches[0].scopes):
            self._run.restore_arguments()
        try:
            self._suspend(quietly)
        finally:
            self._patches = []
            for patch in reversed(patches):
                if not patch.scopes:
                    patch.close()
            for scope in dict.fromkeys(patch.scopes[-1] for patch in in_force if patch.scopes):
                if all(patch.scopes[-1] is scope for patch in scope._patches) and scope._is_whole():
                    scope._resume()

    def _is_whole(self) -> bool:
        return all(each() is not None for each in self._networks)

    def _resume(self) -> None:
        has_embeddings = any(isinstance(module, nn.Embedding) for module in self.model.modules())
        for optimizer in self.optimizers[len(self._optimizer_patches) :]:
            self._optimizer_patches.append(OptimizerPatch(optimizer, self.policy, has_embeddings))
        for patch in self._patches:
            for front in patch.fronts.values():
                front.expect = self._expect
        self._apply(self._recipe, self._entry)
        casts = Casts.of(self._recipe)
        self._scale(casts.dtype if casts else None)

    def _suspend(self, quietly: bool) -> None:
        patches, self._optimizer_patches = self._optimizer_patches, []
        for patch in patches:
            patch.undo(quietly)

    def _stepper(self) -> optimizer_patch.Stepper | None:
        return optimizer_patch.stepper_of(self.optimizers[0]) if self._optimizer_patches else None

    def _apply(self, recipe: Recipe, entry: str) -> None:
        model_patch.apply(self._patches, recipe, entry, self._casts)
        self._recipe, self._entry = recipe, entry

    def _scale(self, cast_dtype: torch.dtype | None) -> None:
        self.policy.scaled = cast_dtype is torch.float16
        for patch in self._optimizer_patches:
            patch.scale(self.policy.scaled)
