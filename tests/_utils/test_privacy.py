import importlib.util
import json
import pickle
from pathlib import Path

import pytest
import torch

import fxmem
from fxmem._utils.privacy import Redactor, without_folders


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ada/my work (old)/net.py:3 reads a/b", "net.py:3 reads a/b"),
        ("/a/b.py:1 and /c d/e.py:2", "b.py:1 and e.py:2"),
        (r"(head, C:\Users\Ada O'Neil\My Files\net.py:3)", "(head, net.py:3)"),
        (r"No file 'D:\\data sets\\a.bin' (at \\server\share\net.py:3)", "No file 'a.bin' (at net.py:3)"),
        ("c:/work/net.py:3 ~/work/net.py file:///work/net.py", "net.py:3 net.py net.py"),
        ("/opt/my env/lib/site-packages/timm/layers.py:9", "timm/layers.py:9"),
        ("<function f> from '/srv/josé/f.py'", "<function f> from 'f.py'"),
        (f"cannot write to {Path.home()}.", "cannot write to ~."),
        *((same, same) for same in ("a / b / c", "1/2 and/or 3/4", "https://pytorch.org/docs/a", "x //= 2")),
    ],
)
def test_paths_lose_their_folders(text, expected):
    assert without_folders(text) == expected


def test_a_word_of_the_batch_goes_from_names_and_errors_but_not_from_prose():
    redactor = Redactor({"peak": ["two\nlines", b"\xff\xfe", "7"]})
    assert redactor.text("the peak of 7 MiB holds input.peak") == "the peak of 7 MiB holds input.<text>"
    error = r"no peak in '7', 'two\nlines' or b'\xff\xfe'"
    assert redactor.text(error, quotes_errors=True) == "no <text> in '<text>', '<text>' or b'<text>'"


CODE = """
import torch
history = []

class Net(torch.nn.Sequential):
    def forward(self, batch):
        if len(batch["features"]) != 512:
            raise ValueError(f"short batch {batch['note']} from {__file__}")
        x = super().forward(batch["features"]) + sum(batch["scans"].values())
        return x if x.sum() > 0 else -x

def step(model, batch, optimizer):
    output = model(*batch)
    history.append(output)
    output.sum().backward()
"""


@pytest.mark.parametrize("own_step", [False, True])
def test_no_saved_file_holds_text_of_the_batch_or_a_folder(tmp_path, own_step):
    source = tmp_path / "secret project" / "net.py"
    source.parent.mkdir()
    source.write_text(CODE)
    spec = importlib.util.spec_from_file_location("net", source)
    spec.loader.exec_module(code := importlib.util.module_from_spec(spec))
    model = code.Net(*(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(2)))
    scans = {"secretname": torch.randn(512, 8), "Secret-4711": torch.randn(512, 8)}
    batch = {"features": torch.randn(512, 8), "scans": scans, "note": ["a secret remark", b"secret bytes"]}
    step = {"device": "cpu", "step": code.step} if own_step else {"device": "cpu"}
    report = fxmem.analyze(model, (batch,), **step)
    assert str(source) in report.warnings[0] and "net.py:" in str(report)
    suffixes = ["json", "txt", "pickle"] + ["dot"] * bool(importlib.util.find_spec("graphviz"))
    saved = {suffix: report.save(tmp_path / f"report.{suffix}").read_bytes() for suffix in suffixes}
    if own_step:
        assert report.waste
        saved["plan"] = pickle.dumps(fxmem.plan(model, (batch,), device="cpu"))
    else:
        saved["html"] = report.save(
            tmp_path / "report.html", module="0" if "dot" in saved else None
        ).read_bytes()
        saved["advice"] = json.dumps(report.advice.to_dict()).encode()
        assert b"short batch" in saved["advice"]
    for name, content in saved.items():
        assert b"secret" not in content.lower() and tmp_path.name.encode() not in content, name
