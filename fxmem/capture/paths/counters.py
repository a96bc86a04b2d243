"""Move a loop's counters on to the next call that does something else.

A counter is a whole number that a call changes. During a call it is a `_Watched` number, which notes how it
is tested, so `calls % 1000 == 0` tells when the other way is taken without the 999 calls in between.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import linecache
import math
import numbers
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxmem._utils.bytecode import Variable, mentions
from fxmem.capture.sandbox.reachable import BASES, Reachable, addresses_in
from fxmem.capture.stack_trace import is_users

_LONGEST_PERIOD, _LATEST_CALL = 2**20, 2**40
_NO_NUMBERS = frozenset({*BASES, type(None), bool, str, types.FunctionType})
_MOST_TESTS = 32  # of one counter in one call; further ones are a loop's
_MOST_ENTRIES = 256  # a longer container holds data

Path = tuple[tuple[Any, bool], ...]  # the tests that a call made, by instruction, and how each came out


class _Formula(NamedTuple):
    """A number in terms of a counter's value at the start of a call."""

    of: Callable[[int], Any]
    period: int = 1  # the product of what it was divided by


class _Test(NamedTuple):
    instruction: Any
    outcome: bool
    compare: Callable[[Any, Any], bool]
    formula: _Formula
    other: Any


@dataclass(eq=False)
class _Counter:
    owner: Any
    key: Any
    stride: int = 0
    is_slow: bool = False  # some calls leave it as it is
    tests: list[_Test] | None = None  # of the running call
    paths: dict[Path, list[_Test]] = field(default_factory=dict)
    in_step: set[Path] = field(default_factory=set)
    taken: set[Path] = field(default_factory=set)

    def skip(self, seen: set[Path], lead: int) -> bool:
        """Move on to `lead` calls before the next that takes a way which is not in `seen`."""
        kept = _get(self.owner, self.key)
        if (start := whole(kept)) is None:
            return False
        found = []
        for path, tests in self.paths.items():
            for index, (instruction, _) in enumerate(path):
                for last in (True, False):
                    goal = (*path[:index], (instruction, last))
                    if not any(other[: index + 1] == goal for other in seen):
                        wanted = [*tests[:index], tests[index]._replace(outcome=last)]
                        found += [(calls, goal) for calls in _calls_until(wanted, start, self.stride)]
        if not found:
            return False
        calls, goal = min(found, key=operator.itemgetter(0))
        seen.add(goal)  # the call may turn off before it gets there
        _set(self.owner, self.key, kept + max(calls - lead, 0) * self.stride)
        return True


def _calls_until(tests: Sequence[_Test], start: int, stride: int) -> list[int]:
    """Return after how many calls all tests first come out as they say, if they ever do."""

    def crossing(test: _Test) -> int:
        side = test.formula.of(start) < test.other
        return bisect.bisect(
            range(_LATEST_CALL), 0, key=lambda n: (test.formula.of(start + n * stride) < test.other) != side
        )

    with contextlib.suppress(ArithmeticError):
        period = min(math.lcm(*(test.formula.period for test in tests)), _LONGEST_PERIOD)
        edges = sorted({0, *(max(crossing(test) - 2, 0) for test in tests if test.formula.period == 1)})
        for calls in itertools.chain(*(range(n, n + period + 4) for n in edges if n < _LATEST_CALL - 2)):
            value = start + calls * stride
            if all(test.compare(test.formula.of(value), test.other) == test.outcome for test in tests):
                return [calls]
    return []


class _Watched:
    """A number that follows from a counter. After the call in which it was made it is a plain one."""

    counter: _Counter
    formula: _Formula
    tests: list[_Test] | None

    def plain(self) -> Any:
        return int.__int__(self) if isinstance(self, int) else float.__float__(self)  # type: ignore[arg-type]

    def item(self) -> Any:  # it may stand for one of NumPy's
        return self

    def __int__(self) -> int:
        lose_sight_of(self, sys._getframe(1))
        return int(self.plain())

    def __bool__(self) -> bool:
        return compared(operator.ne, self, 0, sys._getframe(1))

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __hash__(self) -> int:
        return hash(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.plain()), (self.plain(),)


class _Int(_Watched, int):
    pass


class _Float(_Watched, float):
    pass


