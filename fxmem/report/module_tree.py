"""The model's modules as a tree with repeated blocks folded, and the memory that each part holds."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from fxmem.analysis import Lifetime, Timeline
from fxmem.graph import Category, Operation, Phase

_LONGEST_PATTERN = 4  # such as convolution, norm, activation, dropout
_NUMBERED = re.compile(r"(\D*)(\d+)")


@dataclass(eq=False)
class Group:
    """One module, or the modules at the same place in a run of identical blocks."""

    name: str  # "mlp", or "[0-31]" for a run
    class_name: str
    parent: Group | None = field(default=None, repr=False)
    paths: list[str] = field(default_factory=list)  # empty for what is outside the model
    children: list[Group] = field(default_factory=list, repr=False)
    own: Counter[Category] = field(default_factory=Counter)  # bytes at the peak, children not included
    held: Counter[Category] = field(default_factory=Counter)  # the same, children included
    makers: Counter[str] = field(default_factory=Counter)  # `own` activations by the operation that made them
    most_activations: int = 0  # children included, when the step's activations are at their most

    @property
    def bytes(self) -> int:
        return sum(self.held.values())

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1

    @property
    def label(self) -> str:
        """The path, such as "model.layers.[0-31].mlp"."""
        return self.name if self.parent is None or self.depth == 1 else f"{self.parent.label}.{self.name}"

    def name_within(self, frame: Group, count: int) -> str:
        """Return the name as seen from an ancestor that holds `count` of it, such as "layers.[0-31] x32"."""
        name = self.label if frame.parent is None else self.label[len(frame.label) + 1 :]
        for outer in frame.lineage():
            if outer.parent is not None and name[:1] in "[0123456789":  # a bare number names nothing
                name = f"{outer.name}.{name}"
        return f"{name} x{count}" if count > 1 else name

    def lineage(self) -> Iterator[Group]:
        """Yield the group itself, then its ancestors."""
        group: Group | None = self
        while group is not None:
            yield group
            group = group.parent

    def walk(self) -> Iterator[Group]:
        yield self
        for child in self.children:
            yield from child.walk()


class ModuleTree:
    """Puts every byte at the peak, but for the overhead, in exactly one group's `own`."""

    def __init__(self, timeline: Timeline) -> None:
        self._classes = {"": "model", **timeline.recording.modules}
        self._operations = timeline.operations
        self._children: dict[str, list[str]] = defaultdict(list)
        for path in self._classes:
            if path:
                self._children[self._known(path.rpartition(".")[0])].append(path)
        self._shapes = self._shapes_of_modules(timeline)
        self._groups: dict[str, Group] = {}
        self._turns: dict[str, dict[Hashable, int]] = {"": {}}

        self.root = self._fold([""], self._classes[""], None)
        self.inputs = Group("inputs", "")
        self.loss = Group("loss and loop", "")
        self.optimizer = Group("optimizer step", "")
        self.outside = (self.inputs, self.loss, self.optimizer)
        self._attribute(timeline)

    def of_path(self, path: str) -> Group:
        return self._groups[self._known(path)]

    def children_of(self, path: str) -> list[str]:
        return self._children[path]

    def of_operation(self, op: Operation) -> Group:
        if op.site.module is not None:
            return self.of_path(op.site.module)
        return self.optimizer if op.phase is Phase.OPTIMIZER else self.loss

    def of_lifetime(self, lifetime: Lifetime) -> Group:
        storage = lifetime.storage
        if storage.category is Category.INPUTS:
            return self.inputs
        if storage.site.module is not None:
            return self.of_path(storage.site.module)
        updating = lifetime.born > 0 and self._operations[lifetime.born].phase is Phase.OPTIMIZER
        return self.optimizer if updating or storage.category is Category.OPTIMIZER else self.loss

    def in_same_turn(self, first: str | None, second: str | None) -> bool:
        """Whether no run of identical blocks has the two modules in different blocks."""
        ours, theirs = (self._turns[self._known(path or "")] for path in (first, second))
        return all(theirs.get(run, turn) == turn for run, turn in ours.items())

    def _known(self, path: str) -> str:
        while path not in self._classes:
            path = path.rpartition(".")[0]
        return path

    def _name(self, path: str, parent: str) -> str:
        return path[len(parent) + 1 :] if parent else path

    def _shapes_of_modules(self, timeline: Timeline) -> dict[str, int]:
        """Number the modules so that those alike in class, children and weight shapes share a number."""
        weights = defaultdict(list)
        for storage in timeline.live_at(0):
            if storage.category is Category.PARAMETERS:
                weights[storage.site.module].append(tuple(storage.value.shape))
        numbers: dict[Hashable, int] = {}
        shapes: dict[str, int] = {}
        for path in sorted(self._classes, key=len, reverse=True):
            children = tuple((self._name(child, path), shapes[child]) for child in self._children[path])
            shape = (self._classes[path], children, tuple(sorted(weights[path])))
            shapes[path] = numbers.setdefault(shape, len(numbers))
        return shapes

    def _fold(self, paths: list[str], name: str, parent: Group | None) -> Group:
        group = Group(name, self._classes[paths[0]], parent, paths)
        self._groups.update(dict.fromkeys(paths, group))
        children = self._children[paths[0]]
        names = [self._name(child, paths[0]) for child in children]
        # Only numbered siblings can be one block repeated: "q_proj" and "o_proj" just look alike.
        stems = [match[1] if (match := _NUMBERED.fullmatch(name)) else (name,) for name in names]
        kinds = [(stem, self._shapes[child]) for stem, child in zip(stems, children, strict=True)]
        for start, period, count in _runs(kinds):
            for first in range(start, start + period):
                places = range(first, start + period * count, period)
                members = []
                for path in paths:
                    for turn, place in enumerate(places):
                        members.append(self._children[path][place])
                        self._turns[members[-1]] = {**self._turns[path], (group, start): turn}
                group.children.append(self._fold(members, _span([names[at] for at in places]), group))
        return group

    def _attribute(self, timeline: Timeline) -> None:
        peak = timeline.peak_index
        fullest = timeline.activation_bytes_at.index(timeline.peak_activation_bytes)
        activations: Counter[Group] = Counter()
        for lifetime in timeline.lifetimes:
            storage = lifetime.storage
            if lifetime.covers(peak):
                holder = self.of_lifetime(lifetime)
                holder.own[storage.category] += storage.nbytes
                if storage.category is Category.ACTIVATIONS:
                    holder.makers[storage.name] += storage.nbytes
            if storage.category is Category.ACTIVATIONS and lifetime.covers(fullest):
                activations[self.of_lifetime(lifetime)] += storage.nbytes
        op = timeline.operations[peak]
        self.of_operation(op).own[Category.TEMPORARIES] += sum(op.scratch.blocks)
        for group in (*self.root.walk(), *self.outside):
            for holder in group.lineage():
                holder.held += group.own
                holder.most_activations += activations[group]


def _runs(kinds: list) -> Iterator[tuple[int, int, int]]:
    """Cut `kinds` into (start, period, count): a pattern of `period` items that occurs `count` times."""
    start = 0
    while start < len(kinds):
        period, count = 1, 1
        for length in range(1, _LONGEST_PATTERN + 1):
            pattern, times = kinds[start : start + length], 1
            while kinds[start + times * length : start + (times + 1) * length] == pattern:
                times += 1
            # A pair of layers that occurs twice reads better as it is.
            if times >= (2 if length == 1 else 3) and length * times > period * count:
                period, count = length, times
        yield start, period, count
        start += period * count


def _span(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    stem = names[0].rstrip("0123456789")
    numbers = [name[len(stem) :] for name in names]
    if all(number.isdecimal() for number in numbers) and int(numbers[-1]) - int(numbers[0]) == len(names) - 1:
        return f"{stem}[{numbers[0]}-{numbers[-1]}]"
    return f"{stem}[{','.join(numbers) if len(names) <= 3 else f'{numbers[0]},{numbers[1]}..{numbers[-1]}'}]"
