"""The scene of one module: its children call by call, and the single operations between them."""

from __future__ import annotations

import difflib
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import networkx as nx

from fxmem._utils.privacy import without_folders
from fxmem.analysis import Timeline
from fxmem.errors import InputError
from fxmem.graph import Category, Operation, Phase, Site, Storage
from fxmem.report.heatmap.flow import first_forward, is_working
from fxmem.report.heatmap.region_marks import Marker
from fxmem.report.heatmap.scene import Box, Frame, Scene
from fxmem.report.json_data import operation_name
from fxmem.report.module_tree import Group, ModuleTree

_TOO_FEW_BOXES, _MOST_BOXES = 4, 60
_WEIGHTS = (Category.PARAMETERS, Category.BUFFERS, Category.GRADIENTS, Category.OPTIMIZER)


class _Origin(NamedTuple):
    box: Box
    module: str | None


def zoom(timeline: Timeline, tree: ModuleTree, module: str, depth: int | None) -> tuple[Scene, int]:
    """Return the scene of a module or a folded run of modules, and its depth."""
    root, paths = _find(tree, module)
    marker = Marker(timeline)

    def at(levels: int) -> Scene:
        return _Zoom(timeline, tree, marker, root, paths, levels).scene(module or root.class_name)

    if depth is not None:
        return at(depth), depth
    scene, depth = at(1), 1
    while len(scene.boxes) < _TOO_FEW_BOXES and depth <= max(g.depth for g in root.walk()) - root.depth:
        deeper = at(depth + 1)
        if len(deeper.boxes) > _MOST_BOXES:
            break
        scene, depth = deeper, depth + 1
    return scene, depth


def _find(tree: ModuleTree, module: object) -> tuple[Group, list[str]]:
    if not isinstance(module, str):
        raise InputError(f"module= must be a path as in named_modules(), not {type(module).__name__}.")
    known = {group.label: (group, group.paths) for group in tree.root.walk() if group.parent}
    known |= {path: (group, [path]) for group in tree.root.walk() for path in group.paths}
    if module in known:
        return known[module]
    ending = [name for name in known if name.endswith(f".{module}")]
    close = ending[:3] or difflib.get_close_matches(module, known, n=3)
    names = close or [child.label for child in tree.root.children[:8]] or [""]
    raise InputError(
        f"{tree.root.class_name} has no module {module!r}. "
        f"{'The nearest are' if close else 'Try one of'}: {', '.join(map(repr, names))}."
    )


def _is_worth_a_box(op: Operation) -> bool:
    """Whether an operation does more than make an empty tensor or count in a buffer."""
    return any(s.nbytes and s.category is not Category.BUFFERS for s in (*op.allocates, *op.writes))


def _result(op: Operation) -> str:
    value = (op.allocates or op.writes)[0].value
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}".replace(" ", "")


def _signature(op: Operation) -> Hashable:
    return op.site, op.target, _result(op)