def _watched(value: Any, counter: _Counter, formula: _Formula) -> Any:
    if type(value) not in (int, float):
        return value
    number = _Int(value) if type(value) is int else _Float(value)
    number.counter, number.formula, number.tests = counter, formula, counter.tests
    return number


def plain(item: Any) -> Any:
    return item.plain() if isinstance(item, _Watched) else item


def whole(item: Any) -> int | None:
    """Return a number that may be a count as an int."""
    kind = type(item)
    value = item.plain() if kind in (_Int, _Float) else item
    is_numpys = kind.__module__ == "numpy" and issubclass(kind, numbers.Integral)
    if is_numpys or kind in (int, _Int) or (kind in (float, _Float) and value.is_integer()):
        return int(value)
    return None


def _is_followed(number: Any, other: Any) -> bool:
    if not isinstance(number, _Watched):
        return False
    return number.tests is number.counter.tests is not None and type(other) in (int, float)


def compared(compare: Callable[[Any, Any], bool], number: Any, other: Any, frame: types.FrameType) -> bool:
    """Compare, and note that as a test made by the frame's present instruction."""
    other = plain(other)
    outcome = compare(plain(number), other)
    if _is_followed(number, other) and is_users(frame.f_code.co_filename):
        assert number.tests is not None
        if len(number.tests) < _MOST_TESTS:
            number.tests.append(_Test((frame.f_code, frame.f_lasti), outcome, compare, number.formula, other))
    return outcome


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[_Watched, Any], bool]:
    return lambda self, other: compared(compare, self, other, sys._getframe(1))


def item_of(cycle: Sequence[Any], position: Any, most_kinds: int, frame: types.FrameType) -> Any:
    """Return a cycle's item, as if the position were tested for each kind of item."""

    def pick(number: int) -> Any:
        return cycle[number % len(cycle)]

    if _is_followed(position, 0):
        kinds, before = [*{id(each): each for each in cycle}.values()], position.formula

        def kind_of(number: int) -> int:
            return next(index for index, each in enumerate(kinds) if each is pick(number))

        formula = _Formula(lambda n: kind_of(before.of(n)), len(cycle))
        kind = _watched(kind_of(plain(position)), position.counter, formula)
        tried = range(len(kinds)) if len(kinds) <= most_kinds else (0, len(kinds) - 1)
        any(compared(operator.eq, kind, index, frame) for index in tried)
    return pick(plain(position))


def lose_sight_of(number: Any, frame: types.FrameType) -> None:
    """`int()` makes a plain number. Take it to be tested against each `% period` in the function's source."""
    if not _is_followed(number, 0) or abs(number.counter.stride) != 1:  # such as a position in a queue
        return
    code = frame.f_code
    last = max(line or 0 for _, _, line in code.co_lines())
    source = "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last])
    for name in dict.fromkeys(re.findall(r"% *([\w.]+)", source)):
        with contextlib.suppress(Exception):
            if type(period := eval(name, frame.f_globals, frame.f_locals)) is int:
                any(compared(operator.eq, number % period, rest, frame) for rest in (0, 1, period - 1))


