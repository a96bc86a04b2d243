"""What a check hands in to be weighed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from fxmem.graph import Operation, Site, Storage


class Idle(NamedTuple):
    """Operations, both ends included, during which a storage is alive and need not be."""

    storage: Storage
    first: int
    last: int


@dataclass
class Suspect:
    """A finding before it is weighed."""

    kind: str
    site: Site
    message: tuple[str, str]  # before and after its size
    idle: list[Idle] = field(default_factory=list)
    growth_bytes: int = 0
    size: int = 0  # if given, it is a finding however small


def line_of(op: Operation) -> Site:
    """Return the line of the loop that led to an operation or, with no loop of the user's, its own."""
    site = op.caller or op.site
    return Site(None, site.file, site.line)