class _Zoom:
    """Puts every byte that the module holds at the peak in exactly one box."""

    def __init__(
        self, timeline: Timeline, tree: ModuleTree, marker: Marker, root: Group, paths: list[str], depth: int
    ) -> None:
        self.timeline, self.tree, self.marker = timeline, tree, marker
        self.root, self.depth = root, depth
        # Each path in the zoom, to the group that is drawn for it and that group's own path there.
        self.places: dict[str | None, tuple[Group, str]] = {}
        self.paths: dict[Group, list[str]] = defaultdict(list)
        for path in paths:
            self._place(root, path, None)
        self.flow: nx.DiGraph = nx.DiGraph()
        self.boxes: dict[Group, dict[Hashable, Box]] = defaultdict(dict)
        self.by_signature: dict[Hashable, list[Box]] = defaultdict(list)
        self.stretches: dict[Group, Counter[str]] = defaultdict(Counter)  # of operations in a row, by path
        self.by_site: dict[Site, Box] = {}
        self.idle: set[Box] = set()  # such as a region's copy of the random state
        self.input = Box("input", "", "what the module is given")

    def _place(self, group: Group, path: str, closed: tuple[Group, str] | None) -> None:
        self.places[path] = closed or (group, path)
        self.paths[group].append(path)
        inner = closed or (None if self._is_opened(group) else (group, path))
        for child in self.tree.children_of(path):
            self._place(self.tree.of_path(child), child, inner)

    def _is_opened(self, group: Group) -> bool:
        return group.depth - self.root.depth < self.depth

    def scene(self, subject: str) -> Scene:
        self._follow_forward()
        peak = self._attribute()
        self.idle = {box for box in nx.isolates(self.flow) if not box.bytes and box is not peak}
        self.flow.remove_nodes_from(self.idle)
        parts = self._parts(self.root)
        if self.input in self.flow:
            parts.insert(0, self.input)
        return Scene(parts, self.flow, peak, subject)

    def _follow_forward(self) -> None:
        """Make a box for each operation of an opened module and for each call of a closed one."""
        origins: dict[Storage, _Origin] = {}
        turns: Counter[str] = Counter()
        operations: dict[Box, list[Operation]] = defaultdict(list)
        last = None
        for op in filter(_is_worth_a_box, first_forward(self.timeline)):
            place, used = self.places.get(op.site.module), (*op.reads, *op.writes)
            if place is None:  # what the parent does between two children leads from one to the other
                origin = next((origins[storage] for storage in used if storage in origins), None)
            else:
                group, path = place
                self.stretches[group][path] += place != last
                if self._is_opened(group):
                    turns[path] += 1
                    name = operation_name(op).removeprefix("aten.")
                    box = self._box(
                        group, (turns[path], name), name, _result(op), without_folders(op.site.source)
                    )
                    operations[box].append(op)
                else:
                    box = self._call(group, self.stretches[group][path])
                self.by_signature[_signature(op)].append(box)
                self.by_site.setdefault(op.site, box)
                self._connect(box, op, origins)
                origin = _Origin(box, op.site.module)
            last = place
            for storage in (*op.allocates, *op.writes):
                if origin is not None and storage.category not in _WEIGHTS:
                    origins[storage] = origin
        for box, alike in operations.items():
            group = self.places[alike[0].site.module][0]
            box.marks = self.marker.of_operations(alike, len(self.paths[group]))

    def _connect(self, box: Box, op: Operation, origins: dict[Storage, _Origin]) -> None:
        for storage in (*op.reads, *op.writes):
            if storage.category in _WEIGHTS:
                group = self.places[op.site.module][0]
                if self._is_opened(group) and storage.site.module == op.site.module:
                    self.flow.add_edge(self._weights(group), box)
            elif storage not in origins:
                if storage.counted:
                    self.flow.add_edge(self.input, box)
            elif origins[storage].box is not box and self.tree.in_same_turn(
                origins[storage].module, op.site.module
            ):
                self.flow.add_edge(origins[storage].box, box)
        self.flow.add_node(box)

    def _box(self, group: Group, key: Hashable, name: str, kind: str, source: str = "") -> Box:
        if key not in self.boxes[group]:
            self.boxes[group][key] = Box(name, kind, ", ".join(filter(None, (group.label, source))))
        return self.boxes[group][key]

    def _name(self, group: Group) -> str:
        if group is self.root or group.parent is None:
            return group.name
        return group.name_within(group.parent, len(self.paths[group]) // len(self.paths[group.parent]))

    def _call(self, group: Group, turn: int) -> Box:
        if turn not in self.boxes[group]:
            kind = group.class_name + (f", call {turn}" if turn > 1 else "")
            self._box(group, turn, self._name(group), kind).marks = self.marker.of_modules(self.paths[group])
        return self.boxes[group][turn]

    def _weights(self, group: Group) -> Box:
        return self._box(group, "weights", "weights", "")

    def _attribute(self) -> Box | None:
        """Fill the boxes, and return the one that stands for the operation at the peak."""
        timeline, peak = self.timeline, self.timeline.peak_index
        makers: dict[Storage, Box] = {}
        seen: Counter[Hashable] = Counter()
        at_peak = None
        # Recomputation and later micro-batches repeat the first forward's operations in their order.
        for index, op in enumerate(timeline.operations[: peak + 1]):
            if op.site.module in self.places and is_working(op):
                repeats = op.phase is Phase.FORWARD or op.recomputed
                if repeats and (alike := self.by_signature.get(signature := _signature(op))):
                    box = alike[seen[signature] % len(alike)]
                    seen[signature] += 1
                    makers.update(dict.fromkeys(op.allocates, box))
                    at_peak = box if index == peak else None
        for storage in timeline.live_at(peak):
            if storage.site.module in self.places and storage.category is not Category.INPUTS:
                holder = makers.get(storage) or self._holder(storage.site, storage.category)
                holder.held[storage.category] += storage.nbytes
        op = timeline.operations[peak]
        if op.site.module not in self.places:
            return None
        at_peak = at_peak or self._holder(op.site, Category.TEMPORARIES)
        at_peak.held += Counter({Category.TEMPORARIES: sum(op.scratch.blocks)})
        return at_peak

    def _holder(self, site: Site, category: Category) -> Box:
        """Return the box for what no operation of the forward pass made."""
        group = self.places[site.module][0]
        if not self._is_opened(group):
            return self.by_site.get(site) or self._call(group, 1)
        if category in _WEIGHTS:
            return self._weights(group)
        if category is Category.TEMPORARIES:
            return self._box(group, "backward", "backward", "")
        return self._box(group, "other", "other", "")

    def _parts(self, group: Group) -> list[Box | Frame]:
        parts: list[Box | Frame] = [box for box in self.boxes[group].values() if box not in self.idle]
        for child in group.children if self._is_opened(group) else ():
            inner = self._parts(child)
            if self._is_opened(child) and self._needs_no_frame(child, inner):
                for box in inner:
                    box.name = f"{self._name(child)}: {box.name}"
            elif self._is_opened(child) and inner:
                self._hang_weights(child)
                marks = self.marker.of_frame(self.paths[child])
                inner = [Frame(self._name(child), child.label, inner, sum(p.bytes for p in inner), marks)]
            parts += inner
        return parts

    def _needs_no_frame(self, group: Group, parts: list[Box | Frame]) -> bool:
        """A frame around all calls of a shared activation would tie the picture in knots."""
        return not group.children and (len(parts) == 1 or max(self.stretches[group].values(), default=0) > 1)

    def _hang_weights(self, group: Group) -> None:
        """Keep a layer's weights below what feeds the layer, or its frame has to step aside."""
        own = self.boxes[group]
        inside = dict.fromkeys(box for box in own.values() if box in self.flow)
        feeding = [source for box in inside for source in self.flow.pred[box] if source not in inside]
        if not group.children and feeding and own.get("weights") in inside:
            self.flow.add_edge(feeding[0], own["weights"], style="invis")
