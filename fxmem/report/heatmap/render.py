"""A Graphviz graph that can be drawn on a machine with no Graphviz installed."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import graphviz

from fxmem._utils.display import as_path, write_file
from fxmem.errors import FxmemError

_GRAPHVIZ = threading.Lock()  # the library keeps global state


def _bundled_graphviz() -> Any:
    """Return pygraphviz if it holds Graphviz itself, as it does from version 2 on."""
    try:
        import pygraphviz
    except ImportError:
        return None
    return pygraphviz if int(pygraphviz.__version__.partition(".")[0]) >= 2 else None


@contextmanager
def _without_font_warnings() -> Iterator[None]:
    """Keep the bundled fontconfig's remarks on a newer system's files off stderr, and pass on all else."""
    try:
        stderr = os.dup(2)
    except OSError:  # a windowed program has none
        yield
        return
    with tempfile.TemporaryFile() as heard, os.fdopen(stderr, "wb") as real:
        os.dup2(heard.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            heard.seek(0)
            real.writelines(line for line in heard if not line.startswith(b"Fontconfig warning"))


_NO_RENDERER = (
    "Drawing needs Graphviz. Run `pip install 'pygraphviz>=2'` (fxmem's `viz` extra holds it), or install "
    "Graphviz so that `dot` is on the PATH. Saving as .dot needs neither."
)


class Picture(graphviz.Digraph):
    """A `graphviz.Digraph` whose `pipe`, `render`, `view` and notebook display need no `dot` program."""

    def pipe(
        self,
        format: str | None = None,
        renderer: str | None = None,
        formatter: str | None = None,
        neato_no_op: bool | int | None = None,
        quiet: bool = False,
        *,
        engine: str | None = None,
        encoding: str | None = None,
    ) -> Any:
        """Return the drawing as bytes, or as text if `encoding` is given."""
        library = _bundled_graphviz()
        if library is None or neato_no_op:
            try:
                return super().pipe(
                    format=format,
                    renderer=renderer,
                    formatter=formatter,
                    neato_no_op=neato_no_op,
                    quiet=quiet,
                    engine=engine,
                    encoding=encoding,
                )
            except graphviz.ExecutableNotFound:
                raise FxmemError(_NO_RENDERER) from None
        parts = (format or self.format, renderer or self.renderer, formatter or self.formatter)
        if parts[0].lower() not in graphviz.FORMATS:
            raise FxmemError(f"{parts[0]!r} is not a Graphviz format. Use 'svg', 'png' or 'pdf'.")
        wanted = ":".join(filter(None, parts)).lower()
        with _GRAPHVIZ, _without_font_warnings():
            try:
                drawing = library.AGraph(string=self.source).draw(format=wanted, prog=engine or self.engine)
            except ValueError as error:
                raise FxmemError(f"Graphviz could not draw this graph as {wanted!r}: {error}") from error
        return drawing if encoding is None else drawing.decode(encoding)

    def render(
        self,
        filename: os.PathLike[str] | str | None = None,
        directory: os.PathLike[str] | str | None = None,
        view: bool = False,
        cleanup: bool = False,
        format: str | None = None,
        renderer: str | None = None,
        formatter: str | None = None,
        neato_no_op: bool | int | None = None,
        quiet: bool = False,
        quiet_view: bool = False,
        *,
        outfile: os.PathLike[str] | str | None = None,
        engine: str | None = None,
        raise_if_result_exists: bool = False,
        overwrite_source: bool = False,
    ) -> str:
        """Save the source and the drawing as any `graphviz.Digraph` does; return the drawing's path."""
        target = None if outfile is None else as_path(outfile)
        if target is not None:
            format = format or target.suffix[1:].lower()
            filename = filename or target.with_suffix(".gv")
        format = format or self.format
        drawing = self.pipe(format, renderer, formatter, neato_no_op, quiet, engine=engine)
        source = Path(self.save(filename, directory=directory))
        if target is None:
            suffixes = filter(None, (formatter or self.formatter, renderer or self.renderer, format))
            target = source if overwrite_source else Path(".".join((str(source), *suffixes)))
        elif directory is not None:
            target = Path(directory, target)
        if raise_if_result_exists and target.exists():
            raise graphviz.FileExistsError(f"output file exists: {str(target)!r}")
        target.parent.mkdir(parents=True, exist_ok=True)
        write_file(target, drawing)
        if cleanup and source != target:
            source.unlink()
        if view or quiet_view:
            graphviz.view(target, quiet=quiet_view)
        return str(target)
