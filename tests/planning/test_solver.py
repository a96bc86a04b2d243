import itertools
import random

import pytest

from fxmem.planning.planner import first_within
from fxmem.planning.solver import Option, solve


def random_chain(rng, length):
    options = [Option(i, i + 1, rng.randint(50, 150), 0, 0.0) for i in range(length)]
    for number in range(2 * length):
        start = rng.randrange(length)
        stop = rng.randint(start + 1, min(start + 3, length))
        options.append(
            Option(start, stop, rng.randint(30, 160), -rng.randint(1, 30), rng.randint(1, 20), number)
        )
    return options


def every_path(options, position, stop):
    if position == stop:
        yield []
    for option in options:
        if option.start == position:
            yield from ([option, *rest] for rest in every_path(options, option.stop, stop))


def outcome(path, tail):
    kept = list(itertools.accumulate((option.kept for option in path), initial=0))
    peaks = [option.peak + before for option, before in zip(path, kept, strict=False)]
    return max(*peaks, tail + kept[-1]), sum(option.cost for option in path)


@pytest.mark.parametrize("seed", range(40))
def test_the_solver_finds_what_brute_force_finds(seed):
    rng = random.Random(seed)
    length, tail = rng.randint(1, 7), rng.randint(0, 200)
    options = random_chain(rng, length)
    paths = {
        tuple(o.choice for o in path if o.choice is not None): path for path in every_path(options, 0, length)
    }
    outcomes = {outcome(path, tail) for path in paths.values()}
    unbeaten = [a for a in outcomes if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in outcomes)]

    solutions = solve(options, 0, length, tail)
    assert [(solution.peak, solution.cost) for solution in solutions] == sorted(unbeaten)
    assert all(outcome(paths[tuple(s.choices())], tail) == (s.peak, s.cost) for s in solutions)
    assert solve(options, 0, length, tail, most=2)[0].peak == min(outcomes)[0]


@pytest.mark.parametrize("seed", range(40))
def test_the_search_finds_the_first_point_in_a_few_trials_when_estimates_are_offset(seed):
    rng = random.Random(seed)
    estimates = sorted(rng.sample(range(1000, 9000), 200), reverse=True)
    offset, trials = rng.randint(-500, 500), []
    limit = rng.randint(300, estimates[0] + offset - 1)

    def trial(index):
        trials.append(index)
        return estimates[index] + offset <= limit, estimates[index] + offset

    expected = next((i for i, estimate in enumerate(estimates) if estimate + offset <= limit), None)
    assert first_within(estimates, limit, 0, trial) == expected
    assert len(trials) <= 2


def test_room_to_spare_shortens_the_search_when_points_save_less_than_estimated():
    estimates, trials = list(range(10_000, 0, -10)), []

    def trial(index):
        trials.append(needed := 10_000 - (10_000 - estimates[index]) * 3 // 4)
        return needed <= 8000, needed

    first_within(estimates, 8000, 0, trial, 160)
    assert len(trials) == 2 and 7840 <= trials[-1] <= 8000


def test_the_search_makes_room_when_points_fail_below_the_limit():
    estimates, trials = list(range(10_000, 0, -10)), []

    def trial(index):
        trials.append(index)
        return estimates[index] <= 7000, estimates[index]

    assert 6000 <= estimates[first_within(estimates, 9000, 0, trial)] <= 7000
    assert len(trials) <= 12
