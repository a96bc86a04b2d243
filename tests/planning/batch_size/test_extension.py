"""A step that is extended to another size equals the one that is captured there."""

import random

import pytest
import torch
from torch import nn

from fxmem.analysis import predict
from fxmem.planning.batch_size.extension import outline_at, outline_of, resized
from fxmem.planning.batch_size.search import Goal, SizeSearch
from fxmem.step import Step


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(64, 512), nn.Linear(512, 64), body

    def forward(self, x):
        return self.second(self.body(self.first(x)))


def at(size, body, device="T4"):
    return predict(Step.parse(Net(body), torch.zeros(size, 64), {"device": device}))


def attend(x):
    return (x @ x.T).softmax(-1) @ x


@pytest.mark.parametrize("device", ["cpu", "T4"])
@pytest.mark.parametrize(("body", "count"), [(torch.tanh, 2), (attend, 3)])
def test_an_extended_step_has_the_captured_ones_bytes(body, count, device):
    size, *others = random.Random(count).sample(range(500, 900), 1 + count)
    known = {other: at(other, body, device) for other in others}
    outline = outline_at(size, {other: outline_of(found) for other, found in known.items()})
    extended, captured = resized(known[others[0]], outline), at(size, body, device)
    assert outline == outline_of(captured)
    assert extended.timeline.bytes_at == captured.timeline.bytes_at
    assert extended.reserved_upper_bound_bytes == captured.reserved_upper_bound_bytes


def test_steps_of_other_operations_are_not_extended():
    def rows(x):
        return torch.stack([row.exp() for row in x])

    assert outline_at(30, {size: outline_of(at(size, rows)) for size in (20, 10)}) is None


def test_a_place_that_asks_for_nothing_may_be_missing_at_another_size():
    assert outline_at(3, {2: {(0, "a"): [8], (0, "b"): []}, 1: {(0, "a"): [4]}})[0, "a"] == [12]


def jump(x):
    return x.repeat(1, 40).tanh()[:, :512] if len(x) > 700 else x.tanh()


@pytest.mark.parametrize(
    ("body", "answer", "most"), [(torch.tanh, 850, 3), (attend, 521, 5), (jump, 700, 20)]
)
def test_the_answer_is_captured_and_little_else(body, answer, most):
    captured, goal = [], Goal(at(850, torch.tanh, "cpu").peak_bytes, fit_device=False)
    assert [goal.passes(at(size, body, "cpu")) for size in (answer, answer + 1)] == [True, False]
    found = SizeSearch(lambda size: captured.append(size) or at(size, body, "cpu"), goal, 10**6).largest(300)
    assert found in captured and len(captured) <= most
    assert found == answer or (body is jump and 0.99 * answer <= found < answer)
