"""Decide a step's random draws, so that each way that they can send it is taken.

All draws of one line fall at one quantile of their distribution. The lines are tried one at a time, each with
the others at their costliest so far: layer drop then keeps every layer.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.sandbox.reachable import Reachable
from fxmem.capture.stack_trace import frames_from, is_users
from fxmem.capture.tensors.lazy_values import Steer

_LOW, _MEDIAN, _HIGH = 2**-24, 0.5, 1 - 2**-24
_MOST_LINES, _MOST_CHOICES = 8, 8  # each way costs one more step
_MOST_NUMBERS = 128  # in one draw, as one for each layer. More are a mask or noise, and average out.
_MOST_REPEATS = 1000  # of a line's draws in one call: it may be waiting for another number
_PYTHON = {"uniform", "randint", "randrange", "choice", "choices"}
_NUMPY = {
    **dict.fromkeys(("rand", "random", "random_sample"), "unit"),
    **dict.fromkeys(("randint", "integers"), "integer"),
    **{name: name for name in ("uniform", "choice", "binomial")},
}
_TORCH = {
    *("rand", "rand_like", "uniform_", "randint", "randint_like"),
    *("bernoulli", "bernoulli_", "multinomial"),
}

Line = tuple[str, ...]  # "file:line" of a draw, and of its caller if it is in a helper


@functools.cache
def _is_in_while(code: types.CodeType, number: int) -> bool:
    indent = sys.maxsize  # `inspect` would ask every loaded module for its file, which makes lazy ones load
    for line in reversed(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : number]):
        if line.strip() and len(line) - len(line.lstrip()) < indent:
            indent = len(line) - len(line.lstrip())
            if line.lstrip().startswith("while "):
                return True
    return False


def _are_few(numbers: Any) -> bool:
    return numbers.ndim == 1 and len(numbers) <= _MOST_NUMBERS


class Draws:
    """The lines that have drawn, and the quantile at which each does now. None is the usual draw."""

    def __init__(self) -> None:
        self.lines: dict[Line, list[float]] = {}  # with the quantiles to try
        self.way: dict[Line, float | None] = {}
        self.open_ended: set[str] = set()  # lines whose draws may keep a loop going, and were left to chance
        self._best: dict[Line, float | None] = {}
        self._cost = -1
        self._tried: set[tuple[Line, float | None]] = set()
        self._repeats: dict[Line, int] = {}

    @property
    def warnings(self) -> list[str]:
        untried = [line[0] for line in list(self.lines)[_MOST_LINES:]]
        return [
            *(f"{line} draws at random too; only one way was tried." for line in untried),
            *(
                f"{line} draws at random in a while loop; other steps may need more."
                for line in sorted(self.open_ended)
            ),
        ]

    def start_call(self) -> None:
        self._repeats.clear()

    def is_costliest(self, cost: int) -> bool:
        """Note what the present way has cost, and say whether that is more than any before."""
        if cost <= self._cost:
            return False
        self._best, self._cost = self.way, cost
        return True

    def try_another(self) -> bool:
        """Take a way that is left. If none is, take the costliest."""
        for line, quantiles in itertools.islice(self.lines.items(), _MOST_LINES):
            self._tried.add((line, self._best.get(line)))
            for quantile in (None, *quantiles):
                if (line, quantile) not in self._tried:
                    self._tried.add((line, quantile))
                    self.way = {**self._best, line: quantile}
                    return True
        self.way = self._best
        return False

    def forget(self) -> None:
        self._tried.clear()

    def _drawing(self, frame: types.FrameType) -> Callable[[int, bool], float | None]:
        """Return a function that gives a draw's quantile, from its number of outcomes (0 for many)."""
        frames, code, way = [frame], frame.f_code, self.way
        # Recomputation calls a module's forward from elsewhere, and must get the same draw.
        if code.co_name != "forward" and frame.f_back and is_users(frame.f_back.f_code.co_filename):
            frames.append(frame.f_back)
        line = tuple(f"{each.f_code.co_filename}:{each.f_lineno}" for each in frames)
        places = [(each.f_code, each.f_lineno) for each in frames]

        def quantile(outcomes: int, is_single: bool) -> float | None:
            self._repeats[line] = self._repeats.get(line, 0) + 1
            if self._repeats[line] > _MOST_REPEATS or any(itertools.starmap(_is_in_while, places)):
                self.open_ended.add(line[0])
                return None
            if 0 < outcomes <= _MOST_CHOICES:
                cuts = [index / outcomes for index in range(1, outcomes)]
            else:  # it may be held against several thresholds
                cuts = sorted({c for c in code.co_consts if type(c) is float and 0 < c < 1})[:_MOST_CHOICES]
            between = [(a + b) / 2 for a, b in itertools.pairwise(cuts) if not a <= _MEDIAN < b]
            self.lines.setdefault(line, [_HIGH, _LOW, *between])
            return way.get(line) or (_MEDIAN if is_single else None)

        return quantile

    def _python(self, original: Any, *args: Any) -> Any:
        """Stand for `random()`, or for the `_randbelow(n)` that all of Python's integer draws go through."""
        result, caller = original(*args), sys._getframe(2)
        name = None
        while caller.f_code.co_filename == random.__file__ and caller.f_back:
            # `sample` takes a few from a list. Of many it draws until they differ, which they must then do.
            is_choice = caller.f_code.co_name == "sample" and "pool" in caller.f_locals
            name, caller = "choice" if is_choice else caller.f_code.co_name, caller.f_back
        if (name and name not in _PYTHON) or not is_users(caller.f_code.co_filename):
            return result
        outcomes = args[-1] if type(result) is int else _MOST_CHOICES * (name == "choices")
        quantile = self._drawing(caller)(outcomes, True)
        if quantile is None:
            return result
        return int(quantile * outcomes) if type(result) is int else quantile

    def _numpy(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        numpy, kind = sys.modules["numpy"], _NUMPY[name]
        result, caller = original(*args, **kwargs), sys._getframe(2)

        def argument(position: int, key: str, default: Any = None) -> Any:
            return args[position] if position < len(args) else kwargs.get(key, default)

        is_numpys = caller.f_globals.get("__name__", "").startswith("numpy.")
        is_single = not isinstance(result, numpy.ndarray) or result.size == 1
        if is_numpys or not is_users(caller.f_code.co_filename):
            return result
        if not is_single and (kind in ("integer", "choice") or not _are_few(result)):
            return result
        low, high, among = 0, 1, None
        if kind == "uniform":
            low, high = argument(0, "low", 0), argument(1, "high", 1)
        elif kind == "integer":
            low, high = argument(0, "low"), argument(1, "high")
            low, high = (0, low) if high is None else (low, high)
            high = high + kwargs.get("endpoint", False)
        elif kind == "binomial":
            count, chance = argument(0, "n"), argument(1, "p")
            low, high = count * (numpy.min(chance) >= 1), count * (numpy.max(chance) > 0) + 1
        elif kind == "choice":
            among = argument(0, "a")
            high, among = (among, None) if numpy.ndim(among) == 0 else (len(among), numpy.asarray(among))
        if numpy.ndim(low) or numpy.ndim(high):
            return result
        is_whole = kind not in ("unit", "uniform")
        quantile = self._drawing(caller)(int(high - low) if is_whole else 0, is_single)
        if quantile is None:
            return result
        value = low + (int(quantile * (high - low)) if is_whole else quantile * (high - low))
        value = value if among is None else among[value]
        if isinstance(result, numpy.ndarray):
            return numpy.full_like(result, value)
        return type(result)(value) if among is None else value

    def of_operation(self, name: str, result: torch.Tensor) -> Steer | None:
        """Return what overwrites the real result of one of torch's draws, should the step ever read it."""
        is_single, picks = result.numel() == 1, name.startswith(("randint", "multinomial"))
        if name not in _TORCH or not (is_single or (_are_few(result) and not picks)):
            return None
        frame = next((f for f in frames_from(sys._getframe()) if is_users(f.f_code.co_filename)), None)
        if frame is None:
            return None
        quantile_of = self._drawing(frame)

        def steer(args: Sequence[Any], real: torch.Tensor) -> None:
            numbers = [item for item in args if type(item) in (int, float)]
            if name.startswith("randint"):
                among: Any = range(*numbers)
            elif name == "multinomial":
                among = args[0].flatten().nonzero().flatten().tolist()
            else:
                among = (0, 1) if name.startswith("bernoulli") else ()
            if (quantile := quantile_of(len(among), is_single)) is None:
                return
            if name.startswith("bernoulli"):
                given = args[1:] if name == "bernoulli_" else args[-1:]
                real.copy_(torch.as_tensor(given[0] if given else 0.5, device="cpu") > quantile)
            elif among:
                real.fill_(among[int(quantile * len(among))])
            else:
                low, high = (*numbers, *(0, 1)[len(numbers) :]) if name == "uniform_" else (0, 1)
                real.fill_(low + quantile * (high - low))

        return steer

    @contextlib.contextmanager
    def deciding(self, reachable: Reachable, namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
        """Take over this thread's draws from Python's and NumPy's generators."""
        patches: list[tuple[Any, str, Any]] = [
            (owner, name, self._python)
            for owner, name in ((random, "random"), (random.Random, "random"), (random.Random, "_randbelow"))
        ]
        if (numpy := sys.modules.get("numpy.random")) is not None:
            steered = {name: functools.partial(self._numpy, name) for name in _NUMPY}
            patches += [(numpy, name, steered[name]) for name in _NUMPY if hasattr(numpy, name)]
            twins: dict[int, Any] = {}
            for place, item in reachable.places:
                if type(item) in (numpy.Generator, numpy.RandomState):
                    place.set(twins.setdefault(id(item), _steered_twin(item, steered)))
        imported = {id(getattr(owner, name)): replacement for owner, name, replacement in patches}
        for namespace in {id(each): each for each in namespaces}.values():  # `from random import random`
            names = [name for name, item in namespace.items() if id(item) in imported]
            patches += [(_Attributes(namespace), name, imported[id(namespace[name])]) for name in names]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(for_this_thread(*patch))
            yield


class _Attributes:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def _steered_twin(generator: Any, steered: dict[str, Any]) -> Any:
    """NumPy's generators take no patch. Return one of a subclass, which draws from the same bits."""
    base = type(generator)

    def method(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: steered[name](getattr(generator, name), *args, **kwargs)

    cls = type(base.__name__, (base,), {name: method(name) for name in steered if hasattr(base, name)})
    return cls(getattr(generator, "bit_generator", None) or generator._bit_generator)
