"""The timeline: memory by category over the step, drawn with matplotlib."""

from __future__ import annotations

import io
import re
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fxmem._utils.display import printable
from fxmem._utils.units import format_bytes
from fxmem.analysis import Timeline
from fxmem.analysis.liveness import on_device
from fxmem.graph import Category, Operation, Phase
from fxmem.report.tables import change, title, unit_for, verdict

# From the bottom up, steady ones first. The colours are Okabe and Ito's, made for colour-blind readers.
COLOURS = {
    Category.PARAMETERS: "#0072b2",
    Category.BUFFERS: "#000000",
    Category.OPTIMIZER: "#56b4e9",
    Category.INPUTS: "#f0e442",
    Category.GRADIENTS: "#009e73",
    Category.ACTIVATIONS: "#e69f00",
    Category.TEMPORARIES: "#cc79a7",
    Category.OVERHEAD: "#bbbbbb",
}
_COLUMNS = 400
# Shares of the width. A short phase is stretched: a foreach optimizer is only a handful of operations.
_NARROWEST_PHASE, _WIDEST_OPERATION = 0.1, 0.012
_FARTHEST_LIMIT = 2.5  # times the peak; a higher one would squash the picture
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_BACKING = {"facecolor": "white", "alpha": 0.8, "pad": 0.5, "linewidth": 0}
_SETTINGS = threading.Lock()  # matplotlib's are global


class Chart(Figure):
    """A figure that pyplot does not keep alive, and that shows itself all the same."""

    def _repr_svg_(self) -> str:
        """Return the figure as SVG with real text, which the reader's fonts draw in any script."""
        text = io.StringIO()
        settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "fxmem"}
        with _SETTINGS, matplotlib.rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
            self.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return re.sub(r"[ \t]+\n", "\n", text.getvalue())

    def show(self, warn: bool = True) -> None:
        """Open the figure in a window."""
        from matplotlib import pyplot

        if self.canvas.manager is None:
            pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()


class _Column(NamedTuple):
    start: float
    phase: Phase
    position: int  # of the operation that stands for it


def _touches_the_device(op: Operation) -> bool:
    """Views and work on the host would only stretch the picture."""
    storages = (*op.allocates, *op.writes, *op.releases)
    return op.target is not None and (bool(op.scratch.blocks) or any(map(on_device, storages)))


def _columns(timeline: Timeline) -> list[_Column]:
    """Cut the step into columns. Each shows its highest operation, so that no spike is lost."""
    operations, levels, peak = timeline.operations, timeline.bytes_at, timeline.peak_index
    shown = [at for at, op in enumerate(operations) if _touches_the_device(op) or at == peak]
    counts = Counter(operations[at].phase for at in shown)
    widths = {
        phase: max(count / len(shown), min(_NARROWEST_PHASE, count * _WIDEST_OPERATION))
        for phase, count in counts.items()
    }
    steps = {phase: widths[phase] / sum(widths.values()) / count for phase, count in counts.items()}
    starts = accumulate((steps[operations[at].phase] for at in shown), initial=0.0)
    placed = (_Column(start, operations[at].phase, at) for start, at in zip(starts, shown, strict=False))
    columns = []
    for _, group in groupby(placed, key=lambda c: int((c.start + steps[c.phase] / 2) * _COLUMNS)):
        alike = list(group)
        highest = max(alike, key=lambda column: (levels[column.position], column.position == peak))
        columns.append(highest._replace(start=alike[0].start))
    return columns


def _levels(timeline: Timeline, indices: Sequence[int]) -> dict[Category, list[int]]:
    """Return each category's bytes during the given operations, as `breakdown` counts them at the peak."""
    changes = {category: [0] * (len(timeline.operations) + 1) for category in COLOURS}
    for lifetime in timeline.lifetimes:
        storage = lifetime.storage
        changes[storage.category][lifetime.born] += storage.nbytes
        if lifetime.released is not None:
            changes[storage.category][lifetime.released + 1] -= storage.nbytes
    totals = {category: list(accumulate(deltas)) for category, deltas in changes.items()}
    levels = {category: [total[at] for at in indices] for category, total in totals.items()}
    for place, at in enumerate(indices):
        levels[Category.TEMPORARIES][place] += sum(timeline.operations[at].scratch.blocks)
        levels[Category.OVERHEAD][place] += timeline.bytes_at[at] - sum(row[place] for row in levels.values())
    return levels


