"""A report as one HTML file that needs no network."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fxmem._utils import display
from fxmem._utils.display import Notes, Section
from fxmem.errors import FxmemError


def _or_why_not(title: str, markup: Callable[[], str]) -> str:
    """Return a part of the page, or a note on why it is missing."""
    try:
        return markup()
    except FxmemError as error:
        return Notes(f"{title} is left out", [str(error)]).as_html()


def _figure(svg: str) -> str:
    return f"<figure>{svg[svg.index('<svg') :]}</figure>"


def page(
    title: str,
    sections: Sequence[Section],
    *,
    timeline: Callable[[], str],
    heatmap: Callable[[], str],
    waste: Sequence[Section],
    advice: Callable[[], Sequence[Section]],
) -> str:
    """Return the page. `sections` start with the summary, and the pictures are SVG documents."""
    parts = [
        display.as_html(sections[:1]),
        _or_why_not("The timeline", lambda: _figure(timeline())),
        _or_why_not("The heatmap", lambda: _figure(heatmap())),
        display.as_html([*sections[1:], *waste]),
        _or_why_not("The advice", lambda: display.as_html(advice())),
    ]
    return display.html_page(title, "\n".join(parts))
