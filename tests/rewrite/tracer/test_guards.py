"""However a forward gets at a setting, a change to it never gives wrong gradients."""

import array
import collections
import configparser
import contextvars
import copy
import ctypes
import functools
import logging
import os
import pathlib
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from fxmem import RewriteError
from fxmem.recipes import Region
from fxmem.rewrite import apply
from tests.random_models import assert_trains_alike
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, look
from tests.rewrite.test_later_changes import Reading, assert_equal, gradients

CARRIERS = {}  # each gives a function that reads the setting, and one that changes it
GAIN = 1.0


class Box:
    def __init__(self):
        self.gain = 1.0


def carrier(restored=False):
    """A region brings back a `restored` setting. Any other one it may only notice."""

    def register(make):
        CARRIERS[make.__name__] = make, restored
        return make

    return register


def by_attribute(holder, reader=None):
    holder.gain = 1.0
    reader = holder if reader is None else reader
    return lambda: reader.gain, functools.partial(setattr, holder, "gain")


def by_key(holder, key="gain", reader=None):
    holder[key] = 1.0
    reader = holder if reader is None else reader
    return lambda: float(reader[key]), functools.partial(holder.__setitem__, key)


def a_module(patch):
    module = types.ModuleType("carried")
    module.gain = 1.0
    patch.setitem(sys.modules, "carried", module)
    return module, functools.partial(setattr, module, "gain")


def the_global(patch):
    return functools.partial(patch.setitem, globals(), "GAIN")


for name, restored, make in [
    ("thread_local", True, lambda: by_attribute(threading.local())),
    ("dict_subclass", True, lambda: by_attribute(type("Options", (dict,), {})())),
    ("user_dict", True, lambda: by_key(collections.UserDict())),
    ("user_list", True, lambda: by_key(collections.UserList([0]), 0)),
    ("chain_map", True, lambda: by_key(collections.ChainMap())),
    ("weak_proxy", False, lambda: by_attribute(box := Box(), weakref.proxy(box))),
    ("weak_keys", False, lambda: by_key(weakref.WeakKeyDictionary(), Box())),
    ("mapping_proxy", False, lambda: by_key(table := {}, reader=types.MappingProxyType(table))),
    ("array", False, lambda: by_key(array.array("d", [0]), 0)),
    ("c_array", False, lambda: by_key((ctypes.c_double * 1)(), 0)),
    ("large_array", False, lambda: by_key(np.zeros(20000), 0)),
]:
    CARRIERS[name] = (lambda _, make=make: make()), restored


@carrier(restored=True)
def weak_reference(_):
    reference = weakref.ref(box := Box())
    return lambda: reference().gain, functools.partial(setattr, box, "gain")


@carrier(restored=True)
def context_variable(_):
    variable = contextvars.ContextVar("gain", default=1.0)
    return lambda: variable.get(), variable.set


@carrier(restored=True)
def function_attribute(_):
    def holder():
        pass

    return by_attribute(holder)


@carrier(restored=True)
def default_argument(_):
    box = Box()
    return lambda box=box: box.gain, functools.partial(setattr, box, "gain")


@carrier(restored=True)
def keyword_default(_):
    box = Box()
    return lambda *, box=box: box.gain, functools.partial(setattr, box, "gain")


@carrier()
def replaced_default(_):
    def read(*, gain=1.0):
        return gain

    return read, lambda value: read.__kwdefaults__.update(gain=value)


@carrier()
def reloaded_code(_):
    def read():
        return 1.0

    return read, lambda _: setattr(read, "__code__", (lambda: 3.0).__code__)


@carrier(restored=True)
def import_inside(patch):
    def read():
        import carried

        return carried.gain

    return read, a_module(patch)[1]


@carrier(restored=True)
def import_from_inside(patch):
    def read():
        from carried import gain

        return gain

    return read, a_module(patch)[1]


@carrier()
def loaded_modules(patch):
    return lambda: sys.modules["carried"].gain, a_module(patch)[1]


@carrier()
def computed_name(patch):
    (module, change), parts = a_module(patch), ("ga", "in")
    return lambda: getattr(module, "".join(parts)), change


@carrier()
def absent_attribute(patch):
    module, change = a_module(patch)
    del module.gain
    return lambda: getattr(module, "gain", 1.0), change


@carrier()
def absent_class_attribute(_):
    class Options:
        pass

    return lambda: Options.gain if hasattr(Options, "gain") else 1.0, functools.partial(
        setattr, Options, "gain"
    )


