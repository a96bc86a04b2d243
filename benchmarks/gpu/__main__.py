"""Run all that needs a GPU, the most valuable first, before a deadline. It exits with 1 unless all pass.

python -m benchmarks.gpu [FOLDER]     # from the root of a checkout; fxmem need not be installed

Each job writes its log as it goes, and is stopped when its share of the time is used up. What it does not
use goes to the later ones. `summary.txt` says how each ended, and `verify.json` is the file for tests/data.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 5  # after an interrupt, in which pytest prints the failures that it has


class Job(NamedTuple):
    name: str
    arguments: list[str]  # of Python


def stages(folder, scratch):
    """Return each stage's weight, and its jobs, which run side by side. Timing needs the GPU to itself."""
    zoo = ["-m", "benchmarks.zoo", "--sample", "--device", "cuda", "--timeout", "60", "--results", scratch]
    tests = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    tests += ["-m", "(cuda or gpus) and not host_cuda"]
    training = ["tests/analysis", "tests/planning", "tests/training"]
    return [
        (
            4,
            [
                Job(
                    "verify",
                    ["-m", "fxmem", "verify", "--device", "cuda", "--output", f"{folder}/verify.json"],
                )
            ],
        ),
        (
            4,
            [
                Job("tests", [*tests, *(f"--ignore={path}" for path in training), "tests"]),
                Job("tests-training", [*tests, *training]),
                Job("zoo", zoo),
                Job("zoo-offload", [*zoo, "--offload"]),
            ],
        ),
        (2, [Job("plans", ["-m", "benchmarks.gpu.plans"])]),
    ]


def start(job, folder):
    paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    with open(folder / f"{job.name}.log", "w") as log:
        return subprocess.Popen(
            [sys.executable, *job.arguments],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its own children can be stopped with it
        )


def wait(processes, deadline):
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def run_stage(jobs, folder, deadline):
    """Return how each job ended. Nothing that they started outlives the deadline."""
    processes = [start(job, folder) for job in jobs]
    try:
        wait(processes, deadline - GRACE_SECONDS)
        codes = [process.poll() for process in processes]
        for process in processes:
            process.send_signal(signal.SIGINT)
        wait(processes, deadline)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        wait(processes, deadline + 1)
    return [{None: "stopped at its deadline", 0: "passed"}.get(c, f"failed with status {c}") for c in codes]


def run(plan, folder, seconds):
    """Run the stages of `plan`, and say whether every job passed."""
    end, outcomes = time.monotonic() + seconds, []
    with open(folder / "summary.txt", "w") as summary:
        for index, (weight, jobs) in enumerate(plan):
            begun = time.monotonic()
            share = weight / sum(later for later, _ in plan[index:])
            outcomes += (found := run_stage(jobs, folder, begun + share * (end - begun)))
            for job, outcome in zip(jobs, found, strict=True):
                for file in (summary, sys.stdout):
                    print(f"{job.name}: {outcome} ({time.monotonic() - begun:.0f} s)", file=file, flush=True)
    return set(outcomes) == {"passed"}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(time.strftime("build/gpu-%Y%m%dT%H%M%S"))
    )
    parser.add_argument("--seconds", type=int, default=465, help="for everything")
    arguments = parser.parse_args()
    if arguments.seconds < 10 * GRACE_SECONDS:
        parser.error(f"--seconds must be {10 * GRACE_SECONDS} or more")
    folder = arguments.folder.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            parser.error(f"{folder} is not empty, and an earlier run's results would be lost")
    except OSError as error:
        parser.error(str(error))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Writing to {folder}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if run(stages(folder, scratch), folder, arguments.seconds) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
