import collections
import inspect
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import fxmem
from fxmem._utils.units import MIB, format_bytes
from fxmem.devices.catalogue import CARDS, DEFAULT_CARD, Card
from fxmem.graph import Category, Scratch
from fxmem.report import Report
from tests.recordings import op, recording, report_of, storage


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 256), nn.Linear(256, 32)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(6)))
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.blocks(x))


@pytest.fixture(scope="module")
def report():
    target = torch.zeros(4096, dtype=torch.long)
    return fxmem.analyze(
        Stack(), torch.randn(4096, 32), loss=nn.functional.cross_entropy, target=target, device="T4"
    )


def test_the_text_says_what_was_analysed_and_where_the_memory_is(report):
    text = str(report)
    assert text == repr(report)
    for figure in (report.peak_bytes, report.upper_bound_bytes, report.reserved_bytes, report.device_bytes):
        assert format_bytes(figure) in text
    for words in ("fits the T4", "cross_entropy", "AdamW", "[0-5] x6", "test_report.py:", *report.breakdown):
        assert words in text
    assert text.isascii()


def test_the_largest_tensors_name_their_module_and_line():
    report = fxmem.analyze(Stack(), torch.randn(4096, 32), device="cpu")
    largest = next(t for t in report.to_dict()["largest_tensors"] if t["category"] == "activations")
    line = inspect.getsourcelines(Block.forward)[1] + 1
    assert largest == {
        "name": "tanh",
        "bytes": 4096 * 256 * 4,
        "count": 6,
        "category": "activations",
        "shape": [4096, 256],
        "dtype": "float32",
        "module": "blocks.[0-5]",
        "source": f"test_report.py:{line}",
    }


def test_modules_and_overhead_add_up_to_the_peak(report):
    data = report.to_dict()
    parts = [data["modules"][0], *data["outside_model"]]
    for category, size in report.breakdown.items():
        assert category == "overhead" or sum(part["breakdown"][category] for part in parts) == size
    assert max(data["phase_peaks"].values()) == data["phase_peaks"]["backward"] == report.peak_bytes
    rows = {module["path"]: module for module in data["modules"]}
    assert list(rows) == ["", "blocks", "blocks.[0-5]", "blocks.[0-5].up", "blocks.[0-5].down", "head"]
    assert rows["blocks.[0-5].up"]["breakdown"]["parameters"] == 6 * 33 * 256 * 4
    assert list(report.graph.nodes)[data["peak_operation"]["index"]].op == "call_function"


def test_the_keys_of_format_version_1_stay(report):
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert (data["format"], data["version"]) == ("fxmem.report", 1)
    promised = {
        "breakdown device device_bytes estimate_fits fits largest_tensors loss model modules optimizer": data,
        "outside_model peak_activation_bytes peak_bytes peak_operation phase_peaks reserved_bytes": data,
        "torch upper_bound_bytes upper_bound_reasons warnings": data,
        "capability context_bytes expandable_segments is_default memory_bytes name type": data["device"],
        "index module name phase recomputed source": data["peak_operation"],
        "breakdown bytes class count depth name path peak_activation_bytes": data["modules"][0],
    }
    for keys, holder in promised.items():
        assert set(keys.split()) <= set(holder)


def test_changing_what_a_report_returned_leaves_the_report_alone(report):
    before = report.to_dict()
    report.breakdown.clear()
    report.warnings.append("mine")
    report.to_dict()["phase_peaks"].clear()
    assert report.to_dict() == before


def step_of(nbytes, **more):
    tensor = storage(nbytes)
    return recording([], [op(tensor, releases=[tensor], **more)])


def test_worse_guesses_raise_the_bound_and_decide_whether_it_fits():
    card = Card(name="tiny", memory_bytes=64 * MIB, context_bytes=0, capability=(8, 0))
    report = report_of(step_of(20 * MIB), card, alternatives=[step_of(10 * MIB), step_of(80 * MIB)])
    assert (report.peak_bytes, report.upper_bound_bytes, report.fits) == (20 * MIB, 81 * MIB, False)
    assert "may not fit the tiny" in str(report)
    assert "60.0 MiB above the peak if the values" in report.warnings[0]
    assert "does not fit the tiny" in str(report_of(step_of(80 * MIB), card))


@pytest.mark.parametrize(
    ("room", "verdict", "expandable_settles"),
    [
        (59, "does not fit", False),
        (60, "may not fit", False),
        (80, "may not fit", True),
        (200, "fits", False),
    ],
)
def test_the_verdict_sets_the_reserve_and_its_bound_against_the_room(
    room, verdict, expandable_settles, tmp_path
):
    card = Card(name="tiny", memory_bytes=(room + 8) * MIB, context_bytes=8 * MIB, capability=(8, 0))
    report = report_of(step_of(59 * MIB, scratch=Scratch(unknown=21 * MIB, reason="a workspace")), card)
    bound = (82 + 2 + 21 * (verdict == "fits")) * MIB  # a workspace's segment may stay, if there is room
    assert (report.reserved_bytes, report.reserved_upper_bound_bytes) == (60 * MIB, bound)
    for each in (report, Report.load(report.save(tmp_path / "report.json"))):
        assert (each.verdict, each.fits) == (verdict, verdict == "fits")
        assert f"{verdict} the tiny" in str(each) and f"at most {format_bytes(bound)}" in str(each)
        assert ("To settle it" in str(each)) == (verdict == "may not fit")
        assert ("expandable_segments:True" in str(each)) == expandable_settles


def test_an_unknown_size_is_explained_with_its_line():
    report = report_of(step_of(MIB, scratch=Scratch(unknown=2 * MIB, reason="cuDNN picks it")), None)
    assert report.warnings == ["Up to 2.0 MiB above the peak (model.py:1): cuDNN picks it."]
    assert str(report).count("cuDNN picks it") == 1


