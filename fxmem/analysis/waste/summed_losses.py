"""Losses of several forwards that are added up, so that all their graphs are alive until one backward."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from fxmem.analysis import Lifetime, Timeline
from fxmem.analysis.waste.findings import mention
from fxmem.analysis.waste.suspect import Idle, Suspect, line_of
from fxmem.analysis.waste.unused_autograd import unused_operations
from fxmem.graph import Category, Operation, Phase, Storage

_LINEAR = frozenset({"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "clone", "_to_copy", "copy"})
_SCALING = frozenset({"mul", "div"})


@dataclass
class _Pass:
    """The forward and the loss of one term of the sum."""

    first: int
    last: int
    weights: set[Storage]


def _name(op: Operation) -> str:
    return getattr(op.target, "__name__", "").split(".")[0].rstrip("_")


def _is_linear(op: Operation) -> bool:
    scales = (
        _name(op) in _SCALING and len(op.tracks) == 1 and (_name(op) == "mul" or op.tracks == op.reads[:1])
    )
    return op.site.module is None and (_name(op) in _LINEAR or scales)


def summed_losses(timeline: Timeline) -> Iterator[Suspect]:
    operations = timeline.operations
    unused = set(unused_operations(operations))  # a last sum is among them: its backward runs no operation
    calls = [(index, op) for index, op in enumerate(operations) if op.target is not None]
    tracked = []
    for is_backward, run in groupby(calls, lambda call: call[1].phase is Phase.BACKWARD):
        if not is_backward:
            tracked = [(at, op) for at, op in run if op.tracks and (op.allocates or op.writes)]
            tracked = [(at, op) for at, op in tracked if op not in unused or _is_linear(op)]
        elif suspect := _before_one_backward(timeline, tracked):
            yield suspect


def _before_one_backward(timeline: Timeline, tracked: Sequence[tuple[int, Operation]]) -> Suspect | None:
    """The gradient of a sum is the sum of the gradients: terms that share only weights can go one by one."""
    inner: set[Storage] = set()  # what reaches the loss through anything but sums and constant factors
    sums, others = [], []
    for index, op in reversed(tracked):
        if _is_linear(op) and inner.isdisjoint((*op.allocates, *op.writes)):
            sums.append(op)
        else:
            inner.update(op.tracks)
            others.append((index, op))
    adding = next((op for op in reversed(sums) if len(op.tracks) > 1), None)
    if adding is None:
        return None
    passes = _passes(others[::-1])
    uses = Counter(weight for each in passes for weight in each.weights)
    passes = [each for each in passes if any(uses[weight] > 1 for weight in each.weights)]
    if any(one.last > other.first for one, other in pairwise(passes)):
        return None
    saved: list[list[Lifetime]] = [[] for _ in passes]
    starts = [each.first for each in passes]
    for life in timeline.lifetimes:
        at = bisect_right(starts, life.born) - 1
        is_saved = life.released is not None and timeline.operations[life.released].phase is Phase.BACKWARD
        if at >= 0 and life.born <= passes[at].last and is_saved:
            saved[at].append(life)
    saved = [lives for lives in saved if lives]
    if len(saved) < 2:
        return None
    largest = max(saved, key=lambda lives: sum(life.storage.nbytes for life in lives))
    idle = [
        Idle(e.storage, e.born, e.released or 0) for lives in saved if lives is not largest for e in lives
    ]
    site = line_of(adding)
    message = (
        f"{mention(site, site)} adds up the losses of {len(saved)} forwards before one backward, so all "
        "their graphs are alive at once: ",
        " more than one needs. Call backward() on each loss as it is made, with the same factor. The "
        "gradients add up to the same.",
    )
    return Suspect("summed_losses", site, message, idle)


def _passes(tracked: Sequence[tuple[int, Operation]]) -> list[_Pass]:
    """Return the sets of operations that share no tensor but weights, in order. Each reads some data."""
    from networkx.utils import UnionFind  # slow to import

    weights: dict[Storage, Storage] = {}  # a parameter, or its cast in autocast's cache, to the parameter
    joined: UnionFind[object] = UnionFind()
    members = []
    for index, op in tracked:
        weights.update({s: s for s in op.tracks if s.category is Category.PARAMETERS})
        if _name(op) == "_to_copy" and op.tracks[0] in weights:
            weights.update(dict.fromkeys(op.allocates, weights[op.tracks[0]]))
        else:
            joined.union(op, *op.allocates, *(s for s in (*op.tracks, *op.writes) if s not in weights))
            members.append((index, op))
    passes: dict[object, _Pass] = {}
    with_data = set()
    for index, op in members:
        each = passes.setdefault(joined[op], _Pass(index, index, set()))
        each.last = index
        each.weights.update(weights[s] for s in op.tracks if s in weights)
        if any(s not in weights and joined[s] is not joined[op] and s.value.numel() > 1 for s in op.reads):
            with_data.add(joined[op])
    return [each for key, each in passes.items() if key in with_data]
