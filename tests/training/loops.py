"""Small models, and loops that train them twice: plainly, and inside `optimize`."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from torch import nn

import fxmem

IN_BACKWARD = fxmem.Config(use_optimizer_in_backward=True)
LOWEST = fxmem.Config(mode="aggressive", use_optimizer_in_backward=True)
HALF = fxmem.Config(use_mixed_precision=True, mixed_precision_dtype="float16")


def mlp(width=16, depth=3):
    blocks = (
        nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(depth)
    )
    return nn.Sequential(*blocks)


def batch(rows=8, width=16, device="cpu"):
    return torch.randn(rows, width).to(device), torch.randint(width, (rows,)).to(device)


def turn(model, optimizer, inputs, target):
    F.cross_entropy(model(inputs), target).backward()
    optimizer.step()
    optimizer.zero_grad()


def holding_step(model, optimizer, inputs, target, held):
    """The usual loop's step, whose output stays in `held` until the next one replaces it."""

    def step():
        held["output"] = model(inputs)
        F.cross_entropy(held["output"], target).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def assert_trains_alike(model, make_optimizer, loop, config=None, *, tolerance=1e-6, state=True, **keywords):
    """Run `loop(model, optimizer)` on the model and on a plain copy; return the handle."""
    results = []
    for subject in (copy.deepcopy(model), model):
        optimizer = make_optimizer(subject)
        block = fxmem.optimize(subject, optimizer, config, **keywords)
        torch.manual_seed(1)
        with block if subject is model else contextlib.nullcontext():
            loop(subject, optimizer)
        results.append((subject.state_dict(), optimizer.state_dict()["state"] if state else {}))
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    return block


def steps(count=3, rows=8, width=16):
    def loop(model, optimizer):
        for _ in range(count):
            turn(model, optimizer, *batch(rows, width, next(model.parameters()).device))

    return loop


def adamw(model):
    return torch.optim.AdamW(model.parameters())


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
