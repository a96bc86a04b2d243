"""A coarse graph calls the helper functions that do not trace, and builds the records that it returns."""

import collections
import dataclasses

import pytest
import torch
from torch import nn

from fxmem.rewrite import apply
from fxmem.rewrite.tracer import records
from tests.random_models import assert_trains_alike
from tests.rewrite.rewriting import Block, Stack, batches, check
from tests.rewrite.tracer.coarse import coarse_recipe, root_trace
from tests.rewrite.tracer.test_guards import CARRIERS

X = batches()[0]
STATE = {"scale": 1.0}
SCALE = 1.0
Pair = collections.namedtuple("Pair", "loss hidden")


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    loss: torch.Tensor
    hidden: torch.Tensor | None = None


@dataclasses.dataclass
class Doubling:
    loss: torch.Tensor

    def __post_init__(self):
        self.loss = self.loss * 2


def outliers(x):
    found = x.abs() > 10
    return found if found.any() else None


def halves_in_place(x):
    if (x.abs() > 10).any():
        STATE["scale"] /= 2


def rebinds(x):
    global SCALE
    if (x.abs() > 10).any():
        SCALE /= 2


def count(x):
    return int((x > 0).sum())


def positive(x):
    return x[: int((x[:, 0] > 0).sum())]


class Masked(Block):
    def forward(self, x, mask):
        return super().forward(x if mask is None else x.masked_fill(mask, 0))


def a_model(forward, block=Block):
    return type("Model", (Stack,), {"forward": forward})(block, depth=2)


def with_graph(model):
    recipe = coarse_recipe(model, X)
    assert root_trace(model, recipe)
    return apply(model, recipe)


@pytest.mark.parametrize("record", [Result, Pair])
def test_a_helper_that_reads_values_runs_in_every_call(record):
    def forward(self, x):
        mask = outliers(x)
        for block in self.blocks:
            x = block(x, mask)
        return record(x.square().mean(), x)

    model = a_model(forward, Masked)
    assert root_trace(model, coarse_recipe(model, X)).texts == [
        *("outliers", "blocks.0", "blocks.1", "square", "mean", record.__name__)
    ]
    lean, _ = check(model, [X, X[:5] * 9, X], with_graph)
    assert type(lean(X)) is record


def asks_for_none(self, x):
    return self.blocks[0](x) * (2 if outliers(x) is None else 3)


def asks_for_the_class(self, x):
    return self.blocks[0](x) * (2 if isinstance({"mask": outliers(x)}["mask"], torch.Tensor) else 3)


def reads_what_a_helper_changes(self, x):
    halves_in_place(x)
    return self.blocks[0](x) * STATE["scale"]


def reads_what_a_helper_rebinds(self, x):
    rebinds(x)
    return self.blocks[0](x) * SCALE


def takes_a_number(self, x):
    return self.blocks[0](x) * count(x)


def branches_on_a_size_that_varies(self, x):
    return self.blocks[0](x) * (2 if positive(x).shape[0] > 3 else 3)


def runs_code_in_a_constructor(self, x):
    return Doubling(self.blocks[0](x).sum())


@pytest.mark.parametrize(
    "forward",
    [
        asks_for_none,
        asks_for_the_class,
        reads_what_a_helper_changes,
        reads_what_a_helper_rebinds,
        takes_a_number,
        branches_on_a_size_that_varies,
        runs_code_in_a_constructor,
    ],
)
def test_code_that_a_later_batch_could_send_another_way_has_no_graph(forward):
    recipe = coarse_recipe(a_model(forward), X)
    assert recipe.regions and not recipe.traces


def test_a_record_passes_from_a_child_that_is_called():
    class Recording(Block):
        def forward(self, x):
            return Result(x.sum(), super().forward(x))

    def forward(self, x):
        first = self.blocks[0](x)
        return Result(first.loss + self.blocks[1](first.hidden).hidden.sum())

    check(a_model(forward, Recording), [X, X[:3]], with_graph)


def test_a_stored_name_leads_only_to_a_record_class_that_is_loaded():
    assert records.class_named(records.name_of(Result)) is Result
    for name in ("os:system", "subprocess:Popen", "this:s", records.name_of(Doubling), 3):
        assert records.class_named(name) is None


@pytest.mark.parametrize("name", CARRIERS)
def test_a_change_between_steps_is_followed(name, monkeypatch):
    read, change = CARRIERS[name][0](monkeypatch)
    model = a_model(
        lambda self, x: Result(self.blocks[0](x * read()).sum()), lambda: nn.Sequential(nn.Tanh())
    )
    lean, before = apply(model, coarse_recipe(model, X)), model(X).loss
    assert lean(X).loss == before
    change(3.0)
    assert lean(X).loss == model(X).loss != before


def test_a_child_that_returns_something_else_later():
    class Penalty(nn.Module):
        on = False

        def forward(self, x):
            return x.square().mean() if self.on else None

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](x))
        penalty = self.penalty(x)
        return x.mean() if penalty is None else x.mean() + penalty

    model = a_model(forward)
    model.penalty = Penalty()
    lean, reference = check(model, [X], with_graph)
    lean.penalty.on = reference.penalty.on = True
    assert_trains_alike(lean, reference, [X, X])
