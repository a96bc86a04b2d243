"""How long fxmem's answers take on Llama 3 shapes, beside PyTorch's MemTracker and an earlier fxmem.

    python -m benchmarks.speed [--no-baseline] [--beside CHECKOUT] [--rounds N]

CHECKOUT is a folder with commit 459f16b, as `git worktree add CHECKOUT 459f16b` makes it.
Each row runs in a process of its own, so that its first call and its memory are those of a fresh script.
Times are CPU seconds and leave out imports and building the model. Exits with 1 if a target is missed.
"""

import argparse
import functools
import gc
import itertools
import multiprocessing
import operator
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from tabulate import tabulate

import fxmem
from benchmarks.workloads import MIB, llama3_shape

DEVICES = ("cuda", "cpu")
REPEATS = 3
EARLIER = ", earlier fxmem"
SIZES = ("8B", "405B")
LEAST_SPEEDUP, LEAST_GAIN, MOST_MEMORY, MOST_GROWTH = 100, 3, 300 * MIB, 2
QUESTIONS = {  # each with its least gain over the earlier fxmem
    "plan": (lambda *given: fxmem.plan(*given, device="cuda"), 5),
    "fit": (lambda *given: fxmem.fit(*given, device="H200").batch_size, 5),
    "advice": (lambda *given: fxmem.analyze(*given, device="A100-40GB").advice, 10),
}


def peak_resident_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_bytes():
    pages = Path("/proc/self/statm")
    return (
        int(pages.read_text().split()[1]) * resource.getpagesize()
        if pages.exists()
        else peak_resident_bytes()
    )


def timed(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def profile(function, repeats):
    """Return the first call's time, the median of later ones, and the memory that all of them added."""
    _ = fxmem.analyze  # the package imports most of itself when it is first used
    gc.collect()
    before = resident_bytes()
    first, *later = (timed(function) for _ in range(1 + repeats))
    return first, statistics.median(later) if later else None, peak_resident_bytes() - before


def read_report(model, inputs, device):
    # Reading these makes the report do the work that it would otherwise put off.
    report = fxmem.analyze(model, inputs, device=device)
    return report.peak_bytes, report.breakdown, report.upper_bound_bytes, report.fits


def analyze_llama(size, device):
    case = llama3_shape(size)
    return profile(functools.partial(read_report, case.model, case.inputs, device), REPEATS)


def analyze_linear(device):
    return profile(functools.partial(read_report, torch.nn.Linear(8, 8), torch.randn(4, 8), device), 50)


def track_llama(size):
    """Two steps of the same loop on fake tensors: the second is the first with optimizer state."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    outline = llama3_shape(size)
    with FakeTensorMode():
        torch.set_default_dtype(torch.bfloat16)  # `Module.to` fails on fake parameters
        model = type(outline.model)(outline.model.config)
        torch.set_default_dtype(torch.float32)
        inputs = {name: torch.zeros(ids.shape, dtype=ids.dtype) for name, ids in outline.inputs.items()}
        optimizer = torch.optim.AdamW(model.parameters())

        def track():
            tracker = MemTracker()
            tracker.track_external(model, optimizer, *inputs.values())
            with tracker:
                for _ in range(2):
                    output = model(**inputs)
                    output.loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    tracker.reset_mod_stats()
            return tracker.get_tracker_snapshot("peak")

        return profile(track, 0)


def answer(question):
    case = llama3_shape("8B")
    return profile(functools.partial(QUESTIONS[question][0], case.model, case.inputs), 0)


def command_seconds(*words):
    """Return the median time of a whole Python process."""

    def once():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, *words], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])

    return statistics.median(once() for _ in range(REPEATS))


def in_own_process(function, *args, checkout=None):
    """With a `checkout` the process imports the fxmem that is there, and still these benchmarks."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sys, "path", [folder, *sys.path]):
        if checkout:
            Path(folder, "fxmem").symlink_to((checkout / "fxmem").resolve(strict=True))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(function, args)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-baseline", action="store_true", help="skip MemTracker, which takes minutes")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="time the fxmem in this folder too")
    parser.add_argument("--rounds", type=int, default=3, help="of all rows in turn; the fastest run counts")
    options = parser.parse_args()
    if options.beside and not (options.beside / "fxmem").is_dir():
        parser.error(f"{options.beside} holds no fxmem.")
    os.environ["FXMEM_PROCESSES"] = "1"  # the clock would miss what workers spend
    jobs = {}
    for device in DEVICES:
        jobs |= {(f"analyze, {size}", device): (analyze_llama, size, device) for size in SIZES}
        jobs["analyze, one small layer", device] = analyze_linear, device
    jobs |= {(f"{question}, 8B", "cuda"): (answer, question) for question in QUESTIONS}
    rows, checks = {}, []

    def run(name, device, function, *args, checkout=None):
        figures, key = in_own_process(function, *args, checkout=checkout), (name, device)
        rows[key] = min(rows.get(key, figures), figures, key=operator.itemgetter(0))
        print(name, device, figures[0], file=sys.stderr)

    def faster(name, before, now, least):
        checks.append([f"{name} (at least {least})", before / now, before / now >= least])

    if not options.no_baseline:
        run("MemTracker, 8B", "cpu", track_llama, "8B")
    for _, ((name, device), job) in itertools.product(range(options.rounds), jobs.items()):
        run(name, device, *job)
        if options.beside and name.endswith("8B"):
            run(name + EARLIER, device, *job, checkout=options.beside)

    for device in DEVICES:
        small, large = (rows[f"analyze, {size}", device] for size in SIZES)
        checks.append([f"{device}: MiB added by the 8B", small[2] / MIB, small[2] < MOST_MEMORY])
        for index, call in enumerate(("first", "repeated")):
            growth = large[index] / small[index]
            checks.append([f"{device}, {call} call: 405B over 8B", growth, growth <= MOST_GROWTH])
            if baseline := rows.get(("MemTracker, 8B", "cpu")):
                faster(f"{device}, {call} call: MemTracker over it", baseline[0], small[index], LEAST_SPEEDUP)
    for (name, device), now in rows.items():
        if earlier := rows.get((name + EARLIER, device)):
            least = QUESTIONS.get(name.partition(",")[0], (None, LEAST_GAIN))[1]
            faster(f"{device}, {name}: earlier over now", earlier[0], now[0], least)
    starts = command_seconds("-c", "import torch"), command_seconds("-m", "fxmem", "--help")
    faster("`import torch`, {:.2f} s, over `fxmem --help`, {:.2f} s".format(*starts), *starts, 10)

    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}\n")
    headers = ["", "Target", "First call (s)", "Repeated (s)", "Added memory (MiB)"]
    print(
        tabulate(
            [[*key, *row[:2], row[2] // MIB] for key, row in rows.items()], headers, "github", floatfmt=".2f"
        )
    )
    print()
    verdicts = [[name, figure, "yes" if met else "NO"] for name, figure, met in checks]
    print(tabulate(verdicts, ["Target", "Measured", "Met"], "github", floatfmt=".1f"))
    return int(not all(met for *_, met in checks))


if __name__ == "__main__":
    sys.exit(main())
