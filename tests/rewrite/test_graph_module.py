"""The rewritten model is the original in all but memory."""

import copy
import functools
import gc
import inspect
import io
import pickle
import subprocess
import sys
import types
import weakref
from pathlib import Path

import pytest
import torch
from torch import fx, nn

from fxmem.errors import InputError, RewriteError
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from tests.random_models import assert_trains_alike, train
from tests.rewrite import architectures
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, check, held_bytes, look, span

X = batches(1, size=256)[0]


class Normed(Stack):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("scratch", torch.ones(2), persistent=False)

    def describe(self):
        return f"{len(self.blocks)} blocks"


def mixed(model):
    """A whole block, part of a block, and a region over several blocks."""
    found = look(model, batches()[0])
    return apply(
        model,
        found.recipe(
            [
                Region("blocks.0"),
                Region("blocks.2", span(found.graphs["blocks.2"], "act", "down")),
                Region("", span(found.graphs[""], "blocks.0", "blocks.1")),
            ]
        ),
    )


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_it_is_a_graph_module_with_the_originals_class_state_and_signature():
    model = Normed()
    rewritten = mixed(model)
    assert isinstance(rewritten, fx.GraphModule) and isinstance(rewritten, Normed)
    assert rewritten.describe() == "3 blocks"
    assert list(rewritten.state_dict()) == list(model.state_dict())
    assert list(map(id, rewritten.parameters())) == list(map(id, model.parameters()))
    assert [type(m) for m in rewritten.modules()][1:] == [type(m) for m in model.modules()][1:]
    assert inspect.signature(rewritten.forward) == inspect.signature(model.forward)
    assert inspect.signature(rewritten.blocks[0].forward) == inspect.signature(model.blocks[0].forward)
    assert held_bytes(rewritten, {"x": X}) == held_bytes(rewritten, X)


def test_the_original_and_the_random_state_stay_as_they_were():
    model = Normed().eval()
    before = pickle.dumps([vars(module).keys() | {module.training} for module in model.modules()])
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    mixed(model).train()
    blockwise(model)
    assert before == pickle.dumps([vars(module).keys() | {module.training} for module in model.modules()])
    assert torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_it_follows_train_and_eval_and_takes_other_batch_sizes(caplog):
    model = Normed().eval()
    reference, rewritten = copy.deepcopy(model), mixed(model)
    assert not rewritten.training
    for mode in (True, False, True):
        assert_trains_alike(rewritten.train(mode), reference.train(mode), batches(1, 5) + batches(1, 9))
    assert not model.blocks[0].training
    assert not caplog.text


def test_moving_either_moves_both():
    model = Normed()
    rewritten = mixed(model).to(torch.float64)
    assert model.embed[1].running_mean is rewritten.embed[1].running_mean
    assert model.embed[1].running_mean.dtype == torch.float64
    assert_trains_alike(rewritten, copy.deepcopy(model), [x.double() for x in batches()])
    model.float()
    assert rewritten(X).dtype == torch.float32


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, reloaded, lambda m: reloaded(reloaded(copy.deepcopy(m)))]
)
def test_a_duplicate_keeps_the_saving_the_plan_and_its_own_weights(duplicate):
    model = Normed()
    rewritten = mixed(model)
    rewritten.plan = {"peak": 1}
    twin = duplicate(rewritten)
    assert isinstance(twin, fx.GraphModule) and isinstance(twin, Normed)
    assert (twin.plan, twin.recipe, twin.code) == (rewritten.plan, rewritten.recipe, rewritten.code)
    assert twin.head.weight is not model.head.weight
    assert_trains_alike(twin, model, batches())
    assert held_bytes(twin, X) == held_bytes(rewritten, X) < held_bytes(model, X) / 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_block_duplicated_on_its_own_keeps_its_regions(duplicate):
    model = Normed()
    rewritten = mixed(model)
    for index in (0, 2):
        held = held_bytes(duplicate(rewritten.blocks[index]), X)
        assert held == held_bytes(rewritten.blocks[index], X) < held_bytes(model.blocks[index], X)


