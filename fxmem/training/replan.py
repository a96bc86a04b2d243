"""Which batches and weights a plan holds for, and how far ahead to plan when a larger one comes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from fxmem._torch.autograd import dict_version
from fxmem._torch.rewrite import CALL_HOOKS, children, global_forward_hooks
from fxmem.training.example_inputs import Shapes

GROWTH = 1.5  # of the elements, so batches that keep growing are planned for a logarithmic number of times
_LOOKED_AT = 8  # parameters, to tell whether gradients are there
_MOST_VALUES = 3  # of one attribute that each bring a plan
_FIRST_CALLS = 16
_PLAIN = (bool, int, float, str, type(None))
_ALIGNMENT = 32  # strided networks need multiples of a power of two, and none common needs more


class Coverage:
    """With a limit to keep, the batches for which the plan is proven. With none, a number of elements."""

    def __init__(self, has_limit: bool) -> None:
        self._has_limit = has_limit
        self.proven: list[Shapes] = []
        self._refused: list[Shapes] = []
        self.last: Shapes | None = None  # the last real batch that was planned for
        self.elements = -1
        self.resizes = False  # the model scales its images, so that a smaller one may take more

    def holds_for(self, shapes: Shapes) -> bool:
        if not self._has_limit:
            return elements_of(shapes) <= self.elements
        return any(is_covered(shapes, proven, self.resizes) for proven in self.proven)

    def add(self, shapes: Shapes, roomy: Shapes, same_plan: bool) -> None:
        """Note that a real batch was planned for, with a proof for `roomy`, which is nowhere smaller."""
        if self._has_limit:
            rest = (p for p in self.proven if same_plan and not is_covered(p, roomy, self.resizes))
            self.proven = [roomy, *rest]
            self.elements = max(map(elements_of, self.proven))
        else:
            self.elements = int(elements_of(shapes) * (1 if self.last is None else GROWTH))
        self.last = shapes

    def refuse(self, roomy: Shapes) -> None:
        self._refused.append(roomy)

    def ahead_of(self, shapes: Shapes) -> Iterator[Shapes]:
        """Yield batches that go on growing where this one has grown, each half as far as the one before."""
        if not self._has_limit or self.last is None or [*map(len, self.last)] != [*map(len, shapes)]:
            return
        growth = GROWTH
        while not self.resizes:
            roomy = tuple(_grown(old, new, growth) for old, new in zip(self.last, shapes, strict=True))
            if roomy == shapes:
                return
            if not any(is_within(refused, roomy) for refused in self._refused):
                yield roomy
            growth = (1 + growth) / 2

    def rows(self) -> list[tuple[str, str]]:
        rows = [] if self.last is None else [("Figures for", _text(self.last))]
        if self.proven and self.proven[0] != self.last:
            rows.append(("Within the limit up to", _text(self.proven[0])))
        return rows


class Weights:
    """A model's parameters as they were when it was planned, to be looked at in each call."""

    def __init__(self, model: nn.Module) -> None:
        parameters = list(model.parameters())
        self._first = weakref.ref(parameters[0]) if parameters else None
        self.device = parameters[0].device if parameters else None
        self._frozen = [weakref.ref(parameter) for parameter in parameters if not parameter.requires_grad]
        self._trained = [weakref.ref(parameter) for parameter in parameters if parameter.requires_grad]
        self._some = self._trained[:: len(self._trained) // _LOOKED_AT + 1]

    def have_moved(self) -> bool:
        first = self._first() if self._first else None
        return first is not None and first.device != self.device

    def are_more_trained(self, seen: set[int], networks: Iterable[Any]) -> bool:
        """Say whether more are trained now, or in one of the `networks` others than it has ever trained.

        `seen` keeps the ids of those. A loop that goes back and forth is thus planned for only once.
        """
        if not (thawed := _trained_ids(self._frozen) if self._frozen else None):
            return False
        seen.update(id(each()) for each in self._trained)
        new, own = thawed - seen, ({*map(id, network.parameters())} for network in networks)
        is_other = bool(new) and any(ids & new and ids & seen for ids in own)
        seen |= new
        return is_other or len(thawed) + len(_trained_ids(self._trained)) > len(self._trained)

    def have_gradients(self) -> bool:
        return bool([1 for each in self._some if (p := each()) is not None and p.grad is not None])


def _trained_ids(references: list[weakref.ref[nn.Parameter]]) -> set[int]:
    return {id(p) for each in references if (p := each()) is not None and p.requires_grad}


class Attributes:
    """The modules' public settings and children. One that keeps taking new values is taken for data."""

    __slots__ = ("_calls", "_networks", "_seen", "_tables", "_total", "_versions")

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        modules = [module for network in networks for module in network.modules()]
        tables = self._tables = [*map(vars, modules), *filter(None, map(children, modules))]
        self._networks = [weakref.ref(each, lambda _: tables.clear()) for each in networks]  # free it at once
        self._seen: list[dict[str, set[Any] | None]] = [{} for _ in tables]
        self._versions, self._total, self._calls = [-1] * len(tables), -1, 0
        self.have_changed()

    def have_changed(self, is_data: bool = False) -> bool:
        """Say whether one has a value that it has not had before."""
        if sum(map(dict_version, self._tables)) == self._total:
            return False
        versions, found = [*map(dict_version, self._tables)], False
        for table, seen, old, new in zip(self._tables, self._seen, self._versions, versions, strict=False):
            for name, value in _settings(table) if old != new else ():
                values = seen.setdefault(name, set())
                if values is not None and value not in values:
                    seen[name] = None if is_data or len(values) >= _MOST_VALUES else values | {value}
                    found = True
        self._versions, self._total = versions, sum(versions)
        return found

    def ignore_own_changes(self) -> None:
        """After a call. A capture follows what the model changes itself, such as a counter."""
        if self._calls < _FIRST_CALLS:
            self._calls += 1
            self.have_changed(is_data=True)


def _settings(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if name.startswith("_") or name in ("training", "forward"):
            continue
        if isinstance(value, nn.Module | FunctionType | BuiltinFunctionType):
            yield name, id(value)
        elif all(type(each) in _PLAIN for each in (value if type(value) is tuple else [value])):
            yield name, value


class Hooks:
    """Counts the hooks on a model's modules, and those on all modules."""

    def __init__(self, model: nn.Module) -> None:
        own = (vars(module)[key] for module in model.modules() for key in CALL_HOOKS)
        self._tables = [weakref.ref(table) for table in (*own, *global_forward_hooks())]
        self._counted, self._count = -1, 0

    def count(self) -> int:
        if self._counted != RemovableHandle.next_id:  # it rises with each hook that is added anywhere
            self._counted = RemovableHandle.next_id
            self._count = sum([len(table() or ()) for table in self._tables])
        return self._count


def elements_of(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def is_covered(shapes: Shapes, planned: Shapes, resizes: bool) -> bool:
    """Say whether a batch takes no more than a planned one of its kind.

    A detector scales each image, and pads all to the tallest and the widest. Their order does not matter.
    """
    if resizes:
        return is_within(shapes, planned) and all(map(float.__le__, _aspects(shapes), _aspects(planned)))
    return len(shapes) == len(planned) and all(map(_is_no_larger, shapes, planned))


def _aspects(shapes: Shapes) -> tuple[float, float]:
    ratios = [shape[-2] / shape[-1] for shape in shapes if len(shape) > 2 and shape[-1]] or [1.0]
    return max(ratios), -min(ratios)


def _is_no_larger(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(other) == len(shape) and all(map(int.__le__, shape, other))


def is_within(shapes: Shapes, planned: Shapes) -> bool:
    """Say whether each tensor of a batch has one of its own in `planned` that is nowhere smaller."""
    free = sorted(planned, key=math.prod)
    for shape in sorted(shapes, key=math.prod, reverse=True):
        fits = (other for other in free if _is_no_larger(shape, other))
        if (match := next(fits, None)) is None:
            return False
        free.remove(match)
    return True


def _grown(old: tuple[int, ...], new: tuple[int, ...], growth: float) -> tuple[int, ...]:
    """Share the growth among the dimensions that have grown, in steps that both of their sizes allow."""
    factor = growth ** (1 / max(sum(map(int.__lt__, old, new)), 1))
    steps = (math.gcd(before, size, _ALIGNMENT) for before, size in zip(old, new, strict=True))
    return tuple(
        round(size * factor / step) * step if before < size else size
        for before, size, step in zip(old, new, steps, strict=True)
    )


def _text(shapes: Shapes) -> str:
    distinct = [str(list(shape)) for shape in dict.fromkeys(shapes) if shape]
    return ", ".join(distinct[:4] + ["..."] * (len(distinct) > 4)) or "a batch with no tensor"
