"""Run the suite on the device that is present, or predict a saved run again."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import importlib.metadata
import platform
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fxmem import api
from fxmem._utils.units import format_bytes
from fxmem.cli.verify.results import Result, Run
from fxmem.cli.verify.steps import default_settings, describe, make_plan, prepare
from fxmem.cli.verify.suite import CASES, Case
from fxmem.cli.verify.worker import Worker
from fxmem.devices.catalogue import Card, resolve_device
from fxmem.errors import InputError

RUN_SECONDS, CASE_SECONDS = 450, 120

# Not the UUID or the bus address: files get published.
_CARD_PROPERTIES = ("max_threads_per_multi_processor", "shared_memory_per_multiprocessor", "L2_cache_size")


def start(device: str | None = None) -> Run:
    """Return a run with no results yet, on "cpu", "cuda" or "cuda:N". The default is the GPU, if any."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device.strip().lower()
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise InputError(f"The suite really runs, so the device is cpu, cuda or cuda:N, not {device!r}.")
    now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    if name == "cpu":
        machine = {
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
        }
        return Run(name, None, machine, _versions(on_card=False), now)
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise InputError(f"torch {torch.__version__} finds no NVIDIA GPU. --device cpu runs the CPU suite.")
    index = int(name.partition(":")[2] or 0)
    card = resolve_device(f"cuda:{index}")
    reported = torch.cuda.get_device_properties(index)
    properties = {key: getattr(reported, key, None) for key in _CARD_PROPERTIES}
    return Run(f"cuda:{index}", card, properties, _versions(on_card=True), now)


def _versions(on_card: bool) -> dict[str, Any]:
    versions: dict[str, Any] = {
        "fxmem": None,  # in a checkout that is not installed
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["fxmem"] = importlib.metadata.version("fxmem")
    if on_card:
        versions |= {"cuda": torch.version.cuda, "cudnn": None}
        with contextlib.suppress(RuntimeError):  # a mismatched cuDNN, which its cases will report
            versions["cudnn"] = torch.backends.cudnn.version()
    return versions


def verify(run: Run, cases: Iterable[Case], seconds: float = RUN_SECONDS) -> Iterator[Result]:
    """Predict and measure each case, add its result to `run`, and yield it."""
    deadline = time.monotonic() + seconds
    with default_settings(), contextlib.closing(Worker(run.device)) as worker:
        for case in cases:
            result = Result(case.name, skipped=case.obstacle(run.card))
            if not result.skipped:
                _run_case(result, run.card, worker, deadline)
            run.results.append(result)
            yield result


def _run_case(result: Result, card: Card | None, worker: Worker, deadline: float) -> None:
    if time.monotonic() >= deadline:
        result.error = "not run: the suite's time was used up"
        return
    try:
        result.plan = make_plan(CASES[result.name], card)
    except Exception as error:
        result.error = f"planning: {describe(error)}"
        return
    # A measurement is kept even if the prediction fails: it is the part that needs the GPU.
    worker.submit(result.name, result.plan)
    predict(result, card)
    answer = worker.answer(min(CASE_SECONDS, max(1, deadline - time.monotonic())))
    free = answer.pop("free_bytes", None)
    if free is not None and free < max(result.reserved_bytes or 0, result.upper_bound_bytes or 0):
        answer = {"skipped": f"needs more than the {format_bytes(free)} that is free on the GPU"}
    vars(result).update(answer)


def predict(result: Result, card: Card | None) -> None:
    """Fill in the predicted figures of `result`, or its error."""
    try:
        model, batch, step = prepare(CASES[result.name], result.plan, on_card=card is not None)
        report = api.analyze(model, batch, device=card or "cpu", **step)
        result.peak_bytes, result.upper_bound_bytes = report.peak_bytes, report.upper_bound_bytes
        result.reserved_bytes = report.reserved_bytes if card else None
    except Exception as error:
        result.error = f"predicting: {describe(error)}"


def recheck(run: Run) -> Iterator[Result]:
    """Replace each prediction of a saved run by the present one, and yield its result. It needs no GPU."""
    with default_settings():
        for index, saved in enumerate(run.results):
            result = dataclasses.replace(
                saved, peak_bytes=None, upper_bound_bytes=None, reserved_bytes=None, error=None
            )
            if saved.measured_peak_bytes is None:
                result.skipped = saved.skipped or f"not measured ({saved.error})"
            else:
                predict(result, run.card)
            run.results[index] = result
            yield result