@carrier()
def globals_by_name(patch):
    return lambda: globals()["GAIN"], the_global(patch)


@carrier()
def environment(patch):
    patch.setenv("GAIN", "1")
    return lambda: float(os.environ["GAIN"]), lambda value: patch.setenv("GAIN", str(value))


@carrier()
def getenv(patch):
    return lambda: float(os.getenv("GAIN", "1")), lambda value: patch.setenv("GAIN", str(value))


@carrier()
def cached_object(_):
    get = functools.cache(lambda: Box())
    return lambda: get().gain, lambda value: setattr(get(), "gain", value)


@carrier()
def cached_dictionary(_):
    get = functools.lru_cache(lambda name: {name: 1.0})
    return lambda: get("gain")["gain"], lambda value: get("gain").update(gain=value)


@carrier()
def cleared_cache(patch):
    get = functools.cache(lambda: GAIN)

    def change(value):
        the_global(patch)(value)
        get.cache_clear()

    return get, change


@carrier()
def learning_rate(_):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    return lambda: optimizer.param_groups[0]["lr"], lambda value: optimizer.param_groups[0].update(lr=value)


@carrier()
def event(_):
    flag = threading.Event()
    return lambda: 3.0 if flag.is_set() else 1.0, lambda value: flag.set() if value > 1 else flag.clear()


@carrier()
def parsed_file(_):
    parser = configparser.ConfigParser({"gain": "1"})
    return lambda: parser.getfloat("DEFAULT", "gain"), lambda value: parser.set("DEFAULT", "gain", str(value))


@carrier()
def bound_builtin(_):
    get = (table := {"gain": 1.0}).get
    return lambda: get("gain"), lambda value: table.update(gain=value)


@carrier()
def callable_helper(patch):
    class Helper:
        def __call__(self):
            return GAIN

    return Helper(), the_global(patch)


@carrier()
def method_of_a_helper(patch):
    class Helper:
        def get(self):
            return GAIN

    helper = Helper()
    return lambda: helper.get(), the_global(patch)


@carrier()
def class_of_a_helper(_):
    class Helper:
        pass

    return by_attribute(Helper, Helper())


@carrier()
def shared_state(_):
    class Shared:
        state = {"gain": 1.0}  # noqa: RUF012

        def __init__(self):
            self.__dict__ = self.state

    return lambda: Shared().gain, lambda value: setattr(Shared(), "gain", value)


@carrier()
def deep_container(_):
    nest = [[[[[[inner := [1.0]]]]]]]
    return lambda: nest[0][0][0][0][0][0][0], functools.partial(inner.__setitem__, 0)


@carrier()
def wide_container(_):
    boxes = [Box() for _ in range(300)]
    return lambda: boxes[7].gain, functools.partial(setattr, boxes[7], "gain")


def a_model(read, held):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)
            if held:
                self.read = read

    def by_attribute(self, x):
        return x + self.down(torch.tanh(self.up(x) * self.read()))

    def by_closure(self, x):
        return x + self.down(torch.tanh(self.up(x) * read()))

    Scaled.forward = by_attribute if held else by_closure
    return Stack(Scaled)


def with_graphs(model, x):
    """Return the model with a region in each block that has a graph, and how many do."""
    found = look(model, x)
    paths = [path for path in found.blocks if path in found.graphs]
    regions = [Region(path, (0, len(found.graphs[path].nodes))) for path in paths]
    return apply(model, found.recipe(regions)), len(paths)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("name", CARRIERS)
def test_a_change_between_steps_is_followed(name, held, monkeypatch):
    read, change = CARRIERS[name][0](monkeypatch)
    model, x = a_model(read, held), batches()[0]
    rewritten, _ = with_graphs(model, x)
    before = gradients(model, x)
    assert_equal(gradients(rewritten, x), before)
    change(3.0)
    after = gradients(model, x)
    assert after[0] != before[0]
    assert_equal(gradients(rewritten, x), after)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("name", CARRIERS)
def test_a_change_before_backward_is_undone_or_refused(name, held, monkeypatch):
    make, restored = CARRIERS[name]
    read, change = make(monkeypatch)
    model, x = a_model(read, held), batches()[0]
    expected = gradients(model, x)
    try:
        found = gradients(blockwise(model), x, lambda _: change(3.0))
    except RewriteError as error:
        assert "saved other values" in str(error) and not restored
    else:
        assert_equal(found, expected)
    assert read() == 3.0


