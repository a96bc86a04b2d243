"""Draw one scene, or two side by side, coloured by what each box holds at the peak."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import graphviz
import networkx as nx

from fxmem._utils.display import printable
from fxmem._utils.units import format_bytes
from fxmem.errors import InputError
from fxmem.graph import Category
from fxmem.report.heatmap.render import Picture
from fxmem.report.heatmap.scene import Box, Frame, Scene
from fxmem.report.tables import change, share, title, unit_for, verdict

# Each fill with its text colour. Lightness falls at every step, so the order shows in grey and with any
# kind of colour blindness.
SCALE = (
    ("#fff8e6", "#1a1a1a"),
    ("#ffe0a0", "#1a1a1a"),
    ("#fbb060", "#1a1a1a"),
    ("#e8743b", "#1a1a1a"),
    ("#b02a22", "#ffffff"),
)
_PEAK, _LINE, _QUIET, _MARK = "#0060c0", "#8a8a8a", "#555555", "#111111"
_FONT = "Helvetica,Arial,sans-serif"

_BOX_SIZE = {"width": "2.4", "height": "0.25", "margin": "0.14,0.03"}
_ROUND_NUMBERS = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 10)
_LONGEST_NAME = 72

MOST_BOXES = 1000
# Graphviz places an arrow once for every row that it spans, so only so many rows of arrows are drawn.
_SPARE_ROWS, _ROWS_PER_BOX = 150, 2
_MOST_POLISHED_BOXES = 150


@dataclass(frozen=True)
class Panel:
    scene: Scene
    data: dict[str, Any]  # its report's


def _text(
    text: str, size: int = 11, color: str = "", bold: bool = False, longest: int = _LONGEST_NAME
) -> str:
    """Return markup that shows `text` as it is. Graphviz expands backslashes even in HTML labels."""
    if len(text) > longest:
        text = f"{text[: longest // 2]}...{text[3 - longest // 2 :]}"
    markup = html.escape(printable(text)).replace("\\", "\\\\") or " "
    colored = f' color="{color}"' if color else ""
    return f'<font point-size="{size}"{colored}>{f"<b>{markup}</b>" if bold else markup}</font>'


def _line(text: str, size: int = 11, color: str = _QUIET, bold: bool = False) -> str:
    return _text(text, size, color, bold, longest=2 * _LONGEST_NAME)


def _tooltip(text: str) -> str:
    """Graphviz reads a tooltip's backslashes twice: for line breaks, and then for names."""
    return graphviz.escape(graphviz.escape(html.escape(printable(text[-1000:]), quote=False)))


def _table(rows: list[str], attributes: str = 'cellpadding="1" cellspacing="0"') -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellborder="0" {attributes}>{body}</table>'


def _cell(markup: str, attributes: str = "") -> str:
    return f"<td {attributes}>{markup}</td>"


def _colour_step(hottest: int) -> float:
    """Return the round number of bytes that each colour spans."""
    unit = unit_for(hottest)[1]
    least = max(hottest, 1) / len(SCALE) / unit
    power = 10.0 ** math.floor(math.log10(least))
    return unit * next(digits * power for digits in _ROUND_NUMBERS if digits * power >= least)


def _long_arrows(flow: nx.DiGraph) -> set[tuple[Box, Box]]:
    """Return the arrows to leave out, the longest first. Each box keeps its shortest way in."""
    rows: dict[Box, int] = {}
    spans: dict[tuple[Box, Box], int] = {}
    for box in flow:
        sources = sorted(flow.pred[box], key=lambda source: rows.get(source, -1))
        rows[box] = rows.get(sources[-1], 0) + 1 if sources else 0
        spans |= {(source, box): rows[box] - rows.get(source, rows[box] - 1) for source in sources[:-1]}
    arrows = sorted(spans, key=spans.__getitem__)
    totals = accumulate(spans[arrow] for arrow in arrows)
    room = _SPARE_ROWS + _ROWS_PER_BOX * len(flow)
    return {arrow for arrow, total in zip(arrows, totals, strict=True) if total > room}


