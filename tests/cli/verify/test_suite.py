import dataclasses
import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch

import fxmem
from fxmem._utils.units import GIB, MIB
from fxmem.cli.verify import CASES, Result, Run, recheck, runner, select, start, verify
from fxmem.cli.verify.steps import default_settings, make_plan
from fxmem.cli.verify.worker import Worker
from fxmem.devices.catalogue import CARDS
from tests import host_cuda

FILES = sorted((Path(__file__).parents[2] / "data").glob("*.json"))


def problems(results):
    return {result.name: result.problems for result in results if result.problems}


@pytest.mark.skipif(not FILES, reason="tests/data holds no run from a GPU yet; see docs/how-to/verify.md")
@pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path and path.stem)
def test_predictions_hold_to_what_a_gpu_measured(path):
    run = Run.load(path)
    assert run.card is not None, (
        "A CPU's figures depend on its threads and instructions; keep GPUs' files only."
    )
    assert problems(recheck(run)) == {}
    assert run.passed


@pytest.mark.cuda
def test_a_run_on_a_gpu_is_measured_by_its_allocator_and_kept(tmp_path):
    """`python -m benchmarks.gpu` runs the whole suite, and judges it."""
    run = start(f"cuda:{torch.cuda.device_count() - 1}")
    (result,) = verify(run, [CASES["embedding"]])
    assert result.error is None and result.outside_allocator_bytes >= 0
    assert (
        200 * MIB
        < result.measured_peak_bytes
        <= min(result.upper_bound_bytes, result.measured_reserved_bytes)
    )
    run.save(tmp_path / "run.json")
    assert list(recheck(Run.load(tmp_path / "run.json"))) == [result]


@pytest.mark.cuda
def test_analysis_of_a_model_on_the_gpu_allocates_nothing_there():
    model, batch, step = CASES["decoder"].build(on_card=False)
    on_host = fxmem.analyze(model, batch, device="cuda", **step).peak_bytes
    model, batch, step["target"] = model.cuda(), batch.cuda(), step["target"].cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    # The target is no longer a view of the batch, so it may take blocks of its own.
    assert 0 <= fxmem.analyze(model, batch, device="cuda", **step).peak_bytes - on_host <= batch.nbytes
    assert torch.cuda.max_memory_allocated() == before


@pytest.mark.cuda
def test_measuring_on_the_gpu_leaves_the_model_and_the_random_state_alone():
    model, batch, step = CASES["dropout"].build(on_card=False)
    weights, state = [weight.clone() for weight in model.parameters()], torch.cuda.get_rng_state()
    first, second = (fxmem.measure(model, batch, device="cuda", **step) for _ in range(2))
    assert first.peak_bytes == second.peak_bytes > 4 * sum(weight.nbytes for weight in weights)
    assert all(map(torch.equal, weights, model.parameters()))
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The cases are tiny, and two processes run at once."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def cpu_file(tmp_path_factory):
    """A real run of the whole CPU suite."""
    run, path = start("cpu"), tmp_path_factory.mktemp("verify") / "cpu.json"
    list(verify(run, CASES.values()))
    run.save(path)
    return path


def edited(path, folder, change):
    data = json.loads(path.read_text())
    change(data)
    (folder / "edited.json").write_text(json.dumps(data))
    return folder / "edited.json"


def test_the_cpu_suite_passes_and_skips_only_what_needs_a_gpu(cpu_file):
    run = Run.load(cpu_file)
    assert problems(run.results) == {}
    assert run.passed
    assert {result.name: result.skipped for result in run.results} == {
        name: case.capability and "needs a GPU" for name, case in CASES.items()
    }
    assert run.versions["torch"] == torch.__version__
    assert str(Path(fxmem.__file__).parent) not in cpu_file.read_text()


def test_transformed_cases_really_save_memory(cpu_file):
    peaks = {result.name: result.measured_peak_bytes for result in Run.load(cpu_file).results}
    assert peaks["transformed-lowest"] <= peaks["transformed-budget"] <= 0.75 * peaks["decoder"]
    assert peaks["transformed-conv"] < peaks["conv-residual"]


def test_a_file_is_held_to_new_predictions_and_not_to_those_in_it(cpu_file):
    run = Run.load(cpu_file)
    names = ("linear", "dropout", "transformed-budget")
    saved = [result for result in run.results if result.name in names]
    run.results = [dataclasses.replace(result, peak_bytes=1, error="predicting: a bug") for result in saved]
    assert list(recheck(run)) == saved
    run.results[0].measured_peak_bytes *= 2
    assert list(problems(recheck(run))) == ["linear"]
    assert not run.passed


