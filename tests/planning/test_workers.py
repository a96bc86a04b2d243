"""Each test forks from a process of its own, since pytest's has threads."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from torch import nn

from fxmem.errors import InputError
from fxmem.planning import workers
from fxmem.step import Step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux alone")


def run(program, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_workers_deliver_or_leave_the_work_to_the_parent_and_write_nothing(tmp_path):
    program = """
        import contextlib, os, signal, sys, time
        from fxmem.planning.workers import Workers

        log, parent = open(sys.argv[1], "w"), os.getpid()
        log.write("once")
        print("once")
        signal.signal(signal.SIGTERM, lambda *_: os.mkdir(sys.argv[1] + "2"))

        def work(key):
            if os.getpid() != parent:
                log.flush(), sys.stdout.flush()
                if key == "dies":
                    signal.raise_signal(signal.SIGTERM)
                time.sleep(600 * (key == "unwanted"))
            return 1 / 0 if key == "raises" else os.getpid() != parent

        with contextlib.closing(Workers(work, 4)) as pool:
            assert not pool.result("first", ["unwanted", "second", "dies"])
            assert pool.result("second", ["dies", "third", "raises"])
            assert not pool.result("dies", ["third", "raises"]) and pool.result("third", ["raises"])
            with contextlib.suppress(ZeroDivisionError):
                sys.exit(f"It gave {pool.result('raises')}.")
        with contextlib.suppress(ChildProcessError):
            sys.exit(f"{os.waitpid(-1, os.WNOHANG)} is left.")
        log.close()
    """
    assert run(program, tmp_path / "log") == "once\n"
    assert (tmp_path / "log").read_text() == "once" and len([*tmp_path.iterdir()]) == 1


def test_layouts_and_advice_are_the_same_in_one_process_and_in_several():
    program = """
        import os, torch, fxmem
        from fxmem.planning import workers
        from tests.planning.layouts.test_layouts import PLAN, case

        workers._FEWEST_WEIGHTS, os.sched_getaffinity = 1, lambda _: {0, 1}
        delivered, close = [], workers.Workers.close
        workers.Workers.close = lambda self: delivered.append(any(self._results.values())) or close(self)
        model, batch = case()
        card = fxmem.Card(name="small", memory_bytes=5 * 2**30, capability=(8, 0))
        step = {"device": card, "loss": lambda output: output.sum()}
        found = []
        for os.environ["FXMEM_PROCESSES"] in ("2", "1"):
            layouts = fxmem.layouts(model, batch, cards=2, parallel=fxmem.Mesh(tp_plan=PLAN), **step)
            advice = fxmem.analyze(model, batch, **step).advice
            assert len(layouts) > 1 and advice.cards > 1
            found.append((layouts.to_dict(), str(advice)))
        assert found[0] == found[1]
        assert delivered == [not torch.accelerator.is_available()] * 2 + [False] * 2, delivered
    """
    run(program)


def test_a_fork_that_autograd_refuses_leaves_the_work_to_the_parent():
    program = """
        import contextlib, os, torch
        from torch._subclasses import FakeTensorMode
        from fxmem.planning.workers import Workers

        def works(_):
            with contextlib.suppress(RuntimeError):
                return torch.ones((), requires_grad=True).backward() is None

        with FakeTensorMode():  # it gives autograd a device, and so a thread
            pass
        assert works(0)
        with contextlib.closing(Workers(works, 2)) as pool:
            assert pool.result(0, [1]) and pool.result(1)
    """
    run(program)


def test_a_progress_bar_does_not_keep_the_work_in_one_process():
    pytest.importorskip("tqdm")
    program = """
        import contextlib, os, threading, torch, tqdm
        from fxmem.planning.workers import Workers, cores_for
        from fxmem.step import Step

        os.sched_getaffinity, os.environ["FXMEM_PROCESSES"] = lambda _: {0, 1}, "2"
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in tqdm.trange(50)))
        assert threading.active_count() == 2
        assert cores_for(Step.parse(model, None, {})) == 2 - torch.accelerator.is_available()
        with contextlib.closing(Workers(lambda _: sum(tqdm.trange(3)) and os.getpid(), 2)) as pool:
            pool.start([0])
            assert pool.result(0) != os.getpid() or torch.accelerator.is_available()
        assert sum(tqdm.trange(3)) == 3
    """
    run(program)


def test_a_step_that_reaches_an_open_file_stays_in_one_process(monkeypatch):
    monkeypatch.setattr(workers.threading, "active_count", lambda: 1 + len(workers._bar_classes()))
    monkeypatch.setattr(workers.torch.distributed, "is_initialized", lambda: False, raising=False)
    monkeypatch.setattr(workers.os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(workers.torch.accelerator, "is_available", lambda: False)
    monkeypatch.setenv("FXMEM_PROCESSES", " 3 ")
    step = Step.parse(nn.Sequential(*(nn.Linear(1, 1) for _ in range(50))), None, {})
    assert workers.cores_for(step) == 3
    with open(__file__) as step.model.source:
        assert workers.cores_for(step) == 1
    monkeypatch.setenv("FXMEM_PROCESSES", "all")
    with pytest.raises(InputError, match="FXMEM_PROCESSES='all'"):
        workers.cores_for(step)