@pytest.mark.parametrize(
    "name",
    [
        "context_variable",
        "environment",
        "getenv",
        "cached_object",
        "default_argument",
        "import_inside",
        "method_of_a_helper",
        "class_of_a_helper",
        "user_dict",
        "deep_container",
        "computed_name",
    ],
)
def test_a_setting_that_can_be_guarded_costs_no_graph(name, monkeypatch, caplog):
    model, x = a_model(CARRIERS[name][0](monkeypatch)[0], held=False), batches()[0]
    rewritten, graphs = with_graphs(model, x)
    gradients(rewritten, x)
    assert graphs == 3 and not caplog.records


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.getpid() * 0 + 1,
        lambda: len(os.environ) * 0 + 1,
        lambda: 2 if torch.distributed.is_initialized() else 1,
        lambda: torch.initial_seed() * 0 + 1,
        lambda: 1 + pathlib.Path("absent").exists(),
        lambda: os.stat(__file__).st_size * 0 + 1,
        lambda: open(__file__).close() or 1,
    ],
    ids=["process", "whole environment", "process group", "seed", "path", "stat", "open"],
)
def test_code_that_asks_the_process_about_itself_has_no_graph(read):
    assert with_graphs(a_model(read, held=False), batches()[0])[1] == 0


def test_a_log_handler_costs_no_graph(caplog):
    def read():
        logging.getLogger("carried").warning("reading")
        return 1.0

    assert with_graphs(a_model(read, held=False), batches()[0])[1] == 3
    assert "reading" in caplog.text


def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("with_example", [False, True])
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_a_forward_that_calls_torchscript_trains_alike(traced, held, with_example):
    x = batches()[0]
    function = torch.jit.trace(doubled, x) if traced else torch.jit.script(doubled)
    model = Reading((lambda self, x: self.held(x).sin()) if held else (lambda _, x: function(x).sin()))
    model.held = function
    assert "" not in look(model, x if with_example else None).graphs
    stack = nn.Sequential(model, Stack())
    assert_equal(gradients(blockwise(stack, x if with_example else None), x), gradients(stack, x))


def test_code_that_reads_a_file_through_numpy_has_no_graph(tmp_path):
    path = str(tmp_path / "gain.npy")
    np.save(path, 1.0)
    assert with_graphs(a_model(lambda: float(np.load(path)), held=False), batches()[0])[1] == 0


class Leaving(Block):
    is_on, loss, sink = False, None, None

    def forward(self, x):
        if self.is_on:
            self.loss = x.square().mean()
        if self.sink is not None:
            self.sink.append(x.mean())
        return super().forward(x)


class Collecting(Stack):
    def __init__(self):
        super().__init__(Leaving)
        self.losses = []

    def listen(self):
        self.blocks[1].register_forward_hook(lambda module, args, result: self.losses.append(result.mean()))

    def forward(self, x):
        return super().forward(x) + sum(self.losses)


class Clearing(Collecting):
    def forward(self, x):
        self.losses.clear()
        return super().forward(x)


class Gathering(Collecting):
    def listen(self):
        self.blocks[1].is_on = True

    def forward(self, x):
        return super().forward(x) + sum(block.loss for block in self.blocks if block.loss is not None)


def with_first_nodes(model):
    found = look(model, batches()[0])
    return apply(model, found.recipe(Region(path, (0, 1)) for path in found.graphs))


@pytest.mark.parametrize(("cls", "is_late"), [(Gathering, False), (Gathering, True), (Clearing, True)])
def test_a_loss_that_a_block_leaves_behind_is_trained(cls, is_late):
    model = cls()
    reference = copy.deepcopy(model)
    reference.listen()
    if not is_late:
        model.listen()
    lean = with_first_nodes(model)
    if is_late:
        lean.listen()
    assert_trains_alike(lean, reference, batches(2))


LOSSES = []


class Summing(Stack):
    def forward(self, x):
        return super().forward(x) + sum(LOSSES)


@pytest.mark.parametrize("make", [Collecting, lambda: Summing(Leaving)])
def test_a_list_that_a_block_starts_to_fill_costs_one_step_and_says_so(make):
    model, x, results = make(), batches()[0], []
    lean = with_first_nodes(model)
    losses = lean.blocks[1].sink = model.blocks[1].sink = getattr(model, "losses", LOSSES)
    with pytest.raises(RewriteError, match="changed during the call"):
        lean(x)
    losses.clear()
    for each in (lean, model):
        torch.manual_seed(0)
        results.append(each(x))
        losses.clear()
    assert torch.equal(*results)
