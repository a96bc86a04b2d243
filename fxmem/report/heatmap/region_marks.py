"""Which modules run in regions or with casts.

This is read off the step graph, so it holds for any rewrite and for the model's own checkpoints alike.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxmem.analysis import Timeline
from fxmem.graph import Category, Operation, Phase


@dataclass(frozen=True)
class Marks:
    """How a box or a frame is outlined."""

    region: bool = False
    note: str = ""  # how much of it is in regions, if not all
    cast: str = ""  # the dtype that it casts to


def _outwards(path: str) -> Iterator[str]:
    """Yield a module's path, then those of the modules around it."""
    yield path
    while path:
        path = path.rpartition(".")[0]
        yield path


def _narrows(op: Operation) -> str:
    """Return the dtype to which `op` casts down, if it does."""
    if len(op.reads) != 1 or len(op.allocates) != 1 or "_to_copy" not in str(op.target):
        return ""
    source, result = op.reads[0].value.dtype, op.allocates[0].value.dtype
    is_narrower = source.is_floating_point and result.is_floating_point and result.itemsize < source.itemsize
    return str(result).removeprefix("torch.") if is_narrower else ""


def _parks(op: Operation) -> bool:
    """Whether `op` copies an activation to the host in the form in which offloading does."""
    return any(not storage.counted for storage in op.writes) and any(
        storage.counted and storage.category is Category.ACTIVATIONS for storage in op.reads
    )


class Marker:
    """Gives the marks of the modules and operations of one step."""

    def __init__(self, timeline: Timeline) -> None:
        inside = [
            (op.site.module, op)
            for op in timeline.operations
            if op.target is not None and op.site.module is not None
        ]
        forward = [(path, op) for path, op in inside if op.phase is Phase.FORWARD]
        self._recomputed = {(op.site, op.target) for _, op in inside if op.recomputed}
        self._in_regions = {path for path, op in inside if op.recomputed}
        self._offloaded = {outer for path, op in forward if _parks(op) for outer in _outwards(path)}
        self._touched = {outer for path in self._in_regions for outer in _outwards(path)}
        # A parent's own sums and reshapes save nothing, so they may lie outside a region unseen.
        working = {path for path, op in forward if op.allocates or op.writes}
        parents = {outer for path in working if path for outer in _outwards(path.rpartition(".")[0])}
        outside = working - parents - self._in_regions
        self._not_whole = {outer for path in outside for outer in _outwards(path)}

        casts = [(path, op, dtype) for path, op in forward if (dtype := _narrows(op))]
        # A model in one dtype casts too, around its norms. Only mixed precision casts weights.
        self._mixed = any(op.reads[0].category is Category.PARAMETERS for _, op, _ in casts)
        self._own_casts = {path: dtype for path, _, dtype in casts if self._mixed}
        self._casts: dict[str, str] = defaultdict(str)
        for path, dtype in self._own_casts.items():
            self._casts.update(dict.fromkeys(_outwards(path), dtype))

    def of_modules(self, paths: Sequence[str]) -> Marks:
        """Return the marks of modules that are drawn as one box, their children included."""
        extents = Counter(path not in self._not_whole for path in paths if path in self._touched)
        notes = [_extent(extents[True], extents[False], len(paths))]
        if offloaded := sum(path in self._offloaded for path in paths):
            notes.append("offloaded" if offloaded == len(paths) else f"{offloaded} of {len(paths)} offloaded")
        cast = max((self._casts[path] for path in paths), default="")
        return Marks(bool(extents or offloaded), ", ".join(filter(None, notes)), cast)

    def of_own_code(self, paths: Sequence[str]) -> Marks:
        """Return the marks of what modules do in their own `forward`."""
        count = sum(path in self._in_regions for path in paths)
        cast = max((self._own_casts.get(path, "") for path in paths), default="")
        return Marks(count > 0, _extent(count, 0, len(paths)), cast)

    def of_frame(self, paths: Sequence[str]) -> Marks:
        """Return the marks of opened modules. What is only partly in regions shows that on its boxes."""
        count = sum(path in self._touched and path not in self._not_whole for path in paths)
        return Marks(count > 0, _extent(count, 0, len(paths)))

    def of_operations(self, operations: Sequence[Operation], blocks: int) -> Marks:
        """Return the marks of the same operation in each of so many blocks."""
        count = len({op.site.module for op in operations if (op.site, op.target) in self._recomputed})
        return Marks(count > 0, _extent(count, 0, blocks), _narrows(operations[0]) if self._mixed else "")


def _extent(whole: int, partly: int, total: int) -> str:
    if whole == total or not whole + partly:
        return ""
    if partly == total:
        return "partly in regions"
    counts = [f"{whole} of {total} in regions"] if whole else []
    if partly:
        counts.append(f"{partly} partly" if whole else f"{partly} of {total} partly in regions")
    return ", ".join(counts)