def test_the_default_card_is_called_a_default_only_when_nobody_chose_it():
    assert "default" in str(report_of(step_of(MIB), DEFAULT_CARD))
    assert "default" not in str(report_of(step_of(MIB), CARDS[DEFAULT_CARD.name]))


def test_a_peak_in_the_optimizer_still_shows_where_activations_come_from():
    report = fxmem.analyze(
        nn.Sequential(nn.Linear(512, 512), nn.Tanh()), torch.randn(64, 512), device="cpu", keep_output=False
    )
    assert report.to_dict()["peak_operation"]["phase"] == "optimizer"
    assert "Most activations" in str(report)


@pytest.mark.parametrize("card", [None, DEFAULT_CARD])
def test_a_step_that_allocates_nothing_still_displays(card):
    report = report_of(recording([], []), card)
    assert "predicted peak 0 B" in str(report)
    assert "0 B" in report.heatmap().source


class Markup(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_and_warnings_stay_text_in_html_and_in_a_terminal(tmp_path):
    name = "<script>alert('&amp;')</script>"
    weight = storage(MIB, Category.PARAMETERS, module=name, name="\x1b[2J")
    modules = {"": "<title>", name: "<img>"}
    report = report_of(recording([weight], [op(module=name)], modules=modules, warnings=["<iframe>"]), None)
    for markup in (report._repr_html_(), report.save(tmp_path / "report.html").read_text("utf-8")):
        page = Markup(markup)
        assert not page.tags & {"script", "img", "iframe"}
        assert name in page.text
    assert "\x1b" not in str(report)


@pytest.mark.parametrize(
    ("name", "start", "inside"),
    [
        ("r.json", b"{", b'"peak_bytes"'),
        ("r.txt", b"Stack", b"Largest tensors"),
        ("r.dot", b"digraph", b"head"),
        ("r.svg", b"<?xml", b"head"),
        ("résumé 1.PNG", b"\x89PNG", b"IEND"),
        ("r.pdf", b"%PDF", b"%%EOF"),
    ],
)
def test_save_goes_by_the_suffix_and_prints_nothing(
    report, tmp_path, capfd, monkeypatch, name, start, inside
):
    pytest.importorskip("pygraphviz", minversion="2")
    monkeypatch.setenv("PATH", "")
    report.save(str(tmp_path / name))
    content = (tmp_path / name).read_bytes()
    assert content.startswith(start)
    assert inside in content
    assert len(os.listdir(tmp_path)) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "cause"), [("r.xlsx", r"\.json, \.txt"), ("r", r"\.json"), ("missing/r.txt", "Cannot write")]
)
def test_a_path_that_cannot_be_used_names_the_cause(report, tmp_path, name, cause):
    with pytest.raises(fxmem.InputError, match=cause):
        report.save(tmp_path / name)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_a_real_loop_is_said_to_grow_only_if_it_keeps_what_it_makes(device):
    def warnings_when_keeping(count):
        outputs = collections.deque(maxlen=count)

        def step(model, batch, optimizer):
            output = model(batch)
            output.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            outputs.append(output.detach())

        return fxmem.analyze(nn.Linear(8, 256), torch.randn(1024, 8), step=step, device=device).warnings

    assert warnings_when_keeping(1) == []
    assert any("keeps 1.0 MiB more after each step" in warning for warning in warnings_when_keeping(None))


def test_printing_shows_the_waste_and_leaves_the_advice_unsimulated():
    def step(model, batch, optimizer):
        output = model(batch)
        history.append(output)
        output.sum().backward()

    history = []
    report = fxmem.analyze(Block(), torch.randn(8192, 32), step=step, device="cpu")
    for shown in (str(report), report._repr_html_()):
        assert "What the loop wastes" in shown
    assert json.loads(json.dumps(report.to_dict()))["waste"]["findings"]
    assert "advice" not in vars(report)


def test_a_parallel_step_says_that_its_figures_are_per_rank():
    report = fxmem.analyze(Stack(), torch.randn(8, 32), device="T4", parallel=fxmem.DDP(8))
    assert "on each of 8 DDP ranks, fits the T4" in str(report)
    assert report.to_dict()["parallel"] == {"kind": "DDP", "world_size": 8}


@pytest.mark.parametrize(
    ("name", "keywords", "cause"),
    [
        ("r.json", {"depth": 1}, "for pictures"),
        ("r.html", {"module": "none"}, "no module"),
        ("r.svg", {"depth": -1}, "depth"),
    ],
)
def test_a_save_that_fails_leaves_the_file_as_it_was(report, tmp_path, name, keywords, cause):
    (tmp_path / name).write_text("mine")
    with pytest.raises(fxmem.InputError, match=cause):
        report.save(tmp_path / name, **keywords)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


@pytest.mark.slow
def test_analysing_needs_none_of_the_drawing_libraries(tmp_path):
    script = """
import sys
sys.modules.update(graphviz=None, pygraphviz=None, matplotlib=None)
import torch, fxmem
report = fxmem.analyze(torch.nn.Linear(4, 4), torch.randn(2, 4), device="cpu", optimizer=None)
print(report, report.save(sys.argv[1]).read_text("utf-8"))
for draw in (report.heatmap, report.timeline):
    try:
        draw()
    except fxmem.FxmemError as error:
        print("refused:", error)
"""
    root = os.path.dirname(os.path.dirname(fxmem.__file__))
    command = [sys.executable, "-c", script, str(tmp_path / "r.html")]
    printed = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    assert "predicted peak" in printed and "The timeline is left out" in printed
    assert re.findall(r"refused: .*`pip install (\w+)`", printed) == ["graphviz", "matplotlib"]
