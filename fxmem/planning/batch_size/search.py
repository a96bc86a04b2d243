"""Find the largest size of a batch at which a step stays within a goal, in few analyses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fxmem.analysis import Prediction, Timeline
from fxmem.analysis.run_peaks import Run
from fxmem.budgets import Budget
from fxmem.devices.catalogue import Card
from fxmem.devices.cpu.machine import host_memory_bytes
from fxmem.errors import CaptureError
from fxmem.graph import Category, Phase, Storage
from fxmem.planning.batch_size.extension import Outline, outline_at, outline_of, resized

# The allocator makes the last per cent of a large batch a matter of chance, which only bisection settles.
_EXACT_TRIALS, _TOLERANCE = 10, 0.01
_SLACK, _MANY_OPERATIONS = 0.02, 5000  # a step of so many takes seconds to analyse
_APART = 1.1  # sizes closer than this ratio differ more by rounding than by their samples
_BLIND_FACTOR, _MOST_GUESSES = 4, 5
_FEW = 16  # samples; one more then adds far more than the allocator's chance
_DOUBT = 0.1  # of what one more is expected to add
_FAR = 0.8  # of the room; a size under it is taken to pass until it turns out to be the answer
_REACH = 2  # times a captured size; further away, kernels have mostly changed
_MOST_MISSES = 2  # of captures that differ from their extension; after them every size is captured


@dataclass(frozen=True)
class Goal:
    """A budget for the peak, that the step fits its device, or both."""

    limit: int | None = None
    fit_device: bool = True

    def passes(self, prediction: Prediction) -> bool:
        within = self.limit is None or highest_peak(prediction) <= self.limit
        return within and (not self.fit_device or prediction.fits)

    def budget(self, card: Card | None) -> Budget | None:
        """Return the goal as a planner takes it; None is to fit the GPU."""
        if self.limit is None and card is not None:
            return None
        return Budget(nbytes=self.limit or host_memory_bytes())

    def most(self, prediction: Prediction) -> int:
        """Return the `peak_bytes` above which nothing passes."""
        return min(filter(None, [self.limit, prediction.timeline.room_bytes if self.fit_device else None]))

    def room(self, prediction: Prediction) -> float:
        """Return the highest `peak_bytes` that should pass, judging by one prediction."""
        timeline, shares = prediction.timeline, []
        if self.limit is not None:
            shares.append(self.limit / max(highest_peak(replace(prediction, run=Run())), 1))
        if self.fit_device:
            worst = max(map(_with_unknowns, (timeline, *prediction.alternatives)))
            shares.append(timeline.room_bytes / max(worst, 1))
        return min(shares) * prediction.peak_bytes


def _with_unknowns(timeline: Timeline) -> int:
    """Nearly the upper bound, which would take replays."""
    return max(at + op.scratch.unknown for at, op in zip(timeline.bytes_at, timeline.operations, strict=True))


def highest_peak(prediction: Prediction) -> int:
    """The peak of the whole run, under the worst routing and branches."""
    return max(*prediction.run_peaks.values(), 0, *(each.peak_bytes for each in prediction.alternatives))


def slack_of(prediction: Prediction, size: int, rough_from: float) -> int:
    """Return by how much the largest size may lie above one that is given as the answer."""
    is_rough = size >= rough_from and len(prediction.timeline.operations) >= _MANY_OPERATIONS
    return int(size * _SLACK) * is_rough


class SizeSearch:
    """Analyses one step at several sizes, each at most once.

    Once there are two captures, further sizes are extended from them, and only the answer is
    captured. `whole_run` adds to such a steady step what `analyse` adds to a captured one.
    """

    def __init__(
        self,
        analyse: Callable[[int], Prediction],
        goal: Goal,
        most: int,
        growth: int = 256,
        power: int = 1,
        rough_from: float = math.inf,
        whole_run: Callable[[Prediction, int], Prediction] = lambda prediction, _: prediction,
    ) -> None:
        self._rough_from, self._whole_run = rough_from, whole_run
        self._power = power  # memory grows about as this power of the size
        self._analyse, self._goal, self._most, self._growth = analyse, goal, most, growth
        self.predictions: dict[int, Prediction] = {}
        self.errors: dict[int, CaptureError] = {}  # sizes at which the step itself fails
        self._outlines: dict[int, Outline] = {}
        self._extended: set[int] = set()  # the sizes that were not captured
        self._verdicts: dict[int, bool] = {}  # of those that were
        self._hits = self._misses = 0

    def passes(self, size: int) -> bool:
        self._capture(size)
        self._verdicts[size] = size in self.predictions and self._goal.passes(self.predictions[size])
        return self._verdicts[size]

    def largest(self, start: int) -> int | None:
        """Return a size that passes while the next does not, or None. The step must run at `start`."""
        while True:
            found, above = self._bracket(start)
            is_guess = above in self._extended
            if found is not None and not self.passes(found):
                wrong = found
            elif (
                is_guess
                and not (found and self._surely_fails(above))
                and (self.passes(above) or above in self.errors)
            ):
                wrong = above
            else:
                break
            start = wrong if wrong in self.predictions else start
        for size in self._extended - {above}:
            self._forget(size)
        return found

    def _capture(self, size: int) -> None:
        expected = self._forget(size) if size in self._extended else None
        if size not in self.predictions and size not in self.errors:
            try:
                self.predictions[size] = self._analyse(size)
            except CaptureError as error:
                self.errors[size] = error
        if expected is not None and size in self.predictions and self._outline(size) == expected:
            self._hits += 1
        elif expected is not None:
            self._hits, self._misses = 0, self._misses + 1
            for other in list(self._extended):
                self._forget(other)

    def _forget(self, size: int) -> Outline:
        self._extended.remove(size)
        del self.predictions[size]
        return self._outlines.pop(size)

    def _outline(self, size: int) -> Outline:
        if size not in self._outlines:
            self._outlines[size] = outline_of(self.predictions[size])
        return self._outlines[size]

    def _extend(self, size: int) -> bool:
        """Add the step at `size` from the nearest captures, and say whether that worked."""
        ratios = {n: max(n / size, size / n) for n in self.predictions if n not in self._extended}
        nearest = sorted(ratios, key=ratios.__getitem__)[:3]
        if len(nearest) < 2 or ratios[nearest[0]] > _REACH or self._misses >= _MOST_MISSES:
            return False
        if self._power > 1:  # an image's sides are rounded at each stride
            return False
        if self.errors or not (outline := outline_at(size, {n: self._outline(n) for n in nearest})):
            return False
        near = self.predictions[nearest[0]]
        self.predictions[size] = self._whole_run(resized(near, outline), size)
        self._outlines[size] = outline
        self._extended.add(size)
        return True

    def _seems_to_pass(self, size: int) -> bool:
        if size in self._verdicts:
            return self._verdicts[size]
        if size not in self.predictions and not self._extend(size):
            self._capture(size)
        if (prediction := self.predictions.get(size)) is None:
            return False
        is_far = max(highest_peak(prediction), prediction.timeline.reserved_bytes) <= _FAR * self._goal.room(
            prediction
        )
        return is_far or (self._goal.passes(prediction) if size in self._extended else self.passes(size))

    def _surely_fails(self, size: int) -> bool:
        """An extension that a capture has borne out is exact. Any other falls short beyond the captures."""
        if size not in self._extended:
            return False
        prediction, is_beyond = self.predictions[size], size > max(self.predictions.keys() - self._extended)
        return bool(self._hits) or (is_beyond and prediction.peak_bytes > self._goal.most(prediction))

    def _bracket(self, start: int) -> tuple[int | None, int]:
        """Return the largest size that seems to pass, and one above it that does not."""
        failed = (size for size, passes in self._verdicts.items() if size > start and not passes)
        # Nothing above `low` is known to pass; `high` does not.
        low, high, found = 0, min(failed, default=self._most + 1), None
        size, trials, stalls, guesses = min(start, self._most), 0, 0, 0
        while True:
            if self._seems_to_pass(size):
                low = found = size
            elif size in self.errors and found is None and size < start:
                low = size  # too small to run, as one sample is for BatchNorm
            else:
                high = size
            trials += 1
            is_close = found and trials >= _EXACT_TRIALS and high - low <= _TOLERANCE * low
            if low + 1 >= high or (is_close and high in self.predictions) or self._is_last(found):
                return found, high
            middle = (low + high) // 2
            guess = self._guess(size)
            step = max(4**stalls, size * stalls // 50)
            if guess is not None and (slack := slack_of(self.predictions[size], size, self._rough_from)):
                if found and (min(guess, high) if size == found else high) <= found + slack:
                    return found, high
                step = slack * 2**stalls
                guess = int(guess * (1 - _SLACK / 2)) if guess < high - slack else high
            if guess is None or (guess >= high and high in self.errors):
                size = middle
            elif guess >= high:
                size = high - 1 if high > self._most else max(high - step, middle)
                stalls += high <= self._most
            elif guess <= low:
                size, stalls = min(low + step, middle), stalls + 1
            else:  # guesses creep towards a size at which the peak jumps
                guesses += 1
                size = middle if guesses > _MOST_GUESSES and high <= self._most else guess

    def _is_last(self, size: int | None) -> bool:
        """Is the next size so far out of reach that it needs no analysis?

        It adds what the step from a smaller size did, or its share of the activations if that is less.
        """
        smaller = [other for other in self.predictions if size and other < size]
        if size is None or size > _FEW or not smaller:
            return False
        if (near := self.predictions[size]).binding or len(near.run.parts) > 1:
            return False  # the next analysis says which part of the run is the limit
        timeline, other = near.timeline, max(smaller)
        added = (near.peak_bytes - self.predictions[other].peak_bytes) / (size - other)
        added = min(added, timeline.activation_bytes_at[timeline.peak_index] / size)
        return near.peak_bytes + (1 - _DOUBT) * added > self._goal.most(near)

    def _guess(self, size: int) -> int | None:
        """Extend each operation's bytes through two sizes to where the first of them leaves the room."""
        if size not in self.predictions:
            return None
        near, power = self.predictions[size], self._power
        others = [other for other in self.predictions if other != size]
        if others:
            ratios = {other: max(other / size, size / other) for other in others}
            other = min(others, key=lambda other: (ratios[other] < _APART, abs(ratios[other] - _APART)))
            return self._reach(size, other, *_levels(near, self.predictions[other]))
        factor = _BLIND_FACTOR if power == 1 else 2
        blind = size * factor if self._seems_to_pass(size) else max(size // factor, 1)
        if slack_of(near, size, self._rough_from):  # the state aside, all grows with such a size
            state = near.timeline.between_steps_bytes
            return max(self._reach(size, 0, [near.peak_bytes], [state]), size // self._growth)
        if size > _FEW:
            return blind
        return sorted(
            [size, self._reach(size, 0, near.timeline.bytes_at, _at_size_zero(near.timeline)), blind]
        )[1]

    def _reach(self, size: int, other: int, here: Sequence[int], there: Sequence[int]) -> int:
        near, power = self.predictions[size], self._power
        room, reach = self._goal.room(near), float(size * self._growth) ** power
        for level, far in {*zip(here, there, strict=True)}:
            slope = (far - level) / (other**power - size**power)
            if slope > 0:
                reach = min(reach, size**power + (room - level) / slope)
            elif level > room:
                return 0
        return int(max(reach, 0) ** (1 / power))


def _at_size_zero(timeline: Timeline) -> list[int]:
    """Return the bytes during each operation without the activations and their gradients."""
    own, levels = 0, []
    growing: set[Storage] = set()
    for level, op in zip(timeline.bytes_at, timeline.operations, strict=True):
        for storage in op.allocates:
            is_passing = storage.category is Category.TEMPORARIES and op.phase is Phase.BACKWARD
            if storage.counted and (is_passing or storage.category is Category.ACTIVATIONS):
                growing.add(storage)
                own += storage.nbytes
        levels.append(level - own)
        own -= sum([storage.nbytes for storage in op.releases if storage in growing])
    return levels


def _levels(first: Prediction, second: Prediction) -> tuple[Sequence[int], Sequence[int]]:
    """Return bytes at moments that two steps have in common. Loops may run longer in one of them."""
    one, two = first.timeline, second.timeline
    if len(one.bytes_at) == len(two.bytes_at):
        return one.bytes_at, two.bytes_at
    phases = [phase for phase in one.phase_peaks if phase in two.phase_peaks]
    return [one.phase_peaks[phase] for phase in phases], [two.phase_peaks[phase] for phase in phases]


def split(total: int, largest: int) -> int:
    """Return a micro-batch of at most `largest`: one that divides `total`, unless that doubles the steps.

    >>> split(64, 23), split(97, 23)
    (16, 20)
    """
    fewest = steps_of(total, largest)
    even = next((steps for steps in range(fewest, 2 * fewest) if total % steps == 0), fewest)
    return steps_of(total, even)


def steps_of(total: int, size: int) -> int:
    return -(-total // size)
