"""Measure in another process, since a failed CUDA kernel spoils its process for all that follows."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import signal
from typing import Any

import torch

from fxmem import api
from fxmem.cli.verify.steps import describe, prepare
from fxmem.cli.verify.suite import CASES

Answer = dict[str, Any]  # fields of a Result, or "free_bytes" beside an error for want of memory

_NO_ATTENTION_KERNEL = "No available kernel"  # how scaled_dot_product_attention refuses


class Worker:
    """A process that measures one case at a time, and is replaced after any error."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._process: Any = None
        self._pipe: Any = None

    def submit(self, name: str, plan: dict[str, Any] | None) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._pipe, theirs = context.Pipe()
            arguments = (theirs, self._device, torch.get_num_threads())
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self._process = process
            theirs.close()
        with contextlib.suppress(OSError):  # `answer` tells of a process that has died
            self._pipe.send((name, plan))

    def answer(self, seconds: float) -> Answer:
        try:
            if self._pipe.poll(seconds):
                answer = self._pipe.recv()
            else:
                answer = {"error": f"measuring took more than {seconds:.0f} s"}
        except (EOFError, OSError):
            self._process.join(5)
            answer = {"error": f"the measuring process ended with code {self._process.exitcode}"}
        if "error" in answer:
            self.close()
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Any, device: str, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    torch.set_num_threads(threads)  # the CPU's kernels take scratch space for each thread
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            name, plan = pipe.recv()
            try:
                answer = _measure(name, plan, device)
            except Exception as error:
                answer = {"error": f"measuring: {describe(error)}"}
            pipe.send(answer)


def _measure(name: str, plan: dict[str, Any] | None, device: str) -> Answer:
    model, batch, step = prepare(CASES[name], plan, on_card=device != "cpu")
    if device == "cpu":
        return {"measured_peak_bytes": api.measure(model, batch, device=device, **step).peak_bytes}
    torch.cuda.set_device(device)
    gc.collect()
    torch.cuda.empty_cache()
    available = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    try:
        measured = api.measure(model, batch, device=device, **step)
    except torch.OutOfMemoryError:
        return {"error": "measuring: out of memory", "free_bytes": available}
    except RuntimeError as error:
        if _NO_ATTENTION_KERNEL not in str(error):
            raise
        return {"skipped": "this torch cannot run that attention kernel on this GPU"}
    free, total = torch.cuda.mem_get_info()
    return {
        "measured_peak_bytes": measured.peak_bytes,
        "measured_reserved_bytes": measured.reserved_bytes,
        "outside_allocator_bytes": total - free - torch.cuda.memory_reserved(),
    }
