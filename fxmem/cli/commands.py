"""`fxmem analyze`, `fxmem plan`, `fxmem fit` and `fxmem layouts`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import json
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
from fxmem.analysis.communication import Cluster
from fxmem.budgets import parse_budget
from fxmem.capture.models import resolve
from fxmem.capture.models.build import base_of
from fxmem.capture.models.example import Example, Sizes
from fxmem.cli import fine_tune
from fxmem.cli.exit_status import Status, show, tell
from fxmem.config import Config, OptimizationMode
from fxmem.devices.catalogue import resolve_device
from fxmem.parallel import DDP, FSDP, Mesh, ZeRO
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


def main(options: argparse.Namespace, files: list[Path]) -> Status:
    flags = _step_flags(options)
    StepOptions.parse(**flags | {"parallel": None})  # refuse what is wrong before the model is built
    resolve_device(flags.get("device", "cpu"))
    # What the user's code prints is no part of the result.
    with (
        contextlib.redirect_stdout(sys.stderr),
        fine_tune.quiet(options),
        _loaded(options, flags) as (target, subject),
    ):
        for line in (_headline(subject), *subject.notes):
            tell(line)
        run = {"analyze": _analyze, "plan": _plan, "fit": _fit, "layouts": _layouts}[options.command]
        answer = run((target, subject.example_input), subject.step, options)
    for file in files:
        if file.suffix.lower() == ".json":
            display.write_file(file, answer.as_json().encode())
        else:
            answer.result.save(file)
    show(answer.as_json() if options.json else answer.as_text())
    if answer.shortfall:
        tell(answer.shortfall)
        return Status.DOES_NOT_FIT
    return Status.DONE


@contextlib.contextmanager
def _loaded(options: argparse.Namespace, flags: dict[str, Any]) -> Iterator[tuple[Any, Example]]:
    """Yield the model or its trainer, and the example with all of the step's keywords."""
    sizes, building = Sizes(options.batch, options.length, options.input_shape), fine_tune.building(options)
    subject = resolve.load(options.model, sizes, fine_tune.first_flag(options), **building)
    if options.inference and subject.inference_input is not None:
        subject = Example(subject.model, subject.inference_input, notes=subject.notes)
    step = {name: value for name, value in (subject.step | flags).items() if name not in building}
    subject = dataclasses.replace(subject, step=step)
    if fine_tune.wants_a_trainer(options):
        with fine_tune.trainer_for(subject, options) as made:
            yield made
    else:
        fine_tune.prepare_for_a_loop(subject.model, options)
        yield subject.model, subject


def _step_flags(options: argparse.Namespace) -> dict[str, Any]:
    names = ("device", "dtype", "autocast", "optimizer", "accumulation")
    step = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    step |= {name: None for name in ("optimizer", "autocast") if step.get(name, "").lower() == "none"}
    if options.drop_output:
        step["keep_output"] = False
    if options.inference:
        step["training"] = False
    if options.compile or options.compile_blocks:
        step["compile"] = {"blocks": True} if options.compile_blocks else True
    if options.expandable_segments:
        step["expandable_segments"] = True
    if options.mesh:
        step["parallel"] = _with_policy(*options.mesh)
    if options.ddp or options.fsdp:
        step["parallel"] = DDP(options.ddp) if options.ddp else FSDP(options.fsdp)
    if options.zero:
        is_stage = options.deepspeed.isdecimal()
        step["parallel"] = ZeRO(
            options.zero, *((int(options.deepspeed),) if is_stage else (None, options.deepspeed))
        )
    if options.accelerate:
        step["parallel"] = options.accelerate
    return step


def _with_policy(mesh: Mesh, dtypes: Mapping[str, str]) -> Mesh:
    if not dtypes:
        return mesh
    policy = importlib.import_module("torch.distributed.fsdp").MixedPrecisionPolicy
    return dataclasses.replace(mesh, mp_policy=policy(**{key: getattr(torch, dtypes[key]) for key in dtypes}))


