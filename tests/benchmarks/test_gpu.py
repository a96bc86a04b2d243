import os
import re
import runpy
import sys

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gpu import __main__ as script
from benchmarks.gpu import plans
from benchmarks.workloads import Case
from tests.planning.models import stack
from tests.truth import without_absent_workspaces


@pytest.mark.skipif(os.name != "posix", reason="it stops process groups")
def test_jobs_go_on_after_a_failure_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "GRACE_SECONDS", 0.2)
    codes = {
        "fails": "print('so far'); raise SystemExit(3)",
        "hangs": "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()",
        "passes": "import benchmarks",
    }
    stages = [[script.Job(name, ["-S", "-c", code])] for name, code in codes.items()]
    assert not script.run(list(zip((600, 1, 600), stages, strict=True)), tmp_path, 600)
    assert (tmp_path / "fails.log").read_text() == "so far\n"
    lines = [line.partition(" (")[0] for line in (tmp_path / "summary.txt").read_text().splitlines()]
    assert lines == ["fails: failed with status 3", "hangs: stopped at its deadline", "passes: passed"]


def test_the_tests_can_be_collected_with_no_graphviz(monkeypatch):
    for name in ("graphviz", "pygraphviz"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in [name for name in sys.modules if name.startswith("fxmem.report.heatmap.")]:
        monkeypatch.setitem(sys.modules, name, None)
    imports = re.compile(r"^(import|from) .*(graphviz|heatmap)", re.MULTILINE)
    files = [file for file in script.ROOT.glob("tests/**/*.py") if imports.search(file.read_text("utf-8"))]
    assert files
    for file in files:
        with pytest.raises(pytest.skip.Exception):
            runpy.run_path(str(file))


@pytest.mark.cuda
def test_plans_are_timed_and_kept_to(monkeypatch):
    def make():
        model, x = stack(depth=2, batch=4096)
        return Case(model, x, torch.randn_like(x), F.mse_loss)

    without_absent_workspaces(monkeypatch)
    lines, kept = zip(*plans.rows(make, steps=1), strict=True)
    assert all(kept) and [line.partition(":")[0] for line in lines] == ["eager", *plans.PLANS]
    assert " 0 MiB pinned" not in lines[1]
