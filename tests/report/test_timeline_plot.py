import io
import random
from itertools import pairwise
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import fxmem
from fxmem._utils.units import GIB, KIB, MIB
from fxmem.devices.catalogue import CARDS, Card
from fxmem.graph import Phase
from tests.recordings import op, random_recording, recording, report_of, storage
from tests.report.pictures import NAMES, odd_report, texts

pytest.importorskip("matplotlib")


def stack_at_the_peak(axes):
    """Read each category's bytes off the drawn areas, under the peak's dot."""
    unit = {"B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}[axes.get_ylabel()]
    (dot,) = [line for line in axes.lines if line.get_marker() == "o"]
    x, sizes = dot.get_xdata()[0], {}
    for area in axes.collections:
        points = area.get_paths()[0].vertices
        levels = [a[1] for a, b in pairwise(points) if (a[0] - x) * (b[0] - x) < 0]
        sizes[area.get_label()] = round((max(levels) - min(levels)) * unit)
    return {name: size for name, size in sizes.items() if size}, round(dot.get_ydata()[0] * unit)


@pytest.mark.parametrize(("seed", "length"), [(0, 1), (1, 60), (2, 60), (3, 3000)])
def test_the_stack_under_the_peak_is_the_breakdown(seed, length):
    report = report_of(random_recording(random.Random(seed), length), CARDS["T4"] if seed % 2 else None)
    (axes,) = report.timeline().axes
    breakdown = {name: size for name, size in report.breakdown.items() if size}
    assert stack_at_the_peak(axes) == (breakdown, report.peak_bytes)
    assert all(len(area.get_paths()[0].vertices) < 2000 for area in axes.collections)


def test_it_names_the_phases_the_peak_and_the_limit():
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))
    target = torch.zeros(4096, dtype=torch.long)
    report = fxmem.analyze(
        model, torch.randn(4096, 512), loss=nn.functional.cross_entropy, target=target, device="T4"
    )
    figure = report.timeline()
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == [
        phase.value for phase in Phase
    ]
    shown = texts(ElementTree.fromstring(figure._repr_svg_()))
    assert {f"peak {report.peak_bytes / MIB:.1f} MiB", "T4 limit", "(off the scale)"} <= set(shown)


def step_of(nbytes):
    tensor = storage(nbytes)
    card = Card(name="small", memory_bytes=100 * MIB, context_bytes=10 * MIB, capability=(8, 0))
    return report_of(recording([], [op(tensor, releases=[tensor])]), card)


def test_before_and_after_share_one_scale_with_the_limit_on_it():
    above, below = step_of(20 * MIB).timeline(before=step_of(120 * MIB)).axes
    assert above.get_ylim() == below.get_ylim()
    assert [stack_at_the_peak(axes)[1] for axes in (above, below)] == [120 * MIB, 20 * MIB]
    assert [line.get_ydata()[0] for line in below.lines if line.get_linestyle() == "--"] == [90]


@pytest.mark.filterwarnings("error")
def test_names_stay_text_and_dollars_are_no_formula():
    name = " ".join(NAMES)
    figure = odd_report(name).timeline()
    assert any(text.startswith(name) for text in texts(ElementTree.fromstring(figure._repr_svg_())))
    card = Card(name="$a^$ <b>", memory_bytes=GIB, context_bytes=0, capability=(8, 0))
    empty = report_of(recording([], [], modules={"": "$\\bad{$"}), card)
    empty.timeline(before=empty).savefig(io.BytesIO(), format="png")


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_pyplot_learns_of_a_figure_only_when_it_is_shown():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    figure = step_of(MIB).timeline()
    assert not pyplot.get_fignums()
    figure.show()
    assert pyplot.gcf() is figure
    pyplot.close("all")
