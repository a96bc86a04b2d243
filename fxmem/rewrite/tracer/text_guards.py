"""Guards on a call's text that do not hold the text, since recipes get shared.

A forward is traced again with proxies for its strings, and for the keys of its dictionaries. They note what
the code asks: `== "fast"`, `len`, a lookup. The recipe keeps the questions, whose strings are the code's own,
and their answers. Any call that answers alike runs the same graph, so text that nobody reads may differ.

That adds three tags to those of `layout_of`:

    ("text", kind, questions)          a string, or a container that holds text and no tensor
    ("keyed", keys, absent, *values)   a dictionary; a key that the code does not name is a "text"
    ("literal", layout)                text that the model holds too, and that the code needs whole
"""

from __future__ import annotations

import operator
import pathlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from fxmem.rewrite.state.arg_spec import Layout, build, layout_of
from fxmem.rewrite.tracer.proxy import Untraceable

_KINDS: dict[str, type] = {
    **{kind.__name__: kind for kind in (str, bytes, list, tuple, dict)},
    "path": type(pathlib.Path()),
}
_SCALARS = ("none", "bool", "int", "float")
_METHODS = (
    *("startswith", "endswith", "lower", "upper", "casefold", "strip", "lstrip", "rstrip", "split", "rsplit"),
    *("partition", "rpartition", "count", "find", "index", "replace", "isdigit", "isalpha", "get"),
)
# A plan's file can name nothing else.
_QUESTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "contains", "getitem", "truth")},
    "len": len,
    "slice": lambda value, *bounds: value[slice(*bounds)],
    **{name: lambda value, name=name: list(getattr(value, name)()) for name in ("keys", "values", "items")},
    **{name: lambda value, *args, name=name: getattr(value, name)(*args) for name in _METHODS},
}
_NEEDS_TEXT = "it needs text from the batch, which no plan may hold"


class _Unseen:
    """Bytes or a path, of which a layout has only the kind."""

    def __init__(self, kind: str) -> None:
        self.kind = kind


def _value_of(layout: Layout) -> Any:
    return build(layout, object, lambda layout, _: _Unseen(layout[0]))


def _answer(value: Any, chain: Any) -> Layout:
    """Ask `value` a chain of questions. Of an answer that is text again, only the kind is kept."""
    for name, *args in chain:
        value = _QUESTIONS[name](value, *args)
    layout = (value.kind,) if type(value) is _Unseen else layout_of(value, [])
    return layout if layout[0] in _SCALARS else layout[:1]


class _Notes(dict[Any, Layout]):
    """The questions that are being asked of a real value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __missing__(self, chain: Any) -> Layout:
        self[chain] = _answer(self.value, chain)
        return self[chain]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable(_NEEDS_TEXT)


def _is_plain(argument: Any) -> bool:
    if type(argument) is tuple:
        return all(map(_is_plain, argument))
    return argument is None or type(argument) in (bool, int, str)


class _Text:
    """No subclass of `str`, whose characters C code would read unseen."""

    def __init__(self, kind: str, answers: Any, chain: tuple[Any, ...] = ()) -> None:
        self._kind, self._answers, self._chain = kind, answers, chain

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _KINDS[self._kind]

    def _ask(self, name: str, *args: Any) -> Any:
        chain = (*self._chain, (name, *args))
        if not _is_plain(args):
            _refuse()
        try:
            kind, *value = self._answers[chain]
        except (LookupError, TypeError, ValueError, AttributeError):
            _refuse()
        return value[0] if kind in _SCALARS else _Text(kind, self._answers, chain)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(_KINDS[self._kind], name):
            raise AttributeError(name)
        return (lambda *args: self._ask(name, *args)) if name in _QUESTIONS else _refuse()

    def __eq__(self, other: object) -> bool:
        return self._ask("eq", other)

    def __ne__(self, other: object) -> bool:
        return self._ask("ne", other)

    def __bool__(self) -> bool:
        return self._ask("truth")

    def __len__(self) -> int:
        return self._ask("len")

    def __contains__(self, item: Any) -> bool:
        return self._ask("contains", item)

    def __getitem__(self, key: Any) -> Any:
        is_slice = type(key) is slice
        return self._ask("slice", key.start, key.stop, key.step) if is_slice else self._ask("getitem", key)

    def __iter__(self) -> Iterator[Any]:
        items = self._ask("keys") if self._kind == "dict" else self
        return iter([items[index] for index in range(len(items))])

    __hash__ = __repr__ = __str__ = __format__ = __int__ = __float__ = __fspath__ = __reduce_ex__ = _refuse


class _Keyed:
    """A dictionary of which some keys are text. `absent` lists the keys that were looked up in vain."""

    def __init__(self, keys: list[Any], absent: Any, values: list[Any]) -> None:
        self._keys, self._absent, self._values = keys, absent, values

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict

    def _find(self, key: Any) -> int | None:
        for index, own in enumerate(self._keys):
            if own is key or (type(own) is type(key) is str and own == key):
                return index
        if type(key) is not str:
            _refuse()
        if type(self._absent) is _Lookups:
            return self._absent.find(key)
        return None if key in self._absent else _refuse()

    def __getitem__(self, key: Any) -> Any:
        if (index := self._find(key)) is None:
            raise KeyError(key)
        return self._values[index]

    def get(self, key: Any, default: Any = None) -> Any:
        return default if (index := self._find(key)) is None else self._values[index]

    def __contains__(self, key: Any) -> bool:
        return self._find(key) is not None

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def keys(self) -> list[Any]:
        return list(self._keys)

    def values(self) -> list[Any]:
        return list(self._values)

    def items(self) -> list[Any]:
        return list(zip(self._keys, self._values, strict=True))

    __getattr__ = __setitem__ = __delitem__ = __eq__ = __repr__ = __reduce_ex__ = _refuse


class _Lookups:
    """The keys that are being looked up in a real dictionary."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys
        self.asked: dict[str, None] = {}

    def find(self, key: str) -> int | None:
        self.asked[key] = None
        return self.keys.index(key) if key in self.keys else None


