"""What to rewrite in a model, as plain data that plans and saved models hold."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from fxmem.errors import PlanError

VERSION = 2  # adds guards on text, and any technique. A recipe that needs neither is written as version 1.
_TECHNIQUES_OF_VERSION_1 = {"cast_dtype": None, "cache_off": False, "loss": None}  # with their "off"
_GUARDS = ("text", "keyed", "literal")
_HINT = re.compile(r"<text \d+ (\w*)>")


@dataclass(frozen=True)
class Region:
    """Work whose saved tensors are dropped in forward and made again in backward."""

    module: str  # a path as in `named_modules()`
    nodes: tuple[int, int] | None = None  # a half-open range of the module's graph; None: its whole call
    offload: bool = False  # the saved tensors go to the host instead; only for a whole call

    def __post_init__(self) -> None:
        require(isinstance(self.module, str), f"a region's module is {self.module!r}, not a path")
        require(
            self.offload is False or (self.offload is True and self.nodes is None),
            f"the region in {self.module!r} has offload {self.offload!r}",
        )
        if self.nodes is not None:
            require(
                all_of(self.nodes, int) and len(self.nodes) == 2 and 0 <= self.nodes[0] < self.nodes[1],
                f"the region in {self.module!r} has nodes {self.nodes!r}, not a start and a later stop",
            )
            object.__setattr__(self, "nodes", tuple(self.nodes))

    def to_dict(self) -> dict[str, Any]:
        return {"module": self.module, "nodes": _thaw(self.nodes), "offload": self.offload}

    @classmethod
    def from_dict(cls, data: Any) -> Region:
        module, nodes = fields_of(data, "a region", "module", "nodes")
        return cls(module, nodes, data.get("offload", False))


@dataclass(frozen=True)
class Assumptions:
    """All that a trace learnt from the example, so that it can be made again without one."""

    layout: tuple[Any, ...]  # how the arguments nest, with those that are not tensors
    shapes: tuple[tuple[int, ...], ...] | None  # of the tensor arguments; None: there was no example
    answers: tuple[tuple[int, Any], ...]  # to the trace's questions, by their number; defaults are left out
    opaque: tuple[str, ...]  # descendants that are called, not inlined

    def _arguments(self) -> tuple[Any, ...]:
        return (*self.layout[1][1:], *self.layout[2][2:])

    def _texts(self) -> list[str]:
        """Return the example's strings that the layout holds as they were, as only version 1 does."""
        found: list[str] = []
        for argument in self._arguments():
            _map_text(lambda text: found.append(text) or text, argument)  # type: ignore[func-returns-value]
        return list(dict.fromkeys(found))

    def _renamed(self, names: Mapping[str, str]) -> Assumptions:
        def visit(layout: Any) -> Any:
            return _map_text(lambda text: names.get(text, text), layout)

        _, args, (tag, keywords, *values) = self.layout
        layout = ("tuple", visit(args), (tag, keywords, *map(visit, values)))
        return replace(self, layout=layout, answers=tuple((n, visit(answer)) for n, answer in self.answers))

    @property
    def has_guards(self) -> bool:
        return self.has_hints or any(map(_has_guard, self._arguments()))

    @property
    def has_hints(self) -> bool:
        return any(map(_HINT.fullmatch, self._texts()))

    def hinted(self) -> Assumptions:
        """Return these with hints for the strings of version 1.

        With no model at hand nothing tells which of them its code reads. A word leaves 16 bits of a checksum:
        enough to find it among a model's own words, and shared by one in 65,536 of all others.
        """
        texts = [text for text in self._texts() if not _HINT.fullmatch(text)]
        return self._renamed({text: f"<text {number} {_hint(text)}>" for number, text in enumerate(texts)})

    def resolved(self, words: Iterable[str]) -> Assumptions:
        """Return these with each hint replaced by the one of `words` that it fits, if any."""
        known = {_hint(word): word for word in sorted(words, key=lambda word: (-len(word), word))}
        hints = filter(None, map(_HINT.fullmatch, self._texts()))
        return self._renamed({hint[0]: known[hint[1]] for hint in hints if hint[1] and hint[1] in known})


def _hint(text: str) -> str:
    return f"{zlib.crc32(text.encode()) & 0xFFFF:04x}" if re.fullmatch(r"[\w.-]{1,40}", text) else ""


def _map_text(function: Callable[[str], str], layout: Any) -> Any:
    if not isinstance(layout, tuple) or not layout:
        return layout
    tag, *parts = layout
    if tag == "str":
        return (tag, function(parts[0]))
    if tag == "dict":
        return (tag, tuple(map(function, parts[0])), *(_map_text(function, part) for part in parts[1:]))
    return (tag, *(_map_text(function, part) for part in parts)) if tag in ("tuple", "list") else layout


def _has_guard(layout: Any) -> bool:
    return layout[0] in _GUARDS or (layout[0] in ("tuple", "list") and any(map(_has_guard, layout[1:])))


def _is_layout(layout: Any) -> bool:
    match layout:
        case ("tuple" | "list", *parts) | ("returns", str(), *parts) | ("literal", *parts):
            return all(map(_is_layout, parts))
        case ("dict", tuple(keys), *parts):
            return all_of(keys, str) and len(keys) == len(parts) and all(map(_is_layout, parts))
        case ("keyed", tuple(keys), tuple(), *parts):
            texts = [key for key in keys if type(key) is not str]
            return len(keys) == len(parts) and all(map(_is_layout, [*texts, *parts]))
        case ("text", str(), tuple(questions)):
            return all_of(questions, tuple) and all(len(pair) == 2 for pair in questions)
        case ("tensor" | "bytes" | "path" | "other",) | ("str", str()) | ("same", int()):
            return True
        case ("none" | "bool" | "int" | "float", _):
            return True
    return False


