"""The mistakes in flags that need no torch to be found, and so are told at once."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from fxmem._utils import display
from fxmem._utils.optimizer_names import check_optimizer
from fxmem._utils.units import dtype_name
from fxmem.budgets import parse_budget
from fxmem.cli.exit_status import writable
from fxmem.devices.catalogue import names_a_card, resolve_device
from fxmem.errors import InputError


def has(options: argparse.Namespace, name: str) -> bool:
    return getattr(options, name) is not None


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check(options: argparse.Namespace) -> None:
    """Refuse unknown names, and flags that contradict each other."""
    if names_a_card(options.device):
        resolve_device(options.device)
    if has(options, "dtype"):
        dtype_name(options.dtype, "dtype")
    if str(options.autocast).lower() != "none" and "16" not in dtype_name(options.autocast, "autocast"):
        raise InputError(f"--autocast must be bfloat16, float16 or none, not {options.autocast}.")
    if str(options.optimizer).lower() != "none":
        check_optimizer(options.optimizer)
    for name in ("lora_targets", "lora_dropout"):
        if has(options, name) and not options.lora:
            raise InputError(f"{flag(name)} needs --lora RANK.")
    if options.inference:
        for name in ("trainer", "gradient_checkpointing", "liger"):
            if getattr(options, name) not in (None, False, "none"):
                raise InputError(f"{flag(name)} is for training, and --inference has none.")
    elif options.quantization and not options.lora:
        raise InputError("Quantized weights cannot be trained. Add --lora RANK, or --inference.")
    if options.liger and options.trainer == "none":
        raise InputError("--liger is a trainer's use_liger_kernel, and --trainer none has no trainer.")
    if options.liger and str(options.device).strip().lower() == "cpu":
        raise InputError("Liger's kernels need a GPU, and --device is cpu.")

    if bool(options.zero) != bool(options.deepspeed):
        raise InputError("--zero RANKS and --deepspeed CONFIG go together.")
    if has(options, "budget") and not parse_budget(options.budget).nbytes and options.command == "analyze":
        raise InputError("analyze takes a budget in bytes, such as 8GiB.")


def output_files(options: argparse.Namespace) -> list[Path]:
    files = [writable(display.as_path(name)) for name in options.output]
    source = display.as_path(options.model)
    for file in files:
        if options.command != "analyze" and file.suffix.lower() != ".json":
            raise InputError(f"{options.command} writes JSON. End {str(file)!r} in .json.")
        for config in (source, source / "config.json"):
            if file.exists() and os.path.exists(config) and file.samefile(config):
                raise InputError(f"Cannot write {str(file)!r}: it is the model's config.")
    return files