@pytest.mark.parametrize(("index", "case"), list(enumerate(CASES.values())), ids=list(CASES))
@pytest.mark.slow(after=12)
def test_each_case_is_predicted_for_a_card_and_fits_a_small_one(index, case):
    card = CARDS["T4" if index % 2 and not case.obstacle(CARDS["T4"]) else "H100"]
    result = Result(case.name, plan=make_plan(case, card))
    runner.predict(result, card)
    assert result.error is None
    assert 200 * MIB < result.peak_bytes <= result.upper_bound_bytes
    assert max(result.upper_bound_bytes, result.reserved_bytes) < 3 * GIB


@pytest.mark.parametrize(
    ("name", "peak", "bound", "reserve", "expected"),
    [
        ("linear", 9901, 10000, 9001, []),
        ("linear", 9899, 10000, 10000, ["peak off by more than 1%"]),
        ("linear", 10101, 10101, 10000, ["peak off by more than 1%"]),
        ("linear", 9999, 9999, 10000, ["1 B above the upper bound"]),
        ("linear", 10000, 10000, 11001, ["reserve off by more than 10%"]),
        ("conv-3x3", 9501, 10000, 10000, []),
        ("conv-3x3", 9499, 10000, 10000, ["peak off by more than 5%"]),
    ],
)
def test_a_result_is_judged_by_the_bound_and_the_tolerances(name, peak, bound, reserve, expected):
    result = Result(name, 10000, 10000, peak_bytes=peak, upper_bound_bytes=bound, reserved_bytes=reserve)
    assert result.problems == expected


@pytest.mark.host_cuda
def test_a_card_is_described_as_the_driver_reports_it(tmp_path):
    run = start("cuda:1")
    (result,) = verify(run, select(["flash"]))
    assert (result.skipped, run.passed) == ("needs compute capability 8.0", False)
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run
    card = run.card
    assert (card.name, card.memory_bytes, card.capability, card.multiprocessors) == host_cuda.T4
    assert (run.device, run.versions["cudnn"]) == ("cuda:1", torch.backends.cudnn.version())
    assert str(torch.cuda.get_device_properties(1).uuid) not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize(("free", "is_skipped"), [(100 * MIB, True), (10 * GIB, False)])
def test_running_out_of_memory_is_a_skip_only_if_that_was_predicted(monkeypatch, free, is_skipped):
    monkeypatch.setattr(Worker, "submit", lambda *_: None)
    monkeypatch.setattr(Worker, "answer", lambda *_: {"error": "out of memory", "free_bytes": free})
    (result,) = verify(dataclasses.replace(start("cpu"), card=CARDS["T4"]), [CASES["linear"]])
    assert (bool(result.skipped), result.problems) == (is_skipped, [] if is_skipped else ["out of memory"])


def test_a_case_that_fails_or_kills_its_process_does_not_stop_the_rest(monkeypatch):
    others, submit = set(multiprocessing.active_children()), Worker.submit

    def deadly(worker, name, plan):
        submit(worker, name, plan)
        if name == "linear":
            (process,) = set(multiprocessing.active_children()) - others
            process.kill()

    monkeypatch.setattr(Worker, "submit", deadly)
    monkeypatch.setattr(fxmem.api, "plan", lambda *_, **__: 1 / 0)
    cases = [CASES[name] for name in ("linear", "transformed-lowest", "dropout")]
    killed, unplanned, last = verify(start("cpu"), cases)
    assert "the measuring process ended" in killed.error
    assert unplanned.error == "planning: ZeroDivisionError: division by zero"
    assert last.measured_peak_bytes and not last.problems
    assert set(multiprocessing.active_children()) == others


def test_cases_past_the_time_limit_fail_without_running():
    (result,) = verify(start("cpu"), [CASES["linear"]], seconds=0)
    assert result.problems == ["not run: the suite's time was used up"]


def test_the_environments_allocator_settings_are_hidden_and_put_back(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with default_settings():
        assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":16:8"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.pop("format"), "not written by"),
        (lambda data: data.update(version=2), "has version 2"),
        (lambda data: data.pop("card"), "card"),
        (lambda data: data.pop("results"), "results"),
        (
            lambda data: data.update(card={"name": "X", "memory_bytes": "8", "capability": [8, 0]}),
            "memory_bytes",
        ),
        (lambda data: data.update(results=[3]), "no object"),
        (lambda data: data["results"][0].update(name="newer"), "no case 'newer'"),
        (lambda data: data["results"][0].update(measured_peak_bytes="9"), "measured_peak_bytes of linear"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(cpu_file, tmp_path, change, message):
    with pytest.raises(fxmem.InputError, match=message):
        Run.load(edited(cpu_file, tmp_path, change))


def test_keys_from_a_later_release_are_ignored(cpu_file, tmp_path):
    later = edited(cpu_file, tmp_path, lambda data: (data.update(more=1), data["results"][0].update(more=1)))
    assert Run.load(later) == Run.load(cpu_file)