class _Heatmap:
    def __init__(self, panels: Sequence[Panel]) -> None:
        self.panels = panels
        parts = (part for panel in panels for part in panel.scene.walk())
        self.ids = {part: f"n{at}" for at, part in enumerate(parts)}
        self.left_out = {arrow for panel in panels for arrow in _long_arrows(panel.scene.flow)}
        self.hottest = max((part.bytes for part in self.ids if isinstance(part, Box)), default=0)
        self.step = _colour_step(self.hottest)

    def draw(self) -> Picture:
        boxes = sum(isinstance(part, Box) for part in self.ids)
        if boxes > MOST_BOXES:
            raise InputError(
                f"This heatmap would have {boxes} boxes, and the most that is drawn is {MOST_BOXES}. Pass a "
                "smaller depth=, or zoom into one part with module=. timeline() and the tables take any size."
            )
        picture = Picture(
            name="heatmap",
            format="svg",
            graph_attr={"fontname": _FONT, "nodesep": "0.25", "ranksep": "0.18", "pad": "0.2"},
            node_attr={"fontname": _FONT, "shape": "box", "style": "filled,rounded", **_BOX_SIZE},
            edge_attr={"color": _QUIET, "arrowsize": "0.6", "tooltip": " "},
        )
        picture.attr(newrank="true", tooltip=" ")
        if boxes > _MOST_POLISHED_BOXES:
            picture.attr(splines="line", nslimit="0.2", mclimit="0.1")
        if len(self.panels) == 1:
            self._add_panel(picture, self.panels[0])
        else:
            for word, panel in zip(("Before", "After"), self.panels, strict=True):
                with picture.subgraph(name=f"cluster_{word}") as side:
                    self._add_panel(side, panel)
                    peak = f"{word}: {format_bytes(panel.data['peak_bytes'])}, {verdict(panel.data)}"
                    rows = [_cell(_line(peak, 13, _MARK, True)), *map(_cell, _subtitles(panel))]
                    side.attr(label=f"<{_table(rows)}>", labelloc="t", peripheries="0")
        # Set last, or the clusters would inherit it.
        picture.attr(label=f"<{self._title_and_legend()}>", labelloc="t")
        return picture

    def _add_panel(self, graph: graphviz.Digraph, panel: Panel) -> None:
        for part in panel.scene.parts:
            self._add(graph, part, panel)
        flow = panel.scene.flow.copy()
        flow.remove_edges_from(self.left_out)
        order = {box: at for at, box in enumerate(flow)}
        for reader in flow:
            # Heavy edges are drawn straight, so each box sits under the last one that fed it.
            main = max(
                flow.predecessors(reader), key=lambda box: (flow.in_degree(box) > 0, order[box]), default=None
            )
            for source, attributes in flow.pred[reader].items():
                back = (
                    {"constraint": "false"}
                    if order[source] > order[reader] and flow.in_degree(source)
                    else {}
                )
                weight = "20" if source is main else "1"
                graph.edge(self.ids[source], self.ids[reader], weight=weight, **back, **attributes)

    def _add(self, graph: graphviz.Digraph, part: Box | Frame, panel: Panel) -> None:
        if isinstance(part, Box):
            self._add_box(graph, part, panel)
            return
        with graph.subgraph(name=f"cluster_{self.ids[part]}") as frame:
            aside = "  ".join(filter(None, (share(part.bytes, panel.data["peak_bytes"]), part.marks.note)))
            label = _text(part.name, bold=True) + _text(f"  {aside}", color=_QUIET)
            frame.attr(label=f"<{label}>", labeljust="l", labelloc="t", peripheries="1")
            if part.marks.region:
                frame.attr(style="rounded,dashed", color=_MARK, penwidth="2")
            else:
                frame.attr(style="rounded", color=_LINE, penwidth="1")
            frame.attr(tooltip=_tooltip(f"{part.path}: {format_bytes(part.bytes)}"))
            for inner in part.parts:
                self._add(frame, inner, panel)

    def _add_box(self, graph: graphviz.Digraph, box: Box, panel: Panel) -> None:
        nbytes, marks = box.bytes, box.marks
        fill, ink = SCALE[sum(nbytes > self.step * step for step in range(1, len(SCALE)))]
        rows = [_cell(_text(box.name, 12, ink, True) + (_text(f"  {box.kind}", 10, ink) if box.kind else ""))]
        if nbytes:
            size = _text(f"{format_bytes(nbytes)} ({share(nbytes, panel.data['peak_bytes'])})", 11, ink)
            category, part = box.held.most_common(1)[0]
            mostly = category.value if part >= 0.95 * nbytes else f"{share(part, nbytes)} {category.value}"
            rows.append(_cell(size + ("" if category is Category.INPUTS else _text(f"  {mostly}", 10, ink))))
        if marks.note:
            rows.append(_cell(f"<i>{_text(marks.note, 10, ink)}</i>"))
        border = {"color": _MARK if marks.region or marks.cast else _LINE}
        if marks.region:
            border |= {"style": "filled,rounded,dashed", "penwidth": "2"}
        if marks.cast:
            border["peripheries"] = "2"
        if box is panel.scene.peak:
            mark = _text(f"PEAK: {_peak_operation(panel.data)}", 10, "#ffffff", True)
            rows.append(_cell(mark, f'bgcolor="{_PEAK}" cellpadding="2"'))
            border |= {"color": _PEAK, "penwidth": "2" if marks.cast else "3"}
        details = ", ".join(f"{key.value} {format_bytes(part)}" for key, part in box.held.most_common())
        tooltip = _tooltip(f"{box.path}: {details or 'nothing at the peak'}")
        graph.node(self.ids[box], f"<{_table(rows)}>", fillcolor=fill, tooltip=tooltip, **border)

    def _title_and_legend(self) -> str:
        first, last = self.panels[0], self.panels[-1]
        if first is last:
            lines = [_line(title(last.data), 15, _MARK, True), *_subtitles(last)]
        else:
            lines = [_line(change(first.data, last.data), 15, _MARK, True)]
        if self.left_out:
            lines.append(_line(f"{len(self.left_out)} long arrows are left out"))
        name, unit = unit_for(self.hottest)
        swatches = "".join(
            _cell(
                _text(f"up to {self.step * step / unit:g} {name}", 10, ink),
                f'bgcolor="{fill}" border="1" color="{_LINE}"',
            )
            for step, (fill, ink) in enumerate(SCALE, 1)
        )
        rows = [
            *map(_cell, lines),
            _cell(_line("Legend: memory held at the peak", 10), 'height="22" valign="bottom"'),
            _cell(_table([swatches], 'cellpadding="5" cellspacing="0"')),
        ]
        if outlines := self._outlines():
            rows.append(_cell(_table([outlines], 'cellpadding="4" cellspacing="3"')))
        return _table(rows, 'cellpadding="2" cellspacing="0"')

    def _outlines(self) -> str:
        cells = ""
        if any(part.marks.region for part in self.ids):
            words = _text("checkpoint region: recomputed in backward", 10)
            cells += _cell(words, f'border="2" style="dashed" color="{_MARK}"')
        if dtypes := sorted({part.marks.cast for part in self.ids} - {""}):
            inner = _cell(_text(f"casts to {', '.join(dtypes)}", 10), f'border="1" color="{_MARK}"')
            cells += _cell(
                _table([inner], 'cellpadding="2" cellspacing="0"'),
                f'border="1" cellpadding="2" color="{_MARK}"',
            )
        return cells


def _peak_operation(data: dict[str, Any]) -> str:
    op = data["peak_operation"]
    return f"{op['name'].removeprefix('aten.')} in {'recomputation' if op['recomputed'] else op['phase']}"


def _subtitles(panel: Panel) -> list[str]:
    scene, data = panel.scene, panel.data
    if not scene.subject:
        sizes = sorted(data["breakdown"].items(), key=lambda item: -item[1])[:4]
        return [
            _line(", ".join(f"{key} {share(size, data['peak_bytes'])}" for key, size in sizes if size) or " ")
        ]
    held = sum(box.bytes for box in scene.boxes)
    lines = [f"{scene.subject} holds {format_bytes(held)} ({share(held, data['peak_bytes'])}) at the peak"]
    if scene.peak is None:
        place = data["peak_operation"]["module"]
        lines.append(f"The peak is elsewhere: {_peak_operation(data)}{f', {place}' if place else ''}")
    return [_line(line) for line in lines]


def heatmap(panels: Sequence[Panel]) -> Picture:
    """Return the picture of one step, or of a step before and after a change."""
    return _Heatmap(panels).draw()
