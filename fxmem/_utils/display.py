"""Tables and notes that show themselves as text or HTML, and files that are written whole or not at all."""

from __future__ import annotations

import html
import os
import shutil
import textwrap
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fxmem.errors import InputError

_WIDTH = 100


def printable(text: str) -> str:
    """Return `text` with the characters that would steer a terminal or break XML spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Bar(str):
    """A cell of a table that is a row of characters in a terminal, and a solid bar in HTML."""


def _escaped(text: str) -> str:
    if isinstance(text, Bar):
        return f'<div style="width:{len(text) / 2}em;height:.8em;background:#e8743b"></div>'
    return html.escape(printable(text))


@dataclass(frozen=True)
class Table:
    """Rows of text. `align` has an "l" or an "r" for each column."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str

    def as_text(self) -> str:
        from tabulate import tabulate  # it takes longer to load than all of `fxmem --help`

        # tabulate strips the leading spaces that show nesting, but leaves a character that is no space.
        rows = [[_pin_indent(printable(cell)) for cell in row] for row in self.rows]
        body = tabulate(
            rows,
            self.headers,
            tablefmt="simple" if self.headers else "plain",
            colalign=["right" if side == "r" else "left" for side in self.align] if rows else None,
            disable_numparse=True,
        )
        return f"{printable(self.title)}\n{textwrap.indent(body.replace(_PIN, ' '), '  ')}"

    def as_html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            styles = (f"text-align:{'right' if side == 'r' else 'left'};{_CELL}" for side in self.align)
            pairs = zip(styles, cells, strict=True)
            return "<tr>" + "".join(f'<{tag} style="{s}">{_escaped(c)}</{tag}>' for s, c in pairs) + "</tr>"

        head = f"<thead>{row(self.headers, 'th')}</thead>" if self.headers else ""
        body = "\n".join(row(cells, "td") for cells in self.rows)
        return f"<h4>{_escaped(self.title)}</h4>\n<table>{head}<tbody>\n{body}\n</tbody></table>"


_CELL = "white-space:pre-wrap;padding:2px 8px"
_PIN = "\ue000"  # private use, so `printable` never lets it through


def _pin_indent(cell: str) -> str:
    return _PIN + cell[1:] if cell.startswith(" ") else cell


@dataclass(frozen=True)
class Notes:
    """Sentences under a title."""

    title: str
    items: Sequence[str]

    def as_text(self) -> str:
        wrapper = textwrap.TextWrapper(
            _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_long_words=False
        )
        wrapper.break_on_hyphens = False
        return "\n".join([printable(self.title), *(wrapper.fill(_one_line(item)) for item in self.items)])

    def as_html(self) -> str:
        items = "\n".join(f"<li>{html.escape(_one_line(item))}</li>" for item in self.items)
        return f"<h4>{_escaped(self.title)}</h4>\n<ul>\n{items}\n</ul>"


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


@dataclass(frozen=True)
class Code:
    """Lines to copy, under a title."""

    title: str
    text: str

    def _lines(self) -> list[str]:
        return [printable(line) for line in self.text.rstrip("\n").split("\n")]

    def as_text(self) -> str:
        return "\n".join([printable(self.title), *(f"    {line}".rstrip() for line in self._lines())])

    def as_html(self) -> str:
        body = "\n".join(map(html.escape, self._lines()))
        return f"<h4>{_escaped(self.title)}</h4>\n<pre>{body}</pre>"


Section = Table | Notes | Code


def as_text(sections: Sequence[Section]) -> str:
    return "\n\n".join(section.as_text() for section in sections)


def as_html(sections: Sequence[Section]) -> str:
    return "<div>\n" + "\n".join(section.as_html() for section in sections) + "\n</div>"


_HEAD = """\
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff }
body { max-width: 76em; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h4 { font-size: 1.15em; margin: 1.6em 0 .4em }
table { display: block; overflow-x: auto; border-collapse: collapse; font-variant-numeric: tabular-nums }
th { border-bottom: 1px solid #8a8a8a }
tbody tr:nth-child(even) { background: #f5f5f5 }
pre { background: #f5f5f5; padding: .6em 1em; overflow-x: auto }
figure { margin: 1.5em 0 }
svg { max-width: 100%; height: auto }
</style>
"""


def html_page(title: str, body: str) -> str:
    """Return a whole document around the markup `body`."""
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<head>\n{_HEAD}<title>{_escaped(title)}</title>\n</head>\n'
        f"<body>\n<h1>{_escaped(title)}</h1>\n{body}\n</body>\n</html>\n"
    )


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{path!r} is not a path.")
    return Path(os.path.expanduser(path))


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`. If that fails, a file that was there stays as it was."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(content)
            return
        target = Path(os.path.realpath(path))  # write through a link, as `open` would
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError("the file is read-only")
        try:
            draft.write_bytes(content)
            if target.is_file():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot write {str(path)!r}: {getattr(error, 'strerror', None) or error}."
        ) from error
