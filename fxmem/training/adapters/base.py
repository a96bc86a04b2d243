"""What fxmem asks of a trainer, with the answers for a plain model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fxmem.capture.stages import Stage
from fxmem.capture.stages.plain import RunOptions
from fxmem.errors import InputError
from fxmem.step import Step, StepOptions
from fxmem.training.adapters.launch import Launch, launch_of


class TrainerAdapter:
    """The target is what users pass: a trainer that holds a model, or a module that a trainer runs."""

    classes: tuple[str, ...] = ()  # the targets' classes, each after the name of a module that holds it

    def model(self, target: Any) -> nn.Module:
        if not isinstance(target, nn.Module):
            hint = " For Lightning, pass the LightningModule." if type(target).__name__ == "Trainer" else ""
            raise InputError(
                f"Expected a torch.nn.Module or a Hugging Face Trainer, not a {type(target).__name__}.{hint}"
            )
        return target

    def launch(self, target: Any, parallel: Any) -> Launch | None:
        """Return how the run is launched, if `parallel=` is a launcher's config or the target knows."""
        return launch_of(parallel)

    def step(
        self, target: Any, batch: Any, keywords: Mapping[str, Any], default_device: str, loader: Any = None
    ) -> Step:
        """Return the target's training step on a batch or, for None, on its data's longest."""
        return Step.parse(target, batch, keywords, default_device)

    def stages(self, target: Any, step: Step, options: RunOptions, **arguments: Any) -> list[Stage]:
        """Return what the run does besides `step`, loading and `generate=`, given other `arguments`."""
        return [*options.evaluation(step), *options.checkpoints(step)]

    def optimizer(self, target: Any) -> Any:
        """Return the optimizer that the trainer has made, if it has."""
        return None

    # For `wrap` on a trainer that holds a model.

    def configure(self, target: Any, config: Any, keywords: Mapping[str, Any]) -> tuple[Any, Any, list[str]]:
        """Return the config, the step keywords that describe the loop around a model's call, and notes."""
        return config, keywords, []

    def link(
        self, target: Any, on_train_begin: Callable[[Any], None], on_batch: Callable[[Any], None]
    ) -> None:
        """Have the trainer call back with itself before a run, with each batch before it, and None after."""

    def unlink(self, target: Any) -> None:
        """Undo `link`, if it was called."""

    # For a module whose trainer calls another method than `forward`.

    def entry(self, target: Any) -> str | None:
        """Return the name of that method."""
        return None

    def entry_call(self, target: Any, sample_input: Any) -> tuple[Any, Any] | None:
        """Return the method's arguments and keywords for a sample, or None if that is for `forward`."""
        return None

    def entry_loop(self, target: Any, options: StepOptions) -> StepOptions:
        """Return the options with the trainer's loop as their `step`, which is given such a call."""
        return options

    def entry_stages(self, target: Any, step: Step) -> list[Stage]:
        """Return what the trainer that is running the target does besides `step`, which is on a copy."""
        return []

    def silence(self, copy: nn.Module) -> None:
        """Keep a copy of the module from logging, and from reaching the real trainer."""


def refuse_loop_keywords(keywords: Mapping[str, Any], owner: str) -> None:
    """Raise for a keyword that describes what the trainer's own loop decides."""
    for name in ("loss", "target", "step", "keep_output", "training"):
        if keywords.get(name) is not None and not (name == "training" and keywords[name] is True):
            raise InputError(
                f"{name}= describes a loop of your own, and this step is the {owner}'s. Leave it out, or "
                "pass a model and an example input."
            )