def make_proxy(layout: Layout, visit: Callable[[Layout], Any]) -> Any:
    """Build what `build` cannot."""
    tag, *parts = layout
    if tag == "literal":
        return visit(parts[0])
    if tag in ("bytes", "path"):
        return _Text(tag, {})
    if tag == "text":
        return _Text(parts[0], parts[1] if type(parts[1]) is _Notes else dict(parts[1]))
    keys = [key if type(key) is str else visit(key) for key in parts[0]]
    values = [visit(part) for part in parts[2:]]
    if all(type(key) is str for key in keys):
        return dict(zip(keys, values, strict=True))
    return _Keyed(keys, parts[1], values)


def _children(layout: Layout) -> Layout:
    return {"tuple": layout[1:], "list": layout[1:], "dict": layout[2:], "returns": layout[2:]}.get(
        layout[0], ()
    )


def _nodes(layout: Layout) -> Iterator[Layout]:
    yield layout
    for child in _children(layout):
        yield from _nodes(child)


def _strings(layout: Layout) -> list[str | None]:
    """Return the text in a layout; None stands for bytes and paths."""
    found: list[str | None] = []
    for tag, *parts in _nodes(layout):
        found += parts if tag == "str" else parts[0] if tag == "dict" else [None] * (tag in ("bytes", "path"))
    return found


def _is_text(layout: Layout) -> bool:
    tags = {node[0] for node in _nodes(layout)}
    return not tags & {"tensor", "same", "returns", "other"} and bool(_strings(layout))


def _map_arguments(function: Callable[[Layout], Layout], layout: Layout) -> Layout:
    """The names of keyword arguments are code, and stay."""
    _, (_, *args), (_, names, *values) = layout
    return ("tuple", ("tuple", *map(function, args)), ("dict", names, *map(function, values)))


def holds_text(layout: Layout) -> bool:
    """Does a call's layout hold text, other than the names of its keyword arguments?"""
    return len(_strings(layout)) > len(layout[2][1])


def with_proxies(layout: Layout, literal: Collection[str]) -> Layout:
    """Return a call's layout in which text that is not among `literal` notes what is asked of it."""

    def visit(layout: Layout) -> Layout:
        tag = layout[0]
        if _is_text(layout):
            is_literal = all(text in literal for text in _strings(layout))
            return ("literal", layout) if is_literal else ("text", tag, _Notes(_value_of(layout)))
        if tag == "dict" and layout[1]:
            keys = tuple(key if key in literal else visit(("str", key)) for key in layout[1])
            return ("keyed", keys, _Lookups(layout[1]), *map(visit, layout[2:]))
        return (tag, *map(visit, layout[1:])) if tag in ("tuple", "list") else layout

    return _map_arguments(visit, layout)


def as_asked(layout: Layout) -> Layout:
    """Return what `with_proxies` gave, after a trace, as plain data without the real values."""

    def visit(layout: Layout) -> Layout:
        tag, *parts = layout
        if tag == "text":
            return (tag, parts[0], tuple(parts[1].items()))
        if tag == "keyed":
            pairs, asked = zip(parts[1].keys, parts[0], strict=True), parts[1].asked
            keys = tuple(real if real in asked or type(key) is str else visit(key) for real, key in pairs)
            return (tag, keys, tuple(key for key in asked if key not in keys), *map(visit, parts[2:]))
        return (tag, *map(visit, parts)) if tag in ("tuple", "list") else layout

    return _map_arguments(visit, layout)


def fits(layout: Layout, expected: Layout) -> bool:
    """Say whether arguments with this layout would have given the trace that expects `expected`."""
    tag = expected[0]
    if tag == "literal":
        return layout == expected[1]
    if tag == "text":
        if layout[0] != expected[1] or any(node[0] in ("tensor", "same") for node in _nodes(layout)):
            return False
        return not expected[2] or _answers_alike(layout, expected[2])
    if tag == "keyed":
        if layout[0] != "dict" or len(layout[1]) != len(expected[1]):
            return False
        for key, wanted in zip(layout[1], expected[1], strict=True):
            if key in expected[2] or not (
                key == wanted if type(wanted) is str else fits(("str", key), wanted)
            ):
                return False
        return all(fits(item, wanted) for item, wanted in zip(layout[2:], expected[3:], strict=True))
    if tag not in ("tuple", "list", "dict"):
        return layout == expected
    first = 2 if tag == "dict" else 1
    if layout[:first] != expected[:first] or len(layout) != len(expected):
        return False
    return all(fits(item, wanted) for item, wanted in zip(layout[first:], expected[first:], strict=True))


class Guarded(tuple[Any, ...]):
    """A layout with guards, which equals every layout that fits it."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: Any) -> bool:
        return tuple(self) == tuple(other) or fits(other, tuple(self))


def _answers_alike(layout: Layout, questions: Any) -> bool:
    try:
        value = _value_of(layout)
        return all(_answer(value, chain) == answer for chain, answer in questions)
    except (LookupError, TypeError, ValueError, AttributeError):
        return False
