"""The order of offloading's copies among the kernels, in every way in which a step can go."""

import copy
import inspect
import re

import pytest
import torch
from torch import nn

import fxmem
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from fxmem.rewrite.techniques import offload, pinned_pages, transfers
from tests.planning.models import stack
from tests.rewrite.techniques.stream_order import Log, matmuls_beside_copies, races

pytestmark = pytest.mark.cuda
GPUS = ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.gpus(2))]


@pytest.fixture(autouse=True)
def everything_travels(monkeypatch):
    monkeypatch.setattr(offload, "SMALLEST_OFFLOAD", 256)
    monkeypatch.setattr(pinned_pages, "PAGE_BYTES", 2048)


def one_step(model, x):
    model(x).square().sum().backward()


def two_backwards(model, x):
    loss = model(x).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def two_forwards(model, x):
    (model(x) * model(x + 1)).sum().backward()


def backwards_in_the_order_of_forwards(model, x):
    for loss in [model(x + shift).square().sum() for shift in range(3)]:
        loss.backward()


def a_backward_that_never_comes(model, x):
    unused = model(x + 1)
    one_step(model, x)
    del unused


def a_backward_that_stops_half_way(model, x):
    model(x).square().sum().backward(inputs=list(model[-1].parameters()))
    one_step(model, x)


def a_gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum().backward()


def errors(model, x):
    def fail(*_):
        raise KeyError

    with model[1].down.register_forward_pre_hook(fail), pytest.raises(KeyError):
        model(x)
    hidden = model[:2](x)
    hidden.register_hook(fail)
    with pytest.raises(KeyError):
        model[2](hidden).sum().backward()
    model.zero_grad()
    one_step(model, x)


def an_input_that_is_reused(model, x):
    buffer = x.clone()
    model(buffer)
    one_step(model, buffer.add_(1))


def a_block_on_another_stream(model, x):
    main, other = torch.cuda.current_stream(x.device), torch.cuda.Stream(x.device)
    other.wait_stream(main)
    with torch.cuda.stream(other):
        hidden = model[0](x + 1)
    main.wait_stream(other)
    hidden.record_stream(main)
    one_step(model[1:], hidden)


STEPS = [
    *(one_step, two_backwards, two_forwards, backwards_in_the_order_of_forwards, a_backward_that_never_comes),
    *(a_backward_that_stops_half_way, a_gradient_penalty, errors, an_input_that_is_reused),
    a_block_on_another_stream,
]


def offloading(model, recomputes=False):
    kinds = (False, True) if recomputes else (True,)
    regions = [Region(str(index), offload=kind) for index in range(len(model)) for kind in kinds]
    lean = apply(copy.deepcopy(model), Recipe(regions, (), [offload.Overlap()]))
    return nn.Sequential(*lean.children())


def logged(step, model, x):
    with Log().taken() as log:
        step(model, x)
    return list(log.entries), transfers.side_stream(x.device)


def blocks(gpu):
    model, x = stack(depth=3, batch=8)
    return model.to(gpu), x.to(gpu)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_no_copy_races_and_gradients_are_eagers(step, recomputes, gpu):
    model, x = blocks(gpu)
    lean = offloading(model, recomputes)
    log = logged(step, lean, x)
    step(model, x)
    assert matmuls_beside_copies(*log) and races(*log) == []
    grads = [[parameter.grad for parameter in each.parameters()] for each in (lean, model)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def a_write_to_what_another_stream_saved(model, x):
    main, other, saved = torch.cuda.current_stream(), torch.cuda.Stream(), []

    def switch(old, new, args):
        saved.extend(args)
        new.wait_stream(old)
        torch.cuda.set_stream(new)

    model[0].down.register_forward_pre_hook(lambda _, args: switch(main, other, args))
    model[0].down.register_forward_hook(lambda *_: switch(other, main, ()))
    model[0](x)
    saved[0].detach().zero_()


def a_write_during_the_copy(model, x):
    """What is copied is of no use then, and backward raises. The copy still must not outlive its source."""

    def overwrite(module, args, output):
        args[0].detach().zero_()

    model[0].down.register_forward_hook(overwrite)
    model[0](x)


# What a line calls, whether in backward, a step that needs it, and the race that follows without it.
WAITS = [
    ("side.wait_stream", False, one_step, "read by copy_.* against write"),
    ("side.wait_stream", True, one_step, "write by copy_.* against write by empty"),
    (
        "current.wait_event",
        False,
        a_write_to_what_another_stream_saved,
        "write by zero_.* against read by copy_",
    ),
    ("_home.wait_event", False, a_write_during_the_copy, "free .* against read by copy_"),
    ("current.wait_event", True, a_block_on_another_stream, "read by .* against write by copy_"),
    ("_home.wait_event", False, a_backward_that_never_comes, "free .* against write by copy_"),
    ("_tensor.record_stream", True, a_block_on_another_stream, "free .* against read"),
]


def lines_with(pattern):
    return [n for n, line in enumerate(inspect.getsourcelines(transfers)[0], 1) if re.search(pattern, line)]


@pytest.mark.parametrize(("call", "in_backward", "step", "race"), WAITS)
def test_each_wait_is_needed(call, in_backward, step, race):
    model, x = blocks("cuda:0")
    (line,) = lines_with(call)
    log = logged(step, offloading(model), x)
    assert not any(re.match(race, each) for each in races(*log))
    assert any(re.match(race, each) for each in races(*log, without=(line, in_backward)))


def test_those_are_all_the_waits():
    assert lines_with(r"\.(wait\w*|record_stream)\(") == sorted({lines_with(wait[0])[0] for wait in WAITS})


def test_a_blocks_input_leaves_during_its_forward_and_returns_during_the_next_blocks_backward():
    model, x = blocks("cuda:0")
    # Backward recomputes one matmul of a block, and has two for each of its own. Nothing precedes its first.
    assert matmuls_beside_copies(*logged(one_step, offloading(model, True), x)) == [2, 2, 2, 0, 5, 5]


class Overwriting(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.inside = inside

    def forward(self, x):
        result = x[1:].sin()
        if self.inside:
            x.detach().zero_()
        return result


def test_a_write_during_the_copy_is_eagers_error_and_one_after_the_call_does_no_harm():
    weight = torch.randn(8, 32, device="cuda", requires_grad=True)

    def step(model, x):
        result = model(x)
        x.detach().zero_()
        result.sum().backward()

    with pytest.raises(fxmem.FxmemError, match="inplace"):
        step(offloading(nn.Sequential(Overwriting(True))), weight * 1)
    assert races(*logged(step, offloading(nn.Sequential(Overwriting(False))), weight * 1)) == []
    torch.testing.assert_close(weight.grad[1:], weight[1:].cos())


def test_the_host_waits_once_a_step_so_that_its_pages_are_free_again(monkeypatch):
    model, x = blocks("cuda:0")
    lean, waits = offloading(model, True), []
    one_step(lean, x)
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda stream: waits.append(stream))
    one_step(lean, x)
    assert waits == [transfers.side_stream(x.device)]