def _analyze(given: tuple[Any, Any], step: dict[str, Any], options: argparse.Namespace) -> _Answer:
    report = api.analyze(*given, **step)
    advice = report.advice if options.advice else None  # first: the report grows as it is read
    return _Answer(report, _shortfall(report, advice, options.budget, "device" in step), advice)


def _shortfall(report: Report, advice: Any, budget: str | None, device_named: bool) -> str | None:
    limit = None if budget is None else parse_budget(budget).nbytes
    part = report.binding_part
    if limit is not None and (peak := report.run_peaks[part]) > limit:
        whose = "The peak" if part == "step" else f"The {part}'s peak"
        text = f"{whose}, {format_bytes(peak)}, is over the budget, {format_bytes(limit)}."
        if advice is None or part != "step":
            return text
        first = next((rank for rank, item in enumerate(advice, 1) if item.peak_bytes <= limit), None)
        return f"{text} {f'Suggestion {first}' if first else 'No suggestion alone'} meets it."
    if not report.fits and (device_named or limit is None):
        return f"The {part} {report.verdict} the {report.to_dict()['device']['name']}."
    return None


def _plan(given: tuple[Any, Any], step: dict[str, Any], options: argparse.Namespace) -> _Answer:
    keywords = {"budget": options.budget, "config": _config(options), **step}
    return _Answer(api.plan(*given, **keywords))


def _fit(given: tuple[Any, Any], step: dict[str, Any], options: argparse.Namespace) -> _Answer:
    config = _config(options)
    transforms = options.transform or options.mode or config != Config()
    keywords = {"budget": options.budget, "config": config if transforms else None, **step}
    wanted = {"effective_batch": options.effective_batch, "vary": options.vary}
    model, batch = given
    return _Answer(api.fit(model, batch, **wanted, **keywords))


def _layouts(given: tuple[Any, Any], step: dict[str, Any], options: argparse.Namespace) -> _Answer:
    peer, network = (rate and rate * 1e9 for rate in (options.peer_bandwidth, options.network_bandwidth))
    cluster = Cluster(
        gpus_per_machine=options.gpus_per_machine, peer_bandwidth=peer, network_bandwidth=network
    )
    wanted = {name: getattr(options, name) for name in ("cards", "budget", "checkpointing", "top")}
    model, batch = given
    found = api.layouts(model, batch, cluster=cluster, **wanted, **step)
    return _Answer(found, None if found else f"{found.title}.")


def _config(options: argparse.Namespace) -> Config:
    return Config(
        mode=OptimizationMode(options.mode or OptimizationMode.BALANCED),
        use_mixed_precision=options.mixed_precision,
        use_chunked_loss=options.chunked_loss,
        use_tiling=options.tiling,
        use_offloading=options.offload,
    )


def _headline(subject: Example) -> str:
    """Say what was built, since the defaults that went into it are not on the command line."""
    options = StepOptions.parse(**subject.step | {"parallel": None})
    counts: Counter[str] = Counter()
    for parameter in subject.model.parameters():
        state = getattr(parameter, "quant_state", None)  # two 4-bit weights are stored in a byte
        dtype = str(options.dtype or parameter.dtype).removeprefix("torch.")
        counts[state.quant_type if state else dtype] += (state.shape if state else parameter).numel()
    names = " and ".join(counts)
    weights = f"{counts.total():,} parameters{f' in {names}' if names else ''}"
    return "; ".join([f"{type(base_of(subject.model)).__name__}, {weights}", *_shapes(subject.example_input)])


def _shapes(example_input: Any) -> Iterator[str]:
    if isinstance(example_input, Mapping):
        named = list(example_input.items())
    else:
        named = [("input", x) for x in (example_input if type(example_input) is tuple else [example_input])]
    for name, value in named:
        if isinstance(value, torch.Tensor):
            yield f"{name} {'x'.join(map(str, value.shape))}"