def test_a_saved_model_opens_in_a_fresh_process_with_its_regions(tmp_path):
    rewritten = mixed(Stack())
    torch.save((rewritten, X), tmp_path / "model.pt")
    script = (
        "import sys, torch; model, x = torch.load(sys.argv[1], weights_only=False);"
        "from tests.rewrite.rewriting import held_bytes; print(held_bytes(model, x))"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.pt"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert int(printed) == held_bytes(rewritten, X)


def test_a_saved_model_whose_code_has_changed_still_opens(monkeypatch):
    saved = pickle.dumps(mixed(Normed()))
    monkeypatch.setattr(Block, "forward", lambda self, x: self.down(self.up(x).sin()))
    loaded = pickle.loads(saved)
    assert "blocks.2" in loaded.warnings[0]
    reference = Normed()
    reference.load_state_dict(loaded.state_dict())
    assert_trains_alike(loaded, reference, batches())


def test_dropping_it_frees_it_without_the_garbage_collector():
    rewritten = blockwise(Stack())
    train(rewritten, batches(1))
    gc.collect()
    block = weakref.ref(rewritten.blocks[0])
    gc.disable()
    try:
        del rewritten
        assert block() is None
    finally:
        gc.enable()


def test_hooks_on_the_root_and_on_the_state_dict_are_kept():
    class Listening(Stack):
        def __init__(self):
            super().__init__()
            self.head.register_forward_hook(self.remember)

        def remember(self, module, args, output):
            self.last = output

    model, seen = Listening(), []
    model.register_forward_hook(lambda module, args, output: output + 1)
    model.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    rewritten = blockwise(model)
    assert torch.equal(rewritten(X), rewritten.last + 1) and not hasattr(model, "last")
    rewritten.load_state_dict(model.state_dict())
    assert seen == [rewritten]


def _scaled(module, x):
    return Block.forward(module, x) * 2


def _by_closure(block):
    before = block.forward
    return lambda x: before(x) * 2


@pytest.mark.parametrize(
    "patch", [lambda b: types.MethodType(_scaled, b), lambda b: functools.partial(_scaled, b), _by_closure]
)
@pytest.mark.parametrize("example", [None, X])
def test_a_patched_forward_runs_on_the_copy(patch, example):
    models = Stack(), Stack()
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        model.blocks[1].forward = patch(model.blocks[1])
    rewritten = blockwise(models[0], example)
    assert Region("blocks.1") in rewritten.recipe.regions
    for mode in (True, False):
        assert_trains_alike(rewritten.train(mode), models[1].train(mode), batches())


def test_a_helper_object_that_holds_modules_leads_to_the_copys():
    class Indirect(Stack):
        def __init__(self):
            super().__init__()
            self.runner = types.SimpleNamespace(steps=list(self.blocks))

        def forward(self, x):
            return functools.reduce(lambda x, block: block(x), self.runner.steps, x)

    model = Indirect()
    rewritten = blockwise(model).eval()
    assert torch.equal(rewritten(X), rewritten(X))
    assert held_bytes(rewritten.train(), X) < held_bytes(model, X) / 3
    assert model.runner.steps[0] is model.blocks[0]


def test_the_graph_and_the_code_show_every_region(capsys):
    rewritten = mixed(Normed())
    rewritten.graph.lint()
    assert sum("checkpoint" in str(node.target) for node in rewritten.graph.nodes) == 3
    for text in ("'blocks.0', 'the whole call'", "act ... down", "def checkpoint_2_5(", "self.down(drop)"):
        assert text in rewritten.code
    rewritten.print_readable()
    assert rewritten.code in capsys.readouterr().out and rewritten.code in str(rewritten)
    assert torch.equal(fx.Interpreter(rewritten.eval()).run(X), rewritten(X))


def test_attributes_named_like_a_graph_modules_stay_the_models_own():
    class Network(Stack):
        def __init__(self):
            super().__init__()
            self.register_buffer("graph", torch.eye(8) * 2)
            self.code = 3

        def forward(self, x):
            return super().forward(x @ self.graph) * self.code

    rewritten, _ = check(Network(), batches())
    assert len(rewritten.warnings) == 2
    assert "checkpoint" in rewritten.print_readable(print_output=False)


def test_a_sequential_can_be_sliced_and_a_traced_model_rewritten_and_saved():
    layers = [layer for _ in range(8) for layer in (nn.Linear(8, 8), nn.GELU(), nn.ReLU(inplace=True))]
    model = nn.Sequential(*layers)
    for subject in (model, fx.symbolic_trace(model)):
        rewritten, reference = check(subject, batches())
        assert held_bytes(reloaded(rewritten), X) == held_bytes(rewritten, X) < held_bytes(reference, X) / 2
    assert type(blockwise(model)[:2]) is nn.Sequential


def test_rewriting_again_starts_from_the_plain_model():
    model = Normed()
    again = apply(mixed(model), Recipe())
    assert held_bytes(again, X) == held_bytes(model, X)
    assert "transformed before" in again.warnings[0]
    assert held_bytes(mixed(blockwise(model)), X) == held_bytes(mixed(model), X)


def test_an_rnn_follows_its_weights():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(8, 8, num_layers=2, dropout=0.2)

        def forward(self, x):
            return self.rnn(x)[0]

    check(Stack(Recurrent), batches())
    check(Stack(Recurrent), batches(), lambda model: blockwise(model, batches()[0]))


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: "a model", InputError, "not a str"),
        (lambda: nn.Sequential(nn.LazyLinear(2)), InputError, "0.weight is lazy"),
        (lambda: nn.DataParallel(Stack()), RewriteError, "Transform first"),
    ],
)
def test_what_cannot_be_rewritten_is_named(make, error, text):
    with pytest.raises(error, match=text):
        look(make())


@pytest.mark.parametrize("make", architectures.ALL)
def test_real_architectures_train_alike_with_less_memory(make):
    model, inputs = make()
    rewritten, reference = check(model, [inputs] * 2)
    assert held_bytes(rewritten, inputs) < 0.55 * held_bytes(reference, inputs)
