"""Run a trial in another process, so that a crash or a hang costs one row."""

import gc
import importlib.metadata
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings

import torch

import fxmem
from benchmarks.zoo import catalogue
from benchmarks.zoo.trial import trial


def _setup(libraries, device):
    names = dict.fromkeys(("torch", *libraries))
    versions = ", ".join(f"{name} {importlib.metadata.version(name).split('+')[0]}" for name in names)
    if device == "cpu":
        return f"{versions} on one {torch.backends.cpu.get_cpu_capability()} thread"
    return f"{versions} on {device} ({torch.cuda.get_device_name(device)})"


def _serve(pipe, libraries, device, offload):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True  # or two plain runs would differ
    models = catalogue.models(libraries)
    gc.freeze()
    while True:
        name, start = pipe.recv(), time.process_time()
        try:
            pipe.send({"setup": _setup(libraries, device)})
            for findings in trial(models[name], device, offload):
                pipe.send({**findings, "seconds": time.process_time() - start})
        except Exception as error:
            traceback.print_exc()
            text = f"{type(error).__name__}: {str(error).partition(os.linesep)[0]}"
            is_clear = isinstance(error, fxmem.FxmemError)
            pipe.send({"error": text, "clear": is_clear, "seconds": time.process_time() - start})


class Sweep:
    """On the CPU each trial gets a fork, which need not import the libraries again.

    CUDA does not survive a fork, so there one new process serves until a trial fails.
    """

    def __init__(self, libraries, device, offload, timeout):
        self._libraries, self._device, self._offload, self._timeout = libraries, device, offload, timeout
        self._child = self._pipe = None

    def run(self, name):
        """Return the findings of a trial."""
        if self._child is None:
            self._start()
        row, deadline = {"stage": "start", "seconds": 0.0, "setup": ""}, time.monotonic() + self._timeout
        cause = f"no result after {self._timeout:g} s"
        try:
            self._pipe.send(name)
            while row["stage"] != "done" and "error" not in row:
                if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                    break
                row |= self._pipe.recv()
        except (EOFError, ConnectionError):
            self._child.join()
            code = self._child.exitcode
            cause = f"the process ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}"
        finally:
            if row["stage"] != "done" or self._device == "cpu":
                self.close()
        return row if row["stage"] == "done" else {"error": cause, "clear": False, **row}

    def _start(self):
        torch.set_num_threads(1)
        gc.freeze()  # or each of the child's collections would walk, and copy, all those libraries' objects
        sys.stdout.flush()
        context = multiprocessing.get_context("fork" if self._device == "cpu" else "spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(
            target=_serve, args=(theirs, self._libraries, self._device, self._offload)
        )
        self._child.start()
        theirs.close()

    def close(self):
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None
