"""The command's syntax."""

from __future__ import annotations

import argparse
import dataclasses
import re
from typing import Any

import fxmem
from fxmem._utils.units import dtype_name
from fxmem.cli import diagnose
from fxmem.cli.exit_status import Parser
from fxmem.config import QUANTIZATIONS, OptimizationMode
from fxmem.errors import InputError
from fxmem.parallel import Mesh

_MODELS = (
    "a torchvision or timm name, a Hugging Face id, a config.json or its folder, or file.py:factory; "
    "torchvision:, timm: or hf: in front says which"
)
_STATUS = "Exit status: 0 it fits, 3 it does not fit, 2 an error."
_FINE_TUNING = (
    "Each of these but --attention makes the step that of TRL's SFTTrainer, with its defaults, or for a "
    "model that is no causal language model that of transformers' Trainer. --trainer chooses another."
)


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,12}", text, re.ASCII) or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x,]\s*|\s+", text.lower().strip("()[], "))
    try:
        return tuple(map(_count, sizes))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 3x224x224") from None


def _share(text: str) -> float:
    if not re.fullmatch(r"0|0?\.\d+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 0.05")
    return float(text)


def _layers(text: str) -> str | list[str]:
    names = re.findall(r"[^\s,'\"\[\]]+", text)
    if not names:
        raise argparse.ArgumentTypeError(f"{text!r} names no layer, as q_proj,v_proj does")
    return names[0] if names == ["all-linear"] else names


def _mesh(text: str) -> tuple[Mesh, dict[str, str]]:
    """`Mesh`'s numbers, switches and schedule, and the dtypes of its `mp_policy`, which needs torch."""
    known = [
        f.name for f in dataclasses.fields(Mesh) if f.name not in ("tp_plan", "parallelize", "mp_policy")
    ]
    dtypes, words = ("param_dtype", "reduce_dtype"), {"": True, "true": True, "false": False}
    given: dict[str, Any] = {}
    try:
        for entry in re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", text)) or [""]:
            name, _, value = entry.partition("=")
            if (name := name.replace("-", "_")) not in (*known, *dtypes):
                raise InputError(f"{name!r} is none of {', '.join((*known, *dtypes))}")
            given[name] = int(value) if re.fullmatch("[0-9]{1,7}", value) else words.get(value.lower(), value)
        policy = {name: dtype_name(given.pop(name), name) for name in dtypes if name in given}
        return Mesh(**given), policy
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parser() -> argparse.ArgumentParser:
    root = Parser(prog="fxmem", description="Predict, draw and reduce the memory of a training step.")
    root.add_argument("--version", action="version", version=f"fxmem {fxmem.__version__}")
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = _STATUS) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, epilog=epilog)

    analyze = command("analyze", "predict a step's memory, and whether it fits")
    _add_step(analyze, "the report (.json, .txt, .html), heatmap (.svg, .png, .pdf, .dot) or trace (.pickle)")
    analyze.add_argument("--advice", action="store_true", help="simulate what would lower the peak")

    plan = command("plan", "find the cheapest way to meet a budget, or to fit a GPU")
    _add_step(plan, "the plan (.json), for fxmem.transform(model, plan=FILE)")
    _add_config(plan)

    fit = command("fit", "find the largest batch for a budget or a GPU")
    _add_step(fit, "the result (.json)")
    _add_config(fit)
    fit.add_argument("--effective-batch", type=_count, metavar="N", help="samples for each optimizer step")
    fit.add_argument("--transform", action="store_true", help="answer for the transformed model")
    fit.add_argument(
        "--vary", choices=("batch", "length", "size"), default="batch", help="what to make largest"
    )

    layouts = command("layouts", "list the parallel layouts that fit N GPUs, or find the fewest GPUs")
    _add_step(layouts, "the result (.json)")
    add = layouts.add_argument_group("the GPUs").add_argument
    add("--cards", "--gpus", type=_count, metavar="N", help="how many (default: the fewest that fit)")
    add("--gpus-per-machine", type=_count, default=8, metavar="N", help="(default: 8)")
    add("--peer-bandwidth", type=float, metavar="GB/s", help="of a GPU inside its machine, each way")
    add("--network-bandwidth", type=float, metavar="GB/s", help="of a GPU between machines, each way")
    add("--top", type=_count, metavar="N", help="how many to list (default: 8, or fewer for a deep model)")
    add(
        "--checkpointing",
        action=argparse.BooleanOptionalAction,
        help="also try layouts with every block checkpointed (default: if no other fits, or one is faster)",
    )

    diagnose.add_commands(commands)

    verify = command(
        "verify", "predict and measure a fixed suite on this machine's GPU, or else its CPU", epilog=None
    )
    verify.add_argument("words", nargs="*", metavar="WORD", help="run the cases whose names contain one")
    verify.add_argument("--device", help="cpu, cuda or cuda:N")
    verify.add_argument("-o", "--output", metavar="FILE", help="the JSON file (default: a new one here)")
    instead = verify.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="print the cases' names and run nothing")
    instead.add_argument("--check", metavar="FILE", help="predict the measurements of a file, with no GPU")
    return root


