"""The scene of a whole step: the model's modules down to some depth, and what lies outside the model."""

from __future__ import annotations

from collections import Counter

import networkx as nx

from fxmem.analysis import Timeline
from fxmem.graph import Category
from fxmem.report.heatmap.flow import box_of, data_flow, has_weights, is_opened
from fxmem.report.heatmap.region_marks import Marker
from fxmem.report.heatmap.scene import Box, Frame, Scene
from fxmem.report.module_tree import Group, ModuleTree

_BOXES_AT_A_GLANCE = 24
_TOO_FEW_BOXES, _MOST_BOXES = 5, 60
_SMALLEST_LOOSE_SHARE = 0.005


def default_depth(timeline: Timeline, tree: ModuleTree) -> int:
    """Return the greatest depth that still reads at a glance."""
    working = {tree.of_operation(op) for op in timeline.operations if op.allocates or op.writes}
    working = {holder for group in working for holder in group.lineage()}
    groups = [group for group in tree.root.walk() if group.bytes or group in working]
    deepest = max((group.depth for group in groups), default=1)

    def boxes(depth: int) -> int:
        return sum(group.depth <= depth and not is_opened(group, depth) for group in groups)

    depth = 1
    while depth < deepest:
        if boxes(depth + 1) > (_MOST_BOXES if boxes(depth) < _TOO_FEW_BOXES else _BOXES_AT_A_GLANCE):
            break
        depth += 1
    return depth


def overview(timeline: Timeline, tree: ModuleTree, depth: int) -> Scene:
    return _Overview(timeline, tree, depth).scene()


class _Overview:
    def __init__(self, timeline: Timeline, tree: ModuleTree, depth: int) -> None:
        self.tree, self.depth, self.peak_bytes = tree, depth, timeline.peak_bytes
        self.marker = Marker(timeline)
        self.flow = data_flow(timeline, tree, depth)
        self.peak = box_of(tree.of_operation(timeline.operations[timeline.peak_index]), depth)
        groups = (*tree.root.walk(), *tree.outside)
        self.boxed = {group for group in groups if group.depth <= depth and self._is_worth_a_box(group)}
        self.drawn = {holder for group in self.boxed for holder in group.lineage()}
        self.boxes: dict[Group, Box] = {}

    def scene(self) -> Scene:
        tree, boxes = self.tree, self.boxes
        parts = [part for group in (tree.root, *tree.outside) for part in self._parts(group, tree.root)]
        flow: nx.DiGraph = nx.DiGraph()
        flow.add_nodes_from(boxes[group] for group in self.flow if group in boxes)
        for source, reader in self.flow.edges:
            # The target's way to the loss would run along the whole picture and say nothing.
            if source in boxes and (source, reader) != (tree.inputs, tree.loss):
                flow.add_edge(boxes[source], boxes[reader])
        if tree.optimizer in boxes and tree.loss in boxes:
            flow.add_edge(boxes[tree.loss], boxes[tree.optimizer], style="dotted")
        return Scene(parts, flow, boxes[self.peak])

    def _held(self, group: Group) -> Counter[Category]:
        return +(group.own if is_opened(group, self.depth) else group.held)

    def _is_worth_a_box(self, group: Group) -> bool:
        if group is self.peak or sum(self._held(group).values()) > _SMALLEST_LOOSE_SHARE * self.peak_bytes:
            return True
        if is_opened(group, self.depth):
            return group in self.flow and self.flow.in_degree(group) > 0
        return group in self.flow or has_weights(group)

    def _parts(self, group: Group, within: Group) -> list[Box | Frame]:
        """Return a box, or for an opened module a frame around its parts. `within` is the nearest frame."""
        if group not in self.drawn:
            return []
        children = [child for child in group.children if child in self.drawn]
        # A frame around the whole model, or around one other frame or box, would add nothing.
        framed = group.parent is not None and len(children) + (group in self.boxed) > 1
        inner = group if framed else within
        parts: list[Box | Frame] = [self._box(group, inner)] if group in self.boxed else []
        parts += [part for child in children for part in self._parts(child, inner)]
        if not framed:
            return parts
        name = group.name_within(within, len(group.paths) // len(within.paths))
        return [Frame(name, group.label, parts, group.bytes, self.marker.of_frame(group.paths))]

    def _box(self, group: Group, within: Group) -> Box:
        if is_opened(group, self.depth):
            name = f"{group.class_name}.forward"
            kind = ", ".join(maker for maker, _ in group.makers.most_common(2))
            marks = self.marker.of_own_code(group.paths)
        else:
            name = group.name_within(within, len(group.paths) // len(within.paths))
            kind = group.class_name if group.parent else ""
            marks = self.marker.of_modules(group.paths)
        self.boxes[group] = Box(name, kind, group.label, self._held(group), marks)
        return self.boxes[group]