def _limit(timeline: Timeline) -> tuple[int, str]:
    """Return the most that tensors can take on the device, and that in words."""
    if timeline.card is None:
        return timeline.capacity_bytes, f"this machine's limit\n{format_bytes(timeline.capacity_bytes)}"
    room = timeline.card.memory_bytes - timeline.card.context_bytes
    return room, f"{printable(timeline.card.name)} limit\n{format_bytes(room)}"


def _stack(axes: Axes, timeline: Timeline, columns: list[_Column], unit: int) -> None:
    edges = [*(column.start for column in columns), 1.0]
    floor = [0.0] * len(edges)
    for category, sizes in _levels(timeline, [column.position for column in columns]).items():
        if any(sizes):
            top = [low + size / unit for low, size in zip(floor, [*sizes, sizes[-1]], strict=True)]
            pairs = list(zip(floor, top, strict=True))
            kept = [at for at in range(len(edges)) if at in (0, len(sizes)) or pairs[at] != pairs[at - 1]]
            x, lower, upper = ([row[at] for at in kept] for row in (edges, floor, top))
            axes.fill_between(
                x, lower, upper, step="post", color=COLOURS[category], lw=0, label=category.value
            )
            floor = top


def _name_phases(axes: Axes, columns: list[_Column]) -> None:
    runs = [next(group) for _, group in groupby(columns, key=lambda column: column.phase)]
    spans = zip(runs, [*(run.start for run in runs[1:]), 1.0], strict=True)
    ticks: dict[float, str] = {}
    free_from = -1.0
    for run, end in spans:
        middle, half = (run.start + end) / 2, 0.007 * len(run.phase.value)
        if middle - half >= free_from:
            ticks[middle], free_from = run.phase.value, middle + half
        if run.start and len(runs) < _COLUMNS / 10:
            axes.axvline(run.start, color="#555555", linewidth=0.6, linestyle=":")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="x", length=0)


def _draw(axes: Axes, timeline: Timeline, top: float) -> None:
    name, unit = unit_for(int(top))
    columns = _columns(timeline)
    _stack(axes, timeline, columns, unit)
    _name_phases(axes, columns)
    axes.set(xlim=(0, 1), ylim=(0, top / unit), ylabel=name)
    axes.spines[["top", "right"]].set_visible(False)

    place = next(at for at, column in enumerate(columns) if column.position == timeline.peak_index)
    x = (columns[place].start + (columns[place + 1].start if place + 1 < len(columns) else 1)) / 2
    peak = (x, timeline.peak_bytes / unit)
    axes.plot(*peak, marker="o", markersize=5, color="black", clip_on=False)
    side = "left" if x < 0.1 else "right" if x > 0.9 else "center"
    words = f"peak {format_bytes(timeline.peak_bytes)}"
    axes.annotate(words, peak, (0, 6), textcoords="offset points", ha=side, weight="bold", bbox=_BACKING)

    room, words = _limit(timeline)
    label = words if room < top else f"{words}\n(off the scale)"
    axes.axhline(room / unit, color="#b02a22", linewidth=1.3, linestyle="--", label=label)


def chart(steps: Sequence[tuple[Timeline, dict[str, Any]]]) -> Chart:
    """Return the timeline of one step, or of a step before and after a change on one scale."""
    figure = Chart(figsize=(8, 0.9 + 2.5 * len(steps)), layout="constrained", facecolor="white")
    peak = max(max(timeline.peak_bytes for timeline, _ in steps), 1)
    limits = [room for timeline, _ in steps if (room := _limit(timeline)[0]) <= _FARTHEST_LIMIT * peak]
    top = 1.13 * max([peak, *limits])
    panels = figure.subplots(len(steps), squeeze=False)[:, 0]
    for word, axes, (timeline, data) in zip(("Before", "After"), panels, steps, strict=False):
        _draw(axes, timeline, top)
        if len(steps) > 1:
            axes.set_title(printable(f"{word}: {verdict(data)}"), loc="left", fontsize=10, **_LITERAL)
    panels[-1].set_xlabel("operations in order; the width is not time", color="#555555", fontsize=9)
    heading = title(steps[0][1]) if len(steps) == 1 else change(steps[0][1], steps[1][1])
    figure.suptitle(printable(heading), weight="bold", fontsize=min(11, 880 / len(heading)), **_LITERAL)
    entries: dict[str, Any] = {}
    for axes in panels:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    order = [category.value for category in COLOURS]
    names = sorted(entries, key=lambda name: -order.index(name) if name in order else -len(order))
    place: Any = "outside right center"  # matplotlib's annotations lack it
    legend = figure.legend([entries[name] for name in names], names, loc=place, frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set(**_LITERAL)
    return figure
