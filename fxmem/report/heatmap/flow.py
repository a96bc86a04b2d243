"""Which modules hand tensors to which in the forward pass, at one depth of the module tree."""

from __future__ import annotations

from collections import Counter
from itertools import groupby, takewhile
from typing import NamedTuple

import networkx as nx

from fxmem.analysis import Timeline
from fxmem.graph import Category, Operation, Phase, Storage
from fxmem.report.module_tree import Group, ModuleTree


class _Origin(NamedTuple):
    time: int
    box: Group
    module: str | None


def box_of(group: Group, depth: int) -> Group:
    """Return the group that stands for `group` in a picture `depth` levels deep."""
    lineage = list(group.lineage())
    return lineage[max(0, len(lineage) - 1 - depth)]


def is_opened(group: Group, depth: int) -> bool:
    return bool(group.children) and group.depth < depth


def has_weights(group: Group) -> bool:
    return group.held[Category.PARAMETERS] > 0


def is_working(op: Operation) -> bool:
    """Whether an operation makes or changes a tensor."""
    return op.target is not None and bool(op.allocates or op.writes)


def first_forward(timeline: Timeline) -> list[Operation]:
    """Return the working operations from the first forward one until backward."""
    working = list(filter(is_working, timeline.operations))
    start = next((at for at, op in enumerate(working) if op.site.module is not None), 0)
    while start and working[start - 1].phase is Phase.FORWARD:
        start -= 1
    return list(takewhile(lambda op: op.phase in (Phase.FORWARD, Phase.LOSS), working[start:]))


def data_flow(timeline: Timeline, tree: ModuleTree, depth: int) -> nx.DiGraph:
    """Return the groups that compute something, with an edge wherever one reads what another made.

    An opened module is a node for the operations in its own `forward` if these come in one stretch, as
    attention does between its projections. If they are strewn between its children, as residual sums are,
    a node for them would tie the picture in knots, so edges pass through them. They also pass through a
    module with no weights that is called in several places, such as a shared dropout.
    """
    operations = first_forward(timeline)
    boxes = {group: box_of(group, depth) for group in (*tree.root.walk(), *tree.outside)}
    placed = [(op, boxes[tree.of_operation(op)]) for op in operations]
    places = ((box, op.site.module if is_opened(box, depth) else None) for op, box in placed)
    stretches = Counter(place for place, _ in groupby(places))
    strewn = {
        box
        for (box, _), count in stretches.items()
        if (count > 1 if is_opened(box, depth) else count > len(box.paths) > 0 and not has_weights(box))
    }

    flow: nx.DiGraph = nx.DiGraph()  # its nodes are in the order of their first operation
    origins: dict[Storage, set[_Origin]] = {
        storage: {_Origin(-1, tree.inputs, None)}
        for op in timeline.operations
        for storage in op.allocates
        if storage.category is Category.INPUTS
    }
    if origins:
        flow.add_node(tree.inputs)
    for time, (op, box) in enumerate(placed):
        read = [origins[storage] for storage in (*op.reads, *op.writes) if storage in origins]
        sources = set().union(*read)
        if box not in strewn:
            flow.add_node(box)
            for source in sorted(sources, key=lambda origin: origin.time):
                if source.box is not box and tree.in_same_turn(source.module, op.site.module):
                    flow.add_edge(source.box, box)
            # Once a sum has been drawn, it stands for its latest term. Otherwise a residual stream would
            # tie every block to all those before it.
            for terms in read:
                terms.intersection_update([max(terms, key=lambda origin: origin.time)] if terms else [])
            sources = {_Origin(time, box, op.site.module)}
        for storage in (*op.allocates, *op.writes):
            if storage.category not in (Category.PARAMETERS, Category.BUFFERS):
                origins[storage] = set(sources)
    return flow