def _arithmetic(name: str, is_reflected: bool) -> Callable[[_Watched, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: _Watched, other: Any) -> Any:
        other, before = plain(other), self.formula

        def apply(value: Any) -> Any:
            return function(other, value) if is_reflected else function(value, other)

        if not _is_followed(self, other):
            return apply(self.plain())
        divides = name in ("mod", "floordiv", "and") and not is_reflected and 0 < other < math.inf
        period = before.period * (math.ceil(other) + (name == "and")) if divides else before.period
        return _watched(apply(self.plain()), self.counter, _Formula(lambda n: apply(before.of(n)), period))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and"):
    setattr(_Watched, f"__{_name}__", _arithmetic(_name, False))
    setattr(_Watched, f"__r{_name}__", _arithmetic(_name, True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Watched, f"__{_name}__", _comparison(getattr(operator, _name)))


def _may_count(value: Any) -> bool:
    return type(value) is _Float or whole(value) is not None


def _get(owner: Any, key: Any) -> Any:
    if key is None:
        return owner.get()
    if isinstance(owner, dict):
        return dict.get(owner, key)
    return owner[key] if key < len(owner) else None


def _set(owner: Any, key: Any, value: Any) -> None:
    if key is None:
        owner.set(value)
    else:
        (dict if isinstance(owner, dict) else list).__setitem__(owner, key, value)


class Counters:
    """The counters among all that a step can reach. The sandbox puts them back."""

    def __init__(self, reachable: Reachable) -> None:
        # A schedule changes no size, and its tests would each cost a call. But the step may read its count.
        functions = (each for each in reachable.objects if type(each) is types.FunctionType)
        is_read = any(
            "last_epoch" in mentions(each.__code__).attributes
            for each in functions
            if is_users(each.__code__.co_filename)
        )
        schedules = {
            id(vars(item))
            for item in reachable.objects
            if issubclass(type(item), torch.optim.lr_scheduler.LRScheduler) and not is_read
        }
        self._containers = [
            item
            for item in reachable.objects
            if (issubclass(type(item), dict) or type(item) is list) and id(item) not in schedules
        ]
        self._scanned: tuple[Any, dict[Any, tuple[Any, Any, Any]]] = None, {}
        self._variables = {
            (id(each.owner), each.name if isinstance(each, Variable) else each.descriptor): each
            for each in reachable.variables
        }
        self._counters: dict[Any, _Counter] = {}
        self.may_have_more = False  # during the last call

    def add(self, variable: Variable) -> None:
        self._variables[id(variable.owner), variable.name] = variable
        self.may_have_more = True

    def __bool__(self) -> bool:
        return bool(self._counters or self.may_have_more)

    @property
    def have_new(self) -> bool:
        """Say whether a counter, or what may be one, has not yet been watched."""
        return self.may_have_more or any(not counter.paths for counter in self._counters.values())

    @property
    def are_tested(self) -> bool:
        return any(any(counter.paths) for counter in self._counters.values())

    def _integers(self) -> dict[Any, tuple[Any, Any, Any]]:
        found: dict[Any, tuple[Any, Any, Any]] = {
            name: (each, None, value)
            for name, each in self._variables.items()
            if _may_count(value := each.get())
        }
        if (addresses := addresses_in(self._containers)) != self._scanned[0]:
            self._scanned = addresses, self._entries()
        return found | self._scanned[1]

    def _entries(self) -> dict[Any, tuple[Any, Any, Any]]:
        found = {}
        for owner in self._containers:
            is_dict = issubclass(type(owner), dict)
            if 0 < (dict.__len__(owner) if is_dict else len(owner)) <= _MOST_ENTRIES:
                for key, value in list(dict.items(owner) if is_dict else enumerate(owner)):
                    if type(value) not in _NO_NUMBERS and key is not None and _may_count(value):
                        found[id(owner), key] = owner, key, value
        return found

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Surround one call."""
        before, self.may_have_more = self._integers(), False
        for name, counter in self._counters.items():
            counter.tests = []
            if name in before:
                start = before[name][2]
                start = start if isinstance(start, float) else int(start)
                _set(counter.owner, counter.key, _watched(start, counter, _Formula(int)))
        try:
            yield
        finally:
            for counter in self._counters.values():
                tests, counter.tests = counter.tests or [], None
                path = tuple((test.instruction, test.outcome) for test in tests)
                counter.paths[path] = tests
                counter.in_step.add(path)
                counter.taken.add(path)
            for name, (owner, key, value) in self._integers().items():
                if isinstance(value, _Watched):
                    _set(owner, key, value := value.plain())
                elif name not in self._counters and name in before and before[name][2] is value:
                    continue
                old, new = whole(before[name][2]) if name in before else None, whole(value)
                change = 0 if old is None or new is None else new - old
                if change:
                    counter = self._counters.setdefault(name, _Counter(owner, key, change))
                    counter.stride = min(counter.stride, change, key=abs)  # a larger one starts it again
                elif name in self._counters:
                    self._counters[name].is_slow = True

    def start_step(self) -> None:
        for counter in self._counters.values():
            counter.in_step.clear()

    def skip_in_step(self) -> bool:
        """Move on to a call unlike those of this step. Say whether there is one."""
        return sum(each.skip(each.in_step, 0) for each in self._counters.values() if not each.is_slow) > 0

    def skip(self, lead: int) -> bool:
        """Move on to `lead` calls before one unlike all so far. Say whether there is one."""
        return sum(each.skip(each.taken, 0 if each.is_slow else lead) for each in self._counters.values()) > 0

    def forget(self) -> None:
        for counter in self._counters.values():
            counter.taken.clear()
