"""The flags that describe a fine-tune, turned into the model and the trainer that a script would make."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from fxmem._utils.units import parse_dtype
from fxmem.capture.models.build import DECODERS, base_of, checkpointing_switch
from fxmem.capture.models.example import Example, library
from fxmem.capture.sandbox.process_state import isolated
from fxmem.cli.checks import flag, has
from fxmem.errors import InputError
from fxmem.training.steps import MISSING

_ASK_FOR_A_TRAINER = ("lora", "quantization", "gradient_checkpointing", "liger")


def first_flag(options: argparse.Namespace) -> str | None:
    """Return a flag that was given and that only a Hugging Face model takes."""
    given = (name for name in (*_ASK_FOR_A_TRAINER, "attention", "trainer") if has(options, name))
    return next(map(flag, given), None)


def building(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `build_model`."""
    if first_flag(options) is None:
        return {}
    lora = {"r": options.lora, "target_modules": options.lora_targets, "lora_dropout": options.lora_dropout}
    return {
        "dtype": options.dtype,
        "quantization": options.quantization,
        "lora": options.lora and {name: value for name, value in lora.items() if value is not None},
        "attention": options.attention,
    }


@contextlib.contextmanager
def quiet(options: argparse.Namespace) -> Iterator[None]:
    """What the libraries log is about this machine and their own versions, not about the run."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING if first_flag(options) else before)
    try:
        yield
    finally:
        logging.disable(before)


def wants_a_trainer(options: argparse.Namespace) -> bool:
    if options.inference or options.trainer is not None:
        return options.trainer not in (None, "none")
    return any(has(options, name) for name in _ASK_FOR_A_TRAINER)


def prepare_for_a_loop(model: Any, options: argparse.Namespace) -> None:
    if options.gradient_checkpointing:
        getattr(model, checkpointing_switch(model))()


@contextlib.contextmanager
def trainer_for(subject: Example, options: argparse.Namespace) -> Iterator[tuple[Any, Example]]:
    """Yield the library's real trainer, and the example with the step keywords that are not its arguments."""
    model, transformers = subject.model, library("transformers")
    name = type(base_of(model)).__name__
    if options.trainer == "trl" and not name.endswith(DECODERS):
        raise InputError(
            f"TRL's SFTTrainer is for causal language models, not a {name}. Use --trainer transformers."
        )
    if options.gradient_checkpointing:
        checkpointing_switch(model)
    is_trl = name.endswith(DECODERS) and options.trainer != "transformers"
    settings = _trl().SFTConfig if is_trl else transformers.TrainingArguments
    step = dict(subject.step)
    step.pop("keep_output", None)  # a trainer keeps none
    with tempfile.TemporaryDirectory() as folder:
        # With CI set, TRL reports no run to Hugging Face.
        with isolated(), mock.patch.dict(os.environ, CI="true"), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            arguments = settings(folder, **_arguments(settings, options, step))
            if is_trl:
                trainer, batch = _sft_trainer(subject, arguments, options), MISSING
            else:
                batch = _batch(subject, arguments, options)
                trainer = transformers.Trainer(model=model, args=arguments)
        arguments.use_cpu = False
        if arguments.fp16 and any(p.requires_grad and p.dtype != torch.float32 for p in model.parameters()):
            raise InputError(
                "With --autocast fp16 a trainer scales the loss, which needs trained weights in float32. Add "
                "--dtype fp32, or --lora RANK."
            )
        yield trainer, Example(model, batch, step, (*subject.notes, _assumed(trainer, options)))


def _trl() -> Any:
    try:
        return library("trl")
    except InputError as error:
        raise InputError(
            "These flags describe a run of TRL's SFTTrainer: pip install trl. For another loop, add "
            "--trainer transformers or --trainer none."
        ) from error


def _arguments(settings: Any, options: argparse.Namespace, step: dict[str, Any]) -> dict[str, Any]:
    """Take out of `step` what the trainer has an argument for."""
    fields = {field.name for field in dataclasses.fields(settings)}
    checkpointing = next(filter(fields.__contains__, ("activation_checkpointing", "gradient_checkpointing")))
    given = {
        "per_device_train_batch_size": options.batch,
        "gradient_accumulation_steps": step.pop("accumulation", None),
        "use_liger_kernel": options.liger,
        checkpointing: options.gradient_checkpointing,
        "max_length": options.length if "max_length" in fields else None,
    }
    if "autocast" in step:
        dtype = (name := step.pop("autocast")) and parse_dtype(name, "autocast")
        given |= {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16}
    names = {member.value for member in library("transformers.training_args").OptimizerNames}
    if (name := str(step.get("optimizer")).strip().lower().removeprefix("transformers.")) in names:
        given["optim"] = name
        del step["optimizer"]
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}  # or it looks for a real GPU
    return quiet | {name: value for name, value in given.items() if value is not None}


def _sft_trainer(subject: Example, arguments: Any, options: argparse.Namespace) -> Any:
    datasets, tokenizers = library("datasets"), library("tokenizers")
    config = base_of(subject.model).config.get_text_config()
    if options.length is None and (most := getattr(config, "max_position_embeddings", None)):
        arguments.max_length = min(arguments.max_length, most)
    # One sample is shorter, since models skip the attention mask of a batch that has no padding.
    tokens = [1 + place % (config.vocab_size - 1) for place in range(arguments.max_length)]
    rows = [tokens] * arguments.per_device_train_batch_size + [tokens[1:] or tokens]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    datasets.disable_progress_bars()
    return _trl().SFTTrainer(
        model=subject.model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=library("transformers").PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<pad>"
        ),
    )


def _batch(subject: Example, arguments: Any, options: argparse.Namespace) -> dict[str, Any]:
    size, batch = arguments.per_device_train_batch_size, dict(subject.example_input)
    for name, value in batch.items():
        if isinstance(value, torch.Tensor):
            batch[name] = value.expand(size, *value.shape[1:]).clone()
    if "input_ids" in batch and (size > 1 or options.command == "fit"):
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch["attention_mask"][:, 1:][:, -1:] = 0  # padding, without which models skip the mask
    return batch


def _assumed(trainer: Any, options: argparse.Namespace) -> str:
    """Say, as flags, what the user left to the library."""
    arguments, model = trainer.args, base_of(trainer.model)
    checkpoints = getattr(arguments, "activation_checkpointing", None) or arguments.gradient_checkpointing
    values = {
        "batch": arguments.per_device_train_batch_size,
        "length": getattr(arguments, "max_length", None),
        "dtype": model.config.dtype,
        "autocast": "bf16" if arguments.bf16 else "none",
        "optimizer": arguments.optim.value,
        "attention": model.config._attn_implementation,
        "lora_targets": options.lora and "all-linear",
    }
    words = [
        f"{flag(name)} {str(value).removeprefix('torch.')}"
        for name, value in values.items()
        if value and not has(options, name)
    ]
    if options.gradient_checkpointing is None:
        words.append("--gradient-checkpointing" if checkpoints else "--no-gradient-checkpointing")
    is_trl = type(trainer).__module__.startswith("trl.")
    owner = "TRL's SFTTrainer, which never holds all logits" if is_trl else "transformers' Trainer"
    return f"The step is that of {owner}." + f" Assumed: {' '.join(words)}" * bool(words)