def _add_step(command: argparse.ArgumentParser, written: str) -> None:
    command.add_argument("model", metavar="MODEL", help=_MODELS)
    add = command.add_argument
    add("--budget", metavar="SIZE", help="the most that the peak may be, such as 8GiB")
    add("--json", action="store_true", help="print JSON")
    add("-o", "--output", action="append", default=[], metavar="FILE", help=f"write {written}; repeatable")

    add = command.add_argument_group("the batch").add_argument
    add(
        "--batch",
        "--batch-size",
        type=_count,
        metavar="N",
        help="samples in it (default: 1, or the trainer's)",
    )
    add("--length", type=_count, metavar="N", help="tokens in a sample (default: 512, or the trainer's)")
    add("--input-shape", type=_shape, metavar="SHAPE", help="of one sample, such as 3x224x224")

    group = command.add_argument_group("the step")
    add = group.add_argument
    add("--device", help="cpu, cuda, or a GPU such as T4 or 'RTX 4090' (default: cuda)")
    add("--dtype", help="of the weights, such as bf16 (default: the model's own)")
    add("--autocast", metavar="DTYPE", help="run forward and loss under autocast, or none")
    add("--optimizer", metavar="NAME", help="as in torch.optim or optim=, such as paged_adamw_8bit, or none")
    add("--accumulation", type=_count, metavar="N", help="micro-batches for each optimizer step")
    add("--drop-output", action="store_true", help="let go of the model's output before backward")
    add("--inference", action="store_true", help="eval mode and no gradients")
    add("--compile", action="store_true", help="under torch.compile")
    add("--compile-blocks", action="store_true", help="with each repeated block compiled; much quicker")
    add("--expandable-segments", action="store_true", help="simulate that setting of the allocator")
    add = group.add_mutually_exclusive_group().add_argument
    add("--ddp", type=_count, metavar="RANKS", help="one rank of DistributedDataParallel")
    add("--fsdp", type=_count, metavar="RANKS", help="one rank of fully_shard")
    add(
        "--mesh", type=_mesh, metavar="FIELDS", help="such as shard=4,tensor=8,loss_parallel,param_dtype=bf16"
    )
    add("--zero", type=_count, metavar="RANKS", help="one rank of DeepSpeed, with --deepspeed")
    add("--accelerate", metavar="YAML", help="one rank of what this config of Accelerate launches")
    group.add_argument("--deepspeed", metavar="CONFIG", help="a DeepSpeed config, or a stage: 1, 2 or 3")

    add = command.add_argument_group("fine-tuning a Hugging Face model", _FINE_TUNING).add_argument
    add("--lora", type=_count, metavar="RANK", help="train LoRA adapters alone")
    add("--lora-targets", type=_layers, metavar="NAMES", help="such as q_proj,v_proj (default: all-linear)")
    add("--lora-dropout", type=_share, metavar="P", help="such as 0.05 (default: 0)")
    add("--quantization", type=str.lower, choices=QUANTIZATIONS, help="of frozen weights, by bitsandbytes")
    switch = argparse.BooleanOptionalAction
    add("--gradient-checkpointing", "--activation-checkpointing", action=switch, help="recompute each layer")
    add("--liger", action="store_true", default=None, help="use Liger's kernels")
    add("--attention", metavar="NAME", help="sdpa, eager, flex_attention or flash_attention_2")
    add("--trainer", type=str.lower, choices=("trl", "transformers", "none"), help="whose loop it is")


def _add_config(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("what a plan may do").add_argument
    modes = [mode.value for mode in OptimizationMode]
    add("--mode", type=str.lower, choices=modes, help="what it may recompute (default: balanced)")
    add("--mixed-precision", action="store_true", help="insert casts")
    switch = argparse.BooleanOptionalAction
    add("--chunked-loss", action=switch, help="never hold all logits")
    add("--tiling", action=switch, help="run MLPs and norms a slice of the tokens at a time")
    add("--offload", action=switch, help="offload activations to the host")
