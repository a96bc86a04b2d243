"""The adapters for TRL, whose trainers give the model a fused head and may hold a reference model."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxmem.capture.models.build import base_of
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.stages import Stage, apart_from_training
from fxmem.capture.stages.generation import shortened_generation
from fxmem.capture.stages.plain import RunOptions
from fxmem.config import Config
from fxmem.errors import InputError
from fxmem.rewrite.structural_copy import Copier
from fxmem.step import Step
from fxmem.training.adapters import trainer_copy
from fxmem.training.adapters.longest_batch import Rows
from fxmem.training.adapters.transformers import TransformersAdapter

_GRPO = "trl.trainer.grpo_trainer"


class TRLAdapter(TransformersAdapter):
    classes: tuple[str, ...] = ("trl.trainer.sft_trainer.SFTTrainer", "trl.trainer.dpo_trainer.DPOTrainer")

    def notes(self, target: Any) -> list[str]:
        offloads = getattr(target.args, "activation_offloading", False)
        note = "activation_offloading=True is not followed: the real peak is lower by what it offloads."
        return [*super().notes(target), *[note] * offloads]

    def metrics_from(self) -> tuple[str, ...]:
        folders = (sys.modules[name].__path__[0] for name in ("trl.trainer", "transformers.generation"))
        return tuple(os.path.join(folder, "") for folder in folders)

    def set_arguments(self, trainer: Any, arguments: dict[str, Any]) -> None:
        if arguments.get("use_liger_kernel"):  # as in the constructors: Liger's loss would replace their head
            arguments = {"liger_kernel_config": {"fused_linear_cross_entropy": False}, **arguments}
        super().set_arguments(trainer, arguments)

    def adopt(self, trainer: Any, old: Any, new: Any) -> None:
        before, base = base_of(old), base_of(new)
        if "forward" in vars(before) and "forward" not in vars(base):  # the fused head
            copier = Copier([(before, base)])
            copier.look_into([before.forward])
            base.forward = copier.copy(before.forward)
        if getattr(trainer.args, "disable_dropout", False):
            sys.modules["trl.trainer.utils"].disable_dropout_in_model(new)
        if trainer.args.bf16 and any(getattr(base, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)):
            for name, parameter in new.named_parameters():
                if parameter.requires_grad and "lora_magnitude_vector" not in name:
                    parameter.data = parameter.data.bfloat16()
        if new is not base and old is before and hasattr(trainer, "ref_model"):
            trainer.ref_model = None  # the reference is the model with its adapters off

    @contextlib.contextmanager
    def micro_batches(self, trainer: Any, batch: Any) -> Iterator[Iterator[Any]]:
        trainer.maybe_activation_offload_context = contextlib.nullcontext()  # it holds real streams
        with super().micro_batches(trainer, batch) as batches:
            yield batches

    def configure(self, target: Any, config: Any, keywords: Mapping[str, Any]) -> tuple[Any, Any, list[str]]:
        if isinstance(config, Config) and config.use_chunked_loss is None:  # the fused head makes no logits
            config = dataclasses.replace(config, use_chunked_loss=False)
        return super().configure(target, config, keywords)


class GRPOAdapter(TRLAdapter):
    """The example input is the longest prompt's row, and its tokens."""

    classes = (f"{_GRPO}.GRPOTrainer",)
    length_argument = "max_completion_length"

    def notes(self, target: Any) -> list[str]:
        notes = [f"Every completion is taken to reach max_completion_length={target.max_completion_length}."]
        if target.use_vllm and target.args.vllm_mode == "colocate":
            notes.append(
                "vLLM is counted as the share of the GPU that vllm_gpu_memory_utilization gives it. What it "
                "takes beyond that, as for CUDA graphs, is not."
            )
        elif target.use_vllm:
            notes.append("Generation is not counted: it runs on the vLLM server.")
        elif getattr(target, "use_transformers_continuous_batching", False) or target.rollout_func:
            notes.append(
                "Generation is counted as one call of generate(). Continuous batching and a rollout_func "
                "choose their own cache, which may be larger."
            )
        if target.tools:
            notes.append("No tool or environment is called, and what they add to the prompts is not counted.")
        if not all(isinstance(function, nn.Module) for function in target.reward_funcs):
            notes.append("Reward functions are not called. A model that one of them runs is not counted.")
        return [*super().notes(target), *notes]

    def stages(self, target: Any, step: Step, options: RunOptions, **arguments: Any) -> list[Stage]:
        loop: Any = step.options.step
        rollouts = apart_from_training(
            step, functools.partial(self._rollouts, loop.args[1]), step.example_input
        )
        generation = (
            [] if target.use_vllm else [Stage("generation", rollouts, may_bind=False)]
        )  # the step has it too
        return [*super().stages(target, step, options, **arguments), *generation]

    def _rollouts(self, copied: Any, model: Any, batch: Any, _: Any) -> None:
        with (
            trainer_copy.running(copied, model.train(), None) as trainer,
            self.micro_batches(trainer, batch) as batches,
        ):
            trainer._generate([row["prompt"] for row in next(batches)])

    @contextlib.contextmanager
    def evaluation_inputs(self, trainer: Any, batch: Any) -> Iterator[Callable[[Any], Any]]:
        size = trainer.args.per_device_eval_batch_size
        if size % getattr(trainer, "num_generations_eval", 1):  # a group is spread over several ranks
            trainer.num_generations_eval = 1
        with self.micro_batches(trainer, batch):
            yield lambda _: [dict(batch["row"]) for _ in range(size)]

    def read_data(self, trainer: Any, model: nn.Module, loader: Any, kind: str = "train") -> None:
        dataset = trainer._fxmem.datasets["train_dataset"]
        if dataset is None or trainer.max_completion_length is None:
            raise InputError(
                "GRPO's memory has a bound only with a train_dataset and a max_completion_length."
            )
        names = dataset.column_names or ()
        kept = [name for name in ("prompt", "image", "images") if name in names]
        trainer._fxmem.rows = Rows(dataset.select_columns(kept) if kept else dataset, 1)

    def batch(self, trainer: Any, length: int | None) -> tuple[Any, list[str]]:
        rows: Rows = trainer._fxmem.rows
        return rows.longest_batch(functools.partial(self.example_of, trainer), 1), rows.note()

    def example_of(self, trainer: Any, inputs: Any) -> Any:
        own = trainer_copy.rebound(trainer)
        own.environment_factories = None
        rows = [{"prompt": [{"role": "user", "content": ""}], **row} for row in inputs]
        tokens, *_ = own._tokenize_prompts([row["prompt"] for row in rows])
        index = max(range(len(rows)), key=lambda index: len(tokens[index]))
        return {"row": rows[index], "prompt_ids": torch.tensor(tokens[index])}

    def length(self, trainer: Any, batch: Any) -> int | None:
        return trainer.max_completion_length

    def set_arguments(self, trainer: Any, arguments: dict[str, Any]) -> None:
        before = trainer.args
        super().set_arguments(trainer, arguments)
        own = trainer.args
        if before.steps_per_generation == before.gradient_accumulation_steps:  # the default
            own.steps_per_generation = own.gradient_accumulation_steps
        own.steps_per_generation = arguments.get("steps_per_generation", own.steps_per_generation)
        trainer.max_completion_length, trainer.num_generations = (
            own.max_completion_length,
            own.num_generations,
        )

    @contextlib.contextmanager
    def micro_batches(self, trainer: Any, batch: Any) -> Iterator[Iterator[Any]]:
        arguments, model = trainer.args, trainer.model
        if not isinstance(batch, Mapping) or "prompt_ids" not in batch:
            raise InputError("A GRPOTrainer takes no example input: its prompts come from its train_dataset.")
        count = arguments.per_device_train_batch_size * arguments.steps_per_generation
        if count % trainer.num_generations:  # a group is spread over several ranks
            trainer.num_generations = 1
        tokens, tokenize = batch["prompt_ids"].tolist(), trainer._tokenize_prompts

        def tokenize_with_padding(prompts: list[Any]) -> Any:
            ids, *media = tokenize(prompts)
            if not any(media):  # models skip the attention mask if there is no padding
                ids = [tokens, *[tokens[1:] or tokens] * (len(ids) - 1)]
            return ids, *media

        special = {*trainer._tokenizer.all_special_ids, *getattr(trainer, "eos_token_ids", ())}
        word = next((token for token in reversed(tokens) if token not in special), tokens[-1])
        generate = functools.partial(
            _generate, not trainer.use_vllm, trainer.max_completion_length, word, _vllm_engine(trainer)
        )
        vars(trainer).update(
            dict.fromkeys(("rollout_func", "environment_factories", "environments", "_buffered_inputs")),
            _tokenize_prompts=tokenize_with_padding,
            reward_funcs=[
                item if isinstance(item, nn.Module) else _no_reward for item in trainer.reward_funcs
            ],
            use_vllm=False,
            use_transformers_continuous_batching=False,
            tools=[],
            _dist=copy.copy(trainer._dist),
        )
        trainer._dist.fsdp_version, trainer.state, trainer._step = None, copy.copy(trainer.state), 0
        trainer.state.global_step = 0
        with (
            shortened_generation(model),
            for_this_thread(model, "generate", generate),
            # The samples are alike, and a random order would make all that follows a guess.
            for_this_thread(sys.modules[_GRPO], "shuffle_sequence_dict", lambda _, samples: samples),
        ):
            yield ([dict(batch["row"]) for _ in range(count)] for _ in itertools.count())

    def before_micro_batch(self, trainer: Any, index: int) -> None:
        arguments = trainer.args
        if (
            index
            and arguments.steps_per_generation
            * trainer.num_iterations
            % arguments.gradient_accumulation_steps
        ):
            trainer._buffered_inputs = None  # some generation meets the gradients of earlier micro-batches


def _vllm_engine(trainer: Any) -> Any:
    """Return the memory of a vLLM that shares the GPU, or in sleep mode a function that takes it."""
    arguments = trainer.args
    if not trainer.use_vllm or arguments.vllm_mode != "colocate" or arguments.device.type != "cuda":
        return None
    total = torch.cuda.get_device_properties(arguments.device).total_memory
    size = int(total * arguments.vllm_gpu_memory_utilization)
    take = functools.partial(torch.empty, size, dtype=torch.uint8, device=arguments.device)
    return take if arguments.vllm_enable_sleep_mode else take()


def _generate(is_local: bool, length: int, word: int, engine: Any, generate: Any, /, **inputs: Any) -> Any:
    """Return completions of full length, whose tokens are known."""
    if callable(engine):
        engine()
    if is_local:
        generate(**inputs)
    prompts = inputs["input_ids"]
    return torch.cat([prompts, prompts.new_full((len(prompts), length), word)], 1)


def _no_reward(prompts: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)
