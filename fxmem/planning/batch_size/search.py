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
from fxmem.graph import Category, Phase, Storage
from fxmem.planning.batch_size.trials import Trials

# The allocator makes the last per cent of a large batch a matter of chance, which only bisection settles.
_EXACT_TRIALS, _TOLERANCE = 10, 0.01  # of captures
_SLACK, _MANY_OPERATIONS = 0.02, 5000  # a step of so many takes seconds to analyse
_APART = 1.1  # sizes closer than this ratio differ more by rounding than by their samples
_BLIND_FACTOR, _MOST_GUESSES = 4, 5
_FEW = 16  # samples; one more then adds far more than the allocator's chance
_DOUBT = 0.1  # of what one more is expected to add
_FAR = 0.8  # of the room; a size under it is taken to pass until it turns out to be the answer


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
    """Tries one step at several sizes, and captures each at most once. The answer is always captured."""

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
        self._power = power  # memory grows about as this power of the size
        self._goal, self._most, self._growth, self._rough_from = goal, most, growth, rough_from
        self._trials = trials = Trials(analyse, whole_run)
        self.predictions, self.errors = trials.predictions, trials.errors
        self._verdicts: dict[int, bool] = {}  # of captured sizes

    def passes(self, size: int) -> bool:
        self._trials.capture(size)
        self._verdicts[size] = size in self.predictions and self._goal.passes(self.predictions[size])
        return self._verdicts[size]

    def largest(self, start: int) -> int | None:
        """Return a size that passes while the next does not, or None. The step must run at `start`."""
        while True:
            found, above = self._bracket(start)
            was_extended = above in self._trials.extended
            if found is not None and not self.passes(found):
                wrong = found
            elif not was_extended or (found and self._surely_fails(above)):
                break
            elif self.passes(above) or above in self.errors:
                wrong = above
            else:
                break
            start = wrong if wrong in self.predictions else start
        for size in self._trials.extended - {above}:
            self._trials.forget(size)
        return found

    def _seems_to_pass(self, size: int) -> bool:
        if size in self._verdicts:
            return self._verdicts[size]
        trials, is_polynomial = self._trials, self._power == 1  # an image's sides are rounded at each stride
        if size not in self.predictions and not (is_polynomial and trials.extend(size)):
            trials.capture(size)
        if (found := self.predictions.get(size)) is None:
            return False
        if max(highest_peak(found), found.timeline.reserved_bytes) <= _FAR * self._goal.room(found):
            return True
        return self._goal.passes(found) if size in trials.extended else self.passes(size)

    def _surely_fails(self, size: int) -> bool:
        """An extension that a capture has borne out is exact. Any other falls short beyond the captures."""
        trials = self._trials
        if size not in trials.extended:
            return False
        found, is_beyond = self.predictions[size], size > max(self.predictions.keys() - trials.extended)
        return trials.is_borne_out or (is_beyond and found.peak_bytes > self._goal.most(found))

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
            trials += size not in self._trials.extended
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
