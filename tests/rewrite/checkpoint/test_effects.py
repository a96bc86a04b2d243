"""A region whose effects can be neither undone nor had again keeps its activations."""

import logging
import os
import queue
import random
import sys
import time

import numpy as np
import pytest
from torch import nn

from fxmem.errors import RewriteError
from tests.random_models import train
from tests.rewrite.checkpoint.recomputing import calling, check_kept, keeping, recomputing, with_layer
from tests.rewrite.rewriting import batches, blockwise, look


class Scheduled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = iter([1.0 + index / 10 for index in range(100)])

    def forward(self, x):
        return (x * next(self.factors)).sin()


def test_a_block_that_advances_an_iterator_keeps_its_activations_and_says_so():
    check_kept(with_layer(Scheduled), "takes values from an iterator")


@pytest.mark.parametrize("changes", ["shapes", "values"])
def test_a_recomputation_that_takes_another_driver_raises_and_the_region_then_keeps(changes, device):
    def scaled(x):
        size = sys.getrecursionlimit() % 7 + 1  # out of a region's sight
        return x * size if changes == "values" else x + x.repeat(1, size).tanh().mean()

    model, x = blockwise(calling(scaled).to(device)), batches()[0].to(device)
    limit, loss = sys.getrecursionlimit(), model(x).sum()
    try:
        sys.setrecursionlimit(limit + 1)
        with pytest.raises(RewriteError, match="did something else"):
            loss.backward()
    finally:
        sys.setrecursionlimit(limit)
    with keeping("once differed", 1), recomputing(2):
        model(x).sum().backward()


def test_a_plan_has_no_region_over_an_iterator():
    found = look(with_layer(Scheduled), batches()[0])
    assert "blocks.0" not in found.wholes
    assert "blocks.0.up" in found.wholes


def with_open(path):
    with open(path, "a") as file:
        file.write("x")


def with_descriptor(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, b"x")
    os.close(descriptor)


def with_pathlib(path):
    path.write_text(path.read_text() + "x")


@pytest.mark.parametrize("append", [with_open, with_descriptor, with_pathlib])
def test_a_forward_that_appends_to_a_file_appends_once(append, tmp_path, device):
    path = tmp_path / "log"
    path.touch()
    check_kept(calling(lambda x: (append(path), x)[1]), "neither undone", device=device)
    assert path.read_text() == "x" * 2 * 3 * 3  # models, steps, blocks


def test_a_plan_has_no_region_that_appends_to_a_file(tmp_path):
    found = look(calling(lambda x: (with_open(tmp_path / "log"), x)[1]), batches()[0])
    assert "blocks.0" not in found.wholes
    assert "blocks.0.up" in found.wholes


def test_a_file_that_is_open_already_and_written_in_some_steps_gets_each_line_once(tmp_path):
    calls = [0]

    def sometimes(x):
        calls[0] += 1
        if calls[0] == 7:
            file.write("x")
        return x

    with open(tmp_path / "log", "w") as file, keeping("`write`", 1), recomputing():
        train(blockwise(calling(sometimes)), batches(4))
    assert (tmp_path / "log").read_text() == "x"


def test_prints_and_log_records_come_once_and_the_regions_stay(capsys, caplog, device):
    def talking(x):
        print("printed")
        logging.getLogger("model").warning("logged")
        return x

    with recomputing():
        train(blockwise(calling(talking).to(device)), [batches()[0].to(device)])
    print("printed")
    assert (capsys.readouterr().out.count("printed"), caplog.text.count("logged")) == (4, 3)


QUEUE = queue.Queue()
SOURCES = {
    "clock": lambda: time.time() % 1,
    "entropy": lambda: os.urandom(1)[0],
    "system": lambda: random.SystemRandom().random(),
    "unseeded": lambda: random.Random().random(),
    "unseeded numpy": lambda: float(np.random.default_rng().random()),
    "queue": lambda: QUEUE.put(1.0) or QUEUE.get(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_value_that_cannot_be_had_again_keeps_the_activations(source):
    with keeping("neither undone"), recomputing(0):
        train(blockwise(calling(lambda x: x * SOURCES[source]())), batches(2))


def test_a_profiler_of_the_users_sees_the_forward_and_stays():
    def profiler(frame, event, _):
        names.add(frame.f_code.co_name)

    names, model = set(), blockwise(calling(with_sine))
    sys.setprofile(profiler)
    try:
        loss = model(batches()[0]).sum()
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert "with_sine" in names
    with recomputing():
        loss.backward()


def with_sine(x):
    return x.sin()
