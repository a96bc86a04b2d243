"""Find the largest size of a batch at which a step stays within a goal, in few analyses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fxmem.analysis import Prediction
from fxmem.analysis.run_peaks import Run
from fxmem.budgets import Budget
from fxmem.devices.catalogue import Card
from fxmem.devices.cpu.machine import host_memory_bytes
from fxmem.errors import CaptureError

# The allocator makes the last per cent of a large batch a matter of chance, which only bisection settles.
_EXACT_TRIALS, _TOLERANCE = 10, 0.01
_SLACK, _MANY_OPERATIONS = 0.02, 5000  # a step of so many takes seconds to analyse
_APART = 1.1  # sizes closer than this ratio differ more by rounding than by their samples
_BLIND_FACTOR = 4
_FEW = 16  # samples; one more then adds far more than the allocator's chance
_DOUBT = 0.1  # of what one more is expected to add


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

    def room(self, prediction: Prediction) -> float:
        """Return the highest `peak_bytes` that should pass, judging by one prediction."""
        timeline, shares = prediction.timeline, []
        if self.limit is not None:
            shares.append(self.limit / max(highest_peak(replace(prediction, run=Run())), 1))
        if self.fit_device:
            free = timeline.capacity_bytes - (timeline.card.context_bytes if timeline.card else 0)
            shares.append(free / max(prediction.upper_bound_bytes, 1))
        return min(shares) * prediction.peak_bytes


def highest_peak(prediction: Prediction) -> int:
    """The peak of the whole run, under the worst routing and branches."""
    return max(*prediction.run_peaks.values(), 0, *(each.peak_bytes for each in prediction.alternatives))


def slack_of(prediction: Prediction, size: int, rough_from: float) -> int:
    """Return by how much the largest size may lie above one that is given as the answer."""
    is_rough = size >= rough_from and len(prediction.timeline.operations) >= _MANY_OPERATIONS
    return int(size * _SLACK) * is_rough


class SizeSearch:
    """Analyses one step at several sizes, each at most once."""

    def __init__(
        self,
        analyse: Callable[[int], Prediction],
        goal: Goal,
        most: int,
        growth: int = 256,
        power: int = 1,
        rough_from: float = math.inf,
    ) -> None:
        self._rough_from = rough_from
        self._power = power  # memory grows about as this power of the size
        self._analyse, self._goal, self._most, self._growth = analyse, goal, most, growth
        self.predictions: dict[int, Prediction] = {}
        self.errors: dict[int, CaptureError] = {}  # sizes at which the step itself fails

    def passes(self, size: int) -> bool:
        if size not in self.predictions and size not in self.errors:
            try:
                self.predictions[size] = self._analyse(size)
            except CaptureError as error:
                self.errors[size] = error
        return size in self.predictions and self._goal.passes(self.predictions[size])

    def largest(self, start: int) -> int | None:
        """Return a size that passes while the next does not, or None. The step must run at `start`."""
        low, high, found = 0, self._most + 1, None  # nothing above `low` is known to pass; `high` does not
        size, trials, stalls = min(start, self._most), 0, 0
        while True:
            if self.passes(size):
                low = found = size
            elif size in self.errors and found is None and size < start:
                low = size  # too small to run, as one sample is for BatchNorm
            else:
                high = size
            trials += 1
            is_close = found and trials >= _EXACT_TRIALS and high - low <= _TOLERANCE * low
            if low + 1 >= high or (is_close and high in self.predictions) or self._is_last(found):
                return found
            middle = (low + high) // 2
            guess = self._guess(size)
            step = max(4**stalls, size * stalls // 50)
            if guess is not None and (slack := slack_of(self.predictions[size], size, self._rough_from)):
                if found and (min(guess, high) if size == found else high) <= found + slack:
                    return found
                step = slack * 2**stalls
                guess = int(guess * (1 - _SLACK / 2)) if guess < high - slack else high
            if guess is None or (guess >= high and high in self.errors):
                size = middle
            elif guess >= high:
                size = high - 1 if high > self._most else max(high - step, middle)
                stalls += high <= self._most
            elif guess <= low:
                size, stalls = min(low + step, middle), stalls + 1
            else:
                size = guess

    def _is_last(self, size: int | None) -> bool:
        """Is the next size so far out of reach that it needs no analysis?

        It adds what the step from a smaller size did, or its share of the activations if that is less.
        """
        smaller = [other for other in self.predictions if size and other < size]
        if size is None or size > _FEW or not smaller:
            return False
        if (near := self.predictions[size]).binding or len(near.run.parts) > 1:
            return False  # the next analysis says which part of the run is the limit
        timeline, goal, other = near.timeline, self._goal, max(smaller)
        added = (near.peak_bytes - self.predictions[other].peak_bytes) / (size - other)
        added = min(added, timeline.activation_bytes_at[timeline.peak_index] / size)
        limits = [goal.limit, timeline.room_bytes if goal.fit_device else None]
        return near.peak_bytes + (1 - _DOUBT) * added > min(filter(None, limits))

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
        blind = size * factor if self._goal.passes(near) else max(size // factor, 1)
        if slack_of(near, size, self._rough_from):  # the state aside, all grows with such a size
            state = near.timeline.between_steps_bytes
            return max(self._reach(size, 0, [near.peak_bytes], [state]), size // self._growth)
        if size > _FEW:
            return blind
        levels = near.timeline.bytes_at  # at size 0 they would be without the activations
        fixed = [level - own for level, own in zip(levels, near.timeline.activation_bytes_at, strict=True)]
        return sorted([size, self._reach(size, 0, levels, fixed), blind])[1]

    def _reach(self, size: int, other: int, here: Sequence[int], there: Sequence[int]) -> int:
        near, power = self.predictions[size], self._power
        room, reach = self._goal.room(near), float(size * self._growth) ** power
        for level, far in zip(here, there, strict=True):
            slope = (far - level) / (other**power - size**power)
            if slope > 0:
                reach = min(reach, size**power + (room - level) / slope)
            elif level > room:
                return 0
        return int(max(reach, 0) ** (1 / power))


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