def _is_call(layout: Any) -> bool:
    return _is_layout(layout) and layout[0] == "tuple" and [p[0] for p in layout[1:]] == ["tuple", "dict"]


@dataclass(frozen=True)
class Trace:
    """The graph that some modules share."""

    modules: tuple[str, ...]
    assumptions: Assumptions
    fingerprint: str
    whole_fallback: bool = False  # a call that fails a guard is one whole region

    def to_dict(self) -> dict[str, Any]:
        return {
            "modules": list(self.modules),
            **{name: _thaw(value) for name, value in vars(self.assumptions.hinted()).items()},
            "fingerprint": self.fingerprint,
            "whole_fallback": self.whole_fallback,
        }

    @classmethod
    def from_dict(cls, data: Any) -> Trace:
        names = ("modules", "layout", "shapes", "answers", "opaque", "fingerprint", "whole_fallback")
        modules, layout, shapes, answers, opaque, fingerprint, fallback = map(
            _freeze, fields_of(data, "a trace", *names)
        )
        valid = (
            all_of(modules, str),
            _is_call(layout),
            shapes is None or (all_of(shapes, tuple) and all(all_of(shape, int) for shape in shapes)),
            all_of(answers, tuple) and all(len(pair) == 2 and type(pair[0]) is int for pair in answers),
            all_of(opaque, str),
            isinstance(fingerprint, str),
            isinstance(fallback, bool),
        )
        for name, is_valid in zip(names, valid, strict=True):
            require(is_valid, f"a trace's {name} is {data[name]!r}")
        return cls(modules, Assumptions(layout, shapes, answers, opaque), fingerprint, fallback)


@dataclass(frozen=True)
class Recipe:
    """A whole rewrite. Regions may nest, in one module or across modules, but never cross."""

    regions: tuple[Region, ...] = ()
    traces: tuple[Trace, ...] = ()  # one for each module with a region over part of its graph
    techniques: tuple[Any, ...] = ()  # see `rewrite.techniques`

    def __post_init__(self) -> None:
        object.__setattr__(self, "regions", tuple(self.regions))
        object.__setattr__(self, "traces", tuple(self.traces))
        object.__setattr__(self, "techniques", tuple(sorted(self.techniques, key=lambda each: each.key)))
        require(len(set(self.regions)) == len(self.regions), "a region is listed twice")
        traced = [path for trace in self.traces for path in trace.modules]
        require(len(set(traced)) == len(traced), "a module has two traces")
        for path, ranges in self.ranges().items():
            require(path in traced, f"{path!r} has a region over part of its graph, but no trace")
            for first, second in combinations(ranges, 2):
                require(
                    not first[0] < second[0] < first[1] < second[1],
                    f"the regions {first} and {second} of {path!r} cross",
                )

    def ranges(self) -> dict[str, tuple[tuple[int, int], ...]]:
        """Return each module's regions over part of its graph, in order and outermost first."""
        found: dict[str, list[tuple[int, int]]] = {}
        for region in self.regions:
            if region.nodes is not None:
                found.setdefault(region.module, []).append(region.nodes)
        return {path: tuple(sorted(spans, key=lambda s: (s[0], -s[1]))) for path, spans in found.items()}

    def to_dict(self) -> dict[str, Any]:
        settings = {technique.key: technique.to_data() for technique in self.techniques}
        has_guards = any(trace.assumptions.hinted().has_guards for trace in self.traces)
        return {
            "version": 2 if has_guards or settings.keys() - _TECHNIQUES_OF_VERSION_1.keys() else 1,
            "regions": [region.to_dict() for region in self.regions],
            "traces": [trace.to_dict() for trace in self.traces],
            **_TECHNIQUES_OF_VERSION_1,
            **settings,
        }

    @classmethod
    def from_dict(cls, data: Any, readers: Mapping[str, Callable[[Any], Any]]) -> Recipe:
        """`readers` make each technique from what is stored under its key."""
        (version,) = fields_of(data, "the recipe", "version")
        check_version("recipes", version, VERSION)
        regions, traces, _, _ = fields_of(data, "the recipe", "regions", "traces", "cast_dtype", "cache_off")
        require(isinstance(regions, list) and isinstance(traces, list), "regions and traces must be lists")
        for key in data.keys() - {"version", "regions", "traces", *readers} if version > 1 else ():
            raise PlanError(f"The plan uses {key!r}, which this fxmem does not have. Upgrade fxmem.")
        used = [key for key in readers if key in data and data[key] is not _TECHNIQUES_OF_VERSION_1.get(key)]
        return cls(
            tuple(map(Region.from_dict, regions)),
            tuple(map(Trace.from_dict, traces)),
            tuple(readers[key](data[key]) for key in used),
        )


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise PlanError(f"The plan is damaged: {problem}.")


def check_version(what: str, found: Any, known: int) -> None:
    if type(found) is not int or not 1 <= found <= known:
        advice = "Upgrade fxmem" if type(found) is int and found > known else "The file is damaged"
        raise PlanError(f"This fxmem reads {what} up to version {known}, not {found!r}. {advice}.")


def fields_of(data: Any, what: str, *names: str) -> list[Any]:
    require(isinstance(data, Mapping), f"{what} is a {type(data).__name__}, not a mapping")
    for name in names:
        require(name in data, f"{what} has no {name!r}")
    return [data[name] for name in names]


def all_of(items: Any, kind: type) -> bool:
    return isinstance(items, (tuple, list)) and all(type(item) is kind for item in items)


def _thaw(value: Any) -> Any:
    return [_thaw(item) for item in value] if isinstance(value, tuple) else value


def _freeze(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_freeze, value))
    require(value is None or isinstance(value, (int, float, str)), f"a trace holds {value!r}")
    return value
