"""Install fxmem in a virtual environment inside this checkout, then run one job there.

python scripts/run.py quickstart          analyse, draw, transform and train a MobileNetV2
python scripts/run.py tests [ARGUMENT]    run the tests and the CUDA lane; arguments go to pytest
python scripts/run.py torch-2.13          run those that need no optional library, on an older torch
python scripts/run.py torch-2.11
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = ["-m", "pytest", "--numprocesses", "2", "--dist", "loadfile"]
CONSTRAINTS = Path("scripts", "constraints.txt")
NO_TESTS = 5  # pytest's exit status

# The environment, what pip installs in it, and what Python then runs.
JOBS = {
    "quickstart": (".venv", [".[viz]", "torchvision"], ["examples/quickstart.py"]),
    "tests": (".venv", [".[dev]"], PYTEST),
    "torch-2.13": (".venv-2.13", [".[test]", "torch==2.13.0"], PYTEST),
    "torch-2.11": (".venv-2.11", [".[test]", "torch==2.11.0"], PYTEST),
}


def python_of(environment):
    return str(environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def find_pip(environment):
    """Make the environment if there is none, and return the command that installs in it."""
    python = python_of(environment)
    own = [python, "-m", "pip"]
    if not succeeds(python, "-c", ""):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", str(environment)], check=True)
    if succeeds(*own, "--version") or succeeds(python, "-m", "ensurepip"):
        return own
    return [sys.executable, "-m", "pip", "--python", python]  # Debian ships Python without ensurepip


def install(job):
    """Install what `job` needs, unless that was done for these requirements in this place."""
    environment, requirements = ROOT / JOBS[job][0], JOBS[job][1]
    files = [(ROOT / name).read_bytes() for name in ("pyproject.toml", CONSTRAINTS)]
    wanted = hashlib.sha256(repr((str(ROOT), requirements, files)).encode())
    stamp = environment / f"installed-{job}"
    is_current = stamp.is_file() and stamp.read_text() == wanted.hexdigest()
    if is_current and succeeds(python_of(environment), "-c", ""):
        return
    print(f"Installing into {environment}. The first time, torch can take several GB.", flush=True)
    arguments = ["install", "--disable-pip-version-check", "--constraint", str(CONSTRAINTS), "--editable"]
    subprocess.run([*find_pip(environment), *arguments, *requirements], cwd=ROOT, check=True)
    stamp.write_text(wanted.hexdigest())


def start(job, arguments, **options):
    environment, _, command = JOBS[job]
    # The tests start many processes, and each would compile the package anew.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [python_of(ROOT / environment), *command, *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=variables, **options)


def run_both_lanes(arguments):
    """Run the tests as this machine is, and beside them those of CUDA on devices backed by host memory."""
    ask = [
        python_of(ROOT / JOBS["tests"][0]),
        "-c",
        "from tests import host_cuda; print(host_cuda.obstacle() or '')",
    ]
    if obstacle := subprocess.check_output(ask, cwd=ROOT, text=True).strip():
        if os.environ.get("CI") == "true":
            return obstacle
        print(f"Skipped: {obstacle}")
        return start("tests", arguments).wait()
    with tempfile.TemporaryFile() as output:
        alone = ["--host-cuda", "--numprocesses", "0", "-p", "no:cacheprovider", *arguments]
        with start("tests", alone, stdout=output, stderr=subprocess.STDOUT) as lane:
            statuses = [start("tests", arguments).wait(), lane.wait()]
        output.seek(0)
        sys.stdout.buffer.write(output.read())
    # The arguments may select tests of one lane alone.
    ran = [status for status in statuses if status != NO_TESTS]
    return max(ran, key=abs, default=NO_TESTS)


def main(arguments):
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if not arguments or arguments[0] not in JOBS:
        return __doc__
    if sys.version_info < (3, 10):  # noqa: UP036 - pip has not checked it yet
        return "fxmem needs Python 3.10 or newer."
    job, *rest = arguments
    try:
        install(job)
        return run_both_lanes(rest) if job == "tests" else start(job, rest).wait()
    except (subprocess.CalledProcessError, OSError) as error:
        return f"The set-up failed: {error}"
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
