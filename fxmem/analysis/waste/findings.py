"""What a loop wastes, as plain data that displays itself and quotes the user's source."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
import linecache
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

from fxmem._utils import display
from fxmem._utils.display import Notes, Section, Table
from fxmem._utils.privacy import data_without_folders, without_folders
from fxmem._utils.units import format_bytes
from fxmem.analysis.mixed_batches import Batches
from fxmem.analysis.reserved_memory import Cache
from fxmem.graph import Site

TITLES = {
    "growth": "grows with each step",
    "loss_graph": "loss kept with its graph",
    "missing_no_grad": "forward without no_grad",
    "last_output": "last step's output",
    "last_gradients": "last step's gradients",
    "held": "held after last use",
    "no_optimizer": "gradients for no optimizer",
    "summed_losses": "losses summed before backward",
    "idle_checkpointing": "checkpointing does nothing",
}


@dataclass(frozen=True, repr=False)
class Finding:
    """One thing that the loop holds for nothing. `kind` is a key of `TITLES`."""

    kind: str
    file: str
    line: int
    bytes: int  # the most that one step's share of it holds at a time
    saving_bytes: int  # what fixing it alone takes off the peak
    growth_bytes: int  # what each step adds
    message: str

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    @property
    def place(self) -> str:
        return short(self.file, self.line)

    def __repr__(self) -> str:
        return display.printable(f"{self.place}: {self.message}")


@dataclass(frozen=True, repr=False)
class Waste(Sequence[Finding]):
    """A loop's findings, the gravest first, and what its allocator reserves. Sizes are predicted bytes."""

    findings: tuple[Finding, ...] = ()
    saving_bytes: int = 0  # what fixing all of them takes off the peak
    cache: Cache | None = None  # None on the CPU
    batches: Batches | None = None  # None without `batches=`
    own_step: bool = False

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Finding]: ...
    def __getitem__(self, index: int | slice) -> Finding | Sequence[Finding]:
        return self.findings[index]

    def __len__(self) -> int:
        return len(self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-ready data."""
        findings = [{**dataclasses.asdict(each), "source": each.source} for each in self.findings]
        return {
            "findings": data_without_folders(findings),
            "saving_bytes": self.saving_bytes,
            "cache": self.cache.to_dict() if self.cache else None,
            "batches": self.batches.to_dict() if self.batches else None,
            "own_step": self.own_step,
        }

    def sections(self) -> list[Section]:
        """Return what belongs in a report: nothing for a built-in loop with one batch and no finding."""
        with_cache = self.own_step or self.batches is not None
        return [*self._findings(), *self._allocator(with_cache)]

    def _findings(self) -> list[Section]:
        if not self.findings:
            return []
        rows = [
            (
                each.place,
                TITLES.get(each.kind, each.kind),
                format_bytes(each.bytes) + (" a step" if each.growth_bytes else ""),
                format_bytes(each.saving_bytes) if each.saving_bytes else "-",
            )
            for each in self.findings
        ]
        together = f": {format_bytes(self.saving_bytes)} of the peak in all" if self.saving_bytes else ""
        return [
            Table(f"What the loop wastes{together}", ("Line", "What", "Holds", "Off the peak"), rows, "llrr"),
            Notes("To stop that", [f"{each.place}: {each.message}" for each in self.findings]),
        ]

    def _allocator(self, with_cache: bool) -> list[Section]:
        return [
            *(self.batches.sections() if self.batches else ()),
            *(self.cache.sections() if self.cache and with_cache else ()),
        ]

    def _alone(self) -> list[Section]:
        nothing = (
            "The loop holds nothing of weight after its last use, and does not grow."
            if self.own_step
            else "The loop does not grow. Pass your own as step= to have its lines checked."
        )
        return [*(self._findings() or [Notes("No waste found", [nothing])]), *self._allocator(True)]

    def __repr__(self) -> str:
        return display.as_text(self._alone())

    def _repr_html_(self) -> str:
        return display.as_html(self._alone())


_STORING_METHODS = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "setdefault"})
_LONGEST_QUOTE = 72
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input-")


def short(file: str, line: int) -> str:
    name = "cell" if _NOTEBOOK_CELL.search(file) else os.path.basename(file)
    return f"{name}:{line}" if file else "an unknown line"


def mention(site: Site, beside: Site) -> str:
    """Name a line for a reader who is looking at `beside`: by its code if that is short, else by number."""
    code = without_folders(linecache.getline(site.file, site.line).split("  #")[0].strip())
    place = f"line {site.line}" if site.file and site.file == beside.file else short(site.file, site.line)
    if not code or len(code) > _LONGEST_QUOTE or code.count("(") != code.count(")"):
        return place
    return f"`{code}`" if site.source == beside.source else f"`{code}` ({place})"


def storing_line(made: Site) -> Site:
    """Return the line that puts what `made` assigns into a container, or `made` if none is plain to see.

    Storing a tensor runs no operation, so no capture sees it.
    """
    function = _function_around(made)
    if function is None:
        return made
    statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt)]
    statements.sort(key=lambda node: node.lineno)
    names: set[str] = set()
    for node in statements:
        if isinstance(node, ast.Assign) and _has(node, made.line):
            names = {name for target in node.targets for name in _names(target)}
        elif any(names.intersection(_names(value)) for value in _stored(node)):
            return Site(None, made.file, node.lineno)
    return made


def _function_around(site: Site) -> ast.AST | None:
    """Parse the innermost function that holds a line. The rest of its file need not be Python."""
    lines = linecache.getlines(site.file)
    for first in reversed(range(min(site.line, len(lines)))):
        if not lines[first].lstrip().startswith("def "):
            continue
        with contextlib.suppress(SyntaxError, ValueError, tokenize.TokenError):
            block = inspect.getblock(lines[first:])
            if first + len(block) >= site.line:
                opening = "if True:\n" if lines[first][0].isspace() else "\n"
                return ast.increment_lineno(ast.parse(opening + "".join(block)), first - 1)
    return None


def _has(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _stored(node: ast.stmt) -> list[ast.expr]:
    """Return the expressions that a statement puts into a container."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr=method), arguments)) if method in _STORING_METHODS:
            return arguments
        case ast.Assign([ast.Subscript()], value) | ast.AugAssign(value=ast.List() | ast.Tuple() as value):
            return [value]
    return []


def _names(node: ast.expr) -> Iterator[str]:
    """Yield the variables whose memory the value of an expression shares."""
    match node:
        case ast.Name(name):
            yield name
        case ast.Tuple(items) | ast.List(items) | ast.Dict(values=items):
            for item in items:
                yield from _names(item)
        case ast.Attribute(value) | ast.Subscript(value) | ast.Call(ast.Attribute(value, "detach")):
            yield from _names(value)
