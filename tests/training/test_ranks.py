"""Two real gloo processes on loopback. One launch runs all of `cases.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.training import rank_cases

ROOT = Path(__file__).parents[2]
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d"
TORCHRUN += " --rdzv-endpoint 127.0.0.1:0 --rdzv-conf is_host=1"


@pytest.mark.skipif(not dist.is_available() or sys.platform == "win32", reason="needs gloo on loopback")
def test_every_case_passes_on_both_ranks(tmp_path):
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, *TORCHRUN.split(), rank_cases.__file__, str(tmp_path)]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launch:
        try:
            output, _ = launch.communicate(timeout=4 * rank_cases.SECONDS)
        finally:
            launch.terminate()  # torchrun passes this on to its ranks
    assert launch.returncode == 0, output[-8000:]
    for rank in range(2):
        assert list(json.loads((tmp_path / f"{rank}.json").read_text())) == list(rank_cases.CASES)


def test_the_manual_shows_the_example_as_it_is():
    code = rank_cases.EXAMPLE.read_text()
    assert code[code.index("device = ") :] in (ROOT / "docs" / "how-to" / "multi-gpu.md").read_text()
