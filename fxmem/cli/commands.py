"""`fxmem analyze`, `fxmem plan` and `fxmem fit`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fxmem import api
from fxmem._utils import display
from fxmem._utils.units import format_bytes
from fxmem.budgets import parse_budget
from fxmem.capture.models import resolve
from fxmem.capture.models.example import Example, Sizes
from fxmem.cli.exit_status import Status, tell, writable
from fxmem.config import Config, OptimizationMode
from fxmem.devices.catalogue import resolve_device
from fxmem.errors import InputError
from fxmem.parallel import DDP, FSDP
from fxmem.report import Report
from fxmem.step import StepOptions


@dataclass(frozen=True)
class _Answer:
    result: Any  # it displays itself, and has `to_dict`
    shortfall: str | None = None  # why it does not fit
    advice: Any = None

    def as_text(self) -> str:
        return f"{self.result}\n" if self.advice is None else f"{self.result}\n\n{self.advice}\n"

    def as_json(self) -> str:
        advice = {} if self.advice is None else {"advice": self.advice.to_dict()}
        return f"{json.dumps(self.result.to_dict() | advice, indent=1)}\n"


def main(options: argparse.Namespace) -> Status:
    flags = _step_flags(options)
    files = _checked_early(options, flags)
    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints is no part of the result
        subject = resolve.load(options.model, Sizes(options.batch, options.length, options.input_shape))
        if options.inference and subject.inference_input is not None:
            subject = Example(subject.model, subject.inference_input, notes=subject.notes)
        step = subject.step | flags
        for line in (_headline(subject, StepOptions.parse(**step)), *subject.notes):
            tell(line)
        answer = {"analyze": _analyze, "plan": _plan, "fit": _fit}[options.command](subject, step, options)
    for file in files:
        if file.suffix.lower() == ".json":
            display.write_file(file, answer.as_json().encode())
        else:
            answer.result.save(file)
    text, encoding = answer.as_json() if options.json else answer.as_text(), sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    if answer.shortfall:
        tell(answer.shortfall)
        return Status.DOES_NOT_FIT
    return Status.DONE


def _step_flags(options: argparse.Namespace) -> dict[str, Any]:
    names = ("device", "dtype", "autocast", "optimizer", "accumulation")
    step = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    if step.get("optimizer", "").lower() == "none":
        step["optimizer"] = None
    if options.inference:
        step["training"] = False
    if options.expandable_segments:
        step["expandable_segments"] = True
    if options.ddp or options.fsdp:
        step["parallel"] = DDP(options.ddp) if options.ddp else FSDP(options.fsdp)
    return step


def _checked_early(options: argparse.Namespace, flags: dict[str, Any]) -> list[Path]:
    """Refuse what is wrong with the flags before the model is built, and return the files to write."""
    StepOptions.parse(**flags)
    resolve_device(flags.get("device", "cpu"))
    if (
        options.budget is not None
        and not parse_budget(options.budget).nbytes
        and options.command == "analyze"
    ):
        raise InputError("analyze takes a budget in bytes, such as 8GiB.")
    files = [writable(display.as_path(name)) for name in options.output]
    source = display.as_path(options.model)
    for file in files:
        if options.command != "analyze" and file.suffix.lower() != ".json":
            raise InputError(f"{options.command} writes JSON. End {str(file)!r} in .json.")
        for config in (source, source / "config.json"):
            if file.exists() and os.path.exists(config) and file.samefile(config):
                raise InputError(f"Cannot write {str(file)!r}: it is the model's config.")
    return files


def _analyze(subject: Example, step: dict[str, Any], options: argparse.Namespace) -> _Answer:
    report = api.analyze(subject.model, subject.example_input, **step)
    shortfall = _shortfall(report, options.budget, device_named="device" in step)
    return _Answer(report, shortfall, report.advice if options.advice else None)


def _shortfall(report: Report, budget: str | None, device_named: bool) -> str | None:
    limit = None if budget is None else parse_budget(budget).nbytes
    if limit is not None and report.peak_bytes > limit:
        return f"The peak, {format_bytes(report.peak_bytes)}, is over the budget, {format_bytes(limit)}."
    if not report.fits and (device_named or limit is None):
        return f"The step does not fit the {report.to_dict()['device']['name']}."
    return None


def _plan(subject: Example, step: dict[str, Any], options: argparse.Namespace) -> _Answer:
    keywords = {"budget": options.budget, "config": _config(options), **step}
    return _Answer(api.plan(subject.model, subject.example_input, **keywords))


def _fit(subject: Example, step: dict[str, Any], options: argparse.Namespace) -> _Answer:
    config = _config(options)
    transforms = options.transform or options.mode or config != Config()
    keywords = {"budget": options.budget, "config": config if transforms else None, **step}
    wanted = {"effective_batch": options.effective_batch, "vary": options.vary}
    return _Answer(api.fit(subject.model, subject.example_input, **wanted, **keywords))


def _config(options: argparse.Namespace) -> Config:
    return Config(
        mode=OptimizationMode(options.mode or OptimizationMode.BALANCED),
        use_mixed_precision=options.mixed_precision,
        use_chunked_loss=options.chunked_loss,
        use_offloading=options.offload,
    )


def _headline(subject: Example, options: StepOptions) -> str:
    """Say what was built, since the defaults that went into it are not on the command line."""
    counts: Counter[torch.dtype] = Counter()
    for parameter in subject.model.parameters():
        counts[parameter.dtype] += parameter.numel()
    dtypes = [options.dtype] if options.dtype else list(counts)
    names = " and ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
    weights = f"{counts.total():,} parameters{f' in {names}' if names else ''}"
    return "; ".join([f"{type(subject.model).__name__}, {weights}", *_shapes(subject.example_input)])


def _shapes(example_input: Any) -> Iterator[str]:
    if isinstance(example_input, Mapping):
        named = list(example_input.items())
    else:
        named = [("input", x) for x in (example_input if type(example_input) is tuple else [example_input])]
    for name, value in named:
        if isinstance(value, torch.Tensor):
            yield f"{name} {'x'.join(map(str, value.shape))}"
