"""Whatever a step does to files, they stay as they were."""

import concurrent.futures
import csv
import gzip
import importlib
import json
import logging
import logging.handlers
import mmap
import os
import pickle
import queue
import random
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from os import remove as remove_by_name
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fxmem
from fxmem._torch.sandbox import current_mark, marked
from fxmem.capture.sandbox import files, threads


def tree(folder):
    """Read through `os.walk` and `open`, so that inside a step this is the step's view."""
    found = {}
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in folders + names):
            contents = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
            found[str(path.relative_to(folder))] = contents
    return found


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder of a run, which must be the same after the test, with no scratch files left."""
    run, scratch = tmp_path / "run", tmp_path / "scratch"
    (run / "old" / "inner").mkdir(parents=True)
    scratch.mkdir()
    for name in ("last", "old/a", "old/inner/b"):
        (run / name).write_bytes(b"precious" * 8)
    (run / "latest").symlink_to("last")
    monkeypatch.chdir(run)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before = tree(run)
    yield run
    assert tree(run) == before and not list(scratch.glob("fxmem-*"))


def run_with(run, effect, device="cpu"):
    def step(model, x, optimizer):
        model(x).sum().backward()
        optimizer.step()
        effect(model)

    return run(nn.Linear(4, 4), torch.randn(2, 4), step=step, device=device)


def write(mode, name="last"):
    def effect(_):
        with open(name, mode) as file:
            file.write("new")
        assert "new" in Path(name).read_text()
        os.remove(name) if mode == "x" else None

    return effect


def save_and_load(model):
    torch.save(model.state_dict(), "last.tmp")
    os.replace("last.tmp", "last")
    model.load_state_dict(torch.load("last"))


def save_safetensors(model):
    from safetensors.torch import save_file, save_model

    save_file(model.state_dict(), "last")
    save_model(model, "old/a")


def save_distributed(model):
    import torch.distributed.checkpoint as dcp

    with pytest.warns(UserWarning):
        dcp.save(model.state_dict(), checkpoint_id="old", no_dist=True)
    assert Path("old/.metadata").exists()


def save_numpy(model):
    np.save("old/weights.npy", model.weight.detach().cpu().numpy())
    assert np.load("old/weights.npy").shape == (4, 4)
    np.savetxt("old/a", np.arange(3))
    assert np.loadtxt("old/a").tolist() == [0, 1, 2]
    np.arange(8).tofile("last")
    np.memmap("latest", dtype=np.uint8, mode="r+")[:] = 1


def pack(_):
    with tarfile.open("last", "w:bz2") as archive:
        archive.add("old")
    with tarfile.open("old/a", "w") as archive:
        archive.add("last")


def rotate(_):
    shutil.copytree("old", "new")
    shutil.rmtree("old")
    shutil.move("new", "old")
    shutil.copy2("last", "old")
    os.truncate("last", 1)
    assert sorted(os.listdir("old")) == ["a", "inner", "last"] and os.path.getsize("latest") == 1


def through_temporary_files(_):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file, tempfile.TemporaryDirectory(dir="."):
        file.write(b"new")
    Path(file.name).rename("last")


def through_a_descriptor(_):
    descriptor = os.open("last", os.O_WRONLY)
    os.write(descriptor, b"new")
    os.close(descriptor)


def into_a_database(_):
    with sqlite3.connect("metrics.db") as connection:
        connection.execute("create table if not exists losses (loss)")
    connection.close()


def in_a_thread(model):
    threading.Thread(target=lambda: (time.sleep(0.01), torch.save({"step": 1}, "last"))).start()


def in_backward(model):
    loss = model.weight.sum()
    loss.register_hook(write("w"))
    loss.backward()


EFFECTS = {
    **{f"open {mode}": write(mode) for mode in ("w", "a", "r+")},
    "open x": write("x", "fresh"),
    "through a link": write("w", "latest"),
    "json": lambda _: Path("old/config.json").write_text(json.dumps({})),
    "mkdir": lambda _: Path("a/b/c").mkdir(parents=True, exist_ok=True),
    **{
        effect.__name__: effect
        for effect in (
            *(save_and_load, save_numpy, pack, rotate, through_temporary_files, through_a_descriptor),
            *(into_a_database, in_a_thread, in_backward, save_safetensors, save_distributed),
        )
    },
}


@pytest.mark.parametrize("run", [fxmem.analyze, fxmem.measure])
@pytest.mark.parametrize("name", EFFECTS)
def test_a_step_that_writes_is_analysed_and_changes_no_file(folder, name, run, device):
    if name == "save_safetensors":
        pytest.importorskip("safetensors")
    assert run_with(run, EFFECTS[name], device).peak_bytes


@pytest.mark.parametrize("run", [fxmem.analyze, fxmem.measure])
def test_save_pretrained(folder, run):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=4)

    def step(model, ids, optimizer):
        model(ids, labels=ids).loss.backward()
        model.save_pretrained("old")

    assert run(transformers.GPT2LMHeadModel(config), torch.zeros(1, 4).long(), step=step, device="cpu")


@pytest.mark.parametrize(
    "effect, reason",
    [
        (lambda _: remove_by_name("last"), "changes 'last'"),
        (lambda _: subprocess.run([sys.executable, "-c", "open('last', 'w')"]), "starts another process"),
        (lambda _: os.system("echo > last"), "starts another process"),
        (lambda model: Path("last").write_bytes(pickle.dumps(model.weight)), "no data to save"),
    ],
)
def test_what_cannot_be_diverted_is_refused(folder, effect, reason):
    with pytest.raises(fxmem.CaptureError, match=reason):
        run_with(fxmem.analyze, effect)


@pytest.mark.parametrize("run", [fxmem.analyze, fxmem.measure])
def test_files_that_were_open_get_only_what_others_write(tmp_path, run):
    handler = logging.handlers.RotatingFileHandler(tmp_path / "log", maxBytes=16, backupCount=1)
    logger = logging.Logger("run")
    logger.addHandler(handler)
    with (
        open(tmp_path / "text", "w") as text,
        open(tmp_path / "bytes", "ab") as binary,
        gzip.open(tmp_path / "gz", "wt") as packed,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        rows, write_bytes = csv.writer(text), binary.write
        asked, done = threading.Event(), threading.Event()
        other = threading.Thread(
            target=lambda: (asked.wait(), text.write("other "), (tmp_path / "own").touch(), done.set())
        )
        other.start()

        def effect(model):
            rows.writerow(["step"])
            print("step", file=text, flush=True)
            os.fsync(text.fileno())
            assert "step" in (tmp_path / "text").read_text()
            asked.set(), done.wait()
            write_bytes(b"step"), packed.write("step"), logger.error("step, at some length")
            torch.save(model.state_dict(), binary), np.arange(3).tofile(binary)
            pool.submit((tmp_path / "pooled").touch)

        text.write("before "), binary.write(b"before "), packed.write("before ")
        try:
            run_with(run, effect)
        finally:
            asked.set()
        text.write("after"), binary.write(b"after"), packed.write("after"), logger.error("after")
        pool.submit((tmp_path / "later").touch)
    handler.close()
    found = tree(tmp_path)
    assert gzip.decompress(found.pop("gz")) == found.pop("bytes") == b"before after"
    assert found == {"text": b"before other after", "log": b"after\n", "own": b"", "later": b""}


@pytest.mark.parametrize("kind", ["database", "archive", "descriptor", "mapped", "queue"])
def test_other_things_that_were_open_are_refused(tmp_path, kind):
    connection = sqlite3.connect(tmp_path / "db")
    connection.execute("create table losses (loss)")
    mapped, events = np.memmap(tmp_path / "mapped", mode="w+", shape=4), queue.Queue()
    writer = threading.Thread(target=lambda: events.get() and (tmp_path / "events").touch())
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive, open(tmp_path / "raw", "wb") as raw:
        descriptor = raw.fileno()
        effect = {
            "database": lambda _: (connection.execute("insert into losses values (1)"), connection.commit()),
            "archive": lambda _: archive.writestr("a", "b"),
            "descriptor": lambda _: os.write(descriptor, b"step"),
            "mapped": lambda _: mapped.fill(1),
            "queue": lambda _: events.put("step"),
        }[kind]
        before = tree(tmp_path)
        writer.start()
        try:
            with pytest.raises(fxmem.CaptureError, match=r"could not undo|read-?only"):
                run_with(fxmem.analyze, effect)
        finally:
            events.put(None), writer.join()
        assert tree(tmp_path) == before
        effect(None)
    connection.close()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # its SystemExit
def test_a_thread_that_outlives_the_step_writes_nothing(folder, monkeypatch):
    monkeypatch.setattr(threads, "_WAIT_SECONDS", 0)
    go = threading.Event()
    late = threading.Thread(target=lambda: (go.wait(), torch.save({}, "last")))
    with files.unchanged():
        late.start()
    go.set(), late.join()


def test_a_native_writer_that_the_step_imports_is_diverted(folder, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    monkeypatch.delitem(sys.modules, "pyarrow.feather", raising=False)

    def effect(_):
        importlib.import_module("pyarrow.feather").write_feather(pyarrow.table({"loss": [1]}), "last")
        assert Path("last").read_bytes().startswith(b"ARROW")

    run_with(fxmem.analyze, effect)


def test_a_mapped_file_is_put_back(folder):
    with open("last", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        run_with(fxmem.analyze, lambda _: mapped.write(b"new"))
        assert mapped.tell() == 0
    run_with(fxmem.measure, lambda _: torch.from_file("last", True, 4, dtype=torch.uint8).zero_())


def test_a_refused_writer_leaves_the_file_that_pandas_has_opened(folder):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    with pytest.raises(fxmem.CaptureError, match="Parquet"):
        run_with(fxmem.analyze, lambda _: pandas.DataFrame({"loss": [1]}).to_parquet("last"))


def test_imports_and_prints_keep_working(tmp_path, monkeypatch, capfd):
    (tmp_path / "imported_by_a_step.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    run_with(fxmem.analyze, lambda _: (__import__("imported_by_a_step"), print("said"), os.write(1, b"too")))
    del sys.modules["imported_by_a_step"]
    out = capfd.readouterr().out
    assert "said" in out and "too" in out and list(tmp_path.glob("__pycache__/*.pyc"))


@pytest.mark.parametrize("seed", range(10))
def test_the_view_behaves_as_a_real_folder_does(folder, tmp_path, seed):
    names = ["last", "latest", "old", "old/a", "old/inner", "old/inner/b", "new", "new/a", "old/../last"]
    operations = [
        lambda a, b: Path(a).write_text(b),
        lambda a, _: os.truncate(a, 3),
        lambda a, _: os.mkdir(a),
        lambda a, _: os.remove(a),
        lambda a, _: os.rmdir(a),
        lambda a, _: shutil.rmtree(a),
        shutil.copy,
        lambda a, b: os.symlink(a, b),
        lambda a, b: os.replace(a, b),
    ]

    def play():
        rng, results = random.Random(seed), []
        for _ in range(40):
            try:
                rng.choice(operations)(*rng.sample(names, 2))
                results.append(tree("."))
            except OSError:
                results.append(None)
        return results

    os.chdir(shutil.copytree(folder, tmp_path / "real", symlinks=True))
    expected = play()
    os.chdir(folder)
    with files.unchanged():
        assert play() == expected


class Logging(nn.Linear):
    calls = 0

    def forward(self, x):
        Logging.calls += 1
        with open("last", "a") as file:
            file.write("forward")
        return super().forward(x).relu()


def test_planning_changes_no_file_and_no_counter(folder):
    model, x = nn.Sequential(*(Logging(32, 32) for _ in range(3))), torch.randn(256, 32)
    report = fxmem.analyze(model, x, device="cpu")
    budget = 2 * report.peak_bytes
    repr(report.advice)
    fxmem.plan(model, x, budget=budget, device="cpu")
    fxmem.transform(model, x, budget=budget, device="cpu")
    fxmem.fit(model, x, budget=budget, device="cpu")
    fxmem.optimize(model, sample_input=x, budget=budget, device="cpu")
    assert Logging.calls == 0


def test_marking_a_thread_leaves_the_count_of_references_right():
    mark = object()
    spare = [mark] * 4  # so that a lost one fails here, and crashes nothing
    before = sys.getrefcount(mark)
    with marked(mark), marked(mark):
        assert current_mark() is mark
    assert sys.getrefcount(mark) == before and current_mark() is None, spare
